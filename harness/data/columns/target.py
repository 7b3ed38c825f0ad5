"""Read the target column: infer the task, and find, validate and order the classes."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.config.schema import DataSpec
from harness.data.columns.ambiguous_values import InvalidValuesError
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.numerals import is_numeric_token, parse_numbers
from harness.data.columns.schema import CategoryReader
from harness.data.columns.tokens import Cells, Tokens, match_pattern
from harness.data.messages import (
    build_append_override,
    format_overrides,
    format_values,
    quote_value,
)
from harness.data.table import MAX_CLASSES, MAX_NUMBERED_CLASSES, MAX_TARGET, Table
from harness.errors import AmbiguousInputError, InputError
from harness.formatting import format_count, format_override
from harness.records import DataEvent, TaskType

_MIN_ROWS_PER_CODE = 5  # on average; with fewer, numbers spelled like codes are a quantity
_MAX_LISTED_CLASSES = 30
_INTEGER = r"-?(?:0|[1-9]\d*)"
# The spellings that a conversion to a Python number preserves.
_PLAIN_NUMBER = rf"{_INTEGER}(?:[.,]0+|[.,]\d*[1-9])?|-?[\d.,]+e[-+]\d+"
_CODE = r"0\d+|\d{16,}|\d\d?-|\d\+"  # 007, a card number, the grades 2- and 2+


@dataclass(frozen=True)
class Target:
    """The parsed target column.

    Attributes:
        name: The name of the column.
        task: Classification or regression.
        y: Class indexes into `classes`, or float64 values.
        classes: The class labels in order; empty for regression.
        event: A description of the task.
    """

    name: str
    task: TaskType
    y: np.ndarray
    classes: tuple[object, ...]
    event: DataEvent


def find_target(table: Table, spec: DataSpec) -> int:
    """Return the index of `spec.target` in `table`, or of the target that the source declares."""
    if spec.target is not None:
        return table.find_column(spec.target, "data.target")
    if table.target is None:
        raise InputError(
            "Add data.target=COLUMN to name the column to predict. "
            f"The columns are {format_values(table.names, 20)}."
        )
    return table.target


def read_target(columns: ColumnInterpreter, index: int) -> Target:
    """Parse column `index` of `columns` as the target. It must have no missing value.

    Raises:
        InputError: The column is unusable or ambiguous, or contradicts `data.task` or
            `data.classes`.
    """
    name, task = columns.table.names[index], columns.spec.task
    cells = columns.get_cells(index)
    if index in columns.declared_categories or _has_declared_labels(columns, index, cells):
        return _read_text_classes(columns, index)
    raw_labels = _get_raw_labels(columns, index, cells)
    if raw_labels is not None and _should_read_as_codes(columns, index, raw_labels):
        advice = "" if task else " as spelled (data.task=regression reads it as a quantity)"
        return _build_class_target(columns, index, *_encode_raw_labels(raw_labels), advice)
    parsed = columns.read_numeric(index, cells, allow_bounds=False)
    if parsed is None:
        return _read_text_classes(columns, index)
    _check_magnitude(columns, index, parsed.values)
    values, counts = np.unique(parsed.values, return_counts=True)
    if len(values) == 1:
        raise InputError(
            f"The target {quote_value(name)} is constant: every row has "
            f"{_to_python_labels(values, cells)[0]}, so there is nothing to predict."
        )
    are_classes = columns.is_declared_category(index, cells) or _are_class_numbers(values, counts)
    if task == "classification" or (task is None and are_classes):
        y, labels = np.searchsorted(values, parsed.values), _to_python_labels(values, cells)
        if raw_labels is not None and not (
            _is_boolean(cells) or match_pattern(raw_labels.distinct, _PLAIN_NUMBER).all()
        ):
            y, labels = _encode_raw_labels(raw_labels, parsed.values)
        is_inferred = task is None and len(values) > 2
        advice = " (data.task=regression reads it as a quantity)" if is_inferred else ""
        return _build_class_target(columns, index, y, labels, advice)
    message = f"Regression of {quote_value(name)}, from {values[0]:,.6g} to {values[-1]:,.6g}"
    if task is None and len(values) <= MAX_NUMBERED_CLASSES and (values % 1 == 0).all():
        message += f" (data.task=classification reads its {len(values)} values as classes)"
    event = DataEvent("target", f"{message}.", (name,))
    return Target(name, "regression", parsed.values.copy(), (), event)


def _has_declared_labels(columns: ColumnInterpreter, index: int, cells: Cells) -> bool:
    """Return True if `data.task` or `data.not_missing` makes the column's text values classes."""
    spec = columns.spec
    if not cells.is_text or spec.task == "regression" or index in columns.declared_numbers:
        return False
    labels = cells.labels.distinct
    if spec.task == "classification":
        return not (is_numeric_token(labels).all() or _is_boolean(cells))
    return len(labels) <= MAX_CLASSES and not set(spec.not_missing).isdisjoint(labels.to_pylist())


