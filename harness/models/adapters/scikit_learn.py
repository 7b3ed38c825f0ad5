"""Adapters for scikit-learn's boosters and its random forest."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.features.encoding import InputCapabilities
from harness.models.adapters.base import (
    MATCHED_BINS,
    MATCHED_L2,
    Adapter,
    Capabilities,
    EstimatorContext,
    LabeledRows,
    ParamSchema,
    ScoreExplainer,
    infer_task,
)
from harness.models.column_params import (
    ColumnLayout,
    translate_class_weights,
    translate_column_lists,
    translate_monotonic_constraints,
)
from harness.models.estimator_spec import Params
from harness.models.monitor import TrainingMonitor, get_active_time
from harness.models.target_scaler import TargetScaler
from harness.records import LEARNING_RATE, TaskType

if TYPE_CHECKING:
    from algorithms.shapley import Tree

_MEDIAN_CHUNK_VALUES = 2**20
_FOREST_STEP = 5  # trees between two checks of a forest's time limit
# The losses of the residuals, each with the power of the target's unit in which it is measured.
_LOSS_POWERS = {
    "squared_error": 2,
    "friedman_mse": 2,
    "huber": 2,
    "absolute_error": 1,
    "quantile": 1,
}
_PRUNING_PARAMS = ("min_impurity_decrease", "ccp_alpha")


class _StopFitError(Exception):
    """Ends a fit from a hook whose return value is ignored."""


def _translate_interaction_constraints(param: str, params: Params, layout: ColumnLayout) -> Any:
    """HistGradientBoosting moves categorical columns first, and applies the indexes afterwards."""
    order = sorted(
        range(layout.column_count), key=lambda index: index not in layout.native_categorical
    )
    new_index = {old: new for new, old in enumerate(order)}
    indexes = {name: [new_index[old] for old in span] for name, span in layout.indexes.items()}
    return translate_column_lists(param, params, replace(layout, indexes=indexes))


def _get_estimator_paths(prefix: str) -> dict[TaskType, str]:
    return {
        "classification": f"sklearn.ensemble.{prefix}Classifier",
        "regression": f"sklearn.ensemble.{prefix}Regressor",
    }


_SCHEMA = ParamSchema(
    leaves_param="max_leaf_nodes",
    column_params={
        "monotonic_cst": translate_monotonic_constraints,
        "interaction_cst": _translate_interaction_constraints,
        "class_weight": translate_class_weights,
    },
)


class _ScikitLearnAdapter(Adapter):
    capabilities = Capabilities(InputCapabilities())
    schema = _SCHEMA

    def _on_round_end(
        self, estimator: Any, round_count: int, valid: LabeledRows | None, monitor: TrainingMonitor
    ) -> bool:
        """Record a round of the partly fitted `estimator`, and return whether its fit must end."""
        if not monitor.record_round(round_count) or valid is None:
            return False

        def predict_validation(tree_counts: Sequence[int]) -> Iterator[np.ndarray]:
            model = self.truncate(estimator, round_count)
            return self.staged_predict(model, valid.X, infer_task(model), tree_counts)

        return monitor.should_stop(predict_validation, is_incremental=False)


class SklearnAdaBoost(_ScikitLearnAdapter):
    """SAMME, and AdaBoost.R2 for regression. `max_depth` is that of the weak learner."""

    name = "sklearn_adaboost"
    family = "adaboost"
    estimators = _get_estimator_paths("AdaBoost")
    schema = replace(_SCHEMA, default_size=50, axis_params={LEARNING_RATE: LEARNING_RATE})

    def get_param_names(self, task: TaskType) -> Mapping[str, str]:
        return {**super().get_param_names(task), "max_depth": "max_depth"}

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        params = {
            "estimator__max_depth" if name == "max_depth" else name: value
            for name, value in super().build_params(params, context).items()
        }
        if params.get("estimator") or not any(name.startswith("estimator__") for name in params):
            return params
        # The default weak learner takes parameters only if it is constructed explicitly.
        suffix, depth = ("Classifier", 1) if context.task == "classification" else ("Regressor", 3)
        tree = {"estimator": f"sklearn.tree.DecisionTree{suffix}", "params": {"max_depth": depth}}
        return params | {"estimator": tree}

    def needs_calibration(self, params: Params) -> bool:
        return True

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        learner = params.get("estimator")
        if not learner:
            return params
        if not learner["estimator"].startswith("sklearn.tree."):
            return None
        rescaled = _rescale_tree_params(learner["params"], scaler)
        return None if rescaled is None else params | {"estimator": learner | {"params": rescaled}}

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        boost = estimator._boost

        def boost_and_record(index: int, *arguments: Any) -> Any:
            sample_weight, estimator_weight, error = boost(index, *arguments)
            if sample_weight is not None:  # None ends boosting
                # `fit` stores these only after this hook returns, and validation needs them now.
                estimator.estimator_weights_[index] = estimator_weight
                estimator.estimator_errors_[index] = error
                if self._on_round_end(estimator, index + 1, valid, monitor):
                    raise _StopFitError
            return sample_weight, estimator_weight, error

        with _patch_method(estimator, "_boost", boost_and_record), suppress(_StopFitError):
            estimator.fit(train.X, train.y, train.weight)
        return estimator

    def staged_predict(
        self, model: Any, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        if task == "classification":
            return super().staged_predict(model, X, task, tree_counts)
        # AdaBoostRegressor.staged_predict takes quadratic time in the number of rounds.
        stages = np.empty((len(tree_counts), len(X)))
        chunk_size = max(1, _MEDIAN_CHUNK_VALUES // len(model.estimators_))
        for start in range(0, len(X), chunk_size):
            chunk = slice(start, start + chunk_size)
            rows = X[chunk].astype(np.float32)
            stages[:, chunk] = list(_iter_weighted_medians(model, rows, tree_counts))
        return iter(stages)

    def truncate(self, model: Any, tree_count: int) -> Any:
        attributes = ("estimators_", "estimator_weights_", "estimator_errors_")
        return _slice_attributes(model, attributes, tree_count)

    def create_explainer(self, model: Any, task: TaskType) -> ScoreExplainer | None:
        if not hasattr(model.estimators_[0], "tree_"):
            return None
        weights = model.estimator_weights_ / model.estimator_weights_.sum()
        trees = []
        for learner, weight in zip(model.estimators_, weights, strict=False):
            values = learner.tree_.value[:, 0]
            if task == "classification":  # each leaf votes, on the scale of the softmax's input
                count = model.n_classes_
                votes = np.where(np.eye(count)[values.argmax(axis=1)], 1, -1 / (count - 1))
                values = 2 * votes[:, 1:] if count == 2 else votes / (count - 1)
            trees.append(_convert_tree(learner, weight * values))
        # The regressor's weighted median is no sum, so the weighted mean stands in for it.
        return ScoreExplainer(_create_explain_function(trees), is_exact=task == "classification")


class SklearnGradientBoosting(_ScikitLearnAdapter):
    """Gradient boosting on exact thresholds."""

    name = "sklearn_gbm"
    estimators = _get_estimator_paths("GradientBoosting")

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"loss": "absolute_error"},
            "huber": {"loss": "huber"},
            "quantile": {"loss": "quantile", "alpha": quantile},
        }

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        return _rescale_booster_params(params, scaler)

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        def on_round_end(index: int, *_: Any) -> bool:
            return self._on_round_end(estimator, index + 1, valid, monitor)

        return estimator.fit(train.X, train.y, train.weight, monitor=on_round_end)

    def truncate(self, model: Any, tree_count: int) -> Any:
        return _slice_attributes(model, ("estimators_", "train_score_"), tree_count)

    def create_explainer(self, model: Any, task: TaskType) -> ScoreExplainer | None:
        if model.init not in (None, "zero"):
            return None
        trees = [
            _convert_tree(learner, model.learning_rate * learner.tree_.value[:, 0], output)
            for (_, output), learner in np.ndenumerate(model.estimators_)
        ]
        explain_trees = _create_explain_function(trees)
        predict_score = model.decision_function if task == "classification" else model.predict
        scale = 2 if model.loss == "exponential" else 1  # whose score is half the log-odds

        def explain(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            contributions, _ = explain_trees(X)
            base = predict_score(X[:1]).ravel() - contributions[0].sum(axis=1)
            return scale * contributions, np.tile(scale * base, (len(X), 1))

        return ScoreExplainer(explain)


class SklearnHistGradientBoosting(_ScikitLearnAdapter):
    """Histogram gradient boosting, the reference for `profile=matched`."""

    name = "sklearn_hist_gbm"
    estimators = _get_estimator_paths("HistGradientBoosting")
    capabilities = Capabilities(
        InputCapabilities(native_missing=True, native_categories=True, max_levels=MATCHED_BINS)
    )
    schema = replace(
        _SCHEMA,
        size_param="max_iter",
        axis_params={LEARNING_RATE: LEARNING_RATE, "max_depth": "max_depth"},
    )

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"loss": "absolute_error"},
            "quantile": {"loss": "quantile", "quantile": quantile},
            "poisson": {"loss": "poisson"},
        }

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        params = super().build_params(params, context)
        if not context.is_matched:
            return params
        matched = {
            "max_leaf_nodes": None,
            "min_samples_leaf": 1,
            "l2_regularization": MATCHED_L2,
            "max_bins": MATCHED_BINS,
            "early_stopping": False,
        }
        return matched | params

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        if params.get("tol") and params.get("scoring", "loss") != "loss":
            return None  # `tol` is in the scorer's units
        return _rescale_booster_params(params, scaler)

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        def on_round_end(_: float) -> None:
            if self._on_round_end(estimator, estimator.n_iter_, valid, monitor):
                raise _StopFitError

        if train.categorical:
            estimator.set_params(categorical_features=list(train.categorical))
        hook = _patch_method(estimator, "_print_iteration_stats", on_round_end)
        with hook, suppress(_StopFitError):
            estimator.set_params(verbose=2).fit(train.X, train.y, train.weight)
        # An interrupted fit leaves this flag set, and `predict` would treat its input as binned.
        vars(estimator).pop("_in_fit", None)
        return estimator.set_params(verbose=0)

    def get_tree_count(self, model: Any) -> int:
        return model.n_iter_

    def truncate(self, model: Any, tree_count: int) -> Any:
        return _slice_attributes(model, ("_predictors",), tree_count)

    def create_explainer(self, model: Any, task: TaskType) -> ScoreExplainer:
        from algorithms.shapley import TreeExplainer

        trees = [
            _convert_hist_tree(predictor, output)
            for predictors in model._predictors
            for output, predictor in enumerate(predictors)
        ]
        explainer = TreeExplainer(trees, model._baseline_prediction)
        # The trees' columns are those of `_preprocess_X`, which moves the categorical ones first.
        is_categorical = model.is_categorical_
        if is_categorical is None:
            is_categorical = np.zeros(model.n_features_in_, dtype=bool)
        new_indexes = np.argsort(~is_categorical, kind="stable").argsort()

        def explain(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            contributions, base = explainer.explain(model._preprocess_X(X, reset=False))
            return contributions[:, :, new_indexes], base

        return ScoreExplainer(explain)


class RandomForest(_ScikitLearnAdapter):
    """The random forest. It has no callback, so `warm_start` grows it between checkpoints."""

    name = "random_forest"
    family = "bagging"
    estimators = _get_estimator_paths("RandomForest")
    capabilities = Capabilities(InputCapabilities(native_missing=True))
    schema = replace(_SCHEMA, axis_params={})

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"criterion": "absolute_error"},
            "poisson": {"criterion": "poisson"},
        }

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        return {"random_state": context.seed, "n_jobs": context.threads} | params

    def is_staged(self, params: Params) -> bool:
        return not params.get("oob_score")

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        return _rescale_tree_params(params, scaler)

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        sizes, last = list(monitor.checkpoints), monitor.checkpoints[-1]
        if valid is not None and len(sizes) == 1 and not estimator.oob_score:
            steps = (1, 2, 3, *range(_FOREST_STEP, last, _FOREST_STEP))
            sizes = [size for size in steps if size < last] + sizes
        X = train.X.astype(np.float32)
        overhead_s = 0.0
        estimator.set_params(warm_start=True)
        for size in sizes:
            monitor.exclude_time(overhead_s)
            estimator.set_params(n_estimators=size).fit(X, train.y, train.weight)
            if self._on_round_end(estimator, size, valid, monitor) or size == last:
                break
            if not overhead_s:  # each later call validates the input again; time one that adds none
                with monitor.pause(), warnings.catch_warnings(action="ignore"):
                    start_time = get_active_time()
                    estimator.fit(X, train.y, train.weight)
                    overhead_s = get_active_time() - start_time
        # Several threads would sum the trees' predictions in a nondeterministic order.
        return estimator.set_params(n_jobs=1, warm_start=False)

    def staged_predict(
        self, model: Any, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        X = X.astype(np.float32)
        requested = set(tree_counts)
        total = np.zeros(1)
        for count, tree in enumerate(model.estimators_, start=1):
            total = total + self.predict(tree, X, task)
            if count in requested:
                yield total / count

    def truncate(self, model: Any, tree_count: int) -> Any:
        truncated = _slice_attributes(model, ("estimators_",), tree_count)
        return truncated.set_params(n_estimators=tree_count)

    def create_explainer(self, model: Any, task: TaskType) -> ScoreExplainer:
        first_class = 1 if task == "classification" and model.n_classes_ == 2 else 0
        trees = [
            _convert_tree(learner, learner.tree_.value[:, 0, first_class:] / len(model.estimators_))
            for learner in model.estimators_
        ]
        return ScoreExplainer(_create_explain_function(trees))


def _convert_tree(learner: Any, values: np.ndarray, first_output: int = 0) -> Tree:
    """Convert the decision tree `learner`, with `values[node, output]` in place of its own."""
    from algorithms.shapley import Tree

    tree = learner.tree_
    return Tree(
        left=tree.children_left,
        right=tree.children_right,
        column=tree.feature,
        threshold=tree.threshold,
        missing_goes_right=tree.missing_go_to_left == 0,
        cover=tree.weighted_n_node_samples,
        values=values,
        first_output=first_output,
    )


def _convert_hist_tree(predictor: Any, output: int) -> Tree:
    from algorithms.shapley import Tree

    nodes = predictor.nodes
    is_categorical, missing_goes_right = (
        nodes["is_categorical"] == 1,
        nodes["missing_go_to_left"] == 0,
    )
    bitsets = predictor.raw_left_cat_bitsets[nodes["bitset_idx"][is_categorical]]
    goes_left = np.unpackbits(bitsets.astype("<u4").view(np.uint8), axis=1, bitorder="little")
    return Tree(
        left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
        right=nodes["right"],
        column=nodes["feature_idx"],
        threshold=nodes["num_threshold"],
        missing_goes_right=missing_goes_right,
        cover=nodes["count"],
        values=nodes["value"][:, np.newaxis],
        first_output=output,
        category_set=np.where(is_categorical, is_categorical.cumsum() - 1, -1),
        right_categories=np.column_stack([missing_goes_right[is_categorical], goes_left == 0]),
    )


def _create_explain_function(
    trees: list[Tree],
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Explain the sum of decision `trees`, which compare their input in float32."""
    from algorithms.shapley import TreeExplainer

    output_count = max(tree.first_output + tree.values.shape[1] for tree in trees)
    explainer = TreeExplainer(trees, np.zeros(output_count))
    return lambda X: explainer.explain(X.astype(np.float32))


