"""Synchronize one sweep's MLflow runs with its results, in the tracking process."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf, isclose
from time import monotonic, time

from mlflow.entities import Metric, Param, Run, RunTag

from harness.execution.process import register_parent_exit_handler
from harness.fingerprint import compute_digest
from harness.report.markdown import escape_markdown
from harness.tracking.database import checkpoint_wal
from harness.tracking.destination import Destination
from harness.tracking.experiment import (
    SWEEP_NAME_TAG,
    get_client,
    link_from_summary,
    open_experiment,
    update_experiment,
)
from harness.tracking.records import (
    COLOR_TAG,
    DESCRIPTION_TAG,
    MAX_RUN_TAG_LENGTH,
    ORDER_METRIC,
    RUN_KEY_TAG,
    SELECTION_TAG,
    RunRecord,
    Selection,
    SweepOutcome,
    SweepRecord,
    format_run_url,
)

_MAX_CONCURRENT_REQUESTS = 8
_RETRY_INTERVAL_S = 20
_SLOW_FAILURE_S = 1.5
# A digest of the summary's artifacts.
_CONTENT_TAG = "content_id"
# A digest of each generated line of the summary's description. The UI hides `mlflow.` tags.
_LINE_DIGESTS_TAG = "mlflow.note.generatedLines"
_MAX_LINE_DIGESTS = 800
# All other tags of a cell, trial or curve belong to the user.
_GENERATED_TAGS = {
    "sweep_id",
    "level",
    "dataset_key",
    "algorithm_key",
    "variant_key",
    "status",
    "error",
    "origin",
    "stop",
    RUN_KEY_TAG,
    SELECTION_TAG,
    SWEEP_NAME_TAG,
    COLOR_TAG,
    _CONTENT_TAG,
    "mlflow.runName",
    "mlflow.user",
}
_UNSYNCHRONIZED_LEVELS = ("model", "evaluation", "outdated")
# These change when a fit is repeated without the cache.
_COST_METRICS = ("train_time_s", "predict_us_per_row", "spent_s", "model_bytes")


@dataclass
class _StoredRun:
    """The state of a run in MLflow. `metrics` holds each metric's value at its last step."""

    run_id: str
    name: str
    status: str
    tags: dict[str, str]
    metrics: dict[str, float]


