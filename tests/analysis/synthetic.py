"""Synthetic sweep results with known properties, built without fitting."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec import structs

from harness.records import Machine
from harness.storage.manifest import (
    AlgorithmRecord,
    DatasetRecord,
    EstimatorRecord,
    Manifest,
    SplitRecord,
)
from harness.storage.results import CELL_COLUMNS, CURVE_COLUMNS, SweepResults
from harness.training.metrics import Scoring

RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
SIZES = (10, 20, 50, 100, 200, 500)
# Validation loss is minimal at this learning_rate × n_estimators, so the true slope is −1.
OPTIMAL_TOTAL_STEP = 8
_LOADER = "sklearn.datasets.load_iris"
BASELINE = {
    "classification": {"accuracy": 0.5, "balanced_accuracy": 0.5, "roc_auc": 0.5}
    | {"log_loss": 0.69, "mse": 0.25},
    "regression": {"mse": 1.0, "rmse": 1.0, "mae": 0.8, "r2": 0.0},
}


def build_dataset_record(task="classification", folds=5, n_valid=160):
    return DatasetRecord(
        task=task,
        n_rows=1000,
        features=("a", "b"),
        fingerprint="0123456789abcdef",
        target="y",
        classes=("no", "yes") if task == "classification" else (),
        metric="accuracy" if task == "classification" else "mse",
        splits=tuple(
            SplitRecord(0, fold, 800 - n_valid, n_valid, 200, BASELINE[task])
            for fold in range(folds)
        ),
        events=(),
    )


def build_synthetic_sweep(
    directory=Path(), datasets=None, algorithms=None, rates=RATES, sizes=SIZES, depths=(3,), seed=0
):
    """`datasets` maps names to records; `algorithms` maps names to loss offsets."""
    datasets = datasets or {"table": build_dataset_record()}
    algorithms = algorithms or {"scratch_gbm": 0.0, "xgboost": 0.0, "lightgbm": 0.2}
    rng = np.random.default_rng(seed)
    rounds = np.union1d(np.geomspace(1, max(sizes), 40).round().astype(int), sizes)
    rows = [
        (dataset, algorithm, rate, depth)
        for dataset, algorithm, depth in product(datasets, algorithms, depths)
        for rate in ([None] if algorithm == "random_forest" else rates)
    ]
    fits = [
        _generate_curve(row, datasets[row[0]], split, rounds, algorithms[row[1]], rng)
        for row in rows
        for split in datasets[row[0]].splits
    ]
    curves = pd.DataFrame(
        {
            column: np.concatenate(
                [np.broadcast_to(f.get(column, np.nan), len(rounds)) for f in fits]
            )
            for column in CURVE_COLUMNS
        }
    )
    cells = curves[curves["n_estimators"].isin(sizes)].reset_index(drop=True)
    first_split_trees = cells["n_trees"].where(cells["fold"] == 0)
    cells = cells.assign(
        status="ok",
        predict_us_per_row=0.02 * first_split_trees,
        model_bytes=900.0 * first_split_trees,
        machine="m1",
        host="secret-host",
        error="",
        stop="",
        origin="",
        trial=np.nan,
        spent_s=np.nan,
        leads=np.nan,
        train_rows=np.nan,
    )[CELL_COLUMNS]
    grid = {"learning_rate": list(rates), "n_estimators": list(sizes), "max_depth": list(depths)}
    return SweepResults(
        directory, _build_manifest(datasets, algorithms, rows, grid, len(cells)), cells, curves
    )


def replace_manifest_fields(results, **fields):
    return replace(results, manifest=structs.replace(results.manifest, **fields))


def mark_failed(results, where, status="failed", error="ValueError: injected failure"):
    """Mark the rows of the cells that match the query `where` as not finished."""
    rows = results.cells.eval(where)
    measures = results.cells.loc[:, "n_trees":"model_bytes"].columns
    results.cells[measures] = results.cells[measures].astype(float).mask(rows)
    results.cells.loc[rows, ["status", "error"]] = [status, error]
    return replace(results, curves=results.curves[~results.curves.eval(where)])


def _generate_curve(row, record, split, rounds, loss_offset, rng):
    dataset, algorithm, rate, depth = row
    progress = (rate or 0.1) * rounds / OPTIMAL_TOTAL_STEP
    valid = 0.2 + loss_offset + 0.7 * (1 - np.exp(-(np.log(progress) ** 2) / 14))
    losses = {
        "train": np.exp(-2.5 * progress**0.7),
        "valid": valid + rng.normal(0, 0.01) if split.n_valid else np.nan * valid,
        "test": valid + rng.normal(0, 0.01),
    }
    return {
        "dataset": dataset,
        "algorithm": algorithm,
        "learning_rate": rate or np.nan,
        "max_depth": float(depth),
        "subsample": 1.0,
        "params": "{}",
        "n_estimators": rounds,
        "repeat": split.repeat,
        "fold": split.fold,
        "n_trees": rounds,
        "train_time_s": 1e-4 * len(algorithm) * (rounds + 3) * rng.uniform(0.9, 1.1),
    } | {
        f"{part}_{name}": _convert_loss(loss, metric, BASELINE[record.task][name])
        for part, loss in losses.items()
        for name, metric in Scoring(record.task).recorded.items()
    }


def _convert_loss(loss, metric, baseline):
    return 1 - loss * (1 - baseline) if metric.higher_is_better else loss * baseline


def _build_manifest(datasets, algorithms, rows, grid, row_count):
    return Manifest(
        name="lr_grid",
        sweep_id="abc123",
        arguments=("+sweep=lr_grid",),
        config=grid
        | {"subsample": [1.0], "profile": "matched", "seed": 0, "metric": None, "threads": 1}
        | {"cv": {"folds": 5, "repeats": 1, "group": None, "time": None, "test_size": None}}
        | {"datasets": {name: {"path": None, "loader": _LOADER} for name in datasets}}
        | {"algorithms": {name: {"adapter": "custom"} for name in algorithms}},
        versions={"python": "3.12.1", "boosting-harness": "0.1.0", "peer": "1.0"},
        hardware={"m1": Machine(cpu="Test CPU", cores=2, system="Linux")},
        datasets=datasets,
        cell_rows=row_count,
        algorithms={
            name: AlgorithmRecord(
                library="boosting-harness" if name.startswith("scratch") else "peer",
                family="bagging" if name == "random_forest" else "gradient_boosting",
                calibrated=True,
                axes={"subsample": [1.0]}
                | {
                    k: v for k, v in grid.items() if (name, k) != ("random_forest", "learning_rate")
                },
                not_applied=("learning_rate",) if name == "random_forest" else (),
                notes=(),
            )
            for name in algorithms
        },
        recipes=tuple(
            EstimatorRecord(
                dataset=dataset,
                algorithm=algorithm,
                hyperparameters={"max_depth": depth, "subsample": 1.0}
                | ({"learning_rate": rate} if rate else {}),
                estimator="sklearn.ensemble.GradientBoostingClassifier",
                params={"learning_rate": rate or 0.1, "max_depth": depth},
                size_param="n_estimators",
            )
            for dataset, algorithm, rate, depth in rows
        ),
    )
