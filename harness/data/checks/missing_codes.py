"""Detect missing-value codes such as -999: repeated values that lie far from all others."""

from contextlib import suppress

import numpy as np

from harness.config.schema import DataSpec
from harness.data.checks.context import CheckContext, DataIssue, Resolution
from harness.data.checks.probe_model import ProbeSample, sample_probe_rows
from harness.data.columns.schema import NumberReader
from harness.data.columns.target import Target
from harness.data.messages import format_append_override, format_values, quote_value
from harness.formatting import format_count, format_list
from harness.records import DataEvent

_MAX_CODES_PER_END = 3
_MAX_CODE_GROUP_SHARE = 0.25  # of the rows, where the codes outnumber the other values
_MIN_REPEATS = 3
_MIN_FREQUENT_SHARE = 0.01  # a rarer value must lie farther from the others
_MAX_DISCRETE_VALUES = 12
_TAIL_QUANTILE = 0.1
_MIN_LOSS_RATIO = 1.2

Code = int | float


def find_target_codes(target: Target, spec: DataSpec) -> tuple[list[Code], np.ndarray]:
    """Return the suspected codes in `target`, and a mask of the rows that hold one.

    Values in `spec.not_missing` are never suspected.
    """
    values = target.y
    if target.classes:
        values = np.array([_parse_number(label) for label in target.classes])[target.y]
    codes = _find_codes(values, spec, min_repeats=1)
    return list(map(_to_literal, codes)), np.isin(values, codes)


def check_target_codes(context: CheckContext, codes: list[Code]) -> DataIssue | None:
    """Return an issue if `codes` change the probe model's loss or the baseline's by 20%.

    The baseline counts because a code can be predictable, as when a sensor outage puts it in the
    features too. It then leaves the model's loss unchanged, and still inflates its score.
    """
    if not codes:
        return None
    code_rows, clean_rows = np.flatnonzero(~context.is_usable), sample_probe_rows(context)
    # Rounded up, since a few such rows in a million can dominate a squared error.
    count = int(np.ceil(len(code_rows) * len(clean_rows) / len(context.probe_rows)))
    code_sample = np.random.default_rng(0).permutation(code_rows)[: min(count, len(clean_rows))]
    excluded, included = (
        ProbeSample.from_rows(context, rows, clip_quantile=0).score_shuffled()
        for rows in (clean_rows, np.append(clean_rows, code_sample))
    )
    loss_pairs = (
        (np.nanmean(excluded.losses), np.nanmean(included.losses)),
        (excluded.baseline_loss, included.baseline_loss),
    )
    if all(max(pair) <= _MIN_LOSS_RATIO * min(pair) for pair in loss_pairs):
        return None
    listed = format_list(map(str, codes))
    finding = (
        f"Possible missing-value code: the target {quote_value(context.split_input.target.name)} "
        f"is {listed} in {format_count(len(code_rows), 'row')}, far from its other values. "
        f"A probe model scores {excluded} without those rows, and {included} with them."
    )
    return DataIssue(
        (finding,),
        (
            Resolution(f"{listed} means missing", {"data.missing": codes}),
            Resolution(f"{listed} is a real value", {"data.not_missing": codes}),
        ),
    )


def describe_feature_codes(context: CheckContext) -> DataEvent | None:
    """Return an event that names the suspected codes in numeric features, if there are any.

    They do not stop a sweep: a tree isolates an outlying value with one split.
    """
    spec, readers = context.columns.spec, context.features.schema.readers
    X = context.X[context.shuffled_rows[: context.get_sample_size()]]
    codes_by_name = {
        name: codes
        for (name, reader), values in zip(readers.items(), X.T, strict=True)
        if isinstance(reader, NumberReader) and (codes := _find_codes(values, spec, _MIN_REPEATS))
    }
    if not codes_by_name:
        return None
    literals = sorted({_to_literal(code) for codes in codes_by_name.values() for code in codes})
    return DataEvent(
        "check",
        f"Possible missing-value codes, read as real values: {format_list(map(str, literals), 8)} "
        f"in {format_values(list(codes_by_name))} "
        f"({format_append_override(spec, 'missing', *literals)} reads them as missing).",
        tuple(codes_by_name),
    )


def _find_codes(values: np.ndarray, spec: DataSpec, min_repeats: int) -> list[float]:
    """Return the lowest and highest values that are isolated from the others.

    Zero is never a code, since a zero-inflated quantity has the same distribution.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    codes: list[float] = []
    for sign in (1, -1):
        ascending, ordered_counts = sign * distinct[::sign], counts[::sign]
        for code_count in range(1, min(_MAX_CODES_PER_END, len(distinct) - 2) + 1):
            is_only_negative = sign == 1 and ascending[code_count - 1] < 0 <= ascending[code_count]
            if ordered_counts[code_count - 1] < min_repeats:
                break
            with np.errstate(over="ignore"):
                if _is_isolated(ascending, ordered_counts, code_count, is_only_negative):
                    codes += (sign * ascending[:code_count]).tolist()
    real_values = {0, *map(_parse_number, spec.not_missing)}
    return sorted({code for code in codes if not {code, _to_literal(code)} & real_values})


def _is_isolated(
    values: np.ndarray, counts: np.ndarray, code_count: int, is_only_negative: bool
) -> bool:
    """Return True if the first `code_count` of the ascending `values` lie far below the others.

    Args:
        values: The distinct values.
        counts: The number of rows of each value.
        code_count: How many of the lowest values to test.
        is_only_negative: Whether those values are negative and no other is.
    """
    others, other_counts = values[code_count:], counts[code_count:]
    repeats = counts[:code_count].min()
    if repeats == 1 and not is_only_negative:  # an outlier, or the end of a heavy tail
        return False
    code_share = counts[:code_count].sum() / counts.sum()
    if code_count >= len(others) and code_share > _MAX_CODE_GROUP_SHARE:  # two clusters
        return False
    distance = others[0] - values[code_count - 1]
    if repeats < _MIN_REPEATS and distance <= 2 * np.ptp(others):
        return False
    if len(others) <= _MAX_DISCRETE_VALUES:
        # Unequal steps, as in the tiers 10, 20, 50 and 200, can be expected to grow further.
        steps = np.diff(others[:4])
        return bool(distance > 3 * steps.max() * (steps.max() / steps.min()))
    tail_end, lower_quartile, upper_quartile = np.quantile(
        others, [_TAIL_QUANTILE, 0.25, 0.75], weights=other_counts, method="inverted_cdf"
    )
    if is_only_negative:  # the sign is evidence, so a long tail at the other end does not matter
        spread = (upper_quartile - lower_quartile) / 2
    else:
        value_range = np.ptp(others[:-_MAX_CODES_PER_END])  # the other end may hold codes too
        spread = value_range / 2 if code_share >= _MIN_FREQUENT_SHARE else 2 * value_range
        # Values approach a cap, so the distance to it is small compared with the tail's width.
        spread = max(spread, tail_end - others[0])
    return bool(distance > max(spread, 3 * np.median(np.diff(others))))


def _to_literal(value: float) -> Code:
    """Return `value` as it was written, even if the file stores it as float32."""
    if value % 1 == 0 and abs(value) < 1e15:
        return int(value)
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return float(str(single)) if float(single) == value else value


def _parse_number(label: object) -> float:
    with suppress(ValueError):
        return float(str(label))
    return np.nan
