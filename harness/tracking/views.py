"""Build a sweep's saved views of the MLflow UI: tables and charts of its runs."""

from typing import Any

from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry
from harness.fingerprint import compute_digest
from harness.records import LEARNING_RATE, N_ESTIMATORS
from harness.report.formats import format_param_key
from harness.storage.manifest import Manifest
from harness.tracking.records import (
    MAX_NAME_LENGTH,
    ORDER_METRIC,
    SELECTION_TAG,
    View,
    to_filter_key,
)
from harness.tracking.runs import compute_variant_key, has_shared_trials
from harness.training.metrics import DEFAULT_LOSSES

_MAX_CHARTED_RUNS = 100
_RECOMMENDED_FIRST = {"orderByKey": f"metrics.`{ORDER_METRIC}`", "orderByAsc": True}

type State = dict[str, Any]


def build_views(manifest: Manifest, boards: list[Leaderboard]) -> list[View]:
    """Return all views, the overview first. Without `boards`, return those of a running sweep."""
    views = [build_overview(manifest)]
    views += [build_leaderboard_view(manifest, dataset) for dataset in manifest.datasets]
    for board in boards:
        if manifest.is_tuning:
            views.append(build_tuning_time_view(manifest, board.dataset))
        for entry in board.entries:
            views += build_algorithm_views(manifest, board, entry).values()
    return list({view.key: view for view in views}.values())


def build_overview(manifest: Manifest) -> View:
    """Return the table of all cells or trials. Selected trials come first, then the latest."""
    level = "trial" if manifest.is_tuning else "cell"
    state = _build_table(manifest, list(manifest.datasets), list(manifest.algorithms), level)
    if manifest.is_tuning:
        state |= _RECOMMENDED_FIRST
    return _build_view(manifest, f"all {level}s", "TABLE", {"level": level}, state)


def build_leaderboard_view(manifest: Manifest, dataset: str) -> View:
    """Return the table of the cells of `dataset`, with the recommended model first."""
    state = _build_table(manifest, [dataset], list(manifest.algorithms), "cell")
    tags = {"level": "cell", "dataset_key": dataset}
    return _build_view(
        manifest, f"{dataset}: leaderboard", "TABLE", tags, state | _RECOMMENDED_FIRST
    )


def build_tuning_time_view(manifest: Manifest, dataset: str) -> View:
    """Return the chart of each algorithm's score on `dataset` against its tuning time."""
    metric = manifest.datasets[dataset].metric
    state = _build_charts([_build_line_chart(f"{part}_{metric}") for part in ("test", "valid")])
    tags = {"level": "curve", "dataset_key": dataset}
    return _build_view(manifest, f"{dataset}: score by milliseconds spent", "CHART", tags, state)


def build_algorithm_views(
    manifest: Manifest, board: Leaderboard, entry: LeaderboardEntry
) -> dict[str, View]:
    """Return the views of one leaderboard `entry` by link text, the main one first."""
    if entry.algorithm not in manifest.algorithms:  # an ensemble has no trials or curves
        return {}
    name = f"{board.dataset}, {entry.algorithm}"
    tags = {"dataset_key": board.dataset, "algorithm_key": entry.algorithm}
    record = board.record
    held_out = "valid" if any(split.n_valid for split in record.splits) else "test"
    score = f"{held_out}_{record.metric}"
    if manifest.is_tuning or entry.cell is None or entry.status != "ok":
        level = "trial" if manifest.is_tuning else "cell"
        tags["level"] = level
        state = _build_table(manifest, [board.dataset], [entry.algorithm], level)
        is_failed = entry.status in ("failed", "timeout")
        if is_failed:
            state["selectedColumns"].append("tags.`error`")
        state |= _RECOMMENDED_FIRST
        views = {"runs": _build_view(manifest, f"{name}: {level}s", "TABLE", tags, state)}
        if not is_failed:
            state = state | _build_trial_charts(manifest, entry.algorithm, score)
            title = f"{name}: hyperparameters against score"
            views["hyperparameters"] = _build_view(manifest, title, "CHART", tags, state)
        return views

    tags["variant_key"] = compute_variant_key(entry.cell.hyperparameters)
    curves = dict.fromkeys(
        f"{part}_{metric}"
        for metric in (record.metric, DEFAULT_LOSSES[record.task])
        for part in (held_out, "test", "train")
    )
    state = _build_charts([_build_line_chart(curve) for curve in [*curves, "train_time_s"]])
    view = _build_view(
        manifest,
        f"{name}: learning curves",
        "CHART",
        tags | {"level": "curve"},
        state,
        key_name=f"{name}: curves at its best setting",
    )
    views = {"curves": view}
    axes = manifest.algorithms[entry.algorithm].axes
    if all(len(axes.get(axis, [])) > 1 for axis in (LEARNING_RATE, N_ESTIMATORS)):
        contour = {
            "type": "CONTOUR",
            "xaxis": {"key": f"log10_{N_ESTIMATORS}", "type": "PARAM"},
            "yaxis": {"key": f"log10_{LEARNING_RATE}", "type": "PARAM"},
            "zaxis": {"key": score, "type": "METRIC"},
        }
        state = _build_charts([contour]) | _RECOMMENDED_FIRST
        tags["level"] = "cell"
        views["contour"] = _build_view(manifest, f"{name}: contour", "CHART", tags, state)
    return views


