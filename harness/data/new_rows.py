"""Convert new rows with the schema of the training table, and check them for drift."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from harness.config.catalog import expand_home_directory
from harness.config.conversion import convert_config
from harness.config.schema import DataSpec
from harness.data.columns.schema import (
    CategoryReader,
    CellError,
    ColumnProfile,
    DateReader,
    NumberReader,
    Reader,
    Schema,
    TextReader,
    index_strings,
)
from harness.data.columns.schema_drift import DriftDetector
from harness.data.columns.tokens import Cells
from harness.data.messages import (
    format_append_override,
    format_error_line,
    format_values,
    quote_value,
)
from harness.data.readers.files import iterate_file, read_file
from harness.data.table import Table, TableOrigin
from harness.errors import InputError, build_unknown_name_error
from harness.formatting import format_count, format_override
from harness.records import Texts

# The keys of `data` that can describe a file of new rows.
FILE_KEYS = (
    "sheet",
    "encoding",
    "separator",
    "title_rows",
    "header",
    "skip_lines",
    "decimal",
    "date_order",
    "missing",
)

_BLOCK_BYTES = 2**23
_MIN_SAMPLE_ROWS = 200
_SAMPLE_SEED = 2_718_281  # not 0, whose draws would correlate with a table generated from that seed

type InputRows = (
    pd.DataFrame | Sequence[Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]
)


@dataclass(frozen=True)
class NewRows:
    """Rows to predict.

    Attributes:
        table: The raw table, with all its columns.
        X: The features, in the representation of `Dataset.X`.
        notes: Messages on values unlike those of training.
        texts: The strings to which `X` refers.
    """

    table: Table
    X: np.ndarray
    notes: tuple[str, ...]
    texts: Texts


def build_column_profiles(schema: Schema, X: np.ndarray) -> tuple[ColumnProfile, ...]:
    """Return the profile of each feature of `schema`, from the training matrix `X`."""
    return tuple(
        ColumnProfile.from_values(values, isinstance(reader, CategoryReader))
        if not isinstance(reader, TextReader)
        else ColumnProfile(len(values), int(np.isnan(values).sum()))
        for reader, values in zip(schema.readers.values(), X.T, strict=True)
    )


def read_new_rows(
    rows: InputRows,
    schema: Schema,
    profiles: Sequence[ColumnProfile],
    accept: Collection[str] = (),
    data: Mapping[str, Any] | None = None,
) -> NewRows:
    """Convert `rows` as the training rows were converted.

    Args:
        rows: A DataFrame, records, one record, or the path of a file.
        schema: The schema of the training table.
        profiles: The training profile of each feature. If empty, values are not compared.
        accept: The features whose drift is not an error.
        data: Values of `FILE_KEYS` that describe the file.

    Raises:
        InputError: Features are absent, cannot be parsed or have drifted. All are named.
    """
    spec, accepted = _build_file_spec(data or {}), _validate_accept(accept, schema)
    is_from_frame = not isinstance(rows, str | os.PathLike)
    table = _read_rows(rows, spec, schema.origin)
    return _convert_table(table, schema, profiles, accepted, spec, is_from_frame=is_from_frame)


def iterate_new_rows(
    path: Path,
    schema: Schema,
    profiles: Sequence[ColumnProfile],
    accept: Collection[str] = (),
    data: Mapping[str, Any] | None = None,
) -> Iterator[NewRows]:
    """Like `read_new_rows`, but yield the file at `path` in blocks, in bounded memory.

    A block of a sorted file is not typical of it. So in a file of several blocks, the checks of a
    column's distribution run on a random sample of all rows, before the last block is yielded.
    """
    spec, accepted = _build_file_spec(data or {}), _validate_accept(accept, schema)
    convert = partial(
        _convert_table, schema=schema, profiles=profiles, accepted=accepted, spec=spec
    )
    tables = iterate_file(str(require_file(path)), spec, schema.origin, _BLOCK_BYTES)
    table = next(tables)
    sample = _RowSample(max_rows=max(2 * table.row_count, _MIN_SAMPLE_ROWS))
    for following in tables:
        sample.add_rows(table)
        yield convert(table, is_partial=True)
        table = following
    if not sample.total_count:
        yield convert(table)
        return
    sample.add_rows(table)
    rows = convert(table, is_partial=True)
    sampled = convert(replace(table, columns=sample.get_columns(), read_raw_column=None))
    scope = f"In a random sample of {len(sampled.X):,} of the {sample.total_count:,} rows:"
    yield replace(rows, notes=tuple(f"{scope} {note}" for note in sampled.notes))


class _RowSample:
    """A uniform sample of up to `max_rows` of the `total_count` rows that have been added."""

    def __init__(self, max_rows: int) -> None:
        self.total_count, self._max_rows = 0, max_rows
        self._random, self._rate = np.random.default_rng(_SAMPLE_SEED), 1.0
        self._parts: list[pa.Table] = []

    def add_rows(self, table: Table) -> None:
        self.total_count += table.row_count
        part = pa.table(list(table.columns), names=list(map(str, range(len(table.columns)))))
        self._parts.append(self._subsample(part, self._rate))
        while sum(part.num_rows for part in self._parts) > self._max_rows:
            self._parts = [self._subsample(pa.concat_tables(self._parts), 0.5)]
            self._rate /= 2

    def get_columns(self) -> tuple[pa.ChunkedArray, ...]:
        return tuple(pa.concat_tables(self._parts).combine_chunks().columns)

    def _subsample(self, table: pa.Table, rate: float) -> pa.Table:
        return table.filter(self._random.random(table.num_rows) < rate)


def _convert_table(
    table: Table,
    schema: Schema,
    profiles: Sequence[ColumnProfile],
    accepted: list[str],
    spec: DataSpec,
    *,
    is_from_frame: bool = False,
    is_partial: bool = False,
) -> NewRows:
    """If `table` `is_partial`, only the checks of single cells run, and there are no notes."""
    missing = schema.missing.add_tokens(spec.missing)
    columns = np.empty((len(schema.readers), table.row_count))
    errors, drifted, notes, texts = [], [], [], {}
    for feature, (name, index) in enumerate(_find_features(table, schema, spec).items()):
        reader = _override_reader(schema.readers[name], table, index, spec)
        profile = profiles[feature] if profiles else ColumnProfile()
        is_verbatim = isinstance(reader, CategoryReader | TextReader)
        column = table.get_raw_column(index) if is_verbatim else table.columns[index]
        cells = Cells(column, missing)
        try:
            columns[feature] = reader.read(cells, profile)
        except CellError as error:
            errors.append(_format_cell_error(error, name, table, spec))
            continue
        detector = DriftDetector(reader, profile, cells, columns[feature], is_from_frame)
        find_error = detector.find_cell_error if is_partial else detector.find_error
        if name not in accepted and (message := find_error()):
            drifted.append(name)
            errors.append(f"Column {quote_value(name)} {message}.")
        elif not is_partial:
            notes += [f"Column {quote_value(name)} {note}." for note in detector.list_notes()]
        if indexed := index_strings(reader, cells, columns[feature]):
            columns[feature], texts[feature] = indexed
    if drifted:
        override = format_override("accept", [*accepted, *drifted])
        errors.append(f"If the rows are right as they are, add {override}.")
    if errors:
        raise InputError(" ".join(errors))
    if not is_partial and (empty_count := int(np.isnan(columns).all(axis=0).sum())):
        empty_rows = format_count(empty_count, "row")
        notes.insert(0, f"Every feature is missing in {empty_rows}; these are still predicted.")
    return NewRows(table, columns.T, tuple(notes), texts)


def require_file(name: str | os.PathLike[str]) -> Path:
    """Return the path `name` with `~` expanded, or raise `InputError` if it is not a file."""
    if not (path := expand_home_directory(os.fspath(name))).is_file():
        raise InputError(f"There is no file {str(path)!r} to predict for.")
    return path


def _build_file_spec(data: Mapping[str, Any]) -> DataSpec:
    if unknown := [key for key in data if key not in FILE_KEYS]:
        choices = (f"data.{key}" for key in FILE_KEYS)
        raise build_unknown_name_error("key for new rows:", f"data.{unknown[0]}", choices)
    return convert_config(dict(data), DataSpec, "data")


def _validate_accept(accept: Any, schema: Schema) -> list[str]:
    names = list(map(str, accept if pd.api.types.is_list_like(accept) else [accept]))
    if unknown := [name for name in names if name not in schema.readers]:
        raise build_unknown_name_error("feature in accept:", unknown[0], schema.readers)
    return names


def _read_rows(rows: InputRows, spec: DataSpec, origin: TableOrigin) -> Table:
    if isinstance(rows, str | os.PathLike):
        return read_file(str(require_file(rows)), spec, origin)
    if isinstance(rows, pd.DataFrame):
        return Table.from_frame(rows).drop_rows(spec.skip_lines)
    is_record = isinstance(rows, Mapping | pd.Series) and not any(
        np.ndim(cell) for _, cell in rows.items()
    )
    try:
        frame = pd.DataFrame([rows] if is_record else rows)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The rows must be a DataFrame, records or a file's path: {format_error_line(error)}"
        ) from error
    return _read_rows(frame, spec, origin)


def _find_features(table: Table, schema: Schema, spec: DataSpec) -> dict[str, int]:
    """Return each feature's column index: by name, or by order if either table has no header."""
    origin, column_count = schema.origin, len(table.header)
    if not origin.count_names(table.header) and (not origin.has_header or spec.header is False):
        indexes = origin.get_column_indexes(column_count)
        if all(name.isdecimal() and int(name) < len(origin.names) for name in table.header):
            indexes = list(map(int, table.header))  # pandas' labels for unnamed columns
        if not indexes:
            raise InputError(
                f"The rows have {format_count(column_count, 'column')} without names. The training "
                f"table had {len(origin.names)}: give the same ones in order, with or without "
                "the target."
            )
        table = replace(table, header=tuple(origin.names[index] for index in indexes))
    matches = {name: table.find_matches(name) for name in schema.readers}
    if absent := [name for name, indexes in matches.items() if not indexes]:
        advice = f"They have {format_values(table.names)}."
        if table.separator and not origin.count_names(table.header):
            advice += " If the file has no header, add data.header=false to match them by order."
        noun = "a column" if len(absent) == 1 else "columns"
        raise InputError(
            f"The rows lack {noun} that the model needs: {format_values(absent)}. {advice}"
        )
    for name, indexes in matches.items():
        # A name that was also duplicated in training has the same numeric suffixes here.
        if len(indexes) > 1 and f"{name}.1" not in origin.names:
            raise InputError(
                f"{len(indexes)} columns are named {quote_value(name)}. Keep one of them."
            )
    return {name: indexes[0] for name, indexes in matches.items()}


def _override_reader(reader: Reader, table: Table, index: int, spec: DataSpec) -> Reader:
    """Apply the decimal mark and date format that the user or the new file declares."""
    if isinstance(reader, NumberReader) and spec.decimal_mark:
        return replace(reader, decimal=spec.decimal_mark, is_decimal_declared=True)
    if isinstance(reader, DateReader):
        pattern = table.date_patterns.get(table.header[index], reader.pattern)
        orders = {"day_first": True, "month_first": False}
        day_first = orders.get(spec.date_order or "", reader.day_first)
        return replace(reader, pattern=pattern, day_first=day_first)
    return reader


def _format_cell_error(error: CellError, name: str, table: Table, spec: DataSpec) -> str:
    message = f"Cannot read column {quote_value(name)}: {error}"
    if error.row is not None:
        message += f" ({table.describe_row(error.row)})"
    override = format_append_override(spec, "missing", error.token)
    advice = error.advice or f"Correct it, or add {override} to count it as missing"
    if error.row == 0 and table.separator and not any(table.header):
        advice += ". If that line holds the column names, add data.header=true"
    return f"{message}. {advice}."
