"""A dataset's grid: learning rate × size heatmaps on one color scale, and a table of its cells."""

from collections import Counter
from math import isfinite, nan
from operator import itemgetter
from typing import Any

import numpy as np

from harness.analysis.cells import Cell
from harness.formatting import format_count
from harness.records import LEARNING_RATE, N_ESTIMATORS
from harness.report import charts
from harness.report.colors import BACKGROUND, BORDER, HIGHLIGHT, SCORE_COLORS
from harness.report.dataset_report import COST_COLUMNS, DatasetReport, format_costs
from harness.report.document import (
    RECOMMENDED_SUFFIX,
    CollapsedSection,
    Section,
    SortableTable,
    TextTable,
    capitalize_first_letter,
)
from harness.report.formats import (
    MISSING,
    STATUS_LABELS,
    format_number,
    format_param_value,
    format_params,
)

_COLORED_FRACTION = 0.8  # of the cells; the rest get the color of the worst of these
_ROW_HEIGHT = 26
_DIGIT_WIDTH = 6.2
# At this luminance black and white both have a contrast of 4.58:1.
_LABEL_COLOR = "luminance(scale('fill', datum.score)) > 0.179 ? 'black' : 'white'"


def build_grid_section(report: DatasetReport) -> Section:
    """Return the heatmaps and the table of cells, or only the table if there is no grid."""
    board = report.board
    table = CollapsedSection("Every cell", [_build_cell_table(report)])
    panel_sizes = Counter(cell.hyperparameters.without_learning_rate for cell in board.cells)
    has_scores = any(isfinite(_get_score(report, cell)) for cell in board.cells)
    if not has_scores or max(panel_sizes.values()) == 1:
        return table
    caption = "Darker is better."
    if report.recommended_cell:
        caption += " Each algorithm's best cell is outlined, and the star is the recommended model."
    title = f"{_get_score_title(report)} by learning_rate and n_estimators"
    figure = report.create_figure("heatmaps", title, _build_heatmaps(report), caption)
    return Section("The grid", [figure, table], f"grid-{report.anchor}")


def _get_score(report: DatasetReport, cell: Cell) -> float:
    score = cell.selection_score if report.board.has_model_selection else cell.mean.test
    return score if abs(score) < charts.MAX_MAGNITUDE else nan


def _get_score_title(report: DatasetReport) -> str:
    if report.board.has_model_selection:
        return capitalize_first_letter(report.selection_label)
    return f"Test {report.board.metric.label}"


def _build_heatmaps(report: DatasetReport) -> charts.Spec:
    board = report.board
    order = {entry.algorithm: index for index, entry in enumerate(board.entries)}
    best_cells = {entry.cell for entry in board.scored} if board.has_model_selection else set()
    rows: list[charts.Row] = [
        _build_tile(report, cell) | {"is_best": cell in best_cells}
        for cell in sorted(board.cells, key=lambda cell: order[cell.algorithm])
    ]
    label_width = _DIGIT_WIDTH * max(len(row["label"]) for row in rows) + 2
    sizes, rates = _list_ticks(rows, "size_tick", "size"), _list_ticks(rows, "rate_tick", "rate")
    height = _ROW_HEIGHT * max(map(len, rates.values()))
    panel = "[indexof(titles, parent.panel)]"
    position = {
        "x": {
            "field": "size_tick",
            "type": "ordinal",
            "title": N_ESTIMATORS,
            "scale": {"domain": {"expr": f"sizes{panel}"}},
            "axis": {"labelAngle": 0, "labelOverlap": "greedy"},
        },
        "y": {
            "field": "rate_tick",
            "type": "ordinal",
            "title": LEARNING_RATE,
            "scale": {
                "domain": {"expr": f"rates{panel}"},
                "range": [height, {"expr": f"{height} - {_ROW_HEIGHT} * length(rates{panel})"}],
            },
        },
    }
    tile_width = "child_width / length(sizes[indexof(titles, datum.panel)])"
    tile = {"stroke": BACKGROUND, "strokeWidth": 1, "description": charts.TOOLTIP}
    scored, unscored = "isValid(datum.score)", "!isValid(datum.score)"
    labels, label_fits = position | {"text": {"field": "label"}}, f"{tile_width} >= {label_width}"
    layers = [
        charts.build_layer("rect", position, unscored, fill=BORDER, **tile),
        charts.build_layer("rect", position | {"fill": _encode_fill(report)}, scored, **tile),
        charts.build_layer("text", labels, label_fits, scored, color={"expr": _LABEL_COLOR}),
        charts.build_layer("text", labels, label_fits, unscored),
        charts.build_layer(
            "rect", position, "datum.is_best", filled=False, stroke=HIGHLIGHT, strokeWidth=3
        ),
        charts.build_star_layer(
            position, xOffset={"expr": f"{tile_width} / 2 - 1"}, yOffset=2 - _ROW_HEIGHT / 2
        ),
    ]
    min_width = max(round(max(map(len, sizes.values())) * (label_width + 3)), 170)
    chart = charts.build_faceted_chart(layers, rows, height, min_width, independent_scales="xy")
    signals = {"titles": list(sizes), "sizes": list(sizes.values()), "rates": list(rates.values())}
    return chart | {"params": [{"name": name, "value": value} for name, value in signals.items()]}


