"""Compare a column of new rows with its training profile.

A change of notation shows in a single cell. A change of scale or vocabulary needs the majority
of several rows, since any one row may have a new level, a missing value or an outlier.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from harness.data.columns.dates import format_date
from harness.data.columns.numerals import extract_currency_signs, is_numeric_token, parse_booleans
from harness.data.columns.schema import (
    CategoryReader,
    ColumnProfile,
    DateReader,
    NumberReader,
    Reader,
    compute_magnitudes,
)
from harness.data.columns.tokens import Cells, cast_to_text, is_in, match_pattern
from harness.data.messages import format_values, quote_value
from harness.formatting import format_count

_MIN_ROWS_FOR_EXTREME_SCALE = 3
_MIN_ROWS_FOR_MAJORITY = 10
_SCALE_FACTOR = 5  # relative to the median magnitude
_EXTREME_FACTOR = 10  # relative to the maximum or minimum magnitude
_RARE_SHARE = 0.1
_OUT_OF_RANGE_FACTOR = 5  # relative to the count expected without drift


@dataclass(frozen=True)
class DriftDetector:
    """Checks one column of new rows. Its messages are predicates of "Column NAME ...".

    Attributes:
        reader: The column's reader.
        profile: The statistics of its training values.
        cells: The new cells.
        values: The result of `reader.read` for them.
        is_from_frame: Whether the rows came from Python, so that pandas may have parsed them.
    """

    reader: Reader
    profile: ColumnProfile
    cells: Cells
    values: np.ndarray
    is_from_frame: bool

    def find_cell_error(self) -> str | None:
        """Return the message of `find_error` for a change that one cell shows by itself."""
        if isinstance(reader := self.reader, NumberReader):
            return self._check_percent_sign(reader) or self._check_currency(reader)
        return None

    def find_error(self) -> str | None:
        """Return a message, with its fix, if the column no longer means what it did in training."""
        message = None
        if isinstance(reader := self.reader, CategoryReader):
            message = self._check_lost_levels(reader) or self._check_vocabulary(reader)
        elif isinstance(reader, NumberReader):
            message = self.find_cell_error() or self._check_thousands(reader) or self._check_scale()
        return message or self._check_all_missing()

    def list_notes(self) -> list[str]:
        """Return messages on values that are accepted although training had none like them."""
        notes = []
        if not isinstance(self.reader, CategoryReader):
            if message := self._check_range():
                notes.append(message)
        elif (is_unseen := self._find_unseen_labels(self.reader)).any():
            labels = self.cells.labels
            unseen = labels.distinct.filter(is_unseen).unique().to_pylist()
            notes.append(
                f"has {format_count(len(unseen), 'new level')} in "
                f"{format_count(labels.counts[is_unseen].sum(), 'row')}: {format_values(unseen, 3)}"
            )
        if self.profile.row_count and not self.profile.missing_count and self._missing_count:
            count = format_count(self._missing_count, "missing value")
            notes.append(f"has {count}, and had none in training")
        return notes

    @property
    def _missing_count(self) -> int:
        return int(np.isnan(self.values).sum())

    def _check_range(self) -> str | None:
        """Report values outside the training range that sampling does not explain."""
        low, high = self.profile.minimum, self.profile.maximum
        outside = self.values[(self.values < low) | (self.values > high)]
        if not len(outside):
            return None
        # Without drift, a value is outside the range of n others with probability 2 / (n + 1).
        present_count = len(self.values) - self._missing_count
        training_count = self.profile.row_count - self.profile.missing_count
        expected_count = 2 * present_count / (training_count + 1)
        max_count = _OUT_OF_RANGE_FACTOR * expected_count + min(2, _RARE_SHARE * present_count)
        is_frequent = len(outside) > min(max_count, present_count / 2)
        new_low, new_high = float(outside.min()), float(outside.max())
        is_distant = new_low < low - (high - low) or new_high > high + (high - low)
        if not (is_frequent or is_distant):
            return None
        ranges = []
        for side in (outside[outside < low], outside[outside > high]):
            if len(side):
                ranges.append(self._format_range(side.min(), side.max()))
        return (
            f"is outside its training range ({self._format_range(low, high)}) in {len(outside):,} "
            f"of {format_count(len(self.values), 'row')}: {' and '.join(ranges)}. "
            "Tree models do not extrapolate"
        )

    def _format_range(self, low: float, high: float) -> str:
        if not isinstance(self.reader, DateReader):
            ends = f"{low:,.10g}", f"{high:,.10g}"
        elif max(abs(self.profile.minimum), abs(self.profile.maximum)) < 366:  # times or durations
            ends = f"{low:.4g} days", f"{high:.4g} days"
        else:
            ends = format_date(low), format_date(high)
        return " to ".join(dict.fromkeys(ends))

    def _check_all_missing(self) -> str | None:
        profile = self.profile
        was_mostly_present = 2 * profile.missing_count < profile.row_count
        min_rows = max(_MIN_ROWS_FOR_MAJORITY, profile.missing_count + 1)
        if was_mostly_present and self._missing_count == len(self.values) >= min_rows:
            return "is missing in every row. Supply it, or rerun the sweep with it in data.drop"
        return None

    def _find_unseen_labels(self, reader: CategoryReader) -> np.ndarray:
        """Return a mask of the distinct labels that are not training levels."""
        indexes = self.cells.labels.rows[self.values == len(reader.levels)]
        return np.bincount(indexes, minlength=len(self.cells.labels.distinct)) > 0

    def _check_lost_levels(self, reader: CategoryReader) -> str | None:
        """Report nulls that may have been a level such as "None" before `pandas.read_csv`."""
        column, levels = self.cells.column, reader.pandas_missing_levels
        if not (self.is_from_frame and levels and column.null_count):
            return None
        if is_in(cast_to_text(column).unique(), levels).any():  # so pandas has converted none
            return None
        return (
            f"has {format_count(column.null_count, 'missing value')} and lacks the training level "
            f"{format_values(levels)}, which pandas.read_csv converts to NaN. Pass the file's "
            "path, read it with keep_default_na=False, or write a real missing value as ''"
        )

    def _check_vocabulary(self, reader: CategoryReader) -> str | None:
        labels, is_unseen = self.cells.labels, self._find_unseen_labels(reader)
        # The share of training rows with a unique level estimates how often a level is new.
        is_closed_set = self.profile.level_counts.count(1) < _RARE_SHARE * self.profile.row_count
        if not is_unseen.any() or not reader.levels or not is_closed_set:
            return None
        # A new code with a known pattern, such as 2025Q1 after 2024Q4, is not drift.
        patterns = set(map(_mask_digits, reader.levels))
        is_unseen[is_unseen] = [
            _mask_digits(label) not in patterns
            for label in labels.distinct.filter(is_unseen).to_pylist()
        ]
        unseen, unseen_counts = labels.distinct.filter(is_unseen), labels.counts[is_unseen]
        present_count = labels.counts.sum()
        is_now_numeric = (
            not _is_number_or_boolean(pa.array(reader.levels, pa.string())).any()
            and unseen_counts[_is_number_or_boolean(unseen)].sum() > _RARE_SHARE * present_count
        )
        is_replaced = (
            present_count >= _MIN_ROWS_FOR_MAJORITY
            and 2 * unseen_counts.sum() > present_count
            and (len(unseen) > 1 or _has_prefix_match(unseen[0].as_py(), reader.levels))
        )
        if is_now_numeric or is_replaced:
            return (
                f"has {format_values(unseen.to_pylist(), 3)} in "
                f"{format_count(unseen_counts.sum(), 'row')}, where training had "
                f"{format_values(reader.levels, 3)}. Spell them as in training"
            )
        return None

    def _check_percent_sign(self, reader: NumberReader) -> str | None:
        """A spreadsheet stores 12% as 0.12, so only the magnitude shows a dropped sign."""
        if reader.is_percent:
            tolerance = np.where(np.floor(self.values) == self.values, 1, 2)
            mask = np.abs(self.values) > tolerance * self.profile.max_magnitude
            if mask.any() and (mask := mask & ~self._find_rows_containing("%")).any():
                return (
                    f"has {self.values[mask.argmax()]:g} where training had percentages. "
                    "Write 12% as 12% or as 0.12"
                )
        elif self.profile.median_magnitude > 1 and (mask := self._find_rows_containing("%")).any():
            cell = self.cells.column[mask.argmax()].as_py()
            return f"has {quote_value(cell)} where training had no percentages. Remove the sign"
        return None

    def _find_rows_containing(self, pattern: str) -> np.ndarray:
        if not self.cells.is_text or self.cells.plain_numbers is not None:
            return np.zeros(len(self.values), bool)
        tokens = self.cells.numeric_tokens
        matches = tokens.expand_to_rows(match_pattern(tokens.distinct, f".*{pattern}.*"))
        return (matches == 1) & ~np.isnan(self.values)

    def _check_currency(self, reader: NumberReader) -> str | None:
        if not reader.currency or not self._find_rows_containing(r"\p{Sc}").any():
            return None
        signs = set(extract_currency_signs(self.cells.numeric_tokens.distinct).to_pylist())
        if other_signs := signs - {None, reader.currency}:
            return f"is in {min(other_signs)} where training was in {reader.currency}. Convert it"
        return None

    def _check_thousands(self, reader: NumberReader) -> str | None:
        """`pandas.read_csv` parses 51.000 as 51, and 1.234 as a fraction."""
        magnitudes, profile = compute_magnitudes(self.values), self.profile
        if self.cells.is_text or not reader.has_dotted_thousands or (magnitudes >= 1000).any():
            return None
        is_too_small = _EXTREME_FACTOR * magnitudes < profile.min_magnitude
        if (mask := is_too_small | (profile.is_integer & (magnitudes % 1 != 0))).any():
            return (
                f"has {magnitudes[mask.argmax()]:g}, and '.' separated thousands in training. "
                "Pass the file's path, or pass it as text (dtype=str)"
            )
        return None

    def _check_scale(self) -> str | None:
        magnitudes, profile = compute_magnitudes(self.values), self.profile
        if len(magnitudes) < _MIN_ROWS_FOR_EXTREME_SCALE:
            return None
        if len(magnitudes) < _MIN_ROWS_FOR_MAJORITY:
            low = profile.min_magnitude / _EXTREME_FACTOR
            high = profile.max_magnitude * _EXTREME_FACTOR
        else:
            low = min(profile.min_magnitude, profile.median_magnitude / _SCALE_FACTOR)
            high = max(profile.max_magnitude, profile.median_magnitude * _SCALE_FACTOR)
        if low <= (median := np.median(magnitudes)) <= high:
            return None
        return (
            f"has values around {median:.4g}, where training had them around "
            f"{profile.median_magnitude:.4g} (range "
            f"{self._format_range(profile.minimum, profile.maximum)}). Use the same unit"
        )


def _is_number_or_boolean(tokens: pa.Array) -> np.ndarray:
    return is_numeric_token(tokens) | ~np.isnan(parse_booleans(tokens))


def _has_prefix_match(label: str, levels: Sequence[str]) -> bool:
    """Return True if `label` abbreviates one of `levels`, or the reverse."""
    pairs = (sorted((label.casefold(), level.casefold()), key=len) for level in levels)
    return any(longer.isalpha() and longer.startswith(shorter) for shorter, longer in pairs)


def _mask_digits(label: str) -> str:
    return re.sub(r"\d+", "0", label)
