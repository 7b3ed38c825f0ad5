"""On difficult datasets, the matched boosters score like HistGradientBoosting."""

from functools import cache

import numpy as np
import pytest
from sklearn.metrics import d2_log_loss_score, r2_score

from tests.models.adapters.fitting import fit_predictor, make_training_data

TRAIN_ROWS = 2000  # the test set has as many
ROW_COUNT = 2 * TRAIN_ROWS


def add_many_levels(random, X, signal):
    X[:, 0] = random.integers(0, 100, ROW_COUNT)
    return signal + 2 * random.normal(size=100)[X[:, 0].astype(int)]


def add_unseen_rare_levels(random, X, signal):
    """Most levels have one or two rows, and only the few frequent ones affect the target."""
    is_common = random.random(ROW_COUNT) < 0.3
    X[:, 0] = np.where(is_common, random.integers(0, 10, ROW_COUNT), 10 + np.arange(ROW_COUNT) // 2)
    return signal + 3 * is_common * np.where(X[:, 0] % 2, 1, -1)


def add_unseen_level(random, X, signal):
    X[:, 0] = random.choice(6, ROW_COUNT, p=[0.1, 0.1, 0.5, 0.1, 0.1, 0.1])
    y = signal + X[:, 0]
    X[TRAIN_ROWS::3, 0] = 6
    return y


def add_informative_missing_values(random, X, signal):
    is_missing = random.random(X.shape) < 0.2
    X[is_missing] = np.nan
    return signal + is_missing @ [2, -2, 1]


def add_missing_values_to_test_rows(random, X, signal):
    X[:, 1] += 50
    X[TRAIN_ROWS::3, :2] = np.nan
    return signal


def add_extreme_columns(random, X, signal):
    X[:, 1:] = X[:, 1:] * [1e-20, 1] + [0, 1.7e9]
    return signal


_MUTATION_FUNCTIONS = (
    add_many_levels,
    add_unseen_rare_levels,
    add_unseen_level,
    add_informative_missing_values,
    add_missing_values_to_test_rows,
    add_extreme_columns,
)
TARGET_TRANSFORMS = {
    "tiny target": lambda y: y * 1e-20,
    "huge target": lambda y: y * 1e25,
    "distant target": lambda y: y + 1.7e9,
    "rare class": lambda y: (y > np.quantile(y, 0.96)).astype(int),
    "rare class of three": lambda y: np.digitize(y, np.quantile(y, [0.5, 0.97])),
}
MUTATIONS = {function.__name__: function for function in _MUTATION_FUNCTIONS}
# CatBoost's target statistics, and its splits without hessians: its YAML file notes both.
UNMATCHED = {("catboost", "add_many_levels"), ("catboost", "rare class")}


@cache
def compute_score(name, kind):
    """Return the test R², or D² of the log loss."""
    random = np.random.default_rng(0)
    X = np.column_stack(
        [random.integers(0, 5, ROW_COUNT), random.normal(size=(ROW_COUNT, 2)).round(1)]
    )
    y = X[:, 1] + np.sin(2 * X[:, 2]) + random.normal(0, 0.5, ROW_COUNT)
    y = MUTATIONS[kind](random, X, y) if kind in MUTATIONS else TARGET_TRANSFORMS[kind](y)
    class_count = y.max() + 1 if "class" in kind else 0
    predict = fit_predictor(
        name, make_training_data(X[:TRAIN_ROWS], y[:TRAIN_ROWS], class_count, (0,)), tree_count=25
    )
    return (d2_log_loss_score if class_count else r2_score)(y[TRAIN_ROWS:], predict(X[TRAIN_ROWS:]))


@pytest.mark.filterwarnings("ignore:The y_prob values")  # XGBoost's sum to 1 in float32
@pytest.mark.parametrize("kind", [*MUTATIONS, *TARGET_TRANSFORMS])
@pytest.mark.parametrize("name", ["scratch_gbm", "xgboost", "lightgbm", "catboost"])
def test_matched_boosters_score_alike(name, kind):
    expected = compute_score("sklearn_hist_gbm", kind)
    assert expected > 0.4
    assert compute_score(name, kind) == pytest.approx(
        expected, abs=0.07 if (name, kind) in UNMATCHED else 0.03
    )
