"""Quick fits of our own gradient boosting, which rank columns and compare sets of them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from algorithms import GradientBoostingClassifier, GradientBoostingRegressor
from harness.features.encoding import MAX_MAGNITUDE, FoldEncoder, InputCapabilities

_INPUTS = InputCapabilities(native_missing=True, native_categories=True, max_levels=63)
_MAX_CLASSES = 8  # rarer classes are merged, since each class adds a tree per round
_MAX_COLUMN_SAMPLED_FEATURES = 10  # with fewer columns, a split considers more of them
_RANKING_PARAMS = {"n_estimators": 40, "learning_rate": 0.2, "max_bins": 63}
_SCORING_PARAMS = {
    "n_estimators": 300,
    "learning_rate": 0.1,
    "max_bins": 127,
    "early_stopping": True,
    "n_iter_no_change": 20,
}


@dataclass(frozen=True)
class ProbeRows:
    """Rows on which a probe model is fitted or scored.

    Attributes:
        X: The columns.
        y: Class indexes, or values.
        weight: The row weights, if any.
        categorical: The indexes of the columns that hold category codes.
        is_classification: Whether `y` holds classes.
    """

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    categorical: tuple[int, ...]
    is_classification: bool

    def take(self, rows: np.ndarray) -> Self:
        """Return the subset at the indexes `rows`."""
        weight = None if self.weight is None else self.weight[rows]
        return replace(self, X=self.X[rows], y=self.y[rows], weight=weight)

    def select_columns(self, columns: np.ndarray) -> Self:
        """Return the rows with only the columns at the indexes `columns`."""
        categorical = tuple(np.flatnonzero(np.isin(columns, self.categorical)).tolist())
        return replace(self, X=self.X[:, columns], categorical=categorical)

    def sample(self, max_rows: int) -> Self:
        """Return the same random subset of at most `max_rows` rows on every call."""
        if len(self.y) <= max_rows:
            return self
        return self.take(sample_indexes(np.arange(len(self.y)), max_rows))

    def compute_importances(self) -> np.ndarray:
        """Return each column's share of the split gain of a small model; 0 for a constant `y`."""
        if not np.ptp(y := self._encode_target(self.y)):
            return np.zeros(self.X.shape[1])
        (X,) = self._encode_parts([self])
        model = self._create_model(_RANKING_PARAMS).fit(X, y, self.get_unit_weights())
        return model.feature_importances_

    def predict_parts(
        self, held_out: ProbeRows, *others: ProbeRows
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Fit with early stopping on `held_out`; return (targets, predictions) of it and `others`.

        For classes, the targets index the columns of the predicted probabilities.
        """
        parts = held_out, *others
        if not np.ptp(y := self._encode_target(self.y)):
            if self.is_classification:
                return [(np.zeros_like(part.y), np.ones((len(part.y), 1))) for part in parts]
            return [(part.y, np.full(len(part.y), self.y[0])) for part in parts]
        X_train, *matrices = self._encode_parts([self, *parts])
        model = self._create_model(_SCORING_PARAMS).fit(
            X_train,
            y,
            self.get_unit_weights(),
            X_val=matrices[0],
            y_val=self._encode_target(held_out.y),
            sample_weight_val=held_out.get_unit_weights(),
        )
        return [
            (self._encode_target(part.y), model.predict_proba(X))
            if self.is_classification
            else (part.y, model.predict(X) * self.y.std() + self.y.mean())
            for part, X in zip(parts, matrices, strict=True)
        ]

    def _encode_parts(self, parts: list[ProbeRows]) -> list[np.ndarray]:
        """Return the columns of each of `parts`, clipped, and with infrequent levels merged."""
        columns = list(self.categorical)
        encoder = FoldEncoder.fit(self.X[:, columns], tuple(range(len(columns))), _INPUTS)
        matrices = [part.X.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) for part in parts]
        for X in matrices:
            X[:, columns] = encoder.transform(X[:, columns])
        return matrices

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Standardize values, or number the frequent classes; all others share the last number."""
        if not self.is_classification:
            return (y - self.y.mean()) / (self.y.std() or 1.0)
        counts = np.bincount(self.y, self.get_unit_weights(), minlength=y.max() + 1)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        return np.minimum(ranks, min(int(np.count_nonzero(counts)), _MAX_CLASSES) - 1)[y]

    def get_unit_weights(self) -> np.ndarray | None:
        if self.weight is None or not self.weight.any():
            return None
        return self.weight / self.weight.mean()

    def _create_model(self, params: dict[str, Any]) -> Any:
        model = GradientBoostingClassifier if self.is_classification else GradientBoostingRegressor
        return model(
            max_depth=6,
            max_leaf_nodes=20,
            max_features=0.6 if self.X.shape[1] < _MAX_COLUMN_SAMPLED_FEATURES else 0.3,
            min_samples_leaf=int(np.clip(len(self.y) // 100, 2, 20)),
            l2_regularization=3.0,
            categorical_features=list(self.categorical),
            random_state=0,
            **params,
        )


def sample_indexes(indexes: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `indexes`, sorted, and the same on every call."""
    return np.sort(np.random.default_rng(0).permutation(indexes)[:max_count])
