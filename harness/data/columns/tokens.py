"""The cells of one column: typed values where the source has types, distinct tokens otherwise."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.config.schema import DataSpec

MICROSECONDS_PER_DAY = 86_400e6
ALL_ROWS = slice(None)
# The default `na_values` of `pandas.read_csv`.
PANDAS_MISSING_TOKENS = frozenset(
    {"", "None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "<NA>"}
    | {"#N/A", "#NA", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)

_SAMPLE_SIZE = 200
_MISSING = ("", "?", "NA", "N/A", "NaN", "NaT", "<NA>", "NULL", "\\N", "#N/A")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
# In a categorical column these can be levels: a garage of type "None", a test result of "-".
_MISSING_AMONG_NUMBERS = ("None", "n.a.", "-", "--", "–", "—", ".")
_NUMBER = re.compile(r"[-+]?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)")
_PADDING = " \t\r\n\0\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"


@dataclass(frozen=True)
class MissingTokens:
    """The cells that count as missing values.

    Attributes:
        anywhere: The tokens that are missing in any column.
        among_numbers: The tokens that are missing in a column of numbers or dates.
        numbers: The numeric sentinel values, such as -999.
    """

    anywhere: frozenset[str]
    among_numbers: frozenset[str]
    numbers: tuple[float, ...]

    @classmethod
    def from_spec(cls, spec: DataSpec) -> MissingTokens:
        """Return the default tokens, plus `spec.missing` and minus `spec.not_missing`."""
        defaults = _expand_case(*_MISSING, *_SPREADSHEET_ERRORS)
        anywhere = defaults - {"Na", "Nan", "Nat", "nat", "NAT"}
        among_numbers = defaults | _expand_case(*_MISSING_AMONG_NUMBERS)
        return cls(
            anywhere=frozenset(anywhere.difference(spec.not_missing)),
            among_numbers=frozenset(among_numbers.difference(spec.not_missing)),
            numbers=(),
        ).add_tokens(spec.missing)

    def add_tokens(self, values: Iterable[object]) -> MissingTokens:
        """Return a copy in which `values` are also missing in any column."""
        tokens = {str(value).strip() for value in values}
        numbers = tuple(float(token) for token in sorted(tokens) if _NUMBER.fullmatch(token))
        return MissingTokens(
            self.anywhere | tokens, self.among_numbers | tokens, self.numbers + numbers
        )


class PlainNumbers(NamedTuple):
    """The `values` of a text column of bare numbers, and their decimal `mark` ("" if none)."""

    values: np.ndarray
    mark: str


@dataclass(frozen=True)
class Tokens:
    """A dictionary-encoded text column, so that parsing costs one step per distinct cell.

    Attributes:
        distinct: The distinct cells. They are trimmed afterwards, so two may be equal.
        rows: For each row its index in `distinct`, or -1 if it is missing.
    """

    distinct: pa.Array
    rows: np.ndarray

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows of each distinct token."""
        return np.bincount(self.rows + 1, minlength=len(self.distinct) + 1)[1:]

    def drop_tokens(self, excluded: frozenset[str]) -> Tokens:
        """Return a copy in which the `excluded` tokens are missing."""
        return self.filter_tokens(~is_in(self.distinct, excluded))

    def filter_tokens(self, mask: np.ndarray) -> Tokens:
        """Return a copy in which the distinct tokens where `mask` is false are missing."""
        if mask.all():
            return self
        new_indexes = np.append(np.where(mask, mask.cumsum() - 1, -1), -1)
        return Tokens(self.distinct.filter(mask), new_indexes[self.rows])

    def expand_to_rows(self, values: np.ndarray, rows: slice = ALL_ROWS) -> np.ndarray:
        """Map `values`, one per distinct token, to one float per row of `rows`; NaN if missing."""
        return np.append(values, np.nan)[self.rows[rows]]

    def find_first(self, mask: np.ndarray) -> tuple[int, str]:
        """Return the index and the token of the first row whose distinct token is in `mask`."""
        row = int((self.expand_to_rows(mask) == 1).argmax())
        return row, self.distinct[self.rows[row]].as_py()

    def get_sample(self) -> pa.Array:
        """Return up to 200 evenly spaced distinct tokens."""
        return self.distinct[:: len(self.distinct) // _SAMPLE_SIZE + 1]


@dataclass(frozen=True)
class Cells:
    """One `column` of a table, with the tokens that count as `missing` in it."""

    column: pa.ChunkedArray
    missing: MissingTokens

    @property
    def is_encoded(self) -> bool:
        return pa.types.is_dictionary(self.column.type)

    @property
    def is_date(self) -> bool:
        return pa.types.is_temporal(self._value_type)

    @property
    def is_boolean(self) -> bool:
        return pa.types.is_boolean(self._value_type)

    @cached_property
    def is_text(self) -> bool:
        tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
        is_number = any(test(self._value_type) for test in tests)
        return not (self.is_date or self.is_boolean or is_number)

    def to_floats(self, rows: slice = ALL_ROWS) -> np.ndarray:
        """Return the `rows` of a column that is not text. Dates and durations are in days."""
        if self.is_date:
            return _to_microseconds(self._decoded[rows]) / MICROSECONDS_PER_DAY
        values = _to_float64(self._decoded[rows])
        if not self.missing.numbers:
            return values
        sentinels = pa.array(self.missing.numbers)
        if pa.types.is_floating(self._value_type):  # float32 holds -99.9 as -99.900002
            sentinels = sentinels.cast(self._value_type)
        return np.where(np.isin(values, sentinels.to_numpy()), np.nan, values)

    @cached_property
    def plain_numbers(self) -> PlainNumbers | None:
        """The values of a text column of bare numbers, by Arrow's fast parser; otherwise None."""
        text = self._to_nullable_text()
        marks = [mark for mark in ".," if pc.any(pc.match_substring(text, mark)).as_py()]
        if len(marks) > 1:
            return None
        text = pc.replace_substring(text, ",", ".") if "," in marks else text
        numbers = try_cast(text, pa.float64())
        return None if numbers is None else PlainNumbers(numbers.to_numpy(), "".join(marks))

    def parse_iso_dates(self) -> np.ndarray | None:
        """Return days since 1970 if every cell is in ISO 8601 format, otherwise None."""
        text = self._to_nullable_text()
        for zone in (None, "UTC"):
            if (timestamps := try_cast(text, pa.timestamp("us", zone))) is not None:
                return _to_microseconds(timestamps) / MICROSECONDS_PER_DAY
        return None

    @cached_property
    def labels(self) -> Tokens:
        """The tokens that are not missing in a categorical column."""
        return self.tokens.drop_tokens(self.missing.anywhere)

    @cached_property
    def numeric_tokens(self) -> Tokens:
        """The tokens that are not missing in a column of numbers or dates."""
        return self.tokens.drop_tokens(self.missing.among_numbers)

    @cached_property
    def tokens(self) -> Tokens:
        """All cells but nulls, as trimmed text."""
        has_dictionary = self.is_encoded and pa.types.is_string(self._value_type)
        column = (self.column if has_dictionary else cast_to_text(self._decoded)).combine_chunks()
        encoded = column if has_dictionary else column.dictionary_encode()
        distinct = normalize_unicode(pc.utf8_trim(encoded.dictionary, _PADDING), "NFC")
        tokens = Tokens(distinct, encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy())
        # The source's dictionary may have entries that no row uses.
        return tokens.filter_tokens(tokens.counts > 0) if has_dictionary else tokens

    def _to_nullable_text(self) -> pa.ChunkedArray:
        text = pc.ascii_trim_whitespace(cast_to_text(self._decoded))
        is_missing = pc.is_in(text, pa.array(self.missing.among_numbers, text.type))
        return pc.if_else(is_missing, pa.scalar(None, text.type), text)

    @property
    def _value_type(self) -> pa.DataType:
        return self.column.type.value_type if self.is_encoded else self.column.type

    @cached_property
    def _decoded(self) -> pa.ChunkedArray:
        return self.column.cast(self._value_type)


def try_cast(text: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray | None:
    """Return `text` cast to `data_type`, or None if Arrow cannot parse some cell."""
    try:
        text[:_SAMPLE_SIZE].cast(data_type)  # a failing cast of the whole column is slow
        return text.cast(data_type)
    except pa.ArrowInvalid:
        return None


def cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column`, of any Arrow type, as strings."""
    if pa.types.is_string(column.type):
        return column
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:  # lists, structs and raw bytes
        cells = [None if cell is None else str(cell) for cell in column.to_pylist()]
        return pa.chunked_array([cells], pa.large_string())


def normalize_unicode(text: pa.Array, form: str) -> pa.Array:
    """Return `text` in the Unicode normalization form `form`."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return pa.array(text.to_pandas().str.normalize(form), text.type)


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the items of `text` that fully match `pattern`, ignoring case."""
    matches = pc.match_substring_regex(text, f"^(?:{pattern})$", ignore_case=True)
    return matches.to_numpy(zero_copy_only=False)


def is_in(text: pa.Array, candidates: Iterable[str]) -> np.ndarray:
    """Return a mask of the items of `text` that equal one of `candidates`."""
    return pc.is_in(text, pa.array(candidates, text.type)).to_numpy(zero_copy_only=False)


def _expand_case(*tokens: str) -> set[str]:
    return {form for text in tokens for form in (text, text.lower(), text.upper(), text.title())}


def _to_float64(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_decimal(column.type):  # a cast through text gives the nearest float
        column = column.cast(pa.string())
    elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy().astype(np.float64, copy=False)
    return column.cast(pa.float64()).to_numpy()


def _to_microseconds(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_time(column.type):
        data_type = pa.time64("us")
    elif pa.types.is_duration(column.type):
        data_type = pa.duration("us")
    else:
        data_type = pa.timestamp("us", getattr(column.type, "tz", None))
    return _to_float64(column.cast(data_type, safe=False).cast(pa.int64()))
