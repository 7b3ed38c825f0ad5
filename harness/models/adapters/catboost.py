"""The adapter for CatBoost, an optional extra."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from threading import Lock
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import structs

from harness.models.adapters.base import (
    MATCHED_BINS,
    MATCHED_L2,
    Adapter,
    Capabilities,
    EstimatorContext,
    LabeledRows,
    MarginAccumulator,
    ParamSchema,
    ScoreExplainer,
    infer_task,
    split_base_values,
)
from harness.models.column_params import (
    translate_class_weights,
    translate_column_lists,
    translate_column_values,
    translate_monotonic_constraints,
)
from harness.models.estimator_spec import EstimatorSpec, Params
from harness.models.monitor import TrainingMonitor
from harness.models.target_scaler import HUBER_DELTA, TargetScaler, TargetStatistics
from harness.records import LEARNING_RATE, TaskType

if TYPE_CHECKING:
    from algorithms.shapley import Tree

_ALIASES = {
    "eta": "learning_rate",
    "max_depth": "depth",
    "n_estimators": "iterations",
    "num_boost_round": "iterations",
    "num_trees": "iterations",
    "reg_lambda": "l2_leaf_reg",
    "max_bin": "border_count",
    "num_leaves": "max_leaves",
    "random_state": "random_seed",
    "objective": "loss_function",
}
_DEFAULT_L2 = 3.0
# CatBoost's defaults for these depend on the number of iterations.
_SIZE_DEPENDENT_PARAMS = {"leaf_estimation_iterations": 1, "max_ctr_complexity": 1}
_UNSTAGED_PARAMS = (
    "model_shrink_rate",
    "langevin",
    "posterior_sampling",
    "monotone_constraints",
    "eval_fraction",
)
_RESIDUAL_LOSSES = ("RMSE", "MAE", "Quantile", "Huber", "Expectile")
_NEWTON_LOSSES = (
    "RMSE",
    "Logloss",
    "CrossEntropy",
    "MultiClass",
    "MultiClassOneVsAll",
    "Poisson",
    "Tweedie",
    "Huber",
    "Expectile",
)
_UNSCALABLE_PARAMS = (
    "first_feature_use_penalties",
    "per_object_feature_penalties",
    "target_border",
)
_FIT_LOCK = Lock()  # CatBoost raises if two threads of a process set `log_cout` at once


@dataclass(frozen=True)
class _Model:
    """A fitted estimator, with the thread count that CatBoost's model format does not keep."""

    estimator: Any
    threads: int

    def create_pool(self, X: np.ndarray) -> Any:
        from catboost import Pool

        categorical = self.estimator.get_cat_feature_indices()
        X = _convert_categories(X, categorical)
        return Pool(X, cat_features=categorical, thread_count=self.threads)


class _LogReader:
    """Records rounds from CatBoost's log, since a callback slows a fit by up to 10 times."""

    def __init__(self, monitor: TrainingMonitor) -> None:
        self._monitor = monitor

    def write(self, text: str) -> None:
        if match := re.match(r"(\d+):", text):
            self._monitor.record_round(int(match[1]) + 1)


class _TimeoutCallback:
    """Records rounds, and ends the fit at its time limit, which only a callback can do."""

    def __init__(self, monitor: TrainingMonitor) -> None:
        self._monitor = monitor

    def after_iteration(self, info: Any) -> bool:
        """Return True to continue the fit."""
        self._monitor.record_round(info.iteration)
        early_stopper = self._monitor.early_stopper
        return not (early_stopper and early_stopper.is_interrupted)


