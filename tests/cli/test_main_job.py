"""One sweep as a user runs it, and every command on its results directory."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect
from sklearn.datasets import load_diabetes
from xgboost import XGBRegressor

from harness.cli.main import main
from harness.storage.results import read_results, write_results
from harness.tracking.destination import Destination
from harness.tracking.process import TrackingProcess
from harness.tracking.records import format_run_url
from harness.tracking.sweep_logger import SweepLogger
from tests.analysis.synthetic import replace_manifest_fields
from tests.browser import launch_chromium
from tests.estimators import RAISES
from tests.sweeps import (
    build_plan,
    find_sweep_directory,
    has_ended,
    run_fits,
    run_harness,
    start_harness,
    wait_until,
)
from tests.tracking.stores import (
    count_runs,
    create_client,
    get_summary,
    list_run_ids,
    publish_results,
    search_runs,
)

SWEEP = (
    *("+sweep=lr_grid", "datasets=[iris,diabetes]", "algorithms=[scratch_gbm,xgboost]"),
    *("learning_rate=[0.1,0.3]", "n_estimators=[5,20]", "cv.folds=2"),
)
RUN_COUNTS = {("cell", "FINISHED"): 16, ("curve", "FINISHED"): 8, ("summary", "FINISHED"): 1}


@pytest.fixture(scope="module")
def sweep_run(tmp_path_factory):
    home, cwd = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("cwd")
    (cwd / "conf").mkdir()
    (cwd / "conf" / "config.yaml").write_text("another: program\n")
    process = run_harness(*SWEEP, cwd=cwd, HOME=str(home), TMPDIR=str(home))
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout, cwd, home


@pytest.fixture(scope="module")
def directory(sweep_run):
    return find_sweep_directory(sweep_run[1] / "results")


def test_the_terminal_ends_with_leaderboard_report_and_ui(sweep_run, directory):
    *lines, report, ui = sweep_run[0].splitlines()
    assert report == f"Report: {Path('results', directory.name, 'report.html')}"
    assert ui == "MLflow: python -m harness ui"
    assert "diabetes: test MSE when tuned on this grid (2 splits)" in lines
    assert not re.search("warn|INFO", sweep_run[0], re.IGNORECASE)


def test_nothing_is_written_outside_output(sweep_run):
    _, cwd, home = sweep_run
    assert {path.name for path in cwd.iterdir()} == {"conf", "results"}
    assert not list(home.iterdir())


def test_a_cell_equals_a_fresh_fit_by_the_library(directory):
    X, y = load_diabetes(return_X_y=True)
    split = build_plan(*SWEEP).datasets["diabetes"].splits[1]
    model = XGBRegressor(n_estimators=5, learning_rate=0.3, max_depth=3, min_child_weight=0)
    model.set_params(max_bin=255).fit(X[split.train], y[split.train])
    cells = pd.read_csv(directory / "cells.csv").set_index(
        ["dataset", "algorithm", "learning_rate", "n_estimators", "fold"]
    )
    cell = cells.loc["diabetes", "xgboost", 0.3, 5, 1]
    for part in "train", "valid", "test":
        rows = getattr(split, part)
        assert cell[f"{part}_mse"] == pytest.approx(
            np.mean((model.predict(X[rows]) - y[rows]) ** 2)
        )
    assert np.isnan(cell["test_accuracy"])


def test_mlflow_shows_the_fold_means(directory):
    client, results = create_client(directory.parent), read_results(directory)
    assert count_runs(client, "lr_grid") == RUN_COUNTS
    assert len(list_run_ids(client, "lr_grid")) == sum(RUN_COUNTS.values())  # none was deleted
    query = (
        "params.dataset = 'iris' AND params.algorithm = 'xgboost' AND params.learning_rate = '0.1'"
    )
    (cell,) = search_runs(client, "lr_grid", f"{query} AND params.n_estimators = '5'")
    (curve,) = search_runs(client, "lr_grid", f"{query} AND tags.level = 'curve'")
    rows = results.curves.query("dataset == 'iris' & algorithm == 'xgboost' & learning_rate == 0.1")
    means = rows.groupby("n_estimators")["test_mse"].mean()
    history = client.get_metric_history(curve.info.run_id, "curve/test_mse")
    assert {point.step: point.value for point in history} == pytest.approx(means.to_dict())
    assert cell.data.metrics["test_mse"] == pytest.approx(means[5])


def test_report_is_regenerated_byte_for_byte(directory, tmp_path):
    copy = shutil.copytree(
        directory, tmp_path / "copy", ignore=shutil.ignore_patterns("report.*", "fig*")
    )
    assert main(["report", str(copy)]) == 0
    for path in filter(Path.is_file, directory.rglob("*")):
        assert (copy / path.relative_to(directory)).read_bytes() == path.read_bytes()


def test_reproduce_matches_and_reports_differences(directory, tmp_path, capsys):
    assert main(["reproduce", str(directory), "workers=1"]) == 0
    assert "0 cached" in (printed := capsys.readouterr().out)
    assert "every score matches" in printed

    copy = shutil.copytree(directory, tmp_path / "copy")
    cells = pd.read_csv(copy / "cells.csv", engine="pyarrow")
    cells.loc[0, "test_mse"] = np.nextafter(cells.loc[0, "test_mse"], 9)
    cells.to_csv(copy / "cells.csv", index=False)
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["versions"]["xgboost"] = "0.1"
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert main(["reproduce", str(copy), "workers=1"]) == 1
    assert "scratch_gbm on iris differs in 1 of 8 rows" in (printed := capsys.readouterr().out)
    assert "xgboost changed from version 0.1" in printed

    assert main(["diff", str(copy), str(directory)]) == 0
    assert "xgboost changed from version 0.1" in capsys.readouterr().out


def test_results_from_a_later_format_are_refused(directory, tmp_path, capsys):
    (tmp_path / "manifest.json").write_text('{"format_version": 999}')
    assert main(["report", str(tmp_path)]) == 2
    assert "Upgrade" in capsys.readouterr().err


@pytest.mark.parametrize(
    "corrupt",
    [lambda text: text[: len(text) // 2], lambda text: text.replace(",ok,5.0", ",ok,five")],
)
def test_a_corrupt_table_is_refused(directory, tmp_path, capsys, corrupt):
    cells = shutil.copytree(directory, tmp_path / "copy") / "cells.csv"
    cells.write_text(corrupt(cells.read_text()))
    assert main(["report", str(cells.parent)]) == 2
    assert "Run the sweep again" in capsys.readouterr().err


def test_a_corrupt_database_is_reported_with_advice(tmp_path, capsys):
    (tmp_path / "mlflow.db").write_text("not a database")
    assert main(["ui", f"output={tmp_path}"]) == 1
    assert "Move it away" in capsys.readouterr().err


def test_list_shows_components_and_stored_sweeps(directory, capsys):
    assert main(["list", f"output={directory.parent}"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("random_forest", "friedman1", "hastie", directory.name))


@pytest.fixture(scope="module")
def ui(directory, tmp_path_factory):
    """One UI server, on a moved copy of the output, and a tracking process that writes to it."""
    cwd = tmp_path_factory.mktemp("ui")
    output = shutil.copytree(directory.parent, cwd / "moved 100%20 ?")
    process = start_harness("ui", "port=0", f'output="{output}"', cwd=cwd)
    try:
        with closing(TrackingProcess(Destination.from_config(output, None))) as tracking:
            process.stdout.readline()
            url = process.stdout.readline().strip()
            root = url.partition("#")[0]
            assert root.startswith("http://127.0.0.1:")
            yield SimpleNamespace(
                url=url, root=root, output=output, tracking=tracking, client=MlflowClient(root)
            )
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.terminate()
        process.communicate()
    wait_until(lambda: all(map(has_ended, children)), 10)


@pytest.fixture(scope="module")
def browser_context():
    """One context for all tests, so that the UI's scripts are downloaded once."""
    expect.set_options(timeout=40_000)
    with launch_chromium() as browser:
        context = browser.new_context(viewport={"width": 2400, "height": 1000}, color_scheme="dark")
        context.set_default_timeout(40_000)
        yield context
    expect.set_options(timeout=5_000)


