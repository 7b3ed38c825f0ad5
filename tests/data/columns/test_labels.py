"""Class labels and group ids keep their spelling, whatever they were saved in."""

from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from harness.config.schema import DataSpec
from harness.data import table
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.roles import read_groups
from harness.data.readers.source import read_table
from harness.inference.predictor import Predictor
from harness.models.output_transform import DecisionRule
from tests.data.tables import (
    get_load_error,
    join_messages,
    load_table,
    make_noise_frame,
    parse_suggested_override,
)

LONG = 1234567890123456789
SPELLINGS = [
    ("3.1", "3.10", "3.9"),
    ("3.9", "3.10", "3.11", "3.12"),
    ("007", "010", "123", "7"),
    ("1", "1-", "2", "2+", "2-"),
    ("18+", "21+", "40+", "65+"),
    ("0.50", "1.25"),
    tuple(str(LONG + step) for step in range(4)),
    tuple(str(LONG * 70 + step) for step in range(4)),
]


@pytest.fixture(params=["frame", "csv", "parquet", "xlsx", "arff", "numeric arff"])
def save_frame(request, tmp_path):
    """A function that saves a frame whose last column is text."""

    def save_frame(frame):
        path = tmp_path / f"t.{request.param.split()[-1]}"
        if request.param == "frame":
            return frame
        if path.suffix == ".arff":
            levels = ",".join(frame.iloc[:, -1].unique())
            kinds = ["real"] * (frame.shape[1] - 1)
            kinds.append(f"{{{levels}}}" if request.param == "arff" else "numeric")
            head = "".join(map("@attribute {} {}\n".format, frame.columns, kinds, strict=True))
            path.write_text(f"@relation r\n{head}@data\n{frame.to_csv(index=False, header=False)}")
        else:
            getattr(frame, f"to_{request.param.replace('xlsx', 'excel')}")(path, index=False)
        return path

    return save_frame


def repeat_labels(labels, rows=60):
    return [labels[row % len(labels)] for row in range(rows)]


@pytest.mark.parametrize("labels", SPELLINGS, ids=lambda labels: labels[1])
def test_classes_keep_their_spelling(labels, save_frame):
    frame = make_noise_frame(60, y=repeat_labels(labels))
    dataset = load_table(save_frame(frame), target="y")
    assert [str(dataset.classes[code]) for code in dataset.y] == frame.y.tolist()


@pytest.mark.parametrize("labels", SPELLINGS, ids=lambda labels: labels[1])
def test_predictions_keep_the_spelling(labels):
    frame = make_noise_frame(60, y=repeat_labels(labels))
    dataset = load_table(frame)
    identity = SimpleNamespace(transform=lambda X, *texts: X)
    perfect = SimpleNamespace(
        features=identity,
        encoder=identity,
        predict_encoded=lambda X: np.eye(len(labels))[dataset.y],
    )
    predictor = Predictor.from_dataset(dataset, [(1.0, perfect)], DecisionRule())
    assert list(map(str, predictor.predict(frame))) == frame.y.tolist()
    assert set(map(str, predictor.predict_proba(frame).columns)) == set(labels)


@pytest.mark.parametrize("kind", [int, Decimal, lambda number: Decimal(number * 100 + 1)])
def test_long_numbers_in_parquet_are_not_rounded(kind, tmp_path):
    labels = [kind(LONG + step) for step in range(6)]
    make_noise_frame(60, y=repeat_labels(labels[:4]), g=repeat_labels(labels)).to_parquet(
        tmp_path / "t.parquet"
    )
    dataset = load_table(tmp_path / "t.parquet", {"group": "g", "folds": 2}, target="y")
    assert dataset.classes == tuple(labels[:4])
    assert "each of the 6 groups" in join_messages(dataset)


