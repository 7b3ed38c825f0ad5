"""Summarize a tuning sweep's trials: one cell per algorithm, progress and importances."""

from dataclasses import dataclass
from math import nan
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from harness.analysis.cells import COST_COLUMNS, Cell, Scores, get_metric_columns, get_row_counts
from harness.analysis.statistics import ALPHA, compute_fold_mean
from harness.records import LEARNING_RATE, N_ESTIMATORS, HyperparameterConfig
from harness.storage.manifest import AlgorithmRecord, Manifest, TunedModel
from harness.storage.results import SPLIT_KEY, SweepResults

MIN_IMPORTANCE_CONFIGS = 20
_UNSAMPLED_ORIGINS = ("defaults", "lower rate")
_TIME_POINT_COUNT = 40
_PERMUTATION_COUNT = 999
_TREND_DEGREE = 2
_EFFECT_DEGREE = 3


@dataclass(frozen=True, eq=False)
class TuningHistory:
    """The trials of one algorithm on one dataset.

    Attributes:
        rows: The trials' rows of cells.csv.
        metric: The name of the dataset's metric.
        valid_row_counts: The result of `get_row_counts` for the validation rows.
    """

    algorithm: str
    rows: pd.DataFrame
    record: AlgorithmRecord
    metric: str
    split_count: int
    valid_row_counts: np.ndarray | None = None

    @property
    def incumbents(self) -> pd.DataFrame:
        """The trials that were their split's best when they finished."""
        return self.rows[self.rows["leads"] == 1]

    def to_cell(self) -> Cell:
        """Return a cell with each split's best scores, and the medoid of their configurations.

        Format 2 has no `Manifest.tuned`, and recommended this cell.
        """
        best = self.incumbents.groupby(SPLIT_KEY).tail(1)
        if len(best) < self.split_count:
            return Cell(
                hyperparameters=HyperparameterConfig(self.algorithm),
                n_estimators=0,
                is_stopped=False,
                status="failed" if (self.rows["status"] == "failed").any() else "timeout",
                mean=Scores(nan, nan, nan, nan),
                selection_score=nan,
                folds=np.full((self.split_count, len(Scores._fields)), nan),
                ensemble=(),
                **dict.fromkeys(COST_COLUMNS, nan),
            )
        row = _find_medoid(best.to_dict("records"), self.record.space)
        folds = best[get_metric_columns(self.metric)].to_numpy()
        return Cell(
            hyperparameters=HyperparameterConfig.from_columns(row),
            n_estimators=int(row[N_ESTIMATORS]),
            is_stopped=False,
            status="ok",
            mean=Scores(*map(compute_fold_mean, folds.T)),
            selection_score=compute_fold_mean(folds[:, 0], self.valid_row_counts),
            folds=folds,
            **{name: row[name] for name in COST_COLUMNS},
        )

    def get_default_scores(self) -> np.ndarray:
        """Return each split's test score with the library's defaults; empty if a split has none."""
        rows = self.rows[self.rows["origin"] == "defaults"]
        if "train_rows" in rows:  # exclude trials on a subsample
            max_rows = self.rows.groupby(SPLIT_KEY)["train_rows"].transform("max")
            rows = rows[~(rows["train_rows"] < max_rows[rows.index])]
        scores = rows.groupby(SPLIT_KEY)[f"test_{self.metric}"].last().to_numpy()
        return scores if len(scores) == self.split_count else np.array([])

    def compute_scores_by_time(self) -> pd.DataFrame:
        """Return the mean `valid` and `test` scores of the best trials within each `spent_s`."""
        splits = [rows for _, rows in self.incumbents.groupby(SPLIT_KEY)]
        if len(splits) < self.split_count:
            return pd.DataFrame()
        splits = [rows.sort_values("spent_s", kind="stable") for rows in splits]
        start_s = max(rows["spent_s"].iloc[0] for rows in splits)
        times = np.unique(np.geomspace(start_s, self.rows["spent_s"].max(), _TIME_POINT_COUNT))
        columns = [f"valid_{self.metric}", f"test_{self.metric}"]
        scores = [
            rows[columns].to_numpy()[rows["spent_s"].searchsorted(times, "right") - 1]
            for rows in splits
        ]
        means = pd.DataFrame(np.mean(scores, axis=0), columns=["valid", "test"])
        return means.assign(spent_s=times)

    def compute_importances(self, higher_is_better: bool) -> dict[str, float]:
        """Return `compute_hyperparameter_importances` of the trials' validation ranks.

        The result is empty with fewer than `MIN_IMPORTANCE_CONFIGS` distinct configurations.
        A scheduled learning rate is excluded, since it is not sampled.
        """
        column = f"valid_{self.metric}"
        trials = self.rows[~self.rows["origin"].isin(_UNSAMPLED_ORIGINS)].dropna(subset=column)
        names = [name for name, spec in self.record.space.items() if not _is_scheduled(name, spec)]
        if trials.empty or not names:
            return {}
        # Scores are comparable within one split and training size. A small group holds only the
        # promoted configurations, whose ranks among themselves would mislead.
        group_key = [name for name in (*SPLIT_KEY, "train_rows") if name in trials]
        sizes = trials.groupby(group_key, dropna=False)[column].transform("size")
        trials = trials[sizes >= sizes.max() / 2]
        configs = [HyperparameterConfig.from_columns(row) for row in trials.to_dict("records")]
        values = pd.DataFrame([config.values for config in configs], columns=names, dtype=object)
        for name in names:
            is_range = isinstance(self.record.space[name], dict)
            values[name] = values[name].astype(float) if is_range else values[name].map(repr)
        scores = trials.groupby(group_key, dropna=False)[column]
        ranks = scores.rank(pct=True, ascending=not higher_is_better)
        # Repeats of a configuration are not independent observations, so they are merged.
        config_ids = values.groupby(names, dropna=False, sort=False).ngroup().to_numpy()
        by_config = trials[["trial"]].assign(rank=ranks).groupby(config_ids).mean()
        if len(by_config) < MIN_IMPORTANCE_CONFIGS:
            return {}
        return compute_hyperparameter_importances(
            values.groupby(config_ids).first(),
            by_config["rank"].to_numpy(),
            by_config["trial"].to_numpy(),
        )


