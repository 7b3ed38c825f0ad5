"""`publish DIR`: send a finished sweep to MLflow."""

from argparse import Namespace
from contextlib import closing

from harness.analysis.leaderboard import build_leaderboards
from harness.cli.keys import parse_command_keys, resolve_destination
from harness.report.write import write_report
from harness.storage.files import lock_sweep
from harness.storage.results import has_report, read_results
from harness.tracking.process import TrackingProcess
from harness.tracking.sweep_logger import SweepLogger


def run(arguments: Namespace) -> int:
    """Log the sweep in `arguments.directories[0]`, and return the exit status."""
    keys = parse_command_keys(arguments, ["tracking.uri", "tracking.artifact_root", "output"])
    results = read_results(arguments.directories[0])
    destination = resolve_destination(results.directory, results.manifest, keys)
    with (
        closing(TrackingProcess(destination)) as tracking,
        lock_sweep(destination.output, results.manifest.sweep_id, print),
    ):
        sweep_logger = SweepLogger(tracking)
        sweep_logger.log_runs(results, boards := build_leaderboards(results))
        if not has_report(results.directory):
            write_report(results)
        link = sweep_logger.finish(results, boards)
    print(f"Published {results.directory}.\nMLflow: {destination.get_ui_url(link)}")
    return 0
