"""Histograms: the sum of a node's pairs in each bin of each feature.

All histograms are stored in one array, `sums`, and are identified by their offset:

    sums[layer * layer_stride + histogram + feature * FEATURE_STRIDE + bin]

A feature's bins are followed by zeros, so that they can be scanned four at a time.

A node's histogram covers the narrow features. Dense ones are read from the row-major bins. For
sparse ones, each row lists only the *cells* (offsets in a histogram) that differ from the most
common bin, and that bin gets the remainder of the node's total.

Wide features and small nodes use a *compact* histogram instead: it covers one feature, is built for
one scan, and may have *entries* only for the nonempty bins.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from algorithms.engine.binning import MAX_NARROW_BINS, BinnedData
from algorithms.engine.jit.compiler import (
    Bytes2D,
    Indices1D,
    Ints1D,
    Ints2D,
    Kernel,
    Struct,
    Words1D,
    Words2D,
    compiled,
    inlined,
)
from algorithms.engine.jit.intrinsics import (
    Vector,
    count_bits,
    load_pair,
    load_two_pairs,
    load_word,
    prefetch,
    store_pair,
    store_two_pairs,
)
from algorithms.engine.jit.threads import wait_at_barrier
from algorithms.engine.rows import CHUNK_ROWS, IN_BAG, TrainingRows, count_rows, find_layer_run
from algorithms.engine.tree import NONE

# The padding maps the features' first bins to different cache sets.
FEATURE_STRIDE = MAX_NARROW_BINS + 20
CHUNK_WORDS = 8  # of eight bins each: one cache line of a row
CLEAR, ADD, SUBTRACT = range(3)

_DENSE_PREFETCH_ROWS = 32
_SPARSE_PREFETCH_ROWS = 8
_L2_CACHE_BYTES = 2**20
# The histograms of eight features fit in the L1 cache only with up to this many bins each.
_MAX_BINS_FOR_FULL_WORD = 128
_CELL_GROUP_SIZE = 4  # cell lists are padded to a multiple of this, so that their loop unrolls
_PADDING_BIN = MAX_NARROW_BINS + 4
_NONEMPTY_BITS, _ENTRY_OFFSET = 0, 1  # columns of `CompactHistogram.bitmap`


@dataclass
class HistogramBuilder(Struct):
    """One thread's view of the histograms. The threads share `sums`, and divide the features."""

    sums: Ints2D
    layer_count: int
    layer_stride: int
    first_feature: int
    stop_feature: int
    partial_histograms: Ints1D  # [thread]: the histogram of its rows of a large node
    min_row_parallel_rows: int  # fewer rows do not amortize summing the partial histograms
    cell_offsets: Ints1D  # [row], into `cells`
    cells: Indices1D
    chunk_pairs: Ints2D  # a copy of the pairs of one chunk of rows
    chunk_words: Words2D  # [word, row]: a copy of their bins


@dataclass
class CompactHistogram(Struct):
    """One thread's compact histogram, and its copy of the node's rows."""

    sums: Ints2D  # as in `HistogramBuilder`
    layer_count: int
    layer_stride: int
    offset: int  # into `sums`
    row_indices: Indices1D
    row_pairs: Ints2D
    row_layer_offsets: Ints1D
    row_entries: Indices1D
    bitmap: Ints2D  # [group of 64 bins, _NONEMPTY_BITS or _ENTRY_OFFSET]
    entry_bins: Indices1D  # [entry]: its bin


class HistogramSlice(NamedTuple):
    """A range of the features of the histogram at `offset`."""

    offset: int
    start: int
    stop: int


