"""Measure the regret of model selection rules: `python -m benchmarks.picking DATA_DIRECTORY`.

A sweep runs on a few hundred rows of a large table. Every cell is also refitted on those rows and
scored on thousands of others, which gives each rule's excess loss over the best cell.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from harness.analysis.cells import Cell
from harness.analysis.leaderboard import Leaderboard, build_leaderboards
from harness.analysis.selection import recommend_model
from harness.config.composition import compose_config
from harness.config.schema import DataSpec, SplitSpec
from harness.config.validation import build_sweep_config
from harness.data.splitting.splits import SplitConstraints, make_splits
from harness.records import Split
from harness.search.collector import ResultCollector
from harness.search.plan import SweepPlan
from harness.search.problem import Problem
from harness.training.metrics import METRICS
from harness.training.trainer import Fold, run_task

TABLES: dict[str, dict[str, Any]] = {
    "california": {"path": "california_housing.csv.gz", "target": "median_house_value"},
    "adult": {"path": "adult.data.gz", "target": 14},
    "wine_quality": {"path": "winequality-white.csv", "target": "quality"},
    "bike_sharing": {
        "path": "bike_sharing_hour.csv.gz",
        "target": "cnt",
        "drop": ["casual", "registered"],
    },
    "bank": {"path": "bank-full.csv.gz", "target": "y"},
}
ROW_COUNTS, SEEDS, HELD_OUT_ROW_COUNT = (300, 1000), range(2), 3500
GRID = ("algorithms=[scratch_gbm,scratch_adaboost,lightgbm]", "n_estimators=[10,20,50,100,200]")


def _select_recommended(board: Leaderboard) -> Cell | None:
    recommendation = recommend_model(board)
    return recommendation.cell if recommendation else None


def _create_rule(field: str) -> Callable[[Leaderboard], Cell | None]:
    """Return the rule that selects among all cells by the mean of the `Scores` field."""

    def select_cell(board: Leaderboard) -> Cell:
        metric = METRICS[board.record.task]["mse"] if field == "valid_mse" else board.metric
        return min(
            board.cells,
            key=lambda cell: metric.compute_sort_key(
                getattr(cell.mean, field), cell.mean.valid_mse, cell.n_estimators
            ),
        )

    return select_cell


RULES: dict[str, Callable[[Leaderboard], Cell | None]] = {
    "recommended: the leaderboard's first row": _select_recommended,
    "best mean validation score": _create_rule("valid"),
    "best mean test score": _create_rule("test"),
    "best mean validation MSE or Brier score": _create_rule("valid_mse"),
}


def fit_leaderboard(plan: SweepPlan, problem: Problem, splits: tuple[Split, ...]) -> Leaderboard:
    """Run the grid of `plan` on `splits` in this process, and return its leaderboard."""
    dataset, data = replace(problem.dataset, splits=splits), replace(problem.data, splits=splits)
    problem = replace(problem, dataset=dataset, data=data)
    collector = ResultCollector(plan, "", ())
    collector.add_dataset(problem)
    for search in plan.create_searches(problem):
        while task := search.ask():
            capabilities = task.adapter.capabilities.inputs
            fold = Fold.from_split(problem.data, splits[task.split], capabilities)
            collector.add_trials(problem, search.tell(task, run_task(task, fold)))
    return build_leaderboards(collector.build_scores())[0]


def compute_regrets(table: str, directory: Path) -> Iterator[dict[str, float]]:
    """Yield each rule's relative excess loss, for each sample size and seed of `table`."""
    spec = TABLES[table] | {"path": str(directory / TABLES[table]["path"])}
    config = build_sweep_config(compose_config([*GRID, "cv.independent=true"]))
    plan = SweepPlan(
        msgspec.structs.replace(config, datasets={table: msgspec.convert(spec, DataSpec)})
    )
    problem = next(plan.iter_problems())
    assert isinstance(problem, Problem)
    for row_count, seed in product(ROW_COUNTS, SEEDS):
        rows = np.random.default_rng([row_count, seed]).permutation(len(problem.dataset.y))
        sampled, held_out = rows[:row_count], rows[row_count : row_count + HELD_OUT_ROW_COUNT]
        folds = make_splits(SplitConstraints(np.arange(row_count)), SplitSpec(), seed)
        splits = (
            Split(0, s.fold, sampled[s.train], sampled[s.valid], sampled[s.test]) for s in folds
        )
        board = fit_leaderboard(plan, problem, tuple(splits))
        refits = fit_leaderboard(plan, problem, (Split(0, 0, sampled, sampled[:0], held_out),))
        perfect = float(board.metric.higher_is_better)
        loss = {
            (c.hyperparameters, c.n_estimators): abs(perfect - c.mean.test) for c in refits.cells
        }
        cells = {name: rule(board) for name, rule in RULES.items()}
        yield {
            name: loss[cell.hyperparameters, cell.n_estimators] / min(loss.values()) - 1
            for name, cell in cells.items()
            if cell
        }


if __name__ == "__main__":
    regrets = pd.DataFrame(
        row for table in TABLES for row in compute_regrets(table, Path(sys.argv[1]))
    )
    summary = pd.DataFrame({"mean": regrets.mean(), "error": regrets.sem(), "worst": regrets.max()})
    print(f"Regret over {len(regrets)} sweeps, in percent\n{(100 * summary).round(1)}")
