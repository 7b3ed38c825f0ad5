"""Format values and overrides for the messages about a table."""

from collections.abc import Sequence

from harness.config.schema import DataSpec
from harness.errors import Overrides
from harness.formatting import format_list, format_override


def quote_value(value: object) -> str:
    """Return the `repr` of `value`, truncated to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[-1]}"


def format_values(values: Sequence[object], max_count: int = 8) -> str:
    """Return `values` as a quoted English list, abbreviated after `max_count` items."""
    return format_list(map(quote_value, values), max_count)


def format_error_line(error: Exception) -> str:
    """Return the message of `error` on one line of at most 300 characters."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def build_append_override(spec: DataSpec, key: str, *items: object) -> Overrides:
    """Return the override that appends `items` to the list `data.<key>` of `spec`."""
    return {f"data.{key}": [*getattr(spec, key), *items]}


def format_overrides(overrides: Overrides) -> str:
    """Return `overrides` as shell-quoted command-line arguments."""
    return " ".join(format_override(key, value) for key, value in overrides.items())


def format_append_override(spec: DataSpec, key: str, *items: object) -> str:
    """Return the argument that appends `items` to the list `data.<key>` of `spec`."""
    return format_overrides(build_append_override(spec, key, *items))
