# From-scratch Real AdaBoost: SAMME.R, and AdaBoost.R2 for regression.
scratch_adaboost_real:
  adapter: scratch_adaboost_real
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.03, high: 2.0, log: true}
    max_depth: {low: 1, high: 10, role: depth}
