import numpy as np
import pandas as pd
import pytest

from harness.records import DataEvent
from tests.data.tables import join_messages, load_table, make_noise_frame, parse_suggested_override

RNG = np.random.default_rng(0)
ROWS = np.arange(300)
SPARSE = np.sort(RNG.choice(np.arange(10**5, 10**6), 300, replace=False))
WORDS = ["the", "service", "was", "slow", "kind", "staff", "never", "again", "good", "food"]

DROPPED = {
    "Id": ROWS + 1,
    "instant": ROWS + 1,
    "shuffled": RNG.permutation(ROWS),
    "Unnamed: 0": np.sort(RNG.choice(2000, 300, replace=False)),
    "customerID": RNG.permutation(SPARSE),
    "account_number": SPARSE,
    "order_id": [f"{n}" for n in SPARSE[:-1]] + ["C17"],
    "email": [f"user{n}@example.org" for n in SPARSE],
    "review": [" ".join(RNG.choice(WORDS, 8)) for _ in range(200)] + ["no comment at all"] * 100,
}
KEPT = {
    "price": SPARSE,
    "population": SPARSE,
    "x": np.sort(RNG.normal(size=300)),
    "year": ROWS + 1700,
    "day": ROWS + 1,
    "dose_mg": ROWS,
    "torque": ROWS * 5,
    "Reynolds number": np.sort(RNG.choice(10**6, 300, replace=False)),
    "amount paid": SPARSE,
    "store_id": ROWS % 30,
    "sold": pd.date_range("2020-01-01", periods=300).strftime("%d %b %Y"),
    "town": [f"Town {n}" for n in RNG.integers(0, 250, 300)],
    "answer": RNG.choice(["I do not agree with this at all", "I agree with all of this"], 300),
    "constant": np.ones(300),
}


@pytest.mark.parametrize("name", DROPPED)
def test_identifiers_and_free_text_are_dropped_unless_kept(name):
    frame = make_noise_frame(300)
    frame.insert(0, name, DROPPED[name])
    dataset = load_table(frame)
    assert dataset.features == ("a", "b")
    assert ("free text" if name == "review" else "row identifiers") in join_messages(dataset)
    keep = parse_suggested_override(join_messages(dataset), "data.keep")
    assert len(load_table(frame, keep=keep, categories=keep).features) == 3


@pytest.mark.parametrize("name", KEPT)
def test_sorted_measurements_are_kept(name):
    assert name in load_table(make_noise_frame(300, **{name: KEPT[name]})).features


def test_sample_distinguishes_identifiers_from_high_cardinality():
    numbers = np.arange(100_000)
    names, accounts = (np.char.add("n", codes.astype(str)) for codes in (numbers, numbers // 4))
    assert load_table(make_noise_frame(100_000, name=names, account=accounts)).features == (
        "a",
        "b",
        "account",
    )


def test_empty_columns_are_dropped_and_reported():
    events = load_table(make_noise_frame(x=np.nan, z="?")).events
    assert DataEvent("dropped_columns", "Dropped as empty: 'x' and 'z'.", ("x", "z")) in events
