"""Select a classifier's calibration temperature and decision threshold on validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from harness.models.adapters.base import Adapter
from harness.models.estimator_spec import EstimatorSpec
from harness.models.output_transform import DEFAULT_RULE, DecisionRule
from harness.models.pipeline import EncodedRows, fit_pipeline
from harness.records import Split, TrainingData
from harness.training.metrics import CUSTOM, Scoring
from harness.training.scoring import WeightedTargets

_TEMPERATURE_BOUNDS = (1e-7, 1e2)
_MAX_CALIBRATION_VALUES = 50_000  # rows × classes; one parameter needs no more
_CUSTOM_CANDIDATES = 13  # thresholds for which a custom metric is called, in each of two passes


class Decision(NamedTuple):
    """How a refitted classifier decides.

    Attributes:
        rule: The default rule. It has a threshold only if the scores were taken at one.
        auto_threshold: The value of `threshold=auto`; None unless there are two classes.
    """

    rule: DecisionRule = DEFAULT_RULE
    auto_threshold: float | None = None


class ValidationSummary(Struct, frozen=True):
    """What one fold contributes to a `Decision`.

    Attributes:
        temperature: The temperature selected on its rows.
        positive_probabilities: For two classes, the calibrated probabilities, as float32.
    """

    temperature: float
    positive_probabilities: bytes


@dataclass(frozen=True)
class RuleSelector:
    """Selects the decision rule for predictions of one fold's validation rows.

    Attributes:
        scoring: Says whether there is a threshold, and what it optimizes.
        targets: The validation rows' targets.
        calibrates: Whether the estimator's scores need temperature scaling.
    """

    scoring: Scoring
    targets: WeightedTargets
    calibrates: bool

    @property
    def is_active(self) -> bool:
        """Whether any rule but the default can result."""
        return self.calibrates or self.scoring.selects_threshold

    def select(self, prediction: np.ndarray) -> DecisionRule:
        """Return the rule for the uncalibrated `prediction`; the default for a diverged model."""
        if not (self.is_active and np.isfinite(prediction).all()):
            return DEFAULT_RULE
        rule = DecisionRule(fit_temperature(self.targets, prediction) if self.calibrates else 1.0)
        if not self.scoring.selects_threshold:
            return rule
        positive = self.scoring.positive
        probability = rule.calibrate(prediction)[:, positive]
        threshold = select_best_threshold(self.scoring, self.targets, probability)
        return DecisionRule(rule.temperature, threshold, positive)

    def summarize(self, rule: DecisionRule, calibrated: np.ndarray) -> ValidationSummary:
        """Return the summary of the prediction that `rule` has `calibrated`."""
        if not is_binary(self.scoring, calibrated.shape[-1]):
            return ValidationSummary(rule.temperature, b"")
        probability = calibrated[:, self.scoring.positive].astype(np.float32)
        return ValidationSummary(rule.temperature, probability.tobytes())


def is_binary(scoring: Scoring, class_count: int) -> bool:
    """Return whether a dataset with this `scoring` and `class_count` can have a threshold."""
    return scoring.task == "classification" and class_count == 2 and scoring.positive is not None


def needs_calibration(adapter: Adapter, estimator_spec: EstimatorSpec, data: TrainingData) -> bool:
    """Return whether the estimator classifies `data` with scores that are not probabilities."""
    return data.task == "classification" and adapter.needs_calibration(estimator_spec.params)


def get_selection_rows(split: Split) -> np.ndarray:
    """Return the indexes of the validation rows, or of the training rows if `split` has none."""
    return split.valid if len(split.valid) else split.train


def cross_fit_decision(
    adapter: Adapter,
    estimator_spec: EstimatorSpec,
    n_estimators: int,
    data: TrainingData,
    scoring: Scoring,
) -> Decision:
    """Fit one configuration on each split, and select its decision rule on the validation rows.

    A threshold selected for other hyperparameters would not suit this configuration's refit.

    Args:
        adapter: The interface to the estimator's library.
        estimator_spec: The estimator.
        n_estimators: Its number of trees.
        data: The dataset, with its splits.
        scoring: The dataset's scoring.

    Returns:
        The decision. Nothing is fitted where there is nothing to select.
    """
    calibrates = needs_calibration(adapter, estimator_spec, data)
    if not (calibrates or is_binary(scoring, data.n_classes)):
        return Decision()
    summaries = []
    for split in data.splits:
        training = EncodedRows.from_data(data, split.train, adapter.capabilities.inputs)
        pipeline, _ = fit_pipeline(adapter, estimator_spec, training, [n_estimators])
        rows = get_selection_rows(split)
        selector = RuleSelector(
            scoring, WeightedTargets(data.y, data.weight).take(rows), calibrates
        )
        prediction = pipeline.predict(data.X[rows], data.texts)
        rule = selector.select(prediction)
        summaries.append(selector.summarize(rule, rule.calibrate(prediction)))
    refit = None
    if is_binary(scoring, data.n_classes):
        refit = predict_training_rows(adapter, estimator_spec, n_estimators, data)
    return combine_summaries(summaries, data, scoring, refit)


def predict_training_rows(
    adapter: Adapter, estimator_spec: EstimatorSpec, n_estimators: int, data: TrainingData
) -> np.ndarray:
    """Fit `n_estimators` trees on all rows of `data`; return their uncalibrated predictions."""
    rows = EncodedRows.from_data(data, np.arange(len(data.y)), adapter.capabilities.inputs)
    pipeline, _ = fit_pipeline(adapter, estimator_spec, rows, [n_estimators])
    return pipeline.predict(data.X, data.texts)


def combine_summaries(
    summaries: Sequence[ValidationSummary],
    data: TrainingData,
    scoring: Scoring,
    refit: np.ndarray | None = None,
) -> Decision:
    """Return the decision for one configuration's `summaries`, one for each split of `data`.

    The temperature is the folds' geometric mean, and the threshold is selected on all their rows.
    `refit`, the result of `predict_training_rows`, adapts the threshold to the refitted model.
    """
    temperature = float(f"{geometric_mean(summary.temperature for summary in summaries):.4g}")
    if not is_binary(scoring, data.n_classes):
        return Decision(DecisionRule(temperature))
    rows = np.concatenate([get_selection_rows(split) for split in data.splits])
    pooled = b"".join(summary.positive_probabilities for summary in summaries)
    probability = np.frombuffer(pooled, np.float32).astype(np.float64)
    targets = WeightedTargets(data.y, data.weight).take(rows)
    threshold = shorten_threshold(select_best_threshold(scoring, targets, probability), probability)
    if refit is not None:
        refit_probability = DecisionRule(temperature).calibrate(refit)[:, scoring.positive]
        is_positive = data.y == scoring.positive
        threshold = transfer_threshold(
            threshold, is_positive[rows], probability, is_positive, refit_probability
        )
    default_threshold = threshold if scoring.selects_threshold else None
    return Decision(DecisionRule(temperature, default_threshold, scoring.positive), threshold)


def transfer_threshold(
    threshold: float,
    valid_is_positive: np.ndarray,
    valid_probability: np.ndarray,
    train_is_positive: np.ndarray,
    train_probability: np.ndarray,
) -> float:
    """Return the nearest threshold that keeps the validation rows' error rates after a refit.

    More training rows can shift a model's probabilities, most of all for a rare class. A model errs
    less on its training rows than on new ones. So if its false positive or false negative rate
    there exceeds that of the validation rows by a standard error, `threshold` must move.

    Args:
        threshold: The threshold selected on the validation rows.
        valid_is_positive: Whether each validation row is positive.
        valid_probability: Its probability from its fold's model.
        train_is_positive: Whether each row of the table is positive.
        train_probability: Its probability from the model that was fitted on all rows.

    Returns:
        `threshold` itself if it keeps both rates, or if no threshold does.
    """
    distinct = np.unique(train_probability)
    candidates = np.r_[threshold, (distinct[1:] + distinct[:-1]) / 2]
    tp, fp, fn, tn = compute_confusion(valid_is_positive, valid_probability, None, candidates[:1])
    train_tp, _, train_fn, _ = compute_confusion(
        train_is_positive, train_probability, None, candidates
    )
    # Rows that tie for the lowest flagged probability do not count, or none might remain flagged.
    lowest_flagged = np.append(distinct, np.inf)[distinct.searchsorted(candidates)]
    _, train_fp, _, train_tn = compute_confusion(
        train_is_positive, train_probability, None, np.nextafter(lowest_flagged, np.inf)
    )
    is_feasible = (train_fp <= (train_fp + train_tn) * _bound_error_rate(fp[0], tn[0])) & (
        train_fn <= (train_fn + train_tp) * _bound_error_rate(fn[0], tp[0])
    )
    if is_feasible[0] or not is_feasible.any():
        return threshold
    nearest = candidates[is_feasible][np.abs(candidates[is_feasible] - threshold).argmin()]
    return shorten_threshold(float(nearest), train_probability)


def _bound_error_rate(error_count: float, correct_count: float) -> float:
    """Return the rate plus one standard error, with at least that of a single error."""
    if not (row_count := error_count + correct_count):
        return 1
    return (error_count + sqrt(max(error_count, 1) * correct_count / row_count)) / row_count


def fit_temperature(targets: WeightedTargets, scores: np.ndarray) -> float:
    """Return the temperature that minimizes the log loss of `scores` (rows × classes).

    The targets are smoothed as in Platt scaling, so that separable rows give a finite result.
    """
    from scipy.optimize import brentq

    step = slice(None, None, scores.size // _MAX_CALIBRATION_VALUES + 1)
    (y, weight), scores = targets.take(step), scores[step]
    with np.errstate(divide="ignore"):
        logits = np.log(scores / scores.max(axis=1, keepdims=True))
    is_possible = np.isfinite(logits)  # a class that training lacked has probability 0
    logits = np.where(is_possible, logits, 0)
    smoothing = 2 / (len(y) + 2)
    target_logits = (1 - smoothing) * logits[np.arange(len(y)), y]
    target_logits += smoothing * logits.sum(axis=1) / is_possible.sum(axis=1)
    weight = np.ones(len(y)) if weight is None else weight

    def compute_slope(log_temperature: float) -> float:
        """The derivative of the loss by 1 / temperature, which falls as the temperature rises."""
        odds = np.exp(logits / np.exp(log_temperature)) * is_possible
        return weight @ ((odds * logits).sum(axis=1) / odds.sum(axis=1) - target_logits)

    low, high = np.log(_TEMPERATURE_BOUNDS)
    if compute_slope(high) >= 0:  # the scores are no better than chance
        return _TEMPERATURE_BOUNDS[1]
    if compute_slope(low) <= 0:
        return _TEMPERATURE_BOUNDS[0]
    return float(np.exp(brentq(compute_slope, low, high, xtol=1e-4)))


def get_threshold_objective(scoring: Scoring) -> str:
    """Return what a threshold optimizes: "cost", the metric if it scores classes, or else "f1"."""
    if scoring.costs:
        return "cost"
    return scoring.name if scoring.selects_threshold or scoring.metric.uses_labels else "f1"


def select_best_threshold(
    scoring: Scoring, targets: WeightedTargets, probability: np.ndarray
) -> float:
    """Select the threshold that is best for `get_threshold_objective(scoring)`.

    Args:
        scoring: The dataset's scoring, with its positive class.
        targets: The class indexes and weights of the validation rows.
        probability: Their probabilities of the positive class.

    Returns:
        A midpoint between two probabilities, or 0.5. Of equally good ones, the nearest to 0.5.
    """
    distinct = np.unique(probability)
    above_all = max((distinct[-1] + 1) / 2, np.nextafter(distinct[-1], 1))
    candidates = np.unique(np.r_[0, 0.5, above_all, (distinct[1:] + distinct[:-1]) / 2])
    objective = get_threshold_objective(scoring)
    if objective == CUSTOM:
        scores = _search_custom_metric(scoring, targets, probability, candidates)
    else:
        is_positive = targets.y == scoring.positive
        confusion = compute_confusion(is_positive, probability, targets.weight, candidates)
        scores = score_confusion(objective, confusion, scoring.costs)
        scores = -scores if objective == "cost" else scores
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    best = candidates[np.isclose(scores, scores.max(), rtol=1e-12, atol=0)]
    return float(best[np.abs(best - 0.5).argmin()])


def compute_confusion(
    is_positive: np.ndarray,
    probability: np.ndarray,
    weight: np.ndarray | None,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return the weighted counts (TP, FP, FN, TN), each with a value for each of `thresholds`."""
    order = np.argsort(probability)
    rows_below = probability[order].searchsorted(thresholds)
    weight = np.ones(len(order)) if weight is None else weight
    positives = np.append(0, (weight * is_positive)[order].cumsum())
    negatives = np.append(0, (weight * ~is_positive)[order].cumsum())
    fn, tn = positives[rows_below], negatives[rows_below]
    return np.array([positives[-1] - fn, negatives[-1] - tn, fn, tn])


