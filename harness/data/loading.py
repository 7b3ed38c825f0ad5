"""Load a dataset: read its source, parse its columns, split it and check it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec import structs

from harness.config.schema import ROW_ORDER, DataSpec, SplitSpec
from harness.data.checks.validation import run_data_checks
from harness.data.columns.ambiguous_values import ErrorCollector
from harness.data.columns.features import Features, read_features
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.roles import check_weights, read_groups, read_times, read_weights
from harness.data.columns.target import Target, find_target, read_target
from harness.data.dataset import Dataset, compute_fingerprint, label_duplicate_rows
from harness.data.messages import format_values, quote_value
from harness.data.readers.openml_splits import load_official_splits
from harness.data.readers.source import read_table
from harness.data.rows import select_usable_rows
from harness.data.splitting.near_duplicates import merge_near_duplicates
from harness.data.splitting.splits import SplitInput, label_split_units, split_dataset
from harness.data.table import Table
from harness.errors import InputError
from harness.formatting import format_count
from harness.records import ColumnTypes, DataEvent, FeatureMode

_MAX_ATTEMPTS = 10


@dataclass(frozen=True)
class _ParsedTable:
    """A table whose columns are parsed, before it is split."""

    columns: ColumnInterpreter
    roles: dict[str, int]  # the column indexes of the target, group, time and weight
    rows: np.ndarray
    target: Target
    features: Features
    weight: np.ndarray | None
    groups: np.ndarray | None
    times: np.ndarray | None
    events: list[DataEvent]


def load_dataset(
    name: str,
    spec: DataSpec,
    cv: SplitSpec,
    seed: int,
    cache_dir: Path,
    frame: pd.DataFrame | None = None,
    run_checks: bool = True,
    *,
    parse_bounds: bool = True,
    features: FeatureMode = "none",
) -> Dataset:
    """Read, parse, split and check a table.

    Args:
        name: The dataset's name in the sweep.
        spec: The `data` keys.
        cv: The sweep's `cv` keys, which `spec.cv` overrides.
        seed: The seed of the splits and the data checks.
        cache_dir: The directory for OpenML downloads.
        frame: A table that replaces the source in `spec`.
        run_checks: Whether to run the data checks for leakage, dependent rows and sentinel values.
        parse_bounds: Whether bounds such as ">20" are numbers. In results formats 1 and 2 they
            are text.
        features: The sweep's `features`. "basic" also reads durations, and marks dates and
            compound codes; "auto" also keeps free text.

    Raises:
        InputError: The table is unusable. One message lists every unreadable column.
        AmbiguousInputError: The same, with overrides that resolve all the listed problems.
    """
    cv = structs.replace(cv, **spec.cv.get_explicit_values())
    if spec.classes:
        if spec.task == "regression":
            raise InputError("data.classes needs classification; got data.task=regression.")
        spec = structs.replace(spec, task="classification")
    collector = ErrorCollector(spec)
    source: Table | None = read_table(spec, cache_dir, frame)
    for _ in range(_MAX_ATTEMPTS):
        try:
            source = source or read_table(spec, cache_dir, frame)
            parsed = _parse_table(source, spec, cv, parse_bounds, features)
        except InputError as error:
            if not collector.add_error(error):
                break
            spec, source = collector.resolved_spec, None
            continue
        try:
            dataset = _build_dataset(name, parsed, cv, seed, cache_dir, run_checks)
        except InputError as error:
            collector.add_error(error)
        if not collector.errors:
            return dataset
        break
    raise collector.build_error(name)


def _parse_table(
    source: Table, spec: DataSpec, cv: SplitSpec, parse_bounds: bool, mode: FeatureMode
) -> _ParsedTable:
    roles = _find_role_columns(source, spec, cv)
    required_columns = [index for role, index in roles.items() if role != "weight"]
    table, rows, row_events = select_usable_rows(source, spec, required_columns)
    columns = ColumnInterpreter(table, spec, parse_bounds, mode)
    target = read_target(columns, roles["target"])
    features = read_features(columns, _get_reserved_columns(table, spec, roles), source.row_count)
    weight = read_weights(columns, roles["weight"]) if "weight" in roles else None
    groups = read_groups(columns, roles["group"], is_chosen=True) if "group" in roles else None
    times = None
    if cv.time is not None:
        times = read_times(columns, roles["time"]) if "time" in roles else np.arange(len(rows))
    file_events = [DataEvent("file", note) for note in source.notes]
    file_events += [DataEvent("warning", warning) for warning in source.warnings]
    events = [target.event, *features.events, *file_events, *row_events, *columns.get_events()]
    return _ParsedTable(columns, roles, rows, target, features, weight, groups, times, events)


def _build_dataset(
    name: str, parsed: _ParsedTable, cv: SplitSpec, seed: int, cache_dir: Path, run_checks: bool
) -> Dataset:
    columns, target, features = parsed.columns, parsed.target, parsed.features
    matrix, categorical = features.matrix, features.categorical
    duplicate_labels = exact_labels = label_duplicate_rows(matrix.hashes)
    if cv.group_duplicates:
        unordered = categorical + features.schema.text_columns
        duplicate_labels = merge_near_duplicates(matrix.X, unordered, exact_labels)
    near_duplicate_count = exact_labels.max() - duplicate_labels.max()
    split_input = SplitInput(
        target, duplicate_labels, near_duplicate_count, groups=parsed.groups, times=parsed.times
    )
    if task_id := columns.spec.openml_task:
        splits, split_events = load_official_splits(
            task_id, cache_dir, parsed.rows, split_input, cv, seed
        )
    else:
        splits, split_events = split_dataset(split_input, cv, seed)
    if parsed.weight is not None:
        check_weights(parsed.weight, splits, target)
    events = [*parsed.events, *split_events, *_describe_user_decisions(parsed, cv)]
    if run_checks and (checked := features.drop_free_text()).column_indexes:
        events += run_data_checks(name, columns, checked, split_input, cv, seed)
    units = label_split_units(split_input, cv) if parsed.times is None else None
    has_types = columns.features != "none"
    return Dataset(
        name=name,
        task=target.task,
        X=matrix.X,
        y=target.y,
        weight=parsed.weight,
        rows=parsed.rows,
        target=target.name,
        features=tuple(features.schema.readers),
        categorical=categorical,
        classes=target.classes,
        fingerprint=compute_fingerprint(
            matrix.hashes, target.y, target.task, categorical, parsed.weight, features.texts
        ),
        splits=splits,
        events=tuple(dict.fromkeys(events)),
        schema=features.schema,
        texts=features.texts,
        column_types=features.schema.describe_columns(matrix.X) if has_types else ColumnTypes(),
        groups=parsed.groups,
        times=parsed.times,
        units=units if units is not None and np.bincount(units).max() > 1 else None,
    )


def _find_role_columns(table: Table, spec: DataSpec, cv: SplitSpec) -> dict[str, int]:
    """Return the column index of the target, and of the group, time and weight if they are set."""
    roles = {"target": find_target(table, spec)}
    for key, column in ("cv.group", cv.group), ("cv.time", cv.time), ("data.weight", spec.weight):
        role = key.partition(".")[2]
        is_row_order = (role, column) == ("time", ROW_ORDER) and not table.find_matches(ROW_ORDER)
        if column is None or is_row_order:
            continue
        roles[role] = table.find_column(column, key)
        if roles[role] == roles["target"]:
            raise InputError(f"{key} names the target, {quote_value(column)}. Name another column.")
    return roles


def _get_reserved_columns(table: Table, spec: DataSpec, roles: dict[str, int]) -> set[int]:
    """Return the indexes of the columns whose role excludes them from the features."""
    reserved = {roles[role] for role in ("target", "weight") if role in roles}
    # A test row's group never occurs in training, so it is a feature only on request.
    if "group" in roles and roles["group"] not in table.find_columns(spec.keep, "data.keep"):
        reserved.add(roles["group"])
    return reserved


def _describe_user_decisions(parsed: _ParsedTable, cv: SplitSpec) -> Iterator[DataEvent]:
    """Yield an event for each `data` or `cv` key on which the scores depend."""

    def build_event(message: str, *names: str) -> DataEvent:
        return DataEvent("user_decision", message, names)

    table, spec = parsed.columns.table, parsed.columns.spec
    names = {role: table.names[index] for role, index in parsed.roles.items()}
    quoted = {role: quote_value(name) for role, name in names.items()}
    if parsed.groups is not None:
        groups = format_count(parsed.groups.max() + 1, "group")
        message = f"Splits keep each of the {groups} in {quoted['group']} whole."
        yield build_event(message, names["group"])
    if parsed.times is not None:
        message = (
            f"Splits follow {quoted.get('time', 'the order of the rows')}: training rows come "
            "before validation rows, and those before test rows."
        )
        yield build_event(message, names["time"]) if "time" in names else build_event(message)
    if "weight" in names:
        message = f"Rows are weighted by {quoted['weight']}, in fits and scores."
        yield build_event(message, names["weight"])
    if cv.independent:
        is_shuffled = cv.time is None and cv.group is None
        treatment = "shuffled as" if is_shuffled else "otherwise assumed to be"
        yield build_event(f"The rows are {treatment} independent (cv.independent).")
    for key, verb in (("drop", "Dropped"), ("keep", "Kept")):
        indexes = table.find_columns(getattr(spec, key), f"data.{key}") - {parsed.roles["target"]}
        if listed := [table.names[index] for index in sorted(indexes)]:
            yield build_event(f"{verb} by data.{key}: {format_values(listed)}.", *listed)
    for key, meaning in (("missing", "missing"), ("not_missing", "real values")):
        if tokens := getattr(spec, key):
            yield build_event(f"Read as {meaning} by data.{key}: {format_values(tokens)}.")
