from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from harness.config.schema import DataSpec
from harness.data.checks.missing_codes import find_target_codes
from tests.data.checks.issues import (
    apply_resolution,
    catch_issue,
    is_accepted,
    list_messages,
    load_checked,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=600)
LEVEL = 50 + 8 * X + RNG.normal(0, 3, 600)


def build_table(y, *codes, interval=12):
    y = np.array(y, dtype=float)
    for start, code in enumerate(codes):
        y[start::interval] = code
    return pd.DataFrame({"x": X, "y": y})


@pytest.mark.parametrize(
    ("y", "codes", "interval"),
    [
        (LEVEL, [-999], 12),
        (LEVEL, [-9999], 1000),
        (LEVEL, [-1], 12),
        (LEVEL, [-250], 6),
        (LEVEL, [417], 40),
        (LEVEL, [-1234.56789], 12),
        (LEVEL, [-200], 2),
        (np.exp(LEVEL / 9).round(), [-200], 6),  # a long tail, far wider than the distance
        (np.digitize(LEVEL, [40, 47, 53, 60]) + 1, [9], 12),
        (LEVEL, [-999, -998, 9999], 30),
        (LEVEL, [-99.9], 12),
        (LEVEL > 50, [-999], 5),
        (np.digitize(LEVEL, [40, 47, 53, 60]) + 1, [99], 12),
    ],
)
def test_a_code_in_the_target_is_an_issue(y, codes, interval):
    frame = build_table(y, *codes, interval=interval)
    missing, real = catch_issue(frame).resolutions
    assert (missing, real) == ({"data.missing": codes}, {"data.not_missing": codes})
    assert len(apply_resolution(frame, missing).y) == (~frame.y.isin(codes)).sum()
    assert len(apply_resolution(frame, real).y) == len(frame)


@pytest.mark.parametrize(
    "frame",
    [
        build_table(LEVEL, 0),
        build_table(np.exp(LEVEL / 9) + 5000, 0, interval=2),
        build_table(np.minimum(np.exp(LEVEL / 5), np.quantile(np.exp(LEVEL / 5), 0.99))),
        build_table(np.array([10, 20, 50, 200])[np.digitize(LEVEL, [45, 52, 58])]),
        build_table(np.digitize(LEVEL, [44, 56]) + 100 * (np.arange(600) % 2)),
        build_table(LEVEL, 5000, interval=1000),
        build_table(np.minimum(LEVEL * 18, 999).round()),
        build_table(np.exp(LEVEL / 9).round(), 999),
        build_table((LEVEL / 4).round() - 6),
        build_table(np.digitize(LEVEL, [45, 55]) - 1),
        build_table(np.where(LEVEL > 50, 1, -1)),
    ],
)
def test_no_false_positive(frame):
    assert is_accepted(frame)


def test_a_code_in_a_feature_is_only_reported():
    frame = build_table(LEVEL).assign(x=np.where(np.arange(600) % 9, X, -999))
    assert "-999 in 'x'" in list_messages(load_checked(frame), "check")[0]
    assert not list_messages(load_checked(frame, not_missing=["-999"]), "check")


def test_a_code_that_the_features_predict_is_still_an_issue():
    frame = build_table(LEVEL, -200)
    frame.loc[frame.y == -200, "x"] = -200
    assert catch_issue(frame).resolutions[0] == {"data.missing": [-200]}


def test_a_float32_code_is_printed_as_it_was_written():
    frame = build_table(LEVEL, -99.9).astype("float32")
    assert catch_issue(frame).resolutions[0] == {"data.missing": [-99.9]}


@pytest.mark.parametrize("seed", range(20))
def test_rounded_and_capped_heavy_tails_have_no_codes(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([100, 1000, 10_000]))
    for y in (rng.lognormal(2, 1.5, size), 5 * rng.pareto(1.5, size), rng.poisson(0.7, size)):
        for values in (y.round(), np.minimum(y, np.quantile(y, 0.97)), (y / 10).round() * 10):
            target = SimpleNamespace(y=values.astype(float), classes=())
            assert find_target_codes(target, DataSpec())[0] == []
