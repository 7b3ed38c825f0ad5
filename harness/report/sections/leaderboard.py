"""A dataset's leaderboard, with each algorithm compared with the recommended one."""

from collections.abc import Iterator
from math import isfinite

from harness.analysis.leaderboard import LeaderboardEntry
from harness.analysis.significance import PairwiseComparison, compare_pairwise, compare_with_peers
from harness.analysis.statistics import Estimate
from harness.formatting import format_count
from harness.report import charts
from harness.report.colors import MUTED
from harness.report.dataset_report import COST_COLUMNS, DatasetReport, format_costs
from harness.report.document import (
    Alert,
    AlgorithmLabel,
    Block,
    BoldText,
    CollapsedSection,
    Figure,
    Footnote,
    Section,
    TableRow,
    TextTable,
)
from harness.report.formats import (
    MISSING,
    STATUS_LABELS,
    format_number,
    format_p_value,
    format_ratio,
)
from harness.report.recommendation import format_entry_score, format_rmse, needs_rmse
from harness.training.metrics import METRICS

type Comparisons = dict[LeaderboardEntry, PairwiseComparison]


def build_warnings(report: DatasetReport) -> list[Alert]:
    """Return the warnings about the dataset of `report`, such as possible data leakage."""
    return [Alert(warning, "Warning:") for warning in report.board.record.warnings]


def build_leaderboard_section(report: DatasetReport) -> Section | None:
    """Return the leaderboard. Without model selection, only the peer comparison, if any."""
    board, peers = report.board, _build_peer_comparison(report)
    recommended = next((e for e in board.scored if report.is_recommended(e.algorithm)), None)
    if recommended is None:
        return peers
    comparisons = {each.entry: each for each in compare_pairwise(board, recommended)}
    blocks: list[Block] = [*build_warnings(report), *_build_score_table(report, comparisons)]
    if comparisons:
        blocks.append(_build_interval_figure(report, comparisons))
    blocks.append(_build_hyperparameter_table(report))
    if peers:
        blocks.append(peers)
    return Section("Leaderboard", blocks, f"leaderboard-{report.anchor}")


def _build_score_table(report: DatasetReport, comparisons: Comparisons) -> Iterator[Block]:
    board, score_format = report.board, report.score_format
    rows: list[TableRow] = []
    for entry in board.entries:
        interval = score_format.format_interval(entry.score) if entry.is_scored else MISSING
        columns: dict[str, str | AlgorithmLabel] = {
            "Algorithm": report.create_label(
                entry.algorithm, report.is_recommended(entry.algorithm)
            ),
            f"Test {board.metric.label}": format_entry_score(board, entry),
            "95% interval": interval,
        }
        if needs_rmse(board):
            columns["RMSE"] = format_rmse(board, entry)
        comparison = comparisons.get(entry)
        columns["Holm p"] = format_p_value(comparison.adjusted_p) if comparison else MISSING
        columns["Expected on new rows"] = ""
        if report.recommendation and report.is_recommended(entry.algorithm):
            expected = score_format(report.recommendation.expected.mean)
            columns["Expected on new rows"] = BoldText(expected)
        rows.append(list(columns.values()))
    yield TextTable(list(columns), rows, "l" + "r" * (len(columns) - 1))
    notes = [
        "Each fold's score is of hyperparameters selected without its test rows.",
        "The p-values compare with the recommended model.",
        report.describe_calibration(board.metric),
        *dict.fromkeys(entry.score.caveat for entry in board.scored),
    ]
    yield Footnote(" ".join(filter(None, notes)))


def _build_hyperparameter_table(report: DatasetReport) -> TextTable:
    rows: list[TableRow] = []
    for entry in report.board.entries:
        if entry.cell and not entry.stop_reason:
            label = report.create_label(entry.algorithm, report.is_recommended(entry.algorithm))
            text = report.format_hyperparameters(entry.cell)
            if entry.failed_cells:
                text += f" ({format_count(entry.failed_cells, 'other cell')} failed)"
            rows.append([label, text, *format_costs(entry.cell)])
    return TextTable(["Algorithm", "Selected hyperparameters", *COST_COLUMNS], rows, "llrrr")


