"""Time the from-scratch estimators against the libraries, and print Markdown tables."""

import argparse
import fnmatch
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import joblib
import pandas as pd

import algorithms
from benchmarks.estimators import cases, measure
from benchmarks.estimators.cases import Case
from benchmarks.estimators.models import ADABOOSTERS, EQUAL_LOSS_PEERS, GRADIENT_BOOSTERS, OURS
from benchmarks.estimators.printing import Row, print_table

_PREDICTION_MODELS = [OURS, "LightGBM", "XGBoost", "HistGB"]


def _format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1}f}"


def _compute_speedup(seconds: pd.Series) -> float:
    return seconds.drop(OURS).min() / seconds[OURS]


def _format_timings(seconds: pd.Series) -> Row:
    cells = {f"{name} (ms)": _format_milliseconds(value) for name, value in seconds.items()}
    return cells | {"fastest peer ÷ ours": f"{_compute_speedup(seconds):.2f}"}


def _format_training_row(case: Case, result: pd.DataFrame) -> Row:
    return {
        "case": case.name,
        "training rows": result.at[OURS, "table"],
        "trees": case.describe_trees(),
        "rounds": str(case.rounds),
        "threads": str(case.thread_count),
    } | _format_timings(result["fit_s"])


def _format_loss_row(case: Case, result: pd.DataFrame) -> Row:
    losses = result["losses"]
    reference = pd.Series(losses["LightGBM"])
    excess = (losses[OURS] - reference) / reference.mean()
    standard_error = f" ± {excess.sem():.1%}" if case.split_count > 1 else ""
    row = {"case": case.name} | {name: f"{values[0]:.4g}" for name, values in losses.items()}
    row["splits"] = str(case.split_count)
    row["ours against LightGBM"] = f"{excess.mean():+.1%}{standard_error}"
    return row


def _format_prediction_row(case: Case, result: pd.DataFrame) -> Row:
    row = {"case": case.name} | _format_timings(result["predict_s"][_PREDICTION_MODELS])
    microseconds = (f"{seconds * 1e6:,.0f}" for seconds in result["row_s"].dropna())
    return row | {"one row (µs): ours / LightGBM": " / ".join(microseconds)}


def _format_adaboost_row(case: Case, result: pd.DataFrame) -> Row:
    """Format one case. Ratios compare the time per round, since either side may stop early."""
    losses = result["error" if "error" in result else "loss"]
    ratios = result["round_s"].iloc[-1] / result["round_s"].iloc[:-1]
    return {
        "case": case.name,
        "training rows": result.at[OURS, "table"],
        "rounds": " / ".join(f"{rounds:.0f}" for rounds in result["rounds"]),
        "time (ms)": " / ".join(map(_format_milliseconds, result["fit_s"])),
        "scikit-learn ÷ ours, per round": " / ".join(f"{ratio:.0f}" for ratio in ratios),
        "test error or MSE": " / ".join(f"{loss:.4g}" for loss in losses),
    }


def _measure_memory_row(case: Case) -> Row:
    peaks = {name: measure.measure_peak_megabytes(case, name) for name in (OURS, "LightGBM")}
    return {"case": case.name} | {f"{name} (MB)": f"{peak:.0f}" for name, peak in peaks.items()}


def _run_cases(
    selected: list[Case], compare: Callable[[Case], pd.DataFrame]
) -> Iterator[tuple[Case, pd.DataFrame]]:
    for case in selected:
        print(f"Running {case.name}", file=sys.stderr)
        try:
            yield case, compare(case)
        except FileNotFoundError:
            print(f"Skipped {case.name}: its file is not in the --data directory.", file=sys.stderr)


def _report_gradient_boosting(selected: list[Case], directory: Path | None) -> None:
    def compare_libraries(case: Case) -> pd.DataFrame:
        return measure.compare_models(case, GRADIENT_BOOSTERS, directory, times_prediction=True)

    results = list(_run_cases(selected, compare_libraries))
    if not results:
        return
    print_table("Gradient boosting: training", (_format_training_row(*each) for each in results))
    speedups = [_compute_speedup(result["fit_s"]) for _, result in results]
    mean_speedup = statistics.geometric_mean(speedups)
    print(f"\nMinimum ratio {min(speedups):.2f}; geometric mean {mean_speedup:.2f}.")
    print_table(
        "Gradient boosting: test MSE or log loss on the first split, and over all splits",
        (_format_loss_row(*each) for each in results),
    )
    print_table(
        "Gradient boosting: prediction", (_format_prediction_row(*each) for each in results)
    )


