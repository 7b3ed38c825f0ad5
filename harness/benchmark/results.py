"""A benchmark's directory: the errors of every method, from which everything else is derived."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct

from harness.benchmark import MANIFEST_NAME
from harness.benchmark.statistics import METHOD_KEY, MethodComparison
from harness.errors import InputError
from harness.records import Machine
from harness.storage.files import write_atomically
from harness.storage.results import SPLIT_KEY, SweepResults
from harness.storage.spreadsheet import read_csv, to_csv
from harness.training.metrics import Metric

FORMAT_VERSION = 1
VARIANTS = ("default", "tuned", "ensembled")
ERROR_COLUMNS = ["dataset", *SPLIT_KEY, *METHOD_KEY, "error", "train_time_s"]


class DatasetSummary(Struct, frozen=True, kw_only=True):
    """What a benchmark keeps of one dataset, besides its errors.

    Attributes:
        directory: Its own results directory, relative to the benchmark's.
        row_count: The number of rows.
        feature_count: The number of features.
        category_count: How many of those are categorical.
        class_count: The number of classes; 0 for regression.
        error_label: The name of its error, such as "1 − ROC AUC".
        predict_us_per_row: By algorithm and variant; None if it was not measured.
        trial_counts: By algorithm, the mean number of trials on a split.
        failures: By algorithm, the message of its first failed trial.
        warnings: The findings of the data checks that may inflate the scores.
    """

    directory: str
    row_count: int
    feature_count: int
    category_count: int
    class_count: int
    error_label: str
    predict_us_per_row: dict[str, dict[str, float | None]]
    trial_counts: dict[str, float]
    failures: dict[str, str] = {}
    warnings: tuple[str, ...] = ()


class BenchmarkManifest(Struct, frozen=True, kw_only=True):
    """The content of benchmark.json. The first seven fields are as in a sweep's `Manifest`.

    Attributes:
        datasets: The finished datasets.
        error_rows: The number of rows in errors.csv, which reveals a truncated file.
    """

    format_version: int = FORMAT_VERSION
    name: str
    sweep_id: str
    arguments: tuple[str, ...]
    config: dict[str, Any]
    versions: dict[str, str] = {}
    hardware: dict[str, Machine] = {}
    datasets: dict[str, DatasetSummary] = {}
    error_rows: int = 0

    @property
    def progress(self) -> float:
        """The fraction of the requested datasets that are finished."""
        return len(self.datasets) / len(self.config["datasets"])


@dataclass(frozen=True, repr=False)
class Benchmark:
    """A benchmark's results. As the value of a notebook cell, it displays its leaderboard.

    Attributes:
        folder: Its directory.
        manifest: The content of benchmark.json.
        errors: The content of errors.csv. `error` is NaN where a method failed or timed out.
    """

    folder: Path
    manifest: BenchmarkManifest
    errors: pd.DataFrame

    @property
    def report(self) -> Path:
        """The path of report.html."""
        return self.folder / "report.html"

    @cached_property
    def comparison(self) -> MethodComparison:
        return MethodComparison(self.errors)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """The columns of `elo` and `costs` together, best first."""
        return self.comparison.build_ratings().reset_index().merge(self.costs)

    @cached_property
    def elo(self) -> pd.DataFrame:
        """The content of elo.csv, best first."""
        return self.leaderboard.drop(columns=["predict_us_per_row", "failed_splits"])

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The content of pairs.csv."""
        return self.comparison.build_pairs()

    @cached_property
    def costs(self) -> pd.DataFrame:
        """The content of costs.csv: the median times over the datasets, and the failed splits."""
        datasets, errors = self.manifest.datasets, self.errors
        times = errors.groupby(["dataset", *METHOD_KEY], sort=False)[["train_time_s"]].mean()
        times["predict_us_per_row"] = np.array(
            [datasets[name].predict_us_per_row[a][variant] for name, a, variant in times.index],
            float,
        )
        costs = times.groupby(METHOD_KEY, sort=False).median()
        costs["failed_splits"] = (
            errors.set_index(METHOD_KEY)["error"].isna().groupby(METHOD_KEY).sum()
        )
        return costs.reset_index()

    def __repr__(self) -> str:
        return f"Benchmark in {self.folder}\n{self.elo.to_string(index=False)}"


