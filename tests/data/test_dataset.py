import itertools

import numpy as np
import pandas as pd

from harness.data.dataset import hash_rows, label_duplicate_rows
from tests.data.tables import load_table, make_noise_frame


def test_duplicate_rows_match_pandas():
    rows = np.array(list(itertools.product([-2.0, -1, 0, 1, 2], repeat=7)))
    rows = np.vstack([rows, rows[::3]])
    copies = label_duplicate_rows(hash_rows(np.ascontiguousarray(rows.T)))
    assert pd.Series(copies).duplicated().equals(pd.DataFrame(rows).duplicated())


def test_fingerprint_depends_on_values_and_types_only():
    frame = make_noise_frame(zero=0.0, incomplete=np.resize([1, np.nan], 200), y=np.arange(200) % 2)
    equivalent = frame.assign(zero=-0.0, incomplete=np.resize([1, -np.nan], 200)).rename(
        columns={"a": "c"}
    )
    assert load_table(equivalent).fingerprint == load_table(frame).fingerprint
    perturbed = frame.copy()
    perturbed.loc[7, "a"] = np.nextafter(frame.a[7], 9)
    others = [load_table(f) for f in (frame, perturbed, frame[::-1], frame.assign(y=1 - frame.y))]
    others += [load_table(frame, task="regression"), load_table(frame, categories=["zero"])]
    assert len({dataset.fingerprint for dataset in others}) == len(others)


def test_verbatim_columns_are_those_that_pandas_changes():
    columns = {
        "garage": ["None", "attached"],
        "version": ["1.1", "1.10"],
        "size": ["1.230", "987"],
        "code": ["1.1", "1.10", "x", "x"],
        "town": ["Oslo", "Lima"],
        "y": ["3.1", "3.10"],
    }
    frame = make_noise_frame(**{name: np.resize(cells, 200) for name, cells in columns.items()})
    dataset = load_table(frame, categories=["version", "code"], decimal="comma")
    assert dataset.verbatim_columns == ("garage", "version", "size", "y")


def test_events_have_kinds_and_columns():
    frame = make_noise_frame(Id=np.arange(200), mass=[f"{row / 4} kg" for row in range(200)])
    frame.loc[0, "y"] = np.nan
    assert [(event.kind, event.columns) for event in load_table(frame, drop=["a"]).events] == [
        ("target", ("y",)),
        ("shape", ()),
        ("dropped_columns", ("Id",)),
        ("dropped_rows", ("y",)),
        ("parsing", ("mass",)),
        ("user_decision", ("a",)),
    ]
