"""The base classes of the four estimators: `fit`, staged prediction and truncation."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from algorithms import validation
from algorithms.binned_table import BinnedTable
from algorithms.engine.binning import BinnedData, bin_matrix
from algorithms.engine.gradients import compute_softmax
from algorithms.engine.jit.threads import ThreadPool, create_thread_pool
from algorithms.engine.predictor import Predictor
from algorithms.engine.tree import MAX_DEPTH, Forest, ForestBuilder
from algorithms.parameters import check_parameters
from algorithms.validation import Dataset

Callback = Callable[[int], object]


class TrainingState:
    """The rounds of a running fit, and their predictions for the validation rows.

    Args:
        trees: The grower's trees.
        baseline: Each output's score before the first tree.
        valid: The validation rows, if any.

    Attributes:
        rounds: For each round so far, the node values of each of its trees.
        X_val: The validation matrix, or None.
    """

    def __init__(self, trees: ForestBuilder, baseline: np.ndarray, valid: Dataset | None) -> None:
        self.rounds: list[Sequence[np.ndarray]] = []
        self.X_val = None if valid is None else valid.X
        self._trees, self._predicted_rounds = trees, 0
        self._sums = np.repeat(baseline[:, np.newaxis], len(valid.y) if valid else 0, axis=1)

    def build_forest(self, start: int = 0, stop: int | None = None) -> Forest:
        """Return the trees of the rounds from `start` to `stop`."""
        values = list(itertools.chain.from_iterable(self.rounds[start:stop]))
        return self._trees.build_forest(values, start * len(self.rounds[0]))

    def update_validation_sums(self) -> np.ndarray:
        """Add the new rounds to the validation rows' sums [output, row], and return those."""
        assert self.X_val is not None
        if self._predicted_rounds < len(self.rounds):
            predictor = Predictor(self.build_forest(self._predicted_rounds), self.X_val.shape[1])
            predictor.add_predictions(self._sums, self.X_val, ThreadPool())
            self._predicted_rounds = len(self.rounds)
        return self._sums


