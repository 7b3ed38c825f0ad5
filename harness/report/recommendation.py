"""The recommendation as text, shared by the terminal, the report and MLflow."""

from collections import defaultdict
from collections.abc import Iterator
from math import isfinite, nan

import pandas as pd

from harness.analysis.cells import Cell
from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry
from harness.analysis.segments import find_worst_segments, get_metric
from harness.analysis.selection import Recommendation
from harness.analysis.significance import compute_baseline_score
from harness.analysis.tradeoff import find_grid_edges, needs_deeper_trees
from harness.formatting import format_list
from harness.records import FEATURE_KINDS, LEARNING_RATE, N_ESTIMATORS, HyperparameterConfig
from harness.report.commands import build_longer_search_command, build_tune_command
from harness.report.document import CodeBlock
from harness.report.formats import (
    STATUS_LABELS,
    STOP_REASONS,
    ScoreFormat,
    format_duration,
    format_params,
)
from harness.storage.manifest import Manifest
from harness.storage.results import SweepResults
from harness.training.metrics import METRICS

type Line = tuple[str, str]  # a label and its text

_TOP_FEATURE_COUNT = 3
_RMSE = METRICS["regression"]["rmse"]
# The constant prediction that is optimal for each metric.
_BASELINE_NAMES = {
    "regression": {
        **dict.fromkeys(["mse", "rmse", "r2", "poisson_deviance"], "mean"),
        "mae": "median",
        "rmsle": "mean of the log target",
        "pinball": "quantile",
    },
    "classification": {
        **dict.fromkeys(
            ["log_loss", "mse", "roc_auc", "average_precision", "lift"], "class priors"
        ),
        **dict.fromkeys(["balanced_accuracy", "f1"], "best constant label"),
        "accuracy": "majority class",
    },
}


def create_score_format(board: Leaderboard) -> ScoreFormat:
    """Return the format of all scores on `board`."""
    typical = board.scored[0].score.mean if board.scored else nan
    return ScoreFormat.from_typical_score(typical, board.metric)


def needs_rmse(board: Leaderboard) -> bool:
    """Return whether `board` needs RMSE beside its metric, as a score in the target's units."""
    return board.record.task == "regression" and board.metric.name != "rmse"


def format_rmse(board: Leaderboard, entry: LeaderboardEntry) -> str:
    """Format the test RMSE of `entry`, in one notation for all entries of `board`."""
    typical = board.scored[0].rmse if board.scored else nan
    return ScoreFormat.from_typical_score(typical, _RMSE)(nan if entry.stop_reason else entry.rmse)


def format_hyperparameters(manifest: Manifest, cell: Cell) -> str:
    """Format the searched parameters of `cell` as `name=value` pairs, or an ensemble's weights."""
    if not cell.ensemble:
        return _format_configuration(manifest, cell.hyperparameters, cell.n_estimators)
    return " + ".join(f"{member.weight:.2g} × {member.algorithm}" for member in cell.ensemble)


def format_model(manifest: Manifest, cell: Cell) -> str:
    """Format the algorithm of `cell`, followed by its hyperparameters."""
    separator = " of " if cell.ensemble else " "
    return cell.algorithm + separator + format_hyperparameters(manifest, cell)


def _format_configuration(manifest: Manifest, config: HyperparameterConfig, size: int) -> str:
    record, values = manifest.algorithms[config.algorithm], config.values
    searched = {**record.axes, **record.space}
    shown = {}
    if LEARNING_RATE in values:
        shown[LEARNING_RATE] = values[LEARNING_RATE]
    if N_ESTIMATORS not in record.not_applied:
        shown[N_ESTIMATORS] = size
    shown |= {name: value for name, value in values.items() if len(searched.get(name, ())) > 1}
    if manifest.is_tuning and len(values) == len(record.axes.keys() - {N_ESTIMATORS}):
        return f"{format_params(shown)} (otherwise defaults)" if shown else "(defaults)"
    return format_params(shown) or "(fixed hyperparameters)"


