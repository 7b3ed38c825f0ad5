"""Tune one algorithm on a set of splits: within an equal budget, or by replaying its trials."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf, isnan, sqrt
from statistics import fmean, median_high
from typing import Any

import numpy as np
import pandas as pd

from harness.records import N_ESTIMATORS, HyperparameterConfig
from harness.search.algorithm import Algorithm
from harness.search.base import Batches, BatchSource, Trial, TuningStep
from harness.search.problem import Problem
from harness.search.proposals import Proposal, Proposer
from harness.storage.manifest import SearchStopReason
from harness.training.early_stopping import EarlyStoppingRule, compute_early_stopping_rounds
from harness.training.tasks import TaskResult, TrialTask

MIN_TRIAL_SECONDS = 0.05  # the cost of proposing and recording a trial, however fast its fit
_MAX_REPEATED_PROPOSALS = 30  # consecutive ones; the space is then exhausted
_MAX_CONSECUTIVE_FAILURES = 3
_MAX_CANDIDATES = 30  # whose predictions are kept, for each algorithm
_MIN_IMPROVEMENT = 0.5  # over the incumbent, in standard errors
_MIN_WAIT_FRACTION = 0.15
_FIRST_BATCH_SIZE = 8  # of sampled trials; each later batch is half as large again
_FIRST_RATE_DIVISOR = 4  # each later one is larger by 1
_TOP_EVALUATION_COUNT = 3

# Held-out rows on which configurations are compared: pairs of a split's index and a part's name.
type HeldOutParts = Sequence[tuple[int, str]]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One proposal's finished trials, by the index of their split."""

    proposal: Proposal
    trials: dict[int, Trial]

    @property
    def task(self) -> TrialTask:
        """The task of the first split."""
        task = next(iter(self.trials.values())).task
        assert isinstance(task, TrialTask)
        return task

    @property
    def validation(self) -> HeldOutParts:
        return [(split, "valid") for split in self.trials]

    @property
    def tree_count(self) -> int:
        return median_high(trial.output.best_size for trial in self.trials.values())

    @property
    def seconds(self) -> float:
        """The mean time of its trials."""
        return fmean(trial.result.spent_s for trial in self.trials.values())

    @property
    def is_interrupted(self) -> bool:
        return any(trial.output.stop == "budget" for trial in self.trials.values())

    @property
    def stopping_metric(self) -> str:
        return self.task.early_stopping.metrics[0]

    def compute_loss(self, held_out: HeldOutParts = (), metric_name: str = "") -> float:
        """Return a metric's mean as a loss; by default `stopping_metric`, on `validation`."""
        metric = self.task.scoring.recorded[metric_name or self.stopping_metric]
        return fmean(
            metric.to_loss(self.trials[split].output.get_score(f"{part}_{metric.name}"))
            for split, part in held_out or self.validation
        )

    def is_better(self, other: Evaluation, held_out: HeldOutParts, standard_errors: float) -> bool:
        """Return whether its loss on `held_out` is below that of `other` by `standard_errors`.

        Algorithms with different stopping metrics are compared by the sweep's metric.
        """
        is_shared = self.stopping_metric == other.stopping_metric
        name = self.stopping_metric if is_shared else self.task.scoring.name
        gain = other.compute_loss(held_out, name) - self.compute_loss(held_out, name)
        if not gain > 0:
            return False
        own, others = (
            np.concatenate(
                [
                    each.trials[split].output.block_losses[f"{part}_{name}"]
                    for split, part in held_out
                ]
            )
            for each in (self, other)
        )
        is_defined = np.isfinite(own) & np.isfinite(others)
        gains = others[is_defined] - own[is_defined]
        return len(gains) < 2 or bool(gain > standard_errors * gains.std(ddof=1) / sqrt(len(gains)))


