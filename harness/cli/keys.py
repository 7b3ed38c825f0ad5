"""Parse the KEY=VALUE arguments of the commands other than a sweep."""

import os
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config.catalog import expand_home_directory
from harness.errors import InputError, build_unknown_name_error
from harness.formatting import redact_credentials
from harness.storage.manifest import Manifest
from harness.tracking.destination import Destination

if TYPE_CHECKING:
    from harness.benchmark.results import BenchmarkManifest

_FIGURE_FORMATS = ("svg", "pdf")


def parse_command_keys(arguments: Namespace, allowed: Collection[str] = ()) -> dict[str, Any]:
    """Return the values of `arguments.overrides` by dotted key.

    Raises:
        InputError: If an override is malformed, or its key is not in `allowed`.
    """
    if not arguments.overrides:
        return {}
    if not allowed:
        raise InputError(f"`{arguments.command}` does not take {arguments.overrides[0]!r}.")
    from harness.config.composition import parse_overrides

    values = parse_overrides(arguments.overrides)
    for key in values:
        if key not in allowed:
            raise build_unknown_name_error(f"key for `{arguments.command}`:", key, allowed)
    if "output" in values:
        values["output"] = expand_home_directory(str(values["output"]))
    return values


def parse_figure_format(arguments: Namespace) -> str:
    """Return the value of `figures`, the only key of `report`, or raise InputError."""
    figure_format = str(parse_command_keys(arguments, ["figures"]).get("figures", "svg"))
    if figure_format not in _FIGURE_FORMATS:
        raise build_unknown_name_error("format for `figures`:", figure_format, _FIGURE_FORMATS)
    return figure_format


def pop_path_key(arguments: Namespace, key: str) -> Path | None:
    """Remove `key` from `arguments.overrides`, and return its value as a path, or None.

    The value bypasses Hydra's grammar, which rejects many valid paths.
    """
    matches = [override for override in arguments.overrides if override.startswith(f"{key}=")]
    arguments.overrides = [override for override in arguments.overrides if override not in matches]
    return expand_home_directory(matches[-1].partition("=")[2].strip("'\"")) if matches else None


def resolve_tracking_uri(keys: dict[str, Any], recorded: str | None = None) -> str | None:
    """Return `tracking.uri` from `keys` even if null, else MLFLOW_TRACKING_URI, else `recorded`."""
    uri = keys.get("tracking.uri", os.environ.get("MLFLOW_TRACKING_URI") or recorded)
    return None if uri is None else str(uri)


def resolve_destination(
    directory: Path, manifest: Manifest | BenchmarkManifest, keys: dict[str, Any]
) -> Destination:
    """Return the MLflow store for the sweep in `directory`; `keys` override its `manifest`."""
    recorded = manifest.config["tracking"]
    uri = resolve_tracking_uri(keys, recorded["uri"])
    # The recorded artifact root belongs to the recorded database.
    is_recorded = uri is not None and redact_credentials(uri) == recorded["uri"]
    root = keys.get(
        "tracking.artifact_root", recorded.get("artifact_root") if is_recorded else None
    )
    output = str(keys.get("output", directory.resolve().parent))
    return Destination.from_config(output, uri, str(root) if root else None)
