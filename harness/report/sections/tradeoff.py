"""The trade-off between the learning rate and the number of trees on one dataset."""

from collections import defaultdict
from collections.abc import Iterator
from math import isfinite, isnan
from statistics import median

import numpy as np

from harness.analysis.cells import Cell, select_best_cell
from harness.analysis.tradeoff import MIN_OPTIMA, Optimum, OptimumLocation, TradeOff
from harness.formatting import format_count, format_list
from harness.records import LEARNING_RATE, N_ESTIMATORS, Family
from harness.report import charts
from harness.report.colors import BACKGROUND, MUTED
from harness.report.commands import build_sweep_command
from harness.report.dataset_report import DatasetReport
from harness.report.document import (
    Block,
    CollapsedSection,
    Figure,
    Footnote,
    Paragraph,
    Section,
    TableRow,
    TextTable,
    sanitize_text,
)
from harness.report.formats import MISSING, ScoreFormat, format_duration, format_param_value

FAMILY_NAMES: dict[Family, str] = {
    "gradient_boosting": "gradient boosters",
    "adaboost": "AdaBoost variants",
    "custom": "other estimators",
}
format_slope = ScoreFormat(2)

_MAX_TREES = 100_000  # the largest `max_trees` that a sweep accepts
_MAX_RATE_TICKS = 10
_MAX_POINT_LABELS = 6
_REFERENCE_LABEL = "Half the rate, twice the trees"
_EXCLUSION_REASONS: dict[OptimumLocation, str] = {
    "last": "no minimum before the last round",
    "first": "minimum at the first round",
    "stopped": "boosting stopped early",
    "overshot": "far worse than a lower rate",
}


def select_best_cells_by_rate(report: DatasetReport) -> list[Cell]:
    """Return one algorithm's best cell at each learning rate, by the rule of the recommendation.

    The algorithm is the recommended one, or else the best that has several learning rates. The
    result is sorted by learning rate, and is empty if there is no such algorithm.
    """
    board, recommended = report.board, report.recommended_cell
    if recommended is None:
        return []
    for best in filter(None, [recommended, *(entry.cell for entry in board.scored)]):
        variant, by_rate = best.hyperparameters.without_learning_rate, defaultdict(list)
        for cell in board.cells:
            rate = cell.hyperparameters.learning_rate
            is_variant = cell.hyperparameters.without_learning_rate == variant
            if is_variant and rate is not None and isfinite(cell.selection_score):
                by_rate[rate].append(cell)
        if len(by_rate) > 1 and report.has_trees(best.algorithm):
            return [
                best if best in cells else select_best_cell(cells, board.metric)
                for _, cells in sorted(by_rate.items())
            ]
    return []


def build_best_size_figure(report: DatasetReport) -> Figure | None:
    """Return the chart of `select_best_cells_by_rate`, if that has any cells."""
    if not (cells := select_best_cells_by_rate(report)):
        return None
    rows: list[charts.Row] = [
        {
            "rate": cell.hyperparameters.learning_rate,
            "size": cell.n_estimators,
            "label": [
                report.score_format(cell.selection_score),
                format_duration(cell.train_time_s),
            ],
            "tooltip": report.format_tooltip(cell),
            "is_recommended": cell is report.recommended_cell,
        }
        for cell in cells
    ]
    rates, sizes = [row["rate"] for row in rows], sorted({row["size"] for row in rows})
    position = {
        "x": _encode_rates(rates, charts.compute_log_domain(rates, padding=0.1)),
        "y": charts.encode_log(
            "size", charts.compute_log_domain(sizes, padding=0.3), "Best n_estimators", sizes
        ),
    }
    algorithm = cells[0].algorithm
    color = report.styles[algorithm].color
    layers = [
        charts.build_layer("line", position, color=color),
        charts.build_layer(
            "circle", position, color=color, size=90, opacity=1, description=charts.TOOLTIP
        ),
        charts.build_star_layer(position, size=320),
    ]
    sentences = [f"By {report.selection_label}."]
    if len(cells) <= _MAX_POINT_LABELS:
        labels = position | {"text": {"field": "label"}}
        layers.append(charts.build_layer("text", labels, dy=-30, align="left", dx=-6))
        sentences.append("Labels give that score and the training time.")
    if report.is_recommended(algorithm):
        sentences.append("The star is the recommended model.")
    return report.create_figure(
        "best-size",
        f"Best n_estimators at each learning_rate, for {sanitize_text(algorithm)}",
        charts.build_layered_chart(layers, rows, 220),
        *sentences,
    )


def get_family_slopes(report: DatasetReport, family: Family) -> dict[str, float]:
    """Return the slope of each algorithm of `family` that has one."""
    records = report.manifest.algorithms
    return {name: slope for name, slope in report.slopes.items() if records[name].family == family}