class AlgorithmTuner:
    """Creates and records the trials of one algorithm.

    Args:
        problem: The dataset.
        algorithm: The algorithm.
        splits: The indexes of the splits that share its configurations.
        row_count: The number of training rows on which configurations are explored.

    Attributes:
        explored: The evaluations of the proposer's proposals.
        candidates: The best evaluations that cover all `splits` with all their rows, in order.
        spent_s: The total time of its trials.
        trial_count: The number of evaluations, including the failed ones.
        has_failed: Whether several consecutive evaluations have failed.
        stop_reason: Why a time-limited search stopped it early; empty if it did not.
        is_time_limited: Whether such a search had too little time to tune it.
    """

    def __init__(
        self, problem: Problem, algorithm: Algorithm, splits: Sequence[int], row_count: int
    ) -> None:
        self.problem, self.algorithm, self.splits = problem, algorithm, splits
        unused = set() if problem.data.categorical else set(algorithm.space.categorical_params)
        if problem.data.n_classes < 3:  # one tree already serves both classes
            unused.add("multi_strategy")
        space = algorithm.space.exclude(unused)
        self.proposer = Proposer(space, row_count, (problem.sweep_config.seed + splits[0]) % 2**31)
        self.explored: list[Evaluation] = []
        self.candidates: list[Evaluation] = []
        self.spent_s, self.trial_count, self.has_failed = 0.0, 0, False
        self.stop_reason: SearchStopReason = ""
        self.is_time_limited = False
        self._incumbent: Evaluation | None = None
        self._proposed: set[HyperparameterConfig] = set()
        self._failure_count = 0

    @property
    def best_explored(self) -> Evaluation | None:
        return min(self.explored, key=Evaluation.compute_loss, default=None)

    @property
    def failure_notice(self) -> str:
        return (
            f"{self.algorithm.name} failed in {_MAX_CONSECUTIVE_FAILURES} consecutive trials, so "
            "its search ends early."
        )

    def propose_defaults(self) -> Proposal:
        """Return the library's default configuration."""
        return Proposal(self.algorithm.grid[0].values, "defaults")

    def propose_structure(self) -> Proposal | None:
        """Return the proposer's next new configuration; None if the space is exhausted."""
        proposals = (self.proposer.ask() for _ in range(_MAX_REPEATED_PROPOSALS))
        return next(filter(self.register_proposal, proposals), None)

    def register_proposal(self, proposal: Proposal) -> bool:
        """Remember `proposal`, and return whether it is new."""
        config = HyperparameterConfig.from_values(self.algorithm.name, proposal.values)
        is_new = config not in self._proposed
        self._proposed.add(config)
        return is_new

    def create_tasks(
        self,
        proposal: Proposal,
        splits: Sequence[int],
        time_limit_s: float,
        max_training_rows: int | None = None,
    ) -> list[TrialTask]:
        """Return a task for `proposal` on each of `splits`, with the limits of `TrialTask`."""
        problem, algorithm, best = self.problem, self.algorithm, self.best_explored
        config, tasks = HyperparameterConfig.from_values(algorithm.name, proposal.values), []
        for split in splits:
            may_prune = best and proposal.origin in ("start", "sampled")
            target = best.compute_loss([(split, "valid")]) if best and may_prune else None
            rule = _create_trial_rule(
                problem, algorithm, config, proposal.origin, target_loss=target
            )
            tasks.append(
                problem.create_trial_task(
                    algorithm, config, split, rule, time_limit_s, max_training_rows
                )
            )
        return tasks

    def record_results(
        self, proposal: Proposal, tasks: list[TrialTask], results: list[TaskResult]
    ) -> list[Trial]:
        """Record the `results` of the `tasks` of `proposal`, and return their trials."""
        self.spent_s += sum(max(result.spent_s, MIN_TRIAL_SECONDS) for result in results)
        if self.trial_count and any(result.is_out_of_budget for result in results):
            return []
        is_finished = all(result.status == "ok" for result in results)
        is_candidate = (
            is_finished and len(tasks) == len(self.splits) and not tasks[0].max_training_rows
        )

        def build_trials(leads: bool) -> dict[int, Trial]:
            spent_s, rows = self.spent_s / len(self.splits), tasks[0].max_training_rows
            step = TuningStep(self.trial_count, proposal.origin, spent_s, leads, rows)
            return {
                task.split: Trial(task, result, (task.split, step.trial), is_candidate, step)
                for task, result in zip(tasks, results, strict=True)
            }

        evaluation = Evaluation(proposal, build_trials(leads=False))
        if is_candidate and self._should_replace(
            evaluation, self._incumbent, evaluation.validation
        ):
            evaluation = self._incumbent = Evaluation(proposal, build_trials(leads=True))
        self.trial_count += 1
        self._failure_count = 0 if is_finished else self._failure_count + 1
        self.has_failed |= self._failure_count >= _MAX_CONSECUTIVE_FAILURES
        if proposal.origin in ("start", "sampled"):
            loss = evaluation.compute_loss() if is_finished else inf
            has_converged = is_finished and not evaluation.is_interrupted
            self.proposer.tell(proposal, loss, evaluation.tree_count if has_converged else None)
            if is_finished:
                self.explored = _keep_best([*self.explored, evaluation])
        if is_candidate:
            self.candidates = _keep_best([*self.candidates, evaluation])
        return list(evaluation.trials.values())

    def select_candidate(self, held_out: HeldOutParts) -> Evaluation:
        """Return the incumbent that results from comparing the candidates on `held_out`."""
        incumbent = self.candidates[0]
        for candidate in self.candidates[1:]:
            if self._should_replace(candidate, incumbent, held_out):
                incumbent = candidate
        return incumbent

    def _should_replace(
        self, candidate: Evaluation, incumbent: Evaluation | None, held_out: HeldOutParts
    ) -> bool:
        """Among many trials on few rows some win by chance, so the gain must exceed its noise."""
        if incumbent is None:
            return True
        is_default = incumbent.proposal.origin == "defaults"
        margin = self.algorithm.spec.defaults_margin if is_default else _MIN_IMPROVEMENT
        return candidate.is_better(incumbent, held_out, margin)


