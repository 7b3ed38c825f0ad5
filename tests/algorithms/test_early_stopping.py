import numpy as np
import pytest
from sklearn.base import clone

from algorithms import GradientBoostingClassifier, GradientBoostingRegressor
from tests.algorithms.tables import make_hist_pair, make_table, predict_outputs


@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (GradientBoostingRegressor(), 0),
        (GradientBoostingRegressor(loss="huber"), 0),
        (GradientBoostingClassifier(), 2),
        (GradientBoostingClassifier(), 3),
        (GradientBoostingClassifier(multi_strategy="multi_output_tree"), 3),
    ],
)
def test_keeps_the_best_round_and_stops_soon_after(model, class_count):
    X, y = make_table(600, class_count)
    model = clone(model).set_params(
        n_estimators=1000,
        learning_rate=0.3,
        early_stopping=True,
        n_iter_no_change=7,
        random_state=0,
    )
    model.fit(X, y)
    assert 1 < model.n_estimators_ == len(model.validation_losses_) - 7 < 500
    if model.loss != "huber":
        assert model.validation_losses_.argmin() + 1 == model.n_estimators_
    short = clone(model).set_params(n_estimators=model.n_estimators_).fit(X, y)
    np.testing.assert_array_equal(predict_outputs(model, X), predict_outputs(short, X))


def test_is_off_by_default_even_on_many_rows():
    X, _ = make_table(12_000)
    noise = np.random.default_rng(1).normal(size=len(X))
    assert GradientBoostingRegressor(50).fit(X, noise).n_estimators_ == 50


def test_too_few_rows_for_a_validation_split_raises():
    with pytest.raises(ValueError, match="Too few rows"):
        GradientBoostingClassifier(early_stopping=True).fit([[0], [1], [2]], [0, 1, 1])


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_losses_on_given_validation_rows_match_hist_gradient_boosting(class_count):
    (X, y), (X_val, y_val) = (make_table(900, class_count, distinct=4, seed=s) for s in (0, 1))
    weight = np.random.default_rng(0).uniform(0, 2, len(y_val))
    options = {"learning_rate": 0.3, "n_iter_no_change": 5}
    ours, reference = make_hist_pair(class_count, 300, 30, **options)
    for model in (ours, reference):
        model.set_params(early_stopping=True)
        model.fit(X, y, X_val=X_val, y_val=y_val, sample_weight_val=weight)
    np.testing.assert_allclose(ours.validation_losses_, -reference.validation_score_[1:], rtol=1e-6)
    assert ours.n_estimators_ == reference.validation_score_.argmax() < 200


def test_unseen_validation_class_raises_only_with_early_stopping():
    X, y = make_table(60, 3)
    model = GradientBoostingClassifier(3)
    assert model.fit(X[y < 2], y[y < 2], X_val=X, y_val=y).n_estimators_ == 3
    with pytest.raises(ValueError, match="y_val has a class that y lacks"):
        model.set_params(early_stopping=True).fit(X[y < 2], y[y < 2], X_val=X, y_val=y)


def test_validation_labels_need_only_equal_the_training_labels():
    X, y = make_table(60, 2)
    model = GradientBoostingClassifier(3, early_stopping=True)
    expected = model.fit(X, y, X_val=X, y_val=y).validation_losses_
    for labels, same in [(y > 0, y), (y, y * 1.0), (y.astype(str), y.astype(str).astype(object))]:
        assert (model.fit(X, labels, X_val=X, y_val=same).validation_losses_ == expected).all()