def gather_tuning_histories(results: SweepResults, dataset: str) -> list[TuningHistory]:
    """Return the history of each algorithm that a tuning sweep ran on `dataset`."""
    manifest, rows = results.manifest, results.cells[results.cells["dataset"] == dataset]
    record = manifest.datasets[dataset]
    return [
        TuningHistory(
            str(algorithm),
            algorithm_rows,
            manifest.algorithms[str(algorithm)],
            record.metric,
            len(record.splits),
            get_row_counts(manifest, dataset, "valid"),
        )
        for algorithm, algorithm_rows in rows.groupby("algorithm", sort=False)
    ]


def gather_tuned_cells(results: SweepResults, dataset: str) -> list[Cell]:
    """Return a tuning sweep's cell for each algorithm on `dataset`, followed by its ensembles."""
    manifest, tuned = results.manifest, results.manifest.tuned.get(dataset, {})
    cells = {
        history.algorithm: history.to_cell()
        for history in gather_tuning_histories(results, dataset)
        if history.algorithm not in tuned
    }
    cells |= {
        name: _build_tuned_cell(manifest, dataset, name, model) for name, model in tuned.items()
    }
    return [cells[name] for name in dict.fromkeys([*manifest.algorithms, *cells]) if name in cells]


def _build_tuned_cell(manifest: Manifest, dataset: str, name: str, model: TunedModel) -> Cell:
    record, members = manifest.datasets[dataset], model.members
    missing = [nan] * len(record.splits)
    columns = [
        model.fold_scores.get(column, missing) for column in get_metric_columns(record.metric)
    ]
    folds = np.array(columns, dtype=float).T
    is_ensemble = name not in manifest.algorithms
    tree_count = sum(member.n_estimators for member in members)
    status = "stopped" if model.stop_reason else "ok"
    costs = np.array([model.train_time_s, model.predict_us_per_row, model.model_bytes], dtype=float)
    return Cell(
        HyperparameterConfig(name)
        if is_ensemble or not members
        else members[0].to_hyperparameters(),
        tree_count,
        False,
        status if members else "failed",
        Scores(*map(compute_fold_mean, folds.T)),
        compute_fold_mean(folds[:, 0], get_row_counts(manifest, dataset, "valid")),
        folds,
        n_trees=tree_count,
        train_time_s=costs[0],
        predict_us_per_row=costs[1],
        model_bytes=costs[2],
        ensemble=members if is_ensemble else (),
    )


