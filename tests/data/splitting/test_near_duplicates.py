import numpy as np
import pandas as pd
import pytest

from harness.data.splitting.near_duplicates import merge_near_duplicates
from tests.data.tables import join_messages, load_table


@pytest.mark.parametrize("jitter", [1e-7, 1e-4, 1e-2])
@pytest.mark.parametrize(("columns", "copy_count"), [(4, 2), (6, 12), (40, 4)])
def test_near_duplicates_stay_on_one_side(columns, copy_count, jitter):
    random = np.random.default_rng(columns)
    origin = random.permutation(np.repeat(np.arange(200), copy_count))
    X = random.normal(size=(200, columns))[origin]
    X = (X + random.normal(0, jitter, X.shape)) * 10.0 ** random.integers(-3, 6, columns)
    X[origin % 9 == 0, 0] = np.nan
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.array([*"abc"])[origin % 3])
    dataset = load_table(frame.assign(y=random.integers(0, 2, 200)[origin]))
    assert "near-duplicates" in join_messages(dataset)
    for split in dataset.splits:
        train, valid, test = (set(origin[rows]) for rows in (split.train, split.valid, split.test))
        assert not (train & test or valid & test or train & valid)
        assert 30 <= len(test) <= 50


@pytest.mark.parametrize("rows", [60, 3000])
@pytest.mark.parametrize("columns", [1, 2, 3, 10])
def test_rows_that_are_close_by_chance_are_not_merged(rows, columns):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, columns))
    for table in (X, np.exp(3 * X), X.cumsum(axis=0), np.unique((X * 9).round(), axis=0)):
        labels = np.arange(len(table))
        assert (merge_near_duplicates(table, (), labels) == labels).all()
