"""The refitted model applies the output transform under which it was scored."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, log_loss, root_mean_squared_log_error

from harness.errors import InputError
from tests.inference.sweeps import load_predictor, run_sweep


def generate_imbalanced(row_count, seed):
    """Return a table with about 8% of "fraud", and each row's true probability of it."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(row_count, 2)).round(2), columns=["a", "b"])
    probability = 1 / (1 + np.exp(3.2 - 1.5 * frame["a"].to_numpy()))
    frame["y"] = np.where(random.random(row_count) < probability, "fraud", "ok")
    return frame, probability


@pytest.mark.parametrize("keys", [{}, {"n_estimators": 3}], ids=["recommended", "other_cell"])
def test_selected_threshold_is_the_default(keys, tmp_path):
    results = run_sweep(tmp_path, generate_imbalanced(2000, 0)[0], "metric=balanced_accuracy")
    rows, probability = generate_imbalanced(5000, 1)
    predictor = load_predictor(results, **keys)
    optimal = balanced_accuracy_score(rows.y == "fraud", probability > probability.mean())
    assert balanced_accuracy_score(rows.y, predictor.predict(rows)) > optimal - 0.04
    assert balanced_accuracy_score(rows.y, predictor.predict(rows, 0.5)) < optimal - 0.1
    assert (predictor.predict(rows) == predictor.predict(rows, "auto")).all()


def test_auto_threshold_suits_the_cell_that_predicts(tmp_path):
    results = run_sweep(tmp_path, generate_imbalanced(2000, 0)[0], "learning_rate=[0.01,0.3]")
    rows, _ = generate_imbalanced(5000, 1)
    predictor = load_predictor(results, learning_rate=0.01, n_estimators=3)
    assert predictor.predict_proba(rows)["fraud"].max() < 0.15
    assert (predictor.predict(rows) == "ok").all()
    assert 0.03 < np.mean(predictor.predict(rows, "auto") == "fraud") < 0.3


def test_samme_scores_are_calibrated(tmp_path):
    overrides = ("algorithms=sklearn_adaboost", "learning_rate=1", "n_estimators=30")
    predictor = load_predictor(run_sweep(tmp_path, generate_imbalanced(2000, 0)[0], *overrides))
    rows, probability = generate_imbalanced(5000, 1)
    predicted = predictor.predict_proba(rows)["fraud"]
    assert predicted.mean() == pytest.approx(probability.mean(), abs=0.025)
    assert log_loss(rows.y == "fraud", predicted) < 1.15 * log_loss(rows.y == "fraud", probability)


def test_non_negative_target_gets_no_negative_prediction(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1200, 3)).round(2), columns=["a", "b", "c"])
    log_mean = 2 + 1.5 * frame.a + frame.b
    frame["y"] = np.exp(log_mean + random.normal(0, 0.5, 1200)).round(2)
    train, test, errors = frame[:600], frame[600:], {}
    for metric in ("mse", "rmsle"):
        (directory := tmp_path / metric).mkdir()
        results = run_sweep(directory, train, f"metric={metric}", "max_depth=1", "n_estimators=60")
        predicted = load_predictor(results).predict(test)
        assert predicted.min() >= 0
        errors[metric] = root_mean_squared_log_error(test.y, predicted)
    assert errors["rmsle"] < 0.6 < 1 < errors["mse"]
    with pytest.raises(InputError, match="regression"):
        load_predictor(results).predict(test, 0.5)
