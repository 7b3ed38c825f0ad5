"""Confidence intervals and tests for scores from folds that share training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import exp, hypot, inf, isclose, isfinite, nan, sqrt

import numpy as np
import pandas as pd
from scipy.special import log_ndtr, ndtri, stdtr, stdtrit, xlogy

from harness.storage.manifest import DatasetRecord
from harness.training.metrics import Metric

ALPHA = 0.05
# Scores within this relative tolerance differ only by floating-point summation order.
_RELATIVE_TOLERANCE = 1e-12
_PROPORTION_METRICS = ("accuracy", "balanced_accuracy")
_BOOTSTRAP_COUNT = 500

# The power of a target's deviation with which each metric's row loss grows.
_TAIL_POWERS = {"mse": 2, "rmse": 2, "r2": 2, "mae": 1, "pinball": 1, "poisson_deviance": 1}
_TAIL_SIZE_FACTORS = (3, 1, 0.5)  # rows in each fitted tail, as multiples of sqrt(row_count)
_MIN_TAIL_ROWS = 3
_MAX_TAIL_LOSS_RATIO = 1000  # upper bound over observed loss; no interval is given above it
_NOTABLE_WIDENING = 1.5  # of the margin; a caveat is attached above it
_WIDENED_CAVEAT = (
    "The target is heavy-tailed, so the interval allows for values more extreme than any in "
    "the table."
)
_UNBOUNDED_CAVEAT = (
    "No interval is given: the target is so heavy-tailed that a few unseen extreme values can "
    "dominate this metric."
)


@dataclass(frozen=True)
class Estimate:
    """A mean over folds with its uncertainty. Undefined values are NaN.

    Attributes:
        mean: The point estimate.
        low: The lower end of the 95% confidence interval.
        high: The upper end.
        p_value: The two-sided p-value for a true mean of zero.
        caveat: A sentence on why the interval is widened or missing, or an empty string.
    """

    mean: float = nan
    low: float = nan
    high: float = nan
    p_value: float = nan
    caveat: str = ""


def estimate_score(
    folds: np.ndarray,
    record: DatasetRecord,
    metric: Metric,
    row_counts: np.ndarray | None = None,
    tail_margin: float = 0,
) -> Estimate:
    """Estimate the score on new rows from the folds' test scores.

    Args:
        folds: One score per split; NaN where it is undefined.
        record: The dataset, for its split sizes.
        metric: The metric of `folds`.
        row_counts: Rows per split, to pool the folds; None for the unweighted mean.
        tail_margin: The result of `compute_tail_margin`, which widens the worse side.

    Returns:
        The estimate, with its interval clipped to the metric's range.
    """
    estimate = _compute_corrected_t(folds, compute_fold_mean(folds, row_counts), record, metric)
    if tail_margin and isfinite(estimate.low):
        estimate = _widen_interval(estimate, tail_margin, metric)
    return _clip_interval(estimate, metric.low, metric.high)


def estimate_difference(
    first: np.ndarray,
    second: np.ndarray,
    record: DatasetRecord,
    metric: Metric,
    row_counts: np.ndarray | None = None,
) -> Estimate:
    """Estimate the paired difference of two fold score arrays, positive if `first` is better.

    The other arguments are those of `estimate_score`.
    """
    with np.errstate(invalid="ignore"):
        differences = first - second if metric.higher_is_better else second - first
    differences[np.isclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0)] = 0
    mean, span = compute_fold_mean(differences, row_counts), metric.high - metric.low
    return _clip_interval(_compute_corrected_t(differences, mean, record, metric), -span, span)


def estimate_next_period(folds: np.ndarray, metric: Metric) -> Estimate:
    """Return the latest of the chronological `folds`, with a prediction interval for the next.

    The interval comes from the changes between consecutive periods, so a trend in the scores
    does not shift it. Positive losses change by factors, so they are compared on a log scale.
    """
    values = folds[np.isfinite(folds)]
    if not np.isfinite(folds[-1]) or len(values) < 2:
        return Estimate(float(folds[-1]))
    is_log = not metric.higher_is_better and metric.low == 0 and bool((values > 0).all())
    changes = np.diff(np.log(values) if is_log else values)
    margin = float(stdtrit(len(changes), 1 - ALPHA / 2) * np.sqrt(np.mean(changes**2)))
    latest = float(values[-1])
    if is_log:
        return Estimate(latest, latest * exp(-margin), latest * float(np.exp(margin)))
    return _clip_interval(
        Estimate(latest, latest - margin, latest + margin), metric.low, metric.high
    )


def compute_selection_frequencies(
    scores: np.ndarray, metric: Metric, row_counts: np.ndarray | None = None
) -> np.ndarray:
    """Bootstrap the selection of the best candidate, leaving out one split at a time.

    Weighting a split's scores by the result scores the selection on rows that did not make it.
    This is bootstrap bias-corrected cross-validation (Tsamardinos et al., 2018) over folds.

    Args:
        scores: Test scores of shape (candidates, splits), with at least two splits.
        metric: Their metric.
        row_counts: Rows per split, as for `compute_fold_mean`.

    Returns:
        For each candidate and split, the share of resamples of the other splits that select the
        candidate. Tied candidates share equally, so their order does not reveal the split.
    """
    split_count = scores.shape[1]
    losses = -scores if metric.higher_is_better else scores
    losses = np.where(np.isnan(losses).any(axis=0), 0, losses)  # undefined on that split
    if row_counts is not None:
        losses = losses * row_counts
    rng, frequencies = np.random.default_rng(0), np.empty(scores.shape)
    for index in range(split_count):
        probabilities = (np.arange(split_count) != index) / (split_count - 1)
        totals = losses @ rng.multinomial(split_count, probabilities, _BOOTSTRAP_COUNT).T
        is_best = np.isclose(totals, totals.min(axis=0), rtol=_RELATIVE_TOLERANCE, atol=0)
        frequencies[:, index] = (is_best / is_best.sum(axis=0)).mean(axis=1)
    return frequencies


def compute_fold_mean(folds: np.ndarray, row_counts: np.ndarray | None = None) -> float:
    """Return the mean of the scores in `folds` that are not NaN.

    With `row_counts`, the scores are proportions of that many rows and are pooled, so equal
    counts of correct rows give exactly equal means.
    """
    is_defined = ~np.isnan(folds)
    if not is_defined.any():
        return nan
    if row_counts is None or len(folds) == 1:
        with np.errstate(over="ignore", invalid="ignore"):
            return float(folds[is_defined].mean())
    counts = folds[is_defined] * row_counts[is_defined]
    counts = np.where(np.abs(counts - counts.round()) < 1e-6, counts.round(), counts)
    return float(counts.sum() / row_counts[is_defined].sum())


def compute_tail_margin(predictions: pd.DataFrame, record: DatasetRecord, metric: Metric) -> float:
    """Bound how much unseen extreme targets may worsen a regression score.

    Most samples of a heavy-tailed target lack the rows that dominate its expected loss, so all
    folds underestimate that loss together. The tail of the targets' deviations from their median
    is extrapolated, and charged at the loss per deviation of the most extreme observed rows.

    Args:
        predictions: One algorithm's rows of predictions.parquet for one dataset.
        record: That dataset.
        metric: Its metric.

    Returns:
        A margin in the metric's units: 0 if it does not apply, inf if it is too large to be useful.
    """
    if record.task != "regression" or metric.name not in _TAIL_POWERS or predictions.empty:
        return 0.0
    y, predicted = (predictions[name].astype(float).to_numpy() for name in ("y", "prediction"))
    weight = predictions["weight"].fillna(1).to_numpy() if "weight" in predictions else 1.0
    with np.errstate(all="ignore"):
        by_row = pd.DataFrame(
            {
                "loss": _compute_row_losses(y, predicted, record, metric),
                "deviation": np.abs(y - np.median(y)) ** _TAIL_POWERS[metric.name],
                "variance": (y - np.mean(y)) ** 2,
            }
        ).mul(weight / np.mean(weight), axis=0)
        by_row = by_row.groupby(predictions["row"].to_numpy()).mean()  # over cv.repeats
        by_row = by_row.sort_values("deviation", ascending=False)
        loss, deviation, variance = by_row.to_numpy().T
        excess_deviation = _compute_tail_excess(deviation)
        mean_loss, extreme = loss.mean(), slice(int(sqrt(len(loss))))
        excess_loss = excess_deviation * loss[extreme].sum() / deviation[extreme].sum()
    if not excess_loss > 0:
        return 0.0
    if excess_loss > _MAX_TAIL_LOSS_RATIO * mean_loss:
        return inf
    if metric.name == "rmse":
        return sqrt(mean_loss + excess_loss) - sqrt(mean_loss)
    if metric.name == "r2":
        # Extreme targets raise the variance too, so R² falls only because they are explained
        # less than the observed extremes. Assume the square of that explained share.
        explained = max(1 - loss[extreme].sum() / variance[extreme].sum(), 0)
        total_loss = mean_loss + excess_deviation * (1 - explained**2)
        unexplained = total_loss / (variance.mean() + excess_deviation)
        return max(float(unexplained - mean_loss / variance.mean()), 0.0)
    return float(excess_loss)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjustment of `p_values`. NaN stays NaN and counts as a test."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()


def _compute_corrected_t(
    folds: np.ndarray, mean: float, record: DatasetRecord, metric: Metric
) -> Estimate:
    """Apply Nadeau and Bengio's corrected resampled t to the defined `folds`, around `mean`."""
    values = folds[~np.isnan(folds)]
    with np.errstate(over="ignore", invalid="ignore"):
        variance = float(values.var(ddof=1)) if len(values) > 1 else nan
    if not isfinite(variance):
        return Estimate(mean)
    test_count = sum(split.n_test for split in record.splits)
    # Hyperparameter selection learns from the validation rows too.
    training_count = sum(split.n_train + split.n_valid for split in record.splits)
    degrees_of_freedom = len(values) - 1
    critical_t = float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2))
    margin = critical_t * sqrt(variance * (1 / len(values) + test_count / training_count))
    # Small folds can agree by chance, which understates the variance.
    is_constant_auc = metric.name == "roc_auc" and isclose(variance, 0, abs_tol=1e-24)
    if metric.name in _PROPORTION_METRICS or is_constant_auc:
        row_count = min(test_count, record.n_rows)
        margin = max(margin, _compute_wilson_margin(round(abs(mean) * row_count), row_count))
    if margin == 0:
        return Estimate(mean, mean, mean, float(mean == 0))
    p_value = 2 * float(stdtr(degrees_of_freedom, -critical_t * abs(mean) / margin))
    return Estimate(mean, mean - margin, mean + margin, p_value)


