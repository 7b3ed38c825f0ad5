"""Dates without separators or days, and those of a declared pattern."""

import numpy as np
import pandas as pd
import pytest

from harness.config.schema import DataSpec
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.roles import read_times
from harness.data.readers.source import read_table
from harness.errors import AmbiguousInputError, InputError
from tests.data.tables import (
    get_feature,
    get_load_error,
    load_table,
    make_noise_frame,
    parse_suggested_override,
    read_new_matrix,
)

DAYS = pd.date_range("2022-11-01", periods=100, freq="5D")


def to_days_since_1970(timestamps):
    return ((timestamps - pd.Timestamp(0)) / pd.Timedelta(days=1)).tolist()


@pytest.fixture
def parse_times(write):
    def parse_times(cells, **keys):
        spec = DataSpec(
            path=str(write(make_noise_frame(len(cells), t=cells).to_csv(index=False))), **keys
        )
        return read_times(ColumnInterpreter(read_table(spec, None, None), spec), 3).tolist()

    return parse_times


@pytest.mark.parametrize("pattern", ["%d%m%Y", "%m%d%Y", "%Y%m%d", "%m%d%y", "%d%m%Y%H%M%S"])
def test_compact_dates_are_chronological(pattern, parse_times):
    assert parse_times(DAYS.strftime(pattern)) == to_days_since_1970(DAYS)
    assert parse_times(DAYS.strftime(pattern).astype(int)) == to_days_since_1970(DAYS)


@pytest.mark.parametrize(
    ("pattern", "order"),
    [("%d%m%Y", "day_first"), ("%m%d%Y", "month_first"), ("%y%m%d", "year_first")],
)
def test_ambiguous_compact_dates_require_date_order(pattern, order, parse_times):
    days = DAYS[DAYS.day <= 12]
    with pytest.raises(AmbiguousInputError) as caught:
        parse_times(days.strftime(pattern))
    assert {"data.date_order": order} in caught.value.resolutions
    assert parse_times(days.strftime(pattern), date_order=order) == to_days_since_1970(days)


def test_invalid_compact_date_raises(parse_times):
    with pytest.raises(InputError, match="line 102") as caught:
        parse_times([*DAYS.strftime("%d%m%Y"), "31022023"])
    assert parse_suggested_override(str(caught.value), "data.missing") == ["31022023"]


@pytest.mark.parametrize("first", [1, 2000, 10_101, 201_001, 1_012_000, 1_700_000_000])
def test_other_numeric_times_are_unchanged(first, parse_times):
    assert parse_times(range(first, first + 300)) == list(range(first, first + 300))


@pytest.mark.parametrize("pattern", ["%b-%y", "%B/%y", "%m/%Y"])
def test_months_are_dates(pattern):
    months = pd.date_range("1995-01-01", periods=200, freq="MS")
    frame = make_noise_frame(x=months.strftime(pattern))
    dataset = load_table(frame)
    assert get_feature(dataset, "x").tolist() == to_days_since_1970(months)
    np.testing.assert_array_equal(read_new_matrix(dataset, frame[:1]), dataset.X[:1])


def test_month_and_day_is_not_parsed_as_month_and_year():
    assert "a day or a year" in get_load_error(make_noise_frame(100, x=DAYS.strftime("%b-%d")))


def make_arff(pattern, cells):
    head = f"@relation r\n@attribute 'a t' DATE {pattern}\n@attribute y {{a,b}}\n@data\n"
    return head + "".join(f'"{cell}",{"ab"[row % 2]}\n' for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("arff_pattern", "pattern"),
    [
        ('"ddMMyyyy"', "%d%m%Y"),
        ("MM/dd/yyyy", "%m/%d/%Y"),
        ("'yy-MM-dd'", "%y-%m-%d"),
        ("\"yyyy-dd-MM'T'HH:mm:ss.SSSZ\"", "%Y-%d-%mT01:00:00.000+0100"),
        ('"yyyy-MM-dd HH:mm:ss"', "%Y-%m-%d"),
        ("", "%Y-%m-%dT%H:%M:%S"),
    ],
)
def test_arff_dates_follow_their_declared_pattern(arff_pattern, pattern, write):
    days = pd.date_range("1950-02-01", periods=40, freq="YS-FEB")
    dataset = load_table(
        write(make_arff(arff_pattern, days.strftime(pattern)), "t.arff"), target="y"
    )
    assert get_feature(dataset, "a t").tolist() == to_days_since_1970(days)
    new = pd.DataFrame({"a t": days.strftime(pattern)[:2]})
    np.testing.assert_array_equal(read_new_matrix(dataset, new), dataset.X[:2])


def test_arff_date_that_violates_its_pattern_raises(write):
    path = write(make_arff("ddMMyyyy", [*DAYS.strftime("%d%m%Y"), "soon"]), "t.arff")
    dataset = load_table(
        path,
        target="y",
        missing=parse_suggested_override(get_load_error(path, target="y"), "data.missing"),
    )
    np.testing.assert_array_equal(get_feature(dataset, "a t"), [*to_days_since_1970(DAYS), np.nan])
