import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from algorithms import GradientBoostingRegressor
from algorithms.engine.binning import bin_matrix
from algorithms.engine.jit.threads import ThreadPool


def compute_bins(values, max_bins, weight=None):
    data = bin_matrix(np.array(values)[:, None], np.zeros(1, bool), max_bins, weight, ThreadPool())
    return (data.narrow_bins if len(data.narrow_bins) else data.wide_bins)[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=60), st.sampled_from([255, None]))
def test_each_distinct_value_gets_its_own_bin(values, max_bins):
    ranks = np.unique(values, return_inverse=True)[1] + 1
    assert_array_equal(compute_bins(values, max_bins), np.where(np.isnan(values), 0, ranks))


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.floats(), min_size=2, max_size=20, unique_by=lambda x: repr(x + 0.0)),
    st.sampled_from([255, None]),
)
def test_unlimited_depth_separates_all_distinct_values(values, max_bins):
    X, y = np.array(values)[:, None], np.arange(len(values)) ** 1.5
    tree = GradientBoostingRegressor(1, learning_rate=1, max_depth=None, max_bins=max_bins)
    assert_allclose(tree.fit(X, y).predict(X), y, atol=1e-9)


@pytest.mark.parametrize("max_bins", [2, 16, 255, 1000])
def test_bins_hold_equal_numbers_of_rows(max_bins):
    counts = np.bincount(compute_bins(np.random.default_rng(0).lognormal(size=10_000), max_bins))[
        1:
    ]
    assert len(counts) == max_bins
    assert np.ptp(counts) <= 1


def test_frequent_value_occupies_one_bin():
    values = np.r_[np.zeros(9000), np.linspace(-1, 1, 1000)]
    counts = np.sort(np.bincount(compute_bins(values, 11))[1:])
    assert_array_equal(counts, [100] * 10 + [9000])


def test_integer_weights_bin_like_repeated_rows():
    rng = np.random.default_rng(0)
    values, repeats = rng.normal(size=500), rng.integers(1, 5, 500)
    weighted = compute_bins(values, 16, repeats.astype(float))
    assert_array_equal(weighted.repeat(repeats), compute_bins(values.repeat(repeats), 16))
