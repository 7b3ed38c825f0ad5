"""Vega-Lite building blocks that the sections' charts share: axes, legends, layouts and theme.

One specification serves the SVG files and the HTML page. What only the page needs goes in
`usermeta`, which Vega-Lite ignores and `templates/charts.js` reads.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from harness.analysis.leaderboard import Leaderboard
from harness.report.colors import BORDER, FOREGROUND, HIGHLIGHT, MUTED, Style
from harness.training.metrics import Metric

type Spec = dict[str, Any]  # a Vega-Lite specification, or a part of one
type Row = dict[str, Any]  # a row of a chart's data

MAX_MAGNITUDE = 1e300  # larger values overflow in a scale's arithmetic
# A mark's `description`, which the page shows as its tooltip.
TOOLTIP = {"expr": "is_page ? datum.tooltip : null"}
# A tick's `labelExpr`, in scientific notation only at extreme magnitudes.
NUMBER_LABEL = "format(datum.value, abs(log(abs(datum.value) || 1)) < log(1e6) ? ',~r' : '~e')"
MS_PER_DAY = 86_400_000
# Vega's `shape` for each marker name that it lacks; paths are in the square from −1 to 1.
SHAPES = {
    "plus": "cross",
    "cross": "M-1-.6L-.6-1 0-.4.6-1 1-.6.4 0 1 .6.6 1 0 .4-.6 1-1 .6-.4 0Z",
    "star": "M0-1.2L.3-.4 1.15-.37.48.16.7.97 0 .5-.7.97-.48.16-1.15-.37-.3-.4Z",
    "hexagon": "M0-1L.87-.5.87.5 0 1-.87.5-.87-.5Z",
    "pentagon": "M0-1L.95-.31.59.81-.59.81-.95-.31Z",
    "diamond-tall": "M0-1.2L.6 0 0 1.2-.6 0Z",
}

_FILE_WIDTH = 860  # pixels; on the page a chart takes its container's width
_BAR_COLOR = "#4a90c2"
_LABEL_LINE_LENGTH, _MAX_LABEL_LINES, _LINE_HEIGHT = 22, 5, 13
# Vega's `labelLimit` measures each label repeatedly, which is slow, and drops the suffix.
_TRUNCATED_LABEL = "truncate(datum.label, 26, 'center')"
_GUIDE_TEXT = {
    "labelColor": MUTED,
    "labelFontSize": 11,
    "labelLimit": 0,
    "titleColor": MUTED,
    "titleFontSize": 12,
    "titleFontWeight": "normal",
    "titleLimit": 0,
}
_THEME = {
    # vl-convert bundles this font, so the layout is the same on every machine.
    "font": "Liberation Sans, Arial, Helvetica, sans-serif",
    "aria": False,
    "padding": 6,
    "view": {"stroke": None, "continuousWidth": _FILE_WIDTH - 80},
    "axis": {
        **_GUIDE_TEXT,
        "titlePadding": 8,
        "labelPadding": 5,
        "labelSeparation": 6,
        "gridColor": BORDER,
        "domain": False,
        "ticks": False,
    },
    "axisDiscrete": {"labelExpr": _TRUNCATED_LABEL},
    "legend": {
        **_GUIDE_TEXT,
        "labelColor": FOREGROUND,
        "labelFontSize": 12,
        "orient": "top",
        "columns": 5,
        "columnPadding": 14,
        "rowPadding": 5,
        "symbolOpacity": 1,
        "symbolLimit": 0,
        "symbolBaseStrokeColor": FOREGROUND,
        "symbolBaseFillColor": FOREGROUND,
        "layout": {"direction": "vertical", "anchor": "start", "margin": 6, "offset": 12},
    },
    "header": {"labelColor": FOREGROUND, "labelFontSize": 12, "labelFontWeight": "bold"},
    "text": {"color": FOREGROUND, "fontSize": 11},
    "rule": {"color": FOREGROUND},
}


def serialize_chart(chart: Spec) -> str:
    """Return `chart` as JSON, with the theme and the page's signals. NaN and inf become null."""
    # The page sets these: `hidden` lists the legend entries that the reader has switched off.
    signals = [{"name": "hidden", "value": []}, {"name": "is_page", "value": False}]
    complete = chart | {"params": [*signals, *chart.get("params", [])], "config": _THEME}
    return msgspec.json.encode(complete, enc_hook=float).decode()


def round_values(values: np.ndarray) -> list[float]:
    """Round `values` to five significant digits, which keeps the page small."""
    return [float(f"{value:.5g}") for value in values.tolist()]


def compute_linear_domain(values: Iterable[float]) -> list[float]:
    """Return the range of the finite `values`, with a margin."""
    finite = [float(value) for value in values if abs(value) < MAX_MAGNITUDE] or [0.0]
    low, high = min(finite), max(finite)
    margin = 0.05 * (high - low) or abs(high) / 10 or 1
    return [low - margin, high + margin]