def _list_ticks(rows: list[charts.Row], tick_field: str, sort_field: str) -> dict[str, list[str]]:
    """Return each panel's sorted tick labels; algorithms can have different grids."""
    ticks: dict[str, dict[str, None]] = {row["panel"]: {} for row in rows}
    for row in sorted(rows, key=itemgetter(sort_field)):
        ticks[row["panel"]][row[tick_field]] = None
    return {panel: list(labels) for panel, labels in ticks.items()}


def _build_tile(report: DatasetReport, cell: Cell) -> charts.Row:
    hyperparameters = cell.hyperparameters
    rate, size = hyperparameters.learning_rate, 0 if cell.is_stopped else cell.n_estimators
    size_tick = f"{size:,}" if size else "auto"
    variant = hyperparameters.without_learning_rate
    return {
        "panel": report.format_panel_title(variant, report.board.metric),
        "rate": rate or 0,
        "rate_tick": format_param_value(rate) if rate else "none",
        "size": size,
        "size_tick": size_tick if report.has_trees(cell.algorithm) else "none",
        "score": _get_score(report, cell),
        "label": _format_tile_label(report, cell),
        "tooltip": report.format_tooltip(cell),
        "is_recommended": cell is report.recommended_cell,
    }


def _format_tile_label(report: DatasetReport, cell: Cell) -> str:
    score, board = _get_score(report, cell), report.board
    if cell.status != "ok":
        return cell.status
    if not isfinite(score):
        return MISSING if cell.mean.test_mse < charts.MAX_MAGNITUDE else "∞"
    label = report.score_format(score)
    typical_label = report.score_format(board.scored[0].score.mean) if board.scored else ""
    if len(label) > len(typical_label) + 1:
        label = min(format_number(score, 2), label, key=len)
    return f"{label} ({format_count(cell.n_estimators, 'tree')})" if cell.is_stopped else label


def _encode_fill(report: DatasetReport) -> charts.Spec:
    board, higher_is_better = report.board, report.board.metric.higher_is_better
    scores = [score for cell in board.cells if isfinite(score := _get_score(report, cell))]
    best = max(scores) if higher_is_better else min(scores)
    # The scale ends at the first candidate that differs from the best score.
    candidates = [
        charts.compute_score_cutoff(board, scores, _COLORED_FRACTION),
        charts.compute_score_cutoff(board, scores, 1),
        best + (-1 if higher_is_better else 1) * (abs(best) / 10 or 1),
    ]
    worst = next(end for end in candidates if not np.isclose(end, best, rtol=1e-4, atol=0))
    domain = sorted([worst, best])
    colors = SCORE_COLORS if higher_is_better else SCORE_COLORS[::-1]
    legend = {
        "title": _get_score_title(report),
        "values": domain,
        "labelExpr": f"datum.value == {float(best)!r} ? '{report.score_format(best)}' "
        f": '{report.score_format(worst)} or worse'",
        "gradientLength": 220,
        "gradientThickness": 10,
    }
    scale = {"domain": domain, "range": colors, "clamp": True}
    return charts.encode_number("score", scale=scale, legend=legend)


def _build_cell_table(report: DatasetReport) -> SortableTable:
    board = report.board
    cells = sorted(board.cells, key=lambda cell: board.metric.to_loss(cell.selection_score))
    rows = [_format_cell_row(report, cell) for cell in cells]
    header = [name for name in rows[0] if any(row[name][0] != MISSING for row in rows)]
    text_columns = ("Algorithm", "Other hyperparameters", "Status")
    alignment = "".join("l" if name in text_columns else "r" for name in header)
    return SortableTable(
        TextTable(header, [[row[name][0] for name in header] for row in rows], alignment),
        sort_keys=[[row[name][1] for name in header] for row in rows],
        search_terms=[_list_search_terms(report, cell) for cell in cells],
        file_name="cells.csv",
    )


def _format_cell_row(report: DatasetReport, cell: Cell) -> dict[str, tuple[str, Any]]:
    """Return the text and the sort key of each column."""
    metric_label, rate = report.board.metric.label, cell.hyperparameters.learning_rate
    size = str(cell.n_estimators) if report.has_trees(cell.algorithm) else MISSING
    other_axes = report.format_other_axes(cell.hyperparameters)
    name = str(report.create_label(cell.algorithm, cell is report.recommended_cell))
    costs = [cell.train_time_s, cell.predict_us_per_row, cell.model_bytes]
    return {
        "Algorithm": (name, cell.algorithm),
        LEARNING_RATE: (MISSING if rate is None else format_param_value(rate), rate),
        N_ESTIMATORS: (size, cell.n_estimators),
        "Other hyperparameters": (other_axes or MISSING, other_axes),
        f"Validation {metric_label}": (report.score_format(cell.mean.valid), cell.mean.valid),
        f"Test {metric_label}": (report.score_format(cell.mean.test), cell.mean.test),
        **dict(zip(COST_COLUMNS, zip(format_costs(cell), costs, strict=True), strict=True)),
        "Status": (STATUS_LABELS.get(cell.status, MISSING), cell.status),
    }


def _list_search_terms(report: DatasetReport, cell: Cell) -> str:
    """Return what identifies `cell`. Scores and costs are omitted, so "20" never finds "20 ms"."""
    terms = [cell.algorithm, report.format_hyperparameters(cell)]
    if report.has_trees(cell.algorithm):
        terms.append(format_params({"trees": cell.n_estimators}))
    if cell.status != "ok":
        terms += [cell.status, STATUS_LABELS[cell.status]]
    if cell is report.recommended_cell:
        terms.append(RECOMMENDED_SUFFIX)
    return " ".join(terms)
