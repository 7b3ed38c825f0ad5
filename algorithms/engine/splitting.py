"""Find a node's best split: its feature, its threshold, and the side of the missing values.

A categorical feature is sorted by G/H, or by the fraction of one of two classes. The best of all
2ᴸ subsets of L categories is then a prefix (Fisher, 1958). With more classes, the order of each
class is tried.

With many categories, the best subset has a large gain even on pure noise: about (2/π)·Σg²/Σh per
category. Gradient trees subtract that from the gain.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from algorithms.engine.binning import BinnedData
from algorithms.engine.criteria import (
    TIE_TOLERANCE,
    FeatureHistogram,
    ParentNode,
    scan_class_weights,
    scan_gradients,
)
from algorithms.engine.histogram import (
    FEATURE_STRIDE,
    CompactHistogram,
    build_compact_histogram,
    gather_node_rows,
)
from algorithms.engine.jit.compiler import (
    Bytes1D,
    Floats1D,
    Floats2D,
    Indices1D,
    Ints1D,
    Ints2D,
    Struct,
    compiled,
    inlined,
)
from algorithms.engine.jit.intrinsics import from_bits, load_pair, make_pair, store_pair, to_bits
from algorithms.engine.rows import SEED, TrainingRows
from algorithms.engine.sampling import draw_columns, draw_threshold_quantile
from algorithms.engine.tree import GINI, NEWTON, NONE, GrowingTree

_ENTRY_MASK = 2**22 - 1
MAX_CATEGORIES = _ENTRY_MASK // 4
# Up to this many categories gain no more from noise than the thresholds of a numeric feature do.
_UNPENALIZED_CATEGORIES = 8
_CATEGORY_PENALTY = 0.75  # slightly above 2/π


@dataclass
class Splitter(Struct):
    """One thread's state for the split search. The threads share `sums` and `gains`."""

    sums: Ints2D  # as in `HistogramBuilder`
    layer_count: int
    layer_stride: int
    monotonic_cst: Ints1D  # [feature]
    max_features: int
    has_random_thresholds: bool
    thread_features: Ints1D  # the features that this thread searches
    gains: Floats2D  # [node % 2, feature]: siblings are searched together
    is_column_drawn: Bytes1D
    left_sums: Ints2D  # the buffer of `scan_class_weights`
    goes_right: Bytes1D  # [bin], for the split that is being applied
    compact: CompactHistogram
    collapsed_offset: int  # of the histogram that `_collapse_histogram` writes

    sorted_offset: int  # of the sorted histogram, whose entry r + 1 is the category of rank r
    hessian_mask: int  # removes the row count from a hessian; 0 in a classification tree
    sort_keys: Floats1D
    ranked_entries: Indices1D  # [rank]: the category's entry in the unsorted histogram


class Split(NamedTuple):
    """A threshold in one feature's histogram."""

    histogram: FeatureHistogram  # for a categorical feature, the sorted one
    last_left_entry: int
    is_compacted: bool  # whether entries map to bins through `CompactHistogram.entry_bins`


