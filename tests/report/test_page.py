"""The HTML report in Chromium. Most tests share one page, and restore its state."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import expect

from harness.report.colors import HIGHLIGHT
from tests.analysis.synthetic import build_dataset_record
from tests.browser import launch_chromium
from tests.report.sweeps import (
    MARKUP_NAMES,
    add_importances,
    build_markup_sweep,
    build_small_sweep,
    build_suite_sweep,
    render_html,
    tune_churn_table,
)

pytestmark = pytest.mark.slow

LAPTOP, PHONE = {"width": 1400, "height": 900}, {"width": 390, "height": 800}
LONG_FEATURES = [
    "How satisfied are you with the quality of the customer support in the last 12 months?",
    "How satisfied are you with the price of the customer support in the last 12 months?",
    "NET_CASH_FLOW_FROM_OPERATING_ACTIVITIES_TO_TOTAL_ASSETS",
]
CURVE_MARKERS = ".cell .mark-symbol.role-mark path[opacity='1'][stroke]"
TILES = ".cell .mark-rect path[aria-label]"
FIND_CLIPPED = """() => [
  ...[...document.querySelectorAll("html, .table, .chart, pre")]
    .filter((box) => box.checkVisibility() && box.scrollWidth > box.clientWidth + 1),
  ...[...document.querySelectorAll(".chart text:not([opacity='0'])")].filter((label) => {
    const [text, chart] = [label, label.closest("svg")].map((e) => e.getBoundingClientRect());
    const overflow = [chart.left - text.left, text.right - chart.right, text.bottom - chart.bottom];
    return text.width && Math.max(...overflow) > 2;
  }),
].map((element) => element.textContent.slice(0, 40))"""
EMBED_IN_SANDBOX = """(html) => {
  const frame = Object.assign(document.createElement("iframe"), { width: 1000, height: 600 });
  frame.sandbox = "allow-scripts";
  frame.src = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  document.body.replaceChildren(frame);
}"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


