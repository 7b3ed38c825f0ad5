"""Run the product from tests: as a process, or only its fits."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import chain
from pathlib import Path

import psutil

from harness.config.composition import compose_config
from harness.config.validation import build_sweep_config
from harness.execution.executor import create_executor
from harness.runner import iter_stages, run_searches
from harness.search.collector import ResultCollector
from harness.search.plan import SweepPlan
from harness.search.sweep_id import compute_sweep_id
from harness.terminal import Terminal
from harness.training.tasks import (
    FeatureSelectionTask,
    FoldFeaturesTask,
    ImportanceTask,
    TaskResult,
)
from harness.training.trainer import Fold, run_task
from harness.training.worker import run_feature_task

ROOT = Path(__file__).parent.parent
USER_CONF = Path(__file__).parent / "user_conf"
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}  # for the estimators in tests/


def build_config(*overrides, config_dir=USER_CONF):
    return build_sweep_config(compose_config(overrides, config_dir))


class LoadedPlan:
    """A plan with all of its tables loaded, and all of its fits listed."""

    def __init__(self, sweep_config):
        self.plan = SweepPlan(sweep_config)
        self.sweep_config, self.algorithms = sweep_config, self.plan.algorithms
        self.problems = {problem.dataset.name: problem for problem in self.plan.iter_problems()}
        self.datasets = {name: problem.dataset for name, problem in self.problems.items()}
        self.metrics = {name: problem.scoring.name for name, problem in self.problems.items()}
        self.searches = [
            s for each in self.problems.values() for s in self.plan.create_searches(each)
        ]
        self.fits = [fit for search in self.searches for fit in search.planned]


def build_plan(*overrides, config_dir=USER_CONF):
    return LoadedPlan(build_config(*overrides, config_dir=config_dir))


def run_fits(output, *overrides, config_dir=USER_CONF):
    """Return a sweep's results from real workers and the real cache, without report or MLflow."""
    plan = SweepPlan(build_config(f"output={output}", *overrides, config_dir=config_dir))
    first = next(problems := plan.iter_problems())
    with closing(create_executor(plan.sweep_config)) as executor:
        sweep_id = compute_sweep_id(plan, first, executor.list_machines())
        collector = ResultCollector(plan, sweep_id, ())
        run_searches(plan, chain([first], problems), executor, collector, Terminal())
    return collector.build_results()


def run_fits_in_process(planned, clock=None):
    """Return the same as `run_fits`, from fits in this process and without importance."""
    collector = ResultCollector(planned.plan, "id", ())
    for problem in planned.problems.values():
        results = {}
        for sources in iter_stages(planned.plan, problem, collector, clock):
            for source in sources:
                _exhaust_source(source, collector, results)
    return collector.build_results()


def _exhaust_source(source, collector, results):
    problem = source.problem
    while task := source.ask():
        if isinstance(task, ImportanceTask):
            results[task.key] = TaskResult(status="ok")
        elif isinstance(task, FeatureSelectionTask | FoldFeaturesTask):
            results[task.key] = run_feature_task(task, problem.data)
        elif task.key not in results:
            results[task.key] = run_task(task, build_fold(problem, task))
        collector.add_trials(problem, source.tell(task, results[task.key]))


def build_fold(problem, task):
    data = problem.data
    return Fold.from_split(data, data.splits[task.split], task.adapter.capabilities.inputs)


def start_harness(*arguments, cwd, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "harness", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A suite that was started in the background ignores SIGINT, and so would the child.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for_exit(process):
    stdout, stderr = process.communicate(timeout=280)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_harness(*arguments, cwd, **variables):
    return wait_for_exit(start_harness(*arguments, cwd=cwd, **variables))


def find_sweep_directory(output):
    (manifest,) = output.glob("*/manifest.json")
    return manifest.parent


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return outcome


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def select_scores(table):
    return table.filter(regex="^(train|valid|test)_(?!time)")
