breast_cancer:
  loader: sklearn.datasets.load_breast_cancer
  task: classification
