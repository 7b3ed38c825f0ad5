"""Compare the histograms that remain after growth with sums computed by NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from algorithms.engine.histogram import FEATURE_STRIDE
from algorithms.engine.tree import GINI, NEWTON, TreeParams
from tests.algorithms.engine.workspaces import grow_with_workspace, make_mixed_table


def sum_by_bin(bins, pairs, length):
    sums = np.zeros((length, 2), np.int64)
    np.add.at(sums, bins, pairs)
    return sums


def assert_histogram(workspace, offset, rows, layer=0):
    start = offset + layer * workspace.builder.layer_stride
    for feature, bins in enumerate(workspace.data.narrow_bins):
        length = (
            workspace.data.features["bin_count"][feature] + 3
        )  # scans read the zeros that follow
        actual = workspace.builder.sums[start + feature * FEATURE_STRIDE :][:length]
        assert_array_equal(actual, sum_by_bin(bins[rows], workspace.rows.pairs[rows], length))


@pytest.mark.parametrize(
    ("row_count", "column_count"), [(101, 1), (999, 13), (999, 150), (9001, 60)]
)
@pytest.mark.parametrize("fraction", [0.6, 1])
def test_root_histogram_sums_the_in_bag_rows(row_count, column_count, fraction):
    X, y, categorical = make_mixed_table(row_count, column_count, seed=row_count)
    pairs, in_bag_count = np.column_stack([y, 1 + np.cos(y)]), int(fraction * row_count)
    workspace, _ = grow_with_workspace(
        X, pairs, categorical, TreeParams(NEWTON, 1), 100, None, in_bag_count
    )
    assert (workspace.data.dense_count < len(workspace.data.narrow_bins)) == (row_count > 1000)
    assert_histogram(workspace, workspace.tree.histograms[-1], workspace.rows.bag[:in_bag_count])


def test_the_larger_child_gets_its_histogram_by_subtraction():
    X, y, categorical = make_mixed_table(3000, 60, seed=0)
    workspace, nodes = grow_with_workspace(
        X, np.column_stack([y, y**0]), categorical, TreeParams(NEWTON, 2)
    )
    is_left = np.isin(workspace.rows.leaves, [nodes["left_child"][1], nodes["left_child"][1] + 1])
    small, large = sorted([np.flatnonzero(is_left), np.flatnonzero(~is_left)], key=len)
    assert_histogram(workspace, workspace.tree.histograms[-1], large)
    assert_histogram(workspace, workspace.tree.histograms[-2], small)


def test_each_pair_of_classes_has_a_histogram_layer():
    X, y, categorical = make_mixed_table(2000, 60, seed=0)
    labels = np.arange(2000, dtype=np.uint32) // 400
    pairs = np.eye(2)[labels % 2] * np.exp(y)[:, None]
    workspace, _ = grow_with_workspace(X, pairs, categorical, TreeParams(GINI, 1), labels=labels)
    for layer in range(3):
        assert_histogram(
            workspace, workspace.tree.histograms[-1], np.flatnonzero(labels // 2 == layer), layer
        )


@pytest.mark.parametrize("in_bag_count", [100, 1000])
def test_compact_histogram_contains_every_nonempty_bin(in_bag_count):
    x = np.random.default_rng(0).permutation(1000) * 1.0
    pairs, params = np.column_stack([x, x**0]), TreeParams(NEWTON, 1)
    workspace, _ = grow_with_workspace(
        x[:, None], pairs, np.zeros(1, bool), params, None, None, in_bag_count
    )
    bag, compact = workspace.rows.bag[:in_bag_count], workspace.splitter.compact
    sorted_rows = bag[x[bag].argsort()]
    assert_array_equal(
        compact.sums[compact.offset + 1 :][:in_bag_count], workspace.rows.pairs[sorted_rows]
    )


@pytest.mark.parametrize("row_count", [1, 1000, 70_000])
@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_fixed_point_sums_preserve_precision_and_row_count(row_count, scale):
    pairs = np.random.default_rng(0).lognormal(size=(row_count, 2)) * [-scale, 1 / scale]
    workspace, _ = grow_with_workspace(
        np.zeros((row_count, 1)), pairs, np.zeros(1, bool), TreeParams(NEWTON)
    )
    assert workspace.tree.totals[0, 1] >> workspace.rows.count_shift == row_count
    assert_allclose(workspace.tree.outputs[1:, 0], pairs.sum(axis=0), rtol=1e-11)
