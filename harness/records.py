"""Plain types that several packages share. This module imports none of those packages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isnan
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct, structs

if TYPE_CHECKING:  # the command line's help starts without NumPy
    import numpy as np

    from harness.features.feature_set import FoldFeatures

TaskType = Literal["classification", "regression"]
Family = Literal["gradient_boosting", "adaboost", "bagging", "custom"]
FeatureMode = Literal["none", "basic", "auto"]
# For each column of free text or compound codes, the strings that its values in a matrix index.
type Texts = Mapping[int, Sequence[str]]

NO_TEXTS: Texts = {}
# The kinds of generated feature, with their names in sentences.
FEATURE_KINDS = {
    "dates": "date parts",
    "codes": "parts of compound codes",
    "log_target": "log target",
    "text": "text scores",
    "arithmetic": "arithmetic combinations",
    "target_encoding": "target encodings and counts",
    "pair_encoding": "target encodings and counts of pairs",
    "local_means": "local target means",
    "linear": "linear model scores",
    "kernel": "kernel model scores",
    "group_statistics": "group statistics",
}
BASIC_KINDS = ("dates", "codes")  # those that need no selection

LEARNING_RATE = "learning_rate"
N_ESTIMATORS = "n_estimators"
LOSS = "loss"
# The parameters that most boosters share, under the names that the config and the tables give them.
SHARED_AXES: dict[str, type] = {LEARNING_RATE: float, "max_depth": int, "subsample": float}
# The columns that identify a configuration: one for each shared axis, and JSON of the rest.
HYPERPARAMETER_COLUMNS = ("algorithm", *SHARED_AXES, "params")


@dataclass(frozen=True)
class HyperparameterConfig:
    """An algorithm with a value for each searched hyperparameter, except the number of trees.

    Attributes:
        algorithm: The algorithm's name.
        as_json: The values as JSON with sorted keys, so that equal configurations compare equal.
    """

    algorithm: str
    as_json: str = "{}"

    @classmethod
    def from_values(cls, algorithm: str, values: Mapping[str, Any]) -> Self:
        """Return the configuration of `algorithm` with these `values`."""
        typed = {
            name: SHARED_AXES[name](value) if _is_shared_axis_value(name, value) else value
            for name, value in values.items()
        }
        return cls(algorithm, _encode_json(typed))

    @classmethod
    def from_columns(cls, row: Mapping[Any, Any]) -> Self:
        """Return the configuration in the `HYPERPARAMETER_COLUMNS` of `row`."""
        shared = {axis: row[axis] for axis in SHARED_AXES if not isnan(row[axis])}
        return cls.from_values(row["algorithm"], shared | json.loads(row["params"]))

    @cached_property
    def values(self) -> dict[str, Any]:
        """The values by name, the shared axes first."""
        values = json.loads(self.as_json)
        return {axis: values[axis] for axis in SHARED_AXES if axis in values} | values

    @property
    def learning_rate(self) -> float | None:
        return self.values.get(LEARNING_RATE)

    @cached_property
    def without_learning_rate(self) -> HyperparameterConfig:
        """The values that the cells of one learning rate × trees heatmap share."""
        return HyperparameterConfig.from_values(
            self.algorithm, {k: v for k, v in self.values.items() if k != LEARNING_RATE}
        )

    def to_columns(self) -> dict[str, Any]:
        """Return the values by `HYPERPARAMETER_COLUMNS`; None for an axis that is not applied."""
        others = {k: v for k, v in self.values.items() if not _is_shared_axis_value(k, v)}
        shared = {axis: None if axis in others else self.values.get(axis) for axis in SHARED_AXES}
        return {"algorithm": self.algorithm, **shared, "params": _encode_json(others)}


def _is_shared_axis_value(name: str, value: Any) -> bool:
    return name in SHARED_AXES and type(value) in (int, float) and SHARED_AXES[name](value) == value


def _encode_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True, ensure_ascii=False)


@dataclass(frozen=True)
class Split:
    """The row indexes of one fold. `valid` is empty when `cv.valid_size` is 0."""

    repeat: int
    fold: int
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray


class TargetOptions(Struct, frozen=True, omit_defaults=True):
    """How a pipeline treats the target and the weights. Formats 1 and 2 used the defaults.

    Attributes:
        log_target: Fit on log(1 + y).
        clip_negative: Predict no negative value if the training targets have none.
        normalize_weights: Scale the weights to a mean of 1.
        calibrate_scores: Calibrate scores that are not probabilities, in the folds too.
        positive: The index of the class that `scale_pos_weight` weights.
        log_correction: Under `log_target`, multiplies 1 + the prediction, so that it estimates
            the mean of y and not its geometric mean.
        split_log_corrections: The same for each split, estimated without its test rows.
    """

    log_target: bool = False
    clip_negative: bool = False
    normalize_weights: bool = False
    calibrate_scores: bool = False
    positive: int | None = None
    log_correction: float = 1.0
    split_log_corrections: tuple[float, ...] = ()


class ColumnTypes(Struct, frozen=True):
    """The columns from which parts and text scores are generated, by index.

    Attributes:
        dates: Dates and timestamps, in days since 1970.
        codes: Categories of compound codes, each with a pattern that has a group for each part.
        phrases: Categories with many levels of several words.
        free_text: Text that is not a category.
    """

    dates: tuple[int, ...] = ()
    codes: tuple[tuple[int, str], ...] = ()
    phrases: tuple[int, ...] = ()
    free_text: tuple[int, ...] = ()


class FeatureGain(Struct, frozen=True):
    """The outcome of trying one kind of feature.

    Attributes:
        kind: A key of `FEATURE_KINDS`.
        gain: The fraction by which the validation loss fell when the kind was added to those kept
            before it; None if there was no time for it.
        is_kept: Whether the models get it.
        column_count: The number of columns that it generated.
        examples: The names of the first few.
    """

    kind: str
    gain: float | None
    is_kept: bool
    column_count: int = 0
    examples: tuple[str, ...] = ()


class FeaturePlan(Struct, frozen=True, omit_defaults=True):
    """The features to generate. Each fold fits them on its own training rows.

    Attributes:
        kinds: Keys of `FEATURE_KINDS`, in that order.
        excluded: The names of the columns from which nothing is generated.
        gains: The kinds that `features=auto` tried; None if there was no selection.
    """

    kinds: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    gains: tuple[FeatureGain, ...] | None = None


@dataclass(frozen=True)
class TrainingData:
    """The part of a `Dataset` that fitting needs. It is sent to each worker once.

    Attributes:
        n_classes: The number of classes; 0 for regression.
        features: The column names, for parameters that name columns.
        labels: The class labels as text, for parameters that name classes.
        options: How pipelines treat `y` and `weight`.
        texts: The strings to which `X` refers.
        column_types: The columns of dates, codes and words.
        feature_plan: The features that pipelines generate.
        fold_features: Those of each split, if they were computed in advance.
        groups: Each row's `cv.group`, from 0.
        times: Each row's `cv.time`.
        units: A label that is equal for the rows that shuffled splits keep together: those of
            one group, and duplicates. None if there are no such rows.
    """

    task: TaskType
    X: np.ndarray
    y: np.ndarray
    categorical: tuple[int, ...]
    n_classes: int
    splits: tuple[Split, ...]
    features: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    weight: np.ndarray | None = None
    options: TargetOptions = field(default_factory=TargetOptions)
    texts: Texts = field(default_factory=dict)
    column_types: ColumnTypes = field(default_factory=ColumnTypes)
    feature_plan: FeaturePlan = field(default_factory=FeaturePlan)
    fold_features: tuple[FoldFeatures, ...] = ()
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    units: np.ndarray | None = None

    @property
    def key(self) -> str:
        """Identifies how the features are generated. It is part of every cache key."""
        plan = self.feature_plan
        return repr((plan.kinds, plan.excluded, self.column_types)) if plan.kinds else ""

    @property
    def revision(self) -> tuple[str, int]:
        """Changes when workers need the dataset again."""
        return self.key, len(self.fold_features)

    def restrict_to_split(self, split: Split) -> TrainingData:
        """Return the data with the `options` that were estimated without `split`'s test rows."""
        corrections = zip(self.splits, self.options.split_log_corrections, strict=False)
        for candidate, correction in corrections:
            if candidate is split:
                options = structs.replace(self.options, log_correction=correction)
                return replace(self, options=options)
        return self

    def list_feature_names(self) -> Sequence[str]:
        """Return `features`, or the column indexes as text if there are no names."""
        return self.features or [str(index) for index in range(self.X.shape[1])]


EventKind = Literal[
    "target",  # the task and the classes
    "shape",  # the row and feature counts
    "file",  # how the file was decoded
    "parsing",  # how a column's values were read
    "dropped_columns",
    "dropped_rows",
    "check",  # a finding of a data check that does not affect the scores
    "split",
    "scoring",
    "user_decision",  # a `data` or `cv` key on which the scores depend
    "warning",  # a finding that may inflate the scores, such as data leakage
    "note",  # stored by format 1 or 2, without a kind
]


class DataEvent(Struct, frozen=True, omit_defaults=True):
    """One step or finding of a dataset's preparation.

    Attributes:
        kind: What the event is about.
        message: One or more sentences for the user.
        columns: The names of the columns that it concerns.
    """

    kind: EventKind
    message: str
    columns: tuple[str, ...] = ()


class Machine(Struct, frozen=True, kw_only=True):
    """A kind of hardware. Times are comparable only within one kind."""

    cpu: str
    cores: int
    system: str
