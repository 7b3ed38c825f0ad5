"""Models fitted on all rows, saved in a sweep's `models/` directory and verified on loading.

A file is named `KEY-N.model`, where KEY identifies the model and N counts its refits. No file is
ever replaced or deleted. Release 0.3.0 wrote `KEY.model`, a pickle that cannot be loaded.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import structs

from harness.analysis.threshold import filter_predictions
from harness.config.catalog import expand_home_directory
from harness.data.dataset import Dataset
from harness.errors import InputError, Overrides, RunError
from harness.execution.process import ChildError, ChildProcess
from harness.features.feature_set import GeneratedRows, generate_features
from harness.fingerprint import (
    compute_digest,
    compute_source_digest,
    describe_environment,
    find_module_paths,
    get_package_version,
    list_new_user_modules,
)
from harness.inference.evaluation import hash_labeled_rows
from harness.inference.intervals import HeldOutPredictions, IntervalModel, estimate_error_ratio
from harness.inference.predictor import Predictor, predict_weighted
from harness.inference.selection import ModelSpec
from harness.inference.serialization import deserialize_value, serialize_value
from harness.models.adapters.base import Adapter
from harness.models.adapters.registry import has_column_references
from harness.models.estimator_spec import EstimatorSpec
from harness.models.pipeline import EncodedRows, Pipeline, fit_pipeline
from harness.models.target_scaler import TargetScaler
from harness.records import BASIC_KINDS, FeaturePlan, TrainingData
from harness.report.snippet import find_estimator_record
from harness.search.plan import SweepPlan
from harness.search.scoring_config import resolve_positive_class
from harness.storage.files import read_checksummed, write_checksummed
from harness.storage.manifest import (
    DatasetRecord,
    EstimatorRecord,
    Manifest,
    ModelSelection,
    SelectedModel,
    list_path_keys,
    restore_sweep_config,
)
from harness.storage.results import SweepResults
from harness.training.decision import cross_fit_decision
from harness.training.metrics import Scoring

_TOLERANCE = 1e-5  # of the reference predictions' range; covers reordered float32 sums


class SavedModel(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a model file. It can be decoded without loading any estimator.

    Attributes:
        predictor: The result of `Predictor.to_bytes`, which states its format version.
        reference: A serialized feature matrix, and the predictor's output for it when fitted.
        environment: Library versions and code digests at the time of the fit.
        import_paths: The estimators' classes.
        user_modules: The file of each module of the user's that was imported to fit or predict.
        training_path: The training table's file; empty if it had none.
        row_hashes: A sorted uint64 hash of each training row, by which `evaluate` recognizes it.
    """

    predictor: bytes
    reference: bytes
    environment: dict[str, str]
    import_paths: list[str]
    user_modules: dict[str, str]
    training_path: str
    row_hashes: bytes = b""

    def load_predictor(self) -> Predictor:
        """Load the predictor, and verify that it reproduces the reference predictions.

        Raises:
            ValueError: If the predictions differ. The estimator's library may raise any error.
        """
        predictor = Predictor.from_bytes(self.predictor)
        X, expected = deserialize_value(self.reference)
        actual = predictor.compute_output(X)
        if not _is_close(actual, expected):
            difference = np.abs(actual - expected).max()
            raise ValueError(
                f"its predictions differ from the stored ones by up to {difference:.3g}"
            )
        return predictor

    def list_environment_changes(self) -> list[str]:
        """Return a phrase for each library or body of code that has changed since the fit."""
        current = _describe_environment([*self.import_paths, *self.user_modules])
        return [
            name if name.endswith(" code") else f"{name} {old} to {current.get(name, 'none')}"
            for name, old in self.environment.items()
            if old != current.get(name)
        ]


@dataclass(frozen=True)
class LoadedModel:
    """A verified `predictor`, and the `saved` model that it was loaded from."""

    saved: SavedModel
    predictor: Predictor


