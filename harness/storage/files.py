"""Atomic writes, checksummed files and the lock on a sweep."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from filelock import FileLock, Timeout

from harness.errors import InputError

_CHECKSUM_SIZE = sha256().digest_size
_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace `path` by `content`, as `open_atomically` does."""
    with open_atomically(path, durable) as stream:
        stream.write(content)


@contextmanager
def open_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` at once, unless the block raises.

    An existing file's mode is preserved, and its owner and group where permitted. On Linux the
    content is written to an unnamed file, so a process that is killed meanwhile leaves nothing.

    Args:
        path: The destination. Missing parent directories are created.
        durable: Whether to wait for the disk. A file that can be recomputed need not.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    descriptor = _open_unnamed_file(path.parent)
    try:
        with (
            temporary_path.open("xb")
            if descriptor is None
            else os.fdopen(descriptor, "wb") as stream
        ):
            _copy_permissions(path, stream.fileno())
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
            if descriptor is not None:  # link() cannot replace a file, so a rename follows
                os.link(
                    _DESCRIPTOR_DIRECTORY / str(descriptor), temporary_path, follow_symlinks=True
                )
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_unnamed_file(directory: Path) -> int | None:
    """Return an O_TMPFILE descriptor, or None if the platform or file system has none."""
    if not _DESCRIPTOR_DIRECTORY.is_dir():
        return None
    try:
        return os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except AttributeError, OSError:
        return None


def _copy_permissions(source: Path, descriptor: int) -> None:
    try:
        status = source.stat()
    except FileNotFoundError:
        return
    with suppress(AttributeError, OSError):  # Windows has no owners; only root may change one
        os.fchown(descriptor, -1, status.st_gid)
        os.fchown(descriptor, status.st_uid, -1)
    with suppress(PermissionError):  # a file system without modes, such as FAT
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def write_checksummed(path: Path, body: bytes, durable: bool = True) -> None:
    """Atomically write `body` to `path`, after a checksum of the file name and `body`."""
    write_atomically(path, _compute_checksum(path, body) + body, durable)


def read_checksummed(path: Path) -> bytes | None:
    """Return the body of `path`, or None if the file is unreadable, corrupt or renamed."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, body = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return body if checksum == _compute_checksum(path, body) else None


def _compute_checksum(path: Path, body: bytes) -> bytes:
    return sha256(path.name.encode() + body).digest()


@contextmanager
def lock_sweep(output: Path, sweep_id: str, notify: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock on `sweep_id` under the directory `output`; call `notify` before waiting."""
    lock = FileLock(output / "cache" / "locks" / f"{sweep_id}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        notify("The same sweep is running in another process. Waiting for its results.")
        lock.acquire()
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()
