"""Whether a column is read as numbers, dates or categories."""

import numpy as np
import pandas as pd
import pytest

from tests.data.tables import (
    get_feature,
    get_load_error,
    join_messages,
    load_table,
    make_noise_frame,
    parse_suggested_override,
    read_new_matrix,
)


def make_frame(*cells):
    return make_noise_frame(60, x=np.resize(np.array(cells, object), 60))


def parse_cells(*cells, **keys):
    dataset = load_table(make_frame(*cells), **keys)
    assert dataset.categorical == ()
    return get_feature(dataset, "x")[: len(cells)].tolist()


@pytest.mark.parametrize(
    "expected",
    [
        {"1,234.5": 1234.5, "-7": -7, "+2e3": 2000, ".5": 0.5, "12,34,567": 1234567},
        {"1.234,5": 1234.5, "1 000": 1000, "−0,25": -0.25},
        {"$1,200.50": 1200.5, "-$3": -3, "$-4": -4, "($5.00)": -5, "6.5-": -6.5},
        {"12,5 €": 12.5, "€3": 3, "4": 4},
        {"R$ 3,25": 3.25, "R$4": 4},
        {"12.3%": 0.123, "-7 %": -0.07},
        {"１２.５": 12.5, " 3 ": 3, "inf": np.inf, "-Infinity": -np.inf},
        {"TRUE": 1, "false": 0},
        {"987": 987, "1,230": 1230},
        {f"{size}.5 m2": size + 0.5 for size in range(20)},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_formatted_numbers_are_parsed(expected):
    assert parse_cells(*expected) == list(expected.values())


def test_ambiguous_mark_is_resolved_by_other_columns_or_override():
    assert "data.decimal=comma" in get_load_error(make_frame("1,234", "5,678"))
    assert parse_cells("1,234", "5,678", decimal="comma") == [1.234, 5.678]
    assert parse_cells("1,234", "5,678", decimal="point") == [1234, 5678]
    dataset = load_table(make_frame("1.234", "987").assign(other="0,5"))
    assert get_feature(dataset, "x")[0] == 1234
    assert "separating thousands" in join_messages(dataset)


def test_plain_number_among_k_suffixes_raises():
    thousands = [f"{size}.5k" for size in range(20)]
    message = get_load_error(make_frame(*thousands, "950"))
    assert "row 21, column 'x' has '950'" in message
    assert parse_suggested_override(message, "data.drop") == ["x"]
    assert parse_cells("0", *thousands)[:2] == [0, 0.5]
    assert parse_cells("950", *(f"{size}.5kg" for size in range(20)))[:2] == [950, 0.5]


def test_mixed_currencies_raise():
    message = get_load_error(make_frame("3", "$12", "¥700"))
    assert "row 3, column 'x' has '¥700'" in message
    assert parse_cells(
        "3", "$12", "¥700", numbers=parse_suggested_override(message, "data.numbers")
    ) == [3, 12, 700]


def test_time_without_hours_raises():
    assert "has '59:30' among times with seconds" in get_load_error(make_frame("1:02:03", "59:30"))
    assert parse_cells("6:00:00", "12:00", "24:00") == [0.25, 0.5, 1]
    assert parse_cells("12:00", "36:00") == [0.5, 1.5]


def test_mixed_decimal_marks_raise():
    assert "'2,5' among its numbers" in get_load_error(make_frame("1.5", "3.5", "2,5"))


@pytest.mark.parametrize("invalid", [1, 40])
def test_text_among_numbers_raises_and_each_override_works(invalid):
    frame = make_noise_frame(100, x=[str(row / 4) for row in range(100)])
    frame.loc[50 : 49 + invalid, "x"] = "it's <5"
    message = get_load_error(frame)
    assert "row 51, column 'x'" in message
    for keys in (
        {"missing": parse_suggested_override(message, "data.missing")},
        {"numbers": ["x"]},
    ):
        assert np.isnan(get_feature(load_table(frame, **keys), "x")).sum() == invalid
    assert load_table(
        frame, categories=parse_suggested_override(message, "data.categories")
    ).categorical == (2,)


def test_many_invalid_tokens_suggest_data_numbers():
    frame = make_noise_frame(
        x=[f"ca. {row}" if row % 10 == 0 else str(row / 4) for row in range(200)]
    )
    declared = parse_suggested_override(get_load_error(frame), "data.numbers")
    assert np.isnan(get_feature(load_table(frame, numbers=declared), "x")).sum() == 20


def test_partly_numeric_labels_are_categories_and_reported():
    dataset = load_table(make_frame("0", "1", "2", "many"))
    assert dataset.categorical == (2,)
    assert "text among numbers: 'x'" in join_messages(dataset)


def test_missing_tokens():
    assert np.isnan(parse_cells("1.5", "2", "None", "-", "n/a", "?", " ")[2:]).all()
    assert np.isnan(parse_cells(1.5, -999, missing=[-999])[1])
    narrow = make_frame(1.5, -99.9).astype({"x": "float32"})
    assert np.isnan(get_feature(load_table(narrow, missing=[-99.9]), "x")[:2]).tolist() == [
        False,
        True,
    ]
    garages = make_frame("None", "Attached", "NA")
    assert np.isnan(get_feature(load_table(garages), "x")[:3]).tolist() == [False, False, True]
    assert not np.isnan(get_feature(load_table(garages, not_missing=["NA"]), "x")).any()


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%Y/%m/%d %H:%M",
        "%d-%b-%y %H:%M",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y %H:%M",
    ],
)
def test_dates_become_days_since_1970(pattern):
    timestamps = pd.to_datetime(["2024-01-31 00:05", "1999-02-03 12:30", "2024-12-01 23:59"])
    expected = (timestamps - pd.Timestamp(0)) / pd.Timedelta(days=1)
    assert parse_cells(*timestamps.strftime(pattern)) == expected.tolist()


