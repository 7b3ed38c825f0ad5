# @package _global_
defaults:
  - override /datasets: [diabetes]
  - override /algorithms: [shrunk]

learning_rate: [0.01, 0.1]
n_estimators: [2, 5]
cv:
  folds: 2
