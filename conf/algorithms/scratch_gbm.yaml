# From-scratch histogram gradient boosting.
scratch_gbm:
  adapter: scratch_gbm
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.005, high: 0.5, log: true, role: rate, default: 0.1}
    max_depth: null
    max_leaf_nodes: {low: 2, high: 512, log: true, role: leaves}
    min_samples_leaf: {low: 1, high: 100, log: true, role: leaf_rows, default: 1}
    l2_regularization: {low: 0.01, high: 100.0, log: true, role: l2, default: 0.0}
    subsample: {low: 0.5, high: 1.0, role: row_share, default: 1.0}
    max_features: {low: 0.1, high: 1.0, role: column_share}
    # Few distinct values, so that the trials of a fold share its binned table.
    max_bins: {low: 85, high: 767, log: true, steps: 3, role: bins, default: 255}
    splitter: [best, random]
    multi_strategy: [multi_output_tree, one_output_per_tree] # for three or more classes
