"""Parse an algorithm's `params`, `grid` and `space` config sections."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite, log
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from harness.config.conversion import convert_config
from harness.config.schema import LearningRates, TreeCounts, sort_axis_values
from harness.errors import InputError
from harness.models.adapters.base import Adapter
from harness.models.estimator_spec import (
    Params,
    import_estimator,
    list_constructor_parameters,
    map_estimators,
)
from harness.records import LEARNING_RATE, N_ESTIMATORS

# What a hyperparameter controls. The initial trials are defined by role, to suit any library.
Role = Literal["rate", "leaves", "depth", "leaf_rows", "l2", "row_share", "column_share", "bins"]
Axes = dict[str, tuple[Any, ...]]

_CATEGORY_PARAMS = ("categorical_features", "categorical_feature", "cat_features", "feature_types")
_CLASS_WEIGHT_PARAMS = ("class_weight", "class_weights")


class ParameterRange(Struct, frozen=True, forbid_unknown_fields=True):
    """The range of a numeric hyperparameter.

    Attributes:
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        log: Whether to sample on a logarithmic scale.
        steps: The number of evenly spaced values to which it is restricted, if any.
        role: What the hyperparameter controls.
        default: The library's default, if it is a constant.
        categorical: Whether it affects only categorical features.
    """

    low: int | float
    high: int | float
    log: bool = False
    role: Role | None = None
    default: int | float | None = None
    categorical: bool = False
    steps: Annotated[int, Meta(ge=2)] | None = None

    @property
    def is_whole(self) -> bool:
        """Whether the values are integers, which they are if both bounds are."""
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def middle(self) -> float:
        """The rounded midpoint on the range's scale."""
        midpoint = (self.low * self.high) ** 0.5 if self.log else (self.low + self.high) / 2
        return self.round_to_range(midpoint)

    def round_to_range(self, value: float) -> int | float:
        """Round `value` to a step, and to an integer or three digits, and clip it to the range."""
        if self.steps:
            steps = (np.geomspace if self.log else np.linspace)(self.low, self.high, self.steps)
            midpoints = (
                np.sqrt(steps[1:] * steps[:-1]) if self.log else (steps[1:] + steps[:-1]) / 2
            )
            value = float(steps[np.searchsorted(midpoints, value)])
        value = round(value) if self.is_whole else float(f"{value:.3g}")
        value = min(max(value, self.low), self.high)
        return value if self.is_whole else float(value)

    def normalize(self, value: float) -> float:
        """Map `value` to [0, 1] on the range's scale."""
        to_scale = log if self.log else float
        low, high = to_scale(self.low), to_scale(self.high)
        return (to_scale(self.round_to_range(value)) - low) / (high - low or 1)


@dataclass(frozen=True)
class SearchSpace:
    """The hyperparameters to tune, by their names in a `HyperparameterConfig`.

    Attributes:
        ranges: The numeric ones.
        choices: Those with a list of values. A fixed value is a list of one.
    """

    ranges: dict[str, ParameterRange]
    choices: dict[str, list[Any]]

    @property
    def scheduled_rate(self) -> ParameterRange | None:
        """The learning rate's range, if the search lowers it on a schedule and does not sample."""
        rate = self.ranges.get(LEARNING_RATE)
        return rate if rate and rate.role == "rate" else None

    @property
    def categorical_params(self) -> set[str]:
        """The hyperparameters that have no effect on a dataset without categorical features."""
        return {name for name, bounds in self.ranges.items() if bounds.categorical}

    def exclude(self, names: set[str]) -> SearchSpace:
        """Return this space without the hyperparameters in `names`."""
        return SearchSpace(
            {name: values for name, values in self.ranges.items() if name not in names},
            {name: values for name, values in self.choices.items() if name not in names},
        )


