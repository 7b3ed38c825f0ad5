"""The child process that imports and calls MLflow.

MLflow's slow import overlaps with the parent's start-up, and its global state and log output
affect neither the terminal nor a caller that also uses MLflow.
"""

from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from socket import gaierror
from ssl import SSLError
from typing import Any

from harness.errors import RunError
from harness.execution.process import ChildError, ChildProcess
from harness.formatting import redact_credentials
from harness.tracking.database import checkpoint_wal
from harness.tracking.destination import Destination


class TrackingError(RunError):
    """A call to MLflow failed. The results directory is not affected."""


class TrackingProcess:
    """Calls functions of this package by name, such as `experiment.open_experiment`.

    Each function receives `destination` as its first argument.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._child = self._start_child()

    def send(self, function: str, *arguments: Any) -> None:
        """Queue a call of `function` without waiting. The next `call` raises its error."""
        self._child.send(_call_function, function, self.destination, *arguments)

    def call(self, function: str, *arguments: Any) -> Any:
        """Wait for the queued calls, then call `function` and return its result.

        Raises:
            TrackingError: If any of these calls failed.
        """
        self._child.send(_call_and_checkpoint, function, self.destination, *arguments)
        try:
            return self._child.wait()
        except ChildError as error:
            cause = redact_credentials(str(error))[:300]
            raise TrackingError(f"MLflow at {self.destination} failed: {cause}") from None

    def check_experiment(self, name: str) -> None:
        """Raise InputError if experiment `name` of a database URI is outside the artifact root."""
        if self.destination.artifact_root:
            with suppress(TrackingError):  # an unreachable store does not stop the fits
                self.call("experiment.check_experiment", name)

    def restart(self) -> None:
        self.close()
        self._child = self._start_child()

    def detach(self) -> None:
        """Give the child a few seconds to finish its queued calls and run its exit handler."""
        self._child.detach()

    def close(self) -> None:
        self._child.close()

    def _start_child(self) -> ChildProcess:
        child = ChildProcess(environment=self.destination.build_environment())
        child.send(_import_mlflow)
        return child


def _import_mlflow() -> None:
    import_module("harness.tracking.synchronizer")


def _call_function(function: str, destination: Destination, *arguments: Any) -> Any:
    """Resolve `function` in the child, so that the parent never imports MLflow."""
    try:
        return resolve_name(f"harness.tracking.{function}")(destination, *arguments)
    except Exception as error:
        # MLflow, requests and urllib3 each wrap a network error in a longer message.
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, ConnectionError | TimeoutError | gaierror | SSLError):
                raise RunError(f"{cause.strerror or cause}.") from error
            cause = cause.__context__
        raise


def _call_and_checkpoint(function: str, destination: Destination, *arguments: Any) -> Any:
    result = _call_function(function, destination, *arguments)
    if destination.uri is None:
        checkpoint_wal(destination)
    return result
