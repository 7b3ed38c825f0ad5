"""The gain and the cost of halving the learning rate, on curves with a known law."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from harness.analysis.leaderboard import build_leaderboards
from harness.report.dataset_report import build_dataset_reports
from harness.report.sections.halving import compute_halvings
from tests.analysis.synthetic import (
    build_dataset_record,
    build_synthetic_sweep,
    replace_manifest_fields,
)
from tests.report.sweeps import render_text

RATES = (0.05, 0.2, 0.4)


def build_tradeoff_sweep(directory, dataset_count=3):
    """The best round is 8 / rate, where each halving lowers the test loss by 10%.

    A round takes 1 ms, and the test loss falls with every round, so it must not select the round.
    """
    datasets = {f"table{index}": build_dataset_record() for index in range(dataset_count)}
    sizes = (10, 20, 40, 160, 500)
    results = build_synthetic_sweep(directory, datasets, {"lightgbm": 0}, (0.01, *RATES), sizes)
    rates, rounds = results.curves["learning_rate"], results.curves["n_estimators"]
    curves = results.curves.assign(
        valid_log_loss=1 + 0.01 * np.log(rates * rounds / 8) ** 2,
        test_log_loss=0.9 ** -np.log2(rates) * 8 / (rates * rounds),
        train_time_s=rounds / 1000,
    )
    record = results.manifest.algorithms["lightgbm"]
    record = structs.replace(record, axes=record.axes | {"n_estimators": ["auto"]})
    results, config = replace(results, curves=curves), results.manifest.config | {"max_trees": 500}
    return replace_manifest_fields(results, algorithms={"lightgbm": record}, config=config)


def test_unequal_steps_are_scaled_to_one_halving_and_an_unconverged_rate_is_excluded(tmp_path):
    results = build_tradeoff_sweep(tmp_path)
    halvings = compute_halvings(build_dataset_reports(results, build_leaderboards(results)))
    assert set(zip(halvings["high_rate"], halvings["low_rate"], strict=True)) == {
        (0.4, 0.2),
        (0.2, 0.05),
    }
    for factors in 2 ** halvings[["loss", "time", "trees"]].to_numpy():
        assert factors == pytest.approx([0.9, 2, 2])


def test_the_report_gives_the_rule_over_several_datasets_only(tmp_path):
    text = render_text(build_tradeoff_sweep(tmp_path))
    assert "changes the test loss by −10.0% for 2× the training time" in text
    assert "a log-log slope of −1.00" in text
    assert "| 0.4 to 0.2 | −10.0% | −10.0% to −10.0% | 3 of 3 | 2× | 2× |" in text
    assert "What halving" not in render_text(build_tradeoff_sweep(tmp_path, 1))
