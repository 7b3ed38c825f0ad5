import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import log_loss

from benchmarks.tuning import compare_losses, compute_row_losses, write_split


def test_the_split_is_disjoint_and_hides_the_targets_and_dropped_columns(tmp_path):
    rows = pd.DataFrame({"id": range(200), "x": range(200), "level": "None", "y": [0.0, 1.0] * 100})
    rows.to_csv(tmp_path / "table.csv", index=False)
    spec = pd.Series({"path": "table.csv", "target": "y", "task": "classification", "drop": "id"})
    write_split(spec, tmp_path, tmp_path / "split")
    train, test, targets = (
        pd.read_csv(tmp_path / "split" / f"{name}.csv", keep_default_na=False)
        for name in ("train", "test", "targets")
    )
    assert (list(test), len(test), set(test["level"])) == (["x", "level"], 50, {"None"})
    assert sorted([*train["x"], *test["x"]]) == list(range(200))
    assert targets["y"].tolist() == [f"class{x % 2:03}" for x in test["x"]]


def test_row_losses_match_scikit_learn_whatever_the_column_order():
    rng = np.random.default_rng(0)
    probabilities, targets = rng.dirichlet([1, 1, 1], 50), pd.Series(rng.choice(list("abc"), 50))
    predictions = pd.DataFrame(probabilities, columns=["p_a", "p_b", "p_c"]).iloc[:, ::-1]
    losses = compute_row_losses(targets, predictions)
    assert losses.mean() == pytest.approx(log_loss(targets, probabilities))


def test_the_standard_error_is_paired():
    theirs = np.random.default_rng(0).exponential(size=100)
    ours = theirs + np.random.default_rng(1).normal(0, 0.1, 100)
    change, error = compare_losses(ours, theirs)
    assert change == pytest.approx(ours.mean() / theirs.mean() - 1)
    assert change / error == pytest.approx(stats.ttest_rel(ours, theirs).statistic)
