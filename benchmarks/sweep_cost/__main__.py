"""Measure what a sweep costs beyond its fits: `python -m benchmarks.sweep_cost [PART ...]`.

Whole processes are timed on the same grid and rows. (a) to (c′) are the baselines of
baselines.py, and (d) is the harness.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter, sleep

import numpy as np
import pandas as pd
import psutil
from joblib import Parallel, delayed
from msgspec import structs

from benchmarks.sweep_cost.baselines import WORKER_COUNT, Job
from harness.config.composition import compose_config
from harness.config.validation import build_sweep_config
from harness.search.plan import SweepPlan
from harness.tracking.destination import OFFLINE_ENVIRONMENT
from harness.training.metrics import PARTS

_ENVIRONMENT = OFFLINE_ENVIRONMENT | {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "OMP_NUM_THREADS": "1",
    "MLFLOW_TRACKING_URI": "",
}


def start_module(directory: Path, module: str, *arguments: str) -> psutil.Popen:
    """Start `python -m module` with `arguments` in `directory`, discarding its output."""
    return psutil.Popen(
        [sys.executable, "-m", module, *arguments],
        cwd=directory,
        env=os.environ | _ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def time_module(directory: Path, module: str, *arguments: str, status: int = 0) -> float:
    """Return the wall time of `start_module`; raise if it does not exit with `status`."""
    start_time = perf_counter()
    process = start_module(directory, module, *arguments)
    process.communicate()
    if process.returncode != status:
        raise RuntimeError(f"{module} {' '.join(arguments)} exited with {process.returncode}")
    return perf_counter() - start_time


class Case:
    """The lr_grid sweep with `overrides`, in its own directory under `temp_directory`."""

    def __init__(self, temp_directory: Path, overrides: Sequence[str]) -> None:
        self.directory = Path(mkdtemp(dir=temp_directory))
        self.overrides = ["+sweep=lr_grid", f"workers={WORKER_COUNT}", *overrides]
        plan = SweepPlan(build_sweep_config(compose_config(self.overrides)))
        self.jobs = {}
        for dataset in map(plan.load_dataset, plan.dataset_names):
            splits = [{part: getattr(split, part) for part in PARTS} for split in dataset.splits]
            for algorithm in plan.algorithms.values():
                estimator_spec = algorithm.build_estimator_spec(
                    dataset.task, algorithm.grid[0], len(dataset.classes)
                )
                self.jobs[dataset.name, algorithm.name] = Job(
                    name=f"{dataset.name} {algorithm.name}",
                    is_classification=dataset.task == "classification",
                    X=dataset.X,
                    y=dataset.y,
                    splits=splits,
                    learning_rates=plan.sweep_config.learning_rate,
                    tree_counts=algorithm.sizes,
                    **structs.asdict(estimator_spec),
                )
        (self.directory / "jobs.pickle").write_bytes(pickle.dumps(list(self.jobs.values())))

    def time_baseline(self, name: str) -> float:
        """Return the seconds of the baseline `name`, run in an empty directory."""
        directory = Path(mkdtemp(dir=self.directory))
        return time_module(
            directory, "benchmarks.sweep_cost.baselines", name, str(self.directory / "jobs.pickle")
        )

    def time_harness(self) -> float:
        """Return the seconds of the harness; a second call finds the first one's cache."""
        return time_module(self.directory, "harness", *self.overrides)

    def time_cells(self) -> dict[tuple[str, int], tuple[float, float]]:
        """Return the reported and the fresh mean training time, by algorithm and tree count."""
        self.time_harness()
        cells = pd.read_csv(next(self.directory.glob("results/*/cells.csv")))
        reported = cells.groupby(["algorithm", "n_estimators"])["train_time_s"].mean()
        times = {}
        for (_, name), job in self.jobs.items():
            for size in job.tree_counts:
                # Two at a time, as in the harness.
                folds = (delayed(job.time_fresh_fit)(size, k) for k in range(len(job.splits)))
                times[name, size] = reported[name, size], mean(Parallel(WORKER_COUNT)(folds))
        return times

    def measure_peak_megabytes(self) -> float:
        """Return the peak resident memory of the harness and its child processes."""
        process, peak = start_module(self.directory, "harness", *self.overrides), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in processes))
            sleep(0.05)
        return peak / 1e6


FAST_PAIR = "algorithms=[xgboost,lightgbm]"
SLOW_PAIR = "algorithms=[sklearn_gbm,sklearn_adaboost]"


def format_dataset_overrides(rows: int) -> list[str]:
    """Return the overrides for a generated binary dataset of `rows` rows and 20 columns."""
    loader = "sklearn.datasets.make_classification"
    params = f"{{n_samples:{rows},n_informative:10,flip_y:0.05,random_state:0}}"
    return ["datasets=iris", f"datasets.iris.loader={loader}", f"datasets.iris.params={params}"]


def measure_fast_pair(temp_directory: Path) -> Iterator[str]:
    """Compare XGBoost and LightGBM on three datasets with every baseline."""
    case = Case(temp_directory, [FAST_PAIR, "datasets=[wine,breast_cancer,diabetes]"])
    a, b, c, lean = map(case.time_baseline, ("bare", "grid_search", "multirun", "joblib_script"))
    d = case.time_harness()
    yield f"(a) {a:.1f} s, (b) {b:.1f} s, (c) {c:.1f} s, (c′) {lean:.1f} s, (d) {d:.1f} s"
    yield f"d/a = {d / a:.2f}, d/b = {d / b:.2f}, d/c = {d / c:.2f}, d/c′ = {d / lean:.2f}"


