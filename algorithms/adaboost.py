"""AdaBoost: SAMME and SAMME.R for classification, and AdaBoost.R2 (Drucker, 1997) for regression.

For two classes, SAMME is the original AdaBoost. Each algorithm is a generator of rounds.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from algorithms.base import BaseClassifier, BaseRegressor, BaseTreeEnsemble, Callback, TrainingState
from algorithms.engine.grower import ClassificationTreeGrower, GradientTreeGrower, TreeGrower
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.predictor import Predictor
from algorithms.engine.quantiles import RunningMedian
from algorithms.engine.tree import ERROR, GINI, NEWTON, Forest, TreeParams
from algorithms.engine.weights import EPSILON, count_draws, normalize_weights, scale_weights
from algorithms.parameters import accept_options, document_parameters
from algorithms.validation import Dataset

# Each maps a row's error, as a fraction of the largest error, to its loss in [0, 1].
R2_LOSSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda fraction: fraction,
    "square": np.square,
    "exponential": lambda fraction: -np.expm1(-fraction),
}

# Reweighting leaves the previous tree's error exactly at chance level, up to this rounding error.
_CHANCE_TOLERANCE = 1e-12
_MAX_DRAWS_PER_ROW = 16  # bounds the bootstrap's size for large weights
_MEDIAN_BATCH_ROWS = 248
_MIN_BATCH_STAGES = 64
_MAX_BATCH_MEDIANS = 2**22


class Round(NamedTuple):
    """The result of one boosting round."""

    votes: np.ndarray  # [node, class], or [node] if there is one output
    error: float
    alpha: float


def boost_samme(
    grower: ClassificationTreeGrower, y: np.ndarray, weight: np.ndarray, learning_rate: float
) -> Iterator[Round]:
    """Yield rounds in which each leaf votes for one class, with a weight α that falls with error.

    `y` holds the class indices. `weight` sums to 1, and is updated in place.
    """
    K, total_alpha = int(y.max()) + 1, 0.0
    vote_coding, error_coding = np.where(np.eye(K), 1.0, -1 / (K - 1)), 1 - np.eye(K)
    while True:
        class_weights = grower.grow_tree(weight)  # [leaf, class]
        majority = class_weights.astype(np.float32).argmax(axis=1)  # float32 keeps ties tied
        votes, is_wrong = vote_coding.take(majority, axis=0), error_coding.take(majority, axis=0)
        error = float((class_weights * is_wrong).sum())

        if error >= 1 - 1 / K - _CHANCE_TOLERANCE:  # no better than chance: keep only a first tree
            if not total_alpha:
                yield Round(0 * votes, error, 0.0)
            return
        if error == 0:  # α would be infinite: give the tree more weight than all others together
            yield Round((total_alpha + 1) * votes, error, total_alpha + 1)
            return

        alpha = learning_rate * 0.5 * (math.log((1 - error) / error) + math.log(K - 1))
        total_alpha += alpha
        yield Round(alpha * votes, error, alpha)
        # exp(−α·y·h(x)), divided by exp(α) so that it cannot overflow.
        scale_weights(weight, grower.leaves, y, np.maximum(is_wrong, math.exp(-2 * alpha)))
        normalize_weights(weight)


def boost_samme_r(
    grower: ClassificationTreeGrower, y: np.ndarray, weight: np.ndarray, learning_rate: float
) -> Iterator[Round]:
    """Yield rounds in which each leaf votes with its log class probabilities.

    The arguments are those of `boost_samme`.
    """
    K = int(y.max()) + 1
    while True:
        class_weights = grower.grow_tree(weight)
        leaf_weights = class_weights.sum(axis=1, keepdims=True)
        error = float((leaf_weights[:, 0] - class_weights.max(axis=1)).sum())

        log_p = np.log(np.maximum(class_weights / np.maximum(leaf_weights, 1e-300), EPSILON))
        h = (K - 1) * (log_p - log_p.sum(axis=1, keepdims=True) / K)
        yield Round(learning_rate * h, error, learning_rate)
        if error == 0:
            return
        exponent = np.clip(-learning_rate * h / (K - 1), -600, 600)
        scale_weights(weight, grower.leaves, y, np.exp(exponent))
        normalize_weights(weight)


def boost_r2(
    grower: GradientTreeGrower,
    bootstrap: Bootstrap,
    train: Dataset,
    learning_rate: float,
    loss: str,
) -> Iterator[Round]:
    """Yield rounds that each fit a weighted `bootstrap` sample of `train`.

    Rows with a low `loss`, which is a key of `R2_LOSSES`, lose weight.
    """
    weight, total_alpha = normalize_weights(train.get_weights().copy()), 0.0
    center = (weight * train.y).sum()  # sums of centered targets keep more digits
    y = train.y - center
    tolerance = 1e-12 * np.abs(y).max()
    while True:
        means = grower.grow_regression_tree(y, bootstrap.draw_counts(weight))
        residuals = np.abs(means.take(grower.leaves) - y)
        max_residual = residuals.max()
        if max_residual <= tolerance:  # α would be infinite: outweigh all other trees together
            yield Round(center + means, 0.0, total_alpha + learning_rate)
            return

        losses = R2_LOSSES[loss](residuals / max_residual)
        error = float((weight * losses).sum())
        if error >= 0.5:  # α would be negative: keep only a first tree
            if not total_alpha:
                yield Round(center + means, error, learning_rate)
            return

        beta = error / (1 - error)
        alpha = learning_rate * math.log(1 / beta)
        total_alpha += alpha
        yield Round(center + means, error, alpha)
        weight = normalize_weights(weight * np.exp(alpha * (losses - losses.max())))  # β^(1 − loss)


class Bootstrap:
    """Draws rows of `dataset` with replacement, in proportion to their weights, seeded by `rng`.

    A row of weight 2 is equivalent to two copies of it, whatever the order of the rows.
    """

    def __init__(self, dataset: Dataset, rng: np.random.RandomState) -> None:
        row_count, total_weight = len(dataset.y), dataset.get_weights().sum()
        self._draw_count = round(np.clip(total_weight, row_count, _MAX_DRAWS_PER_ROW * row_count))
        # Sort the rows by a hash of their values, so that their original order has no effect.
        values = np.nan_to_num(np.arcsinh(dataset.X, dtype=float), posinf=1e3, neginf=-1e3)
        row_hashes = np.sum([column * math.sqrt(j) for j, column in enumerate(values.T, 2)], 0)
        self._order = np.lexsort((row_hashes, dataset.y))
        self._rng = np.random.default_rng(rng.randint(2**62, dtype=np.int64))

    def draw_counts(self, weight: np.ndarray) -> np.ndarray:
        """Draw one sample under the row weights `weight`; return how often each row occurs."""
        counts = np.empty(len(weight))
        spacings = self._rng.standard_exponential(self._draw_count + 1)
        count_draws(weight, self._order, spacings, counts)
        return counts


class BaseAdaBoost(BaseTreeEnsemble):
    """After `fit`, `estimator_errors_` and `estimator_weights_` hold each round's ε and α."""

    _per_round_attributes = ("estimator_errors_", "estimator_weights_")

    def _run_rounds(
        self,
        rounds: Iterator[Round],
        grower: TreeGrower,
        valid: Dataset | None,
        should_stop: Callback,
    ) -> Forest:
        self._training_state = state = TrainingState(grower.trees, self._baseline, valid)
        errors: list[float] = []
        alphas: list[float] = []
        self.estimator_weights_: Any = alphas  # `predict_validation` reads it during the loop
        for votes, error, alpha in itertools.islice(rounds, self.n_estimators):
            state.rounds.append([votes])
            errors.append(error)
            alphas.append(alpha)
            if should_stop(len(errors)):
                break
        self.n_estimators_ = len(errors)
        self.estimator_errors_, self.estimator_weights_ = np.array(errors), np.array(alphas)
        return state.build_forest()

    def _get_node_gains(self) -> np.ndarray:
        """Return the gains, scaled so that each tree's sum to its α."""
        trees, gains = self._forest.get_tree_indices(), self._forest.nodes["gain"]
        totals = np.bincount(trees, gains)
        return gains * (self.estimator_weights_ / np.where(totals > 0, totals, 1))[trees]


