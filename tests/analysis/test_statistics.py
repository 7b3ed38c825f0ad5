import numpy as np
import pandas as pd
import pytest
from scipy import stats

from harness.analysis.statistics import (
    adjust_holm,
    compute_tail_margin,
    estimate_difference,
    estimate_next_period,
    estimate_score,
)
from harness.training.metrics import METRICS
from tests.analysis.synthetic import build_dataset_record

RECORD = build_dataset_record()
ACCURACY = METRICS["classification"]["accuracy"]
MSE = METRICS["regression"]["mse"]


def test_the_interval_is_students_t_with_the_nadeau_bengio_correction():
    folds = np.array([0.81, 0.85, 0.79, 0.84, 0.80])
    # With five folds, sqrt((1/5 + 1/4) / (1/5)) = 1.5.
    expected = stats.t.interval(0.95, 4, folds.mean(), 1.5 * stats.sem(folds))
    estimate = estimate_score(folds, RECORD, ACCURACY)
    assert (estimate.low, estimate.high) == pytest.approx(expected)


def test_the_paired_test_is_scipys_with_the_same_correction():
    first, second = np.random.default_rng(0).normal([[3], [4]], 1, (2, 5))
    difference = estimate_difference(first, second, RECORD, MSE)
    t = stats.ttest_rel(first, second).statistic / 1.5
    assert difference.mean == pytest.approx(second.mean() - first.mean())
    assert difference.p_value == pytest.approx(2 * stats.t.sf(abs(t), 4))


def test_intervals_stay_within_the_metrics_range():
    assert estimate_score(np.array([1, 1, 1, 1, 0.8]), RECORD, ACCURACY).high == 1
    assert estimate_score(np.array([0.1, 0.1, 0.1, 0.1, 9]), RECORD, MSE).low == 0


def test_equal_fold_accuracies_get_the_wilson_interval():
    for folds in np.ones(5), np.array([0.961, 0.959, 0.96, 0.96, 0.96]):
        wilson = stats.binomtest(round(200 * folds.sum()), 1000).proportion_ci(method="wilson")
        assert estimate_score(folds, RECORD, ACCURACY).low == pytest.approx(wilson.low)
    one_row_ahead = estimate_difference(np.full(5, 0.905), np.full(5, 0.9), RECORD, ACCURACY)
    assert one_row_ahead.p_value > 0.05
    assert estimate_difference(np.ones(5), np.full(5, 0.5), RECORD, ACCURACY).p_value < 0.001


def test_a_rounding_error_is_not_a_difference():
    folds = np.array([3000.1, 2900.2, 3100.3, 2800.4, 3300.5])
    difference = estimate_difference(folds, np.nextafter(folds, np.inf), RECORD, MSE)
    assert (difference.mean, difference.p_value) == (0, 1)


def test_the_interval_covers_the_true_loss_of_a_real_learner():
    """Least squares with p Gaussian features on n rows has an MSE of 1 + p / (n − p − 1)."""
    rng, n, p, covered = np.random.default_rng(0), 100, 20, []
    for _ in range(400):
        x, y, fold = rng.normal(size=(n, p)), rng.normal(size=n), np.arange(n) % 5
        losses = [
            np.mean((x[test] @ np.linalg.lstsq(x[~test], y[~test])[0] - y[test]) ** 2)
            for test in (fold == k for k in range(5))
        ]
        estimate = estimate_score(np.array(losses), RECORD, MSE)
        covered.append(estimate.low <= 1 + p / (0.8 * n - p - 1) <= estimate.high)
    assert 0.93 <= np.mean(covered) < 1


def test_holm_steps_down():
    assert adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert adjust_holm([np.nan, 0.01, 0.9]) == pytest.approx([np.nan, 0.03, 1], nan_ok=True)
    assert adjust_holm([]) == []


REGRESSION = build_dataset_record("regression")
SCORE_FUNCTIONS = {
    "mse": lambda y, predicted: np.mean((y - predicted) ** 2),
    "rmse": lambda y, predicted: np.mean((y - predicted) ** 2) ** 0.5,
    "mae": lambda y, predicted: np.mean(np.abs(y - predicted)),
    "r2": lambda y, predicted: 1 - np.mean((y - predicted) ** 2) / np.var(y),
}