def compute_log_domain(values: Iterable[float], padding: float = 0.04) -> list[float]:
    """Return the range of the positive `values`, extended by the fraction `padding` of its log."""
    logs = np.log([value for value in values if 0 < value < MAX_MAGNITUDE] or [1])
    margin = padding * np.ptp(logs) or 0.5
    return round_values(np.exp([logs.min() - margin, logs.max() + margin]))


def compute_outlier_limit(board: Leaderboard, metric: Metric) -> float:
    """Return a score somewhat worse than the baseline; worse ones must not stretch a scale."""
    baseline = float(board.get_baseline_scores(metric.name).mean())
    if metric.higher_is_better:
        return baseline - 0.3 * (metric.high - baseline)
    return baseline + 0.6 * abs(baseline) or np.inf


def compute_score_cutoff(board: Leaderboard, scores: Iterable[float], fraction: float) -> float:
    """Return the worst of the best `fraction` of `scores`, ignoring outliers unless all are."""
    sign = -1 if board.metric.higher_is_better else 1
    losses = sorted(sign * score for score in scores)
    limit = sign * compute_outlier_limit(board, board.metric)
    inliers = [loss for loss in losses if loss <= limit] or losses
    return sign * inliers[round(fraction * (len(inliers) - 1))]


def build_score_axis(values: Iterable[float]) -> Spec:
    """Return an axis whose number format suits the magnitude of `values`."""
    axis: Spec = {"tickCount": 5, "labelOverlap": "greedy"}
    magnitude = max((abs(value) for value in values if abs(value) < MAX_MAGNITUDE), default=0)
    if magnitude and not 1e-3 < magnitude < 1e5:
        axis["format"] = ".4~e"
    return axis


def encode_linear(field: str, domain: Sequence[float], title: str) -> Spec:
    """Return a position channel for `field`, on a linear scale over `domain`."""
    scale = {"domain": domain, "nice": False, "zero": False}
    return encode_number(field, scale=scale, axis=build_score_axis(domain), title=title)


def encode_log(
    field: str, domain: Sequence[float], title: str, ticks: Sequence[float] = ()
) -> Spec:
    """Return a position channel for `field`, on a log scale with fixed or automatic `ticks`."""
    axis: Spec = {"format": ",~r", "labelOverlap": "greedy", "labelFlush": False}
    if ticks:
        axis |= {"values": ticks, "labelExpr": "format(datum.value, ',~r')"}
    else:
        axis |= {"tickCount": 5, "gridColor": {"expr": f"datum.label ? '{BORDER}' : null"}}
    scale = {"type": "log", "domain": domain, "nice": False}
    return encode_number(field, scale=scale, axis=axis, title=title)


def encode_number(field: str, **properties: Any) -> Spec:
    """Return a quantitative channel for `field`, with Vega-Lite's `properties`."""
    return {"field": field, "type": "quantitative", **properties}


def encode_category(field: str, mapping: Mapping[str, Any], legend: Spec | None) -> Spec:
    """Return a channel that maps the values of `field` by `mapping`, with an optional `legend`."""
    scale = {"domain": list(mapping), "range": list(mapping.values())}
    legend = None if legend is None else {"title": None, **legend}
    return {"field": field, "type": "nominal", "scale": scale, "legend": legend}


def encode_algorithms(styles: Mapping[str, Style], has_legend: bool = True) -> Spec:
    """Return the color and shape channels that give the field `algorithm` its `styles`."""
    legend = {"symbolSize": 90, "labelExpr": _TRUNCATED_LABEL} if has_legend else None
    colors = {name: style.color for name, style in styles.items()}
    shapes = {name: SHAPES.get(style.marker, style.marker) for name, style in styles.items()}
    return {
        "color": encode_category("algorithm", colors, legend),
        "shape": encode_category("algorithm", shapes, legend),
    }


def encode_algorithm_rows(names: Iterable[str]) -> Spec:
    """Return a y channel with a row for each of `names`, the values of the field `algorithm`."""
    return {
        "field": "algorithm",
        "type": "nominal",
        "title": None,
        "scale": {"domain": list(names)},
        "axis": {"grid": True},
    }


def encode_wrapped_labels(rows: Sequence[Row]) -> tuple[Spec, Spec]:
    """Add a wrapped `label` for the `name` of each of `rows`, in place.

    Returns:
        The y channel that lists the labels in order, and the `height` that fits them.
    """
    names = dict.fromkeys(row["name"] for row in rows)
    # The first line is an index and is not drawn. It keeps truncated labels distinct.
    labels = {name: [str(index), *_wrap_label(name)] for index, name in enumerate(names)}
    for row in rows:
        row["label"] = "\n".join(labels[row["name"]])
    lines = r"slice(split(datum.value, '\n'), 1)"
    axis = {
        "labelExpr": lines,
        "labelLineHeight": _LINE_HEIGHT,
        "labelOffset": {"expr": f"(1 - length({lines})) * {_LINE_HEIGHT / 2}"},
    }
    line_count = max(map(len, labels.values()), default=2) - 1
    channel = {"field": "label", "type": "nominal", "title": None, "sort": None, "axis": axis}
    return channel, {"step": _LINE_HEIGHT * line_count + 7}