@document_parameters
@dataclass(repr=False, eq=False)
class AdaBoostClassifier(BaseClassifier, BaseAdaBoost):
    """AdaBoost with decision trees, by default stumps."""

    n_estimators: int = 50
    _: KW_ONLY
    learning_rate: float = 1.0
    algorithm: str = "SAMME"
    criterion: str | None = None
    max_depth: int | None = 1
    max_bins: int | None = None
    categorical_features: Any = "from_dtype"
    random_state: Any = None

    def _fit_forest(self, train: Dataset, valid: Dataset | None, should_stop: Callback) -> Forest:
        is_discrete, class_count = self.algorithm == "SAMME", len(self.classes_)
        self._averages_votes, self._log_odds_scale = is_discrete, 1 / (class_count - 1)
        self._baseline = np.zeros(1 if class_count == 2 else class_count)
        if class_count > 2:  # histograms are built class by class
            train = train.take_rows(np.argsort(train.y, kind="stable"))
        criterion = self.criterion or ("error" if self.max_depth == 1 and is_discrete else "gini")
        params = TreeParams(GINI if criterion == "gini" else ERROR, self._resolve_max_depth())
        pool = ThreadPool()
        grower = ClassificationTreeGrower(self._bin_dataset(train, pool), params, pool, train.y)
        weight = normalize_weights(train.get_weights().copy())
        boost = boost_samme if is_discrete else boost_samme_r
        rounds = boost(grower, train.y, weight, float(self.learning_rate))
        if class_count == 2:  # one score suffices: the second class's margin
            rounds = (
                Round(votes[:, 1] - votes[:, 0], error, alpha) for votes, error, alpha in rounds
            )
        return self._run_rounds(rounds, grower, valid, should_stop)


