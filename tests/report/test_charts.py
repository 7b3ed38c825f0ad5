"""What the charts show, read from their specifications."""

import json

import altair as alt
import pytest
import vl_convert

from harness.analysis.selection import summarize_results
from harness.report.charts import encode_wrapped_labels
from harness.report.colors import get_algorithm_styles
from harness.report.document import iter_main_figures
from tests.report.sweeps import (
    EDGE_CASES,
    add_importances,
    build_diverged_sweep,
    build_small_sweep,
    compose_document,
    tune_churn_table,
)


def find_figure(results, suffix):
    figures = iter_main_figures(compose_document(results).blocks)
    return next((figure for figure in figures if figure.name.endswith(suffix)), None)


def get_rows(figure):
    return json.loads(figure.specification)["data"]["values"]


def test_heatmaps_outline_each_best_cell_and_star_the_recommended(tmp_path):
    results = build_small_sweep(tmp_path)
    rows, summary = get_rows(find_figure(results, "heatmaps")), summarize_results(results)
    columns = ["algorithm", "learning_rate", "n_estimators"]
    for flag, expected in ("is_best", summary), ("is_recommended", summary.query("recommended")):
        marked = [[r["panel"], r["rate"], r["size"]] for r in rows if r[flag]]
        assert marked == expected[columns].to_numpy().tolist()


def test_diverged_cells_do_not_stretch_the_scales(tmp_path):
    results = build_diverged_sweep(tmp_path, 1e30)
    for name, channel, limit in ("heatmaps", "fill", 1), ("front", "y", 1), ("by-trees", "y", 2):
        scales = vl_convert.vegalite_to_vega(find_figure(results, name).specification)["scales"]
        assert max(next(scale["domain"] for scale in scales if scale["name"] == channel)) < limit


def test_summary_chart_uses_the_selection_metric_not_the_loss(tmp_path):
    results = build_small_sweep(tmp_path, sizes=(10, 50, 200))
    cells = results.cells
    # Accuracy rises with the size, while log loss has its minimum at 8 / learning_rate trees.
    cells["valid_accuracy"] = 0.5 + cells["n_estimators"] / 1000 + cells["learning_rate"] / 100
    cells["test_accuracy"] = cells["valid_accuracy"]
    rows = get_rows(find_figure(results, "best-size"))
    points = [(row["rate"], row["size"], row["is_recommended"]) for row in rows]
    assert points == [(0.1, 200, False), (0.3, 200, False), (1, 200, True)]
    assert [row["label"][0] for row in rows] == ["0.701", "0.703", "0.710"]


def test_tradeoff_charts_need_several_learning_rates(tmp_path):
    figure = find_figure(build_small_sweep(tmp_path), "tradeoff")
    assert "xgboost: −0.9" in vl_convert.vegalite_to_svg(figure.specification)
    for case in "no grid", "one cell", "forest", "no validation":
        results = EDGE_CASES[case](tmp_path)
        assert find_figure(results, "tradeoff") is find_figure(results, "best-size") is None


def test_every_kind_of_chart_matches_the_vega_lite_schema(tmp_path):
    single = add_importances(build_small_sweep(tmp_path), {"a": (0.2, 0.1)})
    figures = {
        figure.name.rpartition("-")[2]: figure
        for results in (EDGE_CASES["five datasets"](tmp_path), single, tune_churn_table())
        for figure in iter_main_figures(compose_document(results).blocks)
    }
    assert len(figures) == 15
    for figure in figures.values():
        spec = json.loads(figure.specification)
        del spec["config"]["legend"]["layout"]  # a Vega option, which Vega-Lite passes through
        spec.get("spec", spec)["layer"] += spec["usermeta"].get("pageLayers", [])
        (alt.FacetChart if "facet" in spec else alt.LayerChart).validate(spec)


@pytest.mark.parametrize("name", ["a", "x" * 50, "net_income (USD), per-year", "数据" * 30])
def test_wrapped_labels_keep_every_character(name):
    rows = [{"name": name}]
    encode_wrapped_labels(rows)
    _, *lines = rows[0]["label"].split("\n")
    assert "".join(lines).replace(" ", "") == name.replace(" ", "")
    assert max(map(len, lines)) <= 22


def test_truncated_labels_stay_distinct():
    rows = [{"name": "x" * 100 + middle + "x" * 100} for middle in "ab"]
    encode_wrapped_labels(rows)
    assert rows[0]["label"] != rows[1]["label"]


def test_a_new_library_gets_a_distinct_style_without_an_entry():
    styles = get_algorithm_styles(["xgboost", "lightgbm", "new_library", "ensemble"])
    assert len({style.color for style in styles.values()}) == 4
    assert len({style.marker for style in styles.values()}) == 4
