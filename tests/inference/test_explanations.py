"""Contributions add up, go to the right columns, and agree with exact Shapley values."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from scipy.special import expit

from harness.inference.explanations import Explainer
from harness.inference.predictor import Predictor
from harness.models.adapters.registry import ADAPTERS
from harness.models.pipeline import Pipeline
from tests.inference.sweeps import load_predictor, run_sweep

COLUMNS = ["slope", "town", "unused", "partial"]
INVERSES = {"log": np.exp, "log1p": np.expm1, "log-odds": expit}
SMALL = ("learning_rate=0.3", "n_estimators=15")


def make_frame(class_count=0, row_count=400):
    """The target rises with `slope`, in one town, and where `partial` is missing."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "slope": random.normal(size=row_count).round(2),
            "town": random.choice(list("abcdef"), row_count),
            "unused": random.normal(size=row_count).round(2),
            "partial": np.where(random.random(row_count) < 0.3, np.nan, random.random(row_count)),
        }
    )
    score = 2 * frame.slope + 3 * (frame.town == "c") + 2 * frame.partial.isna()
    score += random.normal(0, 0.5, row_count)
    if not class_count:
        return frame.assign(y=score + 20)
    edges = np.quantile(score, [0.7] if class_count == 2 else [0.3, 0.7])
    # The rarer of two classes, which is the positive one, sorts first.
    return frame.assign(y=np.array(["z", "m", "a"])[np.digitize(score, edges)])


@pytest.fixture
def fit(tmp_path):
    def fit_predictor(frame, name, *overrides):
        results = run_sweep(tmp_path, frame, f"algorithms={name}", *SMALL, *overrides)
        return Predictor.from_bytes(load_predictor(results).to_bytes())

    return fit_predictor


def explain_and_check_sum(predictor, frame, tolerance=1e-5):
    """Return the explainer and the contributions, after checking that these add up."""
    explainer, rows = Explainer(predictor), predictor.read_rows(frame)
    contributions, base = explainer.explain(rows.X, rows.texts)
    expected = predictor.compute_output(rows.X, rows.texts)
    if predictor.classes:
        expected = expected[:, predictor.positive] if expected.shape[1] == 2 else expected.max(1)
    actual = INVERSES.get(explainer.scale, np.asarray)(base + contributions.sum(axis=1))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    single, _ = explainer.explain(rows.X[5:6], rows.texts)
    np.testing.assert_allclose(single[0], contributions[5], atol=1e-6)
    return explainer, pd.DataFrame(contributions, columns=explainer.columns)


def assert_effects_are_found(contributions, frame):
    sizes = contributions.abs().mean()
    assert sizes.idxmax() == "slope"
    assert sizes["unused"] < sizes["town"]
    assert np.corrcoef(contributions["slope"], frame.slope)[0, 1] > 0.7  # AdaBoost saturates
    assert np.corrcoef(contributions["town"], frame.town == "c")[0, 1] > 0.7
    assert np.corrcoef(contributions["partial"], frame.partial.isna())[0, 1] > 0.6


def combine(*predictors):
    members = tuple((1 / len(predictors), each.members[0][1]) for each in predictors)
    return replace(predictors[0], members=members)


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("name", ADAPTERS)
def test_every_algorithm_is_explained_without_sampling(fit, monkeypatch, name, class_count):
    frame = make_frame(class_count)
    predictor = fit(frame, name)
    row_counts, predict_raw = [], Pipeline.predict_raw

    def count_rows(self, X):
        row_counts.append(len(X))
        return predict_raw(self, X)

    monkeypatch.setattr(Pipeline, "predict_raw", count_rows)
    explainer, contributions = explain_and_check_sum(predictor, frame)
    assert max(row_counts) <= len(frame)
    assert list(contributions) == COLUMNS
    if class_count == 3:
        assert (explainer.scale, explainer.is_exact) == ("probability", name == "random_forest")
        is_top = predictor.predict(frame) == "a"
        assert contributions["slope"][is_top & (frame.slope > 1)].min() > 0
        return
    if class_count == 2:
        assert explainer.scale == ("probability" if name == "random_forest" else "log-odds")
        assert "of 'm'" in explainer.description
    assert explainer.is_exact == (class_count == 2 or "adaboost" not in name)
    assert ("estimates" in explainer.description) != explainer.is_exact
    assert_effects_are_found(contributions, frame)


