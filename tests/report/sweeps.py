"""Sweeps for the report's tests, mostly synthetic, including edge cases."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_struct

from harness.analysis.leaderboard import build_leaderboards
from harness.records import DataEvent, Machine
from harness.report.compose import compose_report
from harness.report.figures import load_vega_script
from harness.report.markdown import render_markdown
from harness.report.page import render_page
from harness.training.metrics import SCORE_COLUMNS
from tests.analysis.synthetic import (
    build_dataset_record,
    build_synthetic_sweep,
    mark_failed,
    replace_manifest_fields,
)
from tests.sweeps import run_fits

MARKUP_NAMES = (
    "<script>document.title='owned'</script>",
    '"><img src=x onerror=alert(1)>',
    "=1+1|a*b*_c_`d`",
    "[link](http://x.invalid) www.x.invalid ![i](y) &amp; $x$ ~~s~~ \\",
    "../../up {{ 7*7 }}",
    "1. 数据 #",
)


def compose_document(results):
    return compose_report(results, build_leaderboards(results))


def render_text(results):
    return render_markdown(compose_document(results))


def render_html(results):
    return render_page(compose_document(results), load_vega_script())


def build_small_sweep(directory, record=None, algorithms=("scratch_gbm", "xgboost"), **grid):
    datasets = {"table": record or build_dataset_record()}
    grid = {"rates": (0.1, 0.3, 1.0), "sizes": (10, 100)} | grid
    return build_synthetic_sweep(directory, datasets, dict.fromkeys(algorithms, 0), **grid)


def build_markup_sweep(directory):
    text = " ".join(MARKUP_NAMES)
    events = [DataEvent("user_decision", name) for name in MARKUP_NAMES]
    events.append(DataEvent("warning", f"{text}\n\n# h\x00"))
    record = replace_struct(build_dataset_record(), target=text, events=tuple(events))
    results = build_synthetic_sweep(
        directory,
        dict.fromkeys(MARKUP_NAMES, record),
        dict.fromkeys(MARKUP_NAMES[:4], 0),
        (0.1, 1.0),
        (5, 10),
    )
    results = replace_manifest_fields(results, name=text, arguments=(f"name=\n```\n{text}",))
    return mark_failed(results, "learning_rate == 1 and fold == 0", error=text)


def build_failed_sweep(directory):
    return mark_failed(
        build_synthetic_sweep(
            directory, {"a": build_dataset_record(), "b": build_dataset_record()}
        ),
        "fold >= 0",
    )


def build_diverged_sweep(
    directory, value=np.inf, where="learning_rate >= 0.3 or algorithm == 'xgboost'"
):
    results = build_small_sweep(directory, build_dataset_record("regression"), sizes=(10, 500))
    for table in results.cells, results.curves:
        table.loc[table.eval(where), list(SCORE_COLUMNS)] = value
    return results


def build_constant_sweep(directory):
    results = build_diverged_sweep(directory, 0.0, "fold >= 0")
    for table in results.cells, results.curves:
        table["train_time_s"] = 0.0
    return results


def build_two_machine_sweep(directory):
    results = build_small_sweep(directory, algorithms=["scratch_gbm", "xgboost", "lightgbm"])
    results.cells.loc[results.cells["algorithm"] == "xgboost", "machine"] = "m2"
    other = Machine(cpu="Other CPU", cores=64, system="Linux")
    return replace_manifest_fields(results, hardware=results.manifest.hardware | {"m2": other})


def build_suite_sweep(directory, dataset_count, algorithm_count, **grid):
    tasks = ["classification", "regression"] * dataset_count
    datasets = {f"table{i}": build_dataset_record(tasks[i]) for i in range(dataset_count)}
    algorithms = {f"booster{i}": 0.004 * i for i in range(algorithm_count)}
    return build_synthetic_sweep(directory, datasets, algorithms, **grid)


def build_single_cell_sweep(directory):
    results = build_small_sweep(directory, rates=[0.1], sizes=[30])
    return replace(results, curves=results.curves[:0])


def add_importances(results, importances):
    """Return `results` with a permutation importance and spread for each feature name."""
    rows = [
        {"dataset": "table", "feature": name, "importance": value, "spread": spread}
        | {"algorithm": "xgboost", "shuffles": 5, "training_share": 1.0}
        for name, (value, spread) in importances.items()
    ]
    return replace(results, importance=pd.DataFrame(rows))


@cache
def tune_churn_table():
    """Return a real tuning sweep in time order. Few customers on a two-year contract churn."""
    rng, row_count = np.random.default_rng(0), 1500
    table = pd.DataFrame(
        {
            "date": pd.date_range("2023-01-01", periods=row_count, freq="12h"),
            "signup": np.datetime64("2015-01-01") + rng.integers(0, 2500, row_count),
            "contract": rng.choice(["monthly", "two years"], row_count),
            "charges": rng.normal(size=row_count),
        }
    )
    logit = table["charges"] - 3 * (table["contract"] == "two years")
    logit -= 0.4 * (table["signup"].dt.year - 2019)
    table["y"] = np.where(logit + rng.logistic(size=row_count) > 0, "churned", "stayed")
    with TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory, "churn.csv"), index=False)
        data = [f"data.path={path}", "data.target=y", "cv.time=date", "cv.folds=3"]
        search = ["algorithms=[lightgbm,xgboost]", "search.trials=3", "max_trees=30"]
        return run_fits(
            Path(directory), "+sweep=tune", "features=basic", "workers=1", *data, *search
        )


EDGE_CASES = {
    "no grid": build_single_cell_sweep,
    "all failed": build_failed_sweep,
    "infinite": build_diverged_sweep,
    "huge": lambda directory: build_diverged_sweep(directory, 1e308),
    "not a number": lambda directory: build_diverged_sweep(directory, np.nan),
    "nothing is a number": lambda directory: build_diverged_sweep(directory, np.nan, "fold >= 0"),
    "constant": build_constant_sweep,
    "two machines": build_two_machine_sweep,
    "one cell": lambda directory: build_small_sweep(
        directory, algorithms=["xgboost"], rates=[0.1], sizes=[1]
    ),
    "one split": lambda directory: build_small_sweep(directory, build_dataset_record(folds=1)),
    "no validation": lambda directory: build_small_sweep(
        directory, build_dataset_record(folds=1, n_valid=0)
    ),
    "forest": lambda directory: build_small_sweep(directory, algorithms=["random_forest"]),
    "depths": lambda directory: build_small_sweep(
        directory, algorithms=["a", "random_forest"], depths=(2, 5)
    ),
    "long grid": lambda directory: build_small_sweep(
        directory, algorithms=["a"], sizes=range(10, 400, 10)
    ),
    "five datasets": lambda directory: build_suite_sweep(
        directory, 5, 3, rates=(0.3, 1.0, 2.0), sizes=(50,)
    ),
    "markup": build_markup_sweep,
}
