"""Cross-fitted target encodings and counts, of single columns and of pairs of columns."""

from itertools import combinations
from typing import Any, ClassVar

import numpy as np

from harness.features.encoding import MAX_MAGNITUDE
from harness.features.generator import (
    FeatureGenerator,
    FitContext,
    GeneratedColumn,
    find_indexes,
    stack_columns,
)
from harness.records import Texts

_FOLD_COUNT = 10
_SMOOTHING_ROWS = 5.0  # a level's mean is shrunk as if it had this many more rows at the prior
_MIN_ROWS_PER_LEVEL = 2  # on average
_MIN_NUMERIC_LEVELS = 10  # trees separate fewer values of a number without an encoding
_MAX_INSPECTED_COLUMNS = 60
_MAX_PAIRED_COLUMNS, _MAX_TRIPLE_COLUMNS = 10, 5
_MIN_Z_SCORE, _MIN_RELATIVE_SCORE = 2.0, 0.4
_GRID_FACTOR, _MAX_GRID_SIZE, _MAX_GRIDS, _SCREENING_CELLS = 2, 200, 2, 4
_WIDTHS = (4.0, 1.0)  # in cells
_LOCAL_SMOOTHING_ROWS = 0.5
_MAX_GENERATED_COLUMNS = 32
_MAX_OUTPUTS = 8


