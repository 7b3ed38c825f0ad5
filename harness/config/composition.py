"""Compose a config dictionary from overrides. This is the only module that imports Hydra."""

import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from msgspec import inspect, structs
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from harness.config.catalog import GROUPS, PACKAGED_CONF, list_config_files
from harness.config.conversion import is_canonical_number
from harness.config.schema import DataSpec, RowSpec
from harness.config.suite import expand_suite
from harness.config.validation import set_dotted_key
from harness.errors import InputError, build_unknown_name_error
from harness.formatting import format_list, format_override

# The groups that take a list, and the keys that give the source of an entry.
_SOURCE_KEYS = {
    "algorithms": ("adapter", "classifier", "regressor"),
    "datasets": ("path", "openml", "loader"),
}
_GROUP_NOUNS = {
    "sweep": "sweep",
    "algorithms": "algorithm",
    "datasets": "dataset",
    "executor": "executor",
}


class _UserConfigSource(FileConfigSource):
    """The user's config directory, excluding config.yaml, which belongs to another program."""

    def is_config(self, config_path: str) -> bool:
        return config_path != "config" and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = super().load_config(config_path)
        path = Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")
        values = OmegaConf.to_container(file.config)
        if config_path.startswith("sweep/"):
            # A preset's keys are top-level, with or without an @package header.
            file.header["package"] = file.header.get("package") or "_global_"
        if file.header.get("package") == "_global_" and "hydra" in file.config:
            raise _build_hydra_section_error(path, cast(dict[str, Any], values)["hydra"])
        for key, text in _find_numeric_names(values, yaml.load(path.read_bytes(), yaml.BaseLoader)):
            OmegaConf.update(file.config, key, text)
        return file


def _build_hydra_section_error(path: Path, section: Any) -> InputError:
    params = OmegaConf.select(OmegaConf.create({"hydra": section}), "hydra.sweeper.params")
    if not params:
        return InputError(f"The hydra section of {path} has no effect here. Remove it.")
    lines = " ".join(shlex.quote(f"{key}={value}") for key, value in params.items())
    return InputError(
        f"hydra.sweeper.params in {path} has no effect here. Remove its hydra section, and add "
        f"-m {lines} to the command. For learning_rate and n_estimators, a list in the preset "
        "is faster."
    )


def expand_multirun(overrides: Sequence[str], config_dir: Path | None = None) -> list[list[str]]:
    """Return a list of overrides for each combination of the swept values in `overrides`.

    `config_dir` adds the user's config files to those that glob() matches.
    """
    parsed = [_expand_glob(_parse_override(line), config_dir) for line in overrides]
    return [list(job) for job in BasicSweeper.split_arguments(parsed, None)[0]]


