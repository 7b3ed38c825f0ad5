"""Time the from-scratch estimators against the libraries: `python -m benchmarks.estimators`."""
