# @package _global_
# One learning rate and long curves: when do more trees stop helping?
learning_rate: 0.1
n_estimators: [10, 20, 50, 100, 200, 500, 1000, 2000]