@dataclass(frozen=True)
class ModelStore:
    """The saved models of one sweep.

    Attributes:
        results: The sweep.
        create_plan: Returns a plan that can load the training table. Called only to refit.
        notify: Receives progress messages.
        warn: Receives the reason why a saved model cannot be used.
    """

    results: SweepResults
    create_plan: Callable[[], SweepPlan]
    notify: Callable[[str], object]
    warn: Callable[[str], object]

    @classmethod
    def from_keys(
        cls, results: SweepResults, keys: Overrides, notify: Callable[[str], object]
    ) -> ModelStore:
        """Return the store of `results`. `keys` may give a training table's new path."""
        manifest = results.manifest
        paths = {key: keys[key] for key in list_path_keys(manifest) if key in keys}

        def create_plan() -> SweepPlan:
            sweep_config = restore_sweep_config(results.directory, manifest, paths)
            return SweepPlan(sweep_config, stored=manifest)

        return cls(results, create_plan, notify, notify)

    def load_or_refit(
        self, spec: ModelSpec, before_refit: Callable[[Dataset], object] | None = None
    ) -> LoadedModel:
        """Return the newest saved model that verifies; without one, refit and save it.

        Args:
            spec: The model.
            before_refit: Receives the training table, and may raise to prevent a useless refit.

        Raises:
            InputError: If a refit is needed, and the training table is missing or has changed.
            RunError: If the refit fails.
        """
        directory, key = self.results.directory / "models", self._compute_key(spec)
        paths = {
            int(suffix): path
            for path in directory.glob(f"{key}-*.model")
            if (suffix := path.stem.removeprefix(f"{key}-")).isdecimal()
        }
        failures = []
        for number in sorted(paths, reverse=True):
            try:
                return load_model_file(paths[number])
            except InputError as error:
                failures.append(str(error))
        if (pickle_path := directory / f"{key}.model").exists():
            failures.append(f"{pickle_path} was saved by release 0.3.0, and loads only there.")
        if failures:
            self.warn(f"{failures[0]} The file is kept, and the model must be refitted.")
        plan = self.create_plan()
        dataset = _load_training_dataset(self.results.manifest, plan, spec.dataset)
        if before_refit:
            before_refit(dataset)
        self.notify(f"Refitting on all {len(dataset.y):,} rows. The model is saved in {directory}.")
        saved = _refit_model(self.results, plan, dataset, spec)
        try:
            path = directory / f"{key}-{max(paths, default=0) + 1}.model"
            write_checksummed(path, msgspec.msgpack.encode(saved))
        except OSError as error:  # a read-only sweep directory can still predict
            self.warn(f"Cannot save the model in {directory}: {error.strerror}.")
        return LoadedModel(saved, Predictor.from_bytes(saved.predictor))

    def _compute_key(self, spec: ModelSpec) -> str:
        """Return the digest in the file names. It must not change between releases."""
        manifest = self.results.manifest
        parts: list[object] = [
            manifest.sweep_id,
            (spec.dataset, manifest.datasets[spec.dataset].fingerprint),
        ]
        for member in spec.members:
            parts += [member.algorithm, member.to_hyperparameters().as_json, member.n_estimators]
        if len(spec.members) > 1:
            parts.append([member.weight for member in spec.members])
        if manifest.tuned:  # under a time limit, a rerun may select other features or rules
            record = manifest.datasets[spec.dataset]
            selection = manifest.selections.get(spec.dataset)
            rule = selection and selection.decision_rule
            parts += [record.feature_plan.kinds, rule and (rule.threshold, rule.temperature)]
        return compute_digest(parts, 16)


def load_model_file(path: Path) -> LoadedModel:
    """Load and verify the model in `path`, or raise an `InputError` that says what has changed."""
    body = read_checksummed(path)
    if body is None:
        raise InputError(f"{path} is unreadable, corrupt or renamed.")
    try:
        saved = msgspec.msgpack.decode(body, type=SavedModel)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} has an unknown format: {error}.") from error
    try:
        return LoadedModel(saved, saved.load_predictor())
    except Exception as error:  # raised by any library, or by the user's estimator
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        message = f"{path} failed verification: {cause}."
        if changes := saved.list_environment_changes():
            message += f" Changed since it was saved: {', '.join(changes)}."
        raise InputError(message) from error


def _describe_environment(import_paths: list[str]) -> dict[str, str]:
    """Return the fit's environment, with the code that parses rows."""
    packages = ("boosting-harness", "pandas", "pyarrow")
    return (
        describe_environment(import_paths)
        | {name: get_package_version(name) for name in packages}
        | {"harness code": compute_source_digest(*find_module_paths("harness"))}
    )


