from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from sklearn import metrics

from harness.analysis.threshold import summarize_threshold
from harness.storage.manifest import ModelSelection, SelectedModel
from harness.training.metrics import Scoring
from tests.analysis.synthetic import (
    build_dataset_record,
    build_synthetic_sweep,
    replace_manifest_fields,
)


def draw_predictions(seed):
    """Calibrated probabilities of a rare class, labeled at a threshold of 0.2."""
    rng = np.random.default_rng(seed)
    probability = rng.beta(1, 5, 500)
    return pd.DataFrame(
        {
            "dataset": "table",
            "algorithm": "xgboost",
            "repeat": 0,
            "fold": np.arange(500) % 5,
            "y": np.where(rng.random(500) < probability, "yes", "no"),
            "prediction": np.where(probability >= 0.2, "yes", "no"),
            "p_yes": probability,
        }
    )


def build_results(**scoring_fields):
    scoring = Scoring("classification", positive=1, **{"name": "accuracy"} | scoring_fields)
    record = structs.replace(build_dataset_record(), scoring=scoring, metric=scoring.name)
    results = build_synthetic_sweep(datasets={"table": record}, rates=(0.1,), sizes=(10,))
    return replace(results, validation=draw_predictions(0), predictions=draw_predictions(1))


def store_threshold(results, threshold):
    model = SelectedModel(algorithm="xgboost", hyperparameters={}, n_estimators=10, weight=1.0)
    selection = ModelSelection(members=(model,), auto_threshold=threshold)
    return replace_manifest_fields(results, selections={"table": selection})


def test_without_a_stored_threshold_the_configured_costs_are_minimized():
    results = build_results()
    config = results.manifest.config | {"costs": {"false_positive": 1.0, "false_negative": 5.0}}
    threshold = summarize_threshold(
        replace_manifest_fields(results, config=config), "table", "xgboost"
    )

    def compute_cost(rows, value):
        is_flagged, is_positive = rows["p_yes"] >= value, rows["y"] == "yes"
        return np.mean((is_flagged & ~is_positive) + 5 * (~is_flagged & is_positive))

    valid = results.validation
    assert compute_cost(valid, threshold.value) == min(
        compute_cost(valid, p) for p in valid["p_yes"]
    )
    assert threshold.score_at_half == pytest.approx(compute_cost(results.predictions, 0.5))
    assert threshold.score < threshold.score_at_half


def test_the_stored_threshold_is_reported_with_the_confusion_of_the_stored_labels():
    results = store_threshold(build_results(name="f1", selects_threshold=True), 0.123)
    threshold = summarize_threshold(results, "table", "xgboost")
    y, predicted = results.predictions["y"], results.predictions["prediction"]
    tn, fp, fn, tp = metrics.confusion_matrix(y, predicted).ravel()
    assert (threshold.value, threshold.confusion.tolist()) == (0.123, [tp, fp, fn, tn])
    assert threshold.score == pytest.approx(metrics.f1_score(y, predicted, pos_label="yes"))


def test_a_custom_metric_is_not_imported():
    results = build_results(name="custom", path="absent.score", selects_threshold=True)
    threshold = summarize_threshold(store_threshold(results, 0.2), "table", "xgboost")
    assert threshold.confusion.sum() == 500 and np.isnan(threshold.score)
