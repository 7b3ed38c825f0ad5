"""The optimal number of trees as a function of the learning rate, and the limits of a grid."""

from dataclasses import dataclass, replace
from math import inf, nan
from statistics import geometric_mean, mode
from typing import Literal

import numpy as np

from harness.analysis.cells import Cell
from harness.analysis.curves import Curve
from harness.records import LEARNING_RATE, N_ESTIMATORS, HyperparameterConfig
from harness.storage.manifest import AlgorithmRecord
from harness.training.metrics import Metric

MIN_OPTIMA = 3
# A loss that stays within this fraction of its minimum is a plateau, not an optimum.
_PLATEAU_TOLERANCE = 1e-3
# A learning rate overshoots if its minimum loss exceeds this multiple of a lower rate's.
_OVERSHOOT_RATIO = 1.5
# Above this learning_rate × n_estimators, the trees are probably too shallow.
_MAX_TOTAL_STEP = 25

# "interior": a minimum inside the grid. "first" and "last": on that edge of the grid. "stopped":
# boosting ended before the loss rose. "overshot": see _OVERSHOOT_RATIO.
OptimumLocation = Literal["interior", "first", "last", "stopped", "overshot"]


@dataclass(frozen=True)
class Optimum:
    """The best round of one learning rate's curve, and the mean curve's `score` at that round."""

    learning_rate: float
    n_estimators: int
    location: OptimumLocation
    score: float = nan


@dataclass(frozen=True)
class TradeOff:
    """The optima of configurations that differ only in learning rate.

    Attributes:
        variant: The hyperparameters that they share.
        optima: The optimum of each learning rate's mean curve.
        fold_optima: Each split's optima, at the learning rates with an interior optimum.
    """

    variant: HyperparameterConfig
    optima: list[Optimum]
    fold_optima: list[list[Optimum]]

    @property
    def interior_optima(self) -> list[Optimum]:
        """The interior optima."""
        return _select_interior(self.optima)

    @property
    def slope(self) -> float:
        """The slope of log(n_estimators) on log(learning_rate); NaN below `MIN_OPTIMA` optima."""
        return _fit_slope(self.optima)

    @property
    def fold_slopes(self) -> list[float]:
        """The slope on each split where it is defined."""
        return [slope for slope in map(_fit_slope, self.fold_optima) if not np.isnan(slope)]


def analyze_tradeoff(curves: list[Curve], loss: str) -> TradeOff:
    """Find the optima of the validation metric named `loss`, given one curve per learning rate."""
    measure = f"valid_{loss}"
    min_losses = {
        curve.hyperparameters.learning_rate or nan: np.fmin.reduce(curve.compute_mean(measure))
        for curve in curves
    }
    optima, by_rate = [], []
    for curve in curves:
        optimum = _find_mean_optimum(curve, measure, sign=1)
        if optimum.location == "interior" and _is_overshooting(optimum.learning_rate, min_losses):
            optimum = replace(optimum, location="overshot")
        optima.append(optimum)
        if optimum.location == "interior":
            by_rate.append([_find_minimum(curve, fold) for fold in curve.get_fold_values(measure)])
    by_fold = [list(fold) for fold in zip(*by_rate, strict=False)]
    return TradeOff(curves[0].hyperparameters.without_learning_rate, optima, by_fold)


def find_optimum(curve: Curve, metric: Metric, part: str) -> Optimum:
    """Return the best round of `curve` by `metric` on the rows of `part`, with its score."""
    measure = f"{part}_{metric.name}"
    optimum = _find_mean_optimum(curve, measure, sign=-1 if metric.higher_is_better else 1)
    score = np.interp(optimum.n_estimators, curve.rounds, curve.compute_mean(measure))
    return replace(optimum, score=float(score))


def _is_overshooting(learning_rate: float, min_losses: dict[float, float]) -> bool:
    lower_rate_loss = min(
        (v for rate, v in min_losses.items() if rate < learning_rate), default=inf
    )
    return min_losses.get(learning_rate, nan) > _OVERSHOOT_RATIO * lower_rate_loss


def _find_mean_optimum(curve: Curve, measure: str, sign: int) -> Optimum:
    if curve.ends is None:
        return _find_minimum(curve, sign * curve.compute_mean(measure))
    # Splits that stop at different rounds have no mean curve, so their optima are averaged.
    optima = [_find_minimum(curve, sign * fold) for fold in curve.get_fold_values(measure)]
    tree_count = round(geometric_mean(optimum.n_estimators for optimum in optima))
    return Optimum(
        optima[0].learning_rate, tree_count, mode(optimum.location for optimum in optima)
    )


def _find_minimum(curve: Curve, losses: np.ndarray) -> Optimum:
    losses = np.where(np.isnan(losses), np.inf, losses)
    index = int(losses.argmin())
    # Early stopping has already waited for a lower loss, so any rise after the minimum counts.
    tolerance = _PLATEAU_TOLERANCE if curve.ends is None else 0
    location: OptimumLocation = "interior"
    if losses[index:].max() <= losses[index] * (1 + np.sign(losses[index]) * tolerance):
        is_growing = len(losses) > 1 and np.ptp(curve.compute_mean("n_trees")[-2:])
        location = "last" if is_growing else "stopped"
    elif index == 0:
        location = "first"
    return Optimum(curve.hyperparameters.learning_rate or nan, int(curve.rounds[index]), location)


def _select_interior(optima: list[Optimum]) -> list[Optimum]:
    return [optimum for optimum in optima if optimum.location == "interior"]


def _fit_slope(optima: list[Optimum]) -> float:
    interior = _select_interior(optima)
    if len(interior) < MIN_OPTIMA:
        return nan
    x, y = np.log([[optimum.learning_rate, optimum.n_estimators] for optimum in interior]).T
    x -= x.mean()
    return float((x * y).sum() / (x * x).sum())


def find_grid_edges(cell: Cell, record: AlgorithmRecord) -> list[tuple[str, str]]:
    """Return (axis, "lowest" or "highest") for each edge of the grid on which `cell` lies.

    Bounds that cannot be extended, such as subsample=1, are not edges.
    """
    values = dict(cell.hyperparameters.values)
    if not cell.is_stopped:
        values[N_ESTIMATORS] = cell.n_estimators
    edges = []
    for axis, value in values.items():
        numbers = [number for number in record.axes.get(axis, []) if type(number) in (int, float)]
        is_bound = value == 0 or (axis, value) in (("subsample", 1), ("max_depth", 1))
        if len(numbers) > 1 and value in (min(numbers), max(numbers)) and not is_bound:
            edges.append((axis, "lowest" if value == min(numbers) else "highest"))
    return edges


def needs_deeper_trees(cell: Cell, record: AlgorithmRecord) -> bool:
    """Return True if `cell` has the grid's largest `max_depth` and a large total step size."""
    depths = [depth for depth in record.axes.get("max_depth", []) if isinstance(depth, int)]
    values = cell.hyperparameters.values
    is_deepest = bool(depths) and values.get("max_depth") == max(depths)
    return is_deepest and values.get(LEARNING_RATE, 0) * cell.n_estimators >= _MAX_TOTAL_STEP
