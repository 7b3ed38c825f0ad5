"""Download the official splits of an OpenML task once, and apply them to its dataset."""

import re
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from harness.config.openml import CorruptDownloadError, download_once, fetch_url, load_task
from harness.config.schema import SplitSpec
from harness.data.splitting.splits import SplitConstraints, SplitInput, make_splits
from harness.errors import InputError
from harness.formatting import format_count
from harness.records import DataEvent, Split


def load_official_splits(
    task_id: int,
    cache_dir: Path,
    rows: np.ndarray,
    split_input: SplitInput,
    cv: SplitSpec,
    seed: int,
) -> tuple[tuple[Split, ...], list[DataEvent]]:
    """Return every fold of a task's first `cv.repeats` repeats, and an event that describes them.

    The test rows are the task's. The validation rows are a sample of its training rows.

    Args:
        task_id: The task's id on OpenML.
        cache_dir: The directory in which downloads are stored.
        rows: The index in OpenML's dataset of each usable row.
        split_input: The target of those rows.
        cv: Gives `repeats`, `valid_size` and `stratify`.
        seed: The seed of the validation samples.

    Raises:
        InputError: If the download fails, or `cv` requests splits by time or group.
    """
    if cv.time is not None or cv.group is not None:
        raise InputError(
            f"OpenML task {task_id} has its own splits, so cv.time and cv.group do not apply. "
            "Remove them, or set the dataset's openml_task to null."
        )
    url, path = load_task(task_id, cache_dir).splits_url, cache_dir / "tasks" / f"{task_id}.parquet"
    download_once(
        path, f"task {task_id}'s splits", lambda file: fetch_url(url, partial(_save_splits, file))
    )
    table, target = pd.read_parquet(path), split_input.target
    indexes, splits = pd.Index(rows), []
    classes = target.y if cv.stratify and target.classes else None
    for (repeat, fold), part in table[table["repeat"] < cv.repeats].groupby(["repeat", "fold"]):
        found = indexes.get_indexer(part["rowid"]).astype(np.int32)  # -1 for a dropped row
        is_test = (part["type"] == "TEST").to_numpy()
        train, test = (np.unique(found[mask & (found >= 0)]) for mask in (~is_test, is_test))
        if len(train) < 2 or not len(test):
            raise InputError(f"Fold {fold} of OpenML task {task_id} has too few usable rows.")
        train, valid = _hold_out_validation(train, classes, cv, seed)
        splits.append(Split(int(repeat), int(fold), train, valid, test))
    repeat_count = table["repeat"].nunique()
    message = (
        f"Official splits of OpenML task {task_id}: "
        f"{format_count(table['fold'].nunique(), 'fold')}, in {min(cv.repeats, repeat_count)} of "
        f"its {format_count(repeat_count, 'repeat')} (cv.repeats sets how many)."
    )
    return tuple(splits), [DataEvent("split", message)]


def _hold_out_validation(
    train: np.ndarray, classes: np.ndarray | None, cv: SplitSpec, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    if not cv.valid_size:
        return train, train[:0]
    rows = SplitConstraints(np.arange(len(train)), None if classes is None else classes[train])
    (holdout,) = make_splits(rows, SplitSpec(test_size=cv.valid_size, valid_size=0), seed)
    return train[holdout.train], train[holdout.test]


def _save_splits(path: Path, response: IO[bytes]) -> None:
    """Convert the ARFF file, which has millions of rows and no checksum, to Parquet."""
    header, *body = re.split(rb"(?im)^@data\s*$", response.read(), maxsplit=1)
    names = [name.decode() for name in re.findall(rb"(?im)^@attribute\s+(\w+)", header)]
    types = {"type": pa.dictionary(pa.int32(), pa.string())}
    types |= dict.fromkeys(["rowid", "repeat", "fold"], pa.int32())
    try:
        table = csv.read_csv(
            pa.BufferReader(b"".join(body)),
            csv.ReadOptions(column_names=names),
            convert_options=csv.ConvertOptions(column_types=types, include_columns=list(types)),
        ).to_pandas()
    except pa.ArrowException as error:
        raise CorruptDownloadError(f"the file is not a table of splits: {error}") from error
    if table.groupby(["repeat", "fold"], dropna=False).size().nunique() != 1:
        raise CorruptDownloadError("the file is truncated: its folds list unequal numbers of rows")
    table.to_parquet(path, index=False)
