"""Leaf limits, monotonic constraints, random thresholds and class weights."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from scipy.stats import chisquare
from sklearn.datasets import make_friedman1
from sklearn.metrics import mean_squared_error

from algorithms import GradientBoostingClassifier, GradientBoostingRegressor
from tests.algorithms.tables import assert_same_curves, make_hist_pair, make_table


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize(("leaves", "depth"), [(2, None), (13, None), (13, 4)])
def test_best_first_growth_matches_hist_gradient_boosting(class_count, leaves, depth):
    X, y = make_table(1500, class_count, distinct=32, missing=0.05)
    models = make_hist_pair(class_count, 12, 20, max_leaf_nodes=leaves, max_depth=depth)
    assert_same_curves(models, X, y)


@pytest.mark.parametrize("class_count", [0, 2])
def test_monotonic_constraints_match_hist_gradient_boosting(class_count):
    X, y = make_table(1500, class_count, distinct=32)
    models = make_hist_pair(class_count, 15, 20, monotonic_cst=[0, -1, 1, 1, 0, 0], max_depth=4)
    assert_same_curves(models, X, y)


@pytest.mark.parametrize(
    "loss", ["squared_error", "absolute_error", "huber", "quantile", "poisson"]
)
@pytest.mark.filterwarnings("error")
def test_every_loss_satisfies_monotonic_constraints(loss):
    X, y = make_table(500, missing=0.05)
    model = GradientBoostingRegressor(
        20, loss=loss, learning_rate=0.5, max_depth=5, monotonic_cst=[-1, 0, 1, 1, 0, 0]
    ).fit(X, np.floor(np.exp(y)))
    for column, sign in [(0, -1), (2, 1), (3, 1)]:
        grid = np.repeat(X[:60, None], 50, axis=1)
        grid[:, :, column] = np.linspace(-3, 3, 50)
        changes = sign * np.diff(model.predict(grid.reshape(-1, 6)).reshape(60, 50))
        assert changes.min() >= 0 < changes.max()


def test_constraints_can_name_columns():
    X, y = make_table(200)
    frame = pd.DataFrame(X, columns=list("abcdef"))
    by_name = GradientBoostingRegressor(5, monotonic_cst={"d": -1}).fit(frame, y)
    by_index = GradientBoostingRegressor(5, monotonic_cst=[0, 0, 0, -1, 0, 0]).fit(X, y)
    assert_array_equal(by_name.predict(frame), by_index.predict(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotonic_cst": [1]}, "each of the 2 columns"),
        ({"monotonic_cst": [2, 0]}, "-1, 0 or 1"),
        ({"monotonic_cst": {"c": 1}}, r"names \['c'\]"),
        ({"monotonic_cst": {"b": 1}}, r"categorical columns \['b'\]"),
        ({"monotonic_cst": {"a": 1}}, "more than two classes"),
        ({"class_weight": {7: 2.0}}, r"names \{7\}"),
        ({"class_weight": {0: 0}}, "above 0"),
        ({"max_leaf_nodes": 1}, "max_leaf_nodes.*at least 2"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": ["x", "y", "x"]})
    with pytest.raises(ValueError, match=message):
        GradientBoostingClassifier(**options).fit(frame, [0, 1, 2])


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.5, 2: 7.0}])
@pytest.mark.parametrize("weighted", [False, True])
def test_class_weights_match_hist_gradient_boosting(class_weight, weighted):
    X, y = make_table(1500, 6, distinct=32)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y)) if weighted else None
    models = make_hist_pair(True, 10, 20, class_weight=class_weight)
    assert_same_curves(models, X, np.minimum(y, 2), weight)


def test_random_thresholds_are_uniform_over_the_distinct_values():
    X = np.array([0, 1, 1, 1, 1, 2, 50, 51.0])[:, None]
    left_counts = []
    for seed in range(400):
        stump = GradientBoostingRegressor(1, max_depth=1, splitter="random", random_state=seed)
        predictions = stump.fit(X, X[:, 0]).predict(X)
        left_counts.append(np.sum(predictions == predictions[0]))
    values, frequencies = np.unique(left_counts, return_counts=True)
    assert_array_equal(values, [1, 5, 6, 7])
    assert chisquare(frequencies).pvalue > 0.01


def test_random_splitter_matches_the_test_error_of_lightgbms_extra_trees():
    X, y = make_friedman1(3000, noise=1.0, random_state=0)
    shared = {"n_estimators": 300, "max_depth": 4, "random_state": 0}
    models = [
        GradientBoostingRegressor(splitter="random", min_samples_leaf=3, **shared),
        GradientBoostingRegressor(min_samples_leaf=3, **shared),
        LGBMRegressor(extra_trees=True, min_child_samples=3, n_jobs=1, verbose=-1, **shared),
    ]
    random_error, best_error, lightgbm_error = (
        mean_squared_error(y[600:], model.fit(X[:600], y[:600]).predict(X[600:]))
        for model in models
    )
    assert random_error < best_error
    assert random_error < 1.05 * lightgbm_error
