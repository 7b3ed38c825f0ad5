import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.datasets import make_friedman1
from sklearn.metrics import mean_squared_error
from sklearn.tree import DecisionTreeRegressor

from algorithms import AdaBoostRegressor, adaboost
from algorithms.adaboost import Bootstrap
from algorithms.validation import Dataset
from tests.algorithms.tables import make_table, predict_stages


@pytest.mark.parametrize("learning_rate", [0.2, 1.0])
@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_rounds_follow_the_paper_with_scikit_learns_trees(learning_rate, loss):
    X, y = make_table(400, column_count=4)
    model = AdaBoostRegressor(
        12, learning_rate=learning_rate, loss=loss, max_depth=1, random_state=0
    )
    model.fit(X, y)
    bootstrap = Bootstrap(Dataset(X, y, None), np.random.RandomState(0))
    weight, predictions, alphas = np.full(400, 1 / 400), [], []
    for stage in model.staged_predict(X):
        rows = np.arange(400).repeat(bootstrap.draw_counts(weight).astype(int))
        predictions.append(DecisionTreeRegressor(max_depth=1).fit(X[rows], y[rows]).predict(X))
        fraction = np.abs(predictions[-1] - y) / np.abs(predictions[-1] - y).max()
        losses = {"linear": fraction, "square": fraction**2, "exponential": 1 - np.exp(-fraction)}[
            loss
        ]
        beta = weight @ losses / (1 - weight @ losses)
        alphas.append(learning_rate * np.log(1 / beta))
        weight = weight * beta ** (learning_rate * (1 - losses))
        weight /= weight.sum()
        assert_allclose(
            stage, np.quantile(predictions, 0.5, 0, weights=alphas, method="inverted_cdf")
        )
    assert_allclose(model.estimator_weights_, alphas)


def test_bootstrap_draws_in_proportion_to_the_weights():
    bootstrap = Bootstrap(Dataset(*make_table(10), None), np.random.RandomState(0))
    weight = np.arange(1.0, 11) / 55
    counts = np.array([bootstrap.draw_counts(weight) for _ in range(5000)])
    assert_array_equal(counts.sum(axis=1), 10)
    assert_allclose(counts.mean(axis=0), 10 * weight, atol=0.06)
    assert_allclose(counts.var(axis=0), 10 * weight * (1 - weight), atol=0.12)


@pytest.mark.parametrize("learning_rate", [0.1, 1.0])
def test_mean_squared_error_matches_scikit_learn(learning_rate):
    X, y = make_friedman1(2400, noise=1.0, random_state=0)

    def compute_mean_error(estimator):
        fits = (
            estimator(learning_rate=learning_rate, random_state=seed).fit(X[:400], y[:400])
            for seed in range(5)
        )
        return np.mean([mean_squared_error(y[400:], fit.predict(X[400:])) for fit in fits])

    assert compute_mean_error(AdaBoostRegressor) < 1.03 * compute_mean_error(
        ensemble.AdaBoostRegressor
    )


def test_staged_predictions_do_not_depend_on_the_batch_size(monkeypatch):
    X, y = make_table(600)
    model = AdaBoostRegressor(20, random_state=0).fit(X, y)
    expected = predict_stages(model, X)
    monkeypatch.setattr(adaboost, "_MAX_BATCH_MEDIANS", 1)
    monkeypatch.setattr(adaboost, "_MIN_BATCH_STAGES", 3)
    assert_array_equal(predict_stages(model, X), expected)


@pytest.mark.parametrize("y", [np.full(40, 0.1), np.arange(40) // 20 * 1.0])
def test_a_perfect_tree_ends_the_fit(y):
    X = (np.arange(40) // 10)[:, None]
    model = AdaBoostRegressor(random_state=0).fit(X, y)
    assert model.n_estimators_ == 1
    assert_allclose(model.predict(X), y, atol=1e-15)


def test_first_tree_with_error_above_half_ends_the_fit():
    X, y = np.zeros((400, 1)), np.arange(400) % 2
    model = AdaBoostRegressor(random_state=0).fit(X, y)
    assert model.n_estimators_ == 1
    assert_allclose(model.predict(X), 0.5, atol=0.1)
