"""A sweep's plan: its validated algorithms, and its datasets, which load one at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from time import monotonic

import pandas as pd
from msgspec import structs

from harness.config.schema import SplitSpec, SweepConfig
from harness.data.dataset import Dataset
from harness.data.loading import load_dataset
from harness.errors import AmbiguousInputError, InputError, Overrides
from harness.formatting import format_list
from harness.records import DataEvent
from harness.search.algorithm import Algorithm
from harness.search.base import TaskSource
from harness.search.estimator_checks import check_algorithms
from harness.search.grid import GridSearch
from harness.search.problem import Problem
from harness.search.scoring_config import (
    resolve_metric_source,
    resolve_scoring,
    resolve_target_options,
)
from harness.search.timed_search import RecordedClock, create_timed_search
from harness.search.tuning import create_budget_search, create_replay
from harness.storage.manifest import Manifest
from harness.training.metrics import Scoring

MAX_CELL_FOLDS = 250_000
_STARTUP_S = 1.5  # the imports before a plan is made, which count against search.time_limit_s
_MAX_ENGINE_LOAD_S = 3  # loading compiled kernels is faster; anything slower is compilation
_MIN_HOLDOUT_TEST_ROWS = 4000
_MIN_HOLDOUT_SIZE = 50_000  # rows, times half the number of classes


@dataclass(frozen=True)
class RejectedDataset:
    """A dataset that cannot be used, in a sweep whose other datasets can."""

    dataset: str
    error: InputError


@dataclass
class SweepPlan:
    """A sweep's config, validated as far as is possible without its datasets.

    Attributes:
        sweep_config: The config.
        frame: A table that replaces the only dataset's source.
        stored: The manifest of a past sweep to refit. Its data checks are not repeated.
        stored_trials: That sweep's cells, if its tuning trials are to be replayed.
        with_commands: Adds the user's whole command for each resolution to an error.
        algorithms: The algorithms that support the sweep's losses, by name.
        notices: Messages about what was requested and is not supported.
        load_times: The value of `time.monotonic` at which each dataset began to load.

    Raises:
        InputError: If the config is invalid.
    """

    sweep_config: SweepConfig
    frame: pd.DataFrame | None = None
    stored: Manifest | None = None
    stored_trials: pd.DataFrame | None = None
    with_commands: Callable[[AmbiguousInputError], AmbiguousInputError] = lambda error: error
    algorithms: dict[str, Algorithm] = field(init=False)
    notices: list[str] = field(init=False)
    load_times: dict[str, float] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        config = self.sweep_config
        self.load_times[self.dataset_names[0]] = monotonic() - _STARTUP_S
        resolve_metric_source(config)
        self.algorithms, self.notices = {}, []
        for name in config.algorithms:
            algorithm = Algorithm.from_config(name, config)
            if unsupported := [loss for loss in config.loss if loss not in algorithm.losses]:
                supported = format_list(algorithm.losses)
                outcome = f"runs with {supported} alone" if supported else "is left out"
                self.notices.append(
                    f"{name} has no {format_list(unsupported)} loss, so it {outcome}."
                )
            if algorithm.losses or not config.loss:
                self.algorithms[name] = algorithm
        if not self.algorithms:
            raise InputError(f"{' '.join(self.notices)} Choose another loss, or other algorithms.")
        self._check_grid_size()
        for algorithm in self.algorithms.values():
            self._check_search(algorithm)

    @property
    def dataset_names(self) -> list[str]:
        return list(self.stored.datasets if self.stored else self.sweep_config.datasets)

    def load_dataset(self, name: str) -> Dataset:
        """Read, prepare and split the dataset `name`, or raise InputError."""
        config, stored = self.sweep_config, self.stored
        try:
            return load_dataset(
                name,
                config.datasets[name],
                config.cv,
                config.seed,
                Path(config.output) / "cache" / "openml",
                self.frame,
                run_checks=stored is None,
                parse_bounds=stored is None or stored.format_version >= 3,
                features=config.features,
            )
        except AmbiguousInputError as error:
            if stored:
                raise InputError(
                    f"{name} no longer reads as it did for this sweep. Run the sweep again. "
                    f"{error.cause}"
                ) from None
            if len(config.datasets) > 1:
                error.resolutions = [scope_overrides(name, each) for each in error.resolutions]
            raise self.with_commands(error) from None

    def load_problem(self, name: str) -> Problem:
        """Return the dataset `name` with its scoring: the stored one, for a past sweep."""
        self.load_times.setdefault(name, monotonic())
        if self.sweep_config.search.wall_clock_limit_s and not self.stored:
            self.load_times[name] += _compile_engine()
        dataset, config = self.load_dataset(name), self.sweep_config
        is_one_split = self.stored and len(self.stored.datasets[name].splits) == 1
        if is_one_split or (not self.stored and _is_holdout_sufficient(dataset, config)):
            dataset = _keep_last_split(dataset)
        data = dataset.to_training_data()
        if self.stored:
            record = self.stored.datasets[name]
            data = replace(data, feature_plan=record.feature_plan)
            scoring = record.scoring or Scoring(record.task, record.metric)
            options = record.target_options
        else:
            algorithms = self.algorithms.values()
            excluded = tuple(
                n for n in dataset.features if any(a.constrains(n) for a in algorithms)
            )
            data = replace(data, feature_plan=structs.replace(data.feature_plan, excluded=excluded))
            scoring = resolve_scoring(dataset, config)
            options = resolve_target_options(scoring, config)
        return Problem(dataset, scoring, replace(data, options=options), config)

    def iter_problems(self) -> Iterator[Problem | RejectedDataset]:
        """Load each dataset when it is needed. The first item is always a `Problem`.

        Raises:
            InputError: If no dataset is usable, or an algorithm does not suit the first.
        """
        rejected, has_started = [], False
        for name in self.dataset_names:
            try:
                problem = self.load_problem(name)
                if has_started:
                    check_algorithms(self.algorithms.values(), problem.dataset)
            except InputError as error:
                if self.stored:
                    raise
                rejected.append(RejectedDataset(name, error))
            else:
                if not has_started:  # nothing is lost yet by stopping for an algorithm's keys
                    check_algorithms(self.algorithms.values(), problem.dataset)
                has_started = True
                yield problem
                del problem
            if has_started:
                yield from rejected
                rejected = []
        if len({str(each.error) for each in rejected}) == 1:
            raise rejected[0].error
        if rejected:
            raise AmbiguousInputError("\n\n".join(f"{r.dataset}: {r.error}" for r in rejected))

    def create_searches(
        self, problem: Problem, clock: RecordedClock | None = None
    ) -> Sequence[TaskSource]:
        """Return the searches of all algorithms on `problem`; with a `clock`, within its limit."""
        algorithms, kind = self.algorithms.values(), self.sweep_config.search.kind
        if kind == "grid":
            return [GridSearch(problem, algorithm) for algorithm in algorithms]
        if self.stored_trials is not None:
            return [create_replay(problem, each, self.stored_trials) for each in algorithms]
        if clock:
            return [create_timed_search(problem, algorithms, clock)]
        splits = range(len(problem.dataset.splits))
        groups = [[split] for split in splits] if kind == "benchmark" else [list(splits)]
        return [create_budget_search(problem, a, group) for a in algorithms for group in groups]

    def _check_search(self, algorithm: Algorithm) -> None:
        is_tuning = self.sweep_config.search.kind != "grid"
        if (is_tuning or not algorithm.sizes) and not self.sweep_config.cv.valid_size:
            subject = "Tuning" if is_tuning else "n_estimators=auto"
            raise InputError(f"{subject} needs validation rows. Set cv.valid_size=0.2.")
        if is_tuning and not (algorithm.space.ranges or algorithm.space.choices):
            raise InputError(
                f"algorithms.{algorithm.name} has no space to search. Give it one, such as "
                f"'algorithms.{algorithm.name}.space.KEY={{low:1,high:10}}'."
            )

    def _check_grid_size(self) -> None:
        config = self.sweep_config
        size = config.search_count // len(config.algorithms) * max(len(config.loss), 1)
        size *= sum(
            prod(map(len, (config.get_shared_axes() | algorithm.own_axes).values()))
            for algorithm in self.algorithms.values()
        )
        if size > MAX_CELL_FOLDS:
            raise InputError(
                f"The grid has {size:,} cells × folds, and the limit is {MAX_CELL_FOLDS:,}. "
                "Shorten a list, or run it as several sweeps."
            )


def scope_overrides(name: str, overrides: Overrides) -> Overrides:
    """Return `overrides` with their `data` and `cv` keys restricted to the dataset `name`."""
    return {f"datasets.{name}.{key.removeprefix('data.')}": v for key, v in overrides.items()}


def _is_holdout_sufficient(dataset: Dataset, sweep_config: SweepConfig) -> bool:
    """Return whether a time-limited search should replace the default folds by one of them."""
    cv, size = sweep_config.cv, len(dataset.y) * max(len(dataset.classes) / 2, 1)
    return (
        bool(sweep_config.search.wall_clock_limit_s)
        and (cv.folds, cv.repeats) == (SplitSpec().folds, 1)
        and len(dataset.splits[-1].test) >= _MIN_HOLDOUT_TEST_ROWS
        and size >= _MIN_HOLDOUT_SIZE
    )


def _keep_last_split(dataset: Dataset) -> Dataset:
    """Under cv.time, the last split is the one with the latest test rows."""
    if len(dataset.splits) == 1:
        return dataset
    message = (
        f"One holdout of {len(dataset.splits[-1].test):,} test rows is precise enough, and "
        "replaces the 5 folds. Any other cv.folds gives cross-validation."
    )
    events = (*dataset.events, DataEvent("split", message))
    return replace(dataset, splits=dataset.splits[-1:], events=events)


def _compile_engine() -> float:
    """Compile `algorithms` on its first use, and return the time, which no search is charged."""
    from algorithms import warm_up

    start = monotonic()
    warm_up()
    elapsed_s = monotonic() - start
    return elapsed_s if elapsed_s > _MAX_ENGINE_LOAD_S else 0
