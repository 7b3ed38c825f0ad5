"""Detect data leakage, dependent rows and missing-value codes before fitting."""
