import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from harness.training import scoring
from harness.training.metrics import Scoring
from harness.training.scoring import WeightedTargets, compute_baseline_scores


def score_stages(task, y, stages):
    return scoring.score_stages(Scoring(task), WeightedTargets(y), stages)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("n_classes", [2, 4])
def test_classification_scores_equal_scikit_learns(seed, n_classes):
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(50) % n_classes)
    counts = random.integers(0, 4, (3, 50, n_classes)) + np.eye(n_classes)[0]  # ties and zeros
    stages = counts / counts.sum(axis=2, keepdims=True)
    ours = score_stages("classification", y, stages)
    for stage, p in enumerate(stages):
        ranked = p[:, 1] if n_classes == 2 else p
        assert {name: values[stage] for name, values in ours.items()} == pytest.approx(
            {
                "accuracy": metrics.accuracy_score(y, p.argmax(axis=1)),
                "balanced_accuracy": metrics.balanced_accuracy_score(y, p.argmax(axis=1)),
                "roc_auc": metrics.roc_auc_score(y, ranked, multi_class="ovr"),
                "log_loss": metrics.log_loss(y, p),
                "mse": metrics.brier_score_loss(y, ranked),
            }
        )


def test_regression_scores_equal_scikit_learns():
    y, prediction = np.random.default_rng(0).normal(size=(2, 40))
    ours = score_stages("regression", y, prediction[None])
    assert {name: values[0] for name, values in ours.items()} == pytest.approx(
        {
            "mse": metrics.mean_squared_error(y, prediction),
            "rmse": metrics.root_mean_squared_error(y, prediction),
            "mae": metrics.mean_absolute_error(y, prediction),
            "r2": metrics.r2_score(y, prediction),
        }
    )


def test_undefined_scores_are_nan_and_never_zero():
    one_class = score_stages("classification", np.zeros(3, int), np.full((1, 3, 2), 0.5))
    assert np.isnan(one_class["roc_auc"][0])
    assert one_class["accuracy"][0] == 1
    assert np.isnan(score_stages("regression", np.full(3, 0.1), np.zeros((1, 3)))["r2"][0])
    diverged = score_stages("classification", np.arange(2), np.full((1, 2, 2), np.nan))
    assert np.isnan(list(diverged.values())).all()


def test_baseline_is_the_dummy_classifier():
    y_train, y_test = np.array([0, 1, 1, 1, 2]), np.array([0, 1, 2, 1])
    dummy = DummyClassifier().fit(y_train[:, None], y_train)
    baseline = compute_baseline_scores(
        Scoring("classification"), WeightedTargets(y_train), WeightedTargets(y_test), 3
    )
    assert baseline["accuracy"] == dummy.score(y_test[:, None], y_test)
    expected = metrics.log_loss(y_test, dummy.predict_proba(y_test[:, None]))
    assert baseline["log_loss"] == pytest.approx(expected)
