"""Convert a fitted estimator to and from a versioned state of builtins and NumPy arrays.

The state's keys are a file format. They do not follow renames in the code, and a change of their
meaning needs a new `FORMAT_VERSION` and a reader for the earlier ones.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from algorithms.adaboost import AdaBoostClassifier, AdaBoostRegressor
from algorithms.engine.tree import NODE_DTYPE, Forest
from algorithms.gradient_boosting import GradientBoostingClassifier, GradientBoostingRegressor

FORMAT_VERSION = 1

_ESTIMATORS: dict[str, Any] = {
    "AdaBoostClassifier": AdaBoostClassifier,
    "AdaBoostRegressor": AdaBoostRegressor,
    "GradientBoostingClassifier": GradientBoostingClassifier,
    "GradientBoostingRegressor": GradientBoostingRegressor,
}
# Each maps a key of the state to the estimator's attribute.
_SCALAR_ATTRIBUTES = {
    "feature_count": "n_features_in_",
    "round_count": "n_estimators_",
    "has_log_link": "_has_log_link",
    "log_odds_scale": "_log_odds_scale",
    "averages_votes": "_averages_votes",
}
_ARRAY_ATTRIBUTES = {
    "baseline": "_baseline",
    "classes": "classes_",
    "feature_names": "feature_names_in_",
    "estimator_errors": "estimator_errors_",
    "estimator_weights": "estimator_weights_",
    "validation_losses": "validation_losses_",
}
_NODE_FIELDS = (
    "threshold",
    "column",
    "left_child",
    "gain",
    "bitset_index",
    "cover",
    "depth",
    "missing_goes_right",
)
_FOREST_FIELDS = ("bitsets", "values", "node_offsets", "bitset_offsets")


def export_state(estimator: Any) -> dict[str, Any]:
    """Export a fitted estimator as plain data.

    A custom `loss` object and a `RandomState` are stored as None: prediction needs neither.

    Args:
        estimator: A fitted instance of one of this package's four estimators.

    Returns:
        Nested dicts with string keys, lists, None, bool, int, float, str, and NumPy arrays whose
        dtype is neither object nor structured. It shares no memory with `estimator`.

    Raises:
        NotFittedError: If `estimator` is not fitted.
        TypeError: If `estimator` is of another class, or a category is an arbitrary object.
    """
    name = type(estimator).__name__
    if _ESTIMATORS.get(name) is not type(estimator):
        raise TypeError(
            f"estimator must be one of {', '.join(_ESTIMATORS)} from the algorithms package; "
            f"got {type(estimator)}."
        )
    forest = estimator._forest
    state = {
        "format_version": FORMAT_VERSION,
        "estimator": name,
        "params": _export_params(estimator.get_params(deep=False)),
        "categories": [
            {"column": column, "index": _export_categories(categories)}
            for column, categories in estimator._categories.items()
        ],
        "nodes": {field: forest.nodes[field].copy() for field in _NODE_FIELDS},
    }
    for field in _FOREST_FIELDS:
        state[field] = np.array(getattr(forest, field))
    for key, attribute in _SCALAR_ATTRIBUTES.items():
        state[key] = _to_builtin(getattr(estimator, attribute))
    for key, attribute in _ARRAY_ATTRIBUTES.items():
        if hasattr(estimator, attribute):
            array = getattr(estimator, attribute)
            state[key] = _to_builtin(array) if array.dtype == np.object_ else np.array(array)
    return state


def import_state(state: dict[str, Any]) -> Any:
    """Restore an estimator from the result of `export_state`, of this or an earlier release.

    Args:
        state: The exported state. It is copied, not modified.

    Returns:
        A fitted estimator whose predictions equal those of the exported one.

    Raises:
        ValueError: If `state` has an unsupported `format_version`.
    """
    version = state.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"state has format_version={version!r}; this release reads version {FORMAT_VERSION}. "
            "Upgrade boosting-harness if a later release exported it."
        )
    estimator = _ESTIMATORS[state["estimator"]](**_import_params(state["params"]))
    for key, attribute in _SCALAR_ATTRIBUTES.items():
        setattr(estimator, attribute, state[key])
    for key, attribute in _ARRAY_ATTRIBUTES.items():
        if key in state:
            dtype = object if isinstance(state[key], list) else None
            setattr(estimator, attribute, np.array(state[key], dtype))
    estimator._categories = {
        entry["column"]: _import_categories(entry["index"]) for entry in state["categories"]
    }
    nodes = np.zeros(len(state["values"]), NODE_DTYPE)
    fields = {"cover": 1.0} | state["nodes"]  # prediction does not need the cover
    for field in _NODE_FIELDS:
        nodes[field] = fields[field]
    arrays = {field: np.array(state[field], order="C") for field in _FOREST_FIELDS}
    estimator._set_forest(Forest(nodes, **arrays))
    return estimator


def _to_builtin(value: Any) -> Any:
    """Convert `value` to a builtin scalar or to nested lists of them."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_to_builtin(item) for item in value]
    raise TypeError(
        f"Cannot export {value!r} of type {type(value).__name__}. Use numbers or strings as "
        "categories and class labels."
    )


def _export_params(params: dict[str, Any]) -> dict[str, Any]:
    exported: dict[str, Any] = {}
    for name, value in params.items():
        is_custom_loss = name == "loss" and not isinstance(value, str)
        if is_custom_loss or isinstance(value, np.random.RandomState):
            exported[name] = None
        elif isinstance(value, dict):  # the keys of class_weight need not be strings
            exported[name] = {"items": _to_builtin(value.items())}
        else:
            exported[name] = _to_builtin(value)
    return exported


def _import_params(params: dict[str, Any]) -> dict[str, Any]:
    return {
        name: dict(value["items"]) if isinstance(value, dict) else _to_builtin(value)
        for name, value in params.items()
    }


def _export_categories(categories: pd.Index | None) -> dict[str, Any] | None:
    if categories is None:
        return None
    if isinstance(categories, pd.IntervalIndex):
        left, right = _export_categories(categories.left), _export_categories(categories.right)
        return {"left": left, "right": right, "closed": categories.closed}
    is_temporal = categories.dtype.kind in "mM" or isinstance(categories, pd.PeriodIndex)
    values = categories.astype(str) if is_temporal else categories
    return {"values": _to_builtin(values), "dtype": str(categories.dtype)}


def _import_categories(exported: dict[str, Any] | None) -> pd.Index | None:
    if exported is None:
        return None
    if "closed" in exported:
        left, right = _import_categories(exported["left"]), _import_categories(exported["right"])
        return pd.IntervalIndex.from_arrays(left, right, exported["closed"])
    values = [tuple(value) if isinstance(value, list) else value for value in exported["values"]]
    return pd.Index(values, dtype=exported["dtype"], tupleize_cols=False)