def _rescale_tree_params(params: Params, scaler: TargetScaler) -> Params | None:
    """Rescale the `params` of a forest or of a single tree."""
    power = _LOSS_POWERS.get(params.get("criterion", "squared_error"))
    return scaler.rescale_params(params, dict.fromkeys(_PRUNING_PARAMS, power)) if power else None


def _rescale_booster_params(params: Params, scaler: TargetScaler) -> Params | None:
    power = _LOSS_POWERS.get(params.get("loss", "squared_error"))
    if not power or params.get("init"):
        return None
    # The trees are fitted to the gradients by least squares.
    powers = {"tol": power} | dict.fromkeys(_PRUNING_PARAMS, 2 * (power - 1))
    return scaler.rescale_params(params, powers)


def _iter_weighted_medians(
    model: Any, X: np.ndarray, tree_counts: Sequence[int]
) -> Iterator[np.ndarray]:
    predictions = np.column_stack([tree.predict(X) for tree in model.estimators_])
    rows = np.arange(len(X))
    for tree_count in tree_counts:
        order = np.argsort(predictions[:, :tree_count], axis=1)
        cumulative_weight = model.estimator_weights_[order].cumsum(axis=1)
        median_index = (cumulative_weight >= 0.5 * cumulative_weight[:, -1:]).argmax(axis=1)
        yield predictions[rows, order[rows, median_index]]


def _slice_attributes(model: Any, attributes: Sequence[str], length: int) -> Any:
    """Return a shallow copy of `model` with the first `length` items of each of `attributes`."""
    sliced = copy.copy(model)
    for name in attributes:
        setattr(sliced, name, getattr(model, name)[:length])
    return sliced


@contextmanager
def _patch_method(estimator: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of this instance, and restore it so that `estimator` can be pickled."""
    setattr(estimator, name, replacement)
    try:
        yield
    finally:
        delattr(estimator, name)
