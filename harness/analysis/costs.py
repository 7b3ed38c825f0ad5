"""Validation score against training time."""

from math import floor, inf, isfinite, log10

from harness.analysis.cells import Cell
from harness.analysis.leaderboard import Leaderboard


def list_timed_cells(board: Leaderboard) -> list[Cell]:
    """Return the cells of `board` that have a validation score and a training time."""
    return [cell for cell in board.cells if isfinite(cell.mean.valid) and cell.train_time_s > 0]


def compute_pareto_front(board: Leaderboard) -> list[Cell]:
    """Return the cells whose validation score no faster cell matches, fastest first."""
    cells = sorted(
        list_timed_cells(board),
        key=lambda cell: (cell.train_time_s, board.metric.to_loss(cell.mean.valid)),
    )
    front, best_loss = [], inf
    for cell in cells:
        if (loss := board.metric.to_loss(cell.mean.valid)) < best_loss:
            front.append(cell)
            best_loss = loss
    return front


def select_best_by_budget(front: list[Cell]) -> dict[float, Cell]:
    """Return the best cell of the Pareto `front` for each rounded time budget, in seconds."""
    return {_round_up_budget(cell.train_time_s): cell for cell in front}


def _round_up_budget(seconds: float) -> float:
    exponent = floor(log10(seconds))
    budgets = (float(f"{step}e{exponent}") for step in (1, 2, 5, 10))
    return next(budget for budget in budgets if budget >= seconds)
