import csv
import io
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.metrics import roc_auc_score

from harness.cli.main import main
from harness.data import new_rows
from harness.data.readers import text
from harness.inference import batch
from tests.inference.sweeps import FORMAT_1, generate_customers, run_sweep
from tests.sweeps import ROOT

FRAME = generate_customers()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A sweep whose model is saved, and whose training table has moved."""
    output_directory = tmp_path_factory.mktemp("predict")
    directory = run_sweep(output_directory, FRAME).directory
    moved = (output_directory / "training.csv").rename(output_directory / "moved.csv")
    assert main(["predict", str(directory), str(moved)]) == 2
    assert main(["predict", str(directory), str(moved), f"data.path={moved}"]) == 0
    return directory


@pytest.fixture
def predict(directory, tmp_path, capsys):
    def predict(rows, *keys, status=0):
        rows.to_csv(path := tmp_path / "new.csv", index=False)
        assert main(["predict", str(directory), str(path), *map(str, keys)]) == status
        return capsys.readouterr()

    return predict


def parse_csv(content):
    return pd.read_csv(io.StringIO(content), dtype=str, keep_default_na=False)


def test_output_has_the_input_rows_verbatim_and_their_predictions(predict, tmp_path, monkeypatch):
    rows, to = FRAME[::-1].reset_index(drop=True), tmp_path / "für (uns).csv"
    printed = predict(rows).out
    monkeypatch.setattr(batch, "_CSV_BLOCK_CELLS", 50)
    monkeypatch.setattr(new_rows, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    assert predict(rows, f"to={to}").out == f"Predictions: {to}\n"
    assert to.read_text() == printed
    table = parse_csv(printed)
    assert list(table) == [*FRAME, "prediction", "p_007", "p_010"]
    pd.testing.assert_frame_equal(table[list(FRAME)], rows.astype(str))
    rare, common = table["p_007"].astype(float), table["p_010"].astype(float)
    assert np.allclose(rare + common, 1) and roc_auc_score(rows["y"] == "007", rare) > 0.9
    assert (table["prediction"] == np.where(rare > 0.5, "007", "010")).all()
    single_row = parse_csv(predict(rows[5:6].drop(columns="y")).out)
    assert single_row.iloc[0].equals(table.drop(columns="y").iloc[5].rename(0))
    assert list(parse_csv(predict(table).out))[5::3] == ["input_prediction", "prediction"]


def test_threshold_applies_to_the_rarer_class(predict):
    rare = parse_csv(predict(FRAME).out)["p_007"].map(float)
    threshold = sorted(rare)[100]
    table = parse_csv(predict(FRAME, f"threshold={threshold!r}").out)
    assert ((table["prediction"] == "007") == (rare >= threshold)).all()
    assert threshold < 0.4


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(predict):
    texts = ["=1+1", "@a", "-2+3", "+cmd", 'a,"b"\nc', "-5", "-1,5", "x;=1"]
    printed = predict(FRAME[:8].assign(**{"=note": texts}))
    header, *rows = csv.reader(io.StringIO(printed.out))
    assert header[5] == "'=note" and ',"x;=1",' in printed.out
    assert [row[5] for row in rows] == [*(f"'{text}" for text in texts[:4]), *texts[4:]]


def test_a_changed_column_is_rejected_and_a_new_level_is_counted(predict, tmp_path):
    to, numbered = tmp_path / "out.csv", FRAME.assign(month=5, rate=12)
    printed = predict(numbered, f"to={to}", status=2).err
    assert "'month'" in printed and "'rate'" in printed and not to.exists()
    assert "'accept=[month,rate]'" in printed
    assert len(parse_csv(predict(numbered, "accept=[month,rate]").out)) == 300
    assert "1 new level in 100 rows" in predict(FRAME.assign(month=["may", "jun", "jul"] * 100)).err


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("threshold=1.5", "from 0 to 1"),
        ("threshold=high", "from 0 to 1"),
        ("to=out.xlsx", "ends in .csv"),
        ("interval=0.8", "interval is for regression"),
        ("explain=maybe", "explain must be true or false"),
        ("too=out.csv", "Did you mean 'to'"),
        ("accept=mont", "Did you mean 'month'"),
        ("n_estimators=3", "Add data.path=FILE"),
    ],
)
def test_bad_keys_are_rejected(predict, key, message):
    assert message in predict(FRAME, key, status=2).err


def test_no_input_is_overwritten(predict, directory, tmp_path):
    (link := tmp_path / "link.csv").symlink_to(tmp_path / "new.csv")
    for to in (link, directory.parent / "moved.csv", directory / "cells.csv"):
        assert "would be overwritten" in predict(FRAME, f"to={to}", status=2).err
        assert "prediction" not in to.read_text()


def test_no_file_of_another_sweep_is_overwritten(predict, tmp_path):
    other = shutil.copytree(FORMAT_1 / "one_depth", tmp_path / "other")
    (other / "later_release.csv").write_text("dataset,error\n")
    (link := tmp_path / "link.csv").symlink_to(other / "summary.csv")
    before = {path: path.read_bytes() for path in other.iterdir()}
    for to in (other / "cells.csv", other / "later_release.csv", other / "importance.csv", link):
        assert "a result file of a sweep" in predict(FRAME, f"to={to}", status=2).err
    assert {path: path.read_bytes() for path in other.iterdir()} == before
    for row_count in (5, 3):  # earlier predictions may be replaced
        predict(FRAME[:row_count], f"to={other / 'scored.csv'}")
        assert len(pd.read_csv(other / "scored.csv")) == row_count


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_parquet_output_has_the_csv_outputs_values(
    predict, directory, tmp_path, monkeypatch, suffix
):
    expected = parse_csv(predict(FRAME).out)
    path, to = tmp_path / f"new{suffix}", tmp_path / "out.parquet"
    FRAME.to_parquet(tmp_path / "new.parquet")
    monkeypatch.setattr(new_rows, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    assert main(["predict", str(directory), str(path), f"to={to}"]) == 0
    table = pd.read_parquet(to)
    assert (table["balance"].dtype == float) == (suffix == ".parquet")
    floats = dict.fromkeys(["balance", "p_007", "p_010"], float)
    pd.testing.assert_frame_equal(table.astype(floats), expected.astype(floats))


def test_late_error_writes_nothing(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(new_rows, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    rows = FRAME.assign(balance=FRAME["balance"].astype(str).mask(FRAME.index == 290, "much"))
    printed = predict(rows, status=2)
    assert not printed.out and "'balance'" in printed.err and "line 292" in printed.err
    (to := tmp_path / "out.csv").write_text("old")
    predict(rows, f"to={to}", status=2)
    assert to.read_text() == "old"


def test_unreadable_file_is_rejected_before_the_refit(predict, directory):
    keys = ("n_estimators=3", "learning_rate=0.1", f"data.path={directory.parent / 'moved.csv'}")
    printed = predict(FRAME.drop(columns="rate"), *keys, status=2).err
    assert "'rate'" in printed and "Refitting" not in printed


def test_replaced_output_keeps_its_mode(predict, tmp_path):
    (to := tmp_path / "private.csv").touch(0o600)
    predict(FRAME, f"to={to}")
    assert to.stat().st_mode & 0o777 == 0o600 and len(pd.read_csv(to)) == len(FRAME)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("destination", "unbuffered"), [("/dev/full", ""), ("redirected.csv", "1"), ("to", "")]
)
@pytest.mark.slow
def test_incomplete_write_fails(directory, tmp_path, destination, unbuffered):
    command = [sys.executable, "-B", "-m", "harness", "predict", directory]
    command.append(directory.parent / "moved.csv")
    (to := tmp_path / "to.csv").write_text("old")
    if destination == "to":
        command.append(f"to={to}")
    with (tmp_path / destination).open("wb") as stdout:
        process = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            # The limit falls inside the last block, whose short write no later write exposes.
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        )
    assert process.returncode == 1 and process.stderr.startswith("Error: Cannot write")
    assert len(process.stderr.splitlines()) == 1
    assert to.read_text() == "old" and not list(tmp_path.glob(".*"))


def test_format_1_directory_predicts(tmp_path, capsys):
    directory = shutil.copytree(FORMAT_1 / "two_depths", tmp_path / "sweep")
    rows = load_diabetes(as_frame=True).frame
    rows.to_parquet(path := tmp_path / "rows.parquet")
    command = ["predict", str(directory), str(path)]
    assert main(command) == 2
    assert "dataset=iris or dataset=diabetes" in capsys.readouterr().err
    assert main([*command, "dataset=diabetes", "algorithm=lightgbm", "max_depth=2"]) == 0
    printed = capsys.readouterr()
    table = pd.read_csv(io.StringIO(printed.out))
    assert list(table) == [*rows, "prediction"] and "max_depth=2" in printed.err
    assert table["prediction"].corr(rows["target"]) > 0.6