def add_dataset(benchmark: Benchmark, results: SweepResults) -> Benchmark:
    """Return `benchmark` with the errors in `results`, a sweep on one more dataset."""
    ((name, record),) = results.manifest.datasets.items()
    metric, cells = record.chosen_metric, results.cells
    tables, predict_times = [], {}
    for algorithm in results.manifest.algorithms:
        table, predict_times[algorithm] = _extract_errors(results, name, algorithm)
        tables.append(table)
    failed = cells[cells["status"] != "ok"].drop_duplicates("algorithm")
    summary = DatasetSummary(
        directory=results.directory.relative_to(benchmark.folder).as_posix(),
        row_count=record.n_rows,
        feature_count=len(record.features),
        category_count=len(record.categories),
        class_count=len(record.classes),
        error_label=_format_error_label(metric),
        predict_us_per_row=predict_times,
        trial_counts=(cells.groupby("algorithm").size() / len(record.splits)).to_dict(),
        failures=dict(zip(failed["algorithm"], failed["error"], strict=True)),
        warnings=record.warnings,
    )
    if len(benchmark.errors):
        tables.insert(0, benchmark.errors)
    errors, manifest = pd.concat(tables, ignore_index=True), benchmark.manifest
    manifest = msgspec.structs.replace(
        manifest,
        versions=manifest.versions | results.manifest.versions,
        hardware=manifest.hardware | results.manifest.hardware,
        datasets=manifest.datasets | {name: summary},
        error_rows=len(errors),
    )
    return Benchmark(benchmark.folder, manifest, errors)


def write_benchmark(benchmark: Benchmark) -> None:
    """Write errors.csv, elo.csv and then benchmark.json, and remove the outdated report."""
    manifest = msgspec.json.format(msgspec.json.encode(benchmark.manifest)) + b"\n"
    files = {
        "errors.csv": to_csv(benchmark.errors),
        "elo.csv": to_csv(benchmark.elo),
        MANIFEST_NAME: manifest,
    }
    benchmark.report.unlink(missing_ok=True)
    for name, content in files.items():
        write_atomically(benchmark.folder / name, content)


def read_benchmark(directory: Path) -> Benchmark:
    """Read the benchmark in `directory`. Its datasets' own directories are not needed.

    Raises:
        InputError: If a file is absent, corrupt, or of a later format.
    """
    try:
        values = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes())
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{directory} has benchmark format {version}. Upgrade boosting-harness."
            )
        manifest = msgspec.convert(values, BenchmarkManifest)
        errors = read_csv(directory / "errors.csv", ["dataset", *METHOD_KEY])[ERROR_COLUMNS]
        if len(errors) != manifest.error_rows:
            raise ValueError(f"errors.csv has {len(errors):,} rows of {manifest.error_rows:,}")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The benchmark in {directory} cannot be read ({error}). Run it again to restore it."
        ) from error
    return Benchmark(directory, manifest, errors)


def _extract_errors(
    results: SweepResults, dataset: str, algorithm: str
) -> tuple[pd.DataFrame, dict[str, float | None]]:
    """Return the rows of errors.csv for `algorithm`, and its prediction time by variant."""
    record = results.manifest.datasets[dataset]
    column = f"test_{record.metric}"
    keys = pd.DataFrame([(split.repeat, split.fold) for split in record.splits], columns=SPLIT_KEY)
    trials = results.cells[results.cells["algorithm"] == algorithm]
    is_default = (trials["origin"] == "defaults") & (trials["status"] == "ok")
    defaults = keys.merge(trials[is_default], how="left")
    # A tuned model costs its whole search, and the ensemble reuses the same trials.
    spent = trials.groupby(SPLIT_KEY)["spent_s"].max()
    search_times = keys.join(spent.rename("train_time_s"), on=SPLIT_KEY)
    scores: dict[str, Any] = {"default": defaults[column]}
    predict_times = {"default": defaults["predict_us_per_row"].median()}
    tuned = results.manifest.tuned.get(dataset, {})
    for variant, name in ("tuned", algorithm), ("ensembled", f"{algorithm} ensembled"):
        model = tuned.get(name)
        scores[variant] = model.fold_scores.get(column) if model else None
        predict_times[variant] = model.predict_us_per_row if model else None
    tables = [
        keys.assign(
            dataset=dataset,
            algorithm=algorithm,
            variant=variant,
            error=_convert_to_errors(scores[variant], record.chosen_metric),
            train_time_s=(defaults if variant == "default" else search_times)["train_time_s"],
        )
        for variant in VARIANTS
    ]
    measured = {k: float(v) if pd.notna(v) else None for k, v in predict_times.items()}
    return pd.concat(tables)[ERROR_COLUMNS], measured


def _convert_to_errors(scores: Any, metric: Metric) -> np.ndarray:
    """Return errors, rounded so that the same model ties with itself. None becomes NaN."""
    errors = np.array(scores, float)
    if metric.higher_is_better:
        errors = (metric.high if isfinite(metric.high) else 0) - errors
    rounded = np.vectorize(lambda error: float(f"{error:.10g}"))(errors)
    return np.where(np.isfinite(rounded), rounded, np.nan)


def _format_error_label(metric: Metric) -> str:
    if not metric.higher_is_better:
        return metric.label
    return f"{metric.high:g} − {metric.label}" if isfinite(metric.high) else f"−{metric.label}"
