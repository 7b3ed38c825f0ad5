import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.datasets import load_breast_cancer, load_iris, make_friedman1
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance, mean_squared_error

from algorithms import GradientBoostingClassifier, GradientBoostingRegressor
from tests.algorithms.tables import assert_same_curves, make_hist_pair, make_table, predict_outputs

parametrize_learning_rate = pytest.mark.parametrize("learning_rate", [0.03, 0.3, 1.0])


@parametrize_learning_rate
@pytest.mark.parametrize("class_count", [0, 2, 4])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_matches_hist_gradient_boosting_in_every_round(learning_rate, class_count, missing):
    X, y = make_table(1500, class_count, column_count=11, distinct=32, missing=missing)
    assert_same_curves(make_hist_pair(class_count, 25, learning_rate=learning_rate), X, y)


@pytest.mark.parametrize("class_count", [0, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_deep_trees_with_a_leaf_minimum_match_hist_gradient_boosting(class_count, weighted):
    X, y = make_table(1000, class_count, distinct=128)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y)) if weighted else None
    models = make_hist_pair(class_count, 15, min_samples_leaf=7, max_depth=None)
    if class_count and not weighted:  # rows with equal gradients would tie
        models = make_hist_pair(class_count, 15, min_samples_leaf=60, max_depth=None)
    assert_same_curves(models, X, y, weight)


def test_poisson_matches_hist_gradient_boosting():
    X, y = make_table(1000, distinct=32)
    counts = np.random.default_rng(0).poisson(np.exp(y / 2))
    assert_same_curves(make_hist_pair(False, loss="poisson"), X, counts, atol=1e-4)


@parametrize_learning_rate
@pytest.mark.parametrize("kind", ["rare", "heavy-tailed"])
def test_poisson_never_raises_its_training_loss(kind, learning_rate):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 4))
    y = np.arange(6000) < 3 if kind == "rare" else np.floor(rng.pareto(0.7, 6000))
    model = GradientBoostingRegressor(30, learning_rate=learning_rate, loss="poisson").fit(X, y)
    stages = [np.full(6000, y.mean()), *model.staged_predict(X)]
    deviances = np.array([mean_poisson_deviance(y, stage) for stage in stages])
    assert (deviances[1:] <= deviances[:-1] * (1 + 1e-9)).all()
    assert deviances[-1] < 0.9 * deviances[0]


@parametrize_learning_rate
@pytest.mark.parametrize("depth", [1, 3, 7])
def test_exact_thresholds_match_scikit_learns_gradient_boosting(learning_rate, depth):
    shared = {"n_estimators": 25, "learning_rate": learning_rate, "max_depth": depth}
    ours = GradientBoostingRegressor(max_bins=None, **shared)
    reference = ensemble.GradientBoostingRegressor(random_state=0, **shared)
    assert_same_curves([ours, reference], *make_table(700), atol=1e-8)


def test_exact_thresholds_match_scikit_learn_on_new_rows():
    (X, y), (X_new, _) = make_table(700), make_table(700, seed=1)
    shared = {"n_estimators": 30, "min_samples_leaf": 25}
    ours = GradientBoostingRegressor(max_bins=None, **shared).fit(X, y)
    reference = ensemble.GradientBoostingRegressor(**shared).fit(X, y)
    assert_allclose(ours.predict(X_new), reference.predict(X_new), atol=1e-8)
    assert_allclose(ours.feature_importances_, reference.feature_importances_, atol=1e-8)


def test_gives_scikit_learns_documented_friedman_errors():
    X, y = make_friedman1(1200, noise=1.0, random_state=0)
    model = GradientBoostingRegressor(200, max_depth=1, max_bins=None).fit(X[:200], y[:200])
    errors = [mean_squared_error(y[200:], p) for p in model.staged_predict(X[200:], [100, 200])]
    assert errors == pytest.approx([5.009, 3.840], abs=1e-3)


