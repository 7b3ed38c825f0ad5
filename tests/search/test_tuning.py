"""`+sweep=tune`: equal budgets, the time limit, and the ensemble."""

import json

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.metrics import log_loss

from harness import InputError
from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import recommend_model, summarize_results
from harness.cli.main import main
from harness.models.adapters.registry import ADAPTERS
from harness.report.snippet import generate_estimator_code
from harness.search.timed_search import RecordedClock
from harness.storage.results import read_results, write_results
from harness.training.early_stopping import EarlyStoppingRule
from harness.training.trainer import run_task
from tests.sweeps import (
    build_fold,
    build_plan,
    find_sweep_directory,
    run_fits,
    run_fits_in_process,
    run_harness,
    select_scores,
)
from tests.tracking.stores import count_runs, create_client

TUNE = ("+sweep=tune", "datasets=diabetes", "cv.folds=2", "features=basic")


def save_table(table, directory):
    table.to_parquet(path := directory / "table.parquet")
    return (
        "+sweep=tune",
        "features=basic",
        f"data.path={path}",
        "data.target=y",
        "cv.independent=true",
    )


class SimulatedClock(RecordedClock):
    """Each reading advances the time by `step_s`, so a test does not depend on the machine."""

    def __init__(self, limit_s, step_s):
        self.limit_s, self.worker_count, self._step_s, self.remaining_s = (
            limit_s,
            1,
            step_s,
            limit_s,
        )

    def read_remaining_s(self, trial_count=0):
        self.remaining_s -= self._step_s
        return self.remaining_s


@pytest.mark.parametrize("name", ADAPTERS)
def test_every_space_works_and_the_printed_code_is_the_selected_trial(name):
    planned = build_plan(
        *TUNE, "cv.test_size=0.3", f"algorithms={name}", "search.trials=3", "max_trees=30"
    )
    results = run_fits_in_process(planned)
    assert list(results.cells["status"]) == ["ok"] * 3 and results.cells["params"][0] == "{}"
    cell = next(cell for cell in build_leaderboards(results)[0].cells if cell.algorithm == name)
    exec(generate_estimator_code(results.manifest, "diabetes", cell), names := {})
    trial = results.cells.query("leads == 1").iloc[-1]
    assert cell.n_estimators >= trial["n_estimators"]  # more rows take more trees
    size_param = planned.algorithms[name].adapter.schema.size_param
    estimator = (
        getattr(names["model"], "estimator", None)
        if type(names["model"]).__name__ == "Prepared"
        else names["model"]
    )
    estimator.set_params(**{size_param: int(trial["n_estimators"])})
    (split,) = (dataset := planned.datasets["diabetes"]).splits
    frame = pd.DataFrame(dataset.X, columns=dataset.features)
    model = names["model"].fit(frame.iloc[split.train], dataset.y[split.train])
    errors = model.predict(frame.iloc[split.test]) - dataset.y[split.test]
    assert np.mean(errors**2) == pytest.approx(cell.mean.test, 1e-5)


def test_the_first_trial_is_the_librarys_defaults_and_the_rate_is_lowered_later():
    planned = build_plan(*TUNE, "algorithms=lightgbm", "search.trials=11")
    trials = run_fits_in_process(planned).cells.query("fold == 0")
    dataset, split = planned.datasets["diabetes"], planned.datasets["diabetes"].splits[0]
    model = LGBMRegressor(verbose=-1).fit(dataset.X[split.train], dataset.y[split.train])
    errors = model.predict(dataset.X[split.test]) - dataset.y[split.test]
    assert trials["test_mse"].iloc[0] == pytest.approx(np.mean(errors**2))
    rates = trials.groupby("origin")["learning_rate"].min()
    assert rates["lower rate"] <= rates["start"] / 2 and rates["sampled"] == rates["start"]


def test_a_holdouts_trials_and_selection_do_not_depend_on_its_test_rows():
    sweep = (*TUNE, "cv.test_size=0.3", "algorithms=scratch_gbm", "search.trials=12")
    before, changed = run_fits_in_process(build_plan(*sweep)), build_plan(*sweep)
    dataset = changed.datasets["diabetes"]
    dataset.y[dataset.splits[0].test] *= 2
    after, columns = run_fits_in_process(changed), ["params", "n_estimators", "valid_mse", "leads"]
    pd.testing.assert_frame_equal(after.cells[columns], before.cells[columns])
    for name, model in before.manifest.tuned["diabetes"].items():
        assert after.manifest.tuned["diabetes"][name].members == model.members


