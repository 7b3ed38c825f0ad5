"""Convert a sweep's cells, trials and curves to MLflow runs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from math import isfinite, isnan, log, log10, nan
from statistics import median_high
from typing import Any

from msgspec import structs

from harness.analysis.cells import (
    COST_COLUMNS,
    Cell,
    compute_cell_means,
    get_metric_columns,
    list_score_columns,
)
from harness.analysis.curves import gather_curves
from harness.analysis.leaderboard import Leaderboard
from harness.analysis.selection import recommend_model
from harness.analysis.trials import gather_tuning_histories
from harness.fingerprint import compute_digest
from harness.records import (
    HYPERPARAMETER_COLUMNS,
    LEARNING_RATE,
    N_ESTIMATORS,
    SHARED_AXES,
    HyperparameterConfig,
)
from harness.report.colors import compute_rate_colors, get_algorithm_colors
from harness.report.formats import format_param_key, format_param_value, format_params
from harness.report.markdown import escape_markdown
from harness.storage.manifest import Manifest
from harness.storage.results import SPLIT_KEY, SweepResults
from harness.tracking.records import (
    COLOR_TAG,
    DESCRIPTION_TAG,
    MAX_NAME_LENGTH,
    ORDER_METRIC,
    RUN_KEY_TAG,
    RunRecord,
    Selection,
    to_filter_key,
)

_COMPLETED_STATUSES = ("ok", "stopped")

type Row = Mapping[Any, Any]


def build_runs(results: SweepResults, boards: list[Leaderboard] | None = None) -> list[RunRecord]:
    """Return the runs of `results`. A tuning sweep has cells and curves only with its `boards`."""
    if results.cells.empty:
        return []
    builder = _RunBuilder(results)
    if not results.manifest.is_tuning:
        return [*builder.build_cell_runs(), *builder.build_curve_runs()]
    runs = list(builder.build_trial_runs())
    for board in boards or []:
        runs += builder.build_tuned_runs(board)
    return runs


def build_selections(
    results: SweepResults, boards: list[Leaderboard], runs: list[RunRecord]
) -> dict[str, Selection]:
    """Return a selection for each of `runs`. Recommended cells and selected trials get a label."""
    marks: dict[str, tuple[str, float]] = {}
    for board in boards:
        if not (recommendation := recommend_model(board)):
            continue
        cell, dataset_key = recommendation.cell, to_filter_key(board.dataset)
        index: object = "auto" if cell.is_stopped else cell.n_estimators
        if results.manifest.is_tuning:
            index = "tuned"
            marks |= _mark_selected_trials(results, board, cell)
        key = compute_run_key("cell", board.dataset, cell.hyperparameters, index)
        # Cells are logged before the selection is known, in the order of their validation scores.
        orders = {run.key: run.order for run in runs if run.tags["dataset_key"] == dataset_key}
        min_order = min(orders.values())
        marks[key] = "recommended", min_order if orders.get(key) == min_order else min_order - 1
    return {run.key: Selection(run.name, *marks.get(run.key, ("", run.order))) for run in runs}


def _mark_selected_trials(
    results: SweepResults, board: Leaderboard, recommended: Cell
) -> dict[str, tuple[str, float]]:
    """Return the label and order of each selected trial by run key, in the leaderboard's order."""
    entries = {entry.algorithm: (rank, entry.cell) for rank, entry in enumerate(board.entries, 1)}
    is_shared = has_shared_trials(results.manifest)

    def is_member(row: Row, cell: Cell) -> bool:
        # A shared trial's size differs by fold, and the member's is scaled to all rows.
        return any(
            member.to_hyperparameters() == HyperparameterConfig.from_columns(row)
            and (is_shared or member.n_estimators == row[N_ESTIMATORS])
            for member in cell.members
        )

    marks: dict[str, tuple[str, float]] = {}
    for history in gather_tuning_histories(results, board.dataset):
        rank, cell = entries[history.algorithm]
        rows = history.incumbents.groupby(SPLIT_KEY).tail(1)
        if is_shared:  # a configuration's last trial has the most folds and rows
            rows = history.rows.drop_duplicates(list(HYPERPARAMETER_COLUMNS), keep="last")
        for row in rows.to_dict("records"):
            hyperparameters = HyperparameterConfig.from_columns(row)
            key = compute_run_key(
                "trial", board.dataset, hyperparameters, _get_trial_index(row, is_shared)
            )
            if is_member(row, recommended):
                marks[key] = "recommended", 0
            elif cell and is_member(row, cell):
                marks[key] = "best of algorithm", rank
            elif not is_shared:
                marks[key] = "best of fold", len(entries) + rank
    return marks


