"""Collect a sweep's trials into its manifest and tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from harness.config.catalog import expand_home_directory
from harness.config.schema import SweepConfig
from harness.fingerprint import compute_machine_id, get_package_version
from harness.formatting import redact_credentials
from harness.records import N_ESTIMATORS, HyperparameterConfig, Machine
from harness.search.base import Trial
from harness.search.ensemble import FoldPrediction, TunedRow
from harness.search.estimator_checks import EstimatorRecordBuilder
from harness.search.plan import RejectedDataset, SweepPlan
from harness.search.problem import Problem
from harness.search.sweep_id import get_sweep_directory
from harness.storage.manifest import (
    DatasetRecord,
    EstimatorRecord,
    Manifest,
    ModelSelection,
    SplitRecord,
    TunedModel,
)
from harness.storage.results import (
    CELL_COLUMNS,
    COLUMN_TYPES,
    CURVE_COLUMNS,
    SPLIT_KEY,
    SweepResults,
    mask_stopped_sizes,
)
from harness.training.scoring import WeightedTargets, compute_baseline_scores
from harness.training.tasks import FitTask

type _Block = dict[str, Any]  # some rows of a table, by column: a list, or one value for all rows


@dataclass(frozen=True)
class _Entry:
    """The rows of trials that share an `order`. It keeps no reference to the dataset's arrays."""

    dataset: str
    order: tuple[int, ...]
    cells: list[_Block]
    curves: list[_Block]


