from math import inf

import pytest
from msgspec import structs
from sklearn.datasets import load_iris

from harness.analysis.leaderboard import build_leaderboards
from harness.report.snippet import generate_estimator_code
from tests.sweeps import build_plan, run_fits_in_process


@pytest.fixture(scope="module")
def results():
    grid = ("algorithms=lightgbm", "learning_rate=0.3", "n_estimators=7", "cv.folds=2")
    return run_fits_in_process(build_plan("datasets=iris", *grid))


def run_code(results, **record_fields):
    record = structs.replace(results.manifest.recipes[0], **record_fields)
    manifest = structs.replace(results.manifest, recipes=(record,))
    (cell,) = build_leaderboards(results)[0].cells
    exec(generate_estimator_code(manifest, "iris", cell), namespace := {})
    return namespace["model"]


def test_nested_estimator_is_built(results):
    stump = {"estimator": "sklearn.tree.DecisionTreeClassifier", "params": {"max_depth": 1}}
    model = run_code(
        results,
        estimator="sklearn.ensemble.AdaBoostClassifier",
        params={"estimator": stump, "learning_rate": 0.3, "random_state": 0},
    ).fit(*load_iris(return_X_y=True))
    assert [tree.get_depth() for tree in model.estimators_] == [1] * 7


def test_quotes_infinity_and_class_indexes_are_preserved(results):
    params = {"tol": inf, "class_weight": {"it's": 2.0, "1": 3.0}, "solver": 'a"\n'}
    model = run_code(
        results, estimator="sklearn.linear_model.LogisticRegression", params=params, size_param=""
    )
    expected = params | {"class_weight": {"it's": 2.0, 1: 3.0}}
    assert expected.items() <= model.get_params().items()
