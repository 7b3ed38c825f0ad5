"""The adapter for XGBoost. Its scikit-learn estimators only hold the parameters."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
    ParamSchema,
    ScoreExplainer,
    apply_inverse_link,
    expand_binary_probabilities,
    infer_task,
    split_base_values,
)
from harness.models.column_params import (
    ColumnLayout,
    translate_column_lists,
    translate_column_values,
    translate_monotonic_constraints,
)
from harness.models.estimator_spec import EstimatorSpec, Params
from harness.models.monitor import TrainingMonitor
from harness.models.target_scaler import HUBER_DELTA, TargetScaler
from harness.records import TaskType

# With fewer training rows, reading cached predictions costs more than predicting the rows again.
_MIN_ROWS_TO_READ_CACHE = 2000
_DART_PARAMS = ("rate_drop", "skip_drop", "one_drop", "sample_type", "normalize_type")
_OBJECTIVE_PARAMS = ("huber_slope", "quantile_alpha", "tweedie_variance_power")
_SQUARED_OBJECTIVES = ("reg:squarederror", "reg:linear", "reg:pseudohubererror")
_ABSOLUTE_OBJECTIVES = ("reg:absoluteerror", "reg:quantileerror")
_RESIDUAL_OBJECTIVES = _SQUARED_OBJECTIVES + _ABSOLUTE_OBJECTIVES
_LOG_LINK_OBJECTIVES = ("count:poisson", "reg:gamma", "reg:tweedie")
_PROBABILITY_OBJECTIVES = (
    "binary:logistic",
    "binary:hinge",
    "reg:logistic",
    "multi:softprob",
    "multi:softmax",
)
# The power of the target's unit that each penalty has under a squared loss.
_PENALTY_POWERS = {"gamma": 2, "reg_alpha": 1, "max_delta_step": 1}
_ALIASES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "nthread": "n_jobs",
    "seed": "random_state",
}


@dataclass(frozen=True)
class _Model:
    """A fitted booster, which unlike the scikit-learn wrapper can be truncated."""

    booster: Any
    missing: float
    threads: int
    predicts_labels: bool  # as multi:softmax does, instead of probabilities
    is_linear: bool


def _translate_monotone_constraints(param: str, params: Params, layout: ColumnLayout) -> Any:
    """XGBoost takes indexed constraints only as text, such as "(1, 0, -1)"."""
    value = translate_monotonic_constraints(param, params, layout)
    return f"({json.dumps(value)[1:-1]})" if isinstance(value, list) else value


def _translate_interaction_constraints(param: str, params: Params, layout: ColumnLayout) -> Any:
    value = translate_column_lists(param, params, layout)
    return json.dumps(value) if isinstance(value, list) else value


class XGBoost(Adapter):
    """XGBoost."""

    name = "xgboost"
    estimators = {"classification": "xgboost.XGBClassifier", "regression": "xgboost.XGBRegressor"}
    schema = ParamSchema(
        leaves_param="max_leaves",
        unlimited_depth={"max_depth": 0, "grow_policy": "lossguide"},
        column_params={
            "monotone_constraints": _translate_monotone_constraints,
            "interaction_constraints": _translate_interaction_constraints,
            "feature_weights": partial(translate_column_values, default=1),
        },
    )

    def get_param_names(self, task: TaskType) -> Mapping[str, str]:
        names = [*super().get_param_names(task), *_DART_PARAMS, *_OBJECTIVE_PARAMS]
        return {name: name for name in names} | _ALIASES

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"objective": "reg:absoluteerror"},
            "huber": {
                "objective": "reg:pseudohubererror",
                "huber_slope": HUBER_DELTA,
                # The hessian vanishes for large residuals, so the Newton step is unbounded.
                "max_delta_step": HUBER_DELTA,
            },
            "quantile": {"objective": "reg:quantileerror", "quantile_alpha": quantile},
            "poisson": {"objective": "count:poisson"},
        }

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        defaults: Params = {}
        if context.is_matched:
            defaults = {"min_child_weight": 0, "reg_lambda": MATCHED_L2, "max_bin": MATCHED_BINS}
            defaults |= MATCHED_CATEGORY_SPLITS
        defaults |= {"random_state": context.seed, "n_jobs": context.threads}
        return defaults | {"enable_categorical": True} | params

    def check_params(
        self, estimator_spec: EstimatorSpec, task: TaskType, is_weighted: bool
    ) -> None:
        if estimator_spec.params.get("early_stopping_rounds"):
            raise InputError(
                "early_stopping_rounds is not supported. Remove it, and set n_estimators=auto."
            )
        objective = estimator_spec.params.get("objective")
        if task == "classification" and objective not in (None, *_PROBABILITY_OBJECTIVES):
            raise InputError(
                f"objective={objective} gives no class probabilities. "
                "Use binary:logistic, or remove it."
            )

    def is_staged(self, params: Params) -> bool:
        # DART rescales earlier trees, and another objective may have another link function.
        return (
            params.get("booster", "gbtree") == "gbtree"
            and params.get("objective") in (None, *_RESIDUAL_OBJECTIVES, *_LOG_LINK_OBJECTIVES)
            and params.keys().isdisjoint(_DART_PARAMS)
        )

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        objective = params.get("objective") or "reg:squarederror"
        if objective not in _RESIDUAL_OBJECTIVES:
            return None
        if objective in _ABSOLUTE_OBJECTIVES and any(map(params.get, _PENALTY_POWERS)):
            return None  # the units of these objectives' gradients are not documented
        if objective == "reg:pseudohubererror":
            params = {"huber_slope": 1.0} | params
        if params.get("base_score") is not None:
            base_score = scaler.transform(np.array(params["base_score"], float))
            params = params | {"base_score": base_score.tolist()}
        return scaler.rescale_params(params, _PENALTY_POWERS | {"huber_slope": 1})

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> _Model:
        from xgboost import Booster

        task = infer_task(estimator)
        params = _build_native_params(estimator, train)
        train_matrix = _create_training_matrix(estimator, train)
        reads_cache = len(train.X) >= _MIN_ROWS_TO_READ_CACHE
        valid_matrix = None
        if valid is not None:
            with monitor.pause():
                valid_matrix = _create_matrix(valid.X, estimator.missing, estimator.n_jobs)

        def predict_validation(tree_counts: Sequence[int]) -> list[np.ndarray]:
            return [_predict_stage(booster, valid_matrix, task, count) for count in tree_counts]

        # `xgboost.train` would also run an empty evaluation each round, and copy the model.
        booster = Booster(params, [train_matrix])
        for index in range(estimator.n_estimators):
            booster.update(train_matrix, index)
            if not monitor.record_round(index + 1):
                continue
            if reads_cache:
                predict_training = partial(_predict_stage, booster, train_matrix, task, index + 1)
                monitor.record_training_predictions(predict_training)
            if monitor.should_stop(predict_validation):
                break
        return _Model(
            booster,
            estimator.missing,
            estimator.n_jobs,
            predicts_labels=params["objective"] == "multi:softmax",
            is_linear=estimator.booster == "gblinear",
        )

    def get_tree_count(self, model: _Model) -> int:
        return model.booster.num_boosted_rounds()

    def predict(self, model: _Model, X: np.ndarray, task: TaskType) -> np.ndarray:
        if model.is_linear:  # it has no `inplace_predict`
            matrix = _create_matrix(X, model.missing, model.threads)
            output = model.booster.predict(
                matrix, output_margin=model.predicts_labels, validate_features=False
            )
        else:
            kind = "margin" if model.predicts_labels else "value"
            output = model.booster.inplace_predict(X, predict_type=kind, missing=model.missing)
        if model.predicts_labels:
            return apply_inverse_link(output, task)
        return expand_binary_probabilities(output, task)

    def staged_predict(
        self, model: _Model, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        matrix = _create_matrix(X, model.missing, model.threads)
        return (_predict_stage(model.booster, matrix, task, count) for count in tree_counts)

    def truncate(self, model: _Model, tree_count: int) -> _Model:
        return replace(model, booster=model.booster[:tree_count])

    def create_explainer(self, model: _Model, task: TaskType) -> ScoreExplainer | None:
        if model.is_linear:  # its contributions are not centered on the mean
            return None

        def explain(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            matrix = _create_matrix(X, model.missing, model.threads)
            values = model.booster.predict(matrix, pred_contribs=True, validate_features=False)
            return split_base_values(values, X)

        return ScoreExplainer(explain)

    def dump_model(self, model: _Model) -> bytes:
        options = [model.missing, model.threads, model.predicts_labels, model.is_linear]
        return msgspec.msgpack.encode([model.booster.save_raw("ubj"), *options])

    def load_model(self, content: bytes) -> _Model:
        from xgboost import Booster

        raw, missing, threads, predicts_labels, is_linear = msgspec.msgpack.decode(content)
        booster = Booster({"nthread": threads}, model_file=bytearray(raw))
        return _Model(booster, missing, threads, predicts_labels, is_linear)


def _predict_stage(booster: Any, matrix: Any, task: TaskType, tree_count: int) -> np.ndarray:
    """The booster caches the margins of `matrix`, and adds only the trees since the last call."""
    output = booster.predict(
        matrix,
        output_margin=task == "classification",  # to compute the probabilities in float64
        iteration_range=(0, tree_count),
        validate_features=False,
    )
    return apply_inverse_link(output, task)


def _create_matrix(X: np.ndarray, missing: float, threads: int) -> Any:
    from xgboost import DMatrix

    return DMatrix(X, missing=missing, nthread=threads)


def _create_training_matrix(estimator: Any, train: LabeledRows) -> Any:
    """Create the matrix that `estimator.fit` would."""
    from xgboost import DMatrix, QuantileDMatrix

    feature_types = estimator.feature_types
    if train.categorical:
        feature_types = ["q"] * train.X.shape[1]
        for index in train.categorical:
            feature_types[index] = "c"
    arguments = {
        "label": train.y,
        "weight": train.weight,
        "missing": estimator.missing,
        "nthread": estimator.n_jobs,
        "feature_types": feature_types,
        "feature_weights": estimator.feature_weights,
        "enable_categorical": True,
    }
    if estimator.tree_method in (None, "auto", "hist") and estimator.booster != "gblinear":
        return QuantileDMatrix(train.X, max_bin=estimator.max_bin, **arguments)
    return DMatrix(train.X, **arguments)


def _build_native_params(estimator: Any, train: LabeledRows) -> Params:
    params = estimator.get_xgb_params()
    if infer_task(estimator) == "classification" and (class_count := int(train.y.max()) + 1) > 2:
        params["num_class"] = class_count
        if params["objective"] != "multi:softmax":
            params["objective"] = "multi:softprob"
    return params
