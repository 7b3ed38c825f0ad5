"""The tasks that a worker runs, and their results."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from harness.features.feature_set import FoldFeatures
from harness.models.adapters.base import Adapter
from harness.models.estimator_spec import EstimatorSpec
from harness.models.output_transform import DEFAULT_RULE, DecisionRule
from harness.records import FeaturePlan, HyperparameterConfig, Machine, TargetOptions
from harness.training.decision import ValidationSummary
from harness.training.early_stopping import EarlyStoppingRule
from harness.training.metrics import Scoring

type Status = Literal["ok", "failed", "timeout"]
type Columns = dict[str, list[float]]  # by the name that a column has in cells.csv


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkerTask:
    """One configuration to fit on one split.

    Attributes:
        key: A digest of everything that determines the result, except the hardware.
        dataset: The dataset's name.
        hyperparameters: The configuration.
        split: An index into `TrainingData.splits`.
        adapter: The interface to the estimator's library.
        estimator_spec: The estimator that `hyperparameters` stands for.
        scoring: The dataset's scoring.
        environment: The versions and code digests that the worker must have.
    """

    key: str
    dataset: str
    hyperparameters: HyperparameterConfig
    split: int
    adapter: Adapter
    estimator_spec: EstimatorSpec
    scoring: Scoring
    environment: dict[str, str]

    @property
    def algorithm(self) -> str:
        return self.hyperparameters.algorithm

    @property
    def import_paths(self) -> tuple[str, ...]:
        return (*self.estimator_spec.list_import_paths(), *self.scoring.import_paths)

    def describe(self) -> str:
        """Return the algorithm, dataset, hyperparameters and split, for a message."""
        values = [f"{name}={value}" for name, value in self.hyperparameters.values.items()]
        return f"{self.algorithm} on {self.dataset} ({' '.join([*values, f'split={self.split}'])})"


@dataclass(frozen=True, eq=False, kw_only=True)
class FitTask(WorkerTask):
    """Fit once, and score every part of the split at every checkpoint.

    Attributes:
        checkpoints: The ascending rounds to score.
        sizes: The checkpoints that are cells of the grid; empty if early stopping selects one.
        early_stopping: The rule for `n_estimators=auto`.
    """

    checkpoints: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    early_stopping: EarlyStoppingRule | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class TrialTask(WorkerTask):
    """Fit with early stopping within a time limit, and score the held-out rows at the best round.

    Attributes:
        checkpoints: The ascending rounds at which the fit may stop.
        early_stopping: The stopping and pruning rule.
        time_limit_s: The remainder of the search's budget.
        max_training_rows: If set, the trial runs on a subsample, and returns no predictions.
    """

    checkpoints: tuple[int, ...]
    early_stopping: EarlyStoppingRule
    time_limit_s: float
    max_training_rows: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportanceTask(WorkerTask):
    """Fit, and measure permutation importance on the test rows.

    Attributes:
        n_estimators: The number of trees.
        max_training_rows: The training rows are subsampled to this number.
        max_test_rows: The test rows are subsampled to this number.
        repeat_count: The number of permutations of each column.
    """

    n_estimators: int
    max_training_rows: int
    max_test_rows: int
    repeat_count: int


@dataclass(frozen=True, eq=False, kw_only=True)
class FullFitTask(WorkerTask):
    """Fit `n_estimators` trees on all rows, whatever the `split`, and predict those rows."""

    n_estimators: int


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureSelectionTask(WorkerTask):
    """Select the kinds of generated feature, on the first splits.

    Attributes:
        budget_s: The time for this task, and for fitting the kept kinds on every split.
        may_log_target: Whether a log target is a candidate.
    """

    budget_s: float
    may_log_target: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldFeaturesTask(WorkerTask):
    """Fit the generators of `plan` on the split's training rows, with the target's `options`."""

    plan: FeaturePlan
    options: TargetOptions


class FeatureSelectionOutput(Struct, tag=True):
    """The output of a `FeatureSelectionTask`: the `plan`, and `options` with any log target."""

    plan: FeaturePlan
    options: TargetOptions


class FitOutput(Struct, kw_only=True, tag=True):
    """The output of a `FitTask` or a `TrialTask`. The default stands for a failed fit.

    Attributes:
        rounds: The checkpoints that were scored.
        by_round: The scores, tree count and training time at each of `rounds`.
        sizes: The rounds that are cells: the grid's, or the best one.
        by_size: The prediction time and model size at each of `sizes`, where they were measured.
        stop: A `StopReason`, if early stopping selected the size.
        best_size: The size with the best validation score.
        predictions: The calibrated "valid" and "test" predictions at `best_size`, as float64.
        decision_rule: The rule at `best_size`.
        validation: A classifier's summary at each of `sizes`, for the final decision rule.
        block_losses: A trial's losses on several blocks of rows, by a column like "valid_mse".
    """

    rounds: list[int] = []
    by_round: Columns = {}
    sizes: list[int] = []
    by_size: Columns = {}
    stop: str = ""
    best_size: int = 0
    predictions: dict[str, bytes] = {}
    decision_rule: DecisionRule = DEFAULT_RULE
    validation: dict[int, ValidationSummary] = {}
    block_losses: Columns = {}

    def get_score(self, column: str, size: int | None = None) -> float:
        """Return the value of `column` at `size`, by default at `best_size`."""
        return self.by_round[column][self.rounds.index(size or self.best_size)]

    def compute_sort_key(self, scoring: Scoring, size: int) -> tuple[float, float, int]:
        """Return the key by which the model at `size` competes on this split's validation rows."""
        valid, valid_mse = (self.get_score(f"valid_{name}", size) for name in (scoring.name, "mse"))
        return scoring.metric.compute_sort_key(valid, valid_mse, size)


class Effect(Struct, frozen=True):
    """The partial dependence of a model on one column.

    Attributes:
        values: Values of the column, as in `Dataset.X`.
        predictions: For each value, the mean prediction of the test rows if all had that value:
            one number, or a probability for each class.
    """

    values: list[float]
    predictions: list[list[float]]


class ImportanceOutput(Struct, tag=True):
    """The output of an `ImportanceTask`.

    Attributes:
        loss_increases: By feature, the loss increase of each permutation.
        effects: By feature, for the most important ones; computed on the first split only.
    """

    loss_increases: Columns
    effects: dict[str, Effect] = {}


class TaskResult(Struct, kw_only=True):
    """The outcome of a `WorkerTask`.

    Attributes:
        status: Whether the task finished.
        output: What it computed; None if it did not finish.
        error: Why it did not finish.
        machine: The kind of hardware; None if the cluster lost the task.
        host: The worker's host name.
        spent_s: The task's active time; for a trial, the part that counts against the budget.
        runtime_import_digests: Those of the user's files that only the fit revealed.
    """

    status: Status
    output: FitOutput | ImportanceOutput | FeatureSelectionOutput | FoldFeatures | None = None
    error: str = ""
    machine: Machine | None = None
    host: str = ""
    spent_s: float = 0
    runtime_import_digests: dict[str, str] = {}

    @property
    def fit_output(self) -> FitOutput:
        """The output of a fit or a trial; empty if it did not finish."""
        return self.output if isinstance(self.output, FitOutput) else FitOutput()

    @property
    def is_out_of_budget(self) -> bool:
        """Whether a trial was killed at the end of its time, which is not a failure."""
        return self.status == "timeout" and self.fit_output.stop == "budget"
