"""Fit one algorithm as a sweep does, but in this process."""

import numpy as np
import pandas as pd
from msgspec.structs import replace

from harness.analysis.leaderboard import build_leaderboards
from harness.config.schema import AlgorithmSpec
from harness.models.pipeline import EncodedRows, fit_pipeline
from harness.records import TrainingData
from harness.report.snippet import generate_estimator_code
from harness.search.algorithm import Algorithm
from tests.sweeps import LoadedPlan, build_config

TREE_COUNT = 20
_CONFIG = build_config(
    "data.path=table.csv",
    "data.target=y",
    "cv.folds=2",
    "learning_rate=0.3",
    f"n_estimators={TREE_COUNT}",
)


def build_algorithm_config(name, params=None, **overrides):
    algorithms = {name: AlgorithmSpec(adapter=name, params=params or {})}
    return replace(_CONFIG, algorithms=algorithms, **overrides)


def make_training_data(X, y, class_count=0, categorical=(), weight=None):
    task = "classification" if class_count else "regression"
    features = tuple("abcdefgh"[: X.shape[1]])
    return TrainingData(task, X, y, categorical, class_count, (), features, weight=weight)


def build_adapter_and_spec(name, data, params=None, **overrides):
    algorithm = Algorithm.from_config(name, build_algorithm_config(name, params, **overrides))
    spec = algorithm.build_estimator_spec(data.task, algorithm.grid[0], data.n_classes)
    return algorithm.adapter, spec


def fit_predictor(name, data, params=None, tree_count=TREE_COUNT, **overrides):
    """Fit on all rows of `data`, and return a function that predicts unencoded rows."""
    adapter, spec = build_adapter_and_spec(name, data, params, **overrides)
    rows = EncodedRows.from_data(data, np.arange(len(data.y)), adapter.capabilities.inputs)
    return fit_pipeline(adapter, spec, rows, [tree_count])[0].predict


def build_frame_plan(frame, directory, name, params=None, **overrides):
    (spec,) = _CONFIG.datasets.values()
    frame.to_parquet(path := directory / "table.parquet")
    overrides |= {"datasets": {"table": replace(spec, path=str(path))}, "output": str(directory)}
    return LoadedPlan(build_algorithm_config(name, params, **overrides))


def run_printed_code(results):
    """Execute the report's code for the first cell, and return its unfitted model."""
    cell = build_leaderboards(results)[0].cells[0]
    namespace = {}
    exec(generate_estimator_code(results.manifest, "table", cell), namespace)
    return namespace["model"]


def make_regression_frame(row_count=300):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(row_count, 2)).round(1), columns=["a", "b"])
    return frame.assign(y=frame.a + np.sin(2 * frame.b) + random.normal(0, 0.5, row_count))
