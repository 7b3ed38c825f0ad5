"""What the report and the terminal say, on synthetic sweeps."""

import re
import shlex

import numpy as np
import pytest
from msgspec.structs import replace as replace_struct

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import summarize_results
from harness.records import DataEvent, FeatureGain, FeaturePlan
from harness.report.formats import format_duration
from harness.report.headline import show_results
from harness.terminal import Terminal
from tests.analysis.synthetic import (
    build_dataset_record,
    build_synthetic_sweep,
    mark_failed,
    replace_manifest_fields,
)
from tests.report.sweeps import EDGE_CASES, add_importances, build_suite_sweep, render_text


def extract_section(text, title):
    return re.search(rf"^(#+) {title}\n(.*?)(?=^\1 |^## |\Z)", text, re.MULTILINE | re.DOTALL)[2]


def capture_terminal(results, capsys):
    show_results(results, build_leaderboards(results), Terminal())
    return capsys.readouterr().out


def test_summary_comes_first_and_agrees_with_summary_csv():
    results = build_synthetic_sweep()
    top, second, _ = summarize_results(results).itertuples()
    text = render_text(results)
    assert re.search("^## .*", text, re.MULTILINE)[0] == "## Summary"
    assert top.recommended
    lines = extract_section(text, "Summary").strip().splitlines()
    assert lines.pop(4).startswith("- **Cheapest model that is as good:** ")
    assert [line.partition(", corrected")[0] for line in lines[:6]] == [
        f"- **Recommended:** {top.algorithm} learning_rate={top.learning_rate:g} "
        f"n_estimators={top.n_estimators}",
        f"- **Expected accuracy on new rows:** {top.expected:.3f} "
        f"(95% interval {top.expected_low:.3f} to {top.expected_high:.3f})",
        "- **Baseline (majority class):** 0.500",
        f"- **Time:** {format_duration(top.train_time_s)} to train, "
        f"{format_duration(top.predict_us_per_row / 1e6)} to predict a row",
        f"- **No significant difference:** {second.algorithm}",
        "- **Clearly behind:** lightgbm",
    ]


def test_a_lead_is_claimed_only_when_significant():
    text = render_text(build_synthetic_sweep(algorithms={"a": 0, "b": 0.2}))
    assert "**Clearly behind:** b" in text and "**No significant difference" not in text
    assert "not significantly better" not in text
    weak = build_synthetic_sweep(algorithms={"a": 0.8, "b": 1.1})
    assert "not significantly better" in render_text(weak)


def test_a_tie_is_no_significant_difference():
    results = build_synthetic_sweep(algorithms={"a": 0, "b": 0})
    results.cells["test_accuracy"] = 0.9
    assert re.search(r"\*\*No significant difference:\*\* [ab]\n", render_text(results))


@pytest.mark.parametrize(
    ("task", "metric", "format_version", "name"),
    [
        ("regression", "mse", 3, "mean"),
        ("regression", "mae", 3, "median"),
        ("regression", "mae", 2, "mean"),
        ("classification", "log_loss", 3, "class priors"),
        ("classification", "balanced_accuracy", 3, "best constant label"),
        ("classification", "balanced_accuracy", 2, "majority class"),
    ],
)
def test_baseline_names_its_constant(task, metric, format_version, name):
    record = replace_struct(build_dataset_record(task), metric=metric)
    results = build_synthetic_sweep(datasets={"t": record}, rates=[0.1], sizes=[9])
    text = render_text(replace_manifest_fields(results, format_version=format_version))
    assert f"**Baseline ({name}):**" in text


def test_recommended_algorithm_is_marked_in_every_leaderboard(capsys):
    results = build_synthetic_sweep(algorithms={"a": 0, "b": 0.05})
    results.cells.loc[results.cells["algorithm"] == "b", "valid_accuracy"] += 0.05
    results = replace_manifest_fields(results, format_version=2)  # which may recommend any row
    text, output = render_text(results), capture_terminal(results, capsys)
    assert re.findall(r"^\| (\w) \(recommended", extract_section(text, "Leaderboard"), re.M) == [
        "b",
        "b",
    ]
    assert re.findall(r"^ (\w) \(recommended", output, re.M) == ["b"]
    assert text.count("to quote") == 1


def test_first_row_is_recommended_and_has_the_expected_score(capsys):
    results = build_synthetic_sweep(algorithms=dict.fromkeys("abcd", 0))
    top = summarize_results(results).iloc[0]
    row = rf"{top.algorithm} \(recommended\)\W+{top.score:.3f} .*\W{top.expected:.3f}\W"
    assert f"{top.score:.3f}" != f"{top.expected:.3f}"
    assert re.search(rf"--:\|\n\| {row}", render_text(results))
    output = capture_terminal(results, capsys)
    assert re.search(rf"─\n {row}", output) and "corrected for selecting the best of 4" in output