def score_confusion(
    objective: str, confusion: np.ndarray, costs: tuple[float, float] | None = None
) -> np.ndarray:
    """Return `objective` for the counts in `confusion`: a metric, or the mean of the `costs`."""
    tp, fp, fn, tn = confusion
    with np.errstate(invalid="ignore"):
        if objective == "cost":
            assert costs
            return (costs[0] * fp + costs[1] * fn) / (tp + fp + fn + tn)
        if objective == "accuracy":
            return (tp + tn) / (tp + fp + fn + tn)
        if objective == "balanced_accuracy":
            return (tp / (tp + fn) + tn / (tn + fp)) / 2
        return 2 * tp / (2 * tp + fp + fn)


def _search_custom_metric(
    scoring: Scoring, targets: WeightedTargets, probability: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return the score of each candidate on a coarse grid and around its best; NaN elsewhere."""
    from harness.training.scorers import compute_custom_score

    scores = np.full(len(candidates), np.nan)
    columns = [probability, 1 - probability]
    probabilities = np.column_stack(columns if scoring.positive == 0 else columns[::-1])

    def score_candidates(indexes: np.ndarray) -> None:
        for index in indexes[np.isnan(scores[indexes])]:
            rule = DecisionRule(threshold=candidates[index], positive=scoring.positive)
            classes = rule.predict_classes(probabilities)
            score = compute_custom_score(scoring, *targets, probabilities, classes)
            scores[index] = -scoring.metric.to_loss(score)

    # Denser towards both ends, where a rare class has its threshold.
    fractions = (1 - np.cos(np.linspace(0, np.pi, _CUSTOM_CANDIDATES))) / 2
    coarse = np.unique(
        np.r_[fractions * (len(candidates) - 1), candidates.searchsorted(0.5)].astype(int)
    )
    score_candidates(coarse)
    best = int(scores[coarse].argmax())
    low, high = coarse[max(best - 1, 0)], coarse[min(best + 1, len(coarse) - 1)]
    score_candidates(np.unique(np.linspace(low, high, _CUSTOM_CANDIDATES).astype(int)))
    return scores


def shorten_threshold(threshold: float, probability: np.ndarray) -> float:
    """Round `threshold` to the fewest digits, from 3, that flag the same rows of `probability`."""
    count = np.count_nonzero(probability >= threshold)
    rounded = (float(f"{threshold:.{digits}g}") for digits in range(3, 18))
    return next(value for value in rounded if np.count_nonzero(probability >= value) == count)
