"""Parse formatted numbers: decimal commas, thousands, currencies, percentages, units and bounds."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.data.columns.tokens import Tokens, match_pattern, normalize_unicode

OTHER_MARK = {".": ",", ",": "."}
MAX_EXACT_INTEGER = 2**53  # float64 rounds larger integers
MAX_ORDINAL_LEVELS = 10  # a column with so few distinct values works as well as categories

_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc})"
_MULTIPLIER_EXPONENTS = {"k": 3, "K": 3, "m": 6, "M": 6, "mn": 6, "B": 9, "bn": 9}
_UNIT = r"[\pL°][^\d]{0,15}"
_AREA_OR_VOLUME_UNIT = rf"(?:{_UNIT})?(?:m|s|ft|in|yd|mi)[23]"  # not the Q2 of 2024Q2
_MEASUREMENT = rf"^[-+]?\p{{Sc}}?[\d.,]*\d\s?(?P<unit>{_AREA_OR_VOLUME_UNIT}|{_UNIT}|\+)$"
_SEAT_OR_ORDINAL = r"\d+(?-i:[A-JLN-Z]|st|nd|rd|th)"
_GREATER_THAN = r"(?:[>＞]=?|[≥≧⩾])\s*"
_LESS_THAN = r"(?:[<＜]=?|[≤≦⩽])\s*"


def _build_number_pattern(decimal: str) -> str:
    group = f"[{OTHER_MARK[decimal]} '’]"
    integer = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
    if decimal == ".":
        integer += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Indian grouping: 12,34,567
    digits = rf"(?:(?:{integer})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    amount = rf"(?:{_CURRENCY} ?)?{digits}(?: ?(?:%|\p{{Sc}}))?"
    return rf"[-+−]?{amount}|{_CURRENCY} ?[-−]{digits}|\({amount}\)|{digits}-|[-+]?inf(?:inity)?"


def _match_numbers(tokens: pa.Array, decimal: str) -> np.ndarray:
    return match_pattern(normalize_unicode(tokens, "NFKC"), _build_number_pattern(decimal))


def is_numeric_token(tokens: pa.Array) -> np.ndarray:
    """Return a mask of the `tokens` that are numbers under either decimal mark."""
    return _match_numbers(tokens, ".") | _match_numbers(tokens, ",")


def parse_numbers(tokens: pa.Array, decimal: str) -> np.ndarray:
    """Return the value of each of `tokens` under the mark `decimal`; NaN if it is not a number."""
    tokens = normalize_unicode(tokens, "NFKC")
    values = np.full(len(tokens), np.nan)
    is_valid = _match_numbers(tokens, decimal)
    text = pc.replace_substring(tokens.filter(is_valid), OTHER_MARK[decimal], "")
    text = pc.replace_substring(text, decimal, ".")
    try:
        values[is_valid] = text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        values[is_valid] = _parse_with_symbols(text)
    return values


def _parse_with_symbols(text: pa.Array) -> np.ndarray:
    bare = pc.replace_substring_regex(text, rf"(?i){_CURRENCY}|[ '’%)]", "")
    bare = pc.replace_substring(pc.replace_substring(bare, "(", "-"), "−", "-")
    bare = pc.replace_substring_regex(bare, "^(.+)-$", r"-\1")  # the trailing minus of ledgers
    # An exponent, unlike a division, gives "12.3%" exactly the value of "0.123".
    is_percent = pa.array(match_pattern(text, r"[^e]*%\)?"))
    exponent = pc.if_else(is_percent, "e-2", "").cast(bare.type)
    bare = pc.binary_join_element_wise(bare, exponent, pa.scalar("", bare.type))
    return bare.cast(pa.float64()).to_numpy()


def parse_booleans(tokens: pa.Array) -> np.ndarray:
    """Return 1 for each "true" in `tokens`, 0 for each "false" and NaN for the others."""
    is_true, is_false = match_pattern(tokens, "true"), match_pattern(tokens, "false")
    return np.where(is_true, 1.0, np.where(is_false, 0.0, np.nan))


def detect_decimal_mark(tokens: pa.Array) -> str | None:
    """Return the decimal mark under which more of `tokens`, and over half, are numbers."""
    point_count, comma_count = (_match_numbers(tokens, mark).sum() for mark in ".,")
    if point_count == comma_count or 2 * max(point_count, comma_count) <= len(tokens):
        return None
    return "." if point_count > comma_count else ","


def infer_decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """Return the decimal mark of the majority of `columns`, or None on a tie."""
    votes = Counter(detect_decimal_mark(tokens) for tokens in columns)
    return None if votes["."] == votes[","] else max(".,", key=votes.__getitem__)


def extract_currency_signs(tokens: pa.Array) -> pa.Array:
    """Return the currency sign of each of `tokens`; null where it has none."""
    matches = pc.extract_regex(normalize_unicode(tokens, "NFKC"), f"(?P<sign>{_CURRENCY})")
    return pc.struct_field(matches, "sign")


def find_other_currencies(tokens: Tokens) -> np.ndarray:
    """Return a mask of the distinct `tokens` whose currency sign differs from the first one."""
    if not match_pattern(tokens.get_sample(), r".*\p{Sc}.*").any():
        return np.zeros(len(tokens.distinct), dtype=bool)
    sign_codes = extract_currency_signs(tokens.distinct).dictionary_encode().indices
    return sign_codes.fill_null(0).to_numpy() > 0


def count_units(tokens: pa.Array) -> Counter[str]:
    """Count the suffixes that follow a number in `tokens`, such as "kg", "k" and "+"."""
    return Counter(pc.extract_regex(tokens, _MEASUREMENT).drop_null().field("unit").to_pylist())


def find_common_unit(tokens: pa.Array) -> str:
    """Return the most frequent unit, or "" if `tokens` are not measurements (12A, 14C)."""
    units = count_units(tokens)
    if units.keys() == {"+"} and units.total() == len(tokens) > 1:
        return "+"
    top_units = units.most_common(3)
    min_count = max(MAX_ORDINAL_LEVELS, len(tokens) / 2, 0.8 * units.total())
    if sum(count for _, count in top_units) <= min_count:
        return ""
    if len(units) > 1 and 3 * match_pattern(tokens, _SEAT_OR_ORDINAL).sum() > units.total():
        return ""
    return top_units[0][0]


def strip_unit(tokens: Tokens, unit: str) -> Tokens:
    """Return `tokens` without the suffix `unit`."""
    if not unit:
        return tokens
    text = tokens.distinct
    stripped = pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(text, 0, -len(unit)))
    return Tokens(pc.if_else(pc.ends_with(text, unit), stripped, text), tokens.rows)


def expand_multipliers(tokens: Tokens) -> Tokens:
    """Return `tokens` with "3.6M" as "3.6e6" and "10k+" as "10e3"."""
    text = pc.utf8_rtrim(tokens.distinct, "+")
    for suffix, exponent in _MULTIPLIER_EXPONENTS.items():
        text = pc.replace_substring_regex(text, rf"(\d)\s?{suffix}$", rf"\1e{exponent}")
    return Tokens(text, tokens.rows)


def are_multipliers(units: Counter[str]) -> bool:
    """Return True if over 90% of `units` are like "k" and "M". Alone, "m" means metres."""
    suffixes = Counter(unit.removesuffix("+") for unit in units.elements())
    multipliers = suffixes.keys() & _MULTIPLIER_EXPONENTS.keys()
    count = sum(suffixes[suffix] for suffix in {*multipliers, ""})
    return bool(multipliers - {"m"}) and count > 0.9 * suffixes.total()


def split_bounds(tokens: Tokens) -> tuple[Tokens, np.ndarray]:
    """Separate bounds such as ">20", "20+" and "<1" into a limit and a direction.

    Returns:
        `tokens` with each bound replaced by its limit, and for each distinct token +1 if its
        value is above the limit, -1 if it is below, and 0 if the token is not a bound.
    """
    text = tokens.distinct
    directions = np.zeros(len(text))
    is_bound = match_pattern(text, rf"(?:{_GREATER_THAN}|{_LESS_THAN}).+|.+\+")
    if not is_bound.any():
        return tokens, directions
    limits = pc.replace_substring_regex(text, rf"^(?:{_GREATER_THAN}|{_LESS_THAN})|\s*\+$", "")
    is_bound &= is_numeric_token(limits)
    directions[is_bound] = np.where(match_pattern(text, f"{_LESS_THAN}.+"), -1, 1)[is_bound]
    return Tokens(pc.if_else(is_bound, limits, text), tokens.rows), directions


def compute_bound_offset(values: np.ndarray, directions: np.ndarray) -> float:
    """Return a distance from a bound's limit that passes neither another value nor zero.

    Args:
        values: The distinct values and limits of a column.
        directions: The directions that `split_bounds` returned for them.

    Returns:
        Half of the smallest difference among `values` and 0, or 0 if there is no bound.
    """
    if not directions.any():
        return 0.0
    differences = np.diff(np.unique(np.append(values[np.isfinite(values)], 0)))
    return float(differences.min() / 2) if len(differences) else 0.5


def shift_bounds(values: np.ndarray, directions: np.ndarray, offset: float) -> np.ndarray:
    """Return `values` moved by `offset` in their `directions`, and by at least one float."""
    if not directions.any():
        return values
    shifted = values + directions * offset
    is_unmoved = (shifted == values) & (directions != 0) & np.isfinite(values)
    return np.where(is_unmoved, np.nextafter(values, np.copysign(np.inf, directions)), shifted)