@compiled
def search_node(
    data: BinnedData,
    rows: TrainingRows,
    splitter: Splitter,
    tree: GrowingTree,
    node: int,
    best_feature: int,
) -> Split:
    """Search the features of `node`, in one of two modes.

    If `best_feature` is NONE, record the best gain of each of this thread's features in
    `splitter.gains`; a feature that trails an earlier one may get an underestimate. Otherwise,
    return the split of `best_feature` that reaches the node's recorded gain.

    This is one function because a call per feature would cost more than scanning a few bins.
    """
    sums, stride, layer_count = splitter.sums, splitter.layer_stride, tree.layer_count
    compact, left_sums, state = splitter.compact, splitter.left_sums, tree.states[node]
    parent, totals = _describe_parent(rows, tree, node), tree.totals[node * layer_count :]
    is_scoring, is_gini = best_feature == NONE, tree.criterion == GINI
    node_histogram, seed = state["histogram"], rows.sampling[SEED]
    is_random = splitter.has_random_thresholds
    gathered_count, best_gain, target_gain = NONE, 0.0, np.inf
    if not is_scoring:
        best_gain = target_gain = _compute_min_tied_gain(state["gain"], parent.score)
    elif splitter.max_features < len(data.features):
        draw_columns(splitter.is_column_drawn, splitter.max_features, seed, node)

    for i in range(len(splitter.thread_features) if is_scoring else 1):
        feature, feature_gain = splitter.thread_features[i] if is_scoring else best_feature, 0.0
        metadata, sign = data.features[feature], splitter.monotonic_cst[feature]
        if is_scoring and not splitter.is_column_drawn[metadata["column"]]:
            splitter.gains[node & 1, feature] = 0.0
            continue
        offset, entry_count = node_histogram + feature * FEATURE_STRIDE, metadata["bin_count"]
        if node_histogram == NONE or feature >= len(data.narrow_bins):
            if gathered_count == NONE:
                gathered_count = gather_node_rows(rows, compact, node)
            offset = compact.offset
            entry_count = build_compact_histogram(data, compact, gathered_count, feature)

        # A numeric feature is scanned with its missing values on the right and then on the left.
        scan_count = 1 + has_rows(sums, offset, layer_count, stride)
        if metadata["is_categorical"]:
            scan_count = 1 if layer_count == 1 else 2 * layer_count
        for scan in range(scan_count):
            histogram, penalty = FeatureHistogram(offset, entry_count, scan == 1), 0.0
            if metadata["is_categorical"]:
                category_count = _sort_categories(splitter, offset, entry_count, scan)
                histogram = FeatureHistogram(splitter.sorted_offset, category_count + 1, False)
                penalized_count = max(0, category_count - _UNPENALIZED_CATEGORIES)
                penalty = _CATEGORY_PENALTY * rows.dispersion * penalized_count
            scanned, drawn_entry = histogram, 0
            if is_random:
                quantile = draw_threshold_quantile(seed, state["path"], metadata["column"])
                scanned = FeatureHistogram(splitter.collapsed_offset, 3, scan == 1)
                drawn_entry = _collapse_histogram(sums, histogram, quantile, scanned.offset)
            if tree.criterion == NEWTON:
                gain, last_left_entry = scan_gradients(
                    sums, scanned, parent, sign, penalty, best_gain, target_gain
                )
            else:
                gain, last_left_entry = scan_class_weights(
                    sums, stride, scanned, parent, totals, is_gini, left_sums, target_gain
                )
            if last_left_entry:
                if is_random:  # collapsed entry 2 separates the missing values from all others
                    last_left_entry = drawn_entry if last_left_entry == 1 else histogram.length - 1
                return Split(histogram, last_left_entry, entry_count < metadata["bin_count"])
            feature_gain, best_gain = max(feature_gain, gain), max(best_gain, gain)
        splitter.gains[node & 1, feature] = feature_gain
    return Split(FeatureHistogram(0, 0, False), 0, False)


@inlined
def choose_feature(data: BinnedData, splitter: Splitter, tree: GrowingTree, node: int) -> bool:
    """Record the best feature of `node` and its gain, after all threads have searched.

    A tie goes to the lower column index.

    Returns:
        Whether any feature has a gain above rounding error.
    """
    state, gains, features, best_gain = tree.states[node], splitter.gains, data.features, 0.0
    for feature in range(len(features)):
        best_gain = max(best_gain, gains[node & 1, feature])
    if best_gain <= 8 * TIE_TOLERANCE * abs(state["score"]):
        return False
    min_gain, best_column = _compute_min_tied_gain(best_gain, state["score"]), len(features)
    for feature in range(len(features)):
        if gains[node & 1, feature] >= min_gain and features[feature]["column"] < best_column:
            best_column = features[feature]["column"]
            state["feature"], state["gain"] = feature, gains[node & 1, feature]
    return True


@inlined
def has_rows(sums: Ints2D, offset: int, layer_count: int, layer_stride: int) -> bool:
    """Return whether the histogram entry at `offset` is nonzero in any layer."""
    bits = 0
    for layer in range(layer_count):
        index = np.uint64(offset + layer * layer_stride)
        bits |= sums[index, 0] | sums[index, 1]
    return bits != 0


