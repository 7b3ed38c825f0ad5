diabetes:
  loader: sklearn.datasets.load_diabetes
  task: regression
