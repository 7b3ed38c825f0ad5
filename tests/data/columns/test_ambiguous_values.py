"""One error lists every unreadable column, and each of its resolutions loads the table."""

import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from harness.errors import AmbiguousInputError, InputError
from tests.data.tables import get_feature, load_table, make_noise_frame

SIZES = np.random.default_rng(0).uniform(1, 90, 200).round(1)
DAYS = pd.date_range("2020-01-01", periods=200)


def replace_cells(cells, *replacements):
    return [*cells[:10], *replacements, *cells[10 + len(replacements) :]]


INVALID_COLUMNS = {
    "flow": replace_cells([f"{size} lpm" for size in SIZES], "3.5 gpm"),
    "power": replace_cells([f"{size} kW" for size in SIZES], "null kW", "null kW"),
    "width": replace_cells(list(map(str, SIZES)), *(f"{low} - 45" for low in range(8))),
    "views": replace_cells([f"{size}k" for size in SIZES], "1.5M"),
    "sold": replace_cells(DAYS.strftime("%Y-%m-%d"), *(f"week {week}" for week in range(8))),
    "birthday": DAYS.strftime("%b-%d"),
}
AMBIGUOUS_COLUMNS = {
    "opened": replace_cells(["01/02/2020", "03/04/2020"] * 100, "never"),
    "cost": replace_cells(["$12", "$30"] * 100, "¥700"),
}


def get_error(frame, cv=None, **keys):
    with pytest.raises(AmbiguousInputError) as caught:
        load_table(frame, cv, **keys)
    return caught.value


def load_with_resolution(frame, resolution, **keys):
    overrides = {key.removeprefix("data."): value for key, value in resolution.items()}
    return load_table(frame, **keys | overrides)


@pytest.mark.parametrize("seed", range(8))
def test_all_problems_are_listed_and_every_resolution_loads(seed):
    columns = INVALID_COLUMNS | AMBIGUOUS_COLUMNS
    names = np.random.default_rng(seed).choice(list(columns), 4, replace=False).tolist()
    frame = make_noise_frame(**{name: columns[name] for name in names})
    error = get_error(frame, drop=["a"], missing=[-1])
    assert all(f"column {name!r}" in str(error) for name in names)
    assert len(error.resolutions) == 1 + len(AMBIGUOUS_COLUMNS.keys() & names)
    for resolution in error.resolutions:
        dataset = load_with_resolution(frame, resolution, drop=["a"], missing=[-1])
        assert "a" not in dataset.features
        assert -1 in dataset.schema.missing.numbers


def test_problem_hidden_by_another_is_listed():
    target = replace_cells(list(map(str, SIZES)), "ask")
    frame = make_noise_frame(opened=AMBIGUOUS_COLUMNS["opened"][::-1], y=target)
    error = get_error(frame)
    assert all(text in str(error) for text in ("3 problems", "'ask'", "'never'", "date_order"))
    first_days = [
        get_feature(load_with_resolution(frame, r), "opened")[0] for r in error.resolutions
    ]
    assert pd.to_datetime(first_days, unit="D").strftime("%m-%d").tolist() == ["04-03", "03-04"]


def test_row_that_is_invalid_in_several_columns_is_skipped():
    frame = make_noise_frame().astype({"a": "str", "b": "str"})
    frame.loc[0, ["a", "b"]] = "kg", "cm"
    assert get_error(frame).resolutions == [{"data.skip_lines": [1]}]


def test_data_check_shares_the_message():
    frame = make_noise_frame(flow=INVALID_COLUMNS["flow"]).assign(leak=lambda frame: 2 * frame.y)
    error = get_error(frame, run_checks=True)
    assert "'flow'" in str(error) and "'leak'" in str(error)
    datasets = [load_with_resolution(frame, r, run_checks=True) for r in error.resolutions]
    assert ["leak" in dataset.features for dataset in datasets] == [False, True]


@pytest.mark.parametrize(
    ("columns", "keys"),
    [({"color": "red"}, {"numbers": ["color"]}), ({"y": INVALID_COLUMNS["birthday"]}, {})],
)
def test_no_command_is_offered_if_none_works(columns, keys):
    with pytest.raises(InputError, match=f"olumn {next(iter(columns))!r}") as caught:
        load_table(make_noise_frame(flow=INVALID_COLUMNS["flow"], **columns), **keys)
    assert not isinstance(caught.value, AmbiguousInputError)


@pytest.mark.slow
def test_printed_command_runs(tmp_path):
    def run_command(arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    make_noise_frame(**INVALID_COLUMNS).to_csv(tmp_path / "table.csv", index=False)
    failed = run_command(
        shlex.split(
            "-m harness data.path=table.csv data.target=y algorithms=lightgbm learning_rate=0.1 "
            "n_estimators=5 cv.folds=2 workers=1"
        )
    )
    assert failed.returncode == 2
    [command] = [line for line in failed.stderr.splitlines() if line.startswith("python -m")]
    succeeded = run_command(shlex.split(command)[1:])
    assert succeeded.returncode == 0, succeeded.stderr