def _get_raw_labels(columns: ColumnInterpreter, index: int, cells: Cells) -> Tokens | None:
    """Return the target as the source spells it, or None if it cannot hold classes."""
    task = columns.spec.task
    if task == "regression" or index in columns.declared_numbers:
        return None
    if cells.is_text:
        if len(cells.labels.distinct) > MAX_CLASSES:
            return None
    else:
        max_count = MAX_CLASSES if task or columns.table.is_small else MAX_NUMBERED_CLASSES
        if len(np.unique(cells.to_floats(slice(10 * MAX_CLASSES)))) > max_count:
            return None
    labels = columns.get_raw_cells(index).labels
    return labels if task or len(labels.distinct) <= MAX_CLASSES else None


def _should_read_as_codes(columns: ColumnInterpreter, index: int, labels: Tokens) -> bool:
    count, row_count = len(labels.distinct), len(labels.rows)
    if count < 2 or not _are_spelled_as_codes(labels.distinct):
        return False
    is_declared = columns.spec.task or columns.is_declared_category(index, columns.get_cells(index))
    if is_declared or count <= min(MAX_NUMBERED_CLASSES, row_count / 3):
        return True
    if count * _MIN_ROWS_PER_CODE > row_count:
        return False
    raise AmbiguousInputError(
        f"The target {quote_value(columns.table.names[index])} has {count:,} values that are "
        f"spelled like codes: {format_values(labels.distinct[:3].to_pylist())}. Add "
        "data.task=classification if they are labels, or data.task=regression if they are a "
        "quantity.",
        [{"data.task": "classification"}, {"data.task": "regression"}],
    )


def _are_spelled_as_codes(tokens: pa.Array) -> bool:
    """Return True if the numeric `tokens` have a spelling that no number format produces."""
    if match_pattern(tokens, r"[\d.,]+\+").all():  # age bands such as 18+ and 65+
        return True
    is_code = match_pattern(tokens, _CODE)
    if not (is_code | is_numeric_token(tokens)).all():
        return False
    return bool(is_code.any()) or any(_are_version_numbers(tokens, mark) for mark in ".,")


def _are_version_numbers(tokens: pa.Array, mark: str) -> bool:
    """A number format gives 3.1 and 3.9, or 3.10 and 3.90, but never 3.10 and 3.9."""
    digits = pc.extract_regex(tokens, rf"^\d+[{mark}](?P<digits>\d+)$").drop_null().field("digits")
    return len(pc.utf8_length(digits).unique()) > 1 and bool(match_pattern(digits, r"\d+0").any())


def _encode_raw_labels(
    tokens: Tokens, values: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[object, ...]]:
    """Return each row's class index, and the labels sorted by the rows' `values`, then by text."""
    token_values = np.zeros(len(tokens.distinct))
    if values is not None:
        token_values[tokens.rows] = values
    labels = tokens.distinct.to_pylist()
    if match_pattern(tokens.distinct, _INTEGER).all():
        labels = list(map(int, labels))  # exact for any number of digits
    classes = dict.fromkeys(label for _, label in sorted(zip(token_values, labels, strict=True)))
    codes = {label: code for code, label in enumerate(classes)}
    return np.array([codes[label] for label in labels], np.intp)[tokens.rows], tuple(classes)


def _read_text_classes(columns: ColumnInterpreter, index: int) -> Target:
    name = columns.table.names[index]
    parsed = columns.read_categories(index, columns.get_raw_cells(index))
    assert isinstance(parsed.reader, CategoryReader)
    labels, y = parsed.reader.levels, parsed.values.astype(np.intp)
    if columns.spec.task == "regression":
        raise InputError(
            f"Regression needs numbers, and the target {quote_value(name)} holds labels: "
            f"{format_values(labels, 4)}. Use data.task=classification or another target."
        )
    if name in labels:
        _check_repeated_header(columns, np.flatnonzero(y == labels.index(name)))
    if len(columns.table.columns) > 1 and np.count_nonzero(y == y[-1]) == 1:
        _check_footnote(columns, index, labels[y[-1]])
    if len(labels) == 1:
        raise InputError(
            f"The target {quote_value(name)} has one class, {quote_value(labels[0])}; "
            "two are needed."
        )
    return _build_class_target(columns, index, y, labels)


def _build_class_target(
    columns: ColumnInterpreter,
    index: int,
    y: np.ndarray,
    labels: tuple[object, ...],
    advice: str = "",
) -> Target:
    name, requested = columns.table.names[index], columns.spec.classes
    if len(labels) > MAX_CLASSES or 2 * len(labels) > len(y):
        raise InputError(
            f"The target {quote_value(name)} has {len(labels):,} classes in {len(y):,} rows; the "
            f"limit is {MAX_CLASSES:,} classes, with two rows a class on average. Check "
            "data.target, or use data.task=regression if it is a quantity."
        )
    if requested:
        order = _resolve_class_order(name, labels, requested)
        y, labels = np.argsort(order)[y], tuple(labels[code] for code in order)
    counts = np.bincount(y)
    rarest = int(counts.argmin())
    message = (
        f"Classification of {quote_value(name)} into {len(labels):,} classes{advice}; the rarest, "
        f"{quote_value(labels[rarest])}, has {format_count(counts[rarest], 'row')}. Class order: "
        f"{format_values(labels, _MAX_LISTED_CLASSES)} "
        f"({'set by data.classes' if requested else 'sorted; data.classes sets another'})."
    )
    return Target(name, "classification", y, labels, DataEvent("target", message, (name,)))


