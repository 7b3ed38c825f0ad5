"""Read delimited text. The head is inspected in Python, and Arrow parses the body."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from harness.config.schema import DataSpec
from harness.data.columns.numerals import infer_decimal_mark
from harness.data.columns.tokens import Cells, MissingTokens
from harness.data.messages import format_append_override, quote_value
from harness.data.readers.layout import (
    Layout,
    Row,
    detect_separator,
    detect_separator_by_names,
    find_layout,
    find_layout_by_names,
    iterate_rows,
    parse_separator,
    read_head_rows,
    strip_padding,
)
from harness.data.readers.text import (
    build_encoding_error,
    count_character,
    iterate_lines,
    read_utf8,
    stream_utf8,
)
from harness.data.table import (
    MAX_CELLS,
    MAX_NUMBERED_CLASSES,
    MAX_ROWS,
    Table,
    TableOrigin,
    check_bytes,
    check_shape,
)
from harness.errors import InputError
from harness.formatting import format_count

_BLOCK_BYTES = 2**22
_MAX_LEVELS_PER_BLOCK = 500
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_OPEN_QUOTE = "opens a quote that it does not close"
_NO_DECIMAL_MARK = "\x01"  # keeps 1.234 and 1,234 as text, for inference on the whole column


def read_delimited(path: Path, spec: DataSpec) -> Table:
    """Read the training table at `path`, detecting the options that `spec` does not set."""
    text, encoding, notes = read_utf8(path, spec)
    text = _blank_skipped_lines(text, spec)
    separator = parse_separator(spec.separator) if spec.separator else detect_separator(text)
    text = strip_padding(text, separator)
    layout = find_layout(read_head_rows(text, separator), spec)
    decimal = spec.decimal_mark or _detect_decimal_mark(layout, separator)
    first_line = layout.body[0].line
    parser = _BodyParser(_drop_lines(text, first_line - 1), separator, layout, spec, first_line)
    parsed, notes = parser.parse(decimal), notes + layout.notes
    table = Table(
        layout.header,
        parsed,
        parser.find_line,
        separator,
        decimal,
        notes=notes,
        read_raw_column=parser.read_raw_column,
    )
    columns = list(parsed)
    for index in range(len(parsed)):
        if not spec.decimal and _has_possible_thousands(table, index, layout):
            columns[index] = parser.read_raw_column(index)
    for index in table.find_columns(spec.categories, "data.categories"):
        # Parsing may have merged two labels, such as 1.1 and 1.10.
        columns[index] = max(
            (parsed[index], parser.read_raw_column(index)),
            key=lambda column: len(Cells(column, parser.missing).numeric_tokens.distinct.unique()),
        )
    return replace(table, columns=tuple(columns), encoding=encoding)


def iterate_as_text(
    path: Path, spec: DataSpec, origin: TableOrigin, block_bytes: float
) -> Iterator[Table]:
    """Read the new rows at `path` as strings, in the layout of the training table `origin`.

    Yields a table for about every `block_bytes` of text. The first one has the notes.
    """
    pieces, notes = stream_utf8(path, spec, origin)
    head = _join_pieces(pieces, block_bytes)
    text = _blank_skipped_lines(memoryview(head), spec)
    if spec.separator:
        separator = parse_separator(spec.separator)
    else:
        separator = detect_separator_by_names(text, origin)
    text = strip_padding(text, separator)
    layout = find_layout_by_names(read_head_rows(text, separator), spec, origin)
    # A quoted name may hold line breaks.
    data_lines = (
        row.line for row in iterate_rows(text, separator) if row.line > layout.header_line
    )
    if (first_line := next(data_lines, None)) is None:
        raise InputError("The file has column names, but no rows below them.")
    notes += layout.notes
    blocks = _iterate_record_blocks(head, pieces, block_bytes, separator, spec)
    del head, text, data_lines
    for line, block in blocks:
        body = _drop_lines(block, max(first_line - line, 0))
        if re.search(rb"[^\r\n]", body):  # Arrow rejects a text without rows
            parser = _BodyParser(body, separator, layout, spec, max(first_line, line))
            columns = parser.parse_as_text()
            yield Table(layout.header, columns, parser.find_line, separator, notes=notes)
            notes = ()


def _join_pieces(pieces: Iterator[bytes], min_bytes: float) -> bytearray:
    content = bytearray()
    while len(content) < min_bytes and (piece := next(pieces, None)) is not None:
        content += piece
        check_bytes(len(content))
    return content


def _iterate_record_blocks(
    pending: bytearray, pieces: Iterator[bytes], block_bytes: float, separator: str, spec: DataSpec
) -> Iterator[tuple[int, memoryview]]:
    """Split `pending` and then `pieces` between records; yield each part after its line number."""
    # A quote opens a field only at the field's start. Elsewhere it is text, as in 5" pipe.
    closed_quotes = re.compile(
        rb'(?:[^"]++|(?<=[^%b\r\n])"|"[^"]*+(?:""[^"]*+)*+")*+' % re.escape(separator.encode())
    )
    line = 1
    while pending:
        # Reading as much as is pending keeps the rescans of an unclosed quote linear in total.
        following = _join_pieces(pieces, max(block_bytes, len(pending) / 2))
        end = len(pending)
        if following:
            end = pending.rfind(b"\n") + 1 or pending.rfind(b"\r", 0, -1) + 1
        raw = pending[:end] if following else pending
        block = strip_padding(_blank_skipped_lines(memoryview(raw), spec, line), separator)
        if following and b'"' in raw and (match := closed_quotes.match(block)):
            open_line_count = _count_lines(bytes(block[match.end() :]))
            if open_line_count:  # the last record continues in what follows
                record_start = _find_record_start(block, match.end(), closed_quotes)
                line_count = _count_lines(bytes(block[:record_start]))
                block, end = (
                    block[:record_start],
                    end - len(_drop_lines(memoryview(raw), line_count)),
                )
        yield line, block
        line += _count_lines(pending[:end]) if following else 0
        pending = pending[end:] + following


def _find_record_start(text: memoryview, quote_index: int, closed_quotes: re.Pattern[bytes]) -> int:
    """Return the index at which the record with the open quote at `quote_index` starts."""
    head = bytes(text[:quote_index])
    while True:
        start = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
        match = closed_quotes.match(head, 0, start)
        if not match or match.end() == start:
            return start
        head = head[: match.end()]  # an earlier field of the record has line breaks too


def _count_lines(text: bytes | bytearray) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def _drop_lines(text: memoryview, count: int) -> memoryview:
    return text[sum(map(len, islice(iterate_lines(text), count))) :]


class _BodyParser:
    """Parse the data rows with Arrow, and locate the line that causes a failure."""

    def __init__(
        self, text: memoryview, separator: str, layout: Layout, spec: DataSpec, first_line: int
    ) -> None:
        self.separator, self.spec, self.missing = separator, spec, MissingTokens.from_spec(spec)
        self.first_line, self.width = first_line, len(layout.header)
        self.text = text  # from `first_line` on
        # Reading classes as text avoids a second pass for their spelling.
        self._text_types = {
            str(index): _DICTIONARY_TYPE for index in _find_class_column(layout, spec)
        }
        self._raw_columns: dict[str, pa.ChunkedArray] = {}

    def parse(self, decimal: str | None) -> tuple[pa.ChunkedArray, ...]:
        may_be_too_large = len(self.text) > min(MAX_CELLS, MAX_ROWS * self.width)
        check_shape(count_character(self.text, "\n") if may_be_too_large else 1, self.width)
        quote_count = count_character(self.text, '"')
        if quote_count % 2:
            self._check_lines()
        try:
            table = self._read_csv(decimal, has_quotes=quote_count > 0)
        except pa.ArrowInvalid as error:
            self._check_lines()
            if "invalid UTF8" in str(error):
                raise build_encoding_error("utf-8 throughout") from None
            raise
        if pa.binary() in {getattr(kind, "value_type", kind) for kind in table.schema.types}:
            raise build_encoding_error("utf-8 throughout")
        if quote_count and count_character(self.text, self.separator) > table.num_rows * (
            self.width - 1
        ):
            self._check_paired_quotes()
        check_shape(*table.shape)
        return tuple(table.columns)

    def parse_as_text(self) -> tuple[pa.ChunkedArray, ...]:
        self._text_types = dict.fromkeys(map(str, range(self.width)), pa.string())
        return self.parse(None)

    def find_line(self, row: int) -> int:
        """Return the line number of `row`. This scans the text, so it is for messages only."""
        rows = (record for record in self._iterate_rows() if len(record.cells) == self.width)
        return next(islice(rows, row, None)).line

    def read_raw_column(self, index: int) -> pa.ChunkedArray:
        """Return a column as text. A small file is reparsed once; a large one for each column."""
        if str(index) not in self._raw_columns:
            is_small = len(self.text) <= 4 * _BLOCK_BYTES
            names = list(map(str, range(self.width) if is_small else [index]))
            text_options = pyarrow.csv.ConvertOptions(
                include_columns=names, column_types=dict.fromkeys(names, pa.string())
            )
            table = pyarrow.csv.read_csv(
                pa.py_buffer(self.text), *self._build_options(True), text_options
            )
            self._raw_columns = dict(zip(names, table.columns, strict=True))
        return self._raw_columns[str(index)]

    def _build_options(
        self, has_quotes: bool
    ) -> tuple[pyarrow.csv.ReadOptions, pyarrow.csv.ParseOptions]:
        names = [str(index) for index in range(self.width)]
        read_options = pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES)
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            newlines_in_values=has_quotes,
            invalid_row_handler=self._skip_if_blank,
        )
        return read_options, parse_options

    def _read_csv(self, decimal: str | None, has_quotes: bool) -> pa.Table:
        source, missing_tokens = pa.py_buffer(self.text), self.missing.among_numbers
        read_options, parse_options = self._build_options(has_quotes)
        convert_options = pyarrow.csv.ConvertOptions(
            null_values=[*missing_tokens, *(f" {token}" for token in missing_tokens)],
            column_types=self._text_types,
            true_values=[],
            false_values=[],
            decimal_point=decimal or _NO_DECIMAL_MARK,
            auto_dict_encode=True,  # encodes text columns in parallel
            auto_dict_max_cardinality=_MAX_LEVELS_PER_BLOCK,
        )
        if len(source) > 8 * _BLOCK_BYTES:
            # While it infers types, Arrow holds a second copy of the file.
            with suppress(pa.ArrowInvalid):  # a later row does not fit the types of the first
                head = source[: 2 * _BLOCK_BYTES]
                with pyarrow.csv.open_csv(
                    head, read_options, parse_options, convert_options
                ) as blocks:
                    types = {f.name: f.type for f in blocks.schema if f.type != pa.null()}
                convert_options.column_types = types
                return pyarrow.csv.read_csv(source, read_options, parse_options, convert_options)
            convert_options.column_types = self._text_types
        return pyarrow.csv.read_csv(source, read_options, parse_options, convert_options)

    def _iterate_rows(self) -> Iterator[Row]:
        return iterate_rows(self.text, self.separator, self.first_line)

    def _skip_if_blank(self, row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(self.separator, "").strip(' \t\x1a"') else "skip"

    def _check_lines(self) -> None:
        for record in self._iterate_rows():
            if self._has_embedded_rows(record.cells):
                raise self._build_line_error(record.line, _OPEN_QUOTE)
            if len(record.cells) != self.width and record.filled_count:
                fields = format_count(len(record.cells), "field")
                content = quote_value(self.separator.join(record.cells))
                problem = f"has {fields} where the table has {self.width}: {content}"
                raise self._build_line_error(record.line, problem)

    def _check_paired_quotes(self) -> None:
        """Raise if two stray quotes merge lines that are each a complete row."""
        delimiter = self.separator.encode()
        filled = (
            line for line in iterate_lines(self.text) if line.strip(delimiter + b" \t\r\n\x1a")
        )
        if all(line.count(delimiter) == self.width - 1 for line in filled):
            open_quote = re.compile(rb'(?:^|%b)"(?:[^"]|"")*+$' % re.escape(delimiter))
            for number, line in enumerate(iterate_lines(self.text), self.first_line):
                if open_quote.search(line):
                    raise self._build_line_error(number, _OPEN_QUOTE)

    def _build_line_error(self, number: int, problem: str) -> InputError:
        skip = format_append_override(self.spec, "skip_lines", number)
        return InputError(f"Line {number} {problem}. Correct it, or add {skip} to leave it out.")

    def _has_embedded_rows(self, cells: list[str]) -> bool:
        later_lines = (line for cell in cells if "\n" in cell for line in cell.splitlines()[1:])
        return any(line.count(self.separator) == self.width - 1 for line in later_lines)


def _find_class_column(layout: Layout, spec: DataSpec) -> list[int]:
    """Return the target's index, if it has few distinct values in the head rows."""
    if spec.target is None or spec.task == "regression":
        return []
    named = Table(layout.header, ()).find_matches(str(spec.target))
    numbered = [index for index in range(len(layout.header)) if index == spec.target]
    return [
        index
        for index in named or numbered
        if len(cells := _get_head_cells(layout, index)) <= MAX_NUMBERED_CLASSES
        if not any(re.search(r"\d[.,:/-]\d*[1-9]", cell) for cell in cells)
    ]


