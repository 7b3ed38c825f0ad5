import pickle

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from algorithms import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from tests.algorithms.tables import (
    SEEDED_ESTIMATORS,
    make_table,
    make_table_for,
    predict_outputs,
    predict_stages,
)


@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        *((make(), 3 * hasattr(make(), "predict_proba")) for make in SEEDED_ESTIMATORS),
        (AdaBoostClassifier(), 2),
        (AdaBoostClassifier(algorithm="SAMME.R"), 2),
        (GradientBoostingClassifier(loss="exponential"), 2),
        (GradientBoostingRegressor(loss="poisson"), 5),
        (GradientBoostingRegressor(early_stopping=True), 0),
    ],
)
def test_a_callback_reads_the_validation_prediction_and_ends_the_fit(model, class_count):
    (X, y), (X_val, y_val) = make_table(300, class_count), make_table(50, class_count, seed=1)
    model, checkpoints, predictions = clone(model), [1, 2, 6, 9], []

    def record_predictions(round_count):
        if round_count in checkpoints:
            predictions.append(model.predict_validation())
        return round_count == 9

    model.fit(X, y, callback=record_predictions, X_val=X_val, y_val=y_val)
    assert model.n_estimators_ == 9
    assert_allclose(predictions, predict_stages(model, X_val, checkpoints), rtol=1e-13)
    assert_array_equal(
        predict_outputs(pickle.loads(pickle.dumps(model)), X), predict_outputs(model, X)
    )


@pytest.mark.parametrize("estimator", SEEDED_ESTIMATORS)
def test_validation_rows_are_not_trained_on_or_kept(estimator):
    (X, y), (X_val, y_val) = make_table_for(estimator), make_table_for(estimator, seed=1)
    plain, with_validation = (
        estimator(9).fit(X, y),
        estimator(9).fit(X, y, X_val=X_val, y_val=y_val),
    )
    assert_array_equal(predict_outputs(with_validation, X), predict_outputs(plain, X))
    assert len(pickle.dumps(with_validation)) == len(pickle.dumps(plain))
    with pytest.raises(ValueError, match="only in the callback"):
        with_validation.predict_validation()
    with pytest.raises(ValueError, match="both X_val and y_val"):
        estimator().fit(X, y, X_val=X_val)


@pytest.mark.parametrize("estimator", SEEDED_ESTIMATORS)
def test_only_true_ends_the_fit(estimator):
    assert (
        estimator(4).fit(*make_table_for(estimator), callback=lambda done: done).n_estimators_ == 4
    )
