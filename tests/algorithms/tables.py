"""Small seeded tables and comparisons, for the estimators' tests."""

from functools import partial, update_wrapper

import numpy as np
from numpy.testing import assert_allclose
from sklearn import ensemble

from algorithms import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)

ESTIMATOR_CLASSES = [
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
]
SEEDED_ESTIMATORS = [
    update_wrapper(partial(each, random_state=0), each, updated=()) for each in ESTIMATOR_CLASSES
]


def make_table(row_count=600, class_count=0, *, column_count=6, distinct=None, missing=0.0, seed=0):
    """Return X and a noisy nonlinear target: numeric, or `class_count` balanced classes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)).astype(np.float32).astype(float)
    if distinct:
        X = np.floor(rng.uniform(size=X.shape) * distinct) * (4 / distinct) - 2
    y = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] + 0.5 * rng.normal(size=row_count)
    X[rng.uniform(size=X.shape) < missing] = np.nan
    if class_count:
        y = np.searchsorted(np.quantile(y, np.arange(1, class_count) / class_count), y)
    return X, y


def make_table_for(model, row_count=300, **options):
    model = model() if callable(model) else model
    return make_table(row_count, 3 * hasattr(model, "predict_proba"), **options)


def predict_outputs(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


def predict_stages(model, X, *rounds):
    staged = getattr(model, "staged_predict_proba", model.staged_predict)
    return np.array(list(staged(X, *rounds)))


def make_hist_pair(classify, rounds=40, min_samples_leaf=1, **shared):
    shared = {"max_depth": 3, "max_leaf_nodes": None, "l2_regularization": 1.0, **shared}
    ours = GradientBoostingClassifier if classify else GradientBoostingRegressor
    reference = (
        ensemble.HistGradientBoostingClassifier
        if classify
        else ensemble.HistGradientBoostingRegressor
    )
    return ours(rounds, min_samples_leaf=min_samples_leaf, **shared), reference(
        max_iter=rounds,
        min_samples_leaf=min_samples_leaf,
        early_stopping=False,
        **shared,
    )


def assert_same_curves(models, X, y, weight=None, atol=1e-5):
    ours, reference = (predict_stages(model.fit(X, y, sample_weight=weight), X) for model in models)
    assert_allclose(ours, reference, atol=atol)
