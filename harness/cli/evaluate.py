"""`evaluate DIR [DIR ...] FILE`: score the sweeps' saved models on labelled rows."""

from argparse import Namespace
from contextlib import ExitStack, closing
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from harness.analysis.segments import get_metric
from harness.analysis.statistics import Estimate
from harness.cli.keys import parse_command_keys, pop_path_key, resolve_destination
from harness.config.catalog import expand_home_directory
from harness.data.new_rows import FILE_KEYS, require_file
from harness.errors import InputError
from harness.formatting import format_count
from harness.inference.batch import check_output_path, open_output
from harness.inference.evaluation import EvaluatedModel, Evaluation, evaluate_models
from harness.inference.model_store import ModelStore
from harness.inference.selection import list_selection_keys, resolve_model
from harness.report.formats import MISSING, ScoreFormat
from harness.storage.manifest import list_path_keys
from harness.storage.results import read_results
from harness.storage.spreadsheet import to_csv
from harness.terminal import Terminal
from harness.tracking.evaluation import log_evaluation
from harness.tracking.process import TrackingProcess

_KEYS = ("to", "by", "threshold", "accept", "output", "tracking.uri", "tracking.artifact_root")


def run(arguments: Namespace) -> int:
    """Evaluate the directories on the file in the parsed `arguments`. Return the exit status."""
    *directories, file = _pop_paths(arguments)
    if file.is_dir():
        raise InputError("Usage: python -m harness evaluate DIR [DIR ...] FILE")
    sweeps = [read_results(directory) for directory in directories]
    input_path, output_path = require_file(file), pop_path_key(arguments, "to")
    data_keys = [f"data.{key}" for key in FILE_KEYS]
    path_keys = [key for results in sweeps for key in list_path_keys(results.manifest)]
    selection_keys = [key for results in sweeps for key in list_selection_keys(results)]
    keys = parse_command_keys(arguments, [*_KEYS, *data_keys, *path_keys, *selection_keys])
    specs = [resolve_model(results, keys) for results in sweeps]
    destinations = [resolve_destination(r.directory, r.manifest, keys) for r in sweeps]
    training_paths = [*map(keys.get, path_keys)]
    for results in sweeps:
        training_paths += [
            source["path"] for source in results.manifest.config["datasets"].values()
        ]
    inputs = {expand_home_directory(str(p)): "a training table" for p in training_paths if p}
    check_output_path(output_path, inputs | {input_path: "the input file"})

    terminal = Terminal()
    with ExitStack() as stack:
        processes = {
            destination: stack.enter_context(closing(TrackingProcess(destination)))
            for destination in dict.fromkeys(destinations)
        }
        models = []
        for results, spec in zip(sweeps, specs, strict=True):
            loaded = ModelStore.from_keys(results, keys, terminal.print_line).load_or_refit(spec)
            if training_path := loaded.saved.training_path:
                check_output_path(output_path, {Path(training_path): "a training table"})
            models.append(EvaluatedModel(results, spec, loaded))
        evaluation = evaluate_models(
            models,
            input_path,
            by=keys.get("by"),
            threshold=keys.get("threshold"),
            accept=keys.get("accept") or (),
            data={key.removeprefix("data."): keys[key] for key in data_keys if key in keys},
        )
        _print_evaluation(evaluation, terminal)
        if output_path:
            with open_output(output_path) as stream:
                stream.write(to_csv(evaluation.table))
            terminal.print_line(f"Scores: {output_path}")
        urls = [
            destination.get_ui_url(log_evaluation(processes[destination], evaluation, index))
            for index, destination in enumerate(destinations)
        ]
    for url in dict.fromkeys(urls):
        terminal.print_line(f"MLflow: {url}")
    return 0


def _pop_paths(arguments: Namespace) -> list[Path]:
    """Return the positional arguments. The parser leaves all but two among the overrides."""
    extra = list(takewhile(lambda t: "=" not in t or Path(t).exists(), arguments.overrides))
    arguments.overrides = arguments.overrides[len(extra) :]
    return [*arguments.directories, *map(Path, extra)]


def _print_evaluation(evaluation: Evaluation, terminal: Terminal) -> None:
    table = evaluation.table
    whole = table[table["column"] == ""]
    row_count = format_count(int(whole["row_count"].iloc[0]), "row")
    terminal.print_line(f"{evaluation.source}: {row_count}, with 95% bootstrap intervals", "bold")
    for name, model in evaluation.models.items():
        terminal.print_line(f"  {name}: {model.spec}")
    for note in evaluation.notes:
        terminal.print_line(f"  {note}")
    _print_scores(evaluation, whole, {"metric": "metric"}, terminal)
    for column, rows in table[table["column"] != ""].groupby("column", sort=False):
        headings = {"value": str(column), "metric": "metric", "row_count": "rows"}
        _print_scores(evaluation, rows, headings, terminal)
    terminal.print_line()
    for sentence in _describe_differences(evaluation, whole):
        terminal.print_line(sentence, "bold")
    for warning in evaluation.warnings:
        terminal.warn(warning)


def _print_scores(
    evaluation: Evaluation, rows: pd.DataFrame, headings: dict[str, str], terminal: Terminal
) -> None:
    """Print a line for each combination of the `headings` columns, and a column per sweep."""
    sweeps, lines = list(rows["sweep"].unique()), []
    for _, group in rows.groupby(list(headings), sort=False):
        first = group.iloc[0]
        metric = get_metric(evaluation.scoring, first["metric"])
        score_format = ScoreFormat.from_typical_score(first["score"], metric)
        cells = {
            row["sweep"]: score_format.format_estimate(_to_estimate(row))
            for row in group.to_dict("records")
        }
        labels = [metric.label if key == "metric" else str(first[key]) for key in headings]
        lines.append([*labels, *(cells.get(sweep, MISSING) for sweep in sweeps)])
    terminal.print_line()
    terminal.print_table([*headings.values(), *sweeps], lines, min(len(headings), 2))


def _describe_differences(evaluation: Evaluation, whole: pd.DataFrame) -> list[str]:
    """Return a sentence on each later model against the first, by the first one's metric."""
    first, *others = evaluation.models
    metric, sentences = evaluation.scoring.metric, []
    rows = whole[whole["metric"] == metric.name].set_index("sweep").to_dict("index")
    for other in others:
        difference = _to_estimate(rows[f"{other} - {first}"])
        if difference.low > 0 or difference.high < 0:
            direction = "better" if (difference.mean > 0) == metric.higher_is_better else "worse"
            sentences.append(
                f"{other} is significantly {direction} than {first} in {metric.label}."
            )
        else:
            sentences.append(f"No significant difference in {metric.label}: {other} and {first}.")
    return sentences


def _to_estimate(row: dict[Any, Any]) -> Estimate:
    return Estimate(row["score"], row["score_low"], row["score_high"])
