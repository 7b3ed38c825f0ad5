"""Resolve the `metric`, `costs` and `loss` keys into a dataset's scoring and target options."""

import inspect
from collections.abc import Iterator

import numpy as np
from msgspec import structs

from harness.config.schema import SweepConfig
from harness.data.dataset import Dataset
from harness.data.messages import format_error_line, format_values, quote_value
from harness.errors import InputError, build_unknown_name_error
from harness.formatting import format_override
from harness.models.column_params import find_label_index
from harness.models.estimator_spec import import_estimator
from harness.records import TargetOptions
from harness.training.decision import get_threshold_objective, is_binary
from harness.training.metrics import CUSTOM, METRIC_NAMES, METRICS, MetricSource, Scoring
from harness.training.scoring import WeightedTargets, compute_baseline_scores

_MAX_BALANCED_FRACTION = 0.8  # with a larger majority class, the default metric is not accuracy
_METRIC_BY_LOSS = {"absolute_error": "mae", "quantile": "pinball"}
_BUILT_IN_METRICS = [name for name in METRIC_NAMES if name != CUSTOM]


def resolve_metric_source(sweep_config: SweepConfig) -> MetricSource | None:
    """Return what the `metric` of `sweep_config` names; None for a built-in metric or the default.

    Raises:
        InputError: If `metric` names nothing usable, or `metric_direction` does not suit it.
    """
    metric, direction = sweep_config.metric or "", sweep_config.metric_direction
    source: MetricSource | None = None
    if sweep_config.metric_pickle:
        source = "pickled_scorer"
    elif "." in metric or ":" in metric:
        from harness.training.scorers import is_scorer

        if not callable(function := import_estimator(metric)):
            raise InputError(f"metric={metric} is not a function or a scorer.")
        source = "imported_scorer" if is_scorer(function) else "function"
    elif metric and metric not in _BUILT_IN_METRICS:
        from sklearn.metrics import get_scorer_names

        if metric not in get_scorer_names():
            # Different metrics are often one letter apart, as rmse and rmsle are.
            error = build_unknown_name_error(
                "metric", metric, _BUILT_IN_METRICS, min_similarity=0.9
            )
            raise InputError(f"{error} A name from sklearn.metrics.get_scorer_names() works too.")
        source = "named_scorer"
    if source == "function" and direction is None:
        raise InputError(
            f"metric={metric} needs metric_direction=higher or metric_direction=lower."
        )
    if source != "function" and direction and (source is None or direction == "lower"):
        raise InputError("metric_direction is only for a metric function of your own. Remove it.")
    return source


def resolve_scoring(dataset: Dataset, sweep_config: SweepConfig) -> Scoring:
    """Return the scoring of `dataset`. A built-in metric of the other task gives the default one.

    Raises:
        InputError: If the metric, the loss or the costs cannot be used on `dataset`.
    """
    _check_loss(dataset, sweep_config)
    positive = resolve_positive_class(dataset, sweep_config)
    if source := resolve_metric_source(sweep_config):
        scoring, uses_labels = _resolve_custom_metric(dataset, sweep_config, source, positive)
    else:
        name = sweep_config.metric or ""
        if name not in METRICS[dataset.task]:
            name = _select_default_metric(dataset, sweep_config)
        metric = METRICS[dataset.task][name]
        level = {"lift": sweep_config.lift_share, "pinball": sweep_config.quantile}.get(name, 0)
        scoring = Scoring(dataset.task, name, positive, level, "", metric.higher_is_better)
        uses_labels = metric.uses_labels and name != "accuracy"
        _check_metric_is_defined(dataset, scoring)
    if not is_binary(scoring, len(dataset.classes)):
        return scoring
    if costs := sweep_config.costs:
        pair = costs.false_positive, costs.false_negative
        return structs.replace(scoring, selects_threshold=True, costs=pair)
    return structs.replace(scoring, selects_threshold=uses_labels)


def resolve_target_options(scoring: Scoring, sweep_config: SweepConfig) -> TargetOptions:
    """Return how the pipelines of a new sweep with this `scoring` treat the target."""
    is_log_error = scoring.name == "rmsle" or "squared_log_error" in scoring.path
    return TargetOptions(
        log_target=is_log_error and "poisson" not in sweep_config.loss,  # which has a log link
        clip_negative=True,
        normalize_weights=True,
        calibrate_scores=True,
        positive=scoring.positive,
    )


def resolve_positive_class(dataset: Dataset, sweep_config: SweepConfig) -> int | None:
    """Return the index of the class in `data.positive`, or else of the rarer of two classes."""
    label = sweep_config.datasets[dataset.name].positive
    if label is None:
        if len(dataset.classes) != 2:
            return None
        counts = np.bincount(dataset.y)
        return int(counts[1] <= counts[0])
    if not dataset.classes:
        raise InputError(f"data.positive names a class, and {dataset.name} is a regression task.")
    return find_label_index(str(label), list(map(str, dataset.classes)), "data.positive")


