# @package _global_
# An Elo leaderboard over many datasets: default, tuned and ensembled, on equal budgets.
defaults:
  - override /datasets: [iris, wine, breast_cancer, digits, diabetes, friedman1, hastie_10_2]
  - override /algorithms:
      [scratch_gbm, sklearn_hist_gbm, xgboost, lightgbm, scratch_adaboost, random_forest]

search:
  kind: benchmark
  budget_s: 5 # for each algorithm on each split, however many datasets there are
profile: defaults
n_estimators: auto
cv:
  folds: 3
