"""The NumPy examples must predict as the estimators do, on new rows too."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from algorithms import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from examples import adaboost, gradient_boosting
from tests.algorithms.tables import make_table


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("learning_rate", [0.5, 1.0])
def test_adaboost_example_matches_the_estimator(class_count, learning_rate):
    X, y = make_table(600, class_count, column_count=4)
    example = adaboost.fit_adaboost(X[:80], y[:80], 12, learning_rate)
    model = AdaBoostClassifier(12, learning_rate=learning_rate).fit(X[:80], y[:80])
    assert_allclose([stump.error for stump in example], model.estimator_errors_)
    assert_allclose([stump.alpha for stump in example], model.estimator_weights_)
    assert_array_equal(adaboost.predict_classes(example, X, class_count), model.predict(X))


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_gradient_boosting_example_matches_the_estimator(loss):
    X, y = make_table(600, 2 if loss == "log_loss" else 0, column_count=4)
    example = gradient_boosting.fit_gradient_boosting(X[:80], y[:80], 8, 0.3, 2, loss)
    params = {"learning_rate": 0.3, "max_depth": 2, "max_bins": None}
    if loss == "log_loss":
        model = GradientBoostingClassifier(8, max_step=None, **params).fit(X[:80], y[:80])
        expected = model.decision_function(X)
    else:
        expected = GradientBoostingRegressor(8, **params).fit(X[:80], y[:80]).predict(X)
    assert_allclose(gradient_boosting.predict_scores(example, X), expected, atol=1e-10)


@pytest.mark.parametrize(("example", "direction"), [(adaboost, 1), (gradient_boosting, -1)])
def test_example_prints_an_improving_test_score(example, direction, capsys):
    example.main()
    scores = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert np.sign(scores[-1] - scores[0]) == direction
