"""Write a benchmark's report, with its figures, its LaTeX tables and its derived CSV files."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from harness.benchmark.figures import build_elo_figure, build_time_figure, build_win_rate_figure
from harness.benchmark.leaderboard import (
    describe_budget,
    describe_leader,
    describe_progress,
    format_leaderboard,
)
from harness.benchmark.results import VARIANTS, Benchmark, BenchmarkManifest, DatasetSummary
from harness.benchmark.statistics import MEAN_ELO, RESAMPLE_COUNT, MethodComparison
from harness.formatting import format_count, format_list
from harness.report.colors import get_algorithm_styles
from harness.report.document import (
    Alert,
    AlgorithmLabel,
    Block,
    BoldText,
    BulletList,
    CodeBlock,
    CollapsedSection,
    Document,
    Footnote,
    Paragraph,
    Section,
    TableRow,
    TextTable,
)
from harness.report.figures import SvgRenderer
from harness.report.formats import ScoreFormat, format_number
from harness.report.latex import format_spread, render_latex
from harness.report.write import write_document
from harness.storage.spreadsheet import to_csv
from harness.training.metrics import METRICS

_SMALL_ROW_COUNT, _LARGE_ROW_COUNT = 2_500, 10_000
_GROUPS = {
    "Rows": (
        f"under {_SMALL_ROW_COUNT:,}",
        f"{_SMALL_ROW_COUNT:,} to {_LARGE_ROW_COUNT:,}",
        f"over {_LARGE_ROW_COUNT:,}",
    ),
    "Task": ("regression", "two classes", "more classes"),
    "Categorical features": ("none", "under half", "half or more"),
}


def write_benchmark_report(benchmark: Benchmark) -> Path:
    """Write everything that is derived from errors.csv, and return the path of report.html."""
    with closing(SvgRenderer()) as renderer:
        renderer.warm_up()
        files = {
            "elo.csv": to_csv(benchmark.elo),
            "pairs.csv": to_csv(benchmark.pairs),
            "costs.csv": to_csv(benchmark.costs),
            **render_latex_files(benchmark),
        }
        document = compose_report(benchmark)
        return write_document(document, benchmark.folder, files, renderer, with_pdf=True)


def render_latex_files(benchmark: Benchmark) -> dict[str, bytes]:
    """Return the leaderboard and each variant's errors as LaTeX tables, by file name."""
    tables = {f"errors_{variant}": _build_error_table(benchmark, variant) for variant in VARIANTS}
    tables["elo"] = _build_leaderboard_table(benchmark)
    return {f"{name}.tex": render_latex(table) for name, table in tables.items()}


def compose_report(benchmark: Benchmark) -> Document:
    """Return the report on `benchmark`."""
    manifest = benchmark.manifest
    headline, tests = describe_leader(benchmark)
    leaderboard: list[Block | None] = [
        Paragraph(tests, headline),
        build_elo_figure(benchmark),
        build_time_figure(benchmark),
        _build_leaderboard_table(benchmark),
        Footnote("Times are medians over the datasets. Also in elo.csv, costs.csv and elo.tex."),
    ]
    blocks: list[Block | None] = [
        *_build_alerts(manifest),
        Section("Leaderboard", list(filter(None, leaderboard)), "leaderboard"),
        _build_group_section(benchmark),
        Section("Win rates", [build_win_rate_figure(benchmark)], "win-rates"),
        _build_failure_section(benchmark),
        _build_dataset_section(benchmark),
        _build_method_section(manifest),
    ]
    facts = [
        format_count(len(manifest.config["algorithms"]), "algorithm"),
        describe_budget(manifest),
        f"sweep {manifest.name} {manifest.sweep_id}",
    ]
    title = f"Benchmark on {format_count(len(manifest.datasets), 'dataset')}"
    return Document(title, " · ".join(facts), list(filter(None, blocks)))


def _build_alerts(manifest: BenchmarkManifest) -> Iterator[Alert]:
    if manifest.progress < 1:
        text = f"It has {describe_progress(manifest)}. The same command resumes it."
        yield Alert(text, "This benchmark is incomplete.")
    if len(manifest.hardware) > 1:
        text = "Times, and budgets in seconds, are not comparable between them."
        yield Alert(text, f"It ran on {len(manifest.hardware)} types of machine.")


def _build_leaderboard_table(benchmark: Benchmark) -> TextTable:
    header, *rows = format_leaderboard(benchmark)
    styles = get_algorithm_styles(benchmark.manifest.config["algorithms"])
    labelled: list[TableRow] = [[AlgorithmLabel(name, styles[name]), *row] for name, *row in rows]
    return TextTable(header, labelled, "ll".ljust(len(header), "r"))


def _assign_groups(summary: DatasetSummary) -> list[int]:
    """Return the index of a dataset's group in each entry of `_GROUPS`."""
    return [
        (summary.row_count >= _SMALL_ROW_COUNT) + (summary.row_count > _LARGE_ROW_COUNT),
        (summary.class_count > 0) + (summary.class_count > 2),
        (summary.category_count > 0) + (2 * summary.category_count >= summary.feature_count),
    ]


