"""Parse formatted dates and times into days since 1970."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.columns.tokens import MICROSECONDS_PER_DAY, match_pattern

DEFAULT_FIRST_YEAR = 1969  # of the century of two-digit years, as in strptime

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_YEAR = r"(?:\d{4}|\d\d)"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
# With dots and a two-digit year, zero padding is required, to exclude version numbers.
_AMBIGUOUS_DATE = rf"\d\d?[/-]\d\d?[/-]{_YEAR}|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d"
_UNAMBIGUOUS_DATE = (
    rf"\d{{4}}[./-]\d\d?[./-]\d\d?|(?:19|20)\d\d[/-](?:0[1-9]|1[0-2])"
    rf"|{_DAY}[ /-]?{_MONTH},?[ /-]?{_YEAR}|{_MONTH} {_DAY},? \d{{4}}|{_MONTH}[ -]\d{{4}}"
    rf"|{_MONTH}[/-]\d\d|(?:0?[1-9]|1[0-2])/(?:19|20)\d\d"
)
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?\s?(?P<am_pm>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone_hour>[-+]\d\d):?(?P<zone_minute>\d\d)?)?"
)
_SHORT_YEAR = rf"(?:{_DAY}(?:[./-]\d\d?[./-]|[ /-]?{_MONTH},?[ /-]?)|{_MONTH}[/-])(?P<year>\d\d)"
_YEAR_FIRST = r"\d\d[./-](?:0[1-9]|1[0-2])[./-](?:0[1-9]|[12]\d|3[01])(?:\D.*)?"
_DATETIME = rf"{_WEEKDAY}(?P<date>{_AMBIGUOUS_DATE}|{_UNAMBIGUOUS_DATE})?(?:(?:^|t|,? +){_TIME})?"
_YEAR_AND_MONTH = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])"
_COMPACT_PATTERNS = {"year_first": "{}%m%d", "day_first": "%d%m{}", "month_first": "%m%d{}"}
_COMPACT_FIELDS = {6: ("%y", ""), 8: ("%Y", ""), 12: ("%Y", "%H%M"), 14: ("%Y", "%H%M%S")}


def is_date_token(tokens: pa.Array) -> np.ndarray:
    """Return a mask of the `tokens` that have the form of a date or a time."""
    return match_pattern(tokens, _DATETIME)


def find_first_year(tokens: pa.Array, pattern: str = "") -> int | None:
    """Return the first year of the 100 in which the two-digit years of `tokens` lie.

    Args:
        tokens: The dates as text.
        pattern: Their `strptime` pattern, if the source declares one.

    Returns:
        The year, or None if all 100 two-digit years occur.
    """
    if pattern:
        timestamps = _parse_with_pattern(tokens.to_pandas(), pattern).dropna()
        years = np.unique(timestamps.dt.year % 100) if "%y" in pattern else np.empty(0)
    else:
        matches = pc.extract_regex(tokens, rf"(?i)^{_WEEKDAY}{_SHORT_YEAR}(?:\D|$)").drop_null()
        years = np.sort(matches.field("year").unique().cast(pa.int64()))
    if not len(years):
        return DEFAULT_FIRST_YEAR
    if len(years) == 100:
        return None
    intervals = np.diff(years, prepend=years[-1] - 100)
    if intervals[np.searchsorted(years, DEFAULT_FIRST_YEAR % 100) % len(years)] > 10:
        return DEFAULT_FIRST_YEAR
    # The default would split these years, as it splits birth dates: use the widest interval.
    return int(1900 + years[intervals.argmax()] - intervals.max() // 2)


def is_year_first(tokens: pa.Array) -> bool:
    """Return True for `tokens` like 24-01-31: the last field spans a month, the first does not."""
    if not match_pattern(tokens, _YEAR_FIRST).all():
        return False
    first, last = (pc.utf8_slice_codeunits(tokens, start, start + 2).unique() for start in (0, 6))
    return len(last) > max(10, 2 * len(first)) and bool(match_pattern(last, "3[01]").any())


def is_month_and_day(tokens: pa.Array) -> bool:
    """Return True for `tokens` like Jan-31 whose numbers span exactly the days of a month."""
    if not match_pattern(tokens, rf"{_MONTH}[/-](?:0[1-9]|[12]\d|3[01])").all():
        return False
    has_early_days = match_pattern(tokens, r".*0\d").any()
    return bool(has_early_days and match_pattern(tokens, r".*(?:2[89]|3\d)").any())


def find_times_without_hours(tokens: pa.Array) -> np.ndarray:
    """Return a mask of the `tokens` like 59:30, if others are durations like 1:02:03."""
    mask = match_pattern(tokens, r"(?:2[4-9]|[3-5]\d):[0-5]\d") & ~match_pattern(tokens, "24:00")
    return mask & (mask.any() and match_pattern(tokens, r"\d\d?:\d\d:\d\d(?:\.\d+)?").any())


def parse_dates(
    tokens: pa.Array, first_year: int, pattern: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    """Parse `tokens` in both orders of day and month.

    Args:
        tokens: The dates as text.
        first_year: The first year of the 100 in which two-digit years lie.
        pattern: A `strptime` pattern to try first.

    Returns:
        Days since 1970 with the day first, and with the month first. NaN where invalid.
    """
    if pattern:
        days = _to_days(_parse_with_pattern(tokens.to_pandas(), pattern, first_year))
        is_unparsed = np.isnan(days)
        if not is_unparsed.any():
            return days, days
        day_first, month_first = parse_dates(tokens, first_year)
        return np.where(is_unparsed, day_first, days), np.where(is_unparsed, month_first, days)
    is_valid = is_date_token(tokens)
    fields = pc.extract_regex(tokens.filter(is_valid), f"(?i)^{_DATETIME}$")
    dates = fields.field("date").dictionary_encode()  # parse each calendar date once
    calendar_dates = _expand_years(dates.dictionary.to_pandas(), first_year)
    times = _parse_times(fields)
    results = np.full((2, len(tokens)), np.nan)
    for result, midnights in zip(results, _parse_calendar_dates(calendar_dates), strict=True):
        result[is_valid] = (midnights[dates.indices.to_numpy()] + times) / MICROSECONDS_PER_DAY
    return results[0], results[1]


def parse_compact_dates(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Parse `numbers` like 31012024 as dates without separators.

    Returns:
        Days since 1970 for each `data.date_order` that parses the most rows. Empty if `numbers`
        are not dates, or are already in chronological order as numbers.
    """
    if not (np.isfinite(numbers) & (numbers >= 10_101) & (np.floor(numbers) == numbers)).all():
        return {}
    rows, distinct = pd.factorize(numbers)
    width = (len(f"{np.median(distinct):.0f}") + 1) // 2 * 2  # a leading zero is often lost
    if width not in _COMPACT_FIELDS or distinct.max() >= 1e15:
        return {}
    year_pattern, time_pattern = _COMPACT_FIELDS[width]
    text = pd.Series(distinct.astype(np.int64)).astype("str").str.zfill(width)
    if np.ptp(distinct) < 2 * len(distinct) or text.str.fullmatch(_YEAR_AND_MONTH).all():
        return {}  # a counter, or YYYYMM
    candidates = {}
    for order, date_pattern in _COMPACT_PATTERNS.items():
        pattern = date_pattern.format(year_pattern) + time_pattern
        if _parse_plausible_dates(text[:: len(text) // 200 + 1], pattern).notna().mean() > 0.9:
            candidates[order] = _to_days(_parse_plausible_dates(text, pattern))[rows]
    failure_counts = {order: np.isnan(days).sum() for order, days in candidates.items()}
    min_failures = min(failure_counts.values(), default=0)
    if width == 6 and min_failures:  # six-digit numbers often parse as dates by chance
        return {}
    return {
        order: candidates[order] for order in candidates if failure_counts[order] == min_failures
    }


def format_date(days: float) -> str:
    """Return `days` since 1970 in ISO 8601 format, without the time if it is midnight."""
    timestamp = np.datetime64(round(days * 86_400), "s")
    return str(timestamp).replace("T", " ").removesuffix(" 00:00:00")


def _parse_plausible_dates(text: pd.Series, pattern: str) -> pd.Series:
    timestamps = _parse_with_pattern(text, pattern)
    return timestamps.where(timestamps.dt.year.between(1800, 2199))


def _parse_with_pattern(
    text: pd.Series, pattern: str, first_year: int = DEFAULT_FIRST_YEAR
) -> pd.Series:
    dates = pd.to_datetime(text, format=pattern, errors="coerce", utc=True).dt.tz_localize(None)
    if "%y" in pattern and first_year != DEFAULT_FIRST_YEAR:
        century = pd.DateOffset(years=100)
        dates = dates.mask(dates.dt.year >= first_year + 100, dates - century)
        dates = dates.mask(dates.dt.year < first_year, dates + century)
    return dates


def _to_days(timestamps: pd.Series) -> np.ndarray:
    since_1970 = timestamps.to_numpy("datetime64[us]") - np.datetime64(0, "us")
    return since_1970 / np.timedelta64(1, "us") / MICROSECONDS_PER_DAY


def _expand_years(dates: pd.Series, first_year: int) -> pd.Series:
    """Write two-digit years in full. pandas would derive their century from today's date."""

    def expand_year(match: re.Match[str]) -> str:
        return f"{match[0][:-2]}{first_year + (int(match['year']) - first_year) % 100}"

    return dates.str.replace(f"(?i)^{_SHORT_YEAR}$", expand_year, regex=True)


def _parse_calendar_dates(dates: pd.Series) -> list[np.ndarray]:
    """Return microseconds since 1970 with the day first, and with the month first."""
    is_ambiguous = dates.str.fullmatch(_AMBIGUOUS_DATE)
    unambiguous = pd.to_datetime(dates[~is_ambiguous], format="mixed", errors="coerce")
    ambiguous = dates[is_ambiguous].str.replace("[.-]", "/", regex=True)
    results = []
    for pattern in ("%d/%m/%Y", "%m/%d/%Y"):
        timestamps = np.full(len(dates), "NaT", "datetime64[us]")
        timestamps[unambiguous.index] = unambiguous
        timestamps[ambiguous.index] = pd.to_datetime(ambiguous, format=pattern, errors="coerce")
        since_1970 = (timestamps - np.datetime64(0, "us")) / np.timedelta64(1, "us")
        results.append(np.where(dates == "", 0, since_1970))  # a time of day has no date
    return results


def _parse_times(fields: pa.StructArray) -> np.ndarray:
    """Return microseconds since midnight, in UTC where a zone is given."""

    def parse_field(name: str) -> np.ndarray:
        text = fields.field(name)
        return pc.if_else(pc.equal(text, ""), "0", text).cast(pa.float64()).to_numpy()

    hour, zone_hour, am_pm = parse_field("hour"), parse_field("zone_hour"), fields.field("am_pm")
    is_pm = match_pattern(am_pm, "pm")
    hour = np.where(match_pattern(am_pm, "[ap]m"), hour % 12 + 12 * is_pm, hour)
    minutes = (hour - zone_hour) * 60 + parse_field("minute")
    minutes -= np.copysign(parse_field("zone_minute"), zone_hour)
    return np.round((minutes * 60 + parse_field("second")) * 1e6)
