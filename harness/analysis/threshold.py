"""Report a binary classifier's decision threshold, and its effect on the test rows."""

from dataclasses import dataclass
from math import nan

import numpy as np
import pandas as pd
from msgspec import structs

from harness.analysis.leaderboard import filter_predictions
from harness.storage.manifest import ENSEMBLE, DatasetRecord, Manifest, ModelSelection
from harness.storage.results import SPLIT_KEY, SweepResults
from harness.training.decision import (
    compute_confusion,
    get_threshold_objective,
    is_binary,
    score_confusion,
    select_best_threshold,
    shorten_threshold,
)
from harness.training.metrics import METRICS, Scoring
from harness.training.scoring import WeightedTargets


@dataclass(frozen=True)
class BinaryPredictions:
    """Held-out predictions of one class against the rest; each array has a value per row."""

    is_positive: np.ndarray
    probability: np.ndarray
    weight: np.ndarray

    @classmethod
    def from_rows(
        cls, rows: pd.DataFrame, record: DatasetRecord, positive: int
    ) -> BinaryPredictions:
        """Convert `rows` of a predictions file, for the class with the index `positive`."""
        weight = rows["weight"].fillna(1) if "weight" in rows else np.ones(len(rows))
        probability = rows[f"p_{record.classes[positive]}"].to_numpy()
        return cls(encode_labels(rows["y"], record) == positive, probability, np.asarray(weight))


@dataclass(frozen=True)
class ThresholdSummary:
    """A decision threshold, and the test results of each fold's own validation threshold."""

    value: float  # what `threshold=auto` applies
    objective: str  # the name of the metric that it optimizes, or "cost"
    confusion: np.ndarray  # weighted counts of TP, FP, FN and TN
    # That metric for `confusion`, and at a threshold of 0.5. NaN for a custom metric, since
    # reading results must not run the user's code.
    score: float
    score_at_half: float


def encode_labels(labels: pd.Series, record: DatasetRecord) -> np.ndarray:
    """Return the index of each of `labels` in `record.classes`."""
    classes = pd.Index(record.classes)
    if labels.dtype.kind == "f":  # in a column shared with a regression dataset, 1 is 1.0
        return classes.astype(float).get_indexer(labels)
    return classes.get_indexer(labels.astype(str))


def summarize_threshold(
    results: SweepResults, dataset: str, algorithm: str
) -> ThresholdSummary | None:
    """Summarize the threshold of `algorithm` on `dataset`.

    The recommended model's threshold is the stored one. For other algorithms, and for formats 1
    and 2, it is derived from the stored validation predictions.

    Returns:
        None without two classes, or without the predictions that it needs.
    """
    record, scoring = results.manifest.datasets[dataset], _get_scoring(results.manifest, dataset)
    valid = filter_predictions(results.validation, dataset, algorithm)
    test = filter_predictions(results.predictions, dataset, algorithm)
    if test.empty or not is_binary(scoring, len(record.classes)):
        return None
    if valid.empty and not scoring.selects_threshold:
        return None
    assert scoring.positive is not None
    objective = get_threshold_objective(scoring)
    metric = METRICS["classification"].get(objective)
    is_builtin = objective == "cost" or bool(metric and metric.uses_labels)

    selection = results.manifest.selections.get(dataset)
    if (
        selection
        and _get_selected_name(selection) == algorithm
        and selection.auto_threshold is not None
    ):
        value = selection.auto_threshold
    elif is_builtin and not valid.empty:
        value = _select_on_rows(valid, record, scoring)
    else:
        return None

    if scoring.selects_threshold:
        is_flagged = encode_labels(test["prediction"], record) == scoring.positive
    else:
        by_split = {
            key: _select_on_rows(rows, record, scoring) for key, rows in valid.groupby(SPLIT_KEY)
        }
        thresholds = [by_split[key] for key in zip(test["repeat"], test["fold"], strict=True)]
        is_flagged = test[f"p_{record.classes[scoring.positive]}"].to_numpy() >= thresholds
    binary = BinaryPredictions.from_rows(test, record, scoring.positive)
    confusion, confusion_at_half = (
        compute_confusion(binary.is_positive, scores, binary.weight, np.array([0.5]))[:, 0]
        for scores in (is_flagged.astype(float), binary.probability)
    )
    if not is_builtin:
        return ThresholdSummary(value, objective, confusion, nan, nan)
    score = float(score_confusion(objective, confusion, scoring.costs))
    score_at_half = float(score_confusion(objective, confusion_at_half, scoring.costs))
    return ThresholdSummary(value, objective, confusion, score, score_at_half)


def _get_selected_name(selection: ModelSelection) -> str:
    """Return the selection's name in the `algorithm` column of the predictions files."""
    return selection.members[0].algorithm if len(selection.members) == 1 else ENSEMBLE


def _get_scoring(manifest: Manifest, dataset: str) -> Scoring:
    """Return the dataset's scoring with its costs, which format 2 stores in the config only."""
    record = manifest.datasets[dataset]
    scoring = record.scoring or Scoring(record.task, record.metric)
    if costs := manifest.config.get("costs"):
        return structs.replace(scoring, costs=(costs["false_positive"], costs["false_negative"]))
    return scoring


def _select_on_rows(rows: pd.DataFrame, record: DatasetRecord, scoring: Scoring) -> float:
    assert scoring.positive is not None
    binary = BinaryPredictions.from_rows(rows, record, scoring.positive)
    targets = WeightedTargets(encode_labels(rows["y"], record), binary.weight)
    threshold = select_best_threshold(scoring, targets, binary.probability)
    return shorten_threshold(threshold, binary.probability)
