"""Run tasks in parallel processes on this machine."""

import socket
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf
from queue import LifoQueue
from threading import Lock

from joblib import cpu_count
from msgspec import structs

from harness.config.schema import SweepConfig
from harness.execution.executor import Executor
from harness.execution.process import ChildError, ChildProcess
from harness.fingerprint import describe_machine
from harness.records import Machine, TrainingData
from harness.training import worker
from harness.training.tasks import FitOutput, TaskResult, TrialTask, WorkerTask

_BUDGET_TOLERANCE = 1.5  # an uninterruptible trial is killed at this multiple of its time limit


class LocalExecutor(Executor):
    """An executor with the `workers` of `sweep_config`; by default one for each `threads` cores."""

    def __init__(self, sweep_config: SweepConfig) -> None:
        super().__init__()
        count = sweep_config.workers or max(1, cpu_count() // sweep_config.threads)
        self._workers = [
            WorkerProcess(sweep_config.threads, sweep_config.timeout_s) for _ in range(count)
        ]
        self._idle: LifoQueue[WorkerProcess] = LifoQueue()  # the last one used is already started
        for each in self._workers:
            self._idle.put(each)
        self._threads = ThreadPoolExecutor(count)  # each waits for one process

    def count_workers(self) -> int:
        return len(self._workers)

    def list_machines(self) -> list[Machine]:
        return [describe_machine()]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for each in self._workers:
            each.close()

    def _start_task(self, data: TrainingData, task: WorkerTask) -> Future[TaskResult]:
        return self._threads.submit(self._run_on_idle_worker, data, task)

    def _run_on_idle_worker(self, data: TrainingData, task: WorkerTask) -> TaskResult:
        process = self._idle.get()
        try:
            return process.run(data, task)
        finally:
            self._idle.put(process)


class WorkerProcess:
    """One worker, whose process starts on demand and is replaced after a crash or a timeout.

    Args:
        threads: The thread count of each fit.
        timeout_s: The time after which a task is killed; None for no limit.
    """

    def __init__(self, threads: int, timeout_s: float | None) -> None:
        self._threads, self._timeout_s = threads, timeout_s
        self._child: ChildProcess | None = None
        self._loaded_dataset: tuple[str, object] | None = None  # its name and revision
        self._is_closed = False
        self._lock = Lock()  # `close` is called from another thread

    def run(self, data: TrainingData, task: WorkerTask) -> TaskResult:
        """Run `task` on `data`. A failure or a timeout is a result, and does not raise."""
        limit_s = self._timeout_s or inf
        if isinstance(task, TrialTask) and not task.adapter.capabilities.is_interruptible:
            limit_s = min(limit_s, _BUDGET_TOLERANCE * task.time_limit_s + 1)
        try:
            child = self._ensure_child()
            if self._loaded_dataset != (task.dataset, data.revision):
                child.call(worker.set_data, data)
                self._loaded_dataset = task.dataset, data.revision
            child.call(worker.prepare_task, task)
            result = child.call(
                worker.execute_task, task, timeout=None if limit_s == inf else limit_s
            )
        except TimeoutError:
            if limit_s == self._timeout_s:
                result = TaskResult(status="timeout", error=f"It exceeded timeout_s={limit_s:g}.")
            else:
                error = "It exceeded the search's budget, and cannot be interrupted."
                result = TaskResult(status="timeout", error=error, output=FitOutput(stop="budget"))
        except ChildError as error:
            result = TaskResult(status="failed", error=str(error))
        return structs.replace(result, machine=describe_machine(), host=socket.gethostname())

    def close(self) -> None:
        """Kill the process, and refuse further tasks."""
        with self._lock:
            self._is_closed = True
            if self._child:
                self._child.close()

    def _ensure_child(self) -> ChildProcess:
        with self._lock:
            if self._is_closed:
                raise ChildError("The sweep was stopped.")
            if self._child is None or not self._child.is_alive:
                self._child, self._loaded_dataset = ChildProcess(self._threads), None
            return self._child
