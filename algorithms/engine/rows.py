"""The training rows while a tree grows: their statistics, and their partition among the nodes.

A row's *pair* is its gradient and hessian. In a classification tree it is the row's weight, in lane
0 for an even class and in lane 1 for an odd one, and classes 2k and 2k + 1 are summed in *layer* k.
A gradient tree has one layer.

Pairs are converted to fixed point, so that their sums are exact. The tree is then independent of
the thread count, and histogram subtraction leaves exact zeros in empty bins. A unit is about 2⁻⁵⁰
of the sum of all magnitudes, which is the rounding error of a float sum.

The bits above a hessian hold a 1, so that a sum of hessians also counts its rows. With many rows
the count takes some of the hessian's bits: a million rows leave it 42.
"""

from dataclasses import dataclass

import numpy as np

from algorithms.engine.binning import BinnedData
from algorithms.engine.jit.compiler import (
    Bytes1D,
    Floats1D,
    Floats2D,
    Indices1D,
    Ints1D,
    Ints2D,
    Ints3D,
    Struct,
    compiled,
    inlined,
)
from algorithms.engine.jit.intrinsics import (
    Vector,
    from_bits,
    get_lane,
    load_pair,
    load_two_pairs,
    make_pair,
    store_pair,
    to_bits,
)
from algorithms.engine.jit.threads import get_thread_range, wait_at_barrier

SEED, IN_BAG_COUNT = range(2)  # indices of `TrainingRows.sampling`
# In-bag rows are fitted. Out-of-bag rows are left out by subsampling, but still need a leaf.
IN_BAG, OUT_OF_BAG = range(2)
CHUNK_ROWS = 4096

_FIXED_POINT_BITS = 51
# Adding this to a float below 2⁵¹ leaves the nearest integer in the low bits of the mantissa.
_ROUNDING_BIAS = 1.5 * 2.0**52
_ROUNDING_BIAS_BITS = int(np.float64(_ROUNDING_BIAS).view(np.int64))
_EXPONENT_MASK = 0x7FF << 52
_MAGNITUDE_MASK = 2**63 - 1


@dataclass
class TrainingRows(Struct):
    """One thread's view of the training rows. The threads share the arrays."""

    thread: int
    thread_count: int
    barrier: Ints1D

    float_pairs: Floats2D  # [row, 2], zero-padded to an even row count
    pairs: Ints2D  # the same memory, after conversion to fixed point
    weight: Floats1D  # empty if the rows are unweighted
    row_layers: Indices1D  # ascending; empty if there is one layer
    sampling: Ints1D  # SEED and IN_BAG_COUNT of the next tree
    bag: Indices1D  # the in-bag rows, then the others; unused if all rows are in the bag
    order: Indices1D  # a double buffer: a node's rows are in the other half from its parent's
    spans: Ints3D  # [2 * thread + IN_BAG or OUT_OF_BAG, node, start or stop] in `order`
    leaves: Indices1D  # [row]: the output

    chunk_sums: Floats2D  # [chunk]: Σ|g|, Σ|h| and Σg²
    root_sums: Ints2D  # [thread * layer_count + layer, 2]
    count_shift: int  # the lowest bit of the row count in a hessian
    gradient_scale: float = 1.0
    hessian_scale: float = 1.0
    dispersion: float = 0.0  # Σg²/Σh


def compute_count_shift(row_count: int) -> int:
    """Return the lowest bit of a hessian sum that holds a count of up to `row_count` rows."""
    return min(_FIXED_POINT_BITS, 63 - row_count.bit_length())


@inlined
def to_floats(integers: Vector) -> Vector:
    """Convert `integers` below 2⁵¹ to floats. Most processors have no SIMD instruction for it."""
    return from_bits(integers + _ROUNDING_BIAS_BITS) - _ROUNDING_BIAS


