"""Prepare a dataset's generated features: select their kinds, then fit them once on each split."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

from msgspec import structs

from harness.data.dataset import Dataset
from harness.data.messages import format_values
from harness.features.feature_set import FoldFeatures
from harness.fingerprint import compute_digest, describe_environment
from harness.models.adapters.scratch import ScratchGradientBoosting
from harness.models.estimator_spec import EstimatorSpec
from harness.records import BASIC_KINDS, DataEvent, HyperparameterConfig, TrainingData
from harness.search.problem import Problem
from harness.training.tasks import (
    FeatureSelectionOutput,
    FeatureSelectionTask,
    FoldFeaturesTask,
    TaskResult,
    WorkerTask,
)

FEATURES_ALGORITHM = "features"  # the `algorithm` of these tasks, in messages
_LOG_TARGET_METRICS = ("mse", "rmse", "mae", "r2")
_LEAK_GAIN = 0.9


def prepare_features(
    problem: Problem, time_limit_s: float
) -> Generator[list[WorkerTask], list[TaskResult], Problem]:
    """Yield batches of tasks, receive their results in order, and return the prepared problem.

    A problem whose plan has `gains` is from a stored sweep, and keeps that plan. If a task fails,
    only the basic kinds are used.

    Args:
        problem: A dataset, with the basic kinds of feature.
        time_limit_s: The time for all the tasks on one worker. Only a kind that lowers the loss
            by 5% may extend it, to at most twice this. With inf, the result does not depend on
            the machine's speed.
    """
    data = original = problem.data
    if is_new := data.feature_plan.gains is None:
        arguments: dict[str, Any] = {
            "budget_s": time_limit_s,
            "may_log_target": _may_log_target(problem),
        }
        (result,) = yield _create_tasks(problem, FeatureSelectionTask, [0], **arguments)
        if not isinstance(result.output, FeatureSelectionOutput):
            return problem
        data = replace(data, feature_plan=result.output.plan, options=result.output.options)
    if set(data.feature_plan.kinds) - {*BASIC_KINDS, "log_target"}:
        arguments = {
            "plan": structs.replace(data.feature_plan, gains=None),
            "options": data.options,
        }
        results = yield _create_tasks(
            problem, FoldFeaturesTask, range(len(data.splits)), **arguments
        )
        folds = tuple(r.output for r in results if isinstance(r.output, FoldFeatures))
        if len(folds) == len(results):
            data = replace(data, fold_features=folds)
        elif is_new:
            data = original
    return replace(problem, data=data, dataset=_warn_of_text_leak(problem.dataset, data))


def _warn_of_text_leak(dataset: Dataset, data: TrainingData) -> Dataset:
    """The data checks skip free text, so only its gain shows that it states the target."""
    names = tuple(dataset.features[index] for index in data.column_types.free_text)
    gains = (each.gain or 0 for each in data.feature_plan.gains or () if each.kind == "text")
    if next(gains, 0) < _LEAK_GAIN or len(names) in (0, len(dataset.features)):
        return dataset
    message = (
        f"Possible data leakage: the text in {format_values(names)} removes over {_LEAK_GAIN:.0%} "
        "of the loss. Add it to data.drop if it is written after the outcome is known."
    )
    return replace(dataset, events=(*dataset.events, DataEvent("warning", message, names)))


def _may_log_target(problem: Problem) -> bool:
    """A loss that the user chose defines what is predicted, which a logarithm would change."""
    config, data = problem.sweep_config, problem.data
    has_own_loss = config.loss or any(
        {"loss", "objective", "loss_function"} & {*spec.params, *spec.grid, *spec.space}
        for spec in config.algorithms.values()
    )
    is_suitable = data.task == "regression" and problem.scoring.name in _LOG_TARGET_METRICS
    return is_suitable and not (has_own_loss or data.options.log_target) and bool(data.y.min() >= 0)


def _create_tasks(
    problem: Problem, task_type: type[WorkerTask], splits: Iterable[int], **fields: Any
) -> list[WorkerTask]:
    dataset, data, adapter = problem.dataset, problem.data, ScratchGradientBoosting()
    probe = EstimatorSpec(adapter.estimators[data.task], {}, adapter.schema.size_param)
    environment = describe_environment([*probe.list_import_paths(), *problem.scoring.import_paths])
    key_parts = (
        (dataset.fingerprint, dataset.features, data.key, data.options, problem.split_digests),
        (environment, problem.scoring.name, task_type.__name__, fields),
    )
    return [
        task_type(
            key=compute_digest((key_parts, split)),
            dataset=dataset.name,
            hyperparameters=HyperparameterConfig(FEATURES_ALGORITHM),
            split=split,
            adapter=adapter,
            estimator_spec=probe,
            scoring=problem.scoring,
            environment=environment,
            **fields,
        )
        for split in splits
    ]