def interpret_slope(slope: float) -> str:
    """Return a clause that says what halving the learning rate costs at `slope`."""
    return f"half the learning rate needs {2**-slope:.1f} times the trees"


def describe_slopes(report: DatasetReport) -> str:
    """Return a sentence with each algorithm family's median slope, or why there is none."""
    clauses = []
    for family, family_name in FAMILY_NAMES.items():
        if slopes := get_family_slopes(report, family):
            slope = median(slopes.values())
            source = f"{len(slopes)} {family_name}" if len(slopes) > 1 else min(slopes)
            clauses.append(f"{format_slope(slope)} for {source} ({interpret_slope(slope)})")
    if not clauses:
        return (
            f"No slope: it needs {MIN_OPTIMA} learning rates whose validation "
            f"{report.loss.label} has its minimum inside the grid."
        )
    return f"Log-log slope by validation {report.loss.label}: {'; '.join(clauses)}."


def build_tradeoff_section(report: DatasetReport) -> Section | None:
    """Return the slopes as text, a chart and a table, if any algorithm has a trade-off."""
    if not report.tradeoffs:
        return None
    blocks: list[Block] = [Paragraph(describe_slopes(report))]
    if any(len(tradeoff.optima) > 1 for tradeoff in report.tradeoffs):
        blocks.append(_build_slope_figure(report))
    header = ["Algorithm", "Slope", "Range over folds", "Optima used", "Learning rates excluded"]
    rows = [_format_slope_row(report, tradeoff) for tradeoff in report.tradeoffs]
    note = (
        "The slope is of log n_estimators on log learning_rate, through each rate's lowest "
        "validation loss. At −1, half the learning rate needs twice the trees."
    )
    table = TextTable(header, rows, "lrrrl")
    blocks.append(CollapsedSection("Each algorithm's slope", [table, Footnote(note)]))
    if advice := list(_build_widening_advice(report)):
        blocks.append(CollapsedSection("How to widen the grid", advice))
    return Section("Learning rate against trees", blocks, f"slopes-{report.anchor}")


def _list_optima(report: DatasetReport) -> list[Optimum]:
    return [optimum for tradeoff in report.tradeoffs for optimum in tradeoff.optima]


def _format_slope_row(report: DatasetReport, tradeoff: TradeOff) -> TableRow:
    exclusions = []
    for location, reason in _EXCLUSION_REASONS.items():
        if rates := [o.learning_rate for o in tradeoff.optima if o.location == location]:
            exclusions.append(f"{format_list(map(format_param_value, rates))} ({reason})")
    return [
        report.create_label(tradeoff.variant.algorithm),
        format_slope(tradeoff.slope),
        _format_fold_range(tradeoff, len(report.board.record.splits)),
        f"{len(tradeoff.interior_optima)} of {len(tradeoff.optima)}",
        "; ".join(exclusions) or "none",
    ]


def _format_fold_range(tradeoff: TradeOff, split_count: int) -> str:
    slopes = tradeoff.fold_slopes
    if isnan(tradeoff.slope) or split_count == 1:
        return MISSING
    if len(slopes) < 2:
        return "too few folds have a slope"
    text = f"{format_slope(min(slopes))} to {format_slope(max(slopes))}"
    return f"{text} ({len(slopes)} of {split_count} folds)" if len(slopes) < split_count else text


def _build_widening_advice(report: DatasetReport) -> Iterator[Block]:
    config = report.manifest.config
    rates = sorted(config[LEARNING_RATE])
    locations = [optimum.location for optimum in _list_optima(report)]
    overrides: dict[str, object] = {}
    if "last" in locations and config[N_ESTIMATORS] != ["auto"]:
        overrides[N_ESTIMATORS] = "auto"
    elif "last" in locations and config["max_trees"] < _MAX_TREES:
        overrides["max_trees"] = min(4 * config["max_trees"], _MAX_TREES)
    if len(rates) < MIN_OPTIMA or ("first" in locations and not overrides):
        lower_rates = [float(f"{rates[0] / divisor:.1g}") for divisor in (10, 3)]
        overrides[LEARNING_RATE] = lower_rates + rates
    if not overrides:
        return
    if edge_count := locations.count("first") + locations.count("last"):
        reason = (
            f"The slopes exclude the optima on the grid's edge: {edge_count} of {len(locations)}."
        )
    else:
        reason = f"The grid has only {format_count(len(rates), 'learning rate')}."
    yield Paragraph(f"{reason} To widen the grid:")
    yield build_sweep_command(report.manifest, overrides)


def _encode_rates(rates: list[float], domain: list[float]) -> charts.Spec:
    ticks = rates if len(rates) <= _MAX_RATE_TICKS else []
    return charts.encode_log("rate", domain, LEARNING_RATE, ticks)


