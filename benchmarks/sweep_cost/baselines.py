"""Run a grid without the harness: `python -m benchmarks.sweep_cost.baselines NAME JOBS_FILE`.

Whole processes are timed, so each baseline imports only the libraries that it uses.
"""

import pickle
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter, time
from typing import Any

import numpy as np
from joblib import Parallel, delayed

WORKER_COUNT = 2
_TRACKING_URI = "sqlite:///mlflow.db"


@dataclass(frozen=True)
class Job:
    """One algorithm's grid on one dataset, as plain data."""

    name: str
    is_classification: bool
    X: np.ndarray
    y: np.ndarray
    splits: list[dict[str, np.ndarray]]  # train, valid and test row indexes
    estimator: str
    params: dict[str, Any]
    size_param: str
    learning_rates: tuple[float, ...]
    tree_counts: tuple[int, ...]

    def build_estimator(self, learning_rate: float, tree_count: int) -> Any:
        """Return an unfitted estimator; `learning_rate` is ignored if it has no such parameter."""
        params = self.params | {self.size_param: tree_count}
        if "learning_rate" in params:
            params["learning_rate"] = learning_rate
        return resolve_name(self.estimator)(**params)

    def time_fresh_fit(self, tree_count: int, fold: int) -> float:
        """Return the seconds of one fit at the first learning rate, after a warm-up fit."""
        rows = self.splits[fold]["train"]
        X, y = self.X[rows], self.y[rows]
        self.build_estimator(self.learning_rates[0], 1).fit(X, y)
        model = self.build_estimator(self.learning_rates[0], tree_count)
        start_time = perf_counter()
        model.fit(X, y)
        return perf_counter() - start_time


def run_bare_fits(jobs_path: str) -> None:
    """(a) Run the longest fit of each learning rate and fold, without scoring."""
    Parallel(WORKER_COUNT)(
        delayed(_fit_longest)(job, learning_rate, split["train"])
        for job in _load_jobs(jobs_path)
        for learning_rate in job.learning_rates
        for split in job.splits
    )


def run_grid_search(jobs_path: str) -> None:
    """(b) Run GridSearchCV on the same grid and rows, without tracking."""
    from sklearn.model_selection import GridSearchCV

    for job in _load_jobs(jobs_path):
        GridSearchCV(
            job.build_estimator(job.learning_rates[0], job.tree_counts[0]),
            {"learning_rate": job.learning_rates, "n_estimators": job.tree_counts},
            cv=[(split["train"], split["valid"]) for split in job.splits],
            n_jobs=WORKER_COUNT,
            refit=False,
        ).fit(job.X, job.y)


def run_multirun(jobs_path: str) -> None:
    """(c) Run a Hydra multirun under its joblib launcher, with one tracked job per cell."""
    from unittest.mock import patch

    import hydra

    @hydra.main(version_base="1.3")
    def run_job(config: Any) -> None:
        _run_tracked_cell(_load_jobs(jobs_path)[config.job], config)

    jobs = _load_jobs(jobs_path)
    axes = {
        "job": range(len(jobs)),
        "learning_rate": jobs[0].learning_rates,
        "n_estimators": jobs[0].tree_counts,
    }
    sys.argv[1:] = ["--multirun", "hydra/launcher=joblib", f"hydra.launcher.n_jobs={WORKER_COUNT}"]
    sys.argv += [f"+{axis}={','.join(map(str, values))}" for axis, values in axes.items()]
    _create_database()
    # From Python 3.14, argparse rejects one of Hydra 1.3's help texts.
    with patch("argparse.ArgumentParser._check_help"):
        run_job()


def run_joblib_script(jobs_path: str) -> None:
    """(c′) Run the jobs of (c) without Hydra's sweeper and launcher; it only composes configs."""
    _create_database()
    Parallel(WORKER_COUNT)(
        delayed(_compose_and_run)(job, [f"+learning_rate={rate}", f"+n_estimators={tree_count}"])
        for job in _load_jobs(jobs_path)
        for rate, tree_count in product(job.learning_rates, job.tree_counts)
    )


def _load_jobs(path: str) -> list[Job]:
    return pickle.loads(Path(path).read_bytes())


def _fit_longest(job: Job, learning_rate: float, rows: np.ndarray) -> None:
    job.build_estimator(learning_rate, job.tree_counts[-1]).fit(job.X[rows], job.y[rows])


def _compose_and_run(job: Job, overrides: list[str]) -> None:
    from hydra import compose, initialize

    with initialize(version_base="1.3"):
        _run_tracked_cell(job, compose(overrides=overrides))


def _create_database() -> None:
    """Create the MLflow database before the workers race to create it."""
    from mlflow import MlflowClient

    MlflowClient(_TRACKING_URI).search_experiments()


def _run_tracked_cell(job: Job, config: Any) -> None:
    """Fit XGBoost or LightGBM on each fold, and log scores and curves in one MLflow batch."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from sklearn.metrics import accuracy_score, mean_squared_error

    compute_score = accuracy_score if job.is_classification else mean_squared_error
    fit_kwargs = {"verbose": False} if job.estimator.startswith("xgboost") else {}
    scores, curves = defaultdict(list), defaultdict(list)
    for split in job.splits:
        parts = {part: (job.X[rows], job.y[rows]) for part, rows in split.items()}
        model = job.build_estimator(config.learning_rate, config.n_estimators)
        start_time = perf_counter()
        model.fit(*parts["train"], eval_set=list(parts.values()), **fit_kwargs)
        scores["train_time_s"].append(perf_counter() - start_time)
        for (part, (X, y)), losses in zip(parts.items(), model.evals_result_.values(), strict=True):
            scores[f"{part}_score"].append(compute_score(y, model.predict(X)))
            curves[f"curve/{part}_loss"].append(next(iter(losses.values())))
    timestamp = int(time() * 1000)
    steps = np.unique(np.geomspace(1, config.n_estimators, 40).round().astype(int)).tolist()
    metrics = [Metric(key, float(np.mean(values)), timestamp, 0) for key, values in scores.items()]
    for key, by_fold in curves.items():
        mean = np.mean(by_fold, axis=0)
        metrics += [Metric(key, float(mean[step - 1]), timestamp, step) for step in steps]
    client = MlflowClient(_TRACKING_URI)
    run_id = client.create_run("0", run_name=job.name).info.run_id
    client.log_batch(run_id, metrics, [Param(str(key), str(config[key])) for key in config])
    client.set_terminated(run_id)


BASELINES = {
    "bare": run_bare_fits,
    "grid_search": run_grid_search,
    "multirun": run_multirun,
    "joblib_script": run_joblib_script,
}

if __name__ == "__main__":
    BASELINES[sys.argv[1]](sys.argv[2])
