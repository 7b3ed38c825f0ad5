"""Select the reader for a file, and read the self-describing formats: Parquet and ARFF."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from math import inf
from pathlib import Path

import pyarrow as pa

from harness.config.catalog import expand_home_directory
from harness.config.schema import DataSpec
from harness.data.messages import format_error_line
from harness.data.readers.text import read_utf8
from harness.data.table import (
    Table,
    TableOrigin,
    cast_string_view,
    check_bytes,
    check_shape,
    clean_name,
)
from harness.errors import InputError
from harness.formatting import format_override

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UNSUPPORTED_SUFFIXES = {
    ".json",
    ".jsonl",
    ".pkl",
    ".pickle",
    ".npy",
    ".npz",
    ".feather",
    ".h5",
    ".sav",
}
# The ARFF parser lacks dates, truncates fractions in an "integer" and rounds long numbers, so
# these attributes are redeclared as strings.
_ARFF_ATTRIBUTE = re.compile(
    r"""(?im)^([ \t]*@attribute\s+(?:'(?:[^'\\\n]|\\.)*'|"[^"\n]*"|[^\s{]+)[ \t]+)"""
    r"(date|numeric|real|integer)\b(.*)|^[ \t]*@attribute\s.*"
)
_ARFF_DATE_FIELDS = {
    **{"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m"},
    **{"dd": "%d", "d": "%d", "DDD": "%j", "EEEE": "%A", "EEE": "%a", "a": "%p"},
    **{"HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "ss": "%S", "SSS": "%f"},
    **{"Z": "%z", "X": "%z", "XX": "%z", "XXX": "%z", "z": "%Z"},
}


def read_file(name: str, spec: DataSpec, origin: TableOrigin | None = None) -> Table:
    """Read a delimited text, Parquet, Excel or ARFF file.

    Args:
        name: The path of the file.
        spec: The options that override detection.
        origin: The training table, if the file holds new rows. Then no row is dropped, and
            delimited text is not parsed into numbers.

    Returns:
        The raw table.

    Raises:
        InputError: The file is missing, malformed, too large or of an unsupported format.
    """
    (table,) = iterate_file(name, spec, origin, inf)
    return table


def iterate_file(
    name: str, spec: DataSpec, origin: TableOrigin | None, block_bytes: float
) -> Iterator[Table]:
    """Like `read_file`, but yield the new rows of a text or Parquet file in blocks.

    A block holds about `block_bytes` of data. Any other file is one block.
    """
    path = expand_home_directory(name)
    try:
        _check_is_file(path)
        if block_bytes == inf:
            check_bytes(path.stat().st_size)
        yield from _dispatch_reader(path, spec, origin, block_bytes)
    except InputError:
        raise
    except Exception as error:  # each library raises its own errors for a corrupt file
        raise InputError(f"Cannot read {path.name!r}: {format_error_line(error)}") from error


def _dispatch_reader(
    path: Path, spec: DataSpec, origin: TableOrigin | None, block_bytes: float
) -> Iterable[Table]:
    suffixes = [suffix.lower() for suffix in path.suffixes]
    with path.open("rb") as file:
        signature = file.read(4)
    # The signature takes precedence, since exports often have the wrong extension.
    if signature == b"PAR1" or suffixes[-1:] == [".parquet"]:
        return _iterate_parquet(path, spec.skip_lines, block_bytes)
    if signature in _WORKBOOK_SIGNATURES and suffixes[-1:] != [".zip"]:
        from harness.data.readers.excel import read_excel

        return [read_excel(path, spec, origin)]
    if ".arff" in suffixes[-2:]:
        return [_read_arff(path, spec, origin).drop_rows(spec.skip_lines)]
    if _UNSUPPORTED_SUFFIXES.intersection(suffixes[-1:]):
        raise InputError(f"Cannot read {path.name!r}. Save it as CSV, Parquet, Excel or ARFF.")
    from harness.data.readers.delimited import iterate_as_text, read_delimited

    return (
        iterate_as_text(path, spec, origin, block_bytes) if origin else [read_delimited(path, spec)]
    )


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{str(path)!r} is a directory; data.path must name a file.")
    if not path.exists():
        siblings = path.parent.iterdir() if path.parent.is_dir() else ()
        message = f"The file {str(path)!r} does not exist."
        if close_names := get_close_matches(path.name, [file.name for file in siblings], n=1):
            message += (
                f" Try {format_override('data.path', str(path.parent / close_names[0]))} instead."
            )
        raise InputError(message)


def _iterate_parquet(path: Path, skip_rows: tuple[int, ...], block_bytes: float) -> Iterator[Table]:
    from pyarrow.parquet import ParquetFile

    # In nanoseconds, the default, Spark's and Impala's dates past 2262 would wrap around.
    with ParquetFile(
        path, coerce_int96_timestamp_unit="us", buffer_size=2**16, pre_buffer=False
    ) as file:
        row_count, column_count = file.metadata.num_rows, file.metadata.num_columns
        block_rows = max(block_bytes / (8 * max(column_count, 1)), 1)
        check_shape(int(min(row_count, block_rows)), column_count)
        if row_count <= block_rows:
            blocks: Iterable[pa.Table] = [file.read()]
        else:
            blocks = map(pa.table, file.iter_batches(int(block_rows)))
        # pandas stores an unnamed index under such a name; it is not a data column.
        indexes = [name for name in file.schema_arrow.names if name.startswith("__index_level_")]
        offset = 0
        for block in blocks:
            columns = block.drop_columns(indexes)
            yield Table(
                tuple(map(clean_name, columns.column_names)),
                tuple(map(cast_string_view, columns.columns)),
                (offset + 1).__add__,
            ).drop_rows(tuple(number - offset for number in skip_rows))
            offset += block.num_rows


def _read_arff(path: Path, spec: DataSpec, origin: TableOrigin | None) -> Table:
    """Read ARFF with scikit-learn's parser; SciPy's rejects string attributes and sparse rows."""
    from sklearn.externals import _arff

    utf8, encoding, notes = read_utf8(path, spec, origin)
    text = str(utf8, "utf-8").replace("\r\n", "\n").replace("\r", "\n")
    declarations = _ARFF_ATTRIBUTE.findall(text)
    text = _ARFF_ATTRIBUTE.sub(lambda match: f"{match[1]}string" if match[2] else match[0], text)
    content = _arff.load(text.split("\n"))
    check_shape(len(content["data"]), len(declarations))
    header = tuple(clean_name(name) for name, _ in content["attributes"])
    cells = list(zip(*content["data"], strict=True)) or [()] * len(header)
    raw_columns = [pa.chunked_array([column], pa.string()) for column in cells]
    columns, patterns = list(raw_columns), {}
    for index, (_, kind, pattern) in enumerate(declarations):
        if isinstance(content["attributes"][index][1], list):
            columns[index] = raw_columns[index].dictionary_encode()
        elif kind.lower() == "date":
            patterns[header[index]] = _to_strptime_pattern(pattern.strip())
        elif kind:
            with suppress(pa.ArrowInvalid):  # text among numbers; type inference reports it
                columns[index] = raw_columns[index].cast(pa.float64())
    return Table(
        header,
        tuple(columns),
        decimal=".",
        notes=notes,
        read_raw_column=raw_columns.__getitem__,
        date_patterns=patterns,
        encoding=encoding,
    )


def _to_strptime_pattern(java_pattern: str) -> str:
    """Convert a SimpleDateFormat pattern. Return "" if it has no equivalent, or no year."""
    if java_pattern[:1] in ("'", '"'):
        java_pattern = java_pattern[1:].rpartition(java_pattern[0])[0].replace("\\", "")
    tokens = []
    for token in re.finditer(r"'([^']*)'|([A-Za-z])\2*|.", java_pattern):
        if token[2] and token[0] not in _ARFF_DATE_FIELDS:
            return ""
        literal = (token[1] or token[0]).replace("%", "%%")
        tokens.append(_ARFF_DATE_FIELDS[token[0]] if token[2] else literal)
    return "".join(tokens) if {"%Y", "%y"} & set(tokens) else ""
