"""The report's code gives the numbers of `predict`, or raises."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB

from harness import InputError, Prepared
from harness.analysis.leaderboard import build_leaderboards
from harness.records import FeaturePlan
from tests.inference.sweeps import generate_customers, load_predictor, run_pasted_code, run_sweep

VERBATIM = {"dtype": str, "keep_default_na": False}


def generate_houses(row_count=400):
    random = np.random.default_rng(0)
    veneer = random.choice(["None", "Brick", "Stone", ""], row_count, p=[0.4, 0.3, 0.2, 0.1])
    area = random.normal(size=row_count).round(2)
    log_price = area + (veneer == "None") - (veneer == "") + random.normal(0, 0.5, row_count)
    return pd.DataFrame({"veneer": veneer, "area": area, "y": np.exp(log_price).round(2)})


def generate_numeric(row_count=400):
    """Return a table that an estimator would accept as it is."""
    return generate_houses(row_count).assign(veneer=lambda frame: frame.veneer.str.len())


def generate_grades():
    grade = pd.qcut(generate_houses().y, 3, ["low", "mid", "high"]).astype(str)
    return generate_numeric().assign(y=grade.where(grade.index > 4))


def generate_orders(row_count=400):
    """Return a table with a date, a compound code, a duration, free text and repeated customers."""
    random = np.random.default_rng(0)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, row_count), "D")
    zone, hours = random.choice(list("ABC"), row_count), random.integers(1, 9, row_count)
    words = random.choice(
        ["fast", "slow", "red", "big", "new", "old", "wet", "dry"], (row_count, 7)
    )
    signal = (
        3 * (day.day_of_week > 4) + 2 * (zone == "A") + hours / 3 + (words == "slow").sum(axis=1)
    )
    return pd.DataFrame(
        {
            "day": day,
            "route": [
                f"{each}/{random.integers(10, 14)}/{random.choice(['L', 'R'])}" for each in zone
            ],
            "wait": [f"{each}h {random.integers(60)}m" for each in hours],
            "note": list(map(" ".join, words)),
            "customer": [f"c{number}" for number in random.integers(0, 80, row_count)],
            "y": (signal + random.normal(0, 1, row_count)).round(2),
        }
    )


WEIGHTED = generate_customers().assign(w=np.random.default_rng(0).dirichlet(np.ones(300)))


@pytest.mark.parametrize(
    ("frame", "overrides"),
    [
        (generate_numeric(), ["max_depth=1"]),
        (generate_numeric(), ["metric=rmsle", "loss=huber"]),
        (generate_numeric().assign(y=lambda frame: frame.y * 1e-6), ["algorithms=xgboost"]),
        (generate_grades(), ["data.classes=[low,mid,high]", "algorithms=sklearn_adaboost"]),
        (WEIGHTED, ["data.weight=w", "metric=f1"]),
        (
            generate_customers(),
            ["algorithms=xgboost", "algorithms.xgboost.params.scale_pos_weight=4", "metric=f1"],
        ),
    ],
    ids=["clipping", "log_target", "scaling", "calibration", "weights", "positive_class"],
)
def test_pasted_code_predicts_as_the_saved_model(frame, overrides, tmp_path):
    results = run_sweep(tmp_path, frame, *overrides, "learning_rate=0.3")
    table = pd.read_csv(tmp_path / "training.csv", dtype={"y": str})
    model, predictor = run_pasted_code(results).fit(table, table.y), load_predictor(results)
    rows = table.mask(np.eye(*table.shape, dtype=bool))  # missing values, which training lacked
    with pytest.warns(UserWarning, match="missing"):
        np.testing.assert_array_equal(model.predict(rows), predictor.predict(rows))
    if predictor.classes:
        expected = predictor.predict_proba(table)[model.classes_]
        np.testing.assert_array_equal(model.predict_proba(table), expected)


def test_pasted_code_and_saved_model_carry_generated_features(tmp_path):
    frame = generate_orders(600)
    results = run_sweep(tmp_path, frame[:400], "features=auto", "cv.group=customer")
    ((name, record),) = results.manifest.datasets.items()
    plan = FeaturePlan(("dates", "codes", "text", "linear", "target_encoding"))
    datasets = {name: structs.replace(record, feature_plan=plan)}
    results = replace(results, manifest=structs.replace(results.manifest, datasets=datasets))
    predictor, rows = load_predictor(results), frame[400:]
    ((_, pipeline),) = predictor.members
    assert {"dates", "codes", "text"} <= {each.kind for each in pipeline.features.generators}
    table = predictor.predict(rows, interval=0.8)
    assert r2_score(rows.y, table["prediction"]) > 0.6
    pd.testing.assert_frame_equal(predictor.predict(rows[5:6], interval=0.8), table[5:6])
    assert len(predictor.predict(predictor.build_example())) == 1
    model = run_pasted_code(results).fit(frame[:400], frame.y[:400])
    np.testing.assert_array_equal(model.predict(rows), table["prediction"])


def test_frame_that_lost_a_level_is_rejected_in_fit_and_in_predict(tmp_path):
    results, path = run_sweep(tmp_path, generate_houses()), tmp_path / "training.csv"
    model, lossy, table = run_pasted_code(results), pd.read_csv(path), pd.read_csv(path, **VERBATIM)
    with pytest.raises(InputError, match=r"'veneer'.*keep_default_na=False"):
        model.fit(lossy, lossy.y)
    model.fit(table, table.y)
    np.testing.assert_array_equal(model.predict(table), load_predictor(results).predict(path))
    with pytest.raises(InputError, match="'veneer'"):
        model.predict(lossy)


def test_code_of_another_cell_raises_until_it_has_the_threshold(tmp_path):
    results = run_sweep(tmp_path, table := generate_customers(), "metric=f1")
    (stored,) = next(iter(results.manifest.selections.values())).members
    cell = next(
        c for c in build_leaderboards(results)[0].cells if c.n_estimators != stored.n_estimators
    )
    model = run_pasted_code(results, cell).fit(table, table.y)
    with pytest.raises(InputError, match=r"Replace threshold=\.\.\."):
        model.predict(table)
    keys = cell.hyperparameters.values | {"n_estimators": cell.n_estimators}
    predictor = load_predictor(results, **keys)
    model.set_params(threshold=predictor.decision_rule.threshold)
    np.testing.assert_array_equal(model.predict(table), predictor.predict(table))


def test_any_estimator_can_be_cross_validated():
    class LocalClassifier(GaussianNB):
        pass

    table = generate_customers()
    model = Prepared(LocalClassifier(), ["month", "rate"], ["month"])
    assert cross_val_score(model, table, table.y, cv=2, scoring="roc_auc").min() > 0.8