@pytest.mark.parametrize(
    ("tokens", "classes"),
    [
        (("10", "2", "9"), (2, 9, 10)),
        (("1.0", "0.0", "1"), (0, 1)),
        (("1.000000e+00", "0.000000e+00"), (0, 1)),
        (("TRUE", "false"), (False, True)),
        (("+1", "-1"), ("-1", "+1")),
    ],
)
def test_numbered_classes_stay_in_the_order_of_their_values(tokens, classes, write):
    dataset = load_table(
        write(make_noise_frame(60, y=repeat_labels(tokens)).to_csv(index=False)), target="y"
    )
    assert [(type(c), c) for c in dataset.classes] == [(type(c), c) for c in classes]


@pytest.mark.parametrize("pattern", ["{:.2f}", "{:05.0f}", "{:.0f}-", "{:.0f}0000000000000000"])
def test_padded_quantities_are_regression(pattern, write):
    values = [pattern.format(value) for value in np.linspace(10, 900, 200)]
    dataset = load_table(write(make_noise_frame(y=values).to_csv(index=False)), target="y")
    assert (dataset.task, len(set(dataset.y))) == ("regression", 200)


def test_many_codes_require_data_task(write):
    codes = [f"{number:03}" for number in range(40)]
    path = write(make_noise_frame(400, y=repeat_labels(codes, 400)).to_csv(index=False))
    assert (
        parse_suggested_override(get_load_error(path, target="y"), "data.task") == "classification"
    )
    assert load_table(path, target="y", task="classification").classes == tuple(codes)
    assert load_table(path, target="y", task="regression").y[:3].tolist() == [0, 1, 2]


def test_spelling_in_late_rows_is_preserved(write):
    frame = make_noise_frame(600, y=["3.1", "3.2"] * 250 + ["3.10"] * 100)
    assert load_table(write(frame.to_csv(index=False)), target="y").classes == (
        "3.1",
        "3.10",
        "3.2",
    )


@pytest.mark.parametrize("file_format", ["frame", "csv", "xlsx"])
def test_frequent_none_among_numeric_classes_requires_override(file_format, tmp_path):
    source = make_noise_frame(60, y=repeat_labels(["None", 1, 2, "None", 3]))
    if file_format != "frame":
        frame, source = source, tmp_path / f"t.{file_format}"
        (frame.to_csv if file_format == "csv" else frame.to_excel)(source, index=False)
    message = get_load_error(source, target="y")
    kept = load_table(
        source, target="y", not_missing=parse_suggested_override(message, "data.not_missing")
    )
    assert (kept.classes, len(kept.y)) == (("1", "2", "3", "None"), 60)
    dropped = load_table(
        source, target="y", missing=parse_suggested_override(message, "data.missing")
    )
    assert (dropped.classes, len(dropped.y)) == ((1, 2, 3), 36)


def read_group_column(source, **options):
    is_frame = isinstance(source, pd.DataFrame)
    spec = DataSpec(path=None if is_frame else str(source))
    columns = ColumnInterpreter(read_table(spec, None, source if is_frame else None), spec)
    return read_groups(columns, 3, **options).tolist()


@pytest.mark.parametrize("ids", SPELLINGS, ids=lambda ids: ids[1])
def test_groups_keep_their_spelling(ids, save_frame):
    assert read_group_column(
        save_frame(make_noise_frame(60, g=repeat_labels(ids)))
    ) == repeat_labels(range(len(ids)))


def test_groups_in_a_large_file(write, monkeypatch):
    monkeypatch.setattr(table, "_SMALL_TABLE_CELLS", 0)
    path = write(make_noise_frame(60, g=repeat_labels(SPELLINGS[-1])).to_csv(index=False))
    assert read_group_column(path) == repeat_labels(range(4))
    path = write(make_noise_frame(60, g=repeat_labels(["007", "7", "7.0", ""])).to_csv(index=False))
    assert read_group_column(path, is_chosen=True) == repeat_labels([0, 1, 1, -1])
