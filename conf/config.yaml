# The defaults. A preset in sweep/ overrides them, and the command line overrides both.
defaults:
  - _self_
  - algorithms:
      - scratch_adaboost
      - scratch_gbm
      - sklearn_adaboost
      - sklearn_gbm
      - sklearn_hist_gbm
      - xgboost
      - lightgbm
  - datasets: [iris, breast_cancer, diabetes]
  - executor: local

name: null # of the folder and the MLflow experiment; by default the preset's

# The grid: each is a list or one value.
learning_rate: [0.01, 0.03, 0.1, 0.3, 1.0]
n_estimators: [10, 20, 50, 100, 200, 500] # or auto: until the validation loss turns
max_trees: 10000 # under auto
max_depth: 3
subsample: 1.0

# Under +sweep=tune: a time limit, or else equal budgets for each algorithm in each fold.
search:
  time_limit_s: null # wall-clock seconds for each dataset; by default 120
  budget_s: null # seconds of fitting
  trials: null # or this many configurations

features: basic # none; basic: parts of dates, durations and codes; auto: also generated ones

profile: matched # or `defaults`: each library as it comes
loss: null # a list or one of squared_error, absolute_error, huber, quantile and poisson
metric: null # by default chosen for each dataset; or the import path of a function
seed: 0

# In place of `datasets`: a CSV file with name, path and target columns, or openml:ALIAS_OR_ID.
suite: null

# Your own table, in place of `datasets`.
data:
  path: null
  target: null
  weight: null # a column of row weights
  positive: null # the class that is looked for; by default the rarer of two

cv:
  folds: 5
  repeats: 1
  time: null # a column, or row_order: train on the past only
  group: null # a column whose values each stay on one side
  independent: false # true asks nothing about time or groups

workers: null # by default usable cores / threads
threads: 1
timeout_s: null
fail_fast: false
output: results
tracking:
  uri: ${oc.env:MLFLOW_TRACKING_URI,null} # null means SQLite in `output`
