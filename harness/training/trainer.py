"""Run each kind of worker task on an encoded fold."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple, Self

import numpy as np

from harness.features.encoding import InputCapabilities
from harness.features.feature_set import GeneratedRows, generate_features
from harness.models.monitor import PredictionCallback, TrainingMonitor, get_active_time
from harness.models.output_transform import DEFAULT_RULE, DecisionRule
from harness.models.pipeline import EncodedRows, Pipeline, fit_pipeline
from harness.records import Split, TrainingData
from harness.training.decision import RuleSelector, needs_calibration, predict_training_rows
from harness.training.early_stopping import EarlyStopper
from harness.training.inspection import inspect_pipeline
from harness.training.metrics import PARTS, Metric, Scoring
from harness.training.scoring import WeightedTargets, score_stages
from harness.training.tasks import (
    Columns,
    FitOutput,
    FitTask,
    FullFitTask,
    ImportanceOutput,
    ImportanceTask,
    TaskResult,
    TrialTask,
    WorkerTask,
)

_BATCH_VALUES = 2**16  # predictions scored at once, so that memory is not rounds × rows
_MAX_CANDIDATE_VALUES = 2**24  # predictions held for the sizes that may be the best
_TIMED_ROWS = 1000
_LOSS_BLOCKS = 20
_REFIT_TIME_GROWTH = 1.5  # the expected time of the next size's refit, relative to the last

# By size: the decision rule, and the calibrated predictions by part.
type _Candidates = dict[int, tuple[DecisionRule, dict[str, np.ndarray]]]


@dataclass(frozen=True)
class Fold:
    """One split, encoded once for all estimators with the same input capabilities.

    Attributes:
        training: The training rows.
        X: The encoded training, validation and test rows, in that order.
        targets: Their targets.
        parts: The slice of `X` for each of `PARTS`.
    """

    training: EncodedRows
    X: np.ndarray
    targets: WeightedTargets
    parts: dict[str, slice]
    _subsamples: dict[int, Fold] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_split(
        cls, data: TrainingData, split: Split, input_capabilities: InputCapabilities
    ) -> Self:
        """Encode the rows of `data`, learning only from the training rows of `split`."""
        held_out = np.concatenate([split.valid, split.test])
        generated, held_out_X = _generate_split_features(data, split, held_out)
        data = data.restrict_to_split(split)
        training = EncodedRows.from_data(data, split.train, input_capabilities, generated)
        X = np.concatenate([training.X, training.encoder.transform(held_out_X)])
        targets = WeightedTargets(data.y, data.weight).take(np.concatenate([split.train, held_out]))
        parts = _build_part_slices([split.train, split.valid, split.test])
        return cls(replace(training, X=X[parts["train"]]), X, targets, parts)

    @property
    def selection_part(self) -> str:
        """The part on which a decision rule is selected."""
        return "valid" if len(self.get_rows("valid")) else "train"

    def get_rows(self, part: str) -> np.ndarray:
        """Return the encoded rows of `part`."""
        return self.X[self.parts[part]]

    def get_targets(self, part: str) -> WeightedTargets:
        """Return the targets of `part`."""
        return self.targets.take(self.parts[part])

    def subsample(self, max_training_rows: int) -> Fold:
        """Return a random subset with `max_training_rows`, and half as many in each other part."""
        if max_training_rows not in self._subsamples:
            random, rows = np.random.default_rng(0), {}
            for part, limit in zip(PARTS, max_training_rows // np.array([1, 2, 2]), strict=True):
                rows[part] = random.permutation(len(self.get_rows(part)))[:limit]
            if self.training.data.task == "classification":  # the model must see every class
                rows["train"] = np.r_[
                    rows["train"], np.unique(self.training.y, return_index=True)[1]
                ]
            rows = {part: np.unique(rows[part]) + self.parts[part].start for part in PARTS}
            indexes = np.concatenate(list(rows.values()))
            self._subsamples[max_training_rows] = Fold(
                self.training.take(rows["train"]),
                self.X[indexes],
                self.targets.take(indexes),
                _build_part_slices(rows.values()),
            )
        return self._subsamples[max_training_rows]

    def create_selector(self, task: WorkerTask) -> RuleSelector:
        """Return the selector of the decision rule for the estimator of `task`."""
        data = self.training.data
        calibrates = data.options.calibrate_scores and needs_calibration(
            task.adapter, task.estimator_spec, data
        )
        return RuleSelector(task.scoring, self.get_targets(self.selection_part), calibrates)


def _generate_split_features(
    data: TrainingData, split: Split, held_out: np.ndarray
) -> tuple[GeneratedRows, np.ndarray]:
    """Return the training rows of `split`, and the rows `held_out`, with generated columns."""
    for candidate, stored in zip(data.splits, data.fold_features, strict=False):
        if candidate is split:
            X = stored.expand_rows(data.X[np.concatenate([split.train, held_out])], data.texts)
            return GeneratedRows(stored.features, X[: len(split.train)]), X[len(split.train) :]
    generated = generate_features(data, split.train)
    return generated, generated.features.transform(data.X[held_out], data.texts)


def _build_part_slices(part_rows: Iterable[np.ndarray]) -> dict[str, slice]:
    ends = np.cumsum([0, *map(len, part_rows)]).tolist()
    return {part: slice(ends[index], ends[index + 1]) for index, part in enumerate(PARTS)}


class _Fit(NamedTuple):
    pipeline: Pipeline
    monitor: TrainingMonitor

    def count_trees(self, round_count: int) -> int:
        return self.monitor.trees[self.monitor.rounds.index(round_count)]

    def predict_stages(self, X: np.ndarray, tree_counts: Sequence[int]) -> Iterator[np.ndarray]:
        """A model that cannot be staged has one checkpoint, which is the whole model."""
        if len(set(self.monitor.trees)) == 1:
            return iter([self.pipeline.predict_encoded(X)])
        return self.pipeline.predict_stages(X, tree_counts)


def run_task(task: WorkerTask, fold: Fold) -> TaskResult:
    """Run `task` on `fold`, and return its result without the machine's details."""
    match task:
        case FitTask():
            return _run_fit(task, fold)
        case TrialTask():
            return _run_trial(task, fold)
        case ImportanceTask():
            return TaskResult(status="ok", output=_compute_importance(task, fold))
        case FullFitTask():
            data = fold.training.data
            values = predict_training_rows(
                task.adapter, task.estimator_spec, task.n_estimators, data
            )
            output = FitOutput(predictions={"train": values.astype(np.float64).tobytes()})
            return TaskResult(status="ok", output=output)
    raise TypeError(f"Unsupported task type {type(task).__name__}.")


