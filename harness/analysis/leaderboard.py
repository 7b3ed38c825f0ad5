"""Rank each dataset's algorithms by their nested cross-validation scores."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, isfinite, nan, sqrt

import numpy as np
import pandas as pd

from harness.analysis.cells import (
    Cell,
    compute_cell_sort_key,
    compute_nested_scores,
    gather_cells,
    get_row_counts,
    mask_incomparable_times,
    select_best_cell,
)
from harness.analysis.statistics import (
    Estimate,
    compute_tail_margin,
    estimate_difference,
    estimate_score,
)
from harness.analysis.trials import gather_tuned_cells
from harness.records import HyperparameterConfig
from harness.storage.manifest import DatasetRecord, Manifest, ModelSelection, SelectedModel
from harness.storage.results import SweepResults
from harness.training.metrics import METRICS, Metric

_MSE = METRICS["regression"]["mse"]


@dataclass(frozen=True, eq=False)
class LeaderboardEntry:
    """One tuned algorithm, or one cell if the dataset has no validation rows.

    Attributes:
        cell: The algorithm's selected cell; None if no cell finished on every split.
        status: "ok", "stopped", "failed" or "timeout".
        failed_cells: The number of cells that did not finish.
        folds: The test score of each split.
        score: The estimate from `folds`. The first row's is optimistic for having been selected.
        mse_folds: The test MSE of the same models as `folds`.
        rmse: The test RMSE of the same models as `score`; NaN for classification.
        stop_reason: Why tuning stopped the algorithm: "behind" or "slow". Empty if it did not.
        is_time_limited: Whether a longer search would probably improve it.
    """

    algorithm: str
    cell: Cell | None
    status: str
    failed_cells: int
    folds: np.ndarray
    score: Estimate
    mse_folds: np.ndarray = field(default_factory=lambda: np.array([]))
    rmse: float = nan
    stop_reason: str = ""
    is_time_limited: bool = False

    @property
    def is_scored(self) -> bool:
        """Whether the entry takes part in selection, rankings and significance tests."""
        return self.status == "ok" and isfinite(self.score.mean)


@dataclass(frozen=True, eq=False)
class Leaderboard:
    """One dataset's cells and entries.

    Attributes:
        has_model_selection: Whether there are validation rows to select hyperparameters on.
        entries: With model selection, best first and stopped algorithms last; else in grid order.
        test_row_counts: The result of `get_row_counts` for the test rows.
        tail_margins: The results of `compute_tail_margin`, by algorithm and metric name.
        selection: The stored selection; None for formats 1 and 2, and until the sweep ends.
        recommends_first_entry: False for formats 1 and 2, which selected on validation scores.
        is_chronological: Whether the splits are consecutive periods, as under `cv.time`.
    """

    dataset: str
    record: DatasetRecord
    metric: Metric
    has_model_selection: bool
    cells: list[Cell]
    entries: list[LeaderboardEntry]
    test_row_counts: np.ndarray | None
    tail_margins: dict[tuple[str, str], float]
    selection: ModelSelection | None
    recommends_first_entry: bool
    is_chronological: bool

    @property
    def scored(self) -> list[LeaderboardEntry]:
        """The entries that have a finite score and were not stopped."""
        return [entry for entry in self.entries if entry.is_scored]

    @cached_property
    def varied_axes(self) -> list[str]:
        """The hyperparameters besides `learning_rate` that vary within an algorithm."""
        values = defaultdict(set)
        for hyperparameters in dict.fromkeys(cell.hyperparameters for cell in self.cells):
            for axis, value in hyperparameters.without_learning_rate.values.items():
                values[hyperparameters.algorithm, axis].add(repr(value))
        return list(dict.fromkeys(axis for (_, axis), seen in values.items() if len(seen) > 1))

    def is_stored_selection(self, cell: Cell | None) -> bool:
        """Return whether `cell` has the members of the stored selection."""
        if cell is None or self.selection is None:
            return False
        return _list_member_keys(cell.members) == _list_member_keys(self.selection.members)

    def get_baseline_scores(self, metric: str) -> np.ndarray:
        """Return each split's test score of the constant baseline, in the named `metric`."""
        splits = sorted(self.record.splits, key=lambda split: (split.repeat, split.fold))
        return np.array([split.baseline.get(metric) for split in splits], dtype=float)

    def estimate_score(self, folds: np.ndarray, algorithm: str = "") -> Estimate:
        """Return the estimate from the test scores in `folds`.

        With `algorithm`, the interval allows for a heavy-tailed target, given its predictions.
        """
        tail_margin = self.tail_margins.get((algorithm, self.metric.name), 0)
        return estimate_score(folds, self.record, self.metric, self.test_row_counts, tail_margin)

    def estimate_rmse(self, mse_folds: np.ndarray, algorithm: str) -> Estimate | None:
        """Return the RMSE of `algorithm` from each split's test MSE; None for classification."""
        if self.record.task != "regression":
            return None
        if self.metric.name == "rmse":
            return self.estimate_score(np.sqrt(mse_folds), algorithm)
        tail_margin = self.tail_margins.get((algorithm, "mse"), 0)
        mse = estimate_score(mse_folds, self.record, _MSE, tail_margin=tail_margin)
        return replace(mse, mean=sqrt(mse.mean), low=sqrt(mse.low), high=sqrt(mse.high))

    def estimate_difference(self, first: np.ndarray, second: np.ndarray) -> Estimate:
        """Return the paired difference of test scores, positive if `first` is better."""
        return estimate_difference(first, second, self.record, self.metric, self.test_row_counts)


