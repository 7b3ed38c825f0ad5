"""The recommended model's out-of-fold scores by segment, and its predictions over time."""

from collections.abc import Iterator

import pandas as pd

from harness.analysis.segments import get_metric
from harness.analysis.statistics import Estimate
from harness.report import charts
from harness.report.colors import FOREGROUND, HIGHLIGHT
from harness.report.dataset_report import DatasetReport
from harness.report.document import (
    Block,
    BoldText,
    Figure,
    Footnote,
    Section,
    TableRow,
    TextTable,
    capitalize_first_letter,
    sanitize_text,
)
from harness.report.formats import MISSING, ScoreFormat, format_number
from harness.report.recommendation import get_dataset_rows


def build_segment_section(report: DatasetReport) -> Section | None:
    """Return the scores by segment and the chart over time, if the sweep stored either."""
    blocks = list(_build_segment_table(report))
    title = "Scores by segment"
    if figure := _build_period_figure(report):
        title = "Scores by segment and over time" if blocks else "Predictions over time"
        blocks.append(figure)
    return Section(title, blocks, f"segments-{report.anchor}") if blocks else None


def _build_segment_table(report: DatasetReport) -> Iterator[Block]:
    table = get_dataset_rows(report.results.segments, report.board.dataset)
    scoring = report.board.record.scoring
    if table.empty or scoring is None:
        return
    names = table.loc[table["column"] != "", "metric"].unique()
    if not len(names):
        return
    metrics = [get_metric(scoring, name) for name in names]
    overall = table[table["column"] == ""].set_index("metric")["score"]
    formats = {m.name: ScoreFormat.from_typical_score(overall[m.name], m) for m in metrics}
    rows: list[TableRow] = []
    for (column, value), segment in table.groupby(["column", "value"], sort=False):
        texts = dict.fromkeys(formats, MISSING)
        for row in segment[segment["metric"].isin(names)].itertuples():
            estimate = Estimate(row.score, row.score_low, row.score_high)
            text = formats[row.metric].format_estimate(estimate)
            texts[row.metric] = BoldText(text) if row.is_worse else text
        label = f"{column}: {value}" if column else "All rows"
        rows.append([label, f"{segment['row_count'].iloc[0]:,}", *texts.values()])
    header = ["Segment", "Rows"] + [capitalize_first_letter(metric.label) for metric in metrics]
    yield TextTable(header, rows, "l" + "r" * (len(header) - 1))
    yield Footnote(
        "The recommended model on its pooled test rows, with 95% intervals, for the columns by "
        "which its error varies most. Bold is significantly worse than all rows. segments.csv has "
        "the numbers."
    )


def _build_period_figure(report: DatasetReport) -> Figure | None:
    table = get_dataset_rows(report.results.periods, report.board.dataset)
    if len(table) < 2:
        return None
    record, kind = report.board.record, table["kind"].iloc[0]
    rows: list[charts.Row] = []
    for period in table.itertuples():
        time, label = period.time, format_number(period.time, 6)
        if kind == "date":
            time *= charts.MS_PER_DAY
            label = f"{pd.Timestamp(round(time), unit='ms'):%Y-%m-%d}"
        actual, predicted = format_number(period.actual, 4), format_number(period.predicted, 4)
        tooltip = f"{label}: actual {actual}, predicted {predicted}"
        for series, value in ("Actual", period.actual), ("Predicted", period.predicted):
            rows.append({"series": series, "time": time, "value": value, "tooltip": tooltip})
    if kind == "date":
        x: charts.Spec = {
            "field": "time",
            "type": "temporal",
            "title": None,
            "scale": {"type": "utc"},
        }
        x["axis"] = {"format": "%Y-%m-%d", "tickCount": 5, "labelOverlap": "greedy"}
    else:
        title = "Rows in time order" if kind == "rank" else "Time"
        x = charts.encode_number("time", title=title, scale={"zero": False, "nice": False})
    y_title = f"Mean {record.target}"
    if len(record.classes) > 2:
        y_title = "Accuracy, and mean top probability"
    elif record.scoring and record.scoring.positive is not None:
        y_title = f"Share of {record.classes[record.scoring.positive]}"
    domain = charts.compute_linear_domain(row["value"] for row in rows)
    y = charts.encode_linear("value", domain, sanitize_text(y_title))
    colors = {"Actual": FOREGROUND, "Predicted": HIGHLIGHT}
    encoding = {"x": x, "y": y, "color": charts.encode_category("series", colors, {})}
    layers = [
        charts.build_layer("line", encoding),
        charts.build_layer("circle", encoding, opacity=0, size=60, description=charts.TOOLTIP),
    ]
    return report.create_figure(
        "periods",
        "Predicted against actual over time",
        charts.build_layered_chart(layers, rows, 240),
        f"Means over {len(table)} consecutive periods of test rows, "
        "each predicted from earlier rows.",
    )