class ResultCollector:
    """Accumulates the results of the sweep that `plan` describes.

    Args:
        plan: The sweep's plan.
        sweep_id: Its id.
        arguments: The command-line arguments that request it.

    Attributes:
        failure_count: The number of fits that did not finish.
        seconds_by_dataset: The total time of each dataset's fits.
    """

    def __init__(self, plan: SweepPlan, sweep_id: str, arguments: Sequence[str]) -> None:
        self._plan, self.sweep_id, self._arguments = plan, sweep_id, tuple(arguments)
        self._algorithms = {name: each.to_record() for name, each in plan.algorithms.items()}
        self._datasets: dict[str, DatasetRecord] = {}
        self._rejections: dict[str, str] = {}
        self._versions = {
            name: get_package_version(name) for name in ("boosting-harness", "pandas")
        }
        self._machines: set[Machine] = set()
        self._entries: list[_Entry] = []
        self._predictions: dict[str, _FoldPredictions] = {}
        self._record_builders: dict[str, EstimatorRecordBuilder] = {}
        self._estimators: dict[tuple[str, HyperparameterConfig], EstimatorRecord] = {}
        self._tuned: dict[str, dict[str, TunedModel]] = {}
        self._selections: dict[str, ModelSelection] = {}
        self._tables: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
        self.failure_count = 0
        self.seconds_by_dataset: defaultdict[str, float] = defaultdict(float)

    @property
    def entry_count(self) -> int:
        """The number of completed grid configurations and tuning trials."""
        return len(self._entries)

    def add_dataset(self, problem: Problem) -> None:
        """Record the dataset of `problem`, before any of its trials."""
        name = problem.dataset.name
        self._datasets[name] = _build_dataset_record(problem)
        self._predictions[name] = _FoldPredictions(problem)
        self._record_builders[name] = EstimatorRecordBuilder(problem.dataset, problem.data)

    def add_tuned_rows(self, problem: Problem, rows: Iterable[TunedRow]) -> None:
        """Record the leaderboard `rows` of `problem`, with their predictions and estimators."""
        dataset = problem.dataset.name
        for name, model, predictions in rows:
            self._tuned.setdefault(dataset, {})[name] = model
            self._predictions[dataset].by_name[name] = predictions
            for member in model.members:
                self._add_estimator(dataset, member.to_hyperparameters())

    def get_predictions(self, dataset: str, name: str) -> dict[int, FoldPrediction]:
        """Return, by split, the held-out predictions of the algorithm or ensemble `name`."""
        return self._predictions[dataset].by_name[name]

    def release_dataset(self, name: str) -> None:
        """Free the features of the dataset `name`, which gets no more trials."""
        del self._record_builders[name]

    def add_rejection(self, rejected: RejectedDataset) -> None:
        """Record why a dataset was `rejected`."""
        self._rejections[rejected.dataset] = redact_credentials(rejected.error.cause)

    def add_selection(self, dataset: str, selection: ModelSelection) -> None:
        """Record the recommended model of `dataset`."""
        self._selections[dataset] = selection

    def add_tables(self, dataset: str, **tables: pd.DataFrame) -> None:
        """Record the rows of `dataset` in `tables`, named by their attribute of `SweepResults`."""
        for attribute, table in tables.items():
            self._tables[attribute][dataset] = table

    def build_test_predictions(self, dataset: str, name: str) -> pd.DataFrame:
        """Return the rows of predictions.parquet for the algorithm or ensemble `name`."""
        return self._predictions[dataset].build_table("test", [name])

    def add_trials(self, problem: Problem, trials: list[Trial]) -> None:
        """Record `trials` of one algorithm on `problem`."""
        for _, group in groupby(trials, lambda trial: trial.order):
            self._add_entry(problem, list(group))

    def build_results(self) -> SweepResults:
        """Return the whole sweep: its scores, predictions, selections and importance."""
        results, algorithms = self.build_scores(), list(self._algorithms)
        predictions = [self._predictions[name] for name in results.manifest.datasets]
        test, valid = (
            _concatenate_predictions(
                [p.build_table(part, dict.fromkeys([*algorithms, *p.by_name])) for p in predictions]
            )
            for part in ("test", "valid")
        )
        names = self._plan.dataset_names  # in which order they finished is arbitrary
        selections = {name: self._selections[name] for name in names if name in self._selections}
        tables = {
            attribute: pd.concat([own[name] for name in names if name in own], ignore_index=True)
            for attribute, own in self._tables.items()
        }
        return replace(
            results,
            manifest=msgspec.structs.replace(results.manifest, selections=selections),
            predictions=test,
            validation=valid,
            **tables,
        )

    def build_scores(self, start: int = 0, dataset: str | None = None) -> SweepResults:
        """Return the cells and curves from entry `start` on, for one `dataset` or for all."""
        config = self._plan.sweep_config
        datasets = {name: r for name, r in self._datasets.items() if dataset in (None, name)}
        entries = [entry for entry in self._entries[start:] if entry.dataset in datasets]
        entries.sort(key=lambda entry: entry.order)
        cells = _build_table([entry.cells for entry in entries], CELL_COLUMNS)
        curves = _build_table([entry.curves for entry in entries], CURVE_COLUMNS)
        names = [name for name in self._plan.dataset_names if name in datasets]
        algorithms = list(self._algorithms)
        keys = sorted(
            (key for key in self._estimators if key[0] in datasets),
            key=lambda key: (
                names.index(key[0]),
                algorithms.index(key[1].algorithm),
                key[1].as_json,
            ),
        )
        manifest = Manifest(
            name=config.name,
            sweep_id=self.sweep_id,
            arguments=self._arguments,
            config=serialize_config(config),
            versions=dict(sorted(self._versions.items())),
            hardware=dict(sorted((compute_machine_id(each), each) for each in self._machines)),
            datasets={name: datasets[name] for name in names},
            refused=self._rejections.copy(),
            algorithms=self._algorithms,
            notices=tuple(self._plan.notices),
            recipes=tuple(self._estimators[key] for key in keys),
            tuned={name: self._tuned[name] for name in names if name in self._tuned},
            cell_rows=len(cells),
        )
        return SweepResults(get_sweep_directory(config, self.sweep_id), manifest, cells, curves)

    def _add_entry(self, problem: Problem, trials: list[Trial]) -> None:
        name, cells, curves = problem.dataset.name, [], []
        for trial in trials:
            task, result, output = trial.task, trial.result, trial.output
            self._predictions[name].add_trial(trial)
            self._versions |= task.environment
            if result.machine:
                self._machines.add(result.machine)
            self.seconds_by_dataset[name] += result.spent_s
            self.failure_count += result.status != "ok"
            split = problem.dataset.splits[task.split]
            key = {"dataset": name, "repeat": split.repeat, "fold": split.fold}
            key |= task.hyperparameters.to_columns()
            cells.append(key | _build_cell_block(trial))
            if result.status == "ok" and isinstance(task, FitTask):
                curves.append(key | {N_ESTIMATORS: output.rounds} | output.by_round)
        if not trial.tuning:
            self._add_estimator(name, task.hyperparameters)
        order = self._plan.dataset_names.index(name), list(self._algorithms).index(task.algorithm)
        self._entries.append(_Entry(name, order + trial.order, cells, curves))

    def _add_estimator(self, dataset: str, config: HyperparameterConfig) -> None:
        algorithm = self._plan.algorithms[config.algorithm]
        self._estimators[dataset, config] = self._record_builders[dataset].build(algorithm, config)


