import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from harness.data.columns.tokens import PANDAS_MISSING_TOKENS
from harness.data.new_rows import build_column_profiles, read_new_rows
from harness.errors import InputError
from tests.data.tables import (
    load_table,
    make_noise_frame,
    parse_suggested_override,
    read_new_matrix,
)

MONTHS = pd.date_range("2024-01-01", periods=12, freq="MS")
SHORT_MONTHS = MONTHS.strftime("%b").str.lower()
STEPS = np.arange(3, 43)


def make_frame(cells, rows=200):
    return make_noise_frame(rows, x=np.resize(np.array(cells, object), rows)).infer_objects()


def load_column(cells):
    return load_table(make_frame(cells), keep=["x"])


def get_notes(dataset, rows):
    return read_new_rows(
        rows, dataset.schema, build_column_profiles(dataset.schema, dataset.X)
    ).notes


DRIFTED = {
    "months as numbers": (SHORT_MONTHS, MONTHS.month, 1),
    "months in full": (SHORT_MONTHS, MONTHS.month_name(), 12),
    "one month in full": (SHORT_MONTHS, ["August"], 10),
    "words with digits as numbers": (["basic.4y", "degree"], [2], 1),
    "a few fractions as percentages": (STEPS / 100, [12, 30, 7], 3),
    "1 for 1%": ([f"{n}%" for n in range(1, 100)], [1], 1),
    "yes as True": (["yes", "no"], [True, False], 1),
    "yes as Y": (["yes", "no"], ["Y", "N"], 12),
    "percent sign dropped": ([f"{n}%" for n in STEPS], ["12"], 1),
    "percent sign dropped from a number": ([f"{n}%" for n in STEPS], [12], 1),
    "percent sign added": (STEPS, ["12%"], 1),
    "another currency": ([f"${n}" for n in STEPS], ["¥12"], 1),
    "cents": (STEPS, STEPS * 100, 40),
    "thousands": (STEPS * 1000 - 3000, STEPS, 40),
    "kelvin": (STEPS - 10, STEPS + 263, 40),
    "all missing": (STEPS, [None], 12),
}


@pytest.mark.parametrize(("before", "after", "rows"), DRIFTED.values(), ids=DRIFTED)
def test_drifted_column_raises_unless_accepted(before, after, rows):
    dataset = load_column(before)
    for new in (make_frame(after, rows), make_frame(after, 500)):
        with pytest.raises(InputError, match="Column 'x'") as caught:
            read_new_matrix(dataset, new)
        accept = parse_suggested_override(str(caught.value).rstrip("."), "accept")
        assert read_new_matrix(dataset, new, accept).shape == (len(new), 3)


STABLE = {
    "fractions for percentages": ([f"{n}%" for n in STEPS], [0.12, 0.5]),
    "percentages for fractions": (STEPS / 100, ["12%"]),
    "no currency sign": ([f"${n}" for n in STEPS], STEPS),
    "later years": ([2011, 2012], [2030]),
    "a continued counter": (range(200), range(200, 400)),
    "only the largest": (2.0**STEPS, [2.0**42]),
    "only the smallest": (2.0**STEPS, [8]),
    "zeros": (STEPS, [0]),
    "later quarters": (["2023Q1", "2023Q2"], ["2024Q3", "2024Q4"]),
    "a new town": (["Oslo", "Lima"], ["Pune"]),
    "capitals": (SHORT_MONTHS, SHORT_MONTHS.str.upper()),
    "names, which are mostly new": (
        [a + b for a in "abcdefghijklmn" for b in "opqrstuvwxyz"],
        "AB",
    ),
    "missing, as in training": ([None, None, 1, 2.5], [None]),
}


@pytest.mark.parametrize(("before", "after"), STABLE.values(), ids=STABLE)
def test_ordinary_new_rows_are_accepted(before, after):
    dataset = load_column(before)
    for rows in (1, 100):
        assert read_new_matrix(dataset, make_frame(list(after), rows)).shape == (rows, 3)


