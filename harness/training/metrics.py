"""The table of metrics, from which the columns, curves, early stopping and MLflow's keys follow."""

from dataclasses import dataclass, replace
from math import frexp, inf, isfinite, ldexp
from typing import Literal

from msgspec import Struct

from harness.records import TaskType

PARTS = ("train", "valid", "test")
CUSTOM = "custom"  # the name of the user's function or scorer in the tables
_SIGNIFICANT_BITS = 40


@dataclass(frozen=True)
class Metric:
    """A metric's description. `training.scoring` computes it under the same `name`.

    Attributes:
        name: The suffix of its columns.
        label: Its name in sentences.
        higher_is_better: Its direction.
        low: Its lowest possible value.
        high: Its highest possible value.
        is_optional: Whether it is computed only when it is the sweep's metric.
        uses_labels: Whether it scores predicted classes, so that a threshold changes it.
    """

    name: str
    label: str
    higher_is_better: bool
    low: float
    high: float
    is_optional: bool = False
    uses_labels: bool = False

    def to_loss(self, score: float) -> float:
        """Return `score` as a sort key: best first, NaN last, and equal up to rounding errors."""
        return _round_mantissa(-score if self.higher_is_better else score)

    def compute_sort_key(
        self, valid: float, valid_mse: float, size: int
    ) -> tuple[float, float, int]:
        """Return the key by which candidates are selected: the lowest wins.

        Args:
            valid: The validation score.
            valid_mse: The validation MSE or Brier score, which breaks ties.
            size: The number of trees, which breaks the remaining ties.
        """
        return self.to_loss(valid), _round_mantissa(valid_mse), size


def _index_by_name(*metrics: Metric) -> dict[str, Metric]:
    return {metric.name: metric for metric in metrics}


METRICS: dict[TaskType, dict[str, Metric]] = {
    "classification": _index_by_name(
        Metric("accuracy", "accuracy", True, 0, 1, uses_labels=True),
        Metric("balanced_accuracy", "balanced accuracy", True, 0, 1, uses_labels=True),
        Metric("roc_auc", "ROC AUC", True, 0, 1),
        Metric("log_loss", "log loss", False, 0, inf),
        Metric("mse", "Brier score", False, 0, 2),
        Metric("average_precision", "average precision", True, 0, 1, is_optional=True),
        Metric("f1", "F1", True, 0, 1, is_optional=True, uses_labels=True),
        Metric("lift", "lift", True, 0, inf, is_optional=True),
        Metric(CUSTOM, "", True, -inf, inf, is_optional=True),
    ),
    "regression": _index_by_name(
        Metric("mse", "MSE", False, 0, inf),
        Metric("rmse", "RMSE", False, 0, inf),
        Metric("mae", "MAE", False, 0, inf),
        Metric("r2", "R²", True, -inf, 1),
        Metric("rmsle", "RMSLE", False, 0, inf, is_optional=True),
        Metric("poisson_deviance", "Poisson deviance", False, 0, inf, is_optional=True),
        Metric("pinball", "pinball loss", False, 0, inf, is_optional=True),
        Metric(CUSTOM, "", True, -inf, inf, is_optional=True),
    ),
}
DEFAULT_LOSSES: dict[TaskType, str] = {"classification": "log_loss", "regression": "mse"}

_ALL_METRICS = [metric for metrics in METRICS.values() for metric in metrics.values()]
METRIC_NAMES = tuple(dict.fromkeys(metric.name for metric in _ALL_METRICS))
SCORE_COLUMNS = tuple(f"{part}_{name}" for part in PARTS for name in METRIC_NAMES)
OPTIONAL_COLUMNS = frozenset(
    f"{part}_{metric.name}" for metric in _ALL_METRICS if metric.is_optional for part in PARTS
)

type MetricSource = Literal["function", "named_scorer", "imported_scorer", "pickled_scorer"]


class Scoring(Struct, frozen=True, omit_defaults=True):
    """How one dataset is scored.

    Attributes:
        task: The dataset's task.
        name: The metric by which candidates are selected and ranked.
        positive: The index of the positive class; None averages over the classes.
        level: The fraction of rows for lift, or the quantile for the pinball loss.
        path: A custom metric's import path, scorer name or description.
        higher_is_better: The direction of a metric that is custom, or unknown to this release.
        selects_threshold: Whether classes are predicted at a threshold selected on validation rows.
        costs: The costs of a false positive and a false negative, which that threshold minimizes.
        source: What `path` names.
        pickled: The base64 pickle of a scorer object.
        modules: The modules that the pickle imports.
        labels: The original labels, for a scorer that takes them instead of class indexes.
    """

    task: TaskType
    name: str = "mse"
    positive: int | None = None
    level: float = 0
    path: str = ""
    higher_is_better: bool = True
    selects_threshold: bool = False
    costs: tuple[float, float] | None = None
    source: MetricSource = "function"
    pickled: str = ""
    modules: tuple[str, ...] = ()
    labels: tuple[str | int | float | bool, ...] = ()

    @property
    def metric(self) -> Metric:
        if self.name == CUSTOM or self.name not in METRICS[self.task]:
            label = self.import_paths[0].rpartition(".")[2] if self._is_imported else self.path
            return Metric(self.name, label or self.name, self.higher_is_better, -inf, inf, True)
        metric = METRICS[self.task][self.name]
        levels = {"lift": f" in the top {self.level * 100:g}%", "pinball": f" at {self.level:g}"}
        return replace(metric, label=metric.label + levels.get(self.name, ""))

    @property
    def recorded(self) -> dict[str, Metric]:
        """The metrics that are computed for every fit, by name."""
        metrics = METRICS[self.task].items()
        standard = {name: metric for name, metric in metrics if not metric.is_optional}
        return standard | {self.name: self.metric}

    @property
    def import_paths(self) -> tuple[str, ...]:
        """The dotted paths of the code that a custom metric runs."""
        return (self.path.replace(":", "."),) if self._is_imported else self.modules

    @property
    def _is_imported(self) -> bool:
        return bool(self.path) and self.source in ("function", "imported_scorer")


def _round_mantissa(value: float) -> float:
    if not isfinite(value):
        return inf
    mantissa, exponent = frexp(value)
    return ldexp(round(ldexp(mantissa, _SIGNIFICANT_BITS)), exponent - _SIGNIFICANT_BITS)
