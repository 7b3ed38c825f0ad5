import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from algorithms import GradientBoostingRegressor
from tests.algorithms.tables import SEEDED_ESTIMATORS, predict_outputs

rng = np.random.default_rng(0)
CODES = np.where(rng.uniform(size=400) < 0.1, np.nan, rng.integers(0, 6, 400))
ARRAY = np.column_stack([rng.normal(size=400), CODES])
Y = np.isin(CODES, [1, 4]) + (ARRAY[:, 0] + rng.normal(size=400) > 0) * 1
NAMES = pd.Series(CODES).map(dict(enumerate("abcdef")))


def make_frame(column):
    return pd.DataFrame({"size": ARRAY[: len(column), 0], "kind": column})


@pytest.mark.parametrize("estimator", SEEDED_ESTIMATORS)
@pytest.mark.parametrize(
    ("column", "selected"),
    [
        (NAMES.astype("category"), "from_dtype"),
        (NAMES.astype("str").where(NAMES.notna()), "from_dtype"),
        (NAMES.astype(object), "from_dtype"),
        (NAMES.astype(pd.ArrowDtype(pa.string())), "from_dtype"),
        (NAMES.astype(object), ["kind"]),
        (pd.Series(CODES).astype("Int64"), [1]),
        (CODES * 1e9 - 0.5, [False, True]),
    ],
)
def test_all_forms_of_categorical_features_give_the_same_model(estimator, column, selected):
    expected = predict_outputs(estimator(5, categorical_features=[1]).fit(ARRAY, Y), ARRAY)
    table = make_frame(column)
    assert_array_equal(
        predict_outputs(estimator(5, categorical_features=selected).fit(table, Y), table), expected
    )
    assert table.equals(make_frame(column))


def test_categories_are_matched_by_value_and_unseen_ones_are_missing():
    model = GradientBoostingRegressor(20).fit(make_frame(NAMES.astype("category")), Y)
    reordered = pd.Categorical(["b", "new", "c"], categories=["new", "c", "b"])
    expected = model.predict(make_frame(["b", None, "c"]))
    assert_array_equal(model.predict(make_frame(reordered)), expected)


@pytest.mark.parametrize("unseen", [6, 7, 500, -1, 1.5, 1e30, np.inf])
def test_unseen_codes_are_missing(unseen):
    model = GradientBoostingRegressor(20, categorical_features=[1]).fit(ARRAY, Y)
    assert model.predict([[0.3, unseen]]) == model.predict([[0.3, np.nan]])


@pytest.mark.parametrize("selected", [[2], ["color"], [-1], [0.5]])
def test_unknown_categorical_features_are_rejected(selected):
    with pytest.raises(ValueError, match="categorical_features holds"):
        GradientBoostingRegressor(categorical_features=selected).fit(make_frame(CODES), Y)


def test_rows_that_mix_numbers_and_text_give_the_model_of_their_frame():
    rows = [[int(code), "ab"[i % 2]] for i, code in enumerate(np.nan_to_num(CODES))]
    model = GradientBoostingRegressor(5, categorical_features=[0, 1])
    expected = model.fit(pd.DataFrame(rows), Y).predict(pd.DataFrame(rows))
    assert_array_equal(model.fit(rows, Y).predict(rows), expected)


def test_sparse_or_misshapen_input_is_rejected():
    model = GradientBoostingRegressor(2, categorical_features=[1])
    with pytest.raises(TypeError, match="dense data is required"):
        model.fit(sparse.csr_array(ARRAY), Y)
    with pytest.raises(ValueError, match="Expected 2D array"):
        model.fit(CODES, Y)
    model.fit(make_frame(NAMES).to_numpy(), Y)
    with pytest.raises(ValueError, match="expecting 2 features"):
        model.predict([[0.3]])


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_arrow_and_polars_tables_give_the_model_of_the_pandas_frame(library, dtype):
    frame = make_frame(NAMES.astype(dtype)).assign(
        count=pd.Series(CODES).astype("Int64"), flag=pd.array([True, False, None, True] * 100)
    )
    table = pa.table(frame).replace_schema_metadata()
    if library == "polars":
        table = pytest.importorskip("polars").from_arrow(table)
    expected = GradientBoostingRegressor(10).fit(frame, Y).predict(frame)
    model = GradientBoostingRegressor(10).fit(table, Y, X_val=table, y_val=Y)
    assert_array_equal(model.feature_names_in_, frame.columns)
    assert_array_equal(model.predict(table), expected)
    assert_array_equal(model.predict(frame), expected)