@inlined
def build_histogram(
    data: BinnedData,
    rows: TrainingRows,
    builder: HistogramBuilder,
    node: int,
    offset: int,
    totals: Ints2D,
) -> None:
    """Build the histogram of `node` at `offset`. `totals` is `GrowingTree.totals`.

    The threads divide a large node by rows, and a small one by features.
    """
    spans = rows.spans
    target = own_slice = HistogramSlice(offset, builder.first_feature, builder.stop_feature)
    is_row_parallel = (
        rows.thread_count > 1 and count_rows(spans, node) >= builder.min_row_parallel_rows
    )
    if is_row_parallel:
        target = HistogramSlice(builder.partial_histograms[rows.thread], 0, len(data.narrow_bins))
    update_histogram(data, builder, target, CLEAR, NONE)
    for thread in range(rows.thread_count):
        start, stop = spans[2 * thread + IN_BAG, node, 0], spans[2 * thread + IN_BAG, node, 1]
        while start < stop and (thread == rows.thread or not is_row_parallel):
            layer, run_stop = find_layer_run(rows.row_layers, rows.order, start, stop)
            row_indices = rows.order[start:run_stop]
            layer_offset = target.offset + layer * builder.layer_stride
            layer_slice = HistogramSlice(layer_offset, target.start, target.stop)
            _add_dense_rows(data, rows.pairs, builder, row_indices, layer_slice)
            if target.stop > data.dense_count:
                _add_sparse_rows(builder, row_indices, rows.pairs, layer_offset)
            start = run_stop
    if is_row_parallel:
        wait_at_barrier(rows.barrier, rows.thread_count)
        update_histogram(data, builder, own_slice, CLEAR, NONE)
        for thread in range(rows.thread_count):
            update_histogram(data, builder, own_slice, ADD, builder.partial_histograms[thread])
        wait_at_barrier(rows.barrier, rows.thread_count)
    if own_slice.stop > data.dense_count:
        for layer in range(builder.layer_count):
            total = load_pair(totals, node * builder.layer_count + layer)
            _fill_most_common_bins(data, builder.sums, offset + layer * builder.layer_stride, total)


@compiled
def update_histogram(
    data: BinnedData, builder: HistogramBuilder, target: HistogramSlice, operation: int, source: int
) -> None:
    """Apply `operation`: CLEAR `target`, or ADD or SUBTRACT the histogram at offset `source`."""
    sums, features = builder.sums, data.features
    for layer in range(builder.layer_count):
        for feature in range(target.start, target.stop):
            offset = layer * builder.layer_stride + feature * FEATURE_STRIDE
            target_offset, source_offset = target.offset + offset, source + offset
            for i in range(0, features[feature]["bin_count"], 2):
                if operation == CLEAR:
                    store_two_pairs(sums, target_offset + i, 0)
                else:
                    a = load_two_pairs(sums, target_offset + i)
                    b = load_two_pairs(sums, source_offset + i)
                    store_two_pairs(sums, target_offset + i, a + b if operation == ADD else a - b)


@compiled
def _add_dense_rows(
    data: BinnedData,
    pairs: Ints2D,
    builder: HistogramBuilder,
    row_indices: Indices1D,
    target: HistogramSlice,
) -> None:
    """Copy each chunk of rows to buffers that stay in the cache, and add it word by word."""
    bins, dense_count, last_index = data.row_major_bins, data.dense_count, len(row_indices) - 1
    sums, chunk_pairs, chunk_words = builder.sums, builder.chunk_pairs, builder.chunk_words
    features, exceeds_cache = data.features, len(pairs) * (dense_count + 16) > _L2_CACHE_BYTES
    for chunk_start in range(0, len(row_indices), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(row_indices) - chunk_start)
        for start in range(target.start, min(target.stop, dense_count), 8 * CHUNK_WORDS):
            stop = min(start + 8 * CHUNK_WORDS, target.stop, dense_count)
            word_count = (stop - start + 7) >> 3
            for i in range(row_count):
                if exceeds_cache:
                    prefetch_index = min(chunk_start + i + _DENSE_PREFETCH_ROWS, last_index)
                    prefetch_row = np.int64(row_indices[np.uint64(prefetch_index)])
                    prefetch(pairs, 16 * prefetch_row)
                    prefetch(bins, prefetch_row * dense_count + start)
                    prefetch(bins, prefetch_row * dense_count + stop - 1)
                row = np.int64(row_indices[np.uint64(chunk_start + i)])
                store_pair(chunk_pairs, i, load_pair(pairs, row))
                for word in range(CHUNK_WORDS):  # a constant trip count, so that the loop unrolls
                    if word < word_count:
                        chunk_words[word, i] = load_word(bins, row * dense_count + start + 8 * word)

            feature = start
            while feature < stop:
                word, byte = (feature - start) >> 3, (feature - start) & 7
                width = min(8 - byte, stop - feature)
                max_bin_count = features[feature + width - 1]["bin_count"]
                if width > 5 and max_bin_count > _MAX_BINS_FOR_FULL_WORD:
                    width = 4
                offset, words = target.offset + feature * FEATURE_STRIDE, chunk_words[word]
                _add_words(sums, offset, chunk_pairs, words[:row_count], 8 * byte, width)
                feature += width