def test_cheapest_model_is_named_with_its_times():
    results = build_synthetic_sweep(algorithms={"slow": 0, "fast": 0}, rates=[0.1], sizes=[80])
    is_slow = results.cells["algorithm"] == "slow"
    fold_scores = 0.9 + results.cells["fold"] / 100
    results.cells["test_accuracy"] = fold_scores + is_slow * (results.cells["fold"] == 0) / 1000
    results.cells["train_time_s"] = np.where(is_slow, 30, 2)
    text = render_text(results)
    assert "**Recommended:** slow " in text and "**Time:** 30\xa0s to train" in text
    assert "good:** fast learning_rate=0.1 n_estimators=80; 2\xa0s to train, 1.6\xa0µs to" in text


def test_latest_period_is_given_under_cv_time():
    results = build_synthetic_sweep(algorithms={"a": 0}, rates=[0.1], sizes=[80])
    results.cells["test_accuracy"] = 0.6 + results.cells["fold"] / 20
    assert "Latest period" not in render_text(results)
    results.manifest.config["cv"]["time"] = "date"
    assert "**Latest period's accuracy:** 0.800 (95% interval for the next" in render_text(results)


def test_regression_scores_come_with_rmse(capsys):
    record = replace_struct(build_dataset_record("regression"), metric="mae")
    results = build_synthetic_sweep(
        datasets={"t": record}, algorithms={"a": 0}, rates=[0.1], sizes=[9]
    )
    rmse = f"{np.sqrt(results.cells['test_mse'].mean()):.3f}"
    text, output = render_text(results), capture_terminal(results, capsys)
    assert f"**RMSE in units of y:** {rmse} (" in text and f"RMSE in units of y: {rmse}" in output
    assert re.search(rf"\| RMSE \|.*\| {rmse} \|", extract_section(text, "Leaderboard"), re.S)


def test_top_features_are_the_first_bars_whatever_their_spread():
    importances = {"noisy": (0.3, 0.5), "steady": (0.2, 0.01), "unused": (0.0, 0.0)}
    text = render_text(add_importances(build_synthetic_sweep(), importances))
    assert "importance:** noisy (0.300) and steady (0.200)\n" in text


def test_terminal_opens_with_the_best_size_at_each_rate_and_the_slope(capsys):
    results = build_synthetic_sweep(algorithms={"a": 0})
    means = results.cells.groupby(["learning_rate", "n_estimators"]).mean(numeric_only=True)
    means["held_out"] = (160 * means["valid_accuracy"] + 200 * means["test_accuracy"]) / 360
    best = means.loc[means.groupby("learning_rate")["held_out"].idxmax()]
    title, _, _, *lines = capture_terminal(results, capsys).strip().splitlines()
    assert title == "table: best n_estimators at each learning_rate, for a"
    for line, ((rate, size), row) in zip(lines, best.iterrows(), strict=False):
        time = format_duration(row["train_time_s"]).split()
        expected = [f"{rate:g}", str(size), f"{row['held_out']:.3f}", *time]
        assert line.replace("(recommended)", "").split() == expected
    slope = re.match(r"Log-log slope by validation log loss: −(\S+) for a ", lines[len(best)])[1]
    assert float(slope) == pytest.approx(1, abs=0.03)


def test_only_old_formats_mark_uncalibrated_scores():
    results = build_synthetic_sweep(algorithms={"a": 0, "samme": 0})
    records = results.manifest.algorithms
    records = records | {"samme": replace_struct(records["samme"], calibrated=False)}
    old, new = (
        render_text(replace_manifest_fields(results, algorithms=records, format_version=version))
        for version in (2, 3)
    )
    assert "−0.99 for a " in old and "uncalibrated log loss: samme." in old
    assert "†" in extract_section(old, "Learning curves")
    assert "†" not in extract_section(old, "Leaderboard")
    assert "for 2 gradient boosters" in new and not re.search("†|uncalibrated", new)


def test_leakage_warning_is_next_to_the_scores():
    record = replace_struct(
        build_dataset_record(), events=(DataEvent("warning", "Column x leaks the target."),)
    )
    text = render_text(build_synthetic_sweep(datasets={"table": record}))
    for title in "Summary", "Leaderboard":
        assert "> **Warning:** Column x leaks the target." in extract_section(text, title)


def test_events_are_placed_by_their_kind_not_their_wording():
    kinds = ["dropped_columns", "dropped_rows", "user_decision", "parsing"]
    events = tuple(DataEvent(kind, f"Event {index}.") for index, kind in enumerate(kinds))
    record = replace_struct(build_dataset_record(), events=events)
    text = render_text(build_synthetic_sweep(datasets={"table": record}, rates=[0.1], sizes=[9]))
    placed = re.findall(r"\*\*(.*):\*\* .*Event (\d)", extract_section(text, "Summary"))
    assert placed == [("Features", "0"), ("Rows", "1"), ("Decided before fitting", "2")]
    assert "Event 0. Event 1. Event 2. Event 3." in extract_section(text, "Method and provenance")


def test_splits_are_described_for_each_dataset():
    datasets = {"a": build_dataset_record(folds=3), "b": build_dataset_record(folds=1)}
    text = render_text(build_synthetic_sweep(datasets=datasets, rates=[0.1], sizes=[9]))
    assert "· each dataset's own splits ·" in text
    assert re.findall(r"Rows:\*\* 1,000, in (.*)", text) == [
        "3-fold cross-validation.",
        "1 holdout split.",
    ]