def _run_fit(task: FitTask, fold: Fold) -> TaskResult:
    start, output = get_active_time(), FitOutput()
    scorer = _CurveScorer(task, fold, output)
    if task.early_stopping is None:
        best_fit = _fit_checkpoints(task, fold, task.checkpoints, scorer.training_callback)
        output.sizes = list(task.sizes)
        scorer.score_fit(best_fit, task.sizes)
    else:
        stopper = _create_stopper(task, fold)
        for fit in _iter_stopped_fits(task, fold, stopper, scorer.training_callback):
            is_best = stopper.best_round in fit.monitor.rounds
            scorer.score_fit(fit, [stopper.best_round] if is_best else [])
            if is_best:
                best_fit = fit
        output.sizes = [stopper.best_round]
        output.stop = stopper.get_stop_reason(task.checkpoints[-1])
    if task.split == 0:
        output.by_size = _measure_costs(_iter_sizes(task, fold, output.sizes, best_fit), fold)
    return TaskResult(status="ok", output=output, spent_s=get_active_time() - start)


def _run_trial(task: TrialTask, fold: Fold) -> TaskResult:
    if task.max_training_rows:
        fold = fold.subsample(task.max_training_rows)
    start, stopper = get_active_time(), _create_stopper(task, fold, task.time_limit_s)
    for fit in _iter_stopped_fits(task, fold, stopper):
        if stopper.best_round in fit.monitor.rounds:
            best_fit = fit
    spent_s, size, rule = get_active_time() - start, stopper.best_round, stopper.best_rule
    # The training rows are not scored: with many trees, that can take longer than the fit.
    (test,) = best_fit.predict_stages(fold.get_rows("test"), [best_fit.count_trees(size)])
    predictions = {"valid": stopper.best_prediction, "test": rule.calibrate(test)}
    by_round: Columns = {
        "n_trees": [best_fit.count_trees(size)],
        "train_time_s": [best_fit.monitor.seconds[best_fit.monitor.rounds.index(size)]],
    }
    for part, prediction in predictions.items():
        scores = score_stages(task.scoring, fold.get_targets(part), prediction[None], (), [rule])
        by_round |= {f"{part}_{name}": values.tolist() for name, values in scores.items()}
    stop = stopper.get_stop_reason(task.checkpoints[-1])
    output = FitOutput(
        rounds=[size],
        by_round=by_round,
        sizes=[size],
        stop=stop,
        best_size=size,
        decision_rule=rule,
    )
    for part, prediction in predictions.items():
        for name in dict.fromkeys([stopper.metrics[0].name, task.scoring.name]):
            output.block_losses[f"{part}_{name}"] = _compute_block_losses(
                task.scoring, task.scoring.recorded[name], fold.get_targets(part), prediction, rule
            )
    if not task.max_training_rows:
        output.predictions = {part: values.tobytes() for part, values in predictions.items()}
        if task.split == 0:
            output.by_size = _measure_costs(_iter_sizes(task, fold, [size], best_fit), fold)
    return TaskResult(status="ok", output=output, spent_s=spent_s)