def describe_scoring(
    dataset: Dataset, scoring: Scoring, options: TargetOptions, sweep_config: SweepConfig
) -> Iterator[str]:
    """Yield sentences on how `dataset` is scored under `scoring` and `options`."""
    if scoring.positive is not None:
        is_explicit = sweep_config.datasets[dataset.name].positive is not None
        origin = "from data.positive" if is_explicit else "the rarer one (data.positive sets it)"
        yield f"The positive class is {quote_value(dataset.classes[scoring.positive])}, {origin}."
    elif scoring.name in ("average_precision", "f1"):
        yield f"{scoring.metric.label} is the mean over the classes (data.positive names one)."
    if scoring.selects_threshold:
        objective = "cost" if get_threshold_objective(scoring) == "cost" else scoring.metric.label
        yield f"Classes are predicted at the threshold with the best validation {objective}."
    y = dataset.y
    if options.log_target:
        is_required = resolve_target_options(scoring, sweep_config).log_target
        reason = f"as {scoring.metric.label} requires" if is_required else "which lowered the loss"
        yield f"The models are fitted on log(1 + y), {reason}."
    elif not (dataset.classes or sweep_config.loss):
        are_counts = 0 <= y.min() <= 1 and not (y % 1).any()
        if are_counts and y.mean() > np.median(y):
            yield "The target looks like a count, which loss=poisson may fit better."


def _select_default_metric(dataset: Dataset, sweep_config: SweepConfig) -> str:
    if dataset.task == "regression":
        losses = sweep_config.loss
        return _METRIC_BY_LOSS.get(losses[0], "mse") if len(losses) == 1 else "mse"
    totals = np.bincount(dataset.y, dataset.weight)
    if totals.max() / totals.sum() <= _MAX_BALANCED_FRACTION:
        return "accuracy"
    return "log_loss" if _is_class_missing(dataset, None) else "roc_auc"


def _resolve_custom_metric(
    dataset: Dataset, sweep_config: SweepConfig, source: MetricSource, positive: int | None
) -> tuple[Scoring, bool]:
    """Return the scoring for a function or a scorer, and whether it scores predicted classes."""
    from harness.training.scorers import list_pickled_modules, uses_labels

    path, pickled = sweep_config.metric or "", sweep_config.metric_pickle or ""
    if source == "function" and dataset.weight is not None:  # **kwargs might ignore the weights
        parameters = inspect.signature(import_estimator(path)).parameters
        if "sample_weight" not in parameters:
            raise InputError(f"With data.weight, {path} must take an argument sample_weight.")
    by_index = Scoring(
        dataset.task,
        CUSTOM,
        positive,
        path=path,
        higher_is_better=sweep_config.metric_direction != "lower",
        source=source,
        pickled=pickled,
        modules=list_pickled_modules(pickled) if pickled else (),
    )
    # A scorer object may name a label, as in pos_label="yes". One that rejects the labels, as the
    # default pos_label=1 may, gets class indexes like a function.
    candidates, spec = [by_index], sweep_config.datasets[dataset.name]
    if dataset.classes and source in ("imported_scorer", "pickled_scorer"):
        by_label = structs.replace(by_index, labels=dataset.classes)
        prefers_indexes = spec.classes or spec.positive is not None
        candidates.insert(1 if prefers_indexes else 0, by_label)
    targets, class_count = WeightedTargets(dataset.y, dataset.weight), len(dataset.classes)
    sample, errors = targets.take(dataset.splits[0].test), []
    for scoring in candidates:
        try:
            compute_baseline_scores(scoring, sample, sample, class_count)
            if not class_count:
                return scoring, False
            return scoring, uses_labels(scoring, sample.y, np.eye(class_count)[sample.y])
        except Exception as error:  # the user's own code
            errors.append(f"{type(error).__name__}: {format_error_line(error)}")
    raise InputError(f"{path} fails on {dataset.name}: {errors[0]}")


def _check_loss(dataset: Dataset, sweep_config: SweepConfig) -> None:
    if sweep_config.loss and dataset.classes:
        raise InputError(
            f"loss is for numeric targets, and {dataset.name} has classes. Remove it, or set "
            "data.task=regression."
        )
    if "poisson" in sweep_config.loss and dataset.y.min() < 0:
        raise InputError(
            f"loss=poisson is for counts, and the target of {dataset.name} goes below 0."
        )


def _check_metric_is_defined(dataset: Dataset, scoring: Scoring) -> None:
    name, prefix = scoring.name, f"{scoring.metric.label} is undefined on {dataset.name}"
    if name == "lift" and scoring.positive is None:
        example = format_override("data.positive", str(dataset.classes[0]))
        raise InputError(
            f"metric=lift needs a positive class among {format_values(dataset.classes)}, as in "
            f"{example}."
        )
    required_class = None if name == "roc_auc" else scoring.positive
    if name in ("roc_auc", "average_precision", "lift") and _is_class_missing(
        dataset, required_class
    ):
        raise InputError(
            f"{prefix}: some folds lack a class. Use metric=log_loss, or fewer cv.folds."
        )
    if name == "r2" and any(np.ptp(y) == 0 for y in _list_held_out_targets(dataset)):
        raise InputError(
            f"{prefix}: the target is constant in some folds. Use metric=mse, or fewer cv.folds."
        )
    if name in ("rmsle", "poisson_deviance") and dataset.y.min() < 0:
        raise InputError(f"{prefix}: the target goes below 0. Use metric=mse or metric=mae.")


def _list_held_out_targets(dataset: Dataset) -> list[np.ndarray]:
    parts = (rows for split in dataset.splits for rows in (split.valid, split.test))
    return [dataset.y[rows] for rows in parts if len(rows)]


def _is_class_missing(dataset: Dataset, label: int | None) -> bool:
    """Return True if a held-out part of some split lacks `label` (any class if None)."""
    labels = range(len(dataset.classes)) if label is None else [label]
    return not all(np.isin(labels, y).all() for y in _list_held_out_targets(dataset))
