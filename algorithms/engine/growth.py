"""The kernel that grows a tree. Every thread of a pool runs it, synchronized by barriers.

Each new leaf is searched for its best split, and becomes *splittable* if it has one. With
`max_leaf_nodes`, the splittable node with the highest gain is split next. Without, the order does
not affect the tree, so the newest is split, whose rows and histogram are still in the cache.
"""

from dataclasses import dataclass

import numpy as np

from algorithms.engine.binning import BinnedData, compute_midpoint
from algorithms.engine.criteria import TIE_TOLERANCE
from algorithms.engine.histogram import (
    SUBTRACT,
    HistogramBuilder,
    HistogramSlice,
    build_histogram,
    update_histogram,
)
from algorithms.engine.jit.compiler import Bytes1D, Floats1D, Kernel, Struct, inlined
from algorithms.engine.jit.intrinsics import load_pair, make_pair, store_pair
from algorithms.engine.jit.threads import wait_at_barrier
from algorithms.engine.rows import (
    TrainingRows,
    choose_scales,
    count_rows,
    fill_root,
    finalize_leaf,
    partition_rows,
)
from algorithms.engine.splitting import Split, Splitter, choose_feature, has_rows, search_node
from algorithms.engine.tree import NEWTON, NONE, GrowingTree, add_leaf


@dataclass
class Workspace(Struct):
    """All the state of one thread."""

    data: BinnedData
    rows: TrainingRows
    builder: HistogramBuilder
    splitter: Splitter
    tree: GrowingTree


@Kernel
def grow_trees(workspace: Workspace, is_persistent: bool) -> tuple[int, int]:
    """Grow a tree in `workspace.tree`, from the pairs in `workspace.rows`.

    Args:
        workspace: This thread's state.
        is_persistent: Whether to keep joining the other threads' trees until the pool is closed.

    Returns:
        The tree's node count and bitset count.
    """
    data, rows, builder = workspace.data, workspace.rows, workspace.builder
    splitter, tree = workspace.splitter, workspace.tree
    barrier, thread_count, states = rows.barrier, rows.thread_count, tree.states
    max_node_count = 2 * tree.max_leaf_nodes - 1
    while True:
        wait_at_barrier(barrier, thread_count)
        _initialize_root(rows, tree)
        node_count, bitset_count = 1, 0
        smaller, larger = 0, NONE  # the new leaves that have not been searched yet
        while True:
            if smaller != NONE:
                _build_child_histograms(data, rows, builder, tree, smaller, larger)
                for node in (smaller, larger):
                    if node != NONE and states[node]["can_split"]:
                        search_node(data, rows, splitter, tree, node, NONE)
                wait_at_barrier(barrier, thread_count)
                # Depth first, splitting the smaller child first bounds the stack by log₂(rows).
                for node in (larger, smaller):
                    if node != NONE:
                        _push_or_finalize(data, rows, splitter, tree, node)
            if tree.splittable_count == 0 or node_count == max_node_count:
                break

            node, left = _pop_splittable_node(tree), node_count
            feature = states[node]["feature"]
            split = search_node(data, rows, splitter, tree, node, feature)
            _add_children(rows, splitter, tree, node, split, left)
            _route_bins(data, splitter, tree, node, split, bitset_count)
            node_count += 2
            bitset_count += data.features[feature]["is_categorical"]

            can_split = states[left]["can_split"] or states[left + 1]["can_split"]
            is_final = not can_split or node_count == max_node_count
            partition_rows(data, rows, node, feature, splitter.goes_right, left, is_final)
            if is_final:
                smaller = NONE
                _release_histogram(tree, node)
            else:
                wait_at_barrier(barrier, thread_count)
                is_right_larger = count_rows(rows.spans, left + 1) > count_rows(rows.spans, left)
                smaller, larger = left + 1 - is_right_larger, left + is_right_larger
                states[larger]["histogram"] = states[node]["histogram"]

        for i in range(tree.splittable_count):
            finalize_leaf(rows, tree.splittable_nodes[i])
        wait_at_barrier(barrier, thread_count)
        if not is_persistent:
            return node_count, bitset_count


