import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import InputError
from harness.search.problem import CURVE_POINTS, compute_checkpoints
from tests.sweeps import build_plan

SMALL = ("datasets=iris", "cv.folds=2", "learning_rate=0.1", "n_estimators=[2,5]")


@given(st.sets(st.integers(1, 100_000), min_size=1, max_size=5))
@settings(derandomize=True, database=None, deadline=None)
def test_checkpoints_hold_every_size_and_about_forty_rounds(sizes):
    rounds = compute_checkpoints(tuple(sorted(sizes)))
    assert sizes <= set(rounds)
    assert (rounds[0], rounds[-1]) == (1, max(sizes))
    assert min(max(sizes), CURVE_POINTS - 1) <= len(rounds) <= CURVE_POINTS + len(sizes)


def test_an_axis_that_an_algorithm_lacks_does_not_multiply_its_fits():
    names = "algorithms=[xgboost,sklearn_hist_gbm,sklearn_adaboost,random_forest]"
    plan = build_plan(
        *SMALL, names, "learning_rate=[0.1,1]", "max_depth=[2,4]", "subsample=[0.5,1]"
    )
    fits = pd.Series([fit.algorithm for fit in plan.fits if fit.split == 0]).value_counts()
    assert list(fits[list(plan.algorithms)]) == [8, 4, 2, 1]
    assert plan.algorithms["sklearn_hist_gbm"].to_record().not_applied == ("subsample",)


@pytest.mark.parametrize(
    "overrides",
    [
        ("algorithms=xgboost", "algorithms.xgboost.params.booster=dart"),
        ("algorithms=lightgbm", "algorithms.lightgbm.params.boosting=dart"),
        ("algorithms=catboost", "profile=defaults"),
    ],
    ids=["xgboost", "lightgbm", "catboost"],
)
def test_settings_that_break_staging_get_a_fit_for_each_size(overrides):
    assert [fit.checkpoints for fit in build_plan(*SMALL, *overrides).fits] == [(2,), (5,)] * 2


def test_the_users_params_replace_ours_under_any_alias():
    own = "algorithms.lightgbm.params={lambda_l2:5,max_depth:5}"
    fit = build_plan(*SMALL, "algorithms=lightgbm", own).fits[0]
    assert (fit.estimator_spec.params["reg_lambda"], fit.estimator_spec.params["num_leaves"]) == (
        5,
        32,
    )
    assert "max_depth" not in fit.hyperparameters.values


def test_the_defaults_profile_sets_nothing_but_rate_and_seed():
    fit = build_plan(*SMALL, "algorithms=sklearn_hist_gbm", "profile=defaults").fits[0]
    assert fit.estimator_spec.params == {"learning_rate": 0.1, "random_state": 0}


@pytest.mark.parametrize("change", ["seed=1", "threads=2", "max_depth=2", "cv.valid_size=0.3"])
def test_what_decides_a_fit_changes_its_key(change):
    before, after = (build_plan(*SMALL, "algorithms=xgboost", *more) for more in ([], [change]))
    assert {fit.key for fit in before.fits}.isdisjoint(fit.key for fit in after.fits)


def test_a_library_upgrade_changes_the_keys_of_its_fits_alone(tmp_path, monkeypatch):
    names = "algorithms=[xgboost,lightgbm]"
    before = {fit.key for fit in build_plan(*SMALL, names).fits}
    record = tmp_path / "xgboost-99.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: xgboost\nVersion: 99.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    after = build_plan(*SMALL, names).fits
    assert {fit.algorithm for fit in after if fit.key not in before} == {"xgboost"}


@pytest.mark.parametrize(
    ("rare_rows", "asked", "chosen"),
    [
        (40, "null", "accuracy"),
        (30, "null", "roc_auc"),
        (3, "null", "log_loss"),
        (40, "r2", "accuracy"),
    ],
)
def test_the_metric_suits_the_classes(tmp_path, rare_rows, asked, chosen):
    labels = np.where(np.arange(200) < rare_rows, "yes", "no")
    pd.DataFrame({"x": np.random.default_rng(0).random(200), "y": labels}).to_csv(
        tmp_path / "t.csv", index=False
    )
    table = (f"data.path={tmp_path}/t.csv", "data.target=y", "algorithms=xgboost")
    assert build_plan(*table, f"metric={asked}").metrics == {"t": chosen}
    if chosen == "log_loss":
        with pytest.raises(InputError, match="metric=log_loss"):
            build_plan(*table, "metric=roc_auc")


def test_the_users_estimator_must_suit_the_task():
    with pytest.raises(InputError, match="has no classifier"):
        build_plan("+sweep=tiny", "datasets=iris")


def test_nested_estimators_are_built_seeded_and_part_of_the_key(tmp_path):
    (tmp_path / "algorithms").mkdir()
    (tmp_path / "algorithms" / "pipe.yaml").write_text("""
pipe:
  classifier: sklearn.pipeline:Pipeline
  params:
    steps:
      - [own, {estimator: tests.estimators.Shrunk}]
      - [tree, {estimator: sklearn.tree.ExtraTreeClassifier, params: {max_depth: 2}}]
""")
    (fit, _) = build_plan(*SMALL, "algorithms=pipe", "seed=3", config_dir=tmp_path).fits
    tree = fit.estimator_spec.build(1).steps[1][1]
    assert (tree.max_depth, tree.random_state) == (2, 3)
    assert "tests code" in fit.environment


def test_an_axis_that_means_something_else_to_the_estimator_is_refused():
    own = "algorithms.shrunk.regressor=sklearn.neural_network.MLPRegressor"
    with pytest.raises(InputError, match="'learning_rate' parameter of MLPRegressor"):
        build_plan("+sweep=tiny", own)


def test_lightgbm_judges_the_users_own_metric():
    with pytest.raises(InputError, match="do not work on iris"):
        build_plan("datasets=iris", "algorithms=lightgbm", "algorithms.lightgbm.params.metric=auc")
