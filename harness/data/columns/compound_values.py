"""Recognize cells that hold several values: durations like 2h 30m, and codes like D/90/L."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

_DAY_S = 86_400
_YEAR_S = 365.25 * _DAY_S
_MONTH_S = _YEAR_S / 12
_SECONDS_BY_UNIT = {
    unit: seconds
    for units, seconds in (
        ("y yr yrs year years", _YEAR_S),
        ("mo mos mon mons month months", _MONTH_S),
        ("w wk wks week weeks", 7 * _DAY_S),
        ("d day days", _DAY_S),
        ("h hr hrs hour hours", 3600),
        ("m mn min mins minute minutes", 60),
        ("s sec secs second seconds", 1),
        ("ms msec millisecond milliseconds", 0.001),
    )
    for unit in units.split()
}
_NUMBER = r"\d+(?:[.,]\d+)?"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+)")
_DURATION = re.compile(
    rf"(?P<sign>-?)(?P<terms>(?:{_NUMBER} ?[a-z]+\.?,? ?(?:and )?)+)"
    r"(?:\+?(?P<clock>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)|(?<=h)(?P<minutes>[0-5]\d))?"
)
_ISO_DURATION = re.compile(rf"(-?)p((?:{_NUMBER}[ymwd])*)(?:t((?:{_NUMBER}[hms])+))?")

_SEPARATORS = "/-_|:.;,#\\"
_RUN = re.compile(r"(?P<digits>\d+)|[^\W\d_]+")
_MIN_CODE_LEVELS = 20  # trees separate fewer levels without their parts
_MAX_CODE_PARTS = 6
_MIN_MATCHING_SHARE = 0.8
_SAMPLE_LEVELS = 2000


def parse_durations(tokens: pa.Array) -> np.ndarray:
    """Return the seconds of `tokens` like "2h 30m", "1 day 02:00:00" or "PT90M"; NaN if invalid."""
    return np.array([_parse_duration(token)[0] for token in tokens.to_pylist()], dtype=float)


def are_durations(tokens: pa.Array) -> bool:
    """Return True if most `tokens` are durations that one number with one unit cannot express."""
    parsed = [_parse_duration(token) for token in tokens.to_pylist()]
    units = [token_units for seconds, token_units in parsed if not np.isnan(seconds)]
    distinct = set().union(*units)
    is_majority = len(units) >= _MIN_MATCHING_SHARE * len(tokens)
    has_long_form = any(len(token_units) > 1 for token_units in units)
    # Otherwise 1s, 2d and 3h may be labels.
    has_evidence = (
        has_long_form or len(units) >= _MIN_CODE_LEVELS or max(map(len, distinct), default=0) > 1
    )
    return is_majority and has_evidence and len({_SECONDS_BY_UNIT[unit] for unit in distinct}) > 1


def find_part_pattern(levels: Sequence[str]) -> str:
    """Return a regular expression with a group for each varying part of the codes `levels`.

    The result is empty unless most levels have one form, of which two or more parts vary.
    """
    if len(levels) < _MIN_CODE_LEVELS:
        return ""
    sample = levels[:: len(levels) // _SAMPLE_LEVELS + 1]
    for describe_form in (_describe_separated_form, _describe_run_form):
        pattern, count = Counter(map(describe_form, sample)).most_common(1)[0]
        if pattern and count >= _MIN_MATCHING_SHARE * len(sample):
            distinct_counts = count_distinct_parts(sample, pattern)
            if len(distinct_counts) <= _MAX_CODE_PARTS and sum(n > 1 for n in distinct_counts) > 1:
                return pattern
    return ""


def count_distinct_parts(levels: Sequence[str], pattern: str) -> list[int]:
    """Return the number of distinct values of each group of `pattern` in `levels`."""
    matches = filter(None, map(re.compile(pattern).fullmatch, levels))
    return [len(set(part)) for part in zip(*(match.groups() for match in matches), strict=True)]


def _parse_duration(token: str) -> tuple[float, set[str]]:
    """Return the seconds of `token`, or NaN, and the units that it uses."""
    text = token.casefold()
    if iso := _ISO_DURATION.fullmatch(text):
        text = f"{iso[1]}{iso[2].replace('m', 'mo')}{iso[3] or ''}0s"
    if not (match := _DURATION.fullmatch(text)):
        return np.nan, set()
    terms = [(float(n.replace(",", ".")), unit) for n, unit in _TERM.findall(match["terms"])]
    if len(terms) > 1 and (terms[0][1], terms[1][1]) == ("y", "m"):
        terms[1] = terms[1][0], "mo"
    if match["minutes"]:
        terms.append((float(match["minutes"]), "m"))
    if any(unit not in _SECONDS_BY_UNIT for _, unit in terms):
        return np.nan, set()
    if match["sign"]:  # as in pandas, the sign does not apply to the clock: -1 days +23:00:00
        terms = [(-number, unit) for number, unit in terms]
    if match["clock"]:
        terms += zip(map(float, match["clock"].split(":")), "hms", strict=False)
    seconds = sum(number * _SECONDS_BY_UNIT[unit] for number, unit in terms)
    return seconds, {unit for _, unit in terms}


def _describe_separated_form(level: str) -> str:
    """Return the pattern of `level` as parts between punctuation; empty if it has none."""
    separators = [character for character in level if character in _SEPARATORS]
    if not separators:
        return ""
    part = f"([^{re.escape(_SEPARATORS)}]*)"
    return part + "".join(re.escape(separator) + part for separator in separators)


def _describe_run_form(level: str) -> str:
    """Return the pattern of `level` as runs of letters and of digits; empty without digits."""
    runs = [r"(\d+)" if run["digits"] else r"([^\W\d_]+)" for run in _RUN.finditer(level)]
    if r"(\d+)" not in runs:
        return ""
    gaps = [r"[\W_]+" if left == right else r"[\W_]*" for left, right in pairwise(runs)]
    return r"[\W_]*" + "".join(map(str.__add__, runs, [*gaps, r"[\W_]*"], strict=True))
