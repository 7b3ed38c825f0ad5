import pytest

from tests.sweeps import run_fits


def test_iris_holdout_gives_the_tutorials_accuracy(tmp_path):
    cells = run_fits(tmp_path, "+sweep=iris_holdout", "workers=1").cells.set_index("algorithm")
    assert cells["test_accuracy"]["scratch_adaboost_real"] == pytest.approx(0.9210526, abs=5e-8)
    assert cells["test_accuracy"]["sklearn_adaboost"] == pytest.approx(0.9473684, abs=5e-8)
    assert cells["valid_accuracy"].isna().all()


def test_hastie_gives_figure_10_2(tmp_path):
    results = run_fits(tmp_path, "+sweep=hastie", "workers=1")
    (split,) = results.manifest.datasets["hastie_10_2"].splits
    assert (split.n_train, split.n_test) == (2000, 10000)
    error = 1 - results.cells.set_index(["algorithm", "n_estimators"])["test_accuracy"]
    assert error["scratch_adaboost_real", 1] == pytest.approx(0.46, abs=0.015)
    assert error["scratch_adaboost_real", 400] == pytest.approx(0.058, abs=0.006)
    assert error["sklearn_adaboost", 400] == pytest.approx(0.111, abs=0.015)
