"""Commands that the report prints for the reader to run."""

import shlex
from collections.abc import Mapping
from math import ceil

from harness.config.schema import DEFAULT_TIME_LIMIT_S
from harness.formatting import format_override
from harness.records import N_ESTIMATORS, SHARED_AXES
from harness.report.document import CodeBlock
from harness.storage.manifest import Manifest

_GRID_KEYS = ("sweep", "profile", N_ESTIMATORS, *SHARED_AXES)
_LONGER_SEARCH_FACTOR = 4


def build_sweep_command(manifest: Manifest, overrides: Mapping[str, object]) -> CodeBlock:
    """Return the command that ran the sweep of `manifest`, with `overrides` replacing its keys."""
    if not manifest.arguments:
        keywords = ""
        for key, value in overrides.items():
            name, _, nested_key = key.partition(".")
            keywords += f", {name}={ ({nested_key: value} if nested_key else value)!r}"
        call = f"harness.sweep(frame, target=...{keywords})  # other arguments unchanged"
        return CodeBlock(call, "python")
    words = [shlex.quote(word) for word in manifest.arguments if _parse_key(word) not in overrides]
    words += [format_override(key, value) for key, value in overrides.items()]
    return _build_command(words)


def build_tune_command(manifest: Manifest) -> CodeBlock:
    """Return the command that tunes hyperparameters on the datasets of `manifest`."""
    if not manifest.arguments and "table" in manifest.datasets:
        return CodeBlock("harness.sweep(frame, target=..., sweep='tune')  # no grid", "python")
    keys = {argument: _parse_key(argument) for argument in manifest.arguments}
    words = ["+sweep=tune"]
    for argument, key in keys.items():
        if key not in _GRID_KEYS and ".grid" not in key:
            words.append(shlex.quote(argument))
    if suite := manifest.config.get("suite"):
        if "suite" not in keys.values():
            words.append(format_override("suite", suite))
    elif not any(key.startswith("data") for key in keys.values()):
        # The replaced preset named the datasets.
        datasets = manifest.config["datasets"]
        spec = next(iter(datasets.values()))
        if spec["path"] and len(datasets) == 1:
            for key, value in spec.items():
                if value and key not in ("cv", "params"):
                    words.append(format_override(f"data.{key}", value))
        else:
            words.append(format_override("datasets", list(datasets)))
    return _build_command(words)


def build_longer_search_command(manifest: Manifest) -> CodeBlock:
    """Return the command of the tuning sweep of `manifest`, with its limits multiplied."""
    search = manifest.config["search"]
    limits = {key: search[key] for key in ("budget_s", "trials") if search.get(key)}
    limits = limits or {"time_limit_s": search.get("time_limit_s") or DEFAULT_TIME_LIMIT_S}
    overrides = {f"search.{key}": ceil(_LONGER_SEARCH_FACTOR * n) for key, n in limits.items()}
    return build_sweep_command(manifest, overrides)


def build_predict_command(
    manifest: Manifest, dataset: str, directory: str, *overrides: str
) -> CodeBlock:
    """Return the command that predicts with the model of `dataset` in the results `directory`."""
    words = ["predict", shlex.quote(directory), "NEW.csv", "to=OUT.csv"]
    if len(manifest.datasets) > 1:
        words.append(format_override("dataset", dataset))
    return _build_command([*words, *overrides])


def _build_command(words: list[str]) -> CodeBlock:
    return CodeBlock(" ".join(["python -m harness", *words]), "sh")


def _parse_key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")
