"""Time `predict` on a large CSV file against pandas' reading and writing, plus the model.

python -m benchmarks.predicting [--rows N] [--columns N] [--kind KIND ...]
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.reading import KINDS, measure_min_seconds, write_table
from harness.inference.model_store import ModelStore
from harness.inference.predictor import OutputOptions
from harness.inference.selection import resolve_model
from harness.storage.results import read_results

TRAINING_ROWS = 20_000
SWEEP = ("algorithms=lightgbm", "learning_rate=0.1", "n_estimators=100", "cv.folds=2")


def run_harness(*arguments: object) -> None:
    """Run `python -m harness` with `arguments`, and raise if it fails."""
    command = [sys.executable, "-m", "harness", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def measure_seconds(
    directory: Path, kind: str, row_count: int, column_count: int, repeats: int
) -> list[float]:
    """Return the times of pandas, of the model on encoded rows, and of the whole command."""
    training, new, out = (directory / f"{name}.csv" for name in ("training", "new", "out"))
    write_table(training, kind, TRAINING_ROWS, column_count)
    write_table(new, kind, row_count, column_count)
    run_harness(f"data.path={training}", "data.target=y", f"output={directory}", *SWEEP)
    results = read_results(next(directory.glob("*/manifest.json")).parent)
    store = ModelStore.from_keys(results, {}, lambda message: None)
    predictor = store.load_or_refit(resolve_model(results, {})).predictor
    ((_, pipeline),) = predictor.members
    rows = predictor.read_rows(new)
    X = pipeline.encode(rows.X, rows.texts)
    added = predictor.compute_columns(rows, OutputOptions())
    dialect = {"sep": ";", "decimal": ","} if kind == "european" else {}
    actions = (
        lambda: pd.read_csv(new, **dialect).assign(**added).to_csv(out, index=False),
        partial(pipeline.predict_encoded, X),
        partial(run_harness, "predict", results.directory, new, f"to={out}"),
    )
    return [measure_min_seconds(action, repeats) for action in actions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=17)
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    print("| Table | pandas (s) | The model (s) | `predict` (s) | Ratio |")
    print("|---|---|---|---|---|")
    for kind in args.kind:
        with tempfile.TemporaryDirectory() as directory:
            pandas_s, model_s, command_s = measure_seconds(
                Path(directory), kind, args.rows, args.columns, args.repeats
            )
        ratio = command_s / (pandas_s + model_s)
        print(
            f"| {kind} | {pandas_s:.1f} | {model_s:.1f} | {command_s:.1f} | {ratio:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
