"""Gradient boosting: start from the best constant, and fit each tree to the loss's gradients."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_random_state

from algorithms import losses
from algorithms.base import BaseClassifier, BaseRegressor, BaseTreeEnsemble, Callback, TrainingState
from algorithms.engine.grower import GradientTreeGrower
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.tree import NEWTON, Forest, TreeParams
from algorithms.parameters import CUSTOM_LOSS, accept_options, document_parameters
from algorithms.validation import Dataset

Rounds = Iterator[list[np.ndarray]]  # for each round, the node values of each of its trees


def boost_tree_per_output(
    grower: GradientTreeGrower,
    loss: losses.Loss,
    raw: np.ndarray,
    learning_rate: float,
    max_step: float | None,
) -> Rounds:
    """Yield rounds of one tree for each output.

    Args:
        grower: Grows the trees.
        loss: The loss on the training rows.
        raw: The training scores [output, row], which are updated in place.
        learning_rate: Multiplies each leaf value.
        max_step: The maximum magnitude of a leaf value after that, or None.
    """
    while True:
        grower.resample_rows()
        loss.start_round(raw)
        values = []
        for output, scores in enumerate(raw):
            loss.compute_derivatives(scores, output, grower.derivatives)
            steps = grower.grow_tree()
            if loss.has_line_search:
                steps = loss.search_steps(scores, grower.in_bag_rows, grower.leaves, len(steps))
            steps *= learning_rate
            loss.limit_steps(steps, grower.node_sums)
            _clip_steps(steps, max_step)
            grower.update_scores(scores, steps)
            values.append(steps)
        yield values


def boost_multi_output_tree(
    grower: GradientTreeGrower,
    loss: losses.MultinomialLogLoss,
    raw: np.ndarray,
    learning_rate: float,
    max_step: float | None,
    rng: np.random.Generator,
) -> Rounds:
    """Yield rounds of one tree whose leaves hold a value for each class.

    The tree is grown on a one-dimensional sketch of the gradients: their projection on a direction
    drawn from `rng`. The other arguments are those of `boost_tree_per_output`.
    """
    l2_regularization, min_hessian = grower.params.l2_regularization, grower.params.min_hessian
    while True:
        grower.resample_rows()
        loss.sketch_derivatives(raw, rng.standard_normal(len(raw)), grower.derivatives)
        node_count = len(grower.grow_tree())
        G, H = loss.sum_leaf_derivatives(grower.in_bag_rows, grower.leaves, node_count)
        steps = -learning_rate * G / np.maximum(H + l2_regularization, min_hessian)  # [class, node]
        _clip_steps(steps, max_step)
        for scores, class_steps in zip(raw, steps, strict=True):
            grower.update_scores(scores, class_steps)
        yield [steps.T.copy()]


def _clip_steps(steps: np.ndarray, max_step: float | None) -> None:
    if max_step is not None:
        steps.clip(-max_step, max_step, out=steps)


class EarlyStopping:
    """Tracks `loss` on the rows `valid`, and stops after `n_iter_no_change` rounds without gain.

    Attributes:
        losses: The validation loss after each round so far.
        best_round: The round with the lowest loss, counted from 1.
    """

    def __init__(self, valid: Dataset, loss: losses.Loss, n_iter_no_change: int) -> None:
        if valid.y.dtype.kind == "i" and valid.y.min() < 0:
            raise ValueError("y_val has a class that y lacks, so the validation loss is infinite.")
        self._valid, self._loss, self._n_iter_no_change = valid, loss, n_iter_no_change
        self._best_raw, self._best_loss = np.empty(0), np.inf
        self.losses: list[float] = []
        self.best_round = 1

    def should_stop(self, raw: np.ndarray) -> bool:
        """Record the validation scores `raw` of the next round; return whether to stop."""
        self.losses.append(self._compute_mean_loss(raw))
        if self._loss.is_round_dependent and len(self.losses) > 1:
            self._best_loss = self._compute_mean_loss(self._best_raw)
        if len(self.losses) == 1 or self.losses[-1] < self._best_loss:
            self.best_round, self._best_raw = len(self.losses), raw.copy()
            self._best_loss = self.losses[-1]
        return len(self.losses) - self.best_round >= self._n_iter_no_change

    def _compute_mean_loss(self, raw: np.ndarray) -> float:
        row_losses = self._loss.compute_row_losses(self._valid.y, raw)
        return float(np.average(row_losses, weights=self._valid.weight))


@dataclass(repr=False, eq=False)
class BaseGradientBoosting(BaseTreeEnsemble):
    """The parameters and the fit that the classifier and the regressor share."""

    n_estimators: int = 100
    _: KW_ONLY
    loss: Any = None
    learning_rate: float = 0.1
    max_depth: int | None = 3
    max_leaf_nodes: int | None = None
    max_bins: int | None = 255
    splitter: str = "best"
    subsample: float = 1.0
    max_features: float | str | None = None
    min_samples_leaf: int = 1
    l2_regularization: float = 0.0
    monotonic_cst: Any = None
    categorical_features: Any = "from_dtype"
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 10
    n_jobs: int | None = 1
    random_state: Any = None

    _per_round_attributes = ("validation_losses_",)

    def _create_loss(self, train: Dataset, pool: ThreadPool) -> losses.Loss:
        raise NotImplementedError

    def _start_boosting(
        self, grower: GradientTreeGrower, loss: losses.Loss, raw: np.ndarray, seed: int
    ) -> Rounds:
        return boost_tree_per_output(grower, loss, raw, float(self.learning_rate), None)

    def _fit_forest(self, train: Dataset, valid: Dataset | None, should_stop: Callback) -> Forest:
        rng = check_random_state(self.random_state)
        if self.early_stopping and valid is None:
            train, valid = self._split_validation_rows(train, rng)
        with self._create_thread_pool(train.X.size) as pool:
            loss = self._create_loss(train, pool)
            self._baseline = loss.compute_baseline()
            self._has_log_link, self._log_odds_scale = loss.has_log_link, loss.log_odds_scale
            params, seed = self._create_tree_params(train, loss), rng.randint(2**62, dtype=np.int64)
            data = self._bin_dataset(train, pool)
            grower = GradientTreeGrower(data, params, pool, train.weight, self.subsample, seed)
            self._training_state = state = TrainingState(grower.trees, self._baseline, valid)
            monitor = None
            if valid and self.early_stopping:
                monitor = EarlyStopping(valid, loss, self.n_iter_no_change)

            raw = np.repeat(self._baseline[:, np.newaxis], len(train.y), axis=1)
            rounds = self._start_boosting(grower, loss, raw, seed)
            for values in itertools.islice(rounds, self.n_estimators):
                state.rounds.append(values)
                has_converged = monitor and monitor.should_stop(state.update_validation_sums())
                is_stopped_by_callback = should_stop(len(state.rounds))
                if has_converged or is_stopped_by_callback:
                    break

        self.n_estimators_ = len(state.rounds)
        if monitor and not is_stopped_by_callback:
            self.n_estimators_ = monitor.best_round
        self.validation_losses_ = np.array(monitor.losses if monitor else [])
        return state.build_forest(0, self.n_estimators_)

    def _split_validation_rows(
        self, dataset: Dataset, rng: np.random.RandomState
    ) -> tuple[Dataset, Dataset]:
        """Return the training rows and the validation rows, stratified for a classifier."""
        fraction, labels = self.validation_fraction, dataset.y if is_classifier(self) else None
        try:
            train_rows, valid_rows = train_test_split(
                np.arange(len(dataset.y)), test_size=fraction, stratify=labels, random_state=rng
            )
        except ValueError as error:
            raise ValueError(
                f"Too few rows for early_stopping with validation_fraction={fraction}: {error}"
            ) from error
        if labels is not None and len(np.unique(labels[train_rows])) <= labels.max():
            raise ValueError(f"validation_fraction={fraction} leaves a class with no training row.")
        return dataset.take_rows(train_rows), dataset.take_rows(valid_rows)

    def _create_tree_params(self, train: Dataset, loss: losses.Loss) -> TreeParams:
        weight_scale = 1.0 if train.weight is None else min(1.0, train.weight.mean())
        return TreeParams(
            NEWTON,
            max_depth=self._resolve_max_depth(),
            max_leaf_nodes=self.max_leaf_nodes and int(self.max_leaf_nodes),
            max_features=self._resolve_max_features(),
            min_samples_leaf=int(self.min_samples_leaf),
            min_hessian=loss.get_min_hessian() * weight_scale,
            l2_regularization=float(self.l2_regularization),
            monotonic_cst=self._resolve_monotonic_cst(),
            has_random_thresholds=self.splitter == "random",
        )

    def _resolve_max_features(self) -> int | None:
        column_count, requested = self.n_features_in_, self.max_features
        if requested is None:
            return None
        if isinstance(requested, str):
            function = math.sqrt if requested == "sqrt" else math.log2
            return max(1, int(function(column_count)))
        if isinstance(requested, Integral):
            return int(requested)
        return max(1, int(requested * column_count))

    def _resolve_monotonic_cst(self) -> np.ndarray | None:
        signs, names = self.monotonic_cst, list(getattr(self, "feature_names_in_", ()))
        if signs is None:
            return None
        if isinstance(signs, dict):
            if unknown := [name for name in signs if name not in names]:
                raise ValueError(f"monotonic_cst names {unknown}, but X has no such column name.")
            signs = [signs.get(name, 0) for name in names or range(self.n_features_in_)]
        signs = np.array(list(signs), object)
        if signs.shape != (self.n_features_in_,) or not all(sign in (-1, 0, 1) for sign in signs):
            raise ValueError(
                f"monotonic_cst must give -1, 0 or 1 for each of the {self.n_features_in_} columns "
                f"of X; got {self.monotonic_cst!r}."
            )
        if columns := [names[j] if names else j for j in self._categories if signs[j]]:
            raise ValueError(f"monotonic_cst cannot constrain the categorical columns {columns}.")
        if not signs.any():
            return None
        if len(self._baseline) > 1:
            raise ValueError("monotonic_cst is not supported for more than two classes.")
        return signs.astype(np.int64)


@document_parameters
@dataclass(repr=False, eq=False, kw_only=True)
class GradientBoostingRegressor(BaseRegressor, BaseGradientBoosting):
    """Gradient-boosted trees for regression."""

    loss: Any = "squared_error"
    alpha: float = 0.9

    _loss_constraint = (
        accept_options("squared_error", "absolute_error", "huber", "quantile", "poisson")
        | CUSTOM_LOSS
    )

    def _create_loss(self, train: Dataset, pool: ThreadPool) -> losses.Loss:
        y, weight = train.y, train.get_weights()
        match self.loss:
            case "squared_error":
                return losses.SquaredError(y, weight, pool)
            case "absolute_error":
                return losses.AbsoluteError(y, weight, pool)
            case "huber":
                return losses.Huber(y, weight, pool, float(self.alpha))
            case "quantile":
                return losses.Quantile(y, weight, pool, float(self.alpha))
            case "poisson":
                return losses.Poisson(y, weight, pool)
        return losses.CustomLoss(y, weight, pool, self.loss)


@document_parameters
@dataclass(repr=False, eq=False, kw_only=True)
class GradientBoostingClassifier(BaseClassifier, BaseGradientBoosting):
    """Gradient-boosted trees for classification."""

    loss: Any = "log_loss"
    class_weight: Any = None
    max_step: float | None = 4.0
    multi_strategy: str = "one_output_per_tree"

    _loss_constraint = accept_options("log_loss", "exponential") | CUSTOM_LOSS

    def _create_loss(self, train: Dataset, pool: ThreadPool) -> losses.Loss:
        y, weight, class_count = train.y, train.get_weights(), len(self.classes_)
        if class_count > 2:
            if self.loss != "log_loss":
                raise ValueError(
                    f"Only binary classification is supported with loss={self.loss!r}, and y has "
                    f"{class_count} classes. Use loss='log_loss'."
                )
            return losses.MultinomialLogLoss(y, weight, pool)
        match self.loss:
            case "log_loss":
                return losses.BinomialLogLoss(y, weight, pool)
            case "exponential":
                return losses.Exponential(y, weight, pool)
        return losses.CustomLoss(y, weight, pool, self.loss)

    def _start_boosting(
        self, grower: GradientTreeGrower, loss: losses.Loss, raw: np.ndarray, seed: int
    ) -> Rounds:
        learning_rate = float(self.learning_rate)
        is_multi_output = self.multi_strategy == "multi_output_tree"
        if is_multi_output and isinstance(loss, losses.MultinomialLogLoss):
            rng = np.random.default_rng(seed)
            return boost_multi_output_tree(grower, loss, raw, learning_rate, self.max_step, rng)
        return boost_tree_per_output(grower, loss, raw, learning_rate, self.max_step)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss == "log_loss"
        return tags