def test_unseen_levels_are_counted():
    towns = load_column(["Oslo", "Lima"])
    assert get_notes(towns, make_frame(["Oslo", "Lima"])) == ()
    assert get_notes(towns, make_frame(["Pune", "Pune", "Graz", *["Oslo"] * 17], 20)) == (
        "Column 'x' has 2 new levels in 3 rows: 'Pune' and 'Graz'.",
    )


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["None", "", "attached"], ","), (["51.000", "40.000", "33.000"], ";")],
    ids=["None", "round thousands"],
)
def test_values_lost_by_pandas_raise_for_a_frame_but_not_a_file(cells, separator, write):
    text = make_frame(cells).to_csv(index=False, sep=separator, decimal=".,"[separator == ";"])
    dataset = load_table(path := write(text), target="y", keep=["x"])
    assert_array_equal(read_new_matrix(dataset, path), dataset.X)
    lossy = pd.read_csv(io.StringIO(text), sep=separator)
    for rows in (lossy, lossy[:1]):
        with pytest.raises(InputError, match=r"Column 'x'.*Pass the file's path"):
            read_new_matrix(dataset, rows)
    verbatim = pd.read_csv(io.StringIO(text), sep=separator, dtype=str, keep_default_na=False)
    assert_array_equal(read_new_matrix(dataset, verbatim), dataset.X)


def test_empty_rows_are_kept_and_counted(write):
    dataset, rows = load_column(STEPS), make_frame(STEPS, 5)
    path = write(rows.to_csv(index=False) + ("," * (rows.shape[1] - 1) + "\n") * 2)
    assert len(read_new_matrix(dataset, path)) == 7
    assert "Every feature is missing in 2 rows" in get_notes(dataset, path)[0]


DAYS = pd.date_range("2018-01-01", periods=200)


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (
            DAYS,
            pd.date_range("2024-11-05", periods=30),
            "(2018-01-01 to 2018-07-19) in 30 of 30 rows: 2024-11-05 to 2024-12-04.",
        ),
        (DAYS.strftime("%d %b %Y"), ["20 Jul 2018 06:30"], "1 row: 2018-07-20 06:30:00."),
        (STEPS, [1, 2, 20, 43, 50], "(3 to 42) in 4 of 5 rows: 1 to 2 and 43 to 50."),
        (STEPS, [*STEPS, *STEPS, 9999], "(3 to 42) in 1 of 81 rows: 9,999."),
        (["06:00", "12:00"], ["18:00"], "(0.25 days to 0.5 days) in 1 of 1 row: 0.75 days."),
    ],
    ids=["later dates", "one date", "both sides", "one outlier", "time of day"],
)
def test_values_outside_the_training_range_are_reported(training, new, expected):
    [note] = get_notes(load_column(training), make_frame(list(new), len(new)).assign(a=0, b=0))
    assert note.startswith("Column 'x' is outside its training range")
    assert expected in note


@pytest.mark.parametrize("row_count", [1, 50, 2000])
def test_rows_from_the_training_distribution_rarely_get_a_range_note(row_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(500 + row_count, 200))).add_prefix("x").assign(y=0.0)
    dataset = load_table(frame[:500].assign(y=rng.normal(size=500)))
    assert len(get_notes(dataset, frame[500:])) <= 4


@pytest.mark.parametrize("level", sorted(PANDAS_MISSING_TOKENS - {""}))
def test_one_row_of_a_level_lost_by_pandas_raises(level, write):
    frame = make_frame(["", "attached", "none"])
    frame.loc[7, "x"] = level
    dataset = load_table(path := write(frame.to_csv(index=False)), target="y", not_missing=[level])
    assert dataset.verbatim_columns == ("x",)
    assert pd.read_csv(path).x.isna()[7]
    for rows in (pd.read_csv(path), pd.read_csv(path)[7:8]):
        with pytest.raises(InputError, match=r"Column 'x'.*keep_default_na=False"):
            read_new_matrix(dataset, rows)
    assert_array_equal(read_new_matrix(dataset, pd.read_csv(path)[1:3])[:, 2], dataset.X[1:3, 2])


def test_model_fitted_on_a_lossy_frame_reads_the_file_as_the_frame(write):
    path = write(make_frame(["None", "attached", "detached"]).to_csv(index=False))
    dataset = load_table(pd.read_csv(path))
    assert_array_equal(read_new_matrix(dataset, path), dataset.X)


def test_all_unreadable_and_drifted_columns_are_named_at_once():
    rows = make_frame(STEPS * 100, 40).assign(a="soon", b="later")
    with pytest.raises(InputError, match=r"'a': 'soon'.*'b': 'later'.*Column 'x'.*accept=\[x\]"):
        read_new_matrix(load_column(STEPS), rows)
