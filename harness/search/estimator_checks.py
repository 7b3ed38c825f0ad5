"""Resolve each algorithm's estimators for a dataset: validate them, and record them."""

from collections.abc import Iterable
from contextlib import closing

import msgspec

from harness.data.dataset import Dataset
from harness.errors import InputError
from harness.execution.process import ChildError, ChildProcess
from harness.features.encoding import FoldEncoder
from harness.models.adapters.base import Adapter
from harness.models.adapters.registry import has_column_references, resolve_column_names
from harness.models.column_params import ColumnLayout
from harness.models.estimator_spec import EstimatorSpec
from harness.models.pipeline import build_column_layout, describe_target
from harness.records import LEARNING_RATE, HyperparameterConfig, TrainingData
from harness.search.algorithm import Algorithm
from harness.storage.manifest import EstimatorRecord
from harness.training.worker import run_smoke_fit, sample_training_data


def check_algorithms(algorithms: Iterable[Algorithm], dataset: Dataset) -> None:
    """Validate the user's parameters of `algorithms` before any fit on `dataset`.

    Most libraries validate values only in `fit`, so each gets a smoke fit of one round.

    Raises:
        InputError: If an algorithm cannot fit `dataset` with its parameters.
    """
    smoke_fits = []
    for algorithm in algorithms:
        is_customized = algorithm.own_params or algorithm.own_axes
        for hyperparameters in _select_representative_configs(algorithm):
            estimator_spec = _build_validated_spec(algorithm, hyperparameters, dataset)
            if is_customized and algorithm.adapter.capabilities.supports_smoke_fit:
                smoke_fits.append((algorithm, hyperparameters, estimator_spec))
    if not smoke_fits:
        return
    sample = sample_training_data(dataset.to_training_data())
    with closing(ChildProcess(algorithm.sweep_config.threads)) as child:
        for algorithm, hyperparameters, estimator_spec in smoke_fits:
            try:
                child.call(run_smoke_fit, algorithm.adapter, estimator_spec, sample)
            except ChildError as error:
                raise _build_params_error(algorithm, hyperparameters, dataset, error) from error


class EstimatorRecordBuilder:
    """Builds the manifest's estimator records, caching what takes a pass over `dataset`."""

    def __init__(self, dataset: Dataset, data: TrainingData) -> None:
        self._dataset = dataset
        self._layouts: dict[str, ColumnLayout] = {}
        self._statistics = describe_target(data, data.y, data.weight)

    def build(self, algorithm: Algorithm, hyperparameters: HyperparameterConfig) -> EstimatorRecord:
        """Record the estimator of `algorithm` at `hyperparameters`, for a fit on all rows."""
        dataset = self._dataset
        spec = algorithm.build_estimator_spec(dataset.task, hyperparameters, len(dataset.classes))
        if has_column_references(spec):
            if algorithm.name not in self._layouts:
                self._layouts[algorithm.name] = _build_layout(algorithm.adapter, dataset)
            layout = self._layouts[algorithm.name]
            # The round trip converts class indexes to strings, as reading the manifest would.
            encoded = msgspec.json.encode(resolve_column_names(spec, layout))
            spec = msgspec.json.decode(encoded, type=EstimatorSpec)
        spec, scaler = algorithm.adapter.scale_target(spec, self._statistics)
        return EstimatorRecord(
            dataset=dataset.name,
            algorithm=algorithm.name,
            hyperparameters=hyperparameters.values,
            estimator=spec.estimator,
            params=spec.params,
            size_param=spec.size_param,
            target_centre=scaler.center,
            target_scale=scaler.scale,
        )


def _select_representative_configs(algorithm: Algorithm) -> list[HyperparameterConfig]:
    """Select the grid's first point, and the first with each value of the algorithm's own axes."""
    first_by_value: dict[str, HyperparameterConfig] = {}
    for hyperparameters in algorithm.grid:
        for axis, value in hyperparameters.values.items():
            if axis in algorithm.own_axes and axis != LEARNING_RATE:
                first_by_value.setdefault(repr((axis, value)), hyperparameters)
    return list(dict.fromkeys([algorithm.grid[0], *first_by_value.values()]))


def _build_validated_spec(
    algorithm: Algorithm, hyperparameters: HyperparameterConfig, dataset: Dataset
) -> EstimatorSpec:
    task, adapter = dataset.task, algorithm.adapter
    if task not in adapter.estimators:
        key = "classifier" if task == "classification" else "regressor"
        raise InputError(
            f"{dataset.name} is a {task} task, and algorithms.{algorithm.name} has no {key}."
        )
    algorithm.check_param_names(task)
    try:
        spec = algorithm.build_estimator_spec(task, hyperparameters, len(dataset.classes))
        resolved = spec
        if has_column_references(spec):
            resolved = resolve_column_names(spec, _build_layout(adapter, dataset))
        adapter.check_params(resolved, task, is_weighted=dataset.weight is not None)
    except InputError as error:
        raise _build_params_error(algorithm, hyperparameters, dataset, error) from error
    except (TypeError, ValueError) as error:
        raise InputError(f"algorithms.{algorithm.name} cannot be built: {error}") from error
    return spec


def _build_params_error(
    algorithm: Algorithm, hyperparameters: HyperparameterConfig, dataset: Dataset, error: Exception
) -> InputError:
    values = hyperparameters.values.items()
    point = " ".join(f"{axis}={value}" for axis, value in values if axis in algorithm.own_axes)
    problem = f"grid does not work at {point}" if point else "params do not work"
    return InputError(f"algorithms.{algorithm.name}.{problem} on {dataset.name}: {error}")


def _build_layout(adapter: Adapter, dataset: Dataset) -> ColumnLayout:
    """Build the column layout of a fit on all rows of `dataset`."""
    encoder = FoldEncoder.fit(dataset.X, dataset.categorical, adapter.capabilities.inputs)
    return build_column_layout(dataset.to_training_data(), encoder)
