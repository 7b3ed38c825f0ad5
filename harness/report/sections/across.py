"""Results across datasets: the ranking of the algorithms, and the slope of the trade-off."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from statistics import median

from harness.analysis.ranking import FriedmanResult, Ranking, find_cliques, rank_algorithms
from harness.analysis.statistics import ALPHA
from harness.report import charts
from harness.report.colors import FOREGROUND, MUTED, Style
from harness.report.dataset_report import DatasetReport
from harness.report.document import (
    AlgorithmLabel,
    Block,
    CollapsedSection,
    Figure,
    Footnote,
    Paragraph,
    Section,
    TableRow,
    TextTable,
)
from harness.report.formats import MISSING
from harness.report.ranking import (
    RECOMMENDED_MARK,
    build_score_table,
    describe_best_rank,
    describe_exclusions,
    describe_rank_test,
)
from harness.report.sections.halving import build_halving_section
from harness.report.sections.tradeoff import (
    FAMILY_NAMES,
    format_slope,
    get_family_slopes,
    interpret_slope,
)

_MAX_EXPANDED_ROWS = 15
_ROW_HEIGHT = 24
_CLIQUE_SPACING = 9


def build_across_section(reports: list[DatasetReport]) -> Section | None:
    """Return the ranking and the slopes over `reports`, if there is enough to compare."""
    styles = {name: style for report in reports for name, style in report.styles.items()}
    blocks = [*_build_ranking_blocks(reports, styles), *_build_slope_blocks(reports, styles)]
    if halving := build_halving_section(reports):
        blocks.append(halving)
    return Section("Across datasets", blocks, "across") if blocks else None


def _build_ranking_blocks(
    reports: list[DatasetReport], styles: Mapping[str, Style]
) -> Iterator[Block]:
    boards = [report.board for report in reports]
    if not (ranking := rank_algorithms(boards)):
        return
    yield Paragraph(describe_rank_test(ranking), describe_best_rank(ranking))
    if ranking.friedman:
        yield _build_rank_figure(ranking, ranking.friedman, styles)
    recommended = {
        report.board.dataset: report.recommended_cell.algorithm
        for report in reports
        if report.recommended_cell
    }
    note = (
        f"Test scores when tuned. {RECOMMENDED_MARK} is the recommended algorithm, and the best "
        "scores are bold. Also in scores.csv and scores.tex."
    )
    scores: list[Block] = [
        build_score_table(ranking, boards, recommended),
        Footnote(" ".join([note, *describe_exclusions(ranking, boards)])),
    ]
    if len(ranking.datasets) > _MAX_EXPANDED_ROWS:
        yield CollapsedSection("The score on each dataset", scores)
    else:
        yield from scores
    yield _build_win_table(ranking, styles)


def _build_win_table(ranking: Ranking, styles: Mapping[str, Style]) -> CollapsedSection:
    names = list(ranking.mean_ranks)
    rows: list[TableRow] = []
    for name in names:
        wins = [str(ranking.wins.get((name, other), MISSING)) for other in names]
        rows.append([AlgorithmLabel(name, styles[name]), *wins])
    table = TextTable(["Wins over", *names], rows, "l" + "r" * len(names))
    note = "The number of datasets on which the row scores better than the column, by any margin."
    return CollapsedSection("Pairwise wins", [table, Footnote(note)])


def _build_rank_figure(
    ranking: Ranking, test: FriedmanResult, styles: Mapping[str, Style]
) -> Figure:
    ranks, count = ranking.mean_ranks, len(ranking.mean_ranks)
    rows = [{"algorithm": name, "rank": rank} for name, rank in ranks.items()]
    cliques = find_cliques(list(ranks.values()), test.critical_difference)
    clique_rows = [
        {"rank": low, "high": high, "top": -_CLIQUE_SPACING * number}
        for number, (low, high) in enumerate(cliques, 1)
    ]
    x = charts.encode_number(
        "rank",
        title=f"Mean rank (critical difference: {test.critical_difference:.2f})",
        scale={"domain": [1 - count / 8, count + 0.1], "nice": False, "zero": False},
        axis={"values": list(range(1, count + 1)), "format": "d"},
    )
    position = {"x": x, "y": charts.encode_algorithm_rows(ranks)}
    style = charts.encode_algorithms({name: styles[name] for name in ranks}, has_legend=False)
    stems = {"y2": {"value": -_CLIQUE_SPACING * len(cliques)}, "color": style["color"]}
    labels = {"text": charts.encode_number("rank", format=".2f")}
    clique_layer = charts.build_layer(
        "rule",
        {"x": x, "x2": {"field": "high"}},
        strokeWidth=4,
        strokeCap="round",
        y={"expr": "datum.top"},
    )
    layers = [
        charts.build_layer("rule", position | stems),
        charts.build_layer("point", position | style, filled=True, size=110, opacity=1),
        charts.build_layer("text", position | labels, align="right", dx=-9),
        clique_layer | {"data": {"values": clique_rows}},
    ]
    caption = "A thick bar joins algorithms that do not differ significantly by the Nemenyi test."
    if test.p_value >= ALPHA:
        caption += " The Friedman test is not significant, so no difference here is."
    chart = charts.build_layered_chart(layers, rows, _ROW_HEIGHT * count)
    return Figure("critical-difference", "Critical-difference diagram", caption, chart)


def _build_slope_blocks(
    reports: list[DatasetReport], styles: Mapping[str, Style]
) -> Iterator[Block]:
    slopes: dict[str, dict[str, float]] = defaultdict(dict)  # by algorithm, then by dataset
    for report in reports:
        for algorithm, slope in report.slopes.items():
            slopes[algorithm][report.board.dataset] = slope
    if all(len(by_dataset) < 2 for by_dataset in slopes.values()):
        return
    slopes = {name: slopes[name] for name in styles if name in slopes}
    rows: list[TableRow] = [
        [AlgorithmLabel(name, styles[name]), str(len(values)), *_summarize_slopes(values.values())]
        for name, values in slopes.items()
    ]
    table = TextTable(["Algorithm", "Datasets", "Median slope", "Range"], rows, "lrrr")
    blocks: list[Block] = [
        Paragraph(" ".join(_describe_family_slopes(reports))),
        _build_slope_figure(slopes, styles),
        CollapsedSection("Each algorithm's slope", [table]),
    ]
    yield Section("The trade-off's slope", blocks, "across-slopes")


def _describe_family_slopes(reports: list[DatasetReport]) -> Iterator[str]:
    """Count each dataset once, because the slopes within a family are strongly correlated."""
    for family, family_name in FAMILY_NAMES.items():
        by_dataset = [get_family_slopes(report, family) for report in reports]
        medians = [median(slopes.values()) for slopes in by_dataset if slopes]
        if len(medians) > 1:
            median_text, range_text = _summarize_slopes(medians)
            yield (
                f"For {family_name} on {len(medians)} datasets the median slope is {median_text} "
                f"({range_text}): {interpret_slope(median(medians))}."
            )


def _summarize_slopes(slopes: Collection[float]) -> tuple[str, str]:
    """Format the median and the range of `slopes`."""
    range_text = f"{format_slope(min(slopes))} to {format_slope(max(slopes))}"
    return format_slope(median(slopes)), range_text if len(slopes) > 1 else MISSING


def _build_slope_figure(
    slopes: Mapping[str, Mapping[str, float]], styles: Mapping[str, Style]
) -> Figure:
    rows: list[charts.Row] = [
        {"algorithm": name, "slope": slope, "tooltip": f"{dataset}: {format_slope(slope)}"}
        for name, by_dataset in slopes.items()
        for dataset, slope in by_dataset.items()
    ]
    domain = charts.compute_linear_domain([-1, 0, *(row["slope"] for row in rows)])
    x = charts.encode_linear("slope", domain, "Slope")
    position = {"x": x, "y": charts.encode_algorithm_rows(slopes)}
    style = charts.encode_algorithms({name: styles[name] for name in slopes}, has_legend=False)
    medians = {
        "aggregate": [{"op": "median", "field": "slope", "as": "slope"}],
        "groupby": ["algorithm"],
    }
    reference = charts.build_layer("rule", {"x": x}, color=MUTED, strokeDash=[6, 3])
    layers = [
        reference | {"data": {"values": [{"slope": -1}]}},
        charts.build_layer(
            "point", position | style, filled=True, size=70, description=charts.TOOLTIP
        ),
        charts.build_layer(
            "tick", position, medians, color=FOREGROUND, thickness=2, size=18, opacity=1
        ),
    ]
    caption = (
        "A marker is a dataset, and a bar their median. At the dashed line, half the learning rate "
        "needs twice the trees."
    )
    chart = charts.build_layered_chart(layers, rows, _ROW_HEIGHT * len(slopes))
    return Figure("slopes", "Slope of log n_estimators on log learning_rate", caption, chart)
