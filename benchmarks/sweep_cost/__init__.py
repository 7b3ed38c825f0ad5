"""The cost of a sweep, against other ways to run the same grid."""
