"""Compare the test loss of `+sweep=tune` with that of its rivals, each on one core (Linux only).

Contenders: harness-SECONDS (this checkout with that time limit), release (the default tuning of
another checkout), autogluon, catboost, chimeraboost, flaml and optuna. Finished jobs are kept in
the output directory, so the same command resumes.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks.rivals import RIVALS
from harness.formatting import format_override
from harness.terminal import Terminal

MAX_ROWS, TEST_SHARE, SEED = 12_000, 0.25, 0
DEFAULT_CONTENDERS = (
    "harness-50",
    "harness-15",
    "catboost",
    "chimeraboost",
    "autogluon",
    "release",
)

_ROOT = Path(__file__).resolve().parents[1]
_HARNESS = re.compile(r"harness-(\d+)")
_EXTERNAL_RIVALS = ("autogluon", "chimeraboost")  # not among the project's dependencies
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_MIN_PROBABILITY = 1e-15


class Job(NamedTuple):
    """One contender on one table, under the benchmark's `output` directory."""

    table: str
    contender: str
    output: Path

    @property
    def table_directory(self) -> Path:
        return self.output / self.table

    @property
    def directory(self) -> Path:
        return self.table_directory / self.contender

    @property
    def is_finished(self) -> bool:
        return (self.directory / "losses.npy").exists()


def write_split(spec: pd.Series, suite_directory: Path, directory: Path) -> None:
    """Write train.csv, test.csv, targets.csv and table.json for the suite's row `spec`.

    Cells keep their text. Class labels are renamed, so that every contender spells them alike.
    """
    rows = pd.read_csv(suite_directory / spec["path"], dtype=str, keep_default_na=False)
    target, is_classification = spec["target"], spec["task"] == "classification"
    rows = rows.drop(columns=_split_list(spec.get("drop", "")))
    rows = rows[rows[target].str.strip() != ""]
    if is_classification:
        rows[target] = [f"class{code:03}" for code in pd.factorize(rows[target], sort=True)[0]]
    rows = rows.sample(min(len(rows), MAX_ROWS), random_state=SEED)
    strata = rows[target] if is_classification else None
    train, test = train_test_split(rows, test_size=TEST_SHARE, random_state=SEED, stratify=strata)
    directory.mkdir(parents=True, exist_ok=True)
    train.to_csv(directory / "train.csv", index=False)
    test.drop(columns=target).to_csv(directory / "test.csv", index=False)
    test[[target]].to_csv(directory / "targets.csv", index=False)
    table = {
        "target": target,
        "task": spec["task"],
        "categories": _split_list(spec.get("categories", "")),
    }
    (directory / "table.json").write_text(json.dumps(table), encoding="utf-8")


def _split_list(text: str) -> list[str]:
    return text.split(";") if text else []


def list_table_overrides(table_directory: Path) -> list[str]:
    """Return the overrides that describe the split in `table_directory` to the harness."""
    spec = json.loads((table_directory / "table.json").read_text(encoding="utf-8"))
    values = {f"data.{key}": value for key, value in spec.items() if value} | {
        "data.path": str(table_directory / "train.csv"),
        "metric": "log_loss" if spec["task"] == "classification" else "mse",
        "cv.independent": True,
    }
    return [shlex.split(format_override(key, value))[0] for key, value in values.items()]


def compute_row_losses(targets: pd.Series, predictions: pd.DataFrame) -> np.ndarray:
    """Return each row's squared error if `targets` is numeric, else its log loss."""
    if len(predictions) != len(targets):
        raise ValueError(f"Got {len(predictions)} predictions; expected {len(targets)}.")
    if pd.api.types.is_numeric_dtype(targets):
        losses = (predictions["prediction"].to_numpy() - targets.to_numpy()) ** 2
    else:
        codes, labels = pd.factorize(targets)
        probabilities = predictions[[f"p_{label}" for label in labels]].to_numpy()
        losses = -np.log(probabilities[np.arange(len(codes)), codes].clip(min=_MIN_PROBABILITY))
    if not np.isfinite(losses).all():
        raise ValueError("Some predictions are not finite.")
    return losses


