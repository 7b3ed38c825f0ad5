"""Build the rows of effects.csv: the partial dependence on the most important columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from harness.data.columns.dates import format_date
from harness.data.columns.schema import CategoryReader, DateReader, Reader
from harness.search.problem import Problem
from harness.training.tasks import ImportanceOutput, TaskResult

_MAX_CLASSES = 6
_COLUMNS = ("dataset", "feature", "kind", "value", "label", "class", "prediction")


def build_effects_table(problem: Problem, results: Sequence[TaskResult]) -> pd.DataFrame:
    """Return a row for each value of each column, and for each class, in the order of importance.

    Args:
        problem: The dataset.
        results: Those of its `ImportanceTask`s.
    """
    dataset = problem.dataset
    outputs = [result.output for result in results if isinstance(result.output, ImportanceOutput)]
    effects = outputs[0].effects if outputs else {}
    rows = [
        (
            dataset.name,
            name,
            *_describe_value(dataset.schema.readers[name], value),
            label,
            means[index],
        )
        for name, effect in effects.items()
        for index, label in _select_classes(problem).items()
        for value, means in zip(effect.values, effect.predictions, strict=True)
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _select_classes(problem: Problem) -> dict[int, str]:
    """Return labels by index: the positive class of two, or else the most frequent classes."""
    data, positive = problem.data, problem.scoring.positive
    if not data.n_classes:
        return {0: ""}
    indexes = np.argsort(-np.bincount(data.y), kind="stable")[:_MAX_CLASSES].tolist()
    if data.n_classes == 2:
        indexes = [1 if positive is None else positive]
    return {index: data.labels[index] for index in sorted(indexes)}


def _describe_value(reader: Reader, value: float) -> tuple[str, float, str]:
    """Return the kind of the column, `value`, and its label."""
    if isinstance(reader, CategoryReader):
        return "category", value, reader.levels[int(value)]
    if isinstance(reader, DateReader) and abs(value) > 366:
        return "date", value, format_date(value)
    return "number", value, f"{value:,.6g}"