@dataclass(frozen=True)
class ParamParser:
    """Validates the sections of one algorithm's config entry, and resolves parameter aliases.

    Its methods raise InputError for an invalid section.

    Attributes:
        name: The algorithm's name.
        adapter: Its adapter.
        seed: The `random_state` of nested estimators.
    """

    name: str
    adapter: Adapter
    seed: int

    def parse_params(self, section: Params) -> Params:
        """Return the values of `section` by canonical name, with nested estimators seeded."""
        return {
            self._get_canonical_name(key): self._parse_value("params", key, value)
            for key, value in section.items()
        }

    def parse_grid(self, section: Params) -> Axes:
        """Return the distinct values of each axis in `section`, by shared or canonical name."""
        axes: Axes = {}
        for key, entry in _flatten_grid(section):
            config_key, axis = self._format_key("grid", key), self._get_axis_name(key)
            if axis in axes:
                raise InputError(
                    f"algorithms.{self.name}.grid has {axis} under two names. Keep one."
                )
            if axis in (LEARNING_RATE, N_ESTIMATORS) and axis in self._shared_axes.values():
                annotation: Any = LearningRates if axis == LEARNING_RATE else TreeCounts
                converted = convert_config(entry, annotation, config_key)
                axes[axis] = sort_axis_values(converted, config_key)
                continue
            values = self._parse_values("grid", key, entry)
            if not values:
                raise InputError(f"{config_key} must not be empty.")
            axes[axis] = tuple({repr(value): value for value in values}.values())
        return axes

    def parse_space(self, section: Params) -> SearchSpace:
        """Return the search space that `section` defines."""
        space = SearchSpace({}, {})
        for key, entry in section.items():
            config_key, axis = self._format_key("space", key), self._get_axis_name(key)
            if self._get_canonical_name(key) == self.adapter.schema.size_param:
                raise InputError(
                    "Early stopping selects each trial's number of trees. "
                    f"Remove {config_key}, or set max_trees."
                )
            # An override follows the YAML file's key, and may be an alias of it.
            space = space.exclude({axis})
            if isinstance(entry, dict):
                space.ranges[axis] = _parse_range(entry, config_key)
            elif values := self._parse_values("space", key, entry):
                space.choices[axis] = values
        return space

    @cached_property
    def _canonical_names(self) -> dict[str, str]:
        """Computed only if a section has a key, since it imports the library."""
        return {
            name: canonical
            for task in self.adapter.estimators
            for name, canonical in self.adapter.get_param_names(task).items()
        }

    @cached_property
    def _shared_axes(self) -> dict[str, str]:
        """The shared axis of each library parameter that has one."""
        schema = self.adapter.schema
        axes = {param: axis for axis, param in schema.axis_params.items()}
        return axes | {schema.size_param: N_ESTIMATORS} if schema.size_param else axes

    def _get_canonical_name(self, key: str) -> str:
        return self._canonical_names.get(key, key)

    def _get_axis_name(self, key: str) -> str:
        canonical = self._get_canonical_name(key)
        return self._shared_axes.get(canonical, canonical)

    def _format_key(self, section: str, key: str) -> str:
        return f"algorithms.{self.name}.{section}.{key}"

    def _parse_values(self, section: str, key: str, entry: Any) -> list[Any]:
        values = entry if isinstance(entry, list | tuple) else [entry]
        return [self._parse_value(section, key, value) for value in values]

    def _parse_value(self, section: str, key: str, value: Any) -> Any:
        config_key, canonical = self._format_key(section, key), self._get_canonical_name(key)
        axis = self._shared_axes.get(canonical)
        if section == "params" and axis in (LEARNING_RATE, N_ESTIMATORS):
            raise InputError(f"{config_key} is a grid axis: set {axis}=... instead.")
        if canonical in _CATEGORY_PARAMS:
            raise InputError(
                f"{config_key} is inferred from the data: set data.categories=[...] instead."
            )
        if key in _CLASS_WEIGHT_PARAMS and isinstance(value, dict):
            # Hydra parses a label such as 1 or true as a number or a boolean.
            value = {str(label): weight for label, weight in value.items()}
        _check_serializable(value, config_key)
        return map_estimators(value, self._seed_estimator)

    def _seed_estimator(self, path: str, params: Params) -> Params:
        if "random_state" in list_constructor_parameters(import_estimator(path)):
            params = {"random_state": self.seed} | params
        return {"estimator": path.replace(":", "."), "params": params}


def _flatten_grid(grid: Params, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`estimator.max_depth` and `estimator.params.max_depth` both give `estimator__max_depth`."""
    for key, value in grid.items():
        if isinstance(value, dict):
            yield from _flatten_grid(value, prefix if key == "params" else f"{prefix}{key}__")
        else:
            yield prefix + key, value


def _parse_range(entry: Params, config_key: str) -> ParameterRange:
    bounds = convert_config(entry, ParameterRange, config_key)
    if not bounds.low <= bounds.high < inf:
        raise InputError(
            f"{config_key} needs a finite high that is at least its low; "
            f"got low={bounds.low}, high={bounds.high}."
        )
    if bounds.log and bounds.low <= 0:
        raise InputError(
            f"{config_key} is on a log scale, so it needs a low above 0, or log:false; "
            f"got low={bounds.low}."
        )
    return bounds


def _check_serializable(value: Any, config_key: str) -> None:
    """Reject what the JSON manifest cannot store, since the sweep could not be reproduced."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise InputError(f"The keys of {config_key} must be text, not {key!r}.")
            _check_serializable(item, f"{config_key}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            _check_serializable(item, config_key)
    elif not (isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)):
        raise InputError(
            f"{config_key} must hold finite numbers, text, lists, or "
            f"{{estimator: PATH, params: ...}}, not {value!r}."
        )
