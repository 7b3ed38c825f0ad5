"""Aggregate the rows of cells.csv into cells, and select the best cell."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.statistics import compute_fold_mean
from harness.records import N_ESTIMATORS, HyperparameterConfig
from harness.storage.manifest import Manifest, SelectedModel
from harness.storage.results import (
    CELL_KEY,
    CURVE_KEY,
    SPLIT_KEY,
    SweepResults,
    mask_stopped_sizes,
)
from harness.training.metrics import PARTS, Metric

COST_COLUMNS = ("n_trees", "train_time_s", "predict_us_per_row", "model_bytes")
_STATUSES = ("ok", "failed", "timeout")


class Scores(NamedTuple):
    """The dataset's metric, and the MSE that breaks its ties, on validation and test rows."""

    valid: float
    valid_mse: float
    test: float
    test_mse: float


@dataclass(frozen=True, eq=False)
class Cell:
    """One hyperparameter configuration at one number of trees, evaluated on every split.

    Attributes:
        is_stopped: Whether each fold stopped early by itself; `n_estimators` is then the median.
        status: "ok" if every split finished, "stopped" if tuning gave up on the algorithm, and
            else "failed" or "timeout".
        mean: The unweighted means over the splits.
        selection_score: The held-out score by which an algorithm's final cell is selected.
        folds: Shape (splits, fields of `Scores`).
        ensemble: The members, if the cell is an ensemble. Its `hyperparameters` then have only
            the name of its leaderboard row, and `n_estimators` is the members' total.
    """

    hyperparameters: HyperparameterConfig
    n_estimators: int
    is_stopped: bool
    status: str
    mean: Scores
    selection_score: float
    folds: np.ndarray
    n_trees: float
    train_time_s: float
    predict_us_per_row: float
    model_bytes: float
    ensemble: tuple[SelectedModel, ...] = ()

    @property
    def algorithm(self) -> str:
        return self.hyperparameters.algorithm

    @property
    def members(self) -> tuple[SelectedModel, ...]:
        """The models to refit for this cell: those of `ensemble`, or else its own."""
        model = SelectedModel(self.algorithm, self.hyperparameters.values, int(self.n_estimators))
        return self.ensemble or (model,)

    def get_fold_scores(self, score: str) -> np.ndarray:
        """Return each split's value of the `Scores` field named `score`."""
        return self.folds[:, Scores._fields.index(score)]


def list_score_columns(table: pd.DataFrame, parts: Iterable[str] = PARTS) -> list[str]:
    """Return the columns of `table` named PART_METRIC, whether or not the metric is known."""
    prefixes = tuple(f"{part}_" for part in parts)
    return [name for name in table if name.startswith(prefixes) and name not in COST_COLUMNS]


def get_metric_columns(metric_name: str) -> list[str]:
    """Return the column of each `Scores` field for the metric named `metric_name`."""
    return [f"valid_{metric_name}", "valid_mse", f"test_{metric_name}", "test_mse"]


def get_row_counts(
    manifest: Manifest, dataset: str, part: Literal["valid", "test"]
) -> np.ndarray | None:
    """Return each split's row count in `part` if the dataset's scores are pooled, else None.

    Accuracy is pooled over the folds, so that equal counts of correct rows tie. Formats 1 and 2
    used the unweighted mean, and keep it so that their recommended model does not change.
    """
    record = manifest.datasets[dataset]
    if record.metric != "accuracy" or manifest.format_version < 3:
        return None
    splits = sorted(record.splits, key=lambda split: (split.repeat, split.fold))
    return np.array([getattr(split, f"n_{part}") for split in splits])


def compute_cell_means(results: SweepResults) -> pd.DataFrame:
    """Average a grid's measures over the splits.

    A cell's values depend on its own rows only, to the last digit.

    Returns:
        One row per cell in order of appearance, with `CELL_KEY`, the cost and score columns, and
        `status`, `error`, `is_stopped` and `selection_score`. A cell that lacks a split has NaN
        means.
    """
    return _aggregate_cells(results)[0]


