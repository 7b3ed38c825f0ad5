"""Compute the metrics, for many stages of one model at once. An undefined score is NaN.

The standard metrics are vectorized over stages, because scikit-learn's input validation would cost
more than a small fit. The optional ones call scikit-learn, which is imported only then.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.models.output_transform import DEFAULT_RULE, DecisionRule
from harness.training.metrics import CUSTOM, Scoring

_EPSILON = np.finfo(np.float64).eps
_MIN_POISSON_MEAN = 1e-6  # the deviance of a prediction of 0 is infinite
_MAX_BASELINE_CLASSES = 10  # the most frequent classes are tried as constant predictions
_BASELINE_QUANTILES = np.linspace(0, 1, 41)  # tried as constant predictions for a custom metric


class WeightedTargets(NamedTuple):
    """The targets of some rows, and their weights if they have any."""

    y: np.ndarray
    weight: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> WeightedTargets:
        """Return the subset at the indexes `rows`."""
        return WeightedTargets(self.y[rows], None if self.weight is None else self.weight[rows])

    def average(self, values: np.ndarray) -> np.ndarray:
        """Return each stage's weighted mean of `values` (stages × rows).

        A contiguous array is summed in the same order whatever the number of stages.
        """
        if self.weight is None:
            return np.ascontiguousarray(values).mean(axis=1)
        return np.ascontiguousarray(values * self.weight).sum(axis=1) / self.weight.sum()


def score_stages(
    scoring: Scoring,
    targets: WeightedTargets,
    stages: np.ndarray,
    names: Collection[str] = (),
    rules: Sequence[DecisionRule] = (),
) -> dict[str, np.ndarray]:
    """Score several predictions of the same rows.

    Args:
        scoring: The dataset's scoring.
        targets: The true targets.
        stages: Values (stages × rows), or calibrated probabilities (stages × rows × classes).
        names: The metrics to compute; by default all that `scoring` records.
        rules: The rule that gives each stage's classes; by default the most probable class.

    Returns:
        A score for each stage, by metric name.
    """
    names = names or scoring.recorded
    if not len(targets.y):
        return {name: np.full(len(stages), np.nan) for name in names}
    scores_type = _RegressionScores if scoring.task == "regression" else _ClassificationScores
    scores = scores_type(scoring, targets, stages, rules or [DEFAULT_RULE] * len(stages))
    with np.errstate(all="ignore"):  # a diverged model overflows
        return {
            name: np.where(np.isnan(scores.mse), np.nan, getattr(scores, name)) for name in names
        }


def compute_baseline_scores(
    scoring: Scoring, train: WeightedTargets, test: WeightedTargets, n_classes: int
) -> dict[str, float | None]:
    """Score, for each recorded metric, the constant prediction that is best for that metric.

    Args:
        scoring: The dataset's scoring.
        train: The rows on which the constant is selected.
        test: The rows on which it is scored.
        n_classes: The number of classes; 0 for regression.

    Returns:
        The test score by metric name; None where it is undefined.
    """
    constants = list_baseline_constants(scoring, train, n_classes)

    def score_constants(targets: WeightedTargets) -> list[dict[str, np.ndarray]]:
        shape = (1, len(targets.y), *constants[0].shape)
        return [score_stages(scoring, targets, np.broadcast_to(c, shape)) for c in constants]

    test_scores = score_constants(test)
    train_scores = score_constants(train) if len(constants) > 1 else test_scores
    baseline = {}
    for name, metric in scoring.recorded.items():
        best = np.argmin([metric.to_loss(scores[name][0]) for scores in train_scores])
        score = float(test_scores[best][name][0])
        baseline[name] = None if np.isnan(score) else score
    return baseline


def list_baseline_constants(
    scoring: Scoring, train: WeightedTargets, n_classes: int
) -> list[np.ndarray]:
    """Return constant predictions that include the best one for each recorded metric."""
    y, weight = train
    if scoring.task == "classification":
        totals = np.bincount(y, weight, n_classes)
        labels = []
        if scoring.name in ("f1", CUSTOM):
            labels = np.argsort(-totals, kind="stable")[:_MAX_BASELINE_CLASSES].tolist()
            labels += [] if scoring.positive is None else [scoring.positive]
        return [totals / totals.sum(), *(np.eye(1, n_classes, k)[0] for k in dict.fromkeys(labels))]
    levels = {"pinball": [scoring.level], CUSTOM: _BASELINE_QUANTILES.tolist()}
    quantiles = [0.5, *levels.get(scoring.name, [])]
    constants = [
        np.average(y, weights=weight),
        *np.quantile(y, quantiles, weights=weight, method="inverted_cdf"),
    ]
    if scoring.name in ("rmsle", CUSTOM) and y.min() >= 0:
        constants.append(np.expm1(np.average(np.log1p(y), weights=weight)))
    return [np.asarray(constant) for constant in constants]


def compute_cumulative_gains(
    is_positive: np.ndarray, score: np.ndarray, weight: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative fractions of all rows and of positives, by descending `score`.

    Rows with equal scores form one step. `weight` may be None.
    """
    weight = np.ones(len(score)) if weight is None else weight
    _, rank = np.unique(-score, return_inverse=True)
    rows = np.append(0, np.bincount(rank, weight).cumsum())
    positives = np.append(0, np.bincount(rank, weight * is_positive).cumsum())
    return rows / rows[-1], positives / positives[-1]


