"""Translate the column names and class labels in a parameter to the indexes that a library takes.

Each adapter lists its parameters of this kind in `ParamSchema.column_params`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError, build_unknown_name_error
from harness.models.estimator_spec import Params


@dataclass(frozen=True)
class ColumnLayout:
    """The location of each feature in the encoded matrix.

    Attributes:
        indexes: The encoded columns of each feature. One-hot encoding and missing indicators
            give a feature several.
        categories: The names of the categorical features.
        native_categorical: The encoded columns that the library treats as categorical.
        labels: The dataset's class labels.
        present_labels: The labels in the training rows, which the library sees as 0, 1, ...
    """

    indexes: Mapping[str, Sequence[int]]
    categories: Collection[str]
    native_categorical: Collection[int]
    labels: Sequence[str] = ()
    present_labels: Sequence[str] = ()

    @property
    def column_count(self) -> int:
        """The number of encoded columns."""
        return sum(map(len, self.indexes.values()))

    def get_indexes(self, name: str, param: str) -> Sequence[int]:
        """Return the encoded columns of the feature `name`, or raise InputError naming `param`."""
        if name not in self.indexes:
            raise build_unknown_name_error(f"feature in {param}:", name, self.indexes)
        return self.indexes[name]


# Maps a parameter's name, all of the estimator's parameters and the layout to the library's value.
Translator = Callable[[str, Params, ColumnLayout], Any]


def translate_column_values(
    param: str, params: Params, layout: ColumnLayout, default: float
) -> Any:
    """Translate `{name: number}` to a number for each column, with `default` for the others."""
    values = _get_values_by_name(params[param], param, layout)
    if not values:
        return params[param]
    return [values.get(name, default) for name, indexes in layout.indexes.items() for _ in indexes]


def translate_monotonic_constraints(param: str, params: Params, layout: ColumnLayout) -> Any:
    """Translate `{name: ±1}` to a direction for each column. A missing indicator gets 0."""
    constraints = _get_values_by_name(params[param], param, layout)
    if not constraints:
        return params[param]
    directions = [0] * layout.column_count
    for name, direction in constraints.items():
        if direction not in (-1, 0, 1):
            raise InputError(f"{param} takes 1, -1 or 0 for {name!r}; got {direction!r}.")
        if direction and name in layout.categories:
            raise InputError(
                f"{param} names the categorical feature {name!r}, which has no order. Remove it."
            )
        directions[layout.indexes[name][0]] = int(direction)
    return directions


def translate_column_lists(param: str, params: Params, layout: ColumnLayout) -> Any:
    """Translate a list of feature names, or a list of such lists, to column indexes."""

    def translate_items(items: list[Any]) -> list[Any]:
        translated: list[Any] = []
        for item in items:
            if isinstance(item, str):
                translated += layout.get_indexes(item, param)
            else:
                translated.append(translate_items(item) if isinstance(item, list) else item)
        return translated

    return translate_items(params[param]) if isinstance(params[param], list) else params[param]


def translate_class_weights(param: str, params: Params, layout: ColumnLayout) -> Any:
    """Translate `{label: weight}` to a weight for each class index that the library sees."""
    if not isinstance(params[param], dict):
        return params[param]
    weights = {
        layout.labels[find_label_index(name, layout.labels, param)]: weight
        for name, weight in params[param].items()
    }
    return {index: weights.get(label, 1) for index, label in enumerate(layout.present_labels)}


def find_label_index(name: str, labels: Sequence[str], key: str) -> int:
    """Return the index of `name` in `labels`, ignoring case unless there is an exact match.

    Raises:
        InputError: If no label matches. The message names the config key `key`.
    """
    for normalize in (str, str.casefold):  # Hydra spells True as true
        normalized = [normalize(label) for label in labels]
        if normalize(name) in normalized:
            return normalized.index(normalize(name))
    raise build_unknown_name_error(f"class in {key}:", name, labels)


def _get_values_by_name(value: Any, param: str, layout: ColumnLayout) -> dict[str, Any]:
    """Return `value` if it maps feature names to numbers, and {} if it uses column indexes."""
    if not isinstance(value, dict):
        return {}
    if all(key.isdigit() and key not in layout.indexes for key in value):  # CatBoost's own form
        return {}
    for name, number in value.items():
        layout.get_indexes(name, param)
        if not isinstance(number, int | float):
            raise InputError(f"{param} needs a number for {name!r}; got {number!r}.")
    return value
