import io

import numpy as np
import pandas as pd
import pytest

from harness.errors import InputError
from tests.data.tables import load_table, make_customer_frame, make_noise_frame, read_new_matrix

FRAME = make_customer_frame()
DATASET = load_table(FRAME, target="churn")


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("dtype", [None, str])
def test_pandas_frame_converts_to_the_training_matrix(header, dtype, write):
    text = FRAME.to_csv(sep=";", decimal=",", na_rep="?", date_format="%d.%m.%Y", header=header)
    text = text.replace("city", " city ").replace("Zürich", " Zürich ")
    dataset = load_table(write(text), target=6)
    raw = pd.read_csv(io.StringIO(text), sep=";", header=0 if header else None, dtype=dtype)
    np.testing.assert_array_equal(read_new_matrix(dataset, raw), DATASET.X)
    for row in (3, 5, 25):
        np.testing.assert_array_equal(read_new_matrix(dataset, raw.iloc[[row]]), DATASET.X[[row]])


def test_columns_may_be_reordered_added_or_lack_the_target():
    raw = FRAME.iloc[:, ::-1].drop(columns="churn").assign(extra="x").rename(columns=str.upper)
    np.testing.assert_array_equal(read_new_matrix(DATASET, raw), DATASET.X)
    assert read_new_matrix(DATASET, raw[:0]).shape == (0, 5)


def test_unseen_level_gets_its_own_code():
    codes = read_new_matrix(DATASET, FRAME.assign(city="Oslo"))[:, 3]
    assert (codes > np.nanmax(DATASET.X[:, 3])).all()


def test_codes_match_whether_they_come_as_text_or_as_numbers():
    dataset = load_table(make_noise_frame(zip=["01234", "99999"] * 100), categories=["zip"])
    raw = make_noise_frame(3, zip=[99999.0, 1234.0, np.nan])
    np.testing.assert_array_equal(read_new_matrix(dataset, raw)[:, 2], [1, 0, np.nan])


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (FRAME.drop(columns="visits"), "lack a column that the model needs: 'visits'"),
        (FRAME.assign(income="a lot"), "'income': 'a lot' is not a number"),
        (FRAME.assign(joined="01/02/2020"), "the day or the month"),
        (FRAME.assign(joined=43831), "numbers where dates are expected"),
    ],
    ids=["absent", "text", "ambiguous date", "serial date"],
)
def test_unparsable_rows_raise(raw, cause):
    with pytest.raises(InputError, match=cause):
        read_new_matrix(DATASET, raw)


def test_thousands_parsed_as_decimals_by_pandas_raise():
    dataset = load_table(make_noise_frame(size=["1.230", "987"] * 100))
    assert read_new_matrix(dataset, make_noise_frame(1, size=["2.500"]))[0, 2] == 2500
    with pytest.raises(InputError, match="pass it as text"):
        read_new_matrix(dataset, make_noise_frame(1, size=[2.5]))
