# scikit-learn's AdaBoost: SAMME, and AdaBoost.R2 for regression.
sklearn_adaboost:
  adapter: sklearn_adaboost
  params: {}
  grid: {}
