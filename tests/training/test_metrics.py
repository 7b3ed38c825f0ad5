"""Every metric against scikit-learn's, with weights and without."""

import numpy as np
import pytest
from sklearn import metrics

from harness.training.metrics import METRICS, Scoring
from harness.training.scoring import WeightedTargets, score_stages

RANDOM = np.random.default_rng(0)
N = 200
WEIGHTS = {"none": None, "some": RANDOM.integers(0, 4, N).astype(float)}
P = RANDOM.dirichlet([1, 1], N).round(1)
Y = (RANDOM.random(N) < P[:, 1]).astype(int)
COUNTS, PREDICTIONS = RANDOM.poisson(3, N).astype(float), RANDOM.gamma(3, size=N)
PEERS = {
    "accuracy": lambda **w: metrics.accuracy_score(Y, P.argmax(1), **w),
    "balanced_accuracy": lambda **w: metrics.balanced_accuracy_score(Y, P.argmax(1), **w),
    "roc_auc": lambda **w: metrics.roc_auc_score(Y, P[:, 1], **w),
    "log_loss": lambda **w: metrics.log_loss(Y, P, **w),
    "average_precision": lambda **w: metrics.average_precision_score(Y, P[:, 0], pos_label=0, **w),
    "f1": lambda **w: metrics.f1_score(Y, P.argmax(1), pos_label=0, **w),
    "mse": lambda **w: metrics.mean_squared_error(COUNTS, PREDICTIONS, **w),
    "rmse": lambda **w: metrics.root_mean_squared_error(COUNTS, PREDICTIONS, **w),
    "mae": lambda **w: metrics.mean_absolute_error(COUNTS, PREDICTIONS, **w),
    "r2": lambda **w: metrics.r2_score(COUNTS, PREDICTIONS, **w),
    "rmsle": lambda **w: metrics.root_mean_squared_log_error(COUNTS, PREDICTIONS, **w),
    "poisson_deviance": lambda **w: metrics.mean_poisson_deviance(COUNTS, PREDICTIONS, **w),
    "pinball": lambda **w: metrics.mean_pinball_loss(COUNTS, PREDICTIONS, alpha=0.8, **w),
}


def compute_score(scoring, y, prediction, weight=None):
    return score_stages(scoring, WeightedTargets(y, weight), prediction[None])[scoring.name][0]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("name", PEERS)
def test_a_metric_equals_scikit_learns(name, weights):
    task, rows = (
        ("regression", (COUNTS, PREDICTIONS))
        if name in METRICS["regression"]
        else ("classification", (Y, P))
    )
    ours = compute_score(Scoring(task, name, positive=0, level=0.8), *rows, WEIGHTS[weights])
    assert ours == pytest.approx(PEERS[name](sample_weight=WEIGHTS[weights]))


def test_lift_is_the_top_tenths_share_of_positives_over_everyones():
    lift, p = Scoring("classification", "lift", positive=1, level=0.1), RANDOM.dirichlet([1, 1], N)
    assert compute_score(lift, Y, p) == pytest.approx(
        Y[np.argsort(-p[:, 1])[:20]].mean() / Y.mean()
    )
    assert compute_score(lift, np.sort(Y), np.full((N, 2), 0.5)) == pytest.approx(
        1
    )  # ties favour no one
    copies = np.repeat(np.arange(N), WEIGHTS["some"].astype(int))
    assert compute_score(lift, Y, p, WEIGHTS["some"]) == pytest.approx(
        compute_score(lift, Y[copies], p[copies])
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("matthews_corrcoef", metrics.matthews_corrcoef(Y, P.argmax(1))),
        ("roc_auc_score", metrics.roc_auc_score(Y, P[:, 1])),
    ],
)
def test_a_users_function_gets_classes_or_probabilities_as_it_asks(function, expected):
    own = Scoring("classification", "custom", positive=1, path=f"sklearn.metrics.{function}")
    assert compute_score(own, Y, P) == pytest.approx(expected)
