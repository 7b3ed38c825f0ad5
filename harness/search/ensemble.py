"""Turn a dataset's tuning into leaderboard rows: each algorithm's best model, and an ensemble.

The final members are selected on all folds. A split's score is that of members selected without
its test rows, so the selection does not bias it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import isnan
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from harness.models.output_transform import DecisionRule
from harness.search.problem import Problem
from harness.search.tuning import AlgorithmTuner, Evaluation, HeldOutParts
from harness.storage.manifest import ENSEMBLE, SearchStopReason, SelectedModel, TunedModel
from harness.training.decision import RuleSelector, needs_calibration
from harness.training.metrics import CUSTOM, DEFAULT_LOSSES
from harness.training.scoring import WeightedTargets, score_stages

_GREEDY_STEPS = 10
_MAX_MEMBERS = 4
_MAX_GREEDY_CANDIDATES = 12
_MAX_GREEDY_VALUES = 60_000  # rows × classes on which the weights are selected

type _Weights = dict[Evaluation, float]


class FoldPrediction(NamedTuple):
    """One split's calibrated predictions by part, and the rule that gives their classes."""

    parts: dict[str, np.ndarray]
    decision_rule: DecisionRule


class TunedRow(NamedTuple):
    """A leaderboard row: its name, its model, and its predictions by the index of their split."""

    name: str
    model: TunedModel
    predictions: dict[int, FoldPrediction]


def build_tuned_rows(problem: Problem, tuners: Sequence[AlgorithmTuner]) -> Iterator[TunedRow]:
    """Yield a row for each algorithm of `tuners` that has a finished trial, and the ensembles."""
    by_algorithm = defaultdict(list)
    for tuner in tuners:
        by_algorithm[tuner.algorithm.name].append(tuner)
    is_benchmark = problem.sweep_config.search.kind == "benchmark"
    for name, own in by_algorithm.items():
        if any(tuner.candidates for tuner in own):
            yield _build_row(problem, name, own, _select_single, own[0].stop_reason)
            if is_benchmark:
                yield _build_row(problem, f"{name} ensembled", own, _select_ensemble)
        elif not is_benchmark and (best := own[0].best_explored):
            reason = own[0].stop_reason or "slow"
            yield TunedRow(name, _build_tuned_model(problem, {best: 1.0}, own, {}, reason), {})
    # Scores that need calibration have no common scale with the other members' at the refit.
    eligible = [
        tuner
        for tuner in tuners
        if tuner.candidates
        and not needs_calibration(
            tuner.algorithm.adapter, tuner.candidates[0].task.estimator_spec, problem.data
        )
    ]
    if not is_benchmark and sum(len(tuner.candidates) for tuner in eligible) > 1:
        yield _build_row(problem, ENSEMBLE, eligible, _select_ensemble)


def _build_row(
    problem: Problem,
    name: str,
    tuners: Sequence[AlgorithmTuner],
    select: Callable[[Problem, Sequence[AlgorithmTuner], HeldOutParts], _Weights],
    stop_reason: SearchStopReason = "",
) -> TunedRow:
    split_count, predictions, selections = len(problem.dataset.splits), {}, []
    scores: dict[str, list[float | None]] = defaultdict(lambda: [None] * split_count)
    for split in range(split_count):
        if not (own := [tuner for tuner in tuners if split in tuner.splits and tuner.candidates]):
            continue  # in a benchmark, all trials of this split failed
        weights = select(problem, own, _list_held_out_parts(problem, split, own[0].splits))
        selections.append(weights)
        predictions[split] = prediction = _blend_predictions(problem, weights, split)
        for part, values in prediction.parts.items():
            targets, rules = _get_targets(problem, [(split, part)]), [prediction.decision_rule]
            for metric, score in score_stages(
                problem.scoring, targets, values[None], (), rules
            ).items():
                scores[f"{part}_{metric}"][split] = None if isnan(score[0]) else float(score[0])
        seconds = sum(each.trials[split].output.get_score("train_time_s") for each in weights)
        scores["train_time_s"][split] = seconds
    weights = selections[0]  # the only split, or in a benchmark the one whose costs are measured
    if len(tuners[0].splits) > 1:
        weights = select(problem, tuners, [(split, "test") for split in tuners[0].splits])
    return TunedRow(
        name, _build_tuned_model(problem, weights, tuners, scores, stop_reason), predictions
    )


def _list_held_out_parts(
    problem: Problem, split: int, shared_splits: Sequence[int]
) -> HeldOutParts:
    """Return the held-out rows that may select the model of `split`: none of its test rows."""
    splits, is_temporal = problem.dataset.splits, problem.time_column is not None
    others = [
        other
        for other in shared_splits
        if splits[other].repeat == splits[split].repeat
        and (other < split if is_temporal else other != split)
    ]
    return [(split, "valid"), *((other, "test") for other in others)]


def _select_single(
    _: Problem, tuners: Sequence[AlgorithmTuner], held_out: HeldOutParts
) -> _Weights:
    return {tuners[0].select_candidate(held_out): 1.0}


