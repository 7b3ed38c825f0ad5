"""The input and the result of a data check."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.config.schema import Column, SplitSpec
from harness.data.columns.features import Features
from harness.data.columns.inference import ColumnInterpreter
from harness.data.splitting.splits import SplitInput, label_split_units
from harness.errors import Overrides

_MAX_SAMPLE_ROWS = 10_000
_MIN_SAMPLE_ROWS = 300
_MAX_SAMPLE_CELLS = 2_000_000
_MAX_PROBE_CLASSES = 10


@dataclass(frozen=True)
class Resolution:
    """One interpretation of a data issue.

    Attributes:
        assumption: What the user asserts by choosing it.
        overrides: The config keys that select it. A list extends the user's own list.
    """

    assumption: str
    overrides: Overrides


@dataclass(frozen=True)
class DataIssue:
    """A property of the table that the user must resolve before fitting.

    Attributes:
        findings: The evidence, one paragraph for each item.
        resolutions: The alternatives, from the most to the least conservative.
    """

    findings: tuple[str, ...]
    resolutions: tuple[Resolution, ...]


@dataclass(frozen=True)
class CheckContext:
    """A prepared table, with the row samples that the checks share.

    A *feature* is a column index of `X`; a *column* is a column index of the source table.

    Attributes:
        columns: The source table and its `DataSpec`.
        features: The feature matrix and its schema.
        split_input: The target, duplicate rows, groups and times.
        cv: The requested cross-validation.
        seed: The seed of the splits.
        is_usable: False for rows whose target may be a missing-value code.
    """

    columns: ColumnInterpreter
    features: Features
    split_input: SplitInput
    cv: SplitSpec
    seed: int
    is_usable: np.ndarray

    @property
    def X(self) -> np.ndarray:
        return self.features.matrix.X

    @property
    def y(self) -> np.ndarray:
        return self.split_input.target.y

    @property
    def is_classification(self) -> bool:
        return bool(self.split_input.target.classes)

    @cached_property
    def units(self) -> np.ndarray:
        """A label for each row, equal for rows that stay on one side of every split."""
        return label_split_units(self.split_input, self.cv)

    @cached_property
    def shuffled_rows(self) -> np.ndarray:
        """The indexes of the usable rows, in random order."""
        return np.random.default_rng(0).permutation(np.flatnonzero(self.is_usable))

    @cached_property
    def probe_rows(self) -> np.ndarray:
        """`shuffled_rows` of the most frequent classes, since each class adds a tree per round."""
        rows = self.shuffled_rows
        if len(self.split_input.target.classes) <= _MAX_PROBE_CLASSES:
            return rows
        frequent_classes = np.argsort(-np.bincount(self.y))[:_MAX_PROBE_CLASSES]
        return rows[np.isin(self.y[rows], frequent_classes)]

    @cached_property
    def dropped_columns(self) -> list[int]:
        """The columns in `data.drop`, other than the target."""
        table, spec = self.columns.table, self.columns.spec
        return [
            column
            for column in sorted(table.find_columns(spec.drop, "data.drop"))
            if table.names[column] != self.split_input.target.name
        ]

    @cached_property
    def kept_columns(self) -> set[int]:
        """The columns in `data.keep`."""
        return self.columns.table.find_columns(self.columns.spec.keep, "data.keep")

    def get_sample_size(self, max_rows: int = _MAX_SAMPLE_ROWS) -> int:
        """Return `max_rows`, reduced for a wide table."""
        return min(max_rows, max(_MAX_SAMPLE_CELLS // self.X.shape[1], _MIN_SAMPLE_ROWS))

    def get_column_name(self, column: int) -> str:
        """Return the name of `column`."""
        return self.columns.table.names[column]

    def get_feature_name(self, feature: int) -> str:
        """Return the name of the column from which `feature` was read."""
        return self.get_column_name(self.features.column_indexes[feature])

    def get_column_reference(self, column: int) -> Column:
        """Return the name or index that identifies `column` in an override."""
        return self.columns.table.get_column_reference(column)

    def create_interpreter(self) -> ColumnInterpreter:
        """Return a separate interpreter, whose parsing events do not reach the dataset."""
        return ColumnInterpreter(self.columns.table, self.columns.spec)