def _report_equal_loss(selected: list[Case], directory: Path | None, cache: Path | None) -> None:
    memory = joblib.Memory(cache, verbose=0)
    fit_peer = memory.cache(measure.fit_peer_to_convergence)
    record_curve = memory.cache(measure.record_learning_curve)

    def compare_libraries(case: Case) -> pd.DataFrame:
        seconds, curve = record_curve(case, directory, {})
        results = {OURS: (seconds, curve.iloc[-1])}
        if case.source.split_table(0, directory)[0].class_count > 2:
            seconds, curve = record_curve(case, directory, {"multi_strategy": "multi_output_tree"})
            results["ours, multi-output"] = (seconds, curve.iloc[-1])
        results |= {peer: fit_peer(case, directory, peer) for peer in EQUAL_LOSS_PEERS}
        frame = pd.DataFrame.from_dict(results, orient="index", columns=["fit_s", "loss"])
        return frame.assign(reached_s=[curve.index[curve <= loss].min() for loss in frame["loss"]])

    rows = (
        {
            "case": case.name,
            "model": name,
            "test loss": f"{loss:.4g}",
            "time (s)": f"{fit_s:.2f}",
            "ours reaches that loss in (s)": "never" if pd.isna(reached_s) else f"{reached_s:.2f}",
        }
        for case, result in _run_cases(selected, compare_libraries)
        for name, fit_s, loss, reached_s in result.itertuples()
    )
    print_table("Time to equal test loss; ours is multi-output for more than two classes", rows)


def _report_thread_scaling(selected: list[Case]) -> None:
    rows = (
        {"case": case.name, "threads": str(thread_count)}
        | _format_timings(measure.measure_thread_scaling(case, thread_count))
        for case in selected
        for thread_count in (1, 2, 4, 8, 16)
        if thread_count <= joblib.cpu_count()
    )
    print_table("Thread scaling", rows)


def _report_adaboost(selected: list[Case], directory: Path | None) -> None:
    def compare_libraries(case: Case) -> pd.DataFrame:
        return measure.compare_models(case, ADABOOSTERS, directory, times_prediction=False)

    rows = [_format_adaboost_row(*each) for each in _run_cases(selected, compare_libraries)]
    print_table(f"AdaBoost: {' / '.join(ADABOOSTERS)}", rows)


def _report_startup() -> None:
    rows = [
        {"call": name, "empty cache (s)": f"{cold_s:.1f}", "full cache (s)": f"{warm_s:.2f}"}
        for name, cold_s, warm_s in measure.measure_startup_seconds()
    ]
    print_table("Compilation, in a new process", rows)


def main() -> None:
    """Run the cases that the command line selects."""
    all_cases = cases.GRADIENT_BOOSTING + cases.EQUAL_LOSS + cases.THREADS
    all_cases += cases.ADABOOST + cases.MEMORY
    names = [case.name for case in all_cases] + ["compile"]
    parser = argparse.ArgumentParser(
        "python -m benchmarks.estimators", description=__doc__, epilog=f"Cases: {', '.join(names)}"
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases to run, such as 'large*'")
    parser.add_argument("--data", type=Path, help="directory with the real tables' files")
    parser.add_argument("--cache", type=Path, help="directory that keeps the equal_loss fits")
    arguments = parser.parse_args()
    requested = set()
    for pattern in arguments.patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            parser.error(f"no case matches {pattern!r}")
        requested.update(matches)

    def select_cases(group: list[Case]) -> list[Case]:
        return [case for case in group if case.name in requested]

    warnings.filterwarnings("ignore", "X does not have valid feature names")
    algorithms.warm_up()
    _report_gradient_boosting(select_cases(cases.GRADIENT_BOOSTING), arguments.data)
    _report_equal_loss(select_cases(cases.EQUAL_LOSS), arguments.data, arguments.cache)
    _report_thread_scaling(select_cases(cases.THREADS))
    _report_adaboost(select_cases(cases.ADABOOST), arguments.data)
    print_table("Peak memory that fit adds", map(_measure_memory_row, select_cases(cases.MEMORY)))
    if "compile" in requested:
        _report_startup()


if __name__ == "__main__":
    main()
