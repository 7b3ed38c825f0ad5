# @package _global_
# A well-known tutorial's AdaBoost on Iris: 0.9210526 with SAMME.R, 0.9473684 with SAMME.
defaults:
  - override /datasets: [iris]
  - override /algorithms: [scratch_adaboost_real, scratch_adaboost, sklearn_adaboost]

learning_rate: 1.0
n_estimators: 50
seed: 28
cv:
  test_size: 0.25
  valid_size: 0
  stratify: false
  group_duplicates: false
