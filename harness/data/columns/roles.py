"""Read the columns that `cv.group`, `cv.time` and `data.weight` name."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from harness.data.columns.ambiguous_values import InvalidValuesError
from harness.data.columns.dates import parse_compact_dates
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.numerals import MAX_EXACT_INTEGER
from harness.data.columns.schema import CategoryReader, NumberReader
from harness.data.columns.target import Target
from harness.data.columns.tokens import Cells, match_pattern
from harness.data.messages import (
    build_append_override,
    format_overrides,
    format_values,
    quote_value,
)
from harness.errors import InputError
from harness.formatting import format_count
from harness.records import Split

_PERIOD = r"\d{4}[ -]?(?:[QH]\d|[WM]\d\d)"
_MAX_WEIGHT = 1e30  # several libraries hold weights in float32


def read_groups(columns: ColumnInterpreter, index: int, is_chosen: bool = False) -> np.ndarray:
    """Return each row's group, numbered from 0, or -1 where it is missing.

    Args:
        columns: The table's interpreter.
        index: The index of the group column.
        is_chosen: Whether it is `cv.group`, and not a candidate of a data check. If so, even a
            large file is read again to distinguish 007 from 7, and merged spellings are reported.
    """
    cells = columns.get_cells(index)
    if cells.is_text:
        if is_chosen:
            return pd.factorize(columns.read_categories(index, cells).values)[0]
        reader = CategoryReader.fit(cells.labels, is_literal=index in columns.declared_categories)
        return pd.factorize(cells.labels.expand_to_rows(reader.encode_labels(cells.labels)))[0]
    values = cells.to_floats()
    is_rounded = (np.abs(values) >= MAX_EXACT_INTEGER).any()
    if not (is_rounded or is_chosen or columns.table.is_small):
        return pd.factorize(values)[0]
    tokens = columns.get_raw_cells(index).tokens
    # Concatenated exports can spell one identifier as both 7 and 7.0.
    codes = pc.replace_substring_regex(tokens.distinct, r"\.0+$", "").dictionary_encode().indices
    groups = np.where(np.isnan(values), np.nan, tokens.expand_to_rows(codes.to_numpy()))
    return pd.factorize(groups)[0]


def read_times(columns: ColumnInterpreter, index: int) -> np.ndarray:
    """Return column `index` of `columns` as numbers in chronological order.

    Raises:
        InputError: The column is categorical, or a row has no valid time.
    """
    table, cells = columns.table, columns.get_cells(index)
    parsed = columns.read_numeric(index, cells, allow_bounds=False)
    if parsed is None and match_pattern(cells.labels.distinct, _PERIOD).all():
        parsed = columns.read_categories(index, cells)  # the sorted levels are in time order
    if parsed is None:
        raise InputError(
            f"cv.time needs dates or numbers, and column {quote_value(table.names[index])} "
            f"holds labels: {format_values(cells.labels.distinct[:3].to_pylist())}."
        )
    times = parsed.values
    if isinstance(parsed.reader, NumberReader):
        times = _convert_compact_dates(columns, index, times)
    if len(rows := np.flatnonzero(np.isnan(times))):
        invalid = table.get_raw_column(index).take(rows).unique()[:50].to_pylist()
        tokens = [str(cell).strip() for cell in invalid]
        override = build_append_override(columns.spec, "missing", *tokens)
        raise InvalidValuesError(
            f"On {table.describe_row(rows[0])}, the cv.time column has {quote_value(tokens[0])}, "
            f"which is not a time. {format_overrides(override)} drops such rows.",
            [override],
        )
    return times


def _convert_compact_dates(
    columns: ColumnInterpreter, index: int, numbers: np.ndarray
) -> np.ndarray:
    """Convert `numbers` like 31012024, which would sort by day, to days since 1970."""
    days_by_order = parse_compact_dates(numbers)
    if not days_by_order:
        return numbers
    if columns.spec.date_order in days_by_order:
        return days_by_order[columns.spec.date_order]
    first, *others = days_by_order.values()
    if all(np.array_equal(first.argsort(), other.argsort()) for other in others):
        return first
    tokens = Cells(columns.table.get_raw_column(index)[:1], columns.missing).tokens
    raise columns.flag_tokens(index, tokens, np.ones(1, bool)).build_date_order_error(
        *days_by_order
    )


def read_weights(columns: ColumnInterpreter, index: int) -> np.ndarray:
    """Return column `index` of `columns` as sample weights.

    Raises:
        InputError: A weight is missing, negative or too large, or all are 0.
    """
    table, name = columns.table, quote_value(columns.table.names[index])
    parsed = columns.read_numeric(index, columns.get_cells(index), allow_bounds=False)
    if parsed is None or not isinstance(parsed.reader, NumberReader):
        examples = format_values(table.get_raw_column(index)[:3].to_pylist())
        raise InputError(f"data.weight needs numbers, and column {name} holds {examples}.")
    weight = np.array(parsed.values, float)
    masks = {"missing": np.isnan(weight), "negative": weight < 0, "too large": weight > _MAX_WEIGHT}
    for problem, mask in masks.items():
        if mask.any():
            raise InputError(
                f"The weight in {name} is {problem} in {format_count(mask.sum(), 'row')}, first on "
                f"{table.describe_row(int(mask.argmax()))}. Give each row a weight of 0 or more."
            )
    if not weight.any():
        raise InputError(f"Every weight in {name} is 0, so no row would count.")
    return weight


def check_weights(weight: np.ndarray, splits: tuple[Split, ...], target: Target) -> None:
    """Raise `InputError` if `weight` sums to 0 in a class of `target` or in a part of `splits`."""
    if target.classes and not (totals := np.bincount(target.y, weight)).all():
        label = quote_value(target.classes[totals.argmin()])
        raise InputError(f"Every row of class {label} has weight 0. Remove them from the table.")
    for split in splits:
        parts = {"training": split.train, "validation": split.valid, "test": split.test}
        for part, rows in parts.items():
            if len(rows) and not weight[rows].any():
                raise InputError(
                    f"In the {part} rows of fold {split.fold}, every weight is 0. Remove such rows."
                )