class RunSynchronizer:
    """Writes each of a sweep's runs once. Every method can be repeated, also after a failure."""

    def __init__(self, destination: Destination, sweep: SweepRecord) -> None:
        self._destination, self._client = destination, get_client(destination)
        self.experiment_id = open_experiment(destination, sweep.experiment).experiment_id
        self._runs: dict[str, _StoredRun] = {}  # by key
        self._sweep, self._progress, self._is_running = sweep, -inf, False
        summary, duplicate_ids = None, []
        for run in self._search_runs():
            tags, run_id = run.data.tags, run.info.run_id
            key = tags.get(RUN_KEY_TAG, run_id)
            if tags["level"] == "summary" and summary is None:
                summary = run
            elif tags["level"] == "summary" or key in self._runs:
                duplicate_ids.append(run_id)
            else:
                self._runs[key] = _StoredRun(
                    run_id, run.info.run_name, run.info.status, tags, run.data.metrics
                )
        self._apply_to_each(self._retire_run, duplicate_ids)
        summary = summary or self._create_run(sweep.summary, {SWEEP_NAME_TAG: sweep.summary.name})
        self.summary_id = summary.info.run_id
        self._sweep_name = summary.info.run_name
        self._update_experiment(sweep, sweep.views[0].format_url(self.experiment_id))

    def log_progress(self, sweep: SweepRecord, progress: float) -> None:
        """Mark the summary as running, with the completed fraction `progress`."""
        if not self._is_running:
            self._is_running = True
            self._client.update_run(self.summary_id, "RUNNING")
            self._describe_state("**Running.** Runs appear as their fits finish.")
        if abs(progress - self._progress) >= 0.01:
            self._client.log_metric(self.summary_id, "progress", progress, step=int(time()))
            self._progress = progress
        if sweep.views != self._sweep.views:  # another dataset was loaded
            self._update_experiment(sweep, sweep.views[0].format_url(self.experiment_id))

    def log_runs(self, records: Iterable[RunRecord]) -> None:
        """Create the missing runs, and replace those that are incomplete or have other scores."""
        self._apply_to_each(self._log_run, list(records))

    def finish_sweep(self, sweep: SweepRecord, outcome: SweepOutcome) -> str:
        """Complete the summary, and remove runs that are not in `outcome`. Return its URL."""
        stale_keys = self._runs.keys() - outcome.selections
        stale_ids = [self._runs.pop(key).run_id for key in stale_keys]
        self._apply_to_each(self._retire_run, stale_ids)
        for key, stored in self._runs.items():
            self._update_selection(stored, outcome.selections[key])
        self._complete_summary(sweep.summary, outcome)
        self._is_running = False
        url = format_run_url(self.experiment_id, self.summary_id)
        self._update_experiment(sweep, url)
        return url

    def mark_stopped(self) -> None:
        """Mark the summary as killed if the sweep has not finished."""
        if self._is_running:
            self._describe_state("**Stopped.** Run the same command again to resume.")
            self._client.set_terminated(self.summary_id, "KILLED")
            if self._destination.uri is None:
                checkpoint_wal(self._destination)

    def _log_run(self, record: RunRecord) -> None:
        stored = self._runs.get(record.key)
        if stored and record.is_cumulative and stored.status == record.status:
            self._log_metrics(stored, record.metrics)
            return
        if stored and _has_same_results(stored, record):
            costs = _find_changed_metrics(stored.metrics, record).intersection(_COST_METRICS)
            self._log_metrics(stored, {name: record.metrics[name] for name in costs})
            return
        tags = {SWEEP_NAME_TAG: self._sweep_name}
        if stored:
            tags |= _get_user_tags(self._client.get_run(stored.run_id))
        if DESCRIPTION_TAG in tags and DESCRIPTION_TAG in record.tags:
            description = f"{record.tags[DESCRIPTION_TAG]}\n\n{tags[DESCRIPTION_TAG]}"
            if len(description) <= MAX_RUN_TAG_LENGTH:
                tags[DESCRIPTION_TAG] = description
        info = self._create_run(record, tags).info
        # The status is written last, so an interrupted run stays RUNNING and is replaced.
        end_time = info.start_time + ceil(record.duration_s * 1000)
        self._client.set_terminated(info.run_id, record.status, end_time)
        metrics = {name: points[-1][1] for name, points in record.metrics.items()}
        self._runs[record.key] = _StoredRun(
            info.run_id, record.name, record.status, record.tags, metrics
        )
        if stored:
            self._client.delete_run(stored.run_id)

    def _create_run(self, record: RunRecord, extra_tags: dict[str, str]) -> Run:
        tags = record.tags | extra_tags
        run = self._client.create_run(self.experiment_id, tags=tags, run_name=record.name)
        params = [Param(*param) for param in record.params.items()]
        metrics = _build_metrics(record.metrics)
        self._client.log_batch(run.info.run_id, metrics, params, synchronous=True)
        return run

    def _retire_run(self, run_id: str) -> None:
        """Delete a run that is not in the results, or exclude it from the views if annotated."""
        run = self._client.get_run(run_id)
        if _get_user_tags(run):
            self._client.set_tag(run_id, "level", "outdated")
        else:
            self._client.delete_run(run_id)

    def _log_metrics(
        self, stored: _StoredRun, metrics: Mapping[str, list[tuple[int, float]]]
    ) -> None:
        if metrics:
            self._client.log_batch(stored.run_id, _build_metrics(metrics), synchronous=True)
            stored.metrics |= {name: points[-1][1] for name, points in metrics.items()}

    def _update_selection(self, stored: _StoredRun, selection: Selection) -> None:
        """Write `selection`. An empty label removes the one that an earlier attempt wrote."""
        if stored.tags.get(SELECTION_TAG, "") == selection.label:
            return
        if not isclose(stored.metrics.get(ORDER_METRIC, inf), selection.order, rel_tol=1e-15):
            self._log_metrics(stored, {ORDER_METRIC: [(0, selection.order)]})
        if stored.name.lstrip("★☆ ") == selection.name:  # otherwise a user renamed the run
            mark = {"": "", "recommended": "★ "}.get(selection.label, "☆ ")
            self._client.update_run(stored.run_id, name=mark + selection.name)
        if selection.label:
            self._client.set_tag(stored.run_id, SELECTION_TAG, selection.label)
        else:
            self._client.delete_tag(stored.run_id, SELECTION_TAG)

    def _complete_summary(self, record: RunRecord, outcome: SweepOutcome) -> None:
        client, run_id, files = self._client, self.summary_id, outcome.files
        stored = client.get_run(run_id)
        digest = compute_digest([compute_digest(path.read_bytes()) for path in files])
        if stored.data.tags.get(_CONTENT_TAG) != digest:
            self._apply_to_each(
                lambda path: client.log_artifact(run_id, path, files[path] or None), list(files)
            )
        self._update_description(outcome.descriptions)
        changed = _find_changed_metrics(stored.data.metrics, record)
        metrics = {
            name: points
            for name, points in record.metrics.items()
            if name in changed or name not in stored.data.metrics
        }
        if stored.data.metrics.get("progress") != 1:
            metrics["progress"] = [(int(time()) + 1, 1)]
        params = [
            Param(*item) for item in record.params.items() if item[0] not in stored.data.params
        ]
        tags = (record.tags | {_CONTENT_TAG: digest}).items() - stored.data.tags.items()
        client.log_batch(
            run_id,
            _build_metrics(metrics),
            params,
            [RunTag(*tag) for tag in tags],
            synchronous=True,
        )
        if stored.info.status != record.status:
            client.set_terminated(run_id, record.status)

    def _describe_state(self, state: str) -> None:
        url = self._sweep.views[0].format_url(self.experiment_id)
        self._update_description([f"{state}\n\n[All runs]({url})"])

    def _update_description(self, versions: list[str]) -> None:
        """Replace the generated lines of the summary's description by the first version that fits.

        Lines that a user added or edited are kept.
        """
        tags = self._client.get_run(self.summary_id).data.tags
        if _CONTENT_TAG in tags and _LINE_DIGESTS_TAG not in tags:
            return  # completed by release 0.3 or earlier, whose lines cannot be identified
        stored, digests = tags.get(DESCRIPTION_TAG, ""), tags.get(_LINE_DIGESTS_TAG, "").split()
        before, after = _split_user_text(stored, set(digests))
        description = stored
        for version in versions:
            merged = "\n\n".join(filter(None, [before, version, after]))
            if len(merged) <= MAX_RUN_TAG_LENGTH:
                description = merged
                # Earlier digests stay, since an editor that is open may save earlier lines.
                digests = [*map(_compute_line_digest, version.splitlines()), *digests]
                break
        updated = {
            _LINE_DIGESTS_TAG: " ".join(list(dict.fromkeys(digests))[:_MAX_LINE_DIGESTS]),
            DESCRIPTION_TAG: description,
        }
        changed = [RunTag(key, value) for key, value in updated.items() if tags.get(key) != value]
        self._client.log_batch(self.summary_id, tags=changed, synchronous=True)

    def _update_experiment(self, sweep: SweepRecord, landing_link: str) -> None:
        names = update_experiment(self._client, self.experiment_id, sweep.views, landing_link)
        self._sweep, self._sweep_name = sweep, names.get(self.summary_id, self._sweep_name)

    def _search_runs(self) -> Iterator[Run]:
        query = f"tags.sweep_id = '{self._sweep.sweep_id}'"
        query += "".join(f" AND tags.level != '{level}'" for level in _UNSYNCHRONIZED_LEVELS)
        token = None
        while True:
            page = self._client.search_runs([self.experiment_id], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _apply_to_each[T](self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Call `function` concurrently for a server. The first error cancels the other calls."""
        if not self._destination.is_server:
            for item in items:
                function(item)
            return
        pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
        try:
            list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)


def _build_metrics(metrics: Mapping[str, list[tuple[int, float]]]) -> list[Metric]:
    now = int(time() * 1000)
    return [
        Metric(name, value, now, step) for name, points in metrics.items() for step, value in points
    ]


def _find_changed_metrics(stored: Mapping[str, float], record: RunRecord) -> set[str]:
    """Return the metrics whose last value differs from the `stored` one beyond rounding."""

    def clip(value: float) -> float:  # a SQL store replaces infinity by the largest float
        return max(-sys.float_info.max, min(value, sys.float_info.max))

    return {
        name
        for name, points in record.metrics.items()
        if name in stored and not isclose(clip(stored[name]), clip(points[-1][1]), abs_tol=1e-14)
    }


def _has_same_results(stored: _StoredRun, record: RunRecord) -> bool:
    """Compare the status, error and scores. Costs and presentation may differ."""
    if (stored.status, stored.tags.get("error")) != (record.status, record.tags.get("error")):
        return False
    changed = {
        name.removeprefix("curve/") for name in _find_changed_metrics(stored.metrics, record)
    }
    return changed <= {ORDER_METRIC, *_COST_METRICS}


def _get_user_tags(run: Run) -> dict[str, str]:
    """Return the tags and the description that a user added to `run`."""
    tags = {key: value for key, value in run.data.tags.items() if key not in _GENERATED_TAGS}
    generated = escape_markdown(run.data.tags.get("error", ""))
    if description := tags.pop(DESCRIPTION_TAG, "").replace(generated, "", 1).strip():
        tags[DESCRIPTION_TAG] = description
    return tags


def _compute_line_digest(line: str) -> str:
    return compute_digest(line.strip(), 8)


def _split_user_text(description: str, generated_digests: set[str]) -> tuple[str, str]:
    """Return the user's text before and after the first generated line of `description`."""
    before: list[str] = []
    after: list[str] = []
    lines = before
    for line in description.splitlines():
        if line.strip() and _compute_line_digest(line) in generated_digests:
            lines = after
        elif line.strip() or (lines and lines[-1].strip()):
            lines.append(line)
    return "\n".join(before).rstrip(), "\n".join(after).rstrip()


class _Session:
    """Queues a sweep's runs while MLflow is unreachable, and retries at intervals."""

    def __init__(self) -> None:
        self.synchronizer: RunSynchronizer | None = None
        self.pending: dict[str, RunRecord] = {}  # by key
        self.error: Exception | None = None
        self.error_time, self.error_duration_s = -inf, 0.0

    @property
    def has_recent_error(self) -> bool:
        return self.error is not None and monotonic() < self.error_time + _RETRY_INTERVAL_S

    def flush_runs(
        self, destination: Destination, sweep: SweepRecord, progress: float | None = None
    ) -> RunSynchronizer:
        start_time = monotonic()
        try:
            if self.synchronizer is None or self.error:
                self.synchronizer = RunSynchronizer(destination, sweep)
            if progress is not None:
                self.synchronizer.log_progress(sweep, progress)
            self.synchronizer.log_runs(self.pending.values())
        except Exception as error:
            self.error, self.error_time = error, monotonic()
            self.error_duration_s = self.error_time - start_time
            raise
        self.error, self.pending = None, {}
        return self.synchronizer

    def mark_stopped(self) -> None:
        if self.synchronizer:
            self.synchronizer.mark_stopped()


_session = _Session()


def log_runs(
    destination: Destination, sweep: SweepRecord, runs: Sequence[RunRecord], progress: float | None
) -> None:
    """Log `runs`, and the `progress` of a running sweep. `flush_runs` reports any error."""
    register_parent_exit_handler(_session.mark_stopped)
    _session.pending |= {run.key: run for run in runs}
    if not _session.has_recent_error:
        with suppress(Exception):
            _session.flush_runs(destination, sweep, progress)


def flush_runs(destination: Destination, sweep: SweepRecord) -> tuple[str, str]:
    """Log the queued runs, and return the ids of the experiment and of the summary run."""
    if _session.error and _session.has_recent_error and _session.error_duration_s > _SLOW_FAILURE_S:
        raise _session.error  # the server has just timed out
    synchronizer = _session.flush_runs(destination, sweep)
    return synchronizer.experiment_id, synchronizer.summary_id


def finish_sweep(destination: Destination, sweep: SweepRecord, outcome: SweepOutcome) -> str:
    """Complete the sweep after `flush_runs`, and return the URL of its summary run."""
    global _session
    assert _session.synchronizer
    url = _session.synchronizer.finish_sweep(sweep, outcome)
    _session = _Session()
    return url


def log_evaluation(destination: Destination, experiment: str, record: RunRecord, table: str) -> str:
    """Log `record` with the CSV `table`, and link it with its sweep's summary. Return its URL."""
    client, sweep_id = get_client(destination), record.tags["sweep_id"]
    experiment_id = open_experiment(destination, experiment).experiment_id
    query = f"tags.sweep_id = '{sweep_id}' AND tags.{RUN_KEY_TAG} = '{record.key}'"
    if runs := client.search_runs([experiment_id], f"{query} AND attributes.status = 'FINISHED'"):
        return format_run_url(experiment_id, runs[0].info.run_id)
    run_id = client.create_run(experiment_id, tags=record.tags, run_name=record.name).info.run_id
    params = [Param(*param) for param in record.params.items()]
    client.log_batch(run_id, _build_metrics(record.metrics), params, synchronous=True)
    client.log_text(run_id, table, "evaluation.csv")
    url = format_run_url(experiment_id, run_id)
    line = f"[{escape_markdown(record.name)}]({url})"
    if summary_url := link_from_summary(client, experiment_id, sweep_id, line):
        description = f"[Sweep]({summary_url})\n\n{record.tags[DESCRIPTION_TAG]}"
        client.set_tag(run_id, DESCRIPTION_TAG, description.strip())
    client.set_terminated(run_id)
    return url
