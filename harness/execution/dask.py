"""Run fits on an existing Dask cluster. Dask transfers all data, so no shared disk is needed."""

import logging
import warnings
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import Any
from uuid import uuid4

from harness.config.schema import SweepConfig
from harness.errors import InputError, RunError, build_missing_extra_error
from harness.execution.executor import Executor
from harness.execution.local import WorkerProcess
from harness.fingerprint import describe_machine
from harness.records import Machine, TrainingData
from harness.training.tasks import TaskResult, WorkerTask

try:
    import distributed
except ImportError:
    raise build_missing_extra_error("dask") from None

_CONNECT_TIMEOUT_S = 10
_WORKER_COUNT_INTERVAL_S = 2
_CLIENT_LOGGER = logging.getLogger("distributed.client")


class _SlotPool:
    """A sweep's idle processes on one Dask worker. They exit when Dask releases this object."""

    def __init__(self, threads: int, timeout_s: float | None) -> None:
        self._slot_arguments = (threads, timeout_s)
        self._idle_slots: list[WorkerProcess] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _SlotPool, self._slot_arguments  # each worker's copy starts empty

    def run(self, table: TrainingData, fit: WorkerTask) -> TaskResult:
        # Run in a child process, so that a crash or a timeout does not kill the Dask worker.
        try:
            slot = self._idle_slots.pop()
        except IndexError:
            slot = WorkerProcess(*self._slot_arguments)
        result = slot.run(table, fit)
        self._idle_slots.append(slot)
        return result


def _drop_log_record(record: logging.LogRecord) -> bool:
    """Suppress Dask's tracebacks. Errors are reported with the fits that they affect."""
    return False


def _return_table(table: TrainingData) -> TrainingData:
    return table


class DaskExecutor(Executor):
    """Submits fits to the scheduler at `sweep_config.executor.address`."""

    def __init__(self, sweep_config: SweepConfig) -> None:
        super().__init__()
        try:
            self._client = distributed.Client(
                sweep_config.executor.address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError, TypeError) as error:
            address = sweep_config.redact_credentials().executor.address
            raise InputError(
                f"Cannot connect to a Dask scheduler at executor.address={address}."
            ) from error
        _CLIENT_LOGGER.addFilter(_drop_log_record)
        self._slot_pool = self._client.submit(
            _SlotPool, sweep_config.threads, sweep_config.timeout_s, pure=False
        )
        self._tables: dict[str, distributed.Future] = {}
        self._revisions: dict[str, object] = {}
        self._claims: dict[str, list[distributed.Future]] = {}
        self._submission_counter = count()
        self._thread_count, self._thread_count_time = 1, -inf

    def list_machines(self) -> list[Machine]:
        """Wait for the first worker, and return the distinct hardware of all current workers."""
        # An adaptive cluster starts workers only when it has a task.
        probe = self._client.submit(describe_machine, pure=False)
        try:
            if not self._client.nthreads():
                logging.getLogger(__name__).warning("Waiting for a Dask worker. Ctrl-C stops.")
            return list({probe.result(), *self._client.run(describe_machine).values()})
        except CancelledError:
            raise _build_scheduler_error() from None
        except ImportError as error:
            raise InputError(f"Install boosting-harness on each Dask worker: {error}.") from error

    def release_dataset(self, dataset: str) -> None:
        self._tables.pop(dataset, None)
        self._claims.pop(dataset, None)

    def close(self) -> None:
        self._client.close()
        _CLIENT_LOGGER.removeFilter(_drop_log_record)

    def count_workers(self) -> int:
        """Return the cluster's thread count, at least 1 so that a task requests a worker."""
        if (
            monotonic() > self._thread_count_time + _WORKER_COUNT_INTERVAL_S
            and self._client.status == "running"
        ):
            with suppress(OSError):  # the pending fits report a lost scheduler
                self._thread_count = max(sum(self._client.nthreads().values()), 1)
            self._thread_count_time = monotonic()
        return self._thread_count

    def _start_task(self, data: TrainingData, fit: WorkerTask) -> distributed.Future:
        if self._client.status != "running":
            raise _build_scheduler_error()
        if fit.dataset not in self._tables or self._revisions[fit.dataset] != data.revision:
            self.release_dataset(fit.dataset)
            # Unlike scattered data, a task's result is recomputed when its only worker is lost.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._client.submit(_return_table, data, key=f"table-{uuid4().hex}")
            self._tables[fit.dataset], self._revisions[fit.dataset] = future, data.revision
        self._pin_replicas(fit.dataset)
        arguments = (self._slot_pool, self._tables[fit.dataset], fit)
        key, priority = f"fit-{uuid4().hex}", -next(self._submission_counter)
        return self._client.submit(_SlotPool.run, *arguments, key=key, priority=priority)

    def _pin_replicas(self, dataset: str) -> None:
        """Submit one task for each thread that depends on the table and can never run.

        Dask keeps only as many replicas as there are waiting tasks, so a worker would otherwise
        drop the table between two fits and transfer it again.
        """
        claims, table = self._claims.setdefault(dataset, []), self._tables[dataset]
        while len(claims) < self.count_workers():
            key = f"claim-{uuid4().hex}"
            claims.append(self._client.submit(_return_table, table, key=key, resources={key: 1}))

    def _get_result(self, future: distributed.Future) -> TaskResult:
        try:
            return future.result()
        except CancelledError:
            raise _build_scheduler_error() from None
        except Exception as error:  # such as KilledWorker, after Dask's retries
            return TaskResult(
                status="failed", error=f"The Dask task failed with {type(error).__name__}."
            )


def _build_scheduler_error() -> RunError:
    return RunError(
        "The connection to the Dask scheduler was lost. Finished fits are kept: rerun to resume."
    )
