"""Expand `suite`, a CSV file or an OpenML suite, into the config's `datasets`."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from msgspec import inspect

from harness.config.catalog import expand_home_directory
from harness.config.conversion import convert_config, is_canonical_number
from harness.config.schema import DatasetSplitSpec, DataSpec
from harness.config.validation import set_dotted_key
from harness.errors import AmbiguousInputError, InputError, build_unknown_name_error

OPENML_PREFIX = "openml:"

_LIST_SEPARATOR = ";"
_SOURCE_KEYS = ("path", "openml", "loader")


def _get_field_types(struct: type) -> dict[str, inspect.Type]:
    struct_type = inspect.type_info(struct)
    assert isinstance(struct_type, inspect.StructType)
    return {field.name: field.type for field in struct_type.fields if field.name != "cv"}


_CV_TYPES = _get_field_types(DatasetSplitSpec)
_COLUMN_TYPES = {"name": inspect.StrType(), **_get_field_types(DataSpec), **_CV_TYPES}


class SuiteRow(NamedTuple):
    """A dataset in a suite file: its `line` number from 1, and its nested `data` keys."""

    line: int
    keys: dict[str, Any]


def expand_suite(values: dict[str, Any]) -> dict[str, Any]:
    """Return the datasets of `values["suite"]`, with the keys in `values["datasets"]` applied.

    Raises:
        InputError: If the suite cannot be read, or another key also selects the datasets.
    """
    suite = convert_config(values["suite"], str, "suite")
    data = convert_config(values.get("data") or {}, DataSpec, "data")
    for key in _SOURCE_KEYS:
        if getattr(data, key) is not None:
            raise InputError(f"Give either suite or data.{key}, not both.")
    if suite.startswith(OPENML_PREFIX):
        from harness.config.openml import list_suite_datasets

        output = expand_home_directory(convert_config(values.get("output"), str, "output"))
        name = suite.removeprefix(OPENML_PREFIX)
        datasets = list_suite_datasets(name, output / "cache" / "openml")
    else:
        datasets = {name: row.keys for name, row in read_suite_file(suite).items()}
    entries = convert_config(values.get("datasets") or {}, dict[str, dict[str, Any]], "datasets")
    for name, keys in entries.items():
        if "loader" in keys:
            continue  # a default dataset or a preset's, which the suite replaces
        if name not in datasets:
            raise build_unknown_name_error("dataset in the suite:", name, datasets)
        for key, value in keys.items():
            set_dotted_key(datasets[name], key, value)
    return datasets


def read_suite_file(name: str) -> dict[str, SuiteRow]:
    """Return the rows of the suite file `name`, by dataset.

    Raises:
        InputError: If the file is unreadable, or with a line for each invalid row.
    """
    path = expand_home_directory(name)
    (header_line, titles), *records = _read_records(path)
    try:
        header = _parse_header(titles)
    except InputError as error:
        raise InputError(f"{name}, line {header_line}: {error}") from None
    rows: dict[str, SuiteRow] = {}
    messages = []
    for line, cells in records:
        try:
            dataset, keys = _parse_row(header, cells, path.parent)
            if dataset in rows:
                raise InputError(f"The name {dataset!r} is on line {rows[dataset].line} too.")
            rows[dataset] = SuiteRow(line, keys)
        except InputError as error:
            messages.append(f"{name}, line {line}: {error}")
    if messages:
        raise AmbiguousInputError("\n".join(messages))  # it is printed with its line breaks
    return rows


def format_suite_cell(key: str, value: Any) -> str | None:
    """Return `column=cell` for the override of a `data` or `cv` key; None if no cell holds it."""
    column = key.rpartition(".")[2]
    items = value if isinstance(value, list | tuple) else [value]
    texts = [str(item).lower() if isinstance(item, bool) else str(item) for item in items]
    is_split = items is value and any(_LIST_SEPARATOR in text for text in texts)
    if column not in _COLUMN_TYPES or is_split:
        return None
    cell = _LIST_SEPARATOR.join(texts)
    if "," in cell or '"' in cell:
        cell = '"{}"'.format(cell.replace('"', '""'))
    return f"{column}={cell}"


def _read_records(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each row that is not blank, the header first."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            records = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except OSError as error:
        raise InputError(
            f"Cannot read the suite {str(path)!r}: {error.strerror}. Give a CSV file, or "
            f"{OPENML_PREFIX}ALIAS_OR_ID."
        ) from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"The suite {str(path)!r} must be a CSV file in UTF-8.") from error
    if len(records) < 2:
        raise InputError(f"The suite {str(path)!r} needs a header and a row for each dataset.")
    return records


def _parse_header(titles: list[str]) -> list[str]:
    header = [title.strip().removeprefix("data.").removeprefix("cv.") for title in titles]
    if "name" not in header:
        raise InputError("Expected a header with name, path and target, separated by commas.")
    for column in header:
        if column not in _COLUMN_TYPES:
            raise build_unknown_name_error("column", column, _COLUMN_TYPES)
        if header.count(column) > 1:
            raise InputError(f"The column {column!r} occurs {header.count(column)} times.")
    return header


def _parse_row(header: list[str], cells: list[str], directory: Path) -> tuple[str, dict[str, Any]]:
    """Return a dataset's name and its validated keys. `path` is relative to `directory`."""
    if "".join(cells[len(header) :]).strip():
        raise InputError(
            f"It has {len(cells)} cells, and the header has {len(header)}. Separate a list's "
            f"items by {_LIST_SEPARATOR!r}."
        )
    texts = {column: cell.strip(" ") for column, cell in zip(header, cells, strict=False)}
    keys: dict[str, Any] = {}
    for column, text in texts.items():
        if text:
            key = f"cv.{column}" if column in _CV_TYPES else column
            set_dotted_key(keys, key, _parse_cell(text, _COLUMN_TYPES[column]))
    if not keys.pop("name", ""):
        raise InputError("The name is empty.")
    spec = convert_config(keys, DataSpec)
    if sum(key in keys for key in _SOURCE_KEYS) != 1:
        raise InputError("Give exactly one of path, openml and loader.")
    if spec.path is not None:
        keys["path"] = str(directory / expand_home_directory(spec.path))
        if not Path(keys["path"]).is_file():
            raise InputError(f"The file {keys['path']!r} does not exist.")
        if spec.target is None:
            raise InputError("The target is empty. Give a column's name or index; -1 is the last.")
    return texts["name"], keys


def _parse_cell(text: str, cell_type: inspect.Type) -> Any:
    """Return `text` as the value that the command line would give a key of `cell_type`."""
    if isinstance(cell_type, inspect.VarTupleType):
        items = filter(None, map(str.strip, text.split(_LIST_SEPARATOR)))
        return [_parse_cell(item, cell_type.item_type) for item in items]
    if isinstance(cell_type, inspect.DictType):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            return text
    members = cell_type.types if isinstance(cell_type, inspect.UnionType) else (cell_type,)
    kinds = set(map(type, members))
    is_name = inspect.StrType in kinds
    if inspect.BoolType in kinds and not is_name:
        return {"true": True, "false": False}.get(text.lower(), text)
    if kinds & {inspect.IntType, inspect.FloatType} and (not is_name or is_canonical_number(text)):
        for number_type in (int, float):
            try:
                return number_type(text)
            except ValueError:
                continue
    return text
