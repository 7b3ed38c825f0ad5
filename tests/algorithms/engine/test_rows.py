import numpy as np
import pytest
from numpy.testing import assert_array_equal

from algorithms.engine.rows import IN_BAG, OUT_OF_BAG
from algorithms.engine.tree import GINI, NEWTON, TreeParams
from tests.algorithms.engine.workspaces import grow_with_workspace, make_mixed_table


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("max_bins", [255, None])
@pytest.mark.parametrize("in_bag_count", [350, 700])
def test_partition_follows_the_threshold(seed, max_bins, in_bag_count):
    X, y, _ = make_mixed_table(700, 5, seed)
    pairs, params = np.column_stack([y, y**0]), TreeParams(NEWTON, 2)
    workspace, nodes = grow_with_workspace(
        X, pairs, np.zeros(5, bool), params, max_bins, None, in_bag_count
    )
    x = X[:, nodes["column"][0]]
    goes_right = np.where(np.isnan(x), nodes["missing_goes_right"][0], x > nodes["threshold"][0])
    for side, rows in zip(
        (IN_BAG, OUT_OF_BAG), np.split(workspace.rows.bag, [in_bag_count]), strict=True
    ):
        for child in (1, 2):
            child_rows = workspace.rows.order[slice(*workspace.rows.spans[side, child])]
            assert_array_equal(np.sort(child_rows), rows[goes_right[rows] == child - 1])


@pytest.mark.parametrize(
    "params", [TreeParams(NEWTON, 4), TreeParams(NEWTON, max_leaf_nodes=9, min_samples_leaf=30)]
)
def test_leaf_totals_equal_the_sums_of_their_rows(params):
    X, y, categorical = make_mixed_table(1000, 9, seed=0)
    workspace, nodes = grow_with_workspace(X, np.column_stack([y, y**0]), categorical, params)
    leaves = np.flatnonzero(nodes["left_child"] == np.arange(len(nodes)))
    assert_array_equal(np.unique(workspace.rows.leaves), leaves)
    for leaf in leaves:
        rows = workspace.rows.leaves == leaf
        assert_array_equal(workspace.tree.totals[leaf], workspace.rows.pairs[rows].sum(axis=0))
        assert rows.sum() >= params.min_samples_leaf
        assert nodes["cover"][leaf] == rows.sum()


def test_cover_of_a_classification_tree_is_proportional_to_the_weight():
    labels = np.array([0, 0, 1], np.uint32)
    pairs = np.eye(2)[labels] * [[1], [2], [5]]
    X, params = np.arange(3.0)[:, None], TreeParams(GINI, 1)
    _, nodes = grow_with_workspace(X, pairs, np.zeros(1, bool), params, labels=labels)
    assert_array_equal(nodes["cover"] / nodes["cover"][0], [1, 3 / 8, 5 / 8])
