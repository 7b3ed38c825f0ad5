"""Run one sweep, from its plan to its results directory, its report and its MLflow runs."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from math import inf
from pathlib import Path

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.segments import build_period_table, build_segment_table
from harness.analysis.selection import recommend_model
from harness.errors import InputError
from harness.execution.executor import Executor, create_executor
from harness.fingerprint import compute_digest
from harness.formatting import format_count, format_list
from harness.report.figures import SvgRenderer
from harness.report.headline import show_results
from harness.report.write import write_report_files
from harness.search.base import BatchSource
from harness.search.collector import ResultCollector
from harness.search.ensemble import build_tuned_rows
from harness.search.feature_selection import prepare_features
from harness.search.finalization import Candidate, finalize_selection
from harness.search.plan import RejectedDataset, SweepPlan
from harness.search.problem import Problem
from harness.search.progress import ProgressCallback, ProgressReporter
from harness.search.scheduler import Scheduler, Stages
from harness.search.sweep_id import compute_sweep_id
from harness.search.timed_search import RecordedClock
from harness.storage.cache import FitCache
from harness.storage.files import lock_sweep
from harness.storage.results import SweepResults, has_report, read_results, write_results
from harness.terminal import Terminal
from harness.tracking.process import TrackingError, TrackingProcess
from harness.tracking.sweep_logger import SweepLogger

_FEATURE_TIME_FRACTION = 0.25  # of search.time_limit_s


@dataclass(frozen=True)
class SweepOutcome:
    """What `run_sweep` produced.

    Attributes:
        results: The stored results.
        failure_count: The number of fits that did not finish.
        link: The path of the sweep's runs, from the root of the MLflow UI.
        tracking_error: Why tracking failed; empty if it did not.
    """

    results: SweepResults
    failure_count: int
    link: str
    tracking_error: str

    def list_warnings(self) -> list[str]:
        """Return a message for each part of the sweep that failed."""
        warnings = []
        if rejected := self.results.manifest.refused:
            causes = "".join(f"\n{name}: {cause}" for name, cause in rejected.items())
            warnings.append(
                f"{format_list(rejected)} could not be used, and the others ran.{causes}"
            )
        directory = self.results.directory
        return warnings + describe_failures(self.failure_count, self.tracking_error, directory)


def describe_failures(failure_count: int, tracking_error: str, directory: Path) -> list[str]:
    """Describe the `failure_count` fits and the `tracking_error` of the sweep in `directory`."""
    messages = []
    if failure_count:
        failed = format_count(failure_count, "fit")
        messages.append(f"{failed} did not finish. The same command tries again.")
    if tracking_error:
        command = f"python -m harness publish {shlex.quote(str(directory))}"
        messages.append(f"{tracking_error}\nTo send the results later: {command}")
    return messages


def run_sweep(
    plan: SweepPlan, tracking: TrackingProcess, terminal: Terminal, arguments: Sequence[str] = ()
) -> SweepOutcome:
    """Fit, store, report and track the sweep that `plan` describes.

    Args:
        plan: The sweep.
        tracking: The process that writes to MLflow.
        terminal: Where to print the progress and the results.
        arguments: The command-line arguments that request it, for the manifest.

    Raises:
        InputError: Before anything is written, if no dataset is usable.
    """
    config, problems = plan.sweep_config, plan.iter_problems()
    first = next(problems)
    assert isinstance(first, Problem)
    tracking.check_experiment(config.name)
    with closing(create_executor(config)) as executor:
        sweep_id = compute_sweep_id(plan, first, executor.list_machines())
        problems = chain(iter([first]), problems)
        del first  # so that each dataset is freed once its fits are done
        collector = ResultCollector(plan, sweep_id, arguments)
        with (
            lock_sweep(Path(config.output), sweep_id, terminal.print_line),
            closing(SweepLogger(tracking)) as logger,
        ):
            run_searches(plan, problems, executor, collector, terminal, logger.log_progress)
            executor.close()
            results = _select_most_complete_results(collector.build_results(), terminal)
            return SweepOutcome(
                results, collector.failure_count, *_publish(results, logger, terminal)
            )


def run_searches(
    plan: SweepPlan,
    problems: Iterator[Problem | RejectedDataset],
    executor: Executor,
    collector: ResultCollector,
    terminal: Terminal,
    on_progress: ProgressCallback | None = None,
) -> None:
    """Fit `problems` through the cache, and store each one's selected model in `collector`."""
    cache = FitCache(Path(plan.sweep_config.output) / "cache" / "fits", executor.list_machines())
    with closing(ProgressReporter(plan, collector, terminal, on_progress)) as reporter:

        def create_stages(problem: Problem) -> Stages:
            clock = _create_clock(plan, problem, collector.sweep_id, executor.count_workers())
            return iter_stages(plan, problem, collector, clock)

        Scheduler(plan, executor, cache, collector, reporter).run(problems, create_stages)


