"""The engine's optimizations must give the same tree as an exhaustive search."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from algorithms import AdaBoostClassifier, GradientBoostingRegressor
from algorithms.engine import binning
from algorithms.engine.grower import ClassificationTreeGrower, GradientTreeGrower
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.predictor import Predictor
from algorithms.engine.tree import ERROR, GINI, NEWTON, TreeParams
from tests.algorithms.engine.workspaces import make_mixed_table
from tests.algorithms.tables import make_table


def grow_and_predict(X, y, categorical, params, max_bins, thread_count=1, subsample=1.0):
    """Grow a tree. Return its node values, and each row's leaf from training and prediction."""
    labels = (np.floor(y) % 5).astype(np.uint32)
    X, y, labels = (part[labels.argsort()] for part in (X, y, labels))
    with ThreadPool(thread_count) as pool:
        data = binning.bin_matrix(X, categorical, max_bins, None, pool)
        if params.criterion == NEWTON:
            grower = GradientTreeGrower(data, params, pool, None, subsample, seed=7)
            grower.resample_rows()
            grower.derivatives[:, 0], grower.derivatives[:, 1] = y, 1 + np.cos(y) ** 2
            values = grower.grow_tree()
        else:
            grower = ClassificationTreeGrower(data, params, pool, labels)
            values = grower.grow_tree(1 + np.cos(y) ** 2)
    forest, actual = (
        grower.trees.build_forest([np.arange(len(values)) * 1.0]),
        np.zeros((1, len(y))),
    )
    Predictor(forest, X.shape[1]).add_predictions(actual, X, ThreadPool())
    return values, grower.leaves, actual[0]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    seed=st.integers(0, 10_000),
    row_count=st.sampled_from([1, 2, 37, 1200, 5000]),
    column_count=st.sampled_from([1, 3, 9, 40, 150]),
    max_bins=st.sampled_from([2, 255, 1000, None]),
    params=st.sampled_from(
        [
            TreeParams(NEWTON, 1),
            TreeParams(NEWTON, 30),
            TreeParams(NEWTON, 5, max_features=2, min_samples_leaf=9, l2_regularization=1.0),
            TreeParams(NEWTON, max_leaf_nodes=40),
            TreeParams(NEWTON, 12, has_random_thresholds=True),
            TreeParams(GINI, 4),
            TreeParams(ERROR, 2),
        ]
    ),
    subsample=st.sampled_from([0.5, 1.0]),
)
def test_training_and_prediction_agree_on_any_number_of_threads(
    seed, row_count, column_count, max_bins, params, subsample
):
    table = make_mixed_table(row_count, column_count, seed)
    sums, leaves, actual = grow_and_predict(*table, params, max_bins, 1, subsample)
    assert_array_equal(actual, leaves)
    threaded_sums, threaded_leaves, _ = grow_and_predict(*table, params, max_bins, 3, subsample)
    assert_array_equal(threaded_sums, sums)
    assert_array_equal(threaded_leaves, leaves)


@pytest.mark.parametrize(
    "params",
    [TreeParams(NEWTON, 6), TreeParams(NEWTON, 6, min_samples_leaf=20), TreeParams(GINI, 5)],
)
def test_sparse_and_dense_histograms_give_the_same_tree(params, monkeypatch):
    X, y, categorical = make_mixed_table(5000, 60, seed=0)
    data = binning.bin_matrix(X, categorical, 255, None, ThreadPool())
    assert 0 < data.dense_count < len(data.narrow_bins)
    sparse_result = grow_and_predict(X, y, categorical, params, 255)
    monkeypatch.setattr(binning, "_MIN_SKIPPED_FEATURES", 1000)
    for sparse, dense in zip(
        sparse_result, grow_and_predict(X, y, categorical, params, 255), strict=True
    ):
        assert_array_equal(sparse, dense)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("class_count", [2, 5])
