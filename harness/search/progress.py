"""Show a running sweep in the terminal, and pass its finished rows on for tracking."""

from collections import Counter, defaultdict
from collections.abc import Callable
from math import inf
from statistics import fmean
from time import monotonic

from harness.config.schema import SearchSpec
from harness.errors import RunError
from harness.formatting import redact_credentials
from harness.search.base import Trial
from harness.search.collector import ResultCollector
from harness.search.plan import RejectedDataset, SweepPlan
from harness.search.problem import Problem
from harness.storage.results import SweepResults
from harness.terminal import Terminal
from harness.training.tasks import TaskResult, TrialTask, WorkerTask

# Receives the rows completed since the last call, and the completed fraction of the sweep.
type ProgressCallback = Callable[[SweepResults, float], None]

_CALLBACK_INTERVAL_S = 3.0  # each call has a fixed cost, however few its rows


class ProgressReporter:
    """Receives the scheduler's events.

    Args:
        plan: The sweep's plan.
        collector: Holds the completed rows.
        terminal: Where to print.
        callback: Called every few seconds while fits run, and once more on `close`.
    """

    def __init__(
        self,
        plan: SweepPlan,
        collector: ResultCollector,
        terminal: Terminal,
        callback: ProgressCallback | None = None,
    ) -> None:
        self._plan, self._collector = plan, collector
        self._terminal, self._callback = terminal, callback
        self._bar = terminal.create_progress_bar()
        self._warned_keys: set[object] = set()
        # The incumbents' validation scores, by dataset, algorithm and split.
        self._incumbents: dict[str, dict[str, dict[int, float]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self._trial_counts: dict[str, Counter[bool]] = defaultdict(Counter)  # by `is_cached`
        self._fraction, self._sent_count, self._sent_time = 0.0, 0, -inf

    def on_dataset_start(self, problem: Problem) -> None:
        """Print the preparation of `problem`."""
        terminal, config, scoring = self._terminal, self._plan.sweep_config, problem.scoring
        for notice in self._plan.notices:
            self._warn_once(notice, notice)
        if config.search.kind == "tune" and not self._plan.stored:
            self._warn_once(SearchSpec, _describe_budget(config.search))
        terminal.print_line(
            f"{problem.dataset.name}, ranked by {scoring.path or scoring.name}", "bold"
        )
        for event in sorted(problem.events, key=lambda event: event.kind == "warning"):
            (terminal.warn if event.kind == "warning" else terminal.print_line)(
                f"  {event.message}"
            )

    def on_fits_planned(self, planned_count: int, cached_count: int) -> None:
        """Print how many fits are known in advance, and how many of them are cached."""
        if planned_count:
            self._terminal.print_line(
                f"Fits: {planned_count:,} in all, {cached_count:,} cached, "
                f"{planned_count - cached_count:,} to run."
            )

    def on_dataset_rejected(self, rejected: RejectedDataset) -> None:
        """Print why the dataset was `rejected`."""
        self._terminal.warn(redact_credentials(f"{rejected.dataset} is left out. {rejected.error}"))

    def on_result(self, task: WorkerTask, result: TaskResult, is_cached: bool, notice: str) -> None:
        """Print a failed `result` and its search's `notice`, or raise RunError under fail_fast."""
        if isinstance(task, TrialTask):
            self._trial_counts[task.dataset][is_cached] += 1
        if result.status != "ok" and not result.is_out_of_budget:
            verb = "timed out" if result.status == "timeout" else "failed"
            message = f"{task.describe()} {verb}. {result.error}"
            self._warn_once((task.algorithm, result.error), message)
            if self._plan.sweep_config.fail_fast:
                raise RunError("Stopped by fail_fast. The finished fits are kept.")
        if notice:
            self._warn_once(notice, notice)

    def on_trials(self, problem: Problem, trials: list[Trial]) -> None:
        """In tuning, show the best algorithm among those with an incumbent in every fold."""
        metric, incumbents = problem.scoring.metric, self._incumbents[problem.dataset.name]
        for trial in trials:
            if not (trial.tuning and trial.tuning.leads and trial.result.status == "ok"):
                continue
            score = trial.output.get_score(f"valid_{metric.name}")
            incumbents[trial.task.algorithm][trial.task.split] = score
            means = {
                name: fmean(scores.values())
                for name, scores in incumbents.items()
                if len(scores) == len(problem.dataset.splits)
            }
            if means:
                best = min(means, key=lambda name: metric.to_loss(means[name]))
                self._bar.set_status(
                    f"Best so far: {best}, validation {metric.label} {means[best]:.4g}"
                )

    def on_stage_end(self, problem: Problem) -> None:
        """In tuning, print how many trials of `problem` came from the cache."""
        if counts := self._trial_counts.pop(problem.dataset.name, None):
            self._terminal.print_line(
                f"Fits on {problem.dataset.name}: {counts.total():,} in all, {counts[True]:,} "
                f"cached, {counts[False]:,} run."
            )

    def on_progress(self, completed: float, total: float) -> None:
        """Update the bar to `completed` of `total`, and call the callback if it is due."""
        self._bar.update(completed, total)
        self._fraction = completed / total
        if monotonic() > self._sent_time + _CALLBACK_INTERVAL_S:
            self._send_rows()

    def on_sweep_end(self) -> None:
        """Fill the bar."""
        self._bar.complete()

    def close(self) -> None:
        """Remove the bar, and send the last rows unless all came from the cache."""
        self._bar.close()
        if self._sent_time > -inf:
            self._send_rows()

    def _send_rows(self) -> None:
        if self._callback:
            self._callback(self._collector.build_scores(start=self._sent_count), self._fraction)
        self._sent_count, self._sent_time = self._collector.entry_count, monotonic()

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned_keys:
            self._warned_keys.add(key)
            self._terminal.warn(message)


def _describe_budget(search: SearchSpec) -> str:
    if limit_s := search.wall_clock_limit_s:
        return f"Tuning: {limit_s:g} s for each dataset (search.time_limit_s)."
    limits = []
    if search.budget_s:
        limits.append(f"{search.budget_s:g} s of fitting")
    if search.trials:
        limits.append(f"{search.trials} trials")
    return f"Tuning: {' or '.join(limits)} for each algorithm in each fold."