def create_budget_search(
    problem: Problem, algorithm: Algorithm, splits: Sequence[int]
) -> BatchSource[list[AlgorithmTuner]]:
    """Return the search that spends `search.budget_s` or `search.trials` on each of `splits`."""
    row_count = len(problem.dataset.splits[splits[-1]].train)
    tuner = AlgorithmTuner(problem, algorithm, splits, row_count)
    return BatchSource(problem, partial(_run_budget_search, tuner), total_work=len(splits))


def _run_budget_search(
    tuner: AlgorithmTuner, source: BatchSource[Any]
) -> Batches[list[AlgorithmTuner]]:
    search, split_count = tuner.problem.sweep_config.search, len(tuner.splits)
    budget_s, max_trials = search.budget_s or inf, search.trials or inf
    for proposal in _iter_proposals(tuner):
        # A benchmark reports the defaults, so they run to their end, and outside the budget.
        is_outside_budget = search.kind == "benchmark" and proposal.origin == "defaults"
        remaining_s = inf if is_outside_budget else budget_s - tuner.spent_s / split_count
        tasks = tuner.create_tasks(proposal, tuner.splits, remaining_s)
        results = yield tasks
        source.trials += tuner.record_results(proposal, tasks, results)
        if is_outside_budget:
            budget_s += tuner.spent_s / split_count
        # A remainder that is too short for one more trial counts as spent.
        spent_s = tuner.spent_s / split_count + MIN_TRIAL_SECONDS / 2
        source.fraction = max(tuner.trial_count / max_trials, spent_s / budget_s)
        if tuner.has_failed:
            source.notice = tuner.failure_notice
        is_interrupted = any(result.fit_output.stop == "budget" for result in results)
        if source.fraction >= 1 or is_interrupted or tuner.has_failed:
            break
    return [tuner]


def _iter_proposals(tuner: AlgorithmTuner) -> Iterator[Proposal]:
    """Alternate between exploring structures at a high learning rate, and lowering the rate."""
    yield tuner.propose_defaults()
    while tuner.proposer.has_portfolio and (proposal := tuner.propose_structure()):
        yield proposal
    refined: list[Evaluation] = []
    for step in count():
        # A high rate ranks structures only roughly, so each of the best gets a low rate in turn.
        if top := sorted(tuner.explored, key=Evaluation.compute_loss)[:_TOP_EVALUATION_COUNT]:
            evaluation = next((c for c in top if c not in refined), top[0])
            refined.append(evaluation)
            divisor = tuner.proposer.limit_rate_divisor(
                _FIRST_RATE_DIVISOR + step, evaluation.tree_count
            )
            if tuner.register_proposal(
                proposal := tuner.proposer.refine(evaluation.proposal, divisor)
            ):
                yield proposal
        for _ in range(round(_FIRST_BATCH_SIZE * 1.5**step)):
            if not (proposal := tuner.propose_structure()):
                return
            yield proposal


def create_replay(
    problem: Problem, algorithm: Algorithm, cells: pd.DataFrame
) -> BatchSource[list[AlgorithmTuner]]:
    """Return the search that repeats the stored trials in `cells`, each as far as it ran."""
    is_own = (cells["dataset"] == problem.dataset.name) & (cells["algorithm"] == algorithm.name)
    split_indexes = {(s.repeat, s.fold): index for index, s in enumerate(problem.dataset.splits)}
    steps = {}
    for row in cells[is_own].to_dict("records"):
        config = HyperparameterConfig.from_columns(row)
        last_round = row[N_ESTIMATORS] if row["stop"] in ("budget", "pruned") else None
        rule = _create_trial_rule(
            problem, algorithm, config, row["origin"], last_round=last_round or None
        )
        time_limit_s = 0 if (row["status"], row["stop"]) == ("timeout", "budget") else inf
        rows = None if isnan(row["train_rows"]) else int(row["train_rows"])
        split = split_indexes[row["repeat"], row["fold"]]
        task = problem.create_trial_task(algorithm, config, split, rule, time_limit_s, rows)
        steps[task] = TuningStep(*(row[name] for name in TuningStep._fields))

    def replay_trials(source: BatchSource[Any]) -> Batches[list[AlgorithmTuner]]:
        results = yield list(steps)
        for (task, step), result in zip(steps.items(), results, strict=True):
            source.trials.append(Trial(task, result, (task.split, step.trial), False, step))
        return []

    return BatchSource(problem, replay_trials, total_work=1)


def _create_trial_rule(
    problem: Problem, algorithm: Algorithm, config: HyperparameterConfig, origin: str, **limits: Any
) -> EarlyStoppingRule:
    """The library's defaults include its number of trees, so that trial does not stop early."""
    rounds = None if origin == "defaults" else compute_early_stopping_rounds(config.learning_rate)
    metrics = problem.list_stopping_metrics(algorithm, algorithm.grid[0])
    return EarlyStoppingRule(metrics, rounds, _MIN_WAIT_FRACTION, **limits)


def _keep_best(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Drop the worst but the first if there are too many, since each holds its predictions."""
    if len(evaluations) > _MAX_CANDIDATES:
        evaluations.remove(max(evaluations[1:], key=Evaluation.compute_loss))
    return evaluations
