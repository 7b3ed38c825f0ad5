import numpy as np
import pytest

from harness.analysis.costs import compute_pareto_front, select_best_by_budget
from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.significance import compare_with_peers
from tests.analysis.synthetic import build_dataset_record, build_synthetic_sweep


@pytest.fixture(params=[("classification", 1), ("regression", -1)], ids=lambda case: case[0])
def board_and_score(request):
    task, sign = request.param
    results = build_synthetic_sweep(datasets={"t": build_dataset_record(task)})
    results.cells[["valid_accuracy", "valid_mse"]] += results.cells[["fold"]].to_numpy() / 100
    return build_leaderboards(results)[0], lambda cell: sign * cell.mean.valid


def test_the_pareto_front_is_the_nondominated_cells(board_and_score):
    board, get_score = board_and_score
    undominated = {
        cell
        for cell in board.cells
        if not any(
            c.train_time_s < cell.train_time_s and get_score(c) >= get_score(cell)
            for c in board.cells
        )
    }
    assert set(compute_pareto_front(board)) == undominated


def test_each_budget_gets_the_best_cell_that_fits(board_and_score):
    board, get_score = board_and_score
    budgets = select_best_by_budget(compute_pareto_front(board))
    assert len(budgets) > 1
    for budget, cell in budgets.items():
        assert cell is max((c for c in board.cells if c.train_time_s <= budget), key=get_score)


def test_scratch_algorithms_are_compared_with_libraries_of_their_family():
    results = build_synthetic_sweep(
        algorithms={"scratch_gbm": 0, "xgboost": 0.2, "random_forest": 0}
    )
    is_scratch = results.cells["algorithm"] == "scratch_gbm"
    results.cells["train_time_s"] = results.cells["n_estimators"] * np.where(is_scratch, 1.0, 4.0)
    (comparison,) = compare_with_peers(build_leaderboards(results)[0], results.manifest.algorithms)
    assert (comparison.library, comparison.time_ratio) == ("xgboost", 0.25)
    assert comparison.difference.mean == pytest.approx(0.1, abs=0.01)
