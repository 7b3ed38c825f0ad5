"""The recommended model of each dataset, and the table of summary.csv."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import pandas as pd

from harness.analysis.cells import Cell, compute_nested_scores, select_best_cell
from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry, build_leaderboards
from harness.analysis.significance import compare_pairwise
from harness.analysis.statistics import (
    Estimate,
    compute_selection_frequencies,
    estimate_difference,
    estimate_next_period,
)
from harness.errors import InputError
from harness.storage.manifest import SelectedModel
from harness.storage.results import SweepResults

# A cheaper model is as good if it loses at most this share of the distance from a perfect score.
_MAX_RELATIVE_LOSS = 0.02

_SUMMARY_TYPES = {
    "dataset": "str",
    "algorithm": "str",
    "metric": "str",
    "learning_rate": "float64",
    "n_estimators": "Int64",
    "score": "float64",
    "ci_low": "float64",
    "ci_high": "float64",
    "train_time_s": "float64",
    "max_depth": "Int64",
    "subsample": "float64",
    "valid_score": "float64",
    "predict_us_per_row": "float64",
    "model_bytes": "float64",
    "tuned": "bool",
    "status": "str",
    "failed_cells": "int64",
    "params": "str",
    "recommended": "bool",
    "expected": "float64",
    "expected_low": "float64",
    "expected_high": "float64",
    "latest": "float64",
    "latest_low": "float64",
    "latest_high": "float64",
}


@dataclass(frozen=True)
class Recommendation:
    """The recommended cell, its expected score, and how the other algorithms compare with it."""

    cell: Cell
    expected: Estimate  # the score on new rows, corrected for the selection; the one to quote
    expected_rmse: Estimate | None  # the same in the target's units; None for classification
    over_baseline: Estimate
    comparable: list[str]  # algorithms that are not significantly worse
    likely_worse: list[str]  # significantly worse only without Holm's correction
    significantly_worse: list[str]  # significantly worse with it
    cheapest: Cell  # the fastest to train among the cells that are as good; may be `cell`
    latest: Estimate | None  # under cv.time, the last period's score and an interval for the next
    is_time_limited: bool  # whether a longer search would probably improve `cell`

    @property
    def members(self) -> tuple[SelectedModel, ...]:
        """The models to refit, with their weights."""
        return self.cell.members


# The terminal, the report, summary.csv and MLflow all ask for each leaderboard's recommendation.
_RECOMMENDATIONS: WeakKeyDictionary[Leaderboard, Recommendation | None] = WeakKeyDictionary()


def recommend_model(board: Leaderboard) -> Recommendation | None:
    """Return the recommendation for `board`: its first entry, which is the stored selection if any.

    Formats 1 and 2 keep what their release recommended: the cell with the best validation score.

    Returns:
        None if no cell has a score, or if there are several cells and no validation rows.

    Raises:
        InputError: If the stored selection is not among the scored cells.
    """
    if board not in _RECOMMENDATIONS:
        _RECOMMENDATIONS[board] = _build_recommendation(board)
    return _RECOMMENDATIONS[board]


def _build_recommendation(board: Leaderboard) -> Recommendation | None:
    if not board.scored or not (board.has_model_selection or len(board.cells) == 1):
        return None
    if board.recommends_first_entry:
        entry = board.scored[0]
        folds, mse_folds = _correct_for_selection(board)
    else:
        entries = {entry.algorithm: entry for entry in board.scored}
        cells = [cell for cell in board.cells if cell.status == "ok" and cell.algorithm in entries]
        entry = entries[select_best_cell(cells, board.metric).algorithm]
        folds, mse_folds = compute_nested_scores(cells, board.metric)
    if board.selection and not board.is_stored_selection(entry.cell):
        raise InputError(
            f"The model that manifest.json selects for {board.dataset} has no score in cells.csv. "
            "Run the sweep again to restore its files."
        )
    assert entry.cell
    comparable, likely_worse, worse = [], [], []
    for comparison in compare_pairwise(board, entry):
        if comparison.is_significantly_worse:
            worse.append(comparison.entry)
        elif comparison.difference.low > 0:
            # Holm's correction must not make "comparable" easier to claim.
            likely_worse.append(comparison.entry)
        else:
            comparable.append(comparison.entry)
    return Recommendation(
        entry.cell,
        board.estimate_score(folds, entry.algorithm),
        board.estimate_rmse(mse_folds, entry.algorithm),
        board.estimate_difference(folds, board.get_baseline_scores(board.metric.name)),
        [other.algorithm for other in comparable],
        [other.algorithm for other in likely_worse],
        [other.algorithm for other in worse],
        _find_cheapest_cell(board, entry, comparable),
        estimate_next_period(folds, board.metric) if board.is_chronological else None,
        entry.is_time_limited,
    )


def _correct_for_selection(board: Leaderboard) -> tuple[np.ndarray, np.ndarray]:
    """Return each split's test score and MSE of the entries that lead without its test rows."""
    entries = board.scored
    scores = np.array([entry.folds for entry in entries])
    if scores.shape[1] == 1:  # there is no other split, so the validation rows select
        best = select_best_cell((entry.cell for entry in entries if entry.cell), board.metric)
        return next((entry.folds, entry.mse_folds) for entry in entries if entry.cell is best)
    frequencies = compute_selection_frequencies(scores, board.metric, board.test_row_counts)
    mse_scores = np.array([entry.mse_folds for entry in entries])
    # As offsets from the first entry, so that a clear lead or a tie leaves its scores exact.
    folds, mse_folds = (
        values[0] + np.where(frequencies > 0, frequencies * (values - values[0]), 0).sum(axis=0)
        for values in (scores, mse_scores)
    )
    return folds, mse_folds


