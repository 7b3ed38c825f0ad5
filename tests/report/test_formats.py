from math import inf, nan

import pytest

from harness.analysis.statistics import Estimate
from harness.formatting import format_list
from harness.report.formats import ScoreFormat, format_byte_size, format_duration
from harness.training.metrics import METRICS


@pytest.mark.parametrize(
    ("typical", "value", "text"),
    [
        (3312.7, 3312.7, "3,313"),
        (3312.7, -0.2, "0"),
        (3312.7, 2.5e30, "2.5e30"),
        (0.0123, 0.04567, "0.0457"),
        (2e-9, 1.23456e-9, "1.235e−9"),
        (4e10, 4.12345e10, "4.123e10"),
        (0.5, inf, "∞"),
        (nan, nan, "–"),
    ],
)
def test_score_format_follows_the_target_scale(typical, value, text):
    assert ScoreFormat.from_typical_score(typical, METRICS["regression"]["mse"])(value) == text


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(6.4e8, 4.925e6, 1.28e9), "6.4e8 (4.925e6 to 1.28e9)"),
        (Estimate(5e6, 4.925e6, 1.28e9), "5e6 (4.925e6 to 1.28e9)"),
        (Estimate(5e6, 0, 1.28e7), "5,000,000 (0 to 12,800,000)"),
        (Estimate(5e7, 0, 1e8), "5e7 (0 to 1e8)"),
    ],
)
def test_an_estimate_uses_one_notation(estimate, text):
    score_format = ScoreFormat.from_typical_score(estimate.mean, METRICS["regression"]["mse"])
    assert score_format.format_estimate(estimate) == text


def test_units_are_chosen_after_rounding():
    assert format_duration(0.9996).split() == ["1", "s"]
    assert format_duration(0.01234).split() == ["12", "ms"]
    assert format_byte_size(999_999).split() == ["1", "MB"]


def test_format_list():
    assert [format_list("abc"[:n]) for n in range(4)] == ["", "a", "a and b", "a, b and c"]
    assert format_list("abcde", 2) == "a, b and 3 more"