def has_shared_trials(manifest: Manifest) -> bool:
    """Return True if a trial covers several folds, and False if each fold is tuned on its own."""
    return manifest.format_version >= 3 and manifest.config.get("search", {}).get("kind") == "tune"


def _get_trial_index(row: Row, is_shared: bool) -> tuple[int, ...]:
    return tuple(int(row[name]) for name in (["trial"] if is_shared else [*SPLIT_KEY, "trial"]))


def compute_run_key(
    level: str, dataset: str, hyperparameters: HyperparameterConfig, index: object = None
) -> str:
    """Return the digest that identifies a run within its sweep. It must be stable across releases.

    Args:
        level: "cell", "trial" or "curve".
        dataset: The dataset's name.
        hyperparameters: The algorithm and its hyperparameters.
        index: A cell's n_estimators, "auto" or "tuned"; a trial's (trial,), or
            (repeat, fold, trial) if each fold is tuned on its own.
    """
    return compute_digest((level, dataset, _to_digest_input(hyperparameters), index), 16)


def compute_variant_key(hyperparameters: HyperparameterConfig) -> str:
    """Return a digest of the hyperparameters other than learning_rate, stable across releases."""
    return compute_digest(_to_digest_input(hyperparameters.without_learning_rate), 8)


def _to_digest_input(hyperparameters: HyperparameterConfig) -> dict[str, str]:
    values = json.dumps(hyperparameters.values, sort_keys=True, ensure_ascii=False)
    return {"algorithm": hyperparameters.algorithm, "as_json": values}


def format_param(value: object) -> str:
    """Return `value` as an MLflow param. A float keeps all its digits."""
    return (repr(value) if isinstance(value, float) else format_param_value(value))[:500]


