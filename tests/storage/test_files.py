import os
import signal
import subprocess
import sys

import pytest

from harness.storage import files
from harness.storage.files import read_checksummed, write_atomically, write_checksummed
from tests.sweeps import ROOT

KILL_DURING_WRITE = """
import os, pathlib, signal, sys
from harness.storage.files import write_atomically
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
write_atomically(pathlib.Path(sys.argv[1]), b"new")
"""


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_replaced_file_keeps_its_mode(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.setattr(files, "_open_unnamed_file", lambda directory: None)
    path, reference = tmp_path / "out.csv", tmp_path / "reference.csv"
    reference.touch()
    write_atomically(path, b"old")
    assert path.stat().st_mode == reference.stat().st_mode
    path.chmod(0o600)
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert set(tmp_path.iterdir()) == {path, reference}


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs Linux")
def test_killed_writer_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "out.csv").write_bytes(b"old")
    process = subprocess.run([sys.executable, "-c", KILL_DURING_WRITE, path], cwd=ROOT)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_checksum_detects_missing_truncated_and_renamed_files(tmp_path):
    path = tmp_path / "a"
    assert read_checksummed(path) is None
    write_checksummed(path, b"body")
    assert read_checksummed(path) == b"body"
    assert read_checksummed(path.copy(tmp_path / "b")) is None
    path.write_bytes(path.read_bytes()[:-1])
    assert read_checksummed(path) is None
