"""The split criteria, and the scans for the best threshold in one feature's histogram.

A criterion gives each node a score. A split's gain is its children's scores minus its own:

    NEWTON  G² / (H + λ)   for the gradient sum G and the hessian sum H
    GINI    Σₖ Wₖ² / W     for class weights Wₖ that sum to W; equals W minus the weighted impurity
    ERROR   maxₖ Wₖ        the weight that the node's majority class classifies correctly

A scan moves entries 1, 2, 3... to the left child, and evaluates four thresholds at a time. Entry 0,
the missing values, starts on either side. All numbers are in fixed-point units.
"""

from typing import NamedTuple

import numpy as np

from algorithms.engine.jit.compiler import Ints2D, inlined
from algorithms.engine.jit.intrinsics import (
    Vector,
    count_bits,
    get_lane,
    load_pair,
    make_pair,
    select_lanes,
    store_pair,
    to_bitmask,
    transpose_pairs,
)
from algorithms.engine.rows import to_floats

# Gains that differ by less than this fraction of the scores are tied, so rounding decides no split.
TIE_TOLERANCE = 2.0**-40
# A threshold is pruned only if it trails the best by this fraction, far more than rounding error.
_PRUNING_TOLERANCE = 2.0**-32


class ParentNode(NamedTuple):
    """The node that is being split, and the constraints on its children."""

    G: float
    H: float  # or the sum of class weights
    packed_H: int  # with the row count in its upper bits
    count_unit: int  # what one row adds to that count
    score: float
    lower_bound: float  # on its children's values, from monotonic constraints
    upper_bound: float
    l2_regularization: float
    min_hessian: float
    min_samples_leaf: int


class FeatureHistogram(NamedTuple):
    """One feature's histogram, and the side on which a scan puts its missing values."""

    offset: int  # into `sums`
    length: int
    missing_goes_left: bool


@inlined
def scan_gradients(
    sums: Ints2D,
    histogram: FeatureHistogram,
    node: ParentNode,
    sign: int,
    penalty: float,
    gain_to_beat: float,
    target_gain: float,
) -> tuple[float, int]:
    """Scan a histogram of gradients and hessians under the NEWTON criterion.

    With L = H_left + λ, R = H_right + λ and T = L + R, the children score G²/T + D²·T/(L·R), where
    D = G_left − L·G/T. So most thresholds can be pruned without a division.

    Args:
        sums: The histogram storage.
        histogram: The entries to scan.
        node: The node that is being split.
        sign: The feature's monotonic constraint: 1, -1 or 0.
        penalty: Subtracted from each gain.
        gain_to_beat: Thresholds with a lower gain may be skipped.
        target_gain: The scan stops at the first threshold that reaches this gain.

    Returns:
        `target_gain` and the last left entry if the target is reached; else the best gain and 0.
    """
    T = node.H + 2 * node.l2_regularization
    inverse_T = 1 / T
    mean, base_gain = node.G * inverse_T, node.G * node.G * inverse_T - node.score - penalty
    cutoff = _compute_cutoff(gain_to_beat - base_gain, node.score, inverse_T)
    is_constrained = sign != 0 or node.lower_bound > -np.inf or node.upper_bound < np.inf
    left = load_pair(sums, histogram.offset) if histogram.missing_goes_left else make_pair(0, 0)
    min_right_count = node.min_samples_leaf * node.count_unit
    # Missing values alone on the left would duplicate the split that has them alone on the right.
    min_left_count = max(min_right_count, (get_lane(left, 1) & -node.count_unit) + node.count_unit)

    entry, best_gain = 1, 0.0
    while entry < histogram.length:
        left, G, packed_H = _accumulate_four_entries(sums, histogram.offset + entry, left)
        entry += 4
        G_left, H_left = to_floats(G), to_floats(packed_H & (node.count_unit - 1))
        H_right = node.H - H_left
        L, R = H_left + node.l2_regularization, H_right + node.l2_regularization
        D = G_left - L * mean
        if not (is_constrained or to_bitmask(cutoff * (L * R) < D * D)):
            continue

        is_valid = (packed_H >= min_left_count) & (node.packed_H - packed_H >= min_right_count)
        is_valid = is_valid & (H_left >= node.min_hessian) & (H_right >= node.min_hessian)
        if is_constrained:  # a node with the value v scores −G·v, as in HistGradientBoosting
            left_value = _clip_lanes((0.0 - G_left) / L, node.lower_bound, node.upper_bound)
            right_value = _clip_lanes((G_left - node.G) / R, node.lower_bound, node.upper_bound)
            is_valid = is_valid & ((right_value - left_value) * sign >= 0.0)
            gains = (G_left - node.G) * right_value - G_left * left_value - (node.score + penalty)
        else:
            gains = D * D * T / (L * R) + base_gain
        gains = select_lanes(is_valid, gains, 0.0)
        reached_lanes = to_bitmask(gains >= target_gain)
        if reached_lanes:
            return target_gain, entry - 4 + _count_trailing_zeros(reached_lanes)
        best_gain = max(best_gain, _get_max_lane(gains))
        cutoff = max(cutoff, _compute_cutoff(best_gain - base_gain, node.score, inverse_T))
    return best_gain, 0


