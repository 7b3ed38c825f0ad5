"""After a dataset's searches: store the selected model's decision rule and feature importance."""

from collections.abc import Iterator, Sequence
from itertools import batched, islice
from math import inf, isfinite
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.records import HyperparameterConfig
from harness.search.algorithm import Algorithm
from harness.search.base import Batches
from harness.search.collector import ResultCollector
from harness.search.effects import build_effects_table
from harness.search.ensemble import FoldPrediction
from harness.search.problem import Problem
from harness.storage.manifest import ModelSelection, SelectedModel
from harness.training.decision import (
    Decision,
    RuleSelector,
    ValidationSummary,
    combine_summaries,
    is_binary,
    needs_calibration,
)
from harness.training.scoring import WeightedTargets
from harness.training.tasks import (
    FitTask,
    FullFitTask,
    ImportanceOutput,
    ImportanceTask,
    TaskResult,
)

_REFIT_TIME_FRACTION = 0.03  # of search.time_limit_s, for the fits that select the threshold
_IMPORTANCE_TIME_FRACTION = 0.05  # of the sweep; costs are estimates, so the real one is under 0.1
_SWEEP_OVERHEAD_S = 7  # the CPU time of any sweep's start-up, tracking and report
_MAX_IMPORTANCE_FOLDS, _MAX_PERMUTATIONS = 5, 3
_MIN_IMPORTANCE_ROWS, _MAX_IMPORTANCE_ROWS = 200, 5000
_PREDICT_OVERHEAD_S = 0.0005  # of one call to predict and score


class Candidate(NamedTuple):
    """The leaderboard row that is recommended.

    Attributes:
        name: Its algorithm, or "ensemble".
        members: Its configurations, the heaviest first.
        algorithms: The sweep's algorithms by name.
        fit_s: Its training time on one split.
        predict_row_s: Its prediction time for one row.
    """

    name: str
    members: tuple[SelectedModel, ...]
    algorithms: dict[str, Algorithm]
    fit_s: float
    predict_row_s: float


def finalize_selection(
    problem: Problem, candidate: Candidate, collector: ResultCollector
) -> Batches[None]:
    """Yield the tasks that complete the selection of `candidate`, and store it in `collector`."""
    name, splits = problem.dataset.name, range(len(problem.dataset.splits))
    needs_decision = is_binary(problem.scoring, problem.data.n_classes) or any(
        needs_calibration(
            algorithm.adapter, problem.build_estimator_spec(algorithm, config), problem.data
        )
        for algorithm, config, _ in _iter_members(candidate)
    )
    limit_s = problem.sweep_config.search.wall_clock_limit_s or inf
    refits = (
        needs_decision and candidate.fit_s * (len(splits) + 2) <= _REFIT_TIME_FRACTION * limit_s
    )
    fit_tasks = [
        task for s in splits for task in _iter_decision_tasks(problem, candidate, s) if refits
    ]
    full_tasks = [
        problem.create_task(FullFitTask, algorithm, config, 0, n_estimators=size)
        for algorithm, config, size in _iter_members(candidate)
        if refits and is_binary(problem.scoring, problem.data.n_classes)
    ]
    importance_tasks = _create_importance_tasks(
        problem, candidate, collector.seconds_by_dataset[name]
    )
    groups = full_tasks, fit_tasks, importance_tasks
    results = iter((yield [task for tasks in groups for task in tasks]))
    full_fits, fits, importances = (list(islice(results, len(tasks))) for tasks in groups)
    collector.add_tables(
        name,
        importance=_build_importance_table(problem, importance_tasks[0], importances),
        effects=build_effects_table(problem, importances),
    )
    if any(result.status != "ok" for result in [*fits, *full_fits]):
        collector.failure_count += 1
        fits, full_fits = [], []
    decision = Decision()
    if needs_decision:
        if fits:
            by_split = batched(fits, len(candidate.members), strict=True)
            summaries = [_blend_summaries(candidate.members, each) for each in by_split]
        elif len(problem.dataset.splits[0].valid):  # of each fold's own choice, which differ little
            predictions = collector.get_predictions(name, candidate.name)
            summaries = [
                _summarize_prediction(problem, predictions[split], split) for split in splits
            ]
        else:
            return  # `predict` selects the rule when it refits
        refit = _blend_full_fits(candidate.members, full_fits) if full_fits else None
        decision = combine_summaries(summaries, problem.data, problem.scoring, refit)
    collector.add_selection(name, ModelSelection(candidate.members, *decision))


