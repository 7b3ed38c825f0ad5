"""Validate a composed config, and build a `SweepConfig` from it."""

import re
from pathlib import Path
from typing import Any

import msgspec
import yaml

from harness.config.catalog import PACKAGED_CONF, expand_home_directory
from harness.config.conversion import convert_config
from harness.config.schema import DataSpec, SweepConfig, sort_axis_values
from harness.errors import InputError
from harness.records import N_ESTIMATORS

FRAME_NAME = "table"


def build_sweep_config(values: dict[str, Any], has_frame: bool = False) -> SweepConfig:
    """Validate `values` and return them as a `SweepConfig`.

    Args:
        values: The result of `compose_config` or `compose_keywords`.
        has_frame: Whether the caller supplies the only dataset as a DataFrame.

    Raises:
        InputError: With a one-line message that names the invalid key.
    """
    values = {"algorithms": {}} | values
    values["datasets"] = _resolve_datasets(values.pop("data", None) or {}, values, has_frame)
    sweep_config = convert_config(values, SweepConfig)
    sweep_config = _validate_search(sweep_config)
    _check_executor(sweep_config)
    if sweep_config.tracking.uri:
        check_tracking_uri(sweep_config.tracking.uri)
    axes = {
        axis: sort_axis_values(values, axis)
        for axis, values in sweep_config.get_shared_axes().items()
    }
    return msgspec.structs.replace(
        sweep_config, **axes, output=str(expand_home_directory(sweep_config.output))
    )


def set_dotted_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in the nested `values`, merging if both sides are dictionaries."""
    head, _, rest = key.partition(".")
    if not rest and not (isinstance(value, dict) and isinstance(values.get(head), dict)):
        values[head] = value
        return
    if not isinstance(values.get(head), dict):
        values[head] = {}
    for inner_key, inner_value in ({rest: value} if rest else value).items():
        set_dotted_key(values[head], inner_key, inner_value)


def _resolve_datasets(data: Any, values: dict[str, Any], has_frame: bool) -> Any:
    """Merge `data` into `datasets`: a source replaces them; other keys adjust the only one."""
    spec = convert_config(data, DataSpec, "data")
    overrides = {key: value for key, value in data.items() if value is not None}
    datasets = values.get("datasets") or {}
    if has_frame:
        if values.get("suite") is not None:
            raise InputError("Give either a DataFrame or `suite`, not both.")
        if spec.path or spec.openml or spec.loader:
            raise InputError("Give either a DataFrame or a source in `data`, not both.")
        return {FRAME_NAME: overrides}
    if spec.path is not None:
        return {Path(spec.path.removesuffix(".gz")).stem or FRAME_NAME: overrides}
    if spec.openml is not None:
        return {f"openml_{spec.openml}": overrides}
    if overrides and len(datasets) != 1:
        key = next(iter(overrides))
        raise InputError(f"data.{key} needs data.path=FILE. For one dataset: datasets.NAME.{key}")
    return {
        name: entry | overrides if isinstance(entry, dict) else entry
        for name, entry in datasets.items()
    }


def _validate_search(sweep_config: SweepConfig) -> SweepConfig:
    """Reject the keys that `search.kind` would ignore, and drop a grid's search spaces."""
    search, algorithms = sweep_config.search, sweep_config.algorithms
    if search.kind == "grid":
        if search.time_limit_s or search.budget_s or search.trials:
            raise InputError(
                "search.time_limit_s, search.budget_s and search.trials need +sweep=tune."
            )
        # Every built-in algorithm has a space, which a grid ignores.
        without_space = {
            name: msgspec.structs.replace(spec, space={}) for name, spec in algorithms.items()
        }
        return msgspec.structs.replace(sweep_config, algorithms=without_space)
    if search.kind == "benchmark" and (
        search.time_limit_s or not (search.budget_s or search.trials)
    ):
        raise InputError(
            "A benchmark gives equal budgets: set search.budget_s or search.trials, and not "
            "search.time_limit_s."
        )
    if search.time_limit_s and not search.wall_clock_limit_s:
        raise InputError(
            "search.time_limit_s is for +sweep=tune without search.budget_s and search.trials, "
            "which give equal budgets instead. Keep one kind of limit."
        )
    defaults = yaml.safe_load((PACKAGED_CONF / "config.yaml").read_bytes()) | {N_ESTIMATORS: "auto"}
    grid_keys = [f"algorithms.{name}.grid" for name, spec in algorithms.items() if spec.grid]
    for axis, values in sweep_config.get_shared_axes().items():
        if defaults[axis] != (list(values) if len(values) > 1 else values[0]):
            grid_keys.append(axis)
    if grid_keys:
        raise InputError(
            f"{grid_keys[0]} belongs to a grid. To constrain tuning, set "
            "algorithms.NAME.space.KEY, algorithms.NAME.params.KEY or max_trees."
        )
    if sweep_config.profile != "defaults":
        raise InputError("Tuning starts from each library's defaults. Set profile=defaults.")
    return sweep_config


def _check_executor(sweep_config: SweepConfig) -> None:
    if sweep_config.executor.kind == "dask" and not sweep_config.executor.address:
        raise InputError("executor=dask needs executor.address=tcp://HOST:PORT.")
    if sweep_config.executor.kind == "local" and sweep_config.executor.address:
        raise InputError("executor.address needs executor=dask.")


_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks")
# A host, with at most a user and password before it that need no escaping.
_AUTHORITY = re.compile(r"[\w+.-]+://([^\s/?#\[\]]*@)?(\[[\da-fA-F:]+\])?[^\s@\[\]]*")


def check_tracking_uri(uri: str) -> None:
    """Raise `InputError` if `uri` is malformed, or names no server or database."""
    scheme = re.split("[:+]", uri)[0]
    if scheme not in _SCHEMES and not _has_store_plugin(scheme):
        raise InputError(
            "The tracking URI must name a server or a database, such as http://HOST:5000 or "
            "sqlite:///FILE. tracking.uri=null means the one in `output`."
        )
    if scheme != "sqlite" and ("@" in uri or "[" in uri) and not _AUTHORITY.fullmatch(uri):
        raise InputError(
            "Invalid tracking URI. In its password, percent-encode spaces and / ? # [ ]."
        )


def _has_store_plugin(scheme: str) -> bool:
    from importlib.metadata import entry_points

    return scheme in entry_points(group="mlflow.tracking_store").names