def _fit_checkpoints(
    task: WorkerTask,
    fold: Fold,
    checkpoints: Sequence[int],
    on_training_predictions: PredictionCallback | None = None,
    stopper: EarlyStopper | None = None,
) -> _Fit:
    callback = on_training_predictions if len(checkpoints) > 1 else None
    arguments = task.adapter, task.estimator_spec, fold.training, checkpoints, callback, stopper
    return _Fit(*fit_pipeline(*arguments))


def _create_stopper(
    task: FitTask | TrialTask, fold: Fold, time_limit_s: float = inf
) -> EarlyStopper:
    assert task.early_stopping
    is_staged = task.adapter.is_staged(task.estimator_spec.params)
    selector, X = fold.create_selector(task), fold.get_rows("valid")
    return EarlyStopper(task.early_stopping, selector, X, time_limit_s, is_staged=is_staged)


def _iter_stopped_fits(
    task: FitTask | TrialTask,
    fold: Fold,
    stopper: EarlyStopper,
    on_training_predictions: PredictionCallback | None = None,
) -> Iterator[_Fit]:
    """Yield each fit that early stopping takes, after `stopper` has observed its checkpoints.

    That is one fit if the library can be stopped, and otherwise a refit at each increasing size.
    """
    has_fixed_size = stopper.rule.early_stopping_rounds is None
    if task.adapter.capabilities.is_interruptible and (stopper.is_staged or has_fixed_size):
        checkpoints = task.checkpoints if stopper.is_staged else task.checkpoints[-1:]
        fit = _fit_checkpoints(task, fold, checkpoints, on_training_predictions, stopper)
        _observe_remaining_checkpoints(fit, stopper, is_staged=stopper.is_staged)
        yield fit
        return
    for size in task.checkpoints:
        fit = _fit_checkpoints(task, fold, [size])
        _observe_remaining_checkpoints(fit, stopper)
        yield fit
        stopper.is_interrupted |= stopper.remaining_s < _REFIT_TIME_GROWTH * fit.monitor.seconds[-1]
        if (
            stopper.should_interrupt(size)
            or stopper.should_stop_early(size)
            or stopper.should_prune()
        ):
            return


def _observe_remaining_checkpoints(
    fit: _Fit, stopper: EarlyStopper, is_staged: bool = False
) -> None:
    """Score the checkpoints for which the library gave no prediction during the fit."""
    first_rounds = dict(zip(fit.monitor.trees[::-1], fit.monitor.rounds[::-1], strict=True))
    last_observed = stopper.rounds[-1] if stopper.rounds else 0
    if tree_counts := sorted(n for n, rounds in first_rounds.items() if rounds > last_observed):
        stages = (fit.pipeline if is_staged else fit).predict_stages(stopper.X, tree_counts)
        for tree_count, stage in zip(tree_counts, stages, strict=True):
            stopper.observe(first_rounds[tree_count], stage)


