"""The interface between the scheduler and a search, and the record of one trial."""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from harness.search.problem import Problem
from harness.training.tasks import FitOutput, FitTask, TaskResult, TrialTask, WorkerTask

# Yields batches of tasks, is sent each batch's results in the same order, and returns a T.
type Batches[T] = Generator[list[Any], list[TaskResult], T]


class TuningStep(NamedTuple):
    """A trial's position in its algorithm's tuning. The fields are columns of cells.csv.

    Attributes:
        trial: The number of its configuration, from 0.
        origin: What proposed it.
        spent_s: The algorithm's fitting time by its end, for each fold.
        leads: Whether it became the incumbent on the validation rows.
        train_rows: The size of its subsample; None if it had all of its split's training rows.
    """

    trial: int
    origin: str
    spent_s: float
    leads: bool
    train_rows: int | None


@dataclass(frozen=True)
class Trial:
    """One configuration fitted on one split. Grids and tuning both produce these.

    Attributes:
        task: What was fitted.
        result: Its scores by round and its predictions, or why it failed.
        order: Its position among its algorithm's rows in the tables.
        is_candidate: Whether its configuration finished on every split, and so may be selected.
        tuning: Its position in a tuning search; None in a grid.
    """

    task: FitTask | TrialTask
    result: TaskResult
    order: tuple[int, ...]
    is_candidate: bool
    tuning: TuningStep | None = None

    @property
    def output(self) -> FitOutput:
        return self.result.fit_output


class TaskSource(Protocol):
    """Proposes tasks for one dataset, and receives their results.

    Attributes:
        problem: The dataset.
        planned: The tasks known in advance. Cached results of these are told without `ask`.
        notice: A message for the user, once there is one.
    """

    problem: Problem
    planned: list[Any]
    notice: str

    @property
    def progress(self) -> tuple[float, float]:
        """The completed and the total work, which are equal once the source is exhausted."""

    def ask(self) -> WorkerTask | None:
        """Return the next task; None if there is none, or none until more results are told."""

    def tell(self, task: Any, result: TaskResult) -> list[Trial]:
        """Record the `result` of `task`, and return the trials of a configuration it completes."""


class BatchSource[T]:
    """A `TaskSource` that runs a generator of batches, each to its end.

    Args:
        problem: The dataset of the tasks.
        create_batches: Returns the generator. It is given this source, to append to its `trials`
            and to set its `notice` and `fraction`.
        total_work: The weight of this source in the progress bar.

    Attributes:
        trials: The completed trials that `tell` has yet to return.
        fraction: The completed fraction of the work.
        value: What the generator returned, once it has.
    """

    value: T

    def __init__(
        self,
        problem: Problem,
        create_batches: Callable[[BatchSource[T]], Batches[T]],
        total_work: float = 1e-3,
    ) -> None:
        self.problem, self.notice, self.fraction = problem, "", 0.0
        self.planned: list[WorkerTask] = []
        self.trials: list[Trial] = []
        self._total_work, self._batches = total_work, create_batches(self)
        self._start_batch(None)

    @property
    def progress(self) -> tuple[float, float]:
        return self._total_work * (min(self.fraction, 0.99) if self._batch else 1), self._total_work

    def ask(self) -> WorkerTask | None:
        return self._pending.popleft() if self._pending else None

    def tell(self, task: WorkerTask, result: TaskResult) -> list[Trial]:
        self._results[task] = result
        if len(self._results) == len(self._batch):
            self._start_batch([self._results[task] for task in self._batch])
        trials, self.trials = self.trials, []
        return trials

    def _start_batch(self, results: Any) -> None:
        try:
            while not (batch := self._batches.send(results)):
                results = []
        except StopIteration as stop:
            batch, self.value = [], stop.value
        self._batch, self._pending = batch, deque[WorkerTask](batch)
        self._results: dict[WorkerTask, TaskResult] = {}
