"""The generators of `features=auto`: what they learn from, and what they return for new rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from harness.features import target_encoding, text
from harness.features.encoding import InputCapabilities
from harness.features.feature_set import FeatureFitter, FoldFeatures
from harness.inference.serialization import deserialize_value, serialize_value
from harness.records import BASIC_KINDS, FEATURE_KINDS, FeaturePlan
from harness.training.trainer import Fold
from tests.features.tables import (
    fit_features,
    load_frame,
    make_mixed_frame,
    make_sentences,
    transform_frame,
)

KINDS = [kind for kind in FEATURE_KINDS if kind not in (*BASIC_KINDS, "log_target")]
CROSS_FITTED = ["text", "target_encoding", "pair_encoding", "local_means", "linear", "kernel"]


@pytest.fixture(autouse=True)
def disable_screening(monkeypatch):
    monkeypatch.setattr(
        target_encoding, "select_significant", lambda scores, count: list(scores)[:3]
    )


def test_a_row_does_not_depend_on_other_rows_or_on_saving():
    dataset, new = load_frame(make_mixed_frame()), make_mixed_frame(60, seed=1)
    features = fit_features(dataset, *KINDS).features
    assert [generator.kind for generator in features.generators] == [*BASIC_KINDS, *KINDS]
    together = transform_frame(dataset, features, new).iloc[:, len(dataset.features) - 1 :]
    saved = deserialize_value(serialize_value(features))
    for row in (0, 1, 17):
        alone = transform_frame(dataset, saved, new.iloc[[row]]).iloc[
            :, len(dataset.features) - 1 :
        ]
        np.testing.assert_array_equal(alone, together.iloc[[row]])


def test_stored_fold_features_equal_fresh_ones_and_ignore_held_out_targets():
    data = load_frame(make_mixed_frame(500)).to_training_data()
    data = replace(data, feature_plan=FeaturePlan((*BASIC_KINDS, *KINDS)))
    split, y = data.splits[0], data.y.copy()
    y[np.r_[split.valid, split.test]] = 1e6
    stored = replace(data, fold_features=(FoldFeatures.from_split(replace(data, y=y), 0),))
    fresh_X, stored_X = (Fold.from_split(d, split, InputCapabilities()).X for d in (data, stored))
    np.testing.assert_array_equal(stored_X, fresh_X)


def test_excluded_columns_feed_no_feature():
    dataset = load_frame(make_mixed_frame(500))
    excluded = ("a", "day", "note", "bay")
    sources = fit_features(dataset, *KINDS, excluded=excluded).features.list_sources(0)
    assert {dataset.features[j] for each in sources for j in each} == {"b", "shop", "row", "seat"}


@pytest.mark.parametrize("cv", [{"time": "t"}, {"group": "g"}, {"time": "t", "group": "g"}, {}])
def test_cross_fitting_never_learns_from_a_later_time_the_same_group_or_a_duplicate(cv):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": rng.integers(90, size=400), "g": rng.integers(80, size=400)})
    frame = pd.concat([frame, frame]).assign(x=lambda f: f["t"] * f["g"], y=rng.normal(size=800))
    data = load_frame(frame, **cv).to_training_data()
    folds = FeatureFitter(data, np.arange(800)).context.assign_folds(5)
    computed_rows = np.concatenate([computed for _, computed in folds])
    assert len(set(computed_rows)) == len(computed_rows) > 700
    for learned, computed in folds:
        learned, computed = frame.iloc[learned], frame.iloc[computed]
        assert learned.merge(computed, on=["t", "g"]).empty
        assert "time" not in cv or learned["t"].max() < computed["t"].min()
        assert "group" not in cv or set(learned["g"]).isdisjoint(computed["g"])


@pytest.mark.parametrize("kind", CROSS_FITTED)
def test_a_label_shared_by_a_group_does_not_reach_its_rows(kind):
    rng = np.random.default_rng(0)
    groups = pd.DataFrame({"note": make_sentences(rng, 300), "g": range(300)})
    groups[["a", "b", "y"]] = rng.normal(size=(300, 3))
    groups["shop"] = [f"shop{n}" for n in range(300)]
    frame = pd.concat([groups] * 5).assign(x=rng.normal(size=1500))
    dataset = load_frame(frame, group="g")
    generated = fit_features(dataset, kind)
    training, refitted = (
        np.cov(X[:, len(dataset.features)], dataset.y)[0, 1]
        for X in (generated.X, generated.features.transform(dataset.X, dataset.texts))
    )
    assert training < 0.2 * refitted
    assert refitted > 0.01


def test_the_text_solver_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(text, "_TOLERANCE", 1e-5)
    rng = np.random.default_rng(0)
    matrix = text._TermMatrix.from_strings(make_sentences(rng, 200))
    targets, weights = rng.normal(size=(200, 1)), rng.integers(3, size=(200, 1))
    ridge = Ridge(text._ALPHA, fit_intercept=False)
    ridge.fit((matrix.tokens @ matrix.terms).toarray(), targets[:, 0], weights[:, 0])
    np.testing.assert_allclose(matrix.solve_ridge(targets, weights)[:, 0], ridge.coef_, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_extreme_and_degenerate_columns_give_no_error(seed):
    rng = np.random.default_rng(seed)
    frame = make_mixed_frame(row_count := [12, 40, 150][seed % 3], seed)
    frame["a"] = rng.choice([0, np.inf, -1e300, 1e-300, np.nan, 3], row_count)
    frame["constant"], frame["y"] = 1.0, rng.permutation(row_count) % (2 + seed % 2)
    dataset = load_frame(frame, folds=2)
    generated = fit_features(dataset, *KINDS)
    transformed = generated.features.transform(dataset.X, dataset.texts)
    assert transformed.shape == generated.X.shape
    assert not np.isinf(transformed[:, len(dataset.features) :]).any()
