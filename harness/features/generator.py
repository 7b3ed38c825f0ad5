"""The interface of a feature generator, and what it may learn from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from harness.features.probe import ProbeRows, sample_indexes
from harness.records import ColumnTypes, Texts

_MAX_TARGET_CLASSES = 24  # the most frequent classes get a score or an encoding
_MAX_RANKING_ROWS = 10_000
_MAX_RANKING_CELLS = 500_000
_MIN_RANKING_ROWS = 500
_MAX_RESIDUAL_ROWS, _MAX_RESIDUAL_COLUMNS = 15_000, 60
_RESIDUAL_SMOOTHING_ROWS = 10


class GeneratedColumn(NamedTuple):
    """One output column of a generator.

    Attributes:
        template: Its name, with a `{}` for the name of each of `inputs`.
        inputs: The indexes of the input columns that it depends on.
        is_categorical: Whether it holds category codes.
    """

    template: str
    inputs: Sequence[int]
    is_categorical: bool = False


class Residuals(NamedTuple):
    """The errors of a probe model, against which candidate groupings of the rows are screened.

    Attributes:
        rows: The indexes of the rows that it was fitted on, and then of those that it was not.
        fitted_count: The number of the former.
        values: Their weighted residuals, of shape (outputs, rows).
    """

    rows: np.ndarray
    fitted_count: int
    values: np.ndarray

    def score_grouping(self, labels: np.ndarray) -> float:
        """Return the z-score with which each group's mean residual predicts its held-out ones.

        Args:
            labels: A small non-negative integer for each of `rows`.
        """
        fitted, held_out = np.split(labels, [self.fitted_count])
        sizes = np.bincount(fitted, minlength=labels.max() + 1) + _RESIDUAL_SMOOTHING_ROWS
        products = np.zeros(len(held_out))
        for values in self.values:
            means = np.bincount(fitted, values[: self.fitted_count], len(sizes)) / sizes
            products += means[held_out] * values[self.fitted_count :]
        return float(products.sum() / (np.linalg.norm(products) or 1))


@dataclass(frozen=True)
class FitContext:
    """The training rows of one fold, with the statistics that generators share.

    Attributes:
        rows: The input columns, targets and weights.
        column_types: The columns that hold dates, compound codes and words.
        texts: The strings to which the columns of codes and words refer.
        usable: The indexes of the columns from which features may be generated.
        groups: A label for each row. Cross-fitting never separates rows with equal labels.
        times: Each row's `cv.time`. Cross-fitting then learns only from earlier rows.
    """

    rows: ProbeRows
    column_types: ColumnTypes
    texts: Texts
    usable: frozenset[int]
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @cached_property
    def weight(self) -> np.ndarray:
        """The row weights, with a mean of 1."""
        weight = self.rows.weight
        return np.ones(len(self.rows.y)) if weight is None else weight / weight.mean()

    @cached_property
    def targets(self) -> np.ndarray:
        """The target as (rows, outputs): scaled values, or indicators of frequent classes."""
        y = self.rows.y
        if not self.rows.is_classification:
            return (y / (y.std() or 1.0))[:, np.newaxis]
        counts = np.bincount(y)
        classes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        classes = classes[-1:] if len(classes) <= 2 else classes[:_MAX_TARGET_CLASSES]
        return (y[:, np.newaxis] == classes).astype(float)

    @property
    def has_omitted_classes(self) -> bool:
        """Whether there are more classes than `targets` has indicators for."""
        return self.rows.is_classification and len(np.unique(self.rows.y)) > _MAX_TARGET_CLASSES

    @cached_property
    def importances(self) -> np.ndarray:
        """Each column's share of the split gain of a probe model."""
        row_count = np.clip(
            _MAX_RANKING_CELLS // self.rows.X.shape[1], _MIN_RANKING_ROWS, _MAX_RANKING_ROWS
        )
        return self.rows.sample(int(row_count)).compute_importances()

    @cached_property
    def residuals(self) -> Residuals:
        """Those of a probe model fitted on two thirds of the rows, or on the earlier ones."""
        everything = np.arange(len(self.rows.y))
        fold = (self.assign_folds(3) or [(everything, everything)])[-1]
        fitted, held_out = (sample_indexes(rows, _MAX_RESIDUAL_ROWS) for rows in fold)
        columns = self.list_important_columns(_MAX_RESIDUAL_COLUMNS)
        training, validation = (
            self.rows.take(r).select_columns(columns) for r in (fitted, held_out)
        )
        parts = training.predict_parts(validation, training)[::-1]
        y, prediction = (np.concatenate(each) for each in zip(*parts, strict=True))
        if self.rows.is_classification:
            y = y[:, np.newaxis] == np.arange(prediction.shape[1])
        rows = np.concatenate([fitted, held_out])
        values = np.atleast_2d((y - prediction).T) * self.weight[rows]
        return Residuals(rows, len(fitted), values[-1:] if len(values) == 2 else values)

    def list_important_columns(self, max_count: int | None = None) -> np.ndarray:
        """Return the indexes of up to `max_count` columns, from the most important."""
        return np.argsort(-self.importances, kind="stable")[:max_count]

    def rank_columns(self) -> list[int]:
        """Return the usable columns, other than free text, from the most important."""
        order = self.list_important_columns().tolist()
        return [j for j in order if j in self.usable and j not in self.column_types.free_text]

    def assign_folds(self, fold_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (rows to learn from, rows to compute) pairs of indexes, for cross-fitting.

        With `times`, the earliest rows are in no pair's second part, and so get missing values.
        """
        row_count = len(self.rows.y)
        labels = np.arange(row_count) if self.groups is None else self.groups
        distinct, inverse = np.unique(labels, return_inverse=True)
        shuffled = np.random.default_rng(0).permutation(len(distinct))[inverse]
        if self.times is None:
            folds = shuffled % fold_count
            masks = [(folds != fold, folds == fold) for fold in range(fold_count)]
        else:
            halves = [] if self.groups is None else [shuffled % 2 == 0, shuffled % 2 == 1]
            masks = list(_iter_time_masks(self.times, 2 * fold_count, halves))
        return [
            (np.flatnonzero(a), np.flatnonzero(b))
            for a, b in masks
            if (self.weight[a] > 0).any() and b.any()
        ]


class FeatureGenerator(TransformerMixin, BaseEstimator):
    """A transformer that returns new columns, each computed from one row alone.

    The fitted attributes hold only arrays, numbers, strings and lists, and are part of the
    saved-model format.
    """

    # Whether `fit_transform` gives a training row values that were learned without it.
    is_cross_fitted: ClassVar[bool] = False

    def fit(self, X: np.ndarray, y: np.ndarray, *, context: FitContext) -> Self:
        """Learn from the columns `X` and the targets `y`, which are those of `context`."""
        self.fit_transform(X, y, context=context)
        return self

    def fit_transform(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> np.ndarray:
        """Fit as `fit` does, and return the training rows' new columns."""
        return self.fit(X, y, context=context).transform(X, context.texts)

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        """Return the new columns for the rows `X`, whose codes and words refer to `texts`."""
        raise NotImplementedError

    def describe_columns(self) -> list[GeneratedColumn]:
        """Return a description of each new column."""
        raise NotImplementedError


def stack_columns(blocks: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Return the columns and matrices `blocks` side by side. There may be none."""
    return np.column_stack([np.empty((row_count, 0)), *blocks])


def list_strings(values: np.ndarray, strings: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct `strings` that `values` index ("" for NaN), and each row's index."""
    indexes, inverse = np.unique(np.nan_to_num(values, nan=-1).astype(int), return_inverse=True)
    return [strings[i] if 0 <= i < len(strings) else "" for i in indexes.tolist()], inverse


def find_indexes(sorted_keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each of `values` in `sorted_keys`, or their count if it is absent."""
    if not len(sorted_keys):
        return np.zeros(len(values), dtype=np.intp)
    indexes = np.searchsorted(sorted_keys, values).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indexes] == values, indexes, len(sorted_keys))


def _iter_time_masks(
    times: np.ndarray, period_count: int, halves: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each period with the earlier ones; given `halves` of the groups, of the other half."""
    starts = np.unique(np.quantile(times, np.arange(period_count) / period_count, method="higher"))
    periods = np.searchsorted(starts, times, side="right")
    for period in range(2, len(starts) + 1):
        is_earlier, is_current = periods < period, periods == period
        if not halves:
            yield is_earlier, is_current
        for half in halves:
            yield is_earlier & ~half, is_current & half