@inlined
def _describe_parent(rows: TrainingRows, tree: GrowingTree, node: int) -> ParentNode:
    state, first_layer = tree.states[node], node * tree.layer_count
    return ParentNode(
        G=float(tree.totals[first_layer, 0]),
        H=state["weight"],
        packed_H=tree.totals[first_layer, 1],
        count_unit=1 << rows.count_shift,
        score=state["score"],
        lower_bound=state["lower_bound"],
        upper_bound=state["upper_bound"],
        l2_regularization=tree.l2_units,
        min_hessian=tree.min_hessian_units,
        min_samples_leaf=tree.min_samples_leaf,
    )


@inlined
def _compute_min_tied_gain(gain: float, score: float) -> float:
    return gain - TIE_TOLERANCE * (gain + abs(score))


@compiled
def _collapse_histogram(
    sums: Ints2D, histogram: FeatureHistogram, quantile: float, target: int
) -> int:
    """Reduce `histogram` to the threshold at `quantile` of those between its nonempty entries.

    Writes three entries at offset `target`: the missing values, and the sums on the left and the
    right of the threshold. Returns the last left entry of `histogram`.
    """
    total, nonempty_count = make_pair(0, 0), 0
    for entry in range(1, histogram.length):
        total += load_pair(sums, histogram.offset + entry)
        nonempty_count += sums[np.uint64(histogram.offset + entry), 1] != 0
    remaining_count = min(1 + int(quantile * (nonempty_count - 1)), nonempty_count)
    left, last_left_entry = make_pair(0, 0), 0
    while remaining_count:
        last_left_entry += 1
        left += load_pair(sums, histogram.offset + last_left_entry)
        remaining_count -= sums[np.uint64(histogram.offset + last_left_entry), 1] != 0
    store_pair(sums, target, load_pair(sums, histogram.offset))
    store_pair(sums, target + 1, left)
    store_pair(sums, target + 2, total - left)
    return last_left_entry


@compiled
def _sort_categories(splitter: Splitter, offset: int, entry_count: int, statistic: int) -> int:
    """Write the nonempty entries at `offset` to the sorted histogram; return their count.

    The sort key is `statistic` (the gradient, or a class's weight) divided by the entry's weight.
    """
    sums, stride, layer_count = splitter.sums, splitter.layer_stride, splitter.layer_count
    keys, ranked_entries, mask = splitter.sort_keys, splitter.ranked_entries, splitter.hessian_mask
    count = 0
    for entry in range(entry_count):
        packed_hessian = sums[np.uint64(offset + entry), 1]
        weight = packed_hessian & mask
        if not mask:
            for layer in range(layer_count):
                index = np.uint64(offset + layer * stride + entry)
                weight += sums[index, 0] + sums[index, 1]
        numerator = sums[np.uint64(offset + (statistic >> 1) * stride + entry), statistic & 1]
        ratio = numerator / max(weight, 1) + 1e-300
        # The entry replaces the key's low bits, so keys are distinct and rounding decides no tie.
        keys[count] = from_bits((to_bits(ratio) + _ENTRY_MASK // 2) & ~_ENTRY_MASK | entry)
        count += (weight | packed_hessian) > 0
    _sort_keys(keys, count)
    for rank in range(count):
        ranked_entries[rank] = to_bits(keys[rank]) & _ENTRY_MASK
    for layer in range(layer_count):
        source, target = offset + layer * stride, splitter.sorted_offset + layer * stride + 1
        for rank in range(count):
            store_pair(sums, target + rank, load_pair(sums, source + ranked_entries[rank]))
        for rank in range(count, count + 3):
            store_pair(sums, target + rank, 0)
    return count


@inlined
def _sort_keys(keys: Floats1D, count: int) -> None:
    """Sort `keys[:count]` by Shellsort, which compiles much faster than Numba's own sort."""
    stride = count
    while stride > 1:
        stride = stride * 3 // 8 if stride > 12 else 1
        for i in range(stride, count):
            key, j = keys[i], i
            while j >= stride and keys[np.uint64(j - stride)] > key:
                keys[np.uint64(j)] = keys[np.uint64(j - stride)]
                j -= stride
            keys[np.uint64(j)] = key
