"""An estimator as plain data, which can be hashed, sent to a worker and printed as Python."""

import copy
import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from msgspec import Struct

from harness.errors import InputError

Params = dict[str, Any]


class EstimatorSpec(Struct, frozen=True):
    """The class and the constructor arguments of an estimator.

    Attributes:
        estimator: The import path of the class.
        params: Its arguments, without the size. At any depth, a value
            `{"estimator": PATH, "params": {...}}` is a nested estimator.
        size_param: The argument that takes the number of rounds; empty if there is none.
    """

    estimator: str
    params: Params
    size_param: str

    def build(self, size: int) -> Any:
        """Construct the unfitted estimator with `size` rounds."""
        size_params = {self.size_param: size} if self.size_param else {}
        root = {"estimator": self.estimator, "params": self.params | size_params}
        return map_estimators(root, lambda path, params: resolve_name(path)(**params))

    def list_estimators(self) -> list[tuple[str, Params]]:
        """List the import path and the parameters of this estimator and of each nested one."""
        estimators = [(self.estimator, self.params)]
        map_estimators(list(self.params.values()), lambda *nested: estimators.append(nested))
        return estimators

    def list_import_paths(self) -> tuple[str, ...]:
        """List the distinct import paths of `list_estimators`, sorted."""
        return tuple(sorted({path for path, _ in self.list_estimators()}))


def map_estimators(value: Any, function: Callable[[str, Params], Any]) -> Any:
    """Return `value` with each estimator replaced by `function(path, params)`, innermost first."""
    if isinstance(value, list | tuple):
        return [map_estimators(item, function) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("estimator"), str) and value.keys() <= {"estimator", "params"}:
        params = value.get("params") or {}
        mapped = {name: map_estimators(item, function) for name, item in params.items()}
        return function(value["estimator"], mapped)
    return {key: map_estimators(item, function) for key, item in value.items()}


def nest_params(params: Params) -> Params:
    """Move each `a__b` of `params` into the estimator `a`, as scikit-learn's `set_params` does.

    Raises:
        InputError: If `params` has no nested estimator or pipeline step called `a`.
    """
    result = copy.deepcopy({key: value for key, value in params.items() if "__" not in key})
    for key, value in params.items():
        if "__" in key:
            name, _, nested_key = key.partition("__")
            nested = _find_nested_estimator(result, name, key)
            nested["params"] = nest_params(nested["params"] | {nested_key: value})
    return result


def _find_nested_estimator(params: Params, name: str, key: str) -> Params:
    """Find the parameter or the pipeline step called `name`."""
    items = [item for value in params.values() if isinstance(value, list) for item in value]
    steps = {str(item[0]): item[1] for item in items if isinstance(item, list) and len(item) > 1}
    nested = (steps | params).get(name)
    if not (isinstance(nested, dict) and nested.keys() == {"estimator", "params"}):
        raise InputError(f"{key} needs an estimator called {name!r} among the params.")
    return nested


def import_estimator(path: str) -> Any:
    """Import the class at `path`.

    Raises:
        InputError: If the import fails, or would fail in a worker process.
    """
    if path.startswith("__main__"):
        raise InputError(f"Workers cannot import {path}. Move it to a module of its own.")
    try:
        return resolve_name(path)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"Cannot import {path} ({error!r}).") from error


def list_constructor_parameters(estimator_class: Any) -> list[str]:
    """List the names of the arguments that `estimator_class` takes."""
    parameters = inspect.signature(estimator_class).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return list(estimator_class().get_params(deep=False))
    return list(parameters)
