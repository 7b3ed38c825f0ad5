import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import mean_squared_error

from algorithms import AdaBoostClassifier, GradientBoostingRegressor
from algorithms.engine.tree import NEWTON, TreeParams
from tests.algorithms.engine.workspaces import grow_with_workspace
from tests.algorithms.tables import make_table


def iter_subsets(codes):
    """Yield the row mask of every proper subset of the categories, missing values included."""
    codes = np.nan_to_num(codes, nan=-1)
    categories = np.unique(codes)
    for size in range(1, len(categories)):
        yield from (
            np.isin(codes, selected) for selected in itertools.combinations(categories, size)
        )


def draw_categories(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 7, 200)
    y = rng.normal(size=7)[codes] + rng.normal(size=200)
    return np.where(codes == 3, np.nan, codes), y


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 10_000))
def test_regression_stump_finds_the_best_of_all_subsets(seed):
    codes, y = draw_categories(seed)
    min_loss = min(
        y[left].var() * left.mean() + y[~left].var() * (~left).mean()
        for left in iter_subsets(codes)
    )
    stump = GradientBoostingRegressor(1, learning_rate=1, max_depth=1, categorical_features=[0])
    predictions = stump.fit(codes[:, None], y).predict(codes[:, None])
    assert mean_squared_error(y, predictions) == pytest.approx(min_loss)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 10_000))
def test_class_stump_finds_the_best_of_all_subsets(seed):
    codes, y = draw_categories(seed)
    y = y > np.median(y)
    min_loss = min(min(np.mean(left != y), 0.5) for left in iter_subsets(codes))
    stump = AdaBoostClassifier(1, categorical_features=[0]).fit(codes[:, None], y)
    assert 1 - stump.score(codes[:, None], y) == pytest.approx(min_loss)


@pytest.mark.parametrize("category_count", [12, 100, 255, 3000])
def test_any_category_count_is_learned(category_count):
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(30 * category_count) % category_count)
    X = np.column_stack([rng.normal(size=len(codes)), codes])
    y = rng.permutation(np.arange(category_count) % 4)[codes]
    tree = GradientBoostingRegressor(1, learning_rate=1, categorical_features=[1]).fit(X, y)
    assert_allclose(tree.predict(X), y, atol=1e-9)
    assert AdaBoostClassifier(max_depth=3, categorical_features=[1]).fit(X, y).score(X, y) == 1


def test_high_cardinality_noise_column_barely_lowers_the_score():
    X, y = make_table(6000)
    with_categories = np.column_stack([X, np.random.default_rng(0).integers(0, 600, len(y))])
    plain = GradientBoostingRegressor().fit(X[:3000], y[:3000])
    model = GradientBoostingRegressor(categorical_features=[6]).fit(
        with_categories[:3000], y[:3000]
    )
    assert model.score(with_categories[3000:], y[3000:]) > plain.score(X[3000:], y[3000:]) - 0.02


@pytest.mark.parametrize("category_count", [8, 9, 40])
def test_gain_is_penalized_for_each_category_beyond_eight(category_count):
    codes = np.arange(20 * category_count) % category_count
    g = np.where(codes < 4, 3.0, -1.0)
    pairs = np.column_stack([g, np.ones(len(g))])
    _, nodes = grow_with_workspace(
        codes[:, None] * 1.0, pairs, np.ones(1, bool), TreeParams(NEWTON, 1)
    )
    penalty = 0.75 * np.mean(g**2) * (category_count - 8)
    assert nodes["gain"][0] == pytest.approx(len(g) * g.var() - penalty)
