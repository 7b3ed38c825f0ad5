"""Hyperparameter tuning: its gain over the defaults, its progress, and parameter importance."""

from collections.abc import Iterator
from math import isnan

import pandas as pd

from harness.analysis.leaderboard import LeaderboardEntry
from harness.analysis.statistics import ALPHA
from harness.analysis.trials import MIN_IMPORTANCE_CONFIGS, TuningHistory
from harness.report import charts
from harness.report.dataset_report import DatasetReport
from harness.report.document import (
    Block,
    BulletList,
    CodeBlock,
    CollapsedSection,
    Figure,
    Footnote,
    Paragraph,
    Section,
    TableRow,
    TextTable,
    sanitize_text,
)
from harness.report.formats import MISSING, format_duration
from harness.report.recommendation import describe_members
from harness.report.sections.method import has_time_limit
from harness.report.snippet import generate_estimator_code
from harness.storage.results import SPLIT_KEY

_MORE_TIME_HELPS = "More time would probably help."
_NO_EVIDENCE = "There is no evidence that more time would help."


def build_progress_blocks(report: DatasetReport) -> Iterator[Block]:
    """Yield the chart of score against tuning time, and whether more time would help."""
    histories = {history.algorithm: history for history in report.tuning_histories}
    progress = {name: history.compute_scores_by_time() for name, history in histories.items()}
    progress = {name: points for name, points in progress.items() if len(points)}
    candidates = [entry for entry in report.board.scored if entry.algorithm in progress]
    if candidates:
        entry = max(candidates, key=lambda entry: report.is_recommended(entry.algorithm))
        if any(len(points) > 1 for points in progress.values()):
            yield _build_progress_figure(report, progress, entry)
        if not has_time_limit(report.manifest):
            yield _assess_time_budget(report, histories[entry.algorithm])
    # Under a time limit the second half lowers the learning rate, so its gain predicts nothing.
    if has_time_limit(report.manifest) and (recommendation := report.recommendation):
        if recommendation.is_time_limited:
            yield Paragraph("The time limit cut the search short.", _MORE_TIME_HELPS)
        else:
            yield Paragraph(
                "The search had time to explore the recommended model's hyperparameters, and to "
                "refit it at a lower learning rate where it has one.",
                _NO_EVIDENCE,
            )


def _assess_time_budget(report: DatasetReport, history: TuningHistory) -> Paragraph:
    """Compare each fold's final selection with its selection after half of its tuning time."""
    board, name = report.board, history.algorithm
    incumbents = history.incumbents
    by_split = incumbents.groupby(SPLIT_KEY)
    final = by_split.tail(1)
    if truncated_count := int((final["stop"] == "budget").sum()):
        return Paragraph(
            f"The time budget ended the selected {name} fit before early stopping did, in "
            f"{truncated_count} of {len(final)} folds.",
            _MORE_TIME_HELPS,
        )
    total_s = history.rows.groupby(SPLIT_KEY)["spent_s"].transform("max")[incumbents.index]
    is_early = (incumbents["spent_s"] <= total_s / 2) | (by_split.cumcount() == 0)
    final_scores, halfway_scores = (
        rows.groupby(SPLIT_KEY)[f"test_{history.metric}"].last(skipna=False).to_numpy()
        for rows in (incumbents, incumbents[is_early])
    )
    gain = board.estimate_difference(final_scores, halfway_scores)
    return Paragraph(
        f"For {name}, the gain in test {board.metric.label} over the second half of the tuning "
        f"time was {report.score_format.format_estimate(gain, '95% interval ')}.",
        _MORE_TIME_HELPS if gain.low > 0 else _NO_EVIDENCE,
    )


