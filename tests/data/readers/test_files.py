"""Parquet, Excel and ARFF, and paths."""

import gzip
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.data import table as table_module
from tests.data.tables import (
    get_feature,
    get_load_error,
    join_messages,
    load_table,
    make_customer_frame,
    make_noise_frame,
    parse_suggested_override,
)

FRAME = make_customer_frame()
EXPECTED = load_table(FRAME, target="churn")


def test_parquet(tmp_path):
    typed = FRAME.astype({"city": "category", "visits": "Int32"}).set_axis(FRAME.index[::-1] * 3)
    typed["income"] = [Decimal(f"{value:.2f}") for value in FRAME.income]
    typed.to_parquet(tmp_path / "t.parquet", index=True)
    assert load_table(tmp_path / "t.parquet", target="churn").fingerprint == EXPECTED.fingerprint


def test_excel_with_a_title_a_margin_and_missing_tokens(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        FRAME.to_excel(book, index=False, startrow=3, startcol=1, na_rep="n/a")
        book.sheets["Sheet1"]["B1"] = "Customers"
    assert load_table(tmp_path / "t.xlsx", target=5).fingerprint == EXPECTED.fingerprint


def test_excel_numbers_beside_numbers_stored_as_text(tmp_path):
    values = [1.125, 2.375, "3"] * 20
    make_noise_frame(60, x=values).to_excel(tmp_path / "t.xlsx", index=False)
    assert get_feature(load_table(tmp_path / "t.xlsx", target="y"), "x")[:3].tolist() == [
        1.125,
        2.375,
        3,
    ]


def test_excel_names_that_are_numbers_keep_their_digits(tmp_path):
    make_noise_frame(60).rename(columns={"a": 400.125}).to_excel(tmp_path / "t.xlsx", index=False)
    assert load_table(tmp_path / "t.xlsx", target="y").features == ("400.125", "b")


def test_excel_names_the_row_of_a_stray_word(tmp_path):
    make_noise_frame(60, x=[1.5] * 59 + ["ask Ann"]).to_excel(
        tmp_path / "t.xlsx", index=False, startrow=2
    )
    assert "row 63" in get_load_error(tmp_path / "t.xlsx", target="y")
    assert len(load_table(tmp_path / "t.xlsx", target="y", skip_lines=[63]).y) == 59


def test_sheet_selection(tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="About", index=False)
        FRAME.to_excel(book, sheet_name="All rows", index=False)
        FRAME[:40].to_excel(book, sheet_name="2024", index=False)
    assert "'All rows'" in join_messages(load_table(path, target="churn"))
    sizes = [
        len(load_table(path, target=5, sheet=sheet).y) for sheet in (None, 1, 2024, "all rows")
    ]
    assert sizes == [60, 60, 40, 60]
    assert (
        parse_suggested_override(get_load_error(path, target=5, sheet="Al rows"), "data.sheet")
        == "All rows"
    )


ARFF_HEADER = """% A comment
@relation customers
@attribute income real
@attribute visits INTEGER
@attribute change numeric
@attribute city {Zürich, Málaga, 'Lyon, Rhône', unused}
@attribute 'joined' date "yyyy-MM-dd"
@attribute churn {yes, no}
@data
"""


@pytest.mark.parametrize("name", ["t.arff", "t.arff.gz"])
def test_arff(name, write):
    rows = FRAME.to_csv(index=False, header=False, na_rep="?", quotechar="'")
    content = (ARFF_HEADER + rows).encode()
    path = write(gzip.compress(content) if name.endswith("gz") else content, name)
    assert load_table(path, target="churn").fingerprint == EXPECTED.fingerprint


def test_arff_keeps_declared_categories_and_names_a_bad_line(write):
    head = (
        "@relation r\n@attribute kind {1,2,3}\n@attribute x real\n@attribute y {3,5,8,9}\n@data\n"
    )
    rows = "".join(f"{row % 3 + 1},{row / 7},{'3589'[row % 4]}\n" for row in range(40))
    dataset = load_table(write(head + rows, "t.arff"), target="y")
    assert (dataset.categorical, dataset.classes) == ((0,), (3, 5, 8, 9))
    assert "line 46" in get_load_error(write(head + rows + "7,1,3\n", "t.arff"), target="y")


def test_a_missing_file_suggests_the_closest_name(write):
    path = write("", "my table.csv")
    assert parse_suggested_override(
        get_load_error(path.with_name("my tabel.csv")), "data.path"
    ) == str(path)
    assert "directory" in get_load_error(path.parent)
    assert "does not exist" in get_load_error("~$book.xlsx")


def test_tables_past_the_limits_are_refused(write, tmp_path, monkeypatch):
    row = ",".join(["1"] * (table_module.MAX_COLUMNS + 1))
    assert "the limit is 25,000" in get_load_error(write(f"{row}\n" * 3), target=0)
    assert "the limit is 20,000,000" in get_load_error(write(b"1,2\n" * 20_000_002), target=0)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table_module.MAX_FILE_BYTES + 1)
    assert "8 GB" in get_load_error(tmp_path / "huge.csv", target=0)
    monkeypatch.setattr(table_module, "MAX_CELLS", 100)
    pd.DataFrame(np.eye(11)).to_parquet(tmp_path / "t.parquet")
    assert "121 cells" in get_load_error(tmp_path / "t.parquet", target=0)


def test_parquet_dates_past_2262_as_spark_writes_them(tmp_path):
    days = np.resize(np.array(["1970-01-02", "9999-12-31"], "datetime64[us]"), 60)
    table = pa.Table.from_pandas(make_noise_frame(60, until=days))
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert get_feature(load_table(tmp_path / "t.parquet", target="y"), "until")[:2].tolist() == [
        1,
        2_932_896,
    ]


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_on_request(state, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        make_noise_frame(30).to_excel(book, sheet_name="Old", index=False)
        make_noise_frame(50).to_excel(book, sheet_name="New", index=False)
        book.sheets["Old"].sheet_state = state
    sizes = [
        len(load_table(tmp_path / "t.xlsx", target="y", sheet=name).y) for name in (None, "Old")
    ]
    assert sizes == [50, 30]


def test_a_merged_cell_fills_its_rows(tmp_path):
    frame = make_noise_frame(60, g=np.repeat(["p", "q", None], 20))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        frame.to_excel(book, index=False, startrow=2, startcol=1)
        book.sheets["Sheet1"]["B1"] = "A title over two rows"
        for cells in ("B1:E2", "E4:E23", "E24:E43"):
            book.sheets["Sheet1"].merge_cells(cells)
    np.testing.assert_array_equal(
        get_feature(load_table(tmp_path / "t.xlsx", target="y"), "g"), np.repeat([0, 1, np.nan], 20)
    )


def test_sparse_arff(write):
    head = "@relation r\n@attribute x integer\n@attribute y {no,yes}\n@data\n"
    dataset = load_table(write(head + "{0 2.5}\n{1 yes}\n" * 20, "t.arff"), target="y")
    assert (dataset.X[:2, 0].tolist(), dataset.y[:2].tolist()) == ([2.5, 0], [0, 1])


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip"])
def test_decompression_allocates_little_more_than_the_content(name, tmp_path, monkeypatch):
    FRAME.to_csv(tmp_path / name, index=False)
    tracemalloc.start()
    try:
        assert load_table(tmp_path / name, target="churn").fingerprint == EXPECTED.fingerprint
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(table_module, "MAX_FILE_BYTES", (tmp_path / name).stat().st_size)
    assert "the limit" in get_load_error(tmp_path / name, target="churn")
