"""One split, on tables small enough to verify by arithmetic."""

import numpy as np
import pytest

from algorithms.engine.tree import ERROR, GINI, NEWTON, TreeParams
from tests.algorithms.engine.workspaces import grow_with_workspace

NAN = np.nan


def find_root_split(columns, gradients, **params):
    X = np.array(columns, float).T
    pairs = np.column_stack([gradients, np.ones(len(X))])
    nodes = grow_with_workspace(
        X, pairs, np.zeros(len(X.T), bool), TreeParams(NEWTON, 1, **params)
    )[1]
    return nodes[0] if len(nodes) > 1 else None


@pytest.mark.parametrize(("l2", "gain"), [(0, 16 / 2 + 36 / 3 - 4 / 5), (1, 16 / 3 + 9 - 4 / 6)])
def test_the_gain_follows_the_formula(l2, gain):
    root = find_root_split([[1, 2, 3, 4, 5]], [-2, -2, 2, 2, 2], l2_regularization=l2)
    assert (root["threshold"], root["gain"]) == pytest.approx((2.5, gain))


@pytest.mark.parametrize("value_count", range(2, 11))
def test_every_threshold_is_scanned_for_any_bin_count(value_count):
    x = np.arange(value_count)
    for boundary in range(1, value_count):
        assert find_root_split([x], x >= boundary)["threshold"] == boundary - 0.5


@pytest.mark.parametrize("parameter", ["min_samples_leaf", "min_hessian"])
@pytest.mark.parametrize(("minimum", "threshold"), [(1, 0.5), (2, 1.5), (3, 2.5)])
def test_leaf_minimum_moves_the_threshold(parameter, minimum, threshold):
    x, gradients = np.arange(6), [9, 0, 0, 0, 0, 0]
    assert find_root_split([x], gradients, **{parameter: minimum})["threshold"] == threshold
    assert find_root_split([-x], gradients, **{parameter: minimum})["threshold"] == -threshold
    assert find_root_split([x], gradients, **{parameter: 4}) is None


@pytest.mark.parametrize(
    ("gradients", "threshold", "missing_goes_right"),
    [([0, 1, 1, 1], 1.5, 1), ([0, 1, 1, 0], 1.5, 0), ([0, 0, 0, 1], np.inf, 1)],
)
def test_missing_values_go_to_the_side_with_higher_gain(gradients, threshold, missing_goes_right):
    root = find_root_split([[1, 2, 3, NAN]], gradients)
    assert (root["threshold"], root["missing_goes_right"]) == (threshold, missing_goes_right)


def test_tie_goes_to_the_lower_column_index_and_then_the_lower_threshold():
    assert find_root_split([[4, 3, 2, 1], [0, 0, 1, 1]], [0.1, 0.1, 0.7, 0.7])["column"] == 0
    assert find_root_split([[1, 2, 3]], [0.3, 0.1, 0.3])["threshold"] == 1.5


def test_equal_gradients_are_not_split():
    assert find_root_split([np.arange(50)], np.full(50, 0.1)) is None


def test_monotonic_constraint_excludes_violating_splits():
    x, gradients = [1, 2, 3], [-1, 0, -9]  # values fall and then rise
    assert find_root_split([x], gradients, monotonic_cst=np.array([1]))["threshold"] == 2.5
    assert find_root_split([x], [-9, 0, -1], monotonic_cst=np.array([1])) is None
    assert find_root_split([x], [-9, 0, -1], monotonic_cst=np.array([-1]))["threshold"] == 1.5


def test_gini_accepts_a_split_that_does_not_reduce_the_error():
    labels = np.array([0, 0, 0, 1, 0, 1, 0], np.uint32)
    table = np.arange(7.0)[:, None], np.eye(2)[labels], np.zeros(1, bool)
    assert grow_with_workspace(*table, TreeParams(GINI, 1), labels=labels)[1]["threshold"][0] == 2.5
    assert len(grow_with_workspace(*table, TreeParams(ERROR, 1), labels=labels)[1]) == 1