class BaseTreeEnsemble(BaseEstimator):
    """A sum of trees. A subclass implements the boosting loop in `_fit_forest`."""

    _per_round_attributes: ClassVar[tuple[str, ...]] = ()  # the arrays that `truncated` shortens

    n_estimators: int
    n_estimators_: int
    _predictor: Predictor
    _training_state: TrainingState  # exists only during `fit`
    _baseline: np.ndarray  # each output's score before the first tree
    _has_log_link = False  # whether a regressor predicts exp(score)
    _log_odds_scale = 1.0  # a classifier's log odds per unit of score
    _averages_votes = False  # whether scores are divided by the sum of `estimator_weights_`

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        callback: Callback | None = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the model.

        Args:
            X: A dense array, a pandas, Polars or Arrow table, or a `BinnedTable` of one. NaN and
                null are missing values.
            y: The target of each row.
            sample_weight: The weight of each row. Rows of weight 0 are dropped.
            callback: Called with the number of completed rounds after each round. If it returns
                True, the fit ends and keeps all rounds so far.
            X_val: Validation rows, for early stopping and `predict_validation`.
            y_val: Their targets.
            sample_weight_val: Their weights.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter or the input is invalid.
        """
        check_parameters(self)
        self.__dict__.pop("_predictor", None)  # a failed fit must leave the estimator unfitted
        train = self._validate_training_data(X, y, sample_weight)
        valid = self._validate_validation_data(X_val, y_val, sample_weight_val)
        if getattr(self, "class_weight", None) is not None:
            factors = validation.resolve_class_weight(self.class_weight, self.classes_, train.y)
            train = _apply_class_weights(train, factors)
            valid = valid and _apply_class_weights(valid, factors)
        if train.weight is not None:
            validation.warn_about_extreme_weights(train.weight)

        def should_stop(round_count: int) -> bool:
            result = callback and callback(round_count)
            return result is True or result is np.True_

        try:
            self._set_forest(self._fit_forest(train, valid, should_stop))
        finally:
            self.__dict__.pop("_training_state", None)
        return self

    def predict_validation(self) -> np.ndarray:
        """Predict `X_val` from the rounds so far. Call it in the `callback` of `fit`.

        Returns:
            A regressor's predictions, or a classifier's probabilities of shape (rows, classes).
        """
        if not hasattr(self, "_training_state") or self._training_state.X_val is None:
            raise ValueError("predict_validation works only in the callback of a fit with X_val.")
        return self._apply_inverse_link(self._compute_validation_scores())

    def truncated(self, n_rounds: int) -> Self:
        """Return a fitted copy with only the first `n_rounds` rounds."""
        (round_count,) = self._resolve_rounds([n_rounds])
        model = copy.copy(self)
        model.n_estimators, model.n_estimators_ = min(n_rounds, self.n_estimators), round_count
        model._set_forest(self._slice_rounds(0, round_count))
        for name in self._per_round_attributes:
            setattr(model, name, getattr(self, name)[:round_count].copy())
        return model

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's fraction of the total gain of all splits."""
        columns = self._forest.nodes["column"]
        gains = np.bincount(columns, self._get_node_gains(), self.n_features_in_)
        return gains / (gains.sum() or 1.0)

    def __sklearn_is_fitted__(self) -> bool:
        return "_predictor" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit_forest(self, train: Dataset, valid: Dataset | None, should_stop: Callback) -> Forest:
        raise NotImplementedError

    def _apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        """Convert `scores[output, row]` to predicted values or class probabilities."""
        raise NotImplementedError

    def _set_forest(self, forest: Forest) -> None:
        self._predictor = Predictor(forest, self.n_features_in_)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # `check_is_fitted` is slower than predicting a row
            check_is_fitted(self)

    @property
    def _forest(self) -> Forest:
        self._check_fitted()
        return self._predictor.forest

    def _slice_rounds(self, start: int, stop: int) -> Forest:
        trees_per_round = self._forest.tree_count // self.n_estimators_
        return self._forest.slice_trees(start * trees_per_round, stop * trees_per_round)

    def _get_node_gains(self) -> np.ndarray:
        return self._forest.nodes["gain"]

    def _create_thread_pool(self, iteration_count: int) -> ThreadPool:
        return create_thread_pool(getattr(self, "n_jobs", 1), iteration_count)

    def _resolve_max_depth(self) -> int:
        return int(min(self.max_depth or MAX_DEPTH, MAX_DEPTH))

    def _bin_dataset(self, train: Dataset, pool: ThreadPool) -> BinnedData:
        is_categorical = np.zeros(self.n_features_in_, bool)
        is_categorical[list(self._categories)] = True

        def compute_bins() -> BinnedData:
            return bin_matrix(train.X, is_categorical, self.max_bins, train.weight, pool)

        if train.source is None:
            return compute_bins()
        arrays = (is_categorical, train.weight, train.source_rows)
        contents = tuple(None if array is None else array.tobytes() for array in arrays)
        return train.source._get_or_compute((self.max_bins, contents), compute_bins)

    def _validate_training_data(self, X: Any, y: Any, sample_weight: Any) -> Dataset:
        source = None
        if isinstance(X, BinnedTable):
            source, X = X, X.X
        X = validation.convert_arrow_table(X)
        validate_data(self, X, y, skip_check_array=True)
        self._categories = validation.find_categories(X, self.categorical_features)
        X = validation.to_float_matrix(validation.encode_categories(X, self._categories), self)
        train = validation.create_dataset(X, y, sample_weight)._replace(source=source)
        if train.weight is not None and not train.weight.all():
            train = train.take_rows(np.flatnonzero(train.weight))
        if not is_classifier(self):
            return train._replace(y=validation.to_float_target(train.y))
        self.classes_, labels = validation.encode_labels(train.y)
        return train._replace(y=labels)

    def _validate_validation_data(self, X: Any, y: Any, sample_weight: Any) -> Dataset | None:
        """Return the validation rows, if any. A class that is not in `classes_` becomes -1."""
        if X is None and y is None and sample_weight is None:
            return None
        if X is None or y is None:
            raise ValueError("Validation data needs both X_val and y_val.")
        valid = validation.create_dataset(self._validate_matrix(X), y, sample_weight, "_val")
        if not is_classifier(self):
            return valid._replace(y=validation.to_float_target(valid.y))
        return valid._replace(y=validation.find_class_indices(valid.y, self.classes_))

    def _validate_matrix(self, X: Any) -> np.ndarray:
        """Check that `X` has the training columns, and convert it to floats."""
        X = validation.convert_arrow_table(X.X if isinstance(X, BinnedTable) else X)
        has_names = hasattr(self, "feature_names_in_")
        if has_names or not validation.is_float_matrix(X) or X.shape[1] != self.n_features_in_:
            if getattr(X, "ndim", None) != 2 and not self._categories:
                X = validation.to_float_matrix(X, self)
            validate_data(self, X, reset=False, skip_check_array=True)
        return validation.to_float_matrix(validation.encode_categories(X, self._categories), self)

    def _resolve_rounds(self, rounds: Iterable[int] | None) -> list[int]:
        """Validate `rounds` and clip them to `n_estimators_`. None means every round."""
        self._check_fitted()
        if rounds is None:
            return list(range(1, self.n_estimators_ + 1))
        rounds = list(rounds)
        are_integers = all(isinstance(count, Integral) for count in rounds)
        if not are_integers or any(a > b for a, b in itertools.pairwise([1, *rounds])):
            raise ValueError(f"rounds must be ascending integers of at least 1; got {rounds}.")
        return [min(int(count), self.n_estimators_) for count in rounds]

    def _iter_scores(self, X: Any, rounds: Iterable[int] | None) -> Iterator[np.ndarray]:
        """Yield the scores [output, row] of `X` after each of `rounds`."""
        stops, X, start = self._resolve_rounds(rounds), self._validate_matrix(X), 0
        sums = self._baseline[:, np.newaxis].repeat(len(X), axis=1)
        for stop in stops:
            predictor = self._predictor
            if stop - start < self.n_estimators_:
                predictor = Predictor(self._slice_rounds(start, stop), self.n_features_in_)
            with self._create_thread_pool(len(X) * predictor.forest.tree_count) as pool:
                predictor.add_predictions(sums, X, pool)
            start = stop
            yield self._convert_sums(sums, stop)

    def _convert_sums(self, sums: np.ndarray, round_count: int) -> np.ndarray:
        """Return the scores, as a new array, for the `sums` of the first `round_count` rounds."""
        if not self._averages_votes:
            return sums.copy()
        return sums / (np.sum(self.estimator_weights_[:round_count]) or 1.0)

    def _compute_scores(self, X: Any) -> np.ndarray:
        self._check_fitted()
        return next(self._iter_scores(X, [self.n_estimators_]))

    def _compute_validation_scores(self) -> np.ndarray:
        state = self._training_state
        return self._convert_sums(state.update_validation_sums(), len(state.rounds))


