"""Run a benchmark: check every dataset, then tune and store them one at a time."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import pandas as pd
from msgspec import structs

from harness.benchmark.checks import check_datasets, select_dataset
from harness.benchmark.leaderboard import describe_budget, show_leaderboard, show_ratings
from harness.benchmark.logger import BenchmarkLogger
from harness.benchmark.report import write_benchmark_report
from harness.benchmark.results import Benchmark, BenchmarkManifest, add_dataset, write_benchmark
from harness.errors import InputError
from harness.execution.executor import Executor, create_executor
from harness.fingerprint import compute_digest
from harness.formatting import format_count
from harness.report.document import make_slug
from harness.runner import SweepOutcome, describe_failures, run_searches, run_sweep
from harness.search.collector import ResultCollector, serialize_config
from harness.search.plan import SweepPlan
from harness.search.problem import Problem
from harness.search.progress import ProgressCallback
from harness.search.scoring_config import resolve_metric_source, resolve_scoring
from harness.search.sweep_id import compute_sweep_id, get_sweep_directory
from harness.storage.files import lock_sweep
from harness.storage.results import SweepResults, read_results, write_results
from harness.terminal import Terminal
from harness.tracking.process import TrackingError, TrackingProcess

_ID_LENGTH = 10


class _DatasetJob(NamedTuple):
    """The sweep on one checked dataset."""

    plan: SweepPlan
    sweep_id: str
    split_count: int

    @property
    def directory(self) -> Path:
        """Its results directory, relative to the benchmark's."""
        return Path("datasets", f"{make_slug(self.plan.dataset_names[0])}-{self.sweep_id}")


@dataclass(frozen=True)
class BenchmarkOutcome:
    """What `run_benchmark` produced. The fields are those of `runner.SweepOutcome`."""

    results: Benchmark
    failure_count: int
    link: str
    tracking_error: str

    def list_warnings(self) -> list[str]:
        """Return a message for each part of the benchmark that failed."""
        return describe_failures(self.failure_count, self.tracking_error, self.results.folder)


def run_plan(
    plan: SweepPlan, tracking: TrackingProcess, terminal: Terminal, arguments: Sequence[str] = ()
) -> SweepOutcome | BenchmarkOutcome:
    """Call `run_benchmark` or `run_sweep`, after checking all datasets if they are a suite."""
    if plan.sweep_config.search.kind == "benchmark":
        return run_benchmark(plan, tracking, terminal, arguments)
    if plan.sweep_config.suite:
        check_datasets(plan, terminal, lambda problem: None)
    return run_sweep(plan, tracking, terminal, arguments)


def run_benchmark(
    plan: SweepPlan, tracking: TrackingProcess, terminal: Terminal, arguments: Sequence[str] = ()
) -> BenchmarkOutcome:
    """Fit, store, report and track a benchmark. The arguments are those of `run_sweep`.

    Raises:
        InputError: Before any fitting, if a dataset is unusable.
    """
    config = plan.sweep_config
    with closing(create_executor(config)) as executor:
        executor.list_machines()  # an unreachable cluster is reported before the checks
        jobs = check_datasets(plan, terminal, partial(_create_job, plan, executor))
        tracking.check_experiment(config.name)
        sweep_id = compute_digest([job.sweep_id for job in jobs.values()], _ID_LENGTH)
        manifest = BenchmarkManifest(
            name=config.name,
            sweep_id=sweep_id,
            arguments=tuple(arguments),
            config=serialize_config(config),
        )
        benchmark = Benchmark(get_sweep_directory(config, sweep_id), manifest, pd.DataFrame())
        with (
            lock_sweep(Path(config.output), sweep_id, terminal.print_line),
            closing(BenchmarkLogger(tracking)) as logger,
        ):
            benchmark, failure_count = _run_jobs(benchmark, jobs, executor, logger, terminal)
            executor.close()
            write_benchmark_report(benchmark)
            show_leaderboard(benchmark, terminal)
            try:
                return BenchmarkOutcome(benchmark, failure_count, logger.finish(benchmark), "")
            except TrackingError as error:
                return BenchmarkOutcome(benchmark, failure_count, "", str(error))


