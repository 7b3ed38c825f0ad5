import datetime
import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from algorithms import GradientBoostingClassifier, GradientBoostingRegressor
from tests.algorithms.tables import ESTIMATOR_CLASSES, SEEDED_ESTIMATORS, make_table, make_table_for

DAYS = pd.date_range("2020-01-01", periods=4)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (DAYS, "dates or durations"),
        (DAYS.tz_localize("UTC"), "dates or durations"),
        (DAYS - DAYS[0], "dates or durations"),
        (DAYS.to_period(), "dates or durations"),
        ([datetime.date(2020, 1, 1), None] * 2, "dates or durations"),
        (pd.Series([1.5, pd.NA] * 2, dtype=object), "pd.NA"),
    ],
)
def test_error_names_the_non_numeric_column(column, message):
    good, y = pd.DataFrame({"a": range(4), "when": range(4)}), np.arange(4.0)
    model = GradientBoostingRegressor(1).fit(good, y)
    with pytest.raises(ValueError, match=f"Column 'when' of X holds {message}"):
        model.predict(good.assign(when=column))
    with pytest.raises(ValueError, match=f"Column 'when' of X holds {message}"):
        model.fit(good.assign(when=column), y)


def test_array_of_dates_is_rejected():
    for days in (DAYS.to_numpy(), DAYS.to_numpy(object)):
        with pytest.raises(ValueError, match="dates or durations"):
            GradientBoostingRegressor().fit(days[:, None], np.arange(4))


def test_pd_na_in_a_nullable_column_is_a_missing_value():
    X, y = make_table(100, missing=0.2)
    frame = pd.DataFrame(X).astype("Float64")
    expected = GradientBoostingRegressor(5).fit(X, y).predict(X)
    assert_array_equal(GradientBoostingRegressor(5).fit(frame, y).predict(frame), expected)


@pytest.mark.parametrize("estimator", SEEDED_ESTIMATORS)
def test_negligible_weights_cause_a_warning(estimator):
    X, y = make_table_for(estimator)
    with pytest.warns(UserWarning, match="from 1 to 1e.18. 299 of the 300 rows"):
        estimator(2).fit(X, y, np.r_[1e18, np.ones(299)])


@pytest.mark.parametrize(
    ("estimator", "class_count"), [(GradientBoostingRegressor, 0), (GradientBoostingClassifier, 2)]
)
@pytest.mark.filterwarnings("error")
def test_dominant_weight_barely_lowers_the_score_or_causes_a_warning(estimator, class_count):
    X, y = make_table(1000, class_count)
    plain, heavy = (estimator().fit(X, y, np.r_[w, np.ones(999)]).score(X, y) for w in (1, 8900))
    assert heavy > plain - 0.05
    with pytest.warns(UserWarning, match="One row has over 90%"):
        estimator(1).fit(X, y, np.r_[9100, np.ones(999)])


@pytest.mark.parametrize("estimator", ESTIMATOR_CLASSES)
def test_help_lists_every_parameter_and_fit_checks_it(estimator):
    for name, parameter in inspect.signature(estimator).parameters.items():
        assert f"\n{name} : " in estimator.__doc__
        assert f"default={parameter.default!r}" in estimator.__doc__
        with pytest.raises(ValueError, match=f"'{name}' parameter .* must be .* Got 'wrong'"):
            estimator(**{name: "wrong"}).fit(*make_table_for(estimator, 10))
