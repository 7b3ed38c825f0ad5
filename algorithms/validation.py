"""Validate the user's table, target and weights, and convert them to the engine's arrays."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from algorithms.binned_table import BinnedTable
from algorithms.engine.splitting import MAX_CATEGORIES

# The categories of each categorical column, by index; None if its values are codes already.
Categories = dict[int, pd.Index | None]

# Integer values are used as codes if they are below twice the category count plus this.
_MAX_UNUSED_CODES = 256
# Squared sums of targets must stay finite.
_MAX_TARGET = 1e120
# A weight below this fraction of the total keeps only a few digits in the fixed-point sums.
_MIN_WEIGHT_FRACTION = 1e-10
# A row above this fraction dominates the initial score, so that other rows' Newton steps overshoot.
_MAX_WEIGHT_FRACTION = 0.9


class Dataset(NamedTuple):
    """Validated rows.

    Attributes:
        X: A float matrix, with codes in the categorical columns.
        y: The numeric targets, or the class indices.
        weight: The row weights; None if they are equal.
        source: The `BinnedTable` that the rows come from, if any.
        source_rows: Their indices in the user's table; None for all rows in order.
    """

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    source: BinnedTable | None = None
    source_rows: np.ndarray | None = None

    def take_rows(self, rows: np.ndarray) -> Dataset:
        """Return a copy with only the rows at the indices `rows`."""
        weight = None if self.weight is None else self.weight[rows]
        source_rows = rows if self.source_rows is None else self.source_rows[rows]
        return Dataset(self.X[rows], self.y[rows], weight, self.source, source_rows)

    def get_weights(self) -> np.ndarray:
        """Return `weight`, or read-only ones if it is None."""
        return np.broadcast_to(1.0, len(self.y)) if self.weight is None else self.weight


def convert_arrow_table(X: Any) -> Any:
    """Return a Polars or Arrow table `X` as a pandas DataFrame, and any other `X` unchanged."""
    is_arrow_table = hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns")
    return pd.DataFrame.from_arrow(X) if is_arrow_table and not isinstance(X, pd.DataFrame) else X


def is_float_matrix(X: Any) -> bool:
    """Return whether the engine can read `X` without conversion."""
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size > 0
    return is_matrix and X.dtype in (np.float64, np.float32) and X.flags.aligned


def to_float_matrix(X: Any, estimator: Any) -> np.ndarray:
    """Convert `X`, whose categories are encoded, to floats. Error messages name `estimator`."""
    if isinstance(X, pd.DataFrame):
        _check_column_types(X)
    elif isinstance(X, np.ndarray) and X.dtype == np.object_ and X.ndim == 2:
        _check_column_types(pd.DataFrame(X))
    elif getattr(X, "dtype", None) is not None and X.dtype.kind in "mM":
        raise ValueError(f"X holds dates or durations (dtype {X.dtype}). Convert them to numbers.")
    if not is_float_matrix(X):
        dtypes = [np.float64, np.float32]
        X = check_array(
            X, dtype=dtypes, ensure_all_finite=False, estimator=estimator, input_name="X"
        )
    return X if X.flags.aligned else X.copy()


def _check_column_types(frame: pd.DataFrame) -> None:
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "iufb":
            continue
        name, column = frame.columns[index], frame.iloc[:, index]
        inferred_type = pd.api.types.infer_dtype(column)
        if dtype.kind in "mM" or inferred_type.startswith(("date", "time", "period")):
            raise ValueError(
                f"Column {name!r} of X holds dates or durations. Convert them to numbers, such as "
                "days since a start date, or drop the column."
            )
        if dtype == np.object_ and any(value is pd.NA or value is pd.NaT for value in column):
            raise ValueError(
                f"Column {name!r} of X holds pd.NA or pd.NaT and has dtype object. Convert it to a "
                f"numeric dtype: X[{name!r}] = pd.to_numeric(X[{name!r}])."
            )


def find_categories(X: Any, categorical_features: Any) -> Categories:
    """Return the categories that occur in the columns of `X` that `categorical_features` names."""
    has_no_dtypes = isinstance(categorical_features, str) and not isinstance(X, pd.DataFrame)
    if categorical_features is None or has_no_dtypes:
        return {}
    frame = _to_frame(X)
    indices = _resolve_categorical_features(frame, categorical_features)
    return {index: _find_column_categories(frame.iloc[:, index]) for index in indices}


def encode_categories(X: Any, categories: Categories) -> Any:
    """Return `X` with codes in place of `categories`, and NaN in place of unknown values."""
    to_encode = {index: known for index, known in categories.items() if known is not None}
    if not to_encode:
        return X
    frame = _to_frame(X).copy(deep=False)
    for index, known in to_encode.items():
        column = frame.iloc[:, index].astype("category").array
        codes = known.get_indexer(column.categories)
        # The appended NaN is selected by the code -1 of a missing value.
        lookup = np.append(np.where(codes < 0, np.nan, codes), np.nan)
        frame.isetitem(index, lookup.take(column.codes))
    return frame


def _to_frame(X: Any) -> pd.DataFrame:
    if not isinstance(X, pd.DataFrame):  # only to reject input that is not a dense 2-D table
        check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    return pd.DataFrame(X, copy=False)


def _resolve_categorical_features(frame: pd.DataFrame, categorical_features: Any) -> list[int]:
    if isinstance(categorical_features, str):
        return [j for j, dtype in enumerate(frame.dtypes) if _is_categorical(dtype, frame, j)]
    column_count, names = frame.shape[1], list(frame.columns)
    if np.asarray(categorical_features).dtype == bool and len(categorical_features) == column_count:
        return np.flatnonzero(categorical_features).tolist()
    indices = set()
    for column in categorical_features:
        if isinstance(column, str) and column in names:
            indices.add(names.index(column))
        elif np.issubdtype(type(column), np.integer) and 0 <= column < column_count:
            indices.add(int(column))
        else:
            raise ValueError(
                f"categorical_features holds {column!r}, which is neither the name nor the index "
                f"of one of the {column_count} columns of X."
            )
    return sorted(indices)


def _is_categorical(dtype: Any, frame: pd.DataFrame, index: int) -> bool:
    if dtype == np.object_:
        return pd.api.types.infer_dtype(frame.iloc[:, index]) == "string"
    return isinstance(dtype, pd.CategoricalDtype) or dtype.type is str  # pandas or Arrow strings


def _find_column_categories(column: pd.Series) -> pd.Index | None:
    values = column.astype("category").array
    counts = np.bincount(values.codes.astype(np.intp) + 1, minlength=len(values.categories) + 1)
    categories = values.categories[counts[1:] > 0]
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {column.name!r} of X has {len(categories):,} categories; the maximum is "
            f"{MAX_CATEGORIES:,}."
        )
    if column.dtype.kind in "iuf":
        numbers, limit = categories.to_numpy(float), 2 * len(categories) + _MAX_UNUSED_CODES
        if np.all((numbers >= 0) & (numbers < limit) & (numbers == np.floor(numbers))):
            return None
    return categories


def create_dataset(X: np.ndarray, y: Any, weight: Any, suffix: str = "") -> Dataset:
    """Validate `y` and `weight` against `X`. Messages append `suffix` to the argument names."""
    y = column_or_1d(y, warn=True)
    check_consistent_length(X, y)
    if pd.isna(y).any():
        raise ValueError(f"Input y{suffix} contains NaN.")
    if weight is None:
        return Dataset(X, y, None)

    name = f"sample_weight{suffix}"
    weight = np.full(len(y), weight) if np.isscalar(weight) else weight
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, copy=True, input_name=name)
    if weight.shape != y.shape:
        raise ValueError(f"{name} has shape {weight.shape}; expected {y.shape}.")
    if weight.min() < 0:
        raise ValueError(f"Negative values in {name}: the minimum is {weight.min():g}.")
    if not weight.any():
        raise ValueError(f"Every weight in {name} is zero.")
    return Dataset(X, y, weight)


def to_float_target(y: np.ndarray) -> np.ndarray:
    """Return the regression target `y` as contiguous, finite float64."""
    y = np.require(y, np.float64, ["C", "A", "E"])
    if not np.abs(y).max() <= _MAX_TARGET:
        raise ValueError(f"Input y contains infinity or a value beyond ±{_MAX_TARGET:g}.")
    return y


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of `y`, and each row's index among them."""
    if y.dtype.kind not in "iub":
        check_classification_targets(y)
    classes = np.unique(y)  # `return_inverse` would take several times the memory
    if len(classes) < 2:
        raise ValueError("y has only one class; a classifier needs at least two.")
    return classes, classes.searchsorted(y).astype(np.uint32)


