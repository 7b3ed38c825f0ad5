"""A benchmark's report, files and commands, from synthetic errors."""

import os
import re
import shutil
import subprocess

import msgspec
import numpy as np
import pandas as pd
import pytest

from harness.analysis.leaderboard import build_leaderboards
from harness.benchmark.report import compose_report, render_latex_files, write_benchmark_report
from harness.benchmark.results import (
    ERROR_COLUMNS,
    VARIANTS,
    Benchmark,
    BenchmarkManifest,
    DatasetSummary,
    read_benchmark,
    write_benchmark,
)
from harness.cli.main import main
from harness.report.document import iter_main_figures
from harness.report.markdown import render_markdown
from harness.report.ranking import render_ranking_files
from tests.report.sweeps import build_suite_sweep

MARKUP_NAME = r"=[a]_b & 5% </script> \x{^~$#}"


def build_benchmark(directory, algorithms=("lightgbm", "xgboost", MARKUP_NAME), dataset_count=12):
    """The first algorithm wins on regression, the second elsewhere; the third fails once."""
    rng, rows, datasets = np.random.default_rng(0), [], {}
    for index in range(dataset_count):
        name, class_count = f"table_{index}", (0, 2, 5)[index % 3]
        for number, algorithm in enumerate(algorithms):
            rank = 1 - number if class_count and number < 2 else number
            for step, variant in enumerate(VARIANTS):
                errors = (2 + 0.2 * rank - 0.3 * step + rng.normal(0, 0.04, 3)) * 10 ** (index % 4)
                time_s = (1 + number) * (20 if step else 0.5)
                rows += [
                    (name, 0, fold, algorithm, variant, e, time_s) for fold, e in enumerate(errors)
                ]
        datasets[name] = DatasetSummary(
            directory=f"datasets/{name}",
            row_count=1000 * (index + 1),
            feature_count=10,
            category_count=index % 10,
            class_count=class_count,
            error_label="1 − ROC AUC" if class_count else "RMSE",
            predict_us_per_row={name: dict.fromkeys(VARIANTS, 3.0) for name in algorithms},
            trial_counts=dict.fromkeys(algorithms, 9.0),
            failures={algorithms[-1]: "Out of memory."} if index == dataset_count - 1 else {},
        )
    errors = pd.DataFrame(rows, columns=ERROR_COLUMNS)
    errors.loc[len(errors) - 7, "error"] = np.nan
    config = {
        "algorithms": {name: {} for name in algorithms},
        "datasets": {name: {} for name in datasets},
        "search": {"budget_s": 20, "trials": None},
        "seed": 0,
        "features": "basic",
    }
    manifest = BenchmarkManifest(
        name="benchmark",
        sweep_id="0123456789",
        arguments=("+sweep=benchmark",),
        config=config,
        datasets=datasets,
        error_rows=len(errors),
    )
    return Benchmark(directory, manifest, errors)


def read_table_row(markdown, first_entry):
    line = next(line for line in markdown.splitlines() if line.startswith(f"| {first_entry} |"))
    return line.strip("| ").split(" | ")[1:]


def test_the_report_opens_with_elo_and_shows_where_each_algorithm_wins(tmp_path):
    document = compose_report(build_benchmark(tmp_path))
    names = [figure.name for figure in iter_main_figures(document.blocks)]
    assert names == ["elo", "elo-time", "win-rates"]
    text = render_markdown(document)
    assert "Over 12 datasets, xgboost (ensembled) has the highest Elo" in text
    assert "significantly ahead of all but lightgbm (ensembled)." in text
    assert read_table_row(text, "Task: regression") == ["4", "2.0", "**1.0**", "3.0"]
    assert read_table_row(text, "Task: two classes") == ["4", "**1.0**", "2.0", "3.0"]
    groups = ["Rows: under 2,500", "Rows: over 10,000", "Categorical features: half or more"]
    assert [read_table_row(text, group)[0] for group in groups] == ["2", "2", "5"]
    assert read_table_row(text, "table_11")[1:] == ["1", "0", "0", "Out of memory."]


def test_latex_tables_have_the_spread_and_the_intervals(tmp_path):
    benchmark = build_benchmark(tmp_path)
    files = {name: content.decode() for name, content in render_latex_files(benchmark).items()}
    errors = benchmark.errors.set_index(["dataset", "algorithm", "variant"])["error"].sort_index()
    folds = errors["table_0", "lightgbm", "tuned"]
    assert rf"\textbf{{{folds.mean():.3f} $\pm$ {folds.std():.3f}}}" in files["errors_tuned.tex"]
    assert files["errors_default.tex"].count("failed") == 1
    best = benchmark.elo.iloc[0]
    assert f"{best.elo:,.0f} & {best.elo_low:,.0f} to {best.elo_high:,.0f}" in files["elo.tex"]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") or os.getenv("CI")), reason="needs pdflatex")
def test_the_latex_tables_and_the_pdf_figures_compile(tmp_path):
    write_benchmark_report(build_benchmark(tmp_path))
    scores = render_ranking_files(build_leaderboards(build_suite_sweep(tmp_path, 3, 3)))[
        "scores.tex"
    ]
    assert rb"$\pm$" in scores
    (tmp_path / "scores.tex").write_bytes(scores)
    lines = [rf"\input{{{path.name}}}\clearpage" for path in tmp_path.glob("*.tex")]
    lines += [rf"\includegraphics[width=9cm]{{{p}}}\clearpage" for p in tmp_path.glob("*/*.pdf")]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([preamble, *lines, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout
    assert "(8 pages" in run.stdout


def test_the_stored_files_read_back_exactly_and_names_stay_text(tmp_path):
    write_benchmark(benchmark := build_benchmark(tmp_path))
    stored = read_benchmark(tmp_path)
    assert stored.manifest == benchmark.manifest
    pd.testing.assert_frame_equal(stored.errors, benchmark.errors, check_exact=True)
    for name in ("errors.csv", "elo.csv"):
        assert not re.search("(^|,)=", (tmp_path / name).read_text(), re.MULTILINE)


def test_one_algorithm_on_one_of_two_datasets_has_a_report(tmp_path):
    benchmark = build_benchmark(tmp_path, ["lightgbm"], 1)
    config = benchmark.manifest.config | {"datasets": {"table_0": {}, "table_1": {}}}
    manifest = msgspec.structs.replace(benchmark.manifest, config=config)
    text = render_markdown(compose_report(Benchmark(tmp_path, manifest, benchmark.errors)))
    assert "It has 1 of 2 datasets" in text
    assert "nan" not in text


@pytest.mark.parametrize(
    "words", [["predict", "new.csv"], ["export"], ["reproduce"], ["diff", "other"]]
)
def test_a_command_for_one_sweep_names_a_datasets_directory(words, tmp_path, capsys):
    write_benchmark(build_benchmark(tmp_path))
    assert main([words[0], str(tmp_path), *words[1:]]) == 2
    assert f"such as {tmp_path}/datasets/table_0" in capsys.readouterr().err


def test_list_shows_a_benchmark_and_report_refuses_a_truncated_one(tmp_path, capsys):
    write_benchmark(benchmark := build_benchmark(tmp_path / "benchmark-0123456789"))
    assert main(["list", f"output={tmp_path}"]) == 0
    assert "12 of 12 datasets; algorithms: 3" in capsys.readouterr().out
    path = benchmark.folder / "errors.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert main(["report", str(benchmark.folder)]) == 2
    assert "errors.csv has 323 rows of 324" in capsys.readouterr().err