def describe_members(manifest: Manifest, cell: Cell) -> Iterator[Line]:
    """Yield the weight and the hyperparameters of each member, if `cell` is an ensemble."""
    for member in cell.ensemble:
        text = _format_configuration(manifest, member.to_hyperparameters(), member.n_estimators)
        yield f"Member with weight {member.weight:.2g}:", f"{member.algorithm} {text}"


def format_entry_score(board: Leaderboard, entry: LeaderboardEntry) -> str:
    """Format the score of `entry`; a stopped algorithm has its reason instead, as it is untuned."""
    if entry.stop_reason:
        return f"stopped: {STOP_REASONS[entry.stop_reason]}"
    return STATUS_LABELS.get(entry.status) or create_score_format(board)(entry.score.mean)


def get_dataset_rows(table: pd.DataFrame, dataset: str) -> pd.DataFrame:
    """Return the rows for `dataset` of an optional results `table`, which may have no columns."""
    return table if table.empty else table[table["dataset"] == dataset]


def describe_baseline(manifest: Manifest, board: Leaderboard) -> Line:
    """Return the baseline's label, which names its constant prediction, and its score."""
    name = _BASELINE_NAMES[board.record.task].get(board.metric.name, "best constant")
    if manifest.format_version < 3:  # these formats used one constant for all metrics
        if board.record.task == "regression":
            name = "mean"
        elif name != "class priors":
            name = "majority class"
    return f"Baseline ({name}):", create_score_format(board)(compute_baseline_score(board))


def describe_recommendation(
    results: SweepResults, board: Leaderboard, recommendation: Recommendation
) -> list[Line]:
    """Return `recommendation`, for the dataset of `board`, as (label, text) lines."""
    manifest, cell = results.manifest, recommendation.cell
    lines = [("Recommended:", format_model(manifest, cell)), *describe_members(manifest, cell)]
    lines += _describe_scores(manifest, board, recommendation)
    if threshold := _describe_threshold(manifest, board):
        lines.append(("Threshold:", threshold))
    lines += _describe_costs(manifest, recommendation)
    lines += _describe_alternatives(board, recommendation)
    if recommendation.is_time_limited:
        lines.append(("Limited by time:", "a longer search would probably improve this model"))
    lines += _describe_segments(results, board)
    lines += _describe_features(results, board)
    return lines


def _describe_segments(results: SweepResults, board: Leaderboard) -> Iterator[Line]:
    table, scoring = get_dataset_rows(results.segments, board.dataset), board.record.scoring
    if table.empty or scoring is None:
        return
    for error in table.loc[table["metric"] == "calibration_error", "score"]:
        yield "Calibration error:", f"{error:.3f}"
    scores = defaultdict(list)
    for row in find_worst_segments(table, scoring).itertuples():
        metric = get_metric(scoring, row.metric)
        score_format = ScoreFormat.from_typical_score(row.overall_score, metric)
        scores[f"{row.column} = {row.value}"].append(
            f"{metric.label} {score_format(row.score)} "
            f"(all rows: {score_format(row.overall_score)})"
        )
    clauses = [f"{segment}, with {format_list(texts)}" for segment, texts in scores.items()]
    if (table["column"] != "").any():
        yield "Worst segment:", "; ".join(clauses) or "none is significantly worse than all rows"


def _describe_features(results: SweepResults, board: Leaderboard) -> Iterator[Line]:
    plan = board.record.feature_plan
    gains = {gain.kind: gain.gain for gain in plan.gains or () if gain.gain}
    kinds = [
        f"{FEATURE_KINDS.get(kind, kind)} ({gains[kind]:.1%} lower loss)"
        if gains.get(kind, 0) > 0
        else FEATURE_KINDS.get(kind, kind)
        for kind in plan.kinds
    ]
    if kinds or gains:
        yield "Generated features:", format_list(kinds) or "none lowered the validation loss"
    score_format = create_score_format(board)
    importances = get_dataset_rows(results.importance, board.dataset)
    top_features = [
        f"{row.feature} ({score_format(row.importance)})"
        for row in importances[:_TOP_FEATURE_COUNT].itertuples()
        if row.importance > 0
    ]
    if top_features:
        yield "Top features by permutation importance:", format_list(top_features)