def _build_group_section(benchmark: Benchmark) -> Section | None:
    algorithms = list(benchmark.elo["algorithm"].unique())
    if len(algorithms) < 2:
        return None
    members = defaultdict(list)
    for name, summary in benchmark.manifest.datasets.items():
        for group in enumerate(_assign_groups(summary)):
            members[group].append(name)
    tuned = benchmark.errors[benchmark.errors["variant"] == "tuned"]
    rows: list[TableRow] = []
    for (kind_index, group_index), names in sorted(members.items()):
        kind, labels = list(_GROUPS.items())[kind_index]
        ranks = MethodComparison(tuned[tuned["dataset"].isin(names)]).mean_ranks
        texts = [f"{ranks[algorithm, 'tuned']:.1f}" for algorithm in algorithms]
        best = min(texts, key=float)
        entries = [BoldText(text) if text == best else text for text in texts]
        rows.append([f"{kind}: {labels[group_index]}", str(len(names)), *entries])
    table = TextTable(["Group", "Datasets", *algorithms], rows, "lr" + "r" * len(algorithms))
    note = (
        "The mean rank among the tuned algorithms; the best is bold. A group of a few datasets "
        "is weak evidence."
    )
    return Section("Where each algorithm wins", [table, Footnote(note)], "groups")


def _build_failure_section(benchmark: Benchmark) -> Section | None:
    failed = benchmark.errors[benchmark.errors["error"].isna()]
    rows: list[TableRow] = []
    for name, summary in benchmark.manifest.datasets.items():
        for algorithm, message in summary.failures.items():
            own = failed[(failed["dataset"] == name) & (failed["algorithm"] == algorithm)]
            counts = [str((own["variant"] == variant).sum()) for variant in VARIANTS]
            rows.append([name, algorithm, *counts, message[:200]])
    if not rows:
        return None
    table = TextTable(["Dataset", "Algorithm", *VARIANTS, "First failure"], rows, "llrrrl")
    note = "The splits that each variant lost because it had no finished fit."
    return Section("Failures", [table, Footnote(note)], "failures")


def _build_error_table(benchmark: Benchmark, variant: str) -> TextTable:
    """Return the mean and standard deviation of the errors of `variant` on each dataset."""
    algorithms = list(benchmark.elo["algorithm"].unique())
    errors = benchmark.errors[benchmark.errors["variant"] == variant]
    by_method = errors.groupby(["dataset", "algorithm"])["error"]
    rows: list[TableRow] = []
    for name, summary in benchmark.manifest.datasets.items():
        folds = [by_method.get_group((name, algorithm)).to_numpy() for algorithm in algorithms]
        best = np.fmin.reduce([each.mean() for each in folds])
        score_format = ScoreFormat.from_typical_score(abs(best), METRICS["regression"]["rmse"])
        row = [name, summary.error_label]
        for each in folds:
            text = "failed" if np.isnan(each).any() else format_spread(each, score_format)
            row.append(BoldText(text) if each.mean() == best else text)
        rows.append(row)
    return TextTable(["Dataset", "Error", *algorithms], rows, "ll" + "r" * len(algorithms))


def _build_dataset_section(benchmark: Benchmark) -> Section:
    datasets = benchmark.manifest.datasets
    blocks: list[Block] = [
        Alert(warning, f"{name}:") for name, each in datasets.items() for warning in each.warnings
    ]
    for variant in VARIANTS:
        note = (
            "The mean ± the standard deviation over the splits; the best is bold. Also in "
            f"errors.csv and errors_{variant}.tex."
        )
        table = _build_error_table(benchmark, variant)
        blocks.append(CollapsedSection(f"Test errors, {variant}", [table, Footnote(note)]))
    rows: list[TableRow] = []
    for name, each in datasets.items():
        counts = each.row_count, each.feature_count, each.category_count, each.class_count
        rows.append([name, *(f"{count:,}" for count in counts), each.directory])
    header = ["Dataset", "Rows", "Features", "Categorical", "Classes", "Results directory"]
    blocks.append(CollapsedSection("Sizes and directories", [TextTable(header, rows, "lrrrrl")]))
    return Section("Datasets", blocks, "datasets")


def _build_method_section(manifest: BenchmarkManifest) -> Section:
    config = manifest.config
    trial_counts = [
        f"{name} {format_number(median(counts), 2)}"
        for name in config["algorithms"]
        if (
            counts := [
                d.trial_counts[name] for d in manifest.datasets.values() if name in d.trial_counts
            ]
        )
    ]
    definitions = {
        "Variants.": "default is the library's own configuration, fitted outside the budget. "
        "tuned is the trial selected on a split's validation rows, and ensembled a weighted mean "
        f"of that split's trials. All have the same splits (seed={config['seed']}) and "
        f"features={config['features']}.",
        "Budget.": f"Tuning had {describe_budget(manifest)}. The median number of trials on a "
        f"split: {format_list(trial_counts)}.",
        "Elo.": "A Bradley-Terry fit to every pair of methods on every split, in which each "
        "dataset has equal weight, a tie is half a win, and a failure loses. 400 points are odds "
        f"of 10 to 1, and the mean is {MEAN_ELO:,}. Intervals are from {RESAMPLE_COUNT:,} "
        "resamples of the datasets. A method that wins or loses every split has no finite "
        "estimate, and a small penalty sets its distance from the others.",
        "Improvability.": "The mean over the datasets of 1 − best error / own error.",
        "Tests.": "Two-sided Wilcoxon tests on each dataset's mean relative difference in error, "
        "with Holm's correction over all pairs.",
        "Training time.": "For one split. For tuned and ensembled, it is that of the whole search.",
        "Hardware.": "; ".join(
            f"{each.cpu}, {format_count(each.cores, 'core')}" for each in manifest.hardware.values()
        ),
        "Versions.": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
    }
    blocks: list[Block] = [BulletList([Paragraph(v, label) for label, v in definitions.items()])]
    if manifest.arguments:
        blocks.append(CodeBlock(f"python -m harness {shlex.join(manifest.arguments)}", "sh"))
    return Section("Method", blocks, "method")
