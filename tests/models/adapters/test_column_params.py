import numpy as np
import pandas as pd
import pytest

from harness import InputError
from harness.config.schema import SplitSpec
from harness.search.algorithm import Algorithm
from tests.models.adapters import fitting
from tests.sweeps import run_fits_in_process

RANDOM = np.random.default_rng(0)
# A numeric feature with missing values and a category come first, so encoding shifts the others.
X = np.column_stack(
    [RANDOM.normal(size=400), RANDOM.integers(0, 4, 400), *RANDOM.normal(size=(2, 400))]
)
Y = np.sin(2 * X[:, 2]) + X[:, 3] * (1 + X[:, 2] + X[:, 1] / 2) + RANDOM.normal(0, 0.3, 400)
X[::9, 0] = np.nan
DATA = fitting.make_training_data(X, Y, categorical=(1,))


def predict_over_range(predict, column):
    """Predict 40 rows at each of nine ascending values of `column`."""
    steps = np.linspace(-2, 2, 9)
    return np.array([predict(np.where(np.arange(4) == column, step, X[:40])) for step in steps])


@pytest.mark.parametrize(
    ("name", "param"),
    [
        ("xgboost", "monotone_constraints"),
        ("lightgbm", "monotone_constraints"),
        ("catboost", "monotone_constraints"),
        ("sklearn_hist_gbm", "monotonic_cst"),
        ("random_forest", "monotonic_cst"),
    ],
)
def test_the_named_column_is_monotone_and_no_other(name, param):
    predict = fitting.fit_predictor(name, DATA, {param: {"c": -1}})
    assert np.diff(predict_over_range(predict, 2), axis=0).max() <= 1e-6
    assert np.diff(predict_over_range(predict, 3), axis=0).max() > 0.1


@pytest.mark.parametrize(
    ("name", "param"),
    [
        ("xgboost", "interaction_constraints"),
        ("lightgbm", "interaction_constraints"),
        ("sklearn_hist_gbm", "interaction_cst"),
    ],
)
def test_only_columns_of_one_group_interact(name, param):
    predict = fitting.fit_predictor(name, DATA, {param: [["a", "c"], ["b", "d"]]})
    constant_a = X[:40].copy()
    constant_a[:, 0] = 0
    low, high = (predict(np.where(np.arange(4) == 2, c, constant_a)) for c in (-1, 1))
    assert np.ptp(high - low) < 1e-5 < abs(high - low).min()
    assert np.ptp(np.diff(predict_over_range(predict, 3), axis=0), axis=1).max() > 0.1


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("xgboost", {"feature_weights": {"c": 0}, "colsample_bynode": 0.5}),
        ("lightgbm", {"feature_penalty": {"c": 0}}),
        ("catboost", {"feature_weights": {"c": 0}}),
        ("catboost", {"ignored_features": ["c"]}),
    ],
)
def test_feature_with_zero_weight_is_not_used(name, params):
    predict = fitting.fit_predictor(name, DATA, params)
    assert np.ptp(predict_over_range(predict, 2), axis=0).max() == 0
    assert np.ptp(predict_over_range(predict, 3), axis=0).max() > 1


def test_column_indexes_are_accepted():
    named, indexed = (
        fitting.fit_predictor("xgboost", DATA, {"monotone_constraints": value})(X)
        for value in ({"c": 1}, "(0,0,1,0)")
    )
    np.testing.assert_array_equal(named, indexed)


def make_categorical_frame():
    frame = fitting.make_regression_frame()
    frame.insert(0, "color", np.random.default_rng(1).choice(["red", "green", "blue"], len(frame)))
    return frame


@pytest.mark.parametrize(
    ("constraints", "message"),
    [({"aa": 1}, "Unknown feature.*'aa'"), ({"color": 1}, "no order"), ({"a": 2}, "1, -1 or 0")],
)
def test_invalid_constraint_is_rejected_before_fitting(tmp_path, constraints, message):
    with pytest.raises(InputError, match=f"algorithms.lightgbm.params.*{message}"):
        fitting.build_frame_plan(
            make_categorical_frame(), tmp_path, "lightgbm", {"monotone_constraints": constraints}
        )


def test_the_printed_code_runs_with_the_constraint(tmp_path):
    frame = make_categorical_frame()
    plan = fitting.build_frame_plan(frame, tmp_path, "xgboost", {"monotone_constraints": {"b": -1}})
    results = run_fits_in_process(plan)
    rows = frame.drop(columns="y").astype({"color": "category"})
    model = fitting.run_printed_code(results).fit(rows, frame.y)
    assert (model.predict(rows.assign(b=0.5)) <= model.predict(rows.assign(b=-0.5))).all()


def test_constrained_features_are_those_that_a_constraint_names():
    params = {
        "monotone_constraint": {"a": 1, "b": 0},  # an alias
        "interaction_constraints": [["c"], ["d", 4]],
        "class_weight": {"yes": 2},
    }
    config = fitting.build_algorithm_config("lightgbm", params)
    constrains = Algorithm.from_config("lightgbm", config).constrains
    assert list(filter(constrains, ["a", "b", "c", "d", "yes"])) == ["a", "c", "d"]


@pytest.mark.parametrize("constraints", [{"time": 1}, [0, 0, 1]])
def test_no_generated_feature_bypasses_a_constraint(tmp_path, constraints):
    frame = fitting.make_regression_frame()
    hours = np.random.default_rng(0).permutation(len(frame))
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    frame["y"] += hours % 24
    params = {"monotone_constraints": constraints}
    cv = SplitSpec(folds=2, independent=True)
    plan = fitting.build_frame_plan(frame, tmp_path, "lightgbm", params, cv=cv)
    data = plan.problems["table"].data
    assert data.feature_plan.kinds
    X = np.tile(data.X[0], (len(frame), 1))
    X[:, 2] = np.sort(data.X[:, 2])
    assert np.diff(fitting.fit_predictor("lightgbm", data, params)(X)).min() >= 0
