"""`features=basic`: the parts of dates and codes, and durations."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from harness.data.columns.compound_values import are_durations, find_part_pattern, parse_durations
from harness.errors import InputError
from tests.features.tables import fit_features, list_overrides, load_frame, transform_frame
from tests.sweeps import build_plan, run_fits_in_process

RNG = np.random.default_rng


def score_frame(frame, directory, column, *overrides):
    plan = build_plan(*list_overrides(frame, directory), "features=basic", *overrides)
    return run_fits_in_process(plan).cells[column].mean()


def test_date_parts_equal_those_of_pandas():
    times = pd.to_datetime(RNG(0).integers(-2 * 10**7, 4 * 10**7, 500) * 60, unit="s")
    frame = pd.DataFrame({"t": times, "y": RNG(1).normal(size=500)})
    dataset = load_frame(frame, "basic")
    actual = transform_frame(dataset, fit_features(dataset).features, frame).iloc[:, 1:]
    expected = [
        times.hour + times.minute / 60,
        times.day_of_week,
        times.day,
        times.month,
        times.day_of_year,
    ]
    np.testing.assert_allclose(actual, np.column_stack(expected), rtol=1e-6)


def test_hour_and_weekday_reach_the_noise_level(tmp_path):
    times = pd.date_range("2023-03-01", periods=2400, freq="h")
    y = (
        40 * np.sin(times.hour / 24 * 2 * np.pi)
        + 30 * (times.day_of_week > 4)
        + RNG(0).normal(0, 6, 2400)
    )
    frame = pd.DataFrame({"stamp": times, "y": y})
    assert score_frame(frame, tmp_path, "test_mse") < 42
    assert score_frame(frame, tmp_path, "test_mse", "features=none") > 500


def test_durations_reach_the_noise_level(tmp_path):
    minutes = RNG(0).integers(1, 600, 1200)
    took = [f"{n // 60}h {n % 60}m" if n >= 60 else f"{n}m" for n in minutes]
    frame = pd.DataFrame(
        {"took": took, "x": RNG(2).normal(size=1200), "y": minutes / 2 + RNG(1).normal(0, 10, 1200)}
    )
    assert score_frame(frame, tmp_path, "test_mse") < 125


@pytest.mark.parametrize("number_count", [200, 700])  # the second makes most codes unique
def test_code_parts_reach_the_best_accuracy(tmp_path, number_count):
    rng = RNG(0)
    deck, side = rng.choice(list("ABCDEFGHIJ"), 1500), rng.choice(["L", "R"], 1500)
    number = rng.integers(number_count, size=1500)
    is_late = (np.isin(deck, ["A", "D", "G"]) | (number > 0.7 * number_count)) ^ (
        rng.random(1500) < 0.2
    )
    frame = pd.DataFrame(
        {"bay": list(map("{}/{}/{}".format, deck, number, side, strict=True)), "y": is_late}
    )
    assert score_frame(frame, tmp_path, "test_accuracy") > 0.76


def test_an_unseen_code_has_parts():
    codes = [f"{letter}-{n}" for letter in "AB" for n in range(20)] * 3
    dataset = load_frame(pd.DataFrame({"bay": codes, "y": RNG(0).normal(size=120)}), "basic")
    new = pd.DataFrame({"bay": ["B-77", "Z-5", "other", None, "A-3"]})
    actual = transform_frame(dataset, fit_features(dataset).features, new).iloc[:, 1:]
    np.testing.assert_array_equal(actual, [[1, 77], [2, 5], [np.nan] * 2, [np.nan] * 2, [0, 3]])


def test_serial_numbers_are_still_dropped():
    frame = pd.DataFrame({"ticket": [f"{'AB'[n % 2]}-{n}" for n in range(200)]})
    frame[["x", "y"]] = RNG(0).normal(size=(200, 2))
    assert load_frame(frame, "basic").features == ("x",)


def test_codes_need_two_varying_parts():
    assert not find_part_pattern([f"store_{n}" for n in range(50)])
    assert find_part_pattern([f"{letter}{n}" for letter in "ABC" for n in range(20)])


@pytest.mark.parametrize(
    "token",
    [
        "2h 30m",
        "1 day, 2 hours",
        "PT1H5M3S",
        "P2DT3H",
        "3 days 04:05:06",
        "45 min",
        "1.5h",
        "-1 days +23:00:00",
    ],
)
def test_durations_equal_those_of_pandas(token):
    assert parse_durations(pa.array([token])) == [pd.Timedelta(token).total_seconds()]


@pytest.mark.parametrize(
    "tokens", [["5 days", "7 days", "1 day"], ["1s", "2d", "3h"], ["3 kg", "4 g"]]
)
def test_one_unit_or_labels_are_not_durations(tokens):
    assert not are_durations(pa.array(tokens))


def test_a_bare_number_among_new_durations_is_rejected():
    frame = pd.DataFrame({"took": [f"{n}h {n}m" for n in range(40)], "y": RNG(0).normal(size=40)})
    dataset = load_frame(frame, "basic")
    with pytest.raises(InputError, match="'90' is not a duration"):
        transform_frame(dataset, fit_features(dataset).features, pd.DataFrame({"took": [90]}))