def _build_progress_figure(
    report: DatasetReport, progress: dict[str, pd.DataFrame], entry: LeaderboardEntry
) -> Figure:
    """Plot `progress` by algorithm, over a band that is the interval of the score of `entry`."""
    metric = report.board.metric
    rows = [
        {
            "algorithm": report.format_name(name, metric),
            "time": point.spent_s,
            "score": point.test,
            "is_last": index == len(points) - 1,
            "tooltip": f"{name} after {point.spent_s:.2g} s: {report.score_format(point.test)}",
        }
        for name, points in progress.items()
        for index, point in enumerate(points.itertuples())
    ]
    # The worst scores, from the first trials, would compress the rest of the axis.
    scores = pd.Series([row["score"] for row in rows])
    shown = list(scores.quantile([0.1, 1] if metric.higher_is_better else [0, 0.9]))
    shown += [row["score"] for row in rows if row["is_last"]]
    y_domain = charts.compute_linear_domain([*shown, entry.score.low, entry.score.high])
    x_domain = charts.compute_log_domain(row["time"] for row in rows)
    y = charts.encode_linear("score", y_domain, f"Test {metric.label}")
    position = {"x": charts.encode_log("time", x_domain, "Tuning time per fold (s)"), "y": y}
    style = charts.encode_algorithms(report.get_legend_styles(progress))
    is_shown = charts.build_legend_filter("algorithm")
    layers = [
        charts.build_layer(
            "point",
            position | style,
            is_shown,
            filled=True,
            clip=True,
            size=90,
            opacity={"expr": "datum.is_last ? 1 : 0"},
            description=charts.TOOLTIP,
        ),
        charts.build_layer(
            "line",
            position | {"color": style["color"]},
            is_shown,
            interpolate="step-after",
            clip=True,
        ),
    ]
    caption = "Each fold's best trial so far by its validation rows, scored on its test rows."
    if not isnan(entry.score.low):
        color = report.styles[entry.algorithm].color
        band = charts.build_layer(
            "rect", {"y": y, "y2": {"field": "high"}}, color=color, opacity=0.1
        )
        interval = {"score": entry.score.low, "high": entry.score.high}
        layers.insert(0, band | {"data": {"values": [interval]}})
        label = report.create_label(entry.algorithm, report.is_recommended(entry.algorithm))
        caption += f" The band is the 95% interval of the final score of {label}."
    chart = charts.build_layered_chart(layers, rows, 280)
    return report.create_figure("progress", "Score against time spent", chart, caption)


def build_tuning_section(report: DatasetReport) -> Section | None:
    """Return each algorithm's gain from tuning and its code; None for a grid."""
    board = report.board
    if not (histories := {history.algorithm: history for history in report.tuning_histories}):
        return None
    entries = [entry for entry in board.scored if entry.algorithm in histories]
    header = ["Algorithm", "Defaults", "Tuned", "Gain (95% interval)", "Trials", "Time per fold"]
    rows = [_format_gain_row(report, entry, histories[entry.algorithm]) for entry in entries]
    blocks: list[Block] = [
        TextTable(header, rows, "lrrrrr"),
        Footnote(f"Scores are test {board.metric.label}."),
    ]
    if figure := _build_importance_figure(report):
        blocks.append(figure)
    for cell in filter(None, (entry.cell for entry in board.scored)):
        if cell.ensemble and cell is not report.recommended_cell:
            members = describe_members(report.manifest, cell)
            items = BulletList([Paragraph(text, label) for label, text in members])
            blocks.append(CollapsedSection(f"Members of {cell.algorithm}", [items]))
        if code := generate_estimator_code(report.manifest, board.dataset, cell):
            title = f"Tuned {cell.algorithm} in Python"
            blocks.append(CollapsedSection(title, [CodeBlock(code, "python")]))
    return Section("Tuning", blocks, f"tuning-{report.anchor}")


def _format_gain_row(
    report: DatasetReport, entry: LeaderboardEntry, history: TuningHistory
) -> TableRow:
    board, trials, defaults = report.board, history.rows, history.get_default_scores()
    default_score = MISSING
    if len(defaults):
        default_score = report.score_format(board.estimate_score(defaults).mean)
    if ((trials["origin"] == "defaults") & (trials["stop"] == "budget")).any():
        default_score += " (stopped by the budget)"
    gain = MISSING
    if len(defaults) == len(entry.folds):
        gain = report.score_format.format_estimate(board.estimate_difference(entry.folds, defaults))
    return [
        report.create_label(entry.algorithm, report.is_recommended(entry.algorithm)),
        default_score,
        report.score_format(entry.score.mean),
        gain,
        str(trials["trial"].nunique()),
        format_duration(trials.groupby(SPLIT_KEY)["spent_s"].max().mean()),
    ]


def _build_importance_figure(report: DatasetReport) -> Figure | None:
    higher_is_better = report.board.metric.higher_is_better
    rows = [
        {
            "panel": sanitize_text(history.algorithm),
            "name": sanitize_text(name),
            "value": share,
            "tooltip": f"{name}: {share:.0%}",
        }
        for history in report.tuning_histories
        for name, share in history.compute_importances(higher_is_better).items()
    ]
    if not rows:
        return None
    return report.create_figure(
        "parameters",
        "Hyperparameter importance",
        charts.build_bar_chart(rows),
        "The share of the variance in validation rank that each hyperparameter explains. Only "
        f"those that beat shuffled scores are shown (p < {ALPHA}), and only where at least "
        f"{MIN_IMPORTANCE_CONFIGS} configurations were tried. A scheduled learning rate is "
        "excluded.",
    )
