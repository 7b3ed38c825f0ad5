"""Choose each column's bin edges, and replace each value by its bin. Bin 0 holds missing values.

A *feature* is a binned column. It is *narrow* if its bins fit in a byte, and *wide* otherwise. A
narrow feature is *sparse* if histogram building skips its most common bin, and *dense* otherwise.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from algorithms.engine.jit.compiler import (
    Bytes1D,
    Bytes2D,
    FeatureMatrix,
    Floats1D,
    Floats2D,
    Indices2D,
    Ints1D,
    Kernel,
    Struct,
    inlined,
    make_array_type,
)
from algorithms.engine.jit.intrinsics import count_below, prefetch
from algorithms.engine.jit.threads import ThreadPool

MAX_NARROW_BINS = 256

FEATURE_DTYPE = np.dtype(
    [
        ("column", np.int64),  # its index in X
        ("bin_count", np.int64),
        ("is_categorical", np.int64),
        ("edge_offset", np.int64),  # into `BinnedData.edges`
        ("most_common_bin", np.int64),
    ]
)
Features = Annotated[np.ndarray, make_array_type(FEATURE_DTYPE, 1)]

_QUANTILE_SAMPLE_ROWS = 200_000
_SPARSITY_SAMPLE_ROWS = 1000
_BATCH_COLUMNS = 4
_BATCH_ROWS = 64
# The sparse format is faster only if it skips this many features per row, on average.
_MIN_SKIPPED_FEATURES = 12


@dataclass
class BinnedData(Struct):
    """The binned training matrix. Its features are ordered dense, then sparse, then wide."""

    features: Features
    dense_count: int
    row_major_bins: Bytes1D  # of the dense features, for histograms
    narrow_bins: Bytes2D  # [feature, row], for partitioning
    wide_bins: Indices2D  # [feature - len(narrow_bins), row]
    edges: Floats1D  # the upper edge of each bin from bin 1 on, concatenated over the columns
    is_exact: bool  # whether each bin holds one distinct value, which is its edge


def bin_matrix(
    X: np.ndarray,
    is_categorical: np.ndarray,
    max_bins: int | None,
    weight: np.ndarray | None,
    pool: ThreadPool,
) -> BinnedData:
    """Bin a feature matrix.

    Args:
        X: Floats of shape (rows, columns).
        is_categorical: A mask of the columns that hold category codes 0, 1, 2...
        max_bins: The maximum number of bins of a numeric column; None for one per distinct value.
        weight: The row weights, which bins divide equally; None for equal weights.
        pool: The threads to use.

    Returns:
        The binned matrix.
    """
    edges = _find_edges(X, is_categorical, max_bins, weight, pool)
    edge_counts = np.array([len(column_edges) for column_edges in edges])
    is_wide = edge_counts >= MAX_NARROW_BINS
    features = np.zeros(len(edges), FEATURE_DTYPE)
    features["column"] = np.arange(len(edges))
    features["bin_count"] = edge_counts + 1
    features["is_categorical"] = is_categorical
    features["edge_offset"] = np.cumsum(edge_counts) - edge_counts
    features["most_common_bin"], is_sparse = _find_sparse(X, np.flatnonzero(~is_wide), edges)

    order = np.lexsort((edge_counts, is_sparse, is_wide))
    narrow_columns, wide_columns = order[~is_wide[order]], order[is_wide[order]]
    dense_count = len(narrow_columns) - int(is_sparse.sum())
    row_major_bins, narrow_bins = _bin_narrow(X, narrow_columns, dense_count, edges, pool)
    return BinnedData(
        features[order],
        dense_count,
        row_major_bins,
        narrow_bins,
        wide_bins=_bin_wide(X, wide_columns, edges),
        edges=np.concatenate(edges),
        is_exact=max_bins is None,
    )


@inlined
def compute_midpoint(low: float, high: float) -> float:
    """Return a midpoint in [`low`, `high`), also for adjacent floats and infinities."""
    midpoint = low / 2 + high / 2
    return midpoint if low <= midpoint < high else low


def _find_edges(
    X: np.ndarray,
    is_categorical: np.ndarray,
    max_bins: int | None,
    weight: np.ndarray | None,
    pool: ThreadPool,
) -> list[np.ndarray]:
    """Return the upper edges of each column's bins."""
    rows = np.arange(len(X) if max_bins is None else min(len(X), _QUANTILE_SAMPLE_ROWS))
    if len(rows) < len(X):  # sample one row from each of equally long blocks
        block_starts = np.append(rows * len(X) // len(rows), len(X))
        rows = np.random.default_rng(0).integers(block_starts[:-1], block_starts[1:])
    weight = None if weight is None else weight[rows]
    edges: list[np.ndarray] = [np.empty(0)] * X.shape[1]

    def process_columns(start: int, stop: int) -> None:
        buffer = np.empty((_BATCH_COLUMNS, len(rows)))
        for first_column in range(start, stop, _BATCH_COLUMNS):
            batch = buffer[: stop - first_column]
            _copy_columns(X, rows, first_column, batch)
            for column, values in enumerate(batch, first_column):
                if is_categorical[column]:
                    max_code = np.fmax.reduce(X[:, column], initial=0)
                    edges[column] = np.arange(max_code + 1, dtype=np.float64)
                else:
                    edges[column] = _find_numeric_edges(values, weight, max_bins)

    pool.run_on_ranges(process_columns, X.shape[1])
    return edges


@Kernel
def _copy_columns(X: FeatureMatrix, rows: Ints1D, first_column: int, out: Floats2D) -> None:
    for i in range(len(rows)):
        prefetch(X, rows[min(i + 16, len(rows) - 1)] * X.strides[0] + first_column * X.strides[1])
        for j in range(len(out)):
            out[j, i] = X[rows[i], first_column + j]


def _find_numeric_edges(
    values: np.ndarray, weight: np.ndarray | None, max_bins: int | None
) -> np.ndarray:
    if weight is None:
        values.sort()
        weight = np.ones(len(values))
    else:
        order = values.argsort()
        values, weight = values[order], weight[order]
    distinct_count = _merge_duplicates(values, weight)
    if max_bins is None:
        return values[:distinct_count].copy() if distinct_count else np.array([np.inf])
    edges = np.empty(max(1, min(max_bins, distinct_count)))
    return edges[: _fill_quantile_edges(values[:distinct_count], weight[:distinct_count], edges)]


@Kernel
def _merge_duplicates(values: Floats1D, weight: Floats1D) -> int:
    """Move the distinct sorted `values` and their total weights to the front; return the count."""
    count = 0
    for i in range(len(values)):
        if np.isnan(values[i]):
            break
        if count and values[i] == values[count - 1]:
            weight[count - 1] += weight[i]
        else:
            values[count], weight[count] = values[i], weight[i]
            count += 1
    return count


@Kernel
def _fill_quantile_edges(values: Floats1D, weight: Floats1D, edges: Floats1D) -> int:
    """Divide the distinct `values` into bins of about equal weight; return the bin count."""
    total_weight = 0.0
    for i in range(len(values)):
        total_weight += weight[i]
    # A value with at least the mean bin weight closes a bin, and is left out of the equal division.
    mean_weight = total_weight / len(edges)
    remaining_weight, remaining_bins = total_weight, len(edges)
    for i in range(len(values)):
        if weight[i] >= mean_weight:
            remaining_weight -= weight[i]
            remaining_bins -= 1

    count, bin_weight = 0, 0.0
    for i in range(len(values) - 1):
        is_frequent = weight[i] >= mean_weight
        bin_weight += 0.0 if is_frequent else weight[i]
        is_full = (bin_weight + weight[i + 1] / 2) * max(remaining_bins, 1) >= remaining_weight
        has_bin_per_value = len(values) - i <= len(edges) - count
        if count < len(edges) - 1 and (is_full or has_bin_per_value or is_frequent):
            edges[count] = compute_midpoint(values[i], values[i + 1])
            count += 1
            remaining_bins -= not is_frequent
            remaining_weight -= bin_weight
            bin_weight = 0.0
    edges[count] = np.inf
    return count + 1


def _find_sparse(
    X: np.ndarray, narrow_columns: np.ndarray, edges: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's most common bin, and a mask of the sparse columns."""
    most_common_bin, fraction = np.zeros(len(edges), np.int64), np.zeros(len(edges))
    if len(X) >= _SPARSITY_SAMPLE_ROWS:
        sample = X[:: len(X) // _SPARSITY_SAMPLE_ROWS]
        _, sample_bins = _bin_narrow(sample, narrow_columns, 0, edges, ThreadPool())
        for column, bins in zip(narrow_columns, sample_bins, strict=True):
            counts = np.bincount(bins)
            most_common_bin[column] = counts.argmax()
            fraction[column] = counts[most_common_bin[column]] / len(bins)
    # The sparse format takes four bytes per bin, which matters once X exceeds the CPU caches.
    is_sparse = fraction >= (0.2 if X.size < 2_000_000 else 0.7)
    return most_common_bin, is_sparse & (fraction[is_sparse].sum() >= _MIN_SKIPPED_FEATURES)


def _bin_narrow(
    X: np.ndarray, columns: np.ndarray, dense_count: int, edges: list[np.ndarray], pool: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row-major bins of the first `dense_count` columns, and the bins [feature, row]."""
    padded_edges = np.full((len(columns), MAX_NARROW_BINS + 16), np.inf)
    for feature, column in enumerate(columns):
        padded_edges[feature, : len(edges[column]) - 1] = edges[column][:-1]
    # Append the last edge of each group of sixteen, for a two-level search.
    padded_edges[:, MAX_NARROW_BINS:] = padded_edges[:, 15:MAX_NARROW_BINS:16]
    row_major = np.zeros(len(X) * dense_count + 8, np.uint8)  # padded for eight-byte loads
    feature_major = np.empty((len(columns), len(X)), np.uint8)
    pool.run_on_ranges(
        _search_bins, len(X), X, columns, padded_edges, dense_count, row_major, feature_major
    )
    return row_major, feature_major


@Kernel
def _search_bins(
    X: FeatureMatrix,
    columns: Ints1D,
    padded_edges: Floats2D,
    dense_count: int,
    row_major: Bytes1D,
    feature_major: Bytes2D,
    start: int,
    stop: int,
) -> None:
    for first_row in range(start, stop, _BATCH_ROWS):
        for feature in range(len(columns)):
            values, edges = X[first_row:, columns[feature]], padded_edges[feature]
            bins = feature_major[feature][first_row : min(first_row + _BATCH_ROWS, stop)]
            # Find the group of sixteen edges, then the index in that group. NaN ends in bin 0.
            for i in range(len(bins)):
                bins[i] = 16 * count_below(edges, MAX_NARROW_BINS, values[i])
            for i in range(len(bins)):
                bins[i] += count_below(edges, bins[i], values[i]) + (values[i] == values[i])
            if feature < dense_count:
                for i in range(len(bins)):
                    row_major[np.uint64((first_row + i) * dense_count + feature)] = bins[i]


def _bin_wide(X: np.ndarray, columns: np.ndarray, edges: list[np.ndarray]) -> np.ndarray:
    bins = np.empty((len(columns), len(X)), np.uint32)
    for feature, column in enumerate(columns):
        values = np.ascontiguousarray(X[:, column], np.float64)
        order = values.argsort()  # `searchsorted` is several times faster on sorted keys
        bins[feature, order] = edges[column].searchsorted(values[order]) + 1
        bins[feature, np.isnan(values)] = 0
    return bins