class _FoldPredictions:
    """Keeps the held-out predictions of the model that each leaderboard row has in each fold."""

    def __init__(self, problem: Problem) -> None:
        dataset = problem.dataset  # no reference to its features is kept, so they can be freed
        self._name, self._y, self._weight = dataset.name, dataset.y, dataset.weight
        self._classes, self._splits, self._rows = dataset.classes, dataset.splits, dataset.rows
        self._sort_keys: dict[tuple[str, int], tuple[object, ...]] = {}
        self.by_name: dict[str, dict[int, FoldPrediction]] = defaultdict(dict)

    def add_trial(self, trial: Trial) -> None:
        """Keep the predictions of a grid's `trial` if it is its fold's best so far."""
        task, output = trial.task, trial.output
        if trial.tuning or not trial.is_candidate:
            return
        sort_key = (*output.compute_sort_key(task.scoring, output.best_size), trial.order)
        if sort_key <= self._sort_keys.setdefault((task.algorithm, task.split), sort_key):
            self._sort_keys[task.algorithm, task.split] = sort_key
            parts = {part: np.frombuffer(values) for part, values in output.predictions.items()}
            self.by_name[task.algorithm][task.split] = FoldPrediction(parts, output.decision_rule)

    def build_table(self, part: str, names: Iterable[str]) -> pd.DataFrame:
        blocks = [
            self._build_block(part, name, split, prediction)
            for name in names
            for split, prediction in sorted(self.by_name.get(name, {}).items())
            if part in prediction.parts
        ]
        return pd.concat(blocks, ignore_index=True) if blocks else pd.DataFrame()

    def _build_block(
        self, part: str, name: str, split_index: int, prediction: FoldPrediction
    ) -> pd.DataFrame:
        split = self._splits[split_index]
        rows = getattr(split, part)
        output = prediction.parts[part].reshape(len(rows), -1)
        columns = {
            "dataset": self._name,
            "algorithm": name,
            "repeat": split.repeat,
            "fold": split.fold,
            "row": self._rows[rows],
        }
        if self._classes:
            labels = pd.Series(self._classes).to_numpy()
            predicted = prediction.decision_rule.predict_classes(output)
            columns |= {"y": labels[self._y[rows]], "prediction": labels[predicted]}
            columns |= {f"p_{label}": output[:, k] for k, label in enumerate(self._classes)}
        else:
            columns |= {"y": self._y[rows], "prediction": output[:, 0]}
        if self._weight is not None:
            columns["weight"] = self._weight[rows]
        return pd.DataFrame(columns)


def _concatenate_predictions(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """A column has one type, so if the datasets' targets differ in type, all become text."""
    tables = [table for table in tables if len(table)]
    kinds = {table["y"].dtype.kind for table in tables}
    if "O" in kinds or (len(kinds) > 1 and not kinds <= set("if")):
        tables = [table.astype({"y": "str", "prediction": "str"}) for table in tables]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def serialize_config(sweep_config: SweepConfig) -> dict[str, Any]:
    """Return `sweep_config` for a manifest: with absolute dataset paths, and no credentials."""
    config = msgspec.json.decode(msgspec.json.encode(sweep_config.redact_credentials()))
    del config["output"]  # the results may be moved
    for dataset in config["datasets"].values():
        if dataset["path"]:
            dataset["path"] = str(expand_home_directory(dataset["path"]).absolute())
    return config


def _build_dataset_record(problem: Problem) -> DatasetRecord:
    dataset = problem.dataset
    targets, splits = WeightedTargets(dataset.y, dataset.weight), []
    for split in dataset.splits:
        train, test = targets.take(split.train), targets.take(split.test)
        baseline = compute_baseline_scores(problem.scoring, train, test, len(dataset.classes))
        row_counts = len(split.train), len(split.valid), len(split.test)
        splits.append(SplitRecord(split.repeat, split.fold, *row_counts, baseline))
    return DatasetRecord(
        task=dataset.task,
        n_rows=len(dataset.y),
        features=dataset.features,
        fingerprint=dataset.fingerprint,
        target=dataset.target,
        classes=tuple(map(str, dataset.classes)),
        metric=problem.scoring.name,
        scoring=problem.scoring,
        target_options=problem.data.options,
        splits=tuple(splits),
        events=problem.events,
        categories=tuple(dataset.features[index] for index in dataset.categorical),
        verbatim_columns=dataset.verbatim_columns,
        feature_plan=problem.data.feature_plan,
    )


def _build_cell_block(trial: Trial) -> _Block:
    task, result, output = trial.task, trial.result, trial.output
    indexes = [output.rounds.index(size) for size in output.sizes]
    requested_sizes = task.sizes if isinstance(task, FitTask) else ()
    return {
        **{name: [values[i] for i in indexes] for name, values in output.by_round.items()},
        **output.by_size,
        N_ESTIMATORS: output.sizes or requested_sizes or [0],  # 0: failed before selecting a size
        "stop": output.stop,
        "status": result.status,
        "machine": compute_machine_id(result.machine) if result.machine else "",
        "host": result.host,
        "error": result.error,
        **(trial.tuning._asdict() if trial.tuning else {"origin": ""}),
    }


def _build_table(entries: list[list[_Block]], columns: list[str]) -> pd.DataFrame:
    """Keep the order of `entries`, and sort the rows of each by size and then by split."""
    blocks = [block for entry in entries for block in entry]

    def build_column(name: str) -> pd.Series:
        values: list[Any] = []
        for block in blocks:
            value = block.get(name)
            values += (
                value if isinstance(value, list | tuple) else [value] * len(block[N_ESTIMATORS])
            )
        dtype = COLUMN_TYPES[name]
        return pd.Series(values if dtype == "str" else np.array(values, dtype), dtype=dtype)

    table = pd.DataFrame({name: build_column(name) for name in columns})
    row_counts = [sum(len(block[N_ESTIMATORS]) for block in entry) for entry in entries]
    keys = mask_stopped_sizes(table)[[N_ESTIMATORS, *SPLIT_KEY]]
    keys.insert(0, "entry", np.repeat(np.arange(len(entries)), row_counts))
    return table.loc[keys.sort_values(list(keys.columns)).index].reset_index(drop=True)