@dataclass
class _Scores:
    """Each metric is a property of a subclass, under its name, with a value for each stage."""

    scoring: Scoring
    targets: WeightedTargets
    stages: np.ndarray
    rules: Sequence[DecisionRule]

    @cached_property
    def mse(self) -> np.ndarray:
        raise NotImplementedError

    @property
    def custom(self) -> np.ndarray:
        from harness.training.scorers import compute_custom_score

        return self._map_stages(
            lambda stage, classes: compute_custom_score(self.scoring, *self.targets, stage, classes)
        )

    def _map_stages(self, score: Callable[..., float]) -> np.ndarray:
        """Call `score(stage, predicted classes)` for each stage that is finite."""
        scores = np.full(len(self.stages), np.nan)
        for index in np.flatnonzero(np.isfinite(self.mse)).tolist():
            stage = self.stages[index]
            classes = self.rules[index].predict_classes(stage) if stage.ndim == 2 else None
            scores[index] = score(stage, classes)
        return scores


class _RegressionScores(_Scores):
    @cached_property
    def _errors(self) -> np.ndarray:
        return self.stages - self.targets.y

    @cached_property
    def mse(self) -> np.ndarray:
        return self.targets.average(self._errors * self._errors)

    @property
    def rmse(self) -> np.ndarray:
        return np.sqrt(self.mse)

    @property
    def mae(self) -> np.ndarray:
        return self.targets.average(np.abs(self._errors))

    @property
    def r2(self) -> np.ndarray:
        y = self.targets.y[np.newaxis]
        variance = self.targets.average((y - self.targets.average(y)) ** 2)
        return 1 - self.mse / (variance if np.ptp(y) > 0 else np.nan)

    @property
    def rmsle(self) -> np.ndarray:
        from sklearn.metrics import root_mean_squared_log_error

        return self._apply_metric(root_mean_squared_log_error, minimum=0)

    @property
    def poisson_deviance(self) -> np.ndarray:
        from sklearn.metrics import mean_poisson_deviance

        return self._apply_metric(mean_poisson_deviance, minimum=_MIN_POISSON_MEAN)

    @property
    def pinball(self) -> np.ndarray:
        from sklearn.metrics import mean_pinball_loss

        return self._apply_metric(mean_pinball_loss, alpha=self.scoring.level)

    def _apply_metric(
        self, metric: Callable[..., float], minimum: float = -np.inf, **options: float
    ) -> np.ndarray:
        y, weight = self.targets
        return self._map_stages(
            lambda stage, _: metric(y, stage.clip(min=minimum), sample_weight=weight, **options)
        )


