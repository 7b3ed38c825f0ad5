"""The fitted column readers, which are stored with a model to parse new rows as in training.

The value of a cell depends on the cell and on the training table, never on the other new rows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.columns.compound_values import parse_durations
from harness.data.columns.dates import DEFAULT_FIRST_YEAR, parse_dates
from harness.data.columns.numerals import (
    MAX_EXACT_INTEGER,
    OTHER_MARK,
    expand_multipliers,
    parse_booleans,
    parse_numbers,
    shift_bounds,
    split_bounds,
    strip_unit,
)
from harness.data.columns.tokens import (
    PANDAS_MISSING_TOKENS,
    Cells,
    MissingTokens,
    Tokens,
    is_in,
    match_pattern,
)
from harness.data.messages import format_values, quote_value
from harness.data.table import TableOrigin, normalize_name
from harness.records import ColumnTypes, Texts

_MAX_MERGED_LEVELS = 10_000  # a column with more levels holds generated codes, not typed text


class CellError(ValueError):
    """A column of new rows cannot be parsed.

    Attributes:
        advice: How to fix it. If empty, the fix is to count `token` as missing.
        row: The index of the first invalid cell, or None if the column's type is wrong.
        token: The text of that cell.
    """

    def __init__(
        self, message: str, advice: str = "", row: int | None = None, token: str = ""
    ) -> None:
        super().__init__(message)
        self.advice, self.row, self.token = advice, row, token


@dataclass(frozen=True)
class ColumnProfile:
    """Statistics of a feature's training values. The defaults accept any new value.

    Attributes:
        row_count: The number of training rows.
        missing_count: The number of missing values.
        min_magnitude: The minimum absolute value, among finite values other than zero.
        median_magnitude: Their median absolute value.
        max_magnitude: Their maximum absolute value.
        is_integer: Whether all of them are integers.
        level_counts: The number of rows of each level, for a categorical feature.
        minimum: The lower end of the training range of a number or a date.
        maximum: The upper end of that range.
    """

    row_count: int = 0
    missing_count: int = 0
    min_magnitude: float = 0.0
    median_magnitude: float = 1.0
    max_magnitude: float = inf
    is_integer: bool = False
    level_counts: tuple[int, ...] = ()
    minimum: float = -inf
    maximum: float = inf

    @classmethod
    def from_values(cls, values: np.ndarray, is_categorical: bool) -> Self:
        """Summarize one column of `Dataset.X`, whose `values` are codes if `is_categorical`."""
        present = values[~np.isnan(values)]
        counts = len(values), len(values) - len(present)
        if is_categorical:
            return cls(*counts, level_counts=tuple(np.bincount(present.astype(int)).tolist()))
        if not len(present):
            return cls(*counts)
        minimum, maximum = float(present.min()), float(present.max())
        if not len(magnitudes := compute_magnitudes(present)):
            return cls(*counts, minimum=minimum, maximum=maximum)
        min_magnitude, median, max_magnitude = np.quantile(magnitudes, [0, 0.5, 1]).tolist()
        is_integer = bool((np.floor(magnitudes) == magnitudes).all())
        return cls(*counts, min_magnitude, median, max_magnitude, is_integer, (), minimum, maximum)


def compute_magnitudes(values: np.ndarray) -> np.ndarray:
    """Return the absolute values of the `values` that are finite and not zero."""
    return np.abs(values[np.isfinite(values) & (values != 0)])


@dataclass(frozen=True)
class NumberReader:
    """Parses a numeric column.

    Attributes:
        decimal: The decimal mark.
        is_lenient: Whether text that is not a number counts as missing (`data.numbers`).
        has_thousands: Whether training values had thousands separators.
        unit: The suffix of the numbers, such as "kg".
        has_multipliers: Whether the suffixes k, M and B multiply the numbers.
        is_percent: Whether training values had a percent sign.
        currency: The currency sign of the training values.
        is_decimal_declared: Whether `decimal` is the user's `data.decimal` for the new rows.
        parses_bounds: Whether bounds such as ">20" are numbers.
        bound_offset: The distance of a bound's value from its limit; 0 if training had no bound.
        is_duration: Whether the cells are durations such as "2h 30m", which are read as seconds.
    """

    decimal: str = "."
    is_lenient: bool = False
    has_thousands: bool = False
    unit: str = ""
    has_multipliers: bool = False
    is_percent: bool = False
    currency: str = ""
    is_decimal_declared: bool = False
    parses_bounds: bool = True
    bound_offset: float = 0.0
    is_duration: bool = False

    @property
    def has_dotted_thousands(self) -> bool:
        return self.has_thousands and self.decimal == ","

    def read(self, cells: Cells, profile: ColumnProfile) -> np.ndarray:
        """Return the values of `cells`, given the training `profile`, or raise `CellError`."""
        if self.is_duration:
            tokens = cells.numeric_tokens
            seconds = parse_durations(tokens.distinct)
            if not self.is_lenient:
                _reject_tokens(tokens, np.isnan(seconds), "is not a duration such as '2h 30m'")
            return tokens.expand_to_rows(seconds)
        if cells.is_date and cells.column.null_count < len(cells.column):
            raise CellError("it holds dates where numbers are expected", "Write it as in training")
        if not cells.is_text:
            return cells.to_floats()
        if (plain := cells.plain_numbers) and plain.mark in ("", self.decimal):
            values = plain.values
        else:
            tokens = cells.numeric_tokens
            values = tokens.expand_to_rows(self._parse_tokens(tokens, profile))
        return np.where(np.isin(values, cells.missing.numbers), np.nan, values)

    def _parse_tokens(self, raw: Tokens, profile: ColumnProfile) -> np.ndarray:
        tokens = expand_multipliers(raw) if self.has_multipliers else strip_unit(raw, self.unit)
        directions = np.zeros(len(tokens.distinct))
        if self.parses_bounds:
            tokens, directions = split_bounds(tokens)
        values = parse_numbers(tokens.distinct, self.decimal)
        if not self.is_decimal_declared:
            values = self._resolve_decimal_mark(raw, tokens, values, profile)
        # If training had only integers, ">20" means at least 21.
        values = shift_bounds(values, directions, self.bound_offset or float(profile.is_integer))
        if np.isnan(values).any():
            values = np.fmax(values, parse_booleans(tokens.distinct))
        if not self.is_lenient:
            _reject_tokens(raw, np.isnan(values), "is not a number")
        return values

    def _resolve_decimal_mark(
        self, raw: Tokens, tokens: Tokens, values: np.ndarray, profile: ColumnProfile
    ) -> np.ndarray:
        """Replace `values` where the new rows use the other decimal mark."""
        alternatives = parse_numbers(tokens.distinct, OTHER_MARK[self.decimal])
        uses_other_mark = np.isnan(values) & ~np.isnan(alternatives)
        if self.is_lenient:  # training counted such tokens as missing, if it had any
            uses_other_mark &= not profile.missing_count
        is_ambiguous = np.isfinite(values) & np.isfinite(alternatives) & (values != alternatives)
        # If training had no thousands separators, only its magnitudes can resolve 1,234.
        is_grouped = is_ambiguous & (np.abs(values) > np.abs(alternatives))
        is_grouped &= not self.has_thousands
        is_too_large = is_grouped & (np.abs(values) > 2 * profile.max_magnitude)
        is_too_small = profile.is_integer | (2 * np.abs(alternatives) < profile.min_magnitude)
        _reject_tokens(
            raw,
            ~is_too_large & ((is_grouped & ~is_too_small) | (is_ambiguous & uses_other_mark.any())),
            "has an ambiguous decimal mark",
            "Add data.decimal=point or data.decimal=comma to name the decimal mark",
        )
        uses_other_mark |= is_too_large & (not profile.is_integer)
        return np.where(uses_other_mark, alternatives, values)


@dataclass(frozen=True)
class DateReader:
    """Parses a column of dates or times into days since 1970.

    Attributes:
        day_first: The order of day and month; None if no training date depended on it.
        first_year: The first year of the 100 in which two-digit years lie.
        pattern: The `strptime` pattern, if the training file declared one.
    """

    day_first: bool | None = None
    first_year: int = DEFAULT_FIRST_YEAR
    pattern: str = ""

    def read(self, cells: Cells, profile: ColumnProfile) -> np.ndarray:
        """Return the values of `cells`, or raise `CellError`. `profile` is unused."""
        if not cells.is_text:
            if not cells.is_date and not np.isnan(cells.to_floats()).all():
                raise CellError("it holds numbers where dates are expected", "Write YYYY-MM-DD")
            return cells.to_floats()
        if not self.pattern and (days := cells.parse_iso_dates()) is not None:
            return days
        tokens = cells.numeric_tokens
        by_day, by_month = parse_dates(tokens.distinct, self.first_year, self.pattern)
        advice = "Add data.date_order=day_first or data.date_order=month_first to set the order"
        if self.day_first is None:
            reason = "may start with the day or the month"
            _reject_tokens(tokens, np.abs(by_day - by_month) > 0, reason, advice)
            values = np.fmax(by_day, by_month)
        else:
            values, alternatives = (by_day, by_month) if self.day_first else (by_month, by_day)
            reason = f"is not a date if the {'day' if self.day_first else 'month'} comes first"
            _reject_tokens(tokens, np.isnan(values) & ~np.isnan(alternatives), reason, advice)
        _reject_tokens(tokens, np.isnan(values), "is not a date")
        return tokens.expand_to_rows(values)


@dataclass(frozen=True)
class CategoryReader:
    """Converts a categorical column to codes.

    Attributes:
        levels: The sorted training levels. The code of a level is its index.
        aliases: The level of each other spelling in the training rows.
        parsed_decimal: The decimal mark, if the source had parsed the levels as numbers or dates.
        part_pattern: For compound codes, a regular expression with a group for each part.
        has_phrases: Whether the levels get text scores.
    """

    levels: tuple[str, ...]
    aliases: dict[str, str]
    parsed_decimal: str = ""
    part_pattern: str = ""
    has_phrases: bool = False

    @classmethod
    def fit(cls, labels: Tokens, is_literal: bool) -> Self:
        """Learn the levels of `labels`.

        Unless `is_literal`, "yes", "Yes" and "YES." are merged into the most frequent of them.
        """
        if is_literal or len(labels.distinct) > _MAX_MERGED_LEVELS:
            return cls(tuple(labels.distinct.unique().sort().to_pylist()), {})
        counts_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for label, count in zip(labels.distinct.to_pylist(), labels.counts, strict=True):
            counts_by_key[_normalize_spelling(label)][label] += count
        levels, aliases = [], {}
        for counts in counts_by_key.values():
            level, *others = sorted(counts, key=lambda label: (-counts[label], label))
            levels.append(level)
            aliases.update(dict.fromkeys(others, level))
        return cls(tuple(sorted(levels)), aliases)

    @property
    def pandas_missing_levels(self) -> list[str]:
        """The training spellings that `pandas.read_csv` converts to NaN by default."""
        return sorted(PANDAS_MISSING_TOKENS.intersection([*self.levels, *self.aliases]))

    @property
    def needs_texts(self) -> bool:
        """Whether features are generated from the spelling of a level."""
        return bool(self.part_pattern) or self.has_phrases

    def read(self, cells: Cells, profile: ColumnProfile | None = None) -> np.ndarray:
        """Return the codes of `cells`, or raise `CellError`. `profile` is unused."""
        labels = cells.numeric_tokens if self.parsed_decimal else cells.labels
        codes = self.encode_labels(labels)
        is_inexact = ~is_in(labels.distinct, [*self.levels, *self.aliases]) | (not cells.is_text)
        if is_inexact.any():
            codes[is_inexact] = self._match_by_value(
                labels.filter_tokens(is_inexact), codes[is_inexact], cells.is_text
            )
        # An unseen "None" is missing, so that a file and its `pandas.read_csv` frame agree.
        codes[(codes == len(self.levels)) & is_in(labels.distinct, PANDAS_MISSING_TOKENS)] = np.nan
        return labels.expand_to_rows(codes)

    def encode_labels(self, labels: Tokens) -> np.ndarray:
        """Return the code of each distinct token of `labels`; `len(levels)` if it is unseen."""
        indexes = pc.index_in(labels.distinct, pa.array(self.levels, labels.distinct.type))
        codes = indexes.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        if (unmatched := np.flatnonzero(np.isnan(codes))).size:
            code_by_key = {_normalize_level(level): code for code, level in enumerate(self.levels)}
            keys = map(_normalize_level, labels.distinct.take(unmatched).to_pylist())
            codes[unmatched] = [code_by_key.get(key, len(self.levels)) for key in keys]
        return codes

    def _match_by_value(self, labels: Tokens, codes: np.ndarray, is_text: bool) -> np.ndarray:
        """Match by numeric value, since a parser turns 1.10 into 1.1 in either table."""
        level_values = pd.Series(_parse_levels(pa.array(self.levels, pa.string()), ".")).dropna()
        if level_values.empty:
            return codes
        values = _parse_levels(labels.distinct, self.parsed_decimal or ".")
        if is_text and not self.parsed_decimal:  # no parser writes 1.10, so it is a new level
            values[match_pattern(labels.distinct, r".*[.,]\d*[1-9]0+")] = np.nan
        is_ambiguous = np.isin(values, level_values[level_values.duplicated()])
        if is_ambiguous.any():
            candidates = level_values.index[level_values == values[is_ambiguous][0]]
            _reject_tokens(
                labels,
                is_ambiguous,
                f"could be any of {format_values([self.levels[code] for code in candidates])}",
                "Pass the file's path, or the column as text (dtype=str), spelled as in training",
            )
        level_values = level_values.drop_duplicates()
        indexes = pd.Index(level_values).get_indexer(values)
        return np.where(indexes >= 0, level_values.index[indexes], codes)


@dataclass(frozen=True)
class TextReader:
    """Converts free text to indexes into the distinct strings of the same rows."""

    def read(self, cells: Cells, profile: ColumnProfile | None = None) -> np.ndarray:
        """Return the index of each of `cells` in `cells.labels.distinct`. `profile` is unused."""
        return cells.labels.expand_to_rows(np.arange(len(cells.labels.distinct)))


Reader = NumberReader | DateReader | CategoryReader | TextReader


@dataclass(frozen=True)
class Schema:
    """Everything that is needed to convert new rows as the training rows were.

    Attributes:
        readers: The reader of each feature, by name, in the order of the features.
        missing: The tokens that count as missing values.
        origin: The layout of the training file.
    """

    readers: dict[str, Reader]
    missing: MissingTokens
    origin: TableOrigin = field(default_factory=TableOrigin)

    @property
    def text_columns(self) -> tuple[int, ...]:
        """The indexes of the features of free text."""
        return tuple(self._select_readers(TextReader))

    def get_level_texts(self) -> Texts:
        """Return the texts of a matrix that has training levels, and NaN for any free text."""
        categories = self._select_readers(CategoryReader).items()
        levels = {index: reader.levels for index, reader in categories if reader.needs_texts}
        return levels | dict.fromkeys(self.text_columns, ())

    def describe_columns(self, X: np.ndarray) -> ColumnTypes:
        """Return the types of the columns of the training matrix `X`."""
        categories = self._select_readers(CategoryReader).items()
        return ColumnTypes(
            # Times of day and typed durations are read as days too, but have no calendar parts.
            dates=tuple(
                j for j in self._select_readers(DateReader) if (np.abs(X[:, j]) > 366).any()
            ),
            codes=tuple(
                (j, reader.part_pattern) for j, reader in categories if reader.part_pattern
            ),
            phrases=tuple(j for j, reader in categories if reader.has_phrases),
            free_text=self.text_columns,
        )

    def _select_readers[T](self, reader_type: type[T]) -> dict[int, T]:
        readers = enumerate(self.readers.values())
        return {index: reader for index, reader in readers if isinstance(reader, reader_type)}


def index_strings(
    reader: Reader, cells: Cells, values: np.ndarray
) -> tuple[np.ndarray, Sequence[str]] | None:
    """Return a column's values as indexes, with the strings that they index.

    Args:
        reader: The column's reader.
        cells: Its cells.
        values: The result of `reader.read` for them.

    Returns:
        None if no feature is generated from the column's strings. Each unseen level of a category
        gets a code of its own, after those of the training levels.
    """
    if isinstance(reader, TextReader):
        return values, cells.labels.distinct.to_pylist()
    if not (isinstance(reader, CategoryReader) and reader.needs_texts):
        return None
    is_unseen, values = values == len(reader.levels), values.copy()
    unseen, offsets = np.unique(cells.labels.rows[is_unseen], return_inverse=True)
    values[is_unseen] += offsets
    return values, (*reader.levels, *cells.labels.distinct.take(unseen).to_pylist())


def is_lossy_in_pandas(labels: Sequence[str]) -> bool:
    """Return True if `pandas.read_csv` turns one of `labels` into NaN, or two into one number."""
    if not PANDAS_MISSING_TOKENS.isdisjoint(labels):
        return True
    values = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce")
    return bool(values.notna().all() and values.duplicated().any())


def _reject_tokens(tokens: Tokens, mask: np.ndarray, reason: str, advice: str = "") -> None:
    """Raise `CellError` for the first row whose distinct token is in `mask`, if there is one."""
    if mask.any():
        row, token = tokens.find_first(mask)
        raise CellError(f"{quote_value(token)} {reason}", advice, row, token)


def _parse_levels(tokens: pa.Array, decimal: str) -> np.ndarray:
    """Return the value of each token that a CSV parser would convert; NaN for the others."""
    values = parse_numbers(tokens, decimal)
    values = np.where(np.isnan(values), parse_numbers(tokens, "."), values)
    values[~match_pattern(tokens, r"[-+]?[\d.,]+(?:e[-+]?\d+)?")] = np.nan
    values[np.abs(values) >= MAX_EXACT_INTEGER] = np.nan
    if (is_date := match_pattern(tokens, r"\d{4}-\d\d-\d\d.*|\d\d:\d\d.*")).any():
        values[is_date] = parse_dates(tokens.filter(is_date), DEFAULT_FIRST_YEAR)[0]
    return values


def _normalize_spelling(label: str) -> str:
    key = normalize_name(label).rstrip(".") or label
    # Case is significant in short codes and genotypes: a and A, Aa and AA, AaBb and AABb.
    regular_cases = (label.lower(), label.upper(), label.title(), label.capitalize())
    return key if (len(key) > 2 or key in ("no", "ok")) and label in regular_cases else label


def _normalize_level(label: str) -> str:
    """Normalize the spelling, and equate 007, 7 and 7.0, which file readers convert."""
    integer = re.fullmatch(r"0*(\d+)(?:\.0+)?", label)
    return integer[1] if integer else _normalize_spelling(label)