@pytest.mark.parametrize(
    ("loss", "alpha"), [("absolute_error", 0.5), ("huber", 0.9), ("quantile", 0.1)]
)
def test_line_search_losses_match_scikit_learns_test_loss(loss, alpha):
    X, y = make_table(4000)
    y += np.random.default_rng(0).standard_t(2, len(y))
    ours, reference = (
        mean_pinball_loss(
            y[1500:],
            estimator(loss=loss, alpha=alpha, random_state=0)
            .fit(X[:1500], y[:1500])
            .predict(X[1500:]),
            alpha=alpha if loss == "quantile" else 0.5,
        )
        for estimator in (GradientBoostingRegressor, ensemble.GradientBoostingRegressor)
    )
    assert ours < 1.03 * reference


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile"])
def test_line_search_losses_take_a_read_only_target_such_as_a_series(loss):
    X, y = make_table(100)
    model = GradientBoostingRegressor(5, loss=loss)
    expected = model.fit(X, y).predict(X)
    y.flags.writeable = False
    for same in (y, pd.Series(y)):
        assert_array_equal(model.fit(X, same).predict(X), expected)


def test_huber_matches_scikit_learn_in_every_round():
    shared = {"n_estimators": 30, "loss": "huber", "min_samples_leaf": 15}
    ours = GradientBoostingRegressor(max_bins=None, **shared)
    assert_same_curves([ours, ensemble.GradientBoostingRegressor(**shared)], *make_table(501))


def test_exponential_loss_matches_scikit_learns_test_loss():
    X, y = make_table(4000, 2)
    ours, reference = (
        log_loss(
            y[1500:], estimator(loss="exponential").fit(X[:1500], y[:1500]).predict_proba(X[1500:])
        )
        for estimator in (GradientBoostingClassifier, ensemble.GradientBoostingClassifier)
    )
    assert ours < 1.03 * reference


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_huge_and_tiny_targets_give_the_same_fit(scale, shift):
    X, y = make_table()
    plain = GradientBoostingRegressor().fit(X, y).predict(X)
    scaled = GradientBoostingRegressor().fit(X, y * scale + shift).predict(X)
    assert_allclose((scaled - shift) / scale, plain, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_huge_and_tiny_weights_match_scikit_learn(scale):
    X, y = make_table(300)
    ours = GradientBoostingRegressor(10, max_bins=None)
    reference = ensemble.GradientBoostingRegressor(n_estimators=10, random_state=0)
    assert_same_curves([ours, reference], X, y, np.linspace(1, 2, len(y)) * scale, atol=1e-8)


@pytest.mark.parametrize("negligible_class", [0, 1])
def test_class_of_negligible_weight_matches_scikit_learn(negligible_class):
    X, y = make_table(100, 2)
    models = [GradientBoostingClassifier(3), ensemble.GradientBoostingClassifier(n_estimators=3)]
    with pytest.warns(UserWarning, match="50 of the 100 rows"):
        assert_same_curves(models, X, y, np.where(y == negligible_class, 1e-18, 1), atol=1e-12)
    assert np.isfinite(models[0].decision_function(X)).all()


def test_extreme_outlier_affects_other_rows_no_more_than_in_scikit_learn():
    X, y = make_table(1000)
    X[0, 5], y[0] = 99, 1e10
    shared = {"n_estimators": 100, "learning_rate": 0.5}
    ours = GradientBoostingRegressor(max_bins=None, **shared).fit(X, y)
    reference = ensemble.GradientBoostingRegressor(**shared).fit(X, y)
    assert ours.score(X[1:], y[1:]) > max(0.9, reference.score(X[1:], y[1:]) - 0.005)


def test_one_positive_in_a_thousand_matches_hist_gradient_boosting():
    X, y = make_table(30_000, distinct=32)
    assert_same_curves(make_hist_pair(True, 30), X, y > np.quantile(y, 0.999))


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("max_bins", [255, None])
def test_predictions_do_not_depend_on_the_thread_count(class_count, max_bins):
    X, y = make_table(20_000, class_count, column_count=13, missing=0.05)
    X[:, 5] = np.random.default_rng(0).integers(0, 20, len(y))
    estimator = GradientBoostingClassifier if class_count else GradientBoostingRegressor
    options = {"max_depth": 7, "subsample": 0.9, "max_features": 0.7, "max_bins": max_bins}
    one, two = (
        estimator(3, n_jobs=n, categorical_features=[5], random_state=0, **options).fit(X, y)
        for n in (1, 2)
    )
    assert_array_equal(predict_outputs(one, X), predict_outputs(two, X))


@pytest.mark.parametrize("option", [{"subsample": 0.5}, {"max_features": 2}])
def test_subsampling_is_seeded_and_matches_scikit_learns_score(option):
    X, y = make_table(4000)
    first, again, other = (
        GradientBoostingRegressor(200, random_state=seed, **option).fit(X[:1000], y[:1000])
        for seed in (0, 0, 1)
    )
    assert_array_equal(first.predict(X), again.predict(X))
    assert not np.allclose(first.predict(X), other.predict(X))
    reference = ensemble.GradientBoostingRegressor(n_estimators=200, random_state=0, **option)
    peer_score = reference.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:])
    assert first.score(X[1000:], y[1000:]) > peer_score - 0.02


