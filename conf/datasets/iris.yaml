iris:
  loader: sklearn.datasets.load_iris
  task: classification