class _ClassificationScores(_Scores):
    @cached_property
    def _class_masks(self) -> list[np.ndarray]:
        return [self.targets.y == label for label in range(self.stages.shape[2])]

    @cached_property
    def _correct_by_class(self) -> list[tuple[np.ndarray, float]]:
        """For each class that has rows: the correct rows at each stage, and the class's size."""
        classes = map(DecisionRule.predict_classes, self.rules, self.stages, strict=True)
        is_correct = np.array([predicted == self.targets.y for predicted in classes])
        if (weight := self.targets.weight) is not None:
            class_weights = [w for mask in self._class_masks if (w := weight * mask).any()]
            return [((is_correct * w).sum(axis=1), w.sum()) for w in class_weights]
        return [
            (np.bitwise_count(np.packbits(is_correct & mask, axis=1)).sum(axis=1), int(mask.sum()))
            for mask in self._class_masks
            if mask.any()
        ]

    @cached_property
    def mse(self) -> np.ndarray:
        masks = self._class_masks
        if len(masks) == 2:
            return self.targets.average((self.stages[:, :, 1] - masks[1]) ** 2)
        return self.targets.average(((self.stages - np.column_stack(masks)) ** 2).sum(axis=2))

    @property
    def accuracy(self) -> np.ndarray:
        correct, sizes = zip(*self._correct_by_class, strict=True)
        return np.sum(correct, axis=0) / sum(sizes)

    @property
    def balanced_accuracy(self) -> np.ndarray:
        recalls = [correct / size for correct, size in self._correct_by_class]
        return sum(recalls, np.zeros(1)) / len(recalls)

    @property
    def log_loss(self) -> np.ndarray:
        stage_count, row_count, class_count = self.stages.shape
        true_entries = np.arange(0, row_count * class_count, class_count) + self.targets.y
        true_probabilities = self.stages.reshape(stage_count, -1).take(true_entries, axis=1)
        return -self.targets.average(np.log(true_probabilities.clip(_EPSILON, 1 - _EPSILON)))

    @property
    def roc_auc(self) -> np.ndarray:
        """One class against the rest, averaged over the classes; undefined if one has no rows."""
        masks = self._class_masks
        if not all(mask.any() for mask in masks):
            return np.full(len(self.stages), np.nan)
        areas = [self._compute_auc(k) for k in ([1] if len(masks) == 2 else range(len(masks)))]
        return sum(areas, np.zeros(1)) / len(areas)

    @property
    def average_precision(self) -> np.ndarray:
        from sklearn.metrics import average_precision_score

        positive, masks = self.scoring.positive, self._class_masks
        labels = range(len(masks)) if positive is None else [positive]
        if not all(masks[label].any() for label in labels):
            return np.full(len(self.stages), np.nan)
        return self._map_stages(
            lambda stage, _: np.mean(
                [
                    average_precision_score(
                        masks[k], stage[:, k], sample_weight=self.targets.weight
                    )
                    for k in labels
                ]
            )
        )

    @property
    def f1(self) -> np.ndarray:
        from sklearn.metrics import f1_score

        y, weight = self.targets
        labels = None if self.scoring.positive is None else [self.scoring.positive]
        return self._map_stages(
            lambda _, classes: f1_score(
                y, classes, labels=labels, average="macro", sample_weight=weight, zero_division=0
            )
        )

    @property
    def lift(self) -> np.ndarray:
        positive, level = self.scoring.positive, self.scoring.level
        assert positive is not None
        mask, weight = self._class_masks[positive], self.targets.weight
        return self._map_stages(
            lambda stage, _: (
                np.interp(level, *compute_cumulative_gains(mask, stage[:, positive], weight))
                / level
            )
        )

    def _compute_auc(self, label: int) -> np.ndarray:
        mask, weight = self._class_masks[label], self.targets.weight
        if weight is None:
            return _compute_unweighted_auc(mask, self.stages[:, :, label])
        from sklearn.metrics import roc_auc_score

        return self._map_stages(
            lambda stage, _: roc_auc_score(mask, stage[:, label], sample_weight=weight)
        )


def _compute_unweighted_auc(is_positive: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each stage's fraction of correctly ordered (positive, negative) pairs; ties are ½."""
    # Probabilities sort as their bits do, and leave the lowest bit free for the label.
    keys = probabilities.clip(0, 1).view(np.int64) << 1
    keys |= is_positive
    keys.sort(axis=1)
    positive_count, row_count = np.count_nonzero(is_positive), len(is_positive)
    ordered_or_tied = (keys & 1) @ np.arange(row_count) - positive_count * (positive_count - 1) // 2
    pair_count = positive_count * (row_count - positive_count)
    return (ordered_or_tied - _count_tied_pairs(keys) / 2) / pair_count


def _count_tied_pairs(keys: np.ndarray) -> np.ndarray:
    """In sorted `keys`, a tie is a run of negatives, then a run that differs only in the label."""
    changed_bits = np.full(keys.shape, -1)
    np.bitwise_xor(keys[:, 1:], keys[:, :-1], out=changed_bits[:, 1:])
    label_changes = np.flatnonzero(changed_bits == 1)
    run_starts = np.flatnonzero(np.append(changed_bits != 0, True))
    run = run_starts.searchsorted(label_changes)
    pairs = (label_changes - run_starts[run - 1]) * (run_starts[run + 1] - label_changes)
    return np.bincount(label_changes // keys.shape[1], pairs, len(keys))
