import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from algorithms.engine.quantiles import RunningMedian, compute_group_quantiles


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.integers(1, 300), st.sampled_from([0.125, 0.5, 0.875]))
def test_group_quantiles_match_numpy(seed, row_count, quantile):
    rng = np.random.default_rng(seed)
    values, weight = rng.normal(size=row_count).round(1), rng.integers(1, 4, row_count) * 1.0
    groups = rng.integers(0, 4, row_count, np.uint32)
    actual = compute_group_quantiles(values, weight, groups, 4, quantile)
    for group in set(groups):
        rows = groups == group
        expected = np.quantile(values[rows], quantile, weights=weight[rows], method="inverted_cdf")
        assert actual[group] == expected


def test_running_medians_match_numpy():
    rng = np.random.default_rng(0)
    values, weight = rng.normal(size=900).round(2), rng.uniform(0.1, 2, 50)
    nodes, tree_counts = rng.integers(0, 900, (50, 40)), np.array([1, 2, 2, 17, 50])
    running_median = RunningMedian(values, weight)
    expected = [
        np.quantile(values[nodes[:n]], 0.5, 0, weights=weight[:n], method="inverted_cdf")
        for n in tree_counts
    ]
    assert_array_equal(
        running_median.compute_medians(running_median.node_ranks[nodes, 0], tree_counts), expected
    )
