"""One dataset with its scoring, which turns a configuration and a split into worker tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from math import inf
from typing import Any

import numpy as np

from harness.config.schema import Column, SweepConfig
from harness.data.dataset import Dataset
from harness.fingerprint import compute_digest, describe_environment
from harness.models.estimator_spec import EstimatorSpec
from harness.records import DataEvent, HyperparameterConfig, TrainingData
from harness.search.algorithm import Algorithm
from harness.search.scoring_config import describe_scoring
from harness.training.decision import needs_calibration
from harness.training.early_stopping import EarlyStoppingRule, compute_early_stopping_rounds
from harness.training.metrics import DEFAULT_LOSSES, Scoring
from harness.training.tasks import FitTask, TrialTask, WorkerTask

CURVE_POINTS = 40
_CHECKPOINT_GROWTH = 1.1  # from one checkpoint to the next, in a fit that can be interrupted
_REFIT_GROWTH = 1.5  # the same, where each size is a fit of its own
_FIRST_REFIT_SIZE = 10
_CLASS_WEIGHT_PARAMS = frozenset(
    ["class_weight", "class_weights", "auto_class_weights", "is_unbalance", "scale_pos_weight"]
)


@dataclass(frozen=True, eq=False)
class Problem:
    """A dataset that is ready for its searches.

    Attributes:
        dataset: The prepared table and its splits.
        scoring: How it is scored.
        data: What the workers get of it.
        sweep_config: The sweep that it belongs to.
    """

    dataset: Dataset
    scoring: Scoring
    data: TrainingData
    sweep_config: SweepConfig

    @cached_property
    def events(self) -> tuple[DataEvent, ...]:
        """The dataset's preparation events, and those about its scoring."""
        messages = describe_scoring(
            self.dataset, self.scoring, self.data.options, self.sweep_config
        )
        return (*self.dataset.events, *(DataEvent("scoring", message) for message in messages))

    @property
    def time_column(self) -> Column | None:
        """The dataset's `cv.time`."""
        own = self.sweep_config.datasets[self.dataset.name].cv.time
        return self.sweep_config.cv.time if own is None else own

    @cached_property
    def split_digests(self) -> list[list[str]]:
        return [
            [_hash_row_indexes(rows) for rows in (split.train, split.valid, split.test)]
            for split in self.dataset.splits
        ]

    @cached_property
    def _describe_environment(self) -> Callable[[tuple[str, ...]], dict[str, str]]:
        return cache(describe_environment)

    def build_estimator_spec(
        self, algorithm: Algorithm, hyperparameters: HyperparameterConfig
    ) -> EstimatorSpec:
        """Return the estimator of `algorithm` at `hyperparameters` for this dataset."""
        dataset = self.dataset
        return algorithm.build_estimator_spec(dataset.task, hyperparameters, len(dataset.classes))

    def create_task[T: WorkerTask](
        self,
        task_type: type[T],
        algorithm: Algorithm,
        hyperparameters: HyperparameterConfig,
        split: int,
        **fields: Any,
    ) -> T:
        """Create a task, with its cache key.

        Args:
            task_type: The kind of task.
            algorithm: The algorithm to fit.
            hyperparameters: Its configuration.
            split: The index of the split.
            **fields: The fields that `task_type` adds to `WorkerTask`.
        """
        dataset, adapter = self.dataset, algorithm.adapter
        estimator_spec = self.build_estimator_spec(algorithm, hyperparameters)
        import_paths = (*estimator_spec.list_import_paths(), *self.scoring.import_paths)
        environment = self._describe_environment(import_paths)
        key_parts = (
            (dataset.fingerprint, dataset.features, self.data.labels, self.split_digests[split]),
            (type(adapter).__name__, adapter.capabilities.inputs, estimator_spec),
            (
                environment,
                self.sweep_config.threads,
                self.scoring,
                self.data.options,
                self.data.key,
            ),
            # Costs are measured on the first split. The cache compares time limits by itself.
            (task_type.__name__, split == 0, fields | {"time_limit_s": None}),
        )
        return task_type(
            key=compute_digest(key_parts),
            dataset=dataset.name,
            hyperparameters=hyperparameters,
            split=split,
            adapter=adapter,
            estimator_spec=estimator_spec,
            scoring=self.scoring,
            environment=environment,
            **fields,
        )

    def create_fit_tasks(
        self, algorithm: Algorithm, hyperparameters: HyperparameterConfig, split: int
    ) -> list[FitTask]:
        """Create the tasks for a grid's cells at `hyperparameters` on one `split`.

        One fit serves every size, unless its first rounds would differ from a shorter fit.
        """
        arguments = FitTask, algorithm, hyperparameters, split
        if not (sizes := algorithm.sizes):
            rounds = compute_early_stopping_rounds(hyperparameters.learning_rate)
            rule = EarlyStoppingRule(self.list_stopping_metrics(algorithm, hyperparameters), rounds)
            checkpoints = self._list_stopping_checkpoints(algorithm, hyperparameters, rule)
            return [self.create_task(*arguments, checkpoints=checkpoints, early_stopping=rule)]
        if self._is_staged(algorithm, hyperparameters):
            return [
                self.create_task(*arguments, checkpoints=compute_checkpoints(sizes), sizes=sizes)
            ]
        return [self.create_task(*arguments, checkpoints=(n,), sizes=(n,)) for n in sizes]

    def create_trial_task(
        self,
        algorithm: Algorithm,
        hyperparameters: HyperparameterConfig,
        split: int,
        rule: EarlyStoppingRule,
        time_limit_s: float = inf,
        max_training_rows: int | None = None,
    ) -> TrialTask:
        """Create a tuning trial. `TrialTask` describes the last three arguments."""
        checkpoints = self._list_stopping_checkpoints(algorithm, hyperparameters, rule)
        min_trees = min(algorithm.spec.min_trial_trees, checkpoints[-1])
        return self.create_task(
            TrialTask,
            algorithm,
            hyperparameters,
            split,
            checkpoints=tuple(size for size in checkpoints if size >= min_trees),
            early_stopping=rule,
            time_limit_s=time_limit_s,
            max_training_rows=max_training_rows,
        )

    def list_stopping_metrics(
        self, algorithm: Algorithm, hyperparameters: HyperparameterConfig
    ) -> tuple[str, ...]:
        """Return the metrics that early stopping monitors; the first selects the round.

        A classifier's log loss is less noisy than a default metric, so it selects. The exception
        is an estimator whose scores are not plain probabilities: its log loss rises long before
        the metric stops improving.
        """
        loss = DEFAULT_LOSSES[self.dataset.task]
        estimator_spec = self.build_estimator_spec(algorithm, hyperparameters)
        params = {
            name
            for _, values in estimator_spec.list_estimators()
            for name in values
            if values[name]
        }
        if self.sweep_config.search.kind != "grid":
            params |= {*algorithm.space.ranges, *algorithm.space.choices}
        selects_by_metric = (
            self.dataset.task == "regression"
            or self.sweep_config.metric in (self.scoring.name, self.scoring.path)
            or needs_calibration(algorithm.adapter, estimator_spec, self.data)
            or not params.isdisjoint(_CLASS_WEIGHT_PARAMS)
        )
        return tuple(dict.fromkeys([self.scoring.name, loss] if selects_by_metric else [loss]))

    def _is_staged(self, algorithm: Algorithm, hyperparameters: HyperparameterConfig) -> bool:
        estimator_spec = self.build_estimator_spec(algorithm, hyperparameters)
        return algorithm.adapter.is_staged(estimator_spec.params)

    def _list_stopping_checkpoints(
        self, algorithm: Algorithm, hyperparameters: HyperparameterConfig, rule: EarlyStoppingRule
    ) -> tuple[int, ...]:
        """A rule without `early_stopping_rounds` fits the library's default number of trees."""
        schema, stops_early = algorithm.adapter.schema, rule.early_stopping_rounds is not None
        is_interruptible = algorithm.adapter.capabilities.is_interruptible
        if not schema.size_param or (is_interruptible and not stops_early):
            return (schema.default_size,)
        max_size = self.sweep_config.max_trees if stops_early else schema.default_size
        is_one_fit = is_interruptible and self._is_staged(algorithm, hyperparameters)
        return _compute_geometric_checkpoints(max_size, is_one_fit)


@cache
def compute_checkpoints(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the ascending `sizes`, and up to CURVE_POINTS rounds evenly spaced on a log scale."""
    rounds = [1]
    while rounds[-1] < sizes[-1]:
        growth = (sizes[-1] / rounds[-1]) ** (1 / (CURVE_POINTS - len(rounds)))
        rounds.append(max(rounds[-1] + 1, round(rounds[-1] * growth)))
    return tuple(sorted({*rounds, *sizes}))


@cache
def _compute_geometric_checkpoints(max_size: int, is_one_fit: bool) -> tuple[int, ...]:
    rounds, growth = (
        ([1], _CHECKPOINT_GROWTH) if is_one_fit else ([_FIRST_REFIT_SIZE], _REFIT_GROWTH)
    )
    while rounds[-1] < max_size:
        rounds.append(max(rounds[-1] + 1, round(rounds[-1] * growth)))
    return (*rounds[:-1], max_size)


def _hash_row_indexes(rows: np.ndarray) -> str:
    return sha256(np.ascontiguousarray(rows, dtype="<i8").data).hexdigest()
