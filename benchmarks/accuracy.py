"""Compare the test loss of our gradient boosting and the libraries' under the same search."""

import argparse
import importlib.util
import itertools
import math
import statistics
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from scipy.stats import qmc
from threadpoolctl import threadpool_limits

from benchmarks.estimators.cases import ADULT, CALIFORNIA, Case
from benchmarks.estimators.models import GRADIENT_BOOSTERS, OURS, get_validation_arguments
from benchmarks.estimators.printing import Row, print_table
from benchmarks.estimators.tables import Bundled, File, Real, Table

TRIAL_COUNT, FOLD_COUNT, MAX_ROUNDS, EARLY_STOPPING_ROUNDS = 25, 5, 1000, 30


class Fold(NamedTuple):
    train: Table
    valid: Table
    test: Table


def generate_folds(table: Table, seed: int) -> Iterator[Fold]:
    """Yield the folds of `table`. A fifth of each fold's training rows is used for validation."""
    rng = np.random.default_rng(seed)
    parts = np.array_split(rng.permutation(len(table.y)), FOLD_COUNT)
    for index, test in enumerate(parts):
        rest = rng.permutation(np.concatenate(parts[:index] + parts[index + 1 :]))
        valid, train = np.split(rest, [len(rest) // 5])
        yield Fold(table.take_rows(train), table.take_rows(valid), table.take_rows(test))


def sample_cases(source: Real, seed: int) -> Iterator[Case]:
    """Yield hyperparameters for `source` from a Latin hypercube, which covers each range evenly."""

    def interpolate_log(fraction: float, low: float, high: float) -> float:
        return low * math.exp(fraction * math.log(high / low))

    for rate, leaves, rows, l2, *shares in qmc.LatinHypercube(6, seed=seed).random(TRIAL_COUNT):
        yield Case(
            "trial",
            source,
            depth=None,
            rounds=MAX_ROUNDS,
            early_stopping_rounds=EARLY_STOPPING_ROUNDS,
            learning_rate=interpolate_log(rate, 0.02, 0.3),
            leaves=round(interpolate_log(leaves, 4, 256)),
            min_samples_leaf=round(interpolate_log(rows, 1, 100)),
            l2_regularization=interpolate_log(l2, 0.01, 30),
            row_fraction=0.5 + 0.5 * shares[0],
            column_fraction=0.3 + 0.7 * shares[1],
        )


def run_trial(name: str, case: Case, fold: Fold) -> tuple[float, np.ndarray]:
    """Fit the library `name` with `case`; return the validation loss and each test row's loss."""
    model = GRADIENT_BOOSTERS[name](case, fold.train)
    model.fit(fold.train.X, fold.train.y, **get_validation_arguments(name, fold.valid))
    return _compute_row_losses(model, fold.valid).mean(), _compute_row_losses(model, fold.test)


def run_catboost_defaults(fold: Fold) -> np.ndarray:
    """Return each test row's loss of CatBoost with its default hyperparameters."""
    import catboost

    def cast_categories_to_text(table: Table) -> Table:  # CatBoost rejects missing categories
        X = (
            table.X.assign(**{j: table.X[j].astype(str).fillna("") for j in categorical})
            if categorical
            else table.X
        )
        return Table(X, table.y, table.class_count)

    is_frame = hasattr(fold.train.X, "columns")
    categorical = list(fold.train.X.select_dtypes("category")) if is_frame else []
    train, valid, test = map(cast_categories_to_text, fold)
    estimator = catboost.CatBoostClassifier if train.class_count else catboost.CatBoostRegressor
    model = estimator(cat_features=categorical, thread_count=1, allow_writing_files=False)
    model.fit(train.X, train.y, **get_validation_arguments("CatBoost", valid))
    return _compute_row_losses(model, test)


def _compute_row_losses(model: Any, table: Table) -> np.ndarray:
    """Return the squared errors or log losses at the round with the best validation loss."""
    method = "predict_proba" if table.class_count else "predict"
    if hasattr(
        model, "validation_score_"
    ):  # HistGradientBoosting keeps the rounds after the best one
        stages = getattr(model, f"staged_{method}")(table.X)
        output = next(itertools.islice(stages, model.validation_score_[1:].argmax(), None))
    else:
        output = getattr(model, method)(table.X)
    if not table.class_count:
        return (output - table.y) ** 2
    return -np.log(np.maximum(output[np.arange(len(table.y)), table.y], 1e-15, dtype=float))


PEERS = ["LightGBM", "XGBoost", "HistGB"]
_BIKE_DROPPED_COLUMNS = ("instant", "dteday", "casual", "registered")
# Each table, and the number of folds to run.
TABLES: dict[str, tuple[Real, int]] = {
    "california": (CALIFORNIA, 2),
    "bike_sharing": (
        File("bike_sharing_hour.csv.gz", 16, dropped_columns=_BIKE_DROPPED_COLUMNS),
        1,
    ),
    "adult": (ADULT, 1),
    "bank": (File("bank-full.csv.gz", 16, separator=";"), 1),
    "wine_quality": (File("winequality-white.csv", 11, separator=";"), 1),
    "digits": (Bundled("digits"), 1),
    "concrete": (File("Concrete_Data.xls", 8), 2),
    "credit": (File("credit-g.arff", 20), 2),
    "titanic": (
        File("titanic.csv", 1, dropped_columns=("PassengerId", "Name", "Ticket"), has_labels=True),
        2,
    ),
    "diabetes": (Bundled("diabetes"), 2),
}


def compute_losses_by_fold(
    source: Real, fold_count: int, directory: Path, memory: joblib.Memory
) -> Iterator[pd.DataFrame]:
    """Yield, for each fold, each library's test row losses of its best trial on validation rows."""
    for index, fold in enumerate(
        itertools.islice(generate_folds(source.load_table(directory), 0), fold_count)
    ):
        losses = {}
        for name in [OURS, *PEERS]:
            run = run_trial if name == OURS else memory.cache(run_trial)
            trials = (run(name, case, fold) for case in sample_cases(source, index))
            losses[name] = min(trials, key=lambda trial: trial[0])[1]
        if importlib.util.find_spec("catboost"):
            losses["CatBoost's defaults"] = memory.cache(run_catboost_defaults)(fold)
        yield pd.DataFrame(losses)


def format_table_row(name: str, losses: pd.DataFrame) -> Row:
    """Return the mean `losses` on the table `name`, and ours relative to the best peer's."""
    means = losses.mean()
    best = means[PEERS].idxmin()
    excess = (losses[OURS] - losses[best]) / means[best]
    return (
        {"table": name, "test rows": f"{len(losses):,}"}
        | {model: f"{mean:.4g}" for model, mean in means.items()}
        | {"ours against the best of three": f"{excess.mean():+.1%} ± {excess.sem():.1%}"}
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of: {', '.join(TABLES)}")
    parser.add_argument("--data", type=Path, required=True, help="directory with the tables' files")
    parser.add_argument("--cache", type=Path, help="directory that caches the libraries' trials")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"unknown tables: {', '.join(unknown)}")

    warnings.filterwarnings("ignore", "X does not have valid feature names")
    memory, results = joblib.Memory(arguments.cache, verbose=0), {}
    with threadpool_limits(1):
        for name in arguments.tables or TABLES:
            print(f"Running {name}", file=sys.stderr)
            results[name] = pd.concat(compute_losses_by_fold(*TABLES[name], arguments.data, memory))
    print_table("Test MSE or log loss", itertools.starmap(format_table_row, results.items()))

    means = pd.DataFrame({name: losses.mean() for name, losses in results.items()})
    means.loc["the best of three"] = np.min(means.loc[PEERS], axis=0)
    ratios = (means.loc[OURS] / means.drop(OURS)).apply(statistics.geometric_mean, axis=1)
    print_table(
        "Our loss against each, in the geometric mean",
        [{model: f"{ratio - 1:+.1%}" for model, ratio in ratios.items()}],
    )


if __name__ == "__main__":
    main()