def _create_job(plan: SweepPlan, executor: Executor, problem: Problem) -> _DatasetJob:
    metric = select_metric(problem)
    job_plan = select_dataset(plan, problem.dataset.name, metric=metric, suite=None)
    sweep_id = compute_sweep_id(job_plan, problem, executor.list_machines())
    return _DatasetJob(job_plan, sweep_id, len(problem.dataset.splits))


def select_metric(problem: Problem) -> str | None:
    """Return the user's metric if it applies to `problem`, and otherwise TabArena's."""
    config, dataset = problem.sweep_config, problem.dataset
    if config.metric == problem.scoring.name or resolve_metric_source(config):
        return config.metric
    if not dataset.classes:
        return "rmse"
    if len(dataset.classes) == 2:
        with suppress(InputError):  # a fold lacks a class
            return resolve_scoring(dataset, structs.replace(config, metric="roc_auc")).name
    return "log_loss"


def _run_jobs(
    benchmark: Benchmark,
    jobs: dict[str, _DatasetJob],
    executor: Executor,
    logger: BenchmarkLogger,
    terminal: Terminal,
) -> tuple[Benchmark, int]:
    """Return `benchmark` with every dataset, and the number of fits that did not finish."""
    pending = {name: job for name, job in jobs.items() if not _is_finished(benchmark, job)}
    _show_estimate(benchmark, list(pending.values()), executor.count_workers(), terminal)
    start_time, failure_count = monotonic(), 0
    total_count = remaining_count = sum(job.split_count for job in pending.values())

    def log_progress(_: SweepResults, fraction: float) -> None:
        logger.log_progress(benchmark.manifest, fraction)

    for number, (name, job) in enumerate(jobs.items(), 1):
        if name not in pending:
            benchmark = add_dataset(benchmark, read_results(benchmark.folder / job.directory))
            continue
        terminal.print_line(f"\nDataset {number} of {len(jobs)}")
        results = _run_job(job, executor, terminal, log_progress)
        write_results(results := replace(results, directory=benchmark.folder / job.directory))
        failure_count += len(results.cells) - results.finished_row_count
        benchmark = add_dataset(benchmark, results)
        del results
        remaining_count -= job.split_count
        if remaining_count:
            write_benchmark(benchmark)
            logger.log_ratings(benchmark)
            show_ratings(benchmark, terminal)
            split_s = (monotonic() - start_time) / (total_count - remaining_count)
            terminal.print_line(f"About {_format_minutes(split_s * remaining_count)} remaining.")
    write_benchmark(benchmark)
    return benchmark, failure_count


def _is_finished(benchmark: Benchmark, job: _DatasetJob) -> bool:
    """Return whether the results of `job` are stored, without a failed fit to try again."""
    try:
        results = read_results(benchmark.folder / job.directory)
    except InputError:
        return False
    return results.finished_row_count == len(results.cells)


def _run_job(
    job: _DatasetJob, executor: Executor, terminal: Terminal, on_progress: ProgressCallback
) -> SweepResults:
    collector = ResultCollector(job.plan, job.sweep_id, ())
    problems = map(job.plan.load_problem, job.plan.dataset_names)
    run_searches(job.plan, problems, executor, collector, terminal, on_progress)
    return collector.build_results()


def _show_estimate(
    benchmark: Benchmark, pending: list[_DatasetJob], worker_count: int, terminal: Terminal
) -> None:
    config = benchmark.manifest.config
    algorithm_count, dataset_count = len(config["algorithms"]), len(config["datasets"])
    terminal.print_line(
        f"\nBenchmark: {format_count(algorithm_count, 'algorithm')} on "
        f"{format_count(dataset_count, 'dataset')} ({dataset_count - len(pending)} already "
        f"stored), with {describe_budget(benchmark.manifest)}.",
        "bold",
    )
    if not pending:
        return
    if not (budget_s := config["search"]["budget_s"]):
        terminal.print_line("Without search.budget_s, the time is estimated after each dataset.")
        return
    # One search runs one trial at a time, and one dataset runs at a time.
    search_counts = [algorithm_count * job.split_count for job in pending]
    seconds = budget_s * sum(max(count / max(worker_count, 1), 1) for count in search_counts)
    terminal.print_line(
        f"Estimated time: {_format_minutes(seconds)} on {format_count(worker_count, 'worker')}, "
        "plus each library's default fit, and minus any cached fits."
    )


def _format_minutes(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return format_count(max(round(seconds / 60), 1), "minute")
