"""A tuning sweep's ensemble, and its single algorithms, predict through every interface."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from msgspec import structs

from harness.analysis.leaderboard import build_leaderboards
from harness.errors import InputError
from harness.inference.model_store import ModelStore
from harness.inference.selection import resolve_model
from harness.storage.manifest import ModelSelection
from tests.inference.sweeps import load_predictor, run_pasted_code, run_sweep


def generate_rows(row_count, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(row_count, 3)).round(2), columns=["a", "b", "c"])
    signal = np.sin(2 * frame.a) + frame.b * frame.c
    return frame.assign(y=(signal + random.normal(0, 0.5, row_count)) * 1e-4)


TRAINING, ROWS = generate_rows(600, 0), generate_rows(2000, 1)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    overrides = (
        "+sweep=tune",
        "search.trials=3",
        "algorithms=[lightgbm,xgboost]",
        "cv.folds=3",
        "features=basic",
    )
    return run_sweep(tmp_path_factory.mktemp("ensemble"), TRAINING, *overrides, grid=())


def test_ensemble_has_intervals_and_pasted_code(results):
    predictor = load_predictor(results, algorithm="ensemble")
    assert len(predictor.members) > 1
    table = predictor.predict(ROWS, interval=0.8)
    covered = ROWS.y.between(table["prediction_low"], table["prediction_high"])
    assert covered.mean() == pytest.approx(0.8, abs=0.06)
    (cell,) = (e.cell for e in build_leaderboards(results)[0].entries if e.algorithm == "ensemble")
    model = run_pasted_code(results, cell).fit(TRAINING, TRAINING.y)
    np.testing.assert_array_equal(model.predict(ROWS), table["prediction"])


def test_algorithm_names_its_tuned_model(results):
    (tuned,) = results.manifest.tuned.values()
    for name in ("lightgbm", "xgboost"):
        assert resolve_model(results, {"algorithm": name}).members == tuned[name].members
    with pytest.raises(InputError, match="Remove n_estimators"):
        resolve_model(results, {"algorithm": "ensemble", "n_estimators": 5})
    with pytest.raises(InputError, match="Did you mean 'ensemble'"):
        resolve_model(results, {"algorithm": "ensembel"})


def test_two_catboost_members_are_refitted_together(tmp_path):
    pytest.importorskip("catboost")
    results = run_sweep(tmp_path, TRAINING, "algorithms=catboost", "n_estimators=200")
    members = [resolve_model(results, {"learning_rate": rate}).members[0] for rate in (0.1, 0.3)]
    members = tuple(structs.replace(member, weight=0.5) for member in members)
    spec = replace(resolve_model(results, {}), members=members, selection=ModelSelection(members))
    store = ModelStore.from_keys(results, {}, print)
    expected = [load_predictor(results, learning_rate=rate).predict(ROWS) for rate in (0.1, 0.3)]
    actual = store.load_or_refit(spec).predictor.predict(ROWS)
    np.testing.assert_allclose(actual, np.mean(expected, axis=0), atol=1e-12)