def _build_slope_figure(report: DatasetReport) -> Figure:
    sentences = []
    if report.slopes:
        sentences.append("The legend gives the slopes.")
    if any(optimum.location != "interior" for optimum in _list_optima(report)):
        sentences.append("A hollow marker is excluded from the slope.")
    names = dict.fromkeys(variant.algorithm for variant in report.curves)
    if omitted := [name for name in names if report.is_uncalibrated(name, report.loss)]:
        sentences.append(f"Omitted for their uncalibrated log loss: {format_list(omitted)}.")
    title = f"Boosting round with the lowest validation {report.loss.label}"
    return report.create_figure("tradeoff", title, _build_slope_chart(report), *sentences)


def _build_slope_chart(report: DatasetReport) -> charts.Spec:
    tradeoffs = report.tradeoffs
    rates = sorted({optimum.learning_rate for optimum in _list_optima(report)})
    x_domain = charts.compute_log_domain(rates)
    last_rounds = [curve.rounds[-1] for curves in report.curves.values() for curve in curves]
    position = {
        "x": _encode_rates(rates, x_domain),
        "y": charts.encode_log("size", charts.compute_log_domain([1, *last_rounds]), N_ESTIMATORS),
    }
    rows: list[charts.Row] = []
    if fitted := [o for each in tradeoffs if not isnan(each.slope) for o in each.interior_optima]:
        product = _compute_log_centroid(fitted).prod()
        reference = {"kind": "reference", "algorithm": _REFERENCE_LABEL}
        rows += [reference | {"rate": rate, "size": product / rate} for rate in x_domain]
    dash_legend = {"symbolSize": 300} if fitted else None
    dash = charts.encode_category("algorithm", {_REFERENCE_LABEL: [6, 3]}, dash_legend)
    # Algorithms often share an optimum, so each gets a small horizontal offset.
    indexes = np.arange(len(tradeoffs)) - (len(tradeoffs) - 1) / 2
    offsets = (x_domain[1] / x_domain[0]) ** (min(0.009, 0.05 / len(indexes)) * indexes)
    styles = {}
    for tradeoff, offset in zip(tradeoffs, offsets, strict=True):
        label = sanitize_text(tradeoff.variant.algorithm)
        if not isnan(tradeoff.slope):
            label += f": {format_slope(tradeoff.slope)}"
        styles[label] = report.styles[tradeoff.variant.algorithm]
        rows += [row | {"algorithm": label} for row in _build_slope_rows(tradeoff, offset)]
    style = charts.encode_algorithms(styles)

    def build_layer(
        kind: str, mark_type: str, channels: charts.Spec, **mark: object
    ) -> charts.Spec:
        condition = f"datum.kind == '{kind}' && {charts.build_legend_filter('algorithm')}"
        return charts.build_layer(mark_type, position | channels, condition, **mark)

    marker = {"opacity": 1, "description": charts.TOOLTIP}
    hollow = {"fill": BACKGROUND, "fillOpacity": 0, "strokeWidth": 1.2}
    layers = [
        build_layer("used", "point", style, filled=True, size=100, **marker),
        build_layer("excluded", "point", style, size=60, **hollow, **marker),
        build_layer("reference", "line", {"strokeDash": dash}, color=MUTED, clip=True),
        build_layer("fit", "line", {"color": style["color"]}, strokeWidth=1.5, clip=True),
    ]
    return charts.build_layered_chart(layers, rows, 280)


def _compute_log_centroid(optima: list[Optimum]) -> np.ndarray:
    """Return the (rate, size) through which the least-squares line on log axes passes."""
    return np.exp(
        np.log([[optimum.learning_rate, optimum.n_estimators] for optimum in optima]).mean(axis=0)
    )


def _build_slope_rows(tradeoff: TradeOff, offset: float) -> Iterator[charts.Row]:
    if not isnan(tradeoff.slope):
        center_rate, center_size = _compute_log_centroid(tradeoff.interior_optima)
        for rate in (
            tradeoff.interior_optima[0].learning_rate,
            tradeoff.interior_optima[-1].learning_rate,
        ):
            size = center_size * (rate / center_rate) ** tradeoff.slope
            yield {"kind": "fit", "rate": rate * offset, "size": size}
    for optimum in tradeoff.optima:
        hyperparameters = (
            f"learning_rate={optimum.learning_rate:g} n_estimators={optimum.n_estimators}"
        )
        yield {
            "kind": "used" if optimum.location == "interior" else "excluded",
            "rate": optimum.learning_rate * offset,
            "size": optimum.n_estimators,
            "tooltip": f"{tradeoff.variant.algorithm} {hyperparameters}",
        }
