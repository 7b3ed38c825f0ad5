"""Grid search: propose every configuration, and give up only on an algorithm that always fails."""

from collections import Counter, defaultdict

from msgspec import structs

from harness.records import HyperparameterConfig
from harness.search.algorithm import Algorithm
from harness.search.base import Trial
from harness.search.problem import Problem
from harness.training.tasks import FitTask, TaskResult

_SKIPPED_PREFIX = "Skipped, since the algorithm's first fits all failed with: "


class GridSearch:
    """The `TaskSource` for the grid of `algorithm` on every split of `problem`."""

    def __init__(self, problem: Problem, algorithm: Algorithm) -> None:
        self.problem, self.notice = problem, ""
        # A configuration's folds are consecutive, so that its cells can be logged early.
        self.planned = [
            task
            for hyperparameters in algorithm.grid
            for split in range(len(problem.dataset.splits))
            for task in problem.create_fit_tasks(algorithm, hyperparameters, split)
        ]
        self._grid_indexes = {config: index for index, config in enumerate(algorithm.grid)}
        self._pending = dict.fromkeys(self.planned)
        self._incomplete_counts = Counter(task.hyperparameters for task in self.planned)
        self._results: dict[HyperparameterConfig, dict[FitTask, TaskResult]] = defaultdict(dict)
        self._outcomes: set[tuple[str, str]] = set()  # the distinct (status, error) pairs
        self._incomplete_probes = _select_probes(self.planned)

    @property
    def progress(self) -> tuple[float, float]:
        return len(self.planned) - self._incomplete_counts.total(), len(self.planned)

    def ask(self) -> FitTask | None:
        """Return the next task; while every fit has failed with one error, only a probe."""
        candidates = self._incomplete_probes if self._is_always_failing() else self._pending
        if task := next((task for task in candidates if task in self._pending), None):
            del self._pending[task]
        return task

    def tell(self, task: FitTask, result: TaskResult) -> list[Trial]:
        self._outcomes.add((result.status, result.error))
        self._incomplete_probes = [probe for probe in self._incomplete_probes if probe is not task]
        trials = self._record_result(task, result)
        if self._is_always_failing() and not self._incomplete_probes and self._pending:
            self.notice = (
                f"{task.algorithm} failed with the same error across its grid, so its remaining "
                "fits are skipped."
            )
            skipped = structs.replace(result, error=_SKIPPED_PREFIX + result.error)
            for pending in list(self._pending):
                trials += self._record_result(pending, skipped)
        return trials

    def _is_always_failing(self) -> bool:
        return len(self._outcomes) == 1 and ("ok", "") not in self._outcomes

    def _record_result(self, task: FitTask, result: TaskResult) -> list[Trial]:
        """Return the configuration's trials once all of its tasks have a result."""
        config = task.hyperparameters
        self._pending.pop(task, None)
        self._results[config][task] = result
        self._incomplete_counts[config] -= 1
        if self._incomplete_counts[config]:
            return []
        results = sorted(self._results.pop(config).items(), key=lambda item: item[0].split)
        # A cell is a candidate only if it finished on every fold.
        failed_sizes = {task.sizes for task, result in results if result.status != "ok"}
        order = (self._grid_indexes[config],)
        return [Trial(t, r, order, is_candidate=t.sizes not in failed_sizes) for t, r in results]


def _select_probes(tasks: list[FitTask]) -> list[FitTask]:
    """Select the first, middle and last task, and one with each non-numeric value.

    An error that all of these share is unlikely to come from one value of one axis.
    """
    probes = [tasks[0], tasks[-1], tasks[len(tasks) // 2]]
    seen = {value for task in probes for value in _list_non_numeric_values(task)}
    for task in tasks:
        if not seen.issuperset(values := _list_non_numeric_values(task)):
            seen.update(values)
            probes.append(task)
    return probes


def _list_non_numeric_values(task: FitTask) -> list[str]:
    items = task.hyperparameters.values.items()
    return [repr(item) for item in items if type(item[1]) not in (int, float)]
