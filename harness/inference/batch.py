"""Write a file's rows with their predictions, as CSV or Parquet, in bounded memory."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa

from harness.data.table import Table
from harness.errors import InputError, RunError
from harness.storage.files import open_atomically
from harness.storage.spreadsheet import format_csv_rows

type PredictedBlock = tuple[Table, dict[str, np.ndarray]]  # input rows, and the output by column

# A sweep may write these files later, so their names are reserved in its directory.
_SWEEP_FILES = {
    *(f"{stem}.csv" for stem in ("cells", "summary", "importance", "effects", "ranking", "scores")),
    *(f"{stem}.csv" for stem in ("segments", "periods", "errors", "elo")),
    *(f"{stem}.parquet" for stem in ("curves", "predictions", "validation_predictions")),
}
_EVALUATION_HEADER = [b"sweep", b"column", b"value"]
_BUFFER_BYTES = 2**24
_CSV_BLOCK_CELLS = 500_000


def check_output_path(
    path: Path | None, inputs: Mapping[Path, str], suffixes: Sequence[str] = (".csv",)
) -> None:
    """Raise `InputError` unless `path`, the value of `to`, can be written without any loss.

    Args:
        path: The output file; None for standard output.
        inputs: The files that it must not replace, each with its role for the message.
        suffixes: The accepted suffixes.
    """
    if path is None:
        return
    if path.suffix.lower() not in suffixes or (path.exists() and not path.is_file()):
        expected = " or ".join(suffixes)
        raise InputError(f"to must name a file that ends in {expected}, not {str(path)!r}.")
    role = None
    if _is_sweep_file(path.resolve()):
        role = "a result file of a sweep"
    elif path.exists():
        role = next((inputs[p] for p in inputs if p.exists() and path.samefile(p)), None)
    if role:
        raise InputError(f"{str(path)!r} is {role}, and would be overwritten. Name another file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{str(path)!r} is read-only. Name another file.")


def _is_sweep_file(path: Path) -> bool:
    """Return True for a file beside a manifest, unless `predict` or `evaluate` wrote it."""
    if not path.with_name("manifest.json").is_file():
        return False
    if path.name.casefold() in _SWEEP_FILES:
        return True
    if not path.exists() or path.suffix.lower() == ".parquet":
        return False
    with path.open("rb") as stream:
        header = stream.readline().rstrip().split(b",")
    return b"prediction" not in header and header[:3] != _EVALUATION_HEADER


@contextmanager
def open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Yield a stream to `path`, or to standard output. Nothing is written if the block raises.

    Raises:
        InputError: If `path` cannot be created.
        RunError: If the write fails, as on a full disk.
    """
    try:
        if path:
            with open_atomically(path.resolve()) as stream:
                yield stream
        else:
            with SpooledTemporaryFile(_BUFFER_BYTES) as buffer:
                yield buffer
                buffer.seek(0)
                _copy_to_stdout(buffer)
    except OSError as error:
        # The subclasses of OSError mean a bad path; a full disk is a plain OSError.
        error_type = RunError if type(error) is OSError else InputError
        target = repr(str(path)) if path else "the temporary file that holds the output"
        raise error_type(f"Cannot write {target}: {error.strerror or error}.") from error


def _copy_to_stdout(source: IO[bytes]) -> None:
    try:
        while remaining := memoryview(source.read(_BUFFER_BYTES)):
            while remaining:  # under PYTHONUNBUFFERED=1, a short write raises nothing
                remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python would flush the buffer again at exit, and print the error a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # as under `| head`
            raise RunError(
                f"Cannot write to standard output: {error.strerror}. The output is incomplete."
            ) from error


def write_csv(stream: IO[bytes], blocks: Iterable[PredictedBlock]) -> None:
    """Write `blocks` to `stream` as CSV. The input cells and the labels keep their spelling."""
    for index, (table, output) in enumerate(blocks):
        if index == 0:
            names = _build_header(table.header if any(table.header) else table.names, output)
            stream.write(format_csv_rows([pa.chunked_array([[name]]) for name in names]))
        columns = _get_input_columns(table)
        for values in output.values():
            is_label = values is output["prediction"] and len(output) > 1 and _has_labels(output)
            columns.append(_format_labels(values) if is_label else pa.chunked_array([values]))
        step = _CSV_BLOCK_CELLS // len(columns) + 1
        for start in range(0, table.row_count, step):
            stream.write(format_csv_rows([column[start : start + step] for column in columns]))


def write_parquet(stream: IO[bytes], blocks: Iterable[PredictedBlock]) -> None:
    """Write `blocks` to `stream` as Parquet. The input columns keep their types."""
    from pyarrow.parquet import ParquetWriter

    tables = (
        pa.table(
            [*_get_input_columns(table), *map(_to_arrow, output.values())],
            names=_build_header(table.names, output),
        )
        for table, output in blocks
    )
    first = next(tables)
    with ParquetWriter(stream, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _get_input_columns(table: Table) -> list[pa.ChunkedArray]:
    return [table.get_raw_column(index) for index in range(len(table.header))]


def _has_labels(output: Mapping[str, np.ndarray]) -> bool:
    return any(name.startswith("p_") for name in output)


def _format_labels(labels: np.ndarray) -> pa.ChunkedArray:
    """Spell `labels` with str(), as the p_LABEL names do."""
    return pa.chunked_array([list(map(str, labels.tolist()))], pa.string())


def _to_arrow(values: np.ndarray) -> pa.ChunkedArray:
    """Labels of dtype object are text, or integers of over 64 bits."""
    return _format_labels(values) if values.dtype == object else pa.chunked_array([values])


def _build_header(input_names: Sequence[str], output_names: Iterable[str]) -> list[str]:
    """Join the names. An input column gets the prefix input_ if an output column has its name."""
    added, header = list(output_names), []
    for name in input_names:
        if name in added:
            while name in added or name in input_names:
                name = f"input_{name}"
        header.append(name)
    return header + added
