"""The prepared dataset: its feature matrix, row hashes and fingerprint."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from harness.data.columns.schema import CategoryReader, NumberReader, Schema, is_lossy_in_pandas
from harness.records import (
    BASIC_KINDS,
    NO_TEXTS,
    ColumnTypes,
    DataEvent,
    FeaturePlan,
    Split,
    TaskType,
    Texts,
    TrainingData,
)

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio: odd and well mixed
_NAN_BITS = np.float64(np.nan).view(np.uint64)
_BLOCK_CELLS = 3_000_000


@dataclass(frozen=True)
class Dataset:
    """A table that is ready for fitting.

    Attributes:
        name: The dataset's name in the sweep.
        task: Classification or regression.
        X: The float64 features. NaN is missing; a categorical column holds table-wide codes.
        y: Class indexes into `classes`, or float64 values.
        weight: The sample weights, if `data.weight` is set.
        rows: The index of each row among the data rows of the source.
        target: The name of the target column.
        features: The names of the columns of `X`.
        categorical: The indexes of the categorical features.
        classes: The class labels in order; empty for regression.
        fingerprint: A hash of the prepared values, independent of the file format.
        splits: The training, validation and test rows of each fold.
        events: What preparation did and found, in display order.
        schema: Converts new rows to the representation of `X`.
        texts: The strings to which `X` refers. It and the other fields are as in `TrainingData`.
    """

    name: str
    task: TaskType
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    rows: np.ndarray
    target: str
    features: tuple[str, ...]
    categorical: tuple[int, ...]
    classes: tuple[object, ...]
    fingerprint: str
    splits: tuple[Split, ...]
    events: tuple[DataEvent, ...]
    schema: Schema
    texts: Texts = field(default_factory=dict)
    column_types: ColumnTypes = field(default_factory=ColumnTypes)
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    units: np.ndarray | None = None

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages on findings that may inflate the scores."""
        return tuple(event.message for event in self.events if event.kind == "warning")

    @property
    def verbatim_columns(self) -> tuple[str, ...]:
        """The features, and the target, whose values a plain `pandas.read_csv` would change."""
        names = [
            name
            for name, reader in self.schema.readers.items()
            if (isinstance(reader, NumberReader) and reader.has_dotted_thousands)
            or (
                isinstance(reader, CategoryReader)
                and is_lossy_in_pandas([*reader.levels, *reader.aliases])
            )
        ]
        if is_lossy_in_pandas(list(map(str, self.classes))):
            names.append(self.target)
        return tuple(names)

    def to_training_data(self) -> TrainingData:
        """Return the part of the dataset that workers need, with the basic kinds of feature."""
        kinds = [kind for kind in BASIC_KINDS if getattr(self.column_types, kind)]
        shared = self.task, self.X, self.y, self.categorical, len(self.classes), self.splits
        return TrainingData(
            *shared,
            self.features,
            tuple(map(str, self.classes)),
            self.weight,
            texts=self.texts,
            column_types=self.column_types,
            feature_plan=FeaturePlan(tuple(kinds)),
            groups=self.groups,
            times=self.times,
            units=self.units,
        )


@dataclass(frozen=True)
class FeatureMatrix:
    """The features as float64.

    Attributes:
        X: The values, of shape (rows, features).
        hashes: A 64-bit hash of each row.
        missing_counts: The number of missing values in each column.
    """

    X: np.ndarray
    hashes: np.ndarray
    missing_counts: np.ndarray


def build_matrix(columns: Sequence[Callable[[slice], np.ndarray]], row_count: int) -> FeatureMatrix:
    """Assemble and hash the feature matrix, one block of rows at a time.

    Args:
        columns: For each feature, a function that returns its values for a slice of the rows.
        row_count: The number of rows.
    """
    X, hashes = np.empty((row_count, len(columns))), np.empty(row_count, np.uint64)

    def fill_block(rows: slice) -> np.ndarray:
        block = np.empty((len(columns), rows.stop - rows.start))
        missing_counts = np.empty(len(columns), np.int64)
        for index, (values, get_values) in enumerate(zip(block, columns, strict=True)):
            np.add(get_values(rows), 0.0, out=values)  # -0.0 becomes 0.0
            missing_counts[index] = count = np.count_nonzero(np.isnan(values))
            if count and count != np.count_nonzero(values.view(np.uint64) == _NAN_BITS):
                values[np.isnan(values)] = np.nan  # other NaN bit patterns would hash differently
        X[rows], hashes[rows] = block.T, hash_rows(block)
        return missing_counts

    # Odd, because transposing thrashes the cache when the stride is a power of two.
    size = max(_BLOCK_CELLS // len(columns), 2000) | 1
    blocks = (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        missing_counts = np.sum(list(pool.map(fill_block, blocks)), axis=0)
    return FeatureMatrix(X, hashes, missing_counts)


def hash_rows(columns: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of `columns`, which has the shape (features, rows).

    A collision only keeps the two rows on the same side of each split.
    """
    state = np.zeros(columns.shape[1], np.uint64)
    for bits in columns.view(np.uint64):
        state += bits
        state ^= state >> np.uint64(32)  # round numbers differ only in their high bits
        state *= _HASH_MULTIPLIER
    return state


def label_duplicate_rows(hashes: np.ndarray) -> np.ndarray:
    """Return a label from 0 for each row, equal for rows with equal `hashes`."""
    if np.diff(np.sort(hashes)).all():  # faster than factorizing when all rows are distinct
        return np.arange(len(hashes))
    return pd.factorize(hashes)[0]


def compute_fingerprint(
    hashes: np.ndarray,
    y: np.ndarray,
    task: str,
    categorical: tuple[int, ...],
    weight: np.ndarray | None = None,
    texts: Texts = NO_TEXTS,
) -> str:
    """Return 16 hex digits that identify a dataset, given its row `hashes` and its attributes."""
    digest = hashlib.sha256(repr((task, categorical)).encode())
    digest.update(hashes.astype("<u8").data)
    digest.update((y + 0.0).astype("<f8").data)
    if weight is not None:
        digest.update(weight.astype("<f8").data)
    for strings in texts.values():
        digest.update("\0".join(strings).encode(errors="replace"))
    return digest.hexdigest()[:16]
