"""The model behind `predict`, `export` and `Prepared`: from raw rows to final labels or values."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import structs

from harness.data.columns.dates import format_date
from harness.data.columns.schema import (
    CategoryReader,
    ColumnProfile,
    DateReader,
    NumberReader,
    Schema,
    TextReader,
)
from harness.data.dataset import Dataset
from harness.data.new_rows import InputRows, NewRows, build_column_profiles, read_new_rows
from harness.errors import InputError, build_unknown_name_error
from harness.features.feature_set import NO_FEATURES
from harness.inference.intervals import IntervalModel
from harness.inference.serialization import deserialize_value, serialize_value
from harness.models.output_transform import DecisionRule
from harness.models.pipeline import Pipeline
from harness.records import Texts

if TYPE_CHECKING:
    from harness.inference.explanations import Explainer

type Threshold = float | str | None

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
_MAX_BACKGROUND_ROWS = 200
_MAX_BACKGROUND_CELLS = 200_000


@dataclass(frozen=True)
class OutputOptions:
    """What to predict. The attributes are the arguments of `Predictor.predict`, as given."""

    threshold: Any = None
    positive: object = None
    interval: Any = None
    explain: Any = False

    def validate(self, class_count: int) -> None:
        """Raise `InputError` unless a model of `class_count` classes (0: regression) takes them."""
        threshold, interval = self.threshold, self.interval
        if threshold is not None:
            if not class_count:
                raise InputError("threshold needs two classes; this is a regression model.")
            if class_count != 2:
                raise InputError(f"threshold needs two classes; this model has {class_count}.")
            is_auto = isinstance(threshold, str) and threshold == "auto"
            if not (is_auto or (_is_number(threshold) and 0 <= threshold <= 1)):
                raise InputError(
                    f"threshold must be auto or a number from 0 to 1; got {threshold!r}."
                )
        if interval is not None:
            if class_count:
                raise InputError("interval is for regression; for classes, use the probabilities.")
            if not (_is_number(interval) and 0 < interval < 1):
                raise InputError(
                    f"interval must be a number between 0 and 1, such as 0.8; got {interval!r}."
                )
        if not isinstance(self.explain, bool | np.bool_):
            raise InputError(f"explain must be true or false; got {self.explain!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def to_pandas(rows: Any) -> Any:
    """Return `rows` as a DataFrame if it is a Polars or Arrow table, and otherwise unchanged."""
    if hasattr(rows, "__arrow_c_stream__") and not isinstance(rows, pd.DataFrame | pd.Series):
        return pa.table(rows).to_pandas(integer_object_nulls=True, date_as_object=False)
    return rows


@dataclass(frozen=True)
class Predictor:
    """Fitted pipelines, with the schema that reads their input and the rule for their output.

    The field names are part of the saved-model format.

    Attributes:
        schema: How each feature column is parsed.
        profiles: Each feature's distribution in training, to detect schema drift.
        members: (weight, pipeline) pairs, whose outputs are averaged. The weights sum to 1, and
            the pipelines have the same `features`.
        classes: The labels, in the order of the probability columns; empty for regression.
        decision_rule: The calibration and the default threshold of the averaged output.
        auto_threshold: The meaning of `threshold="auto"`; None if none was selected.
        background: Synthetic rows like `Dataset.X`. Each column is sampled independently from the
            training values, so that the model holds no training row. Free text is missing.
        interval_model: The serialized `IntervalModel`, loaded on first use; empty if none.
    """

    schema: Schema
    profiles: tuple[ColumnProfile, ...]
    members: tuple[tuple[float, Pipeline], ...]
    classes: tuple[object, ...]
    decision_rule: DecisionRule
    auto_threshold: float | None = None
    background: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    interval_model: bytes = b""

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        members: Collection[tuple[float, Pipeline]],
        decision_rule: DecisionRule,
        auto_threshold: float | None = None,
        interval_model: IntervalModel | None = None,
    ) -> Self:
        """Return the predictor of `members`, which were fitted on `dataset`."""
        total_weight = sum(weight for weight, _ in members)
        row_count, column_count = dataset.X.shape
        size = int(np.clip(_MAX_BACKGROUND_CELLS // column_count, 1, _MAX_BACKGROUND_ROWS))
        indexes = np.random.default_rng(0).integers(row_count, size=(size, column_count))
        background = np.take_along_axis(dataset.X, indexes, axis=0)
        background[:, list(dataset.schema.text_columns)] = np.nan
        return cls(
            dataset.schema,
            build_column_profiles(dataset.schema, dataset.X),
            tuple((weight / total_weight, pipeline) for weight, pipeline in members),
            dataset.classes,
            decision_rule,
            auto_threshold,
            background,
            serialize_value(interval_model) if interval_model else b"",
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Load the predictor that `to_bytes` saved as `content`, in this or an earlier release."""
        attributes = deserialize_value(content)
        features = attributes["members"][0][1].features
        members = tuple((w, replace(each, features=features)) for w, each in attributes["members"])
        return cls(**attributes | {"members": members})

    def to_bytes(self) -> bytes:
        """Return the predictor in the saved-model format. The shared features are stored once."""
        others = (
            (weight, replace(each, features=NO_FEATURES)) for weight, each in self.members[1:]
        )
        attributes = {each.name: getattr(self, each.name) for each in fields(self)}
        return serialize_value(attributes | {"members": (self.members[0], *others)})

    @property
    def positive(self) -> int | None:
        """The index of the positive class, if there is one."""
        return self.decision_rule.positive

    @cached_property
    def _intervals(self) -> IntervalModel:
        if not self.interval_model:
            raise InputError("interval needs held-out predictions, and this model has too few.")
        return deserialize_value(self.interval_model)

    @cached_property
    def _explainer(self) -> Explainer:
        from harness.inference.explanations import Explainer

        return Explainer(self)

    def predict(
        self,
        rows: InputRows,
        threshold: Threshold = None,
        positive: object = None,
        *,
        accept: Collection[str] = (),
        data: Mapping[str, Any] | None = None,
        interval: float | None = None,
        explain: bool = False,
    ) -> np.ndarray | pd.DataFrame:
        """Predict labels or values.

        Args:
            rows: A pandas, Polars or Arrow table, a record, a list of records or a file's path.
            threshold: For two classes, the minimum probability of a positive row, or "auto".
                By default the selected threshold, or without one the most probable class.
            positive: The class that a numeric `threshold` applies to; by default the sweep's.
            accept: Columns that are not checked for schema drift.
            data: Keys that describe a file, such as `{"decimal": "comma"}`.
            interval: For regression, the coverage of a prediction interval, such as 0.8.
            explain: Whether to add each column's SHAP contribution.

        Returns:
            One label or value for each row. With `interval` or `explain`, a DataFrame of the
            columns that the `predict` command adds.

        Raises:
            InputError: If an argument is invalid, or a column is missing or has changed.
        """
        options = OutputOptions(threshold, positive, interval, explain)
        table = self.predict_table(rows, options, accept, data)
        return table if interval is not None or explain else np.array(table["prediction"])

    def predict_proba(
        self,
        rows: InputRows,
        *,
        accept: Collection[str] = (),
        data: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Return a column of probabilities for each label. The arguments are those of `predict`."""
        if not self.classes:
            raise InputError("A regression model has no probabilities.")
        table = self.predict_table(rows, OutputOptions(), accept, data)
        return table.drop(columns="prediction").set_axis(list(self.classes), axis=1)

    def predict_table(
        self,
        rows: InputRows,
        options: OutputOptions,
        accept: Collection[str] = (),
        data: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Return `compute_columns` for raw `rows`, and warn of values unlike those of training."""
        options.validate(len(self.classes))
        new_rows = self.read_rows(rows, accept, data)
        for note in new_rows.notes:
            warnings.warn(note, UserWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
        table = pd.DataFrame(self.compute_columns(new_rows, options))
        if isinstance(rows, pd.DataFrame) and len(rows) == len(table):
            table.index = rows.index
        if options.explain:
            table.attrs["explanation"] = self._explainer.description
        return table

    def read_rows(
        self, rows: InputRows, accept: Collection[str] = (), data: Mapping[str, Any] | None = None
    ) -> NewRows:
        """Parse `rows` by the training schema. The arguments are those of `predict`."""
        return read_new_rows(to_pandas(rows), self.schema, self.profiles, accept, data)

    def compute_output(self, X: np.ndarray, texts: Texts | None = None) -> np.ndarray:
        """Return values or calibrated probabilities for `X`, a matrix like `Dataset.X`.

        `texts` are the strings to which `X` refers; by default, those of `background`.
        """
        if not len(X):  # most libraries reject an empty matrix
            return np.empty((0, len(self.classes)) if self.classes else 0)
        output = predict_weighted(self.members, X, texts or self.schema.get_level_texts())
        return self.decision_rule.calibrate(output) if self.classes else output

    def compute_columns(self, rows: NewRows, options: OutputOptions) -> dict[str, np.ndarray]:
        """Return the output columns for `rows` by name: `prediction`, and those of `options`."""
        output = self.compute_output(rows.X, rows.texts)
        columns = {"prediction": output}
        if self.classes:
            rule = self.resolve_decision_rule(options.threshold, options.positive)
            columns["prediction"] = pd.Series(self.classes).to_numpy()[rule.predict_classes(output)]
            columns |= {f"p_{label}": output[:, k] for k, label in enumerate(self.classes)}
        if options.interval is not None:
            low, high = self._intervals.predict_bounds(rows.X, output, options.interval)
            columns |= {"prediction_low": low, "prediction_high": high}
        if options.explain:
            contributions, base = self._explainer.explain(rows.X, rows.texts)
            for name, values in zip(self._explainer.columns, contributions.T, strict=True):
                while name == "base" or f"contribution_{name}" in columns:
                    name = f"input_{name}"
                columns[f"contribution_{name}"] = values
            columns["contribution_base"] = base
        return columns

    def resolve_decision_rule(self, threshold: Any = None, positive: object = None) -> DecisionRule:
        """Validate `predict`'s `threshold` and `positive`, and return the rule that they mean."""
        OutputOptions(threshold).validate(len(self.classes))
        rule = self.decision_rule
        if threshold is None:
            return rule
        if threshold == "auto":
            if self.auto_threshold is None:
                raise InputError(
                    "threshold=auto needs a sweep with validation rows. Give a number, as in "
                    "threshold=0.3."
                )
            return structs.replace(rule, threshold=self.auto_threshold)
        index = rule.positive if positive is None else find_class_index(self.classes, positive)
        return structs.replace(rule, threshold=float(threshold), positive=index)

    def describe_output(self, options: OutputOptions) -> list[str]:
        """Return sentences on the calibration, threshold, intervals and contributions."""
        rule, sentences = self.resolve_decision_rule(options.threshold, options.positive), []
        if rule.temperature != 1:
            sentences.append(f"Probabilities are calibrated with temperature={rule.temperature!r}.")
        if rule.threshold is not None and rule.positive is not None:
            label = self.classes[rule.positive]
            sentences.append(f"A row is {label!r} where p_{label} is at least {rule.threshold!r}.")
        if options.interval is not None:
            self._intervals.check_coverage(options.interval)
            sentences.append(
                f"The {options.interval * 100:g}% intervals are calibrated on "
                f"{len(self._intervals.scores):,} held-out rows."
            )
        if options.explain:
            sentences.append(self._explainer.description)
        return sentences

    def build_example(self) -> dict[str, Any]:
        """Return a synthetic record: each column's most frequent level or its rounded median."""
        example: dict[str, Any] = dict.fromkeys(self.schema.readers)
        columns = zip(self.schema.readers.items(), self.profiles, self.background.T, strict=False)
        for (name, reader), profile, values in columns:
            if isinstance(reader, TextReader):
                example[name] = "some text"
            if not len(values := values[np.isfinite(values)]):
                continue
            if isinstance(reader, CategoryReader):
                example[name] = reader.levels[np.argmax(profile.level_counts)]
            elif isinstance(reader, DateReader):
                example[name] = format_date(round(np.median(values)))
            elif isinstance(reader, NumberReader) and reader.is_duration:
                example[name] = f"{round(np.median(values))}s"
            elif isinstance(reader, NumberReader):
                rounded = np.clip(float(f"{np.median(values):.3g}"), values.min(), values.max())
                example[name] = round(rounded) if profile.is_integer else float(rounded)
        return example


def predict_weighted(
    members: Sequence[tuple[float, Pipeline]], X: np.ndarray, texts: Texts
) -> np.ndarray:
    """Return the weighted sum of the outputs of `members` for `X`. They share their features."""
    expanded = members[0][1].features.transform(X, texts)
    outputs = (
        weight * pipeline.predict_encoded(pipeline.encoder.transform(expanded))
        for weight, pipeline in members
    )
    return reduce(np.add, outputs)


def find_class_index(classes: tuple[object, ...], label: object) -> int:
    """Return the index of `label` in `classes`, by value or else by spelling."""
    if label in classes:
        return classes.index(label)
    names = list(map(str, classes))
    if str(label) not in names:
        raise build_unknown_name_error("class", str(label), names)
    return names.index(str(label))


# The `params` of the MLflow model, and their defaults.
MLFLOW_PARAMS: dict[str, Any] = {
    "probabilities": False,
    "threshold": None,
    "positive": "",
    "accept": [],
    "interval": None,
    "explain": False,
}


@dataclass(frozen=True)
class _MlflowModel:
    predictor: Predictor

    def predict(self, rows: Any, params: Mapping[str, Any] | None = None) -> Any:
        from mlflow.exceptions import MlflowException
        from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

        class InvalidRequestError(MlflowException, InputError):
            """The scoring server returns the message of an `MlflowException` only."""

        try:
            return self._predict(_unwrap_arrays(rows), **(MLFLOW_PARAMS | dict(params or {})))
        except InputError as error:
            raise InvalidRequestError(str(error), error_code=INVALID_PARAMETER_VALUE) from None

    def get_raw_model(self) -> Predictor:
        """Return the predictor. MLflow exposes this method on the loaded model."""
        return self.predictor

    def _predict(
        self,
        rows: InputRows,
        probabilities: bool,
        threshold: float | None,
        positive: str,
        accept: list[str],
        interval: float | None,
        explain: bool,
    ) -> np.ndarray | pd.DataFrame:
        options = OutputOptions(threshold, positive or None, interval, explain)
        if probabilities and not self.predictor.classes:
            raise InputError("A regression model has no probabilities.")
        table = self.predictor.predict_table(rows, options, accept)
        is_table = probabilities or interval is not None or explain
        return table if is_table else np.array(table["prediction"])


def _unwrap_arrays(rows: Any) -> Any:
    """Undo the scoring server's conversion of each value in a record to an array.

    A top-level array is not unwrapped, so that a request cannot name a file on the server.
    """
    if isinstance(rows, list):
        return list(map(_unwrap_arrays, rows))
    if isinstance(rows, dict):
        return {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in rows.items()
        }
    return rows


def _load_pyfunc(path: str) -> _MlflowModel:
    """Load an exported model from `path`. MLflow calls this function by name."""
    return _MlflowModel(Predictor.from_bytes(Path(path).read_bytes()))
