"""Run every data check on a table, and report all unresolved issues in one error."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from harness.config.schema import ROW_ORDER, DataSpec, SplitSpec
from harness.data.checks.context import CheckContext, DataIssue, Resolution
from harness.data.checks.groups import GroupDependence, find_group_dependence
from harness.data.checks.leaks import (
    Leak,
    check_leaks,
    describe_leaks,
    find_leaks,
    list_leak_features,
    select_cross_group_leaks,
)
from harness.data.checks.missing_codes import (
    check_target_codes,
    describe_feature_codes,
    find_target_codes,
)
from harness.data.checks.time_order import (
    MIN_PANEL_OVERLAP,
    TimeDependence,
    compute_group_overlap,
    find_time_columns,
    find_time_dependence,
)
from harness.data.columns.features import Features, is_entity_name
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.schema import CategoryReader
from harness.data.messages import format_values, quote_value
from harness.data.splitting.splits import SplitInput, split_dataset
from harness.errors import AmbiguousInputError, InputError, Overrides
from harness.formatting import format_override
from harness.records import DataEvent

# Tried in order, for tables with few times or groups, or with constant first rows.
_CV_FALLBACKS: tuple[dict[str, Any], ...] = ({}, {"folds": 3}, {"folds": 2}, {"test_size": 0.3})
_INDEPENDENT = {"cv.independent": True}
_MAX_TRANSIENT_OVERLAP = 0.1  # of `compute_group_overlap`


def run_data_checks(
    name: str,
    columns: ColumnInterpreter,
    features: Features,
    split_input: SplitInput,
    cv: SplitSpec,
    seed: int,
) -> tuple[DataEvent, ...]:
    """Check a table for missing-value codes, data leakage, time order and groups.

    Args:
        name: The dataset's name, for the message.
        columns: The source table and its `DataSpec`.
        features: The feature matrix and its schema.
        split_input: The target, duplicate rows, groups and times.
        cv: The requested cross-validation.
        seed: The seed of the splits.

    Returns:
        The findings that do not stop the sweep.

    Raises:
        AmbiguousInputError: Two interpretations of the table give materially different scores.
    """
    codes, has_code = find_target_codes(split_input.target, columns.spec)
    context = CheckContext(columns, features, split_input, cv, seed, ~has_code)
    time_columns = find_time_columns(context)
    times = [time_column.times for time_column in time_columns]
    if split_input.times is not None:
        times.append(split_input.times)
    leaks = find_leaks(context, times)
    leak_features = list_leak_features(leaks)

    time = group = None
    if cv.time is None and not cv.independent:
        time = find_time_dependence(context, time_columns, leak_features)
    # Even under cv.independent, the groups are needed to distinguish an attribute from a leak.
    if cv.group is None and (leaks or not cv.independent):
        skipped_columns = [time_column.column for time_column in time_columns]
        group = find_group_dependence(context, leak_features, skipped_columns)
    group_alternative = None
    if group and _is_categorical_leak(context, group):
        identifiers = set(group.candidate.identifier_features) - set(leak_features)
        leaks = sorted([*leaks, *(Leak((feature,)) for feature in identifiers)])
        if not _has_phrase_levels(context, group.candidate.column):
            group_alternative = _build_split_resolution(context, None, group)
        group = None

    kept_leaks = [leak for leak in leaks if _is_kept(context, leak)]
    open_leaks = confirmed_leaks = [leak for leak in leaks if leak not in kept_leaks]
    groups = group.groups if group else split_input.groups
    if open_leaks and groups is not None:
        confirmed_leaks = select_cross_group_leaks(context, open_leaks, groups)
    split_finding = _check_splits(context, time, None if cv.independent else group)
    findings = [
        check_target_codes(context, codes),
        check_leaks(context, confirmed_leaks, group_alternative),
        split_finding,
    ]
    if issues := [finding for finding in findings if isinstance(finding, DataIssue)]:
        raise _build_error(name, issues, columns.spec)

    events = [describe_feature_codes(context), split_finding]
    if len(list_leak_features(confirmed_leaks)) == context.X.shape[1]:
        remark = "The table has no other feature."
    else:
        remark = "A probe model scores about as well on the other columns."
    events.append(_build_leak_warning(context, confirmed_leaks, remark))
    remark = "data.keep declares this known at prediction time."
    events.append(_build_leak_warning(context, kept_leaks, remark))
    if cv.group is None:
        group_leaks = [leak for leak in open_leaks if leak not in confirmed_leaks]
        events.append(
            _build_leak_warning(context, group_leaks, "This holds for known groups only.")
        )
    return tuple(event for event in events if isinstance(event, DataEvent))


def _is_categorical_leak(context: CheckContext, group: GroupDependence) -> bool:
    """Return True if the column alone reveals the target, and is not named as an identifier."""
    name = context.get_column_name(group.candidate.column)
    return group.is_identifier_only and not is_entity_name(name)


def _has_phrase_levels(context: CheckContext, column: int) -> bool:
    """Return True if the levels of `column` average three words or more, unlike identifiers."""
    reader = context.features.schema.readers.get(context.get_column_name(column))
    if not isinstance(reader, CategoryReader):
        return False
    return bool(np.mean([len(level.split()) for level in reader.levels]) >= 3)


def _is_kept(context: CheckContext, leak: Leak) -> bool:
    columns = {context.features.column_indexes[feature] for feature in leak.features}
    return columns <= context.kept_columns


def _build_leak_warning(context: CheckContext, leaks: list[Leak], remark: str) -> DataEvent | None:
    if not leaks:
        return None
    names = tuple(map(context.get_feature_name, list_leak_features(leaks)))
    return DataEvent("warning", f"{describe_leaks(context, leaks)} {remark}", names)


def _check_splits(
    context: CheckContext, time: TimeDependence | None, group: GroupDependence | None
) -> DataIssue | DataEvent | None:
    """Return an issue that offers each feasible split for `time` and `group`.

    In a panel, `cv.time` alone and `cv.group` alone are both valid designs. If the user has set
    one of them, the other dependence is returned as a warning.
    """
    times = time.time_column.times if time else context.split_input.times
    groups = group.groups if group else context.split_input.groups
    overlap = None if times is None or groups is None else compute_group_overlap(groups, times)
    if overlap is not None and not time and overlap <= _MAX_TRANSIENT_OVERLAP:
        return None  # cv.time already separates the groups
    findings, resolutions = [], []
    if time and (resolution := _build_split_resolution(context, time, None)):
        findings.append(_describe_time_dependence(context, time))
        resolutions.append(resolution)
    if group and (resolution := _build_split_resolution(context, None, group)):
        findings.append(_describe_group_dependence(context, group))
        resolutions.insert(0, resolution)
    if not findings:
        return None
    has_split_key = context.cv.time is not None or context.cv.group is not None
    if has_split_key and overlap is not None and overlap >= MIN_PANEL_OVERLAP:
        [resolution] = resolutions
        overrides = " ".join(format_override(*item) for item in resolution.overrides.items())
        return DataEvent("warning", f"{findings[0]} Add {overrides} if {resolution.assumption}.")
    if group and len(resolutions) == 2 and (both := _build_split_resolution(context, time, group)):
        by_group, by_time = resolutions
        name = quote_value(context.get_column_name(group.candidate.column))
        resolutions = [
            both,
            Resolution(
                f"{by_group.assumption} in the same period", {**by_group.overrides, **_INDEPENDENT}
            ),
            Resolution(
                f"{by_time.assumption} for a known {name}", {**by_time.overrides, **_INDEPENDENT}
            ),
        ]
    assumption = (
        "the requested split is sufficient" if has_split_key else "the rows are independent"
    )
    return DataIssue(tuple(findings), (*resolutions, Resolution(assumption, _INDEPENDENT)))


def _describe_time_dependence(context: CheckContext, time: TimeDependence) -> str:
    name = quote_value(context.get_column_name(time.time_column.column))
    return (
        f"Time dependence: the rows form a time series by {name}, so shuffled splits train on "
        f"the future. A probe model scores {time.forward} forward in time, and {time.shuffled} "
        "shuffled."
    )


def _describe_group_dependence(context: CheckContext, group: GroupDependence) -> str:
    candidate, shared = group.candidate, []
    if candidate.attributes:
        shared.append(format_values(list(map(context.get_feature_name, candidate.attributes)), 4))
    if candidate.has_constant_target:
        shared.append("the target")
    name = quote_value(context.get_column_name(candidate.column))
    return (
        f"Dependent rows: rows with the same {name} also share {', and '.join(shared)}, so a model "
        f"can recognize the group. A probe model scores {group.grouped} on new groups, and "
        f"{group.shuffled} shuffled."
    )


def _build_split_resolution(
    context: CheckContext, time: TimeDependence | None, group: GroupDependence | None
) -> Resolution | None:
    """Return the `cv` overrides that split by `time` and `group`; None if that is infeasible."""
    split_input, conditions = context.split_input, []
    changes: dict[str, Any] = {}
    if group:
        groups = np.where(group.groups < 0, group.groups.max() + 1, group.groups)
        split_input = replace(split_input, groups=groups)
        changes["group"] = context.get_column_reference(group.candidate.column)
        name = quote_value(context.get_column_name(group.candidate.column))
        conditions.append(f"for a new {name}")
    if time:
        times = time.time_column.times
        changes["time"] = context.get_column_reference(time.time_column.column)
        steps = np.diff(times)
        if (steps >= 0).all() and np.count_nonzero(steps) <= context.cv.folds:
            # Too few times for the folds, but they show that the rows are in time order.
            times, changes["time"] = np.arange(len(times)), ROW_ORDER
        times = np.where(np.isfinite(times), times, np.nanmedian(times))
        split_input = replace(split_input, times=times)
        if context.cv.repeats > 1:
            changes["repeats"] = 1
        conditions.append("at a later time")
    for fallback in _CV_FALLBACKS:
        with suppress(InputError):
            cv = structs.replace(context.cv, **changes, **fallback)
            split_dataset(split_input, cv, context.seed)
            overrides = {f"cv.{key}": value for key, value in (changes | fallback).items()}
            return Resolution(f"you will predict {' '.join(conditions)}", overrides)
    return None


def _build_error(name: str, issues: list[DataIssue], spec: DataSpec) -> AmbiguousInputError:
    """Offer the conservative resolution of all `issues`, each single change, and the opposite."""
    conservative = [issue.resolutions[0] for issue in issues]
    combinations = [conservative]
    for index, issue in enumerate(issues):
        for resolution in issue.resolutions[1:]:
            combinations.append([*conservative[:index], resolution, *conservative[index + 1 :]])
    if len(issues) > 1:
        combinations.append([issue.resolutions[-1] for issue in issues])
    first_label, *other_labels = (
        "; ".join(resolution.assumption for resolution in combination)
        for combination in combinations
    )
    findings = [f"- {finding}" for issue in issues for finding in issue.findings]
    return AmbiguousInputError(
        "\n".join([f"The data checks on {name} need an override before fitting.", *findings]),
        [_merge_overrides(combination, spec) for combination in combinations],
        [f"Cautious: {first_label}", *(f"Or: {label}" for label in other_labels)],
    )


def _merge_overrides(resolutions: list[Resolution], spec: DataSpec) -> Overrides:
    """Return the overrides of all `resolutions`, with each list appended to that of `spec`."""
    overrides: dict[str, Any] = {}
    for resolution in resolutions:
        for key, value in resolution.overrides.items():
            if isinstance(value, list):
                value = [*getattr(spec, key.removeprefix("data.")), *value]
            overrides[key] = value
    return overrides
