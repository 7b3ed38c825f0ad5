"""Compare the scores and training times of two sweeps, for `diff` and `reproduce`."""

from dataclasses import dataclass
from math import nan
from typing import Any, Literal

import numpy as np
import pandas as pd

from harness.analysis.cells import list_score_columns
from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry, build_leaderboards
from harness.analysis.selection import recommend_model
from harness.analysis.statistics import ALPHA, Estimate, adjust_holm
from harness.formatting import format_count, format_list
from harness.report.formats import ScoreFormat, format_ratio
from harness.report.provenance import describe_provenance_changes
from harness.storage.results import CELL_KEY, SPLIT_KEY, SweepResults, mask_stopped_sizes
from harness.training.metrics import Metric

# Two runs of one sweep on one machine can differ by nearly this ratio.
NOTABLE_TIME_RATIO = 1.25

_COLUMNS = [
    "dataset",
    "algorithm",
    "metric",
    "score_a",
    "score_b",
    "gain",
    "gain_low",
    "gain_high",
    "p_value",
    "shared_cells",
    "changed_cells",
    "time_ratio",
]
# What two sweeps have in common on a dataset: the same test rows in the same folds, the same test
# rows in other folds, or neither.
_Overlap = Literal["folds", "rows", "none"]


@dataclass(frozen=True)
class SweepDifference:
    """The changes from sweep A to sweep B.

    Attributes:
        table: One row per dataset and algorithm that both ran. `gain` is the improvement of B's
            leaderboard score, and is NaN unless both were scored on the same rows. It has an
            interval and a Holm-adjusted p-value if the folds are the same too. `time_ratio` is
            B's training time over A's, on the cells that both finished on the same hardware.
        findings: Sentences on the scores and times.
        provenance: Sentences on the data, config, versions and hardware.
        metrics: A's metric for each common dataset.
    """

    table: pd.DataFrame
    findings: list[str]
    provenance: list[str]
    metrics: dict[str, Metric]

    def format_table(self) -> pd.DataFrame:
        """Return `table` as text, for printing."""
        rows = self.table.itertuples()
        return pd.DataFrame(_format_row(row, self.metrics[str(row.dataset)]) for row in rows)


def diff_sweeps(a: SweepResults, b: SweepResults) -> SweepDifference:
    """Return the changes from sweep `a` to sweep `b`."""
    boards_b = {board.dataset: board for board in build_leaderboards(b)}
    cell_changes = _compare_cells(a, b)
    rows, dataset_findings, metrics = [], [], {}
    for board_a in build_leaderboards(a):
        dataset = board_a.dataset
        if board_b := boards_b.get(dataset):
            overlap = _find_overlap(a, b, dataset)
            for row in _compare_entries(board_a, board_b, overlap):
                rows.append(row | cell_changes.get((dataset, row["algorithm"]), {}))
            dataset_findings += _describe_dataset_changes(board_a, board_b, overlap)
            metrics[dataset] = board_a.metric
    table = pd.DataFrame(rows, columns=_COLUMNS)
    counts = ["shared_cells", "changed_cells"]
    table[counts] = table[counts].fillna(0).astype(int)
    is_tested = table["p_value"].notna()
    table.loc[is_tested, "p_value"] = adjust_holm(table.loc[is_tested, "p_value"].tolist())
    findings = [*_describe_score_changes(table), *_describe_time_changes(table), *dataset_findings]
    provenance = describe_provenance_changes(a.manifest, b.manifest)
    return SweepDifference(table, findings, provenance, metrics)


def compare_scores(stored: SweepResults, refitted: SweepResults) -> tuple[bool, list[str]]:
    """Return whether `refitted` has exactly the `stored` scores, and sentences that explain it."""
    mismatches = [
        *_describe_mismatches("cells.csv", stored.cells, refitted.cells),
        *_describe_mismatches("curves.parquet", stored.curves, refitted.curves),
    ]
    if mismatches:
        return False, [*mismatches, "Not reproduced: the scores differ."]
    finished_count = refitted.finished_row_count
    if not finished_count:
        return False, ["Not reproduced: no fit finished in either run, so there is no score."]
    sentences = [
        f"Reproduced: every score matches, in {finished_count:,} rows of cells.csv "
        f"and {len(refitted.curves):,} rows of curves.parquet."
    ]
    if failed_count := len(refitted.cells) - finished_count:
        sentences.append(f"The other {failed_count:,} rows of cells.csv failed both times.")
    return True, sentences


