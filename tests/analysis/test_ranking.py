from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.ranking import compute_friedman_test, find_cliques, rank_algorithms
from tests.analysis.synthetic import build_dataset_record, build_synthetic_sweep, mark_failed


def build_sweep(dataset_count):
    tasks = ["classification", "regression"] * dataset_count
    datasets = {f"d{i}": build_dataset_record(tasks[i]) for i in range(dataset_count)}
    algorithms = {"fair": 0.2, "good": 0.0, "poor": 0.4}
    return build_synthetic_sweep(
        datasets=datasets, algorithms=algorithms, rates=(0.1,), sizes=(50,)
    )


@pytest.mark.parametrize("k", [3, 7, 10])
def test_friedman_and_nemenyi_agree_with_scipy(k):
    scores = np.random.default_rng(k).integers(0, 4, (12, k))
    result = compute_friedman_test(stats.rankdata(scores, axis=1))
    statistic, large_sample_p = stats.friedmanchisquare(*scores.T)
    assert result.statistic == pytest.approx(statistic)
    assert result.p_value == pytest.approx(large_sample_p, abs=0.05)
    q = stats.studentized_range.ppf(0.95, k, np.inf) / np.sqrt(2)
    assert result.critical_difference == pytest.approx(q * np.sqrt(k * (k + 1) / 72), rel=1e-4)


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (5, 0), (6, 0), (8, 2)])
def test_for_two_algorithms_friedman_is_the_exact_sign_test(wins, losses):
    ranks = np.array([[1, 2]] * wins + [[2, 1]] * losses + [[1.5, 1.5]])
    assert compute_friedman_test(ranks).p_value == pytest.approx(
        stats.binomtest(wins, wins + losses).pvalue
    )


@pytest.mark.parametrize(("n", "k"), [(5, 2), (8, 2), (5, 3)])
def test_friedman_controls_the_type_1_error(n, k):
    rng, p_values = np.random.default_rng(0), {}
    rejections = []
    for _ in range(300):
        ranks = stats.rankdata(rng.integers(0, 5, (n, k)), axis=1)
        # The p-value depends on these alone, so most permutation tests are cached.
        key = (*sorted(ranks.sum(axis=0)), *sorted(map(tuple, np.sort(ranks))))
        if key not in p_values:
            p_values[key] = compute_friedman_test(ranks).p_value
        rejections.append(p_values[key] < 0.05)
    assert np.mean(rejections) <= 0.05


def test_ranks_follow_each_metrics_direction_and_five_datasets_get_a_test():
    ranking = rank_algorithms(build_leaderboards(build_sweep(5)))
    assert list(ranking.mean_ranks.items()) == [("good", 1), ("fair", 2), ("poor", 3)]
    assert (ranking.wins["good", "fair"], ranking.wins["fair", "good"]) == (5, 0)
    assert ranking.friedman.p_value < 0.01
    assert rank_algorithms(build_leaderboards(build_sweep(4))).friedman is None


def test_ties_share_a_rank():
    results = build_sweep(5)
    results.cells[["test_accuracy", "test_mse"]] = 0.5
    ranking = rank_algorithms(build_leaderboards(results))
    assert set(ranking.mean_ranks.values()) == {2} and ranking.friedman.p_value == 1


def test_a_failure_ranks_last_and_an_absence_is_not_ranked():
    where = "dataset == 'd0' and algorithm == 'good'"
    assert (
        rank_algorithms(build_leaderboards(mark_failed(build_sweep(2), where))).mean_ranks["good"]
        == 2
    )
    absent = replace(build_sweep(2), cells=build_sweep(2).cells.query(f"not ({where})"))
    assert rank_algorithms(build_leaderboards(absent)).unranked == ["good"]


def test_cliques_are_maximal_ranges():
    assert find_cliques([1, 1.5, 2, 3, 5], 1.0) == [(1, 2), (2, 3)]
