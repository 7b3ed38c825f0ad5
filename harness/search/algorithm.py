"""One algorithm of a sweep: its hyperparameter grid or search space, and their estimators."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import msgspec

from harness.config.schema import AlgorithmSpec, SweepConfig
from harness.errors import InputError, build_unknown_name_error
from harness.fingerprint import find_distribution
from harness.models.adapters.base import Adapter, EstimatorContext
from harness.models.adapters.registry import create_adapter
from harness.models.estimator_spec import EstimatorSpec, Params, nest_params
from harness.records import (
    LEARNING_RATE,
    LOSS,
    N_ESTIMATORS,
    SHARED_AXES,
    HyperparameterConfig,
    TaskType,
)
from harness.search.space import Axes, ParamParser, SearchSpace
from harness.storage.manifest import AlgorithmRecord

_LOSS_PARAMS = {LOSS, "objective", "loss_function"}
_PER_COLUMN_PARAMS = {
    "monotone_constraints",
    "monotonic_cst",
    "feature_weights",
    "feature_contri",
    "max_bin_by_feature",
    "cegb_penalty_feature_lazy",
    "cegb_penalty_feature_coupled",
    "first_feature_use_penalties",
    "per_object_feature_penalties",
}
_CONSTRAINT_PARAMS = {
    "monotone_constraints",
    "monotonic_cst",
    "interaction_constraints",
    "interaction_cst",
    "ignored_features",
}


@dataclass(frozen=True, eq=False)
class Algorithm:
    """An entry of `algorithms` in the config, with its adapter.

    Attributes:
        name: The entry's key.
        adapter: Its adapter.
        sweep_config: The sweep that it belongs to.
        own_params: The entry's `params`, by the library's canonical names.
        own_axes: The entry's `grid`, which overrides the sweep's axes.
    """

    name: str
    adapter: Adapter
    sweep_config: SweepConfig
    own_params: Params
    own_axes: Axes

    @classmethod
    def from_config(cls, name: str, sweep_config: SweepConfig) -> Algorithm:
        """Create the algorithm `name` of `sweep_config`, or raise InputError if it is invalid."""
        spec = sweep_config.algorithms[name]
        adapter = create_adapter(name, spec)
        parser = ParamParser(name, adapter, sweep_config.seed)
        params, axes = parser.parse_params(spec.params), parser.parse_grid(spec.grid)
        return cls(name, adapter, sweep_config, params, axes)

    @property
    def spec(self) -> AlgorithmSpec:
        """The config entry."""
        return self.sweep_config.algorithms[self.name]

    @cached_property
    def grid(self) -> list[HyperparameterConfig]:
        """Every combination of the axes' values. In tuning, only the library's defaults."""
        if self.sweep_config.search.kind != "grid":
            defaults = {LOSS: self.losses[0]} if self.losses else {}
            return [HyperparameterConfig.from_values(self.name, defaults)]
        axes = {axis: values for axis, values in self.own_axes.items() if axis != N_ESTIMATORS}
        if self.losses:
            axes[LOSS] = self.losses
        return [
            HyperparameterConfig.from_values(self.name, shared_values | own_values)
            for own_values in _iter_combinations(axes)
            for shared_values in _iter_combinations(self._select_shared_axes(own_values))
        ]

    @cached_property
    def space(self) -> SearchSpace:
        """The search space, without the hyperparameters that `params` fixes."""
        axis_params = self.adapter.schema.axis_params
        fixed_axes = {axis for axis, param in axis_params.items() if param in self.own_params}
        parser = ParamParser(self.name, self.adapter, self.sweep_config.seed)
        space = parser.parse_space(self.spec.space).exclude({*self.own_params, *fixed_axes})
        if self.losses and self.spec.space:
            space.choices[LOSS] = list(self.losses)
        return space

    @cached_property
    def losses(self) -> tuple[str, ...]:
        """The values of the sweep's `loss` that the library supports."""
        conflicts = _LOSS_PARAMS & {*self.own_params, *self.own_axes, *self.spec.space}
        if self.sweep_config.loss and conflicts:
            raise InputError(
                f"loss conflicts with the parameter {min(conflicts)} of algorithms.{self.name}. "
                "Keep one."
            )
        supported = self.adapter.get_loss_params(self.sweep_config.quantile)
        return tuple(loss for loss in dict.fromkeys(self.sweep_config.loss) if loss in supported)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The tree counts to score; empty if early stopping selects one for each fit."""
        if not self.adapter.schema.size_param:
            return (1,)
        sizes = self.own_axes.get(N_ESTIMATORS, self.sweep_config.n_estimators)
        return tuple(size for size in sizes if isinstance(size, int))

    def constrains(self, feature: str) -> bool:
        """Return whether a parameter forbids generating columns from `feature`.

        A generated column would bypass a constraint on its source. It would also invalidate a
        parameter that has a value for each column by index, which therefore constrains them all.
        """
        choices = [*self.own_axes.items(), *self.space.choices.items()]
        params = [*self.own_params.items(), *((k, v) for k, values in choices for v in values)]
        return any(_constrains(key, value, feature) for key, value in params)

    def check_param_names(self, task: TaskType) -> None:
        """Raise InputError for a key of `params`, `grid` or `space` that is unknown for `task`."""
        schema = self.adapter.schema
        shared_axes = set(schema.axis_params)
        if schema.size_param:
            shared_axes.add(N_ESTIMATORS)
        if self.losses:
            shared_axes.add(LOSS)
        # Tuning leaves this out of a space unless there are three or more classes.
        skipped = shared_axes | {"multi_strategy"} if task == "regression" else shared_axes
        sections = {
            "params": self.own_params.keys(),
            "grid": self.own_axes.keys() - shared_axes,
            "space": (self.space.ranges | self.space.choices).keys() - skipped,
        }
        if not any(sections.values()):  # avoids importing the library
            return
        accepted = self.adapter.get_param_names(task)
        for section, keys in sections.items():
            prefix = f"algorithms.{self.name}.{section}."
            for key in keys:
                if key not in accepted and "__" not in key:  # `nest_params` checks nested keys
                    choices = [prefix + name for name in accepted]
                    raise build_unknown_name_error(f"key for {task}:", prefix + key, choices)

    def build_estimator_spec(
        self, task: TaskType, hyperparameters: HyperparameterConfig, class_count: int = 0
    ) -> EstimatorSpec:
        """Build the estimator for one point of the grid or of the search space.

        Args:
            task: The dataset's task.
            hyperparameters: The point.
            class_count: The dataset's number of classes.

        Returns:
            An estimator whose parameters still use feature names and the target's own units.
        """
        config, schema = self.sweep_config, self.adapter.schema
        values = {
            schema.axis_params.get(axis, axis): value
            for axis, value in hyperparameters.values.items()
        }
        if self.losses and (loss := values.pop(LOSS, None)):
            loss_params = self.adapter.get_loss_params(config.quantile)[loss]
            values = {k: v for k, v in loss_params.items() if k not in self.own_params} | values
        params = self.own_params | values
        if self._has_unlimited_depth:
            params = schema.unlimited_depth | params
        context = EstimatorContext(
            task, class_count, config.seed, config.threads, is_matched=config.profile == "matched"
        )
        params = self.adapter.build_params(params, context)
        # The searched values come first, for the printed code.
        params = {name: params[name] for name in values if name in params} | params
        return EstimatorSpec(self.adapter.estimators[task], nest_params(params), schema.size_param)

    def to_record(self) -> AlgorithmRecord:
        """Describe this algorithm for the manifest."""
        axes: dict[str, list[Any]] = {}
        for hyperparameters in self.grid:
            for axis, value in hyperparameters.values.items():
                if value not in axes.setdefault(axis, []):
                    axes[axis].append(value)
        if self.adapter.schema.size_param:
            axes[N_ESTIMATORS] = list(self.sizes) or ["auto"]
        applied = {*axes, *self.space.ranges, *self.space.choices}
        package = next(iter(self.adapter.estimators.values())).partition(".")[0]
        return AlgorithmRecord(
            library=find_distribution(package),
            family=self.adapter.family,
            calibrated=True,  # the pipeline calibrates the scores that need it
            axes=axes,
            space=msgspec.to_builtins(self.space.ranges) | self.space.choices,
            not_applied=tuple(axis for axis in (*SHARED_AXES, N_ESTIMATORS) if axis not in applied),
            notes=tuple(self._list_notes()),
        )

    @cached_property
    def _has_unlimited_depth(self) -> bool:
        """Whether the grid requests more leaves than a tree of the sweep's `max_depth` can have."""
        schema = self.adapter.schema
        leaves = self.own_axes.get(schema.leaves_param, ())
        max_leaves = max((count for count in leaves if isinstance(count, int)), default=0)
        return (
            self.sweep_config.profile == "matched"
            and "max_depth" in schema.axis_params
            and "max_depth" not in self.own_axes
            and schema.axis_params["max_depth"] not in self.own_params
            and max_leaves > 2 ** max(self.sweep_config.max_depth)
        )

    def _select_shared_axes(self, own_values: Params) -> Axes:
        """`params` fixes an axis, and `profile=defaults` fixes all but the learning rate."""
        return {
            axis: getattr(self.sweep_config, axis)
            for axis, param in self.adapter.schema.axis_params.items()
            if axis not in own_values
            and param not in self.own_params
            and self.adapter.supports_axis(axis, self.own_params | own_values)
            and (self.sweep_config.profile == "matched" or axis == LEARNING_RATE)
            and not (axis == "max_depth" and self._has_unlimited_depth)
        }

    def _list_notes(self) -> list[str]:
        """List how this algorithm's grid differs from those of the other libraries."""
        if self.sweep_config.search.kind != "grid":
            return []
        notes = list(self.spec.notes)
        if self.spec.adapter is None:
            notes.append(
                "Custom estimator: only the grid's values are matched; the target is not scaled."
            )
        if self.spec.staged:
            notes.append("A cell's training time is interpolated from that of the longest fit.")
        if self._has_unlimited_depth:
            leaves_param = self.adapter.schema.leaves_param
            notes.append(f"Its trees are limited by {leaves_param}, and not by max_depth.")
        return notes


def _constrains(key: str, value: Any, feature: str) -> bool:
    """Return whether the parameter `key`, or one in its nested estimators, constrains `feature`."""
    name = key.rpartition("__")[2]
    if name in _PER_COLUMN_PARAMS and isinstance(value, list | str):
        return True
    if isinstance(value, dict) and name in _CONSTRAINT_PARAMS:
        return bool(value.get(feature))
    if isinstance(value, dict):
        return any(_constrains(nested_key, item, feature) for nested_key, item in value.items())
    if isinstance(value, list):
        return any(_constrains(key, item, feature) for item in value)
    return name in _CONSTRAINT_PARAMS and value == feature


def _iter_combinations(axes: Axes) -> Iterator[Params]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
