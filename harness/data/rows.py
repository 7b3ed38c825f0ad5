"""Drop the rows that are not observations: empty rows, totals, and rows without a target."""

import re

import numpy as np

from harness.config.schema import DataSpec
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.numerals import is_numeric_token, parse_numbers
from harness.data.columns.target import find_target
from harness.data.columns.tokens import Cells, MissingTokens, match_pattern
from harness.data.messages import (
    build_append_override,
    format_overrides,
    format_values,
    quote_value,
)
from harness.data.table import MAX_CLASSES, MAX_NUMBERED_CLASSES, MIN_ROWS, Table
from harness.errors import AmbiguousInputError, InputError
from harness.formatting import format_count
from harness.records import DataEvent

_MIN_CLASS_SHARE = 0.05
_TOTAL_LABEL = (
    r"(?:grand |sub-?|zwischen|sous-)?"
    r"(?:totals?|totale|totaal|sum|summe|gesamt|ergebnis|итого?|合計|小計|集計|合计|总计|小计):?"
)
_SUBTOTAL_LABEL = rf"{_TOTAL_LABEL} .*|(.* )?{_TOTAL_LABEL}"
_SUBTOTAL_SAMPLE_ROWS = 5_000
_MAX_LABEL_COLUMNS = 3
_MAX_SUMMED_COLUMNS = 30


def select_usable_rows(
    table: Table, spec: DataSpec, required_columns: list[int]
) -> tuple[Table, np.ndarray, list[DataEvent]]:
    """Drop totals, subtotals, and the rows with a missing value in `required_columns`.

    Returns:
        The remaining rows, their indexes in `table`, and an event for each kind of dropped row.

    Raises:
        InputError: Fewer than `MIN_ROWS` remain, or `spec` must say whether to drop some rows.
    """
    events, missing, rows = [], MissingTokens.from_spec(spec), np.arange(table.row_count)
    is_subtotal = np.zeros(table.row_count, bool)
    if spec.totals != "keep":
        is_subtotal = _find_subtotals(table, missing)
    for index in required_columns:
        is_present = _find_present_rows(ColumnInterpreter(table, spec), index)
        if count := _count_nonempty_rows(table.filter_rows(~is_present), missing):
            name = table.names[index]
            message = f"Dropped {format_count(count, 'row')} where {quote_value(name)} is missing."
            events.append(DataEvent("dropped_rows", message, (name,)))
        table = table.filter_rows(is_present)
        rows, is_subtotal = rows[is_present], is_subtotal[is_present]
    if is_subtotal.any():
        subtotal_rows = format_count(is_subtotal.sum(), "row")
        if spec.totals is None:
            raise AmbiguousInputError(
                f"The table seems to have {subtotal_rows} of subtotals, the first on "
                f"{table.describe_row(int(is_subtotal.argmax()))}: they hold sums of adjacent "
                "rows. Add data.totals=drop to drop them, or data.totals=keep if they are "
                "observations.",
                [{"data.totals": "drop"}, {"data.totals": "keep"}],
            )
        events.append(DataEvent("dropped_rows", f"Dropped {subtotal_rows} of subtotals."))
        table, rows = table.filter_rows(~is_subtotal), rows[~is_subtotal]
    if spec.totals != "keep" and table.row_count >= MIN_ROWS and _has_total_row(table, missing):
        message = f"Dropped {table.describe_row(table.row_count - 1)}, a row of totals."
        events.append(DataEvent("dropped_rows", message))
        table = table.filter_rows(np.arange(table.row_count) < table.row_count - 1)
    if table.row_count < MIN_ROWS:
        usable_rows = format_count(table.row_count, "usable row")
        message = f"The table has {usable_rows}; at least {MIN_ROWS} are needed."
        raise InputError(" ".join([message, *(event.message for event in events)]))
    return table, rows[: table.row_count], events


def _find_present_rows(columns: ColumnInterpreter, index: int) -> np.ndarray:
    """Return a mask of the rows that have a value in column `index`, before type inference."""
    cells = columns.get_cells(index)
    is_declared_numeric = index in columns.declared_numbers
    if is_declared_numeric and (parsed := columns.read_numeric(index, cells, allow_bounds=False)):
        return ~np.isnan(parsed.values)
    if not cells.is_text:
        is_present = ~np.isnan(values := cells.to_floats())
        if not is_present.all() and len(np.unique(values[:1000])) <= MAX_NUMBERED_CLASSES:
            _check_missing_token_class(columns, index, columns.get_raw_cells(index))
        return is_present
    _check_na_code(columns, index, cells)
    sample = cells.numeric_tokens.get_sample()
    if not 2 * is_numeric_token(sample).sum() > len(sample) > 0:
        return cells.labels.rows >= 0
    _check_missing_token_class(columns, index, cells)
    return cells.numeric_tokens.rows >= 0


def _check_missing_token_class(columns: ColumnInterpreter, index: int, cells: Cells) -> None:
    """Raise if a target such as 1, 2, 3 has a frequent "None", which may be a class."""
    labels, spec = cells.labels, columns.spec
    if not cells.is_text or not 1 < len(labels.distinct) <= MAX_NUMBERED_CLASSES:
        return
    if spec.task == "regression" or index != find_target(columns.table, spec):
        return
    for token, count in zip(labels.distinct.to_pylist(), labels.counts, strict=True):
        if token in cells.missing.among_numbers and count >= _MIN_CLASS_SHARE * len(labels.rows):
            others = cells.numeric_tokens.distinct.to_pylist()
            raise _build_label_error(columns, index, token, others)


