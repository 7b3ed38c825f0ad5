"""Detect a time order, under which shuffled splits would train on the future."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from harness.data.checks.context import CheckContext
from harness.data.checks.probe_model import ProbeSample, ProbeScore, sample_probe_rows
from harness.data.columns.roles import read_times
from harness.data.columns.schema import CategoryReader, DateReader
from harness.errors import InputError

MIN_PANEL_OVERLAP = 0.9  # of `compute_group_overlap`

_MIN_BASELINE_SHARE = 0.03
_MAX_PROBED_COLUMNS = 3
_MAX_MISSING_SHARE = 0.05
_MAX_REVERSAL_SHARE = 0.1  # each series of a panel restarts the time
_MIN_AUTOCORRELATION = 0.2
_TREND_DEGREE = 12
_CYCLE_LENGTHS = (24, 31, 48, 52, 53, 60, 365, 366)  # hours of a day, weeks of a year, ...
_PERIOD_RANGES = ((1800, 2100), (180001, 210012))  # YYYY and YYYYMM
_TIMESTAMP_RANGES = ((18000101, 21001231), (6e8, 4e9), (6e11, 4e12))  # YYYYMMDD; Unix s and ms


@dataclass(frozen=True)
class TimeColumn:
    """A `column` of the source table that may hold each row's time, with its values as `times`."""

    column: int
    times: np.ndarray


@dataclass(frozen=True)
class TimeDependence:
    """A `time_column` along which the `forward` score is materially worse than the `shuffled`."""

    time_column: TimeColumn
    forward: ProbeScore
    shuffled: ProbeScore


def find_time_columns(context: CheckContext) -> list[TimeColumn]:
    """Return the possible time columns of `context`, the most likely first.

    The row order alone is never treated as time.
    """
    rows = sample_probe_rows(context)
    ranked = []
    for column, times, is_date in _generate_candidates(context):
        known_rows = rows[np.isfinite(times[rows])]
        time_count = len(np.unique(times[known_rows]))
        if len(known_rows) < (1 - _MAX_MISSING_SHARE) * len(rows) or time_count < 3:
            continue
        if _is_time_column(context, times, is_date, known_rows):
            is_counter = not (is_date or is_calendar_number(times[known_rows]))
            reversal_share = _compute_reversal_share(times)
            ranked.append((is_counter, reversal_share, -time_count, TimeColumn(column, times)))
    ranked.sort(key=lambda entry: entry[:3])
    # Beside a monotonic column, a counter that restarts only counts within its periods.
    has_monotonic = any(reversal_share == 0 for _, reversal_share, *_ in ranked)
    return [
        time_column
        for is_counter, reversal_share, _, time_column in ranked
        if not (has_monotonic and is_counter and reversal_share)
    ]


def find_time_dependence(
    context: CheckContext, time_columns: list[TimeColumn], leak_features: Collection[int]
) -> TimeDependence | None:
    """Return the first of `time_columns` along which a forward split scores materially worse.

    The probe model does not get `leak_features`, which would hide the difference.
    """
    for time_column in time_columns[:_MAX_PROBED_COLUMNS]:
        rows = sample_probe_rows(context)
        rows = rows[np.isfinite(time_column.times[rows])]
        times = time_column.times[rows]
        time_features = [
            feature
            for feature, column in enumerate(context.features.column_indexes)
            if column == time_column.column
        ]
        sample = ProbeSample.from_rows(context, rows, time_features).drop_features(leak_features)
        groups = context.split_input.groups
        if groups is not None and compute_group_overlap(groups[rows], times) >= MIN_PANEL_OVERLAP:
            # No group is new in a later period, so whole groups would leave no rows to test.
            sample = replace(sample, units=context.split_input.duplicate_labels[rows])
        forward, shuffled = sample.score_forward(times), sample.score_shuffled()
        if not forward.is_worse_than(shuffled, _MIN_BASELINE_SHARE):
            continue
        # With the time as a feature, a tree extrapolates the noise of the last training rows.
        without_time = sample.drop_features(time_features).score_forward(times)
        if without_time.is_worse_than(shuffled, _MIN_BASELINE_SHARE):
            return TimeDependence(time_column, forward, shuffled)
    return None


def compute_group_overlap(groups: np.ndarray, times: np.ndarray) -> float:
    """Return the share of the later half of the rows whose group occurs in the earlier half."""
    is_late = times > np.nanmedian(times)
    return np.isin(groups[is_late], groups[~is_late]).sum() / max(is_late.sum(), 1)


def is_monotonic_in_time(values: np.ndarray, times: np.ndarray) -> bool:
    """Return True if `values` never decrease, or never increase, along `times`."""
    extremes = pd.Series(values).groupby(times).agg(["min", "max"]).to_numpy()
    is_increasing = (np.diff(extremes.ravel()) >= 0).all()
    return bool(is_increasing or (np.diff(extremes[:, ::-1].ravel()) <= 0).all())


