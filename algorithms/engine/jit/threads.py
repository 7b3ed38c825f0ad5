"""A thread pool whose threads run the same kernel on disjoint ranges, and their barrier."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import joblib
import numpy as np
from numba import types

from algorithms.engine.jit.compiler import Ints1D, compiled, inlined
from algorithms.engine.jit.intrinsics import increment_atomic, load_atomic

# Waking a thread takes about as long as this many iterations of a simple loop.
MIN_PARALLEL_ITERATIONS = 100_000

_ARRIVAL_COUNT, _IS_CANCELLED = range(2)  # indices of `ThreadPool.barrier`
_SPIN_POLLS, _YIELD_POLLS = 4000, 4000
# A pool that gets fewer cores than this during a window has nothing to gain over a single thread.
_MIN_CORES = 1.25
_MIN_WINDOW_S = 0.05
_CONTENDED_WINDOWS = 20  # how long such a pool counts as contended, in lengths of that window
if sys.platform == "win32":
    _YIELD_SYMBOL, _SLEEP_SYMBOL, _SLEEP_DURATION = "SwitchToThread", "Sleep", 1  # milliseconds
else:
    _YIELD_SYMBOL, _SLEEP_SYMBOL, _SLEEP_DURATION = "sched_yield", "usleep", 100  # microseconds
_yield_core = types.ExternalFunction(_YIELD_SYMBOL, types.int32())
_sleep: Any = types.ExternalFunction(_SLEEP_SYMBOL, types.void(types.uint32))


class ThreadPool:
    """The calling thread and `thread_count - 1` workers. Use it as a context manager.

    Attributes:
        thread_count: The number of threads. A pool of one starts no thread.
        barrier: The shared state of `wait_at_barrier`.
    """

    def __init__(self, thread_count: int = 1) -> None:
        self.thread_count = thread_count
        self.barrier = np.zeros(2, np.int64)
        self._executor = ThreadPoolExecutor(thread_count - 1) if thread_count > 1 else None
        self._errors: list[BaseException] = []
        self._window_wall_s = self._window_cpu_s = self._contended_until = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # A worker may be waiting at a barrier that the calling thread will never reach.
        self.barrier[_IS_CANCELLED] = 1
        if self._executor:
            self._executor.shutdown()
        if isinstance(error, InterruptedError) and self._errors:
            raise self._errors[0]

    def start_workers(
        self, function: Callable[..., Any], arguments: Sequence[tuple]
    ) -> list[Future]:
        """Start `function` on each worker with one item of `arguments`; return the futures."""
        if self._executor is None:
            return []
        return [self._executor.submit(self._run_worker, function, *args) for args in arguments]

    def run_on_ranges(self, function: Callable[..., Any], item_count: int, *args: Any) -> None:
        """Call `function(*args, start, stop)` on each thread's range of `item_count` items."""
        arguments = [
            (*args, *get_thread_range(item_count, thread, self.thread_count))
            for thread in range(self.thread_count)
        ]
        futures = self.start_workers(function, arguments[1:])
        function(*arguments[0])
        for future in futures:
            future.result()

    def run_on_rows(self, function: Callable[..., Any], row_count: int, *args: Any) -> None:
        """Call `run_on_ranges`, unless `row_count` is too small to amortize waking the workers."""
        if self.thread_count == 1 or row_count < MIN_PARALLEL_ITERATIONS:
            function(*args, 0, row_count)
        else:
            self.run_on_ranges(function, row_count, *args)

    def run_monitored(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, which all threads run together, and update `is_contended`."""
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        result = function(*args)
        now = time.perf_counter()
        self._window_wall_s += now - wall_start
        self._window_cpu_s += time.process_time() - cpu_start
        if self._window_wall_s >= _MIN_WINDOW_S:
            if self._window_cpu_s < _MIN_CORES * self._window_wall_s:
                self._contended_until = now + _CONTENDED_WINDOWS * self._window_wall_s
            self._window_wall_s = self._window_cpu_s = 0.0
        return result

    def is_contended(self) -> bool:
        """Return whether other processes recently left the pool only about one core.

        Each barrier can then cost a scheduler time slice, so one thread is faster than several.
        """
        return time.perf_counter() < self._contended_until

    def _run_worker(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            function(*args)
        except BaseException as error:  # cancel the barrier, or the other threads would deadlock
            self._errors.append(error)
            self.barrier[_IS_CANCELLED] = 1
            raise


def create_thread_pool(n_jobs: int | None, iteration_count: int) -> ThreadPool:
    """Return a pool of up to `n_jobs` threads (as in joblib) for loops of `iteration_count`."""
    if n_jobs in (None, 1) or iteration_count < MIN_PARALLEL_ITERATIONS:
        return ThreadPool()
    return ThreadPool(min(joblib.effective_n_jobs(n_jobs), joblib.cpu_count()))


@inlined
def get_thread_range(item_count: int, thread: int, thread_count: int) -> tuple[int, int]:
    """Return the start and stop of the part of `item_count` items that belongs to `thread`."""
    return item_count * thread // thread_count, item_count * (thread + 1) // thread_count


@compiled
def wait_at_barrier(barrier: Ints1D, thread_count: int) -> None:
    """Wait until all `thread_count` threads have arrived at `barrier`.

    A waiting thread first spins, then yields its core to any runnable thread, and then sleeps.

    Raises:
        InterruptedError: If the pool has been closed, or one of its workers has raised.
    """
    if thread_count == 1:
        return
    ticket = increment_atomic(barrier, _ARRIVAL_COUNT)
    target_count = (ticket // thread_count + 1) * thread_count
    poll_count = 0
    while load_atomic(barrier, _ARRIVAL_COUNT) < target_count:
        poll_count += 1
        if poll_count <= _SPIN_POLLS:
            continue
        if load_atomic(barrier, _IS_CANCELLED):
            raise InterruptedError
        if poll_count <= _SPIN_POLLS + _YIELD_POLLS:
            _yield_core()
        else:
            _sleep(_SLEEP_DURATION)
