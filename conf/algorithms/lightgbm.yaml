# LightGBM.
lightgbm:
  adapter: lightgbm
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.005, high: 0.5, log: true, role: rate, default: 0.1}
    num_leaves: {low: 2, high: 512, log: true, role: leaves, default: 31}
    min_child_samples: {low: 1, high: 100, log: true, role: leaf_rows, default: 20}
    reg_lambda: {low: 0.01, high: 100.0, log: true, role: l2, default: 0.0}
    subsample: {low: 0.5, high: 1.0, role: row_share, default: 1.0}
    feature_fraction_bynode: {low: 0.1, high: 1.0, role: column_share, default: 1.0}
    max_bin: {low: 63, high: 1023, log: true, role: bins, default: 255}
    extra_trees: [false, true]
    min_data_per_group: {low: 2, high: 100, log: true, categorical: true, default: 100}
    cat_l2: {low: 0.01, high: 30.0, log: true, categorical: true, default: 10.0}
    cat_smooth: {low: 0.1, high: 100.0, log: true, categorical: true, default: 10.0}
    max_cat_to_onehot: {low: 4, high: 32, log: true, categorical: true, default: 4}
  notes: # for the report: what profile=matched cannot match
    - >-
      With K > 2 classes, its step is (K − 1)/K of HistGradientBoosting's at the same learning
      rate.
    - Like HistGradientBoosting, it does not split on levels with fewer than 10 rows.