def estimate_axis_width(rows: Sequence[Row]) -> int:
    """Return the pixels that the labels from `encode_wrapped_labels` need beside a panel."""
    lengths = (len(line) for row in rows for line in row["label"].split("\n"))
    return 30 + 7 * max(lengths, default=0)


def _wrap_label(text: str) -> list[str]:
    """Break `text` after spaces and punctuation; drop the middle lines of a very long label."""
    pattern = rf".{{1,{_LABEL_LINE_LENGTH}}}(?:$|(?<=[ _.,:/-]))|.{{{_LABEL_LINE_LENGTH}}}"
    lines = [line.strip() for line in re.findall(pattern, text)]
    if len(lines) > _MAX_LABEL_LINES:
        return [*lines[: _MAX_LABEL_LINES - 2], "…", lines[-1]]
    return lines or [""]


def build_legend_filter(*fields: str) -> str:
    """Return an expression that drops the rows with a hidden legend entry in any of `fields`."""
    return " && ".join(f"indexof(hidden, datum.{field}) < 0" for field in fields)


def build_layer(mark_type: str, encoding: Spec, *transforms: str | Spec, **mark: Any) -> Spec:
    """Return a layer.

    Args:
        mark_type: A Vega-Lite mark type, such as "line".
        encoding: The channels.
        *transforms: Vega-Lite transforms; a string is a filter expression.
        **mark: The mark's properties.
    """
    steps = [{"filter": step} if isinstance(step, str) else step for step in transforms]
    layer = {"mark": {"type": mark_type, **mark}, "encoding": encoding}
    return layer | {"transform": steps} if steps else layer


def build_star_layer(position: Spec, size: int = 190, **mark: Any) -> Spec:
    """Return a layer with a star of area `size` at the `position` of the recommended row."""
    mark |= {"shape": SHAPES["star"], "fill": HIGHLIGHT, "stroke": "black", "strokeWidth": 1}
    return build_layer("point", position, "datum.is_recommended", size=size, opacity=1, **mark)


def build_layered_chart(layers: Sequence[Spec], rows: Sequence[Row], height: int) -> Spec:
    """Return a single-panel chart of `layers` over the data `rows`, `height` pixels high."""
    return {"data": {"values": rows}, "layer": layers, "height": height, "usermeta": {}}


def build_faceted_chart(
    layers: Sequence[Spec],
    rows: Sequence[Row],
    height: int | Spec,
    min_width: int,
    axis_width: int = 66,
    independent_scales: str = "",
) -> Spec:
    """Return a chart with a panel for each value of `panel`, in as many columns as fit.

    Args:
        layers: The layers of each panel.
        rows: The data. Panels are in order of appearance, and their titles may have line breaks.
        height: A panel's height in pixels, or a Vega-Lite step.
        min_width: A panel's minimum width in pixels, without its y axis.
        axis_width: The pixels reserved for each y axis.
        independent_scales: The scales that panels do not share: "x", "y" or "xy".
    """
    titles = dict.fromkeys(row["panel"] for row in rows)
    order = {title: index for index, title in enumerate(titles)}
    column_count = max(min(_FILE_WIDTH // (min_width + axis_width), len(order)), 1)
    width = max(_FILE_WIDTH // column_count - axis_width, min_width)
    header = {"labelExpr": r"split(datum.value, '\n')", "labelAnchor": "start", "labelPadding": 6}
    return {
        "data": {"values": [row | {"order": order[row["panel"]]} for row in rows]},
        "facet": {
            "field": "panel",
            "type": "nominal",
            "title": None,
            "sort": {"field": "order", "op": "min"},
            "header": header,
        },
        "spec": {"layer": layers, "width": width, "height": height},
        "columns": column_count,
        "spacing": 14,
        "resolve": {
            "axis": dict.fromkeys("xy", "independent"),
            "scale": dict.fromkeys(independent_scales, "independent"),
        },
        "usermeta": {"panelCount": len(order), "minWidth": min_width, "axisWidth": axis_width},
    }


def enable_zoom(chart: Spec, page_layers: Sequence[Spec] = ()) -> Spec:
    """Return `chart` with zooming, and with `page_layers` on top, in the HTML page only."""
    return chart | {"usermeta": chart["usermeta"] | {"isZoomable": True, "pageLayers": page_layers}}


def build_bar_chart(rows: list[Row]) -> Spec:
    """Return horizontal bars for `rows` of `panel`, `name`, `value` and `tooltip`.

    The rows of a single panel may also have `low` and `high`, the ends of an error bar.
    """
    y, height = encode_wrapped_labels(rows)
    axis = build_score_axis(row["value"] for row in rows)
    x = encode_number("value", axis=axis, title=None, stack=None)
    layers = [build_layer("bar", {"x": x, "y": y}, color=_BAR_COLOR, size=16, description=TOOLTIP)]
    axis_width = estimate_axis_width(rows)
    if "low" not in rows[0]:
        return build_faceted_chart(layers, rows, height, 170, axis_width, independent_scales="y")
    layers.append(build_layer("rule", {"x": x | {"field": "low"}, "x2": {"field": "high"}, "y": y}))
    return build_faceted_chart(layers, rows, height, 170, axis_width)
