import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from harness.analysis.curves import gather_curves
from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.ranking import rank_algorithms
from harness.analysis.selection import recommend_model, summarize_results
from harness.errors import InputError
from harness.storage.manifest import ENSEMBLE, ModelSelection, SelectedModel, TunedModel
from harness.training.metrics import METRICS
from tests.analysis.synthetic import (
    build_dataset_record,
    build_synthetic_sweep,
    mark_failed,
    replace_manifest_fields,
)
from tests.sweeps import ROOT

SMALL = {"rates": (0.1,), "sizes": (80,)}


def test_the_expected_score_has_no_selection_bias():
    equal_algorithms = {f"booster{number}": 0 for number in range(8)}
    boards = [
        build_leaderboards(build_synthetic_sweep(algorithms=equal_algorithms, seed=seed, **SMALL))[
            0
        ]
        for seed in range(25)
    ]
    true_score = 0.9  # of every algorithm, at that rate and size
    assert np.mean([board.entries[0].score.mean for board in boards]) > true_score + 0.002
    assert (
        abs(np.mean([recommend_model(board).expected.mean for board in boards]) - true_score)
        < 0.001
    )


def test_other_algorithms_are_classified_as_comparable_or_worse():
    recommendation = recommend_model(build_leaderboards(build_synthetic_sweep(**SMALL))[0])
    assert {recommendation.cell.algorithm, *recommendation.comparable} == {"scratch_gbm", "xgboost"}
    assert recommendation.significantly_worse == ["lightgbm"]


@pytest.mark.parametrize(
    ("loss_offset", "noise", "expected"),
    [(0.001, 0.01, "fast"), (0.03, 0.1, "slow"), (0.001, 0, "slow")],
    ids=["as good", "materially worse", "significantly worse"],
)
def test_the_cheapest_model_is_as_good_as_the_recommended_one(loss_offset, noise, expected):
    datasets, algorithms = {"t": build_dataset_record("regression")}, {"slow": 0, "fast": 0}
    results = build_synthetic_sweep(datasets=datasets, algorithms=algorithms, **SMALL)
    cells = results.cells
    is_fast = cells["algorithm"] == "fast"
    cells["train_time_s"] = np.where(is_fast, 0.01, 0.02)
    offsets = loss_offset + noise * (cells["fold"] - 2) / 2
    cells["valid_mse"] = cells["test_mse"] = 0.2 + is_fast * offsets
    recommendation = recommend_model(build_leaderboards(results)[0])
    assert (recommendation.cell.algorithm, recommendation.cheapest.algorithm) == ("slow", expected)


def test_a_difference_significant_before_correction_is_not_comparable():
    results = build_synthetic_sweep(
        algorithms={f"booster{number}": 0 for number in range(7)}, **SMALL
    )
    cells = results.cells
    differences = np.array([0.02, 0.05, 0.03, 0.06, 0.04])[cells["fold"]]  # t = 3.8, p = 0.02
    cells["test_accuracy"] = cells["valid_accuracy"] = 0.9 - differences * (
        cells.algorithm == "booster6"
    )
    recommendation = recommend_model(build_leaderboards(results)[0])
    assert (
        len(recommendation.comparable),
        recommendation.likely_worse,
        recommendation.significantly_worse,
    ) == (
        5,
        ["booster6"],
        [],
    )


CASES = [(task, name) for task, metrics in METRICS.items() for name in metrics]


def sort_by_validation(table, metric):
    keys = [f"valid_{metric.name}", "valid_mse", "n_estimators"]
    ascending = dict(zip(keys, [not metric.higher_is_better, True, True], strict=True))
    return table.sort_values(list(ascending), ascending=list(ascending.values()), kind="stable")


