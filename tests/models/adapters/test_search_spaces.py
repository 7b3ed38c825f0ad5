"""The search spaces and tuning policies in conf/algorithms/."""

import numpy as np
import pytest

from harness import InputError
from harness.models.adapters.base import LabeledRows
from harness.models.adapters.registry import ADAPTERS
from harness.models.monitor import TrainingMonitor
from harness.records import LEARNING_RATE, HyperparameterConfig
from harness.search.algorithm import Algorithm
from tests.models.adapters import fitting
from tests.sweeps import build_config


def create_tuned_algorithm(name, *overrides):
    config = build_config("+sweep=tune", "datasets=diabetes", f"algorithms={name}", *overrides)
    return Algorithm.from_config(name, config)


def build_regressor(algorithm, values, size):
    hyperparameters = HyperparameterConfig.from_values(algorithm.name, values)
    return algorithm.build_estimator_spec("regression", hyperparameters).build(size)


@pytest.mark.parametrize("name", ADAPTERS)
def test_declared_defaults_are_those_of_the_library(name):
    algorithm, frame = create_tuned_algorithm(name), fitting.make_regression_frame(1000)
    X = frame[["a", "b"]].to_numpy() + np.random.default_rng(0).normal(0, 0.01, (1000, 2))
    ranges = algorithm.space.ranges
    defaults = {key: ranges[key].default for key in ranges if ranges[key].default is not None}
    fixed = {LEARNING_RATE: 0.1} if name == "catboost" else {}  # its default depends on the data
    assert LEARNING_RATE in defaults | fixed or LEARNING_RATE not in ranges
    explicit = build_regressor(algorithm, defaults | fixed, 5).fit(X, frame.y)
    implicit = build_regressor(algorithm, fixed, 5).fit(X, frame.y)
    np.testing.assert_array_equal(explicit.predict(X), implicit.predict(X))


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
def test_categorical_params_have_true_defaults_and_affect_only_categories(name):
    algorithm, random = create_tuned_algorithm(name), np.random.default_rng(0)
    X = random.integers(0, [200, 20, 3], (3000, 3)).astype(float)
    y = random.normal(size=200)[X.astype(int)].sum(axis=1)
    ranges = {key: algorithm.space.ranges[key] for key in algorithm.space.categorical_params}

    def predict(values, categorical):
        estimator = build_regressor(algorithm, values | {LEARNING_RATE: 0.3}, 3)
        rows = LabeledRows(X, y, None, categorical)
        model = algorithm.adapter.fit(estimator, rows, None, TrainingMonitor([3]))
        return algorithm.adapter.predict(model, X, "regression").tolist()

    middles = {key: bounds.middle for key, bounds in ranges.items()}
    defaults = {key: bounds.default for key, bounds in ranges.items() if bounds.default}
    required = {key: middles[key] for key in ranges.keys() - defaults.keys()}
    assert predict(required | defaults, (0, 1, 2)) == predict(required, (0, 1, 2))
    assert predict(middles, (0, 1, 2)) != predict(required, (0, 1, 2))
    assert predict(middles, ()) == predict({}, ())


def test_overriding_a_bound_keeps_the_default():
    algorithm = create_tuned_algorithm("xgboost", "algorithms.xgboost.space.learning_rate.high=0.2")
    entry = algorithm.to_record().space[LEARNING_RATE]
    assert (entry["high"], entry["default"]) == (0.2, 0.3)


def test_xgboost_trials_split_categories_by_partition():
    """One stump separates 20 levels from 20 others, where a one-hot split isolates one level."""
    algorithm = create_tuned_algorithm("xgboost")
    values = {"max_cat_to_onehot": algorithm.space.ranges["max_cat_to_onehot"].high}
    levels = np.arange(2000) % 40
    X, y = levels[:, None].astype(float), levels % 2.0
    stump = build_regressor(algorithm, values | {"max_depth": 1, LEARNING_RATE: 1.0}, 1)
    stump.set_params(feature_types=["c"]).fit(X, y)
    np.testing.assert_allclose(stump.predict(X), y, atol=0.01)


def test_key_of_a_custom_estimator_is_rejected_for_a_built_in_adapter():
    with pytest.raises(InputError, match="staged cannot be combined with adapter=xgboost"):
        create_tuned_algorithm("xgboost", "++algorithms.xgboost.staged=true")


def test_steps_restrict_a_range_to_few_values():
    bounds = create_tuned_algorithm("scratch_gbm").space.ranges["max_bins"]
    assert {bounds.round_to_range(value) for value in range(1, 2000, 7)} == {85, 255, 767}


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_built_in_space_has_valid_names(name, task):
    algorithm = create_tuned_algorithm(name, f"++algorithms.{name}.space.no_such_key=[1]")
    with pytest.raises(InputError, match=r"Unknown key.*space\.no_such_key'"):
        algorithm.check_param_names(task)
    create_tuned_algorithm(name).check_param_names(task)
