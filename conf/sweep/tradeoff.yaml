# @package _global_
# Each rate's best number of trees: does half the rate need twice as many?
defaults:
  - override /algorithms: [scratch_gbm, sklearn_hist_gbm, xgboost, lightgbm]

learning_rate: [0.03, 0.06, 0.12, 0.25, 0.5]
n_estimators: auto
max_trees: 20000