class SquaredLoss:
    def loss(self, y, raw):
        return 0.5 * (y - raw) ** 2

    def gradient(self, y, raw):
        return raw - y


class LogisticLoss:
    def loss(self, y, raw):
        return np.logaddexp(0, raw) - y * raw

    def gradient(self, y, raw):
        return 1 / (1 + np.exp(-raw)) - y

    def hessian(self, y, raw):
        return 0.25 / np.cosh(raw / 2) ** 2


@pytest.mark.parametrize("shift", [0, 1e6])
def test_custom_loss_matches_the_built_in_one(shift):
    X, y = make_table()
    pair = [GradientBoostingRegressor(20, loss=SquaredLoss()), GradientBoostingRegressor(20)]
    assert_same_curves(pair, X, y + shift)


def test_custom_loss_supports_binary_classification():
    X, y = make_table()
    pair = [GradientBoostingClassifier(20, loss=LogisticLoss()), GradientBoostingClassifier(20)]
    assert_same_curves(pair, X, y > 1, weight=np.linspace(1, 2, len(y)))


def test_losses_reject_invalid_targets_and_gradients():
    class NanGradientLoss(SquaredLoss):
        def gradient(self, y, raw):
            return np.nan * y

    X, y = make_table(50)
    with pytest.raises(ValueError, match="finite gradients"):
        GradientBoostingRegressor(loss=NanGradientLoss()).fit(X, y)
    with pytest.raises(ValueError, match="0 or more"):
        GradientBoostingRegressor(loss="poisson").fit(X, y)
    with pytest.raises(ValueError, match="3 classes"):
        GradientBoostingClassifier(loss="exponential").fit(*make_table(50, 3))


@pytest.mark.filterwarnings("error")
def test_separable_classes_stay_finite_without_l2():
    X = np.arange(30.0)[:, None]
    model = GradientBoostingClassifier(2000, learning_rate=1.0).fit(X, np.arange(30) // 10)
    assert_allclose(model.predict_proba(X), np.eye(3).repeat(10, axis=0), atol=1e-3)


def test_defaults_converge_on_100_classes():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 100
    X = rng.normal(size=(100, 20))[y] + rng.normal(size=(3000, 20))

    def compute_test_losses(**params):
        model = GradientBoostingClassifier(40, **params).fit(X[:2000], y[:2000])
        stages = model.staged_predict_proba(X[2000:], [10, 20, 40])
        return [log_loss(y[2000:], probabilities) for probabilities in stages]

    losses = compute_test_losses()
    assert np.log(100) > losses[0] > losses[1] > losses[2]
    assert compute_test_losses(max_step=None)[-1] > np.log(100)


@pytest.mark.parametrize("load", [load_iris, load_breast_cancer])
def test_max_step_leaves_regularized_fits_unchanged(load):
    X, y = load(return_X_y=True)
    model = GradientBoostingClassifier(learning_rate=1, l2_regularization=1)
    expected = model.fit(X, y).decision_function(X)
    assert_array_equal(model.set_params(max_step=None).fit(X, y).decision_function(X), expected)


@pytest.mark.parametrize("alpha", [0.1, 0.8, 0.9])
def test_quantile_loss_covers_the_fraction_alpha_of_new_rows(alpha):
    X, y = make_table(12_000)
    model = GradientBoostingRegressor(loss="quantile", alpha=alpha).fit(X[:6000], y[:6000])
    assert np.mean(y[6000:] <= model.predict(X[6000:])) == pytest.approx(alpha, abs=0.03)
