import numpy as np
import pytest

import harness
from tests.inference.sweeps import generate_customers


@pytest.mark.slow
def test_sweep_on_a_frame_predicts_after_the_frame_is_modified(tmp_path, monkeypatch):
    frame = generate_customers().drop(columns="id").assign(y=lambda rows: rows.y == "007")
    rows = frame.drop(columns="y").set_axis(range(300, 0, -1))
    monkeypatch.chdir(tmp_path)
    grid = {"algorithms": "lightgbm", "learning_rate": 0.3, "n_estimators": 20}
    result = harness.sweep(frame, "y", **grid, cv={"folds": 2}, workers=1, quiet=True)
    targets = frame["y"].to_numpy().copy()
    frame.loc[:, "balance"] = 0.0
    monkeypatch.chdir(tmp_path.parent)

    assert np.mean(result.predict(rows) == targets) > 0.85
    probabilities = result.predict_proba(rows)
    assert list(probabilities) == [False, True] and probabilities.index.equals(rows.index)
    assert (result.predict(rows, threshold=0.2) == (probabilities[True] >= 0.2)).all()
    assert (result.predict(rows, 0.2, positive=False) == (probabilities[False] < 0.2)).all()
    with pytest.warns(UserWarning, match="1 new level in 1 row: 'jul'"):
        result.predict({"month": "jul", "rate": "5%", "balance": 0})
    table = result.evaluate(labelled := rows.assign(y=targets, balance=1.5), by=["month"])
    score = table.query("metric == 'accuracy' and value == 'may'")["score"].iloc[0]
    may = labelled[labelled["month"] == "may"]
    assert score == pytest.approx(np.mean(result.predict(may) == may["y"]))
    with pytest.raises(harness.InputError, match="Did you mean 'n_estimators'"):
        result.predict(rows, n_estimator=20)