def _iter_members(candidate: Candidate) -> Iterator[tuple[Algorithm, HyperparameterConfig, int]]:
    for member in candidate.members:
        algorithm = candidate.algorithms[member.algorithm]
        yield algorithm, member.to_hyperparameters(), member.n_estimators


def _iter_decision_tasks(problem: Problem, candidate: Candidate, split: int) -> Iterator[FitTask]:
    """Yield a fit of each member at its final size: in a grid, one that the cache then serves."""
    for algorithm, config, size in _iter_members(candidate):
        if problem.sweep_config.search.kind == "grid" and algorithm.sizes:
            yield from (
                t for t in problem.create_fit_tasks(algorithm, config, split) if size in t.sizes
            )
        else:
            yield problem.create_task(
                FitTask, algorithm, config, split, checkpoints=(size,), sizes=(size,)
            )


def _blend_summaries(
    members: Sequence[SelectedModel], results: Sequence[TaskResult]
) -> ValidationSummary:
    probability = np.zeros(1, np.float32)
    for member, result in zip(members, results, strict=True):
        summary = result.fit_output.validation[member.n_estimators]
        probability = probability + member.weight * np.frombuffer(
            summary.positive_probabilities, np.float32
        )
    return ValidationSummary(summary.temperature, probability.tobytes())  # 1 in an ensemble


def _blend_full_fits(members: Sequence[SelectedModel], results: Sequence[TaskResult]) -> np.ndarray:
    predictions = [np.frombuffer(result.fit_output.predictions["train"]) for result in results]
    return np.dot([member.weight for member in members], predictions).reshape(-1, 2)


def _summarize_prediction(
    problem: Problem, prediction: FoldPrediction, split: int
) -> ValidationSummary:
    rows = problem.dataset.splits[split].valid
    selector = RuleSelector(problem.scoring, WeightedTargets(problem.data.y[rows]), False)
    valid = prediction.parts["valid"].reshape(len(rows), problem.data.n_classes)
    return selector.summarize(prediction.decision_rule, valid)


def _create_importance_tasks(
    problem: Problem, candidate: Candidate, sweep_s: float
) -> list[ImportanceTask]:
    """Spend half of the time allowed on refitting, and half on predicting permuted rows."""
    algorithm, config, size = next(_iter_members(candidate))
    costs = candidate.fit_s, candidate.predict_row_s
    fit_s, row_s = (s if isfinite(s) and s > 0 else 1e-9 for s in costs)
    half_s = _IMPORTANCE_TIME_FRACTION * (sweep_s + _SWEEP_OVERHEAD_S) / 2
    splits, feature_count = problem.dataset.splits, len(problem.dataset.features)
    min_pass_s = feature_count * (_PREDICT_OVERHEAD_S + _MIN_IMPORTANCE_ROWS * row_s)
    fold_count = min(half_s / fit_s, half_s / min_pass_s, _MAX_IMPORTANCE_FOLDS, len(splits))
    fold_count = int(fold_count) or 1
    repeat_count = int(min(half_s / fold_count / min_pass_s, _MAX_PERMUTATIONS)) or 1
    test_rows = (half_s / (fold_count * repeat_count * feature_count) - _PREDICT_OVERHEAD_S) / row_s
    training_rows = max(len(split.train) for split in splits) * min(half_s / fit_s, 1)
    return [
        problem.create_task(
            ImportanceTask,
            algorithm,
            config,
            split,
            n_estimators=size,
            max_training_rows=max(int(training_rows), _MIN_IMPORTANCE_ROWS),
            max_test_rows=int(min(max(test_rows, _MIN_IMPORTANCE_ROWS), _MAX_IMPORTANCE_ROWS)),
            repeat_count=repeat_count,
        )
        for split in range(fold_count)
    ]


def _build_importance_table(
    problem: Problem, task: ImportanceTask, results: list[TaskResult]
) -> pd.DataFrame:
    """Return the rows of importance.csv. The spread is over folds and permutations."""
    outputs = [result.output for result in results if isinstance(result.output, ImportanceOutput)]
    if not outputs:
        return pd.DataFrame()
    increases = pd.concat(pd.DataFrame(output.loss_increases) for output in outputs)
    increases = increases.dropna(axis=1, how="all")
    max_rows = max(len(split.train) for split in problem.dataset.splits)
    columns = {
        "dataset": task.dataset,
        "feature": increases.columns,
        "importance": increases.mean().to_numpy(),
        "spread": increases.std().to_numpy(),
        "algorithm": task.algorithm,
        "shuffles": len(increases),
        "training_share": min(task.max_training_rows / max_rows, 1.0),
    }
    return pd.DataFrame(columns).sort_values("importance", ascending=False, kind="stable")
