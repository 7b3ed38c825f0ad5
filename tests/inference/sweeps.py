"""Small finished sweeps on generated tables, and their models."""

import numpy as np
import pandas as pd

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import recommend_model
from harness.inference import model_store
from harness.inference.selection import resolve_model
from harness.report.snippet import generate_estimator_code
from harness.storage.results import write_results
from tests.sweeps import ROOT, build_plan, run_fits_in_process

FORMAT_1 = ROOT / "tests" / "storage" / "format_1"
GRID = ("learning_rate=[0.1,0.3]", "n_estimators=[3,30]", "cv.folds=2")


class InlineProcess:
    """Replaces `ChildProcess`, so that a refit starts no process."""

    def __init__(self, threads):
        pass

    def call(self, function, *arguments):
        return function(*arguments)

    def close(self):
        pass


def generate_customers(row_count=300):
    """Return a table whose rarer class, 007, is more likely in May and with a high rate."""
    random = np.random.default_rng(0)
    month = random.choice(["apr", "may", "jun"], row_count)
    rate = random.integers(1, 60, row_count)
    is_rare = rate + 25 * (month == "may") + random.normal(0, 8, row_count) > 55
    return pd.DataFrame(
        {
            "id": [f"{number:05}" for number in range(row_count)],
            "month": month,
            "rate": [f"{value}%" for value in rate],
            "balance": random.normal(0, 100, row_count).round(1),
            "y": np.where(is_rare, "007", "010"),
        }
    )


def run_sweep(directory, frame, *overrides, target="y", grid=GRID):
    """Save `frame` as training.csv in `directory`, and sweep it, by default with LightGBM."""
    frame.to_csv(path := directory / "training.csv", index=False)
    keys = (f"data.path={path}", f"data.target={target}", f"output={directory}", *grid)
    results = run_fits_in_process(build_plan(*keys, "algorithms=lightgbm", *overrides))
    write_results(results)
    return results


def load_predictor(results, messages=None, **keys):
    """Return the predictor that `keys` select. The store's messages are appended to `messages`."""
    notify = ([] if messages is None else messages).append
    store = model_store.ModelStore.from_keys(results, keys, notify)
    return store.load_or_refit(resolve_model(results, keys)).predictor


def run_pasted_code(results, cell=None):
    """Return the `model` of the report's code for `cell`, by default the recommended one."""
    (board,) = build_leaderboards(results)
    cell = cell or recommend_model(board).cell
    exec(generate_estimator_code(results.manifest, board.dataset, cell), namespace := {})
    return namespace["model"]
