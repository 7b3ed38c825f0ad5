"""Weighted quantiles: of each leaf's rows for a line search, and of the trees for AdaBoost.R2."""

import numpy as np

from algorithms.engine.jit.compiler import (
    Floats1D,
    Floats2D,
    Indices1D,
    Ints1D,
    Kernel,
    ReadOnlyFloats1D,
    compiled,
    inlined,
)

_BUCKET_SIZE = 64


def compute_group_quantiles(
    values: np.ndarray, weight: np.ndarray, groups: np.ndarray, group_count: int, quantile: float
) -> np.ndarray:
    """Compute a weighted quantile in each group, by the inverted CDF.

    Args:
        values: The values.
        weight: The weight of each value.
        groups: The group index of each value, as uint32.
        group_count: The number of groups.
        quantile: A fraction between 0 and 1.

    Returns:
        Each group's quantile, or 0 for an empty group.
    """
    quantiles, offsets = np.zeros(group_count), np.zeros(group_count + 1, np.int64)
    buffer = np.empty((len(values), 2))
    _fill_group_quantiles(values, weight, groups, quantile, offsets, buffer, quantiles)
    return quantiles


def compute_quantile(values: np.ndarray, weight: np.ndarray, quantile: float) -> float:
    """Return the `quantile` of `values` under `weight`, by the inverted CDF."""
    groups = np.zeros(len(values), np.uint32)
    return compute_group_quantiles(values, weight.copy(), groups, 1, quantile)[0]


@Kernel
def _fill_group_quantiles(
    values: ReadOnlyFloats1D,
    weight: Floats1D,
    groups: Indices1D,
    quantile: float,
    offsets: Ints1D,
    items: Floats2D,
    quantiles: Floats1D,
) -> None:
    # Counting sort by group. Afterwards `offsets[group]` is the end of that group's items.
    for i in range(len(groups)):
        offsets[groups[i] + 1] += 1
    for group in range(len(quantiles)):
        offsets[group + 1] += offsets[group]
    for i in range(len(groups)):
        index = offsets[groups[i]]
        items[index, 0], items[index, 1] = values[i], weight[i]
        offsets[groups[i]] += 1
    start = 0
    for group in range(len(quantiles)):
        if offsets[group] > start:
            quantiles[group] = _select_quantile(items[start : offsets[group]], quantile)
        start = offsets[group]


@compiled
def _select_quantile(items: Floats2D, quantile: float) -> float:
    """Run quickselect on `items`, whose rows are (value, weight), reordering them."""
    target_weight = 0.0
    for i in range(len(items)):
        target_weight += items[i, 1]
    target_weight *= quantile * (1 - 1e-12)  # so that rounding does not move an exact boundary
    while True:
        a, b, c = items[len(items) // 4, 0], items[len(items) // 2, 0], items[-1, 0]
        pivot = max(min(a, b), min(max(a, b), c))
        lower_count, lower_weight = _partition_items(items, pivot, False)
        if lower_count and lower_weight >= target_weight:
            items = items[:lower_count]
            continue
        equal_count, equal_weight = _partition_items(items[lower_count:], pivot, True)
        target_weight -= lower_weight + equal_weight
        if target_weight <= 0 or equal_count == 0 or lower_count + equal_count == len(items):
            return pivot
        items = items[lower_count + equal_count :]


@inlined
def _partition_items(items: Floats2D, pivot: float, is_inclusive: bool) -> tuple[int, float]:
    """Move the items below `pivot` to the front, branch-free; return their count and weight."""
    count, total_weight = 0, 0.0
    for i in range(len(items)):
        value, weight, front = items[i, 0], items[i, 1], np.uint64(count)
        items[i, 0], items[i, 1] = items[front, 0], items[front, 1]
        items[front, 0], items[front, 1] = value, weight
        is_below = value <= pivot if is_inclusive else value < pivot
        count += is_below
        total_weight += weight * is_below
    return count, total_weight


class RunningMedian:
    """Computes each row's weighted median of the first trees' predictions, at several tree counts.

    The forest's node values are ranked once. A row's median is then read from a two-level histogram
    of its ranks so far, without sorting.

    Args:
        node_values: The value of each node of the forest.
        tree_weights: The weight of each tree, of the order of 1.

    Attributes:
        node_ranks: The rank of each node's value, of shape (nodes, 1).
    """

    def __init__(self, node_values: np.ndarray, tree_weights: np.ndarray) -> None:
        self._values, ranks = np.unique(node_values, return_inverse=True)
        self.node_ranks = ranks.reshape(-1, 1).astype(np.float64)
        # Integer weights make a sum independent of the order of its terms.
        self._tree_weights = np.ceil(tree_weights * 2.0**30).astype(np.int64)
        self._bucket_weights = np.zeros(len(self._values) // _BUCKET_SIZE + 1, np.int64)
        self._rank_weights = np.zeros(len(self._bucket_weights) * _BUCKET_SIZE, np.int64)

    def compute_medians(self, ranks: np.ndarray, tree_counts: np.ndarray) -> np.ndarray:
        """Return the medians [stage, row] of `ranks[tree, row]` at the ascending `tree_counts`."""
        medians = np.empty((len(tree_counts), ranks.shape[1]))
        _fill_median_ranks(
            ranks,
            self._tree_weights,
            tree_counts,
            self._rank_weights,
            self._bucket_weights,
            medians,
        )
        return self._values[medians.astype(np.intp)]


@Kernel
def _fill_median_ranks(
    ranks: Floats2D,
    tree_weights: Ints1D,
    tree_counts: Ints1D,
    rank_weights: Ints1D,
    bucket_weights: Ints1D,
    medians: Floats2D,
) -> None:
    for row in range(ranks.shape[1]):
        total_weight = added_count = 0
        for stage in range(len(tree_counts)):
            for tree in range(added_count, tree_counts[stage]):
                rank = np.uint32(ranks[tree, row])
                rank_weights[rank] += tree_weights[tree]
                bucket_weights[rank // _BUCKET_SIZE] += tree_weights[tree]
                total_weight += tree_weights[tree]
            added_count = tree_counts[stage]
            bucket, remainder = _search_cumulative(bucket_weights, (total_weight + 1) // 2)
            start = bucket * _BUCKET_SIZE
            medians[stage, row] = start + _search_cumulative(rank_weights[start:], remainder)[0]
        for tree in range(added_count):
            rank = np.uint32(ranks[tree, row])
            rank_weights[rank] = bucket_weights[rank // _BUCKET_SIZE] = 0


@inlined
def _search_cumulative(weights: Ints1D, target: int) -> tuple[int, int]:
    """Return the first index i at which the cumulative sum reaches `target`, and the remainder.

    The remainder is `target - sum(weights[:i])`.
    """
    for i in range(len(weights)):
        if weights[i] >= target:
            return i, target
        target -= weights[i]
    return len(weights) - 1, target
