"""Detect the separator, the header and the first data row from the head of a file or sheet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from harness.config.schema import DataSpec
from harness.data.columns.tokens import MissingTokens
from harness.data.messages import format_values, quote_value
from harness.data.readers.text import count_character, iterate_lines
from harness.data.table import TableOrigin, clean_name, normalize_name
from harness.errors import InputError
from harness.formatting import format_count

HEAD_ROWS = 200

_INSPECTED_COLUMNS = 300
_NUMBER_OR_DATE = re.compile(r"\W*\d[\W\deETZ]*|[-+]?(?i:inf|infinity|true|false)")
# In order of preference on a tie; the comma is last because numbers contain it too.
_SEPARATORS = ("\t", ";", "|", ",")
_NAMED_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_HEAD_BYTES = 2**21


@dataclass(frozen=True)
class Row:
    """The trimmed `cells` of a row, and the number of the `line` on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True)
class Layout:
    """The structure of a table's head.

    Attributes:
        header: The column names; blank if the table has none.
        body: The first data rows.
        notes: Sentences on what was skipped or assumed.
        header_line: For new rows, the line after which every line is a row.
    """

    header: tuple[str, ...]
    body: list[Row]
    notes: tuple[str, ...]
    header_line: int = 0


def find_layout(rows: list[Row], spec: DataSpec) -> Layout:
    """Return the layout of `rows`, the head rows that are not blank or skipped by `spec`."""
    if not rows:
        raise InputError("The file holds no table: it is empty.")
    width = get_modal_width(rows)
    detector = _HeaderDetector(rows, width, spec)
    header = detector.find_header()
    start = detector.find_first_table_row() if header is None else header
    body = rows[start if header is None else start + 1 :]
    notes = []
    if start:
        notes.append(f"Skipped {format_count(start, 'line')} of titles above the table.")
    if header is None and spec.header is None:
        notes.append("The table has no header (data.header=true says it has).")
    if not body:
        raise InputError("The file has column names, but no rows below them.")
    names = ("",) * width if header is None else _parse_header(rows[header], body, width)
    return Layout(names, body, tuple(notes))


def find_layout_by_names(rows: list[Row], spec: DataSpec, origin: TableOrigin) -> Layout:
    """Return the layout of new `rows`, whose header is identified by the names of `origin`.

    The body may be empty: `rows` omits blank rows, which are still predicted.
    """
    if not rows:
        raise InputError("The file holds no table: it is empty.")
    header = max(rows, key=lambda row: origin.count_names(row.cells))
    if not origin.count_names(header.cells):
        numbered = list(map(str, origin.get_column_indexes(len(header.cells))))
        has_header = origin.has_header or spec.header or header.cells == numbered
    else:
        has_header = True
    if spec.header is False or not has_header:
        return Layout(("",) * get_modal_width(rows), rows, ())
    start = rows.index(header)
    body = rows[start + 1 :]
    widths = {len(row.cells) for row in body}
    width = len(header.cells) if not body or len(header.cells) in widths else get_modal_width(body)
    notes = (f"Skipped {format_count(start, 'line')} of titles above the table.",) if start else ()
    return Layout(_parse_header(header, body, width), body, notes, header.line)


