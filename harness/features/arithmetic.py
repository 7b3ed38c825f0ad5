"""Combinations of two columns, of which a probe model selects the most useful."""

from dataclasses import replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from harness.features.encoding import MAX_MAGNITUDE
from harness.features.generator import (
    FeatureGenerator,
    FitContext,
    GeneratedColumn,
    find_indexes,
    stack_columns,
)
from harness.features.target_encoding import fill_missing, find_discrete_columns
from harness.records import Texts

_OPERATIONS = {"+": np.add, "−": np.subtract, "×": np.multiply, "÷": np.divide}
_MAX_OPERANDS = 16
_MAX_COMBINATIONS = 24
_MAX_SCALE_RATIO = 30  # beyond this, a sum or a difference repeats its wider operand
_MAX_SCREENING_ROWS = 5000
_MAX_CONTEXT_COLUMNS = 30  # the most important columns, against which candidates compete
_MAX_GROUPINGS, _MAX_GROUPED_NUMBERS, _MAX_GROUP_STATISTICS = 5, 8, 12


class ArithmeticCombinations(FeatureGenerator):
    """Sums, differences, products and ratios of the most important numeric columns.

    Attributes:
        combinations_: (left column, symbol, right column) triples, the most useful first.
    """

    def fit(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> Self:
        sample = context.rows.sample(_MAX_SCREENING_ROWS).X
        scales = _rank_numeric_columns(sample, context, _MAX_OPERANDS)
        self.combinations_ = [
            (left, symbol, right)
            for left, right in combinations(scales, 2)
            for symbol in _OPERATIONS
            if symbol in "×÷"
            or 1 / _MAX_SCALE_RATIO < scales[left] / scales[right] < _MAX_SCALE_RATIO
        ]
        count = min(_MAX_COMBINATIONS, 2 * len(scales))
        selected = _screen_candidates(self.transform(sample, context.texts), context, count)
        self.combinations_ = [self.combinations_[index] for index in selected]
        return self

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        with np.errstate(all="ignore"):
            columns = [_OPERATIONS[op](X[:, a], X[:, b]) for a, op, b in self.combinations_]
        return stack_columns(columns, len(X)).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)

    def describe_columns(self) -> list[GeneratedColumn]:
        return [GeneratedColumn(f"{{}} {op} {{}}", [a, b]) for a, op, b in self.combinations_]


class GroupStatistics(FeatureGenerator):
    """A number's mean within each level of another column, and its difference from that mean.

    Attributes:
        statistics_: (grouping column, numeric column, whether it is the difference, sorted levels,
            their means and then the overall mean), the most useful first.
    """

    def fit(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> Self:
        sample = context.rows.sample(_MAX_SCREENING_ROWS).X
        numbers = _rank_numeric_columns(sample, context, _MAX_GROUPED_NUMBERS)
        groupings = [(j, v) for j, v in find_discrete_columns(X, context).items() if len(v) > 4]
        self.statistics_: list[tuple[int, int, bool, np.ndarray, np.ndarray]] = []
        for group, levels in groupings[:_MAX_GROUPINGS]:
            codes = find_indexes(levels, fill_missing(X[:, group]))
            for column in (j for j in numbers if j != group):
                is_valid = np.abs(X[:, column]) < MAX_MAGNITUDE
                values, size = X[is_valid, column], len(levels) + 1
                sums = np.bincount(codes[is_valid], values, size) + values.mean()
                means = sums / (np.bincount(codes[is_valid], minlength=size) + 1)
                self.statistics_ += [(group, column, flag, levels, means) for flag in (False, True)]
        candidates = self.transform(sample, context.texts)
        selected = _screen_candidates(candidates, context, _MAX_GROUP_STATISTICS)
        self.statistics_ = [self.statistics_[index] for index in selected]
        return self

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        columns = []
        for group, column, is_difference, levels, means in self.statistics_:
            mean = means[find_indexes(levels, fill_missing(X[:, group]))]
            columns.append(X[:, column] - mean if is_difference else mean)
        return stack_columns(columns, len(X))

    def describe_columns(self) -> list[GeneratedColumn]:
        return [
            GeneratedColumn("{} − its mean by {}" if flag else "mean {} by {}", [column, group])
            for group, column, flag, _, _ in self.statistics_
        ]


def _rank_numeric_columns(sample: np.ndarray, context: FitContext, count: int) -> dict[int, float]:
    """Return the spread of the `count` most important numeric columns with over two values."""
    scales: dict[int, float] = {}
    for column in context.rank_columns():
        values = sample[np.abs(sample[:, column]) < MAX_MAGNITUDE, column]
        if column not in context.rows.categorical and len(np.unique(values)) > 2:
            scales[column] = float(np.ptp(np.quantile(values, [0.1, 0.9])) or values.std()) or 1.0
            if len(scales) == count:
                break
    return scales


def _screen_candidates(candidates: np.ndarray, context: FitContext, count: int) -> list[int]:
    """Return the indexes of the `count` `candidates`, for the screening sample, of most gain."""
    if not candidates.shape[1]:
        return []
    columns = context.list_important_columns(_MAX_CONTEXT_COLUMNS)
    rows = context.rows.sample(_MAX_SCREENING_ROWS).select_columns(columns)
    gains = replace(rows, X=np.hstack([rows.X, candidates])).compute_importances()[len(columns) :]
    return [index for index in np.argsort(-gains, kind="stable")[:count].tolist() if gains[index]]
