"""Encode a dataset's features for one library, using statistics of the training rows only.

The fitted encoder is plain data that msgspec can serialize. Its field names and tags are part of
the saved model format, and its arrays are stored as little-endian float64 bytes.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from msgspec import Struct

MAX_MAGNITUDE = 1e30  # the sum of a column of such values is still finite in float32
_MIN_VALUE_DIFFERENCE = 1e-7  # scikit-learn's trees treat closer values as equal
_SAMPLE_ROWS = 16_384
_MAX_INDICATORS = 32
_MIN_FREQUENT_LEVEL_ROWS = 10
_MAX_INDICATOR_CELLS = 100_000_000  # limits the memory of all one-hot columns
_MISSING_LEVEL = -1


@dataclass(frozen=True)
class InputCapabilities:
    """The inputs that a library supports natively.

    Attributes:
        native_missing: Whether it accepts NaN. If not, missing values are imputed.
        native_categories: Whether it accepts category codes. If not, they are one-hot encoded.
        max_levels: The maximum number of levels of a native category, if any.
    """

    native_missing: bool = False
    native_categories: bool = False
    max_levels: int | None = None


class _NumericEncoder(Struct, frozen=True, tag="numeric"):
    """Clips or rank-transforms one numeric feature, and imputes its missing values."""

    # If not empty, a value is replaced by its rank among these, which preserves a tree's splits.
    knots: bytes
    fill_value: float | None  # None leaves missing values to the library
    has_missing_indicator: bool

    @classmethod
    def fit(cls, values: np.ndarray, is_bounded: bool, native_missing: bool) -> Self:
        """Fit to `values`. `is_bounded` means that none is NaN or beyond `MAX_MAGNITUDE`."""
        observed = values if is_bounded else values[~np.isnan(values)]
        if not observed.size:  # HistGradientBoosting cannot bin an all-NaN column
            return cls(_pack_array(np.zeros(1)), 0.0, has_missing_indicator=False)
        sample = observed[:: len(observed) // _SAMPLE_ROWS + 1]
        knots = b""
        overflows = not is_bounded and np.abs(observed).max() > MAX_MAGNITUDE
        if overflows or _loses_float32_precision(sample):
            knots = _pack_array(np.unique(_clip_infinities(observed)))
            sample = _interpolate_ranks(sample, _unpack_array(knots))
        has_missing = len(observed) < len(values)
        if native_missing and has_missing:
            return cls(knots, None, has_missing_indicator=False)
        # Without missing values in training, the libraries would route a later one differently
        # (as 0, or as an extreme), so it is imputed for all of them.
        return cls(knots, float(np.median(sample)), has_missing_indicator=has_missing)

    @property
    def column_count(self) -> int:
        return 2 if self.has_missing_indicator else 1

    def write_columns(self, values: np.ndarray, out: np.ndarray) -> None:
        is_missing = np.isnan(values)
        if self.knots:
            encoded = _interpolate_ranks(values, _unpack_array(self.knots))
        else:
            encoded = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        fill_value = np.nan if self.fill_value is None else self.fill_value
        out[:, 0] = np.where(is_missing, fill_value, encoded)
        if self.has_missing_indicator:
            out[:, 1] = is_missing


class _CategoryEncoder(Struct, frozen=True, tag="category"):
    """Maps one categorical feature through a lookup table of the levels seen in training."""

    levels: bytes  # the dataset's codes, sorted, with `_MISSING_LEVEL` for NaN
    codes: bytes  # the output code of each level, then that of unseen levels
    indicator_count: int  # each output code below this has a one-hot column
    has_code_column: bool
    is_native: bool = False

    @classmethod
    def fit_native(cls, values: np.ndarray, max_levels: int | None) -> Self:
        """Fit an ordinal encoding, with infrequent levels grouped into the last code."""
        levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        if len(levels) < 2:
            return cls.fit_one_hot(values, 1)
        # XGBoost overfits hundreds of levels with a row or two each, which LightGBM and
        # HistGradientBoosting ignore. Grouping them treats every library alike.
        frequent_count = int(np.sum(counts >= _MIN_FREQUENT_LEVEL_ROWS))
        code_count = max(_MAX_INDICATORS, frequent_count) + 1
        code_count = min(code_count, max_levels or code_count)
        has_missing = counts.sum() < len(values)
        # An unseen level gets a code from training: the libraries route new codes differently.
        if len(levels) > code_count:
            codes = np.minimum(_rank_by_frequency(counts), code_count - 1)
            unseen_code = code_count - 1.0
        else:
            codes = np.arange(len(levels))
            unseen_code = np.nan if has_missing else float(counts.argmax())
        missing_code = np.nan if has_missing else unseen_code
        return cls(
            _pack_array(np.r_[_MISSING_LEVEL, levels]),
            _pack_array(np.r_[missing_code, codes, unseen_code]),
            indicator_count=0,
            has_code_column=True,
            is_native=True,
        )

    @classmethod
    def fit_one_hot(cls, values: np.ndarray, max_indicators: int) -> Self:
        """Fit indicators of the most frequent levels, and a frequency rank if there are more."""
        levels, counts = np.unique(np.nan_to_num(values, nan=_MISSING_LEVEL), return_counts=True)
        return cls(
            _pack_array(levels),
            _pack_array(np.append(_rank_by_frequency(counts), len(levels))),
            indicator_count=1 if len(levels) <= 2 else min(len(levels), max_indicators),
            has_code_column=len(levels) > max(max_indicators, 2),
        )

    @property
    def column_count(self) -> int:
        return self.indicator_count + int(self.has_code_column)

    def write_columns(self, values: np.ndarray, out: np.ndarray) -> None:
        levels = _unpack_array(self.levels)
        values = np.nan_to_num(values, nan=_MISSING_LEVEL)
        indexes = np.searchsorted(levels, values).clip(max=len(levels) - 1)
        codes = _unpack_array(self.codes)[np.where(levels[indexes] == values, indexes, -1)]
        out[:, : self.indicator_count] = codes[:, None] == np.arange(self.indicator_count)
        if self.has_code_column:
            out[:, -1] = codes


class FoldEncoder(Struct, frozen=True):
    """Converts rows like `Dataset.X` to the matrix that one library takes.

    Attributes:
        columns: The encoder of each feature.
    """

    columns: tuple[_NumericEncoder | _CategoryEncoder, ...]

    @classmethod
    def fit(
        cls,
        X_train: np.ndarray,
        categorical: tuple[int, ...],
        input_capabilities: InputCapabilities,
    ) -> Self:
        """Fit an encoder.

        Args:
            X_train: The training rows.
            categorical: The indexes of the features that hold category codes.
            input_capabilities: What the library supports natively.
        """
        indicator_limit = _MAX_INDICATOR_CELLS // max(len(X_train) * len(categorical), 1)
        max_indicators = min(max(indicator_limit, 1), _MAX_INDICATORS)
        categorical_set = set(categorical)
        minimums, maximums = X_train.min(axis=0), X_train.max(axis=0)
        is_bounded = (minimums >= -MAX_MAGNITUDE) & (maximums <= MAX_MAGNITUDE)
        native_missing = input_capabilities.native_missing
        columns: list[_NumericEncoder | _CategoryEncoder] = []
        for index, values in enumerate(X_train.T):
            if index not in categorical_set:
                columns.append(_NumericEncoder.fit(values, is_bounded[index], native_missing))
            elif input_capabilities.native_categories:
                columns.append(_CategoryEncoder.fit_native(values, input_capabilities.max_levels))
            else:
                columns.append(_CategoryEncoder.fit_one_hot(values, max_indicators))
        return cls(tuple(columns))

    @property
    def categorical(self) -> tuple[int, ...]:
        """The output columns of native categories: codes from 0, and NaN if training had any."""
        return tuple(
            span.start
            for span, column in zip(self.spans, self.columns, strict=True)
            if isinstance(column, _CategoryEncoder) and column.is_native
        )

    @property
    def spans(self) -> list[range]:
        """The output columns of each feature."""
        offsets = accumulate((column.column_count for column in self.columns), initial=0)
        return [range(start, stop) for start, stop in pairwise(offsets)]

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Encode `X` as a C-ordered float64 matrix, without a copy if no value changes."""
        X = np.ascontiguousarray(X, dtype=np.float64)
        is_unchanged = self._find_unchanged_features(X)
        if is_unchanged.all():
            return X
        spans = self.spans
        encoded = X.take(np.repeat(np.arange(len(spans)), [len(span) for span in spans]), axis=1)
        for index in np.flatnonzero(~is_unchanged):
            block = encoded[:, spans[index].start : spans[index].stop]
            self.columns[index].write_columns(X[:, index].copy(), block)
        return encoded

    def _find_unchanged_features(self, X: np.ndarray) -> np.ndarray:
        """Return a mask of the features of `X` whose encoding equals their values."""
        is_unchanged = np.zeros(len(self.columns), dtype=bool)
        is_imputed = np.zeros(len(self.columns), dtype=bool)
        for index, column in enumerate(self.columns):
            if isinstance(column, _NumericEncoder):
                is_unchanged[index] = not (column.knots or column.has_missing_indicator)
                is_imputed[index] = column.fill_value is not None
        is_unchanged &= np.fmin.reduce(X, axis=0, initial=0) >= -MAX_MAGNITUDE
        is_unchanged &= np.fmax.reduce(X, axis=0, initial=0) <= MAX_MAGNITUDE
        if is_imputed.any():
            is_unchanged &= ~(is_imputed & np.isnan(X.min(axis=0, initial=0)))
        return is_unchanged


def _loses_float32_precision(sample: np.ndarray) -> bool:
    """Return True if float32 merges over 1% of adjacent distinct values, as of timestamps."""
    differences = np.diff(np.unique(sample).astype(np.float32))
    return bool(np.sum(differences <= _MIN_VALUE_DIFFERENCE) > 0.01 * len(differences))


def _clip_infinities(values: np.ndarray) -> np.ndarray:
    """Clip `values` so that the difference of any two is finite."""
    return values.clip(-8e307, 8e307)


def _interpolate_ranks(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.interp(_clip_infinities(values), knots, np.arange(len(knots)))


def _rank_by_frequency(counts: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-counts, kind="stable"))


def _pack_array(values: np.ndarray) -> bytes:
    return values.astype("<f8").tobytes()


def _unpack_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, dtype="<f8")
