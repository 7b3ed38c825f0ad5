"""A dataset's learning curves, with overfitting and divergence marked."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite

import numpy as np

from harness.analysis.curves import Curve, Symptom, diagnose_curve, get_held_out_part
from harness.analysis.tradeoff import find_optimum
from harness.formatting import format_count, format_list
from harness.records import LEARNING_RATE, N_ESTIMATORS
from harness.report import charts
from harness.report.colors import BACKGROUND, MUTED, compute_rate_colors
from harness.report.dataset_report import DatasetReport
from harness.report.document import (
    AlgorithmLabel,
    Block,
    BulletList,
    CollapsedSection,
    Figure,
    FigureTabs,
    Footnote,
    Paragraph,
    Section,
    TextTable,
    capitalize_first_letter,
    make_slug,
)
from harness.report.formats import MISSING, ScoreFormat, format_number, format_param_value
from harness.training.metrics import Metric

type Diagnoses = dict[Curve, Symptom]

_DIAGNOSIS_LABELS: dict[Symptom, str] = {"overfits": "Overfitting:", "diverges": "Divergence:"}
_MARKER_SHAPES = {"Optimum": "circle", "Overfits": "triangle", "Diverges": charts.SHAPES["cross"]}
_NO_RATE = "none"


def build_curves_section(report: DatasetReport) -> Section | None:
    """Return the curves by the dataset's metric, by its loss and over time, if it has any."""
    if not report.curves:
        return None
    board, diagnoses = report.board, {}
    for curve in _list_curves(report):
        is_calibrated = not report.is_uncalibrated(curve.hyperparameters.algorithm, report.loss)
        if diagnosis := diagnose_curve(curve, board, is_calibrated):
            diagnoses[curve] = diagnosis
    metrics = list(dict.fromkeys([board.metric, report.loss]))
    plots = [_CurvePlot(report, diagnoses, metric) for metric in metrics]
    plots.append(_CurvePlot(report, diagnoses, board.metric, is_by_time=True))
    figures = [plot.build_figure() for plot in plots]
    blocks: list[Block] = [
        Paragraph(_summarize_diagnoses(report, diagnoses)),
        FigureTabs(figures[:2], figures[2:]),
    ]
    details: list[Block] = []
    if diagnoses:
        details.append(_list_diagnoses(report, diagnoses))
    if board.has_model_selection:
        details.append(_build_optimum_table(report, diagnoses, metrics))
    if notes := list(_list_notes(report)):
        details.append(Footnote(" ".join(notes)))
    if details:
        title = "The optimum of each curve" if board.has_model_selection else "Notes on the curves"
        blocks.append(CollapsedSection(title, details))
    return Section("Learning curves", blocks, f"curves-{report.anchor}")


def _list_curves(report: DatasetReport) -> list[Curve]:
    return [curve for curves in report.curves.values() for curve in curves]


def _format_rate(curve: Curve, default: str = _NO_RATE) -> str:
    rate = curve.hyperparameters.learning_rate
    return default if rate is None else format_param_value(rate)


def _summarize_diagnoses(report: DatasetReport, diagnoses: Diagnoses) -> str:
    if not diagnoses:
        return "No curve overfits or diverges within this grid."
    counts = []
    for verb in _DIAGNOSIS_LABELS:
        if count := list(diagnoses.values()).count(verb):
            counts.append(f"{count:,} {verb if count == 1 else verb.removesuffix('s')}")
    total = format_count(len(_list_curves(report)), "curve")
    return f"Of {total}, {format_list(counts)} in {report.loss.label}."


def _list_diagnoses(report: DatasetReport, diagnoses: Diagnoses) -> BulletList:
    items = []
    for diagnosis, label in _DIAGNOSIS_LABELS.items():
        if curves := [curve for curve in diagnoses if diagnoses[curve] == diagnosis]:
            items.append(Paragraph(f"{_describe_curves(report, curves)}.", label))
    return BulletList(items)


def _describe_curves(report: DatasetReport, curves: list[Curve]) -> str:
    """Name `curves`, grouping the algorithms that have the same learning rates."""
    rates_by_name = defaultdict(list)
    for curve in curves:
        name = report.format_name(curve.hyperparameters.algorithm, report.loss)
        if axes := report.format_other_axes(curve.hyperparameters):
            name += f" ({axes})"
        rates_by_name[name].append(_format_rate(curve, default=""))
    names_by_rates = defaultdict(list)
    for name, rates in rates_by_name.items():
        names_by_rates[format_list(rates)].append(name)
    return "; ".join(
        f"{format_list(names)} at learning_rate {rates}" if rates else format_list(names)
        for rates, names in names_by_rates.items()
    )