def compute_hyperparameter_importances(
    values: pd.DataFrame, losses: np.ndarray, trial_numbers: np.ndarray
) -> dict[str, float]:
    """Return the hyperparameters that explain `losses` better than they explain shuffled losses.

    This is forward selection in an additive model, with a permutation test of the largest gain at
    each step. An adaptive sampler concentrates every hyperparameter while the losses improve, so
    each test is conditional on the trend over `trial_numbers` and on the earlier selections.

    Args:
        values: One row per configuration. Float columns are ranges; the others are categorical.
        losses: One loss per configuration.
        trial_numbers: The order in which the configurations were tried.

    Returns:
        The share of the detrended losses' variance that each significant hyperparameter adds,
        largest first.
    """
    rng = np.random.default_rng(0)
    candidates = {str(name): _build_basis(values[name], _EFFECT_DEGREE) for name in values}
    design = _orthonormalize(_build_basis(pd.Series(trial_numbers, dtype=float), _TREND_DEGREE))
    residuals = _remove_projection(losses, design)
    total = residuals @ residuals
    importances: dict[str, float] = {}
    while candidates and residuals @ residuals > 1e-12 * (losses @ losses):
        # Column 0 holds the observed residuals, and the other columns their permutations.
        samples = rng.permuted(np.tile(residuals[:, None], _PERMUTATION_COUNT + 1), axis=0)
        samples[:, 0] = residuals
        samples = _remove_projection(samples, design)
        samples /= np.linalg.norm(samples, axis=0).clip(min=1e-300)
        bases = [_orthonormalize(_remove_projection(b, design)) for b in candidates.values()]
        gains = np.array([((basis.T @ samples) ** 2).sum(axis=0) for basis in bases])
        # Standardize, since the candidates differ in their degrees of freedom.
        null_mean, null_std = gains[:, 1:].mean(axis=1), gains[:, 1:].std(axis=1)
        z_scores = (gains - null_mean[:, None]) / null_std.clip(min=1e-9)[:, None]
        best = int(z_scores[:, 0].argmax())
        if np.mean(z_scores.max(axis=0) >= z_scores[best, 0] - 1e-6) >= ALPHA:
            break
        name = list(candidates)[best]
        importances[name] = float(gains[best, 0] * (residuals @ residuals) / total)
        del candidates[name]
        design = np.hstack([design, bases[best]])
        residuals = _remove_projection(losses, design)
    return dict(sorted(importances.items(), key=lambda item: -item[1]))


def _build_basis(values: pd.Series, degree: int) -> np.ndarray:
    """Return polynomials up to `degree` in the ranks of float `values`, else one-hot columns."""
    if values.dtype.kind != "f":
        return pd.get_dummies(values).to_numpy(float)
    ranks = values.rank(pct=True, na_option="top").to_numpy()
    return np.polynomial.legendre.legvander(2 * ranks - 1, degree)


def _orthonormalize(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of `columns`; an absolute tolerance drops rounding residue."""
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values > 1e-8]


def _remove_projection(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def _is_scheduled(name: str, spec: Any) -> bool:
    return name == LEARNING_RATE and isinstance(spec, dict) and spec.get("role") == "rate"


def _find_medoid(rows: list[dict[Any, Any]], space: dict[str, Any]) -> dict[Any, Any]:
    """Return the trial whose configuration is closest to the others in `space`.

    Validation scores cannot rank the trials, which were scored on different splits.
    """
    from harness.search.space import ParameterRange  # a grid's analysis must not load search/

    ranges = {
        name: msgspec.convert(spec, ParameterRange)
        for name, spec in space.items()
        if isinstance(spec, dict)
    }
    choices = [name for name, spec in space.items() if isinstance(spec, list)]

    def compute_distance(a: dict[str, Any], b: dict[str, Any]) -> float:
        range_distance = sum(
            abs(bounds.normalize(a[name]) - bounds.normalize(b[name]))
            if name in a and name in b
            else (name in a) != (name in b)
            for name, bounds in ranges.items()
        )
        return range_distance + sum(a.get(name) != b.get(name) for name in choices)

    configs = [HyperparameterConfig.from_columns(row).values for row in rows]
    return rows[int(np.argmin([sum(compute_distance(a, b) for b in configs) for a in configs]))]
