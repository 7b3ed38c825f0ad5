"""A sweep's results directory: the one source of the report and of what MLflow shows."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pandas as pd

from harness.errors import InputError
from harness.records import HYPERPARAMETER_COLUMNS, N_ESTIMATORS
from harness.storage.files import write_atomically
from harness.storage.manifest import Manifest, read_manifest
from harness.storage.spreadsheet import read_csv, to_csv
from harness.training.metrics import OPTIONAL_COLUMNS, SCORE_COLUMNS

# The tables that a sweep may lack, by attribute of `SweepResults`.
_OPTIONAL_FILES = {
    "predictions": "predictions.parquet",
    "validation": "validation_predictions.parquet",
    "importance": "importance.csv",
    "effects": "effects.csv",
    "segments": "segments.csv",
    "periods": "periods.csv",
}
_OPTIONAL_TEXT_COLUMNS = [
    "dataset",
    "feature",
    "algorithm",
    "kind",
    "label",
    "class",
    "column",
    "metric",
]

# An axis that an algorithm does not apply is NaN, so group with dropna=False.
CURVE_KEY = ["dataset", *HYPERPARAMETER_COLUMNS]
CELL_KEY = [*CURVE_KEY, N_ESTIMATORS]
SPLIT_KEY = ["repeat", "fold"]
CURVE_MEASURES = ["n_trees", "train_time_s", *SCORE_COLUMNS]
# The last two are measured on a dataset's first split only.
CELL_MEASURES = [*CURVE_MEASURES, "predict_us_per_row", "model_bytes"]
# Empty in a grid.
TRIAL_COLUMNS = ["trial", "origin", "spent_s", "leads"]

_ROW_KEY = [*(name for name in CELL_KEY if name != "params"), *SPLIT_KEY]
_HOST_COLUMNS = ["machine", "host", "error"]
# Columns of later formats come last, since a user's program may select columns by index.
# In curves, `n_estimators` is the round, and only fits that finished have rows.
CURVE_COLUMNS = sorted([*_ROW_KEY, *CURVE_MEASURES, "params"], key=OPTIONAL_COLUMNS.__contains__)
CELL_COLUMNS = sorted(
    [*_ROW_KEY, "status", *CELL_MEASURES, *_HOST_COLUMNS, "params", "stop", *TRIAL_COLUMNS],
    key=OPTIONAL_COLUMNS.__contains__,
)
CELL_COLUMNS.append("train_rows")  # of a trial on a subsample
TEXT_COLUMNS = ["dataset", "algorithm", "params", "status", "stop", "origin", *_HOST_COLUMNS]
COLUMN_TYPES = (
    dict.fromkeys(CELL_COLUMNS, "float64")
    | dict.fromkeys([N_ESTIMATORS, *SPLIT_KEY], "int64")
    | dict.fromkeys(TEXT_COLUMNS, "str")
)
# The values of the columns that a stored table may lack.
_COLUMN_DEFAULTS = {"params": "{}", "stop": "", "origin": ""} | dict.fromkeys(
    [*SCORE_COLUMNS, "trial", "spent_s", "leads", "train_rows"], float("nan")
)


@dataclass(frozen=True)
class SweepResults:
    """The content of a results directory.

    Attributes:
        directory: Its path.
        manifest: The sweep's description.
        cells: The scores of each cell on each split, or of each tuning trial.
        curves: The scores at each checkpoint.
        predictions: The test predictions of what each algorithm selected in each fold.
        validation: The same on the validation rows.
        importance: The permutation importance of each recommended model.
        effects: The partial dependence on its most important columns.
        segments: Its out-of-fold scores by segment.
        periods: Under `cv.time`, its mean prediction and the mean target by period.
    """

    directory: Path
    manifest: Manifest
    cells: pd.DataFrame
    curves: pd.DataFrame
    predictions: pd.DataFrame = field(default_factory=pd.DataFrame)
    validation: pd.DataFrame = field(default_factory=pd.DataFrame)
    importance: pd.DataFrame = field(default_factory=pd.DataFrame)
    effects: pd.DataFrame = field(default_factory=pd.DataFrame)
    segments: pd.DataFrame = field(default_factory=pd.DataFrame)
    periods: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def finished_row_count(self) -> int:
        return int((self.cells["status"] == "ok").sum())


def write_results(results: SweepResults) -> None:
    """Write the files of `results` that changed, and then remove the outdated report.

    The manifest is written last, so a directory that has one is complete.
    """
    files = {
        "cells.csv": to_csv(results.cells),
        "curves.parquet": results.curves.to_parquet(index=False),
    }
    for attribute, name in _OPTIONAL_FILES.items():
        if len(table := getattr(results, attribute)):
            files[name] = to_csv(table) if name.endswith(".csv") else table.to_parquet(index=False)
        else:  # an earlier run's table would describe another model
            (results.directory / name).unlink(missing_ok=True)
    files["manifest.json"] = msgspec.json.format(msgspec.json.encode(results.manifest)) + b"\n"
    for name, content in files.items():
        path = results.directory / name
        if not path.is_file() or path.read_bytes() != content:
            (results.directory / "report.html").unlink(missing_ok=True)
            write_atomically(path, content)


def has_report(directory: Path) -> bool:
    """Return whether `directory` has a complete report."""
    names = ("summary.csv", "report.md", "figures", "report.html")
    return all((directory / name).exists() for name in names)


def read_results(directory: Path) -> SweepResults:
    """Read the sweep in `directory`, whatever its format and whichever metrics it recorded.

    Raises:
        InputError: If a file is absent or corrupt.
    """
    manifest = read_manifest(directory)
    try:
        cells = _align_columns(read_csv(directory / "cells.csv", TEXT_COLUMNS), CELL_COLUMNS)
        curves = _align_columns(pd.read_parquet(directory / "curves.parquet"), CURVE_COLUMNS)
        if len(cells) != manifest.cell_rows:
            raise ValueError(f"cells.csv has {len(cells):,} rows of {manifest.cell_rows:,}")
        optional = {
            attribute: _read_optional_table(path)
            for attribute, name in _OPTIONAL_FILES.items()
            if (path := directory / name).exists()
        }
        return SweepResults(directory, manifest, cells.astype(COLUMN_TYPES), curves, **optional)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"The tables in {directory} cannot be read ({error}). "
            "Run the sweep again to restore them."
        ) from error


def mask_stopped_sizes(table: pd.DataFrame) -> pd.DataFrame:
    """Set `n_estimators` to 0 where early stopping selected it, for grouping by `CELL_KEY`."""
    if "stop" not in table:
        return table
    return table.assign(**{N_ESTIMATORS: table[N_ESTIMATORS].where(table["stop"] == "", 0)})


def _read_optional_table(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    segment_value = ["value"] if path.name == _OPTIONAL_FILES["segments"] else []
    return read_csv(path, [*_OPTIONAL_TEXT_COLUMNS, *segment_value])


def _align_columns(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Add those of `columns` that were introduced later, and keep any unknown ones at the end."""
    missing = {k: v for k, v in _COLUMN_DEFAULTS.items() if k in columns and k not in table}
    unknown = [name for name in table.columns if name not in columns]
    return pd.concat([table, pd.DataFrame(missing, table.index)], axis=1)[[*columns, *unknown]]
