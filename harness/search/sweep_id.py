"""A sweep's id, which names its directory and tags its runs. It is known before the first fit."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from harness.config.catalog import expand_home_directory
from harness.config.schema import RUN_KEYS, DataSpec, SweepConfig
from harness.errors import InputError
from harness.fingerprint import (
    compute_digest,
    compute_machine_id,
    compute_source_digest,
    describe_environment,
    find_module_paths,
    get_package_version,
)
from harness.records import Machine
from harness.search.plan import SweepPlan
from harness.search.problem import Problem
from harness.storage.manifest import read_manifest

_ID_LENGTH = 10


def compute_sweep_id(plan: SweepPlan, first: Problem, machines: list[Machine]) -> str:
    """Return a digest of everything that determines a sweep's results.

    Args:
        plan: Gives the config, the code and the later datasets' files.
        first: The first dataset, which is already loaded.
        machines: The kinds of hardware that may run its fits.
    """
    config, dataset = plan.sweep_config, first.dataset
    values = {k: v for k, v in msgspec.to_builtins(config).items() if k not in (*RUN_KEYS, "suite")}
    for name, spec in config.datasets.items():  # a file counts by its content, not its path
        values["datasets"][name]["path"] = name != dataset.name and _hash_file(spec)
    table = (dataset.fingerprint, dataset.target, dataset.features, first.data.labels)
    code = compute_source_digest(*(find_module_paths("harness")[0] / p for p in ("data", "search")))
    parts = (
        msgspec.json.encode(values),  # unlike a digest's own encoding, it keeps the key order
        (table, first.split_digests, code, _list_environments(plan, first)),
        sorted(map(compute_machine_id, machines)),
    )
    sweep_id = compute_digest(parts, _ID_LENGTH)
    # Only calling a loader reveals its rows, and other rows must not overwrite a directory.
    while changed := _find_changed_loaders(
        plan, get_sweep_directory(config, sweep_id), dataset.name
    ):
        sweep_id = compute_digest((sweep_id, changed), _ID_LENGTH)
    return sweep_id


def get_sweep_directory(sweep_config: SweepConfig, sweep_id: str) -> Path:
    """Return the results directory of the sweep with this `sweep_config` and `sweep_id`."""
    name = re.sub(r"[^\w-]+", "_", sweep_config.name)[:50]
    return Path(sweep_config.output) / f"{name}-{sweep_id}"


def _hash_file(spec: DataSpec) -> str:
    with suppress(OSError, ValueError):  # loading the dataset reports the cause
        if spec.path and (path := expand_home_directory(spec.path)).is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _list_environments(plan: SweepPlan, first: Problem) -> list[Any]:
    import_paths = {
        algorithm.build_estimator_spec(task, hyperparameters).list_import_paths()
        for algorithm in plan.algorithms.values()
        for task in algorithm.adapter.estimators
        for hyperparameters in algorithm.grid
    }
    if first.scoring.import_paths:
        import_paths.add(first.scoring.import_paths)
    environments: list[Any] = list(map(describe_environment, sorted(import_paths)))
    if plan.sweep_config.search.kind != "grid":
        environments.append(get_package_version("optuna"))
    return environments


def _find_changed_loaders(plan: SweepPlan, directory: Path, loaded_name: str) -> dict[str, str]:
    """Return the fingerprints of the loaders whose rows differ from those stored in `directory`."""
    changed = {}
    with suppress(InputError):  # no sweep is stored there
        for name, record in read_manifest(directory).datasets.items():
            if name != loaded_name and plan.sweep_config.datasets[name].loader:
                fingerprint = ""
                with suppress(InputError):
                    fingerprint = plan.load_dataset(name).fingerprint
                if fingerprint != record.fingerprint:
                    changed[name] = fingerprint
    return changed
