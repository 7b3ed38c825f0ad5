"""Paired comparisons between the algorithms of one leaderboard."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import nan

from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry
from harness.analysis.statistics import ALPHA, Estimate, adjust_holm
from harness.records import HyperparameterConfig
from harness.storage.manifest import AlgorithmRecord

SCRATCH_LIBRARY = "boosting-harness"


@dataclass(frozen=True)
class PairwiseComparison:
    """A reference entry's advantage over `entry`, with its Holm-adjusted p-value."""

    entry: LeaderboardEntry
    difference: Estimate
    adjusted_p: float

    @property
    def is_significantly_worse(self) -> bool:
        """Whether `entry` is significantly worse than the reference."""
        return self.adjusted_p < ALPHA and self.difference.mean > 0


@dataclass(frozen=True)
class PeerComparison:
    """A from-scratch algorithm's score advantage over a library algorithm of its family.

    Attributes:
        time_ratio: Training time of `scratch` over that of `library`, on their common cells.
    """

    scratch: str
    library: str
    difference: Estimate
    time_ratio: float


def compare_pairwise(board: Leaderboard, reference: LeaderboardEntry) -> list[PairwiseComparison]:
    """Return the comparison of `reference` with each other scored entry of `board`."""
    others = [entry for entry in board.scored if entry is not reference]
    # Any entry could have been the reference, so the correction covers all pairs.
    # `combinations` yields the reference's pairs first.
    differences = [
        board.estimate_difference(a.folds, b.folds)
        for a, b in combinations([reference, *others], 2)
    ]
    adjusted = adjust_holm([difference.p_value for difference in differences])
    return list(map(PairwiseComparison, others, differences, adjusted, strict=False))


def compute_baseline_score(board: Leaderboard) -> float:
    """Return the mean test score of the constant baseline, in the metric of `board`."""
    return board.estimate_score(board.get_baseline_scores(board.metric.name)).mean


def compare_with_peers(
    board: Leaderboard, algorithms: Mapping[str, AlgorithmRecord]
) -> list[PeerComparison]:
    """Compare each from-scratch algorithm with the library `algorithms` of its family.

    The result is empty if an algorithm has several entries, as on an untuned grid.
    """
    names = [entry.algorithm for entry in board.entries]
    if len(set(names)) < len(names):
        return []
    folds = {entry.algorithm: entry.folds for entry in board.scored}
    scored = {name: record for name, record in algorithms.items() if name in folds}
    scratch_names = [name for name, record in scored.items() if record.library == SCRATCH_LIBRARY]
    return [
        PeerComparison(
            scratch,
            peer,
            board.estimate_difference(folds[scratch], folds[peer]),
            _compute_time_ratio(board, scratch, peer),
        )
        for scratch in scratch_names
        for peer, record in scored.items()
        if peer not in scratch_names and record.family == scored[scratch].family
    ]


def _compute_time_ratio(board: Leaderboard, algorithm: str, peer: str) -> float:
    times, peer_times = _get_training_times(board, algorithm), _get_training_times(board, peer)
    common = [key for key in times if key in peer_times]
    if not common:
        return nan
    return sum(times[key] for key in common) / sum(peer_times[key] for key in common)


def _get_training_times(
    board: Leaderboard, algorithm: str
) -> dict[tuple[HyperparameterConfig, int], float]:
    """Return the training times of `algorithm`, under keys that are common to all algorithms."""
    times = {}
    for cell in board.cells:
        if cell.algorithm == algorithm and cell.train_time_s > 0:
            # An algorithm without `subsample` uses all rows.
            values = {"subsample": 1.0} | cell.hyperparameters.values
            size = 0 if cell.is_stopped else cell.n_estimators
            times[HyperparameterConfig.from_values("", values), size] = cell.train_time_s
    return times
