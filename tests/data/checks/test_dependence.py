import numpy as np
import pandas as pd
import pytest

from tests.data.checks.issues import (
    apply_resolution,
    catch_issue,
    is_accepted,
    list_messages,
    load_checked,
)
from tests.data.tables import load_table

SEEDS = range(3)
INDEPENDENT = {"cv.independent": True}


def build_series(seed, n=700):
    rng = np.random.default_rng(seed)
    level = rng.normal(size=n).cumsum() + rng.normal(size=n)
    when = pd.date_range("2021-03-01", periods=n)
    return pd.DataFrame({"when": when, "x": rng.normal(size=n), "y": level})


def build_visits(seed, count=120, visits=6):
    """Return visits of subjects whose body measurements are unrelated to their mean target."""
    rng = np.random.default_rng(seed)
    who, n = np.repeat(np.arange(count), visits), count * visits
    return pd.DataFrame(
        {
            "who": [f"K{number:05}" for number in who],
            "height": rng.normal(170, 9, count).round(1)[who],
            "weight": rng.normal(70, 9, count)[who] + rng.normal(0, 0.3, n),
            "pulse": rng.normal(70, 9, n),
            "y": rng.normal(size=count)[who] + rng.normal(0, 0.4, n),
        }
    )


TIME_SERIES = {
    "dates": lambda t: t,
    "latest first": lambda t: t[::-1],
    "in no order": lambda t: t.sample(frac=1, random_state=0),
    "classes": lambda t: t.assign(y=t.y > t.y.rolling(200, 1, center=True).median()),
    "a trend": lambda t: t.assign(
        y=t.x + t.index / 50 + np.random.default_rng(9).normal(size=len(t))
    ),
    "seconds since 1970": lambda t: t.assign(
        when=1.6e9 + np.random.default_rng(0).exponential(900, len(t)).cumsum().round()
    ),
    "a counter with three rows a step": lambda t: t.assign(when=np.arange(len(t)) // 3),
    "quarters": lambda t: t.assign(when=[f"{2000 + i // 60}Q{i // 15 % 4 + 1}" for i in t.index]),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", TIME_SERIES)
def test_a_time_series_is_an_issue(case, seed):
    error = catch_issue(TIME_SERIES[case](build_series(seed)))
    assert error.resolutions == [{"cv.time": "when"}, INDEPENDENT]
    assert "forward in time, and" in str(error)


def test_a_dropped_date_is_an_issue_if_other_features_encode_the_time():
    frame = build_series(0).assign(
        stock=build_series(1).y.rolling(30, 1).mean(), age=np.arange(700) / 365
    )
    assert catch_issue(frame, drop=["when"]).resolutions[0] == {"cv.time": "when"}


def test_a_coarse_time_column_selects_row_order():
    frame = build_series(0).assign(when=2020 + np.arange(700) // 175, day=np.arange(700) % 175)
    resolutions = catch_issue(frame, {"repeats": 2}).resolutions
    assert resolutions[0] == {"cv.time": "row_order", "cv.repeats": 1}


def test_splits_by_row_order_train_on_earlier_rows():
    for split in load_table(build_series(0).drop(columns="when"), {"time": "row_order"}).splits:
        assert split.train.max() < split.valid.min() and split.valid.max() < split.test.min()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_false_time_dependence(seed):
    table, rng = build_series(seed), np.random.default_rng(seed)
    make_noise_frame, age = rng.normal(size=700), rng.integers(18, 80, 700)
    born = pd.Timestamp("2020-01-01") - pd.to_timedelta(age * 365 + table.index % 365, "D")
    by_age = table.assign(when=age, y=age / 8 + make_noise_frame)
    assert is_accepted(table.drop(columns="when"))  # the order of the rows alone
    assert is_accepted(table.assign(y=table.x + make_noise_frame))  # dates that do not matter
    assert is_accepted(
        table.assign(when=table.index % 24, y=table.index % 24 / 3 + make_noise_frame)
    )
    assert is_accepted(by_age.assign(when=born))
    assert is_accepted(by_age.sort_values("when"))
    assert is_accepted(by_age.assign(when=2024 - age))
    assert is_accepted(
        table.assign(when=table.x, y=table.x**2 + make_noise_frame / 3).sort_values("x")
    )


GROUPED_TABLES = {
    "text": lambda t: t,
    "numbers, shuffled": lambda t: t.assign(who=t.index // 6).sample(frac=1, random_state=0),
    "numbers, in order": lambda t: t.assign(who=t.index // 6),
    "one label each": lambda t: t.assign(y=t.groupby("who").y.transform("first") > 0),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", GROUPED_TABLES)
def test_repeated_subjects_are_an_issue(case, seed):
    frame = GROUPED_TABLES[case](build_visits(seed))
    assert catch_issue(frame).resolutions == [{"cv.group": "who"}, INDEPENDENT]
    assert catch_issue(frame, drop=["who"]).resolutions[0] == {"cv.group": "who"}


def test_a_column_named_as_an_identifier_is_a_group_if_it_shares_only_the_label():
    visits = build_visits(0)
    labels = visits.groupby("who").y.transform("first") > 0
    frame = pd.DataFrame({"patient_id": visits.who, "pulse": visits.pulse, "y": labels})
    assert catch_issue(frame).resolutions == [{"cv.group": "patient_id"}, INDEPENDENT]


@pytest.mark.parametrize(("count", "visits"), [(24, 75), (400, 2), (20_000, 4)])
def test_groups_of_any_size_are_found(count, visits):
    assert catch_issue(build_visits(0, count, visits)).resolutions[0] == {"cv.group": "who"}


def test_groups_without_an_identifier_are_found_by_a_measurement():
    assert catch_issue(build_visits(0).drop(columns="who")).resolutions[0] == {"cv.group": "height"}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_false_group_dependence(seed):
    table = build_visits(seed, 100, 30)
    shops = table[["who", "pulse", "y"]]
    assert is_accepted(shops)
    assert is_accepted(shops.assign(y=shops.y > 0))
    assert is_accepted(shops.assign(number=shops.index // 30, town=shops.index // 30 % 4))
    assert is_accepted(table.assign(y=table.y.sample(frac=1, random_state=0).to_numpy()))
    assert is_accepted(table.assign(y=table.height + table.pulse / 3 + 5 * np.sin(table.index)))


def build_shops(shop_count, row_count=3000):
    """Return sales whose level depends on the shop, with the identifier as the last feature."""
    rng = np.random.default_rng(0)
    shop = rng.integers(0, shop_count, row_count)
    return pd.DataFrame(
        {
            "opened": rng.integers(1950, 2020, shop_count)[shop],
            "area": rng.integers(100, 900, shop_count)[shop],
            "price": rng.normal(size=row_count),
            "shop": [f"S{number}" for number in shop],
            "y": rng.normal(size=shop_count)[shop] + rng.normal(0, 0.3, row_count),
        }
    )


@pytest.mark.parametrize("shop_count", [8, 10, 15])
def test_a_column_with_few_levels_is_a_category(shop_count):
    assert is_accepted(build_shops(shop_count))


def test_few_groups_are_an_issue_if_each_has_one_label():
    frame = build_visits(0, 12, 150).assign(y=lambda t: t.index // 150 % 2)
    assert catch_issue(frame).resolutions[0] == {"cv.group": "who"}


@pytest.mark.parametrize("shop_count", [25, 60])
@pytest.mark.parametrize("is_numeric", [False, True])
def test_the_identifier_is_named_and_not_its_attributes(shop_count, is_numeric):
    frame = build_shops(shop_count)
    if is_numeric:
        frame["shop"] = frame.shop.str[1:].astype(int)
    for drop in ([], ["shop"]):
        assert catch_issue(frame, drop=drop).resolutions[0] == {"cv.group": "shop"}


def test_groups_are_no_issue_if_the_whole_table_generalizes_to_new_ones():
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(1500, 4)), 30, axis=0)
    frame = pd.DataFrame(X).add_prefix("x").assign(make_noise_frame=rng.normal(size=len(X)))
    assert is_accepted(frame.assign(y=X.sum(axis=1) + rng.normal(0, 0.5, len(X))))


def build_panel():
    frame = build_visits(0, 30, 60)
    frame["when"] = np.tile(pd.date_range("2022-01-01", periods=60), 30)
    return frame.assign(y=frame.y + frame.index % 60 / 15)


def test_a_panel_offers_new_groups_later_times_and_both():
    assert catch_issue(build_panel()).resolutions == [
        {"cv.group": "who", "cv.time": "when"},
        {"cv.group": "who", **INDEPENDENT},
        {"cv.time": "when", **INDEPENDENT},
        INDEPENDENT,
    ]


@pytest.mark.parametrize(
    ("cv", "override"), [({"time": "when"}, "cv.group=who"), ({"group": "who"}, "cv.time=when")]
)
def test_a_panel_with_one_split_key_loads_and_names_the_other(cv, override):
    [warning] = list_messages(load_checked(build_panel(), cv), "warning")
    assert override in warning


def test_all_issues_are_in_one_error_and_the_overrides_are_recorded():
    frame = build_series(0)
    frame["twice"] = 2 * frame.y
    frame.loc[::25, "y"] = -9999
    conservative, *_, permissive = (error := catch_issue(frame)).resolutions
    assert conservative == {"data.missing": [-9999], "data.drop": ["twice"], "cv.time": "when"}
    assert permissive == {"data.not_missing": [-9999], "data.keep": ["twice"], **INDEPENDENT}
    assert str(error).count("A probe model scores") == 3
    for resolution, expected in (
        (conservative, "follow 'when'"),
        (permissive, "shuffled as independent"),
    ):
        decisions = " ".join(list_messages(apply_resolution(frame, resolution), "user_decision"))
        assert all(word in decisions for word in (expected, "'twice'", "-9999"))
