"""Time reading and preparing a large CSV file against `pandas.read_csv` alone.

python -m benchmarks.reading [--rows N] [--columns N] [--kind KIND ...]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from harness.config.schema import DataSpec, SplitSpec
from harness.data.loading import load_dataset

KINDS = ("floats", "integers", "mixed", "european")


def make_column(kind: str, index: int, row_count: int, rng: np.random.Generator) -> pa.Array:
    """Generate a column. A mixed table has an id, a date, ten categories and missing values."""
    if kind == "integers":
        return pa.array(rng.integers(0, 100, row_count))
    if kind == "mixed" and index == 0:
        return pa.array(np.char.add("C", rng.permutation(row_count).astype(str)))
    if kind == "mixed" and index == 1:
        return pa.array(rng.integers(10_000, 20_000, row_count).astype("datetime64[D]"))
    if kind == "mixed" and index < 12:
        levels = pa.array([f"level {level}" for level in range(2**index)])
        return levels.take(rng.integers(0, len(levels), row_count))
    is_missing = rng.random(row_count) < 0.05 if kind == "mixed" else None
    return pa.array(rng.normal(size=row_count).round(6), mask=is_missing)


def write_table(path: Path, kind: str, row_count: int, column_count: int) -> None:
    rng = np.random.default_rng(0)
    table = {
        f"x{index}": make_column(kind, index, row_count, rng) for index in range(column_count - 1)
    }
    table["y"] = pa.array(rng.integers(0, 2, row_count))
    pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    if kind == "european":
        path.write_bytes(path.read_bytes().translate(bytes.maketrans(b",.", b";,")))


def measure_min_seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Table | MB | pandas.read_csv (s) | Read, prepare and split (s) | Ratio |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for kind in args.kind:
            write_table(path, kind, args.rows, args.columns)
            dialect = {"sep": ";", "decimal": ","} if kind == "european" else {}
            spec = DataSpec(path=str(path), target="y")
            pandas_s = measure_min_seconds(partial(pd.read_csv, path, **dialect), args.repeats)
            harness_s = measure_min_seconds(
                partial(load_dataset, kind, spec, SplitSpec(), 0, Path(directory)), args.repeats
            )
            size = path.stat().st_size / 1e6
            ratio = harness_s / pandas_s
            print(f"| {kind} | {size:.0f} | {pandas_s:.2f} | {harness_s:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