@pytest.mark.parametrize(
    ("name", "override", "scale"),
    [
        ("lightgbm", "loss=poisson", "log"),
        ("xgboost", "loss=poisson", "log"),
        ("catboost", "loss=poisson", "log"),
        ("scratch_gbm", "loss=poisson", "log"),
        ("sklearn_hist_gbm", "loss=poisson", "log"),
        ("lightgbm", "metric=rmsle", "log1p"),
        ("xgboost", "loss=huber", "prediction"),  # the target is centered
        ("sklearn_gbm", "loss=quantile", "prediction"),
    ],
)
def test_a_regressor_is_exact_on_the_scale_of_its_score(fit, name, override, scale):
    frame = make_frame()
    explainer, contributions = explain_and_check_sum(fit(frame, name, override), frame)
    assert (explainer.scale, explainer.is_exact) == (scale, True)
    assert_effects_are_found(contributions, frame)


def test_contributions_are_in_the_units_of_a_rescaled_target(fit):
    frame = make_frame()
    _, expected = explain_and_check_sum(fit(frame, "lightgbm"), frame)
    frame["y"] = frame.y * 1e-6 + 5
    _, actual = explain_and_check_sum(fit(frame, "lightgbm"), frame, 1e-12)
    # Rounding may break a tie between two splits differently, which affects a few rows.
    assert np.quantile(np.abs(actual * 1e6 - expected), 0.9) < 1e-3


def test_a_prediction_that_is_clipped_at_zero_still_adds_up(fit):
    frame = make_frame()
    frame["y"] = (frame.y - 23).clip(lower=0)
    predictor = fit(frame, "lightgbm", "max_depth=1", "learning_rate=1")
    assert (predictor.predict(frame) == 0).any()
    explain_and_check_sum(predictor, frame)


@pytest.mark.parametrize(
    ("name", "param"),
    [
        ("xgboost", "scale_pos_weight=3"),  # which swaps the estimator's classes
        ("xgboost", "rate_drop=0.3"),
        ("sklearn_gbm", "loss=exponential"),
        ("lightgbm", "sigmoid=2"),
        ("lightgbm", "linear_tree=true"),
        ("xgboost", "booster=gblinear"),
    ],
)
@pytest.mark.slow
def test_a_classifier_with_unusual_params_adds_up(fit, name, param):
    frame = make_frame(2).drop(columns="town" if "gblinear" in param else [])
    predictor = fit(frame, name, f"algorithms.{name}.params.{param}")
    _, contributions = explain_and_check_sum(predictor, frame)
    assert np.corrcoef(contributions["slope"], frame.slope)[0, 1] > 0.8


@pytest.mark.parametrize(
    ("class_count", "param"),
    [(0, "nan_mode=Max"), (2, "one_hot_max_size=10"), (3, "max_ctr_complexity=3")],
)
def test_catboost_adds_up_on_unbalanced_trees(fit, class_count, param):
    """Its own SHAP values do not add up for such trees."""
    frame = make_frame(class_count).assign(shop=np.resize(list("pqrstuv"), 400))
    predictor = fit(frame, "catboost", "max_depth=6", f"algorithms.catboost.params.{param}")
    ((_, pipeline),) = predictor.members
    assert pipeline.estimator.estimator.get_tree_leaf_counts().min() < 2**6
    explainer = pipeline.adapter.create_explainer(pipeline.estimator, pipeline.task)
    X = pipeline.encode(predictor.read_rows(frame).X)
    contributions, base = explainer.explain(X)
    expected = pipeline.estimator.estimator.predict(
        pipeline.estimator.create_pool(X), "RawFormulaVal"
    )
    np.testing.assert_allclose((base + contributions.sum(axis=2)).squeeze(), expected, atol=1e-6)


def test_catboost_equals_its_own_contributions_on_balanced_trees(fit):
    frame = make_frame()
    predictor = fit(frame, "catboost", "max_depth=2", "n_estimators=5")
    ((_, pipeline),) = predictor.members
    model, pool = pipeline.estimator, pipeline.estimator.create_pool
    assert (model.estimator.get_tree_leaf_counts() == 4).all()
    X = pipeline.encode(predictor.read_rows(frame).X)
    expected = model.estimator.get_feature_importance(pool(X), type="ShapValues", thread_count=1)
    np.testing.assert_allclose(
        explain_and_check_sum(predictor, frame)[1], expected[:, :-1], atol=1e-6
    )


