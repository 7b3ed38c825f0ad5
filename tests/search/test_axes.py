"""Any parameter as an axis."""

import json

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.ensemble import AdaBoostRegressor
from sklearn.tree import DecisionTreeRegressor

from harness import InputError
from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import summarize_results
from harness.report.snippet import generate_estimator_code
from harness.storage.results import read_results, write_results
from tests.sweeps import build_plan, run_fits_in_process

SMALL_SWEEP = ("datasets=diabetes", "cv.folds=2", "learning_rate=0.3", "n_estimators=[3,8]")


def build_grid_plan(name, *grid, overrides=()):
    axes = (f"algorithms.{name}.grid.{axis}" for axis in grid)
    return build_plan(*SMALL_SWEEP, f"algorithms={name}", *axes, *overrides)


def compute_test_mse(model, plan, fold=1):
    (dataset,) = plan.datasets.values()
    split = dataset.splits[fold]
    model.fit(dataset.X[split.train], dataset.y[split.train])
    return np.mean((model.predict(dataset.X[split.test]) - dataset.y[split.test]) ** 2)


def test_each_combination_is_a_cell_and_the_printed_code_has_the_selected_one(tmp_path):
    grid = ("num_leaves=[2,6]", "lambda_l2=[0,500]")
    results = run_fits_in_process(
        plan := build_grid_plan("lightgbm", *grid, overrides=[f"output={tmp_path}"])
    )
    write_results(results)
    cells = read_results(results.directory).cells
    assert len(cells) == 2 * 2 * 2 * 2
    for cell in cells.query("fold == 1").itertuples():
        model = LGBMRegressor(
            n_estimators=cell.n_estimators, learning_rate=0.3, max_depth=3, verbose=-1
        ).set_params(min_child_samples=0, min_data_in_bin=1, **json.loads(cell.params))
        assert cell.test_mse == pytest.approx(compute_test_mse(model, plan))
    (row,) = summarize_results(results).itertuples()
    assert row.params in set(cells["params"])
    exec(
        generate_estimator_code(
            results.manifest, "diabetes", build_leaderboards(results)[0].entries[0].cell
        ),
        namespace := {},
    )
    assert json.loads(row.params).items() <= namespace["model"].estimator.get_params().items()


@pytest.mark.parametrize(
    "key",
    ["max_depth", "estimator__max_depth", "estimator.max_depth", "estimator.params.max_depth"],
)
def test_sklearn_adaboost_max_depth_reaches_its_weak_learner(key):
    plan = build_grid_plan("sklearn_adaboost", f"{key}=[1,5]")
    scores = run_fits_in_process(plan).cells.query("fold == 1 and n_estimators == 8")["test_mse"]
    expected = [
        compute_test_mse(
            AdaBoostRegressor(
                DecisionTreeRegressor(max_depth=depth),
                n_estimators=8,
                learning_rate=0.3,
                random_state=0,
            ),
            plan,
        )
        for depth in (1, 5)
    ]
    assert list(scores) == pytest.approx(expected)


def test_an_algorithms_own_values_replace_the_sweeps_under_any_name():
    cells = run_fits_in_process(
        build_grid_plan("xgboost", "eta=[1,0.5]", "max_depth=[1,2]", "n_estimators=4")
    ).cells
    columns = ["learning_rate", "max_depth", "n_estimators", "params"]
    assert cells[columns].drop_duplicates().to_numpy().tolist() == [
        [rate, depth, 4, "{}"] for rate in (0.5, 1) for depth in (1, 2)
    ]


def test_non_numeric_value_is_stored_in_the_params_column():
    cells = run_fits_in_process(build_grid_plan("scratch_gbm", "max_depth=[2,null]")).cells
    assert set(zip(cells["max_depth"].fillna(0), cells["params"], strict=True)) == {
        (2, "{}"),
        (0, '{"max_depth": null}'),
    }


@pytest.mark.parametrize(
    ("name", "key"),
    [("lightgbm", "num_leaves"), ("xgboost", "max_leaves"), ("sklearn_hist_gbm", "max_leaf_nodes")],
)
def test_more_leaves_than_max_depth_allows_remove_the_depth_limit(name, key):
    cells = run_fits_in_process(build_grid_plan(name, f"{key}=[8,16,32]")).cells.query(
        "fold == 0 and n_estimators == 8"
    )
    assert cells["max_depth"].isna().all()
    assert cells["train_mse"].is_monotonic_decreasing and cells["train_mse"].is_unique


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("num_laeves=[4,8]", "Did you mean 'algorithms.lightgbm.grid.num_leaves'"),
        ("num_leaves=[4,1]", "grid does not work at num_leaves=1 on diabetes"),
        ("num_leaves=[]", "must not be empty"),
        ("learning_rate=[0,1]", "grid.learning_rate must be a number"),
        ("n_estimators=[auto,5]", "either auto or a list"),
        ("estimator.max_depth=[1]", "needs an estimator called 'estimator'"),
    ],
)
def test_invalid_axis_is_rejected_before_fitting(axis, message):
    with pytest.raises(InputError, match=message):
        build_grid_plan("lightgbm", axis)