def _resolve_class_order(
    name: str, labels: tuple[object, ...], requested: tuple[str | bool, ...]
) -> list[int]:
    """Return the index in `labels` of each item of `requested`, which must be a permutation."""
    spellings = list(map(str, labels))
    order = [_find_label(str(item), spellings) for item in requested]
    problems = []
    if unknown := [item for item, code in zip(requested, order, strict=True) if code is None]:
        problems.append(f"not in the target: {format_values(unknown)}")
    if repeated := [label for code, label in enumerate(labels) if order.count(code) > 1]:
        problems.append(f"repeated: {format_values(repeated)}")
    if omitted := [label for code, label in enumerate(labels) if code not in order]:
        problems.append(f"omitted: {format_values(omitted)}")
    if problems:
        message = (
            f"data.classes must list each class of {quote_value(name)} once "
            f"({'; '.join(problems)})."
        )
        if len(labels) <= _MAX_LISTED_CLASSES:
            message += f" Reorder {format_override('data.classes', labels)} as needed."
        raise InputError(message)
    return [code for code in order if code is not None]


def _find_label(item: str, spellings: list[str]) -> int | None:
    """Match `item` exactly, or else to the only label equal to it in case or in value."""
    if item in spellings:
        return spellings.index(item)
    values = parse_numbers(pa.array([item, *spellings]), ".")
    matches = [
        code
        for code, spelling in enumerate(spellings)
        if spelling.casefold() == item.casefold() or values[code + 1] == values[0]
    ]
    return matches[0] if len(matches) == 1 else None


def _is_boolean(cells: Cells) -> bool:
    if not cells.is_text:
        return cells.is_boolean
    return bool(match_pattern(cells.labels.distinct, "true|false").all())


def _to_python_labels(values: np.ndarray, cells: Cells) -> tuple[object, ...]:
    if _is_boolean(cells):
        return tuple(map(bool, values))
    return tuple(map(int if (values % 1 == 0).all() else float, values))


def _are_class_numbers(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return True for two distinct `values`, or for integers that enumerate from about 0."""
    if len(values) == 2:
        return True
    if (values % 1 != 0).any() or len(values) > min(MAX_NUMBERED_CLASSES, counts.sum() / 3):
        return False
    is_enumeration = abs(values[0]) <= 1 and values[-1] < 1.5 * len(values)
    # A count also starts at 0 or 1, but its largest values are rare.
    has_thin_tail = len(values) > 5 and counts[-2:].max() < 0.2 * counts.mean()
    return len(values) == 3 or (is_enumeration and not has_thin_tail)


def _check_magnitude(columns: ColumnInterpreter, index: int, values: np.ndarray) -> None:
    if len(rows := np.flatnonzero(~(np.abs(values) <= MAX_TARGET))):
        table = columns.table
        cells = table.columns[index].take(rows).unique()[:20].to_pylist()
        override = build_append_override(columns.spec, "missing", *(str(c).strip() for c in cells))
        raise InvalidValuesError(
            f"On {table.describe_row(rows[0])}, the target {quote_value(table.names[index])} is "
            f"{quote_value(cells[0])}; it must be a number within ±{MAX_TARGET:g}. "
            f"{format_overrides(override)} drops such rows.",
            [override],
        )


def _check_repeated_header(columns: ColumnInterpreter, rows: np.ndarray) -> None:
    """Raise if the `rows` whose target equals its column name are copies of the header."""
    table = columns.table
    cells = [str(column[rows[0]].as_py()).strip() for column in table.columns]
    if sum(cell == name for cell, name in zip(cells, table.header, strict=True)) > len(cells) / 2:
        override = build_append_override(
            columns.spec, "skip_lines", *map(table.get_line_number, rows.tolist())
        )
        raise InvalidValuesError(
            f"The header is repeated on {table.describe_row(rows[0])}. "
            f"{format_overrides(override)} skips it.",
            [override],
        )


def _check_footnote(columns: ColumnInterpreter, index: int, label: str) -> None:
    """Raise if the last row holds only `label`: a footnote in the target's column."""
    table, row = columns.table, columns.table.row_count - 1
    other_cells = (column[row:] for other, column in enumerate(table.columns) if other != index)
    if not any(len(Cells(cell, columns.missing).labels.distinct) for cell in other_cells):
        override = build_append_override(columns.spec, "skip_lines", table.get_line_number(row))
        raise InvalidValuesError(
            f"There is nothing but {quote_value(label)} on {table.describe_row(row)}, so it looks "
            f"like a footnote, not a class. {format_overrides(override)} skips it.",
            [override],
        )