@compiled
def _add_words(
    sums: Ints2D, offset: int, pairs: Ints2D, words: Words1D, shift: int, width: int
) -> None:
    """Add each row to `width` features, whose bins start at bit `shift` of the row's word."""
    for i in range(len(words)):
        pair, bins = load_pair(pairs, i), np.int64(words[i]) >> shift
        for k in range(8):
            if k < width:
                cell = offset + k * FEATURE_STRIDE + (bins >> 8 * k & 255)
                store_pair(sums, cell, load_pair(sums, cell) + pair)


def list_sparse_cells(data: BinnedData) -> tuple[Ints1D, Indices1D]:
    """Return `HistogramBuilder.cell_offsets` and `cells` for the sparse features of `data`."""
    bins = data.narrow_bins[data.dense_count :]
    skipped_bins = data.features["most_common_bin"][data.dense_count : len(data.narrow_bins)].copy()
    lengths = np.zeros(bins.shape[1] + 1 if len(bins) else 1, np.int64)
    for feature_bins, skipped_bin in zip(bins, skipped_bins.astype(np.uint8), strict=True):
        lengths[1:] += feature_bins != skipped_bin
    offsets = np.cumsum(lengths + -lengths % _CELL_GROUP_SIZE)
    cells = np.empty(offsets[-1] + 1, np.uint32)
    _fill_cells(bins, skipped_bins, offsets, cells, data.dense_count)
    return offsets, cells


@Kernel
def _fill_cells(
    bins: Bytes2D, skipped_bins: Ints1D, offsets: Ints1D, cells: Indices1D, first_feature: int
) -> None:
    for row in range(len(offsets) - 1):
        index = offsets[row]
        for feature in range(len(bins)):
            cells[index] = (first_feature + feature) * FEATURE_STRIDE + bins[feature, row]
            index += bins[feature, row] != skipped_bins[feature]
        while index < offsets[row + 1]:
            cells[index] = first_feature * FEATURE_STRIDE + _PADDING_BIN + index % 16
            index += 1


@compiled
def _add_sparse_rows(
    builder: HistogramBuilder, row_indices: Indices1D, pairs: Ints2D, histogram: int
) -> None:
    offsets, cells, sums = builder.cell_offsets, builder.cells, builder.sums
    last_index = len(row_indices) - 1
    for i in range(len(row_indices)):
        near_row = row_indices[np.uint64(min(i + _SPARSE_PREFETCH_ROWS, last_index))]
        far_row = row_indices[np.uint64(min(i + 2 * _SPARSE_PREFETCH_ROWS, last_index))]
        prefetch(offsets, 8 * far_row)
        prefetch(cells, 4 * offsets[near_row])
        prefetch(pairs, 16 * near_row)
        row = row_indices[i]
        pair, index, stop = load_pair(pairs, row), offsets[row], offsets[row + 1]
        while index < stop:
            for k in range(_CELL_GROUP_SIZE):
                cell = histogram + cells[np.uint64(index + k)]
                store_pair(sums, cell, load_pair(sums, cell) + pair)
            index += _CELL_GROUP_SIZE


@compiled
def _fill_most_common_bins(data: BinnedData, sums: Ints2D, histogram: int, total: Vector) -> None:
    features = data.features
    for feature in range(data.dense_count, len(data.narrow_bins)):
        offset, remainder = histogram + feature * FEATURE_STRIDE, total
        for bin in range(features[feature]["bin_count"]):
            remainder = remainder - load_pair(sums, offset + bin)
        store_pair(sums, offset + features[feature]["most_common_bin"], remainder)


