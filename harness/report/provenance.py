"""Describe how two sweeps differ in data, config, versions and hardware."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from harness.config.schema import RUN_KEYS
from harness.formatting import format_count, format_list
from harness.records import Machine
from harness.storage.manifest import DatasetRecord, Manifest

# Config keys that only affect the wording of the report.
_DISPLAY_KEY = re.compile(r"algorithms\.[^.]+\.(notes(\..+)?|space\..+\.default)")


def describe_provenance_changes(a: Manifest, b: Manifest) -> list[str]:
    """Return one sentence for each change from manifest `a` to manifest `b`."""
    sentences = [
        f"{label} {change}."
        for label, old, new in [
            ("Datasets", list(a.datasets), list(b.datasets)),
            ("Algorithms", list(a.algorithms), list(b.algorithms)),
        ]
        for change in _describe_membership_changes(old, new)
    ]
    for name, record in a.datasets.items():
        if name in b.datasets and record.fingerprint != b.datasets[name].fingerprint:
            sentences.append(_describe_data_change(name, record, b.datasets[name]))
    sentences += _describe_config_changes(a, b)
    sentences += _describe_version_changes(a.versions, b.versions)
    old, new = (sorted({describe_machine(m) for m in side.hardware.values()}) for side in (a, b))
    if old and new and old != new:
        sentences.append(f"The hardware changed from {' + '.join(old)} to {' + '.join(new)}.")
    return sentences


def describe_machine(machine: Machine) -> str:
    """Return the CPU, core count and operating system of `machine`."""
    return f"{machine.cpu}, {format_count(machine.cores, 'core')}, {machine.system}"


def _describe_version_changes(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for package, version in old.items():
        if new.get(package, version) == version:
            continue
        if package.endswith(" code"):  # the version is a digest of source files
            yield f"The {package} changed."
        else:
            yield f"{package} changed from version {version} to {new[package]}."


def _describe_membership_changes(
    old: Collection[str], new: Collection[str], max_items: int | None = None
) -> Iterator[str]:
    for verb, present, absent in ("removed", old, set(new)), ("added", new, set(old)):
        if names := [name for name in present if name not in absent]:
            yield f"{verb}: {format_list(names, max_items)}"


def _describe_data_change(name: str, a: DatasetRecord, b: DatasetRecord) -> str:
    fields = {
        "rows": (f"{a.n_rows:,}", f"{b.n_rows:,}"),
        "target": (a.target, b.target),
        "task": (a.task, b.task),
        "classes": (len(a.classes), len(b.classes)),
    }
    changes = [f"{field} from {old} to {new}" for field, (old, new) in fields.items() if old != new]
    changes += [
        f"columns {change}"
        for change in _describe_membership_changes(a.features, b.features, max_items=5)
    ]
    description = "; ".join(changes) or "the same shape, but different values or row order"
    return f"The data of {name} changed: {description}."


def _describe_config_changes(a: Manifest, b: Manifest) -> Iterator[str]:
    old, new = _flatten_comparable_config(a, b), _flatten_comparable_config(b, a)
    for key in old | new:
        if old.get(key) != new.get(key) and not _DISPLAY_KEY.fullmatch(key):
            before, after = old.get(key, "unset"), new.get(key, "unset")
            yield f"The config key {key} changed from {before} to {after}."


def _flatten_comparable_config(manifest: Manifest, other: Manifest) -> dict[str, str]:
    """Flatten the config, without `RUN_KEYS` and the datasets and algorithms that `other` lacks."""
    config = manifest.config | dict.fromkeys(RUN_KEYS)
    for group in "datasets", "algorithms":
        common = getattr(manifest, group).keys() & getattr(other, group).keys()
        members = manifest.config.get(group, {})
        config[group] = {name: spec for name, spec in members.items() if name in common}
    return dict(_flatten_mapping(config))


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False, default=str)
