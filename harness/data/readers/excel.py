"""Read one sheet of an Excel or OpenDocument workbook."""

import datetime
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from harness.config.schema import DataSpec
from harness.data.columns.tokens import MissingTokens
from harness.data.messages import format_values, quote_value
from harness.data.readers.layout import HEAD_ROWS, Row, find_layout, find_layout_by_names
from harness.data.table import (
    MIN_ROWS,
    Table,
    TableOrigin,
    check_shape,
    normalize_name,
    to_arrow_column,
)
from harness.errors import InputError, find_closest_match
from harness.formatting import format_override


def read_excel(path: Path, spec: DataSpec, origin: TableOrigin | None = None) -> Table:
    """Read a sheet of the workbook at `path`; `spec` and `origin` are as in `read_file`."""
    with (
        path.open("rb") as file,
        CalamineWorkbook.from_filelike(file) as workbook,
    ):
        names = workbook.sheet_names
        if spec.sheet is None:
            name = _select_default_sheet(workbook, spec, origin)
        else:
            name = _find_sheet(names, spec.sheet)
        try:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
        except MergedCellsNotSupported:  # OpenDocument
            sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
        check_shape(sheet.height, sheet.width)
        grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in merged:
        _fill_down(grid[top : bottom + 1], left)
    table = replace(_build_table(grid, spec, origin), sheet=name)
    if len(names) == 1:
        return table
    note = f"Read sheet {quote_value(name)}, one of {len(names)} (data.sheet chooses another)."
    return replace(table, notes=(note, *table.notes))


def _fill_down(rows: list[list[Any]], index: int) -> None:
    """Copy a merged cell's value into each of its rows that is not blank."""
    for cells in rows[1:]:
        if index < len(cells) and any(map(_format_cell, cells)):
            cells[index] = rows[0][index]


def _find_sheet(names: list[str], requested: str | int) -> str:
    if matches := [
        name for name in names if normalize_name(name) == normalize_name(str(requested))
    ]:
        return matches[0]
    if isinstance(requested, int) and 0 <= requested < len(names):
        return names[requested]
    override = format_override("data.sheet", find_closest_match(str(requested), names))
    raise InputError(
        f"Unknown sheet {quote_value(requested)}; the sheets are {format_values(names)}. "
        f"Try {override} instead."
    )


def _select_default_sheet(
    workbook: CalamineWorkbook, spec: DataSpec, origin: TableOrigin | None
) -> str:
    """Return the first visible sheet with a table, preferring one that names the target."""
    visible = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible
    ]
    if not visible:
        override = format_override("data.sheet", workbook.sheet_names[0])
        raise InputError(f"Every sheet is hidden. Add {override} to read the first.")
    if len(visible) == 1:
        return visible[0]
    if origin:
        return max(visible, key=partial(_score_sheet, workbook, origin))
    scores = {}
    for name in visible:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        top = {
            normalize_name(_format_cell(cell)) for row in sheet.to_python(nrows=30) for cell in row
        }
        has_target = not isinstance(spec.target, str) or normalize_name(spec.target) in top
        if has_target and sheet.height >= MIN_ROWS:
            return name
        scores[name] = (has_target and sheet.height > 0, min(sheet.height, MIN_ROWS))
    return max(scores, key=scores.__getitem__)


def _score_sheet(
    workbook: CalamineWorkbook, origin: TableOrigin, name: str
) -> tuple[int, bool, bool]:
    """Rank a sheet of new rows by its column names, and then by its own name."""
    top = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=30)
    names = origin.count_names(_format_cell(cell) for row in top for cell in row)
    return min(names, len(origin.names) - 1), bool(top), name == origin.sheet


def _build_table(grid: list[list[Any]], spec: DataSpec, origin: TableOrigin | None) -> Table:
    rows = {
        line: cells
        for line, cells in enumerate(grid, start=1)
        if line > (spec.title_rows or 0) and line not in spec.skip_lines
        if any(_format_cell(cell) for cell in cells)
    }
    top = [
        Row(line, list(map(_format_cell, cells))) for line, cells in islice(rows.items(), HEAD_ROWS)
    ]
    if origin:  # blank new rows are kept, so that predictions align with the sheet
        layout = find_layout_by_names(top, spec, origin)
        data_lines = range(
            layout.header_line + 1 if layout.header_line else min(rows), max(rows) + 1
        )
        if not (lines := [line for line in data_lines if line not in spec.skip_lines]):
            raise InputError("The sheet has column names, but no rows below them.")
    else:
        layout = find_layout(top, spec)
        lines = [line for line in rows if line >= layout.body[0].line]
    missing = MissingTokens.from_spec(spec)
    raw_columns = list(zip(*(grid[line - 1] for line in lines), strict=True))
    columns = [_build_column(cells, missing) for cells in raw_columns]
    # Leading empty columns are not part of the table, and must not shift its indexes.
    margin = next(
        index
        for index, (name, column) in enumerate(zip(layout.header, columns, strict=True))
        if name or column.null_count < len(column) or index == len(columns) - 1
    )
    return Table(
        layout.header[margin:],
        tuple(columns[margin:]),
        lines.__getitem__,
        notes=layout.notes,
        read_raw_column=lambda index: pa.chunked_array(
            [list(map(_format_cell, raw_columns[margin + index]))]
        ),
    )


def _build_column(cells: tuple[Any, ...], missing: MissingTokens) -> pa.ChunkedArray:
    values = [None if cell in missing.among_numbers else cell for cell in cells]
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float} and (kinds or not any(cells)):
        return pa.chunked_array([values], pa.float64())
    if len(kinds) == 1 and kinds != {str}:
        return to_arrow_column(pd.Series(values, dtype=object))
    return pa.chunked_array([[_format_mixed_cell(cell) for cell in cells]], pa.string())


def _format_mixed_cell(cell: object) -> str:
    """Format a cell of a mixed column. 1.234 becomes 1.2340, which cannot be parsed as 1234."""
    text = _format_cell(cell)
    is_ambiguous = isinstance(cell, float) and text[-4:-3] == "." and "e" not in text
    return f"{text}0" if is_ambiguous else text


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell).strip()