class LevelEncodings(FeatureGenerator):
    """For categories and repeated numbers: each level's smoothed target mean, and its row share.

    Attributes:
        encodings_: For each encoded tuple of columns: their indexes, each one's sorted levels, the
            sorted keys of the observed combinations, and a row of values for each of those keys,
            then one for unseen keys.
    """

    is_cross_fitted: ClassVar[bool] = True

    def fit_transform(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> np.ndarray:
        self.encodings_: list[tuple[tuple[int, ...], list[np.ndarray], np.ndarray, np.ndarray]] = []
        levels = find_discrete_columns(X, context)
        codes = {j: find_indexes(levels[j], fill_missing(X[:, j])) for j in levels}

        def label_rows(columns: tuple[int, ...], rows: Any) -> tuple[np.ndarray, np.ndarray]:
            keys = _combine_codes([codes[j][rows] for j in columns], [levels[j] for j in columns])
            return np.unique(keys, return_inverse=True)

        scores = {
            columns: context.residuals.score_grouping(
                label_rows(columns, context.residuals.rows)[1]
            )
            for columns in self._list_candidates(levels, context)
        }
        targets, weight = context.targets[:, :_MAX_OUTPUTS], context.weight
        folds, blocks = context.assign_folds(_FOLD_COUNT), []
        # Contiguous rows of (1, weight, weighted targets), whose sums by level give the values.
        terms = np.vstack([np.ones(len(X)), weight, weight * targets.T])
        for columns in select_significant(scores, _MAX_GENERATED_COLUMNS // (len(terms) - 1)):
            keys, labels = label_rows(columns, slice(None))
            block = np.full((len(X), len(terms) - 1), np.nan)
            for learned, computed in folds:
                table = _build_table(labels[learned], terms[:, learned], len(keys))
                block[computed] = table[labels[computed]]
            table = _build_table(labels, terms, len(keys)).astype(np.float32)
            self.encodings_.append((columns, [levels[j] for j in columns], keys, table))
            blocks.append(block)
        return stack_columns(blocks, len(X))

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        blocks = []
        for columns, levels, keys, table in self.encodings_:
            codes = list(map(find_indexes, levels, fill_missing(X[:, columns]).T, strict=True))
            blocks.append(table[find_indexes(keys, _combine_codes(codes, levels))])
        return stack_columns(blocks, len(X))

    def describe_columns(self) -> list[GeneratedColumn]:
        return [
            GeneratedColumn(f"{statistic} by {' and '.join(['{}'] * len(columns))}", columns)
            for columns, _, _, table in self.encodings_
            for statistic in ["target mean"] * (table.shape[1] - 1) + ["row share"]
        ]

    def _list_candidates(
        self, levels: dict[int, np.ndarray], context: FitContext
    ) -> list[tuple[int, ...]]:
        """Return the tuples of columns that may be encoded, from those with `levels`."""
        return [
            (j,)
            for j in levels
            if len(levels[j]) > (2 if j in context.rows.categorical else _MIN_NUMERIC_LEVELS)
        ]


class PairEncodings(LevelEncodings):
    """The same for the combinations of levels of two important columns."""

    def _list_candidates(
        self, levels: dict[int, np.ndarray], context: FitContext
    ) -> list[tuple[int, ...]]:
        ranked = list(levels)
        return [
            *combinations(ranked[:_MAX_PAIRED_COLUMNS], 2),
            *combinations(ranked[:_MAX_TRIPLE_COLUMNS], 3),
        ]


class LocalMeans(FeatureGenerator):
    """The target's mean near a row in the plane of two numeric columns, such as coordinates.

    The plane is a grid of quantiles, and the means are smoothed over it at two widths.

    Attributes:
        grids_: For each pair of columns: their indexes, their bin edges, and the means by cell.
    """

    is_cross_fitted: ClassVar[bool] = True

    def fit_transform(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> np.ndarray:
        self.grids_: list[tuple[tuple[int, ...], list[np.ndarray], np.ndarray]] = []
        size = int(np.clip(_GRID_FACTOR * len(X) ** 0.5, 16, _MAX_GRID_SIZE))
        edges = _find_bin_edges(X, context, size)
        bins = {j: np.searchsorted(edges[j], X[:, j]) for j in edges}
        scores = {}
        for pair in combinations(edges, 2):
            first, second = (bins[j][context.residuals.rows] // _SCREENING_CELLS for j in pair)
            scores[pair] = context.residuals.score_grouping(first * size + second)
        terms = np.vstack([context.weight, context.weight * context.targets[:, :_MAX_OUTPUTS].T])
        folds, blocks = context.assign_folds(_FOLD_COUNT), []
        for pair in select_significant(scores, _MAX_GRIDS):
            cells = bins[pair[0]] * size + bins[pair[1]]
            grid = _smooth_means(cells, terms, size).astype(np.float32)
            block = np.full((len(X), grid.shape[1]), np.nan)
            for learned, computed in folds:
                block[computed] = _smooth_means(cells[learned], terms[:, learned], size)[
                    cells[computed]
                ]
            self.grids_.append((pair, [edges[j] for j in pair], grid))
            blocks.append(block)
        return stack_columns(blocks, len(X))

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        blocks = []
        for pair, edges, grid in self.grids_:
            first, second = map(np.searchsorted, edges, X[:, pair].T, strict=True)
            blocks.append(grid[first * (len(edges[1]) + 1) + second])
        return stack_columns(blocks, len(X))

    def describe_columns(self) -> list[GeneratedColumn]:
        return [
            GeneratedColumn("local target mean by {} and {}", pair)
            for pair, _, grid in self.grids_
            for _ in range(grid.shape[1])
        ]


def select_significant[T](scores: dict[T, float], max_count: int) -> list[T]:
    """Return up to `max_count` keys of the z-scores `scores` that exceed noise, the best first."""
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:max_count]
    return [
        key
        for key in ranked
        if scores[key] > max(_MIN_Z_SCORE, _MIN_RELATIVE_SCORE * scores[ranked[0]])
    ]


def _find_bin_edges(X: np.ndarray, context: FitContext, size: int) -> dict[int, np.ndarray]:
    """Return the edges of `size` quantile bins for important numeric columns with many values."""
    edges: dict[int, np.ndarray] = {}
    for column in context.rank_columns()[:_MAX_INSPECTED_COLUMNS]:
        values = X[np.abs(X[:, column]) < MAX_MAGNITUDE, column]
        is_continuous = column not in context.rows.categorical and len(np.unique(values)) >= size
        if is_continuous and len(edges) < _MAX_PAIRED_COLUMNS:
            edges[column] = np.quantile(values, np.arange(1, size) / size)
    return edges


def _smooth_means(cells: np.ndarray, terms: np.ndarray, size: int) -> np.ndarray:
    """Return, for each cell of a `size` × `size` grid, the target means at each of `_WIDTHS`.

    Each is shrunk towards the next wider one, and the widest towards the prior, which is 0.
    """
    totals = np.array([np.bincount(cells, term, size**2) for term in terms])
    totals[1:] -= np.outer(totals[1:].sum(axis=1) / totals[0].sum(), totals[0])
    means = [np.zeros(1)]
    for width in _WIDTHS:
        kernel = np.exp(-0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / width) ** 2)
        kernel[kernel < 1e-9] = 0  # subnormal numbers are slow
        weights, *sums = (kernel @ totals.reshape(-1, size, size) @ kernel).reshape(len(terms), -1)
        means.append((sums + _LOCAL_SMOOTHING_ROWS * means[-1]) / (weights + _LOCAL_SMOOTHING_ROWS))
    return np.vstack(means[1:]).T


def find_discrete_columns(X: np.ndarray, context: FitContext) -> dict[int, np.ndarray]:
    """Return the sorted levels of each column of `X` whose values repeat, by importance."""
    ranked = context.rank_columns()
    categories = [j for j in ranked[_MAX_INSPECTED_COLUMNS:] if j in context.rows.categorical]
    levels = {}
    for column in [*ranked[:_MAX_INSPECTED_COLUMNS], *categories[:_MAX_INSPECTED_COLUMNS]]:
        distinct = np.unique(fill_missing(X[:, column]))
        is_category = column in context.rows.categorical
        if len(distinct) > 1 and (is_category or 2 * _MIN_ROWS_PER_LEVEL * len(distinct) <= len(X)):
            levels[column] = distinct
    return levels


def fill_missing(values: np.ndarray) -> np.ndarray:
    """Return `values` with NaN as a level that sorts first."""
    return np.where(np.isnan(values), -np.inf, values)


def _combine_codes(codes: list[np.ndarray], levels: list[np.ndarray]) -> np.ndarray:
    """Return one key for each row's `codes`. A code may be the count of its `levels`: unseen."""
    return np.ravel_multi_index(codes, [len(each) + 1 for each in levels])


def _build_table(codes: np.ndarray, terms: np.ndarray, level_count: int) -> np.ndarray:
    """Return each level's smoothed target means and row share, and a last row for unseen levels.

    The means are relative to the prior. Otherwise the prior, which differs by fold, would tell a
    tree each row's fold.
    """
    counts, weights, *sums = (np.bincount(codes, term, level_count + 1) for term in terms)
    total_weight = weights.sum()
    means = [
        (each - weights * each.sum() / total_weight) / (weights + _SMOOTHING_ROWS) for each in sums
    ]
    return np.column_stack([*means, counts / len(codes)])
