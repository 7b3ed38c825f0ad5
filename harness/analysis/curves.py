"""Learning curves, and their diagnosis as overfitting or diverging."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.analysis.cells import list_score_columns, mask_incomparable_times
from harness.analysis.leaderboard import Leaderboard
from harness.records import N_ESTIMATORS, HyperparameterConfig, TaskType
from harness.storage.results import CURVE_KEY, SPLIT_KEY, SweepResults
from harness.training.metrics import DEFAULT_LOSSES, METRICS, Metric

Symptom = Literal["overfits", "diverges"]

# A rise in held-out loss is overfitting if it exceeds both a fraction of the minimum loss and a
# fraction of the baseline loss. The second limit ignores noise near zero.
_OVERFIT_RISE = 0.1
_OVERFIT_BASELINE_RISE = 0.01
_OVERFIT_BASELINE_ERROR_RISE = 0.05  # an error rate changes in steps of one row
# A rise in training loss is divergence if it exceeds this fraction of the baseline loss.
_DIVERGENCE_RISE = 0.1
# A loss above this multiple of the baseline loss counts as a rise, even in the first round.
_MAX_BASELINE_RATIO = 2


@dataclass(frozen=True, eq=False)
class Curve:
    """The measures of one hyperparameter configuration, by split and boosting round.

    Attributes:
        rounds: The recorded rounds, ascending.
        values: For each column of curves.parquet, an array of shape (splits, rounds).
        ends: With early stopping, the index in `rounds` of each split's last round, whose values
            are carried forward. Otherwise None.
    """

    hyperparameters: HyperparameterConfig
    rounds: np.ndarray
    values: dict[str, np.ndarray]
    ends: np.ndarray | None = None

    def get_fold_values(self, measure: str) -> np.ndarray:
        """Return the splits on which `measure` is defined; all NaN if there is none."""
        if measure not in self.values:
            return np.full_like(self.values["n_trees"], np.nan)
        values = self.values[measure]
        is_defined = ~np.isnan(values).all(axis=1)
        return values[is_defined] if is_defined.any() else values

    def compute_mean(self, measure: str) -> np.ndarray:
        """Return the mean of `measure` over the splits, for each round."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.get_fold_values(measure).mean(axis=0)


def get_loss_metric(task: TaskType) -> Metric:
    """Return the default training loss of `task`: log loss or MSE."""
    return METRICS[task][DEFAULT_LOSSES[task]]


def get_held_out_part(board: Leaderboard) -> str:
    """Return "valid" if `board` has validation rows, else "test"."""
    return "valid" if board.has_model_selection else "test"


def gather_curves(results: SweepResults) -> dict[str, list[Curve]]:
    """Return the curves of `results` that have every split, by dataset.

    Without early stopping, a curve has only the rounds that every split reached.
    """
    table, manifest = mask_incomparable_times(results).curves, results.manifest
    curves: dict[str, list[Curve]] = defaultdict(list)
    if table.empty:
        return curves
    measures = ["n_trees", "train_time_s", *list_score_columns(table)]
    values = table[measures].to_numpy(dtype=float)
    row_rounds = table[N_ESTIMATORS].to_numpy(dtype=int)
    row_splits = table.groupby(SPLIT_KEY).ngroup().to_numpy()
    for key, indexes in table.groupby(CURVE_KEY, dropna=False, sort=False).indices.items():
        row = dict(zip(CURVE_KEY, key, strict=True))
        hyperparameters = HyperparameterConfig.from_columns(row)
        split_count = len(manifest.datasets[row["dataset"]].splits)
        indexes = indexes[np.argsort(row_rounds[indexes], kind="stable")]
        folds = [indexes[row_splits[indexes] == split] for split in np.unique(row_splits[indexes])]
        rounds, fold_counts = np.unique(row_rounds[indexes], return_counts=True)
        ends = None
        if manifest.algorithms[hyperparameters.algorithm].uses_early_stopping:
            ends = rounds.searchsorted([row_rounds[fold[-1]] for fold in folds])
        else:
            rounds = rounds[fold_counts == split_count]
        if len(rounds) and len(folds) == split_count:
            rows = [fold[row_rounds[fold].searchsorted(rounds, "right") - 1] for fold in folds]
            stacked = np.ascontiguousarray(np.moveaxis(values[np.array(rows)], 2, 0))
            by_measure = dict(zip(measures, stacked, strict=True))
            curves[row["dataset"]].append(Curve(hyperparameters, rounds, by_measure, ends))
    return curves


def select_recommended_curves(
    board: Leaderboard, curves: list[Curve]
) -> dict[HyperparameterConfig, list[Curve]]:
    """Select the `curves` that differ from an entry of `board` in `learning_rate` at most.

    Returns:
        The curves in ascending order of learning rate, by their other hyperparameters.
    """
    variants: dict[HyperparameterConfig, list[Curve]] = {
        entry.cell.hyperparameters.without_learning_rate: []
        for entry in board.entries
        if entry.cell
    }
    for curve in sorted(curves, key=lambda curve: curve.hyperparameters.learning_rate or 0):
        if curve.hyperparameters.without_learning_rate in variants:
            variants[curve.hyperparameters.without_learning_rate].append(curve)
    return {variant: selected for variant, selected in variants.items() if selected}


def diagnose_curve(curve: Curve, board: Leaderboard, is_calibrated: bool) -> Symptom | None:
    """Return whether `curve` overfits or diverges, or None if it does neither.

    Unless the algorithm `is_calibrated`, a classifier is judged by its error rate, because the
    log loss of uncalibrated scores drifts as trees are added.
    """
    uses_error_rate = board.record.task == "classification" and not is_calibrated
    name = "accuracy" if uses_error_rate else get_loss_metric(board.record.task).name
    train = curve.compute_mean(f"train_{name}")
    held_out = curve.compute_mean(f"{get_held_out_part(board)}_{name}")
    baseline = board.get_baseline_scores(name).mean()
    if uses_error_rate:
        train, held_out, baseline = 1 - train, 1 - held_out, 1 - baseline
    if not np.isfinite(train).all():
        return "diverges"
    if train[-1] > min(train.min() + _DIVERGENCE_RISE * baseline, _MAX_BASELINE_RATIO * baseline):
        return "diverges"
    if not np.isfinite(held_out).all():
        return "diverges" if np.isfinite(held_out).any() else None
    if held_out[-1] > _MAX_BASELINE_RATIO * baseline:
        return "overfits"
    best = held_out.argmin()
    baseline_rise = _OVERFIT_BASELINE_ERROR_RISE if uses_error_rate else _OVERFIT_BASELINE_RISE
    max_rise = max(_OVERFIT_RISE * held_out[best], baseline_rise * baseline)
    has_risen = held_out[-1] - held_out[best] > max_rise
    return "overfits" if has_risen and train[-1] <= train[best] else None
