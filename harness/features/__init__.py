"""Transform a dataset's columns into the features that an estimator takes."""
