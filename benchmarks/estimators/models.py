"""Our estimators and the libraries', configured to fit the same model."""

import importlib.util
from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import xgboost
from sklearn import ensemble, tree

import algorithms
from benchmarks.estimators.cases import Case
from benchmarks.estimators.tables import Table

MAX_BINS = 255
OURS = "ours"

ModelFactories = dict[str, Callable[[Case, Table], Any]]


def _get_estimator_class(table: Table, module: Any, prefix: str) -> Any:
    return getattr(module, prefix + ("Classifier" if table.class_count else "Regressor"))


def _create_ours(case: Case, table: Table) -> Any:
    return _get_estimator_class(table, algorithms, "GradientBoosting")(
        case.rounds,
        learning_rate=case.learning_rate,
        max_depth=case.depth,
        max_leaf_nodes=case.leaves,
        min_samples_leaf=case.min_samples_leaf,
        max_features=case.column_fraction,
        max_bins=MAX_BINS,
        l2_regularization=case.l2_regularization,
        early_stopping=bool(case.early_stopping_rounds),
        n_iter_no_change=case.early_stopping_rounds or 1,
        subsample=case.row_fraction,
        random_state=0,
        n_jobs=case.thread_count,
    )


def _create_lightgbm(case: Case, table: Table) -> Any:
    # With K > 2 classes its hessians are K/(K − 1) times ours.
    scale = table.class_count / (table.class_count - 1) if table.class_count > 2 else 1
    return _get_estimator_class(table, lightgbm, "LGBM")(
        n_estimators=case.rounds,
        learning_rate=case.learning_rate * scale,
        reg_lambda=case.l2_regularization * scale,
        min_child_weight=1e-3 * scale,
        max_depth=case.depth or -1,
        num_leaves=case.leaves or 2 ** (case.depth or 0),
        min_child_samples=case.min_samples_leaf if case.min_samples_leaf > 1 else 0,
        subsample=case.row_fraction,
        subsample_freq=int(case.row_fraction < 1),
        feature_fraction_bynode=case.column_fraction,
        early_stopping_round=case.early_stopping_rounds or 0,
        min_data_in_bin=1,
        max_bin=MAX_BINS,
        n_jobs=case.thread_count,
        verbose=-1,
    )


def _create_xgboost(case: Case, table: Table) -> Any:
    scale = 2 if table.class_count > 2 else 1  # its hessians then start at twice ours, on average
    # It has no minimum row count, so it gets the initial hessian sum of that many rows.
    row_hessian = 1.0
    if table.class_count:
        priors = np.bincount(table.y) / len(table.y)
        row_hessian = scale * np.mean(priors * (1 - priors))
    return _get_estimator_class(table, xgboost, "XGB")(
        n_estimators=case.rounds,
        learning_rate=case.learning_rate * scale,
        reg_lambda=case.l2_regularization * scale,
        min_child_weight=case.min_samples_leaf * row_hessian
        if case.min_samples_leaf > 1
        else 1e-3 * scale,
        max_depth=case.depth or 0,
        max_leaves=case.leaves or 0,
        grow_policy="lossguide" if case.leaves else "depthwise",
        subsample=case.row_fraction,
        colsample_bynode=case.column_fraction,
        early_stopping_rounds=case.early_stopping_rounds,
        max_bin=MAX_BINS,
        enable_categorical=True,
        n_jobs=case.thread_count,
    )


def _create_hist_gradient_boosting(case: Case, table: Table) -> Any:
    return _get_estimator_class(table, ensemble, "HistGradientBoosting")(
        max_iter=case.rounds,
        learning_rate=case.learning_rate,
        l2_regularization=case.l2_regularization,
        max_depth=case.depth,
        max_leaf_nodes=case.leaves,
        min_samples_leaf=case.min_samples_leaf,
        max_features=case.column_fraction,
        max_bins=MAX_BINS,
        early_stopping=bool(case.early_stopping_rounds),
        n_iter_no_change=case.early_stopping_rounds or 1,
        random_state=0,
    )


