wine:
  loader: sklearn.datasets.load_wine
  task: classification
