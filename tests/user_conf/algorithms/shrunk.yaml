# Least squares, shrunk.
shrunk:
  regressor: tests.estimators.Shrunk