@settings(max_examples=18, deadline=None, derandomize=True)
@given(case=st.sampled_from(CASES), seed=st.integers(0, 1000))
def test_the_summary_matches_a_reference_implementation(case, seed):
    task, name = case
    metric = METRICS[task][name]
    results = build_synthetic_sweep(
        datasets={"table": structs.replace(build_dataset_record(task), metric=name)},
        rates=(0.1, 1.0),
        sizes=(5, 10, 20),
        depths=(2, 3),
    )
    cells, rng = results.cells, np.random.default_rng(seed)
    # Few distinct values, which add up exactly, make many ties.
    for column in f"valid_{name}", "valid_mse":
        cells[column] = rng.integers(0, 3, len(cells)) / 4
    cells[f"test_{name}"] = rng.random(len(cells))

    summary = summarize_results(results)

    assert summary["score"].tolist() == sorted(summary["score"], reverse=metric.higher_is_better)
    for row in summary.itertuples():
        rows = cells[cells["algorithm"] == row.algorithm]
        selected = sort_by_validation(rows, metric).groupby("fold").head(1)
        assert row.score == pytest.approx(selected[f"test_{name}"].mean())
        key = ["learning_rate", "max_depth", "n_estimators"]
        means = rows.groupby(key, sort=False).mean(numeric_only=True).reset_index()
        means["held_out"] = (160 * means[f"valid_{name}"] + 200 * means[f"test_{name}"]) / 360
        best = means.sort_values("held_out", ascending=not metric.higher_is_better).iloc[0]
        assert [getattr(row, axis) for axis in key] == best[key].tolist()
        assert row.train_time_s == pytest.approx(best["train_time_s"])


def test_with_one_split_test_scores_never_affect_an_algorithms_hyperparameters():
    results = build_synthetic_sweep(datasets={"table": build_dataset_record(folds=1)})
    hyperparameters = ["learning_rate", "n_estimators"]
    before = summarize_results(results).set_index("algorithm")[hyperparameters]
    results.cells["test_accuracy"] = 1 - results.cells["test_accuracy"]
    after = summarize_results(results).set_index("algorithm")[hyperparameters]
    pd.testing.assert_frame_equal(before, after, check_like=True)


def test_the_order_of_a_sum_does_not_break_a_tie():
    results = build_synthetic_sweep(algorithms={"xgboost": 0}, rates=(0.1,), sizes=(10, 20))
    cells = results.cells
    cells["valid_accuracy"] = np.where(cells["n_estimators"] == 10, 0.3, 0.1 + 0.2)
    cells["valid_mse"], cells["test_accuracy"] = 0.1, 0.5
    assert summarize_results(results)["n_estimators"].item() == 10


def test_the_order_of_rows_does_not_matter():
    results = build_synthetic_sweep(
        datasets={"b": build_dataset_record(), "a": build_dataset_record(folds=3)}
    )
    shuffled = replace(results, cells=results.cells.sample(frac=1, random_state=0))
    pd.testing.assert_frame_equal(summarize_results(results), summarize_results(shuffled))
    assert summarize_results(shuffled)["dataset"].unique().tolist() == ["b", "a"]


def test_a_cell_with_a_failed_fold_is_chosen_on_no_fold():
    results = build_synthetic_sweep(algorithms={"xgboost": 0})
    results.cells.loc[results.cells["learning_rate"] == 1, ["valid_accuracy", "test_accuracy"]] = 1
    row = summarize_results(mark_failed(results, "learning_rate == 1 and fold == 4")).iloc[0]
    assert (row["status"], row["failed_cells"]) == ("ok", 6)
    assert row["learning_rate"] < 1 and row["score"] < 0.92


def test_an_algorithm_that_failed_throughout_keeps_its_row():
    last = summarize_results(
        mark_failed(build_synthetic_sweep(), "algorithm == 'xgboost'", "timeout")
    ).iloc[-1]
    assert (last["algorithm"], last["status"]) == ("xgboost", "timeout")
    assert np.isnan(last["score"])


def test_diverged_cells_are_not_chosen():
    results = build_synthetic_sweep(datasets={"table": build_dataset_record("regression")})
    for rate, value in (0.01, np.nan), (0.1, np.inf):
        results.cells.loc[results.cells["learning_rate"] == rate, ["valid_mse", "test_mse"]] = value
    summary = summarize_results(results)
    assert summary["score"].lt(0.5).all()
    assert not summary["learning_rate"].isin([0.01, 0.1]).any()


def test_without_validation_rows_every_cell_is_listed():
    results = build_synthetic_sweep(datasets={"table": build_dataset_record(folds=1, n_valid=0)})
    summary = summarize_results(results)
    assert summary["score"].tolist() == results.cells["test_accuracy"].tolist()
    assert not summary["tuned"].any()
    assert summary[["ci_low", "ci_high"]].isna().all(axis=None)


def test_times_from_other_hardware_are_excluded():
    results = build_synthetic_sweep()
    results.cells["train_time_s"] = 1.0
    results.cells.loc[results.cells["fold"] == 0, ["machine", "train_time_s"]] = ["slow", 50.0]
    assert (summarize_results(results)["train_time_s"] == 1).all()


