"""Discover the adapters in this package, and look one up by its name or its library."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

from msgspec import structs

from harness.config.schema import AlgorithmSpec
from harness.errors import InputError, build_missing_extra_error, build_unknown_name_error
from harness.models import adapters
from harness.models.adapters.base import Adapter
from harness.models.adapters.custom import CustomEstimator
from harness.models.column_params import ColumnLayout, Translator
from harness.models.estimator_spec import EstimatorSpec, Params, map_estimators

_CUSTOM_ESTIMATOR_KEYS = ("classifier", "regressor", "axes", "native_missing", "staged")


def _discover_adapters() -> dict[str, type[Adapter]]:
    discovered = {}
    for module in pkgutil.iter_modules(adapters.__path__, f"{adapters.__name__}."):
        if module.name == __name__:
            continue
        for value in vars(import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, Adapter) and value.name:
                discovered[value.name] = value
    return discovered


ADAPTERS = _discover_adapters()


def create_adapter(name: str, spec: AlgorithmSpec) -> Adapter:
    """Create the adapter for `spec`, the config entry `algorithms.{name}`.

    Raises:
        InputError: If the entry is invalid, or its library is not installed.
    """
    if spec.adapter is None:
        return CustomEstimator(name, spec)
    for key in _CUSTOM_ESTIMATOR_KEYS:
        if getattr(spec, key):
            raise InputError(
                f"algorithms.{name}.{key} cannot be combined with adapter={spec.adapter}. "
                "Remove one of them."
            )
    if spec.adapter not in ADAPTERS:
        raise build_unknown_name_error("adapter", spec.adapter, ADAPTERS)
    adapter_class = ADAPTERS[spec.adapter]
    if find_spec(package := _get_package(adapter_class)) is None:
        raise build_missing_extra_error(package, getattr(adapter_class, "install_note", ""))
    return adapter_class()


def has_column_references(estimator_spec: EstimatorSpec) -> bool:
    """Return whether `estimator_spec` has a parameter that may name features or class labels."""
    return any(
        params.keys() & _get_column_params(path)
        for path, params in estimator_spec.list_estimators()
    )


def resolve_column_names(estimator_spec: EstimatorSpec, layout: ColumnLayout) -> EstimatorSpec:
    """Return `estimator_spec` with feature names and labels replaced by their indexes in `layout`.

    Raises:
        InputError: If a parameter has an unknown name or an invalid value.
    """

    def translate_estimator(path: str, params: Params) -> Params:
        translated = {
            name: translate(name, params, layout)
            for name, translate in _get_column_params(path).items()
            if name in params
        }
        return {"estimator": path, "params": params | translated}

    root = {"estimator": estimator_spec.estimator, "params": estimator_spec.params}
    params = map_estimators(root, translate_estimator)["params"]
    return structs.replace(estimator_spec, params=params)


def _get_column_params(import_path: str) -> Mapping[str, Translator]:
    """Look up translators by package, so that nested and custom estimators get them too."""
    return {
        name: translate
        for adapter_class in ADAPTERS.values()
        if _get_package(adapter_class) == import_path.partition(".")[0]
        for name, translate in adapter_class.schema.column_params.items()
    }


def _get_package(adapter_class: type[Adapter]) -> str:
    return next(iter(adapter_class.estimators.values())).partition(".")[0]
