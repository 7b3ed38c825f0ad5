"""The adapter for LightGBM. Its scikit-learn estimators only hold the parameters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from harness.errors import InputError
from harness.models.adapters.base import (
    MATCHED_BINS,
    MATCHED_CATEGORY_SPLITS,
    MATCHED_L2,
    Adapter,
    EstimatorContext,
    LabeledRows,
    MarginAccumulator,
    ParamSchema,
    ScoreExplainer,
    expand_binary_probabilities,
    infer_task,
    split_base_values,
)
from harness.models.column_params import (
    ColumnLayout,
    translate_class_weights,
    translate_column_lists,
    translate_column_values,
    translate_monotonic_constraints,
)
from harness.models.estimator_spec import EstimatorSpec, Params
from harness.models.monitor import TrainingMonitor
from harness.models.target_scaler import HUBER_DELTA, TargetScaler
from harness.records import TaskType

# The objectives of the residuals, by the power of the target's unit that their gradients have.
_LINEAR_GRADIENT_OBJECTIVES = (
    "regression",
    "regression_l2",
    "l2",
    "mean_squared_error",
    "mse",
    "l2_root",
    "root_mean_squared_error",
    "rmse",
    "huber",
    "fair",
)
_UNITLESS_GRADIENT_OBJECTIVES = ("regression_l1", "l1", "mean_absolute_error", "mae", "quantile")
_RESIDUAL_OBJECTIVES = _LINEAR_GRADIENT_OBJECTIVES + _UNITLESS_GRADIENT_OBJECTIVES
_LOG_LINK_OBJECTIVES = ("poisson", "gamma", "tweedie")
_PROBABILITY_OBJECTIVES = (
    "binary",
    "cross_entropy",
    "xentropy",
    "multiclass",
    "softmax",
    "multiclassova",
    "multiclass_ova",
    "ova",
    "ovr",
)
_DEFAULT_LOSS_WIDTHS = {"huber": {"alpha": 0.9}, "fair": {"fair_c": 1.0}}
# LightGBM divides the Poisson step by exp(poisson_max_delta_step), which is about 2 by default and
# must exceed 1.
_FULL_POISSON_STEP = {"poisson_max_delta_step": 1e-9}


@dataclass(frozen=True)
class _Model:
    """A fitted booster, which unlike the scikit-learn wrapper can be truncated."""

    booster: Any
    threads: int
    has_log_link: bool

    def create_accumulator(self, X: np.ndarray, task: TaskType) -> MarginAccumulator:
        def predict_margin(start: int, stop: int) -> np.ndarray:
            return self.booster.predict(
                X, start, stop - start, raw_score=True, num_threads=self.threads
            )

        return MarginAccumulator(predict_margin, task, self.has_log_link)


def _translate_bin_counts(param: str, params: Params, layout: ColumnLayout) -> Any:
    return translate_column_values(param, params, layout, default=params.get("max_bin", 255))


class LightGBM(Adapter):
    """LightGBM. A round that finds no split adds no tree, so trees may be fewer than rounds."""

    name = "lightgbm"
    estimators = {
        "classification": "lightgbm.LGBMClassifier",
        "regression": "lightgbm.LGBMRegressor",
    }
    schema = ParamSchema(
        leaves_param="num_leaves",
        unlimited_depth={"max_depth": -1},
        column_params={
            "monotone_constraints": translate_monotonic_constraints,
            "interaction_constraints": translate_column_lists,
            "class_weight": translate_class_weights,
            "feature_contri": partial(translate_column_values, default=1),
            "max_bin_by_feature": _translate_bin_counts,
            "cegb_penalty_feature_lazy": partial(translate_column_values, default=0),
            "cegb_penalty_feature_coupled": partial(translate_column_values, default=0),
        },
    )

    def get_param_names(self, task: TaskType) -> Mapping[str, str]:
        return _get_canonical_names()

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"objective": "regression_l1"},
            "huber": {"objective": "huber", "alpha": HUBER_DELTA},
            "quantile": {"objective": "quantile", "alpha": quantile},
            "poisson": {"objective": "poisson", **_FULL_POISSON_STEP},
        }

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        defaults = {
            "random_state": context.seed,
            "n_jobs": context.threads,
            "verbose": -1,
            "subsample_freq": 1,  # without it, `subsample` is ignored
            # By default it times both histogram layouts, so the last digits vary between runs.
            "deterministic": True,
            "force_row_wise": True,
        }
        matched = _build_matched_params(params) if context.is_matched else {}
        return matched | defaults | params

    def check_params(
        self, estimator_spec: EstimatorSpec, task: TaskType, is_weighted: bool
    ) -> None:
        if estimator_spec.params.get("early_stopping_round"):
            raise InputError(
                "early_stopping_round is not supported. Remove it, and set n_estimators=auto."
            )
        objective = estimator_spec.params.get("objective")
        if task == "classification" and objective not in (None, *_PROBABILITY_OBJECTIVES):
            raise InputError(f"objective={objective} gives no class probabilities. Remove it.")

    def is_staged(self, params: Params) -> bool:
        # DART rescales earlier trees, and the other parameters change the link function.
        return (
            params.get("boosting_type", "gbdt") == "gbdt"
            and params.get("objective") in (None, *_RESIDUAL_OBJECTIVES, *_LOG_LINK_OBJECTIVES)
            and params.keys().isdisjoint(["sigmoid", "reg_sqrt", "pred_early_stop"])
        )

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        objective = params.get("objective") or "regression"
        if objective not in _RESIDUAL_OBJECTIVES:
            return None
        if params.get("reg_sqrt") or not params.get("boost_from_average", True):
            return None
        if any(name.startswith("cegb_penalty") for name in params):
            params = {"cegb_tradeoff": 1.0} | params  # it multiplies all of those penalties
        power = 1 if objective in _LINEAR_GRADIENT_OBJECTIVES else 0
        widths = _DEFAULT_LOSS_WIDTHS.get(objective, {})
        powers = {
            "min_split_gain": 2 * power,
            "cegb_tradeoff": 2 * power,
            "reg_alpha": power,
            "max_delta_step": power,
        }
        return scaler.rescale_params(widths | params, powers | dict.fromkeys(widths, 1))

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> _Model:
        import lightgbm

        task = infer_task(estimator)
        has_log_link = estimator.objective in _LOG_LINK_OBJECTIVES
        accumulator = None

        def on_round_end(state: Any) -> None:
            nonlocal accumulator
            booster = state.model
            if not monitor.record_round(state.iteration + 1, booster.current_iteration):
                return
            monitor.record_training_predictions(lambda: _get_training_predictions(booster, task))
            if valid is None:
                return
            if accumulator is None:
                model = _Model(booster, estimator.n_jobs, has_log_link)
                accumulator = model.create_accumulator(valid.X, task)
            if monitor.should_stop(accumulator.predict_stages):
                raise lightgbm.callback.EarlyStopException(state.iteration, [])

        booster = lightgbm.train(
            _build_native_params(estimator, train),
            lightgbm.Dataset(train.X, train.y, weight=_compute_row_weights(estimator, train)),
            estimator.n_estimators,
            keep_training_booster=True,  # or it copies the model through its text format
            callbacks=[on_round_end],
        )
        return _Model(booster, estimator.n_jobs, has_log_link)

    def get_tree_count(self, model: _Model) -> int:
        return model.booster.current_iteration()

    def predict(self, model: _Model, X: np.ndarray, task: TaskType) -> np.ndarray:
        prediction = model.booster.predict(X, num_threads=model.threads)
        return expand_binary_probabilities(prediction, task)

    def staged_predict(
        self, model: _Model, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        return model.create_accumulator(X, task).predict_stages(tree_counts)

    def truncate(self, model: _Model, tree_count: int) -> _Model:
        from lightgbm import Booster

        text = model.booster.model_to_string(num_iteration=tree_count)
        return replace(model, booster=Booster(model_str=text))

    def create_explainer(self, model: _Model, task: TaskType) -> ScoreExplainer | None:
        if model.booster.params.get("linear_tree"):  # `pred_contrib` does not support it
            return None

        def explain(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = model.booster.predict(X, pred_contrib=True, num_threads=model.threads)
            return split_base_values(values, X)

        return ScoreExplainer(explain)

    def dump_model(self, model: _Model) -> bytes:
        text = model.booster.model_to_string()
        return msgspec.msgpack.encode([text, model.threads, model.has_log_link])

    def load_model(self, content: bytes) -> _Model:
        from lightgbm import Booster

        text, threads, has_log_link = msgspec.msgpack.decode(content)
        return _Model(Booster(model_str=text), threads, has_log_link)


def _build_matched_params(params: Params) -> Params:
    matched: Params = {}
    depth = params.get("max_depth")
    if isinstance(depth, int) and depth > 0:
        matched["num_leaves"] = 2 ** min(depth, 17)  # LightGBM's limit
    if params.get("objective") == "poisson":
        matched |= _FULL_POISSON_STEP
    return matched | {
        "min_child_samples": 0,
        "min_data_in_bin": 1,
        "min_data_per_group": 1,  # the leaf minimum of categorical splits
        "cat_l2": 0,  # their penalty in addition to `reg_lambda`
        "reg_lambda": MATCHED_L2,
        "max_bin": MATCHED_BINS,
        **MATCHED_CATEGORY_SPLITS,
    }


def _build_native_params(estimator: Any, train: LabeledRows) -> Params:
    """Build the parameters that `estimator.fit` would pass to `lightgbm.train`."""
    # Without metric="None", `eval_train` would also compute the default metric.
    params = {"metric": "None"} | estimator.get_params(deep=False)
    for name in ("n_estimators", "class_weight", "importance_type"):
        del params[name]
    objective = "regression"
    if infer_task(estimator) == "classification":
        objective = "binary"
        if (class_count := int(train.y.max()) + 1) > 2:
            objective, params["num_class"] = "multiclass", class_count
    params["objective"] = params["objective"] or objective
    if train.categorical:
        params["categorical_column"] = list(train.categorical)
    return params


def _compute_row_weights(estimator: Any, train: LabeledRows) -> np.ndarray | None:
    """Multiply the sample weights by `estimator.class_weight`."""
    if estimator.class_weight is None:
        return train.weight
    from sklearn.utils.class_weight import compute_sample_weight

    class_weight = compute_sample_weight(estimator.class_weight, train.y)
    return class_weight if train.weight is None else class_weight * train.weight


@cache
def _get_canonical_names() -> dict[str, str]:
    """Map every parameter name and alias to the name that the scikit-learn wrapper uses."""
    from lightgbm import LGBMModel
    from lightgbm.basic import _ConfigAliases

    wrapper_params = [*LGBMModel().get_params(), "verbose"]
    names = {name: name for name in wrapper_params}
    for main_name, aliases in _ConfigAliases._get_all_param_aliases().items():
        canonical = next((alias for alias in aliases if alias in wrapper_params), main_name)
        names |= dict.fromkeys(aliases, canonical)
    return names


def _get_training_predictions(booster: Any, task: TaskType) -> np.ndarray:
    """Read the booster's cached predictions, which saves nearly half the duration of a fit."""
    captured = []

    def capture_predictions(predictions: np.ndarray, _: Any) -> list[Any]:
        captured.append(predictions.copy())
        return []

    booster.eval_train(capture_predictions)
    return expand_binary_probabilities(captured[0], task)
