"""Permutation importance and partial dependence of a pipeline, by the dataset's own columns."""

from collections import defaultdict

import numpy as np

from harness.models.pipeline import Pipeline
from harness.records import Texts, TrainingData
from harness.training.scoring import WeightedTargets, score_stages
from harness.training.tasks import Columns, Effect, ImportanceOutput, ImportanceTask

_EFFECT_COLUMNS = 4
_EFFECT_VALUES = 12
_EFFECT_ROWS = 200
_MAX_QUANTILE_ROWS = 20_000


class _ColumnPermuter:
    """Predicts the rows `X`, which refer to `texts`, with the values of one column reordered."""

    def __init__(self, pipeline: Pipeline, X: np.ndarray, texts: Texts) -> None:
        self._pipeline, self._X, self._texts = pipeline, X, texts
        expanded = pipeline.features.transform(X, texts)
        self._blocks = pipeline.features.split_blocks(expanded)
        self.encoded = pipeline.encoder.transform(expanded).copy()
        self._own_columns: defaultdict[int, list[int]] = defaultdict(list)
        self._combined_columns: set[int] = set()
        for index, sources in enumerate(pipeline.column_sources):
            if len(sources) == 1:
                self._own_columns[sources[0]].append(index)
            else:
                self._combined_columns.update(sources)

    def predict(self, column: int, order: np.ndarray) -> np.ndarray:
        """Return the predictions if each row had the value of `column` in its row of `order`."""
        if column in self._combined_columns:
            return self._pipeline.predict_encoded(self._regenerate_features(column, order))
        own = self._own_columns[column]
        original = self.encoded[:, own]
        self.encoded[:, own] = original[order]
        prediction = self._pipeline.predict_encoded(self.encoded)
        self.encoded[:, own] = original
        return prediction

    def _regenerate_features(self, column: int, order: np.ndarray) -> np.ndarray:
        """Run only the generators that combine `column` with others."""
        features, known, X = self._pipeline.features, {}, self._X.copy()
        X[:, column] = X[order, column]
        for generator in features.generators:
            if all(len(sources) == 1 or column not in sources for sources in generator.sources):
                block = self._blocks[generator.kind]
                is_own = [column in sources for sources in generator.sources]
                known[generator.kind] = np.where(is_own, block[order], block)
        return self._pipeline.encoder.transform(features.transform(X, self._texts, known))


def inspect_pipeline(
    task: ImportanceTask, pipeline: Pipeline, data: TrainingData
) -> ImportanceOutput:
    """Permute each column of `data` in the test rows of `task`, and measure the loss increase.

    On the first split, also compute the effects of the columns with the largest increases.
    """
    random, metric = np.random.default_rng(task.split), task.scoring.metric
    sample = random.permutation(data.splits[task.split].test)[: task.max_test_rows]
    rows = np.sort(sample)
    targets = WeightedTargets(data.y, data.weight).take(rows)
    permuter = _ColumnPermuter(pipeline, data.X[rows], data.texts)

    def compute_loss(prediction: np.ndarray) -> float:
        arguments = prediction[np.newaxis], [metric.name], [pipeline.decision_rule]
        score = score_stages(task.scoring, targets, *arguments)[metric.name][0]
        return float(-score if metric.higher_is_better else score)

    unpermuted_loss = compute_loss(pipeline.predict_encoded(permuter.encoded))
    increases: Columns = {
        name: [
            compute_loss(permuter.predict(column, random.permutation(len(rows)))) - unpermuted_loss
            for _ in range(task.repeat_count)
        ]
        for column, name in enumerate(data.features)
    }
    if task.split:
        return ImportanceOutput(increases)
    means = np.mean(list(increases.values()), axis=1)
    ranked = [
        j for j in np.argsort(-means) if means[j] > 0 and j not in data.column_types.free_text
    ]
    effects = {
        data.features[column]: _compute_effect(pipeline, data, column, sample[:_EFFECT_ROWS])
        for column in ranked[:_EFFECT_COLUMNS]
    }
    return ImportanceOutput(increases, effects)


def _compute_effect(
    pipeline: Pipeline, data: TrainingData, column: int, rows: np.ndarray
) -> Effect:
    """Average the predictions for `rows` at quantiles of `column`, or at its frequent levels."""
    observed = data.X[:: len(data.X) // _MAX_QUANTILE_ROWS + 1, column]
    values, counts = np.unique(observed[np.isfinite(observed)], return_counts=True)
    if column in data.categorical:
        values = values[np.argsort(-counts, kind="stable")[:_EFFECT_VALUES]]
    elif len(values) > _EFFECT_VALUES:
        levels = np.linspace(0.02, 0.98, _EFFECT_VALUES)
        values = np.unique(np.quantile(values, levels, weights=counts, method="inverted_cdf"))
    if not len(values):
        return Effect([], [])
    X = np.tile(data.X[rows], (len(values), 1))
    X[:, column] = np.repeat(values, len(rows))
    predictions = pipeline.predict(X, data.texts).reshape(len(values), len(rows), -1)
    weight = data.weight[rows] if data.weight is not None and data.weight[rows].any() else None
    return Effect(values.tolist(), np.average(predictions, axis=1, weights=weight).tolist())