def _select_ensemble(
    problem: Problem, tuners: Sequence[AlgorithmTuner], held_out: HeldOutParts
) -> _Weights:
    """Greedy selection with replacement (Caruana et al., 2004), on a smooth loss."""
    scoring, targets = problem.scoring, _get_targets(problem, held_out)
    uses_metric = scoring.task == "regression" and scoring.name != CUSTOM
    metric = scoring.recorded[scoring.name if uses_metric else DEFAULT_LOSSES[scoring.task]]
    step = len(targets.y) * max(problem.data.n_classes, 1) // _MAX_GREEDY_VALUES + 1
    targets = targets.take(slice(None, None, step))

    def compute_losses(stages: np.ndarray) -> np.ndarray:
        scores = score_stages(scoring, targets, stages, [metric.name])[metric.name]
        return np.array([metric.to_loss(score) for score in scores])

    candidates = [candidate for tuner in tuners for candidate in tuner.candidates]
    predictions = np.stack(
        [
            np.concatenate([_get_prediction(problem, c, *rows) for rows in held_out])[::step]
            for c in candidates
        ]
    )
    shortlist = np.argsort(compute_losses(predictions), kind="stable")[:_MAX_GREEDY_CANDIDATES]
    predictions, chosen, losses = predictions[shortlist], [0], {}
    while len(chosen) < _GREEDY_STEPS and len(shortlist) > 1:
        if len(chosen) == 1:  # an ensemble has at least two members
            allowed = list(range(1, len(shortlist)))
        else:
            allowed = sorted(
                set(chosen if len(set(chosen)) == _MAX_MEMBERS else range(len(shortlist)))
            )
        step_losses = compute_losses(
            (predictions[chosen].sum(axis=0) + predictions[allowed]) / (len(chosen) + 1)
        )
        chosen.append(allowed[step_losses.argmin()])
        losses[len(chosen)] = step_losses.min()
    size = min(losses, key=losses.__getitem__, default=1)
    return {candidates[shortlist[i]]: n / size for i, n in Counter(chosen[:size]).most_common()}


def _blend_predictions(problem: Problem, weights: _Weights, split: int) -> FoldPrediction:
    parts = {
        part: np.sum(
            [w * _get_prediction(problem, each, split, part) for each, w in weights.items()], axis=0
        )
        for part in ("valid", "test")
    }
    if len(weights) == 1:
        return FoldPrediction(parts, next(iter(weights)).trials[split].output.decision_rule)
    selector = RuleSelector(problem.scoring, _get_targets(problem, [(split, "valid")]), False)
    return FoldPrediction(parts, selector.select(parts["valid"]))


def _build_tuned_model(
    problem: Problem,
    weights: _Weights,
    tuners: Sequence[AlgorithmTuner],
    fold_scores: dict[str, list[float | None]],
    stop_reason: SearchStopReason,
) -> TunedModel:
    def sum_cost(column: str) -> float | None:
        costs = [
            next(iter(each.trials.values())).output.by_size.get(column, [np.nan])
            for each in weights
        ]
        return None if isnan(total := float(np.sum(costs))) else total

    algorithms = {each.task.algorithm for each in weights}
    own_tuners = [tuner for tuner in tuners if tuner.algorithm.name in algorithms]
    return TunedModel(
        members=tuple(
            SelectedModel(
                e.task.algorithm,
                e.task.hyperparameters.values,
                _compute_final_size(problem, e),
                weight,
            )
            for e, weight in weights.items()
        ),
        fold_scores=dict(fold_scores),
        train_time_s=sum(
            fmean(trial.output.get_score("train_time_s") for trial in each.trials.values())
            for each in weights
        ),
        predict_us_per_row=sum_cost("predict_us_per_row"),
        model_bytes=sum_cost("model_bytes"),
        stop_reason=stop_reason,
        is_time_limited=next(iter(weights)).is_interrupted
        or all(t.is_time_limited for t in own_tuners),
    )


def _compute_final_size(problem: Problem, evaluation: Evaluation) -> int:
    """The best number of trees grows about as the square root of the number of training rows."""
    if evaluation.proposal.origin == "defaults" or evaluation.tree_count == 1:
        return evaluation.tree_count
    splits, sample_rows = problem.dataset.splits, evaluation.task.max_training_rows
    sizes = (
        trial.output.best_size
        * (len(problem.data.y) / (sample_rows or len(splits[split].train))) ** 0.5
        for split, trial in evaluation.trials.items()
    )
    return min(round(median(sizes)), problem.sweep_config.max_trees)


def _get_prediction(problem: Problem, evaluation: Evaluation, split: int, part: str) -> np.ndarray:
    values = np.frombuffer(evaluation.trials[split].output.predictions[part])
    return values.reshape(-1, problem.data.n_classes) if problem.data.n_classes else values


def _get_targets(problem: Problem, held_out: HeldOutParts) -> WeightedTargets:
    rows = [getattr(problem.dataset.splits[split], part) for split, part in held_out]
    return WeightedTargets(problem.data.y, problem.data.weight).take(np.concatenate(rows))
