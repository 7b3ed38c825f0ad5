import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from tests.estimators import Shrunk
from tests.sweeps import build_plan, run_fits


def test_each_cell_equals_a_fresh_fit_although_the_estimator_modifies_its_input(tmp_path):
    cells = run_fits(tmp_path, "+sweep=tiny", "workers=1").cells
    X, y = load_diabetes(return_X_y=True)
    splits = build_plan("+sweep=tiny").datasets["diabetes"].splits
    assert len(cells) == 8
    for cell in cells.itertuples():
        train = splits[cell.fold].train
        model = Shrunk(cell.learning_rate, cell.n_estimators).fit(X[train], y[train])
        assert cell.train_mse == pytest.approx(np.mean((model.predict(X[train]) - y[train]) ** 2))