def _build_interval_figure(report: DatasetReport, comparisons: Comparisons) -> Figure:
    board = report.board
    panels = {
        f"Test {board.metric.label}": {entry: entry.score for entry in board.scored},
        "Behind the recommended by": {
            entry: comparisons[entry].difference if entry in comparisons else Estimate(0)
            for entry in board.scored
        },
    }
    rows: list[charts.Row] = [
        {
            "panel": panel,
            "name": str(report.create_label(entry.algorithm, entry not in comparisons)),
            "algorithm": report.format_name(entry.algorithm, board.metric),
            "low": estimate.low,
            "mean": estimate.mean,
            "high": estimate.high,
            "tooltip": f"{entry.algorithm}: {report.score_format.format_estimate(estimate)}",
            "is_recommended": entry not in comparisons,
        }
        for panel, estimates in panels.items()
        for entry, estimate in estimates.items()
        if abs(estimate.mean) < charts.MAX_MAGNITUDE
    ]
    y, height = charts.encode_wrapped_labels(rows)
    y["scale"] = {"domain": list(dict.fromkeys(row["label"] for row in rows))}
    styles = report.get_legend_styles(entry.algorithm for entry in board.scored)
    style = charts.encode_algorithms(styles, has_legend=False)
    mean = charts.encode_number(
        "mean",
        title=None,
        scale={"zero": False, "nice": False, "padding": 10},
        axis=charts.build_score_axis([board.scored[0].score.mean]),
    )
    interval = {"x": mean | {"field": "low"}, "x2": {"field": "high"}, "color": style["color"]}
    layers = [
        charts.build_layer("rule", {"x": mean}, "datum.is_recommended", color=MUTED),
        charts.build_layer("rule", {"y": y, **interval}, strokeWidth=2),
        charts.build_layer(
            "point",
            {"x": mean, "y": y, **style},
            filled=True,
            size=110,
            opacity=1,
            description=charts.TOOLTIP,
        ),
    ]
    chart = charts.build_faceted_chart(
        layers,
        rows,
        height,
        190,
        axis_width=charts.estimate_axis_width(rows),
        independent_scales="x",
    )
    caption = ""
    if len(board.record.splits) > 1:
        caption = "Lines are 95% intervals. The differences are paired over the same folds."
    return report.create_figure("leaderboard", "Scores and differences", chart, caption)


def _build_peer_comparison(report: DatasetReport) -> CollapsedSection | None:
    comparisons = compare_with_peers(report.board, report.manifest.algorithms)
    if not comparisons:
        return None
    advantage = f"Advantage in {report.board.metric.label}"
    header = ["From scratch", "Library", advantage, "95% interval", "Time ratio"]
    rows: list[TableRow] = []
    for comparison in comparisons:
        ratio = format_ratio(comparison.time_ratio)
        if isfinite(comparison.time_ratio) and comparison.time_ratio < 0.9:
            ratio += f" ({format_ratio(1 / comparison.time_ratio)} as fast)"
        rows.append(
            [
                report.create_label(comparison.scratch),
                report.create_label(comparison.library),
                report.score_format.format_signed(comparison.difference.mean),
                report.score_format.format_interval(comparison.difference),
                ratio,
            ]
        )
    note = (
        "A positive advantage favors the from-scratch algorithm. The time ratio is its training "
        "time over the library's, on the same cells."
    )
    table = TextTable(header, rows, "llrrr")
    return CollapsedSection("Scratch against library", [table, Footnote(note)])


def build_cell_scores(report: DatasetReport) -> Iterator[Block]:
    """Yield the table of every cell's test score, for a sweep without validation rows."""
    board = report.board
    mse = METRICS[board.record.task]["mse"]
    rows: list[TableRow] = []
    for entry, cell in zip(board.entries, board.cells, strict=True):
        score = STATUS_LABELS.get(cell.status) or format_number(entry.score.mean, 4)
        scores = {f"Test {board.metric.label}": score}
        if len(board.record.splits) > 1:
            scores["95% interval"] = report.score_format.format_interval(entry.score)
        if board.metric != mse:
            scores[f"Test {mse.label}"] = format_number(cell.mean.test_mse, 4)
        name = report.format_name(cell.algorithm, mse)
        label = AlgorithmLabel(name, report.styles[cell.algorithm])
        hyperparameters = report.format_hyperparameters(cell)
        rows.append([label, hyperparameters, *scores.values(), *format_costs(cell)])
    header = ["Algorithm", "Hyperparameters", *scores, *COST_COLUMNS]
    yield TextTable(header, rows, "ll" + "r" * (len(header) - 2))
    if note := report.describe_calibration(mse):
        yield Footnote(note)