class _PartScorer:
    """Scores the stages of one part. Small stages are buffered, and scored in batches."""

    def __init__(self, scoring: Scoring, targets: WeightedTargets) -> None:
        self._scoring, self._targets = scoring, targets
        self._stages: list[np.ndarray] = []
        self._rules: list[DecisionRule] = []
        self._batches: list[dict[str, np.ndarray]] = []
        self.stage_count = 0

    def add(self, stage: np.ndarray, rule: DecisionRule = DEFAULT_RULE) -> None:
        self._stages.append(stage)
        self._rules.append(rule)
        self.stage_count += 1
        if len(self._stages) * stage.size >= _BATCH_VALUES:
            self._flush()

    def pop_scores(self) -> dict[str, np.ndarray]:
        """Return the scores of the stages added so far, and reset."""
        self._flush()
        batches, self._batches, self.stage_count = self._batches, [], 0
        names = batches[0] if batches else ()
        return {name: np.concatenate([batch[name] for batch in batches]) for name in names}

    def _flush(self) -> None:
        if self._stages:
            stages = np.stack(self._stages)
            self._batches.append(
                score_stages(self._scoring, self._targets, stages, (), self._rules)
            )
            self._stages, self._rules = [], []


class _CurveScorer:
    """Scores every part of a fold at each checkpoint of a task's fits, into `output`."""

    def __init__(self, task: FitTask, fold: Fold, output: FitOutput) -> None:
        self._scoring, self._fold, self._output = task.scoring, fold, output
        self._selector = fold.create_selector(task)
        self._scorers = {part: _PartScorer(task.scoring, fold.get_targets(part)) for part in PARTS}

    @property
    def training_callback(self) -> PredictionCallback | None:
        """None if the training rows must wait for the rule selected on the validation rows."""
        return None if self._selector.is_active else self._scorers["train"].add

    def score_fit(self, fit: _Fit, sizes: Sequence[int]) -> None:
        """Append the curves of `fit`, and keep the predictions of the best of `sizes`."""
        fold, monitor, output = self._fold, fit.monitor, self._output
        # The training rows are predicted again unless the library gave every checkpoint's.
        is_train_scored = self._scorers["train"].stage_count == len(monitor.rounds)
        scores = {"train": self._scorers["train"].pop_scores()}
        parts = PARTS[1:] if is_train_scored and fold.selection_part == "valid" else PARTS
        # A model that ended early has the same trees at several checkpoints.
        tree_counts, stage_indexes = np.unique(monitor.trees, return_inverse=True)
        stages = fit.predict_stages(fold.X[fold.parts[parts[0]].start :], tree_counts.tolist())
        candidates: _Candidates = {}
        for tree_count, stage in zip(tree_counts, stages, strict=True):
            predictions, rule = self._score_stage(stage, parts)
            for size in (size for size in sizes if fit.count_trees(size) == tree_count):
                candidates[size] = rule, {part: predictions[part] for part in PARTS[1:]}
                if self._scoring.task == "classification":
                    calibrated = predictions[fold.selection_part]
                    output.validation[size] = self._selector.summarize(rule, calibrated)
                if len(candidates) * stage.size > _MAX_CANDIDATE_VALUES:
                    candidates = self._keep_best(candidates)
        for part in parts:
            by_stage = self._scorers[part].pop_scores()
            scores[part] = {name: values[stage_indexes] for name, values in by_stage.items()}
        columns: Columns = {"n_trees": list(monitor.trees), "train_time_s": monitor.seconds}
        columns |= {
            f"{part}_{name}": values.tolist()
            for part in PARTS
            for name, values in scores[part].items()
        }
        output.rounds += monitor.rounds
        for name, values in columns.items():
            output.by_round.setdefault(name, []).extend(values)
        if candidates:
            output.best_size = min(
                candidates, key=lambda size: output.compute_sort_key(self._scoring, size)
            )
            output.decision_rule, predictions = candidates[output.best_size]
            output.predictions = {p: v.tobytes() for p, v in predictions.items() if len(v)}

    def _score_stage(
        self, stage: np.ndarray, parts: Sequence[str]
    ) -> tuple[dict[str, np.ndarray], DecisionRule]:
        """Split `stage` into `parts`, calibrate them, and pass them to their scorers."""
        ends = np.cumsum([len(self._fold.get_rows(part)) for part in parts[:-1]])
        raw = dict(zip(parts, np.split(stage, ends), strict=True))
        rule = self._selector.select(raw[self._fold.selection_part])
        predictions = {part: rule.calibrate(values).copy() for part, values in raw.items()}
        for part, prediction in predictions.items():
            self._scorers[part].add(prediction, rule)
        return predictions, rule

    def _keep_best(self, candidates: _Candidates) -> _Candidates:
        """Drop all candidates but the best, which bounds the memory of a long list of sizes."""
        scoring, targets = self._scoring, self._fold.get_targets("valid")

        def compute_key(size: int) -> tuple[float, float, int]:
            rule, predictions = candidates[size]
            names = (scoring.name, "mse")
            scores = score_stages(scoring, targets, predictions["valid"][None], names, [rule])
            return scoring.metric.compute_sort_key(scores[scoring.name][0], scores["mse"][0], size)

        best = min(candidates, key=compute_key)
        return {best: candidates[best]}


