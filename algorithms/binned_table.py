"""Share the binning of one training table between fits."""

import time
from collections.abc import Callable, Hashable
from typing import Any

from algorithms.engine.binning import BinnedData


class BinnedTable:
    """A training table that keeps its bins. Pass it to `fit` in place of `X`.

    A fit reuses the bins of an earlier fit that had the same `max_bins`, categorical columns, row
    weights and training rows, and otherwise bins the table itself. Either way, the model is the
    one that `X` gives. Fits on one table must not run concurrently.

    Args:
        X: Any table that `fit` accepts. It is not copied, and must not be modified afterwards.
        max_entries: The number of binnings to keep. The least recently used one is evicted.

    Attributes:
        X: The table.
        reused_seconds: The time that it took to compute the bins which the latest fit reused, or 0
            if that fit computed its own. Add it to that fit's time to include binning. It is set
            before the first round.
    """

    def __init__(self, X: Any, max_entries: int = 4) -> None:
        if max_entries < 1:
            raise ValueError(f"max_entries must be at least 1; got {max_entries!r}.")
        self.X, self.reused_seconds, self._max_entries = X, 0.0, max_entries
        self._entries: dict[Hashable, tuple[BinnedData, float]] = {}

    def _get_or_compute(self, key: Hashable, compute_bins: Callable[[], BinnedData]) -> BinnedData:
        if key in self._entries:
            data, seconds = self._entries.pop(key)
            self.reused_seconds = seconds
        else:
            start = time.perf_counter()
            data = compute_bins()
            seconds, self.reused_seconds = time.perf_counter() - start, 0.0
        self._entries[key] = data, seconds
        if len(self._entries) > self._max_entries:
            del self._entries[next(iter(self._entries))]
        return data
