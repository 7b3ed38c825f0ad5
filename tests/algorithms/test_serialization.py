import datetime
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError

from algorithms import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    export_state,
    import_state,
)
from tests.algorithms.tables import make_table, predict_outputs, predict_stages

# Exported states with their inputs and predictions. Never regenerate: add a file for a new version.
STATE_FIXTURE = Path(__file__).with_name("state_v1.json")
DAYS = pd.date_range("2020-03-28", periods=4)
MODELS = [
    (AdaBoostClassifier(3, max_depth=2), 3),
    (AdaBoostClassifier(3, algorithm="SAMME.R"), 2),
    (AdaBoostRegressor(3, max_depth=2, random_state=0), 0),
    (GradientBoostingClassifier(2, max_depth=2, class_weight={"b": 2.0}), 3),
    (GradientBoostingClassifier(3, multi_strategy="multi_output_tree", splitter="random"), 3),
    (GradientBoostingClassifier(3, max_depth=2, loss="exponential"), 2),
    (GradientBoostingRegressor(3, max_depth=2, loss="poisson", monotonic_cst={"x3": 1}), 0),
    (GradientBoostingRegressor(3, max_depth=2, early_stopping=True, random_state=0), 0),
]


def make_frame(class_count):
    """Return a DataFrame with missing values and a categorical column, and its target."""
    X, y = make_table(200, class_count, column_count=4, distinct=8, missing=0.1)
    frame = pd.DataFrame(X).add_prefix("x")
    frame["color"] = np.where(y > np.median(y), "red", "blue")
    frame.loc[::3, "color"] = "green"
    return frame, np.array(list("abc"), object)[y] if class_count else np.exp(y)


def assert_plain_data(value):
    if type(value) is dict:
        assert all(type(key) is str for key in value)
        assert_plain_data(list(value.values()))
    elif type(value) is list:
        for item in value:
            assert_plain_data(item)
    elif type(value) is np.ndarray:
        assert value.dtype.kind in "biufU"
    else:
        assert type(value) in (type(None), bool, int, float, str)


def decode_array(entry):
    if "array" not in entry:
        return entry
    return np.array(entry["array"], entry["dtype"]).reshape(entry["shape"])


@pytest.mark.parametrize(("model", "class_count"), MODELS, ids=repr)
def test_round_trip_preserves_predictions_and_attributes(model, class_count):
    X, y = make_frame(class_count)
    model = clone(model).fit(X, y)
    state = export_state(model)
    assert_plain_data(state)
    assert b"algorithms" not in pickle.dumps(state)
    restored = import_state(state)
    assert restored.get_params() == model.get_params()
    assert_array_equal(predict_stages(restored, X), predict_stages(model, X))
    assert_array_equal(restored.predict(X), model.predict(X), strict=True)
    assert_array_equal(restored._forest.nodes, model._forest.nodes)
    assert_array_equal(restored.feature_importances_, model.feature_importances_)
    assert_array_equal(
        predict_outputs(restored.truncated(1), X), predict_outputs(model.truncated(1), X)
    )
    for name in vars(model):
        if name.endswith("_"):
            assert_array_equal(getattr(restored, name), getattr(model, name))


@pytest.mark.parametrize(
    "categories",
    [
        [0, 1, 2, 3],
        [-1.5, 0.1, 2, 1e9],
        ["a", 1, 2.5, (1, 2)],
        pd.array(list("abcd"), "string[pyarrow]"),
        DAYS,
        DAYS.tz_localize("Europe/Paris"),
        DAYS - DAYS[0],
        DAYS.to_period(),
        pd.interval_range(0, 4),
    ],
    ids=lambda categories: str(categories[-1]),
)
def test_round_trip_preserves_categories_of_any_dtype(categories):
    codes = np.arange(40) % 4
    X = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, categories)})
    state = export_state(GradientBoostingRegressor(1, learning_rate=1).fit(X, codes))
    assert_plain_data(state)
    assert_allclose(import_state(state).predict(X), codes, atol=1e-12)


def test_custom_loss_and_random_state_objects_are_not_exported():
    class SquaredLoss:
        def loss(self, y, raw):
            return 0.5 * (y - raw) ** 2

        def gradient(self, y, raw):
            return raw - y

    X, y = make_table(100)
    model = GradientBoostingRegressor(
        np.int64(3), loss=SquaredLoss(), random_state=np.random.RandomState(0)
    ).fit(X, y)
    state = export_state(model)
    assert_plain_data(state)
    assert_array_equal(import_state(state).predict(X), model.predict(X))


def test_stored_version_1_states_give_their_stored_predictions():
    stored = json.loads(STATE_FIXTURE.read_text(), object_hook=decode_array)
    assert len(stored) == 7
    for entry in stored:
        model, X = import_state(entry["state"]), pd.DataFrame(entry["X"])
        assert_allclose(predict_outputs(model, X), entry["outputs"], rtol=1e-12)


def test_unsupported_input_is_rejected():
    with pytest.raises(NotFittedError):
        export_state(AdaBoostClassifier())
    with pytest.raises(TypeError, match=r"got .*HistGradientBoostingRegressor"):
        export_state(HistGradientBoostingRegressor())
    with pytest.raises(ValueError, match="format_version=2"):
        import_state({"format_version": 2})
    X = pd.DataFrame({"day": pd.Categorical([datetime.time(1), datetime.time(2)])})
    with pytest.raises(TypeError, match=r"Cannot export datetime\.time"):
        export_state(GradientBoostingRegressor(1).fit(X, [0, 1]))