@pytest.fixture
def page(browser_context):
    with browser_context.new_page() as page:
        yield page


@pytest.fixture(scope="module")
def tuning(ui):
    """The results of a tuning sweep, and the URL of its summary."""
    overrides = ("+sweep=tune", "datasets=diabetes", "algorithms=[xgboost,lightgbm]", "cv.folds=2")
    search = ("search.trials=5", "max_trees=30", "features=none", "workers=1")
    results = run_fits(ui.output, *overrides, *search)
    write_results(results)
    return results, ui.root + publish_results(ui.tracking, results)


def follow_link(page, url, name, scope=None):
    """Open the link `name` of the page at `url` in this tab. A click would open another tab."""
    page.goto(url)
    link = (scope or page).get_by_role("link", name=name, exact=True).first
    page.goto(link.evaluate("link => link.href"))


def get_run_row(page, index):
    return page.locator(f'.ag-row[row-index="{index}"]')


def compute_luminance(color):
    """Return the WCAG relative luminance of a CSS color such as rgb(1, 2, 3)."""
    channels = np.array(re.findall(r"\d+", color)[:3], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.slow
def test_ui_opens_on_the_summary_whose_links_lead_to_the_runs(directory, ui, page):
    hosts = set()
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    page.goto(ui.url)
    recommended = pd.read_csv(directory / "summary.csv").query("recommended").iloc[0]
    text = f"Recommended: {recommended.algorithm} learning_rate="
    expect(page.get_by_text(text).first).to_be_visible()
    follow_link(page, ui.url, "All runs")
    expect(page.get_by_text("16 matching runs")).to_be_visible()
    follow_link(page, ui.url, "iris")
    expect(page.get_by_text("8 matching runs")).to_be_visible()
    name = f"★ lr {recommended.learning_rate:g} ×{recommended.n_estimators} {recommended.algorithm}"
    expect(get_run_row(page, 0).get_by_text(name)).to_be_visible()
    follow_link(page, ui.url, "contour")
    expect(page.locator(".contourlayer .contour").first).to_be_attached()
    assert hosts <= {ui.url.split("/")[2], ""}


@pytest.mark.slow
def test_ui_links_to_each_datasets_curves_which_are_visible_in_dark_mode(ui, page):
    for dataset, metric in ("iris", "accuracy"), ("diabetes", "mse"):
        follow_link(page, ui.url, f"{dataset} curves")
        for rate in "0.1", "0.3":
            legend = re.compile(rf"lr {rate} \w+ {dataset} \(curve/valid_{metric}\)")
            expect(page.get_by_text(legend)).to_be_visible()
    lines = page.locator(".js-plotly-plot .js-line")
    expect(lines.nth(1)).to_be_attached()
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert compute_luminance(background) < 0.05
    for color in lines.evaluate_all("lines => lines.map(line => line.style.stroke)"):
        assert (compute_luminance(color) + 0.05) / (compute_luminance(background) + 0.05) >= 3


@pytest.mark.slow
def test_ui_of_a_moved_output_shows_the_report_after_a_rerun(ui, page):
    run_ids = list_run_ids(ui.client, "lr_grid")
    rerun = run_harness(*SWEEP, f'output="{ui.output}"', cwd=ui.output.parent)
    assert rerun.returncode == 0 and "0 to run" in rerun.stdout
    assert list_run_ids(ui.client, "lr_grid") == run_ids
    assert count_runs(ui.client, "lr_grid") == RUN_COUNTS
    assert get_summary(ui.client, "lr_grid").info.artifact_uri.startswith(ui.output.as_uri())
    follow_link(page, ui.url, "Report")
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text("iris")


@pytest.mark.slow
def test_ui_lists_the_selected_trials_first_and_plots_their_hyperparameters(tuning, page):
    results, url = tuning
    members = results.manifest.selections["diabetes"].members
    follow_link(page, url, "All runs")
    expect(page.get_by_text("10 matching runs")).to_be_visible()
    algorithms = "|".join(member.algorithm for member in members)
    for index in range(len(members)):
        name = re.compile(rf"^★ #\d+ ({algorithms}) diabetes")
        expect(get_run_row(page, index).get_by_text(name)).to_be_visible()
    expect(get_run_row(page, 1).get_by_text(re.compile("^[★☆] #"))).to_be_visible()
    expect(get_run_row(page, 9).get_by_text(re.compile(r"^#\d+ "))).to_be_visible()
    follow_link(page, url, "hyperparameters")
    expect(page.locator(".parcoords .dimension").first).to_be_attached()
    expect(page.get_by_text("log10_learning_rate vs. valid_mse")).to_be_visible()


@pytest.mark.slow
def test_ui_shows_the_learning_rate_that_a_default_trial_used(ui, tuning, page):
    booster = XGBRegressor(n_estimators=1).fit([[0], [1]], [0, 1]).get_booster()
    updater = json.loads(booster.save_config())["learner"]["gradient_booster"]["tree_train_param"]
    query = "tags.origin = 'defaults' AND params.algorithm = 'xgboost'"
    info = search_runs(ui.client, "tune", query)[0].info
    page.goto(ui.root + format_run_url(info.experiment_id, info.run_id))
    row = page.get_by_role("row", name=re.compile("^learning_rate"))
    expect(row).to_contain_text(f"{float(updater['eta']):g}")
    for run in search_runs(ui.client, "tune", "tags.level = 'trial'"):
        assert float(run.data.params["learning_rate"]) > 0


@pytest.mark.slow
def test_ui_shows_the_state_of_a_running_and_a_stopped_sweep(directory, ui, page):
    results = replace_manifest_fields(read_results(directory), name="unfinished")
    with closing(TrackingProcess(ui.tracking.destination)) as tracking:
        sweep_logger = SweepLogger(tracking)
        sweep_logger.log_progress(results, 0.5)
        tracking.call("experiment.check_experiment", "unfinished")  # waits for the queued call
        info = get_summary(ui.client, "unfinished").info
        page.goto(url := ui.root + format_run_url(info.experiment_id, info.run_id))
        expect(page.get_by_text("Running. Runs appear")).to_be_visible()
        sweep_logger.close()
    page.reload()
    expect(page.get_by_text("Stopped. Run the same command")).to_be_visible()
    follow_link(page, url, "All runs")
    expect(page.get_by_text("16 matching runs")).to_be_visible()


@pytest.mark.slow
def test_ui_shows_a_sweep_without_a_finished_fit_as_failed(ui, page):
    overrides = (
        f"algorithms.shrunk.params.gate={ui.output.parent}/gate",
        f"learning_rate={RAISES}",
    )
    results = run_fits(ui.output.parent / "fits", "+sweep=tiny", "name=failed", *overrides)
    page.goto(ui.root + publish_results(ui.tracking, results))
    expect(page.get_by_text("Failed", exact=True)).to_be_visible()
    expect(page.get_by_text("No fit finished. ArithmeticError")).to_be_visible()


@pytest.mark.slow
def test_ui_names_sweeps_on_one_table_by_their_difference(ui, page):
    for metric in "mse", "mae":
        results = run_fits(
            ui.output.parent / "fits", "+sweep=tiny", f"metric={metric}", "workers=1"
        )
        url = ui.root + publish_results(ui.tracking, results)
    follow_link(page, url, "All runs")
    for metric in "mse", "mae":
        name = re.compile(rf"^metric={metric} diabetes \(")
        expect(page.get_by_role("link", name=name)).to_be_visible()
