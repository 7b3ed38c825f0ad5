import csv
import gzip
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.data.readers import delimited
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
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CLEAN.splitlines()


def format_csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def join_lines(*lines):
    return "\n".join(lines) + "\n"


def add_thousands_separators(marks):
    def format_number(value):
        return f"{value:,}".translate(str.maketrans(",.", marks))

    numbers = ["income", "visits", "change"]
    return FRAME.assign(
        **{name: FRAME[name].map(format_number, na_action="ignore") for name in numbers}
    )


EQUIVALENT_FILES = {
    "semicolons": format_csv(sep=";"),
    "tabs": format_csv(sep="\t"),
    "pipes": format_csv(sep="|"),
    "spaces": format_csv(sep=" ", na_rep="?").replace(" 2020", "    2020"),
    "decimal commas": format_csv(sep=";", decimal=","),
    "quoted decimal commas": format_csv(decimal=","),
    "commas for thousands": format_csv(add_thousands_separators(",.")),
    "points for thousands": format_csv(add_thousands_separators(".,"), sep=";"),
    "no-break spaces for thousands": format_csv(add_thousands_separators("\u202f,"), sep=";"),
    "apostrophes for thousands": format_csv(add_thousands_separators("'."), sep=";"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "space after separator": re.sub(",(?! Rh)", ", ", CLEAN),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "title": join_lines("Customers, 2020", "", HEADER, *ROWS),
    "padded titles": join_lines(
        "Customers,,,,,", "Exported,2024-01-01,,,,", ",,,,,", HEADER, *ROWS
    ),
    "a wide title": join_lines("Customers, north, south, east, west, all", "", HEADER, *ROWS),
    "comments": join_lines("# income, visits, change, city, joined, churn", HEADER, *ROWS),
    "a long preamble": join_lines(*["A line of notes"] * 150, HEADER, *ROWS),
    "separator line": "sep=;\n" + format_csv(sep=";"),
    "group names above the header": join_lines("money,use,use,who,who,", HEADER, *ROWS),
    "empty rows": join_lines(HEADER, *ROWS[:9], "", "  ", ",,,,,", *ROWS[9:], ",,,,,", ",,", ""),
    "final separators": CLEAN.replace("\n", ",\n"),
    "final separators below the header": join_lines(HEADER, *(f"{row}," for row in ROWS)),
    "padded names and labels": CLEAN.replace("churn", " churn ").replace("yes", " yes  "),
    "question marks": format_csv(na_rep="?"),
    "NA": format_csv(na_rep="NA"),
    "spreadsheet errors": format_csv(na_rep="#N/A"),
    "saved index": format_csv(index=True),
    "row names as R writes them": format_csv(FRAME.set_axis(FRAME.index + 1), index=True)[1:],
    "day first": format_csv(date_format="%d/%m/%Y"),
    "month first": format_csv(date_format="%m/%d/%y"),
    "month names": format_csv(date_format="%d %b %Y"),
    "totals": join_lines(HEADER, *ROWS, "Total,5,,,,yes"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_reads_the_same_table_however_it_was_saved(variant, write):
    dataset, expected = (
        load_table(write(EQUIVALENT_FILES[variant]), target="churn"),
        load_table(FRAME, target="churn"),
    )
    np.testing.assert_array_equal(dataset.X, expected.X)
    assert dataset.features == ("income", "visits", "change", "city", "joined")
    assert (dataset.classes, dataset.fingerprint) == (("no", "yes"), expected.fingerprint)


def test_values_are_those_in_the_file(write):
    dataset = load_table(write(CLEAN), target="churn")
    np.testing.assert_array_equal(dataset.X[:, :3], FRAME.iloc[:, :3])
    assert np.array(dataset.classes)[dataset.y].tolist() == FRAME.churn.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_western_encodings(encoding, write):
    dataset = load_table(write(CLEAN, encoding=encoding), target="city")
    assert dataset.classes == ("Lyon, Rhône", "Málaga", "Zürich")
    assert dataset.features[0] == "income"


@pytest.mark.parametrize("encoding", ["cp1251", "cp932", "gb18030", "utf-8"])
def test_other_scripts(encoding, write):
    name, *labels = {
        "cp1251": ("результат", "остался", "ушёл"),
        "cp932": ("お客さまの状態", "つづける", "やめる"),
    }.get(encoding, ("客户状态", "已经流失", "继续使用"))
    text = CLEAN.encode("ascii", "ignore").decode().replace("churn", name)
    text = text.replace(",no", f",{labels[0]}").replace(",yes", f",{labels[1]}")
    assert load_table(write(text, encoding=encoding), target=name).classes == tuple(labels)


def test_a_detected_code_page_is_reported_with_an_example_and_ascii_is_not(write):
    text = format_csv(make_noise_frame(60, y=["Gdańsk", "Kraków", "Łódź"] * 20))
    dataset = load_table(write(text, encoding="cp1250"), target="y")
    assert dataset.classes == ("Gdańsk", "Kraków", "Łódź")
    assert "as cp1250, as in 'Gdańsk'" in join_messages(dataset)
    assert "data.encoding" not in join_messages(
        load_table(write(format_csv(make_noise_frame())), target="y")
    )


def test_unit_symbols_in_cp1252(write):
    frame = make_noise_frame().rename(columns={"a": "air (°C)", "b": "µg"})
    assert load_table(write(format_csv(frame), encoding="cp1252"), target="y").features == (
        "air (°C)",
        "µg",
    )


def test_utf8_with_only_symbols_is_detected(write):
    frame = make_noise_frame(a=-make_noise_frame().a.abs().round(2))[["a", "y"]].round(2)
    dataset = load_table(write(format_csv(frame).replace("-", "−")), target="y")
    np.testing.assert_array_equal(dataset.X[:, 0], frame.a)


def test_non_ascii_text_late_in_a_large_file(write):
    frame = make_noise_frame(20_000, y=["plain"] * 19_990 + ["café"] * 10)
    assert load_table(write(format_csv(frame), encoding="cp1252"), target="y").classes == (
        "café",
        "plain",
    )


def test_encoding_can_be_named(write):
    path = write(CLEAN.replace("yes", "łódź"), encoding="utf-8")
    assert "Unknown encoding" in get_load_error(path, target="churn", encoding="utf-9")
    path = write(CLEAN.replace("yes", "łódź"), encoding="cp1250")
    assert load_table(path, target="churn", encoding="cp1250").classes == ("no", "łódź")
    assert "data.encoding" in get_load_error(path, target="churn", encoding="utf-8")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip", "a (1), [б].CSV"])
def test_compressed_files_and_special_characters_in_paths(name, tmp_path):
    FRAME.to_csv(tmp_path / name, index=False)
    expected = load_table(FRAME, target="churn").fingerprint
    assert load_table(tmp_path / name, target="churn").fingerprint == expected


@pytest.mark.parametrize("title", ["", "Customers\n\n", "Note,draft,,,,\n" * 3])
def test_no_header(title, write):
    dataset = load_table(write(title + join_lines(*ROWS)), target=5)
    assert dataset.fingerprint == load_table(FRAME, target="churn").fingerprint
    assert dataset.features[0] == "column_0"
    assert "no header" in get_load_error(write(join_lines(*ROWS)), target="churn")


def test_no_header_and_a_stray_word_in_the_first_row_loses_no_row(write):
    assert "line 1" in get_load_error(write("about " + join_lines(*ROWS)), target=5)


def test_no_header_and_a_sparse_first_row_loses_no_row(write):
    assert len(load_table(write(join_lines(",3,,,,yes", *ROWS)), target=5).y) == 61
    city_first = format_csv(FRAME.iloc[:, [3, 0, 1, 2, 4, 5]], header=False)
    assert len(load_table(write("Zürich,,,,,yes\n" + city_first), target=5).y) == 61


@pytest.mark.parametrize("header", [True, False])
def test_a_table_with_only_text_columns(header, write):
    labels = np.random.default_rng(0).choice(list("pqrs"), (80, 6))
    text = format_csv(pd.DataFrame(labels, columns=list("abcdef")), header=header)
    assert load_table(write(text), target=0).X.shape == (80, 5)


@pytest.mark.parametrize("names", [[0, 1, 2], [2022, 2023, 2024], [400.5, 417.5, "y"]])
def test_names_that_are_numbers(names, write):
    dataset = load_table(
        write(format_csv(make_noise_frame().set_axis(names, axis=1))), target=names[-1]
    )
    np.testing.assert_array_equal(dataset.y, make_noise_frame().y)


def test_layout_can_be_set_explicitly(write):
    text = join_lines("1#2#3", "7#3#5", *format_csv(make_noise_frame(), sep="#").splitlines()[1:])
    dataset = load_table(write(text), target=5, separator="#", title_rows=1, header=True)
    assert (dataset.features, len(dataset.y)) == (("7", "3"), 200)


@pytest.mark.parametrize(
    ("bad_line", "problem"),
    [
        ("Second region", "has 1 field where the table has 6"),
        (f"{ROWS[0]},7", "has 7 fields"),
        ('1,2,3,"Lyon,2020-01-01,no', "opens a quote"),
        (HEADER, "The header is repeated"),
        ("EUR,count,%,,,yes", "has 'EUR' among its numbers"),
    ],
)
def test_a_bad_line_is_named_with_the_key_that_skips_it(bad_line, problem, write):
    path = write(join_lines("Title", HEADER, *ROWS[:20], "", bad_line, *ROWS[20:]))
    message = get_load_error(path, target="churn")
    assert "line 24" in message.lower()
    assert problem in message
    dataset = load_table(
        path, target="churn", skip_lines=parse_suggested_override(message, "data.skip_lines")
    )
    assert dataset.fingerprint == load_table(FRAME, target="churn").fingerprint


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("later", [5, 40, 59])
@pytest.mark.parametrize("cells", [('"Big', '"Small'), ('"Big', '5" pipe'), ('"', '"')])
def test_two_stray_quotes_do_not_merge_the_rows_between(cells, later, separator, write):
    frame = make_noise_frame(60, part=["nut", "bolt"] * 30)
    frame.loc[[4, later], "part"] = cells
    path = write(format_csv(frame, sep=separator, quoting=csv.QUOTE_NONE) + "\n")
    assert "Line 6 opens a quote" in get_load_error(path, target="y")


def test_multiline_cells_with_separators_are_accepted(write):
    frame = make_noise_frame(60, note=["one\ntwo, three, four, five", "six, seven", "eight"] * 20)
    assert (
        load_table(write(format_csv(frame)), target="y").fingerprint
        == load_table(frame).fingerprint
    )


def test_line_numbers_count_line_breaks_inside_cells(write):
    frame = make_noise_frame(note=["two\nlines"] + ["one"] * 199).astype({"a": object})
    frame.loc[2, "a"] = "oops"
    assert "line 5" in get_load_error(write(format_csv(frame)), target="y")


@pytest.mark.parametrize("codes", [["250.1", "250.10"], ["007", "7"], ["8" * 20, "8" * 19 + "9"]])
def test_declared_categories_with_equal_numeric_values_stay_distinct(codes, write):
    path = write(format_csv(make_noise_frame(code=codes * 100)))
    assert load_table(path, target="code", categories=["code"]).classes == tuple(codes)


def test_unquoted_decimal_commas_are_rejected(write):
    text = join_lines("size,y", *(f"{row},5,{row % 2}" for row in range(40, 80)))
    assert "header on line 1 has 2 fields" in get_load_error(write(text), target="y")


@pytest.mark.parametrize("last", [3, 2.5, "oops"])
def test_a_large_file_whose_last_row_changes_a_type(last, write, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 512)
    path = write(format_csv(make_noise_frame(x=np.array([1, 2] * 99 + [1, last], object))))
    if last == "oops":
        assert "line 201" in get_load_error(path, target="y")
    else:
        assert get_feature(load_table(path, target="y"), "x")[-2:].tolist() == [1, last]


def test_thousands_that_start_late_in_a_sorted_file(write):
    sizes = np.arange(0, 3000, 3)
    frame = pd.DataFrame({"size": [f"{n:,}".replace(",", ".") for n in sizes], "y": sizes % 2})
    np.testing.assert_array_equal(
        get_feature(load_table(write(format_csv(frame, sep=";")), target="y"), "size"), sizes
    )


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"", "t.csv", "empty"),
        (HEADER.encode(), "t.csv", "no rows"),
        (gzip.compress(CLEAN.encode())[:200], "t.csv.gz", "Cannot read 't.csv.gz'"),
        (b"PK\x03\x04 and no more", "t.xlsx", "Cannot read 't.xlsx'"),
        (b"PAR1 and no more", "t.parquet", "Cannot read 't.parquet'"),
        (b"[]", "t.json", "Save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_files(content, name, cause, write):
    assert cause in get_load_error(write(content, name), target="churn")


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    values=st.lists(st.floats(-1e300, 1e300), min_size=30, max_size=30, unique=True),
    dialect=st.sampled_from([(",", "."), (";", ","), ("\t", "."), (",", ",")]),
)
def test_floats_round_trip_exactly(values, dialect, tmp_path_factory):
    path = tmp_path_factory.mktemp("floats") / "t.csv"
    make_noise_frame(30, x=values).to_csv(path, index=False, sep=dialect[0], decimal=dialect[1])
    np.testing.assert_array_equal(
        get_feature(load_table(path, target="y", keep=["x"]), "x"), values
    )
