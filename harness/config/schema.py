"""The typed, frozen config of a sweep. docs/configuration.md describes each key."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from harness.errors import InputError
from harness.formatting import redact_credentials
from harness.records import N_ESTIMATORS, SHARED_AXES, TaskType

Column = str | int  # a name, or an index from 0; -1 is the last
ROW_ORDER = "row_order"  # as `cv.time`, unless a column has that name
FoldCount = Annotated[int, Meta(ge=2, le=100)]
RepeatCount = Annotated[int, Meta(ge=1, le=100)]
TestSize = Annotated[int, Meta(ge=1)] | Annotated[float, Meta(gt=0, lt=1)]


class RowSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a table's rows depend on each other."""

    group: Column | None = None
    time: Column | None = None
    independent: bool = False  # in any way that `group` and `time` do not name


class DatasetSplitSpec(RowSpec, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of `SplitSpec` for one dataset. None keeps the sweep's value."""

    folds: FoldCount | None = None
    repeats: RepeatCount | None = None
    test_size: TestSize | None = None
    valid_size: Annotated[float, Meta(gt=0, lt=1)] | None = None
    stratify: bool | None = None
    group_duplicates: bool | None = None

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults."""
        defaults, values = structs.asdict(DatasetSplitSpec()), structs.asdict(self)
        return {key: value for key, value in values.items() if value is not defaults[key]}


class DataSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table: from a file (`path`), from OpenML (`openml`) or from a function (`loader`)."""

    path: str | None = None
    openml: Annotated[int, Meta(ge=1)] | None = None
    openml_task: Annotated[int, Meta(ge=1)] | None = None  # its splits replace those of `cv`
    loader: str | None = None
    params: dict[str, Any] = {}
    target: Column | None = None
    task: TaskType | None = None
    positive: str | bool | None = None  # by default the rarer of two
    classes: tuple[str | bool, ...] = ()  # the labels in order; by default they are sorted
    weight: Column | None = None
    drop: tuple[Column, ...] = ()
    keep: tuple[Column, ...] = ()
    cv: DatasetSplitSpec = DatasetSplitSpec()  # overrides the sweep's keys for this dataset

    # How to parse the file. Each key that is unset is inferred from the file.
    sheet: str | int | None = None  # a name, or an index from 0
    encoding: str | None = None
    separator: str | None = None  # one character, or a name such as semicolon
    title_rows: Annotated[int, Meta(ge=0)] | None = None  # lines above the table
    header: bool | None = None
    skip_lines: tuple[Annotated[int, Meta(ge=1)], ...] = ()  # numbered as an editor does
    decimal: Literal["point", "comma", ".", ","] | None = None  # the other separates thousands
    date_order: Literal["day_first", "month_first", "year_first"] | None = None
    totals: Literal["drop", "keep"] | None = None  # rows that sum up other rows
    missing: tuple[str | int | float, ...] = ()  # besides blank, ?, NA and the like
    not_missing: tuple[str, ...] = ()
    categories: tuple[Column, ...] = ()
    numbers: tuple[Column, ...] = ()  # any other value there is missing

    @property
    def decimal_mark(self) -> str | None:
        return {"point": ".", "comma": ","}.get(self.decimal or "", self.decimal)


class SplitSpec(RowSpec, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Cross-validation, or one holdout split for each repeat when `test_size` is set."""

    folds: FoldCount = 5
    repeats: RepeatCount = 1
    test_size: TestSize | None = None
    valid_size: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    stratify: bool = True
    group_duplicates: bool = True


Size = Annotated[int, Meta(ge=1, le=100_000)]
Depth = Annotated[int, Meta(ge=1, le=16)]
Share = Annotated[float, Meta(gt=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=1024)]
NOT_EMPTY = Meta(min_length=1)
Loss = Literal["squared_error", "absolute_error", "huber", "quantile", "poisson"]
Profile = Literal["matched", "defaults"]
LearningRates = Annotated[tuple[Annotated[float, Meta(gt=0, le=1e6)], ...], NOT_EMPTY]
TreeCounts = Annotated[tuple[Size | Literal["auto"], ...], NOT_EMPTY]

DEFAULT_OUTPUT = "results"
DEFAULT_TIME_LIMIT_S = 120.0
# How and where a sweep runs. None of these changes a score.
RUN_KEYS = ("workers", "timeout_s", "fail_fast", "output", "tracking", "executor")


class AlgorithmSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A built-in `adapter`, or the import paths of the user's own estimators."""

    adapter: str | None = None
    params: dict[str, Any] = {}
    grid: dict[str, Any] = {}  # a list of values for each parameter that is to be an axis
    space: dict[str, Any] = {}  # for tuning: a range, a list of choices or one value for each
    min_trial_trees: Size = 1  # early stopping in tuning selects no fewer trees
    # Standard errors by which a trial must beat the library's defaults to replace them.
    defaults_margin: Annotated[float, Meta(ge=0, le=100)] = 0.5
    notes: tuple[str, ...] = ()  # for the report: how it differs from the other algorithms
    classifier: str | None = None
    regressor: str | None = None
    axes: dict[str, str | None] = {}  # the estimator's names for the shared axes and the size
    native_missing: bool = False
    staged: bool = False  # its `staged_predict` gives what fewer rounds would


class SearchSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Tuning has either a wall-clock limit for each dataset, or equal budgets.

    A budget is for each algorithm in each fold. Given both, the first to run out ends the search.
    """

    kind: Literal["grid", "tune", "benchmark"] = "grid"
    time_limit_s: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    budget_s: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    trials: Annotated[int, Meta(ge=1, le=10_000)] | None = None

    @property
    def wall_clock_limit_s(self) -> float | None:
        """`time_limit_s` or its default; None for a grid, and under equal budgets."""
        if self.kind != "tune" or self.budget_s or self.trials:
            return None
        return self.time_limit_s or DEFAULT_TIME_LIMIT_S


class ErrorCosts(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The cost of each kind of error, which the threshold minimizes."""

    false_positive: Annotated[float, Meta(gt=0, le=1e15)] = 1.0
    false_negative: Annotated[float, Meta(gt=0, le=1e15)] = 1.0


class ExecutorSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Literal["local", "dask"] = "local"
    address: str | None = None


class TrackingSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    uri: str | None = None
    artifact_root: str | None = None  # for a database URI, which has no artifact store


class SweepConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=100)]
    algorithms: Annotated[dict[str, AlgorithmSpec], NOT_EMPTY]
    datasets: Annotated[dict[str, DataSpec], NOT_EMPTY]
    suite: str | None = None  # where `datasets` came from; composition has expanded it
    learning_rate: LearningRates
    n_estimators: TreeCounts
    max_trees: Size = 10_000  # under n_estimators=auto
    max_depth: Annotated[tuple[Depth, ...], NOT_EMPTY]
    subsample: Annotated[tuple[Share, ...], NOT_EMPTY]
    search: SearchSpec = SearchSpec()
    features: Literal["none", "basic", "auto"] = "none"  # new sweeps take config.yaml's default
    profile: Profile
    loss: tuple[Loss, ...] = ()  # for numeric targets; empty keeps each library's default
    quantile: Annotated[float, Meta(gt=0, lt=1)] = 0.5  # of that loss, and of the pinball metric
    metric: str | None
    metric_direction: Literal["higher", "lower"] | None = None  # of the user's own function
    metric_pickle: str | None = None  # a scorer object from Python, which `metric` then describes
    lift_share: Share = 0.1
    costs: ErrorCosts | None = None
    seed: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    cv: SplitSpec
    workers: Count | None
    threads: Count
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)] | None
    fail_fast: bool
    output: Annotated[str, NOT_EMPTY]
    tracking: TrackingSpec
    executor: ExecutorSpec

    @property
    def search_count(self) -> int:
        """The number of tuning searches: one for each dataset, algorithm and split."""
        splits = self.cv.repeats * (self.cv.folds if self.cv.test_size is None else 1)
        return len(self.datasets) * len(self.algorithms) * splits

    def get_shared_axes(self) -> dict[str, tuple[Any, ...]]:
        """Return the values of each shared axis, and of `n_estimators`."""
        return {axis: getattr(self, axis) for axis in (*SHARED_AXES, N_ESTIMATORS)}

    def redact_credentials(self) -> SweepConfig:
        """Return a copy without passwords, to print or store."""
        uri, root, address = self.tracking.uri, self.tracking.artifact_root, self.executor.address
        return structs.replace(
            self,
            tracking=TrackingSpec(
                uri=uri and redact_credentials(uri), artifact_root=root and redact_credentials(root)
            ),
            executor=structs.replace(
                self.executor, address=address and redact_credentials(address)
            ),
        )


def sort_axis_values(values: tuple[Any, ...], key: str) -> tuple[Any, ...]:
    """Return the distinct `values` of the axis `key`, ascending."""
    if "auto" in values and len(set(values)) > 1:
        raise InputError(f"{key} is either auto or a list of numbers, not both.")
    return tuple(sorted(set(values)))
