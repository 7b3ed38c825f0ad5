from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from harness.analysis.cells import compute_cell_means
from harness.report.colors import get_algorithm_colors, get_algorithm_styles
from harness.storage.results import CELL_KEY, CURVE_KEY
from harness.training.metrics import SCORE_COLUMNS
from tests.analysis.synthetic import build_dataset_record, build_synthetic_sweep, mark_failed

ONE_FIT = "algorithm == 'xgboost' and learning_rate == 0.1 and fold == 2"


def test_cell_means_match_pandas_groupby():
    results = build_synthetic_sweep(algorithms={"xgboost": 0, "random_forest": 0})
    columns = ["train_time_s", "model_bytes", *SCORE_COLUMNS]
    expected = results.cells.groupby(CELL_KEY, dropna=False, sort=False)[columns].mean()
    means = compute_cell_means(results)
    assert len(means) == 30 + 6
    pd.testing.assert_frame_equal(means.set_index(CELL_KEY)[columns], expected)


@pytest.mark.parametrize("status", ["failed", "timeout"])
def test_a_cell_with_an_unfinished_fold_has_no_means(status):
    means = compute_cell_means(mark_failed(build_synthetic_sweep(), ONE_FIT, status))
    assert means["status"].value_counts().to_dict() == {"ok": 84, status: 6}
    assert means.loc[means["status"] == status, "n_trees":"model_bytes"].isna().all(axis=None)


def test_a_cell_with_a_missing_fold_is_not_ok():
    results = build_synthetic_sweep()
    means = compute_cell_means(replace(results, cells=results.cells.query(f"not ({ONE_FIT})")))
    assert (means["status"] == "failed").sum() == 6


def test_an_undefined_fold_is_skipped_but_a_diverged_one_is_not():
    results = build_synthetic_sweep()
    results.cells.loc[results.cells["fold"] == 0, "valid_roc_auc"] = np.nan
    results.cells.loc[results.cells.eval(ONE_FIT), ["valid_mse", "valid_roc_auc"]] = np.nan
    assert compute_cell_means(results)["valid_roc_auc"].isna().sum() == 6


def test_algorithm_styles_are_stable_and_distinct():
    names = ["xgboost", "lightgbm", *(f"mine{i}" for i in range(20))]
    assert get_algorithm_colors(names)["lightgbm"] == get_algorithm_colors(["lightgbm"])["lightgbm"]
    assert len(set(get_algorithm_styles(names).values())) == len(names)


def test_a_cells_mean_has_the_same_digits_alone_and_with_other_cells():
    datasets = {"classes": build_dataset_record(), "numbers": build_dataset_record("regression")}
    results = build_synthetic_sweep(datasets=datasets, algorithms={"xgboost": 0})
    parts = [
        compute_cell_means(
            replace(results, cells=rows.sort_values("fold", ascending=False, kind="stable"))
        )
        for _, rows in results.cells.groupby(CURVE_KEY, sort=False)
    ]
    pd.testing.assert_frame_equal(
        pd.concat(parts, ignore_index=True), compute_cell_means(results), check_exact=True
    )