def build_tied_sweep(format_version):
    """Both algorithms get one row wrong: "a" in a small fold, and "b" in a large one."""
    row_counts = np.array([36, 36, 36, 35, 35])
    record = build_dataset_record()
    splits = tuple(
        structs.replace(split, n_valid=int(count), n_test=int(count))
        for split, count in zip(record.splits, row_counts, strict=True)
    )
    record = structs.replace(record, splits=splits, n_rows=178)
    results = build_synthetic_sweep(
        datasets={"first": record, "second": record}, algorithms={"a": 0, "b": 0}, **SMALL
    )
    cells = results.cells
    is_a = cells["algorithm"] == "a"
    error_count = cells["fold"] == np.where(is_a, 4, 0)
    cells["valid_accuracy"] = cells["test_accuracy"] = 1 - error_count / row_counts[cells["fold"]]
    cells["valid_mse"] = np.where(is_a, 0.01, 0.02)
    return replace_manifest_fields(results, format_version=format_version)


def test_equal_counts_of_correct_rows_tie_whatever_the_fold_sizes():
    boards = build_leaderboards(build_tied_sweep(format_version=3))
    a, b = boards[0].entries
    assert a.score.mean == b.score.mean == 177 / 178
    assert boards[0].estimate_difference(a.folds, b.folds).mean == 0
    assert recommend_model(boards[0]).cell.algorithm == "a"  # by its lower validation MSE
    assert rank_algorithms(boards).mean_ranks == {"a": 1.5, "b": 1.5}


def test_format_2_keeps_the_model_selected_by_the_unweighted_mean():
    board = build_leaderboards(build_tied_sweep(format_version=2))[0]
    assert recommend_model(board).cell.algorithm == "b"


def test_the_expected_rmse_is_the_root_of_the_expected_mse():
    (board,) = build_leaderboards(
        build_synthetic_sweep(datasets={"t": build_dataset_record("regression")})
    )
    recommendation = recommend_model(board)
    mse, rmse = recommendation.expected, recommendation.expected_rmse
    assert np.square([rmse.mean, rmse.low, rmse.high]) == pytest.approx(
        [mse.mean, mse.low, mse.high]
    )
    assert board.entries[0].rmse ** 2 == pytest.approx(board.entries[0].score.mean)


def test_missing_and_unknown_metric_columns_do_not_change_the_summary():
    results = build_synthetic_sweep()
    renames = {f"{part}_roc_auc": f"{part}_unknown" for part in ("train", "valid", "test")}
    cells, curves = (table.rename(columns=renames) for table in (results.cells, results.curves))
    changed = replace(results, cells=cells, curves=curves)
    pd.testing.assert_frame_equal(summarize_results(changed), summarize_results(results))
    curve = gather_curves(changed)["table"][0]
    assert np.isfinite(curve.compute_mean("valid_unknown")).all()
    assert np.isnan(curve.compute_mean("valid_roc_auc")).all()


