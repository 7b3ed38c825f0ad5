# scikit-learn's HistGradientBoosting.
sklearn_hist_gbm:
  adapter: sklearn_hist_gbm
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.005, high: 0.5, log: true, role: rate, default: 0.1}
    early_stopping: false
    max_leaf_nodes: {low: 2, high: 512, log: true, role: leaves, default: 31}
    min_samples_leaf: {low: 1, high: 100, log: true, role: leaf_rows, default: 20}
    l2_regularization: {low: 0.01, high: 100.0, log: true, role: l2, default: 0.0}
    max_features: {low: 0.1, high: 1.0, role: column_share, default: 1.0}