def get_modal_width(rows: list[Row]) -> int:
    """Return the most frequent field count of `rows`, discounting titles and short rows."""
    widths = Counter(len(row.cells) for row in rows[len(rows) // 2 if len(rows) > 40 else 0 :])
    return max(widths, key=lambda width: widths[width] * min(width, 3))


def _parse_header(header: Row, body: list[Row], width: int) -> tuple[str, ...]:
    names = [clean_name(cell) for cell in header.cells]
    if len(names) > width and not any(names[width:]):
        return tuple(names[:width])
    if len(names) < width and not any(any(row.cells[len(names) :]) for row in body):
        return (*names, *[""] * (width - len(names)))
    if len(names) == width - 1 and _has_row_names(body):
        return ("", *names)
    if len(names) != width:
        raise InputError(
            f"The header on line {header.line} has {format_count(len(names), 'field')}, and the "
            f"rows below have {width}. Check the quoting, or set data.separator or data.title_rows."
        )
    return tuple(names)


def _has_row_names(body: list[Row]) -> bool:
    """Distinguish R's row names from unquoted decimal commas; both add a field to each row."""
    first_cells = [row.cells[0] for row in body]
    are_labels = not any(first.lstrip("-").isdecimal() for first in first_cells)
    is_numbering = first_cells == [str(number + 1) for number in range(len(first_cells))]
    return len(set(first_cells)) == len(first_cells) and (are_labels or is_numbering)


class _HeaderDetector:
    """Tell titles, the header and data rows apart. Methods return indexes into `rows`."""

    def __init__(self, rows: list[Row], width: int, spec: DataSpec) -> None:
        self.rows, self.width, self.spec = rows, width, spec
        self.missing = MissingTokens.from_spec(spec).among_numbers
        body = [row.cells for row in rows if len(row.cells) == width]
        self.columns = list(zip(*body, strict=True))
        self.used_column_count = sum(any(column) for column in self.columns)
        lower_half = len(body) // 2
        self.numeric_columns = [
            index
            for index, column in enumerate(self.columns[:_INSPECTED_COLUMNS])
            if self._is_numeric(column[lower_half:])
        ]

    def find_header(self) -> int | None:
        if self.spec.header is False:
            return None
        if self.spec.title_rows is not None:
            return 0 if self.spec.header or self._is_header(0) else None
        named = [row_index for row_index, row in enumerate(self.rows) if self._has_target_name(row)]
        if candidates := named or self._find_rows_above_data():
            return max(candidates, key=self._score_as_header)
        first = self.find_first_table_row()
        return first if self.spec.header or self._is_header(first) else None

    def find_first_table_row(self) -> int:
        if self.spec.title_rows is not None:
            return 0
        return next(
            (row_index for row_index, row in enumerate(self.rows) if self._is_possible_data(row)), 0
        )

    def _find_rows_above_data(self) -> list[int]:
        """Return the last run of wide rows before the data: group names, column names, units."""
        run: list[int] = []
        for row_index in range(self._find_first_data_row()):
            if self._is_wide(self.rows[row_index]):
                is_adjacent = run and self.rows[run[-1]].line + 1 == self.rows[row_index].line
                run = [*run, row_index] if is_adjacent else [row_index]
        return run

    def _score_as_header(self, row_index: int) -> tuple[bool, int]:
        cells = self.rows[row_index].cells
        return not cells[0].startswith("# "), len(set(cells) - {""})

    def _is_possible_data(self, row: Row) -> bool:
        """Return False for a title: a mostly blank row that starts with unrepeated text."""
        first, labels_below = row.cells[0], self.columns[0][len(self.columns[0]) // 2 :]
        is_title = first and not _NUMBER_OR_DATE.fullmatch(first) and first not in labels_below
        return self._is_wide(row) or (
            len(row.cells) == self.width and row.filled_count > 1 and not is_title
        )

    def _is_numeric(self, cells: tuple[str, ...]) -> bool:
        known = [cell for cell in cells if cell not in self.missing]
        return sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in known) > 0.9 * len(known)

    def _is_wide(self, row: Row) -> bool:
        """Return True if `row` spans the table, unlike a title."""
        if len(row.cells) == self.width and self.used_column_count <= 2:
            return row.filled_count == self.used_column_count or not row.cells[0]
        return row.filled_count > 1 and 2 * row.filled_count > self.used_column_count

    def _compute_text_share(self, row: Row) -> float:
        """Return the share of text among the cells of `row` in numeric columns."""
        cells = [
            row.cells[row_index] for row_index in self.numeric_columns if row_index < len(row.cells)
        ]
        known = [cell for cell in cells if cell not in self.missing]
        return sum(not _NUMBER_OR_DATE.fullmatch(cell) for cell in known) / max(len(known), 1)

    def _find_first_data_row(self) -> int:
        for row_index, row in enumerate(self.rows):
            is_full_row = len(row.cells) == self.width and self._is_wide(row)
            if is_full_row and self._compute_text_share(row) < 0.5:
                return row_index
        return 0

    def _has_target_name(self, row: Row) -> bool:
        if not isinstance(self.spec.target, str) or self.spec.target.isdecimal():
            return False
        if row is not self.rows[0] and self.numeric_columns and not self._compute_text_share(row):
            return False
        requested = normalize_name(self.spec.target)
        return self._is_wide(row) and any(
            normalize_name(cell) == requested
            and self._count_occurrences(cell) <= 2 * row.cells.count(cell)
            for cell in row.cells
        )

    def _count_occurrences(self, cell: str) -> int:
        return sum(column.count(cell) for column in self.columns)

    def _is_header(self, row_index: int) -> bool:
        """Classify a row whose names may be numbers, or whose columns hold text."""
        row = self.rows[row_index]
        if len(row.cells) != self.width or self._compute_text_share(row) >= 0.5:
            return True
        if self._has_target_name(row) or _is_consecutive(
            [row.cells[p] for p in self.numeric_columns]
        ):
            return True
        # A data row's labels recur in their columns; a column name does not.
        is_repeated = [
            column.count(cell) > 1
            for index, (cell, column) in enumerate(zip(row.cells, self.columns, strict=True))
            if index not in self.numeric_columns and 0 < len(set(column)) <= len(column) / 3
        ]
        return not any(is_repeated) if is_repeated else not self.numeric_columns


def _is_consecutive(cells: list[str]) -> bool:
    """Return True for names such as 0, 1, 2 or 2019, 2020, 2021."""
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    if len(numbers) < 3 or len(numbers) < len(cells) - 1:
        return False
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def iterate_rows(text: memoryview, separator: str, first_line: int = 1) -> Iterator[Row]:
    """Parse `text` at `separator` in Python, numbering its lines from `first_line`."""
    csv.field_size_limit(2**31 - 1)
    decoded = (line.decode(errors="replace") for line in iterate_lines(text))
    reader = csv.reader(decoded, delimiter=separator, skipinitialspace=True)
    line = first_line
    for cells in reader:
        yield Row(line, [cell.strip() for cell in cells])
        line = first_line + reader.line_num


def read_head_rows(text: memoryview, separator: str) -> list[Row]:
    """Return the first `HEAD_ROWS` rows of `text` that are not blank, split at `separator`."""
    rows = [
        *islice(
            (row for row in iterate_rows(text[:_HEAD_BYTES], separator) if row.filled_count),
            HEAD_ROWS,
        )
    ]
    is_truncated = len(text) > _HEAD_BYTES and len(rows) > 2
    return rows[:-1] if is_truncated else rows


def detect_separator(text: memoryview) -> str:
    """Return the separator that gives the most head rows of `text` the same width."""
    scores = {separator: _count_consistent_rows(text, separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # Spaces occur in any text, so they are used only if no other separator splits the rows.
    splits_rows = all(len(row.cells) > 1 for row in read_head_rows(text, best)[-10:])
    return best if splits_rows or _count_consistent_rows(text, " ") <= 2 * scores[best] else " "


def detect_separator_by_names(text: memoryview, origin: TableOrigin) -> str:
    """Return the separator that yields the column names of `origin`, or else its width."""

    def score_separator(separator: str) -> tuple[int, bool]:
        rows = read_head_rows(strip_padding(text[:_HEAD_BYTES], separator), separator)
        name_count = max((origin.count_names(row.cells) for row in rows), default=0)
        return name_count, bool(
            not name_count and rows and origin.get_column_indexes(get_modal_width(rows))
        )

    separators = dict.fromkeys([origin.separator or ",", *_SEPARATORS, " "])
    scores = {separator: score_separator(separator) for separator in separators}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else detect_separator(text)


def _count_consistent_rows(text: memoryview, separator: str) -> int:
    rows = read_head_rows(text, separator)
    if not rows or (width := get_modal_width(rows)) == 1:
        return 0
    # The header may lack a final separator that the rows have, or vice versa.
    has_similar_header = len(rows[0].cells) > 1 and abs(len(rows[0].cells) - width) == 1
    return sum(len(row.cells) == width for row in rows) + has_similar_header


def parse_separator(name: str) -> str:
    """Return the character for `name`, the value of `data.separator`."""
    if len(name) == 1 and name.isascii() and name not in '"\r\n':
        return name
    if name not in _NAMED_SEPARATORS:
        raise InputError(
            f"data.separator takes one ASCII character, or one of "
            f"{format_values([*_NAMED_SEPARATORS])}; got {quote_value(name)}."
        )
    return _NAMED_SEPARATORS[name]


def strip_padding(text: memoryview, separator: str) -> memoryview:
    """Remove the spaces that Arrow would parse as fields, or that precede an opening quote."""
    if separator == " ":
        return memoryview(re.sub(rb"(?m)^ +| +(?=[ \r\n]|\Z)", b"", text))
    delimiter = separator.encode()
    if delimiter + b" " not in bytes(text[:_HEAD_BYTES]):
        return text
    end = len(text) if count_character(text[_HEAD_BYTES:], '"') else _HEAD_BYTES
    head, replacement_count = re.subn(
        re.escape(delimiter) + rb' +"', lambda _: delimiter + b'"', text[:end]
    )
    return memoryview(b"".join([head, text[end:]])) if replacement_count else text
