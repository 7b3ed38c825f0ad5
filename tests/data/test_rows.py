import numpy as np
import pandas as pd
import pytest

from tests.data.tables import (
    get_load_error,
    join_messages,
    load_table,
    make_noise_frame,
    parse_suggested_override,
)


def test_unlabelled_total_row_is_dropped():
    frame = make_noise_frame().abs()
    dataset = load_table(pd.concat([frame, frame.sum().round(2).to_frame().T]))
    assert dataset.fingerprint == load_table(frame).fingerprint
    assert "row 201, a row of totals" in join_messages(dataset)


@pytest.mark.parametrize("formatted", [["a"], ["a", "y"]])
def test_total_row_is_dropped_in_any_number_format(formatted):
    frame = (make_noise_frame()[["a", "y"]].abs() * 5000).round(2)
    summed = pd.concat([frame, frame.sum().to_frame().T], ignore_index=True)
    summed[formatted] = summed[formatted].map("${:,.2f}".format)
    assert load_table(summed).fingerprint == load_table(frame).fingerprint


def test_level_named_total_is_kept():
    assert len(load_table(make_noise_frame(loss=["partial", "total"] * 100)).y) == 200


def test_rows_with_missing_group_are_dropped_and_counted():
    dataset = load_table(make_noise_frame(g=np.resize([*range(9), np.nan], 200)), {"group": "g"})
    assert len(dataset.y) == 180
    assert "Dropped 20 rows where 'g' is missing" in join_messages(dataset)


@pytest.mark.parametrize("label", ["{} Total", "Subtotal", None])
@pytest.mark.parametrize("above", [False, True])
def test_subtotals_require_data_totals(label, above):
    frame, parts = make_noise_frame(g=np.repeat(list("pqrst"), 40)), []
    for name, group in frame.groupby("g"):
        sums = pd.DataFrame([{**group[["a", "y"]].sum(), "g": label and label.format(name)}])
        parts += [sums, group] if above else [group, sums]
    summed = pd.concat(parts, ignore_index=True)[frame.columns]
    message = get_load_error(summed)
    assert f"5 rows of subtotals, the first on row {1 if above else 41}" in message
    dataset = load_table(summed, totals=parse_suggested_override(message, "data.totals"))
    assert dataset.fingerprint == load_table(frame).fingerprint
    assert len(load_table(summed, totals="keep").y) == 205


def test_levels_containing_total_are_not_subtotals():
    assert (
        len(load_table(make_noise_frame(plan=["Basic", "Plus", "Max", "Total Care", None] * 40)).y)
        == 200
    )