def _merge_score_tables(
    a: pd.DataFrame, b: pd.DataFrame, how: Literal["inner", "outer"]
) -> pd.DataFrame:
    """Join two tables of cells or curves, with the suffixes _a and _b.

    The added column `differs_in` names the first measure that differs, or is empty. Metrics that
    only one table recorded are not compared.
    """
    recorded_a, recorded_b = (list_score_columns(t.dropna(axis=1, how="all")) for t in (a, b))
    measures = [name for name in recorded_a if name in recorded_b] + ["n_trees"]
    key = [*CELL_KEY, *SPLIT_KEY]
    merged = mask_stopped_sizes(a).merge(mask_stopped_sizes(b), how, key, suffixes=("_a", "_b"))
    merged = merged.copy()  # consolidates the blocks, or pandas warns of a fragmented frame
    old, new = (merged[[f"{name}_{side}" for name in measures]].to_numpy(float) for side in "ab")
    is_different = ~np.isclose(old, new, rtol=0, atol=0, equal_nan=True)
    first_measure = np.array(measures)[is_different.argmax(axis=1)]
    return merged.assign(differs_in=np.where(is_different.any(axis=1), first_measure, ""))


def _describe_mismatches(filename: str, stored: pd.DataFrame, refitted: pd.DataFrame) -> list[str]:
    sentences = []
    merged = _merge_score_tables(stored, refitted, "outer")
    for (dataset, algorithm), rows in merged.groupby(["dataset", "algorithm"]):
        if len(changed := rows[rows["differs_in"] != ""]):
            row = changed.iloc[0]
            name = row["differs_in"]
            sentences.append(
                f"{filename}: {algorithm} on {dataset} differs in {len(changed):,} of "
                f"{len(rows):,} rows; for example, {name} was {row[f'{name}_a']} and is now "
                f"{row[f'{name}_b']}."
            )
    return sentences


def _find_overlap(a: SweepResults, b: SweepResults, dataset: str) -> _Overlap:
    """Compare the test rows by their predictions files if both have one, else by the manifests.

    The predictions also identify the same rows under other features, which change the fingerprint.
    """
    record_a, record_b = a.manifest.datasets[dataset], b.manifest.datasets[dataset]
    if (record_a.n_rows, record_a.target) != (record_b.n_rows, record_b.target):
        return "none"
    rows_a, rows_b = _get_test_rows(a, dataset), _get_test_rows(b, dataset)
    if rows_a and rows_b:
        if rows_a == rows_b:
            return "folds"
        return "rows" if {row for _, row in rows_a} == {row for _, row in rows_b} else "none"
    if record_a.fingerprint != record_b.fingerprint:
        return "none"
    if _get_split_config(a, dataset) == _get_split_config(b, dataset):
        return "folds"
    tests_every_row = (
        sum(split.n_test for split in record.splits if split.repeat == 0) == record.n_rows
        for record in (record_a, record_b)
    )
    return "rows" if all(tests_every_row) else "none"


def _get_test_rows(results: SweepResults, dataset: str) -> set[tuple[tuple, tuple]]:
    """Return ((repeat, fold), (row, target, relative weight)) for each stored test prediction."""
    if results.predictions.empty:
        return set()
    rows = results.predictions[results.predictions["dataset"] == dataset]
    rows = rows.drop_duplicates([*SPLIT_KEY, "row"])
    # The column's type depends on the sweep's other datasets.
    targets = pd.to_numeric(rows["y"], errors="coerce").astype(object).fillna(rows["y"])
    weights = rows["weight"].fillna(1) if "weight" in rows else pd.Series(1, rows.index)
    splits = zip(rows["repeat"], rows["fold"], strict=True)
    values = zip(rows["row"], targets, (weights / weights.max()).round(9), strict=True)
    return set(zip(splits, values, strict=True))


def _get_split_config(results: SweepResults, dataset: str) -> tuple[Any, ...]:
    splits, config = results.manifest.datasets[dataset].splits, results.manifest.config
    sizes = [(split.n_train, split.n_valid, split.n_test) for split in splits]
    return sizes, config.get("seed"), config.get("cv")


def _get_unique_entries(board: Leaderboard) -> dict[str, LeaderboardEntry | None]:
    """Return each algorithm's entry, or None if it has several, as on an untuned grid."""
    entries: dict[str, LeaderboardEntry | None] = {}
    for entry in board.entries:
        entries[entry.algorithm] = None if entry.algorithm in entries else entry
    return entries


def _compare_entries(a: Leaderboard, b: Leaderboard, overlap: _Overlap) -> list[dict[str, Any]]:
    entries_b, rows = _get_unique_entries(b), []
    for algorithm, old in _get_unique_entries(a).items():
        if algorithm not in entries_b:
            continue
        new = entries_b[algorithm] if a.metric == b.metric else None
        gain = Estimate()
        if old and new and old.is_scored and new.is_scored:
            if overlap == "folds":
                gain = a.estimate_difference(new.folds, old.folds)
            elif overlap == "rows":
                change = new.score.mean - old.score.mean
                gain = Estimate(change if a.metric.higher_is_better else -change)
        rows.append(
            {
                "dataset": a.dataset,
                "algorithm": algorithm,
                "metric": a.metric.name,
                "score_a": old.score.mean if old else nan,
                "score_b": new.score.mean if new else nan,
                "gain": gain.mean,
                "gain_low": gain.low,
                "gain_high": gain.high,
                "p_value": gain.p_value,
            }
        )
    return rows


