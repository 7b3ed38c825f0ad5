"""Measure training time, prediction time, test loss, peak memory and compilation time."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from sklearn.metrics import log_loss, mean_squared_error
from threadpoolctl import threadpool_limits

import algorithms
from benchmarks.estimators.cases import Case
from benchmarks.estimators.models import (
    EQUAL_LOSS_PEERS,
    GRADIENT_BOOSTERS,
    OURS,
    ModelFactories,
    get_fit_arguments,
    get_validation_arguments,
)
from benchmarks.estimators.tables import Table

_BATCH_ROWS = 20_000
_PREDICTION_SPLITS = 3
_SINGLE_ROW_CALLS = 25
# Later splits run only ours and LightGBM, to reduce the standard error of their loss difference.
_ALL_LIBRARY_SPLITS = 5
# CatBoost skips the later splits of a case if it is this many times slower than LightGBM.
_MAX_CATBOOST_SLOWDOWN = 2
_STARTUP_SCRIPT = """
import algorithms, pickle, sys, timeit
state, X, y = pickle.load(sys.stdin.buffer)
print(timeit.timeit(lambda: {}, number=1))
"""
_STARTUP_EXPRESSIONS = {
    "first prediction": "algorithms.import_state(state).predict(X)",
    "first fit": "algorithms.GradientBoostingClassifier(2).fit(X, y)",
    "warm_up()": "algorithms.warm_up()",
}


def compare_models(
    case: Case, models: ModelFactories, directory: Path | None, times_prediction: bool
) -> pd.DataFrame:
    """Fit the models in turn on each split of a case, so that timing drift affects all equally.

    Args:
        case: The table and the hyperparameters.
        models: The models to compare, by name.
        directory: The directory of the real tables' files.
        times_prediction: Whether to time prediction too.

    Returns:
        A row for each model, with median times, mean losses, and each split's loss in `losses`.
    """
    with threadpool_limits(case.thread_count):
        trials = pd.DataFrame(_run_trials(case, models, directory, times_prediction))
    trials["round_s"] = trials["fit_s"] / trials["rounds"]
    trials["losses"] = trials["loss"]
    reducers = {"table": "first", "losses": list, "loss": "mean", "error": "mean"}
    return trials.groupby("model", sort=False).agg(
        {column: reducers.get(column, "median") for column in trials.columns.drop("model")}
    )


def fit_peer_to_convergence(case: Case, directory: Path | None, peer: str) -> tuple[float, float]:
    """Fit `peer` on `case` with early stopping; return its training seconds and its test loss."""
    train, valid, test = _split_three_ways(case, directory)
    create_model, arguments = EQUAL_LOSS_PEERS[peer], get_validation_arguments(peer, valid)
    with threadpool_limits(case.thread_count):
        create_model(replace(case, rounds=2), train).fit(train.X, train.y, **arguments)
        model = create_model(case, train)
        seconds = _time_call(model.fit, train.X, train.y, **arguments)
    return seconds, _compute_test_losses(model, test)["loss"]


def record_learning_curve(
    case: Case, directory: Path | None, params: dict[str, Any]
) -> tuple[float, pd.Series]:
    """Fit our gradient boosting on `case` with early stopping, and with `params` set.

    Returns:
        The training seconds, and the test loss of each kept round, indexed by the time of its end.
    """
    train, valid, test = _split_three_ways(case, directory)
    model, times = GRADIENT_BOOSTERS[OURS](case, train).set_params(**params), [time.perf_counter()]
    arguments = get_validation_arguments(OURS, valid)
    model.fit(train.X, train.y, callback=lambda _: times.append(time.perf_counter()), **arguments)
    seconds = time.perf_counter() - times[0]
    if test.class_count:
        rows, stages = np.arange(len(test.y)), model.staged_predict_proba(test.X)
        losses = [-np.log(np.maximum(p[rows, test.y], np.finfo(float).eps)).mean() for p in stages]
    else:
        losses = [np.mean((stage - test.y) ** 2) for stage in model.staged_predict(test.X)]
    return seconds, pd.Series(losses, np.array(times[1 : len(losses) + 1]) - times[0])


def measure_thread_scaling(case: Case, thread_count: int) -> pd.Series:
    """Return the training seconds of ours and of LightGBM on `case`, with `thread_count`."""
    models = {name: GRADIENT_BOOSTERS[name] for name in (OURS, "LightGBM")}
    case = replace(case, thread_count=thread_count)
    return compare_models(case, models, None, times_prediction=False)["fit_s"]


def measure_peak_megabytes(case: Case, model: str) -> float:
    """Return how far fitting `model` on `case` raises the resident memory of a new process."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_poll_memory_during_fit, case, model).result()