class BaseRegressor(RegressorMixin, BaseTreeEnsemble):
    """The prediction methods of a regressor."""

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted target of each row of `X`."""
        return self._apply_inverse_link(self._compute_scores(X))

    def staged_predict(self, X: Any, rounds: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """Yield `predict(X)` after each of the ascending `rounds`; by default, all."""
        return map(self._apply_inverse_link, self._iter_scores(X, rounds))

    def _apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(scores[0]) if self._has_log_link else scores[0]


class BaseClassifier(ClassifierMixin, BaseTreeEnsemble):
    """The prediction methods of a classifier.

    Two classes have one score, which increases with the second class. More classes have one each.
    """

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the scores of `X`: of shape (rows,) for two classes, else (rows, classes)."""
        return _to_decision_values(self._compute_scores(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of `classes_` for `X`, of shape (rows, classes)."""
        return self._apply_inverse_link(self._compute_scores(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row of `X`."""
        return self._select_labels(self.predict_proba(X))

    def staged_decision_function(
        self, X: Any, rounds: Iterable[int] | None = None
    ) -> Iterator[np.ndarray]:
        """Yield `decision_function(X)` after each of the ascending `rounds`; by default, all."""
        return map(_to_decision_values, self._iter_scores(X, rounds))

    def staged_predict_proba(
        self, X: Any, rounds: Iterable[int] | None = None
    ) -> Iterator[np.ndarray]:
        """Yield `predict_proba(X)` after each of the ascending `rounds`; by default, all."""
        return map(self._apply_inverse_link, self._iter_scores(X, rounds))

    def staged_predict(self, X: Any, rounds: Iterable[int] | None = None) -> Iterator[np.ndarray]:
        """Yield `predict(X)` after each of the ascending `rounds`; by default, all."""
        return map(self._select_labels, self.staged_predict_proba(X, rounds))

    def _apply_inverse_link(self, scores: np.ndarray) -> np.ndarray:
        log_odds = scores * self._log_odds_scale
        if len(log_odds) == 1:
            log_odds = np.concatenate([np.zeros_like(log_odds), log_odds])
        return compute_softmax(log_odds).T

    def _select_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return self.classes_[probabilities.argmax(axis=1)]


def _apply_class_weights(dataset: Dataset, factors: np.ndarray) -> Dataset:
    return dataset._replace(weight=dataset.get_weights() * factors[dataset.y])


def _to_decision_values(scores: np.ndarray) -> np.ndarray:
    return scores[0] if len(scores) == 1 else scores.T
