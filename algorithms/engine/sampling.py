"""Random rows, columns and thresholds.

The generator is counter-based, so a draw does not depend on which thread makes it, or when.
"""

import numpy as np

from algorithms.engine.jit.compiler import Bytes1D, Indices1D, Kernel, compiled, inlined


@Kernel
def draw_rows(order: Indices1D, draw_count: int, seed: int) -> None:
    """Fill `order` with `draw_count` rows drawn without replacement, followed by the others."""
    drawn_count = 0
    for row in range(len(order)):
        is_drawn = int(_draw_uniform(seed, row) * (len(order) - row)) < draw_count - drawn_count
        order[np.uint64(drawn_count if is_drawn else draw_count + row - drawn_count)] = row
        drawn_count += is_drawn


@compiled
def draw_columns(is_drawn: Bytes1D, draw_count: int, seed: int, node: int) -> None:
    """Set `draw_count` items of the mask `is_drawn`, at random for each `seed` and `node`."""
    for column in range(len(is_drawn)):
        uniform = _draw_uniform(seed, -1 - node * len(is_drawn) - column)
        is_drawn[column] = uniform * (len(is_drawn) - column) < draw_count
        draw_count -= is_drawn[column]


@inlined
def draw_threshold_quantile(seed: int, path: np.uint64, column: int) -> float:
    """Return a uniform number in [0, 1) for `column`, at the node with the heap index `path`."""
    return _draw_uniform(_mix_bits(np.uint64(seed)) + path, column)


@inlined
def _draw_uniform(seed: int | np.uint64, counter: int) -> float:
    """Return item `counter` of the SplitMix64 sequence for `seed`, scaled to [0, 1)."""
    state = _mix_bits(np.uint64(seed)) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64(_mix_bits(state) >> np.uint64(11)) * 2.0**-53


@inlined
def _mix_bits(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
