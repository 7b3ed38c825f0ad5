"""The loop of ask, fit and tell: searches propose tasks, workers run them, and scores go back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from harness.execution.executor import Executor
from harness.search.base import TaskSource
from harness.search.collector import ResultCollector
from harness.search.plan import RejectedDataset, SweepPlan
from harness.search.problem import Problem
from harness.search.progress import ProgressReporter
from harness.storage.cache import FitCache
from harness.training.tasks import TaskResult, WorkerTask

_POLL_INTERVAL_S = 0.5

# A dataset's stages in order. The sources of one stage run together, and all to their end.
type Stages = Iterator[Sequence[TaskSource]]


@dataclass
class _DatasetRun:
    stages: Stages
    sources: list[TaskSource] = field(default_factory=list)  # those that are not exhausted


class Scheduler:
    """Runs the tasks of a sweep.

    Args:
        plan: The sweep's plan.
        executor: Runs the tasks.
        cache: Stores and serves results; None runs every task.
        collector: Receives the trials.
        reporter: Shows the progress.
    """

    def __init__(
        self,
        plan: SweepPlan,
        executor: Executor,
        cache: FitCache | None,
        collector: ResultCollector,
        reporter: ProgressReporter,
    ) -> None:
        self._executor, self._cache = executor, cache
        self._collector, self._reporter = collector, reporter
        # A dataset with a wall-clock limit has the workers to itself.
        self._is_sequential = bool(plan.sweep_config.search.wall_clock_limit_s)
        self._runs: dict[str, _DatasetRun] = {}
        self._running: dict[WorkerTask, TaskSource] = {}
        self._started_count, self._remaining_count = 0, len(plan.dataset_names)
        self._completed_work = 0.0  # of the exhausted sources

    def run(
        self,
        problems: Iterator[Problem | RejectedDataset],
        create_stages: Callable[[Problem], Stages],
    ) -> None:
        """Run the stages of all `problems`. The next is loaded only when a worker is idle."""
        executor = self._executor
        while True:
            while executor.has_capacity and self._submit_next_task():
                pass
            may_start = executor.has_idle_worker and not (self._is_sequential and self._runs)
            if may_start and (problem := next(problems, None)):
                self._start_dataset(problem, create_stages)
                del problem
                continue
            if not self._running:
                self._reporter.on_sweep_end()
                return
            self._reporter.on_progress(*self._estimate_progress())
            if completed := executor.wait_for_result(_POLL_INTERVAL_S):
                task, result = completed
                if self._cache:
                    self._cache.store(task, result)
                self._tell_result(self._running.pop(task), task, result, is_cached=False)

    def _start_dataset(
        self, problem: Problem | RejectedDataset, create_stages: Callable[[Problem], Stages]
    ) -> None:
        self._remaining_count -= 1
        if isinstance(problem, RejectedDataset):
            self._collector.add_rejection(problem)
            self._reporter.on_dataset_rejected(problem)
            return
        self._started_count += 1
        self._reporter.on_dataset_start(problem)
        self._runs[problem.dataset.name] = _DatasetRun(create_stages(problem))
        self._start_next_stage(problem.dataset.name)

    def _start_next_stage(self, dataset: str) -> None:
        run = self._runs[dataset]
        for sources in run.stages:
            run.sources = [source for source in sources if not _is_exhausted(source)]
            if run.sources:
                break
        else:
            del self._runs[dataset]
            self._executor.release_dataset(dataset)
            return
        planned = [(source, task) for source in run.sources for task in source.planned]
        cached = [(source, task, r) for source, task in planned if (r := self._load_cached(task))]
        self._reporter.on_fits_planned(len(planned), len(cached))
        for source, task, result in cached:
            self._tell_result(source, task, result, is_cached=True)

    def _submit_next_task(self) -> bool:
        """Submit the first available task, or serve it from the cache. Return False if none is."""
        for source in (source for run in self._runs.values() for source in run.sources):
            if task := source.ask():
                if result := self._load_cached(task):
                    self._tell_result(source, task, result, is_cached=True)
                else:
                    self._running[task] = source
                    self._executor.submit(source.problem.data, task)
                return True
        return False

    def _load_cached(self, task: WorkerTask) -> TaskResult | None:
        return self._cache.load(task) if self._cache else None

    def _tell_result(
        self, source: TaskSource, task: WorkerTask, result: TaskResult, is_cached: bool
    ) -> None:
        trials, run = source.tell(task, result), self._runs[task.dataset]
        self._collector.add_trials(source.problem, trials)
        self._reporter.on_result(task, result, is_cached, source.notice)
        self._reporter.on_trials(source.problem, trials)
        if _is_exhausted(source):
            self._completed_work += source.progress[1]
            run.sources.remove(source)
            if not run.sources:
                self._reporter.on_stage_end(source.problem)
                self._start_next_stage(task.dataset)

    def _estimate_progress(self) -> tuple[float, float]:
        """Return (completed, total), assuming that each remaining dataset needs the mean work."""
        by_source = [source.progress for run in self._runs.values() for source in run.sources]
        completed, total = (
            self._completed_work + sum(each) for each in zip(*by_source, strict=True)
        )
        return completed, total * (1 + self._remaining_count / self._started_count)


def _is_exhausted(source: TaskSource) -> bool:
    completed, total = source.progress
    return completed >= total