def test_analyzing_a_grid_does_not_import_the_search_package():
    script = (
        "import sys; from harness.analysis.selection import summarize_results;"
        "from tests.analysis.synthetic import build_synthetic_sweep;"
        "summarize_results(build_synthetic_sweep());"
        "print({'harness.search', 'optuna'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"


def store_selection(results, n_estimators):
    values = {"learning_rate": 1.0, "max_depth": 3, "subsample": 1.0}
    model = SelectedModel(
        algorithm="lightgbm", hyperparameters=values, n_estimators=n_estimators, weight=1.0
    )
    return replace_manifest_fields(results, selections={"table": ModelSelection(members=(model,))})


def test_the_stored_selection_is_recommended_even_if_another_cell_scores_better():
    summary = summarize_results(store_selection(build_synthetic_sweep(), n_estimators=500))
    (row,) = summary[summary["recommended"]].itertuples()
    assert (row.algorithm, row.learning_rate, row.n_estimators) == ("lightgbm", 1, 500)
    assert row.valid_score == summary["valid_score"].min()


def test_a_stored_selection_outside_the_cells_is_an_error():
    with pytest.raises(InputError, match="has no score in cells"):
        summarize_results(store_selection(build_synthetic_sweep(), n_estimators=7))


@pytest.mark.parametrize("fold_count", [1, 5])
def test_on_noise_the_first_row_is_recommended_and_its_estimate_stays_at_chance(fold_count):
    algorithms = dict.fromkeys("abcdefgh", 0)
    datasets = {"table": build_dataset_record(folds=fold_count)}
    results = build_synthetic_sweep(datasets=datasets, algorithms=algorithms, **SMALL)
    rng, rows = np.random.default_rng(0), []
    for _ in range(80):
        for part, row_count in ("valid", 160), ("test", 200):
            correct = rng.binomial(row_count, 0.5, len(results.cells))
            results.cells[f"{part}_accuracy"] = correct / row_count
        (board,) = build_leaderboards(results)
        recommendation = recommend_model(board)
        assert recommendation.cell is board.entries[0].cell
        rows.append((board.entries[0].score.mean, recommendation.expected.mean))
    score, expected = np.mean(rows, axis=0)
    standard_error = np.std(rows, axis=0)[1] / np.sqrt(len(rows))
    assert score > 0.52
    assert abs(expected - 0.5) < 2.5 * standard_error


def test_a_clear_leader_needs_no_correction():
    first = summarize_results(build_synthetic_sweep(algorithms={"a": 0.2, "b": 0}, **SMALL)).iloc[0]
    assert (first["algorithm"], first["recommended"], first["expected"]) == (
        "b",
        True,
        first["score"],
    )


def build_tuned_sweep(ensemble_mse, time_column=None):
    """Two tuned algorithms, two stopped ones, and an ensemble, on two datasets."""
    datasets = dict.fromkeys(["table", "other"], build_dataset_record("regression"))
    algorithms = dict.fromkeys(["behind", "slow", "a", "b"], 0)
    results = build_synthetic_sweep(datasets=datasets, algorithms=algorithms, **SMALL)

    def build_model(names, mse, **fields):
        members = tuple(
            SelectedModel(name, {"learning_rate": 0.05}, 70, 1 / len(names)) for name in names
        )
        folds = [mse * factor for factor in (1.4, 1.2, 1, 0.8, 0.6)] if mse else []
        scores = {"valid_mse": folds, "test_mse": folds} if mse else {}
        return TunedModel(members=members, fold_scores=scores, train_time_s=len(names), **fields)

    tuned = {
        "behind": build_model(["behind"], 0.1, stop_reason="behind"),
        "slow": build_model(["slow"], None, stop_reason="slow"),
        "a": build_model(["a"], 0.5, is_time_limited=True),
        "b": build_model(["b"], 0.6),
        ENSEMBLE: build_model(["a", "b"], ensemble_mse),
    }
    config = results.manifest.config | {"search": {"kind": "tune"}, "cv": {"time": time_column}}
    return replace_manifest_fields(results, config=config, tuned=dict.fromkeys(datasets, tuned))


def test_a_leading_ensemble_is_recommended_and_stopped_algorithms_come_last():
    results = build_tuned_sweep(ensemble_mse=0.4)
    summary = summarize_results(results).query("dataset == 'table'")
    assert summary["algorithm"].tolist() == [ENSEMBLE, "a", "b", "behind", "slow"]
    assert summary["status"].tolist() == ["ok", "ok", "ok", "stopped", "stopped"]
    assert summary["recommended"].tolist() == [True, False, False, False, False]
    assert len(json.loads(summary["params"].iloc[0])["members"]) == 2
    boards = build_leaderboards(results)
    recommendation = recommend_model(boards[0])
    assert [member.algorithm for member in recommendation.members] == ["a", "b"]
    assert {
        *recommendation.comparable,
        *recommendation.likely_worse,
        *recommendation.significantly_worse,
    } == {
        "a",
        "b",
    }
    ranking = rank_algorithms(boards)
    assert (ranking.mean_ranks, ranking.unranked) == ({"a": 1, "b": 2}, ["behind", "slow"])

    stored = replace_manifest_fields(
        results, selections={"table": ModelSelection(recommendation.members)}
    )
    pd.testing.assert_frame_equal(summarize_results(stored), summarize_results(results))


def test_an_ensemble_that_only_ties_is_not_recommended():
    recommendation = recommend_model(build_leaderboards(build_tuned_sweep(ensemble_mse=0.5))[0])
    assert recommendation.members == (SelectedModel("a", {"learning_rate": 0.05}, 70),)
    assert recommendation.is_time_limited and recommendation.latest is None


def test_chronological_splits_give_the_latest_score():
    first = summarize_results(build_tuned_sweep(0.4, time_column="date")).iloc[0]
    assert (first["expected"], first["latest"]) == pytest.approx((0.4, 0.24))
    assert 0 < first["latest_low"] < 0.24 < first["latest_high"]
