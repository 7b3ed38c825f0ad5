import sys

import pandas as pd
import pytest

from tests.sweeps import ROOT, build_plan, run_fits, select_scores


def count_fits_run(capsys):
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Fits"))
    return int(line.split()[-3])


def test_only_new_or_corrupt_fits_are_run(tmp_path, capsys):
    first = run_fits(tmp_path, "+sweep=tiny")
    assert count_fits_run(capsys) == 8
    again = run_fits(tmp_path, "+sweep=tiny", "workers=1")
    assert (count_fits_run(capsys), again.directory) == (0, first.directory)

    fits = build_plan("+sweep=tiny").fits[:4]  # the cache also holds the importance tasks
    cut, flipped, swapped, other = (next(tmp_path.rglob(f"{fit.key}-*.fit")) for fit in fits)
    cut.write_bytes(cut.read_bytes()[:50])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x07")
    swapped.write_bytes(other.read_bytes())
    repaired = run_fits(tmp_path, "+sweep=tiny")
    assert count_fits_run(capsys) == 3
    pd.testing.assert_frame_equal(
        select_scores(repaired.cells), select_scores(first.cells), check_exact=True
    )

    wider = run_fits(tmp_path, "+sweep=tiny", "learning_rate=[0.01,0.1,1]")
    assert count_fits_run(capsys) == 4
    assert wider.directory != first.directory


@pytest.mark.parametrize("changed", ["table.csv", "my_models.py"])
def test_a_changed_file_is_never_served_from_the_cache(tmp_path, capsys, monkeypatch, changed):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_models.py").write_text((ROOT / "tests" / "estimators.py").read_text())
    rows = [f"{i * 37 % 11 / 3},{i * 13 % 17 / 7}" for i in range(60)]
    (tmp_path / "table.csv").write_text("\n".join(["x,y", *rows, ""]))
    sweep = (
        *("+sweep=tiny", f"data.path={tmp_path}/table.csv", "data.target=y", "workers=1"),
        "algorithms.shrunk.regressor=my_models.Shrunk",
    )
    run_fits(tmp_path, *sweep)
    assert count_fits_run(capsys) == 8
    with (tmp_path / changed).open("a") as stream:
        stream.write("1.5,2.5\n")
    run_fits(tmp_path, *sweep)
    assert count_fits_run(capsys) == 8
    del sys.modules["my_models"]
