# @package _global_
# Elements of Statistical Learning, fig. 10.2: test error from about 46% to about 5.8%.
defaults:
  - override /datasets: [hastie_10_2]
  - override /algorithms: [scratch_adaboost_real, scratch_adaboost, sklearn_adaboost]

learning_rate: 1.0
n_estimators: [1, 400]
cv:
  test_size: 10000
  valid_size: 0
  stratify: false
  group_duplicates: false