def open_report(browser, results):
    """Yield the report of `results`, offline; fail on any error, dialog or other request."""
    path = results.directory / "report.html"
    path.write_bytes(render_html(results).encode())
    page, errors = browser.new_page(offline=True, viewport=LAPTOP, has_touch=True), []
    page.set_default_timeout(15_000)
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda message: errors.append(message))
    page.on("request", lambda r: r.url.endswith("/report.html") or errors.append(r.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory, record = tmp_path_factory.mktemp("page"), build_dataset_record("regression")
    sweep = build_small_sweep(directory, record, sizes=(10, 50, 500))
    return add_importances(sweep, dict.fromkeys(LONG_FEATURES, (0.2, 0.05)))


@pytest.fixture(scope="module")
def shared_page(browser, results):
    yield from open_report(browser, results)


@pytest.fixture
def report(shared_page):
    shared_page.set_viewport_size(LAPTOP)
    shared_page.emulate_media(media="screen", color_scheme="light")
    return shared_page


@pytest.fixture(scope="module")
def grid_report(browser, tmp_path_factory):
    """210 cells, as in `lr_grid`. Many train in 20 ms, and all curves' optima overlap."""
    grid = {"rates": (0.1, 0.101, 0.102, 0.3, 1.0), "sizes": (10, 20, 50, 100, 200, 500)}
    algorithms = ["xgboost", *"abcdef"]
    sweep = build_small_sweep(tmp_path_factory.mktemp("grid"), None, algorithms, **grid)
    sweep.cells.loc[sweep.cells["n_estimators"] == 100, "train_time_s"] = 0.02
    for page in open_report(browser, sweep):
        page.get_by_text("Every cell").click()
        yield page


@pytest.fixture
def tuning_report(browser, tmp_path):
    yield from open_report(browser, replace(tune_churn_table(), directory=tmp_path))


@pytest.fixture
def markup_report(browser, tmp_path):
    yield from open_report(browser, build_markup_sweep(tmp_path))


@pytest.fixture
def suite_report(browser, tmp_path):
    results = build_suite_sweep(tmp_path, 50, 2, rates=(0.1,), sizes=(2,))
    yield from open_report(browser, replace(results, curves=results.curves[:0]))


def wait_for_figure(report, name):
    """Scroll to the figure `name`, and return it once it is rendered at the current width."""
    figure = report.locator(f"figure[id$='{name}']").first
    figure.evaluate("figure => figure.scrollIntoView()")
    is_fitted = """(chart) => chart.querySelector("svg") && chart.ariaBusy === "false"
      && Math.abs(chart.querySelector("svg").width.baseVal.value / chart.clientWidth - 1) < 0.15"""
    report.wait_for_function(is_fitted, arg=figure.locator(".chart").element_handle())
    return figure


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def read_tooltip(report, mark, is_tap=False):
    """Hover on or tap `mark`, and return the tooltip's lines."""
    lines = report.locator("#tooltip:visible div")
    # A neighboring chart that is still rendering can move the mark.
    for _ in range(50):
        position = get_center(mark)
        (report.touchscreen.tap if is_tap else report.mouse.move)(*position)
        texts = lines.all_text_contents()
        if texts and position == get_center(mark):
            break
    return texts


def read_x_ticks(figure):
    axis = figure.locator(".cell .role-axis:has-text('n_estimators')").first
    texts = axis.locator(".role-axis-label text[opacity='1']").all_text_contents()
    return [float(text.replace(",", "")) for text in texts if text]


def compute_contrast(*colors):
    channels = np.array([re.findall(r"\d+", color)[:3] for color in colors], dtype=float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722] + 0.05)
    return lighter / darker


def get_styles(locator, name):
    return locator.evaluate_all("(all, name) => all.map((e) => getComputedStyle(e)[name])", name)


@pytest.mark.parametrize(("viewport", "is_tap"), [(LAPTOP, False), (PHONE, True)])
def test_hover_or_tap_gives_the_value_of_a_marker_and_a_tile(report, results, viewport, is_tap):
    report.set_viewport_size(viewport)
    curves = wait_for_figure(report, "mse-by-trees")
    algorithm = curves.locator(".role-title-text text").first.text_content()
    rows = results.curves.query(f"algorithm == '{algorithm}' and learning_rate == 1")
    means = rows.groupby("n_estimators")["valid_mse"].mean()
    assert read_tooltip(report, curves.locator(CURVE_MARKERS).nth(2), is_tap) == [
        f"learning_rate=1 n_estimators={means.idxmin()}: validation MSE {means.min():.5g}"
    ]
    tile = wait_for_figure(report, "heatmaps").locator(TILES).first
    (text,) = read_tooltip(report, tile, is_tap)
    assert text.startswith(
        f"{algorithm} learning_rate=0.1 n_estimators=10: validation "
        f"{results.cells.query(f'algorithm == {algorithm!r}')['valid_mse'][:15:3].mean():.3f},"
    )
    report.get_by_role("heading", name="The grid").tap()
    expect(report.locator("#tooltip")).to_be_hidden()


def test_summary_leaderboard_and_charts_agree_on_the_recommendation(report):
    summary = report.locator("#summary li")
    model = summary.first.inner_text().removeprefix("Recommended: ")
    marked = f"{model.split()[0]} (recommended)"
    assert report.locator("td:has-text('(recommended)'):visible").all_inner_texts() == [marked] * 2
    labels = wait_for_figure(report, "leaderboard").locator("text:has-text('(recommended)')")
    assert {text.replace(" ", "") for text in labels.all_text_contents()} == {
        marked.replace(" ", "")
    }
    for name in "best-size", "front":
        star = wait_for_figure(report, name).locator(f"path[fill='{HIGHLIGHT}']")
        assert read_tooltip(report, star)[0].startswith(f"{model}:")
    bars = wait_for_figure(report, "importance").locator(".mark-rect [aria-label]")
    features = [bar.get_attribute("aria-label").partition(":")[0] for bar in bars.all()]
    assert re.search(".*".join(map(re.escape, features)), summary.last.inner_text())


def test_tuning_chart_shows_the_whole_interval_as_a_band(tuning_report):
    figure = wait_for_figure(tuning_report, "progress")
    band = figure.locator(".mark-rect.role-mark path").bounding_box()
    plot = figure.locator(".role-frame.root > g > .background").bounding_box()
    assert plot["y"] < band["y"] < band["y"] + band["height"] < plot["y"] + plot["height"]
    assert band["height"] > plot["height"] / 4
    expect(tuning_report.locator("#summary")).to_contain_text(re.compile("[Mm]ore time would"))
    wait_for_figure(tuning_report, "diagnostics")
    assert tuning_report.evaluate(FIND_CLIPPED) == []


def test_effects_and_periods_show_dates_and_levels_on_a_phone(tuning_report):
    tuning_report.set_viewport_size(PHONE)
    effects = wait_for_figure(tuning_report, "effects")
    signup = effects.locator(".cell > g:has([aria-label^=signup])")
    assert re.search(r"20[12]\d-\d\d-\d\d", signup.text_content())
    dots = wait_for_figure(tuning_report, "levels").locator(".role-mark [aria-label]")
    texts = [read_tooltip(tuning_report, dot, is_tap=True)[0] for dot in dots.all()]
    monthly, two_years = sorted(texts)
    assert monthly.startswith("contract = monthly: churned 0.")
    assert float(monthly.split()[-1]) > 2 * float(two_years.split()[-1])
    periods = wait_for_figure(tuning_report, "periods")
    (text,) = read_tooltip(tuning_report, periods.locator(".role-mark [aria-label]").last)
    assert re.fullmatch(r"2025-01-\d\d: actual [\d.]+, predicted [\d.]+", text)
    assert tuning_report.evaluate(FIND_CLIPPED) == []


def test_hover_on_a_line_gives_its_nearest_point(report, results):
    curves = wait_for_figure(report, "mse-by-trees")
    point = curves.locator("[aria-label^='learning_rate=0.1 n_estimators=10: training']").first
    rows = results.curves.query("learning_rate == 0.1 and n_estimators == 10")
    (text,) = read_tooltip(report, point)
    assert text == f"learning_rate=0.1 n_estimators=10: training MSE {rows.train_mse.mean():.5g}"


def test_hover_gives_each_markers_own_value_even_where_markers_overlap(grid_report):
    markers = wait_for_figure(grid_report, "accuracy-by-trees").locator(CURVE_MARKERS)
    assert markers.count() == 35
    for index, rate in enumerate(["0.1", "0.101", "0.102", "0.3", "1"] * 3):
        lines = read_tooltip(grid_report, markers.nth(index))
        assert sum(line.startswith(f"learning_rate={rate} ") for line in lines) == 1
        assert all(": validation accuracy 0." in line for line in lines)


def test_tooltip_stays_on_a_phones_screen(report):
    report.set_viewport_size(PHONE)
    points = wait_for_figure(report, "front").locator(".role-mark.mark-symbol path[aria-label]")
    assert points.count() > 10
    for point in points.all():
        assert point.get_attribute("aria-label") in read_tooltip(report, point)
        box = report.locator("#tooltip").bounding_box()
        assert 0 <= box["x"] <= box["x"] + box["width"] <= PHONE["width"]
        assert 0 <= box["y"] <= box["y"] + box["height"] <= PHONE["height"]


def test_legend_click_toggles_and_double_click_hides_nothing(report):
    curves = wait_for_figure(report, "mse-by-trees")
    lines, markers = curves.locator(".cell .mark-line path"), curves.locator(CURVE_MARKERS)
    cases = [("Training", lines, 6), ("Validation", lines, 6), ("0.3", lines, 8)]
    for label, marks, remaining in [*cases, ("Overfits", markers, 0)]:
        count, entry = marks.count(), curves.locator(".role-legend").get_by_text(label, exact=True)
        assert count > remaining
        entry.click()
        expect(marks).to_have_count(remaining)
        entry.click()
        expect(marks).to_have_count(count)
    curves.locator(".role-legend").get_by_text("Validation").dblclick()
    expect(lines).to_have_count(12)


def test_zoomed_axis_keeps_its_labels(report):
    curves = wait_for_figure(report, "mse-by-trees")
    original = read_x_ticks(curves)
    ten, hundred = (curves.get_by_text(text, exact=True).first for text in ("10", "100"))
    (x10, bottom), (x100, _) = get_center(ten), get_center(hundred)
    report.mouse.move(x100 + (x100 - x10) * np.log10(2.8), bottom - 100)
    report.keyboard.down("Control")
    for _ in range(15):
        report.mouse.wheel(0, -120)
    report.keyboard.up("Control")
    expect(curves.get_by_text("100", exact=True)).to_have_count(0)
    zoomed = read_x_ticks(curves)
    assert len(zoomed) >= 2 and 110 <= min(zoomed) < max(zoomed) <= 480
    report.mouse.dblclick(x100, bottom - 100)
    expect(hundred).to_be_visible()
    assert read_x_ticks(curves) == original


@pytest.mark.parametrize("width", [390, 768])
def test_small_screen_clips_nothing_and_has_the_contents(report, width):
    report.set_viewport_size({"width": width, "height": 800})
    for name in "best-size", "leaderboard", "importance", "heatmaps", "mse-by-trees", "front":
        wait_for_figure(report, name)
    set_open = "(open) => document.querySelectorAll('details').forEach((e) => e.open = open)"
    report.evaluate(set_open, True)
    report.wait_for_function(f"() => !({FIND_CLIPPED})().length")
    report.evaluate(set_open, False)
    report.get_by_role("button", name="Contents").click()
    report.get_by_role("link", name="The grid").click()
    expect(report.get_by_role("heading", name="The grid")).to_be_in_viewport()
    expect(report.get_by_role("link", name="The grid")).to_be_hidden()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_long_feature_names_are_shown_in_full_without_overlap(report, viewport):
    report.set_viewport_size(viewport)
    labels = wait_for_figure(report, "importance").locator(".role-axis-label text:has(tspan)")
    shown = [text.replace(" ", "") for text in labels.all_text_contents()]
    assert shown == [name.replace(" ", "") for name in LONG_FEATURES]
    boxes = [label.bounding_box() for label in labels.all()]
    assert all(a["y"] + a["height"] <= b["y"] for a, b in pairwise(boxes))
    assert min(box["x"] for box in boxes) >= 0


def test_swipe_and_wheel_scroll_the_page_not_the_chart(report):
    report.set_viewport_size(PHONE)
    curves = wait_for_figure(report, "mse-by-trees")
    ticks, top = read_x_ticks(curves), report.evaluate("scrollY")
    report.mouse.move(*get_center(curves.locator(".cell .mark-line path").first))
    report.mouse.wheel(0, -30)  # first, because momentum scrolling follows a swipe
    report.wait_for_function(f"scrollY == {top - 30}")
    x, y = get_center(curves.locator(".cell .mark-line path").first)
    session = report.context.new_cdp_session(report)
    for kind, dy in ("touchStart", 0), ("touchMove", 40), ("touchMove", 90), ("touchEnd", None):
        points = [] if dy is None else [{"x": x + dy / 5, "y": y - dy}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    report.wait_for_function(f"scrollY > {top + 10}")
    assert read_x_ticks(curves) == ticks


def test_contents_and_theme_work_in_mlflows_sandboxed_frame(browser, results):
    page = browser.new_page(offline=True)
    page.evaluate(EMBED_IN_SANDBOX, render_html(results))
    frame = page.frame_locator("iframe")
    frame.get_by_role("button", name="Dark theme").click()
    expect(frame.get_by_role("button", name="Light theme")).to_be_visible()
    frame.get_by_role("button", name="Contents").click()
    frame.get_by_role("link", name="Score against time").click()
    expect(frame.get_by_role("heading", name="Score against time")).to_be_in_viewport()
    expect(frame.locator("[id$=front] svg")).to_be_visible(timeout=15_000)
    page.close()


def test_cells_are_sorted_by_value(grid_report):
    table = grid_report.locator(".sortable")
    table.get_by_role("searchbox").fill("xgb 0.3")
    sizes = ["10", "20", "50", "100", "200", "500"]
    for expected in sizes, sizes[::-1]:
        table.get_by_role("button", name="Size").click()  # from 9 kB to 450 kB
        assert table.locator("td:nth-child(3)").all_text_contents() == expected
    table.get_by_role("searchbox").clear()


def test_filter_matches_hyperparameters_and_the_pages_own_wording(grid_report):
    table = grid_report.locator(".sortable")
    recommendation = grid_report.locator("#summary li").first.inner_text()
    recommended_size = recommendation.rpartition("=")[2]
    for query, sizes in {
        "xgboost 20": ["20"] * 5,
        "xgboost n_estimators=20": ["20"] * 5,
        "xgboost learning_rate=0.1 n_estimators=200": ["200"],
        "xgboost, rate 0.3, 50 trees.": ["50"],
        "learning_rate=20": [],
        recommendation: [recommended_size],
    }.items():
        table.get_by_role("searchbox").fill(query)
        assert table.locator("td:nth-child(3)").all_text_contents() == sizes, query
    table.get_by_role("searchbox").clear()


def test_printing_shows_every_cell(grid_report):
    rows = grid_report.locator(".sortable tbody tr")
    expect(rows).to_have_count(210)
    grid_report.emulate_media(media="print")
    container, last = (
        grid_report.locator(".sortable .table").bounding_box(),
        rows.last.bounding_box(),
    )
    grid_report.emulate_media(media="screen")
    assert last["y"] + last["height"] <= container["y"] + container["height"] + 1


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_in_both_themes(report, scheme):
    report.emulate_media(color_scheme=scheme)
    expect(report.locator("#theme")).not_to_contain_text(scheme, ignore_case=True)
    heatmaps = wait_for_figure(report, "heatmaps")
    (background,) = get_styles(report.locator("body"), "backgroundColor")
    assert (compute_contrast(background, "rgb(0, 0, 0)") < 2) == (scheme == "dark")
    colors = get_styles(heatmaps.locator(".role-axis text, .role-title text"), "fill")
    colors += get_styles(report.locator("p, td, summary, figcaption"), "color")
    assert min(compute_contrast(color, background) for color in set(colors)) >= 4.5
    tiles = get_styles(heatmaps.locator(TILES), "fill")
    labels = get_styles(heatmaps.locator(".cell .mark-text.role-mark text"), "fill")
    assert len(tiles) == len(labels) == 18
    assert min(map(compute_contrast, tiles, labels, strict=True)) >= 4.5


def test_theme_survives_a_reload(report):
    for button in "Dark theme", "Light theme":
        before = get_styles(report.locator("body"), "backgroundColor")
        report.get_by_role("button", name=button).click()
        selected = get_styles(report.locator("body"), "backgroundColor")
        report.reload()
        assert get_styles(report.locator("body"), "backgroundColor") == selected != before


def test_copy_button_resets(report):
    button = report.locator(".code button:visible").first
    button.click()
    expect(button).to_have_text("Copied")
    expect(button).to_have_text("Copy")


def test_tabs_show_one_figure_and_printing_shows_all(report):
    report.get_by_text("MSE against training time", exact=True).click()
    assert "Training time (s)" in wait_for_figure(report, "by-time").text_content()
    assert not report.locator("[id$=mse-by-trees]").is_visible()
    report.get_by_text("MSE against n_estimators", exact=True).click()
    assert report.pdf(format="A4").count(b"/Type /Page\n") > 3
    report.emulate_media(media="print")
    assert all(figure.locator("svg").is_visible() for figure in report.locator("figure").all())


def test_names_stay_text(markup_report):
    report = markup_report
    report.locator("#details summary").first.click()
    heatmaps = wait_for_figure(report, "heatmaps")
    assert "<script>doc" in heatmaps.locator(".chart").text_content()
    panel = heatmaps.locator(".cell > g:has-text('<img src')")
    assert MARKUP_NAMES[1] in read_tooltip(report, panel.locator("[aria-label]").first)[0]
    report.get_by_text("Every cell").first.click()
    expect(report.locator(".sortable").first).to_contain_text(MARKUP_NAMES[1])
    assert '"><img src=' in wait_for_figure(report, "front").locator(".role-legend").text_content()
    assert "<script>" in report.title()
    assert report.locator("#summary summary").all_text_contents()[1::2] == list(MARKUP_NAMES)
    assert report.locator("script:not([type])").count() == 1
    assert report.locator("img, [onerror], main a[href]").count() == 0
    assert report.evaluate(FIND_CLIPPED) == []


def test_one_of_fifty_datasets_is_found_and_only_then_rendered(suite_report):
    report = suite_report
    assert report.locator("h2").first.text_content() == "Across datasets"
    assert "booster1" in wait_for_figure(report, "critical-difference").text_content()
    assert report.locator(".chart svg").count() == 1
    report.get_by_placeholder("Find a dataset").fill("table37")
    assert set(report.locator("nav li li:visible").all_inner_texts()) == {"table37"}
    report.get_by_role("link", name="table37").last.click()
    expect(report.locator("[id$=table37-leaderboard] svg")).to_be_in_viewport()
    assert report.locator(".chart svg").count() < 6
    assert report.evaluate(FIND_CLIPPED) == []