def _describe_scores(
    manifest: Manifest, board: Leaderboard, recommendation: Recommendation
) -> Iterator[Line]:
    score_format, first_score = create_score_format(board), board.scored[0].score.mean
    expected = score_format.format_estimate(recommendation.expected, "95% interval ")
    is_corrected = score_format(first_score) != score_format(recommendation.expected.mean)
    if is_corrected and board.recommends_first_entry:
        expected += f", corrected for selecting the best of {len(board.scored)}"
    yield f"Expected {board.metric.label} on new rows:", expected
    if latest := recommendation.latest:
        text = score_format.format_estimate(latest, "95% interval for the next period ")
        yield f"Latest period's {board.metric.label}:", text
    if caveat := recommendation.expected.caveat:
        yield "Uncertainty:", caveat
    if (rmse := recommendation.expected_rmse) and needs_rmse(board):
        rmse_format = ScoreFormat.from_typical_score(rmse.mean, _RMSE)
        yield f"RMSE in units of {board.record.target}:", rmse_format.format_estimate(rmse)
    label, baseline = describe_baseline(manifest, board)
    if recommendation.over_baseline.low <= 0:
        baseline += "; the model is not significantly better"
    yield label, baseline


def _describe_threshold(manifest: Manifest, board: Leaderboard) -> str:
    """Describe the threshold that `predict` uses by default; empty if it has none."""
    selection, scoring = manifest.selections.get(board.dataset), board.record.scoring
    if not (selection and scoring):
        return ""
    rule = selection.decision_rule
    if rule.threshold is None or rule.positive is None:
        return ""
    objective = "the lowest cost" if scoring.costs else board.metric.label
    return (
        f"predict gives {board.record.classes[rule.positive]} from a probability of "
        f"{rule.threshold:g}, selected on validation rows for {objective}; label metrics are "
        "scored at each fold's own threshold"
    )


def _describe_costs(manifest: Manifest, recommendation: Recommendation) -> Iterator[Line]:
    cell, cheapest = recommendation.cell, recommendation.cheapest
    if isfinite(cell.train_time_s):
        yield "Time:", _format_times(cell)
        text = "the recommended one"
        if cheapest is not cell:
            text = f"{format_model(manifest, cheapest)}; {_format_times(cheapest)}"
        yield "Cheapest model that is as good:", text


def _format_times(cell: Cell) -> str:
    text = f"{format_duration(cell.train_time_s)} to train"
    if isfinite(cell.predict_us_per_row):
        text += f", {format_duration(cell.predict_us_per_row / 1e6)} to predict a row"
    return text


def _describe_alternatives(board: Leaderboard, recommendation: Recommendation) -> Iterator[Line]:
    if recommendation.comparable and len(board.record.splits) == 1:
        yield "Not compared:", "a significance test needs more than one split"
    else:
        groups = {
            "No significant difference:": recommendation.comparable,
            "Probably behind:": recommendation.likely_worse,
            "Clearly behind:": recommendation.significantly_worse,
        }
        for label, names in groups.items():
            if names:
                yield label, format_list(names)
    if stopped := [entry.algorithm for entry in board.entries if entry.stop_reason]:
        yield "Stopped before being tuned, and not ranked:", format_list(stopped)


def suggest_further_search(manifest: Manifest, recommendation: Recommendation) -> CodeBlock | None:
    """Return the command of a search that would probably improve on `recommendation`, if any."""
    if recommendation.is_time_limited:
        return build_longer_search_command(manifest)
    if describe_grid_limits(manifest, recommendation.cell):
        return build_tune_command(manifest)
    return None


def describe_grid_limits(manifest: Manifest, cell: Cell) -> str:
    """Return why a search beyond the grid may improve on `cell`, or an empty string."""
    if manifest.is_tuning:
        return ""
    record = manifest.algorithms[cell.algorithm]
    reasons = []
    if edges := [f"the {end} {axis}" for axis, end in find_grid_edges(cell, record)]:
        reasons.append(f"has {format_list(edges)} on the grid")
    if needs_deeper_trees(cell, record):
        depth = cell.hyperparameters.values["max_depth"]
        reasons.append(f"needs many boosting rounds at max_depth={depth}")
    if not reasons:
        return ""
    return f"The grid may be too narrow: the recommended model {', and '.join(reasons)}."