def simulate_estimates(transform, metric_name, run_count=150, row_count=1000):
    """Cross-validate a model of bin means on y = transform(z), where z is standard normal.

    Yields the estimates without and with the tail margin, and the model's score on 200,000 rows.
    """
    rng, metric = np.random.default_rng(0), METRICS["regression"][metric_name]
    compute_score = SCORE_FUNCTIONS[metric_name]

    def draw_rows(z):
        x = (z + rng.normal(size=len(z))) / np.sqrt(2)
        return np.digitize(x, [-1, -0.5, 0, 0.5, 1]), transform(z)

    def fit_means(bins, y):
        return np.bincount(bins, y) / np.bincount(bins)

    # Quantiles represent the tail better than a random sample of the same size.
    new_bins, new_y = draw_rows(stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000))
    tests = [np.arange(row_count) % 5 == fold for fold in range(5)]
    for _ in range(run_count):
        (bins, y), predicted = draw_rows(rng.normal(size=row_count)), np.empty(row_count)
        for test in tests:
            predicted[test] = fit_means(bins[~test], y[~test])[bins[test]]
        folds = np.array([compute_score(y[test], predicted[test]) for test in tests])
        table = pd.DataFrame({"row": np.arange(row_count), "y": y, "prediction": predicted})
        margin = compute_tail_margin(table, REGRESSION, metric)
        yield (
            estimate_score(folds, REGRESSION, metric),
            estimate_score(folds, REGRESSION, metric, tail_margin=margin),
            compute_score(new_y, fit_means(bins, y)[new_bins]),
        )


@pytest.mark.parametrize(
    ("metric_name", "sigma"),
    [("mse", 1), ("mse", 1.5), ("mse", 2), ("rmse", 1.5), ("mae", 2), ("r2", 1.5)],
)
def test_intervals_cover_the_true_score_of_a_lognormal_target(metric_name, sigma):
    runs = list(simulate_estimates(lambda z: np.exp(sigma * z), metric_name))
    covers = [e.low <= true <= e.high for _, e, true in runs if np.isfinite(e.low)]
    assert np.mean(covers) >= 0.9
    assert len(covers) > len(runs) / 2
    assert all(estimate.caveat for _, estimate, _ in runs if np.isnan(estimate.low))


@pytest.mark.parametrize(
    "transform",
    [np.positive, stats.norm.cdf, np.round, lambda z: np.exp(0.3 * z), lambda z: 1.0 * (z > 1.5)],
    ids=["normal", "uniform", "discrete", "skewed", "two values"],
)
def test_intervals_of_ordinary_targets_are_barely_widened(transform):
    runs = list(simulate_estimates(transform, "mse", run_count=40))
    ratios = [(new.high - new.low) / (old.high - old.low) for old, new, _ in runs]
    assert np.median(ratios) < 1.1


def test_the_tail_margin_ignores_repeats_and_the_scale_of_weights():
    y = np.random.default_rng(0).lognormal(0, 1.5, 500)
    table = pd.DataFrame({"row": range(500), "y": y, "prediction": np.sqrt(y)})
    margin = compute_tail_margin(table, REGRESSION, MSE)
    repeated = pd.concat([table, table]).assign(weight=1e-3)
    assert 0 < margin == pytest.approx(compute_tail_margin(repeated, REGRESSION, MSE))


@pytest.mark.parametrize("trend", [0, -0.5])
@pytest.mark.parametrize("accumulate", [np.positive, np.cumsum], ids=["independent", "random walk"])
def test_the_latest_periods_interval_covers_the_next_period(trend, accumulate):
    rng, covers = np.random.default_rng(0), []
    for _ in range(500):
        losses = np.exp(accumulate(rng.normal(0, 0.3, 6)) + trend * np.arange(6))
        estimate = estimate_next_period(losses[:5], MSE)
        covers.append(0 < estimate.low <= losses[5] <= estimate.high)
    assert np.mean(covers) >= 0.9
