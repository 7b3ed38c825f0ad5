"""The SQLite database in `output`: creation, journal mode and relocation of artifact paths."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from harness.errors import RunError
from harness.storage.files import write_atomically
from harness.tracking.destination import Destination

# An experiment tag: the name of its directory under OUTPUT/artifacts.
ARTIFACT_DIRECTORY_TAG = "artifact_folder"
# A write-ahead log requires shared memory between its users, so it corrupts on a network mount.
_LOCAL_FILE_SYSTEMS = frozenset(
    [
        "apfs",
        "bcachefs",
        "btrfs",
        "ext2",
        "ext3",
        "ext4",
        "f2fs",
        "hfs",
        "ntfs",
        "overlay",
        "refs",
        "tmpfs",
        "ufs",
        "xfs",
        "zfs",
    ]
)


def prepare_database(destination: Destination) -> None:
    """Create or relocate the database, and configure this process to write to it."""
    from sqlalchemy import Engine, event

    # Two processes that create the same database would collide.
    with FileLock(destination.output / "cache" / "locks" / "tracking.lock"):
        os.chdir(destination.output)
        if not has_database(destination):
            _create_database(destination)
        relocate_database(destination)
    if is_local_file_system(destination.output):
        event.listen(Engine, "connect", _enable_wal)


def has_database(destination: Destination) -> bool:
    """Return False if the file is missing, or was recreated without tables by a connection."""
    if not destination.database.exists():
        return False
    with suppress(sqlite3.Error), closing(sqlite3.connect(destination.database)) as connection:
        return bool(connection.execute("SELECT 1 FROM sqlite_master").fetchone())
    return True  # corrupt or locked, which the next query reports


def is_local_file_system(directory: Path) -> bool:
    """Return True if the absolute path `directory` is on a known local file system."""
    mounts = {
        Path(mount.mountpoint): mount  # a later mount hides an earlier one at the same path
        for mount in psutil.disk_partitions(all=True)
    }
    for path in (directory, *directory.parents):
        if mount := mounts.get(path):
            is_remote = "remote" in mount.opts.split(",")  # a network drive on Windows
            return mount.fstype.lower() in _LOCAL_FILE_SYSTEMS and not is_remote
    return False


def checkpoint_wal(destination: Destination) -> None:
    """Move the write-ahead log into the database file, so that a copy of that file is complete."""
    uri = f"{destination.database.as_uri()}?mode=rw"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, timeout=1, uri=True)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def relocate_database(destination: Destination) -> None:
    """Update the absolute artifact paths and the journal mode after `output` is moved or copied.

    Raises:
        RunError: If the database is corrupt or stays locked.
    """
    try:
        with closing(sqlite3.connect(destination.database, timeout=60)) as connection:
            if not is_local_file_system(destination.output):
                connection.execute("PRAGMA journal_mode = DELETE")  # the file stores WAL mode
            with connection:
                _update_artifact_paths(connection, destination.artifacts)
    except sqlite3.Error as error:
        message = f"{destination.database.name} cannot be used ({error})."
        if error.sqlite_errorname in ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR"):
            message += " Move it away, and run `publish` on each sweep to create a new database."
        raise RunError(message) from error


def _create_database(destination: Destination) -> None:
    """Migrate a temporary file and copy it, since an interrupted migration cannot be resumed."""
    from mlflow import MlflowClient
    from sqlalchemy import Connection, Engine, event

    partial = Path("cache") / "mlflow.partial.db"
    stale_logs = Path().glob(f"{destination.database.name}-[ws][ah][lm]")  # -wal and -shm
    for stale_file in [*partial.parent.glob(f"{partial.name}*"), *stale_logs]:
        stale_file.unlink()
    engines: set[Engine] = set()

    def record_engine(connection: Connection) -> None:
        engines.add(connection.engine)

    event.listen(Engine, "connect", _disable_fsync)
    event.listen(Engine, "engine_connect", record_engine)
    try:
        MlflowClient(f"sqlite:///{partial.as_posix()}").search_experiments(max_results=1)
    finally:
        event.remove(Engine, "connect", _disable_fsync)
        event.remove(Engine, "engine_connect", record_engine)
        for engine in engines:  # MLflow keeps the file open, and Windows cannot delete it then
            engine.dispose()
    write_atomically(destination.database, partial.read_bytes())
    partial.unlink()


def _disable_fsync(connection: sqlite3.Connection, _: object) -> None:
    """Skip fsync in the hundreds of migration steps. Only their result must be durable."""
    connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")


def _enable_wal(connection: sqlite3.Connection, _: object) -> None:
    """Avoid an fsync at each of a run's four commits. A power loss drops only the latest."""
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")


def _update_artifact_paths(connection: sqlite3.Connection, artifacts: Path) -> None:
    experiments = connection.execute(
        "SELECT experiment_id, artifact_location, value FROM experiments"
        " JOIN experiment_tags USING (experiment_id) WHERE key = ?",
        [ARTIFACT_DIRECTORY_TAG],
    ).fetchall()
    for experiment_id, old, directory in experiments:
        if (new := (artifacts / directory).as_uri()) == old:
            continue
        for table, column in (
            ("experiments", "artifact_location"),
            ("logged_models", "artifact_location"),
            ("runs", "artifact_uri"),
        ):
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                f" WHERE experiment_id = :id AND instr({column}, :old) = 1",
                {"new": new, "old": old, "id": experiment_id},
            )
