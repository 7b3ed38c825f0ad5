"""The constraint and the description of each estimator parameter, for `fit` and for `help()`."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np


class Constraint(NamedTuple):
    """The values that a parameter accepts. `a | b` accepts the values of either."""

    description: str
    is_satisfied_by: Callable[[Any], bool]

    def __or__(self, other: Constraint) -> Constraint:
        return Constraint(
            f"{self.description}, or {other.description}",
            lambda value: self.is_satisfied_by(value) or other.is_satisfied_by(value),
        )


def accept_options(*options: str) -> Constraint:
    """Return a constraint that accepts the strings `options`."""
    description = " or ".join(map(repr, options))
    return Constraint(description, lambda value: isinstance(value, str) and value in options)


def _accept_type(
    description: str, types: Any, predicate: Callable[[Any], bool] = lambda _: True
) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, types) and predicate(value))


def _accept_integers(minimum: int) -> Constraint:
    return _accept_type(f"an integer of at least {minimum}", Integral, lambda x: x >= minimum)


CUSTOM_LOSS = Constraint(
    "an object with `loss` and `gradient` methods",
    lambda value: all(callable(getattr(value, name, None)) for name in ("loss", "gradient")),
)
_NONE = _accept_type("None", type(None))
_DICT = _accept_type("a dict", dict)
_LIST = _accept_type("a list", Iterable, lambda x: not isinstance(x, str | dict))
_POSITIVE = _accept_type("a number above 0", Real, lambda x: 0 < x < math.inf)
_FRACTION = _accept_type("a number in (0, 1]", Real, lambda x: 0 < x <= 1)
_OPEN_FRACTION = _accept_type("a number in (0, 1)", Real, lambda x: 0 < x < 1)

_PARAMETERS: dict[str, tuple[Constraint, str]] = {
    "n_estimators": (_accept_integers(1), "The number of boosting rounds."),
    "learning_rate": (_POSITIVE, "Multiplies the contribution of each tree."),
    "max_depth": (_accept_integers(1) | _NONE, "The maximum depth of a tree."),
    "max_leaf_nodes": (
        _accept_integers(2) | _NONE,
        "The maximum number of leaves in a tree, which then grows best-first. `max_depth` still "
        "applies, so set that to None for more than 8 leaves.",
    ),
    "max_bins": (
        _accept_integers(2) | _NONE,
        "The maximum number of bins of a numeric column. None gives exact thresholds.",
    ),
    "splitter": (
        accept_options("best", "random"),
        "Whether each column offers a node its best threshold, or one drawn at random.",
    ),
    "subsample": (_FRACTION, "The fraction of the rows drawn for each round, without replacement."),
    "max_features": (
        _accept_integers(1) | _FRACTION | accept_options("sqrt", "log2") | _NONE,
        "The number or fraction of the columns drawn for each split.",
    ),
    "min_samples_leaf": (
        _accept_integers(1),
        "The minimum number of rows in a leaf, regardless of their weights.",
    ),
    "l2_regularization": (
        _accept_type("a number of at least 0", Real, lambda x: 0 <= x < math.inf),
        "Added to a leaf's sum of hessians, which shrinks its value.",
    ),
    "max_step": (
        _POSITIVE | _NONE,
        "The maximum change of a score by one tree, after `learning_rate`. It bounds Newton steps "
        "where the hessians vanish.",
    ),
    "multi_strategy": (
        accept_options("one_output_per_tree", "multi_output_tree"),
        "For more than two classes: whether a round grows one tree for each class, or one tree "
        "with a value for each class in its leaves.",
    ),
    "monotonic_cst": (
        _LIST | _DICT | _NONE,
        "For each column, or by column name: 1 for increasing predictions, -1 for decreasing, or 0 "
        "for no constraint. Not supported for more than two classes.",
    ),
    "class_weight": (
        _DICT | accept_options("balanced") | _NONE,
        "A factor on each row's weight, by label. 'balanced' is inversely proportional to the "
        "class frequencies.",
    ),
    "categorical_features": (
        accept_options("from_dtype") | _LIST | _NONE,
        "A DataFrame's categorical and string columns; or column indices, names or a mask.",
    ),
    "early_stopping": (
        _accept_type("True or False", bool | np.bool_),
        "Keep the round with the lowest loss on `X_val`, or else on rows held out of `X`.",
    ),
    "validation_fraction": (_OPEN_FRACTION, "The fraction of rows held out for early stopping."),
    "n_iter_no_change": (
        _accept_integers(1),
        "Early stopping ends the fit after this many rounds without a lower loss.",
    ),
    "alpha": (_OPEN_FRACTION, "The quantile of the quantile and Huber losses."),
    "algorithm": (
        accept_options("SAMME", "SAMME.R"),
        "Whether a leaf votes for one class, or with its class probabilities.",
    ),
    "criterion": (
        accept_options("error", "gini") | _NONE,
        "The split criterion. None is the weighted error for SAMME's stumps, and otherwise Gini.",
    ),
    "n_jobs": (
        _accept_type("a nonzero integer", Integral, lambda x: x != 0) | _NONE,
        "The number of threads; -1 for all cores. The model does not depend on it.",
    ),
    "random_state": (
        _accept_type("an integer in [0, 2**32)", Integral, lambda x: 0 <= x < 2**32)
        | _accept_type("a RandomState", np.random.RandomState)
        | _NONE,
        "Seeds every random draw.",
    ),
}


def document_parameters[Estimator: type](cls: Estimator) -> Estimator:
    """Append the fields of the estimator dataclass `cls` to its docstring, and return `cls`."""
    lines = [cls.__doc__ or "", "", "Parameters", "----------"]
    for field in dataclasses.fields(cls):
        constraint, description = _get_parameter(cls, field.name)
        lines.append(f"{field.name} : {constraint.description}; default={field.default!r}")
        lines.append(textwrap.indent(textwrap.fill(description, 84), "    "))
    cls.__doc__ = "\n".join(lines)
    return cls


def check_parameters(estimator: Any) -> None:
    """Raise ValueError if a parameter of `estimator` violates its constraint."""
    for field in dataclasses.fields(estimator):
        constraint, value = _get_parameter(estimator, field.name)[0], getattr(estimator, field.name)
        if not constraint.is_satisfied_by(value):
            raise ValueError(
                f"The {field.name!r} parameter of {type(estimator).__name__} must be "
                f"{constraint.description}. Got {value!r} instead."
            )


def _get_parameter(estimator: Any, name: str) -> tuple[Constraint, str]:
    if name == "loss":
        return estimator._loss_constraint, "The loss function to minimize."
    return _PARAMETERS[name]
