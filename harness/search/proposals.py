"""Propose configurations: first a portfolio, then samples from Optuna's TPE.

Proposals depend on scores and never on times, so the same config gives the same trials.
"""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import log2
from typing import Any, Literal

from harness.records import LEARNING_RATE
from harness.search.space import Role, SearchSpace

type Origin = Literal["defaults", "start", "sampled", "lower rate", "all folds"]

_EXPLORATION_RATE = 0.2
_TARGET_TREE_COUNT = 100  # with far fewer trees, structures rank differently than at a low rate
_MAX_EXPECTED_TREES = 4000  # at a lowered rate
_RANDOM_TRIAL_COUNT = 6  # including the portfolio, before TPE starts


@dataclass(frozen=True)
class Proposal:
    """The `values` of a configuration to try, and what proposed it."""

    values: dict[str, Any]
    origin: Origin


class Proposer:
    """Proposes tree structures at a high learning rate, where fits are cheap.

    Args:
        space: The hyperparameters to tune.
        row_count: The number of training rows of a trial.
        seed: The sampler's seed.
    """

    def __init__(self, space: SearchSpace, row_count: int, seed: int) -> None:
        self._rate_range, self._seed = space.scheduled_rate, seed
        self._space = space.exclude({LEARNING_RATE} if self._rate_range else set())
        self._portfolio = deque(_build_portfolio(self._space, row_count))
        self._rate: dict[str, float] = {}
        if self._rate_range:
            self._rate = {LEARNING_RATE: self._rate_range.round_to_range(_EXPLORATION_RATE)}
        self._is_rate_settled = not (self._rate and self._portfolio)
        self._sampler: _Sampler | None = None  # a short search never pays for importing Optuna
        self._unreported: list[tuple[dict[str, Any], float]] = []

    @property
    def has_portfolio(self) -> bool:
        """Whether `ask` has portfolio configurations left."""
        return bool(self._portfolio)

    def ask(self) -> Proposal:
        """Return the next proposal. Several may be asked for before any is told."""
        if self._portfolio:
            return Proposal(self._portfolio.popleft() | self._rate, "start")
        self._sampler = self._sampler or _Sampler(self._space, self._seed)
        for structure, loss in self._unreported:
            self._sampler.tell(structure, loss)
        self._unreported.clear()
        return Proposal(self._sampler.ask() | self._rate, "sampled")

    def tell(self, proposal: Proposal, loss: float, tree_count: int | None) -> None:
        """Record a `proposal`'s validation `loss`, and its best `tree_count` if it converged."""
        structure = {k: v for k, v in proposal.values.items() if k not in self._rate}
        tree_count = _TARGET_TREE_COUNT if tree_count is None else tree_count
        needs_lower_rate = not self._is_rate_settled and tree_count < _TARGET_TREE_COUNT / 2
        self._is_rate_settled = True
        if needs_lower_rate and self._rate_range:
            rate = self._rate[LEARNING_RATE] * max(tree_count, 15) / _TARGET_TREE_COUNT
            self._rate = {LEARNING_RATE: self._rate_range.round_to_range(rate)}
            self._portfolio.appendleft(structure)
        else:
            self._unreported.append((structure, loss))

    def limit_rate_divisor(self, divisor: float, tree_count: int) -> float:
        """Return `divisor`, or less if a fit of `tree_count` trees would then grow too large."""
        return min(divisor, max(_MAX_EXPECTED_TREES / tree_count, 2)) if self._rate_range else 1

    def refine(self, proposal: Proposal, divisor: float, row_ratio: float = 1) -> Proposal:
        """Return `proposal` with its rate divided by `divisor`, for `row_ratio` times the rows.

        The best number of trees is proportional to 1 / rate, as `+sweep=tradeoff` shows.
        """
        values = proposal.values.copy()
        if self._rate_range:
            values[LEARNING_RATE] = self._rate_range.round_to_range(values[LEARNING_RATE] / divisor)
        for name, bounds in self._space.ranges.items():  # as the portfolio grows with the rows
            if bounds.role == "leaves":
                values[name] = bounds.round_to_range(values[name] * row_ratio**0.5)
            elif bounds.role == "depth":
                values[name] = bounds.round_to_range(values[name] + log2(row_ratio) / 2)
        return Proposal(values, "lower rate" if divisor > 1 else "all folds")


