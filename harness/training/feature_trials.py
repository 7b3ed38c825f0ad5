"""Select the kinds of generated feature, by probe fits with and without each on validation rows."""

from dataclasses import dataclass, replace
from math import inf
from typing import Self

import numpy as np
from msgspec import structs

from harness.features.feature_set import FeatureFitter, GeneratedRows
from harness.features.probe import sample_indexes
from harness.models.monitor import get_active_time
from harness.records import BASIC_KINDS, FEATURE_KINDS, FeatureGain, Split, TrainingData
from harness.training.tasks import FeatureSelectionOutput, FeatureSelectionTask

_LOG_TARGET = "log_target"
_GENERATED_KINDS = [kind for kind in FEATURE_KINDS if kind not in (*BASIC_KINDS, _LOG_TARGET)]
_MIN_SKEWNESS = 1.0
_ROWS_PER_SECOND = 1500  # of the time limit
_ROW_LIMITS = (4000, 20_000)  # the range of the maximum number of rows in a part of a split
_TARGET_VALIDATION_ROWS, _MAX_SPLITS = 5000, 5
_MAX_PROBE_COLUMNS = 100  # of the dataset's own, by importance
# The time to try all kinds on one split, in probe fits and in rankings of the columns.
_FITS_PER_SPLIT, _RANKINGS_PER_SPLIT = 8, 25
_SELECTION_TIME_FRACTION = 0.6  # as planned; the rest is for fitting the kept kinds on every split
_MIN_GAIN = 0.004
# A kind with this gain is worth more than a search, so its fits may take a second `budget_s`.
_LARGE_GAIN = 0.05
_MIN_STANDARD_ERRORS = 0.75
_MIN_PROBABILITY = 1e-6
_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class _Sample:
    """A subsample of one split, with a set of features.

    Attributes:
        data: The dataset.
        train: The indexes of the training rows.
        valid: The indexes of the validation rows.
        fitter: Fits generators on the training rows.
        generated: The training rows with the features.
        X_valid: The validation rows with the features.
    """

    data: TrainingData
    train: np.ndarray
    valid: np.ndarray
    fitter: FeatureFitter
    generated: GeneratedRows
    X_valid: np.ndarray

    @classmethod
    def from_split(cls, data: TrainingData, split: Split, max_rows: int) -> Self:
        """Take up to `max_rows` of each part of `split`, with the basic kinds."""
        train, valid = split.train, split.valid
        if not len(valid):
            folds = FeatureFitter(data, train).context.assign_folds(5)
            train, valid = (train[rows] for rows in folds[-1]) if folds else (train, train)
        train, valid = sample_indexes(train, max_rows), sample_indexes(valid, max_rows)
        fitter = FeatureFitter(data, train)
        X_valid = fitter.basic.features.transform(data.X[valid], data.texts)
        return cls(data, train, valid, fitter, fitter.basic, X_valid)

    @property
    def weight(self) -> np.ndarray:
        """The weights of the validation rows."""
        weight = self.data.weight
        return np.ones(len(self.valid)) if weight is None else weight[self.valid]

    def add_kind(self, kind: str) -> tuple[Self, float]:
        """Return the sample with the features of `kind`, and their time for all rows and splits."""
        data, start = self.data, get_active_time()
        generated = self.fitter.append_kind(self.generated, kind)
        if generated is self.generated:
            return self, 0
        fit_s, known = get_active_time() - start, self.generated.features.split_blocks(self.X_valid)
        X_valid = generated.features.transform(data.X[self.valid], data.texts, known)
        row_s = (get_active_time() - start - fit_s) / len(self.valid)
        total_s = row_s * sum(len(split.valid) + len(split.test) for split in data.splits)
        training_count = sum(len(split.train) for split in data.splits)
        if generated.features.generators[-1].transformer.is_cross_fitted:
            total_s += fit_s * training_count / len(self.train)
        else:  # its columns are selected on a sample of fixed size
            total_s += fit_s * len(data.splits) + row_s * training_count
        return replace(self, generated=generated, X_valid=X_valid), total_s

    def predict_validation(self) -> tuple[np.ndarray, np.ndarray]:
        """Fit a probe model; return the targets and predictions, as `ProbeRows.predict_parts`."""
        context, y = self.fitter.context, self.data.y[self.valid]
        y = np.log1p(y) if self.data.options.log_target else y
        generated_columns = np.arange(context.rows.X.shape[1], self.X_valid.shape[1])
        important_columns = np.sort(context.list_important_columns(_MAX_PROBE_COLUMNS))
        columns = np.concatenate([important_columns, generated_columns])
        training = replace(context.rows, X=self.generated.X).select_columns(columns)
        validation = replace(training, X=self.X_valid[:, columns], y=y, weight=self.weight)
        return training.predict_parts(validation)[0]