def _iter_sizes(
    task: WorkerTask, fold: Fold, sizes: Sequence[int], fit: _Fit
) -> Iterator[Pipeline | None]:
    """Yield the model of each size; None where it would need an expensive refit."""
    for size in sizes:
        if size == fit.monitor.rounds[-1]:
            yield fit.pipeline
        elif task.adapter.capabilities.truncation == "slice":
            yield fit.pipeline.truncate(fit.count_trees(size))
        elif task.adapter.capabilities.truncation == "refit" and isinstance(task, FitTask):
            yield _fit_checkpoints(task, fold, [size]).pipeline
        else:
            yield None


def _measure_costs(pipelines: Iterable[Pipeline | None], fold: Fold) -> Columns:
    """Return each model's prediction time for a fixed-size batch, and its pickled size."""
    test_rows = fold.get_rows("test")
    batch = test_rows[np.arange(_TIMED_ROWS) % len(test_rows)]
    microseconds, byte_counts, is_warm = [], [], False
    for pipeline in pipelines:
        if pipeline is None:
            microseconds.append(np.nan)
            byte_counts.append(np.nan)
            continue
        if not is_warm:
            pipeline.predict_raw(batch[:1])  # a library's first call initializes it
            is_warm = True
        start = get_active_time()
        pipeline.predict_raw(batch)
        microseconds.append((get_active_time() - start) * 1e6 / len(batch))
        byte_counts.append(float(len(pickle.dumps(pipeline.estimator))))
    return {"predict_us_per_row": microseconds, "model_bytes": byte_counts}


def _compute_block_losses(
    scoring: Scoring,
    metric: Metric,
    targets: WeightedTargets,
    prediction: np.ndarray,
    rule: DecisionRule,
) -> list[float]:
    """Return the loss on each of several blocks of rows, for the standard error of a difference."""
    order = np.argsort(targets.y, kind="stable")  # stratifies the blocks
    block_count = min(_LOSS_BLOCKS, len(order))
    losses = []
    for block in range(block_count):
        rows = order[block::block_count]
        try:
            scores = score_stages(
                scoring, targets.take(rows), prediction[None, rows], [metric.name], [rule]
            )
        except Exception:  # a custom metric may be undefined on so few rows
            return [inf] * block_count
        losses.append(metric.to_loss(float(scores[metric.name][0])))
    return losses


def _compute_importance(task: ImportanceTask, fold: Fold) -> ImportanceOutput:
    """Fit on a subsample of the training rows, and inspect the model on some test rows."""
    training, data = fold.subsample(task.max_training_rows).training, fold.training.data
    pipeline, _ = fit_pipeline(task.adapter, task.estimator_spec, training, [task.n_estimators])
    if (selector := fold.create_selector(task)).is_active:
        rule = selector.select(pipeline.predict_encoded(fold.get_rows(fold.selection_part)))
        pipeline = replace(pipeline, decision_rule=rule)
    return inspect_pipeline(task, pipeline, data)