def test_on_noise_labels_the_tuned_score_stays_at_chance(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(600, 5))).add_prefix("x")
    sweep = save_table(table.assign(y=random.integers(0, 2, 600)), tmp_path)
    planned = build_plan(*sweep, "metric=accuracy", "algorithms=scratch_gbm", "search.trials=12")
    results = run_fits_in_process(planned)
    (board,) = build_leaderboards(results)
    assert results.cells.query("leads == 1").groupby("fold").tail(1)["valid_accuracy"].mean() > 0.55
    assert recommend_model(board).expected.mean == pytest.approx(0.5, abs=0.05)


def test_tuning_improves_on_the_defaults():
    sweep = ("+sweep=tune", "features=basic", "datasets=[diabetes,friedman1]", "cv.folds=2")
    results = run_fits_in_process(build_plan(*sweep, "algorithms=scratch_gbm", "search.trials=9"))
    defaults = results.cells.query("origin == 'defaults'").groupby("dataset")["test_mse"].mean()
    for dataset, models in results.manifest.tuned.items():
        assert np.mean(models["scratch_gbm"].fold_scores["test_mse"]) < 0.95 * defaults[dataset]


def test_adaboost_is_not_replaced_by_a_lucky_small_vote():
    sweep = ("+sweep=tune", "features=basic", "datasets=diabetes", "algorithms=scratch_adaboost")
    results = run_fits_in_process(build_plan(*sweep, "search.trials=12"))
    assert results.cells.query("stop != 'ended'")["n_estimators"].min() >= 50
    tuned = results.manifest.tuned["diabetes"]["scratch_adaboost"].fold_scores["test_mse"]
    assert np.mean(tuned) <= 1.005 * results.cells.query("origin == 'defaults'")["test_mse"].mean()


def test_a_users_algorithm_can_set_the_tuning_rules():
    own = "algorithms.own={regressor:sklearn.ensemble.AdaBoostRegressor,space:{loss:[square]}}"
    rules = ("algorithms.own.min_trial_trees=20", "algorithms.own.defaults_margin=100")
    planned = build_plan(*TUNE, "algorithms=[]", own, *rules, "search.trials=3", "max_trees=40")
    results = run_fits_in_process(planned)
    assert results.cells["n_estimators"].min() >= 20
    assert results.manifest.tuned["diabetes"]["own"].members[0].hyperparameters == {}


@pytest.mark.parametrize("name", ["scratch_adaboost", "sklearn_adaboost"])
def test_adaboost_that_is_interrupted_before_fifty_trees_keeps_what_it_reached(name):
    planned = build_plan(*TUNE, f"algorithms={name}", "search.trials=2")
    problem, algorithm = planned.problems["diabetes"], planned.algorithms[name]
    rule = EarlyStoppingRule(("mse",), early_stopping_rounds=10, last_round=7)
    task = problem.create_trial_task(algorithm, algorithm.grid[0], 0, rule)
    output = run_task(task, build_fold(problem, task)).fit_output
    assert (output.sizes, output.stop) == ([7], "budget")


@pytest.mark.slow
def test_more_trials_continue_fewer_and_repeat_to_the_last_digit(tmp_path, capsys):
    sweep = (*TUNE, "algorithms=scratch_gbm", "workers=1")
    fewer = run_fits(tmp_path, *sweep, "search.trials=9")
    more = run_fits(tmp_path, *sweep, "search.trials=17")
    assert "34 in all, 18 cached, 16 run" in capsys.readouterr().out
    pd.testing.assert_frame_equal(more.cells.query("trial < 9").reset_index(drop=True), fewer.cells)
    again = run_fits_in_process(build_plan(*sweep, "search.trials=17"))
    pd.testing.assert_frame_equal(
        select_scores(again.cells), select_scores(more.cells), check_exact=True
    )


