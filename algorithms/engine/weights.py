"""AdaBoost's kernels over the row weights."""

import numpy as np

from algorithms.engine.jit.compiler import Floats1D, Floats2D, Floats3D, Indices1D, Ints1D, Kernel
from algorithms.engine.jit.intrinsics import make_pair, store_pair

EPSILON = np.finfo(np.float64).eps


def normalize_weights(weight: np.ndarray) -> np.ndarray:
    """Scale `weight` in place to sum to 1, and return it.

    Each weight is kept at or above `EPSILON`, because multiplicative updates cannot leave 0.
    """
    _divide_weights(weight, weight.sum())
    return weight


@Kernel
def _divide_weights(weight: Floats1D, total: float) -> None:
    for i in range(len(weight)):
        weight[i] = max(weight[i] / total, EPSILON)


@Kernel
def write_class_pairs(weight: Floats1D, labels: Indices1D, pairs: Floats2D) -> None:
    """Write each row's `weight` to lane `label % 2` of `pairs`, and 0 to the other lane."""
    for i in range(len(weight)):
        odd_weight = weight[i] * (labels[i] & 1)
        store_pair(pairs, i, make_pair(weight[i] - odd_weight, odd_weight))


@Kernel
def sum_class_weights(
    weight: Floats1D, leaves: Indices1D, labels: Indices1D, partial_sums: Floats3D
) -> None:
    """Add each row's `weight` to `partial_sums[row % 4, leaf, label]`, as four independent sums."""
    for i in range(len(weight)):
        partial_sums[i & 3, leaves[i], labels[i]] += weight[i]


@Kernel
def scale_weights(
    weight: Floats1D, leaves: Indices1D, labels: Indices1D, factors: Floats2D
) -> None:
    """Multiply each row's `weight` by `factors[leaf, label]`."""
    for i in range(len(weight)):
        weight[i] *= factors[leaves[i], labels[i]]


@Kernel
def count_draws(weight: Floats1D, order: Ints1D, spacings: Floats1D, counts: Floats1D) -> None:
    """Draw rows with replacement, in proportion to their weights.

    Args:
        weight: The row weights.
        order: The order in which the weights are accumulated.
        spacings: Exponential variates, one more than the number of draws. Their normalized
            cumulative sums are sorted uniform variates.
        counts: Receives how often each row is drawn.
    """
    total_spacing = total_weight = 0.0
    for i in range(len(spacings)):
        total_spacing += spacings[i]
    for i in range(len(order)):
        total_weight += weight[i]
        counts[i] = 0
    i, point, cumulative_weight, scale = 0, 0.0, weight[order[0]], total_weight / total_spacing
    for draw in range(len(spacings) - 1):
        point += spacings[draw] * scale
        while point > cumulative_weight and i + 1 < len(order):
            i += 1
            cumulative_weight += weight[order[i]]
        counts[order[i]] += 1