@inlined
def _initialize_root(rows: TrainingRows, tree: GrowingTree) -> None:
    choose_scales(rows, tree.criterion != NEWTON)
    fill_root(rows, tree.criterion != NEWTON)
    for layer in range(tree.layer_count):
        total = make_pair(0, 0)
        for thread in range(rows.thread_count):
            total += load_pair(rows.root_sums, thread * tree.layer_count + layer)
        store_pair(tree.totals, layer, total)
    add_leaf(tree, rows, 0, 0, -np.inf, np.inf)
    tree.states[0]["path"] = 1
    free_histograms, histograms = tree.free_histograms, tree.histograms
    tree.splittable_count, tree.free_count = 0, len(histograms)
    for i in range(len(histograms)):
        free_histograms[i] = histograms[i]


@inlined
def _build_child_histograms(
    data: BinnedData,
    rows: TrainingRows,
    builder: HistogramBuilder,
    tree: GrowingTree,
    smaller: int,
    larger: int,
) -> None:
    """Build the histogram of `smaller`, and subtract it from the parent's, which `larger` owns."""
    states, min_rows, can_subtract = tree.states, tree.min_histogram_rows, False
    if larger != NONE:
        if count_rows(rows.spans, larger) < min_rows or not states[larger]["can_split"]:
            _release_histogram(tree, larger)
        can_subtract = states[larger]["histogram"] != NONE
    for child in (smaller, larger):
        if child == NONE:
            break
        state = states[child]
        if child == larger and can_subtract:
            target = HistogramSlice(state["histogram"], builder.first_feature, builder.stop_feature)
            update_histogram(data, builder, target, SUBTRACT, states[smaller]["histogram"])
        elif can_subtract or (state["can_split"] and count_rows(rows.spans, child) >= min_rows):
            tree.free_count -= 1
            state["histogram"] = tree.free_histograms[tree.free_count]
            build_histogram(data, rows, builder, child, state["histogram"], tree.totals)


@inlined
def _push_or_finalize(
    data: BinnedData, rows: TrainingRows, splitter: Splitter, tree: GrowingTree, node: int
) -> None:
    is_splittable = tree.states[node]["can_split"] and choose_feature(data, splitter, tree, node)
    if is_splittable:
        tree.splittable_nodes[tree.splittable_count] = node
        tree.splittable_count += 1
    else:
        finalize_leaf(rows, node)
    if not is_splittable or tree.free_count < 2:  # the next split may need two histograms
        _release_histogram(tree, node)


@inlined
def _pop_splittable_node(tree: GrowingTree) -> int:
    stack, states = tree.splittable_nodes, tree.states
    tree.splittable_count = top_index = best_index = tree.splittable_count - 1
    if tree.is_best_first:
        best_gain = states[stack[top_index]]["gain"]
        for i in range(top_index):
            if states[np.uint64(stack[i])]["gain"] > best_gain:
                best_index, best_gain = i, states[stack[i]]["gain"]
    node, stack[best_index] = stack[best_index], stack[top_index]
    return node


@inlined
def _release_histogram(tree: GrowingTree, node: int) -> None:
    state = tree.states[node]
    if state["histogram"] != NONE:
        tree.free_histograms[tree.free_count], state["histogram"] = state["histogram"], NONE
        tree.free_count += 1


