# XGBoost, with histogram trees.
xgboost:
  adapter: xgboost
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.005, high: 0.5, log: true, role: rate, default: 0.3}
    max_depth: {low: 1, high: 12, role: depth, default: 6}
    min_child_weight: {low: 0.01, high: 100.0, log: true, default: 1.0}
    reg_lambda: {low: 0.01, high: 100.0, log: true, role: l2, default: 1.0}
    subsample: {low: 0.5, high: 1.0, role: row_share, default: 1.0}
    colsample_bynode: {low: 0.1, high: 1.0, role: column_share, default: 1.0}
    max_bin: {low: 63, high: 1023, log: true, role: bins, default: 256}
    # By default XGBoost 3.5 splits off one level at a time. From this many, it partitions them.
    max_cat_to_onehot: {low: 4, high: 32, log: true, categorical: true}
    max_cat_threshold: {low: 8, high: 256, log: true, categorical: true, default: 64}
  notes: # for the report: what profile=matched cannot match
    - >-
      With more than two classes, and under loss=poisson, it uses a modified hessian, so its steps
      differ from HistGradientBoosting's at the same learning rate.
    - Unlike HistGradientBoosting, it also splits on levels with fewer than 10 rows.
