"""Small tables for the data tests, and helpers that load them."""

import pickle
import shlex
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from harness.config.schema import DataSpec, SplitSpec
from harness.data.loading import load_dataset
from harness.data.new_rows import build_column_profiles, read_new_rows
from harness.errors import InputError


def make_customer_frame(rows=60):
    """Return one column of each type, with missing values, and an independent target."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "income": rng.uniform(500, 90_000, rows).round(2),
            "visits": rng.integers(0, 5000, rows),
            "change": rng.normal(size=rows).round(2),
            "city": rng.choice(["Zürich", "Málaga", "Lyon, Rhône"], rows),
            "joined": pd.Timestamp("2020-01-13") + pd.to_timedelta(rng.permutation(rows), "D"),
            "churn": rng.choice(["yes", "no"], rows),
        }
    )
    frame.loc[[3, 17], "change"] = np.nan
    frame.loc[5, "city"] = np.nan
    return frame


def make_noise_frame(rows=200, **columns):
    """Return two random features and a random target `y`, with `columns` added or replaced."""
    rng = np.random.default_rng(1)
    base = {name: rng.normal(size=rows) for name in ("a", "b", "y")}
    return pd.DataFrame(base | columns)


def load_table(source, cv=None, seed=0, run_checks=False, **keys):
    """Load `source`, a path or a DataFrame, with the `data` keys in `keys`."""
    frame = source if isinstance(source, pd.DataFrame) else None
    if frame is None and source is not None:
        keys["path"] = str(source)
    if frame is not None and "y" in frame:
        keys.setdefault("target", "y")
    spec = msgspec.convert(keys, DataSpec)
    return load_dataset(
        "table", spec, SplitSpec(**cv or {}), seed, Path("unused"), frame, run_checks
    )


def read_new_matrix(dataset, rows, accept=(), **data):
    """Return `rows` converted with the schema of `dataset`."""
    schema = pickle.loads(pickle.dumps(dataset.schema))
    return read_new_rows(rows, schema, build_column_profiles(schema, dataset.X), accept, data).X


def get_load_error(source, cv=None, **keys):
    with pytest.raises(InputError) as caught:
        load_table(source, cv, **keys)
    message = str(caught.value)
    assert "\n\n" not in message
    return message


def parse_suggested_override(message, key):
    """Return the value that the shell and Hydra parse from the override of `key` in `message`."""
    start = message.index(f"{key}=")
    if message[start - 1] == "'":
        lexer = shlex.shlex(message[start - 1 :], posix=True)
        lexer.whitespace_split = True
        word = lexer.get_token()
    else:
        word = message[start:].split()[0]
    return OverridesParser.create().parse_override(word).value()


def join_messages(dataset):
    return " ".join(event.message for event in dataset.events if event.kind != "warning")


def get_feature(dataset, name):
    return dataset.X[:, dataset.features.index(name)]