def _compare_cells(a: SweepResults, b: SweepResults) -> dict[Any, dict[str, float]]:
    """Return the cell counts and the time ratio for each (dataset, algorithm)."""
    merged = _merge_score_tables(a.cells, b.cells, "inner")
    merged["changed"] = (merged["differs_in"] != "") | (merged["status_a"] != merged["status_b"])
    hardware_a, hardware_b = a.manifest.hardware, b.manifest.hardware
    same_machines = [
        (i, j) for i in hardware_a for j in hardware_b if hardware_a[i] == hardware_b[j]
    ]
    time_columns = ["train_time_s_a", "train_time_s_b"]
    is_timed = pd.MultiIndex.from_frame(merged[["machine_a", "machine_b"]]).isin(same_machines)
    is_timed &= merged[time_columns].notna().all(axis=1).to_numpy()
    key = ["dataset", "algorithm"]
    changed = merged.groupby(CELL_KEY, dropna=False)["changed"].any().groupby(key)
    seconds = merged[is_timed].groupby(key)[time_columns].sum()
    columns = {
        "shared_cells": changed.size(),
        "changed_cells": changed.sum(),
        "time_ratio": seconds["train_time_s_b"] / seconds["train_time_s_a"],
    }
    return pd.DataFrame(columns).to_dict("index")


def _describe_score_changes(table: pd.DataFrame) -> list[str]:
    if table.empty:
        return ["The sweeps have no dataset and algorithm in common."]
    shared_count, changed_count = table["shared_cells"].sum(), table["changed_cells"].sum()
    shared = format_count(shared_count, "cell")
    if shared_count == 0:
        findings = ["The sweeps have no cell in common."]
    elif changed_count == 0:
        findings = [f"Every score is the same in the {shared} that both sweeps ran."]
    else:
        findings = [f"Scores differ in {changed_count:,} of the {shared} that both ran."]
    significant = table[table["p_value"] < ALPHA]
    for direction, sign in ("better", 1), ("worse", -1):
        if len(rows := significant[sign * significant["gain"] > 0]):
            findings.append(f"B is significantly {direction} for {_format_names(rows)}.")
    changed = table[table["gain"].abs() > 0]
    if significant.empty and changed["p_value"].notna().any():
        findings.append("No change in a leaderboard score is statistically significant.")
    if changed["p_value"].isna().any():
        findings.append("A gain has an interval only where both sweeps used the same folds.")
    return findings


def _describe_time_changes(table: pd.DataFrame) -> list[str]:
    ratio = table["time_ratio"]
    changes = {
        "slower": table[ratio > NOTABLE_TIME_RATIO],
        "faster": table[ratio < 1 / NOTABLE_TIME_RATIO],
    }
    findings = [
        f"Training is over {NOTABLE_TIME_RATIO}× {direction} in B for {_format_names(rows)}."
        for direction, rows in changes.items()
        if len(rows)
    ]
    if not findings and ratio.notna().any():
        findings.append(f"Training times agree to within {NOTABLE_TIME_RATIO}×.")
    if ratio.isna().any():
        findings.append(
            "Times are compared only for cells that both sweeps finished on the same hardware."
        )
    return findings


def _describe_dataset_changes(a: Leaderboard, b: Leaderboard, overlap: _Overlap) -> list[str]:
    findings = []
    failed_a, failed_b = (sum(entry.failed_cells for entry in board.entries) for board in (a, b))
    if failed_a != failed_b:
        findings.append(f"{format_count(failed_a, 'cell')} failed in A, {failed_b:,} in B.")
    if overlap == "none":
        findings.append("A and B were scored on different rows, so their scores are not compared.")
    if a.metric != b.metric:
        findings.append(
            f"A ranks by {a.metric.label} and B by {b.metric.label}, "
            "so their leaderboard scores are not compared."
        )
    elif (old := recommend_model(a)) and (new := recommend_model(b)):
        algorithm_a, algorithm_b = old.cell.algorithm, new.cell.algorithm
        if algorithm_a != algorithm_b:
            findings.append(f"the recommended algorithm is {algorithm_a} in A, {algorithm_b} in B.")
    return [f"{a.dataset}: {finding}" for finding in findings]


def _format_names(rows: pd.DataFrame) -> str:
    return format_list((f"{row.algorithm} on {row.dataset}" for row in rows.itertuples()), 6)


def _format_row(row: Any, metric: Metric) -> dict[str, str]:
    score = ScoreFormat.from_typical_score(row.score_a, metric)
    gain = Estimate(row.gain, row.gain_low, row.gain_high)
    return {
        "Dataset": row.dataset,
        "Algorithm": row.algorithm,
        "Metric": row.metric,
        "A": score(row.score_a),
        "B": score(row.score_b),
        "B's gain (95% interval)": "none" if row.gain == 0 else score.format_estimate(gain),
        "Cells changed": f"{row.changed_cells} of {row.shared_cells}",
        "Time, B/A": format_ratio(row.time_ratio),
    }