def _find_cheapest_cell(
    board: Leaderboard, recommended: LeaderboardEntry, comparable: list[LeaderboardEntry]
) -> Cell:
    """Return the fastest cell to train that is neither significantly nor materially worse.

    Entries are compared on test scores, and a grid's other cells with their own entry's cell on
    validation scores.
    """
    metric = board.metric
    perfect = metric.high if metric.higher_is_better else metric.low

    def is_close(score: float, reference: float) -> bool:
        tolerance = _MAX_RELATIVE_LOSS * abs(reference - (perfect if isfinite(perfect) else 0))
        return metric.to_loss(score) <= metric.to_loss(reference) + tolerance

    def is_as_good(cell: Cell, reference: Cell) -> bool:
        if not is_close(cell.selection_score, reference.selection_score):
            return False
        valid = reference.get_fold_scores("valid"), cell.get_fold_scores("valid")
        return not estimate_difference(*valid, board.record, metric).low > 0

    assert recommended.cell
    references = {
        entry.algorithm: entry.cell
        for entry in (recommended, *comparable)
        if entry.cell and is_close(entry.score.mean, recommended.score.mean)
    }
    faster = [
        cell
        for cell in board.cells
        if cell.algorithm in references and cell.train_time_s < recommended.cell.train_time_s
    ]
    faster.sort(key=lambda cell: cell.train_time_s)
    matches = (cell for cell in faster if is_as_good(cell, references[cell.algorithm]))
    return next(matches, recommended.cell)


def summarize_results(results: SweepResults) -> pd.DataFrame:
    """Return the table of summary.csv for `results`; see `build_summary_table`."""
    return build_summary_table(build_leaderboards(results))


def build_summary_table(boards: Iterable[Leaderboard]) -> pd.DataFrame:
    """Return one row per dataset and algorithm of `boards`, best first.

    Without validation rows, `tuned` is false and each cell has a row.
    """
    rows = []
    for board in boards:
        recommendation = recommend_model(board)
        rows += [_build_summary_row(board, entry, recommendation) for entry in board.entries]
    return pd.DataFrame(rows, columns=list(_SUMMARY_TYPES)).astype(_SUMMARY_TYPES)


def _build_summary_row(
    board: Leaderboard, entry: LeaderboardEntry, recommendation: Recommendation | None
) -> dict[str, Any]:
    row = {
        "dataset": board.dataset,
        "algorithm": entry.algorithm,
        "metric": (board.record.scoring and board.record.scoring.path) or board.metric.name,
        "score": entry.score.mean,
        "ci_low": entry.score.low,
        "ci_high": entry.score.high,
        "tuned": board.has_model_selection,
        "status": entry.status,
        "failed_cells": entry.failed_cells,
        "recommended": False,
    }
    if cell := entry.cell:
        row |= cell.hyperparameters.to_columns()
        if cell.ensemble:
            row["params"] = msgspec.json.encode({"members": cell.ensemble}).decode()
        row |= {
            "n_estimators": cell.n_estimators,
            "valid_score": cell.mean.valid,
            "train_time_s": cell.train_time_s,
            "predict_us_per_row": cell.predict_us_per_row,
            "model_bytes": cell.model_bytes,
        }
    if recommendation and cell is recommendation.cell:
        row |= {
            "recommended": True,
            "expected": recommendation.expected.mean,
            "expected_low": recommendation.expected.low,
            "expected_high": recommendation.expected.high,
        }
        if latest := recommendation.latest:
            row |= {"latest": latest.mean, "latest_low": latest.low, "latest_high": latest.high}
    return row
