"""Compare methods over datasets. A *method* is an algorithm in one variant.

Elo and improvability follow TabArena's definitions. Every dataset has the same weight, whatever
its number of splits, and a method without an error on a split loses that split.
"""

from functools import cached_property
from itertools import combinations, permutations
from math import log

import numpy as np
import pandas as pd
from scipy.special import expit

from harness.analysis.statistics import ALPHA, adjust_holm

METHOD_KEY = ["algorithm", "variant"]
MEAN_ELO = 1000
RESAMPLE_COUNT = 1000

_ELO_PER_LOGIT = 400 / log(10)
_RIDGE = 1e-6  # keeps the rating of a method finite if it wins or loses every split
_MAX_NEWTON_STEPS = 200
_TOLERANCE = 1e-7  # in logits


def fit_elo(wins: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood Bradley-Terry ratings, with a mean of `MEAN_ELO`.

    Args:
        wins: Shape (..., methods, methods): the weight of the row's wins over the column.
            Leading axes are independent problems.
    """
    games, identity = wins + wins.mT, np.eye(wins.shape[-1])
    logits = np.zeros(wins.shape[:-1])
    for _ in range(_MAX_NEWTON_STEPS):
        expected = expit(logits[..., :, None] - logits[..., None, :])
        gradient = (wins - games * expected).sum(axis=-1) - _RIDGE * logits
        variances = games * expected * expected.mT
        hessian = identity * (variances.sum(axis=-1, keepdims=True) + _RIDGE) - variances
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        step_size = np.abs(step).max(axis=-1, keepdims=True)
        logits += step / np.maximum(step_size, 1)  # a longer step may overshoot
        if step_size.max() < _TOLERANCE:
            break
    return MEAN_ELO + _ELO_PER_LOGIT * (logits - logits.mean(axis=-1, keepdims=True))


class MethodComparison:
    """The statistics of a table of errors.

    Args:
        errors: The rows of errors.csv. An `error` that is NaN or absent is a failure.

    Attributes:
        methods: The (algorithm, variant) of each method, in order of appearance. It indexes the
            arrays and series of this class.
    """

    def __init__(self, errors: pd.DataFrame) -> None:
        self.methods = pd.MultiIndex.from_frame(errors[METHOD_KEY].drop_duplicates())
        by_split = errors.pivot(
            index=["dataset", "repeat", "fold"], columns=METHOD_KEY, values="error"
        )
        by_split = by_split.reindex(columns=self.methods).fillna(np.inf)
        # For each dataset, an array of shape (splits, methods).
        self._errors = [table.to_numpy(float) for _, table in by_split.groupby("dataset")]

    @cached_property
    def win_rates(self) -> np.ndarray:
        """The fraction of splits on which the row beats the column. A tie is half a win."""
        return self._wins_by_dataset.mean(axis=0)

    @cached_property
    def elo(self) -> pd.Series:
        return pd.Series(fit_elo(self._wins_by_dataset.sum(axis=0)), self.methods)

    @cached_property
    def mean_ranks(self) -> pd.Series:
        """The rank on a split, from 1, averaged within and then over the datasets."""
        return pd.Series(self.win_rates.sum(axis=0) + 0.5, self.methods)

    def build_ratings(self) -> pd.DataFrame:
        """Return each method's Elo with its interval, mean rank and improvability, best first."""
        low, high = self._bootstrap_elo()
        columns = {
            "elo": self.elo,
            "elo_low": low,
            "elo_high": high,
            "mean_rank": self.mean_ranks,
            "improvability": self._compute_improvability(),
        }
        # Rounded, so that methods with the same results keep their order.
        ratings = pd.DataFrame(columns, self.methods).round(6)
        return ratings.sort_values("elo", ascending=False, kind="stable")

    def build_pairs(self) -> pd.DataFrame:
        """Return the win rate and the two-sided Wilcoxon test of each ordered pair of methods.

        A dataset is one observation: the mean relative difference in error over its splits, which
        does not depend on the target's units. Holm's correction covers all pairs.
        """
        differences = np.array([_compute_relative_differences(each) for each in self._errors])
        indexes = range(len(self.methods))
        pairs = list(combinations(indexes, 2))
        p_values = [_compute_wilcoxon_p(differences[:, i, j]) for i, j in pairs]
        tests = dict(zip(pairs, zip(p_values, adjust_holm(p_values), strict=True), strict=True))
        rows = [
            (*self.methods[i], *self.methods[j], self.win_rates[i, j], *tests[min(i, j), max(i, j)])
            for i, j in permutations(indexes, 2)
        ]
        other_key = [f"other_{name}" for name in METHOD_KEY]
        return pd.DataFrame(rows, columns=[*METHOD_KEY, *other_key, "win_rate", "p", "p_holm"])

    @cached_property
    def _wins_by_dataset(self) -> np.ndarray:
        is_better = [errors[:, :, None] < errors[:, None, :] for errors in self._errors]
        rates = np.array([each.mean(axis=0) for each in is_better])
        return (1 + rates - rates.mT) / 2

    def _bootstrap_elo(self) -> np.ndarray:
        """Return the percentile interval from resampling the datasets; NaN if there is only one."""
        count = len(self._errors)
        if count < 2:
            return np.full((2, len(self.methods)), np.nan)
        rng = np.random.RandomState(0)
        weights = rng.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
        ratings = fit_elo(np.tensordot(weights, self._wins_by_dataset, 1))
        return np.quantile(ratings, [ALPHA / 2, 1 - ALPHA / 2], axis=0)

    def _compute_improvability(self) -> np.ndarray:
        """Return the mean of 1 − best error / own error; NaN if an error is negative."""
        means = np.array([errors.mean(axis=0) for errors in self._errors])
        best = means.min(axis=1, keepdims=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            fractions = np.where(means == best, 0, 1 - best / means)
        return np.where(best < 0, np.nan, fractions).mean(axis=0)


def _compute_relative_differences(errors: np.ndarray) -> np.ndarray:
    """Return the mean of (row − column) / the larger magnitude. A failure differs by 1."""
    first, second = errors[:, :, None], errors[:, None, :]
    with np.errstate(invalid="ignore"):
        relative = (first - second) / np.maximum(np.abs(first), np.abs(second))
    signs = (first > second).astype(float) - (first < second)
    return np.where(np.isnan(relative), signs, relative).mean(axis=0)


def _compute_wilcoxon_p(differences: np.ndarray) -> float:
    from scipy.stats import wilcoxon  # slow to import, and the running leaderboard needs no test

    nonzero = differences[differences != 0]
    return float(wilcoxon(nonzero).pvalue) if len(nonzero) > 1 else 1.0
