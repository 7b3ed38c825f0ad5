"""A benchmark's charts: Elo, Elo against training time, and the matrix of win rates."""

from harness.analysis.statistics import ALPHA
from harness.benchmark.leaderboard import format_elo, format_method
from harness.benchmark.results import VARIANTS, Benchmark
from harness.benchmark.statistics import METHOD_KEY
from harness.report import charts
from harness.report.colors import SCORE_COLORS, Style, get_algorithm_styles
from harness.report.document import Figure, sanitize_text
from harness.report.formats import format_duration, format_p_value

_BAR_HEIGHT, _MATRIX_ROW_HEIGHT = 15, 24
_OPACITIES = dict(zip(VARIANTS, (0.3, 0.6, 0.95), strict=True))
_SHAPES = dict(zip(VARIANTS, ("circle", "square", "triangle"), strict=True))
_DARK_CELL_WIN_RATE = 0.62  # above it, a cell's text is white


def build_elo_figure(benchmark: Benchmark) -> Figure:
    """Return a bar with an interval for each method, grouped by algorithm."""
    rows = _build_method_rows(benchmark)
    ends = [row[key] for row in rows for key in ("elo", "elo_low", "elo_high")]
    domain = charts.compute_linear_domain(ends)
    x = charts.encode_linear("elo", domain, "Elo") | {"stack": None}
    styles = _get_styles(benchmark)
    y = charts.encode_algorithm_rows(styles) | {"axis": {"grid": False}}
    position = {"y": y, "yOffset": {"field": "variant", "scale": {"domain": VARIANTS[::-1]}}}
    opacity = charts.encode_category("variant", _OPACITIES, {"symbolType": "square"})
    # Vega-Lite's default scale for opacity reads a range as its two ends.
    opacity["type"] = opacity["scale"]["type"] = "ordinal"
    bars = {
        "x": x,
        "x2": {"datum": domain[0]},
        "color": charts.encode_algorithms(styles, has_legend=False)["color"],
        "opacity": opacity,
    }
    intervals = {"x": x | {"field": "elo_low"}, "x2": {"field": "elo_high"}}
    labels = {"x": {"value": "width"}, "text": {"field": "label"}}
    layers = [
        charts.build_layer("bar", position | bars, description=charts.TOOLTIP),
        charts.build_layer("rule", position | intervals),
        charts.build_layer("text", position | labels, align="left", dx=4),
    ]
    chart = charts.build_layered_chart(layers, rows, _BAR_HEIGHT * (len(rows) + len(styles)))
    caption = "Higher is better. A line is the 95% interval from resampling the datasets."
    return Figure("elo", "Elo", caption, chart)


def build_time_figure(benchmark: Benchmark) -> Figure | None:
    """Return each method's Elo against its training time, if any method has a time."""
    rows = [row for row in _build_method_rows(benchmark) if row["train_time_s"] > 0]
    if not rows:
        return None
    times = charts.compute_log_domain(row["train_time_s"] for row in rows)
    ratings = charts.compute_linear_domain(row["elo"] for row in rows)
    position = {
        "x": charts.encode_log("train_time_s", times, "Training time on one split (s)"),
        "y": charts.encode_linear("elo", ratings, "Elo"),
        "color": charts.encode_algorithms(_get_styles(benchmark))["color"],
    }
    is_shown = charts.build_legend_filter("algorithm", "variant")
    order = {"order": charts.encode_number("variant_index")}
    shape = {"shape": charts.encode_category("variant", _SHAPES, {})}
    markers = {"filled": True, "size": 100, "opacity": 1, "description": charts.TOOLTIP}
    layers = [
        charts.build_layer("line", position | order, is_shown, strokeWidth=1),
        charts.build_layer("point", position | shape, is_shown, **markers),
    ]
    caption = "The median time over the datasets. For tuned and ensembled, it is the whole search."
    chart = charts.build_layered_chart(layers, rows, 320)
    return Figure("elo-time", "Elo against training time", caption, chart)


def build_win_rate_figure(benchmark: Benchmark) -> Figure:
    """Return the matrix of win rates, in which significant differences are marked."""
    names = [sanitize_text(format_method(*key)) for key in benchmark.elo[METHOD_KEY].to_numpy()]
    rows: list[charts.Row] = []
    for pair in benchmark.pairs.itertuples():
        method = sanitize_text(format_method(pair.algorithm, pair.variant))
        other = sanitize_text(format_method(pair.other_algorithm, pair.other_variant))
        mark = "*" if pair.p_holm < ALPHA else ""
        rows.append(
            {
                "method": method,
                "other": other,
                "win_rate": pair.win_rate,
                "label": f"{100 * pair.win_rate:.0f}{mark}",
                "tooltip": f"{method} beats {other} on {pair.win_rate:.0%} of splits; "
                f"corrected p-value {format_p_value(pair.p_holm)}",
            }
        )
    channel = {"type": "nominal", "title": None, "scale": {"domain": names}}
    axis = {"labelExpr": "truncate(datum.label, 40, 'center')"}
    position = {
        "x": channel | {"field": "other", "axis": axis | {"labelAngle": -45}},
        "y": channel | {"field": "method", "axis": axis},
    }
    scale = {"domain": [0, 1], "range": SCORE_COLORS}
    color = {"color": charts.encode_number("win_rate", scale=scale, legend=None)}
    # The cells have the same colors in both themes, so these must not be replaced in the dark one.
    text_color = {"expr": f"datum.win_rate > {_DARK_CELL_WIN_RATE} ? 'white' : 'black'"}
    layers = [
        charts.build_layer("rect", position | color, description=charts.TOOLTIP),
        charts.build_layer("text", position | {"text": {"field": "label"}}, color=text_color),
    ]
    chart = charts.build_layered_chart(layers, rows, _MATRIX_ROW_HEIGHT * len(names))
    caption = (
        "The percentage of splits on which the row beats the column. An asterisk marks a "
        f"Holm-corrected Wilcoxon p-value below {ALPHA}. Also in pairs.csv."
    )
    return Figure("win-rates", "Win rates", caption, chart | {"width": 34 * len(names)})


def _get_styles(benchmark: Benchmark) -> dict[str, Style]:
    """Return the algorithms' styles by displayed name, in order of their best Elo."""
    styles = get_algorithm_styles(benchmark.elo["algorithm"].unique())
    return {sanitize_text(name): style for name, style in styles.items()}


def _build_method_rows(benchmark: Benchmark) -> list[charts.Row]:
    rows: list[charts.Row] = benchmark.elo.to_dict("records")
    for row in rows:
        row["algorithm"], row["label"] = sanitize_text(row["algorithm"]), format_elo(row["elo"])
        row["variant_index"] = VARIANTS.index(row["variant"])
        row["tooltip"] = (
            f"{format_method(row['algorithm'], row['variant'])}: Elo {row['label']}, "
            f"{format_duration(row['train_time_s'])}"
        )
    return rows
