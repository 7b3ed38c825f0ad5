# CatBoost. Needs the catboost extra.
catboost:
  adapter: catboost
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.005, high: 0.5, log: true, role: rate}
    depth: {low: 2, high: 10, role: depth, default: 6}
    l2_leaf_reg: {low: 0.1, high: 100.0, log: true, role: l2, default: 3.0}
    random_strength: {low: 0.1, high: 10.0, log: true, default: 1.0}
    rsm: {low: 0.2, high: 1.0, role: column_share, default: 1.0}
    one_hot_max_size: {low: 2, high: 100, log: true, categorical: true, default: 2}
    # CatBoost's defaults for these depend on the number of iterations.
    leaf_estimation_iterations: 1
    max_ctr_complexity: 1
  notes: # for the report: what profile=matched cannot match
    - Encodes categories by target statistics instead of splitting on their levels.
    - >-
      For classification and loss=poisson, it selects splits by the gradients alone, without the
      hessians.
    - With more than two classes it starts from uniform probabilities, not from the class priors.