@cache
def _compute_wilson_margin(success_count: int, row_count: int) -> float:
    """Return the distance from the proportion to the farther end of its Wilson interval."""
    from scipy.stats import binomtest  # slow to import

    interval = binomtest(success_count, row_count).proportion_ci(1 - ALPHA, "wilson")
    return max(abs(end - success_count / row_count) for end in interval)


def _compute_row_losses(
    y: np.ndarray, predicted: np.ndarray, record: DatasetRecord, metric: Metric
) -> np.ndarray:
    """Return each row's loss; scikit-learn's metrics expose only the mean."""
    if metric.name == "poisson_deviance":
        predicted = predicted.clip(min=1e-6)
        return 2 * (xlogy(y, y / predicted) - y + predicted)
    if metric.name == "pinball" and record.scoring:
        return (y - predicted) * (record.scoring.level - (y < predicted))
    return np.abs(y - predicted) ** _TAIL_POWERS[metric.name]


def _compute_tail_excess(values: np.ndarray) -> float:
    """Return an upper confidence bound on the population mean minus the mean of `values`.

    `values` is nonnegative and sorted in descending order. A lognormal tail is fitted to the
    largest values at several tail sizes. The smallest bound is used, since a tail that spans a
    jump (as in a zero-inflated target) overstates the scale.
    """
    count, bounds = len(values), []
    critical_z = ndtri(1 - ALPHA / 2 / len(_TAIL_SIZE_FACTORS))
    for factor in _TAIL_SIZE_FACTORS:
        size = min(int(factor * sqrt(count)), count // 2)
        if size < _MIN_TAIL_ROWS or not (cutoff := values[size]) > 0:
            continue
        quantiles = -ndtri((np.arange(size + 1) + 0.625) / (count + 0.25))  # Blom's positions
        cutoff_z = quantiles[size]
        sigma = np.log(values[:size] / cutoff).mean() / (quantiles[:size] - cutoff_z).mean()
        sigma *= 1 + critical_z / sqrt(size)
        tail_mean = cutoff * np.exp(sigma**2 / 2 - sigma * cutoff_z + log_ndtr(sigma - cutoff_z))
        bounds.append(float(tail_mean - values[:size].sum() / count))
    return max(min(bounds, default=0.0), 0.0)


def _widen_interval(estimate: Estimate, tail_margin: float, metric: Metric) -> Estimate:
    if tail_margin == inf:
        return Estimate(estimate.mean, caveat=_UNBOUNDED_CAVEAT)
    fold_margin = estimate.high - estimate.mean
    margin = hypot(fold_margin, tail_margin)
    if margin > _NOTABLE_WIDENING * fold_margin:
        estimate = replace(estimate, caveat=_WIDENED_CAVEAT)
    if metric.higher_is_better:
        return replace(estimate, low=estimate.mean - margin)
    return replace(estimate, high=estimate.mean + margin)


def _clip_interval(estimate: Estimate, low: float, high: float) -> Estimate:
    bounds = np.clip([estimate.low, estimate.high], low, high).tolist()
    return replace(estimate, low=bounds[0], high=bounds[1])
