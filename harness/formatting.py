"""Format counts, lists, Hydra overrides and URIs for messages."""

import re
import shlex
from collections.abc import Iterable


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` followed by `noun`, or by its `plural` (regular by default)."""
    plural = plural or noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def format_list(items: Iterable[str], max_items: int | None = None) -> str:
    """Join `items` as "a, b and c"; beyond `max_items` items, end with "N more"."""
    parts = list(items)
    if max_items is not None and len(parts) > max_items + 1:
        parts = [*parts[:max_items], f"{len(parts) - max_items:,} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


_UNQUOTED_VALUE = re.compile(r"[A-Za-z_/][A-Za-z0-9_./-]*")
_KEYWORDS = {"true", "false", "null", "inf", "nan"}


def format_override(key: str, value: object) -> str:
    """Return `key=value` quoted for Hydra and the shell. `value` is a scalar or a sequence."""
    return shlex.quote(f"{key}={_format_hydra_value(value)}")


def _format_hydra_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_hydra_value, value))}]"
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    text = str(value)
    if _UNQUOTED_VALUE.fullmatch(text) and text.lower() not in _KEYWORDS:
        return text
    # A backslash escapes only before an interpolation or a quote; there it has to be doubled.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + match[2].replace('"', '\\"'), text)
    return f'"{text}"'


# Match up to the last @, since passwords may contain an unescaped @ or /.
_USER_INFO = re.compile(r"(?<=://)(?!/)\S*@")
_QUERY = re.compile(r"(://[^\s?/][^\s?]*)\?[^\s'\"]*")


def redact_credentials(text: str) -> str:
    """Return `text` without the user, password and query of any URI in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))
