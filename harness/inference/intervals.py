"""Prediction intervals for regression, by normalized split conformal prediction.

A small LightGBM model learns each row's difficulty, the typical size of its error, from held-out
residuals. Residuals divided by the difficulty are the conformity scores. An interval extends from
the prediction by the difficulty times a quantile of those scores, so it contains the prediction.
The quantile is taken among rows with similar predictions, so low and high ones are covered alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np

from harness.errors import InputError
from harness.models.adapters.registry import ADAPTERS
from harness.models.estimator_spec import EstimatorSpec
from harness.models.pipeline import EncodedRows, Pipeline, fit_pipeline
from harness.records import TrainingData

_SEED = 2_718_281  # not 0, whose draws would correlate with a table generated from that seed
_MAX_ROWS = 30_000
_MAX_CELLS = 3_000_000
_MAX_FOLDS = 5
_CALIBRATION_PERIODS = 2  # under cv.time, the number of latest test periods that give the scores
_SLOPE_ROWS = 1000  # test rows that suffice to measure the learning curve
_MIN_ERROR_RATIO = 0.8
_MAX_BINS = 8
_MIN_BIN_ROWS = 150
_MIN_TAIL_ROWS = 10  # expected in each bin beyond its quantile
_TREE_COUNT = 100
_MIN_LEAF_ROWS = 30
_OFFSET = 0.05  # added to errors before the logarithm, as a fraction of their median


class HeldOutPredictions(NamedTuple):
    """Predictions for rows that their model was not trained on.

    Attributes:
        rows: The indexes into the dataset's `X`.
        values: The predictions.
        folds: The fold of each. Under `cv.time`, a higher fold is a later period.
    """

    rows: np.ndarray
    values: np.ndarray
    folds: np.ndarray


@dataclass(frozen=True)
class IntervalModel:
    """Gives intervals of any coverage. The field names are part of the saved-model format.

    Attributes:
        difficulty: Predicts the logarithm of the error from the features and the prediction.
        ignored_columns: The features that it does not read, since they hold free text.
        lower_scale: The median size of the negative residuals, relative to the difficulty.
        upper_scale: That of the positive residuals. The two make an interval asymmetric.
        scores: The conformity scores, in the order of `predictions`.
        predictions: The sorted held-out predictions of the calibration rows.
        minimum: The lowest bound: 0 for a target without negative values.
    """

    difficulty: Pipeline
    ignored_columns: tuple[int, ...]
    lower_scale: float
    upper_scale: float
    scores: np.ndarray
    predictions: np.ndarray
    minimum: float

    @classmethod
    def fit(
        cls,
        data: TrainingData,
        held_out: HeldOutPredictions,
        is_temporal: bool = False,
        error_ratio: float = 1.0,
    ) -> Self | None:
        """Calibrate intervals on `held_out` predictions of `data`.

        No score comes from a difficulty model that was trained on its row.

        Args:
            data: The dataset.
            held_out: At most one prediction for each row.
            is_temporal: Whether to take the scores from the latest periods only.
            error_ratio: The result of `estimate_error_ratio`.

        Returns:
            The model, or None if there are too few finite predictions.
        """
        usable = np.flatnonzero(np.isfinite(held_out.values))
        if len(usable) < 4:
            return None
        row_count = min(len(usable), _MAX_ROWS, max(_MAX_CELLS // data.X.shape[1], 1000))
        sample = np.sort(np.random.default_rng(_SEED).choice(usable, row_count, replace=False))
        rows, values, folds = (column[sample] for column in held_out)
        residuals = data.y[rows] - values
        errors = np.abs(residuals)
        offset = _OFFSET * (np.median(errors) or errors.mean()) or np.finfo(float).tiny
        ignored_columns = data.column_types.free_text
        X = _build_inputs(data.X[rows], values, ignored_columns)
        training = TrainingData("regression", X, np.log(errors + offset), data.categorical, 0, ())
        parts, splits = [], _split_for_calibration(folds, is_temporal)
        for train, test in splits:
            difficulty = _fit_difficulty(training, train)
            parts.append(residuals[test] / np.exp(difficulty.predict(X[test])))
        # A model of all periods would learn a change in the errors that the scores have too.
        if not is_temporal:
            difficulty = _fit_difficulty(training, np.arange(len(rows)))
        predictions = np.concatenate([values[test] for _, test in splits])
        order = np.argsort(predictions, kind="stable")
        normalized = np.concatenate(parts)[order]
        lower, upper = (_compute_scale(side[side > 0]) for side in (-normalized, normalized))
        if is_temporal:  # the direction of one period's errors says little about the next one's
            lower = upper = 1.0
        return cls(
            difficulty,
            ignored_columns,
            lower,
            upper,
            error_ratio * np.maximum(normalized / upper, -normalized / lower),
            predictions[order],
            0.0 if data.y.min() >= 0 else -np.inf,
        )

    def check_coverage(self, coverage: float) -> None:
        """Raise `InputError` if there are too few scores for a finite interval of `coverage`."""
        count = len(self.scores)
        if _compute_rank(count, coverage) > count:
            raise InputError(
                f"interval={coverage} needs more than the sweep's {count:,} held-out rows. "
                f"The maximum is interval={int(count / (count + 1) * 1e4) / 1e4}."
            )

    def _compute_bin_quantiles(self, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the median prediction and the conformal quantile of each bin of predictions."""
        self.check_coverage(coverage)
        bin_rows = max(_MIN_BIN_ROWS, _MIN_TAIL_ROWS / (1 - coverage))
        bin_count = int(np.clip(len(self.scores) // bin_rows, 1, _MAX_BINS))
        # Equal predictions share a bin.
        starts = self.predictions.searchsorted(self.predictions) * bin_count // len(self.scores)
        bins = [starts == index for index in np.unique(starts)]
        medians = [np.median(self.predictions[rows]) for rows in bins]
        scores = [np.sort(self.scores[rows]) for rows in bins]
        ranks = [min(_compute_rank(len(each), coverage), len(each)) for each in scores]
        return np.array(medians), np.array([s[r - 1] for s, r in zip(scores, ranks, strict=True)])

    def predict_bounds(
        self, X: np.ndarray, prediction: np.ndarray, coverage: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds around `prediction`, for rows `X` like `Dataset.X`."""
        if not len(X):
            return prediction, prediction
        inputs = _build_inputs(X, prediction, self.ignored_columns)
        quantiles = np.interp(prediction, *self._compute_bin_quantiles(coverage))
        width = quantiles * np.exp(self.difficulty.predict(inputs))
        low = np.maximum(prediction - self.lower_scale * width, self.minimum)
        return np.minimum(low, prediction), prediction + self.upper_scale * width


def estimate_error_ratio(
    data: TrainingData, predict_rows: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> float:
    """Estimate the errors of a fit on all rows, relative to those of the folds' smaller fits.

    Without this correction, intervals are too wide. It assumes a power-law learning curve, whose
    slope is measured between a split's training rows and half of them.

    Args:
        data: The dataset.
        predict_rows: Fits the model on its first row indexes, and predicts its second.

    Returns:
        A factor from `_MIN_ERROR_RATIO` to 1.
    """
    errors, test_count = [], 0
    for split in data.splits[:_MAX_FOLDS]:
        # Whole units are dropped, so that the smaller fit lacks groups and duplicates too.
        units = split.train if data.units is None else data.units[split.train]
        half = split.train[(np.random.default_rng(_SEED).random(units.max() + 1) < 0.5)[units]]
        if len(half) < _MIN_LEAF_ROWS:
            return 1.0
        predictions = [predict_rows(train, split.test) for train in (split.train, half)]
        errors.append(np.abs(predictions - data.y[split.test]))
        if (test_count := test_count + len(split.test)) >= _SLOPE_ROWS:
            break
    full_error, half_error = np.hstack(errors).mean(axis=1)
    if not 0 < full_error < half_error:
        return 1.0
    doublings = np.log2(len(data.y) / len(split.train))
    return max(float((full_error / half_error) ** doublings), _MIN_ERROR_RATIO)


def _compute_rank(count: int, coverage: float) -> int:
    return max(ceil((count + 1) * coverage - 1e-9), 1)


def _build_inputs(X: np.ndarray, prediction: np.ndarray, ignored: tuple[int, ...]) -> np.ndarray:
    inputs = np.column_stack([X, prediction])
    inputs[:, list(ignored)] = 0
    return inputs


def _split_for_calibration(
    folds: np.ndarray, is_temporal: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (training, calibration) indexes. The sweep's folds keep groups and copies together."""
    labels, parts = np.unique(folds, return_inverse=True)
    if len(labels) == 1:  # a single holdout
        parts = np.arange(len(folds)) * 2 // len(folds)
    if is_temporal:
        is_latest = parts >= max(int(parts.max()) + 1 - _CALIBRATION_PERIODS, 1)
        return [(np.flatnonzero(~is_latest), np.flatnonzero(is_latest))]
    parts %= _MAX_FOLDS
    return [(np.flatnonzero(parts != p), np.flatnonzero(parts == p)) for p in np.unique(parts)]


def _fit_difficulty(data: TrainingData, rows: np.ndarray) -> Pipeline:
    adapter = ADAPTERS["lightgbm"]()
    params = {
        "learning_rate": 0.05,
        "num_leaves": int(np.clip(len(rows) // 300, 2, 16)),
        "min_child_samples": _MIN_LEAF_ROWS,
        "deterministic": True,
        "force_row_wise": True,
        "n_jobs": 1,
        "verbose": -1,
    }
    spec = EstimatorSpec(adapter.estimators["regression"], params, adapter.schema.size_param)
    encoded = EncodedRows.from_data(data, rows, adapter.capabilities.inputs)
    return fit_pipeline(adapter, spec, encoded, [_TREE_COUNT])[0]


def _compute_scale(sizes: np.ndarray) -> float:
    return float(np.median(sizes)) if len(sizes) else 1.0
