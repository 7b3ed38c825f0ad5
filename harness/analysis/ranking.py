"""Compare algorithms across datasets, following Demšar (2006)."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from math import inf, nan, sqrt

import numpy as np

from harness.analysis.leaderboard import Leaderboard
from harness.analysis.statistics import ALPHA

MIN_DATASETS_TO_TEST = 5
_PERMUTATION_COUNT = 19_999


@dataclass(frozen=True)
class FriedmanResult:
    """Friedman's test, and Nemenyi's critical difference in mean rank."""

    statistic: float
    p_value: float
    critical_difference: float


@dataclass(frozen=True, eq=False)
class Ranking:
    """The ranks of the algorithms that ran on every dataset."""

    datasets: list[str]
    mean_ranks: dict[str, float]  # best first
    wins: dict[tuple[str, str], int]  # datasets on which the first algorithm beats the second
    unranked: list[str]  # algorithms that did not run on every dataset, or were stopped
    first_place_counts: dict[str, int]  # datasets on which no ranked algorithm scores better
    ranks: np.ndarray  # shape (datasets, algorithms)

    @property
    def algorithms(self) -> list[str]:
        """The ranked algorithms, best first, followed by the unranked ones."""
        return [*self.mean_ranks, *self.unranked]

    @cached_property
    def friedman(self) -> FriedmanResult | None:
        """The test result; None with fewer than `MIN_DATASETS_TO_TEST` datasets."""
        if len(self.ranks) < MIN_DATASETS_TO_TEST:
            return None
        return compute_friedman_test(self.ranks)


def rank_algorithms(boards: list[Leaderboard]) -> Ranking | None:
    """Rank the algorithms on the tuned `boards`. Ties share a rank, and a failure ranks last.

    An algorithm that was stopped on any dataset is not ranked, and neither is an ensemble.

    Returns:
        None with fewer than two datasets or two algorithms.
    """
    boards = [board for board in boards if board.has_model_selection and board.scored]
    losses = [
        {
            entry.algorithm: board.metric.to_loss(entry.score.mean)
            for entry in board.entries
            if entry.status != "stopped" and not (entry.cell and entry.cell.ensemble)
        }
        for board in boards
    ]
    stopped = {e.algorithm for board in boards for e in board.entries if e.status == "stopped"}
    all_names = sorted(stopped.union(*losses))
    names = [name for name in all_names if all(name in row for row in losses)]
    if len(boards) < 2 or len(names) < 2:
        return None
    table = np.array([[row[name] for name in names] for row in losses])
    is_better = table[:, :, None] < table[:, None, :]
    ranks = (len(names) + 1 + is_better.sum(axis=1) - is_better.sum(axis=2)) / 2
    mean_ranks = zip(names, ranks.mean(axis=0).tolist(), strict=True)
    pairs = permutations(enumerate(names), 2)
    return Ranking(
        [board.dataset for board in boards],
        dict(sorted(mean_ranks, key=lambda item: item[1])),
        {(first, second): int(is_better[:, i, j].sum()) for (i, first), (j, second) in pairs},
        [name for name in all_names if name not in names],
        dict(zip(names, (~is_better.any(axis=1)).sum(axis=0).tolist(), strict=True)),
        ranks,
    )


def compute_friedman_test(ranks: np.ndarray) -> FriedmanResult:
    """Return Friedman's tie-corrected test of `ranks`, of shape (datasets, algorithms).

    The p-value is from a permutation test, because the χ² approximation rejects too often with
    few datasets and algorithms.
    """
    from scipy import stats  # slow to import, and most sweeps have too few datasets to need it

    dataset_count, algorithm_count = ranks.shape
    centered = ranks - (algorithm_count + 1) / 2
    sum_of_squares = float((centered**2).sum()) or inf

    def compute_statistic(*columns: np.ndarray, axis: int) -> np.ndarray:
        squared_totals = sum(column.sum(axis=axis) ** 2 for column in columns)
        return (algorithm_count - 1) * squared_totals / sum_of_squares

    test = stats.permutation_test(
        centered.T,
        compute_statistic,
        permutation_type="samples",
        alternative="greater",
        n_resamples=_PERMUTATION_COUNT,
        rng=0,
    )
    range_quantile = float(stats.studentized_range.ppf(1 - ALPHA, algorithm_count, inf))
    standard_error = sqrt(algorithm_count * (algorithm_count + 1) / (12 * dataset_count))
    return FriedmanResult(
        float(test.statistic), float(test.pvalue), range_quantile * standard_error
    )


def find_cliques(mean_ranks: list[float], critical_difference: float) -> list[tuple[float, float]]:
    """Return the maximal ranges of the sorted `mean_ranks` within `critical_difference`."""
    cliques, last_end = [], nan
    for index, start in enumerate(mean_ranks):
        members = [rank for rank in mean_ranks[index:] if rank - start <= critical_difference]
        if len(members) > 1 and members[-1] != last_end:
            last_end = members[-1]
            cliques.append((start, last_end))
    return cliques