def is_calendar_number(values: np.ndarray) -> bool:
    """Return True if `values` are integers in the range of years, months, dates or Unix times."""
    return not (values % 1).any() and _is_in_range(values, _PERIOD_RANGES + _TIMESTAMP_RANGES)


def _generate_candidates(context: CheckContext) -> Iterator[tuple[int, np.ndarray, bool]]:
    """Yield (column, values, whether they are dates or periods), for dropped columns too."""
    features = context.features
    # The first rows rule out most columns, which avoids a pass over the others.
    is_head_sorted = _compute_reversal_share(context.X[:2000]) <= _MAX_REVERSAL_SHARE
    unparsed_columns = list(context.dropped_columns)
    for feature, reader in enumerate(features.schema.readers.values()):
        column, values = features.column_indexes[feature], context.X[:, feature]
        if isinstance(reader, CategoryReader):
            if reader.levels and reader.levels[0][:4].isdecimal():  # possibly a period: 2024Q1
                unparsed_columns.append(column)
        elif isinstance(reader, DateReader):
            yield column, values, True
        elif is_head_sorted[feature] or _is_in_range(values[:100], _TIMESTAMP_RANGES):
            yield column, values, False
    interpreter = context.create_interpreter()
    for column in unparsed_columns:
        with suppress(InputError):  # the column holds no times
            parsed = interpreter.read_numeric(column, interpreter.get_cells(column))
            if parsed is None:
                yield column, read_times(interpreter, column), True
            elif isinstance(parsed.reader, DateReader):
                yield column, parsed.values, True
            elif _is_in_range(parsed.values[:100], _TIMESTAMP_RANGES):
                yield column, parsed.values, False


def _is_time_column(
    context: CheckContext, times: np.ndarray, is_date: bool, rows: np.ndarray
) -> bool:
    sampled_times, y = times[rows], context.y[rows]
    if is_monotonic_in_time(y, sampled_times):  # a table sorted by its target, or a leak
        return False
    reversal_share = _compute_reversal_share(times)
    is_sorted = bool(reversal_share <= _MAX_REVERSAL_SHARE)
    response = y == np.bincount(y).argmax() if context.is_classification else pd.Series(y).rank()
    series = pd.Series(response, dtype=float).groupby(sampled_times).mean().to_numpy()
    if (is_date and np.ptp(sampled_times) > 1) or _is_in_range(sampled_times, _TIMESTAMP_RANGES):
        # Dates of birth are unsorted, and their effect is a smooth function of age.
        return is_sorted or _has_autocorrelation(series, _TREND_DEGREE)
    if not is_sorted:
        return False
    if is_calendar_number(sampled_times):
        return True
    # Unlike a sorted measurement such as age, a counter has the same row count at each step.
    distinct, counts = np.unique(times[np.isfinite(times)], return_counts=True)
    is_counter = (np.diff(distinct) == 1).all() and np.ptp(counts[:-1]) == 0
    if reversal_share and (not is_counter or len(distinct) in _CYCLE_LENGTHS):
        return False
    return len(distinct) >= 20 and _has_autocorrelation(series, 0 if is_counter else _TREND_DEGREE)


def _is_in_range(values: np.ndarray, ranges: tuple[tuple[float, float], ...]) -> bool:
    """Return True if one of `ranges` contains all `values`."""
    return any(((low <= values) & (values <= high)).all() for low, high in ranges)


def _compute_reversal_share(values: np.ndarray) -> np.ndarray:
    """Return, for each column, the share of its changes that oppose its main direction."""
    increases = (values[1:] > values[:-1]).sum(axis=0)
    decreases = (values[1:] < values[:-1]).sum(axis=0)
    return np.minimum(increases, decreases) / np.maximum(increases + decreases, 1)


def _has_autocorrelation(series: np.ndarray, degree: int) -> bool:
    """Return True if the residuals from a polynomial trend of `degree` are autocorrelated."""
    x = np.linspace(-1, 1, len(series))
    trend = np.polynomial.Chebyshev.fit(x, series, min(degree, len(series) // 10))
    residuals = series - trend(x)
    # Block means reveal autocorrelation that noise hides in single values.
    for block_size in (1, 3, 10):
        block_count = len(residuals) // block_size
        means = residuals[: block_count * block_size].reshape(-1, block_size).mean(axis=1)
        threshold = max(_MIN_AUTOCORRELATION, 4 / max(block_count, 1) ** 0.5)
        if means[1:] @ means[:-1] > threshold * (means @ means):
            return True
    return False
