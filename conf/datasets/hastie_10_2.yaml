hastie_10_2:
  loader: sklearn.datasets.make_hastie_10_2
  params: {n_samples: 12000, random_state: 1}
  task: classification
