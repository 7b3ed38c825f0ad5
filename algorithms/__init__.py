"""AdaBoost and gradient boosting from scratch, as scikit-learn estimators."""

from algorithms.adaboost import AdaBoostClassifier, AdaBoostRegressor
from algorithms.binned_table import BinnedTable
from algorithms.engine.jit.compiler import warm_up
from algorithms.gradient_boosting import GradientBoostingClassifier, GradientBoostingRegressor
from algorithms.serialization import export_state, import_state

__all__ = [
    "AdaBoostClassifier",
    "AdaBoostRegressor",
    "BinnedTable",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "export_state",
    "import_state",
    "warm_up",
]
