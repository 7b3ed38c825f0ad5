import numpy as np
import pytest
from sklearn.metrics import r2_score

from harness.search.algorithm import Algorithm
from tests.models.adapters import fitting

FRAME = fitting.make_regression_frame()
X, Y = FRAME[["a", "b"]].to_numpy(), FRAME.y.to_numpy()


def test_binary_classifier_starts_from_the_class_prior():
    data = fitting.make_training_data(X, (np.quantile(Y, 0.95) < Y).astype(int), 2)
    actual, expected = (
        fitting.fit_predictor(name, data, tree_count=1)(X) for name in ("catboost", "lightgbm")
    )
    assert np.median(actual[:, 1]) == pytest.approx(np.median(expected[:, 1]), abs=0.01)


@pytest.mark.parametrize(
    "params",
    [
        {"loss_function": "MAE"},
        {"objective": "Quantile:alpha=0.6"},
        {"bootstrap_type": "Bayesian"},
        {"bootstrap_type": "No"},
        {"bagging_temperature": 1},
        {"mvs_reg": 1},
        {"boosting_type": "Ordered"},
        {"monotone_constraints": [1, 0]},
        {"max_leaves": 6},
    ],
)
def test_user_params_override_conflicting_matched_params(params):
    assert (
        r2_score(Y, fitting.fit_predictor("catboost", fitting.make_training_data(X, Y), params)(X))
        > 0.7
    )


def test_bayesian_bootstrap_has_no_subsample_axis():
    config = fitting.build_algorithm_config("catboost", {"bootstrap_type": "Bayesian"})
    assert Algorithm.from_config("catboost", config).to_record().not_applied == ("subsample",)