def measure_startup_seconds() -> Iterator[tuple[str, float, float]]:
    """Yield the name of each first call, and its time with an empty and with a full disk cache."""
    X, y = np.eye(3), np.arange(3)
    state = algorithms.export_state(algorithms.GradientBoostingClassifier(2).fit(X, y))
    payload = pickle.dumps((state, X, y))
    for name, expression in _STARTUP_EXPRESSIONS.items():
        command = [sys.executable, "-c", _STARTUP_SCRIPT.format(expression)]
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            cold_s = float(subprocess.check_output(command, input=payload, env=environment))
            warm_s = float(subprocess.check_output(command, input=payload, env=environment))
        yield name, cold_s, warm_s


def _split_three_ways(case: Case, directory: Path | None) -> tuple[Table, Table, Table]:
    """Return the training, validation and test rows. Validation takes a fifth of the first two."""
    table, test = case.source.split_table(0, directory)
    valid_rows, train_rows = np.split(np.arange(len(table.y)), [len(table.y) // 5])
    return table.take_rows(train_rows), table.take_rows(valid_rows), test


def _time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def _warm_up_model(case: Case, train: Table, create_model: Callable[[Case, Table], Any]) -> None:
    sample = train.take_rows(np.arange(min(len(train.y), 2000)))
    small_case = replace(case, rounds=2, depth=2, early_stopping_rounds=None)
    create_model(small_case, sample).fit(sample.X, sample.y).predict(sample.X)


def _run_trials(
    case: Case, models: ModelFactories, directory: Path | None, times_prediction: bool
) -> Iterator[dict]:
    for seed in range(case.split_count):
        fit_s = {}
        train, test = case.source.split_table(seed, directory)
        batch = test.take_rows(np.arange(max(_BATCH_ROWS, len(test.y))) % len(test.y)).X
        for name, create_model in models.items():
            if seed == 0:
                _warm_up_model(case, train, create_model)
            model = create_model(case, train)
            trial: dict[str, Any] = {"model": name, "table": train.describe_shape()}
            arguments = get_fit_arguments(name, case, train, test)
            trial["fit_s"] = fit_s[name] = _time_call(model.fit, train.X, train.y, **arguments)
            trial["rounds"] = len(getattr(model, "estimators_", ())) or getattr(
                model, "n_estimators_", case.rounds
            )
            predict = model.predict_proba if train.class_count else model.predict
            if times_prediction and seed < _PREDICTION_SPLITS:
                trial["predict_s"] = _time_call(predict, batch)
                if name in (OURS, "LightGBM"):
                    # LightGBM is fastest without its scikit-learn wrapper.
                    predict_row = predict if name == OURS else model.booster_.predict
                    trial["row_s"] = np.median(
                        [_time_call(predict_row, batch[:1]) for _ in range(_SINGLE_ROW_CALLS)]
                    )
            yield trial | _compute_test_losses(model, test)
        if seed + 1 == _ALL_LIBRARY_SPLITS and "LightGBM" in models:
            models = {name: models[name] for name in (OURS, "LightGBM")}
        if "CatBoost" in models and fit_s["CatBoost"] > _MAX_CATBOOST_SLOWDOWN * fit_s["LightGBM"]:
            models = {name: factory for name, factory in models.items() if name != "CatBoost"}


def _compute_test_losses(model: Any, test: Table) -> dict[str, float]:
    if not test.class_count:
        return {"loss": mean_squared_error(test.y, model.predict(test.X))}
    probabilities = np.asarray(model.predict_proba(test.X), float)
    probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
    return {
        "loss": log_loss(test.y, probabilities, labels=np.arange(test.class_count)),
        "error": np.mean(probabilities.argmax(axis=1) != test.y),
    }


def _poll_memory_during_fit(case: Case, model: str) -> float:
    train, create_model = case.source.split_table(0, None)[0], GRADIENT_BOOSTERS[model]
    _warm_up_model(case, train, create_model)
    gc.collect()
    process = psutil.Process()
    initial_bytes = peak_bytes = process.memory_info().rss
    thread = threading.Thread(target=create_model(case, train).fit, args=(train.X, train.y))
    thread.start()
    while thread.is_alive():
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.001)
    return (peak_bytes - initial_bytes) / 1e6
