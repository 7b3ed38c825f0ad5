"""Generate Python code that builds a cell's model, and predicts as `predict` does."""

from collections.abc import Mapping, Sequence
from math import isfinite
from textwrap import indent
from typing import Any

from msgspec import structs

from harness.analysis.cells import Cell
from harness.models.adapters.registry import ADAPTERS
from harness.models.estimator_spec import Params, map_estimators
from harness.records import BASIC_KINDS, HyperparameterConfig
from harness.storage.manifest import EstimatorRecord, Manifest, SelectedModel, is_same_model

_LINE_LENGTH = 88
_PARSING_KEYS = ("missing", "not_missing", "numbers", "decimal", "date_order", "totals", "classes")


def generate_estimator_code(manifest: Manifest, dataset: str, cell: Cell) -> str | None:
    """Return code that assigns the unfitted model of `cell` on `dataset` to `model`.

    Returns:
        The code, or None if `manifest` has no record of the cell's estimator.
    """
    members = cell.members
    found = [find_estimator_record(manifest, dataset, m.to_hyperparameters()) for m in members]
    records = [record for record in found if record]
    if len(records) < len(members):
        return None
    imports: set[str] = set()
    calls = []
    for member, record in zip(members, records, strict=True):
        size = {record.size_param: member.n_estimators} if record.size_param else {}
        calls.append(_format_call(record.estimator, size | record.params | size, imports))
    if len(members) == 1:
        lines = [f"model = {calls[0]}"]
    else:
        pairs = (f"({m.weight!r}, {call})," for m, call in zip(members, calls, strict=True))
        lines = ["# The ensemble's weights and estimators.", "model = ["]
        lines += [*(indent(pair, "    ") for pair in pairs), "]"]
    transform = _get_training_arguments(manifest, records)
    transform |= _get_decision_arguments(manifest, records, members)
    # scikit-learn's bundled datasets are complete numeric matrices, which need no preparation.
    loader = manifest.config["datasets"][dataset]["loader"] or ""
    if transform or len(members) > 1 or not loader.startswith("sklearn.datasets."):
        imports.add("from harness import Prepared")
        lines += _format_wrapper(manifest, records, transform, cell.algorithm)
    return "\n".join([*sorted(imports), "", *lines])


def find_estimator_record(
    manifest: Manifest, dataset: str, hyperparameters: HyperparameterConfig
) -> EstimatorRecord | None:
    """Return the record of `hyperparameters` on `dataset`, with `params` that can be fitted."""
    for record in manifest.recipes:
        if (record.dataset, record.to_hyperparameters()) == (dataset, hyperparameters):
            root = {"estimator": record.estimator, "params": record.params}
            return structs.replace(record, params=map_estimators(root, _restore_keys)["params"])
    return None


def _restore_keys(estimator: str, params: Params) -> Params:
    """Convert the class indexes in class weights, which JSON stores as text, back to integers."""
    for name in ("class_weight", "class_weights"):
        if isinstance(weights := params.get(name), Mapping):
            weights = {int(k) if str(k).isdecimal() else k: value for k, value in weights.items()}
            params = params | {name: weights}
    return {"estimator": estimator, "params": params}


def _get_member_values(values: list[Any], default: object) -> Any:
    """Return an argument that has a value for each member; None if all have the `default`."""
    if all(value == default for value in values):
        return None
    return values[0] if len(values) == 1 else values


def _get_training_arguments(manifest: Manifest, records: list[EstimatorRecord]) -> Params:
    """Return the arguments of `Prepared` that change the features, weights or target."""
    dataset = manifest.datasets[records[0].dataset]
    options = dataset.target_options
    weight = manifest.config["datasets"][records[0].dataset].get("weight")
    arguments: Params = {
        "generate": dataset.feature_plan.kinds,
        "exclude": dataset.feature_plan.excluded,
        "weight": None if weight is None else str(weight),
        "normalize_weights": weight is not None and options.normalize_weights,
        "log_target": options.log_target,
        "log_correction": options.log_correction != 1 and options.log_correction,
        "clip_negative": not dataset.classes and options.clip_negative,
        "target_center": _get_member_values([record.target_centre for record in records], 0),
        "target_scale": _get_member_values([record.target_scale for record in records], 1),
    }
    return {name: value for name, value in arguments.items() if value}


