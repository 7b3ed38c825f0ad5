"""`Prepared`: a scikit-learn estimator that trains and predicts through a sweep's pipeline."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from harness.config.conversion import convert_config
from harness.config.schema import ROW_ORDER, DataSpec, SplitSpec
from harness.data.dataset import Dataset
from harness.data.loading import load_dataset
from harness.data.table import Table
from harness.errors import InputError, build_unknown_name_error
from harness.features.encoding import InputCapabilities
from harness.features.feature_set import generate_features
from harness.inference.predictor import Predictor, find_class_index, to_pandas
from harness.models.adapters.base import Adapter, Capabilities, LabeledRows, ParamSchema
from harness.models.adapters.registry import ADAPTERS
from harness.models.estimator_spec import EstimatorSpec
from harness.models.monitor import TrainingMonitor
from harness.models.output_transform import DecisionRule
from harness.models.pipeline import EncodedRows, Pipeline, fit_pipeline
from harness.models.target_scaler import TargetScaler
from harness.records import (
    FEATURE_KINDS,
    FeatureMode,
    FeaturePlan,
    TargetOptions,
    TaskType,
    TrainingData,
)

# The loader needs a split, which `Prepared` does not use.
_SPLIT_KEYS = {"folds": 2, "valid_size": 0, "stratify": False, "group_duplicates": False}
_TARGET_COLUMN, _WEIGHT_COLUMN = "(y)", "(sample_weight)"
# Text that `pandas.read_csv` turns into NaN by default.
_PANDAS_NA_TOKENS = ("", "None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "<NA>", "#N/A")


class Prepared(BaseEstimator):
    """Wrap an estimator in the parsing, encoding and output transform of a sweep.

    `fit` and `predict` take a pandas, Polars or Arrow table that has the `features`, or an array of
    just those. Rows without a target are not fitted. Bad input raises `InputError`.

    Args:
        estimator: An unfitted estimator. It is a classifier if it has `predict_proba`. For an
            ensemble, a list of (weight, estimator) pairs; `native_missing`, `target_center` and
            `target_scale` may then be lists too.
        features: The names of the feature columns.
        categories: The categorical columns among `features`.
        data: `data.*` keys that say how to parse values, such as `missing`.
        native_missing: Whether a custom `estimator` takes NaN, or else needs imputation.
        parse_bounds: Whether text such as ">20" is a number. Release 0.3.0 did not parse it.
        feature_mode: The sweep's `features`, on which the parsing of durations and text depends.
        generate: The kinds of generated feature; by default, the basic kinds of `feature_mode`.
        exclude: Columns from which no feature is generated.
        cv: The sweep's `cv.group`, `cv.time` and `cv.group_duplicates`, by which generated
            features are cross-fitted. `fit` needs the columns that they name.
        verbatim: Columns whose values `pandas.read_csv` would change. `fit` rejects them if so.
        accept: Columns that `predict` does not check for schema drift.
        weight: The column of row weights, used if `fit` gets no `sample_weight`.
        normalize_weights: Whether to scale the weights to a mean of 1.
        log_target: Whether to fit on log(1 + y).
        log_correction: Under `log_target`, multiplies 1 + the prediction.
        clip_negative: Whether to clip predictions at 0 if no training target is negative.
        target_center: Subtracted from the target, after any logarithm.
        target_scale: Divides the centered target.
        positive: The label that `threshold` and the estimator's `scale_pos_weight` apply to.
        threshold: The minimum probability of a `positive` row; None for the most probable class.
            `...` stands for a value that is not known yet, and makes `predict` raise.
        temperature: Calibrates the probabilities. `...` makes `predict_proba` raise.

    Attributes:
        classes_: For a classifier, the sorted labels, in the order of `predict_proba`'s columns.
        predictor_: The fitted predictor.
    """

    def __init__(
        self,
        estimator: Any,
        features: list[str],
        categories: list[str] | None = None,
        data: dict[str, Any] | None = None,
        native_missing: bool | list[bool] = False,
        *,
        parse_bounds: bool = True,
        feature_mode: FeatureMode = "none",
        generate: Collection[str] | None = None,
        exclude: Collection[str] = (),
        cv: dict[str, Any] | None = None,
        verbatim: Collection[str] = (),
        accept: Collection[str] = (),
        weight: str | None = None,
        normalize_weights: bool = False,
        log_target: bool = False,
        log_correction: float = 1.0,
        clip_negative: bool = False,
        target_center: float | list[float] = 0.0,
        target_scale: float | list[float] = 1.0,
        positive: object = None,
        threshold: float | EllipsisType | None = None,
        temperature: float | EllipsisType = 1.0,
    ) -> None:
        self.estimator = estimator
        self.features = features
        self.categories = categories
        self.data = data
        self.native_missing = native_missing
        self.parse_bounds = parse_bounds
        self.feature_mode = feature_mode
        self.generate = generate
        self.exclude = exclude
        self.cv = cv
        self.verbatim = verbatim
        self.accept = accept
        self.weight = weight
        self.normalize_weights = normalize_weights
        self.log_target = log_target
        self.log_correction = log_correction
        self.clip_negative = clip_negative
        self.target_center = target_center
        self.target_scale = target_scale
        self.positive = positive
        self.threshold = threshold
        self.temperature = temperature

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on the table `X`, the targets `y` and optional row weights, and return self."""
        dataset = self._load_dataset(self._to_frame(X), y, sample_weight)
        positive = None
        if dataset.classes:
            _, first_rows = np.unique(dataset.y, return_index=True)
            labels = np.asarray(y).ravel()[dataset.rows[first_rows]]  # with the types of `y`
            self.classes_, self._class_indexes = np.unique(labels, return_index=True)
            self._labels = labels
            if self.positive is not None:
                positive = find_class_index(dataset.classes, self.positive)
        elif self.log_target and dataset.y.min() < 0:
            raise InputError(f"log_target=True needs y >= 0; the minimum is {dataset.y.min():g}.")
        options = TargetOptions(
            log_target=self.log_target,
            log_correction=self.log_correction,
            clip_negative=self.clip_negative,
            normalize_weights=self.normalize_weights,
            positive=positive,
        )
        data = replace(dataset.to_training_data(), options=options)
        if self.generate is not None:
            if unknown := set(self.generate) - FEATURE_KINDS.keys():
                raise build_unknown_name_error("kind in generate:", min(unknown), FEATURE_KINDS)
            data = replace(
                data, feature_plan=FeaturePlan(tuple(self.generate), tuple(self.exclude))
            )
        members = self._fit_members(data)
        rule = DecisionRule(1.0 if self.temperature is ... else self.temperature, None, positive)
        self.predictor_ = Predictor.from_dataset(dataset, members, rule)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return a label or a value for each row of the table `X`."""
        output = self._compute_output(X)
        if self._task == "regression":
            return output
        if self.threshold is not None:
            self._require_known("threshold", "temperature")
            if self.positive is None:
                raise InputError(f"threshold={self.threshold} needs positive=LABEL.")
        rule = self.predictor_.resolve_decision_rule(self.threshold)
        return self._labels[rule.predict_classes(output)]

    @available_if(lambda self: self._task == "classification")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of `classes_` for each row of the table `X`."""
        self._require_known("temperature")
        return self._compute_output(X)[:, self._class_indexes]

    def score(self, X: Any, y: Any) -> float:
        """Return the accuracy or the R² of the predictions for `X` against the targets `y`."""
        return (r2_score if self._task == "regression" else accuracy_score)(y, self.predict(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self._task == "regression":
            return replace(tags, estimator_type="regressor", regressor_tags=RegressorTags())
        return replace(tags, estimator_type="classifier", classifier_tags=ClassifierTags())

    @property
    def _task(self) -> TaskType:
        return "classification" if hasattr(self._members[0][1], "predict_proba") else "regression"

    @property
    def _members(self) -> list[tuple[float, Any]]:
        return self.estimator if isinstance(self.estimator, list) else [(1.0, self.estimator)]

    def _fit_members(self, data: TrainingData) -> list[tuple[float, Pipeline]]:
        members, rows = [], np.arange(len(data.y))
        generated = generate_features(data, rows)
        arguments = (self.native_missing, self.target_center, self.target_scale)
        columns = (np.broadcast_to(value, len(self._members)).tolist() for value in arguments)
        for (weight, estimator), native_missing, center, scale in zip(
            self._members, *columns, strict=True
        ):
            name = find_adapter_name(estimator)
            adapter = ADAPTERS[name]() if name else _InstanceAdapter(native_missing)
            params = estimator.get_params() if hasattr(estimator, "get_params") else {}
            pipeline, _ = fit_pipeline(
                adapter,
                _InstanceSpec(type(estimator).__name__, params, "", estimator),
                EncodedRows.from_data(data, rows, adapter.capabilities.inputs, generated),
                [params.get(adapter.schema.size_param) or adapter.schema.default_size],
                target_scaler=TargetScaler(center, scale),
            )
            members.append((weight, pipeline))
        return members

    def _to_frame(self, X: Any) -> pd.DataFrame:
        if isinstance(X := to_pandas(X), pd.DataFrame):
            return X
        if np.ndim(X) != 2 or np.shape(X)[1] != len(self.features):
            raise InputError(
                f"X must be a table, or an array of shape (rows, {len(self.features)}) with "
                f"the features in order; got {type(X).__name__} of shape {np.shape(X)}."
            )
        return pd.DataFrame(X, columns=self.features)

    def _load_dataset(self, X: pd.DataFrame, y: Any, sample_weight: Any) -> Dataset:
        table = Table.from_frame(X)
        indexes = [table.find_column(name, "features") for name in self.features]
        frame = X.iloc[:, indexes].set_axis(self.features, axis=1)
        frame[_TARGET_COLUMN] = y.array if isinstance(y, pd.Series) else np.ravel(y)
        for name in self.verbatim:
            _check_verbatim(name, frame[name if name in self.features else _TARGET_COLUMN])
        keys = {"keep": self.features, "categories": self.categories or []} | (self.data or {})
        keys |= {"target": _TARGET_COLUMN, "task": self._task}
        if sample_weight is None and self.weight is not None:
            sample_weight = X.iloc[:, table.find_column(self.weight, "weight")]
        if sample_weight is not None:
            frame[_WEIGHT_COLUMN] = np.asarray(sample_weight)
            keys["weight"] = _WEIGHT_COLUMN
        cv = _SPLIT_KEYS | (self.cv or {})
        for role in ("group", "time"):
            column = cv.get(role)
            if column is not None and (column != ROW_ORDER or table.find_matches(ROW_ORDER)):
                index = table.find_column(column, f"cv.{role}")
                cv[role] = self.features[indexes.index(index)] if index in indexes else f"({role})"
                frame[cv[role]] = X.iloc[:, index].array
        if "(time)" in frame:
            keys["drop"] = ["(time)"]
        return load_dataset(
            "X",
            convert_config(keys, DataSpec, "data"),
            convert_config(cv, SplitSpec, "cv"),
            0,
            Path(),
            frame,
            False,
            parse_bounds=self.parse_bounds,
            features=self.feature_mode,
        )

    def _compute_output(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = self.predictor_.read_rows(self._to_frame(X), self.accept)
        return self.predictor_.compute_output(rows.X, rows.texts)

    def _require_known(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is ...:
                raise InputError(
                    f"Replace {name}=... with the value that `python -m harness predict` prints "
                    "for this algorithm."
                )


def find_adapter_name(estimator: object) -> str | None:
    """Return the name of the built-in adapter for the class of `estimator`, if there is one."""
    expected = type(estimator).__module__.partition(".")[0], type(estimator).__name__
    for name, adapter_class in ADAPTERS.items():
        for path in adapter_class.estimators.values():
            if (path.partition(".")[0], path.rpartition(".")[2]) == expected:
                return name
    return None


class _InstanceSpec(EstimatorSpec, frozen=True):
    """An estimator object, whose class need not be importable."""

    instance: Any

    def build(self, size: int) -> Any:
        return clone(self.instance, safe=False)


class _InstanceAdapter(Adapter):
    """Fits an estimator object that no built-in adapter covers."""

    schema = ParamSchema(size_param="", default_size=1)

    def __init__(self, native_missing: bool) -> None:
        self.capabilities = Capabilities(inputs=InputCapabilities(native_missing=native_missing))

    def fit(
        self, estimator: Any, train: LabeledRows, valid: object, monitor: TrainingMonitor
    ) -> Any:
        estimator.fit(train.X, train.y, **train.fit_kwargs)
        monitor.interpolate_round_times(1)
        return estimator

    def get_tree_count(self, model: Any) -> int:
        return 1


def _check_verbatim(name: str, column: pd.Series) -> None:
    """Raise if type inference may have turned text in `column` into floats or NaN."""
    has_lost_text = column.hasnans and not column.isin(_PANDAS_NA_TOKENS).any()
    if has_lost_text or pd.api.types.is_float_dtype(column):
        raise InputError(
            f"Column {name!r} has text that pandas.read_csv changes, such as None or 1.000. Read "
            "the table with dtype=str, keep_default_na=False. If these values are right, remove "
            f"{name!r} from verbatim."
        )