@pytest.mark.parametrize("pattern", ["%m/%d/%y", "%d.%m.%y %H:%M", "%d-%b-%y", "%d%b%y"])
@pytest.mark.parametrize(
    ("first", "step"), [("1931-01-15", "450D"), ("1955-01-15", "180D"), ("1970-01-15", "340D")]
)
def test_two_digit_years_keep_their_order(pattern, first, step):
    days = pd.date_range(first, periods=60, freq=step)
    frame = make_frame(*days.strftime(pattern))
    dataset = load_table(frame)
    assert dataset.fingerprint == load_table(make_noise_frame(60, x=days)).fingerprint
    np.testing.assert_array_equal(read_new_matrix(dataset, frame[:1]), dataset.X[:1])


def test_placeholder_of_1970_does_not_shift_the_century():
    assert parse_cells("1/1/70", "1/13/24") == [0, 19735]


def test_two_digit_years_that_span_a_century_raise():
    dates = pd.date_range("1900-01-01", periods=120, freq="YE").strftime("%d/%m/%y")
    assert "span a century" in get_load_error(make_noise_frame(120, x=dates))


def test_leading_two_digit_year_is_not_parsed_as_the_day():
    dates = pd.date_range("2023-01-01", periods=60, freq="9D").strftime("%y-%m-%d")
    assert "the year seems to come first" in get_load_error(make_frame(*dates))
    assert (
        parse_cells(*(f"31/12/{year:02}" for year in range(1, 31)), date_order="day_first")[0]
        == 11687
    )


def test_time_zones_and_times_of_day():
    assert parse_cells("1970-01-02 05:30+05:30", "1970-01-01T20:30:00-0330") == [1, 1]
    assert parse_cells("06:00", "18:00:00") == [0.25, 0.75]


def test_ambiguous_dates_require_date_order():
    assert "data.date_order=day_first" in get_load_error(make_frame("01/02/1970", "01/03/1970"))
    assert parse_cells("01/02/1970", "01/03/1970", date_order="day_first") == [31, 59]
    assert parse_cells("01/02/1970", "01/03/1970", date_order="month_first") == [1, 2]


def test_invalid_date_is_reported():
    frame = make_frame("2024-01-31", "2024-02-01")
    frame.loc[9, "x"] = "2024-02-31"
    assert "row 10, column 'x' has '2024-02-31' among its dates" in get_load_error(frame)


@pytest.mark.parametrize(
    "labels",
    [("1.2.10", "1.3.11"), ("18-25", "26-35"), ("May", "June"), ("a", "A"), ("AA", "Aa", "aa")],
)
def test_labels_that_stay_distinct_categories(labels):
    dataset = load_table(make_frame(*labels))
    assert dataset.categorical == (2,)
    assert len(set(get_feature(dataset, "x"))) == len(labels)


def test_spellings_are_merged_unless_declared_categorical():
    frame = make_frame("male", "male", "Male", "MALE.", "caf\u00e9", "cafe\u0301")
    assert len(set(get_feature(load_table(frame), "x"))) == 2
    assert len(set(get_feature(load_table(frame, categories=["x"]), "x"))) == 4


def test_numbers_can_be_declared_categories():
    frame = make_frame(10, 20, 30).astype({"x": int})
    assert load_table(frame, categories=["x"]).categorical == (2,)
    assert load_table(frame.astype({"x": "category"})).categorical == (2,)
    assert load_table(frame.astype({"x": "category"}), numbers=["x"]).categorical == ()
