# @package _global_
# The best model within two minutes: generated features, tuned algorithms and an ensemble.
search:
  kind: tune
features: auto
profile: defaults
n_estimators: auto
