digits:
  loader: sklearn.datasets.load_digits
  task: classification
