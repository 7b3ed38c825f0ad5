"""Diagnostics of the recommended model's test predictions, and its threshold."""

from collections.abc import Iterator
from math import isnan

import numpy as np
import pandas as pd

from harness.analysis.leaderboard import filter_predictions
from harness.analysis.threshold import (
    BinaryPredictions,
    ThresholdSummary,
    encode_labels,
    summarize_threshold,
)
from harness.report import charts
from harness.report.colors import MUTED
from harness.report.commands import build_predict_command
from harness.report.dataset_report import DatasetReport
from harness.report.document import (
    Block,
    CollapsedSection,
    Figure,
    Footnote,
    Paragraph,
    Section,
    TextTable,
)
from harness.report.formats import format_number
from harness.training.metrics import METRICS

_MAX_MATRIX_CLASSES, _MAX_EXPANDED_CLASSES = 30, 8
_MAX_CURVE_POINTS, _MAX_SCATTER_POINTS, _CALIBRATION_BINS = 100, 1000, 10


def build_prediction_section(report: DatasetReport) -> Section | None:
    """Return the diagnostics, if the sweep stored the recommended model's predictions."""
    if not report.recommendation:
        return None
    algorithm = report.recommendation.cell.algorithm
    rows = filter_predictions(report.results.predictions, report.board.dataset, algorithm)
    if rows.empty:
        return None
    if report.board.record.classes:
        blocks = list(_build_classification_blocks(report, rows, algorithm))
    else:
        blocks = [_build_residual_figure(report, rows, algorithm)]
    return Section("Diagnostics", blocks, f"predictions-{report.anchor}")


def _describe_source(algorithm: str) -> str:
    return f"From predictions.parquet: each fold's test rows, predicted by its tuned {algorithm}."


def _build_residual_figure(report: DatasetReport, table: pd.DataFrame, algorithm: str) -> Figure:
    y, prediction = (table[name].astype(float).to_numpy() for name in ("y", "prediction"))
    diagonal = [(y.min(), y.min()), (y.max(), y.max())]
    zero_line = [(prediction.min(), 0), (prediction.max(), 0)]
    panels = {
        "Predicted against actual": (y, prediction, diagonal),
        "Residuals\nactual − predicted, by predicted": (prediction, y - prediction, zero_line),
    }
    color = report.styles[algorithm].color
    dots = _build_layer("circle", color=color, size=16, opacity=0.45, description=charts.TOOLTIP)
    return report.create_figure(
        "residuals",
        "Predictions and residuals",
        _build_diagnostic_chart([dots], panels, _MAX_SCATTER_POINTS, height=250),
        _describe_source(algorithm),
        f"At most {_MAX_SCATTER_POINTS:,} rows are drawn.",
    )


def _build_classification_blocks(
    report: DatasetReport, table: pd.DataFrame, algorithm: str
) -> Iterator[Block]:
    record = report.board.record
    actual, predicted = (encode_labels(table[name], record) for name in ("y", "prediction"))
    positive = record.scoring.positive if record.scoring else None
    class_index = int(np.bincount(actual).argmax()) if positive is None else positive
    binary = BinaryPredictions.from_rows(table, record, class_index)
    if binary.is_positive.any() and not binary.is_positive.all():
        title = f"Diagnostics for class {record.classes[class_index]}"
        if len(record.classes) > 2:
            title += ", against the rest"
        yield report.create_figure(
            "diagnostics",
            title,
            _build_class_chart(binary, report.styles[algorithm].color),
            _describe_source(algorithm),
            "Dashed lines are the baseline, and perfect calibration.",
            "data.positive selects another class." if positive is None else "",
        )
    if threshold := summarize_threshold(report.results, report.board.dataset, algorithm):
        yield from _build_threshold_blocks(report, threshold, class_index)
    elif len(record.classes) <= _MAX_MATRIX_CLASSES:
        counts = np.zeros((len(record.classes), len(record.classes)))
        np.add.at(counts, (actual, predicted), binary.weight)
        matrix = _build_confusion_table(list(record.classes), counts)
        if len(counts) > _MAX_EXPANDED_CLASSES:
            yield CollapsedSection("Confusion matrix", [matrix])
        else:
            yield matrix


