import numpy as np
import pytest
from sklearn.metrics import r2_score

from harness.models.adapters.registry import ADAPTERS
from tests.models.adapters import fitting
from tests.sweeps import run_fits_in_process

FRAME = fitting.make_regression_frame()
X, Y = FRAME[["a", "b"]].to_numpy(), FRAME.y.to_numpy()
UNIT = 2.0**34  # large enough to be rescaled, but every library can also fit it unscaled


@pytest.mark.parametrize("name", ADAPTERS)
def test_score_is_invariant_to_target_scale_and_offset(name):
    def compute_compute_r2(y):
        return r2_score(y, fitting.fit_predictor(name, fitting.make_training_data(X, y))(X))

    scores = [
        compute_compute_r2(Y * 1e-25),
        compute_compute_r2(Y * 1e28),
        compute_compute_r2(Y + 1.7e9),
        compute_compute_r2(Y * 1e-9 - 1),
    ]
    # AdaBoost.R2 resamples rows by their errors, so a rounding error changes its later samples.
    assert scores == pytest.approx(
        [compute_compute_r2(Y)] * 4, abs=0.03 if "adaboost" in name else 0.005
    )


TREE = {"estimator": "sklearn.tree.DecisionTreeRegressor"}


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("xgboost", {"gamma": 2 * UNIT**2, "reg_alpha": 3 * UNIT, "base_score": 4 * UNIT}),
        ("xgboost", {"objective": "reg:pseudohubererror", "huber_slope": 3 * UNIT}),
        ("xgboost", {"objective": "reg:absoluteerror", "gamma": 3, "reg_alpha": 2}),
        ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": 0.7, "gamma": 1}),
        ("xgboost", {"objective": "reg:absoluteerror"}),
        ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": 0.7}),
        ("xgboost", {"objective": "reg:gamma"}),
        ("lightgbm", {"min_split_gain": 2 * UNIT**2, "lambda_l1": 3 * UNIT}),
        ("lightgbm", {"max_delta_step": UNIT / 4, "cegb_penalty_split": UNIT**2 / 100}),
        ("lightgbm", {"objective": "huber", "alpha": UNIT / 2}),
        ("lightgbm", {"objective": "quantile", "alpha": 0.7, "min_split_gain": 1}),
        ("lightgbm", {"objective": "poisson"}),
        ("lightgbm", {"objective": "mape"}),
        ("catboost", {"loss_function": f"Huber:delta={9 * UNIT}"}),
        ("sklearn_gbm", {"min_impurity_decrease": UNIT**2 / 100}),
        ("sklearn_gbm", {"loss": "absolute_error", "ccp_alpha": 0.02}),
        ("sklearn_hist_gbm", {"loss": "poisson"}),
        ("random_forest", {"ccp_alpha": UNIT**2 / 100}),
        ("sklearn_adaboost", {"estimator": TREE | {"params": {"ccp_alpha": UNIT**2 / 50}}}),
    ],
)
def test_rescaled_params_predict_like_the_unscaled_library(name, params):
    data = fitting.make_training_data(X, (Y + 6) * UNIT)
    reference = (
        fitting.build_adapter_and_spec(name, data, params)[1]
        .build(fitting.TREE_COUNT)
        .fit(X, data.y)
    )
    actual = fitting.fit_predictor(name, data, params)(X)
    assert actual == pytest.approx(reference.predict(X), abs=UNIT / 1000)


@pytest.mark.parametrize(
    ("name", "params"),
    [("xgboost", {"objective": "count:poisson"}), ("lightgbm", {"objective": "mape"})],
)
def test_target_is_not_centered_unless_the_loss_is_one_of_residuals(name, params):
    data = fitting.make_training_data(X, Y + 5000)
    reference = (
        fitting.build_adapter_and_spec(name, data, params)[1]
        .build(fitting.TREE_COUNT)
        .fit(X, data.y)
    )
    np.testing.assert_array_equal(
        fitting.fit_predictor(name, data, params)(X), reference.predict(X)
    )


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1, 1.7e9)])
def test_the_printed_code_gives_the_score(tmp_path, scale, offset):
    y = Y * scale + offset
    plan = fitting.build_frame_plan(FRAME.assign(y=y), tmp_path, "xgboost")
    results, split = run_fits_in_process(plan), plan.datasets["table"].splits[0]
    model = fitting.run_printed_code(results).fit(FRAME.iloc[split.train], y[split.train])
    score = r2_score(y[split.test], model.predict(FRAME.iloc[split.test]))
    assert score > 0.6
    assert score == pytest.approx(results.cells.test_r2[0], abs=0.005)
    assert ((model.target_center, model.target_scale) == (0, 1)) == ((scale, offset) == (1, 0))


def test_the_printed_code_has_rescaled_params(tmp_path):
    y, params = Y * 1e-6 + 5, {"reg_alpha": 2e-6}
    plan = fitting.build_frame_plan(FRAME.assign(y=y), tmp_path, "lightgbm", params)
    printed = fitting.run_printed_code(run_fits_in_process(plan)).fit(FRAME, y).predict(FRAME)
    expected = fitting.fit_predictor("lightgbm", fitting.make_training_data(X, y), params)(X)
    assert r2_score(y, expected) > 0.7
    assert printed == pytest.approx(expected, abs=1e-12)
