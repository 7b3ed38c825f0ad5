import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.datasets import load_iris, make_gaussian_quantiles, make_hastie_10_2
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from algorithms import AdaBoostClassifier
from tests.algorithms.tables import make_table, predict_stages


def compute_min_stump_error(X, y, weight):
    """Return the lowest error of any threshold, with the missing values on either side."""
    class_weights = np.eye(y.max() + 1)[y] * weight[:, None]
    max_correct = 0.0
    for column in X.T:
        for threshold in [-np.inf, *column[~np.isnan(column)]]:
            for left in (column <= threshold, ~(column > threshold)):
                max_correct = max(
                    max_correct,
                    class_weights[left].sum(0).max() + class_weights[~left].sum(0).max(),
                )
    return 1 - max_correct / weight.sum()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    seed=st.integers(0, 10_000),
    class_count=st.integers(2, 5),
    row_count=st.sampled_from([12, 60, 300]),
    distinct=st.sampled_from([None, 4]),
    missing=st.sampled_from([0, 0.2]),
)
def test_stump_error_matches_a_brute_force_search(seed, class_count, row_count, distinct, missing):
    X, y = make_table(
        row_count, class_count, column_count=4, distinct=distinct, missing=missing, seed=seed
    )
    weight = np.random.default_rng(seed).lognormal(size=row_count)
    model = AdaBoostClassifier(1).fit(X, y, weight)
    assert model.estimator_errors_[0] == pytest.approx(
        compute_min_stump_error(X, y, weight), abs=1e-12
    )
    assert model.estimator_errors_[0] == pytest.approx(1 - model.score(X, y, weight), abs=1e-12)


@pytest.mark.parametrize("learning_rate", [0.3, 1.0])
def test_rounds_match_the_adaboost_formulas(learning_rate):
    X, labels = make_table(80, 2)
    y, model = 2 * labels - 1, AdaBoostClassifier(15, learning_rate=learning_rate).fit(X, labels)
    votes = np.array(list(model.staged_decision_function(X))) / 2
    votes *= np.cumsum(model.estimator_weights_)[:, None]
    weight = np.full(len(y), 1 / len(y))
    for t, vote in enumerate(np.diff(votes, axis=0, prepend=0)):
        h = np.sign(vote)
        error = weight[h != y].sum()
        alpha = learning_rate * 0.5 * np.log((1 - error) / error)
        assert error == pytest.approx(compute_min_stump_error(X, labels, weight))
        assert (error, alpha) == pytest.approx(
            (model.estimator_errors_[t], model.estimator_weights_[t])
        )
        weight *= np.exp(-alpha * y * h)
        weight /= weight.sum()
    assert_array_equal(model.predict(X), votes[-1] > 0)


@pytest.mark.parametrize("learning_rate", [0.1, 0.5, 1.0])
@pytest.mark.parametrize(("class_count", "depth"), [(2, 1), (5, 1), (3, 2)])
def test_gini_matches_scikit_learn_in_every_round(learning_rate, class_count, depth):
    X, y = make_table(500, class_count)
    ours = AdaBoostClassifier(
        60, learning_rate=learning_rate, criterion="gini", max_depth=depth
    ).fit(X, y)
    reference = ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=depth),
        n_estimators=60,
        learning_rate=learning_rate,
        random_state=0,
    ).fit(X, y)
    assert_allclose(ours.estimator_errors_, reference.estimator_errors_)
    assert_allclose(2 * ours.estimator_weights_, reference.estimator_weights_)
    assert_allclose(predict_stages(ours, X), predict_stages(reference, X))
    assert_allclose(ours.decision_function(X), reference.decision_function(X), atol=1e-12)


@pytest.mark.slow
def test_accuracy_after_5000_rounds_matches_scikit_learn():
    X, y = make_hastie_10_2(n_samples=2300, random_state=0)
    ours = AdaBoostClassifier(5000, criterion="gini").fit(X[:300], y[:300])
    reference = ensemble.AdaBoostClassifier(n_estimators=5000, random_state=0).fit(X[:300], y[:300])
    assert ours.n_estimators_ == 5000
    assert ours.score(X[300:], y[300:]) >= reference.score(X[300:], y[300:]) - 0.002


def test_samme_r_gives_the_published_iris_accuracy():
    X, X_test, y, y_test = train_test_split(*load_iris(return_X_y=True), random_state=28)
    model = AdaBoostClassifier(algorithm="SAMME.R").fit(X, y)
    assert model.score(X_test, y_test) == pytest.approx(0.9210526, abs=1e-7)


def test_reproduces_figure_10_2_of_the_elements_of_statistical_learning():
    X, y = make_hastie_10_2(n_samples=12_000, random_state=1)

    def compute_test_errors(**options):
        model = AdaBoostClassifier(400, **options).fit(X[:2000], y[:2000])
        return [
            np.mean(predictions != y[2000:])
            for predictions in model.staged_predict(X[2000:], [1, 400])
        ]

    one_stump, real = compute_test_errors(algorithm="SAMME.R")
    assert one_stump == pytest.approx(0.46, abs=0.01)
    assert real == pytest.approx(0.058, abs=0.005)
    assert 0.106 <= compute_test_errors(criterion="gini")[1] <= 0.1161


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R"])
def test_a_perfect_stump_ends_the_fit(algorithm):
    X, y = np.arange(6.0)[:, None], [0, 0, 0, 1, 1, 1]
    model = AdaBoostClassifier(algorithm=algorithm).fit(X, y)
    assert (model.n_estimators_, *model.estimator_errors_) == (1, 0)
    assert_array_equal(model.predict([[2.4], [2.6]]), [0, 1])


def test_accuracy_of_deeper_trees_matches_scikit_learn():
    X, y = make_gaussian_quantiles(n_samples=4000, n_features=10, random_state=0)
    ours = AdaBoostClassifier(60, max_depth=3).fit(X[:1000], y[:1000])
    reference = ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=3), n_estimators=60, random_state=0
    ).fit(X[:1000], y[:1000])
    assert ours.score(X[1000:], y[1000:]) > reference.score(X[1000:], y[1000:]) - 0.01


def test_later_tree_with_zero_error_determines_the_prediction():
    X, y = load_iris(return_X_y=True)
    model = AdaBoostClassifier(200, max_depth=4, criterion="gini").fit(X, y)
    assert 1 < model.n_estimators_ < 200
    assert model.estimator_errors_[-1] == 0
    assert model.score(X, y) == 1


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R"])
def test_chance_level_stumps_give_uniform_probabilities(algorithm):
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    model = AdaBoostClassifier(algorithm=algorithm).fit(X, y)
    assert model.estimator_errors_[0] == 0.5
    assert_allclose(model.predict_proba(X), 0.5)


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R"])
@pytest.mark.filterwarnings("error")
def test_a_huge_learning_rate_does_not_overflow(algorithm):
    X, y = make_table(200, 3)
    model = AdaBoostClassifier(algorithm=algorithm, learning_rate=500, max_depth=3).fit(X, y)
    assert np.isfinite(model.predict_proba(X)).all()
