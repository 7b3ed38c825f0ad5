"""Check the benchmark's statistics against scikit-learn, SciPy and worked examples."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

from harness.benchmark.statistics import MethodComparison, fit_elo


def build_errors(by_dataset):
    """Return errors.csv's rows from an array of shape (splits, methods) for each dataset."""
    rows = [
        (f"d{dataset}", 0, fold, f"a{method}", "tuned", error)
        for dataset, errors in enumerate(by_dataset)
        for (fold, method), error in np.ndenumerate(np.array(errors, float))
    ]
    columns = ["dataset", "repeat", "fold", "algorithm", "variant", "error"]
    return pd.DataFrame(rows, columns=columns)


def generate_errors(seed, dataset_count=9, method_count=5):
    """Return errors with ties, failures, and unequal scales and numbers of splits."""
    rng, by_dataset = np.random.default_rng(seed), []
    for _ in range(dataset_count):
        errors = rng.normal(
            5 + 0.3 * np.arange(method_count), size=(rng.integers(1, 7), method_count)
        )
        errors[rng.random(errors.shape) < 0.1] = np.nan
        by_dataset.append(errors.round(1) * 10.0 ** rng.integers(-3, 4))
    return by_dataset


def fit_logistic_elo(by_dataset):
    """Fit Bradley-Terry as a logistic regression with a row for each pair on each split."""
    identity, X, y, weights = np.eye(by_dataset[0].shape[1]), [], [], []
    for errors in by_dataset:
        for split in np.nan_to_num(errors, nan=np.inf):
            for i, j in permutations(range(len(split)), 2):
                X.append(identity[i] - identity[j])
                # A tie is a win in one order of the pair, and a loss in the other.
                y.append(split[i] <= split[j])
                weights.append(1 / len(errors))
    model = LogisticRegression(
        solver="newton-cholesky", fit_intercept=False, tol=1e-12, max_iter=1000
    )
    # Large weights make the default penalty negligible.
    logits = model.fit(X, y, sample_weight=1e8 * np.array(weights)).coef_[0]
    return 1000 + 400 * (logits - logits.mean()) / np.log(10)


@pytest.mark.parametrize("seed", range(4))
def test_elo_equals_an_independent_bradley_terry_fit(seed):
    by_dataset = generate_errors(seed)
    elo = MethodComparison(build_errors(by_dataset)).elo
    np.testing.assert_allclose(elo, fit_logistic_elo(by_dataset), atol=0.01)


def test_400_points_are_odds_of_ten_to_one():
    np.testing.assert_allclose(fit_elo(np.array([[0, 10.0], [1, 0]])), [1200, 800], atol=0.01)


def test_a_strict_order_gives_finite_ratings_in_that_order():
    ratings = MethodComparison(build_errors([[np.arange(1, 22)]])).build_ratings()
    assert np.isfinite(ratings["elo"]).all()
    assert (np.diff(ratings["elo"]) < -400).all()
    assert ratings["mean_rank"].tolist() == list(range(1, 22))


@pytest.mark.parametrize("seed", range(3))
def test_mean_ranks_equal_scipys(seed):
    by_dataset = generate_errors(seed)
    ranks = [stats.rankdata(np.nan_to_num(each, nan=np.inf), axis=1) for each in by_dataset]
    expected = np.mean([each.mean(axis=0) for each in ranks], axis=0)
    np.testing.assert_allclose(MethodComparison(build_errors(by_dataset)).mean_ranks, expected)


def test_the_interval_covers_the_true_rating_at_about_its_level():
    logits, rng = np.array([0.8, 0, -0.8]), np.random.default_rng(0)
    expected, covered = 1000 + 400 * logits / np.log(10), []
    for _ in range(40):
        # Gumbel noise gives Bradley-Terry odds. The copied splits must not narrow the interval.
        errors = 20 - rng.gumbel(logits, size=(30, 1, 3)).repeat(4, axis=1)
        ratings = MethodComparison(build_errors(errors)).build_ratings().sort_index()
        covered += list((ratings["elo_low"] < expected) & (expected < ratings["elo_high"]))
    assert 0.87 < np.mean(covered) < 1


def test_one_dataset_has_no_interval():
    ratings = MethodComparison(build_errors([[[1, 2], [2, 1]]])).build_ratings()
    assert ratings[["elo_low", "elo_high"]].isna().all(axis=None)


def test_improvability_of_a_worked_example():
    by_dataset = [[[1, 2, 4], [3, 6, 4]], [[0, 0, 5]], [[10, 8, np.nan]]]
    ratings = MethodComparison(build_errors(by_dataset)).build_ratings().sort_index()
    expected = np.mean([[0, 0.5, 0.5], [0, 0, 1], [0.2, 0, 1]], axis=0)
    np.testing.assert_allclose(ratings["improvability"], expected, atol=1e-6)


def test_a_failure_loses_its_split_and_ties_with_another_failure():
    comparison = MethodComparison(build_errors([[[np.nan, 9, np.nan], [1, 9, np.nan]]]))
    assert comparison.win_rates[0].tolist() == [0.5, 0.5, 0.75]


def test_wilcoxon_tests_are_exact_corrected_and_independent_of_units():
    rng = np.random.default_rng(0)
    errors = rng.uniform(1, 2, (10, 1, 3)) + np.array([0, 0.2, 2])
    pairs = MethodComparison(build_errors(errors)).build_pairs()
    scaled = errors * 10.0 ** rng.integers(-5, 5, (10, 1, 1))
    pd.testing.assert_frame_equal(pairs, MethodComparison(build_errors(scaled)).build_pairs())

    pairs = pairs.set_index(["algorithm", "other_algorithm"])
    assert pairs.loc[("a0", "a2"), ["win_rate", "p", "p_holm"]].tolist() == [1, 2 / 1024, 6 / 1024]
    expected = stats.wilcoxon(np.log(errors[:, 0, 0] / errors[:, 0, 1])).pvalue
    assert pairs.loc[("a1", "a0"), "p_holm"] == pytest.approx(expected)