class _KindSelector:
    """Adds the kinds one at a time, and keeps each that lowers the loss by more than noise."""

    def __init__(self, task: FeatureSelectionTask, data: TrainingData) -> None:
        self._task, self._data = task, data
        # Each kept kind advances the deadline by the time that its fits on all splits will take.
        self._deadline = get_active_time() + task.budget_s
        self._gains: list[FeatureGain] = []
        self._samples: list[_Sample] = []  # with the kinds kept so far
        self._losses: list[np.ndarray] = []  # of each sample's validation rows
        self._fit_s = 0.0  # of one probe

    def select(self) -> FeatureSelectionOutput:
        self._fit_baseline()
        if self._task.may_log_target and _is_skewed(self._data.y[self._samples[0].train]):
            self._gains.append(self._try_log_target())
        types = self._data.column_types
        for kind in _GENERATED_KINDS:
            is_applicable = kind != "text" or types.free_text or types.phrases
            if is_applicable and (gain := self._try_kind(kind)):
                self._gains.append(gain)
        plan = self._data.feature_plan
        kinds = (*plan.kinds, *(gain.kind for gain in self._gains if gain.is_kept))
        plan = structs.replace(plan, kinds=kinds, gains=tuple(self._gains))
        return FeatureSelectionOutput(plan, self._data.options)

    def _fit_baseline(self) -> None:
        """Use further splits while more validation rows are needed, and there is time for them."""
        max_rows, planned_s = (
            int(np.clip(_ROWS_PER_SECOND * self._task.budget_s, *_ROW_LIMITS)),
            0.0,
        )
        for count, split in enumerate(self._data.splits[:_MAX_SPLITS], 1):
            self._samples.append(sample := _Sample.from_split(self._data, split, max_rows))
            start = get_active_time()
            sample.fitter.context.list_important_columns()
            ranking_s = get_active_time() - start
            self._losses.append(self._compute_losses(*sample.predict_validation()))
            self._fit_s = get_active_time() - start - ranking_s
            planned_s += _FITS_PER_SPLIT * self._fit_s + _RANKINGS_PER_SPLIT * ranking_s
            is_timed_out = (
                planned_s * (count + 1) / count > _SELECTION_TIME_FRACTION * self._task.budget_s
            )
            if is_timed_out or sum(map(len, self._losses)) >= _TARGET_VALIDATION_ROWS:
                return

    def _try_log_target(self) -> FeatureGain:
        """Compare in the target's units. Later kinds are then compared on the log scale."""
        if not self._has_time(len(self._samples) * self._fit_s):
            return FeatureGain(_LOG_TARGET, None, False)
        options = structs.replace(self._data.options, log_target=True)
        data = replace(self._data, options=options)
        samples = [
            replace(s, data=data, fitter=FeatureFitter(data, s.train)) for s in self._samples
        ]
        fits = [sample.predict_validation() for sample in samples]
        correction = self._estimate_log_correction(fits, np.arange(len(data.y)))
        losses = [self._compute_losses(np.exp(y), correction * np.exp(p)) for y, p in fits]
        gain, error = self._compare_losses(losses)
        if is_kept := _is_significant(gain, error):
            by_split = tuple(
                self._estimate_log_correction(fits, np.concatenate([split.train, split.valid]))
                for split in data.splits
            )
            options = structs.replace(
                options, log_correction=correction, split_log_corrections=by_split
            )
            self._data = replace(data, options=options)
            self._samples, self._losses = samples, [self._compute_losses(*fit) for fit in fits]
        return FeatureGain(_LOG_TARGET, gain, is_kept)

    def _estimate_log_correction(
        self, fits: list[tuple[np.ndarray, np.ndarray]], rows: np.ndarray
    ) -> float:
        """Return mean(actual) / mean(predicted) over the validation rows that are among `rows`."""
        weight = np.concatenate([s.weight * np.isin(s.valid, rows) for s in self._samples])
        if self._task.scoring.name == "mae" or not weight.any():  # a median needs no correction
            return 1.0
        actual, predicted = np.exp(np.hstack(fits)) @ weight
        return float(f"{actual / predicted:.5g}")

    def _try_kind(self, kind: str) -> FeatureGain | None:
        """Return the outcome of `kind`; None if it generates nothing on the first split."""
        samples, losses, total_s = [], [], inf
        for previous, previous_losses in zip(self._samples, self._losses, strict=True):
            if not self._has_time(self._fit_s):
                return FeatureGain(kind, None, False)
            sample, estimated_s = previous.add_kind(kind)
            samples.append(sample)
            if sample is not previous:
                total_s = min(total_s, estimated_s)
                losses.append(self._compute_losses(*sample.predict_validation()))
            elif losses:
                losses.append(previous_losses)
            else:
                return None
            gain, error = self._compare_losses(losses)
            if gain < -error:  # further splits would rarely reverse this
                break
        if is_kept := _is_significant(gain, error):
            if not self._has_time(total_s - (self._task.budget_s if gain >= _LARGE_GAIN else 0)):
                return FeatureGain(kind, None, False)
            self._samples, self._losses = samples, losses
            self._deadline -= total_s
        names = samples[0].generated.features.generators[-1].names
        return FeatureGain(
            kind, gain, is_kept, len(names), (*dict.fromkeys(names),)[:_EXAMPLE_COUNT]
        )

    def _has_time(self, seconds: float) -> bool:
        return get_active_time() + seconds < self._deadline

    def _compute_losses(self, y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        if self._data.task == "classification":
            return -np.log(prediction[np.arange(len(y)), y].clip(_MIN_PROBABILITY))
        return np.abs(y - prediction) ** (1 if self._task.scoring.name == "mae" else 2)

    def _compare_losses(self, losses: list[np.ndarray]) -> tuple[float, float]:
        """Return the relative gain of `losses`, of the first samples, and its standard error."""
        samples, best = self._samples[: len(losses)], self._losses[: len(losses)]
        weight = np.concatenate([sample.weight for sample in samples])
        before, after = weight * np.concatenate(best), weight * np.concatenate(losses)
        if not (0 < before.sum() < inf and np.isfinite(after).all()):
            return 0.0, 0.0
        # A row that validates several splits, or a group of rows, is one observation.
        rows = np.concatenate([sample.valid for sample in samples])
        labels = rows if self._data.units is None else self._data.units[rows]
        gains = (
            np.bincount(np.unique(labels, return_inverse=True)[1], before - after) / before.sum()
        )
        return round(float(gains.sum()), 5), float(gains.std() * len(gains) ** 0.5)


def select_feature_kinds(task: FeatureSelectionTask, data: TrainingData) -> FeatureSelectionOutput:
    """Return the plan for `data`, selected on the validation rows of its first splits."""
    return _KindSelector(task, data).select()


def _is_significant(gain: float, standard_error: float) -> bool:
    return gain > max(_MIN_GAIN, _MIN_STANDARD_ERRORS * standard_error)


def _is_skewed(y: np.ndarray) -> bool:
    deviations = (y - y.mean()) / (y.std() or 1.0)
    return bool(np.mean(deviations**3) > _MIN_SKEWNESS)