def refit_sweep(plan: SweepPlan, terminal: Terminal) -> SweepResults:
    """Repeat the fits of the stored sweep in `plan`, without the cache and without writing."""
    assert plan.stored
    collector = ResultCollector(plan, plan.stored.sweep_id, plan.stored.arguments)
    with (
        closing(create_executor(plan.sweep_config)) as executor,
        closing(ProgressReporter(plan, collector, terminal)) as reporter,
    ):
        executor.list_machines()
        scheduler = Scheduler(plan, executor, None, collector, reporter)
        scheduler.run(plan.iter_problems(), lambda problem: iter_stages(plan, problem, collector))
    return collector.build_results()


def iter_stages(
    plan: SweepPlan,
    problem: Problem,
    collector: ResultCollector,
    clock: RecordedClock | None = None,
) -> Stages:
    """Yield the stages of one dataset: features, searches, and the selection's last tasks.

    Args:
        plan: The sweep's plan. A stored sweep has no selection to make.
        problem: The dataset.
        collector: Receives its records.
        clock: Its wall clock, under `search.time_limit_s`.
    """
    name, config = problem.dataset.name, plan.sweep_config
    if config.features == "auto":
        limit_s = _FEATURE_TIME_FRACTION * (config.search.wall_clock_limit_s or inf)
        preparation = BatchSource(problem, lambda source: prepare_features(source.problem, limit_s))
        yield [preparation]
        problem = preparation.value
    collector.add_dataset(problem)
    searches = plan.create_searches(problem, clock)
    yield searches
    tuners = [tuner for each in searches if isinstance(each, BatchSource) for tuner in each.value]
    collector.add_tuned_rows(problem, build_tuned_rows(problem, tuners))
    collector.release_dataset(name)
    del searches, tuners  # frees the trials' predictions
    if plan.stored or config.search.kind == "benchmark":
        return
    (board,) = build_leaderboards(collector.build_scores(dataset=name))
    if recommendation := recommend_model(board):
        cell = recommendation.cell
        predictions = collector.build_test_predictions(name, cell.algorithm)
        dataset, scoring, data = problem.dataset, problem.scoring, problem.data
        collector.add_tables(
            name,
            segments=build_segment_table(dataset, scoring, predictions, data.groups),
            periods=build_period_table(
                dataset, scoring, predictions, data.times, str(problem.time_column)
            ),
        )
        costs = cell.train_time_s, cell.predict_us_per_row / 1e6
        candidate = Candidate(cell.algorithm, recommendation.members, plan.algorithms, *costs)
        yield [BatchSource(problem, lambda _: finalize_selection(problem, candidate, collector))]


def _create_clock(
    plan: SweepPlan, problem: Problem, sweep_id: str, worker_count: int
) -> RecordedClock | None:
    config, name = plan.sweep_config, problem.dataset.name
    if not (limit_s := config.search.wall_clock_limit_s):
        return None
    path = Path(config.output) / "cache" / "clocks" / compute_digest((sweep_id, name))
    return RecordedClock(limit_s, worker_count, plan.load_times[name], path)


def _select_most_complete_results(results: SweepResults, terminal: Terminal) -> SweepResults:
    """Without its cache, a rerun that fails must not overwrite the fits that had finished."""
    if results.finished_row_count < len(results.cells) or results.manifest.refused:
        with suppress(InputError):  # nothing is stored yet
            stored = read_results(results.directory)
            if stored.finished_row_count > results.finished_row_count:
                terminal.warn("An earlier run finished more of this sweep. Its results are kept.")
                return stored
    return results


def _publish(results: SweepResults, logger: SweepLogger, terminal: Terminal) -> tuple[str, str]:
    """Write the directory, the report and the runs. Return the runs' link and any error."""
    write_results(results)
    with closing(SvgRenderer()) as renderer:
        if needs_report := not has_report(results.directory):
            renderer.warm_up()
        boards = build_leaderboards(results)
        logger.log_runs(results, boards)
        if needs_report:
            write_report_files(results, boards, renderer)
    show_results(results, boards, terminal)
    try:
        return logger.finish(results, boards), ""
    except TrackingError as error:
        return "", str(error)