@inlined
def count_rows(spans: Ints3D, node: int) -> int:
    """Count the in-bag rows of `node`."""
    count = 0
    for span in range(IN_BAG, len(spans), 2):
        count += spans[span, node, 1] - spans[span, node, 0]
    return count


@inlined
def find_layer_run(
    row_layers: Indices1D, order: Indices1D, start: int, stop: int
) -> tuple[int, int]:
    """Return the layer of row `order[start]`, and the end of that layer's run before `stop`."""
    if len(row_layers) == 0:
        return 0, stop
    layer = row_layers[order[start]]
    while stop - start > 1:
        middle = (start + stop) >> 1
        start, stop = (middle, stop) if row_layers[order[middle]] == layer else (start, middle)
    return layer, stop


@compiled
def choose_scales(rows: TrainingRows, is_classification: bool) -> None:
    """Multiply the pairs of `rows` by their weights, and set the fixed-point scales."""
    pairs, weight, chunk_sums = rows.float_pairs, rows.weight, rows.chunk_sums
    # Fixed chunks make the order of this floating-point sum independent of the thread count.
    first_chunk, stop_chunk = get_thread_range(len(chunk_sums), rows.thread, rows.thread_count)
    for chunk in range(first_chunk, stop_chunk):
        start, stop = chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, len(pairs))
        for row in range(start, min(stop, len(weight))):
            store_pair(pairs, row, load_pair(pairs, row) * weight[np.uint64(row)])
        magnitudes = squares = from_bits(to_bits(load_two_pairs(pairs, start)) & 0)
        for i in range(start >> 1, stop >> 1):
            two_pairs = load_two_pairs(pairs, 2 * i)
            magnitudes += from_bits(to_bits(two_pairs) & _MAGNITUDE_MASK)
            squares += two_pairs * two_pairs
        chunk_sums[chunk, 0] = get_lane(magnitudes, 0) + get_lane(magnitudes, 2)
        chunk_sums[chunk, 1] = get_lane(magnitudes, 1) + get_lane(magnitudes, 3)
        chunk_sums[chunk, 2] = get_lane(squares, 0) + get_lane(squares, 2)
    wait_at_barrier(rows.barrier, rows.thread_count)

    gradient_sum = hessian_sum = square_sum = 0.0
    for chunk in range(len(chunk_sums)):
        gradient_sum += chunk_sums[chunk, 0]
        hessian_sum += chunk_sums[chunk, 1]
        square_sum += chunk_sums[chunk, 2]
    if is_classification:
        scale = _compute_scale(gradient_sum + hessian_sum, _FIXED_POINT_BITS)
        rows.gradient_scale = rows.hessian_scale = scale
    else:
        rows.gradient_scale = scale = _compute_scale(gradient_sum, _FIXED_POINT_BITS)
        rows.hessian_scale = _compute_scale(hessian_sum, rows.count_shift)
        rows.dispersion = square_sum * scale * scale / max(hessian_sum * rows.hessian_scale, 1.0)


@inlined
def _compute_scale(total: float, bit_count: int) -> float:
    """Return the largest power of two that scales `total` to less than 2^(`bit_count` − 1)."""
    return (1 << (bit_count - 2)) / from_bits(to_bits(max(total, 1e-280)) & _EXPONENT_MASK)


