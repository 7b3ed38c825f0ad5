from dataclasses import replace

import pandas as pd
import pytest
from msgspec import structs

from harness.records import Machine
from harness.report.difference import compare_scores, diff_sweeps
from harness.report.provenance import describe_provenance_changes
from tests.analysis.synthetic import (
    build_dataset_record,
    build_synthetic_sweep,
    mark_failed,
    replace_manifest_fields,
)


def test_a_sweep_does_not_differ_from_itself():
    difference = diff_sweeps(build_synthetic_sweep(), build_synthetic_sweep())
    assert difference.provenance == []
    assert difference.findings == [
        "Every score is the same in the 90 cells that both sweeps ran.",
        "Training times agree to within 1.25×.",
    ]
    assert (difference.table["gain"] == 0).all()


def test_a_regression_in_one_library_is_detected():
    before, after = build_synthetic_sweep(), build_synthetic_sweep()
    upgraded = after.cells["algorithm"] == "xgboost"
    after.cells.loc[upgraded, "test_accuracy"] -= 0.1 + 0.002 * after.cells["fold"]
    after.cells.loc[upgraded, "train_time_s"] *= 2
    after = replace_manifest_fields(after, versions=before.manifest.versions | {"peer": "2.0"})

    difference = diff_sweeps(before, after)

    table = difference.table.set_index("algorithm")
    assert table.loc["xgboost", "gain"] == pytest.approx(-0.104)
    assert table["changed_cells"].to_dict() == {"xgboost": 30, "scratch_gbm": 0, "lightgbm": 0}
    assert "B is significantly worse for xgboost on table." in difference.findings
    assert "Training is over 1.25× slower in B for xgboost on table." in difference.findings
    assert difference.provenance == ["peer changed from version 1.0 to 2.0."]
    assert "2×" in difference.format_table()["Time, B/A"].tolist()


def test_a_lower_loss_is_a_gain():
    datasets = {"table": build_dataset_record("regression")}
    before = build_synthetic_sweep(datasets=datasets, algorithms={"xgboost": 0.2})
    after = build_synthetic_sweep(datasets=datasets, algorithms={"xgboost": 0.0})
    assert diff_sweeps(before, after).table["gain"].item() == pytest.approx(0.2)


def test_other_folds_are_not_paired_and_other_hardware_is_not_timed():
    before = build_synthetic_sweep()
    after = replace_manifest_fields(
        build_synthetic_sweep(seed=1),
        config=before.manifest.config | {"seed": 1},
        hardware={"m1": Machine(cpu="Other CPU", cores=64, system="Linux")},
    )
    difference = diff_sweeps(before, after)
    assert difference.table[["gain_low", "time_ratio"]].isna().all(axis=None)
    assert difference.table["gain"].notna().all()
    assert difference.provenance == [
        "The config key seed changed from 0 to 1.",
        "The hardware changed from Test CPU, 2 cores, Linux to Other CPU, 64 cores, Linux.",
    ]


def test_new_failures_are_named():
    difference = diff_sweeps(
        build_synthetic_sweep(), mark_failed(build_synthetic_sweep(), "algorithm == 'xgboost'")
    )
    assert "table: 0 cells failed in A, 30 in B." in difference.findings
    assert len(difference.format_table()) == 3


@pytest.mark.parametrize(
    ("other", "finding"),
    [
        ({"datasets": {"other": build_dataset_record()}}, "no dataset and algorithm in common"),
        ({"rates": (0.5,)}, "no cell in common"),
        ({"datasets": {"table": build_dataset_record(folds=1, n_valid=0)}}, "Scores differ"),
        (
            {"datasets": {"table": build_dataset_record("regression")}},
            "ranks by accuracy and B by MSE",
        ),
    ],
)
def test_sweeps_with_little_in_common(other, finding):
    difference = diff_sweeps(build_synthetic_sweep(), build_synthetic_sweep(**other))
    assert finding in " ".join(difference.findings)
    assert len(difference.format_table()) == len(difference.table)


def test_changed_code_is_named_but_not_where_the_sweep_ran():
    before = structs.replace(build_synthetic_sweep().manifest, versions={"harness code": "ab"})
    config = before.config | {"workers": 8, "tracking": {"uri": "sqlite:///other.db"}}
    after = structs.replace(before, versions={"harness code": "cd"}, config=config)
    assert describe_provenance_changes(before, after) == ["The harness code changed."]


def test_changed_data_is_described():
    before = build_synthetic_sweep().manifest
    edited = structs.replace(
        build_dataset_record(), fingerprint="f", n_rows=1200, features=("a", "c")
    )
    after = structs.replace(before, datasets={"table": edited, "new": edited})
    assert describe_provenance_changes(before, after) == [
        "Datasets added: new.",
        "The data of table changed: rows from 1,000 to 1,200; columns removed: b; "
        "columns added: c.",
    ]


def build_sweep_with_predictions(rows, targets, **record_fields):
    """A one-split sweep that was tested on `rows`; its loss is lower if `record_fields` is set."""
    record = structs.replace(build_dataset_record("regression", folds=1), **record_fields)
    results = build_synthetic_sweep(
        datasets={"table": record}, algorithms={"xgboost": 0.0 if record_fields else 0.2}
    )
    predictions = pd.DataFrame({"row": rows, "y": targets, "prediction": 0.0})
    where = {"dataset": "table", "algorithm": "xgboost", "repeat": 0, "fold": 0}
    return replace(results, predictions=predictions.assign(**where))


@pytest.mark.parametrize(
    ("rows", "targets", "row_count", "has_gain"),
    [
        ([0, 1], [1.0, 2.0], 1000, True),  # only the features differ
        ([0, 2], [1.0, 2.0], 1000, False),
        ([0, 1], [1.0, 3.0], 1000, False),
        ([0, 1], [1.0, 2.0], 900, False),
    ],
)
def test_a_gain_is_stated_only_on_the_same_rows(rows, targets, row_count, has_gain):
    before = build_sweep_with_predictions([0, 1], [1.0, 2.0])
    after = build_sweep_with_predictions(rows, targets, fingerprint="other", n_rows=row_count)
    difference = diff_sweeps(before, after)
    assert difference.table["gain"].notna().item() == has_gain
    assert ("scored on different rows" in " ".join(difference.findings)) != has_gain


def test_without_predictions_another_fingerprint_gives_no_gain():
    edited = structs.replace(build_dataset_record(), fingerprint="other")
    table = diff_sweeps(
        build_synthetic_sweep(), build_synthetic_sweep(datasets={"table": edited})
    ).table
    assert table["gain"].isna().all() and table["score_b"].notna().all()


def test_a_metric_that_the_stored_sweep_lacks_does_not_prevent_reproduction():
    refitted = build_synthetic_sweep()
    stored = replace(refitted, cells=refitted.cells.assign(test_roc_auc=float("nan")))
    assert compare_scores(stored, refitted)[0]
    stored.cells.loc[0, "test_accuracy"] += 1e-9
    assert not compare_scores(stored, refitted)[0]