def _build_portfolio(space: SearchSpace, row_count: int) -> list[dict[str, Any]]:
    """Return a few very different tree structures, the most promising first."""
    if not any(bounds.role for bounds in space.ranges.values()):
        return []
    leaves = row_count**0.5 / 2.5
    structures: list[dict[Role, float]] = [
        {"leaves": leaves, "leaf_rows": 4, "l2": 10, "row_share": 0.9, "column_share": 0.6},
        {"leaves": leaves / 2, "leaf_rows": 3, "l2": 3, "row_share": 0.9, "column_share": 0.6},
        {"leaves": leaves / 6, "leaf_rows": 3, "l2": 3, "row_share": 0.9, "column_share": 0.5},
        {"leaves": leaves * 2, "leaf_rows": 4, "l2": 1, "row_share": 1, "column_share": 0.4},
        {"leaves": leaves, "leaf_rows": 20, "l2": 0.3, "row_share": 0.8, "column_share": 0.25},
        {"leaves": leaves / 6, "leaf_rows": 2, "l2": 1, "row_share": 1, "column_share": 0.8},
    ]
    configs = []
    for index, by_role in enumerate(structures):
        by_role |= {"depth": log2(by_role["leaves"]) + 1, "bins": 767}
        values: dict[str, Any] = {}
        for name, bounds in space.ranges.items():
            fallback = bounds.middle if bounds.default is None else bounds.default
            value = by_role.get(bounds.role, fallback) if bounds.role else fallback
            values[name] = bounds.round_to_range(value)
        for name, choices in space.choices.items():  # the index counts through the combinations
            index, choice = divmod(index, len(choices))
            values[name] = choices[choice]
        configs.append(values)
    return configs


class _Sampler:
    """Optuna's TPE sampler over a space. A choice is drawn by index, since it may be any value."""

    def __init__(self, space: SearchSpace, seed: int) -> None:
        import optuna  # only here, so that a grid does not wait for it
        from optuna.distributions import (
            CategoricalDistribution,
            FloatDistribution,
            IntDistribution,
        )

        self._space = space
        self._distributions: dict[str, Any] = {
            name: IntDistribution(int(bounds.low), int(bounds.high), log=bounds.log)
            if bounds.is_whole
            else FloatDistribution(bounds.low, bounds.high, log=bounds.log)
            for name, bounds in space.ranges.items()
        }
        for name, choices in space.choices.items():
            self._distributions[name] = CategoricalDistribution(range(len(choices)))
        with _silence_optuna():
            sampler = optuna.samplers.TPESampler(
                seed=seed, multivariate=True, n_startup_trials=_RANDOM_TRIAL_COUNT
            )
            self._study = optuna.create_study(sampler=sampler)

    def ask(self) -> dict[str, Any]:
        """Return a sampled configuration, rounded to readable values."""
        from optuna.trial import TrialState

        with _silence_optuna():
            trial = self._study.ask(self._distributions)
            self._study.tell(trial, state=TrialState.FAIL)  # `tell` reports the rounded values
        ranges, choices = self._space.ranges.items(), self._space.choices.items()
        values = {name: bounds.round_to_range(trial.params[name]) for name, bounds in ranges}
        return values | {name: options[trial.params[name]] for name, options in choices}

    def tell(self, values: dict[str, Any], loss: float) -> None:
        """Record the `loss` of `values`, whether or not `ask` returned them."""
        indexes = {
            name: options.index(values[name]) for name, options in self._space.choices.items()
        }
        with _silence_optuna():
            self._study.enqueue_trial(values | indexes)
            self._study.tell(self._study.ask(self._distributions), loss)


@contextmanager
def _silence_optuna() -> Iterator[None]:
    """Restore the verbosity afterwards, since the caller may use Optuna too."""
    from optuna import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