@document_parameters
@dataclass(repr=False, eq=False)
class AdaBoostRegressor(BaseRegressor, BaseAdaBoost):
    """AdaBoost.R2 with regression trees. It predicts the weighted median of the trees."""

    n_estimators: int = 50
    _: KW_ONLY
    learning_rate: float = 1.0
    loss: str = "linear"
    max_depth: int | None = 3
    max_bins: int | None = None
    categorical_features: Any = "from_dtype"
    random_state: Any = None

    _loss_constraint = accept_options(*R2_LOSSES)

    def _fit_forest(self, train: Dataset, valid: Dataset | None, should_stop: Callback) -> Forest:
        self._baseline = np.zeros(1)
        params, pool = TreeParams(NEWTON, self._resolve_max_depth()), ThreadPool()
        grower = GradientTreeGrower(self._bin_dataset(train, pool), params, pool)
        bootstrap = Bootstrap(train, check_random_state(self.random_state))
        rounds = boost_r2(grower, bootstrap, train, float(self.learning_rate), self.loss)
        return self._run_rounds(rounds, grower, valid, should_stop)

    def _compute_validation_scores(self) -> np.ndarray:
        state = self._training_state
        return next(self._iter_medians(state.build_forest(), state.X_val, [len(state.rounds)]))

    def _iter_scores(self, X: Any, rounds: Iterable[int] | None) -> Iterator[np.ndarray]:
        forest = self._forest
        return self._iter_medians(forest, self._validate_matrix(X), self._resolve_rounds(rounds))

    def _iter_medians(self, forest: Forest, X: Any, rounds: list[int]) -> Iterator[np.ndarray]:
        alphas = np.asarray(self.estimator_weights_)
        running_median = RunningMedian(forest.values, alphas / alphas[0])
        rank_forest = forest._replace(values=running_median.node_ranks)
        batch_size = max(_MIN_BATCH_STAGES, _MAX_BATCH_MEDIANS // len(X))
        for batch in itertools.batched(rounds, batch_size, strict=False):
            medians = np.empty((len(batch), len(X)))
            predictor = Predictor(rank_forest.slice_trees(0, batch[-1]), X.shape[1])
            for start in range(0, len(X), _MEDIAN_BATCH_ROWS):
                rows = slice(start, start + _MEDIAN_BATCH_ROWS)
                ranks = np.zeros((batch[-1], len(X[rows])))
                predictor.add_predictions(ranks, X[rows], ThreadPool())
                medians[:, rows] = running_median.compute_medians(ranks, np.array(batch))
            yield from medians[:, np.newaxis]
