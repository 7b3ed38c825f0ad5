"""The pipeline from a dataset's columns to final predictions, and the one way to train it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec import structs

from harness.features.encoding import FoldEncoder, InputCapabilities
from harness.features.feature_set import NO_FEATURES, FeatureSet, GeneratedRows, generate_features
from harness.models.adapters.base import Adapter, LabeledRows, normalize_probabilities
from harness.models.adapters.registry import resolve_column_names
from harness.models.column_params import ColumnLayout
from harness.models.estimator_spec import EstimatorSpec
from harness.models.monitor import PredictionCallback, TrainingMonitor
from harness.models.output_transform import (
    DEFAULT_RULE,
    DecisionRule,
    TargetTransform,
)
from harness.models.target_scaler import IDENTITY_SCALER, TargetScaler, TargetStatistics
from harness.records import NO_TEXTS, TaskType, Texts, TrainingData

if TYPE_CHECKING:
    from harness.training.early_stopping import EarlyStopper


@dataclass(frozen=True)
class Pipeline:
    """Fitted feature generators, encoder, estimator and output transform.

    Attributes:
        encoder: Turns the output of `features` into the estimator's input.
        adapter: The interface to the estimator's library.
        estimator: The fitted model, as `adapter.fit` returned it.
        target_transform: Maps the estimator's output to the dataset's units or classes.
        decision_rule: The calibration and threshold, selected on validation rows.
        features: Appends the generated columns to rows like `Dataset.X`.
    """

    encoder: FoldEncoder
    adapter: Adapter
    estimator: Any
    target_transform: TargetTransform
    decision_rule: DecisionRule = DEFAULT_RULE
    features: FeatureSet = NO_FEATURES

    @property
    def task(self) -> TaskType:
        return "classification" if self.target_transform.class_count else "regression"

    @property
    def column_sources(self) -> list[tuple[int, ...]]:
        """For each encoded column, the indexes of the dataset's columns that it depends on."""
        spans = self.encoder.spans
        sources = self.features.list_sources(len(spans) - len(self.features.names))
        return [each for each, span in zip(sources, spans, strict=True) for _ in span]

    def predict(self, X: np.ndarray, texts: Texts = NO_TEXTS) -> np.ndarray:
        """Return values, or calibrated probabilities by class. The arguments are `encode`'s."""
        return self.predict_encoded(self.encode(X, texts))

    def encode(self, X: np.ndarray, texts: Texts = NO_TEXTS) -> np.ndarray:
        """Return the estimator's input for rows `X` like `Dataset.X`, which refer to `texts`."""
        return self.encoder.transform(self.features.transform(X, texts))

    def predict_encoded(self, X: np.ndarray) -> np.ndarray:
        """Return the same as `predict`, for rows `X` that `encode` has returned."""
        output = self.predict_raw(X)
        if self.task == "classification":
            output = normalize_probabilities(output, len(self.target_transform.class_indexes))
        return self.transform_output(output)

    def predict_raw(self, X: np.ndarray) -> np.ndarray:
        """Return the library's own output for the encoded rows `X`."""
        return self.adapter.predict(self.estimator, X, self.task)

    def predict_stages(self, X: np.ndarray, tree_counts: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the predictions for the encoded rows `X` at each of the ascending `tree_counts`."""
        stages = self.adapter.staged_predict(self.estimator, X, self.task, tree_counts)
        return map(self.transform_output, stages)

    def transform_output(self, output: np.ndarray) -> np.ndarray:
        """Return the library's `output` as final values or calibrated probabilities."""
        return self.decision_rule.calibrate(self.target_transform.inverse_transform(output))

    def truncate(self, tree_count: int) -> Pipeline:
        """Return a pipeline whose estimator has only the first `tree_count` rounds."""
        return replace(self, estimator=self.adapter.truncate(self.estimator, tree_count))


@dataclass(frozen=True)
class EncodedRows:
    """Training rows, encoded once for all estimators with the same input capabilities.

    Attributes:
        data: The dataset that the rows come from.
        encoder: The encoder fitted on these rows.
        X: The encoded features.
        y: The targets, as in `data`.
        weight: The row weights, normalized if `data.options` says so.
        target_transform: The transform fitted on `y`, without the scaler that an adapter selects.
        statistics: Those of the transformed `y`; None for classification.
        features: The feature generators fitted on these rows.
        cache: What adapters derive from `X` and share between fits. A copy starts empty.
    """

    data: TrainingData
    encoder: FoldEncoder
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    target_transform: TargetTransform
    statistics: TargetStatistics | None
    features: FeatureSet
    cache: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def from_data(
        cls,
        data: TrainingData,
        rows: np.ndarray,
        input_capabilities: InputCapabilities,
        generated: GeneratedRows | None = None,
    ) -> Self:
        """Fit the features, the encoder and the target transform.

        Args:
            data: The dataset.
            rows: The indexes of the training rows.
            input_capabilities: What the estimator's library supports natively.
            generated: The result of `generate_features` for these rows, if already computed.
        """
        generated = generated or generate_features(data, rows)
        X, y, features = generated.X, data.y[rows], generated.features
        categorical = data.categorical + features.list_categorical(data.X.shape[1])
        encoder = FoldEncoder.fit(X, categorical, input_capabilities)
        weight = None if data.weight is None else data.weight[rows]
        if weight is not None and data.options.normalize_weights:
            weight = _normalize_weights(weight)
        transform, statistics = _fit_target_transform(data, y), describe_target(data, y, weight)
        return cls(data, encoder, encoder.transform(X), y, weight, transform, statistics, features)

    def take(self, rows: np.ndarray) -> Self:
        """Return the subset at the indexes `rows`, with the same encoder and transform."""
        weight = None if self.weight is None else self.weight[rows]
        return replace(self, X=self.X[rows], y=self.y[rows], weight=weight)


def fit_pipeline(
    adapter: Adapter,
    estimator_spec: EstimatorSpec,
    rows: EncodedRows,
    checkpoints: Sequence[int],
    on_training_predictions: PredictionCallback | None = None,
    early_stopper: EarlyStopper | None = None,
    target_scaler: TargetScaler | None = None,
) -> tuple[Pipeline, TrainingMonitor]:
    """Train an estimator up to the last checkpoint, or until it is stopped early.

    Args:
        adapter: The interface to the estimator's library.
        estimator_spec: The estimator, in the user's column names and target units.
        rows: The training rows.
        checkpoints: The ascending rounds at which the time and the tree count are recorded.
        on_training_predictions: Receives the training rows' predictions at each checkpoint, from
            libraries that have them at no cost.
        early_stopper: Holds the validation rows, and decides when to stop.
        target_scaler: If given, `estimator_spec` already has column indexes and these units, as an
            `EstimatorRecord` has.

    Returns:
        The pipeline, with the default decision rule, and the monitor's records.
    """
    transform = _order_classes(rows.target_transform, estimator_spec, rows.data.options.positive)
    if target_scaler is None:
        layout = build_column_layout(rows.data, rows.encoder, transform.class_indexes)
        estimator_spec = resolve_column_names(estimator_spec, layout)
        estimator_spec, target_scaler = adapter.scale_target(estimator_spec, rows.statistics)
    transform = structs.replace(transform, scaler=target_scaler)
    estimator, categorical = estimator_spec.build(checkpoints[-1]), rows.encoder.categorical
    train = LabeledRows(rows.X, transform.transform(rows.y), rows.weight, categorical, rows.cache)
    valid = None
    if early_stopper:
        y, weight = early_stopper.targets
        valid = LabeledRows(early_stopper.X, transform.transform(y), weight, categorical)
    monitor = TrainingMonitor(
        checkpoints, on_training_predictions, early_stopper, transform.inverse_transform
    )
    fitted = adapter.fit(estimator, train, valid, monitor)
    monitor.finish(adapter.get_tree_count(fitted))
    return Pipeline(rows.encoder, adapter, fitted, transform, features=rows.features), monitor


def describe_target(
    data: TrainingData, y: np.ndarray, weight: np.ndarray | None
) -> TargetStatistics | None:
    """Return the statistics of the targets `y` of `data`, after any logarithm; None for classes."""
    if data.task == "classification":
        return None
    return TargetStatistics.from_target(np.log1p(y) if data.options.log_target else y, weight)


def build_column_layout(
    data: TrainingData, encoder: FoldEncoder, class_indexes: Sequence[int] | None = None
) -> ColumnLayout:
    """Return where `encoder` puts each column of `data`, for parameters that name columns.

    `class_indexes` are the classes that the estimator sees, in its order; by default all.
    """
    names = data.list_feature_names()
    generated = (f"(generated {n + 1})" for n in range(len(encoder.columns) - len(names)))
    spans = dict(zip([*names, *generated], encoder.spans, strict=True))
    categories = {names[index] for index in data.categorical}
    present = data.labels
    if class_indexes is not None and data.labels:
        present = tuple(data.labels[index] for index in class_indexes)
    return ColumnLayout(spans, categories, encoder.categorical, data.labels, present)


def _fit_target_transform(data: TrainingData, y: np.ndarray) -> TargetTransform:
    if data.task == "classification":
        present = tuple(np.flatnonzero(np.bincount(y)).tolist())
        return TargetTransform(IDENTITY_SCALER, class_count=data.n_classes, class_indexes=present)
    options = data.options
    is_non_negative = options.clip_negative and bool(y.min() >= 0)
    return TargetTransform(
        IDENTITY_SCALER, options.log_target, is_non_negative, log_correction=options.log_correction
    )


def _order_classes(
    transform: TargetTransform, estimator_spec: EstimatorSpec, positive: int | None
) -> TargetTransform:
    """Give the `positive` class the code 1 if the estimator has `scale_pos_weight`."""
    is_weighted = any(
        params.get("scale_pos_weight") for _, params in estimator_spec.list_estimators()
    )
    if is_weighted and positive == 0 and transform.class_indexes == (0, 1):
        return structs.replace(transform, class_indexes=(1, 0))
    return transform


def _normalize_weights(weight: np.ndarray) -> np.ndarray:
    """Scale the nonzero weights to a mean of 1, since libraries compare their sums with penalties.

    Rounding to float32 removes the last-digit differences between multiples of the same weights.
    """
    return (weight / weight[weight > 0].mean()).astype(np.float32).astype(np.float64)
