# scikit-learn's random forest, a bagging baseline without a learning rate.
random_forest:
  adapter: random_forest
  params: {}
  grid: {}
  space: # for +sweep=tune
    max_features: {low: 0.1, high: 1.0, role: column_share}
    min_samples_leaf: {low: 1, high: 20, log: true, default: 1}
    max_samples: {low: 0.5, high: 1.0, role: row_share, default: 1.0}
  notes: # for the report: what profile=matched cannot match
    - Grows full-depth trees on bootstrap samples, as a random forest does by default.
