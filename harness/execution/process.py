"""A child process that runs functions, can be killed on its own, and exits with its parent.

The standard process pools cannot cancel a running task, break when one worker crashes, re-import
the caller's script, and cannot start inside a daemonic Dask worker.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from harness.errors import InputError, RunError

# At the default threshold, garbage collection takes a quarter of large libraries' import time.
GC_THRESHOLD = 200_000
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# Dask sets this for its workers. It slows fits unevenly, HistGradientBoosting's by about 15%.
_MALLOC_TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
_EXIT_TIMEOUT_S = 4

_exit_handler: Callable[[], object] | None = None
_idle_event = threading.Event()


class ChildError(RunError):
    """The function raised, or its process died."""


class ChildProcess:
    """Runs picklable functions one at a time. `close()` kills the process.

    Args:
        threads: The thread count of OpenMP, BLAS and Numba in the child.
        environment: Changes to the child's environment variables. None unsets a variable.
    """

    def __init__(
        self, threads: int = 1, environment: Mapping[str, str | None] | None = None
    ) -> None:
        import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        variables: dict[str, str | None] = {**os.environ, _MALLOC_TRIM_VARIABLE: None}
        variables |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
        variables |= {"PYTHONPATH": import_path, **(environment or {})}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.run_child_loop()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("HARNESS_DEBUG") else subprocess.DEVNULL,
            env={name: value for name, value in variables.items() if value is not None},
            start_new_session=True,  # only the parent receives Ctrl-C, and kills its children
        )
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._pending_count = 0
        _start_reader(self._process.stdout, self._replies, lambda queue: queue.put(None))
        self.close = weakref.finalize(self, _kill_process, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def detach(self) -> None:
        """Close the child's input, as the parent's exit would, and wait for its exit handler."""
        with suppress(OSError, subprocess.TimeoutExpired):
            assert self._process.stdin
            self._process.stdin.close()
            self._process.wait(2 * _EXIT_TIMEOUT_S)

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Queue `function(*arguments)` without waiting. The next `wait` raises its error."""
        self._pending_count += 1
        with suppress(OSError, ValueError):  # `wait` reports a dead child
            # Pickled twice, so that the child's main thread does the imports, not its reader.
            _write_message(self._process.stdin, pickle.dumps((function, arguments), protocol=5))

    def call[T](
        self, function: Callable[..., T], *arguments: Any, timeout: float | None = None
    ) -> T:
        """Return `function(*arguments)`. `timeout` and the errors are those of `wait`."""
        self.send(function, *arguments)
        return self.wait(timeout)

    def wait(self, timeout: float | None = None) -> Any:
        """Wait for all queued calls, and return the result of the last one.

        Raises:
            TimeoutError: If a call takes over `timeout` seconds. The child is killed.
            InputError: If the first call that failed raised one.
            ChildError: If it raised any other exception, or the child died.
        """
        replies = [self._receive_reply(timeout) for _ in range(self._pending_count)]
        self._pending_count = 0
        for error, _ in replies:
            if error:
                raise error
        return replies[-1][1]

    def _receive_reply(self, timeout: float | None) -> tuple[Exception | None, Any]:
        try:
            reply = self._replies.get(timeout=timeout)
        except Empty:
            self.close()
            raise TimeoutError from None
        if reply is None:
            self._replies.put(None)
            status = self._process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise ChildError(f"The child process died ({cause}).")
        return reply


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    with suppress(OSError):
        assert process.stdin
        process.stdin.close()


def _write_message(stream: IO[bytes] | None, message: Any) -> None:
    assert stream
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def _start_reader(
    stream: IO[bytes] | None, messages: SimpleQueue[Any], on_eof: Callable[[SimpleQueue[Any]], None]
) -> None:
    def read_messages() -> None:
        assert stream
        try:
            with stream, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    messages.put(pickle.load(stream))
        finally:
            on_eof(messages)

    threading.Thread(target=read_messages, daemon=True).start()


def register_parent_exit_handler(handler: Callable[[], object]) -> None:
    """In a child, run the queued calls and then `handler` when the parent exits, with a timeout."""
    global _exit_handler
    _exit_handler = handler


def _exit_child(calls: SimpleQueue[bytes]) -> None:
    try:
        if _exit_handler:
            threading.Timer(2 * _EXIT_TIMEOUT_S, os._exit, [1]).start()
            calls.put(pickle.dumps((_mark_idle, ())))
            _idle_event.wait(_EXIT_TIMEOUT_S)
            _exit_handler()
    finally:
        os._exit(1)


def _mark_idle() -> None:
    _idle_event.set()


def run_child_loop() -> None:
    """Execute the parent's calls until standard input closes, which any parent exit causes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # keep the libraries' output out of the reply pipe
    warnings.simplefilter("ignore")
    gc.set_threshold(GC_THRESHOLD)
    calls: SimpleQueue[bytes] = SimpleQueue()
    _start_reader(requests, calls, _exit_child)
    while True:
        reply = _execute_call(calls.get())
        with suppress(OSError):  # the parent exited, which the reader thread handles
            replies.write(reply)
            replies.flush()


def _execute_call(call: bytes) -> bytes:
    """Execute a pickled (function, arguments), and return the pickled (error, result)."""
    try:
        function, arguments = pickle.loads(call)
        return pickle.dumps((None, function(*arguments)), protocol=5)
    except InputError as error:
        return pickle.dumps((error, None))
    except RunError as error:
        return pickle.dumps((ChildError(str(error)), None))
    except Exception as error:
        traceback.print_exc()
        text = " ".join(str(error).partition("Stack trace:")[0].split())
        return pickle.dumps((ChildError(f"{type(error).__name__}: {text[:500]}"), None))