class CatBoost(Adapter):
    """CatBoost. Its matched parameters are omitted where they conflict with the user's."""

    name = "catboost"
    install_note = ", which installs on Python 3.14 only"
    estimators = {
        "classification": "catboost.CatBoostClassifier",
        "regression": "catboost.CatBoostRegressor",
    }
    capabilities = Capabilities(truncation="refit")  # `shrink` supports only symmetric trees
    schema = ParamSchema(
        size_param="iterations",
        default_size=1000,
        axis_params={LEARNING_RATE: LEARNING_RATE, "max_depth": "depth", "subsample": "subsample"},
        column_params={
            "monotone_constraints": translate_monotonic_constraints,
            "class_weights": translate_class_weights,
            "ignored_features": translate_column_lists,
            "feature_weights": partial(translate_column_values, default=1),
            "first_feature_use_penalties": partial(translate_column_values, default=0),
            "per_object_feature_penalties": partial(translate_column_values, default=0),
        },
    )

    def get_param_names(self, task: TaskType) -> Mapping[str, str]:
        names = inspect.signature(resolve_name(self.estimators[task])).parameters
        return {name: _ALIASES.get(name, name) for name in names}

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        return {
            "squared_error": {},
            "absolute_error": {"loss_function": "MAE"},
            "huber": {
                "loss_function": f"Huber:delta={HUBER_DELTA}",
                "leaf_estimation_method": "Gradient",  # Newton's is unbounded for large residuals
            },
            "quantile": {"loss_function": f"Quantile:alpha={quantile}"},
            "poisson": {
                "loss_function": "Poisson",
                "boost_from_average": True,  # implemented by `scale_target`
                "leaf_estimation_iterations": 1,
                "leaf_estimation_backtracking": "No",
            },
        }

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        defaults = {
            "random_seed": context.seed,
            "thread_count": context.threads,
            "allow_writing_files": False,
            "verbose": 0,
        }
        matched = _build_matched_params(params, context.class_count) if context.is_matched else {}
        return matched | defaults | params

    def supports_axis(self, axis: str, params: Params) -> bool:
        return axis != "subsample" or _infer_bootstrap_type(params) not in ("Bayesian", "No")

    def is_staged(self, params: Params) -> bool:
        return (
            params.keys() >= _SIZE_DEPENDENT_PARAMS.keys()
            and _get_loss_name(params) in ("", "Poisson", *_RESIDUAL_LOSSES)
            and params.keys().isdisjoint(_UNSTAGED_PARAMS)
        )

    def scale_target(
        self, estimator_spec: EstimatorSpec, statistics: TargetStatistics | None
    ) -> tuple[EstimatorSpec, TargetScaler]:
        params = estimator_spec.params.copy()
        is_poisson = _get_loss_name(params) == "Poisson"
        if not (statistics and is_poisson and params.pop("boost_from_average", False)):
            return super().scale_target(estimator_spec, statistics)
        # CatBoost rejects `boost_from_average` for this loss, and starts from a prediction of 1.
        # Dividing the target and the L2 penalty by the mean is equivalent to starting from it.
        scaler = TargetScaler(scale=statistics.mean or 1.0)
        params.setdefault("l2_leaf_reg", _DEFAULT_L2)
        params = scaler.rescale_params(params, {"l2_leaf_reg": 1})
        return structs.replace(estimator_spec, params=params), scaler

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        if (
            _get_loss_name(params) not in ("", *_RESIDUAL_LOSSES)
            or params.get("boost_from_average") is False
            or not params.keys().isdisjoint(_UNSCALABLE_PARAMS)
        ):
            return None
        if not params.get("loss_function"):
            return params
        loss = re.sub(
            r"(?<=delta=)[^;]+",
            lambda delta: repr(float(delta[0]) / scaler.scale),
            params["loss_function"],
        )
        return params | {"loss_function": loss}

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> _Model:
        from catboost import Pool

        if train.categorical:
            estimator.set_params(cat_features=list(train.categorical))
        categorical = estimator.get_param("cat_features")
        options, early_stopper = train.fit_kwargs, monitor.early_stopper
        if early_stopper and early_stopper.is_interruptible:
            options["callbacks"] = [_TimeoutCallback(monitor)]
        else:
            options |= {"verbose": 1, "log_cout": _LogReader(monitor)}
        stopping_rounds = early_stopper and early_stopper.rule.early_stopping_rounds
        if valid and early_stopper and stopping_rounds and early_stopper.is_staged:
            # CatBoost cannot predict during a fit, so it stops on its own loss. Twice the rounds
            # leave room for the sweep's metric to reach its best later.
            X_valid = _convert_categories(valid.X, categorical)
            options |= {
                "eval_set": Pool(
                    X_valid, valid.y, categorical, weight=valid.weight, thread_count=1
                ),
                "early_stopping_rounds": 2 * stopping_rounds,
                "use_best_model": False,
            }
        with _FIT_LOCK:
            estimator.fit(_convert_categories(train.X, categorical), train.y, **options)
        return _Model(estimator, estimator.get_param("thread_count") or -1)

    def get_tree_count(self, model: _Model) -> int:
        return model.estimator.tree_count_

    def predict(self, model: _Model, X: np.ndarray, task: TaskType) -> np.ndarray:
        estimator = model.estimator
        predict = estimator.predict_proba if task == "classification" else estimator.predict
        X = _convert_categories(X, estimator.get_cat_feature_indices())
        return predict(X, thread_count=model.threads)

    def staged_predict(
        self, model: _Model, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        estimator, pool = model.estimator, model.create_pool(X)

        def predict_margin(start: int, stop: int) -> np.ndarray:
            return estimator.predict(pool, "RawFormulaVal", start, stop, thread_count=model.threads)

        has_log_link = _get_loss_name(estimator.get_params()) == "Poisson"
        return MarginAccumulator(predict_margin, task, has_log_link).predict_stages(tree_counts)

    def create_explainer(self, model: _Model, task: TaskType) -> ScoreExplainer:
        if model.estimator.get_all_params()["grow_policy"] != "SymmetricTree":
            return ScoreExplainer(_AsymmetricTreeExplainer(model).explain)

        def explain(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = model.estimator.get_feature_importance(
                model.create_pool(X), type="ShapValues", thread_count=model.threads
            )
            return split_base_values(values, X)

        return ScoreExplainer(explain)

    def dump_model(self, model: _Model) -> bytes:
        with TemporaryDirectory() as directory:  # `save_model` writes only to a file
            path = Path(directory) / "model.cbm"
            model.estimator.save_model(path)
            content = path.read_bytes()
        # `predict` selects the link function by this parameter, which `load_model` does not set.
        loss = model.estimator.get_param("loss_function")
        return msgspec.msgpack.encode([content, infer_task(model.estimator), loss, model.threads])

    def load_model(self, content: bytes) -> _Model:
        blob, task, loss, threads = msgspec.msgpack.decode(content)
        estimator = resolve_name(self.estimators[task])(loss_function=loss)
        return _Model(estimator.load_model(blob=blob), threads)


def _get_loss_name(params: Params) -> str:
    """Return "Quantile" for `loss_function="Quantile:alpha=0.9"`, and "" for the default loss."""
    return str(params.get("loss_function") or "").partition(":")[0]


def _infer_bootstrap_type(params: Params) -> str:
    """Return the `bootstrap_type` in `params`, or the only one that accepts the others."""
    if params.get("bootstrap_type"):
        return params["bootstrap_type"]
    if "bagging_temperature" in params:
        return "Bayesian"
    return "MVS" if "mvs_reg" in params else "Bernoulli"


def _build_matched_params(params: Params, class_count: int) -> Params:
    matched: Params = _SIZE_DEPENDENT_PARAMS | {
        "grow_policy": "Lossguide" if "max_leaves" in params else "Depthwise",
        "l2_leaf_reg": MATCHED_L2,
        "border_count": MATCHED_BINS - 1,
        "bootstrap_type": _infer_bootstrap_type(params),
        "random_strength": 0,
        "score_function": "L2",
        "boosting_type": "Plain",
        "leaf_estimation_method": "Newton",
        "leaf_estimation_backtracking": "No",
    }
    loss = _get_loss_name(params)
    is_ordered = params.get("boosting_type") == "Ordered"
    if loss not in ("", *_NEWTON_LOSSES):
        del matched["leaf_estimation_method"]
    if is_ordered:
        del matched["score_function"]
    # These need symmetric trees. MultiClassOneVsAll accepts others, but then does not learn.
    if is_ordered or params.get("monotone_constraints") or loss == "MultiClassOneVsAll":
        del matched["grow_policy"]
    if loss == "Poisson" or (class_count == 2 and loss in ("", "Logloss", "CrossEntropy")):
        matched["boost_from_average"] = True
    return matched


class _AsymmetricTreeExplainer:
    """Explains Depthwise and Lossguide trees, from the JSON export of `model`.

    CatBoost's own SHAP values are slow for these, and do not add up if a tree is unbalanced.
    """

    def __init__(self, model: _Model) -> None:
        from algorithms.shapley import TreeExplainer

        self._model = model
        with TemporaryDirectory() as directory:
            path = Path(directory) / "model.json"
            model.estimator.save_model(path, format="json")
            content = json.loads(path.read_bytes())
            self._features = content["features_info"]
            self._split_sources = self._list_split_sources()
            self._column_count = len(model.estimator.feature_names_)
            # Shapley values go to each column, and to each combination that a statistic encodes.
            self._groups = {(column,): column for column in range(self._column_count)}
            self._categorical_splits: dict[int, tuple[int, dict[str, Any]]] = {}
            trees = [self._convert_tree(root) for root in content.pop("trees")]
            bias = content["scale_and_bias"][1]
            self._explainer = TreeExplainer(trees, np.array(bias))
            # Only CatBoost can evaluate its target statistics, so each such split becomes a stump
            # of a second model, whose leaf indexes are the splits' outcomes.
            content["oblivious_trees"] = [
                {"splits": [split], "leaf_values": [0] * 2 * len(bias), "leaf_weights": [1, 1]}
                for _, split in self._categorical_splits.values()
            ]
            if self._categorical_splits:
                path.write_text(json.dumps(content))
                self._stumps = type(model.estimator)().load_model(path, format="json")

    def explain(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = X.astype(np.float32)
        if self._categorical_splits:
            pool, threads = self._model.create_pool(X), self._model.threads
            inputs = np.hstack([inputs, self._stumps.calc_leaf_indexes(pool, thread_count=threads)])
        contributions, base = self._explainer.explain(inputs, len(self._groups))
        for columns, group in self._groups.items():
            if len(columns) > 1:
                contributions[:, :, columns] += contributions[:, :, [group]] / len(columns)
        return contributions[:, :, : self._column_count], base

    def _list_split_sources(self) -> list[tuple[int, ...]]:
        """List the columns that each `split_index` reads: borders, one-hot values, statistics."""
        numeric = self._features.get("float_features", [])
        categorical = self._features.get("categorical_features", [])
        sources: list[tuple[int, ...]] = [
            (each["flat_feature_index"],) for each in numeric for _ in each["borders"] or ()
        ]
        for each in categorical:
            sources += [(each["flat_feature_index"],)] * len(each.get("values", ()))
        for statistic in self._features.get("ctrs", []):
            features = [
                categorical[element["cat_feature_index"]]
                if "cat_feature_index" in element
                else numeric[element["float_feature_index"]]
                for element in statistic["elements"]
            ]
            columns = tuple(sorted({each["flat_feature_index"] for each in features}))
            sources += [columns] * len(statistic["borders"])
        return sources

    def _convert_tree(self, root: dict[str, Any]) -> Tree:
        from algorithms.shapley import Tree

        nodes, splits = [root], []
        for node in nodes:  # breadth first, while `nodes` grows
            if "split" in node:
                splits.append((len(nodes), *self._convert_split(node["split"])))
                nodes += [node["left"], node["right"]]
            else:
                splits.append((-1, 0, 0, 0.0, False))
        left, group, input_index, threshold, missing_goes_right = map(
            np.array, zip(*splits, strict=True)
        )
        cover = np.array([node.get("weight", 0) for node in nodes], dtype=float)
        for index in np.flatnonzero(left >= 0)[::-1]:
            cover[index] = cover[left[index]] + cover[left[index] + 1]
        values = np.zeros((len(nodes), np.size(nodes[-1]["value"])))
        for index in np.flatnonzero(left < 0):
            values[index] = nodes[index]["value"]
        return Tree(
            left,
            left + 1,
            group,
            threshold,
            missing_goes_right,
            cover,
            values,
            input_index=input_index,
        )

    def _convert_split(self, split: dict[str, Any]) -> tuple[int, int, float, bool]:
        """Return the group, the input index, the threshold, and whether NaN goes right."""
        columns = self._split_sources[split["split_index"]]
        group = self._groups.setdefault(columns, len(self._groups))
        if split["split_type"] == "FloatFeature":
            feature = self._features["float_features"][split["float_feature_index"]]
            return group, columns[0], split["border"], feature["nan_value_treatment"] == "AsTrue"
        entry = (self._column_count + len(self._categorical_splits), split)
        input_index, _ = self._categorical_splits.setdefault(split["split_index"], entry)
        return group, input_index, 0.5, False


def _convert_categories(X: np.ndarray, categorical: Sequence[int] | None) -> Any:
    """Convert the `categorical` columns of `X` to integers, with -1 for NaN, as CatBoost needs."""
    if not categorical:
        return X
    import pandas as pd

    frame = pd.DataFrame(X).fillna(dict.fromkeys(categorical, -1))
    return frame.astype(dict.fromkeys(categorical, np.int64))
