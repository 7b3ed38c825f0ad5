"""Log a benchmark to MLflow: a summary run, and a run for each method with its Elo so far."""

from math import isfinite

from harness.benchmark import MANIFEST_NAME
from harness.benchmark.leaderboard import (
    describe_leader,
    format_leaderboard,
    format_method,
)
from harness.benchmark.results import Benchmark, BenchmarkManifest
from harness.benchmark.statistics import METHOD_KEY
from harness.fingerprint import compute_digest
from harness.formatting import format_count, redact_credentials
from harness.report.colors import get_algorithm_colors
from harness.report.markdown import escape_markdown
from harness.tracking.process import TrackingProcess
from harness.tracking.records import (
    COLOR_TAG,
    MAX_NAME_LENGTH,
    RUN_KEY_TAG,
    RunRecord,
    Selection,
    SweepOutcome,
    SweepRecord,
    View,
    format_run_url,
)
from harness.tracking.sweep_logger import (
    build_summary_params,
    format_markdown_table,
    list_artifacts,
)

_ARTIFACT_PATTERNS = (MANIFEST_NAME, "*.csv", "*.tex", "report.*", "figures/*.svg")
_METRICS = (
    *("elo", "elo_low", "elo_high", "mean_rank", "improvability"),
    *("train_time_s", "predict_us_per_row", "failed_splits"),
)


class BenchmarkLogger:
    """Sends one benchmark to the `tracking` process. Only `finish` waits for MLflow."""

    def __init__(self, tracking: TrackingProcess) -> None:
        self._tracking, self._is_running = tracking, False

    def log_progress(self, manifest: BenchmarkManifest, fraction: float) -> None:
        """Log that `fraction` is done of the dataset that follows those in `manifest`."""
        progress = manifest.progress + fraction / len(manifest.config["datasets"])
        self._send_runs(manifest, [], progress)

    def log_ratings(self, benchmark: Benchmark) -> None:
        """Add a point to each method's metrics. Its step is the number of finished datasets."""
        self._send_runs(benchmark.manifest, _build_runs(benchmark), benchmark.manifest.progress)

    def finish(self, benchmark: Benchmark) -> str:
        """Log the final leaderboard and the report, and return the summary's relative URL.

        Raises:
            TrackingError: If MLflow cannot be written to.
        """
        sweep, runs = _build_sweep_record(benchmark.manifest), _build_runs(benchmark)
        self._send_runs(benchmark.manifest, runs, None)
        experiment_id, summary_id = self._tracking.call("synchronizer.flush_runs", sweep)
        header = (
            f"[Report]({format_run_url(experiment_id, summary_id, 'report.html')}) · "
            f"[Leaderboard]({sweep.views[0].format_url(experiment_id)})\n\n"
            + escape_markdown(" ".join(describe_leader(benchmark)))
        )
        table = format_markdown_table(format_leaderboard(benchmark))
        outcome = SweepOutcome(
            selections={run.key: Selection(run.name, "", run.order) for run in runs},
            descriptions=[f"{header}\n\n{table}", header],
            files=list_artifacts(benchmark.folder.resolve(), _ARTIFACT_PATTERNS),
        )
        return self._tracking.call("synchronizer.finish_sweep", sweep, outcome)

    def close(self) -> None:
        """Mark the benchmark as stopped if it ended without `finish`."""
        if self._is_running:
            self._tracking.detach()

    def _send_runs(
        self, manifest: BenchmarkManifest, runs: list[RunRecord], progress: float | None
    ) -> None:
        self._is_running = progress is not None
        self._tracking.send("synchronizer.log_runs", _build_sweep_record(manifest), runs, progress)


def _build_sweep_record(manifest: BenchmarkManifest) -> SweepRecord:
    config, sweep_id = dict(manifest.config), manifest.sweep_id
    datasets = format_count(len(config.pop("datasets")), "dataset")
    command = redact_credentials(" ".join(manifest.arguments))[:2000] or "harness.sweep"
    params = {"datasets": datasets, "algorithms": f"[{','.join(config['algorithms'])}]"[:500]}
    summary = RunRecord(
        name=f"{datasets} ({sweep_id[:4]})",
        params=build_summary_params(config) | params,
        tags={"sweep_id": sweep_id, "level": "summary", "command": command},
    )
    columns = [f"params.`{name}`" for name in METHOD_KEY] + [f"metrics.`{m}`" for m in _METRICS]
    state = {
        "searchFilter": f"tags.sweep_id = '{sweep_id}' AND tags.level = 'method'",
        "runsHiddenMode": "SHOW_ALL",
        "selectedColumns": columns,
        "orderByKey": "metrics.`elo`",
        "orderByAsc": False,
    }
    key = compute_digest((sweep_id, "leaderboard"), 12)
    view = View(key, f"leaderboard ({sweep_id[:4]})", "TABLE", state)
    return SweepRecord(experiment=manifest.name, sweep_id=sweep_id, summary=summary, views=[view])


def _build_runs(benchmark: Benchmark) -> list[RunRecord]:
    manifest, runs = benchmark.manifest, []
    colors, step = get_algorithm_colors(manifest.config["algorithms"]), len(manifest.datasets)
    for row in benchmark.leaderboard.to_dict("records"):
        method = row["algorithm"], row["variant"]
        tags = {"sweep_id": manifest.sweep_id, "level": "method", COLOR_TAG: colors[method[0]]}
        record = RunRecord(
            name=format_method(*method)[:MAX_NAME_LENGTH],
            params={name: row[name][:MAX_NAME_LENGTH] for name in METHOD_KEY},
            tags=tags | {RUN_KEY_TAG: compute_digest(method)},
            metrics={name: [(step, float(row[name]))] for name in _METRICS if isfinite(row[name])},
            is_cumulative=True,
        )
        runs.append(record)
    return runs
