"""A dataset's validation scores against training time, with the Pareto front."""

from harness.analysis.cells import Cell
from harness.analysis.costs import compute_pareto_front, list_timed_cells, select_best_by_budget
from harness.formatting import format_count
from harness.report import charts
from harness.report.colors import FOREGROUND, MUTED
from harness.report.dataset_report import COST_COLUMNS, DatasetReport, format_costs
from harness.report.document import Block, CollapsedSection, Section, TableRow, TextTable
from harness.report.formats import format_duration

# With more cells than this, the chart shows only the best fraction of them.
_MAX_UNFILTERED_CELLS, _SHOWN_FRACTION = 20, 0.75


def build_cost_section(report: DatasetReport) -> Section | None:
    """Return the chart and the best cell for each time budget, if any cell has a score and time."""
    board = report.board
    if not (front := compute_pareto_front(board)):
        return None
    cells = list_timed_cells(board)
    fraction = _SHOWN_FRACTION if len(cells) > _MAX_UNFILTERED_CELLS else 1
    cutoff = charts.compute_score_cutoff(board, (cell.mean.valid for cell in cells), fraction)
    to_loss = board.metric.to_loss
    shown = [cell for cell in cells if to_loss(cell.mean.valid) <= to_loss(cutoff)]
    sentences = ["Large markers are the Pareto front: no faster cell scores as well."]
    if report.recommended_cell in shown:
        sentences.append("The orange star is the recommended model.")
    if omitted_count := len(cells) - len(shown):
        sentences.append(f"The chart omits the worst {format_count(omitted_count, 'cell')}.")
    chart = _build_front_chart(report, shown, front)
    blocks: list[Block] = [
        report.create_figure("front", "Score against training time", chart, *sentences),
        CollapsedSection(
            "The best cell for each time budget", [_build_budget_table(report, front)]
        ),
    ]
    return Section("Score against time", blocks, f"time-{report.anchor}")


def _build_budget_table(report: DatasetReport, front: list[Cell]) -> TextTable:
    score_title = f"Validation {report.board.metric.label}"
    header = ["Time budget", "Algorithm", "Hyperparameters", score_title, *COST_COLUMNS]
    rows: list[TableRow] = [
        [
            format_duration(budget),
            report.create_label(cell.algorithm, cell is report.recommended_cell),
            report.format_hyperparameters(cell),
            report.score_format(cell.mean.valid),
            *format_costs(cell),
        ]
        for budget, cell in select_best_by_budget(front).items()
    ]
    return TextTable(header, rows, "rllrrrr")


def _build_front_chart(report: DatasetReport, cells: list[Cell], front: list[Cell]) -> charts.Spec:
    metric = report.board.metric
    rows = [
        {
            "algorithm": report.format_name(cell.algorithm, metric),
            "time": cell.train_time_s,
            "score": cell.mean.valid,
            "is_on_front": cell in front,
            "is_recommended": cell is report.recommended_cell,
            "tooltip": report.format_tooltip(cell),
        }
        for cell in sorted(cells, key=lambda cell: cell in front)
    ]
    x_domain = charts.compute_log_domain(cell.train_time_s for cell in cells)
    y_domain = charts.compute_linear_domain(cell.mean.valid for cell in cells)
    position = {
        "x": charts.encode_log("time", x_domain, "Training time (s)"),
        "y": charts.encode_linear("score", y_domain, f"Validation {metric.label}"),
    }
    style = charts.encode_algorithms(report.get_legend_styles(cell.algorithm for cell in cells))
    layers = [
        charts.build_layer(
            "line",
            position,
            "datum.is_on_front",
            interpolate="step-after",
            color=MUTED,
            strokeWidth=1.5,
            clip=True,
        ),
        charts.build_star_layer(position, size=700, clip=True),
        charts.build_layer(
            "point",
            position | style,
            charts.build_legend_filter("algorithm"),
            filled=True,
            clip=True,
            size={"expr": "datum.is_on_front ? 150 : 55"},
            opacity={"expr": "datum.is_on_front ? 1 : 0.6"},
            stroke={"expr": f"datum.is_on_front ? '{FOREGROUND}' : null"},
            strokeWidth=1,
            description=charts.TOOLTIP,
        ),
    ]
    return charts.enable_zoom(charts.build_layered_chart(layers, rows, 320))