def _build_threshold_blocks(
    report: DatasetReport, threshold: ThresholdSummary, positive: int
) -> Iterator[Block]:
    record = report.board.record
    classes, objective = record.classes, report.board.metric.label
    if threshold.objective == "cost":
        objective = "mean cost"
    elif threshold.objective != record.metric:
        objective = METRICS["classification"][threshold.objective].label
    is_default = bool(record.scoring and record.scoring.selects_threshold)
    sentences = [
        f"Predicting {classes[positive]} from a probability of {threshold.value:g} gives the best "
        f"{objective} on validation rows."
    ]
    if is_default:
        sentences.append("predict and the exported model use it by default.")
    else:
        sentences.append("The scores above use 0.5, and so does predict without threshold=auto.")
    # Where the scores are at the threshold, the summary already has the one to quote.
    if not isnan(threshold.score) and not (is_default and threshold.objective == record.metric):
        sentences.append(
            f"On test rows, each fold's own threshold gives {objective} "
            f"{format_number(threshold.score)}, against {format_number(threshold.score_at_half)} "
            "at 0.5."
        )
    yield Paragraph(" ".join(sentences), "Threshold.")
    tp, fp, fn, tn = threshold.confusion
    labels = [classes[positive], classes[1 - positive]]
    yield _build_confusion_table(labels, np.array([[tp, fn], [fp, tn]]))
    note = "Test rows, at each fold's own threshold."
    if threshold.objective != "cost":
        note += " costs.false_positive and costs.false_negative select it for your costs."
    yield Footnote(note)
    if not is_default:
        yield build_predict_command(report.manifest, report.board.dataset, "DIR", "threshold=auto")


def _build_confusion_table(labels: list[str], counts: np.ndarray) -> TextTable:
    header = ["Actual"] + [f"Predicted {label}" for label in labels]
    rows = [
        [label] + [f"{count:,.0f}" if count % 1 == 0 else format_number(count, 4) for count in row]
        for label, row in zip(labels, counts, strict=True)
    ]
    return TextTable(header, rows, "l" + "r" * len(labels))


def _build_class_chart(binary: BinaryPredictions, color: str) -> charts.Spec:
    # scikit-learn is slow to import, and a regression's report does not need it.
    from sklearn.metrics import precision_recall_curve, roc_curve

    from harness.training.scoring import compute_cumulative_gains

    y, probability, weight = binary.is_positive, binary.probability, binary.weight
    false_positive_rate, true_positive_rate, _ = roc_curve(y, probability, sample_weight=weight)
    precision, recall, _ = precision_recall_curve(y, probability, sample_weight=weight)
    shares = np.linspace(0.01, 1, _MAX_CURVE_POINTS)
    lift = np.interp(shares, *compute_cumulative_gains(y, probability, weight)) / shares
    predicted, observed = _compute_calibration_curve(binary)
    base_rate = np.average(y, weights=weight)
    diagonal, base_line = [(0, 0), (1, 1)], [(0, base_rate), (1, base_rate)]
    panels = {
        "ROC\nrecall by false positive rate": (false_positive_rate, true_positive_rate, diagonal),
        "Precision-recall\nprecision by recall": (recall[-2::-1], precision[-2::-1], base_line),
        "Lift\nby share of rows flagged": (shares, lift, [(0, 1), (1, 1)]),
        "Calibration\nobserved share by probability": (predicted, observed, diagonal),
    }
    layers = [
        _build_layer("line", color=color),
        _build_layer("circle", color=color, opacity=0, size=60, description=charts.TOOLTIP),
    ]
    return _build_diagnostic_chart(layers, panels, _MAX_CURVE_POINTS, height=190)


def _compute_calibration_curve(binary: BinaryPredictions) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean probability and positive share by quantile bin, with the rows' weights.

    scikit-learn's `calibration_curve` takes no weights.
    """
    edges = np.quantile(binary.probability, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1])
    bins = edges.searchsorted(binary.probability)
    totals, predicted, observed = (
        np.bincount(bins, binary.weight * values)
        for values in (1, binary.probability, binary.is_positive)
    )
    is_used = totals > 0
    return predicted[is_used] / totals[is_used], observed[is_used] / totals[is_used]


def _build_layer(mark_type: str, kind: str = "model", **mark: object) -> charts.Spec:
    axis = {"tickCount": 4, "labelExpr": charts.NUMBER_LABEL}
    position = {
        name: charts.encode_number(name, title=None, scale={"zero": False}, axis=axis)
        for name in "xy"
    }
    return charts.build_layer(mark_type, position, f"datum.kind == '{kind}'", **mark)


def _build_diagnostic_chart(
    layers: list[charts.Spec], panels: dict[str, tuple], max_points: int, height: int
) -> charts.Spec:
    """Plot `panels`, each with x values, y values and the end points of a reference line."""
    rows: list[charts.Row] = []
    for title, (xs, ys, reference) in panels.items():
        sample = np.unique(np.linspace(0, len(xs) - 1, max_points).round().astype(int))
        points = zip(charts.round_values(xs[sample]), charts.round_values(ys[sample]), strict=True)
        rows += [
            {"panel": title, "kind": "model", "x": x, "y": y, "tooltip": f"{y:.4g} at {x:.4g}"}
            for x, y in points
        ]
        rows += [{"panel": title, "kind": "reference", "x": x, "y": y} for x, y in reference]
    line = _build_layer("line", "reference", color=MUTED, strokeDash=[6, 3], strokeWidth=1)
    return charts.build_faceted_chart([*layers, line], rows, height, 250, independent_scales="xy")
