# @package _global_
# Five learning rates by six tree counts, on three small datasets.
defaults:
  - override /datasets: [iris, breast_cancer, diabetes]

learning_rate: [0.01, 0.03, 0.1, 0.3, 1.0]
n_estimators: [10, 20, 50, 100, 200, 500]
