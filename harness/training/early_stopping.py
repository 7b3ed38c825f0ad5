"""Early stopping: end a fit once more trees no longer improve its validation scores."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from math import ceil, inf
from time import perf_counter
from typing import Literal

import numpy as np
from msgspec import Struct

from harness.models.monitor import get_active_time
from harness.models.output_transform import DEFAULT_RULE
from harness.training.decision import RuleSelector
from harness.training.scoring import score_stages

# The values of the `stop` column: the loss rose, or reached a plateau; the fit reached max_trees;
# boosting ended by itself; a trial could no longer win, or exhausted its time budget.
StopReason = Literal["turned", "levelled", "cap", "ended", "pruned", "budget"]
# Returns the validation predictions for each of some ascending tree counts.
ValidationPredictor = Callable[[Sequence[int]], Iterable[np.ndarray]]

_MIN_STOPPING_ROUNDS = 10
_STOPPING_ROUNDS_AT_RATE_1 = 3
_STOPPING_ROUNDS_WITHOUT_RATE = 50
_MIN_RELATIVE_IMPROVEMENT = 1e-4  # of the first score; on separable classes the loss never rises
_MAX_REMAINING_IMPROVEMENT = 2.5  # as a multiple of the gain from the last doubling of the rounds


class EarlyStoppingRule(Struct, frozen=True):
    """When to stop a fit.

    Attributes:
        metrics: The monitored metrics. The first selects the best round.
        early_stopping_rounds: Stop after this many rounds in which no metric improved. With None,
            the fit continues to its last round, which is then the selected one.
        min_wait_fraction: Also wait for at least this fraction of the rounds so far.
        target_loss: Prune the fit once the first metric, as a loss, cannot reach this value.
        last_round: The round at which a replayed trial was interrupted.
    """

    metrics: tuple[str, ...]
    early_stopping_rounds: int | None
    min_wait_fraction: float = 0.2
    target_loss: float | None = None
    last_round: int | None = None


def compute_early_stopping_rounds(learning_rate: float | None) -> int:
    """Return the rounds to wait for an improvement: in inverse proportion to `learning_rate`."""
    if learning_rate is None:
        return _STOPPING_ROUNDS_WITHOUT_RATE
    return max(_MIN_STOPPING_ROUNDS, ceil(_STOPPING_ROUNDS_AT_RATE_1 / learning_rate))


class EarlyStopper:
    """Tracks one fit's validation scores, checkpoint by checkpoint.

    Args:
        rule: When to stop.
        selector: Holds the validation targets, and selects the rule at which they are scored.
        X: The encoded validation rows.
        time_limit_s: The active time after which the fit is interrupted.
        is_staged: Whether the first rounds of the fit are a valid model by themselves.

    Attributes:
        rounds: The checkpoints observed so far.
        losses: For each of those, a loss for each monitored metric.
        best_prediction: The calibrated validation prediction at the best round.
        best_rule: The decision rule at the best round.
        is_interrupted: Whether the time limit or `rule.last_round` has interrupted the fit.
    """

    def __init__(
        self,
        rule: EarlyStoppingRule,
        selector: RuleSelector,
        X: np.ndarray,
        time_limit_s: float = inf,
        is_staged: bool = True,
    ) -> None:
        self.rule, self.X, self.targets, self.is_staged = rule, X, selector.targets, is_staged
        self.metrics = [selector.scoring.recorded[name] for name in rule.metrics]
        self.is_interruptible = time_limit_s < inf or rule.last_round is not None
        self.is_interrupted = False
        self.rounds: list[int] = []
        self.losses: list[tuple[float, ...]] = []
        self.best_prediction, self.best_rule = np.empty(0), DEFAULT_RULE
        self._selector = selector
        self._best_index = 0
        self._lowest_losses = [inf] * len(rule.metrics)
        self._last_improved_round = 0
        self._deadline = get_active_time() + time_limit_s
        self._earliest_wall_deadline = perf_counter() + time_limit_s

    @property
    def best_round(self) -> int:
        return self.rounds[self._best_index]

    @property
    def best_loss(self) -> float:
        return self.losses[self._best_index][0]

    @property
    def remaining_s(self) -> float:
        return self._deadline - get_active_time()

    def should_interrupt(self, round_count: int) -> bool:
        """Return whether to interrupt the fit at `round_count`. It is cheap to call every round."""
        is_timed_out = perf_counter() > self._earliest_wall_deadline and self.remaining_s <= 0
        self.is_interrupted |= is_timed_out or round_count == self.rule.last_round
        return self.is_interrupted

    def should_stop_early(self, round_count: int) -> bool:
        """Return whether the wait for an improvement is over at `round_count`."""
        rule, waited = self.rule, round_count - self._last_improved_round
        return waited >= max(
            rule.early_stopping_rounds or inf, rule.min_wait_fraction * round_count
        )

    def should_prune(self) -> bool:
        """Return whether the fit cannot reach `rule.target_loss`.

        Each doubling of the rounds gains less than the last, which bounds the remaining gain.
        """
        target, min_rounds = self.rule.target_loss, self.rule.early_stopping_rounds or inf
        if target is None or not self.rounds or self.rounds[-1] < min_rounds:
            return False
        halfway = bisect_right(self.rounds, self.rounds[-1] // 2)
        gain = min(self.losses[:halfway], default=(inf,))[0] - self.best_loss
        return self.best_loss - _MAX_REMAINING_IMPROVEMENT * gain > target

    def observe(self, round_count: int, prediction: np.ndarray) -> None:
        """Score the uncalibrated validation `prediction` of the model at `round_count`."""
        decision_rule = self._selector.select(prediction)
        prediction = decision_rule.calibrate(prediction)
        scores = score_stages(
            self._selector.scoring,
            self.targets,
            prediction[np.newaxis],
            self.rule.metrics,
            [decision_rule],
        )
        losses = tuple(metric.to_loss(float(scores[metric.name][0])) for metric in self.metrics)
        selects_last_round = self.rule.early_stopping_rounds is None
        if selects_last_round or not self.losses or losses < self.losses[self._best_index]:
            self._best_index = len(self.rounds)
            self.best_prediction, self.best_rule = prediction.copy(), decision_rule
        self.rounds.append(round_count)
        self.losses.append(losses)
        for index, (loss, first) in enumerate(zip(losses, self.losses[0], strict=True)):
            tolerance = _MIN_RELATIVE_IMPROVEMENT * abs(first) if first < inf else 0
            if loss < self._lowest_losses[index] - tolerance:
                self._lowest_losses[index], self._last_improved_round = loss, round_count

    def get_stop_reason(self, max_rounds: int) -> StopReason:
        """Return why a fit of at most `max_rounds` ended at the last observed checkpoint."""
        last = self.rounds[-1]
        if self.is_interrupted and last < max_rounds:
            return "budget"
        if not self.should_stop_early(last) and self.should_prune():
            return "pruned"
        if self.best_round < last and (last < max_rounds or self.should_stop_early(last)):
            return "turned"
        if self.should_stop_early(last):
            return "levelled"
        return "cap" if last >= max_rounds else "ended"