@compiled
def gather_node_rows(rows: TrainingRows, compact: CompactHistogram, node: int) -> int:
    """Copy the in-bag rows of `node` from every thread's span to `compact`; return their count."""
    order, spans, pairs = rows.order, rows.spans, rows.pairs
    row_indices, row_pairs, count = compact.row_indices, compact.row_pairs, 0
    for span in range(IN_BAG, len(spans), 2):
        for i in range(np.uint64(spans[span, node, 0]), np.uint64(spans[span, node, 1])):
            row_indices[np.uint64(count)] = order[i]
            store_pair(row_pairs, count, load_pair(pairs, order[i]))
            count += 1
    row_layers, layer_offsets = rows.row_layers, compact.row_layer_offsets
    if len(row_layers):
        for j in range(count):
            layer_offsets[j] = row_layers[row_indices[j]] * compact.layer_stride
    return count


@compiled
def build_compact_histogram(
    data: BinnedData, compact: CompactHistogram, row_count: int, feature: int
) -> int:
    """Build the histogram of `feature` over the `row_count` rows that `compact` has gathered.

    Returns:
        The entry count. If it equals the feature's bin count, entry b is bin b. Otherwise
        `compact.entry_bins` holds each entry's bin.
    """
    entry_count, wide_index = data.features[feature]["bin_count"], feature - len(data.narrow_bins)
    if wide_index < 0:
        _gather_bins(data.narrow_bins[feature], compact.row_indices, compact.row_entries, row_count)
    else:
        _gather_bins(
            data.wide_bins[wide_index], compact.row_indices, compact.row_entries, row_count
        )
    if 2 * row_count < entry_count:
        entry_count = _rank_nonempty_bins(compact, row_count, (entry_count >> 6) + 1)
    for layer in range(compact.layer_count):
        _clear_entries(compact.sums, compact.offset + layer * compact.layer_stride, entry_count + 3)
    _scatter_pairs(compact, row_count)
    return entry_count


@inlined
def _gather_bins(bins: np.ndarray, row_indices: Indices1D, out: Indices1D, row_count: int) -> None:
    for i in range(row_count):
        out[i] = bins[row_indices[i]]


@inlined
def _rank_nonempty_bins(compact: CompactHistogram, row_count: int, word_count: int) -> int:
    """Replace each row's bin by its rank among bin 0 and the nonempty bins; count those."""
    entry_count = 0
    for word in range(word_count):
        compact.bitmap[word, _NONEMPTY_BITS] = word == 0
    for i in range(row_count):
        bin = np.int64(compact.row_entries[i])
        compact.bitmap[bin >> 6, _NONEMPTY_BITS] |= 1 << (bin & 63)
    for word in range(word_count):
        compact.bitmap[word, _ENTRY_OFFSET] = entry_count
        entry_count += count_bits(compact.bitmap[word, _NONEMPTY_BITS])
    for i in range(row_count):
        bin = np.int64(compact.row_entries[i])
        lower_bins = compact.bitmap[bin >> 6, _NONEMPTY_BITS] & ((1 << (bin & 63)) - 1)
        entry = np.uint32(compact.bitmap[bin >> 6, _ENTRY_OFFSET] + count_bits(lower_bins))
        compact.row_entries[i], compact.entry_bins[entry] = entry, bin
    return entry_count


@inlined
def _clear_entries(sums: Ints2D, offset: int, count: int) -> None:
    for entry in range(0, count, 2):
        store_two_pairs(sums, offset + entry, 0)


@inlined
def _scatter_pairs(compact: CompactHistogram, row_count: int) -> None:
    sums, offset, pairs = compact.sums, compact.offset, compact.row_pairs
    layer_offsets, entries = compact.row_layer_offsets, compact.row_entries
    for i in range(row_count):
        cell = offset + layer_offsets[i] + entries[i]
        store_pair(sums, cell, load_pair(sums, cell) + load_pair(pairs, i))