def gather_cells(results: SweepResults) -> dict[str, list[Cell]]:
    """Return the cells of a grid's `results`, by dataset."""
    means, fold_scores = _aggregate_cells(results)
    cells = defaultdict(list)
    for row, folds in zip(means.to_dict("records"), fold_scores, strict=True):
        columns = get_metric_columns(results.manifest.datasets[row["dataset"]].metric)
        cells[row["dataset"]].append(
            Cell(
                hyperparameters=HyperparameterConfig.from_columns(row),
                n_estimators=row[N_ESTIMATORS],
                is_stopped=row["is_stopped"],
                status=row["status"],
                mean=Scores(*(row[name] for name in columns)),
                selection_score=row["selection_score"],
                folds=folds,
                **{name: row[name] for name in COST_COLUMNS},
            )
        )
    return cells


def _aggregate_cells(results: SweepResults) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Return the table of `compute_cell_means`, and `Cell.folds` for each of its rows."""
    rows = mask_stopped_sizes(results.cells)
    measures = [*COST_COLUMNS[:2], *list_score_columns(rows), *COST_COLUMNS[2:]]
    flags = {status: rows["status"] == status for status in _STATUSES}
    grouped = (
        rows[[*CELL_KEY, *measures, "error"]]
        .assign(**flags, size=results.cells[N_ESTIMATORS])
        .groupby(CELL_KEY, dropna=False, sort=False)
    )
    status_counts, value_counts = grouped[list(_STATUSES)].sum(), grouped[measures].count()
    cell_indexes = grouped.ngroup().to_numpy()

    # pandas chooses its summation algorithm by the whole column, so a group's last digit would
    # depend on the other groups. np.add.at sums each cell's rows in split order.
    order = np.lexsort((rows["fold"], rows["repeat"]))
    values, sums = rows[measures].to_numpy(float)[order], np.zeros(value_counts.shape)
    with np.errstate(all="ignore"):
        np.add.at(sums, cell_indexes[order], np.where(np.isnan(values), 0, values))
        means = sums / value_counts

    datasets = means.index.get_level_values("dataset")
    split_counts = {name: len(record.splits) for name, record in results.manifest.datasets.items()}
    is_complete = status_counts["ok"].to_numpy() == datasets.map(split_counts)
    means.loc[~is_complete] = np.nan
    # An undefined score, such as ROC AUC on one class, is skipped. A missing MSE means that the
    # predictions were not finite, which the mean of the other folds must not hide.
    for part in PARTS:
        has_diverged = value_counts[f"{part}_mse"].to_numpy() < status_counts["ok"].to_numpy()
        means.loc[has_diverged, list_score_columns(means, [part])] = np.nan

    fold_scores = _gather_fold_scores(rows, cell_indexes, results.manifest)
    selection_scores = np.full(len(means), np.nan)
    for dataset in datasets.unique():
        indexes = np.flatnonzero(datasets == dataset)
        selection_scores[indexes] = _compute_selection_scores(
            results.manifest, dataset, means.iloc[indexes], [fold_scores[i] for i in indexes]
        )

    is_timeout = (status_counts["timeout"] > 0) & (status_counts["failed"] == 0)
    means.insert(0, "status", np.select([is_complete, is_timeout], ["ok", "timeout"], "failed"))
    means = means.assign(error=grouped["error"].max()).reset_index()
    means = means.assign(is_stopped=means[N_ESTIMATORS] == 0, selection_score=selection_scores)
    means[N_ESTIMATORS] = np.ceil(grouped["size"].median().to_numpy()).astype(int)
    return means, fold_scores


def _compute_selection_scores(
    manifest: Manifest, dataset: str, means: pd.DataFrame, fold_scores: list[np.ndarray]
) -> np.ndarray:
    """Return the score by which each of one dataset's cells is selected for the final model.

    With several splits it covers the validation and the test rows, which lowers the regret in
    `benchmarks.picking`. Reported scores are nested, so this does not bias them. With one split,
    and in formats 1 and 2, it is the validation score.
    """
    record = manifest.datasets[dataset]
    valid, test = (means[f"{part}_{record.metric}"].to_numpy() for part in ("valid", "test"))
    if manifest.format_version < 3 or len(record.splits) == 1:
        return valid
    valid_count = sum(split.n_valid for split in record.splits)
    test_count = sum(split.n_test for split in record.splits)
    with np.errstate(all="ignore"):
        scores = valid + (test - valid) * test_count / (valid_count + test_count)
    valid_counts = get_row_counts(manifest, dataset, "valid")
    test_counts = get_row_counts(manifest, dataset, "test")
    if valid_counts is not None and test_counts is not None:
        row_counts = np.concatenate([valid_counts, test_counts])
        for index in np.flatnonzero(np.isfinite(scores)):
            scores[index] = compute_fold_mean(fold_scores[index][:, [0, 2]].T.ravel(), row_counts)
    return scores


def _gather_fold_scores(
    rows: pd.DataFrame, cell_indexes: np.ndarray, manifest: Manifest
) -> list[np.ndarray]:
    """Return `Cell.folds` for each distinct value of `cell_indexes`, in ascending order."""
    fold_scores: dict[int, np.ndarray] = {}
    split_keys = list(zip(rows["repeat"], rows["fold"], strict=True))
    for dataset, row_indexes in rows.groupby("dataset").indices.items():
        record = manifest.datasets[str(dataset)]
        splits = sorted((split.repeat, split.fold) for split in record.splits)
        index_by_split = {split: index for index, split in enumerate(splits)}
        split_indexes = [index_by_split[split_keys[index]] for index in row_indexes]
        cell_ids, local_indexes = np.unique(cell_indexes[row_indexes], return_inverse=True)
        folds = np.full((len(cell_ids), len(splits), len(Scores._fields)), np.nan)
        scores = rows[get_metric_columns(record.metric)].iloc[row_indexes]
        folds[local_indexes, split_indexes] = scores
        fold_scores.update(zip(cell_ids.tolist(), folds, strict=True))
    return [fold_scores[index] for index in sorted(fold_scores)]


def find_timing_machines(cells: pd.DataFrame) -> dict[str, str]:
    """Return, for each dataset in `cells`, the ID of the machine that finished the most rows."""
    counts = cells[cells["status"] == "ok"].groupby(["dataset", "machine"]).size()
    return dict(counts.sort_values(kind="stable").index)


def mask_incomparable_times(results: SweepResults) -> SweepResults:
    """Return `results` with NaN for times not measured on their dataset's timing machine."""
    cells, curves = results.cells, results.curves
    timing_machine = cells["dataset"].map(find_timing_machines(cells))
    is_incomparable = (cells["status"] == "ok") & (cells["machine"] != timing_machine)
    if not is_incomparable.any():
        return results
    fit_key = [*CURVE_KEY, *SPLIT_KEY]
    fits = cells.loc[is_incomparable, fit_key].drop_duplicates()
    match = curves[fit_key].merge(fits, how="left", indicator=True)["_merge"]
    return replace(
        results,
        cells=cells.assign(
            train_time_s=cells["train_time_s"].mask(is_incomparable),
            predict_us_per_row=cells["predict_us_per_row"].mask(is_incomparable),
        ),
        curves=curves.assign(train_time_s=curves["train_time_s"].mask(match.to_numpy() == "both")),
    )


def compute_cell_sort_key(
    cell: Cell, metric: Metric, split_index: int | None = None
) -> tuple[float, float, int]:
    """Return the sort key of `cell`, best first, on one split's validation rows or overall."""
    if split_index is None:
        valid, valid_mse = cell.selection_score, cell.mean.valid_mse
    else:
        valid, valid_mse = cell.folds[split_index, :2].tolist()
    return metric.compute_sort_key(valid, valid_mse, cell.n_estimators)


def select_best_cell(cells: Iterable[Cell], metric: Metric, split_index: int | None = None) -> Cell:
    """Return the first of `cells` with the lowest `compute_cell_sort_key`."""
    return min(cells, key=lambda cell: compute_cell_sort_key(cell, metric, split_index))


def compute_nested_scores(cells: Sequence[Cell], metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    """Return each split's test score and test MSE, of the cell that its validation rows select."""
    selected = [
        select_best_cell(cells, metric, index).folds[index] for index in range(len(cells[0].folds))
    ]
    _, _, test, test_mse = np.array(selected).T
    # A fold with non-finite predictions must not be skipped like one with an undefined score.
    if np.isnan(test_mse).any():
        return np.full_like(test, np.nan), np.full_like(test, np.nan)
    return test, test_mse