@pytest.mark.slow
def test_a_fit_is_interrupted_at_the_budget_and_reproduce_replays_it(tmp_path, capsys):
    slow = ("datasets=hastie_10_2", "algorithms=[sklearn_gbm,scratch_gbm]", "cv.test_size=0.2")
    sweep = ("+sweep=tune", "features=basic", *slow, "search.budget_s=0.15", "workers=1")
    write_results(results := run_fits(tmp_path, *sweep))
    (trial,) = results.cells.query("algorithm == 'sklearn_gbm'").itertuples()
    assert (trial.status, trial.stop, trial.leads) == ("ok", "budget", 1)
    assert trial.n_estimators < 100
    assert results.manifest.tuned["hastie_10_2"]["sklearn_gbm"].is_time_limited
    pd.testing.assert_frame_equal(run_fits(tmp_path, *sweep).cells, results.cells)
    assert main(["reproduce", str(results.directory), "workers=1"]) == 0
    assert "every score matches" in capsys.readouterr().out


def test_the_ensembles_scores_are_those_of_its_stored_predictions():
    algorithms = "algorithms=[scratch_gbm,lightgbm,scratch_adaboost]"
    planned = build_plan(*TUNE, "datasets=wine", "cv.folds=3", algorithms, "search.trials=4")
    results = run_fits_in_process(planned)
    ensemble = results.manifest.tuned["wine"]["ensemble"]
    assert 2 <= len(ensemble.members) <= 4
    assert sum(member.weight for member in ensemble.members) == pytest.approx(1)
    assert "scratch_adaboost" not in {member.algorithm for member in ensemble.members}
    folds = results.predictions.query("algorithm == 'ensemble'").groupby("fold")
    expected = [log_loss(rows["y"], rows.filter(like="p_")) for _, rows in folds]
    assert ensemble.fold_scores["test_log_loss"] == pytest.approx(expected)
    summary = summarize_results(results)
    assert "ensemble" in set(summary["algorithm"]) and summary["recommended"][0]


