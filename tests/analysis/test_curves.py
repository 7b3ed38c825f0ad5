from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.curves import diagnose_curve, gather_curves
from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.tradeoff import analyze_tradeoff
from tests.analysis.synthetic import build_dataset_record, build_synthetic_sweep, mark_failed


def build_sweep(**options):
    datasets = {"t": build_dataset_record("regression")}
    return build_synthetic_sweep(datasets=datasets, algorithms={"xgboost": 0}, **options)


def diagnose_curves(results):
    board = build_leaderboards(results)[0]
    return [diagnose_curve(curve, board, True) for curve in gather_curves(results)["t"]]


def locate_optima(results):
    return [
        optimum.location for optimum in analyze_tradeoff(gather_curves(results)["t"], "mse").optima
    ]


def test_curves_are_fold_means_whatever_the_order_of_rows():
    results = build_sweep()
    shuffled = replace(results, curves=results.curves.sample(frac=1, random_state=0))
    for curve in gather_curves(shuffled)["t"]:
        rows = results.curves[
            results.curves["learning_rate"] == curve.hyperparameters.learning_rate
        ]
        expected = rows.groupby("n_estimators")["valid_mse"].mean()
        np.testing.assert_allclose(curve.compute_mean("valid_mse"), expected)


def test_a_rate_that_failed_on_one_fold_has_no_curve():
    assert (
        len(gather_curves(mark_failed(build_sweep(), "learning_rate == 1 and fold == 0"))["t"]) == 4
    )


def test_high_rates_overfit():
    assert diagnose_curves(build_sweep(rates=(0.01, 1.0))) == [None, "overfits"]


@pytest.mark.parametrize("loss", [0.5, np.inf, np.nan])
def test_a_rising_training_loss_diverges(loss):
    results = build_sweep(rates=(1.0,))
    results.curves.loc[results.curves["n_estimators"] > 100, "train_mse"] = loss
    assert diagnose_curves(results) == ["diverges"]


def test_the_slope_is_recovered_from_the_optima_inside_the_grid():
    results = build_sweep(rates=(0.001, 0.03, 0.1, 0.3, 1.0, 20.0))
    tradeoff = analyze_tradeoff(gather_curves(results)["t"], "mse")
    assert locate_optima(results) == [
        "last",
        "interior",
        "interior",
        "interior",
        "interior",
        "first",
    ]
    assert tradeoff.slope == pytest.approx(-1, abs=0.03)
    assert tradeoff.fold_slopes == pytest.approx([-1] * 5, abs=0.03)


def test_two_interior_optima_give_no_slope():
    tradeoff = analyze_tradeoff(gather_curves(build_sweep(rates=(0.01, 0.1, 1.0)))["t"], "mse")
    assert np.isnan(tradeoff.slope) and tradeoff.fold_slopes == []


def test_a_plateau_is_not_an_optimum():
    results = build_sweep(rates=(0.1,))
    results.curves["valid_mse"] = np.maximum(1 / results.curves["n_estimators"], 0.05)
    assert locate_optima(results) == ["last"]
    results.curves["n_trees"] = results.curves["n_trees"].clip(upper=20)
    assert locate_optima(results) == ["stopped"]


def test_an_overshooting_learning_rate_is_excluded_from_the_slope():
    results = build_sweep(rates=(0.03, 0.1, 0.3, 1.0))
    results.curves.loc[results.curves["learning_rate"] == 1, "valid_mse"] *= 2
    assert locate_optima(results) == ["interior", "interior", "interior", "overshot"]
