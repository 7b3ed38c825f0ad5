"""A decision tree in plain NumPy that tries every split. The tests compare the engine with it.

`stats` has one row for each row of `X`. Under the "newton" criterion it holds the row's gradient
and hessian. Under "gini" and "error" it holds the row's weight in the column of its class.

On a first reading, skip `bounds` (monotonic constraints), `path` (random thresholds) and
`_iter_categorical_splits`. Unlike the engine, this tree has no penalty for many categories, and no
rule for missing values and categories that a node did not see in training.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass
class TreeOptions:
    """The hyperparameters of `grow_tree`."""

    criterion: str = "newton"
    max_depth: int = 3
    max_leaf_nodes: int | None = None
    min_samples_leaf: int = 1
    l2_regularization: float = 0.0
    monotonic_cst: dict[int, int] = field(default_factory=dict)  # 1 or -1, by column
    categorical_columns: Collection[int] = ()
    # For random thresholds: maps a node's path and a column to a number in [0, 1).
    draw_quantile: Callable[[int, int], float] | None = None


class Split(NamedTuple):
    """A test on one column, with either a threshold or a set of categories."""

    column: int
    missing_goes_left: bool
    threshold: float = -np.inf
    left_categories: tuple[float, ...] = ()

    def is_left(self, X: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `X` that go to the left child."""
        x = X[:, self.column]
        is_left = np.isin(x, self.left_categories) if self.left_categories else x <= self.threshold
        return np.where(np.isnan(x), self.missing_goes_left, is_left)


@dataclass(eq=False)
class Node:
    """A node with the training rows `rows`. It is a leaf if it has no `split`."""

    rows: np.ndarray
    depth: int = 0
    path: int = 1  # the heap index: the children have 2·path and 2·path + 1
    bounds: tuple[float, float] = (-np.inf, np.inf)  # on `value`
    value: float = 0.0
    split: Split | None = None
    children: tuple[Node, ...] = ()

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the value of the leaf that each row of `X` reaches."""
        if self.split is None:
            return np.full(len(X), self.value)
        left, right = self.children
        return np.where(self.split.is_left(X), left.predict(X), right.predict(X))


def grow_tree(X: np.ndarray, stats: np.ndarray, options: TreeOptions) -> Node:
    """Grow a tree on `X` and `stats`, splitting the leaf with the highest gain; return its root."""
    root = Node(np.arange(len(X)))
    root.value, _ = _evaluate_leaf(stats, root.bounds, options)
    best_splits = {root: _find_best_split(X, stats, root, options)}  # for each leaf
    while len(best_splits) != options.max_leaf_nodes:
        leaf = max(best_splits, key=lambda node: best_splits[node][0])
        _, leaf.split = best_splits.pop(leaf)
        if leaf.split is None:
            break
        leaf.children = _create_children(X, stats, leaf, leaf.split, options)
        for child in leaf.children:
            best_splits[child] = _find_best_split(X, stats, child, options)
    return root


def _evaluate_leaf(
    stats: np.ndarray, bounds: tuple[float, float], options: TreeOptions
) -> tuple[float, float]:
    """Return the value of a leaf with these rows, and its score. A higher score is a better fit."""
    sums = stats.sum(axis=0)
    if options.criterion == "newton":
        G, H = sums
        value = min(max(-G / (H + options.l2_regularization), bounds[0]), bounds[1])
        return value, -G * value  # G² / (H + λ), unless the value was clipped
    majority_class = int(sums.round(12).argmax())
    if options.criterion == "gini":
        return majority_class, (sums**2).sum() / sums.sum()
    return majority_class, sums.max()


def _find_best_split(
    X: np.ndarray, stats: np.ndarray, node: Node, options: TreeOptions
) -> tuple[float, Split | None]:
    """Return the highest gain of any split of `node`, and that split; or 0 and None."""
    best_gain, best_split = 0.0, None
    if node.depth == options.max_depth:
        return best_gain, best_split
    X, stats = X[node.rows], stats[node.rows]
    _, parent_score = _evaluate_leaf(stats, node.bounds, options)
    for column in range(X.shape[1]):
        quantile = options.draw_quantile(node.path, column) if options.draw_quantile else None
        if column in options.categorical_columns:
            splits = _iter_categorical_splits(X, stats, column, quantile, options)
        else:
            splits = _iter_numeric_splits(X, column, quantile)
        for split in splits:
            is_left = split.is_left(X)
            if min(is_left.sum(), (~is_left).sum()) < options.min_samples_leaf:
                continue
            left_value, left_score = _evaluate_leaf(stats[is_left], node.bounds, options)
            right_value, right_score = _evaluate_leaf(stats[~is_left], node.bounds, options)
            gain = left_score + right_score - parent_score
            is_monotonic = options.monotonic_cst.get(column, 0) * (right_value - left_value) >= 0
            if is_monotonic and gain > best_gain + 1e-9:  # a tie goes to the earlier split
                best_gain, best_split = gain, split
    return best_gain, best_split


def _iter_numeric_splits(X: np.ndarray, column: int, quantile: float | None) -> Iterator[Split]:
    is_missing = np.isnan(X[:, column])
    values = np.unique(X[~is_missing, column])
    thresholds = _select_candidates((values[:-1] + values[1:]) / 2, quantile)
    for threshold in thresholds:
        yield Split(column, False, threshold)
    if is_missing.any():
        yield Split(column, False, np.inf)  # only the missing values go right
        for threshold in thresholds:
            yield Split(column, True, threshold)


def _iter_categorical_splits(
    X: np.ndarray, stats: np.ndarray, column: int, quantile: float | None, options: TreeOptions
) -> Iterator[Split]:
    """Sort the categories by G/H, or by each class's fraction, and yield each prefix."""
    categories, codes = np.unique(np.nan_to_num(X[:, column], nan=-1), return_inverse=True)
    sums = np.array([stats[codes == code].sum(axis=0) for code in range(len(categories))])
    keys = [sums[:, 0] / sums[:, 1]] if options.criterion == "newton" else sums.T / sums.sum(axis=1)
    for key in keys:
        ordered = categories[np.argsort(key.round(9), kind="stable")]
        for count in _select_candidates(np.arange(1, len(ordered)), quantile):
            yield Split(column, -1 in ordered[:count], left_categories=tuple(ordered[:count]))


def _select_candidates(candidates: np.ndarray, quantile: float | None) -> np.ndarray:
    """Return all `candidates`, or only the one at `quantile`."""
    if quantile is None:
        return candidates
    index = int(quantile * len(candidates))
    return candidates[index : index + 1]


def _create_children(
    X: np.ndarray, stats: np.ndarray, parent: Node, split: Split, options: TreeOptions
) -> tuple[Node, Node]:
    is_left = split.is_left(X[parent.rows])
    left = Node(parent.rows[is_left], parent.depth + 1, 2 * parent.path, parent.bounds)
    right = Node(parent.rows[~is_left], parent.depth + 1, 2 * parent.path + 1, parent.bounds)
    for child in (left, right):
        child.value, _ = _evaluate_leaf(stats[child.rows], parent.bounds, options)
    if sign := options.monotonic_cst.get(split.column):
        low, high = (left, right) if sign > 0 else (right, left)
        midpoint = (left.value + right.value) / 2
        low.bounds, high.bounds = (parent.bounds[0], midpoint), (midpoint, parent.bounds[1])
    return left, right
