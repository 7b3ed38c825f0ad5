"""Custom metrics: the user's own function, or a scikit-learn scorer by name, path or object."""

import inspect
import io
import pickle
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer
from sklearn.utils import Tags

from harness.errors import InputError
from harness.training.metrics import Scoring


def serialize_scorer(scorer: Callable[..., float]) -> dict[str, str]:
    """Return the config values that stand for `scorer`, such as the result of `make_scorer`.

    Raises:
        InputError: If `scorer` is a metric function, or cannot be pickled.
    """
    import cloudpickle  # it also pickles the functions of a notebook

    name = getattr(scorer, "__name__", None) or repr(scorer).partition(" at 0x")[0]
    if not is_scorer(scorer):
        raise InputError(
            f"metric={name} is not a scorer. Pass sklearn.metrics.make_scorer({name}), with "
            "greater_is_better=False for a loss."
        )
    try:
        return {"metric": name, "metric_pickle": b64encode(cloudpickle.dumps(scorer)).decode()}
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"metric={name} cannot be sent to the workers: {error}.") from error


def is_scorer(function: Callable[..., Any]) -> bool:
    """Return whether `function` takes (estimator, X, y) rather than (y_true, y_score)."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name.casefold() for parameter in parameters][1:2] == ["x"]


def list_pickled_modules(pickled: str) -> tuple[str, ...]:
    """Return the modules that the base64 pickle `pickled` imports."""
    modules = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            modules.add(module)
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(b64decode(pickled))).load()
    return tuple(sorted(modules))


def uses_labels(scoring: Scoring, y: np.ndarray, probabilities: np.ndarray) -> bool:
    """Return whether the custom metric scores predicted classes rather than probabilities.

    A scorer shows that only when it is called, here on the classes `y` and their `probabilities`.
    """
    if scoring.source == "function":
        return _has_label_argument(_load_metric(scoring))
    y, estimator = _build_estimator(scoring, y, probabilities, probabilities.argmax(axis=1))
    _load_metric(scoring)(estimator, y[:, np.newaxis], y)
    return estimator.was_predict_called


def compute_custom_score(
    scoring: Scoring,
    y: np.ndarray,
    weight: np.ndarray | None,
    output: np.ndarray,
    classes: np.ndarray | None,
) -> float:
    """Call the custom metric of `scoring`.

    Args:
        scoring: Names the function or scorer.
        y: The true values or class indexes.
        weight: The row weights, if any.
        output: The predicted values, or probabilities by class.
        classes: The predicted class indexes; None for regression.
    """
    metric = _load_metric(scoring)
    y, estimator = _build_estimator(scoring, y, output, classes)
    options = {} if weight is None else {"sample_weight": weight.copy()}
    if scoring.source != "function":
        return float(metric(estimator, y[:, np.newaxis], y, **options))
    if classes is None or _has_label_argument(metric):
        return float(metric(y, estimator.predict(), **options))
    is_binary = scoring.positive is not None
    return float(
        metric(y, estimator.predict_proba()[:, 1 if is_binary else slice(None)], **options)
    )


class _PrecomputedEstimator(BaseEstimator):
    """Returns fixed predictions, since a scorer takes an estimator."""

    def __init__(
        self, prediction: np.ndarray, probabilities: np.ndarray | None, labels: np.ndarray | None
    ) -> None:
        self.prediction, self.probabilities, self.labels = prediction, probabilities, labels
        self.classes_ = labels
        self.was_predict_called = False

    def predict(self, X: object = None) -> np.ndarray:
        self.was_predict_called = True
        return self.prediction.copy()

    def predict_proba(self, X: object = None) -> np.ndarray:
        if self.probabilities is None:
            raise ValueError("a regression model has no probabilities")
        return self.probabilities.copy()

    def __sklearn_tags__(self) -> Tags:
        estimator_type = "regressor" if self.labels is None else "classifier"
        return replace(super().__sklearn_tags__(), estimator_type=estimator_type)


def _build_estimator(
    scoring: Scoring, y: np.ndarray, output: np.ndarray, classes: np.ndarray | None
) -> tuple[np.ndarray, _PrecomputedEstimator]:
    """Return a copy of `y` and the predictions, both in the labels that the metric expects."""
    if classes is None:
        return y.copy(), _PrecomputedEstimator(output, None, None)
    if scoring.labels:
        labels = np.array(scoring.labels)
        order = np.argsort(labels)
        return labels[y], _PrecomputedEstimator(labels[classes], output[:, order], labels[order])
    if (positive := scoring.positive) is not None:
        y, classes = (y == positive).astype(int), (classes == positive).astype(int)
        output = np.column_stack([1 - output[:, positive], output[:, positive]])
    return y.copy(), _PrecomputedEstimator(classes, output, np.arange(output.shape[1]))


@cache
def _load_metric(scoring: Scoring) -> Callable[..., Any]:
    if scoring.source == "pickled_scorer":
        return pickle.loads(b64decode(scoring.pickled))
    if scoring.source == "named_scorer":
        return get_scorer(scoring.path)
    return resolve_name(scoring.path)


def _has_label_argument(function: Callable[..., Any]) -> bool:
    """Follow scikit-learn's convention: a second argument called y_pred or y2 takes classes."""
    return list(inspect.signature(function).parameters)[1:2] in (["y_pred"], ["y2"])