def build_leaderboards(results: SweepResults) -> list[Leaderboard]:
    """Return a leaderboard for each dataset of `results`, in the manifest's order.

    Times are those measured on each dataset's timing machine.
    """
    results = mask_incomparable_times(results)
    datasets = results.manifest.datasets
    if results.manifest.is_tuning:
        cells = {dataset: gather_tuned_cells(results, dataset) for dataset in datasets}
    else:
        cells = gather_cells(results)
    return [_build_leaderboard(results, dataset, cells[dataset]) for dataset in datasets]


def filter_predictions(table: pd.DataFrame, dataset: str, algorithm: str) -> pd.DataFrame:
    """Return the rows of the predictions `table` for one dataset and algorithm."""
    if table.empty:
        return table
    return table[(table["dataset"] == dataset) & (table["algorithm"] == algorithm)]


def _build_leaderboard(results: SweepResults, dataset: str, cells: list[Cell]) -> Leaderboard:
    record = results.manifest.datasets[dataset]
    metric, has_model_selection = (
        record.chosen_metric,
        any(split.n_valid for split in record.splits),
    )
    cells_by_algorithm = defaultdict(list)
    for cell in cells:
        cells_by_algorithm[cell.algorithm].append(cell)
    tail_margins = {}
    if record.task == "regression":
        for algorithm in cells_by_algorithm:
            predictions = filter_predictions(results.predictions, dataset, algorithm)
            for name, loss in {"mse": _MSE, metric.name: metric}.items():
                tail_margins[algorithm, name] = compute_tail_margin(predictions, record, loss)
    manifest = results.manifest
    board = Leaderboard(
        dataset=dataset,
        record=record,
        metric=metric,
        has_model_selection=has_model_selection,
        cells=cells,
        entries=[],
        test_row_counts=get_row_counts(manifest, dataset, "test"),
        tail_margins=tail_margins,
        selection=manifest.selections.get(dataset),
        recommends_first_entry=manifest.format_version >= 3,
        is_chronological=_is_chronological(manifest, dataset),
    )
    if not has_model_selection:
        return replace(board, entries=[_build_entry(board, [cell]) for cell in cells])
    entries = []
    for name, candidates in cells_by_algorithm.items():
        entry = _build_entry(board, candidates)
        if model := manifest.tuned.get(dataset, {}).get(name):
            entry = replace(
                entry, stop_reason=model.stop_reason, is_time_limited=model.is_time_limited
            )
        entries.append(entry)
    entries.sort(key=lambda entry: _compute_entry_sort_key(board, entry))
    return replace(board, entries=entries)


def _compute_entry_sort_key(board: Leaderboard, entry: LeaderboardEntry) -> tuple[object, ...]:
    """The stored selection stays first even if a later release would order the scores otherwise."""
    cell, metric = entry.cell, board.metric
    valid_key = compute_cell_sort_key(cell, metric) if cell else (inf,)
    return (
        entry.status == "stopped",
        not board.is_stored_selection(cell),
        metric.to_loss(entry.score.mean),
        bool(cell and cell.ensemble),  # an ensemble must be strictly better
        valid_key if board.recommends_first_entry else valid_key[:1],
    )


def _build_entry(board: Leaderboard, cells: list[Cell]) -> LeaderboardEntry:
    algorithm = cells[0].algorithm
    finished = [cell for cell in cells if cell.status in ("ok", "stopped")]
    failed_count = len(cells) - len(finished)
    if not finished:
        status = "timeout" if all(cell.status == "timeout" for cell in cells) else "failed"
        cell = None if board.has_model_selection else cells[0]
        return LeaderboardEntry(algorithm, cell, status, failed_count, np.array([]), Estimate())
    stored = next(filter(board.is_stored_selection, finished), None)
    cell = stored or select_best_cell(finished, board.metric)
    folds, mse_folds = compute_nested_scores(finished, board.metric)
    rmse = board.estimate_rmse(mse_folds, algorithm)
    return LeaderboardEntry(
        algorithm,
        cell,
        cell.status,
        failed_count,
        folds,
        board.estimate_score(folds, algorithm),
        mse_folds,
        rmse.mean if rmse else nan,
    )


def _list_member_keys(members: tuple[SelectedModel, ...]) -> list[tuple[HyperparameterConfig, int]]:
    return [(member.to_hyperparameters(), member.n_estimators) for member in members]


def _is_chronological(manifest: Manifest, dataset: str) -> bool:
    specs = manifest.config, manifest.config["datasets"].get(dataset, {})
    return any(spec.get("cv", {}).get("time") is not None for spec in specs)
