from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest

from harness.inference.model_store import load_model_file
from harness.inference.predictor import OutputOptions
from harness.inference.serialization import FORMAT_VERSION, deserialize_value, serialize_value
from tests.inference.sweeps import generate_customers, load_predictor, run_sweep

# Written in saved-model format 1. Every later release must load these files: never regenerate them.
FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", ["lightgbm_threshold", "scratch_gbm_log_target"])
def test_model_of_format_1_gives_its_stored_predictions(name):
    predictor = load_model_file(FORMAT_1 / f"{name}.model").predictor
    options = OutputOptions(interval=None if predictor.classes else 0.8)
    actual = predictor.predict_table(FORMAT_1 / "rows.csv", options)
    pd.testing.assert_frame_equal(actual, pd.read_csv(FORMAT_1 / f"{name}.csv"), rtol=1e-9)


@pytest.mark.parametrize("algorithm", ["lightgbm", "xgboost", "sklearn_hist_gbm", "scratch_gbm"])
def test_saved_predictor_names_no_module_of_this_package(algorithm, tmp_path):
    results = run_sweep(tmp_path, generate_customers(), f"algorithms={algorithm}", "n_estimators=3")
    content = load_predictor(results).to_bytes()
    assert b"harness" not in content and b"algorithms" not in content


def test_values_keep_their_types():
    value = {"labels": (True, 1, 1.0, "1", 10**30, -(2**63), None), "set": frozenset({"a"}), "": []}
    assert repr(deserialize_value(serialize_value(value))) == repr(value)
    array = np.array([[np.nan, np.inf]], dtype=np.float32)
    np.testing.assert_array_equal(deserialize_value(serialize_value(array)), array, strict=True)


def test_later_format_is_rejected():
    content = msgspec.msgpack.encode({"format_version": FORMAT_VERSION + 1, "value": None})
    with pytest.raises(ValueError, match=f"format_version={FORMAT_VERSION + 1}"):
        deserialize_value(content)
