"""Under `loss=poisson`, the boosters start from the mean and take the same first step."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from tests.models.adapters import fitting
from tests.sweeps import run_fits_in_process

POISSON = {"loss": ("poisson",)}


def make_counts(mean, is_weighted=False):
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 3)).round(1)
    y = random.poisson(mean * np.exp(0.6 * X[:, 0] - 0.3 * X[:, 1])).astype(float)
    weight = np.where(X[:, 0] > 0, 1.5, 0.5) if is_weighted else None
    return fitting.make_training_data(X, y, weight=weight)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("mean", [0.2, 200, 1e6])
@pytest.mark.parametrize("name", ["scratch_gbm", "lightgbm", "catboost"])
def test_first_tree_equals_that_of_hist_gradient_boosting(name, mean, is_weighted):
    data = make_counts(mean, is_weighted)
    weight = data.weight / data.weight.mean() if is_weighted else None
    reference = HistGradientBoostingRegressor(
        loss="poisson",
        max_iter=1,
        learning_rate=0.3,
        max_depth=2,
        min_samples_leaf=1,
        l2_regularization=1,
    ).fit(data.X, data.y, weight)
    predict = fitting.fit_predictor(name, data, tree_count=1, max_depth=(2,), **POISSON)
    np.testing.assert_allclose(predict(data.X), reference.predict(data.X), rtol=1e-3)


@pytest.mark.parametrize("profile", ["matched", "defaults"])
@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
def test_a_tiny_step_predicts_the_mean(name, profile):
    data = make_counts(200)
    overrides = {"learning_rate": (1e-4,), "profile": profile} | POISSON
    predict = fitting.fit_predictor(name, data, tree_count=1, **overrides)
    np.testing.assert_allclose(predict(data.X), data.y.mean(), rtol=1e-2)


def test_printed_catboost_code_also_starts_from_the_mean(tmp_path):
    data = make_counts(200)
    frame = pd.DataFrame(data.X, columns=data.features).assign(y=data.y)
    results = run_fits_in_process(fitting.build_frame_plan(frame, tmp_path, "catboost", **POISSON))
    X = frame.drop(columns="y")
    printed = fitting.run_printed_code(results).fit(X, frame.y).predict(X)
    expected = fitting.fit_predictor("catboost", data, **POISSON)(data.X)
    np.testing.assert_allclose(printed, expected, rtol=1e-6)


def test_catboost_params_stored_by_version_0_3_keep_their_predictions():
    data = make_counts(200)
    stored = {
        "loss_function": "Poisson",
        "leaf_estimation_iterations": 10,
        "leaf_estimation_backtracking": "AnyImprovement",
    }
    _, spec = fitting.build_adapter_and_spec("catboost", data, stored, profile="defaults")
    expected = spec.build(fitting.TREE_COUNT).fit(data.X, data.y).predict(data.X)
    actual = fitting.fit_predictor("catboost", data, stored, profile="defaults")(data.X)
    np.testing.assert_array_equal(actual, expected)


def test_user_params_override_those_of_the_loss():
    data, params = make_counts(200), {"poisson_max_delta_step": 0.7}
    steps = [
        np.log(fitting.fit_predictor("lightgbm", data, each, 1, **POISSON)(data.X) / data.y.mean())
        for each in (params, None)
    ]
    np.testing.assert_allclose(steps[0] * np.exp(0.7), steps[1], atol=1e-3)
