"""`predict DIR FILE`: write FILE's rows with the recommended model's predictions."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from rich import progress
from rich.console import Console

from harness.cli.keys import parse_command_keys, pop_path_key
from harness.config.catalog import expand_home_directory
from harness.data.dataset import Dataset
from harness.data.new_rows import (
    FILE_KEYS,
    build_column_profiles,
    iterate_new_rows,
    require_file,
)
from harness.formatting import format_count
from harness.inference.batch import (
    PredictedBlock,
    check_output_path,
    open_output,
    write_csv,
    write_parquet,
)
from harness.inference.model_store import ModelStore
from harness.inference.predictor import OutputOptions
from harness.inference.selection import list_selection_keys, resolve_model
from harness.storage.manifest import list_path_keys
from harness.storage.results import read_results

_WRITERS = {".csv": write_csv, ".parquet": write_parquet}
_OUTPUT_KEYS = ("threshold", "interval", "explain")
_MIN_PROGRESS_BYTES = 2**20  # a smaller input file gets no progress display


def run(arguments: Namespace) -> int:
    """Predict for the file in the parsed `arguments`, and return the exit status."""
    results = read_results(arguments.directories[0])
    input_path, output_path = require_file(arguments.directories[1]), pop_path_key(arguments, "to")
    path_keys, data_keys = list_path_keys(results.manifest), [f"data.{key}" for key in FILE_KEYS]
    own_keys = ["to", *_OUTPUT_KEYS, "accept", *data_keys, *path_keys]
    keys = parse_command_keys(arguments, [*own_keys, *list_selection_keys(results)])
    spec = resolve_model(results, keys)
    record = results.manifest.datasets[spec.dataset]
    options = OutputOptions(**{key: keys[key] for key in _OUTPUT_KEYS if key in keys})
    options.validate(len(record.classes))
    training_paths = [source["path"] for source in results.manifest.config["datasets"].values()]
    _check_paths(output_path, input_path, [*training_paths, *map(keys.get, path_keys)])
    data = {key.removeprefix("data."): keys[key] for key in data_keys if key in keys}
    read_blocks = partial(iterate_new_rows, input_path, accept=keys.get("accept") or (), data=data)

    def check_input(dataset: Dataset) -> None:
        for _ in read_blocks(dataset.schema, build_column_profiles(dataset.schema, dataset.X)):
            pass

    notify = partial(print, file=sys.stderr)  # standard output may carry the predictions
    model = ModelStore.from_keys(results, keys, notify).load_or_refit(spec, check_input)
    _check_paths(output_path, input_path, [model.saved.training_path])
    predictor = model.predictor
    notes, row_count = predictor.describe_output(options), 0

    def predict_blocks() -> Iterator[PredictedBlock]:
        nonlocal row_count
        with _create_progress(input_path.stat().st_size > _MIN_PROGRESS_BYTES) as display:
            task = display.add_task("Predicting", total=None)
            for rows in read_blocks(predictor.schema, predictor.profiles):
                notes.extend((*rows.table.notes, *rows.notes))
                yield rows.table, predictor.compute_columns(rows, options)
                row_count += len(rows.X)
                display.update(task, completed=row_count)

    with open_output(output_path) as stream:
        _WRITERS[output_path.suffix.lower() if output_path else ".csv"](stream, predict_blocks())
    notify(f"Predicted {format_count(row_count, 'row')} with {spec}.")
    for note in (*notes, *record.warnings):
        notify(f"  {note}")
    if output_path:
        print(f"Predictions: {output_path}")
    return 0


def _check_paths(output: Path | None, input_path: Path, training_paths: Iterable[object]) -> None:
    inputs = {expand_home_directory(str(p)): "the training table" for p in training_paths if p}
    check_output_path(output, inputs | {input_path: "the input file"}, list(_WRITERS))


def _create_progress(is_shown: bool) -> progress.Progress:
    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        "{task.completed:,} rows",
        progress.TimeElapsedColumn(),
        console=Console(stderr=True, quiet=not is_shown),
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not is_shown,
    )