def _check_na_code(columns: ColumnInterpreter, index: int, cells: Cells) -> None:
    """Raise if "NA" occurs among codes such as EU and APAC, where it may be North America."""
    spec = columns.spec
    if "NA" in (*spec.missing, *spec.not_missing):
        return
    if not 2 <= len(cells.labels.distinct) <= MAX_CLASSES:
        return
    labels = cells.labels.distinct.to_pylist()
    are_codes = all(re.fullmatch("[A-Z]{2,5}", label) for label in labels) and "YES" not in labels
    if are_codes and min(map(len, labels)) == 2 and "NA" in cells.tokens.distinct.to_pylist():
        raise _build_label_error(columns, index, "NA", labels)


def _build_label_error(
    columns: ColumnInterpreter, index: int, token: str, other_labels: list[str]
) -> AmbiguousInputError:
    options = [build_append_override(columns.spec, k, token) for k in ("not_missing", "missing")]
    return AmbiguousInputError(
        f"In column {quote_value(columns.table.names[index])}, {quote_value(token)} could be a "
        f"label like {format_values(other_labels, 3)}, or a missing value. "
        f"Add {' or '.join(map(format_overrides, options))} to say which.",
        options,
    )


def _count_nonempty_rows(table: Table, missing: MissingTokens) -> int:
    is_nonempty = np.zeros(table.row_count, bool)
    for column in table.columns:
        if is_nonempty.all():
            break
        is_nonempty |= Cells(column, missing).labels.rows >= 0
    return int(is_nonempty.sum())


def _find_subtotals(table: Table, missing: MissingTokens) -> np.ndarray:
    """Return a mask of the rows, labelled like "East Total" or unlabelled, that sum a group."""
    is_long = table.row_count > _SUBTOTAL_SAMPLE_ROWS
    if is_long and not _scan_for_subtotals(table, missing, _SUBTOTAL_SAMPLE_ROWS).any():
        return np.zeros(table.row_count, bool)
    return _scan_for_subtotals(table, missing, table.row_count)


def _scan_for_subtotals(table: Table, missing: MissingTokens, row_count: int) -> np.ndarray:
    columns = [Cells(column[:row_count], missing) for column in table.columns[:_MAX_SUMMED_COLUMNS]]
    label_columns = [cells for cells in columns if cells.is_text][:_MAX_LABEL_COLUMNS]
    for cells in label_columns:
        matches = cells.labels.expand_to_rows(match_pattern(cells.labels.distinct, _SUBTOTAL_LABEL))
        for mask in (matches == 1, np.isnan(matches)):
            if 2 <= mask.sum() <= row_count / 2 and any(
                _are_group_sums(values, np.flatnonzero(mask))
                for column in columns
                for values in _parse_with_both_marks(column)
            ):
                return mask
    return np.zeros(row_count, bool)


def _are_group_sums(values: np.ndarray, rows: np.ndarray) -> bool:
    """Return True if most of `rows` hold the sum of the run of `values` above, or below."""
    terms = np.where(np.abs(values) < 1e300, values, 0)
    totals, terms[rows] = terms[rows], 0
    starts = np.append(0, rows)
    sums, sizes = np.add.reduceat(terms, starts), np.add.reduceat(terms != 0, starts, dtype=int)
    return any(
        np.count_nonzero(_is_close(totals, sums[side]) & (sizes[side] > 1)) >= max(2, len(rows) / 2)
        for side in (slice(-1), slice(1, None))
    )


def _has_total_row(table: Table, missing: MissingTokens) -> bool:
    """Return True if the last row is labelled as a total, or holds the sums of the other rows."""
    columns = [(Cells(column, missing), Cells(column[-1:], missing)) for column in table.columns]
    for cells, last_cell in columns:
        if last_cell.is_text and match_pattern(last_cell.tokens.distinct, _TOTAL_LABEL).any():
            return bool(cells.tokens.counts[cells.tokens.rows[-1]] == 1)
    sum_count = 0
    # Text columns are slow to parse, so they are tested last.
    for cells, last_cell in sorted(columns, key=lambda pair: pair[0].is_text):
        if cells.is_text and sum_count > 1:
            break
        if _is_number(last_cell):
            if not any(map(_is_last_value_sum, _parse_with_both_marks(cells))):
                return False
            sum_count += 1
    return sum_count > 1


def _is_number(cell: Cells) -> bool:
    if cell.is_text:
        return bool(is_numeric_token(cell.numeric_tokens.distinct).any())
    return not cell.is_date and bool(np.isfinite(cell.to_floats()[0]))


def _parse_with_both_marks(cells: Cells) -> list[np.ndarray]:
    """Return the candidate values of a column whose decimal mark is not inferred yet."""
    if not cells.is_text:
        return [cells.to_floats()]
    tokens = cells.numeric_tokens
    return [tokens.expand_to_rows(parse_numbers(tokens.distinct, mark)) for mark in ".,"]


def _is_last_value_sum(values: np.ndarray) -> bool:
    total, terms = values[-1], values[:-1][np.abs(values[:-1]) < 1e300]
    return bool(np.count_nonzero(terms) > 1 and _is_close(total, terms.sum()))


def _is_close(totals: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.abs(totals - sums) < 1e-4 * np.abs(totals)