def _get_decision_arguments(
    manifest: Manifest, records: list[EstimatorRecord], members: Sequence[SelectedModel]
) -> Params:
    """Return the arguments of `Prepared` that define the decision rule."""
    arguments: Params = {}
    dataset = manifest.datasets[records[0].dataset]
    scoring, selection = dataset.scoring, manifest.selections.get(records[0].dataset)
    if selection and is_same_model(selection.members, members):
        if selection.decision_rule.temperature != 1:
            arguments["temperature"] = selection.decision_rule.temperature
        if selection.decision_rule.threshold is not None:
            arguments["threshold"] = selection.decision_rule.threshold
    elif dataset.classes:  # `predict` selects the rule of any other model when it refits
        adapter = ADAPTERS.get(manifest.config["algorithms"][records[0].algorithm]["adapter"])
        if len(records) == 1 and adapter and adapter().needs_calibration(records[0].params):
            arguments["temperature"] = ...
        if scoring and scoring.selects_threshold:
            arguments["threshold"] = ...
    is_weighted = dataset.target_options.positive is not None and any(
        record.params.get("scale_pos_weight") for record in records
    )
    if scoring and scoring.positive is not None and (is_weighted or "threshold" in arguments):
        arguments["positive"] = dataset.classes[scoring.positive]
    return arguments


def _format_wrapper(
    manifest: Manifest, records: list[EstimatorRecord], transform: Params, algorithm: str
) -> list[str]:
    dataset = manifest.datasets[records[0].dataset]
    source, algorithms = (
        manifest.config["datasets"][records[0].dataset],
        manifest.config["algorithms"],
    )
    verbatim = dataset.verbatim_columns
    if manifest.format_version < 3 and source["path"]:  # the levels were not recorded
        verbatim = dataset.categories
    data = {key: source[key] for key in _PARSING_KEYS if source.get(key)}
    if "numbers" in data:
        data["numbers"] = [name for name in data["numbers"] if name in dataset.features]
    cv = {key: source["cv"][key] for key in ("group", "time")}
    cv = {key: manifest.config["cv"][key] if value is None else value for key, value in cv.items()}
    cv = {key: value for key, value in cv.items() if value is not None}
    if set(dataset.feature_plan.kinds).difference(BASIC_KINDS):
        cv["group_duplicates"] = manifest.config["cv"]["group_duplicates"]
    parsing = {
        "features": dataset.features,
        "categories": dataset.categories,
        "data": data,
        "native_missing": _get_member_values(
            [algorithms[r.algorithm]["native_missing"] for r in records], False
        ),
        "feature_mode": (mode := manifest.config["features"]) != "none" and mode,
        "cv": cv,
        "verbatim": verbatim,
    }
    arguments = {name: value for name, value in parsing.items() if value} | transform
    if manifest.format_version < 3 and data.get("numbers"):
        arguments["parse_bounds"] = False
    lines = ["", "# Prepared parses, encodes and predicts as the sweep does:"]
    if verbatim:
        lines.append("# table = pandas.read_csv(FILE, dtype=str, keep_default_na=False)")
    lines += [f"# model.fit(table, table[{dataset.target!r}])", "model = Prepared(", "    model,"]
    for name, value in arguments.items():
        if value is ...:
            lines.append(f"    {name}=...,  # printed by `predict algorithm={algorithm!r}`")
        else:
            lines.append(f"    {name}={_format_literal(value, set())},")
    return [*lines, ")"]


def _format_call(estimator: str, params: Mapping[str, Any], imports: set[str]) -> str:
    module, _, name = estimator.rpartition(".")
    imports.add(f"from {module} import {name}")
    arguments = [f"{key}={_format_literal(value, imports)}" for key, value in params.items()]
    lines: list[str] = []
    for argument in arguments:
        if lines and len(lines[-1]) + len(argument) < _LINE_LENGTH - 8:
            lines[-1] += f" {argument},"
        else:
            lines.append(f"{argument},")
    if len(lines) <= 1 and len(name) + len("".join(lines)) < _LINE_LENGTH - 10:
        return f"{name}({', '.join(arguments)})"
    body = indent("\n".join(lines), "    ")
    return f"{name}(\n{body}\n)"


def _format_literal(value: Any, imports: set[str]) -> str:
    if isinstance(value, Mapping):
        if value.keys() == {"estimator", "params"}:
            return _format_call(value["estimator"], value["params"], imports)
        items = (f"{key!r}: {_format_literal(item, imports)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_format_literal(item, imports) for item in value)}]"
    if isinstance(value, float) and not isfinite(value):
        return f"float('{value}')"
    return repr(value)
