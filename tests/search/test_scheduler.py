"""Ask, fit and tell, on real workers."""

import os
import re
from contextlib import closing

import numpy as np
import pandas as pd
import psutil
import pytest

from harness import InputError
from harness.execution.executor import create_executor
from harness.storage.results import read_results, write_results
from tests.estimators import RAISES
from tests.sweeps import (
    USER_CONF,
    build_plan,
    find_sweep_directory,
    run_fits,
    run_harness,
    select_scores,
)

RATES = "learning_rate=[0.01,0.03,0.1,0.6,1]"


def build_loader_overrides(directory, *names):
    source = "{loader:tests.estimators.create_logged_table,params:{directory:'%s',name:%s}}"
    return ["datasets=[]", *(f"datasets.{name}={source % (directory, name)}" for name in names)]


def test_a_second_round_of_fits_finds_the_same_worker():
    planned = build_plan("+sweep=tiny", "workers=1")
    workers, others = [], set(psutil.Process().children())
    with closing(create_executor(planned.sweep_config)) as executor:
        for fit in planned.fits[:2]:
            executor.submit(planned.problems["diabetes"].data, fit)
            assert executor.wait_for_result(60)[1].status == "ok" and executor.has_idle_worker
            workers.append(set(psutil.Process().children()) - others)
    assert workers[0] == workers[1] and len(workers[0]) == 1


def test_a_table_is_loaded_when_it_is_needed_and_other_rows_get_another_directory(tmp_path):
    sweep = ("+sweep=tiny", "workers=1", *build_loader_overrides(tmp_path, "a", "b"))
    write_results(first := run_fits(tmp_path, *sweep))
    first_load, second_load = (tmp_path / "loads").read_text().splitlines()
    assert first_load == "a after 0 fits"
    assert second_load in {"b after 9 fits", "b after 10 fits"}  # 8, and importance on 1 or 2 folds
    assert run_fits(tmp_path, *sweep).directory == first.directory
    (tmp_path / "b.changed").touch()
    write_results(second := run_fits(tmp_path, *sweep))
    assert second.directory != first.directory
    assert run_fits(tmp_path, *sweep).directory == second.directory


@pytest.mark.slow
def test_a_refused_table_is_reported_and_the_others_run(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 200))
    pd.DataFrame({"x": x[0], "twice": 2 * x[1], "y": x[1]}).to_csv(tmp_path / "l.csv", index=False)
    tables = ("datasets.leaky={path:l.csv,target:y}", "datasets.gone={path:gone.csv,target:y}")
    ran = run_harness("--config-dir", USER_CONF, "+sweep=tiny", *tables, cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (1, "")
    assert "'datasets.leaky.drop=[twice]'" in ran.stdout and "gone.csv" in ran.stdout
    results = read_results(find_sweep_directory(tmp_path / "results"))
    assert set(results.cells["dataset"]) == {"diabetes"}
    assert list(results.manifest.refused) == ["leaky", "gone"]
    assert "leaky could not be used" in (results.directory / "report.md").read_text()


def test_with_no_usable_table_nothing_is_written(tmp_path):
    tables = (f"datasets.{name}={{path:{name}.csv,target:y}}" for name in ("one", "two"))
    with pytest.raises(InputError, match=r"(?s)one\.csv.*two\.csv"):
        run_fits(tmp_path, "+sweep=tiny", "datasets=[]", *tables)
    assert not os.listdir(tmp_path)  # noqa: PTH208


def test_an_algorithm_that_always_fails_is_skipped_and_reported_once(tmp_path, capsys):
    broken = "algorithms.shrunk.regressor=tests.estimators.Broken"
    sweep = ("+sweep=tiny", RATES, "cv.folds=5", "datasets=[diabetes,friedman1]", broken)
    cells = run_fits(tmp_path, *sweep, "algorithms=[shrunk,scratch_gbm]", "workers=1").cells
    output = capsys.readouterr().out
    assert (output.count("injected failure"), output.count("failed with the same error")) == (1, 1)
    assert cells.groupby("algorithm")["status"].unique().map(list).to_dict() == {
        "shrunk": ["failed"],
        "scratch_gbm": ["ok"],
    }
    failed = cells.query("algorithm == 'shrunk'")["error"]
    assert failed.str.contains("injected failure").all()
    assert len(failed) == 100 and (~failed.str.startswith("Skipped")).sum() <= 10


def test_a_failure_of_the_first_configuration_skips_no_other(tmp_path):
    sweep = (f"algorithms.shrunk.params.gate={tmp_path}/gate", f"learning_rate=[{RAISES},0.6,1]")
    cells = run_fits(tmp_path, "+sweep=tiny", *sweep, "cv.folds=5", "workers=1").cells
    assert list((cells["status"] == "ok").groupby(cells["learning_rate"]).mean()) == [0, 1, 1]


def test_a_users_staged_estimator_gets_one_fit_a_curve(tmp_path, capsys):
    own = "algorithms.shrunk.regressor=sklearn.ensemble.GradientBoostingRegressor"
    sweep = ("+sweep=tiny", own, "n_estimators=[2,5,9]", "workers=1")
    plain = run_fits(tmp_path / "plain", *sweep)
    staged = run_fits(tmp_path / "staged", *sweep, "algorithms.shrunk.staged=true")
    assert re.findall(r"Fits: (\d+) in all", capsys.readouterr().out) == ["12", "4"]
    pd.testing.assert_frame_equal(select_scores(staged.cells), select_scores(plain.cells))
    assert set(staged.curves["n_estimators"]) == set(range(1, 10))
    with pytest.raises(InputError, match="has no staged_predict"):
        build_plan("+sweep=tiny", "algorithms.shrunk.staged=true")