def _load_training_dataset(manifest: Manifest, plan: SweepPlan, name: str) -> Dataset:
    path = plan.sweep_config.datasets[name].path
    key = "data.path" if len(plan.sweep_config.datasets) == 1 else f"datasets.{name}.path"
    if path and not expand_home_directory(path).exists():
        raise InputError(
            f"The training table {path!r} is needed to fit the model, and does not exist. "
            f"Add {key}=FILE with its new path."
        )
    dataset = plan.load_dataset(name)
    if dataset.fingerprint != manifest.datasets[name].fingerprint:
        raise InputError(
            f"The data of {name} has changed since the sweep. Add {key}=FILE with the original "
            "table, or run the sweep again."
        )
    return dataset


@dataclass(frozen=True)
class _MemberTask:
    """One pipeline to fit.

    Attributes:
        member: The configuration and its weight.
        adapter: The interface to its library.
        estimator_spec: The estimator, in the user's column names and target units.
        record: If given, the stored estimator, which is fitted on all rows instead.
    """

    member: SelectedModel
    adapter: Adapter
    estimator_spec: EstimatorSpec
    record: EstimatorRecord | None

    def fit(self, data: TrainingData, rows: np.ndarray, generated: GeneratedRows) -> Pipeline:
        estimator_spec, scaler = self.estimator_spec, None
        if len(rows) == len(data.y) and (record := self.record):
            estimator_spec = EstimatorSpec(record.estimator, record.params, record.size_param)
            scaler = TargetScaler(record.target_centre, record.target_scale)
        encoded = EncodedRows.from_data(data, rows, self.adapter.capabilities.inputs, generated)
        sizes = [self.member.n_estimators]
        return fit_pipeline(self.adapter, estimator_spec, encoded, sizes, target_scaler=scaler)[0]