@inlined
def _add_children(
    rows: TrainingRows, splitter: Splitter, tree: GrowingTree, node: int, split: Split, left: int
) -> None:
    """Add the leaves `left` and `left + 1` as the children of `node`."""
    sums, totals, layer_count, states = splitter.sums, tree.totals, tree.layer_count, tree.states
    for layer in range(layer_count):
        offset, left_total = split.histogram.offset + layer * splitter.layer_stride, make_pair(0, 0)
        for entry in range(1 - split.histogram.missing_goes_left, split.last_left_entry + 1):
            left_total += load_pair(sums, offset + entry)
        right_total = load_pair(totals, node * layer_count + layer) - left_total
        store_pair(totals, left * layer_count + layer, left_total)
        store_pair(totals, (left + 1) * layer_count + layer, right_total)

    state, record = states[node], tree.nodes[node]
    record["left_child"] = left
    record["gain"] = state["gain"] / rows.gradient_scale * rows.hessian_scale / rows.gradient_scale
    for child in range(left, left + 2):
        add_leaf(tree, rows, child, record["depth"] + 1, state["lower_bound"], state["upper_bound"])
        states[child]["path"] = np.uint64(2) * state["path"] + np.uint64(child - left)
    sign = splitter.monotonic_cst[state["feature"]]
    if sign:  # the midpoint of the children's values bounds both subtrees
        low_child, high_child = states[left + (sign < 0)], states[left + (sign > 0)]
        midpoint = (low_child["value"] + high_child["value"]) / 2
        low_child["upper_bound"] = high_child["lower_bound"] = midpoint


@inlined
def _route_bins(
    data: BinnedData,
    splitter: Splitter,
    tree: GrowingTree,
    node: int,
    split: Split,
    bitset_index: int,
) -> None:
    """Write each bin's side to `splitter.goes_right`, and the threshold or bitset to `node`."""
    record, metadata = tree.nodes[node], data.features[tree.states[node]["feature"]]
    goes_right, bin_count, histogram = splitter.goes_right, metadata["bin_count"], split.histogram
    entry_bins = splitter.compact.entry_bins
    # Values that are absent from the node's training rows go to the child with more weight.
    left, right = tree.states[record["left_child"]], tree.states[record["left_child"] + 1]
    missing_goes_right = right["weight"] >= left["weight"] * (1 - TIE_TOLERANCE)

    if metadata["is_categorical"]:
        ranked_entries, bitset = splitter.ranked_entries, tree.bitsets[bitset_index]
        for rank in range(histogram.length - 1):
            if ranked_entries[rank] == 0:
                missing_goes_right = rank >= split.last_left_entry
        _fill_range(goes_right, 0, bin_count, missing_goes_right)
        _fill_range(bitset, 0, len(bitset), 255 * missing_goes_right)
        for rank in range(histogram.length - 1):
            entry = ranked_entries[rank]
            bin = np.int64(entry_bins[entry] if split.is_compacted and entry else entry)
            goes_right[bin] = rank >= split.last_left_entry
            bitset[bin >> 3] ^= (goes_right[bin] ^ missing_goes_right) << (bin & 7)
        record["bitset_index"] = bitset_index
    else:
        sums, layer_count, stride = splitter.sums, tree.layer_count, splitter.layer_stride
        offset, length = histogram.offset, histogram.length
        if has_rows(sums, offset, layer_count, stride):
            missing_goes_right = not histogram.missing_goes_left
        low, high, last_left_bin = split.last_left_entry, split.last_left_entry + 1, bin_count - 1
        while high < length and not has_rows(sums, offset + high, layer_count, stride):
            high += 1
        if high < length:  # otherwise only the missing values go right
            if split.is_compacted:
                low, high = entry_bins[low], entry_bins[high]
            edges = data.edges[metadata["edge_offset"] :]
            last_left_bin, record["threshold"] = _find_threshold(edges, data.is_exact, low, high)
        _fill_range(goes_right, 1, last_left_bin + 1, 0)
        _fill_range(goes_right, last_left_bin + 1, bin_count, 1)
    record["column"], record["missing_goes_right"] = metadata["column"], missing_goes_right
    goes_right[0] = missing_goes_right


@inlined
def _find_threshold(edges: Floats1D, is_exact: bool, low: int, high: int) -> tuple[int, float]:
    """Return the last left bin and the threshold, halfway between the bins `low` and `high`."""
    if not is_exact:
        last_left_bin = (low + high - 1) >> 1
        return last_left_bin, edges[last_left_bin - 1]
    threshold = compute_midpoint(edges[low - 1], edges[high - 1])
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if edges[middle - 1] <= threshold else (low, middle)
    return low, threshold


@inlined
def _fill_range(array: Bytes1D, start: int, stop: int, value: int) -> None:
    for i in range(start, stop):
        array[np.uint64(i)] = value