def _expand_glob(item: Override, config_dir: Path | None) -> Override:
    """Replace a glob() value by the names of the config files that it matches."""
    if not isinstance(pattern := item.value(), Glob):
        return item
    key, kind = item.key_or_group, _GROUP_NOUNS[item.key_or_group]
    known = list(list_config_files(key, config_dir))
    if not (names := pattern.filter(known)):
        raise InputError(
            f"No {kind} matches {item.input_line}. The choices are {format_list(known)}."
        )
    values = shlex.split(format_override(key, names))[0].partition("=")[2][1:-1]
    return _parse_override(f"{item.get_key_element()}={values}")


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the values of `overrides` by dotted key, without composing a config."""
    return {item.key_or_group: item.value() for item in map(_parse_single_override, overrides)}


def compose_config(overrides: Sequence[str], config_dir: Path | None = None) -> dict[str, Any]:
    """Apply Hydra `overrides` to the default config.

    Args:
        overrides: Command-line arguments, each with a single value.
        config_dir: A directory with the user's config groups.

    Returns:
        The resolved values, to be validated by `build_sweep_config`.

    Raises:
        InputError: If an override, a config file or the suite is invalid.
    """
    return _resolve_entries(_compose_values(overrides, config_dir), config_dir)


def _compose_values(
    overrides: Sequence[str], config_dir: Path | None, has_suite: bool = False
) -> dict[str, Any]:
    items = list(map(_parse_single_override, overrides))
    has_suite |= any(item.key_or_group == "suite" and item.value() is not None for item in items)
    lines = ["datasets=[]"] if has_suite else []
    for item in items:
        if has_suite and item.key_or_group == "datasets":
            raise InputError("Give either suite or datasets, not both.")
        line = _format_hydra_override(item, config_dir)
        if line.startswith("++") and isinstance(item.value(), list):
            lines.append(f"++{item.key_or_group}=null")  # Hydra cannot replace a mapping by a list
        lines.append(line)
    # `hydra.initialize` sets global state, which would conflict with a caller's Hydra app.
    version.setbase("1.3")
    if not OmegaConf.has_resolver("now"):  # Hydra adds it only when it runs an application
        OmegaConf.register_new_resolver("now", lambda pattern: datetime.now().strftime(pattern))
    loader = ConfigLoaderImpl(create_config_search_path(f"file://{PACKAGED_CONF}"))
    if config_dir:
        user_source = _UserConfigSource("command-line", f"file://{config_dir.resolve()}")
        loader.repository.sources.insert(0, user_source)
    try:
        config = loader.load_configuration("config", lines, RunMode.RUN)
        preset = config.hydra.runtime.choices.get("sweep")
        with open_dict(config):
            del config["hydra"]
        values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise _build_composition_error(error, config_dir) from error
    return {**values, "name": values.get("name") or preset or "default"}


def compose_keywords(keywords: dict[str, Any], config_dir: Path | None) -> dict[str, Any]:
    """Like `compose_config`, but from Python values by dotted key in `keywords`."""
    choices = {key: keywords[key] for key in GROUPS if keywords.get(key) is not None}
    # A dictionary under a group's key overrides values, and selects no file.
    choices = {key: value for key, value in choices.items() if not isinstance(value, dict)}
    lines = [shlex.split(format_override(key, value))[0] for key, value in choices.items()]
    values = _compose_values(lines, config_dir, keywords.get("suite") is not None)
    for key, value in keywords.items():
        if key not in GROUPS or isinstance(value, dict):
            set_dotted_key(values, key, value)
    return _resolve_entries(values, config_dir)


def _resolve_entries(values: dict[str, Any], config_dir: Path | None) -> dict[str, Any]:
    if values.get("suite") is not None:
        values["datasets"] = expand_suite(values)
    _check_selected_entries(values, config_dir)
    return values


def _parse_override(line: str) -> Override:
    try:
        item = OverridesParser.create().parse_overrides([_quote_numeric_names(line)])[0]
    except (OverrideParseException, HydraException) as error:
        key, equals, value = line.partition("=")
        if not equals:
            raise InputError(f"Expected KEY=VALUE, not {line!r}.") from error
        if "://" in value:  # do not echo it: it may contain a password
            raise InputError(f"""The value of {key} needs quotes: '{key}="..."'""") from error
        intended = value[1:-1].split(",") if value[:1] + value[-1:] == "[]" else value
        raise InputError(
            f"The value of {key} needs quotes: {format_override(key, intended)}"
        ) from error
    key = item.key_or_group
    if item.is_interval_sweep():
        raise InputError(
            f"{line} is not supported; use a list or range(), as in -m {key}=1,2,3 or "
            f"-m '{key}=range(1,4)'."
        )
    if isinstance(item.value(), Glob) and key not in GROUPS:
        raise InputError(
            f"glob() selects config files, so it applies to {format_list(GROUPS)}, not {key}."
        )
    return item


def _parse_single_override(line: str) -> Override:
    item = _parse_override(line)
    if not item.is_sweep_override():
        return item
    key, _, value = line.partition("=")
    advice = "add -m for one sweep each"
    if isinstance(item.value(), Glob):
        raise InputError(f"{key} has several values: {advice}")
    if item.is_range_sweep():
        value = ",".join(item.sweep_string_iterator())
    if "://" in value:
        value = "..."  # it may contain a password
    if item.key_or_group not in GROUPS:
        advice += f", or quote it if it is one value: {format_override(key, value)}"
    if item.key_or_group != "sweep":
        advice = f"write {key}=[{value}] for a list, {advice}"
    raise InputError(f"{key} has several values: {advice}")


def _list_option_names(item: Override) -> list[str]:
    value = item.value()
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def _format_hydra_override(item: Override, config_dir: Path | None) -> str:
    key = item.key_or_group
    if item.is_hydra_override():
        raise InputError(f"{key} has no effect here: see output, workers and executor in --help.")
    if item.is_delete():
        return str(item.input_line)
    value = str(item.input_line).partition("=")[2]
    if key not in GROUPS:
        # Any key may be added; validation rejects unknown keys, with or without a +.
        return f"++{key}={value}"
    known = list_config_files(key, config_dir)
    for name in _list_option_names(item):
        if name not in known:
            raise build_unknown_name_error(_GROUP_NOUNS[key], name, known)
    if key in _SOURCE_KEYS:
        if item.is_add():
            raise InputError(f"Give the whole list, without the +: {key}=[a,b].")
        return f"{key}={value}" if isinstance(item.value(), list) else f"{key}=[{value}]"
    return f"+sweep={value}" if key == "sweep" else f"{key}={value}"


def _check_selected_entries(values: dict[str, Any], config_dir: Path | None) -> None:
    """Reject `algorithms.NAME.KEY` or `datasets.NAME.KEY` for a NAME outside the sweep."""
    for group, sources in _SOURCE_KEYS.items():
        entries = values.get(group)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            if not isinstance(entry, dict) or entry.keys() & sources:
                continue
            known = list_config_files(group, config_dir)
            if name not in known:
                raise build_unknown_name_error(_GROUP_NOUNS[group], str(name), known)
            raise InputError(
                f"{name} is not in this sweep. Add it to {group}=[...], "
                f"and check that its file has one of: {', '.join(sources)}."
            )


def _build_composition_error(error: Exception, config_dir: Path | None) -> InputError:
    missing = getattr(error, "missing_cfg_file", None) or ""
    group, _, name = missing.partition("/")
    if group in GROUPS:
        return build_unknown_name_error(
            _GROUP_NOUNS[group], name, list_config_files(group, config_dir)
        )
    text = " ".join(str(error).partition("\n\n")[0].split())
    return InputError(f"The configuration cannot be read: {text}")


# Quoted text, or else a whole element that Hydra may take for a number or a boolean.
_ELEMENT = re.compile(
    r"""(["'])(?:\\.|(?!\1).)*\1"""
    r"|(?<![^\[,\s])(?P<bare>[-+]?[\d.][\d_.]*(?:e[-+]?[\d_]+)?|true|false)(?=\s*(?:[\],]|$))",
    re.IGNORECASE,
)


def _accepts_string(kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.UnionType):
        return any(map(_accepts_string, kind.types))
    if isinstance(kind, inspect.VarTupleType):
        return _accepts_string(kind.item_type)
    return isinstance(kind, inspect.StrType)


_STRING_KEYS = {"name", "output", "suite", *GROUPS} | {
    field.name
    for spec in (DataSpec, RowSpec)
    for field in structs.fields(spec)
    if _accepts_string(inspect.type_info(field.type))
}


def _is_string_key(key: str) -> bool:
    parts = key.lstrip("+").split(".")
    return parts[-1] in _STRING_KEYS and {"params", "grid", "space"}.isdisjoint(parts[:-1])


def _quote_numeric_names(override: str) -> str:
    """Quote each name in `override` that Hydra would parse as a number and respell, like 010."""
    key, equals, value = override.partition("=")
    if not _is_string_key(key):
        return override

    def quote_element(element: re.Match[str]) -> str:
        is_whole_element = not value[: element.start()].rstrip()[-1:].strip("[,")
        is_name = element["bare"] and is_whole_element and not is_canonical_number(element["bare"])
        return f'"{element[0]}"' if is_name else element[0]

    return key + equals + _ELEMENT.sub(quote_element, value)


def _find_numeric_names(values: Any, raw: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield (dotted key, text) for each name that YAML parsed as a number and respelled.

    `values` is the parsed file, and `raw` is the same file with every scalar as a string.
    """
    if isinstance(values, dict) and isinstance(raw, dict):
        for name in values.keys() & raw.keys():
            yield from _find_numeric_names(values[name], raw[name], f"{key}.{name}".lstrip("."))
    elif isinstance(values, list) and isinstance(raw, list):
        for index, (value, text) in enumerate(zip(values, raw, strict=True)):
            yield from ((f"{key}.{index}", text) for _ in _find_numeric_names(value, text, key))
    elif isinstance(values, int | float) and _is_string_key(key) and not is_canonical_number(raw):
        yield key, raw
