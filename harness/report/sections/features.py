"""The recommended model's features: which were generated, their importance and their effects."""

from collections.abc import Iterator
from textwrap import wrap

import pandas as pd

from harness.formatting import format_count
from harness.records import FEATURE_KINDS
from harness.report import charts
from harness.report.colors import compute_rate_colors
from harness.report.dataset_report import DatasetReport
from harness.report.document import Block, Figure, Footnote, Section, TextTable, sanitize_text
from harness.report.formats import MISSING, format_number
from harness.report.recommendation import get_dataset_rows

_MAX_FEATURE_BARS = 20
_MAX_TITLE_LENGTH = 36


def build_feature_section(report: DatasetReport) -> Section | None:
    """Return the importance, the effects and the generated features that the sweep stored."""
    blocks: list[Block] = []
    if figure := _build_importance_figure(report):
        blocks.append(figure)
    blocks += _build_effect_figures(report)
    blocks += _build_gain_table(report)
    return Section("Features", blocks, f"features-{report.anchor}") if blocks else None


def _build_gain_table(report: DatasetReport) -> Iterator[Block]:
    if not (gains := report.board.record.feature_plan.gains):
        return
    rows = [
        [
            FEATURE_KINDS.get(gain.kind, gain.kind),
            "yes" if gain.is_kept else "no",
            "not tried" if gain.gain is None else f"{gain.gain:z.1%}".replace("-", "−"),
            str(gain.column_count or MISSING),
            "; ".join(gain.examples) or MISSING,
        ]
        for gain in gains
    ]
    yield TextTable(["Generated features", "Kept", "Gain", "Columns", "Examples"], rows, "llrrl")
    note = (
        f"The gain is the fall in validation {report.loss.label} when a kind was added to those "
        "kept above it. Every algorithm gets the same features."
    )
    if any(gain.gain is None for gain in gains):
        note += " A longer search.time_limit_s would try the rest."
    yield Footnote(note)


def _build_importance_figure(report: DatasetReport) -> Figure | None:
    table = get_dataset_rows(report.results.importance, report.board.dataset)
    if table.empty:
        return None
    metric, score_format = report.board.metric, report.score_format
    rows = [
        {
            "panel": f"{'Decrease' if metric.higher_is_better else 'Increase'} in {metric.label}",
            "name": sanitize_text(row.feature),
            "value": row.importance,
            "low": row.importance - row.spread,
            "high": row.importance + row.spread,
            "tooltip": f"{row.feature}: {score_format(row.importance)} "
            f"± {score_format(row.spread)}",
        }
        for row in table[:_MAX_FEATURE_BARS].itertuples()
    ]
    permutations = format_count(int(table["shuffles"].iloc[0]), "permutation")
    model = "the recommended model"
    if report.recommendation and len(report.recommendation.members) > 1:
        model = f"the ensemble's heaviest member ({table['algorithm'].iloc[0]})"
    sentences = [
        f"Of {model} on test rows, over {permutations} of each column; lines span "
        "a standard deviation. Correlated columns share their importance."
    ]
    if (share := table["training_share"].iloc[0]) < 1:
        sentences.append(f"To save time, the model was refitted on {share:.0%} of its rows.")
    if len(table) > _MAX_FEATURE_BARS:
        sentences.append("importance.csv has every column.")
    chart = charts.build_bar_chart(rows)
    return report.create_figure("importance", "Permutation feature importance", chart, *sentences)


def _build_effect_figures(report: DatasetReport) -> Iterator[Figure]:
    table = get_dataset_rows(report.results.effects, report.board.dataset)
    if table.empty:
        return
    classes = list(table["class"].fillna("").unique())
    quantity = f"predicted {report.board.record.target}"
    if report.board.record.classes:
        quantity = f"probability of {classes[0] if len(classes) == 1 else 'each class'}"
    caption = (
        f"The mean {quantity} when the column is set to each value in every row. It describes the "
        "model, not a causal effect."
    )
    is_category = table["kind"] == "category"
    if not is_category.all():
        chart = _build_effect_curves(report, table[~is_category])
        yield report.create_figure("effects", "Partial dependence", chart, caption)
    if is_category.any():
        chart = _build_effect_dots(report, table[is_category])
        yield report.create_figure("levels", "Partial dependence on categories", chart, caption)


def _build_effect_rows(table: pd.DataFrame) -> list[charts.Row]:
    rows = []
    for row in table.fillna({"class": "", "label": ""}).to_dict("records"):
        feature, label = sanitize_text(row["feature"]), sanitize_text(row["label"])
        prediction = f"{row['class']} {format_number(row['prediction'], 4)}".lstrip()
        rows.append(
            {
                "panel": "\n".join(wrap(feature, _MAX_TITLE_LENGTH)),
                "name": label,
                "is_date": row["kind"] == "date",
                "value": row["value"],
                "class": sanitize_text(row["class"]),
                "prediction": row["prediction"],
                "tooltip": f"{feature} = {label}: {prediction}",
            }
        )
    return rows


def _encode_effect(
    report: DatasetReport, rows: list[charts.Row]
) -> tuple[charts.Spec, charts.Spec]:
    """Return the channels of the prediction, on one scale for all panels, and of its class."""
    domain = charts.compute_linear_domain(row["prediction"] for row in rows)
    title = "Probability" if report.board.record.classes else "Prediction"
    classes = list(dict.fromkeys(row["class"] for row in rows))
    colors = dict(zip(classes, compute_rate_colors(range(len(classes))).values(), strict=True))
    legend: charts.Spec | None = {} if len(classes) > 1 else None
    return charts.encode_linear("prediction", domain, title), charts.encode_category(
        "class", colors, legend
    )


def _build_effect_curves(report: DatasetReport, table: pd.DataFrame) -> charts.Spec:
    rows = _build_effect_rows(table)
    y, color = _encode_effect(report, rows)
    date_label = f"utcFormat(datum.value * {charts.MS_PER_DAY}, '%Y-%m-%d')"
    label = f"indexof(date_panels, parent.panel) < 0 ? {charts.NUMBER_LABEL} : {date_label}"
    axis = {"tickCount": 4, "labelOverlap": "greedy", "labelExpr": label}
    x = charts.encode_number("value", title=None, scale={"zero": False, "nice": False}, axis=axis)
    encoding = {"x": x, "y": y, "color": color}
    layers = [
        charts.build_layer("line", encoding),
        charts.build_layer("circle", encoding, opacity=1, description=charts.TOOLTIP),
    ]
    date_panels = list(dict.fromkeys(row["panel"] for row in rows if row["is_date"]))
    chart = charts.build_faceted_chart(layers, rows, 150, 250, independent_scales="x")
    return chart | {"params": [{"name": "date_panels", "value": date_panels}]}


def _build_effect_dots(report: DatasetReport, table: pd.DataFrame) -> charts.Spec:
    rows = _build_effect_rows(table)
    x, color = _encode_effect(report, rows)
    y, height = charts.encode_wrapped_labels(rows)
    y["axis"]["grid"] = True
    encoding = {"x": x, "y": y, "color": color}
    dots = charts.build_layer("circle", encoding, size=70, opacity=1, description=charts.TOOLTIP)
    axis_width = charts.estimate_axis_width(rows)
    return charts.build_faceted_chart([dots], rows, height, 200, axis_width, independent_scales="y")
