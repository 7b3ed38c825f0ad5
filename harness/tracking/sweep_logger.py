"""Log a sweep to MLflow, while it runs or from its directory, and build its summary run."""

import re
from collections.abc import Iterable, Iterator, Mapping
from math import isnan
from pathlib import Path
from typing import Any

from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry
from harness.analysis.selection import recommend_model
from harness.config.schema import RUN_KEYS
from harness.formatting import format_list, redact_credentials
from harness.report.headline import build_headline_table
from harness.report.markdown import escape_markdown
from harness.report.ranking import RANKING_FILES
from harness.report.recommendation import describe_recommendation
from harness.storage.manifest import Manifest
from harness.storage.results import SweepResults
from harness.tracking import views
from harness.tracking.database import has_database
from harness.tracking.process import TrackingError, TrackingProcess
from harness.tracking.records import (
    MAX_NAME_LENGTH,
    RunRecord,
    SweepOutcome,
    SweepRecord,
    View,
    format_run_url,
    to_filter_key,
)
from harness.tracking.runs import build_runs, build_selections, format_param

# The predictions are not uploaded: they contain the user's targets, and may be large.
_ARTIFACT_PATTERNS = (
    "cells.csv",
    "summary.csv",
    "importance.csv",
    "segments.csv",
    "periods.csv",
    "effects.csv",
    "curves.parquet",
    "manifest.json",
    "report.*",
    "figures/*.svg",
    *RANKING_FILES,
)


class SweepLogger:
    """Sends one sweep to the `tracking` process. Only `finish` waits for MLflow."""

    def __init__(self, tracking: TrackingProcess) -> None:
        self._tracking = tracking
        self._runs: list[RunRecord] = []
        self._is_running = False

    def log_progress(self, finished: SweepResults, progress: float) -> None:
        """Log the results that `finished` since the last call, and the completed fraction."""
        self._is_running = True
        sweep = _build_sweep_record(finished)
        self._tracking.send("synchronizer.log_runs", sweep, build_runs(finished), progress)

    def log_runs(self, results: SweepResults, boards: list[Leaderboard]) -> None:
        """Log all runs of the final `results`. MLflow writes them while the report is rendered."""
        self._runs = build_runs(results, boards)
        self._tracking.send("synchronizer.log_runs", _build_sweep_record(results), self._runs, None)

    def finish(self, results: SweepResults, boards: list[Leaderboard]) -> str:
        """Complete the summary run, after `log_runs` and the report.

        Returns:
            The summary's URL, relative to the UI's root.

        Raises:
            TrackingError: If MLflow cannot be written to.
        """
        self._is_running, destination = False, self._tracking.destination
        try:
            url = self._finish_sweep(results, boards)
            if destination.uri or has_database(destination):
                return url
        except TrackingError:
            if destination.uri or has_database(destination):
                raise
        self._tracking.restart()  # the database was deleted during the sweep
        self.log_runs(results, boards)
        return self._finish_sweep(results, boards)

    def close(self) -> None:
        """Mark the sweep as stopped if it ended without `finish`."""
        if self._is_running:
            self._tracking.detach()

    def _finish_sweep(self, results: SweepResults, boards: list[Leaderboard]) -> str:
        sweep = _build_sweep_record(results, boards)
        experiment_id, summary_id = self._tracking.call("synchronizer.flush_runs", sweep)
        outcome = SweepOutcome(
            selections=build_selections(results, boards, self._runs),
            descriptions=_build_descriptions(results, boards, experiment_id, summary_id),
            files=list_artifacts(results.directory.resolve(), _ARTIFACT_PATTERNS),
        )
        return self._tracking.call("synchronizer.finish_sweep", sweep, outcome)


def list_artifacts(directory: Path, patterns: Iterable[str]) -> dict[Path, str]:
    """Return the files of `directory` that match `patterns`, each with its artifact directory."""
    return {
        path: path.parent.relative_to(directory).as_posix().strip(".")
        for pattern in patterns
        for path in sorted(directory.glob(pattern))
    }


def _build_sweep_record(
    results: SweepResults, boards: list[Leaderboard] | None = None
) -> SweepRecord:
    """Describe the sweep. With `boards`, its summary has the scores and the final status."""
    manifest = results.manifest
    command = redact_credentials(" ".join(manifest.arguments))[:2000] or "harness.sweep"
    tags = {"sweep_id": manifest.sweep_id, "level": "summary", "command": command}
    params, scores = _build_sweep_params(manifest), {}
    if boards is not None:
        params |= {_to_param_key(f"versions.{k}"): v for k, v in manifest.versions.items()}
    for board in boards or []:
        dataset = to_filter_key(board.dataset)
        if board.has_model_selection:
            for entry in board.entries:
                scores[f"score/{dataset}/{to_filter_key(entry.algorithm)}"] = entry.score.mean
        if recommendation := recommend_model(board):
            scores[f"expected/{dataset}"] = recommendation.expected.mean
            tags[f"pick.{dataset}"] = recommendation.cell.algorithm[:500]
    summary = RunRecord(
        name=f"{params['datasets']} ({manifest.sweep_id[:4]})",
        status="FINISHED" if results.finished_row_count else "FAILED",
        params=params,
        tags=tags,
        metrics={name: [(0, float(score))] for name, score in scores.items() if not isnan(score)},
    )
    return SweepRecord(
        experiment=manifest.name,
        sweep_id=manifest.sweep_id,
        summary=summary,
        views=views.build_views(manifest, boards or []),
    )