def test_algorithms_with_different_stopping_metrics_are_compared_by_the_sweeps(tmp_path):
    """AdaBoost stops by accuracy and a gradient booster by log loss. Stumps cannot learn XOR."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 2)), columns=["a", "b"])
    table["y"] = table["a"] * table["b"] > 0
    planned = build_plan(
        *save_table(table, tmp_path),
        "algorithms=[scratch_adaboost,scratch_gbm]",
        "algorithms.scratch_adaboost.space.max_depth=1",
        "cv.test_size=0.2",
        "max_trees=100",
    )
    models = run_fits_in_process(planned, SimulatedClock(limit_s=3, step_s=0.1)).manifest.tuned
    assert models["table"]["scratch_gbm"].stop_reason == ""
    assert models["table"]["scratch_adaboost"].stop_reason in ("behind", "slow")


def test_a_wide_table_is_explored_on_one_fold(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 300))).add_prefix("x")
    table["y"] = table["x0"] + table["x1"] * table["x2"]
    planned = build_plan(*save_table(table, tmp_path), "algorithms=scratch_gbm", "max_trees=20")
    trials = run_fits_in_process(planned, SimulatedClock(limit_s=3, step_s=0.5)).cells
    is_explored = trials["origin"].isin(["start", "sampled"])
    assert set(trials[is_explored]["fold"]) == {4}
    assert set(trials[~is_explored]["fold"]) == set(range(5))


def test_a_timed_search_explores_a_sample_and_stops_an_algorithm_that_is_behind(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(20_000, 3)).round(1), columns=["a", "b", "c"])
    table["y"] = table["a"] * table["b"] + random.normal(0, 0.5, len(table))
    ridge = (
        "algorithms.ridge={regressor:sklearn.linear_model.Ridge,space:{alpha:{low:0.1,high:9.9}}}"
    )
    planned = build_plan(
        *save_table(table, tmp_path),
        "algorithms=scratch_gbm",
        ridge,
        "cv.test_size=0.1",
        "cv.group_duplicates=false",
        "max_trees=150",
    )
    results = run_fits_in_process(planned, SimulatedClock(limit_s=3, step_s=0.1))
    models, trials = results.manifest.tuned["table"], results.cells
    assert (models["ridge"].stop_reason, models["scratch_gbm"].stop_reason) in {
        ("behind", ""),
        ("slow", ""),
    }
    explored = trials[trials["origin"].isin(["start", "sampled"])]
    assert explored["train_rows"].notna().all() and not explored["leads"].any()
    assert models["scratch_gbm"].fold_scores["test_r2"][0] > 0.6
    summary = summarize_results(results).set_index("algorithm")
    assert (summary.index[-1], summary["status"].iloc[-1]) == ("ridge", "stopped")


@pytest.mark.slow
def test_a_timed_search_resumes_from_the_cache_and_is_reproduced(tmp_path, capsys):
    sweep = (*TUNE, "algorithms=[scratch_gbm,lightgbm]", "search.time_limit_s=6", "workers=1")
    write_results(first := run_fits(tmp_path, *sweep))
    capsys.readouterr()
    second = run_fits(tmp_path, *sweep)
    assert ", 0 run" in capsys.readouterr().out
    pd.testing.assert_frame_equal(second.cells, first.cells)
    assert second.manifest.selections == first.manifest.selections
    assert main(["reproduce", str(first.directory), "workers=1"]) == 0


def test_a_large_table_gets_one_holdout_only_under_a_time_limit(tmp_path):
    random = np.random.default_rng(0)
    sweep = save_table(
        pd.DataFrame({"x": random.random(50_000), "y": random.random(50_000)}), tmp_path
    )
    counts = [
        len(build_plan(*sweep, "algorithms=lightgbm", *keys).datasets["table"].splits)
        for keys in ([], ["cv.folds=4"], ["search.trials=2"])
    ]
    assert counts == [1, 4, 5]


def test_the_user_can_change_a_space_or_write_one():
    own = ("space.num_leaves=[3,5]", "space.lambda_l2={low:1,high:2}", "params.subsample=0.7")
    keys = (f"algorithms.lightgbm.{key}" for key in own)
    planned = build_plan(*TUNE, "algorithms=lightgbm", "search.trials=9", *keys)
    trials = run_fits_in_process(planned).cells.query("trial > 0")
    values = pd.DataFrame(map(json.loads, trials["params"]))
    assert set(values["num_leaves"]) <= {3, 5} and set(values["reg_lambda"]) <= {1, 2}
    assert trials["subsample"].isna().all()

    ridge = "algorithms.ridge={regressor:sklearn.linear_model.Ridge,space:{alpha:[0.01,1000]}}"
    results = run_fits_in_process(build_plan(*TUNE, "algorithms=[]", ridge, "search.trials=20"))
    assert len(results.cells) == 2 * 3
    assert results.manifest.tuned["diabetes"]["ridge"].members[0].hyperparameters == {"alpha": 0.01}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*TUNE, "learning_rate=0.1"), "belongs to a grid"),
        ((*TUNE, "algorithms=shrunk"), "has no space to search"),
        ((*TUNE, "cv.valid_size=0"), "Tuning needs validation rows"),
        ((*TUNE, "algorithms.xgboost.space.gama={low:0,high:1}"), "space.gamma"),
        ((*TUNE, "algorithms.xgboost.space.gamma={low:0,high:1,log:true}"), "a low above 0"),
        ((*TUNE, "search.trials=3", "search.time_limit_s=9"), "Keep one kind of limit"),
        (("search.trials=3",), "need \\+sweep=tune"),
    ],
)
def test_invalid_keys_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        build_plan(*overrides)


@pytest.mark.slow
def test_the_command_from_start_to_mlflow(tmp_path):
    process = run_harness(*TUNE, "algorithms=scratch_gbm", "search.trials=17", cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert "Tuning: 17 trials" in process.stdout and "Best so far: scratch_gbm" in process.stdout
    results = read_results(find_sweep_directory(tmp_path / "results"))
    assert "Defaults" in (results.directory / "report.md").read_text()
    assert len(results.predictions) == 2 * 442 and len(results.importance) == 10
    counts = count_runs(create_client(tmp_path / "results"), "tune")
    levels = {level: count for (level, _), count in counts.items()}
    assert levels == {"trial": 17, "cell": 2, "curve": 1, "summary": 1}
