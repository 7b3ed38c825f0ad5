"""`export DIR`: log the recommended model, fitted on all rows, as an MLflow model."""

import re
from argparse import Namespace
from contextlib import closing
from math import isfinite

from harness.analysis.cells import gather_cells
from harness.analysis.selection import summarize_results
from harness.cli.keys import parse_command_keys, resolve_destination
from harness.errors import InputError
from harness.inference.model_store import ModelStore
from harness.inference.predictor import OutputOptions
from harness.inference.selection import (
    ModelSpec,
    list_selection_keys,
    resolve_datasets,
    resolve_model,
)
from harness.storage.manifest import is_same_model, list_path_keys
from harness.storage.results import SweepResults, read_results
from harness.terminal import Terminal
from harness.tracking.process import TrackingProcess


def run(arguments: Namespace) -> int:
    """Export a model for each dataset that `arguments` select, and return the exit status."""
    results, terminal = read_results(arguments.directories[0]), Terminal()
    manifest = results.manifest
    own_keys = [
        "register",
        "tracking.uri",
        "tracking.artifact_root",
        "output",
        *list_path_keys(manifest),
    ]
    keys = parse_command_keys(arguments, [*list_selection_keys(results), *own_keys])
    registered_name = _validate_name(keys["register"]) if "register" in keys else None
    if registered_name:  # its versions must be models of one dataset
        specs = [resolve_model(results, keys)]
    else:
        names = resolve_datasets(results, keys)
        specs = [resolve_model(results, keys | {"dataset": name}) for name in names]
    destination = resolve_destination(results.directory, manifest, keys)
    store = ModelStore.from_keys(results, keys, terminal.print_line)
    models = [store.load_or_refit(spec) for spec in specs]  # so that a failure logs nothing
    with closing(TrackingProcess(destination)) as tracking:
        for spec, model in zip(specs, models, strict=True):
            params, scores = spec.to_params(), _collect_scores(results, spec)
            uri, location = tracking.call(
                "models.log_model", manifest, model.saved, params, scores, registered_name
            )
            record, predictor = manifest.datasets[spec.dataset], model.predictor
            terminal.print_line(f"Refitted on all {record.n_rows:,} rows: {spec}", "bold")
            for sentence in predictor.describe_output(OutputOptions()):
                terminal.print_line(f"  {sentence}")
            for warning in record.warnings:
                terminal.warn(f"  {warning}")
            terminal.print_line(f"  {'Registered' if registered_name else 'Logged'} as {uri}")
            terminal.print_line(f"  model = mlflow.pyfunc.load_model({location!r})")
    return 0


def _validate_name(value: object) -> str:
    name = str(value) if type(value) in (str, int) else ""
    if not re.fullmatch(r"\w[\w .-]{0,254}", name):
        raise InputError(
            f"register must be a name of letters, digits, spaces and _ . -; got {value!r}."
        )
    return name


def _collect_scores(results: SweepResults, spec: ModelSpec) -> dict[str, float]:
    """Return the model's cross-validated scores under their names in MLflow."""
    metric = results.manifest.datasets[spec.dataset].metric
    if spec.leaderboard_name:
        summary = summarize_results(results).set_index(["dataset", "algorithm"])
        row = summary.loc[spec.dataset, spec.leaderboard_name]
        columns = {"score": "test_{}", "ci_low": "test_{}_low", "ci_high": "test_{}_high"}
        columns |= {f"expected{end}": f"expected_{{}}{end}" for end in ("", "_low", "_high")}
        scores = {name.format(metric): row[column] for column, name in columns.items()}
    else:
        cells = (
            cell
            for cell in gather_cells(results)[spec.dataset]
            if is_same_model(cell.members, spec.members)
        )
        scores = {f"test_{metric}": cell.mean.test for cell in cells}
    return {name: float(score) for name, score in scores.items() if isfinite(score)}
