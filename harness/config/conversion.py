"""Convert config values with msgspec, raising errors that name the key and a close match."""

from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec import inspect

from harness.errors import InputError, build_unknown_name_error, format_suggestion

_TYPE_NAMES: dict[type, str] = {
    inspect.IntType: "an integer",
    inspect.FloatType: "a number",
    inspect.StrType: "a string",
    inspect.BoolType: "true or false",
    inspect.NoneType: "null",
    inspect.VarTupleType: "a list",
}
_CONSTRAINT_FORMATS = {
    "gt": "above {:,}",
    "ge": "at least {:,}",
    "lt": "below {:,}",
    "le": "at most {:,}",
    "min_length": "of length {} or more",
    "max_length": "of length {} or less",
}


def convert_config[T](value: Any, struct: type[T], key: str = "") -> T:
    """Convert `value` to the type `struct`. A scalar becomes a tuple where one is expected.

    Raises:
        InputError: If `value` is invalid. The message names it by the dotted `key`.
    """
    return _convert_value(value, struct, key)


def is_canonical_number(text: str) -> bool:
    """Return True if `text` survives a round trip through int or float."""
    try:
        return text in (str(float(text)), str(int(float(text))))
    except ValueError, OverflowError:
        return False


def _convert_value(value: Any, hint: Any, key: str) -> Any:
    base_type = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    if isinstance(value, dict) and get_origin(base_type) is UnionType:  # an optional section
        hint = base_type = get_args(base_type)[0]
    if (
        isinstance(value, dict)
        and isinstance(base_type, type)
        and issubclass(base_type, msgspec.Struct)
    ):
        return _convert_struct(value, base_type, f"{key}." if key else "")
    if isinstance(value, dict) and get_origin(base_type) is dict:
        name_hint, item_hint = get_args(base_type)
        value = {
            _convert_value(name, name_hint, f"A key of {key}"): _convert_value(
                item, item_hint, f"{key}.{name}"
            )
            for name, item in value.items()
        }
    elif get_origin(base_type) is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        value = [_convert_value(item, get_args(base_type)[0], key) for item in items]
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, hint)
    if type(value) in (int, float):  # Hydra reads a name such as 2024 as a number.
        with suppress(msgspec.ValidationError):
            return msgspec.convert(str(value), hint)
    if isinstance(value, float) and value.is_integer():  # such as 1e3
        with suppress(msgspec.ValidationError):
            return msgspec.convert(int(value), hint)
    raise _build_type_error(value, inspect.type_info(hint), key)


def _convert_struct(
    values: dict[str, Any], struct: type[msgspec.Struct], prefix: str
) -> msgspec.Struct:
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    for name in values:
        if name not in fields:
            # `data` and `sweep` are valid keys for users, but have been resolved by now.
            choices = fields if prefix else [*fields, "data", "sweep"]
            raise build_unknown_name_error(
                "key", f"{prefix}{name}", (prefix + choice for choice in choices)
            )
    for name, field in fields.items():
        if field.required and name not in values:
            raise InputError(f"The key {prefix}{name} is missing.")
    return struct(
        **{k: _convert_value(item, fields[k].type, prefix + k) for k, item in values.items()}
    )


def _build_type_error(value: Any, type_info: inspect.Type, key: str) -> InputError:
    if value in ([], {}) and isinstance(type_info, inspect.VarTupleType | inspect.DictType):
        return InputError(f"{key} must not be empty.")
    members = type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,)
    choices = [str(c) for k in members if isinstance(k, inspect.LiteralType) for c in k.values]
    suggestion = format_suggestion(str(value), choices)
    return InputError(
        f"{key} must be {' or '.join(map(_describe_type, members))}, not {value!r}.{suggestion}"
    )


def _describe_type(type_info: inspect.Type) -> str:
    if isinstance(type_info, inspect.LiteralType):
        return " or ".join(map(repr, type_info.values))
    bounds = [
        phrase.format(int(bound) if bound == int(bound) else bound)
        for name, phrase in _CONSTRAINT_FORMATS.items()
        if (bound := getattr(type_info, name, None)) is not None
    ]
    type_name = _TYPE_NAMES.get(type(type_info), "a mapping")
    return f"{type_name} ({' and '.join(bounds)})" if bounds else type_name