def _has_possible_thousands(table: Table, index: int, layout: Layout) -> bool:
    """Return True for 2.941 beside 929; only the raw text shows whether that is 929.000."""
    if not pa.types.is_floating(table.columns[index].type):
        return False
    numbers = (cell for cell in _get_head_cells(layout, index) if cell[-1:].isdecimal())
    if not all(re.fullmatch(r"0|-?[1-9]\d{0,2}(?:[.,]\d{3})?", cell) for cell in numbers):
        return False
    values = table.columns[index].to_numpy()
    integer_count = np.count_nonzero((np.floor(values) == values) & (values != 0))
    is_mixed = integer_count > (0 if table.is_small else 0.01 * len(values))
    return bool(is_mixed and np.nanmax(np.abs(values)) < 1000)


def _get_head_cells(layout: Layout, index: int) -> set[str]:
    return {row.cells[index] for row in layout.body if len(row.cells) == len(layout.header)}


def _blank_skipped_lines(text: memoryview, spec: DataSpec, first_line: int = 1) -> memoryview:
    """Empty the lines that `spec` skips, which preserves the numbers of the others."""
    numbers = {*spec.skip_lines, *range(1, (spec.title_rows or 0) + 1)}
    numbers = {number - first_line + 1 for number in numbers if number >= first_line}
    if not numbers:
        return text
    head = list(islice(iterate_lines(text), max(numbers)))
    kept = (b"\r\n" if number in numbers else line for number, line in enumerate(head, start=1))
    return memoryview(b"".join([*kept, text[sum(map(len, head)) :]]))


def _detect_decimal_mark(layout: Layout, separator: str) -> str | None:
    rows = (row.cells for row in layout.body if len(row.cells) == len(layout.header))
    marked_columns = (
        cells for cells in zip(*rows, strict=True) if re.search(r"\d[.,]\d", " ".join(cells))
    )
    decimal_mark = infer_decimal_mark(
        pa.array(set(cells) - {""}, pa.string()) for cells in islice(marked_columns, 20)
    )
    return decimal_mark or ("." if separator == "," else None)
