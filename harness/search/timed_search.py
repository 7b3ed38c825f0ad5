"""Tune all algorithms on one dataset within a wall-clock limit.

The search first explores structures on a cheap sample of the data, and stops the algorithms that
are clearly behind. It then fits the best structures on all folds, at the lowest learning rate that
the remaining time allows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, sqrt
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from harness.search.algorithm import Algorithm
from harness.search.base import Batches, BatchSource
from harness.search.problem import Problem
from harness.search.proposals import Proposal
from harness.search.tuning import MIN_TRIAL_SECONDS, AlgorithmTuner, Evaluation
from harness.storage.files import read_checksummed, write_checksummed
from harness.training.tasks import TrialTask

# The time kept for the ensemble, feature importance, the report and MLflow.
_RESERVED_S, _RESERVED_FRACTION, _RESERVED_S_PER_TRIAL = 2.5, 0.04, 0.002
_WORKER_EFFICIENCY = 0.85  # the part of a worker's wall time that counts as a trial's own
_MAX_OVERRUN_FRACTION = 0.05  # of the limit, if the first fit on all folds has no time left
_MAX_CLOCK_DRIFT = 0.1  # of the limit; a resumed search that lags more stops replaying its clock

_EXPLORATION_FRACTION = 0.4  # of the time left when the search starts
_TIME_SLICE_FRACTION = 0.025  # of the limit: an algorithm's first trial, and one round
_MIN_EXPLORATION_VALID_ROWS = 1200  # in all; a smaller table is explored on more splits
_SAMPLE_CELLS_PER_SECOND, _MIN_SAMPLE_ROWS = 6000, 5000
_MAX_EXPLORED, _MIN_EXPLORED = 40, 5  # configurations of one algorithm
_LEADER_WEIGHT = 3  # its share of the exploration time, relative to each other algorithm's
_STOPPING_STANDARD_ERRORS = 2

_MAX_REFINED = 16
_MAX_RATE_DIVISOR, _MIN_RATE_DIVISOR = 6, 0.4
_REFINEMENT_FRACTION = 0.3  # of the remaining time, for one configuration on all folds
_MAX_REFINEMENT_FRACTION = 0.6
_ROW_COST_EXPONENT = 1.4  # more rows also take more and larger trees


class RecordedClock:
    """A dataset's wall clock. Its readings are stored, so that a resumed search repeats them.

    The search then makes the same decisions, and the cache serves the fits that it had finished.

    Args:
        limit_s: The time limit.
        worker_count: The number of workers.
        start_time: The value of `time.monotonic` at which the time began.
        path: The file of the readings.

    Attributes:
        worker_count: The number of workers at the latest reading.
    """

    def __init__(self, limit_s: float, worker_count: int, start_time: float, path: Path) -> None:
        self.limit_s, self.worker_count = limit_s, worker_count
        self._real_worker_count, self._path = worker_count, path
        self._real_start_time = self._start_time = start_time
        self._readings = msgspec.json.decode(
            read_checksummed(path) or b"[]", type=list[tuple[float, int]]
        )
        self._read_count = 0

    def read_remaining_s(self, trial_count: int = 0) -> float:
        """Return the time left to fit, after the reserve for reporting `trial_count` trials."""
        now, readings = monotonic(), self._readings
        if self._read_count < len(readings):
            elapsed_s = readings[self._read_count][0]
            if now - self._real_start_time > elapsed_s + _MAX_CLOCK_DRIFT * self.limit_s:
                del readings[self._read_count :]
                self._start_time = self._real_start_time
            else:
                self._start_time = now - elapsed_s
        if self._read_count == len(readings):
            readings.append((now - self._start_time, self._real_worker_count))
            write_checksummed(self._path, msgspec.json.encode(readings), durable=False)
        elapsed_s, self.worker_count = readings[self._read_count]
        self._read_count += 1
        reserved_s = _RESERVED_S + _RESERVED_FRACTION * self.limit_s
        return self.limit_s - reserved_s - _RESERVED_S_PER_TRIAL * trial_count - elapsed_s


@dataclass(frozen=True)
class _Job:
    tuner: AlgorithmTuner
    proposal: Proposal
    tasks: list[TrialTask]


def create_timed_search(
    problem: Problem, algorithms: Iterable[Algorithm], clock: RecordedClock
) -> BatchSource[list[AlgorithmTuner]]:
    """Return the search of all `algorithms` on `problem` that ends when `clock` runs out."""
    return BatchSource(
        problem, lambda source: _TimedSearch(source, algorithms, clock).run(), total_work=1
    )


class _TimedSearch:
    def __init__(
        self, source: BatchSource[Any], algorithms: Iterable[Algorithm], clock: RecordedClock
    ) -> None:
        self._source, self._clock, self._trial_count = source, clock, 0
        self._remaining_s = clock.read_remaining_s()
        problem = source.problem
        splits, data = problem.dataset.splits, problem.data
        self._all_splits = range(len(splits))
        self._row_count = len(splits[-1].train)
        worker_seconds = clock.limit_s * clock.worker_count
        row_cost = data.X.shape[1] * sqrt(max(data.n_classes / 2, 1))
        affordable_rows = _SAMPLE_CELLS_PER_SECOND * worker_seconds / row_cost
        # The last splits, which under cv.time have the most training rows. On a wide table, even
        # the binning of several would exceed a trial's time.
        split_count = min(
            ceil(_MIN_EXPLORATION_VALID_ROWS / len(splits[-1].valid)),
            max(int(2 * affordable_rows / self._row_count), 1),
        )
        uses_all_splits = split_count >= max(len(splits) - 1, 2)
        self._sample_splits = self._all_splits[0 if uses_all_splits else -split_count :]
        sample_rows = max(int(affordable_rows), _MIN_SAMPLE_ROWS)
        self._sample_rows = sample_rows if 2 * sample_rows < self._row_count else None
        self._explores_all_data = self._sample_splits == self._all_splits and not self._sample_rows
        self._tuners = [
            AlgorithmTuner(
                problem, algorithm, self._all_splits, self._sample_rows or self._row_count
            )
            for algorithm in algorithms
        ]
        # Under a short limit, start-up leaves less than a full slice for each first trial.
        exploration_s = _EXPLORATION_FRACTION * self._remaining_s * clock.worker_count
        self._time_slice_s = max(
            min(_TIME_SLICE_FRACTION * worker_seconds, exploration_s / len(self._tuners)),
            2 * MIN_TRIAL_SECONDS,
        )

    def run(self) -> Batches[list[AlgorithmTuner]]:
        yield from self._explore_structures()
        yield from self._refine_structures()
        for tuner in self._tuners:
            if tuner.explored and not (tuner.candidates or tuner.stop_reason):
                tuner.stop_reason = "slow"
        return self._tuners

    def _run_jobs(self, jobs: Sequence[_Job]) -> Batches[None]:
        tasks = [task for job in jobs for task in job.tasks]
        results = iter((yield tasks))
        for job in jobs:
            own_results = list(islice(results, len(job.tasks)))
            self._source.trials += job.tuner.record_results(job.proposal, job.tasks, own_results)
            if job.tuner.has_failed:
                self._source.notice = job.tuner.failure_notice
        self._trial_count += len(tasks)
        self._remaining_s = self._clock.read_remaining_s(self._trial_count)
        self._source.fraction = 1 - self._remaining_s / self._clock.limit_s

    # Exploration

    def _explore_structures(self) -> Batches[None]:
        end_s = (1 - _EXPLORATION_FRACTION) * max(self._remaining_s, 0)
        jobs = [self._create_exploration(t, self._time_slice_s) for t in self._tuners]
        if self._explores_all_data:
            defaults = (
                self._create_exploration(t, self._time_slice_s, t.propose_defaults())
                for t in self._tuners
            )
            jobs = [*defaults, *jobs]
        while batch := [job for job in jobs if job]:
            yield from self._run_jobs(batch)
            self._stop_trailing_algorithms()
            jobs = list(self._plan_round(self._remaining_s - end_s))
        for tuner in self._tuners:
            tuner.is_time_limited = self._remaining_s <= end_s and tuner.trial_count < _MIN_EXPLORED

    def _create_exploration(
        self, tuner: AlgorithmTuner, seconds: float, proposal: Proposal | None = None
    ) -> _Job | None:
        if not (proposal := proposal or tuner.propose_structure()):
            return None
        limit_s = _round_seconds(seconds / len(self._sample_splits))
        tasks = tuner.create_tasks(proposal, self._sample_splits, limit_s, self._sample_rows)
        return _Job(tuner, proposal, tasks)

    def _plan_round(self, available_s: float) -> Iterable[_Job]:
        """Fill about one time slice, always with the algorithm that has had the least time."""
        if available_s <= 0:
            return
        leader = self._find_leader()
        spent = {t: t.spent_s for t in self._tuners if not (t.stop_reason or t.has_failed)}
        counts = {tuner: tuner.trial_count for tuner in spent}
        worker_count, planned_s, task_count = self._clock.worker_count, 0.0, 0
        while spent and (planned_s < self._time_slice_s or task_count < worker_count):
            tuner = min(spent, key=lambda t: spent[t] / (_LEADER_WEIGHT if t is leader else 1))
            job = None
            if counts[tuner] < _MAX_EXPLORED:
                slice_s = self._time_slice_s * (_LEADER_WEIGHT if tuner is leader else 1)
                max_trial_s = min(slice_s, available_s * len(self._sample_splits))
                job = self._create_exploration(tuner, max(max_trial_s, self._time_slice_s))
            if job is None:
                del spent[tuner]
                continue
            expected_s = tuner.spent_s / max(tuner.trial_count, 1)
            spent[tuner] += expected_s
            counts[tuner] += 1
            planned_s, task_count = planned_s + expected_s, task_count + len(job.tasks)
            yield job

    def _find_leader(self) -> AlgorithmTuner | None:
        leader, leading = None, None
        for tuner in self._tuners:
            if (own := tuner.best_explored) and (
                leading is None or own.is_better(leading, own.validation, 0)
            ):
                leader, leading = tuner, own
        return leader

    def _stop_trailing_algorithms(self) -> None:
        leader = self._find_leader()
        if not (leader and (best := leader.best_explored)):
            return
        for tuner in self._tuners:
            if tuner is leader or tuner.stop_reason or not (own := tuner.best_explored):
                continue
            has_min_exploration = (
                tuner.trial_count >= _MIN_EXPLORED or tuner.spent_s > 2 * self._time_slice_s
            )
            if own.is_interrupted and not best.is_interrupted:
                tuner.stop_reason = "slow"
            elif (has_min_exploration or own.is_interrupted) and best.is_better(
                own, best.validation, _STOPPING_STANDARD_ERRORS
            ):
                tuner.stop_reason = "slow" if own.is_interrupted else "behind"

    # Refinement

    def _refine_structures(self) -> Batches[None]:
        queue, refined_count = self._rank_structures(), 0
        while queue and refined_count < _MAX_REFINED:
            # On a holdout, one configuration would leave the other workers idle.
            job_count = max(self._clock.worker_count // len(self._all_splits), 1)
            jobs: list[_Job] = []
            while queue and len(jobs) < job_count:
                is_required = not (jobs or any(tuner.candidates for tuner in self._tuners))
                if job := self._create_refinement(*queue.pop(0), job_count, is_required):
                    jobs.append(job)
            if jobs:
                refined_count += len(jobs)
                yield from self._run_jobs(jobs)

    def _rank_structures(self) -> list[tuple[AlgorithmTuner, Evaluation]]:
        """The leader's best two, each other algorithm's best, and then the rest in turn."""
        leader, ranked = self._find_leader(), []
        for tuner in self._tuners:
            evaluations = sorted(tuner.explored, key=Evaluation.compute_loss)
            if tuner.stop_reason:  # one fit on all folds gives it a score, if that is cheap
                evaluations = [] if tuner.candidates else evaluations[:1]
            for rank, evaluation in enumerate(evaluations):
                priority = (
                    rank if tuner is leader else 3 * rank + (3.5 if tuner.stop_reason else 1.5)
                )
                loss = evaluation.compute_loss(metric_name=tuner.problem.scoring.name)
                ranked.append((priority, loss, tuner, evaluation))
        return [item[2:] for item in sorted(ranked, key=lambda item: item[:2])]

    def _create_refinement(
        self, tuner: AlgorithmTuner, explored: Evaluation, job_count: int, is_required: bool
    ) -> _Job | None:
        """Return the job for `explored` on all folds; None if it does not fit the time."""
        wave_count = ceil(job_count * len(self._all_splits) / self._clock.worker_count)
        available_s = max(self._remaining_s, 0) * _WORKER_EFFICIENCY / wave_count
        row_ratio = self._row_count / (self._sample_rows or self._row_count)
        cost_s = explored.seconds * row_ratio**_ROW_COST_EXPONENT + MIN_TRIAL_SECONDS
        if explored.is_interrupted:
            cost_s *= 2
        if tuner.stop_reason:
            divisor, max_cost_s = 1.0, min(available_s, self._time_slice_s / len(self._all_splits))
        else:
            # Few configurations fit if each is expensive, so the first gets most of the time.
            is_expensive = self._sample_rows or explored.is_interrupted
            fraction = _MAX_REFINEMENT_FRACTION if is_expensive else _REFINEMENT_FRACTION
            min_divisor = _MIN_RATE_DIVISOR if is_required else 1
            divisor = min(max(fraction * available_s / cost_s, min_divisor), _MAX_RATE_DIVISOR)
            divisor = tuner.proposer.limit_rate_divisor(divisor, explored.tree_count)
            max_cost_s = _MAX_REFINEMENT_FRACTION * available_s * 1.01
        proposal = tuner.proposer.refine(explored.proposal, divisor, row_ratio)
        is_repeated = not tuner.register_proposal(proposal) and self._explores_all_data
        if is_repeated or (cost_s * divisor > max_cost_s and not is_required):
            return None
        if not tuner.candidates and tuner.algorithm.space.scheduled_rate:
            tuner.is_time_limited |= divisor < 1.5
        overrun_s = _MAX_OVERRUN_FRACTION * self._clock.limit_s / wave_count if is_required else 0
        min_limit_s = self._time_slice_s / len(self._all_splits)
        limit_s = _round_seconds(max(available_s, overrun_s, min_limit_s))
        return _Job(tuner, proposal, tuner.create_tasks(proposal, self._all_splits, limit_s))


def _round_seconds(seconds: float) -> float:
    return float(f"{seconds:.3g}")
