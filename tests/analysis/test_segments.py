"""Scores by segment and period, against scikit-learn and on tables with a planted defect."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from harness.analysis.segments import (
    PredictedRows,
    build_period_table,
    build_segment_table,
    compute_wilson_interval,
    find_worst_segments,
    split_by_value,
)
from harness.config.schema import DataSpec, SplitSpec
from harness.data.loading import load_dataset
from harness.training.metrics import Scoring
from harness.training.scoring import WeightedTargets

BINARY, REGRESSION = Scoring("classification", "accuracy", 1), Scoring("regression", "mse")


def load_frame(frame, **cv):
    return load_dataset("table", DataSpec(target="y"), SplitSpec(**cv), 0, None, frame, False)


def build_predictions(dataset, output):
    """Return `output`, given for the source's rows, as shuffled rows of predictions.parquet."""
    table = pd.DataFrame({"repeat": 0, "row": dataset.rows, "prediction": output[dataset.rows]})
    if dataset.classes:
        positive = table["prediction"]
        labels = np.where(positive > 0.5, "yes", "no")
        table = table.assign(p_no=1 - positive, p_yes=positive, prediction=labels)
    return table.sample(frac=1, random_state=0)


def test_scores_equal_those_of_scikit_learn():
    random = np.random.default_rng(0)
    p, weight = random.random(500), random.random(500)
    y, labels = (random.random(500) < p**2).astype(int), (p > 0.3).astype(int)
    output = np.column_stack([1 - p, p])
    predicted = PredictedRows(BINARY, WeightedTargets(y, weight), output, labels)
    expected = {
        name: getattr(metrics, f"{name}_score")(y, labels, sample_weight=weight)
        for name in ("accuracy", "balanced_accuracy", "recall", "precision", "f1")
    } | {"roc_auc": metrics.roc_auc_score(y, p, sample_weight=weight)}
    assert predicted.compute_scores(list(expected)) == pytest.approx(list(expected.values()))

    observed, mean_p = calibration_curve(y, p, n_bins=10, strategy="uniform")
    error = np.average(np.abs(observed - mean_p), weights=np.histogram(p, 10, (0, 1))[0])
    unweighted = PredictedRows(BINARY, WeightedTargets(y), output, labels)
    assert unweighted.compute_scores(["calibration_error"]) == pytest.approx([error])
    assert np.isnan(
        unweighted.take(np.flatnonzero(y == 0)).compute_scores(["recall", "roc_auc"])
    ).all()


@pytest.mark.parametrize("successes", [0, 7, 20])
def test_wilson_interval_equals_that_of_scipy(successes):
    expected = binomtest(successes, 20).proportion_ci(0.95, "wilson")
    assert compute_wilson_interval(successes / 20, 20, 0.05) == pytest.approx(expected, abs=1e-12)


def test_quartiles_partition_the_rows_and_name_their_ranges():
    values = np.append(np.arange(100.0), np.nan)
    segments = split_by_value(values, False, 8)
    assert list(segments) == ["0 to 24", "25 to 49", "50 to 74", "75 to 99", "(missing)"]
    assert np.array_equal(np.concatenate(list(segments.values())), np.arange(101))
    for values, is_date, expected in [
        ([0, 0.5], True, ["1970-01-01 00:00", "1970-01-01 12:00"]),
        ([0.3, 1.5], True, ["1970-01-01", "1970-01-02"]),
        ([6.056484206367, 123456.7], False, ["6.056", "123457"]),
        ([1.00001, 1.00002], False, ["1.00001", "1.00002"]),
    ]:
        assert list(split_by_value(np.array(values), is_date, 8)) == expected


def test_segment_without_recall_is_named_although_its_accuracy_is_best():
    random, row_count = np.random.default_rng(0), 3000
    frame = pd.DataFrame(random.normal(size=(row_count, 10))).add_prefix("noise_")
    frame["contract"] = random.choice(["monthly", "two years"], row_count)
    p = np.where(frame["contract"] == "monthly", random.beta(1, 1, row_count), 0.04)
    frame["y"] = np.where(random.random(row_count) < p, "yes", "no")
    frame.loc[:9, "y"] = None  # dropped rows shift the dataset's indexes
    dataset = load_frame(frame)
    table = build_segment_table(dataset, BINARY, build_predictions(dataset, p))
    worst = find_worst_segments(table, BINARY).set_index("metric")
    assert worst.loc["recall", ["column", "value", "score"]].tolist() == [
        "contract",
        "two years",
        0,
    ]
    assert worst.loc["recall", "score_high"] > 0
    monthly = frame[10:].assign(p=p[10:]).query("contract == 'monthly'")
    accuracy = ((monthly["p"] > 0.5) == (monthly["y"] == "yes")).mean()
    assert worst.loc["accuracy", ["value", "row_count", "score"]].tolist() == [
        "monthly",
        len(monthly),
        pytest.approx(accuracy),
    ]
    assert table.query("metric == 'calibration_error'")["score"].item() < 0.03


def test_noise_names_no_segment_and_intervals_cover():
    false_alarm_count, is_covered = 0, []
    for seed in range(15):
        random = np.random.default_rng(seed)
        frame = (
            pd.DataFrame(random.normal(size=(600, 9))).add_prefix("x").rename(columns={"x8": "y"})
        )
        dataset = load_frame(frame)
        table = build_segment_table(dataset, REGRESSION, build_predictions(dataset, np.zeros(600)))
        false_alarm_count += len(find_worst_segments(table, REGRESSION))
        is_covered += list((table["score_low"] <= 1) & (table["score_high"] >= 1))
    assert false_alarm_count <= 2
    assert np.mean(is_covered) > 0.85  # the columns are selected for their deviations


def test_periods_show_a_forecast_that_falls_behind():
    random, days = np.random.default_rng(0), np.arange(600).repeat(2)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    frame = pd.DataFrame({"date": dates, "x": random.normal(size=1200), "y": days + 0.5})
    frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    dataset = load_frame(frame, time="date")
    predictions = build_predictions(dataset, frame["y"].clip(upper=300).to_numpy())
    times = dataset.X[:, dataset.features.index("date")]
    table = build_period_table(dataset, REGRESSION, predictions, times, "date")
    assert set(table["kind"]) == {"date"} and list(table["row_count"]) == [20] * 60
    first_day = (dates[0] - pd.Timestamp(0)).days
    assert table["actual"].to_numpy() == pytest.approx(table["time"].to_numpy() - first_day + 0.5)
    assert table["predicted"].to_numpy() == pytest.approx(
        table["actual"].clip(upper=300).to_numpy()
    )
    assert build_period_table(dataset, REGRESSION, predictions, None).empty
