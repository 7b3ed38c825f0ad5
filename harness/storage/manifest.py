"""`manifest.json`: everything needed to read a sweep's tables, and to run the sweep again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from harness.config.schema import SweepConfig
from harness.config.validation import build_sweep_config, set_dotted_key
from harness.errors import InputError
from harness.models.output_transform import DEFAULT_RULE, DecisionRule
from harness.records import (
    N_ESTIMATORS,
    DataEvent,
    Family,
    FeaturePlan,
    HyperparameterConfig,
    Machine,
    TargetOptions,
    TaskType,
)
from harness.storage.migrations import migrate_manifest
from harness.training.metrics import Metric, Scoring

FORMAT_VERSION = 3
ENSEMBLE = "ensemble"  # the name of the weighted ensemble's row

# Why a timed search stopped an algorithm early; "" if it did not.
type SearchStopReason = Literal["", "behind", "slow"]


class SplitRecord(Struct, frozen=True):
    """One split's row counts, and the best constant's test score by metric (None: undefined)."""

    repeat: int
    fold: int
    n_train: int
    n_valid: int
    n_test: int
    baseline: dict[str, float | None]


class DatasetRecord(Struct, frozen=True, kw_only=True):
    """A dataset as the sweep prepared it. The first six fields are as in `Dataset`.

    Attributes:
        metric: The name of the metric by which its cells are selected and ranked.
        scoring: That metric with its parameters; None in format 1.
        target_options: How its pipelines transform the target and the weights.
        splits: Its splits.
        events: What preparation did and found.
        categories: The names of its categorical features.
        verbatim_columns: The columns whose values a plain `pandas.read_csv` would change.
        feature_plan: The features that its pipelines generate, and what each kind gained.
    """

    task: TaskType
    n_rows: int
    features: tuple[str, ...]
    fingerprint: str
    target: str
    classes: tuple[str, ...]
    metric: str
    scoring: Scoring | None = None
    target_options: TargetOptions = TargetOptions()
    splits: tuple[SplitRecord, ...]
    events: tuple[DataEvent, ...] = ()
    categories: tuple[str, ...] = ()
    verbatim_columns: tuple[str, ...] = ()
    feature_plan: FeaturePlan = FeaturePlan()

    @property
    def chosen_metric(self) -> Metric:
        return (self.scoring or Scoring(self.task, self.metric)).metric

    @property
    def warnings(self) -> tuple[str, ...]:
        """The findings that may inflate the scores."""
        return tuple(event.message for event in self.events if event.kind == "warning")


class AlgorithmRecord(Struct, frozen=True, kw_only=True):
    """An algorithm as the sweep ran it.

    Attributes:
        library: A key of `Manifest.versions`; "boosting-harness" for the from-scratch ones.
        family: The kind of ensemble.
        calibrated: False for SAMME in formats 1 and 2, which stored its raw scores.
        axes: The values of each hyperparameter on its grid, and its sizes.
        space: In tuning, a range or a list of choices for each hyperparameter.
        not_applied: The shared axes that are in neither.
        notes: How it differs from the other libraries.
    """

    library: str
    family: Family
    calibrated: bool
    axes: dict[str, list[Any]]
    space: dict[str, Any] = {}
    not_applied: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def uses_early_stopping(self) -> bool:
        """Whether early stopping selects its number of trees."""
        return self.axes.get(N_ESTIMATORS) == ["auto"]


class EstimatorRecord(Struct, frozen=True, kw_only=True):
    """The estimator of one configuration, for a fit on all rows of one dataset.

    Attributes:
        dataset: The dataset's name.
        algorithm: The algorithm's name.
        hyperparameters: The searched values.
        estimator: The import path of the class.
        params: Its constructor arguments except the size, in the scaled target's units. A value
            {"estimator": path, "params": {...}} is itself an estimator.
        size_param: The argument that takes the number of trees.
        target_centre: The estimator is fitted on (y − target_centre) / target_scale, where y is
            the logarithm under `TargetOptions.log_target`.
        target_scale: See `target_centre`.
    """

    dataset: str
    algorithm: str
    hyperparameters: dict[str, Any] = msgspec.field(name="setting")
    estimator: str
    params: dict[str, Any]
    size_param: str
    target_centre: float = 0.0
    target_scale: float = 1.0

    def to_hyperparameters(self) -> HyperparameterConfig:
        """Return the configuration that this estimator stands for."""
        return HyperparameterConfig.from_values(self.algorithm, self.hyperparameters)


class SelectedModel(Struct, frozen=True):
    """One member of a `ModelSelection`: a configuration, its size, and its `weight` in the mean."""

    algorithm: str
    hyperparameters: dict[str, Any]
    n_estimators: int
    weight: float = 1.0

    def to_hyperparameters(self) -> HyperparameterConfig:
        """Return the member's configuration."""
        return HyperparameterConfig.from_values(self.algorithm, self.hyperparameters)


def is_same_model(first: Sequence[SelectedModel], second: Sequence[SelectedModel]) -> bool:
    """Return whether `first` and `second` have the same configurations, sizes and weights."""
    keys = [
        [(member.to_hyperparameters(), member.n_estimators, member.weight) for member in members]
        for members in (first, second)
    ]
    return keys[0] == keys[1]


