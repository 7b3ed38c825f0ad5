"""The commands that inspect stored sweeps: `list`, `report`, `diff` and `reproduce`.

Each takes the parsed arguments, returns the exit status, and imports only what it needs.
"""

from argparse import Namespace
from datetime import datetime
from pathlib import Path

from harness.benchmark import MANIFEST_NAME
from harness.cli.keys import parse_command_keys, parse_figure_format
from harness.config.catalog import list_config_files, read_config_description
from harness.config.schema import DEFAULT_OUTPUT
from harness.errors import InputError
from harness.storage.manifest import list_path_keys, read_manifest, restore_sweep_config
from harness.terminal import Terminal

_GROUP_TITLES = {"algorithms": "Algorithms", "datasets": "Datasets", "sweep": "Presets (+sweep=)"}
_REPRODUCE_KEYS = ("workers", "timeout_s", "executor", "executor.address")


def list_sweeps(arguments: Namespace) -> int:
    """Print the available config files, and the sweeps in the output directory."""
    output = Path(str(parse_command_keys(arguments, ["output"]).get("output", DEFAULT_OUTPUT)))
    terminal = Terminal()
    for group, title in _GROUP_TITLES.items():
        files = list_config_files(group, arguments.config_dir)
        rows = ([name, read_config_description(path)] for name, path in files.items())
        terminal.print_table([title, ""], rows, 2)
        terminal.print_line()
    paths = [*output.glob("*/cells.csv"), *output.glob(f"*/{MANIFEST_NAME}")]
    paths.sort(key=lambda path: -path.stat().st_mtime)
    terminal.print_line(f"Past sweeps in {output}:{'' if paths else ' none'}", "bold")
    for path in paths:
        terminal.print_line(f" {path.parent}  {_describe_sweep(path)}")
    return 0


def _describe_sweep(path: Path) -> str:
    """Describe the sweep or the benchmark that the file at `path` belongs to."""
    try:
        if path.name == MANIFEST_NAME:
            from harness.benchmark.leaderboard import describe_progress
            from harness.benchmark.results import read_benchmark

            benchmark = read_benchmark(path.parent).manifest
            datasets, config = describe_progress(benchmark), benchmark.config
        else:
            manifest = read_manifest(path.parent)
            datasets, config = ", ".join(manifest.datasets), manifest.config
    except InputError as error:
        return str(error)
    modified = datetime.fromtimestamp(path.stat().st_mtime)
    return (
        f"{modified:%Y-%m-%d %H:%M}  {datasets}; "
        f"algorithms: {len(config['algorithms'])}, seed: {config['seed']}"
    )


def rebuild_report(arguments: Namespace) -> int:
    """Write a sweep's report from its stored results, without fitting."""
    from harness.report.markdown import FIGURE_DIRECTORY
    from harness.report.write import write_report
    from harness.storage.results import read_results

    figure_format = parse_figure_format(arguments)
    page = write_report(read_results(arguments.directories[0]), with_pdf=figure_format == "pdf")
    print(f"Report: {page}")
    if figure_format == "pdf":
        print(f"Figures: {page.with_name(FIGURE_DIRECTORY)}")
    return 0


def print_diff(arguments: Namespace) -> int:
    """Print the changes from the first sweep to the second."""
    from harness.report.difference import diff_sweeps
    from harness.storage.results import read_results

    parse_command_keys(arguments)
    difference = diff_sweeps(*map(read_results, arguments.directories))
    terminal = Terminal()
    terminal.print_line("A: {}\nB: {}\n".format(*arguments.directories))
    if len(table := difference.format_table()):
        terminal.print_table(list(table.columns), table.to_numpy().tolist(), 2)
        terminal.print_line()
    for sentence in [*difference.findings, *difference.provenance]:
        terminal.print_line(sentence)
    return 0


def reproduce_sweep(arguments: Namespace) -> int:
    """Refit a sweep from its manifest without the cache. The status is 1 if a score differs."""
    from harness.report.difference import compare_scores
    from harness.report.provenance import describe_provenance_changes
    from harness.runner import refit_sweep
    from harness.search.plan import SweepPlan
    from harness.storage.results import read_results

    stored = read_results(arguments.directories[0])
    keys = parse_command_keys(arguments, [*_REPRODUCE_KEYS, *list_path_keys(stored.manifest)])
    sweep_config = restore_sweep_config(stored.directory, stored.manifest, keys)
    terminal = Terminal()
    plan = SweepPlan(sweep_config, stored=stored.manifest, stored_trials=stored.cells)
    refitted = refit_sweep(plan, terminal)
    for change in describe_provenance_changes(stored.manifest, refitted.manifest):
        terminal.warn(change)
    is_reproduced, sentences = compare_scores(stored, refitted)
    for sentence in sentences:
        terminal.print_line(sentence)
    return 0 if is_reproduced else 1
