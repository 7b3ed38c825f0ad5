"""The commands on a benchmark's directory: `report` and `publish`. The others are refused."""

import shlex
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from harness.benchmark.logger import BenchmarkLogger
from harness.benchmark.report import write_benchmark_report
from harness.benchmark.results import read_benchmark
from harness.cli.keys import parse_command_keys, parse_figure_format, resolve_destination
from harness.errors import InputError
from harness.storage.files import lock_sweep
from harness.tracking.process import TrackingProcess


def run(arguments: Namespace, directory: Path) -> int:
    """Run `arguments.command` on the benchmark in `directory`, and return the exit status."""
    benchmark = read_benchmark(directory)
    if arguments.command == "report":
        parse_figure_format(arguments)  # a benchmark's figures are always written in both
        print(f"Report: {write_benchmark_report(benchmark)}")
        return 0
    if arguments.command != "publish":
        example = directory / next(iter(benchmark.manifest.datasets.values())).directory
        raise InputError(
            f"`{arguments.command}` needs a sweep's directory, and {directory} is a benchmark's. "
            f"Give that of one of its datasets, such as {shlex.quote(str(example))}."
        )
    keys = parse_command_keys(arguments, ["tracking.uri", "tracking.artifact_root", "output"])
    destination = resolve_destination(directory, benchmark.manifest, keys)
    with (
        closing(TrackingProcess(destination)) as tracking,
        lock_sweep(destination.output, benchmark.manifest.sweep_id, print),
    ):
        if not benchmark.report.exists():
            write_benchmark_report(benchmark)
        link = BenchmarkLogger(tracking).finish(benchmark)
    print(f"Published {directory}.\nMLflow: {destination.get_ui_url(link)}")
    return 0
