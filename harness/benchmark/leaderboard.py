"""The leaderboard as text, for the terminal, MLflow and the report."""

from math import isnan

from harness.analysis.statistics import ALPHA
from harness.benchmark.results import VARIANTS, Benchmark, BenchmarkManifest
from harness.benchmark.statistics import METHOD_KEY
from harness.formatting import format_count, format_list
from harness.report.formats import MISSING, ScoreFormat, format_duration
from harness.terminal import Terminal

_MAX_LISTED_METHODS = 6

format_elo = ScoreFormat(0)


def format_method(algorithm: str, variant: str) -> str:
    """Return the name of `algorithm` in `variant`."""
    return f"{algorithm} ({variant})"


def describe_budget(manifest: BenchmarkManifest) -> str:
    """Return a phrase such as "5 s of fitting for each algorithm on each split"."""
    search, limits = manifest.config["search"], []
    if search["budget_s"]:
        limits.append(f"{search['budget_s']:g} s of fitting")
    if search["trials"]:
        limits.append(format_count(search["trials"], "trial"))
    return f"{' or '.join(limits)} for each algorithm on each split"


def describe_leader(benchmark: Benchmark) -> tuple[str, str]:
    """Return a sentence on the method with the highest Elo, and one on its Wilcoxon tests."""
    algorithm, variant, elo = benchmark.elo.iloc[0, :3]
    datasets = format_count(len(benchmark.manifest.datasets), "dataset")
    headline = (
        f"Over {datasets}, {format_method(algorithm, variant)} has the highest Elo, "
        f"{format_elo(elo)}."
    )
    pairs = benchmark.pairs
    own = pairs[(pairs["algorithm"] == algorithm) & (pairs["variant"] == variant)]
    methods = benchmark.elo[METHOD_KEY].add_prefix("other_").merge(own)  # in order of Elo
    is_behind = (methods["p_holm"] < ALPHA) & (methods["win_rate"] > 0.5)
    others = [format_method(*method) for method in methods[~is_behind].iloc[:, :2].to_numpy()]
    if not others:
        outcome = "is significantly ahead of every other method"
    elif not is_behind.any():
        outcome = "is not significantly ahead of any other method"
    else:
        outcome = f"is significantly ahead of all but {format_list(others, _MAX_LISTED_METHODS)}"
    return headline, f"By Holm-corrected Wilcoxon tests, it {outcome}."


def format_leaderboard(benchmark: Benchmark) -> list[list[str]]:
    """Return the header, then a row for each method, best first."""
    header = ["Algorithm", "Variant", "Elo", "95% interval", "Mean rank", "Improvability"]
    rows = [[*header, "Training", "Predict a row", "Failed splits"]]
    for row in benchmark.leaderboard.itertuples():
        interval = f"{format_elo(row.elo_low)} to {format_elo(row.elo_high)}"
        rows.append(
            [
                row.algorithm,
                row.variant,
                format_elo(row.elo),
                MISSING if isnan(row.elo_low) else interval,
                f"{row.mean_rank:.1f}",
                MISSING if isnan(row.improvability) else f"{row.improvability:.1%}",
                format_duration(row.train_time_s),
                format_duration(row.predict_us_per_row / 1e6),
                str(row.failed_splits),
            ]
        )
    return rows


def format_ratings(benchmark: Benchmark) -> list[list[str]]:
    """Return the header, then each algorithm's Elo in each variant, best first."""
    elo = benchmark.elo.set_index(METHOD_KEY)["elo"]
    return [["Elo", *VARIANTS]] + [
        [algorithm, *(format_elo(elo[algorithm, variant]) for variant in VARIANTS)]
        for algorithm in benchmark.elo["algorithm"].unique()
    ]


def describe_progress(manifest: BenchmarkManifest) -> str:
    """Return a phrase such as "3 of 26 datasets"."""
    return (
        f"{len(manifest.datasets)} of {format_count(len(manifest.config['datasets']), 'dataset')}"
    )


def show_ratings(benchmark: Benchmark, terminal: Terminal) -> None:
    """Print the short leaderboard of a running `benchmark`."""
    terminal.print_line(f"\nLeaderboard after {describe_progress(benchmark.manifest)}", "bold")
    header, *rows = format_ratings(benchmark)
    terminal.print_table(header, rows)


def show_leaderboard(benchmark: Benchmark, terminal: Terminal) -> None:
    """Print the whole leaderboard of a finished `benchmark`."""
    headline, tests = describe_leader(benchmark)
    terminal.print_line(f"\n{headline}", "bold")
    header, *rows = format_leaderboard(benchmark)
    terminal.print_table(header, rows, 2)
    terminal.print_line(tests)