def time_command(
    command: Sequence[object], directory: Path, core: int, checkout: Path | None
) -> float:
    """Run `command` in `directory` on one `core`, appending to log.txt; return its wall time.

    `checkout`, if given, provides the harness package.
    """
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, "1")
    environment |= {"PYTHONPATH": str(checkout or ""), "MLFLOW_TRACKING_URI": ""}
    arguments = ["taskset", "--cpu-list", str(core), *map(str, command)]
    with (directory / "log.txt").open("a", encoding="utf-8") as log:
        print(shlex.join(arguments), file=log, flush=True)
        start_time = perf_counter()
        subprocess.run(
            arguments, cwd=directory, env=environment, stdout=log, stderr=log, check=True
        )
    return perf_counter() - start_time


def get_checkout(contender: str, options: argparse.Namespace) -> Path | None:
    """Return the checkout of the harness that `contender` runs, or None for a rival."""
    if contender in RIVALS:
        return None
    return options.release if contender == "release" else _ROOT


def run_job(job: Job, core: int, options: argparse.Namespace) -> None:
    """Run `job` from an empty directory, and store its times and its test rows' losses."""
    shutil.rmtree(job.directory, ignore_errors=True)
    job.directory.mkdir()
    if checkout := get_checkout(job.contender, options):
        _run_harness(job, core, checkout, options.override)
    else:
        python = options.rival_python if job.contender in _EXTERNAL_RIVALS else sys.executable
        script = Path(__file__).resolve().with_name("rivals.py")
        arguments = [job.contender, job.directory, job.table_directory, options.rival_seconds]
        # -P keeps the script's directory, with its module names, off sys.path.
        time_command([python, "-P", script, *arguments], job.directory, core, None)
    targets = pd.read_csv(job.table_directory / "targets.csv").iloc[:, 0]
    predictions = pd.read_csv(job.directory / "predictions.csv")
    np.save(job.directory / "losses.npy", compute_row_losses(targets, predictions))


def _run_harness(job: Job, core: int, checkout: Path, overrides: list[list[str]]) -> None:
    harness = [sys.executable, "-m", "harness"]
    sweep = [*harness, "+sweep=tune", "workers=1", *list_table_overrides(job.table_directory)]
    if match := _HARNESS.fullmatch(job.contender):
        sweep.append(f"search.time_limit_s={match[1]}")
    sweep += [
        override
        for table, prefix, override in overrides
        if table == job.table and job.contender.startswith(prefix)
    ]
    fit_s = time_command(sweep, job.directory, core, checkout)
    (manifest,) = job.directory.glob("results/*/manifest.json")
    predict = [*harness, "predict", manifest.parent, job.table_directory / "test.csv"]
    predict_s = time_command([*predict, "to=predictions.csv"], job.directory, core, checkout)
    (job.directory / "seconds.json").write_text(
        json.dumps({"fit_s": fit_s, "predict_s": predict_s})
    )


def compile_engine(checkout: Path, core: int) -> None:
    """Run a tiny tuning sweep of `checkout`, so that no job's time limit includes compilation."""
    command = [sys.executable, "-m", "harness", "+sweep=tune", "datasets=[iris,diabetes]"]
    command += ["search.trials=2", "cv.folds=2", "workers=1"]
    with TemporaryDirectory() as directory:
        try:
            time_command(command, Path(directory), core, checkout)
        except subprocess.CalledProcessError:
            sys.exit(f"{checkout} cannot tune:\n{Path(directory, 'log.txt').read_text()}")


