import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from algorithms import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)
from tests.algorithms.tables import (
    ESTIMATOR_CLASSES,
    SEEDED_ESTIMATORS,
    make_table,
    make_table_for,
    predict_outputs,
    predict_stages,
)

VARIANTS = [
    *(estimator() for estimator in SEEDED_ESTIMATORS),
    AdaBoostClassifier(algorithm="SAMME.R", max_depth=2),
    AdaBoostRegressor(loss="square", max_bins=32, random_state=1),
    GradientBoostingClassifier(subsample=0.6, max_features=0.5, random_state=1),
    GradientBoostingClassifier(multi_strategy="multi_output_tree", subsample=0.6, random_state=1),
    GradientBoostingRegressor(splitter="random", random_state=1),
    GradientBoostingRegressor(loss="huber", subsample=0.6, random_state=1),
]
parametrize_estimator = pytest.mark.parametrize("estimator", SEEDED_ESTIMATORS)
parametrize_variant = pytest.mark.parametrize("variant", VARIANTS, ids=repr)


@pytest.mark.parametrize("estimator", ESTIMATOR_CLASSES)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_scikit_learns_checks(estimator):
    results = check_estimator(estimator())
    assert sum(result["status"] == "passed" for result in results) > 40
    check_dataframe_column_names_consistency(estimator.__name__, estimator())


@parametrize_variant
def test_first_rounds_of_a_long_fit_equal_a_short_fit(variant):
    X, y = make_table_for(variant, missing=0.05)
    long = clone(variant).set_params(n_estimators=30).fit(X, y)
    rounds = [1, 2, 7, 30]
    for n, staged in zip(rounds, predict_stages(long, X, rounds), strict=True):
        short = clone(variant).set_params(n_estimators=n).fit(X, y)
        assert_array_equal(staged, predict_outputs(short, X))
        assert_array_equal(predict_outputs(long.truncated(n), X), predict_outputs(short, X))
        assert_array_equal(long.truncated(n).feature_importances_, short.feature_importances_)


@parametrize_estimator
def test_stages_default_to_every_round_and_stop_at_the_last(estimator):
    X, y = make_table_for(estimator)
    model = estimator(8).fit(X, y)
    stages = predict_stages(model, X)
    assert len(stages) == model.n_estimators_ == 8
    assert_array_equal(predict_stages(model, X, [3, 8, 99]), stages[[2, 7, 7]])
    for rounds in ([0], [3, 2], [1.5]):
        with pytest.raises(ValueError, match="ascending"):
            predict_stages(model, X, rounds)


@parametrize_estimator
def test_truncated_returns_a_smaller_copy(estimator):
    X, y = make_table_for(estimator)
    model = estimator(40).fit(X, y)
    before = predict_outputs(model, X)
    assert len(pickle.dumps(model.truncated(4))) < len(pickle.dumps(model)) / 3
    assert_array_equal(predict_outputs(model, X), before)
    assert_array_equal(predict_outputs(pickle.loads(pickle.dumps(model)), X), before)


@parametrize_estimator
def test_callback_is_called_after_each_round(estimator):
    round_counts = []
    estimator(5).fit(*make_table_for(estimator), callback=round_counts.append)
    assert round_counts == [1, 2, 3, 4, 5]


@parametrize_estimator
def test_works_in_a_pipeline_and_a_grid_search(estimator):
    X, y = make_table_for(estimator)
    pipeline = make_pipeline(StandardScaler(), estimator())
    name = pipeline.steps[-1][0] + "__n_estimators"
    assert GridSearchCV(pipeline, {name: [1, 40]}, cv=3).fit(X, y).best_params_ == {name: 40}


@pytest.mark.parametrize("estimator", [AdaBoostClassifier, GradientBoostingClassifier])
@pytest.mark.parametrize("class_count", [2, 4])
def test_string_labels_follow_the_probabilities(estimator, class_count):
    X, y = make_table(300, class_count)
    names = np.array(["ant", "bee", "cat", "dog"])
    model = estimator(20).fit(pd.DataFrame(X), pd.Series(names[y]))
    assert_array_equal(model.predict(X), names[estimator(20).fit(X, y).predict(X)])
    assert_array_equal(model.predict(X), names[model.predict_proba(X).argmax(axis=1)])
    assert_array_equal(list(model.staged_predict(X))[-1], model.predict(X))
    assert_array_equal(list(model.staged_decision_function(X))[-1], model.decision_function(X))


@parametrize_estimator
def test_model_is_invariant_to_memory_layout_and_dtype(estimator):
    X, y = make_table_for(estimator)
    expected = predict_outputs(estimator(10).fit(X, y), X)
    read_only = X.copy()
    read_only.flags.writeable = False
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    for same in (np.asfortranarray(X), X.astype(np.float32), read_only, strided, X.tolist()):
        assert_array_equal(predict_outputs(estimator(10).fit(same, y), same), expected)


@parametrize_estimator
def test_integer_weights_equal_repeated_rows(estimator):
    X, y = make_table_for(estimator, 400)
    repeats = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = estimator(10).fit(X, y, sample_weight=repeats)
    repeated = estimator(10).fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert_allclose(predict_outputs(weighted, X), predict_outputs(repeated, X), atol=1e-9)


@parametrize_estimator
def test_model_is_invariant_to_the_scale_of_the_weights(estimator):
    X, y = make_table_for(estimator, distinct=16)
    weight = np.random.default_rng(0).uniform(0.2, 1.2, len(y))
    tiny = estimator(10).fit(X, y, sample_weight=weight * 2.0**-40)
    assert_allclose(
        predict_outputs(tiny, X), predict_outputs(estimator(10).fit(X, y, weight), X), atol=1e-9
    )


@parametrize_estimator
def test_feature_importances_rank_informative_columns_first(estimator):
    importances = estimator(max_depth=3).fit(*make_table_for(estimator, 3000)).feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert importances[:4].min() > importances[4:].max()


@parametrize_estimator
def test_constant_missing_and_infinite_columns_do_not_change_predictions(estimator):
    X, y = make_table_for(estimator)
    expected = predict_outputs(estimator(10).fit(X, y), X)
    X[X[:, 3].argmax(), 3], X[X[:, 3].argmin(), 3] = np.inf, -np.inf
    X = np.column_stack([np.full(len(y), np.nan), X, np.ones(len(y))])
    assert_allclose(predict_outputs(estimator(10).fit(X, y), X), expected)


@parametrize_estimator
def test_invalid_input_raises_and_leaves_the_estimator_unfitted(estimator):
    X, y = make_table_for(estimator, 30)
    with pytest.raises(ValueError, match="learning_rate"):
        estimator(learning_rate=0).fit(X, y)
    with pytest.raises(ValueError, match="Negative values"):
        estimator().fit(X, y, sample_weight=-np.ones(30))
    model = estimator().fit(X, y)
    with pytest.raises(ValueError, match="y contains NaN"):
        model.fit(X, np.r_[y[1:], np.nan])
    with pytest.raises(NotFittedError):
        model.predict(X)
