import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from algorithms import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BinnedTable,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    base,
)
from tests.algorithms.tables import make_table, predict_outputs


def test_any_sequence_of_fits_gives_the_models_of_the_plain_table():
    X, y = make_table(400, 3, missing=0.05)
    frame = pd.DataFrame(X).add_prefix("x").assign(code=y * 7 % 5, name=np.array(list("ab") * 200))
    rng = np.random.default_rng(0)
    weights = [None, rng.lognormal(size=400), np.arange(400) % 2, (np.arange(400) + 1) % 2]
    models = [
        GradientBoostingRegressor(max_bins=8),
        GradientBoostingRegressor(max_bins=16),
        GradientBoostingRegressor(max_bins=8, categorical_features=["code", "name"]),
        GradientBoostingClassifier(max_bins=8, class_weight={0: 9.0}),
        GradientBoostingClassifier(max_bins=8, early_stopping=True),
        AdaBoostClassifier(max_bins=8),
        AdaBoostRegressor(max_bins=8),
    ]
    table, reuse_count = BinnedTable(frame, max_entries=100), 0
    for _ in range(60):
        model = clone(models[rng.integers(len(models))])
        model.set_params(n_estimators=3, random_state=rng.integers(2))
        weight = weights[rng.integers(len(weights))]
        expected = predict_outputs(model.fit(frame, y, weight), frame)
        assert_array_equal(predict_outputs(model.fit(table, y, weight), table), expected)
        reuse_count += table.reused_seconds > 0
    assert reuse_count > 20


def test_table_is_binned_once_until_its_entry_is_evicted(monkeypatch):
    binned_with, bin_matrix = [], base.bin_matrix

    def record_binning(X, is_categorical, max_bins, *args):
        binned_with.append(max_bins)
        return bin_matrix(X, is_categorical, max_bins, *args)

    monkeypatch.setattr(base, "bin_matrix", record_binning)
    X, y = make_table(100)
    table, was_reused = BinnedTable(X, max_entries=2), []
    for depth, max_bins in enumerate([8, 8, 16, 8, 32, 8, 16], 1):
        GradientBoostingRegressor(2, max_depth=depth, max_bins=max_bins).fit(table, y)
        was_reused.append(table.reused_seconds > 0)
    assert binned_with == [8, 16, 32, 16]
    assert was_reused == [False, True, False, True, False, True, False]


def test_max_entries_must_be_positive():
    with pytest.raises(ValueError, match="max_entries must be at least 1; got 0"):
        BinnedTable([[1.0]], max_entries=0)
