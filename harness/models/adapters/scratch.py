"""Adapters for the from-scratch boosters in the `algorithms` package."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from harness.features.feature_set import decode_array, encode_array
from harness.models.adapters.base import (
    MATCHED_BINS,
    MATCHED_L2,
    Adapter,
    EstimatorContext,
    LabeledRows,
    ParamSchema,
    ScoreExplainer,
)
from harness.models.column_params import translate_class_weights, translate_monotonic_constraints
from harness.models.estimator_spec import Params
from harness.models.monitor import TrainingMonitor
from harness.records import LEARNING_RATE, TaskType

_COLUMN_PARAMS = {
    "monotonic_cst": translate_monotonic_constraints,
    "class_weight": translate_class_weights,
}


class _ScratchAdapter(Adapter):
    def warm_up(self) -> None:
        from algorithms import warm_up

        warm_up()

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        from algorithms import BinnedTable

        cache = {} if train.cache is None else train.cache
        table = cache.setdefault("binned_table", BinnedTable(train.X))

        def on_round_end(round_count: int) -> bool:
            if round_count == 1:  # a fit on its own would have had to bin the rows
                monitor.exclude_time(-table.reused_seconds)
            monitor.record_round(round_count)
            return monitor.should_stop(lambda _: [estimator.predict_validation()])

        if train.categorical:
            estimator.set_params(categorical_features=list(train.categorical))
        validation = {} if valid is None else {"X_val": valid.X, "y_val": valid.y}
        return estimator.fit(table, train.y, train.weight, callback=on_round_end, **validation)

    def get_tree_count(self, model: Any) -> int:
        return model.n_estimators_

    def staged_predict(
        self, model: Any, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        predict = model.staged_predict_proba if task == "classification" else model.staged_predict
        return predict(X, rounds=list(tree_counts))

    def truncate(self, model: Any, tree_count: int) -> Any:
        return model.truncated(tree_count)

    def create_explainer(self, model: Any, task: TaskType) -> ScoreExplainer:
        from algorithms.shapley import create_explainer

        is_median = self.family == "adaboost" and task == "regression"
        return ScoreExplainer(create_explainer(model).explain, is_exact=not is_median)

    def dump_model(self, model: Any) -> bytes:
        from algorithms import export_state

        return msgspec.msgpack.encode(export_state(model), enc_hook=encode_array)

    def load_model(self, content: bytes) -> Any:
        from algorithms import import_state

        return import_state(msgspec.msgpack.decode(content, ext_hook=decode_array))


class ScratchGradientBoosting(_ScratchAdapter):
    """Histogram gradient boosting."""

    name = "scratch_gbm"
    estimators = {
        "classification": "algorithms.GradientBoostingClassifier",
        "regression": "algorithms.GradientBoostingRegressor",
    }
    schema = ParamSchema(leaves_param="max_leaf_nodes", column_params=_COLUMN_PARAMS)

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"loss": "absolute_error"},
            "huber": {"loss": "huber"},
            "quantile": {"loss": "quantile", "alpha": quantile},
            "poisson": {"loss": "poisson"},
        }

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        matched = {"l2_regularization": MATCHED_L2, "max_bins": MATCHED_BINS, "min_samples_leaf": 1}
        defaults: Params = matched if context.is_matched else {}
        return defaults | {"random_state": context.seed, "n_jobs": context.threads} | params

    def is_staged(self, params: Params) -> bool:
        return not (params.get("early_stopping") or params.get("n_iter_no_change"))


class ScratchAdaBoost(_ScratchAdapter):
    """SAMME, and AdaBoost.R2 for regression."""

    name = "scratch_adaboost"
    family = "adaboost"
    estimators = {
        "classification": "algorithms.AdaBoostClassifier",
        "regression": "algorithms.AdaBoostRegressor",
    }
    schema = ParamSchema(
        default_size=50, axis_params={LEARNING_RATE: LEARNING_RATE}, column_params=_COLUMN_PARAMS
    )

    def needs_calibration(self, params: Params) -> bool:
        return params.get("algorithm") != "SAMME.R"


class ScratchRealAdaBoost(ScratchAdaBoost):
    """SAMME.R, and AdaBoost.R2 for regression."""

    name = "scratch_adaboost_real"

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        variant = {"algorithm": "SAMME.R"} if context.task == "classification" else {}
        return super().build_params(variant | params, context)
