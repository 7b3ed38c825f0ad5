"""Built-in datasets, the user's own loaders, and DataFrames."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from scipy.sparse import csr_array
from sklearn.datasets import load_digits

from tests.data.tables import get_load_error, load_table, make_customer_frame, make_noise_frame

BUILT_IN = {
    "iris": (150, 4, 3),
    "wine": (178, 13, 3),
    "breast_cancer": (569, 30, 2),
    "digits": (1797, 64, 10),
    "diabetes": (442, 10, 0),
    "hastie_10_2": (12_000, 10, 2),
    "friedman1": (2000, 10, 0),
}


def load_built_in(name):
    path = Path(__file__).parents[3] / "conf" / "datasets" / f"{name}.yaml"
    return load_table(None, **yaml.safe_load(path.read_text())[name])


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_datasets(name):
    dataset = load_built_in(name)
    assert (*dataset.X.shape, len(dataset.classes)) == BUILT_IN[name]
    assert dataset.warnings == ()
    assert dataset.fingerprint == load_built_in(name).fingerprint


def test_a_built_in_dataset_equals_scikit_learns():
    dataset, (X, y) = load_built_in("digits"), load_digits(return_X_y=True)
    np.testing.assert_array_equal(dataset.X, X)
    np.testing.assert_array_equal(dataset.y, y)


def load_in_form(form):
    frame = make_noise_frame()
    X, y = frame[["a", "b"]], frame.y
    return {
        "arrays": (X.to_numpy(), y.tolist()),
        "pandas": (X, y.rename("price")),
        "sparse": (csr_array(X.to_numpy()), y.to_numpy()[:, None]),
        "bunch": {"data": X.to_numpy(), "target": y.to_numpy(), "feature_names": ["p", "q"]},
        "frame": frame,
        "short": (X, y[1:]),
        "text": "a table",
    }[form]


LOADER = "tests.data.readers.test_source.load_in_form"


@pytest.mark.parametrize("form", ["arrays", "pandas", "sparse", "bunch", "frame"])
def test_custom_loader(form):
    dataset = load_table(None, loader=LOADER, params={"form": form}, target=2)
    assert dataset.fingerprint == load_table(make_noise_frame()).fingerprint


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"loader": LOADER, "params": {"form": "short"}}, "one value for each"),
        ({"loader": LOADER, "params": {"form": "text"}}, "returned a str"),
        ({"loader": LOADER, "params": {"form": "frame"}}, "data.target=COLUMN"),
        ({"loader": LOADER}, "missing 1 required"),
        ({"loader": "nowhere.load"}, "No module named 'nowhere'"),
        ({"loader": LOADER, "path": "t.csv"}, "it has path and loader"),
        ({}, "it has none"),
    ],
)
def test_bad_sources(keys, cause):
    assert cause in get_load_error(None, **keys)


def test_pandas_types():
    steps = np.arange(200) % 4
    frame = make_noise_frame(
        band=pd.cut(steps, 2),
        view=pd.Series(["p", "q"] * 100, dtype=pd.ArrowDtype(pa.string_view())),
        wait=pd.to_timedelta(steps * 6, "h"),
        seen=pd.to_datetime(steps, unit="D", utc=True).tz_convert("Asia/Tokyo"),
        count=pd.array([None, 1, 2, 3] * 50, "Int8"),
    )
    dataset = load_table(frame)
    assert dataset.categorical == (2, 3)
    np.testing.assert_array_equal(dataset.X[[0, 3], 2:], [[0, 0, 0, 0, np.nan], [1, 1, 0.75, 3, 3]])


def test_a_dataframe_is_neither_changed_nor_shared():
    frame = make_customer_frame().assign(
        mixed=[1, "two"] * 30, lists=[[1], [2]] * 30, flag=[True, None] * 30
    )
    before = frame.copy(deep=True)
    dataset = load_table(frame, target="income")
    assert not np.shares_memory(dataset.y, frame.income.to_numpy())
    pd.testing.assert_frame_equal(frame, before)
    assert {"mixed", "lists", "flag"} < set(dataset.features)
