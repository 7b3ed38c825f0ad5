"""Migrate the manifests of earlier formats in memory. The stored files are never changed."""

from typing import Any

import msgspec

from harness.config.schema import SweepConfig
from harness.records import N_ESTIMATORS, SHARED_AXES

type _Json = dict[str, Any]


def migrate_manifest(manifest: _Json) -> _Json:
    """Return the decoded `manifest` of any released format in the current structure."""
    for migrate in (_migrate_format_1, _migrate_format_2)[manifest["format_version"] - 1 :]:
        manifest = migrate(manifest)
    return manifest


def _migrate_format_1(manifest: _Json) -> _Json:
    """A configuration had only the shared axes, and all algorithms took the config's values."""
    config, recipes = manifest["config"], manifest["recipes"]
    for recipe in recipes:
        values = {axis: recipe.pop(axis) for axis in SHARED_AXES}
        recipe["setting"] = {axis: value for axis, value in values.items() if value is not None}
    for record in manifest["algorithms"].values():
        axes = (axis for axis in (*SHARED_AXES, N_ESTIMATORS) if axis not in record["not_applied"])
        record["axes"] = {axis: config[axis] for axis in axes}
    cell_rows = sum(
        len(manifest["datasets"][recipe["dataset"]]["splits"])
        * (len(config[N_ESTIMATORS]) if recipe["size_param"] else 1)
        for recipe in recipes
    )
    return manifest | {"cell_rows": cell_rows}


def _migrate_format_2(manifest: _Json) -> _Json:
    """Preparation was described by untyped sentences, and AdaBoost's tuning rules were code."""
    for record in manifest["datasets"].values():
        decisions = record.get("decisions", [])
        events = [(_classify_note(note, decisions), note) for note in record["notes"]]
        events += [("warning", warning) for warning in record["warnings"]]
        record["events"] = [{"kind": kind, "message": message} for kind, message in events]
    for spec in manifest["config"]["algorithms"].values():
        if "adaboost" in (spec.get("adapter") or ""):
            spec |= {"min_trial_trees": 50, "defaults_margin": 2}
    for recipe in manifest["recipes"]:
        if recipe["estimator"] == "algorithms.GradientBoostingClassifier":
            recipe["params"]["max_step"] = None  # steps had no limit
    # Later keys get the schema's defaults, which mean what their absence did.
    sweep_config = msgspec.convert(manifest["config"] | {"output": "."}, SweepConfig)
    config = msgspec.json.decode(msgspec.json.encode(sweep_config))
    del config["output"]
    return manifest | {"config": config}


def _classify_note(note: str, decisions: list[str]) -> str:
    if note in decisions:
        return "user_decision"
    return "dropped_columns" if note.startswith("Left out") else "note"
