import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import algorithms
from algorithms.engine.gradients import add_leaf_values
from algorithms.engine.jit.compiler import IS_BOUNDS_CHECKED
from algorithms.engine.weights import write_class_pairs
from tests.algorithms.tables import make_table

PREDICTION_SCRIPT = """
import pickle, sys, algorithms
state, X = pickle.load(sys.stdin.buffer)
algorithms.import_state(state).predict_proba(X)
"""

WARM_UP_SCRIPT = """
from numba.core import event
with event.install_recorder("numba:compile") as import_events:
    import algorithms
assert not import_events.buffer, "import_events compiled something"

with event.install_recorder("numba:compile") as warm_up_events:
    algorithms.warm_up()
assert not warm_up_events.buffer, "the disk cache was not used"

import numpy as np
from tests.algorithms.tables import SEEDED_ESTIMATORS, make_table_for
with event.install_recorder("numba:compiler_lock") as fit_events:
    for estimator in SEEDED_ESTIMATORS:
        X, y = make_table_for(estimator, 400)
        X = np.asfortranarray(X, np.float32)
        X.flags.writeable = y.flags.writeable = False
        estimator(2, max_bins=300).fit(X, y, sample_weight=np.ones(400, int)).predict(X[::2])
assert not fit_events.buffer, "a fit compiled or loaded something"
"""


@pytest.mark.slow
def test_only_the_first_warm_up_compiles(pytestconfig):
    algorithms.warm_up()
    result = subprocess.run(
        [sys.executable, "-c", WARM_UP_SCRIPT],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_compilation_notice_is_printed_once(pytestconfig, tmp_path):
    script = (
        "import numpy as np; from algorithms.engine import weights, gradients;"
        "weights.normalize_weights(np.ones(1)); gradients.compute_softmax(np.ones((2, 1)))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr.count("Compiling the tree engine") == 1
    assert {"_checked" in path.name for path in tmp_path.rglob("*.nbi")} == {IS_BOUNDS_CHECKED}


@pytest.mark.skipif(not IS_BOUNDS_CHECKED, reason="needs NUMBA_BOUNDSCHECK=1")
def test_bounds_checks_cover_plain_and_vector_accesses():
    with pytest.raises(IndexError):
        add_leaf_values(np.zeros(1), np.ones(1, np.uint32), np.zeros(1), 0, 1)
    with pytest.raises(IndexError, match="vector"):
        write_class_pairs(np.ones(3), np.zeros(3, np.uint32), np.zeros((2, 2)))


def test_kernel_rejects_undeclared_argument_types():
    with pytest.raises(TypeError, match="No matching definition"):
        add_leaf_values(np.zeros(1, np.float32), np.zeros(1, np.uint32), np.zeros(1), 0, 1)


def run_without_cache_directory(script, directory):
    """Run `script` on a copy of the package for which no cache directory can be created.

    A regular file occupies each candidate path, which stops root too, unlike file permissions.
    """
    package = directory / "algorithms"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(algorithms.__file__).parent, package, ignore=ignore)
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    blocked = str(package / "__pycache__")
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=directory,
        env=os.environ | variables | {"PYTHONPATH": str(directory)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("no cache directory is writable") == 1
    assert not list(directory.rglob("*.nbi"))
    return result.stdout


@pytest.mark.slow
def test_estimator_fits_and_predicts_without_a_writable_cache_directory(tmp_path):
    script = (
        "from algorithms import GradientBoostingClassifier;"
        "print(GradientBoostingClassifier(5).fit([[0], [1]], [7, 9]).predict([[1], [0]]))"
    )
    assert run_without_cache_directory(script, tmp_path) == "[9 7]\n"


@pytest.mark.slow
def test_prediction_compiles_no_training_kernel_and_only_one_dtype(pytestconfig, tmp_path):
    X, y = make_table(50, 3)
    model = algorithms.GradientBoostingClassifier(2).fit(X, y)
    subprocess.run(
        [sys.executable, "-c", PREDICTION_SCRIPT],
        input=pickle.dumps((algorithms.export_state(model), X)),
        cwd=pytestconfig.rootpath,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
        check=True,
    )
    cached = [path.name for path in tmp_path.rglob("*.nbc")]
    assert {name.split(".")[0] for name in cached} == {"compiler", "predictor", "gradients"}
    assert len(cached) == 5  # the layout's constructor, three predictor kernels and the softmax
