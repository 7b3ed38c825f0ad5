# From-scratch AdaBoost: SAMME, and AdaBoost.R2 for regression.
scratch_adaboost:
  adapter: scratch_adaboost
  params: {}
  grid: {}
  space: # for +sweep=tune
    learning_rate: {low: 0.03, high: 2.0, log: true, default: 1.0}
    max_depth: {low: 1, high: 10, role: depth}
  # The validation score of a few trees is noisy, so a trial could win by chance.
  min_trial_trees: 50
  defaults_margin: 2
  notes: # for the report: what profile=matched cannot match
    - Keeps its default weak learner, a stump for classification and depth 3 for regression.
