"""Over many datasets: what halving the learning rate gains in test loss, and costs in time."""

from collections.abc import Iterator
from itertools import pairwise
from math import log2

import numpy as np
import pandas as pd

from harness.analysis.curves import Curve
from harness.formatting import format_count
from harness.records import LEARNING_RATE
from harness.report import charts
from harness.report.colors import get_algorithm_styles
from harness.report.dataset_report import DatasetReport
from harness.report.document import Figure, Footnote, Paragraph, Section, TextTable, sanitize_text
from harness.report.formats import format_ratio
from harness.report.sections.tradeoff import format_slope
from harness.terminal import Terminal

_TITLE = "What halving the learning rate gains"
_MEASURES = ["loss", "time", "trees"]
_STEP_KEY = ["high_rate", "low_rate"]


def compute_halvings(reports: list[DatasetReport]) -> pd.DataFrame:
    """Compare the early-stopped fits of each pair of neighboring learning rates.

    Returns:
        A row for each `dataset`, `algorithm`, `high_rate` and `low_rate`. `loss`, `time` and
        `trees` are the base-2 logarithms of the factors by which one halving multiplies the test
        loss, the training time and the number of trees. Empty with fewer than two datasets.
    """
    rows = []
    for report in reports:
        for algorithm, low, high in _iter_neighboring_curves(report):
            rates = [curve.hyperparameters.learning_rate or np.nan for curve in (high, low)]
            before, after = (_measure_best_rounds(c, report.loss.name) for c in (high, low))
            with np.errstate(divide="ignore", invalid="ignore"):
                changes = np.log2(after / before) / log2(rates[0] / rates[1])
            if np.isfinite(changes).all():
                rows.append([report.board.dataset, algorithm, *rates, *changes])
    table = pd.DataFrame(rows, columns=["dataset", "algorithm", *_STEP_KEY, *_MEASURES])
    return table if table["dataset"].nunique() > 1 else table.iloc[:0]


def build_halving_section(reports: list[DatasetReport]) -> Section | None:
    """Return the halvings as a sentence, a chart and a table, if `reports` has any."""
    if (halvings := compute_halvings(reports)).empty:
        return None
    note = (
        "For one halving: the median over the datasets, of the geometric mean over the algorithms. "
        "The loss is log loss or MSE on test rows, at the round selected on validation rows. A "
        "learning rate that reached max_trees is excluded."
    )
    blocks = (
        Paragraph(_describe_halvings(halvings)),
        _build_figure(halvings),
        _build_table(halvings),
    )
    return Section(_TITLE, [*blocks, Footnote(note)], "across-halving")


def show_halvings(reports: list[DatasetReport], terminal: Terminal) -> None:
    """Print the table and the sentence of `build_halving_section`."""
    if (halvings := compute_halvings(reports)).empty:
        return
    table = _build_table(halvings)
    terminal.print_line(f"\n{_TITLE} (medians over the datasets)", "bold")
    terminal.print_table(table.header, (list(map(str, row)) for row in table.rows))
    terminal.print_line(_describe_halvings(halvings))


def _iter_neighboring_curves(report: DatasetReport) -> Iterator[tuple[str, Curve, Curve]]:
    """Yield an algorithm and its curves at a lower and at the next higher learning rate."""
    for tradeoff in report.tradeoffs:
        curves = zip(report.curves[tradeoff.variant], tradeoff.optima, strict=True)
        for (low, low_optimum), (high, high_optimum) in pairwise(curves):
            if low.ends is not None and "last" not in (low_optimum.location, high_optimum.location):
                yield tradeoff.variant.algorithm, low, high


def _measure_best_rounds(curve: Curve, loss: str) -> np.ndarray:
    """Return the means of `_MEASURES` over the splits, each at its lowest validation loss."""
    best = np.nan_to_num(curve.values[f"valid_{loss}"], nan=np.inf).argmin(axis=1)
    test, times = (
        curve.values[name][np.arange(len(best)), best] for name in (f"test_{loss}", "train_time_s")
    )
    return np.array([test.mean(), times.mean(), curve.rounds[best].mean()])