def _build_optimum_table(
    report: DatasetReport, diagnoses: Diagnoses, metrics: list[Metric]
) -> TextTable:
    curves, header = _list_curves(report), ["Algorithm", LEARNING_RATE]
    rows: list[list[str | AlgorithmLabel]] = [
        [report.create_label(curve.hyperparameters.algorithm), _format_rate(curve, MISSING)]
        for curve in curves
    ]
    for metric in metrics:
        header += [f"Best validation {metric.label}", "At n_estimators"]
        optima = [find_optimum(curve, metric, "valid") for curve in curves]
        typical = min(abs(optimum.score) for optimum in optima)
        score_format = ScoreFormat.from_typical_score(typical, metric)
        for row, optimum in zip(rows, optima, strict=True):
            size = f"{optimum.n_estimators:,}" if isfinite(optimum.score) else MISSING
            row += [score_format(optimum.score), size]
    for row, curve in zip(rows, curves, strict=True):
        row.append(diagnoses.get(curve, MISSING))
    return TextTable([*header, "After that"], rows, "l" + "r" * (len(header) - 1) + "l")


def _list_notes(report: DatasetReport) -> Iterator[str]:
    if report.board.varied_axes and report.board.has_model_selection:
        yield "Each algorithm's other hyperparameters are at their selected values."
    if any(curve.ends is not None for curve in report.all_curves):
        yield (
            "After early stopping a fold keeps its last score, and an optimum is the geometric "
            "mean of the folds' optima."
        )
    if report.describe_calibration(report.loss):
        yield "For †, overfitting is judged by the error rate."
    if len(report.board.record.classes) > 2:
        yield (
            "With more than two classes, the libraries take steps of different sizes at the same "
            "learning rate: compare each algorithm at its own best cell."
        )