class _RunBuilder:
    def __init__(self, results: SweepResults) -> None:
        self._results, self._manifest = results, results.manifest
        self._measures = [*COST_COLUMNS, *list_score_columns(results.cells)]
        self._colors = get_algorithm_colors(
            chain(self._manifest.algorithms, *self._manifest.tuned.values())
        )

    def build_cell_runs(self) -> Iterator[RunRecord]:
        for row in compute_cell_means(self._results).to_dict("records"):
            size = "auto" if row["is_stopped"] else int(row[N_ESTIMATORS])
            yield self._build_scored_run(row, HyperparameterConfig.from_columns(row), "cell", size)

    def build_trial_runs(self) -> Iterator[RunRecord]:
        """Yield a run for each trial, with the means over the folds that it covers."""
        is_shared, trials = has_shared_trials(self._manifest), defaultdict(list)
        for row in self._results.cells.to_dict("records"):
            trials[row["dataset"], row["algorithm"], _get_trial_index(row, is_shared)].append(row)
        for (dataset, algorithm, index), rows in trials.items():
            row = next((row for row in rows if row["status"] != "ok"), rows[0])
            for name in self._measures:
                values = [each[name] for each in rows if not isnan(each[name])]
                row[name] = sum(values) / len(values) if values and row["status"] == "ok" else nan
            row[N_ESTIMATORS] = median_high(each[N_ESTIMATORS] for each in rows)
            run = self._build_scored_run(
                row, HyperparameterConfig.from_columns(row), "trial", index
            )
            params = {"trial": row["trial"], "train_rows": row.get("train_rows", nan)}
            params |= {"folds": len(rows)} if is_shared else {key: row[key] for key in SPLIT_KEY}
            run.params.update(
                {k: str(int(value)) for k, value in params.items() if not isnan(value)}
            )
            run.tags.update(origin=row["origin"], stop=row["stop"] or "none")
            run.metrics["spent_s"] = [(0, row["spent_s"])]
            fold = "" if is_shared else f" fold {row['fold']}"
            name = f"#{index[-1]}{fold} {algorithm} {dataset}"
            yield structs.replace(run, name=name[:MAX_NAME_LENGTH])

    def build_tuned_runs(self, board: Leaderboard) -> Iterator[RunRecord]:
        """Yield a cell for each leaderboard row, and each algorithm's score by tuning time."""
        metric, dataset = board.metric.name, board.dataset
        histories = gather_tuning_histories(self._results, dataset)
        errors = {history.algorithm: history.rows["error"].max() for history in histories}
        ranks = {entry.algorithm: rank for rank, entry in enumerate(board.entries, 1)}
        for cell in board.cells:
            row = vars(cell) | dict(zip(get_metric_columns(metric), cell.mean, strict=True))
            error = "" if cell.status in _COMPLETED_STATUSES else errors.get(cell.algorithm, "")
            row |= {"dataset": dataset, "error": error}
            if self._manifest.tuned:
                row["rank"] = ranks[cell.algorithm]
            run = self._build_scored_run(row, cell.hyperparameters, "cell", "tuned")
            for number, member in enumerate(cell.ensemble, 1):
                values = {"weight": member.weight} | member.hyperparameters
                text = format_params(values | {N_ESTIMATORS: member.n_estimators})
                run.params[f"member_{number}"] = format_param(f"{member.algorithm} {text}")
            state = " (stopped)" if cell.status == "stopped" else ""
            yield structs.replace(run, name=f"{cell.algorithm}{state} {dataset}"[:MAX_NAME_LENGTH])
        for history in histories:
            if len(points := history.compute_scores_by_time()):
                steps = (points["spent_s"] * 1000).round().astype(int).tolist()
                curves = {f"{part}_{metric}": points[part].tolist() for part in ("valid", "test")}
                yield RunRecord(
                    name=f"{history.algorithm} by ms {dataset}"[:MAX_NAME_LENGTH],
                    params={"dataset": dataset, "algorithm": history.algorithm},
                    tags=self._build_tags(
                        dataset, HyperparameterConfig(history.algorithm), "curve"
                    ),
                    metrics=_build_curve_metrics(steps, curves),
                )

    def build_curve_runs(self) -> Iterator[RunRecord]:
        """Yield the fold means by boosting round."""
        for dataset, curves in gather_curves(self._results).items():
            for curve in curves:
                hyperparameters = curve.hyperparameters
                tags = self._build_tags(dataset, hyperparameters, "curve")
                if hyperparameters.learning_rate is not None:
                    rates = self._manifest.algorithms[hyperparameters.algorithm].axes[LEARNING_RATE]
                    colors = compute_rate_colors(sorted(rates))
                    tags[COLOR_TAG] = colors[hyperparameters.learning_rate]
                means = {
                    name: curve.compute_mean(name).tolist()
                    for name in curve.values
                    if name != "n_trees"
                }
                yield RunRecord(
                    name=self._format_name(dataset, hyperparameters),
                    params=self._build_params(dataset, hyperparameters, "curve"),
                    tags=tags,
                    metrics=_build_curve_metrics(curve.rounds.tolist(), means),
                )

    def _build_scored_run(
        self, row: Row, hyperparameters: HyperparameterConfig, level: str, index: object
    ) -> RunRecord:
        dataset, size = row["dataset"], int(row[N_ESTIMATORS])
        scores = {name: row[name] for name in self._measures if not isnan(row.get(name, nan))}
        if level == "cell" and isfinite(order := self._compute_order(row, hyperparameters)):
            scores[ORDER_METRIC] = order
        params = self._build_params(dataset, hyperparameters, level)
        params[N_ESTIMATORS] = str(size or "auto")
        # MLflow's contour and parallel coordinates charts have no logarithmic axes.
        rate = self._resolve_values(hyperparameters).get(LEARNING_RATE)
        for name, value in ((N_ESTIMATORS, size), (LEARNING_RATE, rate)):
            if value:
                params[f"log10_{name}"] = f"{log10(value):.4f}"
        tags = self._build_tags(dataset, hyperparameters, level, index) | {"status": row["status"]}
        if error := row["error"]:
            tags |= {"error": error, DESCRIPTION_TAG: escape_markdown(error)}
        return RunRecord(
            name=self._format_name(dataset, hyperparameters, f"×{size or 'auto'}"),
            status="FINISHED" if row["status"] in _COMPLETED_STATUSES else "FAILED",
            duration_s=scores.get("train_time_s", 0),
            params=params,
            tags=tags,
            metrics={name: [(0, float(value))] for name, value in scores.items()},
        )

    def _compute_order(self, row: Row, hyperparameters: HyperparameterConfig) -> float:
        """Return the validation loss with its tie-breakers in the last digits, as one sort key."""
        if "rank" in row:  # a stored leaderboard row
            return row["rank"]
        record = self._manifest.datasets[row["dataset"]]
        metric = record.chosen_metric
        loss, mse, size = metric.compute_sort_key(
            row["selection_score"], row["valid_mse"], row[N_ESTIMATORS]
        )
        algorithm_index = list(self._manifest.algorithms).index(hyperparameters.algorithm)
        tie_breaker = 1e-13 * log(size + 1) + 1e-15 * algorithm_index
        if record.classes:
            tie_breaker += 1e-6 * mse
        return loss + (abs(loss) or 1) * tie_breaker

    def _format_name(
        self, dataset: str, hyperparameters: HyperparameterConfig, size: str = ""
    ) -> str:
        """Start with what differs within a view, since the UI truncates at about 25 characters."""
        record = self._manifest.algorithms.get(hyperparameters.algorithm)  # None for an ensemble
        axes = record.axes if record else {}
        rate = hyperparameters.learning_rate
        parts = ["" if rate is None else f"lr {rate:g}", size]
        parts += [
            f"{axis}={format_param_value(value)}"
            for axis, value in hyperparameters.without_learning_rate.values.items()
            if len(axes.get(axis, ())) > 1
        ]
        return " ".join(filter(None, [*parts, hyperparameters.algorithm, dataset]))[
            :MAX_NAME_LENGTH
        ]

    def _resolve_values(self, hyperparameters: HyperparameterConfig) -> dict[str, Any]:
        """Add the library's defaults for the searched parameters that a trial did not set."""
        record = self._manifest.algorithms.get(hyperparameters.algorithm)  # None for an ensemble
        space = record.space if record else {}
        defaults = {
            name: bounds["default"]
            for name, bounds in space.items()
            if isinstance(bounds, dict) and bounds.get("default") is not None
        }
        return defaults | hyperparameters.values

    def _build_params(
        self, dataset: str, hyperparameters: HyperparameterConfig, level: str
    ) -> dict[str, str]:
        """Return the hyperparameters. A cell also gets all else that determines its scores."""
        values = self._resolve_values(hyperparameters)
        if level == "cell" and (dataset, hyperparameters) in self._estimator_params:
            config, record = self._manifest.config, self._manifest.datasets[dataset]
            cv = {f"cv_{key}": value for key, value in config["cv"].items() if value is not None}
            values = {
                "seed": config["seed"],
                "data": record.fingerprint,
                "cv": compute_digest(cv, 6),
                "folds": len(record.splits),
                **values,
                **self._estimator_params[dataset, hyperparameters],
                **hyperparameters.values,
            }
        # An axis that is not applied has no param: a text value would make its chart axis textual.
        params = {
            format_param_key(name): format_param(value)
            for name, value in values.items()
            if not (name in SHARED_AXES and value is None)
        }
        return params | {"dataset": dataset, "algorithm": hyperparameters.algorithm}

    def _build_tags(
        self, dataset: str, hyperparameters: HyperparameterConfig, level: str, index: object = None
    ) -> dict[str, str]:
        return {
            "sweep_id": self._manifest.sweep_id,
            "level": level,
            "dataset_key": to_filter_key(dataset),
            "algorithm_key": to_filter_key(hyperparameters.algorithm),
            "variant_key": compute_variant_key(hyperparameters),
            COLOR_TAG: self._colors[hyperparameters.algorithm],
            RUN_KEY_TAG: compute_run_key(level, dataset, hyperparameters, index),
        }

    @cached_property
    def _estimator_params(self) -> dict[tuple[str, HyperparameterConfig], dict[str, Any]]:
        return {
            (record.dataset, record.to_hyperparameters()): record.params
            for record in self._manifest.recipes
        }


def _build_curve_metrics(
    steps: list[int], curves: Mapping[str, list[float]]
) -> dict[str, list[tuple[int, float]]]:
    """Pair each curve's values with `steps`, leaving out NaN values and empty curves."""
    metrics = {}
    for name, values in curves.items():
        if points := [point for point in zip(steps, values, strict=True) if not isnan(point[1])]:
            metrics[f"curve/{name}"] = points
    return metrics