def test_sampling_recovers_the_effects_of_a_custom_linear_model(fit):
    frame = make_frame()[["slope", "unused", "y"]]
    predictor = fit(frame, "shrunk")
    explainer, contributions = explain_and_check_sum(predictor, frame)
    assert not explainer.is_exact
    weights = predictor.members[0][1].estimator.weights_
    for column, weight in zip(explainer.columns, weights, strict=True):
        expected = weight * (frame[column] - frame[column].mean())
        assert np.ptp(contributions[column] - expected) < 1e-9
        assert abs((contributions[column] - expected)[0]) < 0.6 * abs(weight)


def test_an_ensemble_of_regressors_has_the_weighted_contributions_of_its_members(fit):
    frame = make_frame()
    members = [fit(frame, name) for name in ("lightgbm", "random_forest")]
    explainer, actual = explain_and_check_sum(combine(*members), frame)
    expected = sum(explain_and_check_sum(member, frame)[1] for member in members) / 2
    assert explainer.is_exact
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("class_count", "overrides"), [(0, ["metric=rmsle"]), (0, ["loss=poisson"]), (2, []), (3, [])]
)
@pytest.mark.slow
def test_a_nonlinear_ensemble_is_estimated_close_to_sampled_shapley_values(
    fit, monkeypatch, class_count, overrides
):
    frame = make_frame(class_count)
    predictor = combine(*(fit(frame, name, *overrides) for name in ("lightgbm", "random_forest")))
    if class_count:
        rule = structs.replace(predictor.decision_rule, temperature=0.9)
        predictor = replace(predictor, decision_rule=rule)
    explainer, actual = explain_and_check_sum(predictor, frame[:100])
    assert not explainer.is_exact
    assert explainer.scale == ("probability" if class_count else "prediction")
    for name in ("lightgbm", "random_forest"):
        monkeypatch.setattr(ADAPTERS[name], "create_explainer", lambda *_: None)
    monkeypatch.setattr("harness.inference.explanations._PERMUTATION_COUNT", 400)
    _, sampled = explain_and_check_sum(predictor, frame[:100])
    assert (actual - sampled).abs().to_numpy().mean() < 0.25 * sampled.abs().to_numpy().mean()


@pytest.mark.parametrize("name", ["lightgbm", "sklearn_gbm", "shrunk"])
def test_generated_features_contribute_to_their_source_columns(fit, name):
    random = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 9000, 600), "h")
    decks = random.choice(list("ABC"), 600)
    codes = [f"{deck}/{number}/L" for deck, number in zip(decks, range(600), strict=True)]
    frame = pd.DataFrame({"unused": random.normal(size=600), "time": times, "cabin": codes})
    frame["y"] = times.hour + 10 * (decks == "B") + random.normal(size=600)
    predictor = fit(frame, name, "cv.independent=true", "data.keep=[cabin]")
    _, contributions = explain_and_check_sum(predictor, frame)
    assert list(contributions) == ["unused", "time", "cabin"]
    assert np.corrcoef(contributions["time"], times.hour)[0, 1] > 0.9
    assert np.corrcoef(contributions["cabin"], decks == "B")[0, 1] > 0.9


def test_a_linear_score_is_credited_to_the_columns_that_move_it(fit):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1500, 5)), columns=list("abcde"))
    effects = frame * [3, -2, 1, 0, 0]
    frame["y"] = effects.sum(axis=1) + random.normal(0, 0.1, 1500)
    predictor = fit(frame, "lightgbm", "features=auto", "n_estimators=40", "data.keep=[a,b,c]")
    assert "linear model score" in predictor.members[0][1].features.names
    explainer, contributions = explain_and_check_sum(predictor, frame)
    assert not explainer.is_exact
    assert contributions[["d", "e"]].abs().to_numpy().mean() < 0.05
    for column in "abc":
        assert np.corrcoef(contributions[column], effects[column])[0, 1] > 0.9


def test_no_rows_give_no_contributions(fit):
    contributions, base = Explainer(fit(make_frame(), "lightgbm")).explain(np.empty((0, 4)))
    assert (contributions.shape, base.shape) == ((0, 4), (0,))