def _average_algorithms(halvings: pd.DataFrame) -> pd.DataFrame:
    """Count each dataset once, because the algorithms' results on it are strongly correlated."""
    return halvings.groupby([*_STEP_KEY, "dataset"])[_MEASURES].mean()


def _format_change(log_factor: float) -> str:
    return f"{2**log_factor - 1:+z.1%}".replace("-", "−")


def _describe_halvings(halvings: pd.DataFrame) -> str:
    by_dataset = _average_algorithms(halvings).groupby("dataset").mean()
    loss, time, trees = by_dataset.median()
    return (
        f"Over {format_count(len(by_dataset), 'dataset')}, between learning rates "
        f"{halvings['high_rate'].max():g} and {halvings['low_rate'].min():g}, a halving changes "
        f"the test loss by {_format_change(loss)} for {format_ratio(2**time)} the training time. "
        f"It needs {format_ratio(2**trees)} the trees: a log-log slope of "
        f"{format_slope(-trees)}."
    )


def _build_table(halvings: pd.DataFrame) -> TextTable:
    rows = []
    for (high_rate, low_rate), step in _average_algorithms(halvings).groupby(_STEP_KEY):
        loss, time, trees = step.median()
        rows.append(
            [
                f"{high_rate:g} to {low_rate:g}",
                _format_change(loss),
                " to ".join(map(_format_change, step["loss"].quantile([0.25, 0.75]))),
                f"{(step['loss'] < 0).sum()} of {len(step)}",
                format_ratio(2**time),
                format_ratio(2**trees),
            ]
        )
    header = [
        LEARNING_RATE,
        "Test loss",
        "Quartiles",
        "Datasets improved",
        "Training time",
        "Trees",
    ]
    return TextTable(header, rows[::-1], "lrrrrr")


def _build_figure(halvings: pd.DataFrame) -> Figure:
    rows: list[charts.Row] = []
    styles = get_algorithm_styles(halvings["algorithm"].unique())
    for algorithm, own in halvings.groupby("algorithm"):
        steps = own.groupby(_STEP_KEY)[["loss", "time"]].median().iloc[::-1]
        high_rates, low_rates = np.array(steps.index.tolist()).T
        totals = steps.mul(np.log2(high_rates / low_rates), axis=0).cumsum().to_numpy()
        for rate, (loss, time) in zip([high_rates[0], *low_rates], [(0, 0), *totals], strict=True):
            name, change, ratio = sanitize_text(algorithm), _format_change(loss), 2**time
            tooltip = f"{name} {LEARNING_RATE}={rate:g}: {change}, {format_ratio(ratio)} the time"
            row = {"algorithm": name, "rate": rate, "loss": 100 * (2**loss - 1), "time": ratio}
            rows.append(row | {"tooltip": tooltip})
    times = charts.compute_log_domain((row["time"] for row in rows), padding=0.06)
    losses = charts.compute_linear_domain(row["loss"] for row in rows)
    position = {
        "x": charts.encode_log("time", times, "Training time, relative to the highest rate's"),
        "y": charts.encode_linear("loss", losses, "Change in test loss (%)"),
    }
    style = charts.encode_algorithms({sanitize_text(name): each for name, each in styles.items()})
    is_shown = charts.build_legend_filter("algorithm")
    line = position | {"color": style["color"], "order": charts.encode_number("rate")}
    labels = position | {"color": style["color"], "text": charts.encode_number("rate")}
    markers = {"filled": True, "size": 80, "opacity": 1, "description": charts.TOOLTIP}
    layers = [
        charts.build_layer("line", line, is_shown),
        charts.build_layer("point", position | style, is_shown, **markers),
        charts.build_layer("text", labels, is_shown, align="left", dx=6, dy=-8),
    ]
    caption = "A label is the learning rate. Each step is the median over the datasets."
    chart = charts.build_layered_chart(layers, rows, 300)
    return Figure("halving", "Test loss against training time as the rate falls", caption, chart)
