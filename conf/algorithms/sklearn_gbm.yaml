# scikit-learn's GradientBoosting, on exact thresholds.
sklearn_gbm:
  adapter: sklearn_gbm
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.005, high: 0.5, log: true, role: rate, default: 0.1}
    max_depth: {low: 1, high: 12, role: depth, default: 3}
    min_samples_leaf: {low: 1, high: 100, log: true, role: leaf_rows, default: 1}
    subsample: {low: 0.5, high: 1.0, role: row_share, default: 1.0}
    max_features: {low: 0.1, high: 1.0, role: column_share, default: 1.0}
  notes: # for the report: what profile=matched cannot match
    - Has no L2 penalty, and splits on exact thresholds instead of histogram bins.
