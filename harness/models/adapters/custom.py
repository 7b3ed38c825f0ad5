"""The adapter for a user's scikit-learn compatible estimator, described by a YAML file."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from harness.config.schema import AlgorithmSpec
from harness.errors import InputError, build_unknown_name_error
from harness.features.encoding import InputCapabilities
from harness.models.adapters.base import (
    Adapter,
    Capabilities,
    EstimatorContext,
    LabeledRows,
    ParamSchema,
    normalize_probabilities,
)
from harness.models.estimator_spec import (
    EstimatorSpec,
    Params,
    import_estimator,
    list_constructor_parameters,
)
from harness.models.monitor import TrainingMonitor
from harness.records import N_ESTIMATORS, SHARED_AXES, TaskType

_PREDICT_METHODS = {"classification": "predict_proba", "regression": "predict"}
_AXES = (*SHARED_AXES, N_ESTIMATORS)


class CustomEstimator(Adapter):
    """Passes copies of all inputs to the estimator, since the fits of a fold share its arrays.

    Args:
        name: The algorithm's name, for error messages.
        spec: Its config entry.

    Raises:
        InputError: If an estimator cannot be imported or lacks a method, or `spec.axes` is invalid.
    """

    family = "custom"

    def __init__(self, name: str, spec: AlgorithmSpec) -> None:
        paths: dict[TaskType, str | None] = {
            "classification": spec.classifier,
            "regression": spec.regressor,
        }
        self.estimators = {task: path.replace(":", ".") for task, path in paths.items() if path}
        if not self.estimators:
            raise InputError(f"algorithms.{name} needs an adapter, a classifier or a regressor.")
        self._is_staged = spec.staged
        self._param_names = {}
        for task, path in self.estimators.items():
            _check_methods(name, task, path, spec.staged)
            self._param_names[task] = list_constructor_parameters(import_estimator(path))
        self.capabilities = Capabilities(
            inputs=InputCapabilities(native_missing=spec.native_missing),
            is_interruptible=False,
            truncation="none",
            supports_smoke_fit=False,
        )
        self.schema = self._build_schema(name, spec.axes)

    def _build_schema(self, name: str, axes: Mapping[str, str | None]) -> ParamSchema:
        common_params = set.intersection(*map(set, self._param_names.values()))
        for axis, param in axes.items():
            if axis not in _AXES:
                raise build_unknown_name_error(f"key in algorithms.{name}.axes:", axis, _AXES)
            if param and param not in common_params:
                raise build_unknown_name_error(
                    f"parameter in algorithms.{name}.axes:", param, sorted(common_params)
                )
        candidates = {axis: axes.get(axis, axis) for axis in _AXES}
        axis_params = {axis: param for axis, param in candidates.items() if param in common_params}
        size_param = axis_params.pop(N_ESTIMATORS, "")
        if not size_param:
            return ParamSchema("", 1, axis_params)
        signature = inspect.signature(import_estimator(next(iter(self.estimators.values()))))
        default = getattr(signature.parameters.get(size_param), "default", None)
        return ParamSchema(size_param, default if type(default) is int else 100, axis_params)

    def get_param_names(self, task: TaskType) -> Mapping[str, str]:
        return {name: name for name in self._param_names[task]}

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {}

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        defaults = {"random_state": context.seed, "n_jobs": context.threads}
        accepted = self._param_names[context.task]
        return {name: value for name, value in defaults.items() if name in accepted} | params

    def check_params(
        self, estimator_spec: EstimatorSpec, task: TaskType, is_weighted: bool
    ) -> None:
        estimator = estimator_spec.build(1)
        # A `**kwargs` parameter does not count, since it might ignore the weights.
        if is_weighted and "sample_weight" not in inspect.signature(estimator.fit).parameters:
            raise InputError(
                f"{estimator_spec.estimator}.fit() has no sample_weight parameter. "
                "Remove this algorithm or data.weight."
            )
        if hasattr(estimator, "_parameter_constraints"):  # scikit-learn's own estimators
            estimator._validate_params()

    def is_staged(self, params: Params) -> bool:
        return self._is_staged

    def needs_calibration(self, params: Params) -> bool:
        is_adaboost = self.estimators.get("classification", "").endswith(".AdaBoostClassifier")
        return is_adaboost and params.get("algorithm") != "SAMME.R"

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        with monitor.pause():
            train = copy.deepcopy(train._replace(cache=None))
        estimator.fit(train.X, train.y, **train.fit_kwargs)
        monitor.interpolate_round_times(self.get_tree_count(estimator))
        return estimator

    def get_tree_count(self, model: Any) -> int:
        # A staged estimator's round may add several members, so they do not count its rounds.
        members = None if self._is_staged else getattr(model, "estimators_", None)
        if isinstance(members, Sized):
            return len(members)
        return getattr(model, self.schema.size_param, 1)

    def predict(self, model: Any, X: np.ndarray, task: TaskType) -> np.ndarray:
        return super().predict(model, X.copy(), task)

    def staged_predict(
        self, model: Any, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        stages = iter(getattr(model, f"staged_{_PREDICT_METHODS[task]}")(X.copy()))
        latest, stage_count = np.empty(0), 0
        for tree_count in tree_counts:
            # If the estimator stopped early, its last stage is repeated.
            for stage in islice(stages, tree_count - stage_count):
                latest = stage
                stage_count += 1
            if task == "regression":
                yield np.array(latest)
            else:
                yield normalize_probabilities(latest, np.shape(latest)[-1])


def _check_methods(name: str, task: TaskType, path: str, is_staged: bool) -> None:
    methods = ["fit", _PREDICT_METHODS[task]]
    if is_staged:
        methods.append(f"staged_{_PREDICT_METHODS[task]}")
    for method in methods:
        if not hasattr(import_estimator(path), method):
            raise InputError(f"algorithms.{name}: {path} has no {method} method.")
