"""The raw table that a reader returns, its size limits, and the record of its file layout."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from harness.config.schema import Column
from harness.data.messages import format_values, quote_value
from harness.errors import InputError, find_closest_match
from harness.formatting import format_override

MAX_ROWS = 20_000_000
MAX_COLUMNS = 25_000
MAX_CELLS = 500_000_000
MAX_FILE_BYTES = 8 * 10**9  # after decompression
MAX_CLASSES = 1_000
MAX_NUMBERED_CLASSES = 30  # a numeric target with more distinct values is inferred as regression
MAX_TARGET = 1e30  # XGBoost holds the target in float32
MIN_ROWS = 10

_SMALL_TABLE_CELLS = 2_000_000


@dataclass(frozen=True)
class Table:
    """Named columns before type inference.

    Attributes:
        header: The column names in the source. They may repeat or be empty.
        columns: The cells of each column.
        get_line_number: Maps a row index to the line or row number that the user sees.
        separator: The field separator of a text file.
        decimal: The decimal mark, if the source shows it.
        target: The index of the target column, if the source declares one.
        notes: Messages on how the source was decoded.
        read_raw_column: Maps a column index to its unparsed cells, if `columns` are parsed.
        date_patterns: The `strptime` patterns that the source declares, by column name.
        encoding: The encoding of a text file.
        sheet: The sheet of a workbook.
        warnings: What the source itself reports against the data, such as OpenML's status.
    """

    header: tuple[str, ...]
    columns: tuple[pa.ChunkedArray, ...]
    get_line_number: Callable[[int], int] = (1).__add__
    separator: str | None = None
    decimal: str | None = None
    target: int | None = None
    notes: tuple[str, ...] = ()
    read_raw_column: Callable[[int], pa.ChunkedArray] | None = None
    date_patterns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    sheet: str | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Convert `frame`. The default labels 0, 1, ... count as no header."""
        check_shape(*frame.shape)
        is_unnamed = list(frame.columns) == list(range(frame.shape[1]))
        header = tuple("" if is_unnamed else clean_name(label) for label in frame.columns)
        return cls(header, tuple(to_arrow_column(column) for _, column in frame.items()))

    @property
    def row_count(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def is_small(self) -> bool:
        """True if a second pass over the source, for a raw column, is cheap."""
        return self.row_count * len(self.columns) <= _SMALL_TABLE_CELLS

    @property
    def line_noun(self) -> str:
        return "line" if self.separator else "row"

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A unique name for each column. Duplicates get a numeric suffix, as in pandas."""
        names: dict[str, None] = {}
        duplicate_counts: Counter[str] = Counter()
        header_names = set(self.header)
        for index, header_name in enumerate(self.header):
            name = stem = header_name or f"column_{index}"
            while name in names or (name != header_name and name in header_names):
                duplicate_counts[stem] += 1
                name = f"{stem}.{duplicate_counts[stem]}"
            names[name] = None
        return tuple(names)

    def describe_row(self, row: int) -> str:
        """Return the location of the row with index `row`, such as "line 12"."""
        return f"{self.line_noun} {self.get_line_number(int(row))}"

    def get_raw_column(self, index: int) -> pa.ChunkedArray:
        """Return column `index` as the source spells it: "007" and "NA", not 7 and null."""
        return self.read_raw_column(index) if self.read_raw_column else self.columns[index]

    def select_columns(self, indexes: list[int]) -> Self:
        """Return the table with only the columns at `indexes`."""
        return replace(
            self,
            header=tuple(self.header[index] for index in indexes),
            columns=tuple(self.columns[index] for index in indexes),
            read_raw_column=lambda index: self.get_raw_column(indexes[index]),
        )

    def filter_rows(self, mask: np.ndarray) -> Self:
        """Return the rows where `mask` is true. They keep their line numbers."""
        if mask.all():
            return self
        rows, arrow_mask = np.flatnonzero(mask), pa.array(mask)
        # A closure over `self` would keep the unfiltered columns in memory.
        get_line, read_raw = self.get_line_number, self.read_raw_column
        return replace(
            self,
            columns=tuple(column.filter(arrow_mask) for column in self.columns),
            get_line_number=lambda row: get_line(int(rows[row])),
            read_raw_column=read_raw and (lambda index: read_raw(index).filter(arrow_mask)),
        )

    def drop_rows(self, row_numbers: tuple[int, ...]) -> Self:
        """Return the table without `row_numbers`, which count from 1."""
        return self.filter_rows(~np.isin(np.arange(1, self.row_count + 1), row_numbers))

    def get_column_reference(self, index: int) -> Column:
        """Return the name of column `index`, or the index if the name is not unique."""
        name = self.names[index]
        return index if self.header.count(name) > 1 else name

    def find_column(self, column: Column, key: str) -> int:
        """Return the index of `column`. A name takes precedence over an index.

        Args:
            column: A name or an index.
            key: The config key that holds `column`, for the error message.

        Raises:
            InputError: No column matches, or several do.
        """
        matches = self.find_matches(str(column))
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = " or ".join(format_override(key, index) for index in matches[:8])
            raise InputError(
                f"{len(matches)} columns are named {quote_value(column)}. "
                f"Use {choices} to select one by index."
            )
        if re.fullmatch(r"-?\d+", str(column)) and -len(self.names) <= int(column) < len(
            self.names
        ):
            return int(column) % len(self.names)  # a negative index counts from the end
        raise InputError(
            f"Unknown column {quote_value(column)} in {key}. {self._suggest_column(column, key)}"
        )

    def find_columns(self, columns: Iterable[Column], key: str) -> set[int]:
        """Return the indexes of `columns`, the value of the config key `key`."""
        return {self.find_column(column, key) for column in columns}

    def find_matches(self, name: str) -> list[int]:
        """Return the indexes of the columns called `name`, ignoring case and spacing if none is."""
        for names in (self.header, self.names):
            if name and name in names:
                return [index for index, other in enumerate(names) if other == name]
        key = normalize_name(name)
        return [index for index, other in enumerate(self._normalized_names) if other == key != ""]

    @cached_property
    def _normalized_names(self) -> list[str]:
        return [normalize_name(name) for name in self.header]

    def _suggest_column(self, column: Column, key: str) -> str:
        if not self.columns:
            return "The table is empty."
        index_range = f"indexes run from 0 to {len(self.names) - 1}"
        if not any(self.header):
            return f"The table has no header (data.header=true says it has), and {index_range}."
        if isinstance(column, int):
            return f"The columns are {format_values(self.names)}, and {index_range}."
        closest = find_closest_match(column, self.names)
        override = format_override(key, closest)
        suggestion = f"Did you mean {quote_value(closest)}? Then use {override} instead."
        return " ".join([suggestion, *self.notes])  # the cause may be the sheet or the encoding


@dataclass(frozen=True)
class TableOrigin:
    """The layout of the training file, which guides the reading of a file of new rows.

    Attributes:
        names: The names of all columns, features or not.
        target_index: The index of the target column.
        has_header: Whether the columns had names.
        separator: The field separator of a text file.
        encoding: The encoding of a text file.
        sheet: The sheet of a workbook.
        non_ascii_tokens: Column names and levels that help to identify an encoding.
    """

    names: tuple[str, ...] = ()
    target_index: int = 0
    has_header: bool = True
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    non_ascii_tokens: tuple[str, ...] = ()

    def count_names(self, cells: Iterable[str]) -> int:
        """Return how many of the training columns are named in `cells`."""
        return len(self._normalized_names.intersection(map(normalize_name, cells)))

    def get_column_indexes(self, column_count: int) -> list[int]:
        """Map `column_count` unnamed columns to all training columns, or all but the target.

        Returns:
            The index of each in the training table; empty if `column_count` fits neither case.
        """
        indexes = list(range(len(self.names)))
        if column_count == len(indexes) - 1:
            indexes.remove(self.target_index)
        return indexes if column_count == len(indexes) else []

    @cached_property
    def _normalized_names(self) -> frozenset[str]:
        return frozenset(map(normalize_name, self.names))


def check_shape(row_count: int, column_count: int) -> None:
    """Raise `InputError` if `row_count`, `column_count` or their product exceeds its limit."""
    for count, limit, noun in (
        (column_count, MAX_COLUMNS, "columns"),
        (row_count, MAX_ROWS, "rows"),
        (row_count * column_count, MAX_CELLS, "cells (rows × columns)"),
    ):
        if count > limit:
            raise InputError(
                f"The table has {count:,} {noun}; the limit is {limit:,}. Save a smaller sample."
            )


def check_bytes(size: int) -> None:
    """Raise `InputError` if `size`, in bytes, exceeds `MAX_FILE_BYTES`."""
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"The file holds over {MAX_FILE_BYTES / 1e9:g} GB, the limit. Save a smaller sample."
        )


def clean_name(label: object) -> str:
    """Return the column label `label` as one trimmed line; empty for pandas' "Unnamed: 0"."""
    name = " ".join(unicodedata.normalize("NFC", str(label)).strip().splitlines())
    return "" if name.startswith("Unnamed: ") and name[9:].isdecimal() else name


def normalize_name(name: str) -> str:
    """Return `name` without differences of case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def to_arrow_column(values: pd.Series) -> pa.ChunkedArray:
    """Convert `values` to Arrow. A column of mixed types becomes text."""
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    elif isinstance(getattr(values.dtype, "categories", None), pd.IntervalIndex):  # from pd.cut
        values = values.cat.rename_categories(str)
    try:
        column = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:
        column = pa.array(values.astype("str"), from_pandas=True)
    return cast_string_view(
        column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    )


def cast_string_view(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` without the string-view type, which Polars uses and Arrow cannot filter."""
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column