def measure_one_table(temp_directory: Path) -> Iterator[str]:
    """Compare with GridSearchCV on one dataset, where fixed costs matter most."""
    for dataset in "wine", "friedman1", "digits":
        case = Case(temp_directory, [FAST_PAIR, f"datasets={dataset}"])
        b, d = case.time_baseline("grid_search"), case.time_harness()
        yield f"{dataset}: (b) {b:.1f} s, (d) {d:.1f} s; d/b = {d / b:.2f}"


def measure_slow_pair(temp_directory: Path) -> Iterator[str]:
    """Compare scikit-learn's boosters with the bare fits and GridSearchCV."""
    case = Case(temp_directory, [SLOW_PAIR])
    a, b, d = case.time_baseline("bare"), case.time_baseline("grid_search"), case.time_harness()
    yield f"(a) {a:.1f} s, (b) {b:.1f} s, (d) {d:.1f} s; d/a = {d / a:.2f}"


def measure_large_table(temp_directory: Path) -> Iterator[str]:
    """Measure the overhead over the bare fits at 5,000 and 50,000 rows."""
    overheads = []
    for rows in 5_000, 50_000:
        case = Case(temp_directory, [FAST_PAIR, *format_dataset_overrides(rows)])
        a, d = case.time_baseline("bare"), case.time_harness()
        overheads.append(d - a)
        yield f"{rows:,} rows: (a) {a:.1f} s, (d) {d:.1f} s; d/a = {d / a:.2f}"
    yield f"overhead grows {overheads[1] / overheads[0]:.1f}×"


def measure_large_slow(temp_directory: Path) -> Iterator[str]:
    """Measure scikit-learn's boosters on 50,000 rows, with a reduced grid."""
    grid = ["learning_rate=[0.1,1]", "n_estimators=[10,20,50,100]", "cv.folds=2"]
    case = Case(temp_directory, [SLOW_PAIR, *grid, *format_dataset_overrides(50_000)])
    a, d = case.time_baseline("bare"), case.time_harness()
    yield f"(a) {a:.1f} s, (d) {d:.1f} s; d/a = {d / a:.2f}"


def measure_many_cells(temp_directory: Path) -> Iterator[str]:
    """Measure how the overhead grows with the number of cells."""
    overheads = []
    for rate_count in 5, 50:
        rates = np.geomspace(0.01, 1, rate_count).round(5).tolist()
        case = Case(temp_directory, [FAST_PAIR, "datasets=diabetes", f"learning_rate={rates}"])
        a, d = case.time_baseline("bare"), case.time_harness()
        overheads.append(d - a)
        yield f"{rate_count * 12} cells: (a) {a:.1f} s, (d) {d:.1f} s"
    yield f"overhead grows {overheads[1] / overheads[0]:.1f}×"


def measure_memory(temp_directory: Path) -> Iterator[str]:
    """Measure how peak memory grows with the number of rounds."""
    one_fit = [
        "algorithms=xgboost",
        "learning_rate=0.1",
        "cv.test_size=0.2",
        *format_dataset_overrides(100_000),
    ]
    for size in 200, 2000:
        peak = Case(temp_directory, [*one_fit, f"n_estimators={size}"]).measure_peak_megabytes()
        yield f"100,000 rows, {size:,} rounds: peak {peak:,.0f} MB over all processes"


def measure_cell_times(temp_directory: Path) -> Iterator[str]:
    """Compare reported training times with fresh fits, interleaved to cancel machine drift."""
    for algorithms, rows, sizes in (
        (FAST_PAIR, 50_000, [100, 200, 500]),
        (SLOW_PAIR, 2000, [50, 100]),
        ("algorithms=[scratch_gbm,scratch_adaboost]", 50_000, [300, 500]),
        ("algorithms=[sklearn_hist_gbm,catboost]", 50_000, [50, 200]),
        ("algorithms=random_forest", 600, [110, 300]),
    ):
        sweep = [algorithms, "learning_rate=0.1", f"n_estimators={sizes}", "cv.folds=6"]
        repeats = [
            Case(temp_directory, [*sweep, *format_dataset_overrides(rows)]).time_cells()
            for _ in range(7)
        ]
        for name, size in repeats[0]:
            cell, fresh = np.median([repeat[name, size] for repeat in repeats], axis=0)
            times = f"cell {cell:.2f} s, fresh {fresh:.2f} s ({cell / fresh - 1:+.0%})"
            yield f"{name}, {size} trees: {times}"


def measure_response_times(temp_directory: Path) -> Iterator[str]:
    """Time --help, a config error, and lr_grid with an empty and a full cache."""
    for arguments, status in (["--help"], 0), (["+sweep=lr_grid", "learning_rat=1"], 2):
        elapsed_s = median(
            time_module(temp_directory, "harness", *arguments, status=status) for _ in range(9)
        )
        yield f"{' '.join(arguments)}: {elapsed_s:.2f} s"
    case = Case(temp_directory, [])
    first = case.time_harness()
    yield f"lr_grid: {first:.1f} s; again: {case.time_harness():.1f} s"


MEASUREMENTS = {
    "fast_pair": measure_fast_pair,
    "one_table": measure_one_table,
    "slow_pair": measure_slow_pair,
    "large_table": measure_large_table,
    "large_slow": measure_large_slow,
    "many_cells": measure_many_cells,
    "memory": measure_memory,
    "cell_times": measure_cell_times,
    "answers": measure_response_times,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - MEASUREMENTS.keys():
        sys.exit(f"Unknown parts: {', '.join(unknown)}. The choices are {', '.join(MEASUREMENTS)}.")
    for name in sys.argv[1:] or MEASUREMENTS:
        with TemporaryDirectory() as temp_directory:
            for line in MEASUREMENTS[name](Path(temp_directory)):
                print(f"{name}: {line}", flush=True)
