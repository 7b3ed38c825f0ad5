"""Find rows that almost equal another, as after rounding, re-entry or added noise."""

import numpy as np
import pandas as pd

_SAMPLE_ROWS = 15_000
_MAX_DIMENSIONS = 6  # a k-d tree is slow with more
_RADII = 0.2 / 2.0 ** np.arange(20)  # in standard deviations per column
_MIN_CONTRAST = 4
_MIN_PAIRS = 10
_MAX_COMPONENT_ROWS = 50  # a larger component is a natural cluster; the limit grows with the table
_MISMATCH_DISTANCE = 100.0  # between two levels, or between a value and a missing value


def merge_near_duplicates(
    X: np.ndarray, categorical: tuple[int, ...], duplicate_labels: np.ndarray
) -> np.ndarray:
    """Give near-duplicate rows the same label.

    Args:
        X: The feature matrix.
        categorical: The indexes of its categorical columns.
        duplicate_labels: A label from 0 for each row, equal for identical rows.

    Returns:
        A label from 0 for each row, equal for identical and for near-duplicate rows.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    if X.shape[1] == 1:  # in one dimension, close rows are expected
        return duplicate_labels
    distinct_count = duplicate_labels.max() + 1
    distinct_rows = np.empty(distinct_count, np.intp)
    distinct_rows[duplicate_labels] = np.arange(len(duplicate_labels))
    sample_size = min(distinct_count, _SAMPLE_ROWS, max(2_000_000 // X.shape[1], 500))
    rng = np.random.default_rng(0)
    sample = X[distinct_rows[rng.choice(distinct_count, sample_size, replace=False)]]
    scaling = _fit_scaling(sample, categorical)
    # A random projection roughly preserves distances; this one makes them a mean over columns.
    projection = np.linalg.qr(rng.normal(size=(X.shape[1], _MAX_DIMENSIONS)))[0]
    projection /= projection.shape[1] ** 0.5
    sample = _standardize_rows(sample, scaling) @ projection
    radius = 1.5 * _select_radius(sample, distinct_count)
    if not radius:
        return duplicate_labels

    projection = projection[:, : _select_dimension_count(sample, radius, distinct_count)]
    scaled = np.vstack(
        [_standardize_rows(X[rows], scaling) for rows in _split_batches(distinct_rows, X)]
    )
    tree = KDTree(scaled @ projection, balanced_tree=False, compact_nodes=False)
    first, second = tree.query_pairs(radius, output_type="ndarray").T
    squared_distances = [
        np.mean((scaled[a] - scaled[b]) ** 2, axis=1)
        for a, b in zip(_split_batches(first, X), _split_batches(second, X), strict=True)
    ]
    is_near = np.concatenate(squared_distances) <= radius**2
    graph = coo_array((is_near[is_near], (first[is_near], second[is_near])), (distinct_count,) * 2)
    components = connected_components(graph, directed=False)[1]
    max_size = np.clip(_MAX_COMPONENT_ROWS, distinct_count / 100, distinct_count / 10)
    is_cluster = np.bincount(components)[components] > max_size
    components = np.where(is_cluster, distinct_count + np.arange(distinct_count), components)
    return pd.factorize(components[duplicate_labels])[0]


def _select_dimension_count(sample: np.ndarray, radius: float, row_count: int) -> int:
    """Return the fewest dimensions in which about one pair per row at most is close by chance."""
    from scipy.spatial import KDTree

    trees = [KDTree(sample[:, :count]) for count in range(1, sample.shape[1] + 1)]
    pair_counts = np.array([tree.count_neighbors(tree, radius) for tree in trees]) / 2
    return int(np.argmax((pair_counts - pair_counts[-1]) * row_count <= len(sample) ** 2)) + 1


def _split_batches(rows: np.ndarray, X: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) * X.shape[1] // 100_000 + 1)


def _fit_scaling(sample: np.ndarray, categorical: tuple[int, ...]) -> np.ndarray:
    """Return each column's robust mean and scale. A category's scale keeps its levels apart."""
    finite = pd.DataFrame(np.where(np.abs(sample) < 1e100, sample, np.nan))
    low, high = finite.quantile([0.01, 0.99]).to_numpy()
    clipped = pd.DataFrame(finite.to_numpy().clip(low, high))
    scales = clipped.std().where(high > low, finite.std()).to_numpy(copy=True)
    scales[list(categorical)] = 1 / _MISMATCH_DISTANCE
    return np.array([clipped.mean().fillna(0), np.where(scales > 0, scales, 1)])


def _standardize_rows(X: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    means, scales = scaling
    standardized = ((X.clip(-1e100, 1e100) - means) / scales).clip(-1e6, 1e6)
    return np.nan_to_num(standardized, nan=-_MISMATCH_DISTANCE)


def _select_radius(points: np.ndarray, row_count: int) -> float:
    """Return the distance within which rows are near-duplicates, or 0 if there is none.

    Among unrelated rows, doubling a distance at least doubles the pairs within it. With
    near-duplicates, there are many pairs within some distance and few more within twice that.
    """
    from scipy.spatial import KDTree

    tree = KDTree(points)
    # Skip the radii that hold too many neighbors, whose pairs are slow to count.
    neighbor_count = min(_MAX_COMPONENT_ROWS, len(points))
    max_radius = np.median(tree.query(points[:200], neighbor_count)[0].T[-1])
    skipped_count = int(np.sum(_RADII[2:] > max_radius))
    pair_counts = (tree.count_neighbors(tree, _RADII[skipped_count:]) - len(points)) / 2
    inner_counts, shell_counts = pair_counts[1:], -np.diff(pair_counts)
    neighbors_per_row = 2 * inner_counts * row_count / len(points) ** 2  # in the whole table
    is_separated = (
        (neighbors_per_row <= _MAX_COMPONENT_ROWS)
        & (inner_counts >= _MIN_PAIRS)
        & (inner_counts >= _MIN_CONTRAST * shell_counts)
    )
    if not is_separated.any():
        return 0.0
    # The smallest radius that holds the same pairs is the fastest to search.
    pair_count = inner_counts[is_separated.argmax()]
    return float(_RADII[skipped_count + np.sum(inner_counts >= 0.97 * pair_count)])
