"""Cross-fitted scores of smooth models, which trees can only approximate in steps."""

from typing import Any, ClassVar

import numpy as np
from scipy.linalg import solve
from scipy.special import ndtri

from harness.features.encoding import MAX_MAGNITUDE
from harness.features.generator import (
    FeatureGenerator,
    FitContext,
    GeneratedColumn,
    find_indexes,
)
from harness.features.probe import sample_indexes
from harness.features.target_encoding import fill_missing
from harness.records import Texts

_FOLD_COUNT = 5
_MAX_FIT_ROWS = 30_000
_BLOCK_ROWS = 10_000  # bounds the memory of a design matrix
_QUANTILES = np.linspace(0.002, 0.998, 33)
_MAX_LINEAR_COLUMNS, _MAX_INDICATORS, _MIN_LEVEL_ROWS = 120, 250, 5
_MAX_KERNEL_COLUMNS, _MAX_CENTERS = 24, 300
_BANDWIDTH = 6.0  # relative to the mean squared distance from a row to its nearest center
_IMPORTANCE_POWER = 0.25


class LinearScores(FeatureGenerator):
    """The predictions of a ridge regression, one for each class if there are over two.

    A number enters as itself and as its normal score, and a category as indicators.

    Attributes:
        numbers_: (column, its distinct quantiles, their normal scores, whether it may be missing).
        categories_: (column, its sorted frequent levels).
        coefficients_: An array of shape (1 + terms, outputs), with the intercept first.
    """

    is_cross_fitted: ClassVar[bool] = True
    _name: ClassVar[str] = "linear model score"
    _alphas: ClassVar[tuple[float, ...]] = (0.1, 10, 300)

    def fit_transform(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> np.ndarray:
        sample = sample_indexes(np.arange(len(X)), _MAX_FIT_ROWS)
        self._fit_terms(X[sample], context)
        self.coefficients_ = np.empty((0, 0))
        folds = context.assign_folds(_FOLD_COUNT)
        if not (folds and self._list_inputs()) or context.has_omitted_classes:
            return np.empty((len(X), 0))
        design = self._build_design(X[sample])
        masks = [tuple(np.isin(sample, rows) for rows in fold) for fold in folds]
        self.coefficients_, by_fold = _fit_ridge(
            design, context.targets[sample], context.weight[sample], masks, self._alphas
        )
        scores, has_all_rows = np.full(context.targets.shape, np.nan), len(sample) == len(X)
        for (_, rows), coefficients in zip(folds, by_fold, strict=True):
            scores[rows] = (
                design[rows] @ coefficients
                if has_all_rows
                else self._predict(X[rows], coefficients)
            )
        return scores

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        return self._predict(X, self.coefficients_)

    def describe_columns(self) -> list[GeneratedColumn]:
        return [GeneratedColumn(self._name, self._list_inputs())] * self.coefficients_.shape[1]

    def _list_inputs(self) -> list[int]:
        return [each[0] for each in self.numbers_] + [each[0] for each in self.categories_]

    def _fit_terms(self, X: np.ndarray, context: FitContext) -> None:
        self._fit_scaling(X, context, context.rank_columns()[:_MAX_LINEAR_COLUMNS])

    def _fit_scaling(self, X: np.ndarray, context: FitContext, columns: list[int]) -> None:
        self.numbers_: list[tuple[int, np.ndarray, np.ndarray, bool]] = []
        self.categories_: list[tuple[int, np.ndarray]] = []
        categories = [j for j in columns if j in context.rows.categorical]
        for index, column in enumerate(reversed(categories)):  # the important ones get the rest
            levels, counts = np.unique(fill_missing(X[:, column]), return_counts=True)
            free = _MAX_INDICATORS - sum(len(each) for _, each in self.categories_)
            frequent = np.argsort(-counts, kind="stable")[: free // (len(categories) - index)]
            if len(frequent := frequent[counts[frequent] >= _MIN_LEVEL_ROWS]):
                self.categories_.append((column, levels[np.sort(frequent)]))
        for column in (j for j in columns if j not in categories):
            values = X[np.abs(X[:, column]) < MAX_MAGNITUDE, column]
            quantiles = np.quantile(values, _QUANTILES) if len(values) else np.zeros(1)
            knots, inverse = np.unique(quantiles, return_inverse=True)
            if len(knots) > 1:
                normal_scores = ndtri(np.bincount(inverse, _QUANTILES) / np.bincount(inverse))
                self.numbers_.append((column, knots, normal_scores, len(values) < len(X)))

    def _list_terms(self, X: np.ndarray) -> list[np.ndarray]:
        """Return, for each of `_list_inputs`, an array of shape (terms, rows)."""
        terms = []
        for column, knots, normal_scores, may_be_missing in self.numbers_:
            center, is_missing = np.interp(0, normal_scores, knots), np.isnan(X[:, column])
            values, span = np.where(is_missing, center, X[:, column]), knots[-1] - knots[0]
            linear = (values.clip(knots[0] - span, knots[-1] + span) - center) * (5 / span)
            rows = [np.interp(values, knots, normal_scores)]
            if len(knots) > 2:
                rows.append(linear)
            if may_be_missing:
                rows.append(is_missing)
            terms.append(np.array(rows))
        for column, levels in self.categories_:
            codes = find_indexes(levels, fill_missing(X[:, column]))
            terms.append(codes == np.arange(len(levels))[:, np.newaxis])
        return terms

    def _build_design(self, X: np.ndarray) -> np.ndarray:
        return np.vstack([np.ones(len(X)), *self._list_terms(X)]).T

    def _predict(self, X: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        blocks = np.array_split(X, len(X) // _BLOCK_ROWS + 1)
        return np.vstack([self._build_design(block) @ coefficients for block in blocks])


class KernelScores(LinearScores):
    """The predictions of a ridge regression on Gaussian kernels around cluster centers.

    Distances are between the terms of `LinearScores`, weighted by their columns' importance.

    Attributes:
        scales_: The weight of each input column.
        centers_: The centers, of shape (centers, terms).
        gamma_: The inverse of the kernels' squared width.
    """

    _name: ClassVar[str] = "kernel model score"
    _alphas: ClassVar[tuple[float, ...]] = (1e-3, 0.03, 1)

    def _fit_terms(self, X: np.ndarray, context: FitContext) -> None:
        importances = context.importances
        columns = [j for j in context.rank_columns()[:_MAX_KERNEL_COLUMNS] if importances[j] > 0]
        self._fit_scaling(X, context, columns)
        if not (inputs := self._list_inputs()):
            return
        self.scales_ = importances[inputs] ** _IMPORTANCE_POWER
        points = self._scale_terms(X)
        center_count = min(_MAX_CENTERS, len(X) // 4 + 1)
        self.centers_ = points[sample_indexes(np.arange(len(X)), center_count)]
        # One step of k-means, which costs a tenth of a call to scikit-learn's.
        distances = self._compute_distances(points)
        nearest = distances.argmin(axis=1)
        counts = np.bincount(nearest, minlength=center_count)
        sums = np.column_stack([np.bincount(nearest, each, center_count) for each in points.T])
        self.centers_ = sums[counts > 0] / counts[counts > 0, np.newaxis]
        typical = max(distances.min(axis=1).mean(), 0.01 * points.var(axis=0).sum())
        self.gamma_ = float(1 / (_BANDWIDTH * typical or 1))

    def _scale_terms(self, X: np.ndarray) -> np.ndarray:
        terms = zip(self.scales_, self._list_terms(X), strict=True)
        return np.vstack([scale * each for scale, each in terms]).T

    def _compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the squared distance from each of `points` to each center."""
        distances = points @ (-2 * self.centers_.T)
        distances += (points**2).sum(axis=1, keepdims=True)
        distances += (self.centers_**2).sum(axis=1)
        return distances

    def _build_design(self, X: np.ndarray) -> np.ndarray:
        points = self._scale_terms(X)
        kernels = np.exp(-self.gamma_ * self._compute_distances(points))
        return np.column_stack([np.ones(len(X)), kernels, 0.3 * points])


def _fit_ridge(
    design: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
    masks: list[tuple[np.ndarray, ...]],
    alphas: tuple[float, ...],
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the coefficients for all rows, and for the first mask of each pair in `masks`.

    The penalty is the one of `alphas` with the least error on the second masks. All fits share
    their Gram matrices, which makes this several times faster than calls to scikit-learn's Ridge.
    """
    size = design.shape[1]
    scaled = np.column_stack([design, targets])
    scaled *= np.sqrt(weight)[:, np.newaxis]

    def compute_gram(mask: np.ndarray) -> np.ndarray:
        return (part := scaled[mask]).T @ part

    def solve_gram(gram: np.ndarray, alpha: float) -> np.ndarray:
        penalty = np.diag(np.r_[1e-9, np.full(size - 1, alpha)])  # the intercept has none
        return solve(gram[:size, :size] + penalty, gram[:size, size:], assume_a="pos")

    held_out = [compute_gram(second) for _, second in masks]
    total = sum(held_out) + compute_gram(~np.any([second for _, second in masks], axis=0))
    grams = [
        total - gram if (first != second).all() else compute_gram(first)
        for (first, second), gram in zip(masks, held_out, strict=True)
    ]
    fits = {alpha: [solve_gram(gram, alpha) for gram in grams] for alpha in alphas}

    def compute_error(alpha: float) -> float:
        residuals = (np.vstack([each, -np.eye(targets.shape[1])]) for each in fits[alpha])
        return sum((r * (gram @ r)).sum() for r, gram in zip(residuals, held_out, strict=True))

    best = min(alphas, key=compute_error)
    return solve_gram(total, best), fits[best]