def _build_view(
    manifest: Manifest, name: str, mode: str, tags: dict[str, str], state: State, key_name: str = ""
) -> View:
    """Filter by `tags`. The key, a digest of `key_name` or `name`, is stable across releases."""
    tags = {"sweep_id": manifest.sweep_id} | tags
    query = " AND ".join(f"tags.{tag} = '{to_filter_key(value)}'" for tag, value in tags.items())
    return View(
        compute_digest((tags, key_name or name), 12),
        f"{name[:MAX_NAME_LENGTH]} ({manifest.sweep_id[:4]})",
        mode,
        {"searchFilter": query, "runsHiddenMode": "SHOW_ALL"} | state,
    )


def _build_table(
    manifest: Manifest, datasets: list[str], algorithms: list[str], level: str
) -> State:
    """Select a column for each axis that varies, and for the search space of a single algorithm."""
    params = ["dataset", "algorithm"]
    if level == "trial":
        params += (
            ["trial", "folds", "train_rows"] if has_shared_trials(manifest) else ["fold", "trial"]
        )
    params += [LEARNING_RATE, N_ESTIMATORS]
    for algorithm in algorithms:
        record = manifest.algorithms[algorithm]
        axes = record.axes | record.space if len(algorithms) == 1 else record.axes
        params += [format_param_key(axis) for axis, values in axes.items() if len(values) > 1]
    scores = [name for dataset in datasets for name in (manifest.datasets[dataset].metric, "mse")]
    metrics = [f"{part}_{name}" for name in scores for part in ("valid", "test")]
    columns = [f"tags.`{SELECTION_TAG}`"]
    columns += [f"params.`{name}`" for name in params]
    columns += [f"metrics.`{name}`" for name in [*metrics, "train_time_s"]]
    return {"selectedColumns": list(dict.fromkeys(columns))}


def _build_trial_charts(manifest: Manifest, algorithm: str, score: str) -> State:
    """Plot `score` against all hyperparameters in parallel coordinates, then against each."""
    params = [
        f"log10_{name}" if name == LEARNING_RATE else format_param_key(name)
        for name in manifest.algorithms[algorithm].space
    ]
    params.append(f"log10_{N_ESTIMATORS}")
    charts: list[State] = [
        {"type": "PARALLEL", "selectedParams": params, "selectedMetrics": [score]}
    ]
    for name in params[:8]:  # the view must fit in an experiment tag
        axes = {"xaxis": {"key": name, "type": "PARAM"}, "yaxis": {"key": score, "type": "METRIC"}}
        charts.append({"type": "SCATTER"} | axes)
    return _build_charts(charts, "Trials")


def _build_line_chart(metric: str) -> State:
    return {
        "type": "LINE",
        "metricKey": f"curve/{metric}",
        "xAxisKey": "step",
        "xAxisScaleType": "log",
        "scaleType": "linear",
        "lineSmoothness": 0,
        "useGlobalXaxisKey": False,
    }


def _build_charts(charts: list[State], title: str = "Fold means") -> State:
    flags = {"deleted": False, "isGenerated": False}
    section = {"uuid": "main", "name": title, "display": True, "isReordered": False}
    layout = {"metricSectionId": "main", "runsCountToCompare": _MAX_CHARTED_RUNS}
    return {
        "isAccordionReordered": True,
        "compareRunSections": [section | flags | {"columns": 1, "cardHeight": 360}],
        "compareRunCharts": [
            chart | flags | layout | {"uuid": f"chart-{index}"}
            for index, chart in enumerate(charts)
        ],
    }