def test_gini_trees_on_many_distinct_values_match_scikit_learn(seed, missing, class_count):
    X, y = make_table(9000, class_count, missing=missing, seed=seed)
    if seed % 2:  # pure noise gives many nearly tied gains
        y = np.random.default_rng(seed).permutation(y)
    weight = np.random.default_rng(seed).lognormal(size=len(y))
    ours = AdaBoostClassifier(1, algorithm="SAMME.R", max_depth=2).fit(X, y, weight)
    reference = DecisionTreeClassifier(max_depth=2, random_state=0).fit(X, y, weight)
    assert_allclose(ours.predict_proba(X), reference.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("class_count", [2, 5])
def test_min_error_stump_matches_a_sorted_search(seed, class_count):
    X, y = make_table(6000, class_count, missing=0.05, seed=seed)
    if seed % 2:
        y = np.random.default_rng(seed).permutation(y)
    class_weights = np.eye(class_count)[y] * np.random.default_rng(seed).lognormal(size=(len(y), 1))
    total, max_correct = class_weights.sum(axis=0), 0
    for column in X.T:
        is_missing = np.isnan(column)
        below = class_weights[np.argsort(column)[: (~is_missing).sum()]].cumsum(axis=0)
        for left in (below, below + class_weights[is_missing].sum(axis=0)):
            max_correct = max(max_correct, (left.max(axis=1) + (total - left).max(axis=1)).max())
    stump = AdaBoostClassifier(1).fit(X, y, class_weights.sum(axis=1))
    assert stump.score(X, y, class_weights.sum(axis=1)) == pytest.approx(
        max_correct / total.sum(), abs=1e-12
    )


def test_wide_feature_in_a_tie_is_split_at_its_best_threshold():
    x = np.arange(4100)
    y = np.isin(x // 800, [2, 4, 5])
    y[[2399, 3190]] = False, True  # a threshold that nearly ties with the one at 1600
    stump = AdaBoostClassifier(1).fit(np.column_stack([x, x >= 1600]), y)
    assert stump.estimator_errors_[0] == pytest.approx(np.mean(y != (x >= 1600)))
    assert_array_equal(stump.feature_importances_, [1, 0])


@pytest.mark.parametrize("max_bins", [255, None])
@pytest.mark.filterwarnings("ignore:The weights")
def test_missing_values_are_separated_despite_a_row_of_negligible_weight(max_bins):
    X, y = np.array([[0, 0, 1, 2, np.nan], [1.5] * 5]).T, [0, 1, 0, 0, 1]
    for weight in np.linspace(0.1, 0.5, 12):  # whether the gains tie depends on rounding
        stump = AdaBoostClassifier(1, max_bins=max_bins).fit(X, y, [1, weight, 1, 2e-12, 1])
        assert_array_equal(stump.predict(X[[0, 2, 4]]), [0, 0, 1])


def test_missing_value_routing_matches_scikit_learn():
    X, y = make_table(2000, missing=0.2)
    y += 3 * np.isnan(X[:, 4])
    ours = GradientBoostingRegressor(1, learning_rate=1, max_depth=5, max_bins=None).fit(X, y)
    assert_allclose(ours.predict(X), DecisionTreeRegressor(max_depth=5).fit(X, y).predict(X))


@pytest.mark.parametrize("threshold", [2.5, 6.5])
def test_missing_values_unseen_in_training_follow_the_larger_child(threshold):
    X = np.arange(10.0)[:, None]
    stump = GradientBoostingRegressor(1, learning_rate=1).fit(X, X[:, 0] > threshold)
    assert stump.predict([[np.nan]]) == pytest.approx(float(threshold < 5))


def test_a_large_table_gives_the_same_model_on_two_threads():
    X, y = make_table(210_000, column_count=9)
    one, two = (GradientBoostingRegressor(3, n_jobs=n).fit(X, y).predict(X) for n in (1, 2))
    assert_array_equal(one, two)
    exact = GradientBoostingRegressor(3, max_bins=None).fit(X, y).predict(X)
    assert np.std(one - y) == pytest.approx(np.std(exact - y), rel=0.01)


def test_threads_start_only_with_n_jobs_and_exit_with_the_fit():
    X, y = make_table(30_000)
    before, counts = threading.active_count(), []
    GradientBoostingRegressor(2).fit(
        X, y, callback=lambda _: counts.append(threading.active_count())
    )
    assert counts == [before, before]

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        GradientBoostingRegressor(n_jobs=2).fit(X, y, callback=raise_interrupt)
    assert threading.active_count() == before