def _build_sweep_params(manifest: Manifest) -> dict[str, str]:
    """Return the summary's params, with the datasets and algorithms in short form."""
    config = dict(manifest.config)
    datasets = config.pop("datasets", None) or {name: {} for name in manifest.datasets}
    if len(datasets) == 1:
        ((name, options),) = datasets.items()
        # The content identifies a table, wherever its file is.
        fingerprint = manifest.datasets[name].fingerprint[:8] if name in manifest.datasets else None
        config["data"] = options | {"path": None, "fingerprint": fingerprint}
    params = build_summary_params(config)
    params["algorithms"] = f"[{','.join(map(_to_param_key, manifest.algorithms))}]"[:500]
    params["datasets"] = format_list(datasets, 2)[:100]
    return params


def build_summary_params(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the values of `config` that determine the results, as params by dotted key."""
    deciding = {key: value for key, value in config.items() if key not in RUN_KEYS}
    return {_to_param_key(key): value for key, value in _flatten_config(deciding)}


def _flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each value that is set."""
    for key, value in config.items():
        if isinstance(value, dict) and not prefix.endswith(".space."):
            yield from _flatten_config(value, f"{prefix}{key}.")
        elif isinstance(value, list) and len(value) > 1:
            yield f"{prefix}{key}", f"[{','.join(map(format_param, value))}]"[:500]
        elif value not in (None, []):
            yield f"{prefix}{key}", format_param(value[0] if isinstance(value, list) else value)


def _to_param_key(name: str) -> str:
    return re.sub(r"[^\w .-]", "_", name)[:MAX_NAME_LENGTH]


def _build_descriptions(
    results: SweepResults, boards: list[Leaderboard], experiment_id: str, summary_id: str
) -> list[str]:
    """Return versions of the summary's description, longest first, since tags have a length limit.

    Detail is removed from all datasets alike, before any dataset is left out.
    """
    manifest = results.manifest
    header = f"[Report]({format_run_url(experiment_id, summary_id, 'report.html')}) · "
    header += _format_link("All runs", views.build_overview(manifest), experiment_id)
    if not results.finished_row_count:
        error = escape_markdown(results.cells["error"].max() if len(results.cells) else "")
        header = f"**Failed.** No fit finished. {error}\n\n{header}"
    sections = [_describe_dataset(results, board, experiment_id) for board in boards]

    # The UI shows only the first lines until "Show more" is clicked.
    kind = "trials" if manifest.is_tuning else "curves"
    shortcuts = []
    for board in boards:
        if entry := _find_main_entry(board):
            view, *_ = views.build_algorithm_views(manifest, board, entry).values()
            shortcuts.append(_format_link(f"{board.dataset} {kind}", view, experiment_id))
    full_header = " · ".join([header, *shortcuts])
    descriptions = ["\n\n".join([full_header, *version]) for version in zip(*sections, strict=True)]
    footer = "The remaining results are in the report, and under Views."
    for count in (len(shortcuts), 32, 0):
        descriptions.append(" · ".join([header, *shortcuts[:count]]) + f"\n\n{footer}")
    return descriptions


def _find_main_entry(board: Leaderboard) -> LeaderboardEntry | None:
    """Return the recommended model's entry; for an ensemble, that of its heaviest member."""
    if not (recommendation := recommend_model(board)):
        return next(iter(board.scored), None)
    algorithm = max(recommendation.members, key=lambda member: member.weight).algorithm
    return next(entry for entry in board.entries if entry.algorithm == algorithm)


def _describe_dataset(results: SweepResults, board: Leaderboard, experiment_id: str) -> list[str]:
    """Return versions of one dataset's section, longest first."""
    manifest, recommendation = results.manifest, recommend_model(board)
    leaderboard = views.build_leaderboard_view(manifest, board.dataset)
    title = f"### {_format_link(board.dataset, leaderboard, experiment_id)}"
    if manifest.is_tuning:
        view = views.build_tuning_time_view(manifest, board.dataset)
        title += f" · {_format_link('score by time', view, experiment_id)}"
    lines = describe_recommendation(results, board, recommendation) if recommendation else []
    findings = [f"- **{escape_markdown(label)}** {escape_markdown(text)}" for label, text in lines]
    warnings = [escape_markdown(warning) for warning in board.record.warnings]
    main_entry, all_links, main_links = _find_main_entry(board), [], []
    for entry in board.entries:
        entry_views = views.build_algorithm_views(manifest, board, entry)
        links = [_format_link(text, view, experiment_id) for text, view in entry_views.items()]
        all_links.append(links)
        main_links.append(links if entry is main_entry else links[:1])
    versions = [
        [title, *warnings, "\n".join(findings), _format_table(board, all_links)],
        [title, *warnings, "\n".join(findings), _format_table(board, main_links)],
        [title, *warnings, "\n".join(findings[:2]), _format_table(board, main_links)],
        [title, *warnings, "\n".join(findings[:2])],
    ]
    return ["\n\n".join(filter(None, blocks)) for blocks in versions]


def _format_table(board: Leaderboard, links: list[list[str]]) -> str:
    """Return the leaderboard as a Markdown table, with each row's `links` in the last column."""
    return format_markdown_table(build_headline_table(board), [", ".join(row) for row in links])


def format_markdown_table(rows: list[list[str]], last_column: list[str] | None = None) -> str:
    """Return the text `rows`, header first, as a table. `last_column` is Markdown for each row."""
    # The UI has no padding between columns.
    lines = [[f"{escape_markdown(t)}\N{EM SPACE}\N{ZERO WIDTH SPACE}" for t in row] for row in rows]
    if last_column is not None:
        lines = [[*line, cell] for line, cell in zip(lines, [" ", *last_column], strict=True)]
    lines.insert(1, [":--"] * len(lines[0]))
    return "\n".join(f"|{'|'.join(line)}|" for line in lines)


def _format_link(text: str, view: View, experiment_id: str) -> str:
    return f"[{escape_markdown(text)}]({view.format_url(experiment_id)})"
