"""The generators of `features=basic`: the parts of dates and of compound codes."""

import re
from collections.abc import Callable
from itertools import combinations
from typing import Any, Self

import numpy as np

from harness.features.generator import (
    FeatureGenerator,
    FitContext,
    GeneratedColumn,
    find_indexes,
    list_strings,
    stack_columns,
)
from harness.records import Texts

_MAX_DAYS = 1e8  # beyond any calendar date
_MAX_DIFFERENCED_DATES = 4
_DIGITS = re.compile(r"\s*[0-9]{1,15}\s*")


def _count_units(times: np.ndarray, unit: str, period: str) -> np.ndarray:
    """Return the number of whole NumPy time units `unit` since the start of each `period`."""
    return (times.astype(f"datetime64[{unit}]") - times.astype(f"datetime64[{period}]")).astype(int)


# By name: the span of days over which a part starts to repeat, and its function of datetime64.
_DATE_PARTS: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "minute": (1 / 24, lambda times: _count_units(times, "m", "h")),
    "hour": (1, lambda times: _count_units(times, "m", "D") / 60),
    "weekday": (7, lambda times: (_count_units(times, "D", "W") + 3) % 7),  # 0 is Monday
    "day": (31, lambda times: _count_units(times, "D", "M") + 1),
    "month": (365, lambda times: _count_units(times, "M", "Y") + 1),
    "day of year": (365, lambda times: _count_units(times, "D", "Y") + 1),
}
_MAX_MINUTE_SPAN_DAYS = 14


class DateParts(FeatureGenerator):
    """The hour, weekday, day, month and day of year of dates, and the days between two dates.

    Attributes:
        parts_: The (column, part name) pairs that vary and repeat in the training rows.
        pairs_: The pairs of columns that are subtracted.
    """

    def fit(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> Self:
        columns = [j for j in context.column_types.dates if j in context.usable]
        self.parts_ = []
        for column in columns:
            days = X[np.abs(X[:, column]) < _MAX_DAYS, column]
            span = np.ptp(days) if len(days) else 0
            self.parts_ += [
                (column, part)
                for part, (min_span, _) in _DATE_PARTS.items()
                if span >= min_span
                and (part != "minute" or span <= _MAX_MINUTE_SPAN_DAYS)
                and np.ptp(_compute_date_part(days, part)) > 0
            ]
        self.pairs_ = list(combinations(columns[:_MAX_DIFFERENCED_DATES], 2))
        return self

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        parts = [_compute_date_part(X[:, column], part) for column, part in self.parts_]
        return stack_columns([*parts, *(X[:, b] - X[:, a] for a, b in self.pairs_)], len(X))

    def describe_columns(self) -> list[GeneratedColumn]:
        parts = [GeneratedColumn(f"{part} of {{}}", [column]) for column, part in self.parts_]
        return parts + [GeneratedColumn("days from {} to {}", pair) for pair in self.pairs_]


class CodeParts(FeatureGenerator):
    """The parts of codes such as D/90/L, as numbers where they are digits, or else as categories.

    Attributes:
        parts_: For each part that varies: its column, its pattern, its group in that pattern, and
            its sorted training levels, or None if it is a number.
    """

    def fit(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> Self:
        self.parts_: list[tuple[int, str, int, np.ndarray | None]] = []
        for column, pattern in context.column_types.codes:
            if column not in context.usable:
                continue
            codes, _ = list_strings(X[:, column], context.texts[column])
            for group in range(1, re.compile(pattern).groups + 1):
                levels = sorted(set(_extract_part(codes, pattern, group)) - {""})
                if len(levels) > 1:
                    is_number = np.mean([bool(_DIGITS.fullmatch(level)) for level in levels]) > 0.9
                    self.parts_.append(
                        (column, pattern, group, None if is_number else np.array(levels))
                    )
        return self

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        columns = []
        for column, pattern, group, levels in self.parts_:
            codes, inverse = list_strings(X[:, column], texts[column])
            parts = _extract_part(codes, pattern, group)
            if levels is None:
                values = np.array([float(p) if _DIGITS.fullmatch(p) else np.nan for p in parts])
            else:
                strings = np.array(parts, dtype=str)
                values = np.where(strings == "", np.nan, find_indexes(levels, strings))
            columns.append(values[inverse])
        return stack_columns(columns, len(X))

    def describe_columns(self) -> list[GeneratedColumn]:
        return [
            GeneratedColumn(f"part {group} of {{}}", [column], levels is not None)
            for column, _, group, levels in self.parts_
        ]


def _compute_date_part(days: np.ndarray, part: str) -> np.ndarray:
    """Return `part` of the times `days` since 1970; NaN where they are missing."""
    is_valid = np.abs(days) < _MAX_DAYS
    seconds = np.round(np.where(is_valid, days, 0) * 86_400).astype(np.int64)
    return np.where(is_valid, _DATE_PARTS[part][1](seconds.astype("datetime64[s]")), np.nan)


def _extract_part(codes: list[str], pattern: str, group: int) -> list[str]:
    """Return `group` of `pattern` in each of `codes`; empty where a code does not match."""
    return [match[group] if match else "" for match in map(re.compile(pattern).fullmatch, codes)]
