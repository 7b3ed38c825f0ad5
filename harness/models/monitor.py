"""Time a fit round by round, and pass its validation predictions to the early stopper."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from harness.training.early_stopping import EarlyStopper, ValidationPredictor

PredictionCallback = Callable[[np.ndarray], None]


class TrainingMonitor:
    """Records the training time and the tree count of one fit at each checkpoint.

    Args:
        checkpoints: The rounds to record, ascending.
        on_training_predictions: Called at each checkpoint with the training rows' predictions, if
            the library has them cached.
        early_stopper: Decides when the fit ends.
        transform_predictions: Converts the library's predictions for the previous two.

    Attributes:
        rounds: The rounds recorded so far.
        seconds: The training time at each of `rounds`.
        trees: The model's tree count at each of `rounds`.
    """

    def __init__(
        self,
        checkpoints: Sequence[int],
        on_training_predictions: PredictionCallback | None = None,
        early_stopper: EarlyStopper | None = None,
        transform_predictions: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.checkpoints = checkpoints
        self.early_stopper = early_stopper
        self.rounds: list[int] = []
        self.seconds: list[float] = []
        self.trees: list[int] = []
        self._on_training_predictions = on_training_predictions
        self._transform_predictions = transform_predictions
        self._checkpoint_set = set(checkpoints)
        self._round_count = 0
        self._is_at_checkpoint = False
        self._start_time = get_active_time()

    def record_round(self, round_count: int, count_trees: Callable[[], int] | None = None) -> bool:
        """Record that `round_count` rounds are complete. Adapters call this after each round.

        Args:
            round_count: The number of completed rounds.
            count_trees: Returns the tree count, for a library whose rounds may add no tree.

        Returns:
            Whether this round is a checkpoint. The round at which time runs out is one.
        """
        self._round_count = round_count
        is_last = self.early_stopper is not None and self.early_stopper.should_interrupt(
            round_count
        )
        self._is_at_checkpoint = is_last or round_count in self._checkpoint_set
        if self._is_at_checkpoint:
            self.seconds.append(get_active_time() - self._start_time)
            self.rounds.append(round_count)
            self.trees.append(count_trees() if count_trees else round_count)
        return self._is_at_checkpoint

    def record_training_predictions(self, get_predictions: Callable[[], np.ndarray]) -> None:
        """At a checkpoint, pass the result of `get_predictions` to `on_training_predictions`."""
        if self._on_training_predictions and self._is_at_checkpoint:
            with self.pause():
                self._on_training_predictions(self._transform_predictions(get_predictions()))

    def should_stop(self, predict: ValidationPredictor, is_incremental: bool = True) -> bool:
        """Return whether the fit must end at the round that was just recorded.

        Args:
            predict: Gives the validation rows' predictions at each of some tree counts.
            is_incremental: Whether `predict` continues from its previous call. If it restarts from
                the first tree, it is called only when early stopping may be due.
        """
        early_stopper = self.early_stopper
        if not (early_stopper and self._is_at_checkpoint):
            return False
        if not early_stopper.is_staged:
            return early_stopper.is_interrupted
        if is_incremental or early_stopper.should_stop_early(self._round_count):
            observed_count = len(early_stopper.rounds)
            with self.pause():
                stages = predict(self.trees[observed_count:])
                for round_count, stage in zip(self.rounds[observed_count:], stages, strict=True):
                    early_stopper.observe(round_count, self._transform_predictions(stage))
        return (
            early_stopper.is_interrupted
            or early_stopper.should_stop_early(self._round_count)
            or early_stopper.should_prune()
        )

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the duration of the `with` block from the training time."""
        start_time = get_active_time()
        yield
        self.exclude_time(get_active_time() - start_time)

    def exclude_time(self, seconds: float) -> None:
        """Subtract `seconds`, which an unmonitored fit would not spend, from the training time."""
        self._start_time += seconds

    def interpolate_round_times(self, round_count: int) -> None:
        """Record `round_count` rounds of equal duration, for a fit that has no callback."""
        elapsed = get_active_time() - self._start_time
        self._round_count = round_count
        self.rounds = [checkpoint for checkpoint in self.checkpoints if checkpoint <= round_count]
        self.trees = self.rounds.copy()
        self.seconds = [elapsed * checkpoint / round_count for checkpoint in self.rounds]

    def finish(self, tree_count: int) -> None:
        """Record the final `tree_count` at the last checkpoint, and at any that were not reached.

        Raises:
            RuntimeError: If the library never called `record_round`.
        """
        elapsed = get_active_time() - self._start_time
        first, last = self.checkpoints[0], self.checkpoints[-1]
        if not self._round_count and tree_count > first and first != last:
            raise RuntimeError(
                f"The library fitted {tree_count} trees without calling the per-round callback, "
                "so its rounds cannot be timed."
            )
        if self.early_stopper:
            last = self._round_count or last
        kept_count = sum(checkpoint < last for checkpoint in self.rounds)
        remaining = [each for each in self.checkpoints[kept_count:] if each < last] + [last]
        self.rounds = self.rounds[:kept_count] + remaining
        self.seconds = self.seconds[:kept_count] + [elapsed] * len(remaining)
        self.trees = [min(count, tree_count) for count in self.trees[:kept_count]]
        self.trees += [tree_count] * len(remaining)


def get_active_time() -> float:
    """Return the wall time in seconds, minus the time that this process has waited for a core.

    So logging to MLflow, or any other process, does not lengthen a fit's training time.
    """
    descriptor = _open_scheduler_statistics(os.getpid())
    if descriptor is None:
        return perf_counter()
    while True:  # retry if the process was preempted between the two reads
        wait_ns = _read_wait_time_ns(descriptor)
        wall_time = perf_counter()
        if wait_ns == _read_wait_time_ns(descriptor):
            return wall_time - wait_ns / 1e9


@cache
def _open_scheduler_statistics(pid: int) -> int | None:
    try:
        return os.open(f"/proc/{pid}/schedstat", os.O_RDONLY)
    except OSError:  # only Linux has this file
        return None


def _read_wait_time_ns(descriptor: int) -> int:
    return int(os.pread(descriptor, 80, 0).split()[1])
