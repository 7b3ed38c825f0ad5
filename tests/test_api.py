import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, make_scorer, median_absolute_error
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBRegressor

import harness
from tests.data.tables import load_table
from tests.inference.sweeps import generate_customers

TINY_GRID = {
    "learning_rate": 0.1,
    "n_estimators": 10,
    "cv": {"folds": 2},
    "workers": 1,
    "quiet": True,
}

# No `if __name__ == "__main__"`, as in a plain script or a notebook.
SCRIPT = """
import sys
import numpy as np, pandas as pd
import harness

random = np.random.default_rng(0)
frame = pd.DataFrame({"x": random.normal(size=80), "kind": random.choice(["a", "b"], 80)})
frame["${y}"] = np.where(frame["x"] + random.normal(size=80) > 0, "yes", "no")
before = frame.copy()
result = harness.sweep(
    frame,
    target="${y}",
    algorithms=["lightgbm", "random_forest"],
    learning_rate=np.array([0.1, 0.3]),
    n_estimators=range(2, 5, 2),
    cv={"folds": 2},
    workers=1,
    quiet=True,
    **{"algorithms.lightgbm.params.reg_alpha": 0.5},
)
assert frame.equals(before) and "mlflow" not in sys.modules
assert sorted(result.summary["algorithm"]) == ["lightgbm", "random_forest"]
assert len(result.cells) == 12 and set(result.cells["status"]) == {"ok"}
assert result.curves["test_accuracy"].between(0, 1).all()
assert result.manifest.datasets["table"].features == ("x", "kind")
assert result.report.is_file() and "&lt;html" in result._repr_html_()
"""


def test_a_plain_script_gets_tables_and_a_report(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


@pytest.mark.slow
def test_matrix_target_values_and_estimator_objects(tmp_path):
    X, y = load_diabetes(return_X_y=True)
    algorithms = ["lightgbm", Ridge(alpha=0.1), XGBRegressor(n_estimators=4, gamma=1.5)]
    result = harness.sweep(X, y, algorithms=algorithms, **TINY_GRID, output=tmp_path)
    sizes = result.summary.set_index("algorithm")["n_estimators"]
    assert set(sizes.index) == {"lightgbm", "Ridge", "XGBRegressor"} and sizes["XGBRegressor"] == 4
    params = {record.algorithm: record.params for record in result.manifest.recipes}
    assert (params["XGBRegressor"]["gamma"], params["XGBRegressor"]["learning_rate"]) == (1.5, 0.1)
    expected = Ridge(alpha=0.1).fit(X, y).predict(X)
    np.testing.assert_allclose(result.predict(X, algorithm="Ridge"), expected)


@pytest.mark.slow
def test_polars_and_arrow_tables_give_the_results_of_pandas(tmp_path):
    frame = generate_customers().drop(columns="id")
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index * 37 % 101, "D")
    frame["count"] = pd.array(frame.index % 7, "Int64")
    frame.loc[3, "count"] = None
    table = pl.from_pandas(frame).cast({"month": pl.Categorical, "day": pl.Date})
    X, y = table.drop("y"), table["y"]
    result = harness.sweep(X, y, algorithms=LGBMClassifier(), **TINY_GRID, output=tmp_path)
    assert list(result.summary["algorithm"]) == ["LGBMClassifier"]
    (record,) = result.manifest.datasets.values()
    assert (record.target, record.fingerprint) == ("y", load_table(frame).fingerprint)
    expected = result.predict_proba(frame)
    for rows in (X, pa.table(frame)):
        pd.testing.assert_frame_equal(result.predict_proba(rows), expected)
    model = harness.Prepared(LGBMClassifier(verbose=-1), list(record.features), ["month"])
    expected = model.fit(frame, frame["y"]).predict_proba(frame)
    np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), expected)


@pytest.mark.slow
def test_scorer_object_is_the_metric(tmp_path):
    scorer = make_scorer(median_absolute_error, greater_is_better=False)
    result = harness.sweep(
        datasets="diabetes", metric=scorer, algorithms="lightgbm", **TINY_GRID, output=tmp_path
    )
    folds = pd.read_parquet(result.folder / "predictions.parquet").groupby("fold")
    expected = np.mean([median_absolute_error(fold.y, fold.prediction) for _, fold in folds])
    assert result.summary["score"].item() == pytest.approx(-expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame": "table.csv"}, "For a file, pass data="),
        ({"frame": np.zeros((3, 2)), "target": [1, 2]}, "each of the 3 rows"),
        (
            {"frame": pd.DataFrame({"y": [1]}), "target": pd.Series([1], name="y")},
            "Pass target='y'",
        ),
        ({"learning_rat": 0.1}, "Did you mean 'learning_rate'"),
        ({"algorithms.catboost.params.rsm": 1}, "catboost is not in this sweep"),
        ({"algorithms": []}, "must not be empty"),
        ({"algorithms": {"mine": {"classifier": "__main__.Mine"}}}, "module of its own"),
        ({"frame": pd.DataFrame(), "datasets": ["iris"]}, "not both"),
        (
            {
                "datasets": "iris",
                "algorithms.sklearn_adaboost.params.estimator": DecisionTreeClassifier(
                    max_depth=-1
                ),
            },
            "'max_depth' parameter of DecisionTreeClassifier",
        ),
        ({"metric": f1_score}, r"make_scorer\(f1_score\)"),
        ({"sweep": "quik"}, "Did you mean 'quick'"),
        ({"frame": pd.DataFrame({"x": [1], "label": [2]}), "target": "labl"}, "'label'"),
    ],
)
def test_bad_input_raises(arguments, message, tmp_path):
    with pytest.raises(harness.InputError, match=message):
        harness.sweep(**arguments, output=tmp_path / "out")
    assert not list(tmp_path.iterdir())