def find_class_indices(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of each label of `y` in `classes`, or -1 if it is absent."""
    indices = {label: index for index, label in enumerate(classes.tolist())}
    codes, labels = pd.factorize(y)
    return np.array([indices.get(label, -1) for label in labels.tolist()])[codes]


def resolve_class_weight(class_weight: Any, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the `class_weight` of each of `classes`, given the rows' class indices `labels`."""
    if isinstance(class_weight, dict) and (unknown := class_weight.keys() - set(classes.tolist())):
        raise ValueError(f"class_weight names {unknown}, but y's classes are {classes.tolist()}.")
    weights = compute_class_weight(class_weight, classes=classes, y=classes[labels])
    if not np.all((weights > 0) & np.isfinite(weights)):
        raise ValueError(
            f"Each class_weight must be finite and above 0; got {class_weight!r}. To ignore a "
            "class, drop its rows."
        )
    return weights


def warn_about_extreme_weights(weight: np.ndarray) -> None:
    """Warn if `weight` is so uneven that the fit is numerically unreliable."""
    fractions = weight / weight.max()
    fractions /= fractions.sum()
    negligible_count = np.count_nonzero(fractions < _MIN_WEIGHT_FRACTION)
    if negligible_count > len(weight) / 10:
        problem = (
            f"{negligible_count:,} of the {len(weight):,} rows each have under "
            f"{_MIN_WEIGHT_FRACTION:g} of the total weight, and may be lost to rounding"
        )
    elif fractions.max() > _MAX_WEIGHT_FRACTION and len(weight) > 1:
        problem = (
            f"One row has over {_MAX_WEIGHT_FRACTION:.0%} of the total weight, which can make the "
            "other rows' Newton steps overshoot"
        )
    else:
        return
    warnings.warn(
        f"The weights in sample_weight range from {weight.min():.3g} to {weight.max():.3g}. "
        f"{problem}. Cap the largest weights.",
        stacklevel=3,
    )
