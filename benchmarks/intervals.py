"""Measure the coverage of `predict interval=` on rows that the sweep never saw.

python -m benchmarks.intervals FILE TARGET [KEY=VALUE ...]

It shuffles up to 9,000 rows of a CSV file, sweeps two thirds, and predicts the rest.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.predicting import run_harness

MAX_ROWS = 9_000
SWEEP = ("algorithms=lightgbm", "learning_rate=0.1", "n_estimators=200", "max_depth=5")


def measure_coverage(
    frame: pd.DataFrame, target: str, coverage: float, overrides: list[str]
) -> pd.DataFrame:
    """Return the test rows of `frame` with their intervals, and whether each `is_covered`."""
    frame = frame.sample(min(len(frame), MAX_ROWS), random_state=0)
    training_count = len(frame) * 2 // 3
    with tempfile.TemporaryDirectory() as name:
        training, test, out = (Path(name, f"{stem}.csv") for stem in ("training", "test", "out"))
        frame[:training_count].to_csv(training, index=False)
        frame[training_count:].to_csv(test, index=False)
        keys = (f"data.path={training}", f"data.target={target}", f"output={name}")
        run_harness(*keys, "data.task=regression", "cv.independent=true", *SWEEP, *overrides)
        (manifest,) = Path(name).glob("*/manifest.json")
        run_harness("predict", manifest.parent, test, f"interval={coverage}", f"to={out}")
        table = pd.read_csv(out)
    is_covered = table[target].between(table["prediction_low"], table["prediction_high"])
    return table.assign(is_covered=is_covered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("target")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--coverage", type=float, default=0.8)
    parser.add_argument("--separator", default=",")
    args = parser.parse_args()
    frame = pd.read_csv(args.file, sep=args.separator)
    table = measure_coverage(frame, args.target, args.coverage, args.overrides)
    quarters = table.groupby(pd.qcut(table["prediction"].rank(method="first"), 4))["is_covered"]
    by_quarter = ", ".join(f"{value:.2f}" for value in quarters.mean())
    print(f"| {len(table):,} | {table['is_covered'].mean():.3f} | {by_quarter} |")


if __name__ == "__main__":
    main()