@inlined
def scan_class_weights(
    sums: Ints2D,
    layer_stride: int,
    histogram: FeatureHistogram,
    node: ParentNode,
    totals: Ints2D,
    is_gini: bool,
    left_sums: Ints2D,
    target_gain: float,
) -> tuple[float, int]:
    """Scan a histogram of class weights under the GINI or the ERROR criterion.

    `totals` holds the node's pair for each layer, and `left_sums` is a buffer of one pair for each
    layer. The other arguments and the result are as in `scan_gradients`.
    """
    for layer in range(len(left_sums)):
        missing = load_pair(sums, histogram.offset + layer * layer_stride)
        store_pair(left_sums, layer, missing if histogram.missing_goes_left else make_pair(0, 0))
    zero_pair = make_pair(0.0, 0.0)
    zeros = best_gains = transpose_pairs(zero_pair, zero_pair, zero_pair, zero_pair)[0]
    for entry in range(1, histogram.length, 4):
        W_left = left = right = zeros
        for layer in range(len(left_sums)):
            offset = histogram.offset + layer * layer_stride + entry
            total, evens, odds = _accumulate_four_entries(sums, offset, load_pair(left_sums, layer))
            store_pair(left_sums, layer, total)
            even, odd = to_floats(evens), to_floats(odds)
            W_left += even + odd
            left = _reduce_classes(left, even, odd, is_gini)
            right = _reduce_classes(right, totals[layer, 0] - even, totals[layer, 1] - odd, is_gini)
        W_right = node.H - W_left
        scores = (left * W_right + right * W_left) / (W_left * W_right) if is_gini else left + right
        gains = select_lanes((W_left > 0.0) & (W_right > 0.0), scores - node.score, 0.0)
        reached_lanes = to_bitmask(gains >= target_gain)
        if reached_lanes:
            return target_gain, entry + _count_trailing_zeros(reached_lanes)
        best_gains = select_lanes(gains > best_gains, gains, best_gains)
    return _get_max_lane(best_gains), 0


@inlined
def _compute_cutoff(excess_gain: float, score: float, inverse_T: float) -> float:
    """Return a lower bound on the D²/(L·R) of a threshold that adds `excess_gain`."""
    return (excess_gain * (1 - _PRUNING_TOLERANCE) - _PRUNING_TOLERANCE * score) * inverse_T


@inlined
def _reduce_classes(accumulator: Vector, even: Vector, odd: Vector, is_gini: bool) -> Vector:
    """Accumulate two more class weights into Σₖ Wₖ² if `is_gini`, and else into maxₖ Wₖ."""
    if is_gini:
        return accumulator + (even * even + odd * odd)
    larger = select_lanes(even > odd, even, odd)
    return select_lanes(larger > accumulator, larger, accumulator)


@inlined
def _accumulate_four_entries(
    sums: Ints2D, offset: int, total: Vector
) -> tuple[Vector, Vector, Vector]:
    """Add four entries to the pair `total`. Return it, and the prefix sums of each of its lanes."""
    first = total + load_pair(sums, offset)
    second = first + load_pair(sums, offset + 1)
    third = second + load_pair(sums, offset + 2)
    fourth = third + load_pair(sums, offset + 3)
    lane_0, lane_1 = transpose_pairs(first, second, third, fourth)
    return fourth, lane_0, lane_1


@inlined
def _clip_lanes(values: Vector, lower_bound: float, upper_bound: float) -> Vector:
    values = select_lanes(values >= lower_bound, values, lower_bound)
    return select_lanes(upper_bound >= values, values, upper_bound)


@inlined
def _get_max_lane(values: Vector) -> float:
    low_half = max(get_lane(values, 0), get_lane(values, 1))
    return max(low_half, max(get_lane(values, 2), get_lane(values, 3)))


@inlined
def _count_trailing_zeros(bits: int) -> int:
    return count_bits((bits & -bits) - 1)