def run_jobs(jobs: list[Job], options: argparse.Namespace) -> None:
    """Run `jobs` in order, one per core at a time. A failure is printed, and the others go on."""
    cores = sorted(os.sched_getaffinity(0))[: options.jobs]
    free_cores: SimpleQueue[int] = SimpleQueue()
    for core in cores:
        free_cores.put(core)
    for checkout in {get_checkout(job.contender, options) for job in jobs}:
        if checkout:
            compile_engine(checkout, cores[0])

    def run_on_free_core(job: Job) -> None:
        core = free_cores.get()
        try:
            run_job(job, core, options)
            outcome = f"loss {np.load(job.directory / 'losses.npy').mean():.5g}"
        except (subprocess.CalledProcessError, ValueError, KeyError) as error:
            outcome = f"FAILED ({error}); see {job.directory / 'log.txt'}"
        finally:
            free_cores.put(core)
        print(f"{job.contender} on {job.table}: {outcome}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(len(cores)) as pool:
        list(pool.map(run_on_free_core, jobs))


def compare_losses(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """Return the relative difference of the mean row losses, and its paired standard error."""
    differences = (ours - theirs) / theirs.mean()
    return float(differences.mean()), float(differences.std(ddof=1) / np.sqrt(len(differences)))


def print_results(tables: list[str], output: Path) -> None:
    """Print the losses, comparisons and times of all finished jobs on `tables`."""
    paths = [path for table in tables for path in sorted((output / table).glob("*/losses.npy"))]
    losses = {(path.parents[1].name, path.parent.name): np.load(path) for path in paths}
    contenders = sorted({contender for _, contender in losses})
    terminal = Terminal()

    def print_table(title: str, columns: list[str], cells: dict[tuple[str, str], str]) -> None:
        names = dict.fromkeys(name for name, _ in cells)
        terminal.print_line(f"\n{title}", "bold")
        rows = ([name, *(cells.get((name, column), "") for column in columns)] for name in names)
        terminal.print_table(["table", *columns], rows)

    means = {key: f"{values.mean():.5g}" for key, values in losses.items()}
    print_table("Test MSE or log loss", contenders, means)
    rivals = [name for name in contenders if not _HARNESS.fullmatch(name)]
    for ours in filter(_HARNESS.fullmatch, contenders):
        cells: dict[tuple[str, str], str] = {}
        totals: dict[tuple[str, str], str] = {}
        for rival in rivals:
            changes = {
                table: compare_losses(losses[table, ours], losses[table, rival])
                for table in tables
                if (table, ours) in losses and (table, rival) in losses
            }
            if not changes:
                continue
            cells |= {(table, rival): f"{d:+.1%} ± {se:.1%}" for table, (d, se) in changes.items()}
            change, error = np.array(list(changes.values())).T
            totals["geometric mean", rival] = f"{np.expm1(np.log1p(change).mean()):+.1%}"
            totals["worse beyond its error", rival] = f"{(change > error).sum()} of {len(change)}"
        print_table(
            f"Loss of {ours} against each, ± the paired standard error", rivals, cells | totals
        )
    times = {}
    for table, contender in losses:
        seconds = json.loads((output / table / contender / "seconds.json").read_text())
        times[table, contender] = f"{seconds['fit_s']:.0f} + {seconds['predict_s']:.1f}"
    print_table("Seconds to fit + to predict (the harness refits in `predict`)", contenders, times)


def parse_options() -> argparse.Namespace:
    """Return the command line's options, with the suite's rows for the selected `tables`."""
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    add = parser.add_argument
    add("suite", type=Path, help="CSV file with name, path, target, task, drop and categories")
    add("--output", type=Path, required=True, help="directory for the splits and the jobs")
    add("--tables", nargs="+", help="names in the suite; by default all")
    add("--contenders", nargs="*", default=DEFAULT_CONTENDERS, help="none only prints the results")
    add("--release", type=Path, help="the checkout that the contender `release` runs")
    add("--rival-python", default=sys.executable, help="a Python with AutoGluon and ChimeraBoost")
    add("--rival-seconds", type=float, default=200, help="for AutoGluon, FLAML and Optuna")
    add("--jobs", type=int, default=2, help="jobs to run at a time, each on its own core")
    add("--rerun", action="store_true", help="also run the selected jobs that have finished")
    add(
        "--override",
        nargs=3,
        action="append",
        default=[],
        metavar=("TABLE", "CONTENDER_PREFIX", "KEY=VALUE"),
        help="an override that a table needs in order to load",
    )
    options = parser.parse_args()
    options.specs = pd.read_csv(options.suite, dtype=str, keep_default_na=False).set_index("name")
    options.tables = options.tables or list(options.specs.index)
    if unknown := [name for name in options.tables if name not in options.specs.index]:
        parser.error(f"unknown tables: {', '.join(unknown)}")
    for name in options.contenders:
        if not (name in RIVALS or name == "release" or _HARNESS.fullmatch(name)):
            parser.error(f"unknown contender: {name}")
    if "release" in options.contenders and not options.release:
        parser.error("the contender `release` needs --release")
    options.output = options.output.resolve()
    options.release = options.release and options.release.resolve()
    return options


def main() -> int:
    """Run the unfinished jobs and print the results. Return 1 if a job failed."""
    options = parse_options()
    for table in options.tables:
        if not (options.output / table / "table.json").exists():
            write_split(options.specs.loc[table], options.suite.parent, options.output / table)
    jobs = [Job(t, c, options.output) for c, t in product(options.contenders, options.tables)]
    run_jobs([job for job in jobs if options.rerun or not job.is_finished], options)
    print_results(options.tables, options.output)
    return int(not all(job.is_finished for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
