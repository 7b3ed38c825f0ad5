"""The ranking across datasets, in the report, the terminal and the files."""

import io
import re

import pandas as pd
import pytest

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import summarize_results
from harness.report.headline import show_results
from harness.report.ranking import render_ranking_files
from harness.terminal import Terminal
from tests.analysis.synthetic import mark_failed, replace_manifest_fields
from tests.report.sweeps import (
    build_markup_sweep,
    build_small_sweep,
    build_suite_sweep,
    render_text,
)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    results = build_suite_sweep(
        tmp_path_factory.mktemp("suite"), 6, 3, rates=(0.1, 0.3, 1.0), sizes=(200,)
    )
    return mark_failed(results, "dataset == 'table5' and algorithm == 'booster0'")


@pytest.fixture(scope="module")
def ranks(suite):
    """Each dataset's ranks, computed independently with pandas."""
    summary = summarize_results(suite)
    losses = summary["score"].where(summary["metric"] == "mse", -summary["score"])
    table = summary.assign(loss=losses).pivot(index="dataset", columns="algorithm", values="loss")
    return table.rank(axis=1, na_option="bottom")


def test_the_ranking_comes_first_with_the_scores_and_the_slope(suite, ranks):
    text = render_text(suite)
    first = text.split("\n## ")[1]
    assert first.startswith(f"Across datasets\n\n**Over 6 datasets, {ranks.mean().idxmin()} ")
    leader = summarize_results(suite).iloc[0]
    assert re.search(rf"\| table0 \| accuracy \|.* \*\*(★ )?{leader.score:.3f}\*\* \|", first)
    slope = re.search(r"gradient boosters on 6 datasets the median slope is −(\S+)", first)[1]
    assert float(slope) == pytest.approx(1, abs=0.03)


def test_the_files_hold_the_ranks_and_the_scores(suite, ranks):
    files = render_ranking_files(build_leaderboards(suite))
    ranking = pd.read_csv(io.BytesIO(files["ranking.csv"]), index_col="algorithm")
    assert ranking["mean_rank"].to_dict() == pytest.approx(ranks.mean().to_dict())
    assert ranking["mean_rank"].is_monotonic_increasing
    assert ranking["datasets_led"].to_dict() == (ranks == 1).sum().to_dict()
    scores = pd.read_csv(io.BytesIO(files["scores.csv"]), index_col=["dataset", "metric"])
    expected = summarize_results(suite).pivot(
        index=["dataset", "metric"], columns="algorithm", values="score"
    )
    pd.testing.assert_frame_equal(scores, expected, check_like=True, check_names=False)
    lines = [line for line in files["scores.tex"].decode().splitlines() if line.endswith(r"\\")]
    assert len(lines) == 8 and all(line.count(" & ") == 4 for line in lines)
    assert all(r"\textbf{" in line for line in lines[1:])


def test_the_terminal_ranks_several_datasets_and_not_one(suite, ranks, tmp_path, capsys):
    single = build_small_sweep(tmp_path)
    show_results(single, build_leaderboards(single), Terminal())
    assert "mean rank" not in capsys.readouterr().out
    assert not render_ranking_files(build_leaderboards(single))
    show_results(suite, build_leaderboards(suite), Terminal())
    shown = capsys.readouterr().out
    assert "Friedman" in shown
    assert all(re.search(rf"{name} +{rank:.2f}", shown) for name, rank in ranks.mean().items())


def test_ties_are_all_bold_and_the_recommended_algorithm_is_marked(tmp_path):
    results = build_suite_sweep(tmp_path, 2, 3, rates=(0.1,), sizes=(9,))
    scores = results.cells["algorithm"].map({"booster0": 0.9, "booster1": 0.9 + 1e-6})
    results.cells["test_accuracy"] = scores.fillna(0.8)
    results.cells.loc[results.cells["algorithm"] == "booster2", "valid_accuracy"] = 1.0
    results = replace_manifest_fields(results, format_version=2)  # which may recommend any row
    (row,) = re.findall(r"\| table0 \| accuracy \|(.*)\|", render_text(results))
    assert sorted(map(str.strip, row.split("|"))) == ["**0.900**", "**0.900**", "★ 0.800"]


def test_names_stay_text_in_csv_and_latex(tmp_path):
    files = render_ranking_files(build_leaderboards(build_markup_sweep(tmp_path)))
    for name in "ranking.csv", "scores.csv":
        assert b"'=1+1" in files[name] and not re.search(b"(^|,)=", files[name], re.MULTILINE)
    lines = [line for line in files["scores.tex"].decode().splitlines() if line.endswith(r"\\")]
    markup = r"\\[&%$#_{}]|\\text[a-z]+\{|\$\\pm\$|\\\\$"
    rest = re.sub(markup, "", "\n".join(lines), flags=re.MULTILINE)
    assert not set(rest) & set("\\%$#_^~<>|")
    assert {line.count("&") for line in rest.splitlines()} == {5}
