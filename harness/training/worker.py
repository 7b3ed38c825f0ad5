"""The functions that a worker process runs, and the state that it keeps between tasks."""

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

import numpy as np
from msgspec import structs

from harness.features.encoding import InputCapabilities
from harness.features.feature_set import FoldFeatures, import_generators
from harness.fingerprint import (
    compute_file_digests,
    describe_environment,
    list_new_user_modules,
    trace_imports,
)
from harness.models.adapters.base import Adapter
from harness.models.estimator_spec import EstimatorSpec
from harness.models.monitor import get_active_time
from harness.models.pipeline import EncodedRows, fit_pipeline
from harness.records import FeaturePlan, TrainingData
from harness.training.tasks import FeatureSelectionTask, FoldFeaturesTask, TaskResult, WorkerTask
from harness.training.trainer import Fold, run_task

_GC_THRESHOLD = 2000  # Python's default, so that a fit collects garbage as in a user's program
_MAX_CACHED_FOLD_BYTES = 100_000_000
_SMOKE_FIT_CELLS, _SMOKE_FIT_ROW_LIMITS = 200_000, (100, 1000)


@dataclass
class _WorkerState:
    data: TrainingData | None = None
    folds: dict[tuple[int, InputCapabilities], Fold] = field(default_factory=dict)
    warm_algorithms: set[str] = field(default_factory=set)  # for `data`
    # The user's modules that static analysis finds, by a task's import paths.
    user_files: dict[tuple[str, ...], dict[str, Path]] = field(default_factory=dict)
    known_modules: set[str] = field(default_factory=lambda: set(sys.modules))
    runtime_import_digests: dict[str, str] = field(default_factory=dict)


_state = _WorkerState()


def set_data(data: TrainingData) -> None:
    """Make `data` the dataset of the following tasks."""
    _state.data = data
    _state.folds.clear()
    _state.warm_algorithms.clear()


def prepare_task(task: WorkerTask) -> None:
    """Do the work for `task` that counts neither as training time nor against `timeout_s`."""
    data, folds = _state.data, _state.folds
    assert data is not None
    if task.import_paths not in _state.user_files:
        _check_environment(task)
        _state.user_files[task.import_paths] = trace_imports(task.import_paths)[0]
    if isinstance(task, FeatureSelectionTask | FoldFeaturesTask):
        task.adapter.warm_up()
        import_generators()
        return
    if task.algorithm not in _state.warm_algorithms:
        _warm_up_library(task, data)
        _state.warm_algorithms.add(task.algorithm)
    inputs = task.adapter.capabilities.inputs
    if (task.split, inputs) not in folds:
        while sum(fold.X.nbytes for fold in folds.values()) > _MAX_CACHED_FOLD_BYTES:
            del folds[next(iter(folds))]
        folds[task.split, inputs] = Fold.from_split(data, data.splits[task.split], inputs)
    gc.collect()  # so that this fit does not pay for the previous one's garbage


def execute_task(task: WorkerTask) -> TaskResult:
    """Run `task`, after `prepare_task`, and return its result."""
    if isinstance(task, FeatureSelectionTask | FoldFeaturesTask):
        assert _state.data is not None
        return run_feature_task(task, _state.data)
    result = run_task(task, _state.folds[task.split, task.adapter.capabilities.inputs])
    if not (traced := _state.user_files[task.import_paths]):
        return result
    # A module is imported once, so every later task with user code may have used it too.
    late_modules = list_new_user_modules(_state.known_modules | traced.keys())
    _state.runtime_import_digests |= compute_file_digests(late_modules.values())
    _state.known_modules = set(sys.modules)
    return structs.replace(result, runtime_import_digests=_state.runtime_import_digests)


def run_feature_task(
    task: FeatureSelectionTask | FoldFeaturesTask, data: TrainingData
) -> TaskResult:
    """Run `task`, which needs no encoded fold, on `data`."""
    from harness.training.feature_trials import select_feature_kinds  # imports scikit-learn

    start, result = get_active_time(), TaskResult(status="ok")
    if isinstance(task, FeatureSelectionTask):
        result.output = select_feature_kinds(task, data)
    else:
        data = replace(data, feature_plan=task.plan, options=task.options)
        result.output = FoldFeatures.from_split(data, task.split)
    result.spent_s = get_active_time() - start
    return result


def sample_training_data(data: TrainingData) -> TrainingData:
    """Return up to 1,000 training rows of `data`, with every class and no generated feature."""
    rows = data.splits[0].train
    by_class = [rows[data.y[rows] == label][:2] for label in range(data.n_classes)]
    row_count = int(np.clip(_SMOKE_FIT_CELLS // data.X.shape[1], *_SMOKE_FIT_ROW_LIMITS))
    sample = np.unique(np.concatenate([rows[:: len(rows) // row_count + 1], *by_class]))
    weight = None if data.weight is None else np.ones(len(sample))  # the sample's may all be 0
    return replace(
        data,
        X=data.X[sample],
        y=data.y[sample],
        weight=weight,
        splits=(),
        feature_plan=FeaturePlan(),
        fold_features=(),
        groups=None,
        times=None,
        units=None,
    )


def run_smoke_fit(adapter: Adapter, estimator_spec: EstimatorSpec, sample: TrainingData) -> None:
    """Fit one round on `sample`, which validates the parameters and loads the library's code."""
    rows = EncodedRows.from_data(sample, np.arange(len(sample.y)), adapter.capabilities.inputs)
    pipeline, _ = fit_pipeline(adapter, estimator_spec, rows, [1])
    pipeline.predict_encoded(rows.X)  # some objectives fit, but give nothing that can be scored


def _warm_up_library(task: WorkerTask, data: TrainingData) -> None:
    task.estimator_spec.build(1)
    task.adapter.warm_up()
    if task.scoring.metric.is_optional:
        import_module("sklearn.metrics")
    if task.adapter.capabilities.supports_smoke_fit:
        with suppress(Exception):  # the real fit may succeed, or reports the error itself
            run_smoke_fit(task.adapter, task.estimator_spec, sample_training_data(data))
    gc.freeze()  # spares each collection a traversal of the imported modules
    gc.set_threshold(_GC_THRESHOLD)


def _check_environment(task: WorkerTask) -> None:
    installed = describe_environment(task.import_paths)
    for name, version in task.environment.items():
        if installed.get(name) != version:
            raise RuntimeError(
                f"The worker has {name} {installed.get(name)}, but the sweep was planned with "
                f"{version}."
            )
