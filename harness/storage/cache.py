"""The fit cache: one file for each finished task, so that no run repeats another's work."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from harness.fingerprint import compute_digest, compute_file_digests, compute_machine_id
from harness.records import Machine
from harness.storage.files import read_checksummed, write_checksummed
from harness.training.tasks import TaskResult, TrialTask, WorkerTask


class FitCache:
    """The results in `directory` that were computed on any of `machines`."""

    def __init__(self, directory: Path, machines: Iterable[Machine]) -> None:
        self._directory = directory
        self._machine_ids = sorted(map(compute_machine_id, machines))

    def load(self, task: WorkerTask) -> TaskResult | None:
        """Return the result of `task`; None if it is absent, corrupt or stale."""
        if isinstance(task, TrialTask) and (result := self._read(_get_time_limited_key(task))):
            return result
        result = self._read(task.key)
        return None if result and _is_time_limited(task, result) else result

    def store(self, task: WorkerTask, result: TaskResult) -> None:
        """Store the `result` of `task`, unless it failed: the next run then tries again."""
        if result.status == "ok" and result.machine:
            key = _get_time_limited_key(task) if _is_time_limited(task, result) else task.key
            path = self._get_path(key, compute_machine_id(result.machine))
            write_checksummed(path, msgspec.msgpack.encode(result), durable=False)

    def _read(self, key: str) -> TaskResult | None:
        for machine_id in self._machine_ids:
            if body := read_checksummed(self._get_path(key, machine_id)):
                result = msgspec.msgpack.decode(body, type=TaskResult)
                if (
                    compute_file_digests(map(Path, result.runtime_import_digests))
                    == result.runtime_import_digests
                ):
                    return result
        return None

    def _get_path(self, key: str, machine_id: str) -> Path:
        return self._directory / key[:2] / f"{key}-{machine_id}.fit"


def _is_time_limited(task: WorkerTask, result: TaskResult) -> bool:
    """Such a result holds only for its own time limit; any other also serves a longer one."""
    if not isinstance(task, TrialTask):
        return False
    return result.fit_output.stop == "budget" or result.spent_s > task.time_limit_s


def _get_time_limited_key(task: WorkerTask) -> str:
    assert isinstance(task, TrialTask)
    return compute_digest((task.key, task.time_limit_s))
