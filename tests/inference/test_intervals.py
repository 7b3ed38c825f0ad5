import io

import numpy as np
import pandas as pd
import pytest

from harness.cli.main import main
from harness.errors import InputError
from harness.inference.predictor import _load_pyfunc
from tests.inference.sweeps import load_predictor, run_sweep


def generate_rows(row_count, seed):
    """The skewed noise grows with the mean, and is four times as large in one segment."""
    random = np.random.default_rng(seed)
    size, segment = random.uniform(1, 10, row_count), random.choice(["calm", "noisy"], row_count)
    noise = (random.gamma(2, size=row_count) - 2) * size * np.where(segment == "noisy", 0.4, 0.1)
    return pd.DataFrame({"size": size, "segment": segment, "y": 10 * size + noise})


def find_covered(rows, table):
    return rows["y"].between(table["prediction_low"], table["prediction_high"])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_sweep(
        tmp_path_factory.mktemp("intervals"),
        generate_rows(3000, 0),
        "cv.folds=5",
        "data.keep=[size]",
    )


@pytest.mark.parametrize("keys", [{}, {"n_estimators": 3}], ids=["recommended", "underfitted"])
@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.95])
def test_intervals_cover_overall_and_in_each_part(results, keys, coverage):
    rows = generate_rows(10_000, 1)
    table = load_predictor(results, **keys).predict(rows, interval=coverage)
    assert list(table) == ["prediction", "prediction_low", "prediction_high"]
    assert table["prediction"].between(table["prediction_low"], table["prediction_high"]).all()
    covered = find_covered(rows, table)
    assert covered.mean() == pytest.approx(coverage, abs=0.035)
    if not keys:
        for parts in (rows["segment"], pd.qcut(table["prediction"], 4)):
            assert covered.groupby(parts).mean().to_numpy() == pytest.approx(coverage, abs=0.08)


def test_served_model_and_command_give_intervals_and_contributions(results, tmp_path, capsys):
    generate_rows(20, 1).to_csv(path := tmp_path / "rows.csv", index=False)
    assert main(["predict", str(results.directory), str(path), "interval=0.8", "explain=true"]) == 0
    printed = capsys.readouterr()
    table = pd.read_csv(io.StringIO(printed.out)).iloc[:, 3:]
    assert list(table)[3:] == ["contribution_size", "contribution_segment", "contribution_base"]
    np.testing.assert_allclose(table.iloc[:, 3:].sum(axis=1), table["prediction"])
    assert "add up to the prediction" in printed.err
    (model_path := tmp_path / "model").write_bytes(load_predictor(results).to_bytes())
    served = _load_pyfunc(model_path).predict(path, {"interval": 0.8, "explain": True})
    pd.testing.assert_frame_equal(served, table)


def test_interval_does_not_depend_on_other_rows(results):
    predictor, rows = load_predictor(results), generate_rows(50, 1)
    expected = predictor.predict(rows, interval=0.8)[7:8]
    pd.testing.assert_frame_equal(predictor.predict(rows[7:8], interval=0.8), expected)


@pytest.mark.parametrize(
    ("interval", "message"), [(80, "between 0 and 1"), (0.9999, "maximum is interval=0.9996")]
)
def test_unattainable_coverage_is_rejected(results, interval, message):
    with pytest.raises(InputError, match=message):
        load_predictor(results).predict(generate_rows(5, 1), interval=interval)


def test_temporal_intervals_are_calibrated_on_the_latest_periods(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(0, 10, 8000)
    spread = np.where(np.arange(8000) < 3000, 0.3, 2)
    frame = pd.DataFrame({"x": x, "y": x + random.normal(0, spread)})
    results = run_sweep(tmp_path, frame[:6000], "cv.time=row_order", "cv.folds=5")
    table = load_predictor(results).predict(frame[6000:], interval=0.8)
    assert find_covered(frame[6000:], table).mean() == pytest.approx(0.8, abs=0.05)
