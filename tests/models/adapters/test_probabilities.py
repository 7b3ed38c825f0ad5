import numpy as np
import pytest
from sklearn.datasets import make_classification

from harness import InputError
from harness.models.adapters.base import normalize_probabilities
from tests.models.adapters import fitting

X, Y = make_classification(300, 6, n_informative=4, n_classes=4, random_state=0)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("catboost", {"loss_function": "MultiClassOneVsAll"}),
        ("lightgbm", {"objective": "multiclassova"}),
    ],
)
def test_one_vs_rest_scores_are_normalized(name, params):
    data = fitting.make_training_data(X, Y, 4)
    adapter, estimator_spec = fitting.build_adapter_and_spec(name, data, params)
    assert not adapter.is_staged(estimator_spec.params)  # stages would apply the wrong link
    scores = estimator_spec.build(fitting.TREE_COUNT).fit(X, Y).predict_proba(X)
    probabilities = fitting.fit_predictor(name, data, params)(X)
    assert np.abs(scores.sum(axis=1) - 1).max() > 0.1
    assert probabilities == pytest.approx(scores / scores.sum(axis=1, keepdims=True), abs=1e-4)
    assert (probabilities.argmax(axis=1) == Y).mean() > 0.6


@pytest.mark.parametrize(
    ("name", "objective"), [("xgboost", "binary:logitraw"), ("lightgbm", "regression")]
)
def test_objective_without_probabilities_is_rejected(tmp_path, name, objective):
    frame = fitting.make_regression_frame()
    with pytest.raises(InputError, match="gives no class probabilities"):
        fitting.build_frame_plan(
            frame.assign(y=frame.y > 0), tmp_path, name, {"objective": objective}
        )


def test_normalization_accepts_votes_and_rejects_margins():
    probabilities = normalize_probabilities(np.array([[3, 1], [0, 0], [np.nan, 1]]), 2)
    np.testing.assert_array_equal(probabilities[:2], [[0.75, 0.25], [0.5, 0.5]])
    assert np.isnan(probabilities[2]).any()
    with pytest.raises(ValueError, match="expected probabilities"):
        normalize_probabilities(np.array([[-0.5, 1.5]]), 2)
    with pytest.raises(ValueError, match="each of 2 classes"):
        normalize_probabilities(np.array([0.2, 0.8]), 2)
