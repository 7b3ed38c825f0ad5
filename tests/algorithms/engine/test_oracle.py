"""The engine must grow the same trees as the NumPy grower in examples/tree.py."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from algorithms.engine import grower as grower_module
from algorithms.engine.binning import bin_matrix
from algorithms.engine.grower import ClassificationTreeGrower, GradientTreeGrower
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.sampling import draw_threshold_quantile
from algorithms.engine.tree import ERROR, GINI, NEWTON, TreeParams
from examples.tree import TreeOptions, grow_tree


def draw_table(rng):
    """Return numeric and categorical columns with missing values, a target, and a category mask."""
    row_count, column_count = rng.choice([2, 9, 60, 150]), rng.integers(1, 6)
    distinct_counts = rng.choice([2, 7, 12, 40], column_count)
    X = np.floor(rng.uniform(size=(row_count, column_count)) * distinct_counts)
    y = np.sin(X).sum(axis=1) + rng.normal(size=row_count)
    X[(rng.uniform(size=X.shape) < 0.15) & (rng.uniform(size=column_count) < 0.5)] = np.nan
    return X, y, (distinct_counts <= 7) & (rng.uniform(size=column_count) < 0.4)


def bin_with_empty_bins(X, is_categorical, rng, pool):
    """Bin `X`, sometimes with extra rows that are then removed, which leaves wide features."""
    extra_rows = rng.uniform(0, 40, (rng.choice([0, 0, 300]), X.shape[1]))
    padded = np.vstack([X, np.where(is_categorical, 0, extra_rows)])
    data = bin_matrix(padded, is_categorical, None, None, pool)
    data.narrow_bins = data.narrow_bins[:, : len(X)].copy()
    data.wide_bins = data.wide_bins[:, : len(X)].copy()
    return data


def grow_expected_leaves(X, stats, params, is_categorical, seed=0):
    def draw_quantile(path, column):
        with np.errstate(over="ignore"):
            return draw_threshold_quantile(seed, np.uint64(path), column)

    def list_leaves(node):
        return [leaf for child in node.children for leaf in list_leaves(child)] or [node]

    options = TreeOptions(
        {NEWTON: "newton", GINI: "gini", ERROR: "error"}[params.criterion],
        params.max_depth,
        params.max_leaf_nodes,
        params.min_samples_leaf,
        params.l2_regularization,
        {} if params.monotonic_cst is None else dict(enumerate(params.monotonic_cst)),
        np.flatnonzero(is_categorical),
        draw_quantile if params.has_random_thresholds else None,
    )
    return list_leaves(grow_tree(X, stats, options))


def assert_same_leaves(row_leaves, expected_leaves):
    actual = {tuple(np.flatnonzero(row_leaves == leaf)) for leaf in np.unique(row_leaves)}
    assert actual == {tuple(leaf.rows) for leaf in expected_leaves}


@pytest.mark.parametrize("has_random_thresholds", [False, True])
@pytest.mark.parametrize("seed", range(100))
def test_gradient_trees_match_the_oracle(seed, has_random_thresholds, monkeypatch):
    rng = np.random.default_rng(seed)
    X, y, is_categorical = draw_table(rng)
    derivatives = np.column_stack([y, rng.uniform(0.1, 2, len(X))])
    weight = rng.lognormal(size=len(X))
    params = TreeParams(
        NEWTON,
        max_depth=rng.choice([1, 3, 5]),
        max_leaf_nodes=rng.choice([None, 3, 11]),
        min_samples_leaf=rng.choice([1, 1, 4, 15]),
        l2_regularization=rng.choice([0.0, 2.5]),
        monotonic_cst=rng.integers(-1, 2, X.shape[1]) * ~is_categorical if seed % 3 == 0 else None,
        has_random_thresholds=has_random_thresholds,
    )
    if seed % 4 == 0:  # splittable nodes must then release their histograms
        monkeypatch.setattr(grower_module, "_MAX_HISTOGRAM_BYTES", 0)
    with ThreadPool(1 + seed % 2) as pool:
        data = bin_with_empty_bins(X, is_categorical, rng, pool)
        grower = GradientTreeGrower(data, params, pool, weight, rng.choice([1, 0.7]), seed)
        grower.resample_rows()
        grower.derivatives[:] = derivatives
        values, bag = grower.grow_tree(), grower.in_bag_rows

    stats = (derivatives * weight[:, None])[bag]
    expected = grow_expected_leaves(X[bag], stats, params, is_categorical, seed)
    assert_same_leaves(grower.leaves[bag], expected)
    for leaf in expected:
        assert_allclose(values[grower.leaves[bag[leaf.rows]]], leaf.value, atol=1e-10)


@pytest.mark.parametrize("seed", range(60))
def test_classification_trees_match_the_oracle(seed):
    rng = np.random.default_rng(seed)
    X, y, is_categorical = draw_table(rng)
    X, weight = X[y.argsort()], rng.lognormal(size=len(X))
    labels = (np.arange(len(X)) * min(len(X), rng.choice([2, 3, 6])) // len(X)).astype(np.uint32)
    params = TreeParams(rng.choice([GINI, ERROR]), max_depth=rng.choice([1, 2, 4]))
    with ThreadPool(1 + seed % 2) as pool:
        data = bin_with_empty_bins(X, is_categorical, rng, pool)
        grower = ClassificationTreeGrower(data, params, pool, labels)
        grower.grow_tree(weight)

    stats = np.eye(labels.max() + 1)[labels] * weight[:, None]
    assert_same_leaves(grower.leaves, grow_expected_leaves(X, stats, params, is_categorical))
