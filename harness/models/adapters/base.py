"""The interface between the harness and a library, and the link functions that adapters share.

An adapter imports its library inside its methods, so that listing the adapters imports none.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import structs
from scipy.special import expit, softmax

from harness.features.encoding import InputCapabilities
from harness.models.column_params import Translator
from harness.models.estimator_spec import EstimatorSpec, Params
from harness.models.monitor import TrainingMonitor
from harness.models.target_scaler import IDENTITY_SCALER, TargetScaler, TargetStatistics
from harness.records import SHARED_AXES, Family, TaskType

MATCHED_L2 = 1.0
MATCHED_BINS = 255
# As in HistGradientBoosting, a split may send any set of up to 255 levels to one child. XGBoost's
# default is one level, and LightGBM's is 32.
MATCHED_CATEGORY_SPLITS = {"max_cat_to_onehot": 4, "max_cat_threshold": MATCHED_BINS}
_NATIVE_INPUTS = InputCapabilities(native_missing=True, native_categories=True)
_PROBABILITY_TOLERANCE = 1e-5  # the rounding error of a sum in float32


@dataclass(frozen=True)
class Capabilities:
    """What a library supports, whatever its parameters.

    Attributes:
        inputs: The inputs that it takes without encoding.
        is_interruptible: Whether `Adapter.fit` ends when the monitor says so.
        truncation: How a model of fewer rounds is obtained, to measure its size and prediction
            time: by `Adapter.truncate` ("slice"), by another fit ("refit"), or not at all.
        supports_smoke_fit: Whether one round on a small sample is certain to be fast.
    """

    inputs: InputCapabilities = _NATIVE_INPUTS
    is_interruptible: bool = True
    truncation: Literal["slice", "refit", "none"] = "slice"
    supports_smoke_fit: bool = True


@dataclass(frozen=True)
class ParamSchema:
    """A library's names for the parameters that the harness sets or translates.

    Attributes:
        size_param: The parameter for the number of rounds; empty if there is none.
        default_size: Its default value.
        axis_params: The parameter for each shared axis that applies.
        leaves_param: The parameter for the maximum number of leaves; empty if there is none.
        unlimited_depth: The parameters that remove the depth limit.
        column_params: The translator of each parameter that names features or class labels.
    """

    size_param: str = "n_estimators"
    default_size: int = 100
    axis_params: Mapping[str, str] = field(default_factory=lambda: {a: a for a in SHARED_AXES})
    leaves_param: str = ""
    unlimited_depth: Params = field(default_factory=lambda: {"max_depth": None})
    column_params: Mapping[str, Translator] = field(default_factory=dict)


@dataclass(frozen=True)
class EstimatorContext:
    """The properties of a sweep and a dataset on which an estimator's parameters depend.

    Attributes:
        task: The dataset's task.
        class_count: Its number of classes; 0 for regression.
        seed: The random seed.
        threads: The number of threads for one fit.
        is_matched: Whether `profile=matched`.
    """

    task: TaskType
    class_count: int
    seed: int
    threads: int
    is_matched: bool


class LabeledRows(NamedTuple):
    """Encoded rows for a fit.

    Attributes:
        X: The features.
        y: The targets.
        weight: The sample weights, if any.
        categorical: The indexes of the categorical columns.
        cache: Where an adapter may keep what it derives from `X`, for later fits on these rows.
    """

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None = None
    categorical: Sequence[int] = ()
    cache: dict[str, Any] | None = None

    @property
    def fit_kwargs(self) -> Params:
        """`sample_weight` if the rows have weights, since some estimators lack that argument."""
        return {} if self.weight is None else {"sample_weight": self.weight}


class ScoreExplainer(NamedTuple):
    """Computes the SHAP values of a model's raw score, which precedes any inverse link function.

    Attributes:
        explain: Maps encoded rows to contributions [row, output, column] and base values
            [row, output]. Two classes have one output, for class 1.
        is_exact: False if the score only approximates the prediction.
    """

    explain: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    is_exact: bool = True


class Adapter:
    """Translates parameters for one library, and fits and predicts with it.

    A subclass must define `name`, `estimators` and `fit`. The other defaults suit an estimator that
    follows scikit-learn's conventions. `model` arguments are results of `fit` or `load_model`.

    Attributes:
        name: The value of `adapter` in an algorithm's YAML file.
        family: The kind of ensemble.
        estimators: The import path of the estimator class for each task.
        capabilities: What the library supports.
        schema: Its parameter names.
    """

    name: ClassVar[str] = ""
    family: ClassVar[Family] = "gradient_boosting"
    estimators: dict[TaskType, str]
    capabilities = Capabilities()
    schema = ParamSchema()

    # Parameter translation

    def get_param_names(self, task: TaskType) -> Mapping[str, str]:
        """Map each parameter that the estimator for `task` accepts to its canonical name."""
        return {name: name for name in resolve_name(self.estimators[task])().get_params(deep=False)}

    def get_loss_params(self, quantile: float) -> dict[str, Params]:
        """Map each supported value of `loss` to its parameters, at the given `quantile`."""
        return {"squared_error": {}}

    def build_params(self, params: Params, context: EstimatorContext) -> Params:
        """Add the seed, the thread count and the matched profile to `params`, which override."""
        return {"random_state": context.seed} | params

    def check_params(
        self, estimator_spec: EstimatorSpec, task: TaskType, is_weighted: bool
    ) -> None:
        """Raise InputError if `estimator_spec` cannot work for `task`, without fitting it."""

    def supports_axis(self, axis: str, params: Params) -> bool:
        """Return False if the shared `axis` has no meaning under the user's `params`."""
        return True

    def is_staged(self, params: Params) -> bool:
        """Return whether the first k rounds of a fit with `params` equal a fit of k rounds."""
        return True

    def needs_calibration(self, params: Params) -> bool:
        """Return whether a classifier with `params` gives scores that are not probabilities."""
        return False

    def scale_target(
        self, estimator_spec: EstimatorSpec, statistics: TargetStatistics | None
    ) -> tuple[EstimatorSpec, TargetScaler]:
        """Choose the units in which the library gets the target.

        Args:
            estimator_spec: The estimator, with parameters in the dataset's units.
            statistics: Of the training rows' target; None for classification.

        Returns:
            The equivalent estimator in the chosen units, and the transform to those units.
        """
        if statistics is None:
            return estimator_spec, IDENTITY_SCALER
        params, scaler = statistics.resolve_huber_delta(estimator_spec.params)
        rescaled = None if scaler == IDENTITY_SCALER else self._rescale_params(params, scaler)
        if rescaled is None:
            return structs.replace(estimator_spec, params=params), IDENTITY_SCALER
        return structs.replace(estimator_spec, params=rescaled), scaler

    def _rescale_params(self, params: Params, scaler: TargetScaler) -> Params | None:
        """Convert `params` to the units of `scaler`; None unless the loss is one of residuals."""
        return None

    # Fitting

    def warm_up(self) -> None:
        """Load or compile whatever would otherwise count as the first fit's training time."""

    def fit(
        self,
        estimator: Any,
        train: LabeledRows,
        valid: LabeledRows | None,
        monitor: TrainingMonitor,
    ) -> Any:
        """Fit `estimator` and return the model.

        Args:
            estimator: The unfitted estimator, which may be modified.
            train: The training rows, which must not be modified.
            valid: The validation rows, if the fit must end when `monitor.should_stop`.
            monitor: Its `record_round` must be called at least at each of its checkpoints.
        """
        raise NotImplementedError

    # The fitted model

    def get_tree_count(self, model: Any) -> int:
        """Return the number of rounds that `model` kept."""
        return len(model.estimators_)

    def predict(self, model: Any, X: np.ndarray, task: TaskType) -> np.ndarray:
        """Return the class probabilities or the values that `model` predicts for `X`."""
        return model.predict_proba(X) if task == "classification" else model.predict(X)

    def staged_predict(
        self, model: Any, X: np.ndarray, task: TaskType, tree_counts: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yield the result of `predict` at each of the ascending `tree_counts`, in linear time."""
        predict = model.staged_predict_proba if task == "classification" else model.staged_predict
        requested = set(tree_counts)
        return (stage for count, stage in enumerate(predict(X), start=1) if count in requested)

    def truncate(self, model: Any, tree_count: int) -> Any:
        """Return a copy of `model` with its first `tree_count` rounds."""
        raise NotImplementedError

    def create_explainer(self, model: Any, task: TaskType) -> ScoreExplainer | None:
        """Create the explainer of `model`; None if its SHAP values need sampling."""
        return None

    def dump_model(self, model: Any) -> bytes:
        """Serialize `model` without reference to any class of this package."""
        return pickle.dumps(model)

    def load_model(self, content: bytes) -> Any:
        """Restore a model from `content`, a trusted result of `dump_model`."""
        return pickle.loads(content)


class MarginAccumulator:
    """Computes staged predictions by summing the margins of consecutive ranges of trees.

    Args:
        predict_margin: Returns the margin of the trees from `start` up to, but excluding, `stop`.
        task: The model's task.
        has_log_link: Whether a regressor's margin is the logarithm of its prediction.
    """

    def __init__(
        self, predict_margin: Callable[[int, int], np.ndarray], task: TaskType, has_log_link: bool
    ) -> None:
        self._predict_margin = predict_margin
        self._task: TaskType = task
        self._has_log_link = has_log_link
        self._margin = np.zeros(1)
        self._tree_count = 0

    def predict_stages(self, tree_counts: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the prediction at each of `tree_counts`, which ascend across all calls."""
        for tree_count in tree_counts:
            if tree_count > self._tree_count:
                self._margin = self._margin + self._predict_margin(self._tree_count, tree_count)
                self._tree_count = tree_count
            yield apply_inverse_link(self._margin, self._task, self._has_log_link)


def split_base_values(values: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split a library's SHAP `values` for `X`, whose last column for each output is the base."""
    values = values.reshape(len(X), -1, X.shape[1] + 1)
    return values[:, :, :-1], values[:, :, -1]


def infer_task(estimator: object) -> TaskType:
    """Return the task of `estimator`: classification if it has `predict_proba`."""
    return "classification" if hasattr(estimator, "predict_proba") else "regression"


def expand_binary_probabilities(prediction: np.ndarray, task: TaskType) -> np.ndarray:
    """Return `prediction` with a column for each class, if it is only that of class 1."""
    if task == "classification" and prediction.ndim == 1:
        return np.column_stack([1 - prediction, prediction])
    return prediction


def apply_inverse_link(
    margin: np.ndarray, task: TaskType, has_log_link: bool = False
) -> np.ndarray:
    """Convert `margin` to float64 probabilities, or values (`exp(margin)` if `has_log_link`)."""
    margin = margin.astype(np.float64)
    if task == "regression":
        with np.errstate(over="ignore"):
            return np.exp(margin) if has_log_link else margin
    if margin.ndim == 2:
        return softmax(margin, axis=1)
    return expand_binary_probabilities(expit(margin), task)


def normalize_probabilities(output: np.ndarray, class_count: int) -> np.ndarray:
    """Scale each row of `output`, such as one-vs-rest scores, to sum to 1.

    A row of zeros becomes uniform. The NaN of a diverged model is kept.

    Raises:
        ValueError: If `output` does not have `class_count` columns, or has a negative value.
    """
    output = np.asarray(output, dtype=np.float64)
    if output.ndim != 2 or output.shape[1] != class_count:
        raise ValueError(
            f"predict_proba() returned shape {output.shape}; "
            f"expected a column for each of {class_count} classes."
        )
    if (output < -_PROBABILITY_TOLERANCE).any():
        raise ValueError(
            f"predict_proba() returned {np.nanmin(output):g}; expected probabilities of at least 0."
        )
    output = np.where(output.any(axis=1, keepdims=True), output, 1)
    sums = output.sum(axis=1, keepdims=True)
    return np.where(np.abs(sums - 1) > _PROBABILITY_TOLERANCE, output / sums, output)
