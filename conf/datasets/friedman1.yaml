friedman1:
  loader: sklearn.datasets.make_friedman1
  params: {n_samples: 2000, noise: 1.0, random_state: 0}
  task: regression
