"""Read and write CSV, escaping text that a spreadsheet would evaluate as a formula."""

from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from harness.data.columns.numerals import is_numeric_token
from harness.data.columns.tokens import cast_to_text, try_cast

# Text that already starts with apostrophes gets one more, so that reading undoes writing exactly.
_FORMULA = r"'*[=+\-@\t\r]"
_FORMULA_START = f"(?={_FORMULA})"


def to_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as UTF-8 CSV, with an apostrophe before any text that starts a formula."""
    escaped = {
        name: column.str.replace(f"^{_FORMULA_START}", "'", regex=True)
        for name, column in table.items()
        if pd.api.types.is_string_dtype(column)
    }
    return table.assign(**escaped).to_csv(index=False, lineterminator="\n").encode()


def format_csv_rows(columns: Sequence[pa.ChunkedArray]) -> bytes:
    """Return `columns` as UTF-8 CSV rows. Formulas are escaped, and numeric text such as -5 is not.

    Arrow's writer would quote every field, and pandas' writer is slow.
    """
    rows = pc.binary_join_element_wise(*map(_format_fields, columns), ",", null_handling="replace")
    return ("\n".join(rows.to_pylist()) + "\n").encode()


def _format_fields(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    text = cast_to_text(column).cast(pa.string())
    if pa.types.is_floating(column.type) or _is_numeric_column(text):
        return text
    encoded = text.combine_chunks().dictionary_encode()
    values = encoded.dictionary
    is_formula = (
        pc.match_substring_regex(values, f"^{_FORMULA}").to_numpy(zero_copy_only=False).copy()
    )
    is_formula[is_formula] = ~is_numeric_token(values.filter(is_formula))
    values = pc.if_else(is_formula, pc.binary_join_element_wise("'", values, ""), values)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
    values = pc.if_else(pc.match_substring_regex(values, r'[,;"\t\r\n]'), quoted, values)
    return values.take(encoded.indices)


def _is_numeric_column(text: pa.ChunkedArray) -> bool:
    return try_cast(pc.if_else(pc.equal(text, ""), None, text), pa.float64()) is not None


def read_csv(path: Path, text_columns: Collection[str]) -> pd.DataFrame:
    """Read the file that `to_csv` wrote to `path`, and unescape its `text_columns`.

    Arrow parses it, since pandas before 3.1 misreads the last digit of some numbers.
    """
    parsed = csv.read_csv(
        path,
        parse_options=csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=dict.fromkeys(text_columns, pa.string())),
    )
    empty_as_float = [
        f.with_type(pa.float64()) if f.type == pa.null() else f for f in parsed.schema
    ]
    table = parsed.cast(pa.schema(empty_as_float)).to_pandas()
    return table.assign(
        **{
            name: table[name].astype(str).str.replace(f"^'{_FORMULA_START}", "", regex=True)
            for name in text_columns
            if name in table
        }
    )