@compiled
def fill_root(rows: TrainingRows, is_classification: bool) -> None:
    """Assign this thread's `rows` to the root; convert the in-bag pairs and sum them."""
    order, bag, spans, in_bag_count = rows.order, rows.bag, rows.spans, rows.sampling[IN_BAG_COUNT]
    start, stop, is_bag_full = 0, 0, in_bag_count == len(bag)
    for subset in (OUT_OF_BAG, IN_BAG):
        offset = 0 if subset == IN_BAG else in_bag_count
        count = in_bag_count if subset == IN_BAG else len(bag) - in_bag_count
        start, stop = get_thread_range(count, rows.thread, rows.thread_count)
        span = 2 * rows.thread + subset
        spans[span, 0, 0], spans[span, 0, 1] = offset + start, offset + stop
        for i in range(np.uint64(offset + start), np.uint64(offset + stop)):
            order[i] = np.uint32(i) if is_bag_full else bag[i]

    float_pairs, pairs, root_sums = rows.float_pairs, rows.pairs, rows.root_sums
    scales = make_pair(rows.gradient_scale, rows.hessian_scale)
    biases = make_pair(0, 0 if is_classification else 1 << rows.count_shift) - _ROUNDING_BIAS_BITS
    layer_count = len(root_sums) // rows.thread_count
    for layer in range(layer_count):
        store_pair(root_sums, rows.thread * layer_count + layer, 0)
    while start < stop:
        layer, run_stop = find_layer_run(rows.row_layers, order, start, stop)
        total = make_pair(0, 0)
        for i in range(np.uint64(start), np.uint64(run_stop)):
            pair = to_bits(load_pair(float_pairs, order[i]) * scales + _ROUNDING_BIAS) + biases
            store_pair(pairs, order[i], pair)
            total += pair
        store_pair(root_sums, rows.thread * layer_count + layer, total)
        start = run_stop
    wait_at_barrier(rows.barrier, rows.thread_count)


@compiled
def partition_rows(
    data: BinnedData,
    rows: TrainingRows,
    node: int,
    feature: int,
    goes_right: Bytes1D,
    left: int,
    is_final: bool,
) -> None:
    """Partition this thread's rows of a node between its children.

    Args:
        data: The binned matrix.
        rows: The rows, whose `order` and `spans` are updated.
        node: The node that is split.
        feature: The feature of the split.
        goes_right: For each bin of `feature`, 1 if it goes to the right child.
        left: The left child. The right child is `left + 1`.
        is_final: Whether both children are leaves. If so, only `rows.leaves` is updated.
    """
    order, spans, leaves = rows.order, rows.spans, rows.leaves
    narrow_bins, wide_bins = data.narrow_bins, data.wide_bins
    for span in range(2 * rows.thread, 2 * rows.thread + 2):
        start, stop = spans[span, node, 0], spans[span, node, 1]
        new_start = start + len(leaves) if start < len(leaves) else start - len(leaves)
        source, target = order[start:stop], leaves if is_final else order[new_start:]
        if feature < len(narrow_bins):
            left_count = _route_rows(
                narrow_bins[feature], goes_right, source, target, left, is_final
            )
        else:
            left_count = _route_rows(
                wide_bins[feature - len(narrow_bins)], goes_right, source, target, left, is_final
            )
        spans[span, left, 0], spans[span, left + 1, 1] = new_start, new_start + len(source)
        spans[span, left, 1] = spans[span, left + 1, 0] = new_start + left_count


@inlined
def _route_rows(
    bins: np.ndarray,
    goes_right: Bytes1D,
    source: Indices1D,
    target: Indices1D,
    left: int,
    is_final: bool,
) -> int:
    if is_final:
        for i in range(len(source)):
            target[source[i]] = left + goes_right[bins[source[i]]]
        return 0
    # Fill `target` from both ends. Two stores per row cost less than a mispredicted branch.
    right_count, last_index = 0, len(source) - 1
    for i in range(len(source)):
        row = source[i]
        is_right = goes_right[bins[row]]
        target[np.uint64(i - right_count)] = target[np.uint64(last_index - right_count)] = row
        right_count += is_right
    return len(source) - right_count


@compiled
def finalize_leaf(rows: TrainingRows, node: int) -> None:
    """Record `node` in `rows.leaves` for this thread's rows of that node."""
    order, spans, leaves = rows.order, rows.spans, rows.leaves
    for span in range(2 * rows.thread, 2 * rows.thread + 2):
        for i in range(np.uint64(spans[span, node, 0]), np.uint64(spans[span, node, 1])):
            leaves[order[i]] = node
