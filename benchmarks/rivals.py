"""Fit one rival of `benchmarks.tuning`: `python rivals.py NAME JOB_DIR TABLE_DIR SECONDS`.

This script imports nothing of the project, so it also runs in another Python environment.
It writes predictions.csv in the format of `python -m harness predict`, and seconds.json.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_SEED = 0
_EARLY_STOPPING_ROUNDS = 50

# From features to values, or to probabilities in the order of the sorted labels.
Predict = Callable[[pd.DataFrame], np.ndarray]


class Job(NamedTuple):
    """The training rows, a time limit, and a directory for the rival's own files."""

    X: pd.DataFrame
    y: pd.Series
    is_classification: bool
    seconds: float
    directory: Path


def fit_autogluon(job: Job) -> Predict:
    """Fit AutoGluon's best preset on its gradient boosters."""
    from autogluon.tabular import TabularPredictor

    problem_type = "regression"
    if job.is_classification:
        problem_type = "binary" if job.y.nunique() == 2 else "multiclass"
    predictor = TabularPredictor(
        job.y.name,
        problem_type=problem_type,
        eval_metric="log_loss" if job.is_classification else "mean_squared_error",
        path=str(job.directory / "autogluon"),
    ).fit(
        job.X.join(job.y),
        presets="best_v150",
        time_limit=job.seconds,
        included_model_types=["GBM", "GBM_PREP", "CAT", "XGB"],
        num_cpus=1,
    )
    if job.is_classification:
        return lambda X: predictor.predict_proba(X)[sorted(job.y.unique())].to_numpy()
    return lambda X: predictor.predict(X).to_numpy()


def fit_catboost(job: Job) -> Predict:
    """Fit CatBoost with its defaults."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator = CatBoostClassifier if job.is_classification else CatBoostRegressor
    model = estimator(thread_count=1, random_seed=_SEED, allow_writing_files=False, verbose=False)
    return _fit_with_text_categories(model, job)


def fit_chimeraboost(job: Job) -> Predict:
    """Fit ChimeraBoost with its defaults."""
    from chimeraboost import ChimeraBoostClassifier, ChimeraBoostRegressor

    estimator = ChimeraBoostClassifier if job.is_classification else ChimeraBoostRegressor
    return _fit_with_text_categories(estimator(thread_count=1, random_state=_SEED), job)


def fit_flaml(job: Job) -> Predict:
    """Run FLAML on LightGBM and XGBoost."""
    from flaml import AutoML

    automl, encode = AutoML(), _create_category_encoder(job.X)
    automl.fit(
        encode(job.X),
        job.y,
        task="classification" if job.is_classification else "regression",
        metric="log_loss" if job.is_classification else "mse",
        time_budget=job.seconds,
        estimator_list=["lgbm", "xgboost"],
        n_jobs=1,
        seed=_SEED,
    )
    predict = automl.predict_proba if job.is_classification else automl.predict
    return lambda X: np.asarray(predict(encode(X)))


def fit_optuna(job: Job) -> Predict:
    """Tune LightGBM with TPE and early stopping on a fifth of the rows, and refit on all rows."""
    import lightgbm
    import optuna
    from sklearn.model_selection import train_test_split

    encode = _create_category_encoder(job.X)
    estimator = lightgbm.LGBMClassifier if job.is_classification else lightgbm.LGBMRegressor
    fixed: dict[str, Any] = {"n_jobs": 1, "verbose": -1, "random_state": _SEED, "subsample_freq": 1}
    X_train, X_valid, y_train, y_valid = train_test_split(
        encode(job.X),
        job.y,
        test_size=0.2,
        random_state=_SEED,
        stratify=job.y if job.is_classification else None,
    )

    def run_trial(trial: optuna.Trial) -> float:
        model = estimator(
            n_estimators=10_000,
            learning_rate=trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
            num_leaves=trial.suggest_int("num_leaves", 4, 256, log=True),
            min_child_samples=trial.suggest_int("min_child_samples", 1, 100, log=True),
            subsample=trial.suggest_float("subsample", 0.5, 1),
            colsample_bytree=trial.suggest_float("colsample_bytree", 0.3, 1),
            reg_lambda=trial.suggest_float("reg_lambda", 1e-3, 30, log=True),
            **fixed,
        )
        callback = lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)
        model.fit(X_train, y_train, eval_set=[(X_valid, y_valid)], callbacks=[callback])
        trial.set_user_attr("n_estimators", model.best_iteration_)
        return next(iter(model.best_score_["valid_0"].values()))

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=_SEED))
    study.optimize(run_trial, timeout=job.seconds)
    best: Any = estimator(**study.best_params, **study.best_trial.user_attrs, **fixed)
    best.fit(encode(job.X), job.y)
    predict = best.predict_proba if job.is_classification else best.predict
    return lambda X: predict(encode(X))


def _list_categorical_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude=["number", "bool"]).columns)


def _fit_with_text_categories(model: Any, job: Job) -> Predict:
    """Fit a model that takes `cat_features` as strings without missing values."""
    names = _list_categorical_columns(job.X)

    def encode(X: pd.DataFrame) -> pd.DataFrame:
        return X.assign(**{name: X[name].astype(object).fillna("").map(str) for name in names})

    model.fit(encode(job.X), job.y, cat_features=[job.X.columns.get_loc(name) for name in names])
    predict = model.predict_proba if job.is_classification else model.predict
    return lambda X: predict(encode(X))


def _create_category_encoder(training: pd.DataFrame) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Return a function that applies the categories of `training`, and names columns safely."""
    levels = {
        name: pd.Index(training[name].dropna().unique())
        for name in _list_categorical_columns(training)
    }

    def encode(X: pd.DataFrame) -> pd.DataFrame:
        columns = {
            name: pd.Categorical.from_codes(
                index.get_indexer(pd.Index(X[name])), pd.RangeIndex(len(index))
            )
            for name, index in levels.items()
        }
        return X.assign(**columns).set_axis([f"x{i}" for i in range(X.shape[1])], axis=1)

    return encode


RIVALS = {
    "autogluon": fit_autogluon,
    "catboost": fit_catboost,
    "chimeraboost": fit_chimeraboost,
    "flaml": fit_flaml,
    "optuna": fit_optuna,
}


def run_rival(name: str, directory: Path, table_directory: Path, seconds: float) -> None:
    """Fit the rival `name` on the table in `table_directory`, and write to `directory`."""
    spec = json.loads((table_directory / "table.json").read_text(encoding="utf-8"))
    types = dict.fromkeys(spec["categories"], "category")
    X, X_test = (
        pd.read_csv(table_directory / f"{part}.csv", dtype=types) for part in ("train", "test")
    )
    y, is_classification = X.pop(spec["target"]), spec["task"] == "classification"
    start_time = perf_counter()
    predict = RIVALS[name](Job(X, y, is_classification, seconds, directory))
    fit_s = perf_counter() - start_time
    columns = (
        [f"p_{label}" for label in sorted(y.unique())] if is_classification else ["prediction"]
    )
    pd.DataFrame(predict(X_test), columns=columns).to_csv(
        directory / "predictions.csv", index=False
    )
    times = {"fit_s": fit_s, "predict_s": perf_counter() - start_time - fit_s}
    (directory / "seconds.json").write_text(json.dumps(times))


if __name__ == "__main__":
    run_rival(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), float(sys.argv[4]))
