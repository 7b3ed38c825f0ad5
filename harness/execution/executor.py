"""The interface of the backends that run worker tasks."""

from queue import Empty, SimpleQueue
from typing import Any

from harness.config.schema import SweepConfig
from harness.records import Machine, TrainingData
from harness.training.tasks import TaskResult, WorkerTask

_TASKS_PER_WORKER = 3  # queued at once, so that no worker waits while results are stored


class Executor:
    """Runs tasks on long-lived workers, and returns their results in order of completion."""

    def __init__(self) -> None:
        self._tasks_by_future: dict[Any, WorkerTask] = {}
        self._completed: SimpleQueue[Any] = SimpleQueue()

    @property
    def has_idle_worker(self) -> bool:
        return len(self._tasks_by_future) < self.count_workers()

    @property
    def has_capacity(self) -> bool:
        return len(self._tasks_by_future) < _TASKS_PER_WORKER * self.count_workers()

    def submit(self, data: TrainingData, task: WorkerTask) -> None:
        """Queue `task`, whose dataset is `data`."""
        future = self._start_task(data, task)
        self._tasks_by_future[future] = task
        future.add_done_callback(self._completed.put)

    def wait_for_result(self, timeout_s: float) -> tuple[WorkerTask, TaskResult] | None:
        """Return a completed task with its result; None if there is none within `timeout_s`."""
        try:
            future = self._completed.get(timeout=timeout_s)
        except Empty:
            return None
        return self._tasks_by_future.pop(future), self._get_result(future)

    def count_workers(self) -> int:
        """Return the number of tasks that can run at once."""
        raise NotImplementedError

    def list_machines(self) -> list[Machine]:
        """Return the kinds of hardware on which a task may run."""
        raise NotImplementedError

    def release_dataset(self, dataset: str) -> None:
        """Free `dataset`, which no further task needs."""

    def close(self) -> None:
        """Stop the running tasks, and end the workers."""
        raise NotImplementedError

    def _start_task(self, data: TrainingData, task: WorkerTask) -> Any:
        raise NotImplementedError

    def _get_result(self, future: Any) -> TaskResult:
        return future.result()


def create_executor(sweep_config: SweepConfig) -> Executor:
    """Return the backend that the `executor` of `sweep_config` names."""
    if sweep_config.executor.kind == "dask":
        from harness.execution.dask import DaskExecutor

        return DaskExecutor(sweep_config)
    from harness.execution.local import LocalExecutor

    return LocalExecutor(sweep_config)