class ModelSelection(Struct, frozen=True):
    """A dataset's recommended model. It is stored when the sweep ends, and never recomputed.

    Attributes:
        members: The weighted configurations; one, unless the model is an ensemble.
        decision_rule: The calibration and threshold that predictions use by default.
        auto_threshold: The value of `threshold=auto`; None unless there are two classes.
    """

    members: tuple[SelectedModel, ...]
    decision_rule: DecisionRule = DEFAULT_RULE
    auto_threshold: float | None = None


class TunedModel(Struct, frozen=True, kw_only=True):
    """One leaderboard row of a tuning sweep: an algorithm, or an ensemble.

    Attributes:
        members: The configurations selected on all folds, sized for a fit on all rows.
        fold_scores: By column of cells.csv, a value for each split (None: undefined), of the
            members selected without that split's test rows. Empty unless it ran on every split.
        train_time_s: The members' mean training time on a split.
        predict_us_per_row: Their prediction time; None if it was not measured.
        model_bytes: Their pickled size; None if it was not measured.
        stop_reason: Why its search was stopped early; empty if it was tuned.
        is_time_limited: Whether more time would probably improve it.
    """

    members: tuple[SelectedModel, ...]
    fold_scores: dict[str, list[float | None]] = {}
    train_time_s: float
    predict_us_per_row: float | None = None
    model_bytes: float | None = None
    stop_reason: SearchStopReason = ""
    is_time_limited: bool = False


class Manifest(Struct, frozen=True, kw_only=True):
    """The description of a sweep.

    Attributes:
        format_version: The format of the stored files, also after a migration in memory.
        name: The sweep's name.
        sweep_id: Its id.
        arguments: The arguments of `python -m harness` that request it; empty from Python.
        config: The resolved config, without credentials.
        versions: The versions of the libraries, and the digests of the code.
        hardware: The machines, by the id in the `machine` column of cells.csv.
        datasets: The datasets that ran.
        refused: The others, each with the cause.
        algorithms: The algorithms that ran.
        notices: Messages about what was requested and is not supported.
        recipes: The estimator of each configuration that may be refitted.
        selections: The recommended model by dataset; empty in formats 1 and 2.
        tuned: In tuning, the leaderboard's rows by dataset and name; empty in format 2.
        cell_rows: The number of rows in cells.csv, which reveals a truncated file.
    """

    format_version: int = FORMAT_VERSION
    name: str
    sweep_id: str
    arguments: tuple[str, ...]
    config: dict[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Machine]
    datasets: dict[str, DatasetRecord]
    refused: dict[str, str] = {}
    algorithms: dict[str, AlgorithmRecord]
    notices: tuple[str, ...] = ()
    recipes: tuple[EstimatorRecord, ...]
    selections: dict[str, ModelSelection] = {}
    tuned: dict[str, dict[str, TunedModel]] = {}
    cell_rows: int

    @property
    def is_tuning(self) -> bool:
        """Whether the rows of cells.csv are trials, each of one fold, and not a grid's cells."""
        return self.config.get("search", {}).get("kind", "grid") != "grid"


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest of any released format in `directory`.

    Raises:
        InputError: If it is absent, corrupt, or of a later format.
    """
    path = directory / "manifest.json"
    if not path.is_file():
        raise InputError(
            f"{directory} is not a sweep's directory: it has no manifest.json. "
            "`python -m harness list` shows past sweeps."
        )
    try:
        values = msgspec.json.decode(path.read_bytes())
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{directory} has results format {version}. Upgrade boosting-harness.")
        return msgspec.convert(migrate_manifest(values), Manifest)
    except (msgspec.DecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt: {error}.") from error


def restore_sweep_config(
    directory: Path, manifest: Manifest, overrides: dict[str, Any]
) -> SweepConfig:
    """Return the config of a stored sweep, to run it on this machine.

    Args:
        directory: The sweep's directory.
        manifest: Its manifest, whose `workers`, `timeout_s`, `fail_fast` and `executor` are reset.
        overrides: Values by dotted key, which may set those again or give a dataset's new path.

    Raises:
        InputError: If a dataset has no source.
    """
    values = msgspec.to_builtins(manifest.config)  # a deep copy
    values |= {"workers": None, "timeout_s": None, "fail_fast": False, "executor": {}}
    values["output"] = str(directory.resolve().parent)
    for key, value in overrides.items():
        if key != "data.path":
            set_dotted_key(values, key, value)
    if "data.path" in overrides:
        if len(values["datasets"]) > 1:
            raise InputError("This sweep has several datasets: use datasets.NAME.path=FILE.")
        next(iter(values["datasets"].values()))["path"] = overrides["data.path"]
    if "executor" in overrides:
        address = overrides.get("executor.address")
        values["executor"] = {"kind": overrides["executor"], "address": address}
    sweep_config = build_sweep_config(values)
    for spec in sweep_config.datasets.values():
        if not (spec.path or spec.openml or spec.loader):
            raise InputError(
                "This sweep ran on a DataFrame, which is not stored. "
                "Save it as Parquet, and add data.path=FILE."
            )
    return sweep_config


def list_path_keys(manifest: Manifest) -> list[str]:
    """Return the keys that give the new path of a dataset of `manifest`."""
    return ["data.path", *(f"datasets.{name}.path" for name in manifest.datasets)]