def _create_catboost(case: Case, table: Table) -> Any:
    import catboost

    is_frame = hasattr(table.X, "columns")
    return _get_estimator_class(table, catboost, "CatBoost")(
        iterations=case.rounds,
        learning_rate=case.learning_rate,
        l2_leaf_reg=case.l2_regularization,
        depth=case.depth or 16,  # its maximum
        grow_policy="Lossguide" if case.leaves else "Depthwise",
        max_leaves=case.leaves,
        min_data_in_leaf=case.min_samples_leaf,
        rsm=case.column_fraction,
        border_count=MAX_BINS - 1,
        bootstrap_type="No",
        random_strength=0,
        score_function="L2",
        boosting_type="Plain",
        leaf_estimation_method="Newton",
        leaf_estimation_iterations=1,
        leaf_estimation_backtracking="No",
        max_ctr_complexity=1,
        cat_features=list(table.X.select_dtypes("category")) if is_frame else None,
        thread_count=case.thread_count,
        allow_writing_files=False,
        verbose=False,
    )


def _create_chimeraboost(case: Case, table: Table) -> Any:
    import chimeraboost

    # Its trees are oblivious, so it cannot fit the same model. It keeps its other defaults.
    return _get_estimator_class(table, chimeraboost, "ChimeraBoost")(
        n_estimators=case.rounds,
        early_stopping_rounds=case.early_stopping_rounds,
        refit_full=False,
        thread_count=case.thread_count,
        random_state=0,
    )


def get_validation_arguments(model: str, valid: Table) -> dict[str, Any]:
    """Return the arguments that pass `valid` to the `fit` of `model`, for early stopping."""
    if model in (OURS, "HistGB"):
        return {"X_val": valid.X, "y_val": valid.y}
    if model == "LightGBM":
        return {"eval_X": valid.X, "eval_y": valid.y}
    if model == "ChimeraBoost":
        return {"eval_set": (valid.X, valid.y)}
    return {"eval_set": [(valid.X, valid.y)], "verbose": False}


def get_fit_arguments(model: str, case: Case, train: Table, test: Table) -> dict[str, Any]:
    """Return the arguments of `fit` that `case` needs. Early stopping evaluates `test`."""
    arguments = get_validation_arguments(model, test) if case.early_stopping_rounds else {}
    if case.is_weighted:
        arguments["sample_weight"] = np.random.default_rng(0).uniform(0.5, 1.5, len(train.y))
    return arguments


def _create_our_adaboost(case: Case, table: Table) -> Any:
    return _get_estimator_class(table, algorithms, "AdaBoost")(
        case.rounds, max_depth=case.depth, random_state=0
    )


def _create_our_gini_adaboost(case: Case, table: Table) -> Any:
    model = _create_our_adaboost(case, table)
    return model.set_params(criterion="gini") if table.class_count else model


def _create_sklearn_adaboost(case: Case, table: Table) -> Any:
    base_estimator = _get_estimator_class(table, tree, "DecisionTree")(max_depth=case.depth)
    return _get_estimator_class(table, ensemble, "AdaBoost")(
        base_estimator, n_estimators=case.rounds, random_state=0
    )


GRADIENT_BOOSTERS: ModelFactories = {
    OURS: _create_ours,
    "LightGBM": _create_lightgbm,
    "XGBoost": _create_xgboost,
    "HistGB": _create_hist_gradient_boosting,
}
EQUAL_LOSS_PEERS: ModelFactories = {"LightGBM": _create_lightgbm}
ADABOOSTERS: ModelFactories = {
    OURS: _create_our_adaboost,
    "ours, Gini": _create_our_gini_adaboost,
    "scikit-learn": _create_sklearn_adaboost,
}
if importlib.util.find_spec("catboost"):
    GRADIENT_BOOSTERS["CatBoost"] = _create_catboost
if importlib.util.find_spec("chimeraboost"):
    EQUAL_LOSS_PEERS["ChimeraBoost"] = _create_chimeraboost
