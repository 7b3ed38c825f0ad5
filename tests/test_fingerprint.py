"""The cache and `export` follow the user's estimator into the modules that it loads."""

import re
import shutil
import subprocess
import sys

import pytest
from sklearn.datasets import load_diabetes

from harness.cli.main import main
from harness.fingerprint import describe_environment, find_distribution
from harness.storage.results import write_results
from tests.sweeps import run_fits

MODEL = """
import importlib
import numpy as np
from own_tools import level

class Constant:
    def fit(self, X, y):
        from own_space.deep import shift
        self.value_ = level.VALUE + shift.VALUE
        return self

    def predict(self, X):
        return np.full(len(X), self.value_ + importlib.import_module("own_" + "late").VALUE)
"""
FILES = {
    "own_model.py": MODEL,
    "own_tools/__init__.py": "",
    "own_tools/level.py": "from .base import VALUE",
    "own_tools/base.py": "import yaml\nVALUE = 100",
    "own_space/deep/shift.py": "VALUE = 20",
    "own_late.py": "VALUE = 3",
    "own_tools/unused.py": "",
    "own_notes.py": "",
}


@pytest.fixture
def code(tmp_path, monkeypatch):
    directory = tmp_path / "code"
    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    monkeypatch.syspath_prepend(directory)
    yield directory
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def run_sweep(output):
    override = "algorithms.shrunk.regressor=own_model.Constant"
    return run_fits(output, "+sweep=tiny", override, "workers=1")


def edit_module(file):
    file.write_text(file.read_text() + "\nVALUE = 5000")


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"own_late.py"}))
def test_the_fingerprint_covers_exactly_the_imported_modules(code, name):
    before = describe_environment(["own_model.Constant"])
    assert "PyYAML" in before
    edit_module(code / name)
    is_unrelated = name in ("own_tools/unused.py", "own_notes.py")
    assert (describe_environment(["own_model.Constant"]) == before) == is_unrelated


def test_a_package_reinstalled_from_a_directory_changes_the_fingerprint(tmp_path, monkeypatch):
    record = tmp_path / "site-packages" / "own_built-1.dist-info"
    record.mkdir(parents=True)
    (record.parent / "own_built.py").touch()
    (record / "METADATA").write_text("Name: own_built\nVersion: 1\n")
    (record / "direct_url.json").write_text('{"url": "file:///src", "dir_info": {}}')
    monkeypatch.syspath_prepend(record.parent)
    keys = []
    for checksum in "first", "second":
        (record / "RECORD").write_text(f"own_built.py,sha256={checksum},0\n")
        keys.append(describe_environment(["own_built.Model"]))
    assert keys[0] != keys[1]


def test_editing_an_imported_module_invalidates_the_cache(code, tmp_path, capsys):
    mean = load_diabetes().target.mean()
    assert run_sweep(tmp_path).cells.test_mae.max() < 100
    edit_module(code / "own_notes.py")
    run_sweep(tmp_path)
    assert "2 cached, 0 to run" in capsys.readouterr().out
    for name, value in ("own_late.py", 5120), ("own_space/deep/shift.py", 10_100):
        edit_module(code / name)
        assert run_sweep(tmp_path).cells.test_mae.mean() == pytest.approx(value - mean)


@pytest.mark.slow
def test_an_exported_model_loads_where_the_users_modules_are_absent(code, tmp_path, capsys):
    results = run_sweep(tmp_path / "out")
    write_results(results)
    assert main(["export", str(results.directory)]) == 0
    location = re.search(r"load_model\('(.*)'\)", capsys.readouterr().out)[1]
    shutil.rmtree(code)
    script = (
        "import sys, mlflow.pyfunc, pandas as pd\n"
        "rows = pd.DataFrame(0.0, index=[0], columns=sys.argv[2:])\n"
        "print(*mlflow.pyfunc.load_model(sys.argv[1]).predict(rows))"
    )
    command = [
        sys.executable,
        "-c",
        script,
        location,
        *results.manifest.datasets["diabetes"].features,
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(run.stdout) == 123


@pytest.mark.parametrize(
    ("package", "distribution"),
    [
        ("lightgbm", "lightgbm"),
        ("sklearn", "scikit-learn"),
        ("yaml", "PyYAML"),
        ("own_absent", "own_absent"),
    ],
)
def test_a_package_is_mapped_to_its_distribution(package, distribution):
    assert find_distribution(package) == distribution
