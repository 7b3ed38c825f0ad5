# @package _global_
# A first look at every default algorithm, in about ten seconds.
defaults:
  - override /datasets: [iris, diabetes]

learning_rate: [0.1, 0.3]
n_estimators: [10, 20, 50]
cv:
  folds: 3
