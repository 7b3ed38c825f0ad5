"""Artifact roots, unsupported stores, and the journal mode of the local database."""

import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness import InputError
from harness.cli.main import main
from harness.storage.results import write_results
from harness.tracking.database import is_local_file_system, relocate_database
from harness.tracking.destination import Destination
from harness.tracking.process import TrackingProcess
from tests.report.sweeps import build_suite_sweep
from tests.sweeps import USER_CONF
from tests.tracking.stores import create_client, get_summary, publish_results


@pytest.mark.parametrize(
    ("uri", "artifact_root", "message"),
    [
        ("databricks", None, "Databricks, which is not supported"),
        ("databricks://profile", None, "tracking.uri=null"),
        ("https://me:secret@dbc-1.cloud.databricks.com/", None, "Databricks"),
        ("postgresql+psycopg://me:secret@127.0.0.1/mlflow", None, "Add tracking.artifact_root="),
        ("http://127.0.0.1:5000", "/shared", "requires a database URI"),
        (None, "/shared", "requires a database URI"),
    ],
)
def test_invalid_store_is_refused_without_a_connection(tmp_path, uri, artifact_root, message):
    with pytest.raises(InputError, match=message) as raised:
        Destination.from_config(tmp_path, uri, artifact_root)
    assert "secret" not in str(raised.value)


def test_artifact_root_is_an_absolute_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for uri, root, expected in [
        ("mysql://127.0.0.1/mlflow", "s3://bucket/runs/", "s3://bucket/runs"),
        ("mysql://127.0.0.1/mlflow", "my files", (tmp_path / "my files").as_uri()),
        ("sqlite:///team/runs.db?timeout=5", None, (tmp_path / "team" / "artifacts").as_uri()),
    ]:
        assert Destination.from_config("results", uri, root).artifact_root == expected


@pytest.mark.slow
def test_shared_database_never_writes_to_another_users_output(tmp_path, capsys):
    (shared := tmp_path / "shared").mkdir()
    uri = f"sqlite:///{shared / 'mlflow.db'}"
    write_results(
        results := build_suite_sweep(tmp_path / "first" / "sweep", 1, 1, rates=(0.1,), sizes=(1,))
    )
    with closing(TrackingProcess(Destination.from_config(tmp_path / "first", uri))) as tracking:
        publish_results(tracking, results)
    client = create_client(shared)
    artifacts = Path.from_uri(get_summary(client, "lr_grid").info.artifact_uri)
    assert artifacts.is_relative_to(shared / "artifacts") and (artifacts / "cells.csv").is_file()

    # Release 0.3.0 created an experiment under the output directory of its first user.
    foreign = tmp_path / "first" / "artifacts" / "0123abcd"
    client.create_experiment("tiny", foreign.as_uri())
    arguments = ["--config-dir", str(USER_CONF), "+sweep=tiny", "workers=1", f"tracking.uri={uri}"]
    arguments.append(f"output={tmp_path / 'second'}")
    assert main(arguments) == 2
    assert not foreign.exists() and not list(tmp_path.rglob("*.fit"))
    advice = capsys.readouterr().err.partition(" Add ")[2].split()[0].strip("'")
    assert main([*arguments, advice]) == 0
    assert list(foreign.rglob("report.html"))


@pytest.mark.parametrize(
    ("fstype", "options", "expected"),
    [
        ("xfs", "rw", "wal"),
        ("nfs4", "rw", "delete"),
        ("lustre", "rw", "delete"),
        ("fuse.sshfs", "rw", "delete"),
        ("NTFS", "rw,remote", "delete"),
    ],
)
def test_write_ahead_log_requires_a_local_file_system(
    local_tracking, tmp_path, monkeypatch, fstype, options, expected
):
    local_tracking.call("experiment.check_experiment", "Default")  # creates the database
    destination = Destination.from_config(tmp_path, None)
    destination.database.write_bytes(local_tracking.destination.database.read_bytes())
    with closing(sqlite3.connect(destination.database)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    mounts = [
        SimpleNamespace(mountpoint=str(tmp_path.parent), fstype=fstype, opts=options),
        SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert is_local_file_system(tmp_path) == (expected == "wal")
    relocate_database(destination)
    with closing(sqlite3.connect(destination.database)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == (expected,)


def test_temporary_database_is_closed_before_it_is_deleted(local_tracking):
    local_tracking.call("experiment.check_experiment", "Default")
    descriptors = Path(f"/proc/{local_tracking._child._process.pid}/fd")
    if not descriptors.is_dir():
        pytest.skip("This system has no /proc.")
    targets = [str(path.readlink()) for path in descriptors.iterdir()]
    assert any("mlflow.db" in target for target in targets)
    assert not any("partial" in target for target in targets)
