import pickle
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lightgbm import LGBMRegressor
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from xgboost import XGBRegressor

from harness.features.encoding import FoldEncoder, InputCapabilities

PLAIN = InputCapabilities()
NATIVE = InputCapabilities(native_missing=True, native_categories=True, max_levels=255)
RANDOM = np.random.default_rng(0)
NAN = np.nan


def encode(train, test, input_capabilities, categorical=()):
    train, test = (np.array(values, float)[:, None] for values in (train, test))
    return FoldEncoder.fit(train, categorical, input_capabilities).transform(test)


def fit_predictor(library, X, y, categorical):
    """Fit `library`, and return a function that predicts unencoded rows."""
    encoder = FoldEncoder.fit(X, categorical, PLAIN if library == "plain" else NATIVE)
    X, native, options = encoder.transform(X), list(encoder.categorical), {}
    if library == "plain":
        model = GradientBoostingRegressor(n_estimators=8, learning_rate=1)
    elif library == "histogram":
        model = HistGradientBoostingRegressor(
            max_iter=8, learning_rate=1, categorical_features=native or None
        )
    elif library == "xgboost":
        feature_types = ["c" if index in native else "q" for index in range(X.shape[1])]
        model = XGBRegressor(n_estimators=8, learning_rate=1, feature_types=feature_types, n_jobs=1)
        model.set_params(enable_categorical=True)
    else:
        model = LGBMRegressor(n_estimators=8, learning_rate=1, verbose=-1, n_jobs=1)
        options = {"categorical_feature": native}
    model.fit(X, y, **options)
    return lambda rows: getattr(model, "booster_", model).predict(encoder.transform(rows))


LIBRARIES = pytest.mark.parametrize("library", ["plain", "histogram", "xgboost", "lightgbm"])


@LIBRARIES
def test_every_library_accepts_degenerate_columns(library):
    row_count = 3000
    X = np.column_stack(
        [
            RANDOM.integers(0, 3, row_count),
            RANDOM.integers(0, 2500, row_count),
            np.full((row_count, 2), NAN),
            np.ones((row_count, 2)),
            RANDOM.choice([np.inf, -np.inf, 1e300, -1e300, 0, NAN], row_count),
            RANDOM.normal(size=row_count),
        ]
    )
    unseen = np.array([[7, 9999, 1, 1, 5, NAN, 1e308, np.inf], [NAN] * 8])
    predict = fit_predictor(library, X, 10.0 * (X[:, 0] == 1), (0, 1, 2, 4))
    np.testing.assert_allclose(predict(X), 10.0 * (X[:, 0] == 1), atol=0.1)
    assert np.isfinite(predict(unseen)).all()


@LIBRARIES
@pytest.mark.parametrize(("offset", "step"), [(1.7e9, 1), (20_000, 1e-5), (0, 1e-12), (0, 1e290)])
def test_values_that_float32_would_merge_stay_distinct(library, offset, step):
    steps = np.arange(400) % 100
    X, y = (offset + step * steps)[:, None], 1.0 * (steps >= 37)
    np.testing.assert_allclose(fit_predictor(library, X, y, ())(X), y, atol=0.01)


def test_clean_rows_are_not_copied():
    X = RANDOM.normal(size=(50_000, 3))
    assert FoldEncoder.fit(X, (), PLAIN).transform(X) is X
    X[0, 0] = NAN
    assert FoldEncoder.fit(X, (), NATIVE).transform(X) is X


def test_missing_values_get_the_training_median_and_an_indicator():
    assert encode([1, 2, 9, NAN], [NAN, 100], PLAIN).tolist() == [[2, 1], [100, 0]]
    assert encode([1, 2, 9], [NAN, 100], PLAIN).tolist() == [[2], [100]]


def test_native_levels_are_numbered_from_training_rows():
    codes = encode([5, 9, 9, NAN], [9, 5, 7, NAN], NATIVE, (0,))
    np.testing.assert_array_equal(codes[:, 0], [1, 0, NAN, NAN])


def test_unseen_levels_get_the_code_of_infrequent_levels():
    input_capabilities = InputCapabilities(
        native_missing=True, native_categories=True, max_levels=3
    )
    levels = [1, 2, 3, 3, 3, 4, 4]
    assert encode(levels, [1, 9, NAN], input_capabilities, (0,))[:, 0].tolist() == [2, 2, 2]
    np.testing.assert_array_equal(
        encode([*levels, NAN], [9, NAN], input_capabilities, (0,))[:, 0], [2, NAN]
    )


def test_unseen_values_are_imputed_if_training_had_no_missing_or_infrequent_ones():
    assert encode([5, 9, 9], [9, 7, NAN], NATIVE, (0,))[:, 0].tolist() == [1, 1, 1]
    assert encode([1, 2, 9], [NAN, 100], NATIVE).tolist() == [[2], [100]]


def test_levels_beyond_max_levels_are_grouped():
    input_capabilities = InputCapabilities(
        native_missing=True, native_categories=True, max_levels=3
    )
    codes = encode([1, 2, 3, 3, 3, 4, 4], [3, 4, 1, 2], input_capabilities, (0,))
    assert codes[:, 0].tolist() == [0, 1, 2, 2]


def test_infrequent_levels_are_grouped_without_max_levels():
    levels = np.r_[np.arange(50).repeat(10), np.arange(50, 500)]
    codes = encode(levels, range(500), InputCapabilities(True, True, None), (0,))
    assert codes[:, 0].tolist() == [*range(50), *[50] * 450]


def test_one_hot_encoding_is_bounded_and_distinguishes_all_levels():
    assert encode([4, 4, 7, NAN], [4, NAN, 7, 8], PLAIN, (0,)).tolist() == np.eye(4, 3).tolist()
    encoded = encode(range(5000), range(5000), PLAIN, (0,))
    assert encoded.shape[1] == 33
    assert len(np.unique(encoded, axis=0)) == 5000


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(train=arrays(float, 12), test=arrays(float, 12, elements=st.floats(allow_nan=False)))
def test_encoding_of_any_floats_is_finite_and_monotonic(train, test):
    encoded = encode(train, np.sort(test), PLAIN)
    assert np.isfinite(encoded.astype(np.float32)).all()
    assert (np.diff(encoded[:, 0]) >= 0).all()


@pytest.mark.parametrize("input_capabilities", [PLAIN, NATIVE])
def test_encoder_survives_a_msgpack_round_trip(input_capabilities):
    random = np.random.default_rng(1)
    X = np.column_stack(
        [random.integers(0, 90, 400), 1.7e9 + random.integers(0, 50, 400), random.normal(size=400)]
    )
    X[::7] = NAN
    encoder = FoldEncoder.fit(X[:200], (0,), input_capabilities)
    restored = msgspec.msgpack.decode(msgspec.msgpack.encode(encoder), type=FoldEncoder)
    assert restored == encoder
    np.testing.assert_array_equal(restored.transform(X), encoder.transform(X))


def test_a_worker_unpickles_an_encoder_with_numpy_alone():
    encoder = FoldEncoder.fit(np.eye(3), (0,), NATIVE)
    script = "import pickle, sys; pickle.load(sys.stdin.buffer); print('pandas' in sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(encoder), capture_output=True
    )
    assert run.stdout.strip() == b"False"
