"""A file of new rows gives the training matrix, however it is saved and however short it is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from harness.errors import InputError
from tests.data.tables import (
    get_feature,
    load_table,
    make_customer_frame,
    make_noise_frame,
    parse_suggested_override,
    read_new_matrix,
)

FRAME = make_customer_frame()
DATASET = load_table(FRAME, target="churn")
GERMAN = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "index": False}
WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "german.csv": lambda frame, path: frame.to_csv(path, encoding="cp1252", **GERMAN),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False, na_rep="?"),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
}


def get_new_rows_error(dataset, rows, **keys):
    with pytest.raises(InputError) as caught:
        read_new_matrix(dataset, rows, **keys)
    return str(caught.value)


@pytest.mark.parametrize("trained_on", ["german.csv", "t.xlsx"])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_matrix(trained_on, name, tmp_path):
    WRITERS[trained_on](FRAME, training := tmp_path / f"training-{trained_on}")
    dataset = load_table(training, target="churn", encoding="cp1252")
    order = {"date_order": "day_first"} if (trained_on, name) == ("t.xlsx", "german.csv") else {}
    for rows in (slice(None), slice(3, 4), slice(5, 6), slice(0, 1)):
        WRITERS[name](FRAME[rows].drop(columns="churn").iloc[:, ::-1], tmp_path / name)
        assert_array_equal(read_new_matrix(dataset, tmp_path / name, **order), DATASET.X[rows])


@pytest.mark.parametrize("categories", [[], ["code", "zip", "padded", "day"]])
def test_single_row_parses_as_in_the_full_table(categories, write):
    choices = {
        "d": ["12/05/2023", "02/01/2023", "25/12/2023"],
        "code": ["1.10", "1.1", "1.2", *["2a", "2b"] * (not categories)],
        "zip": ["N1", "01234", "1234", "E5"],
        "padded": ["007", "010", "2.50"],
        "day": ["2024-01-01T10:00:00", "2024-02-01T10:00:00"],
        "rate": ["53%", "5.5%", "0%"],
        "flag": ["TRUE", "FALSE"],
        "size": ["1,200", "950", "1,200,000", "-"],
        "garage": ["None", "", "attached"],
    }
    rng = np.random.default_rng(0)
    frame = make_noise_frame(40, **{name: rng.choice(cells, 40) for name, cells in choices.items()})
    header, *lines = frame.to_csv(index=False).splitlines()
    dataset = load_table(write("\n".join([header, *lines])), target="y", categories=categories)
    assert len(dataset.features) == 11
    for row, line in enumerate(lines[:12]):
        assert_array_equal(read_new_matrix(dataset, write(f"{header}\n{line}")), dataset.X[[row]])


@pytest.mark.parametrize("target", [0, 5])
def test_headerless_table_is_matched_by_column_order(target, write):
    frame = FRAME.iloc[:, np.roll(range(6), target + 1)]
    dataset = load_table(write(frame.to_csv(index=False, header=False)), target=target)
    for rows in (frame, frame.drop(columns="churn")):
        text = rows[:1].to_csv(index=False, header=False, sep=";")
        assert_array_equal(read_new_matrix(dataset, write(text)), DATASET.X[:1])
    numbered = frame.set_axis(range(6), axis=1).drop(columns=target)
    assert_array_equal(read_new_matrix(dataset, numbered), DATASET.X)
    assert_array_equal(read_new_matrix(dataset, write(numbered.to_csv(index=False))), DATASET.X)
    named = write(frame.to_csv(index=False))
    assert "data.header=true" in get_new_rows_error(dataset, named)
    assert_array_equal(read_new_matrix(dataset, named, header=True), DATASET.X)
    assert "4 columns without names" in get_new_rows_error(dataset, write("1,2,3,4"))


def test_absent_header_requires_header_false(write):
    path = write(FRAME.to_csv(index=False, header=False))
    assert "data.header=false" in get_new_rows_error(DATASET, path)
    assert_array_equal(read_new_matrix(DATASET, path, header=False), DATASET.X)


def test_no_row_is_dropped(write, tmp_path):
    dataset = load_table(make_noise_frame())
    expected = [[np.nan, np.nan], [1, 2], [np.nan, np.nan], [1, 2], [2, 4]]
    assert_array_equal(
        read_new_matrix(dataset, write("Title\na,b\n,\n1,2\n,\n1,2\n2,4\n")), expected
    )
    pd.DataFrame(expected, columns=["a", "b"]).to_excel(path := tmp_path / "t.xlsx", index=False)
    assert_array_equal(read_new_matrix(dataset, path), expected)
    assert "no rows" in get_new_rows_error(dataset, write("a,b\n"))


def test_the_sheet_with_the_features_is_read(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        make_noise_frame(20).add_prefix("other ").to_excel(book, sheet_name="Notes")
        FRAME[:1].drop(columns="churn").to_excel(book, sheet_name="New")
    assert_array_equal(read_new_matrix(DATASET, path), DATASET.X[:1])


@pytest.mark.parametrize(("word", "encoding"), [("Łódź", "cp1250"), ("да", "cp1251")])
def test_known_level_identifies_the_encoding(word, encoding, write):
    dataset = load_table(make_noise_frame(town=["Oslo", word] * 100))
    assert read_new_matrix(dataset, write(f"a,b,town\n0,0,{word}", encoding=encoding))[0, 2] == 1


def test_records_and_column_mappings_are_accepted():
    records = FRAME.to_dict("records")
    for rows in (records, FRAME.to_dict("list")):
        assert_array_equal(read_new_matrix(DATASET, rows), DATASET.X)
    for row in (records[3], FRAME.iloc[3]):
        assert_array_equal(read_new_matrix(DATASET, row), DATASET.X[[3]])
    assert "must be a DataFrame" in get_new_rows_error(DATASET, 7)


def test_other_decimal_mark_is_resolved_by_profile_or_raises(write):
    frame = make_noise_frame(a=np.linspace(0.5, 9.5, 200), b=np.linspace(0.5, 9000.5, 200))
    dataset = load_table(write(frame.to_csv(**GERMAN)), target="y")
    assert read_new_matrix(dataset, write("a,b\n1.234,2.5")).tolist() == [[1.234, 2.5]]
    ambiguous = write("a,b\n1.5,1.234")
    assert "'b': '1.234' has an ambiguous decimal mark (line 2)" in get_new_rows_error(
        dataset, ambiguous
    )
    assert read_new_matrix(dataset, ambiguous, decimal="point").tolist() == [[1.5, 1.234]]
    assert read_new_matrix(dataset, write("a;b\n1,5;1.234"), decimal="comma").tolist() == [
        [1.5, 1234]
    ]


def test_other_date_order_requires_override():
    dataset = load_table(FRAME.assign(joined=FRAME.joined.dt.strftime("%d/%m/%Y")), target="churn")
    american = FRAME.assign(joined=FRAME.joined.dt.strftime("%m/%d/%Y"))
    assert "data.date_order=month_first" in get_new_rows_error(dataset, american)
    assert_array_equal(read_new_matrix(dataset, american, date_order="month_first"), DATASET.X)


def test_invalid_number_error_has_line_and_override(write):
    dataset, path = load_table(make_noise_frame()), write("a,b\n1,2\n\nsoon,3\n")
    message = get_new_rows_error(dataset, path)
    assert "'a': 'soon' is not a number (line 4)" in message
    read = read_new_matrix(dataset, path, missing=parse_suggested_override(message, "data.missing"))
    assert_array_equal(read, [[1, 2], [np.nan, 3]])


def test_duplicate_feature_name_raises(write):
    assert "2 columns are named 'a'" in get_new_rows_error(
        load_table(make_noise_frame()), write("a,b,a\n1,2,3")
    )


def test_number_matches_the_unique_level_with_its_value():
    dataset = load_table(
        make_noise_frame(code=["1.10", "1.2", "1.20", "x"] * 50), categories=["code"]
    )
    assert (
        read_new_matrix(dataset, make_noise_frame(1, code=[1.1]))[0, 2]
        == get_feature(dataset, "code")[0]
    )
    assert "could be any of '1.2' and '1.20'" in get_new_rows_error(
        dataset, make_noise_frame(1, code=[1.2])
    )