@dataclass(frozen=True)
class _RefitTask:
    """All that a child process needs to build a predictor.

    Attributes:
        dataset: The training table.
        record: The sweep's description of it.
        members: The pipelines to fit.
        scoring: The scoring for which a missing decision rule is selected.
        selection: The stored decision rule, if any.
        held_out: For regression, the stored held-out predictions, if any.
        is_temporal: Whether the splits follow `cv.time`.
        threads: The number of threads of each fit.
    """

    dataset: Dataset
    record: DatasetRecord
    members: list[_MemberTask]
    scoring: Scoring
    selection: ModelSelection | None
    held_out: HeldOutPredictions | None
    is_temporal: bool
    threads: int

    def run(self) -> tuple[bytes, bytes, dict[str, Path]]:
        """Return the serialized predictor and reference, and the user's imported modules."""
        initial_modules = set(sys.modules)
        data = replace(
            self.dataset.to_training_data(),
            options=self.record.target_options,
            feature_plan=self.record.feature_plan,
        )
        members = self._fit_members(data, np.arange(len(data.y)))
        if self.selection:
            rule, auto_threshold = self.selection.decision_rule, self.selection.auto_threshold
        else:
            (task,) = self.members
            rule, auto_threshold = cross_fit_decision(
                task.adapter, task.estimator_spec, task.member.n_estimators, data, self.scoring
            )
        intervals = None
        if data.task == "regression":
            intervals = self._fit_intervals(data)
        rule = structs.replace(rule, positive=self.scoring.positive)
        predictor = Predictor.from_dataset(self.dataset, members, rule, auto_threshold, intervals)
        X, output = predictor.background, predictor.compute_output(predictor.background)
        if not _is_close(predictor.compute_output(X), output):  # random output cannot be verified
            X, output = X[:0], output[:0]
        reference = serialize_value((X, output))
        return predictor.to_bytes(), reference, list_new_user_modules(initial_modules)

    def _fit_members(self, data: TrainingData, rows: np.ndarray) -> list[tuple[float, Pipeline]]:
        """Fit in parallel. Each has the sweep's `threads`, so no result depends on the cores."""
        weights = [task.member.weight for task in self.members]
        generated = generate_features(data, rows)
        has_user_code = any(task.adapter.family == "custom" for task in self.members)
        if len(weights) == 1 or has_user_code:  # which need not be thread-safe
            return [(task.member.weight, task.fit(data, rows, generated)) for task in self.members]
        with ThreadPoolExecutor(max((os.process_cpu_count() or 1) // self.threads, 1)) as pool:
            pipelines = pool.map(lambda task: task.fit(data, rows, generated), self.members)
            return list(zip(weights, pipelines, strict=True))

    def _fit_intervals(self, data: TrainingData) -> IntervalModel | None:
        held_out = self.held_out or self._cross_predict(data)
        if self.is_temporal:  # the latest folds were trained on most rows
            return IntervalModel.fit(data, held_out, is_temporal=True)
        task = max(self.members, key=lambda task: task.member.weight)
        kinds = tuple(kind for kind in data.feature_plan.kinds if kind in BASIC_KINDS)
        basic = replace(data, feature_plan=FeaturePlan(kinds))  # which is quicker to fit

        def predict_rows(train: np.ndarray, test: np.ndarray) -> np.ndarray:
            pipeline = task.fit(basic, train, generate_features(basic, train))
            return pipeline.predict(data.X[test], data.texts)

        ratio = estimate_error_ratio(data, predict_rows)
        return IntervalModel.fit(data, held_out, error_ratio=ratio)

    def _cross_predict(self, data: TrainingData) -> HeldOutPredictions:
        parts = []
        for split in data.splits:
            if split.repeat == 0:
                members = self._fit_members(data.restrict_to_split(split), split.train)
                values = predict_weighted(members, data.X[split.test], data.texts)
                parts.append((split.test, values, np.full(len(values), split.fold)))
        return HeldOutPredictions(*map(np.concatenate, zip(*parts, strict=True)))


def _build_member_task(
    manifest: Manifest, plan: SweepPlan, dataset: Dataset, member: SelectedModel
) -> _MemberTask:
    algorithm, hyperparameters = plan.algorithms[member.algorithm], member.to_hyperparameters()
    spec = algorithm.build_estimator_spec(dataset.task, hyperparameters, len(dataset.classes))
    record = None
    if manifest.format_version < 3:  # the adapters' default parameters have changed since
        record = find_estimator_record(manifest, dataset.name, hyperparameters)
    if record and dataset.classes and not has_column_references(spec):  # it suits every fold too
        spec = EstimatorSpec(record.estimator, record.params, record.size_param)
    return _MemberTask(member, algorithm.adapter, spec, record)


def _refit_model(
    results: SweepResults, plan: SweepPlan, dataset: Dataset, spec: ModelSpec
) -> SavedModel:
    manifest, sweep_config = results.manifest, plan.sweep_config
    record, source = manifest.datasets[dataset.name], sweep_config.datasets[dataset.name]
    tasks = [_build_member_task(manifest, plan, dataset, member) for member in spec.members]
    scoring = record.scoring or Scoring(
        record.task, record.metric, resolve_positive_class(dataset, sweep_config)
    )
    if manifest.format_version < 3 and (costs := sweep_config.costs):  # for threshold=auto alone
        scoring = structs.replace(scoring, costs=(costs.false_positive, costs.false_negative))
    refit = _RefitTask(
        dataset,
        record,
        tasks,
        scoring,
        spec.selection,
        _get_held_out(results, dataset, spec.leaderboard_name),
        is_temporal=source.cv.time is not None or sweep_config.cv.time is not None,
        threads=sweep_config.threads,
    )
    with closing(ChildProcess(sweep_config.threads)) as child:
        try:
            predictor, reference, user_modules = child.call(refit.run)
        except ChildError as error:
            raise RunError(f"The refit of {spec} failed. {error}") from error
    import_paths = sorted({path for t in tasks for path in t.estimator_spec.list_import_paths()})
    path = source.path
    return SavedModel(
        predictor=predictor,
        reference=reference,
        environment=_describe_environment([*import_paths, *user_modules]),
        import_paths=import_paths,
        user_modules={module: str(file) for module, file in user_modules.items()},
        training_path=str(expand_home_directory(path).resolve()) if path else "",
        row_hashes=np.sort(hash_labeled_rows(dataset.X, dataset.y, dataset.texts))
        .astype("<u8")
        .tobytes(),
    )


def _get_held_out(
    results: SweepResults, dataset: Dataset, name: str | None
) -> HeldOutPredictions | None:
    """Return the stored test predictions of the leaderboard row `name`, for regression."""
    if dataset.classes or name is None or results.predictions.empty:
        return None
    table = filter_predictions(results.predictions, dataset.name, name)
    if (table := table[table["repeat"] == 0]).empty:
        return None
    return HeldOutPredictions(
        pd.Index(dataset.rows).get_indexer(table["row"]),
        table["prediction"].to_numpy(float),
        table["fold"].to_numpy(),
    )


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    finite = expected[np.isfinite(expected)]
    tolerance = _TOLERANCE * np.ptp(finite) if finite.size else 0
    return np.allclose(actual, expected, rtol=1e-12, atol=tolerance, equal_nan=True)
