"""`n_estimators=auto`."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from harness import InputError
from harness.analysis.curves import gather_curves
from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.tradeoff import analyze_tradeoff
from harness.models.adapters.registry import ADAPTERS
from harness.models.monitor import get_active_time
from harness.report.compose import compose_report
from harness.report.markdown import render_markdown
from harness.training.early_stopping import compute_early_stopping_rounds
from tests.sweeps import build_plan, run_fits_in_process

AUTO = ("cv.test_size=0.3", "learning_rate=0.5", "n_estimators=auto", "max_trees=150")


@pytest.mark.parametrize("dataset", ["diabetes", "wine"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_cell_is_the_best_round_and_equals_a_fit_of_that_size(name, dataset):
    sweep = (*AUTO, f"algorithms={name}", f"datasets={dataset}")
    stopped = run_fits_in_process(build_plan(*sweep))
    (cell,) = stopped.cells.itertuples()
    fresh = run_fits_in_process(build_plan(*sweep, f"n_estimators={cell.n_estimators}")).cells.iloc[
        0
    ]
    assert (cell.test_mse, cell.n_trees) == pytest.approx((fresh.test_mse, fresh.n_trees), 1e-5)
    assert cell.model_bytes > 0
    if dataset == "diabetes":
        assert cell.valid_mse == stopped.curves["valid_mse"].min()
        last = stopped.curves["n_estimators"].max()
        assert name == "random_forest" or (cell.stop == "turned" and last < 150)
        assert cell.stop == "cap" or "adaboost" in name or last >= cell.n_estimators + 10


def test_what_cannot_stop_is_fitted_at_growing_sizes():
    own = "algorithms.xgboost.params.booster=dart"
    results = run_fits_in_process(build_plan(*AUTO, "algorithms=xgboost", "datasets=diabetes", own))
    assert list(results.curves["n_estimators"]) == [10, 15, 22]
    assert results.cells[["n_estimators", "stop"]].to_numpy().tolist() == [[10, "turned"]]


def test_a_named_metric_chooses_the_round():
    sweep = (*AUTO, "algorithms=lightgbm", "datasets=friedman1", "metric=mae", "max_trees=999")
    results = run_fits_in_process(build_plan(*sweep))
    assert results.cells["valid_mae"].item() == results.curves["valid_mae"].min()


def test_the_cap_ends_a_fit_that_is_still_improving():
    sweep = (*AUTO, "algorithms=scratch_gbm", "datasets=friedman1", "learning_rate=0.01")
    cells = run_fits_in_process(build_plan(*sweep)).cells
    assert cells[["n_estimators", "stop"]].to_numpy().tolist() == [[150, "cap"]]


def test_every_rate_has_an_optimum_and_the_slope_goes_through_them():
    results = run_fits_in_process(
        build_plan("+sweep=tradeoff", "algorithms=scratch_gbm", "datasets=diabetes")
    )
    found = analyze_tradeoff(gather_curves(results)["diabetes"], "mse")
    logs = np.log(results.cells[["learning_rate", "n_estimators"]])
    assert len(found.interior_optima) == 5 and found.slope < 0
    assert found.slope == pytest.approx(np.polyfit(*logs.to_numpy().T, 1)[0], abs=0.05)
    (board,) = build_leaderboards(results)
    best = board.entries[0].cell
    sizes = results.cells.query(f"learning_rate == {best.hyperparameters.learning_rate}")[
        "n_estimators"
    ]
    assert len(board.cells) == 5 and best.n_estimators == sizes.median()
    assert "times the trees" in render_markdown(compose_report(results, [board]))


def test_early_stopping_rounds_grow_as_the_rate_falls():
    assert [compute_early_stopping_rounds(rate) for rate in (1, 0.1, 0.01)] == [10, 30, 300]


def test_auto_needs_validation_rows():
    with pytest.raises(InputError, match="needs validation rows"):
        build_plan("n_estimators=auto", "cv.valid_size=0")


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux")  # noqa: PTH110
def test_waiting_for_a_core_is_not_training_time():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    competitors = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        start = np.array([get_active_time(), time.thread_time(), time.perf_counter()])
        while time.thread_time() < start[1] + 0.1:
            pass
        counted, worked, passed = (
            np.array([get_active_time(), time.thread_time(), time.perf_counter()]) - start
        )
    finally:
        os.sched_setaffinity(0, cores)
        for competitor in competitors:
            competitor.kill()
            competitor.wait()
    assert abs(counted - worked) < abs(passed - counted)