def test_tune_command_keeps_the_suite():
    results = build_synthetic_sweep(rates=[0.1, 0.3], sizes=[9, 10])
    results.manifest.config["suite"] = "suite.csv"
    for arguments in ("+sweep=mine",), ("+sweep=lr_grid", "suite=suite.csv"):
        text = render_text(replace_manifest_fields(results, arguments=arguments))
        assert "python -m harness +sweep=tune suite=suite.csv\n" in text


def test_generated_features_are_listed_with_their_gains():
    gains = (
        FeatureGain("text", 0.123, True, 1, ("score of note",)),
        FeatureGain("linear", -0.004, False, 1),
        FeatureGain("arithmetic", None, False),
    )
    record = replace_struct(
        build_dataset_record(), feature_plan=FeaturePlan(("dates", "text"), (), gains)
    )
    results = build_synthetic_sweep(datasets={"t": record}, rates=[0.1], sizes=[9])
    text = render_text(replace_manifest_fields(results, recipes=()))
    assert "**Generated features:** date parts and text scores (12.3% lower loss)\n" in text
    assert "| text scores | yes | 12.3% | 1 | score of note |" in text
    assert "| linear model scores | no | −0.4% |" in text and "| no | not tried |" in text


def test_failures_are_shown_with_their_cause():
    text = render_text(
        mark_failed(build_synthetic_sweep(), "algorithm == 'xgboost'", "timeout", "over 5 s")
    )
    assert "30 of 90 cells did not finish" in extract_section(text, "Summary")
    assert "| 25 | 30 | timed out | over 5 s |" in extract_section(text, "Failed fits")
    assert "| xgboost | timed out |" in extract_section(text, "Leaderboard")


def test_nothing_is_recommended_without_validation_rows(tmp_path):
    text = render_text(EDGE_CASES["no validation"](tmp_path))
    assert "**No model is selected.**" in text
    assert extract_section(text, "Summary").count("n_estimators=") == 12
    assert not re.search("(?i)recommended|Pareto|```python", text)


def test_times_from_different_machines_are_not_compared(tmp_path):
    text = render_text(EDGE_CASES["two machines"](tmp_path))
    assert "This sweep ran on 2 types of machine" in text
    assert "xgboost" not in extract_section(text, "Score against time")
    assert re.search(r"\| scratch_gbm \| xgboost \|.*\| – \|", text)


def test_overfitting_and_divergence_are_named(tmp_path):
    curves = extract_section(render_text(EDGE_CASES["infinite"](tmp_path)), "Learning curves")
    assert re.search(r"Overfitting:.* at learning_rate 0.1\.", curves)
    assert re.search(r"Divergence:.* at learning_rate 0.3 and 1\b", curves)


def test_widening_command_keeps_the_other_arguments():
    arguments = ("+sweep=lr_grid", "n_estimators=[10,500]", 'data.path="my file.csv"')
    results = replace_manifest_fields(build_synthetic_sweep(sizes=(10, 500)), arguments=arguments)
    text = extract_section(render_text(results), "Learning rate against trees")
    assert "0.01 (no minimum before the last round)" in text
    words = shlex.split(re.search("```sh\npython -m harness (.*)", text)[1])
    assert words == ["+sweep=lr_grid", 'data.path="my file.csv"', "n_estimators=auto"]
    assert "n_estimators='auto')" in render_text(replace_manifest_fields(results, arguments=()))


def test_each_curves_optimum_is_listed():
    results = build_synthetic_sweep(
        datasets={"t": build_dataset_record("regression")}, algorithms={"a": 0}
    )
    means = results.curves.query("learning_rate == 1").groupby("n_estimators")["valid_mse"].mean()
    row = f"| a | 1 | {means.min():.3f} | {means.idxmin()} | overfits |"
    assert row in extract_section(render_text(results), "Learning curves")


def test_curves_open_on_the_metric_and_details_are_collapsed():
    curves = extract_section(render_text(build_synthetic_sweep()), "Learning curves")
    titles = re.findall(r"!\[(.*)\]", curves)
    assert titles == ["Accuracy against n_estimators", "Log loss against n_estimators"]
    assert re.search(r"<summary>The optimum .*\| At n_estimators \|.*</details>", curves, re.S)


def test_without_a_grid_there_are_only_scores_and_times(tmp_path):
    details = extract_section(render_text(EDGE_CASES["no grid"](tmp_path)), "Details: table")
    assert re.findall("^### (.*)", details, re.M) == ["Leaderboard", "Score against time"]


def test_friedman_test_needs_five_datasets(tmp_path):
    four, five = (
        render_text(build_suite_sweep(tmp_path, count, 3, rates=(0.1,), sizes=(9,)))
        for count in (4, 5)
    )
    assert "Mean rank" in four and "needs at least 5 datasets; got 4." in four
    assert "The Friedman test finds" in five and "critical-difference.svg" in five