@dataclass(frozen=True)
class _CurvePlot:
    """The curves of one metric: a panel for each algorithm, and a color for each learning rate."""

    report: DatasetReport
    diagnoses: Diagnoses
    metric: Metric
    is_by_time: bool = False

    @property
    def held_out_label(self) -> str:
        return "Validation" if self.report.board.has_model_selection else "Test"

    @property
    def measures(self) -> dict[str, str]:
        """The column of curves.parquet for each line of a curve, by its legend label."""
        name, part = self.metric.name, get_held_out_part(self.report.board)
        return {"Training": f"train_{name}", self.held_out_label: f"{part}_{name}"}

    def build_figure(self) -> Figure:
        report, metric = self.report, self.metric
        sentences = []
        if len(report.board.record.splits) > 1:
            sentences.append("Means over folds.")
        if report.board.has_model_selection:
            sentences.append("A marker is a curve's best point.")
        x_name = "training time" if self.is_by_time else N_ESTIMATORS
        return report.create_figure(
            f"{make_slug(metric.name)}-by-{'time' if self.is_by_time else 'trees'}",
            f"{capitalize_first_letter(metric.label)} against {x_name}",
            self._build_chart(),
            *sentences,
            report.describe_calibration(metric),
        )

    def _get_x_values(self, curve: Curve) -> np.ndarray:
        return curve.compute_mean("train_time_s") if self.is_by_time else curve.rounds

    def _build_chart(self) -> charts.Spec:
        report, curves = self.report, _list_curves(self.report)
        baseline = float(report.board.get_baseline_scores(self.metric.name).mean())
        x_domain = charts.compute_log_domain(np.concatenate(list(map(self._get_x_values, curves))))
        y_domain = self._compute_y_domain(curves, baseline)
        rows: list[charts.Row] = []
        for variant, variant_curves in report.curves.items():
            panel = {"panel": report.format_panel_title(variant, self.metric)}
            rows.append(panel | {"part": "Baseline", "y": baseline})
            for curve in variant_curves:
                series = panel | {"rate": _format_rate(curve)}
                rows += [series | line for line in self._build_lines(curve, y_domain)]
                if marker := self._build_marker(curve, y_domain):
                    rows.append(series | marker)
        layers, hover_layer = self._build_layers(rows, x_domain, y_domain)
        height = 160 if len(report.curves) > 2 else 240
        chart = charts.build_faceted_chart(layers, rows, height, min_width=210)
        return charts.enable_zoom(chart, [hover_layer])

    def _compute_y_domain(self, curves: list[Curve], baseline: float) -> list[float]:
        means = [curve.compute_mean(name) for curve in curves for name in self.measures.values()]
        scores = np.concatenate([*means, [baseline]])
        limit = charts.compute_outlier_limit(self.report.board, self.metric)
        select_better = np.fmax if self.metric.higher_is_better else np.fmin
        return charts.compute_linear_domain(select_better(scores[np.isfinite(scores)], limit))

    def _build_lines(self, curve: Curve, y_domain: list[float]) -> Iterator[charts.Row]:
        """Yield one row for each line, with its points in arrays, which keeps the page small."""
        low, high = y_domain
        margin = 100 * (high - low)  # browsers drop a line to a point far outside the chart
        x_values: charts.Row = {"xs": curve.rounds.tolist()}
        if self.is_by_time:
            times = charts.round_values(self._get_x_values(curve))
            x_values = {"xs": times, "rounds": curve.rounds.tolist()}
        for part, measure in self.measures.items():
            scores = curve.compute_mean(measure).clip(low - margin, high + margin)
            yield {"part": part, "ys": charts.round_values(scores), **x_values}

    def _build_marker(self, curve: Curve, y_domain: list[float]) -> charts.Row | None:
        """Return the marker at the optimum. On the loss, its shape shows the diagnosis."""
        board = self.report.board
        diagnosis = self.diagnoses.get(curve) if self.metric == self.report.loss else None
        if not (diagnosis or board.has_model_selection or len(curve.rounds) == 1):
            return None
        optimum = find_optimum(curve, self.metric, get_held_out_part(board))
        x = float(np.interp(optimum.n_estimators, curve.rounds, self._get_x_values(curve)))
        y = float(np.clip(np.nan_to_num(optimum.score, nan=y_domain[1]), y_domain[0], y_domain[1]))
        if not (x > 0 and (diagnosis or y == optimum.score)):
            return None
        tooltip = (
            f"learning_rate={_format_rate(curve)} n_estimators={optimum.n_estimators}: "
            f"{self.held_out_label.lower()} {self.metric.label} {format_number(optimum.score, 5)}"
        )
        if self.is_by_time:
            tooltip += f" after {format_number(x, 2)} s"
        kind = capitalize_first_letter(diagnosis or "optimum")
        return {"kind": kind, "x": x, "y": y, "tooltip": tooltip}

    def _build_layers(
        self, rows: list[charts.Row], x_domain: list[float], y_domain: list[float]
    ) -> tuple[list[charts.Spec], charts.Spec]:
        """Return the visible layers, and a layer of invisible points that carry tooltips."""
        x = charts.encode_log(
            "x", x_domain, "Training time (s)" if self.is_by_time else N_ESTIMATORS
        )
        y = charts.encode_linear("y", y_domain, capitalize_first_letter(self.metric.label))
        rates = {curve.hyperparameters.learning_rate for curve in _list_curves(self.report)}
        rate_colors = compute_rate_colors(sorted(filter(None, rates)))
        colors = {format_param_value(rate): color for rate, color in rate_colors.items()}
        if None in rates:
            colors[_NO_RATE] = MUTED
        rate_legend = {"title": LEARNING_RATE, "titleOrient": "left", "symbolType": "stroke"}
        color = charts.encode_category("rate", colors, rate_legend | {"symbolStrokeWidth": 3})
        dashes = {self.held_out_label: [1, 0], "Training": [2, 2], "Baseline": [6, 3]}
        dash = charts.encode_category("part", dashes, {"symbolType": "stroke", "symbolSize": 300})
        kinds = {row.get("kind") for row in rows}
        shapes = {kind: shape for kind, shape in _MARKER_SHAPES.items() if kind in kinds}
        shape = charts.encode_category("kind", shapes, {"symbolSize": 80} if shapes else None)
        position = {"x": x, "y": y, "color": color}
        points: list[str | charts.Spec] = [
            f"datum.ys && {charts.build_legend_filter('rate', 'part')}",
            {"flatten": ["xs", "ys", "rounds" if self.is_by_time else "xs"], "as": [*"xyn"]},
            "datum.x > 0",
        ]
        layers = [
            charts.build_layer(
                "rule",
                {"y": y, "strokeDash": dash},
                f"datum.part == 'Baseline' && {charts.build_legend_filter('part')}",
                color=MUTED,
                clip=True,
            ),
            charts.build_layer(
                "line",
                position | {"strokeDash": dash},
                *points,
                clip=True,
                strokeWidth={"expr": "datum.part == 'Training' ? 1 : 2"},
            ),
            charts.build_layer(
                "point",
                position | {"shape": shape},
                f"datum.kind && {charts.build_legend_filter('rate', 'kind')}",
                filled=True,
                clip=True,
                stroke=BACKGROUND,
                strokeWidth=1,
                size={"expr": "datum.kind == 'Optimum' ? 75 : 140"},
                opacity=1,
                description=charts.TOOLTIP,
            ),
        ]
        tooltip = (
            "'learning_rate=' + datum.rate + ' n_estimators=' + datum.n + ': ' + lower(datum.part)"
            f" + {json.dumps(f' {self.metric.label} ')} + format(datum.y, ',.5~r')"
        )
        if self.is_by_time:
            tooltip += " + ' after ' + format(datum.x, '.2~r') + ' s'"
        hover_layer = charts.build_layer(
            "circle",
            position,
            "is_page",  # a distinct first transform stops Vega-Lite from merging the two dataflows
            *points,
            f"inrange(datum.y, {y_domain})",
            {"calculate": tooltip, "as": "tooltip"},
            size=60,
            opacity=0,
            clip=True,
            description=charts.TOOLTIP,
        )
        return layers, hover_layer
