"""Exact Shapley values of a sum of trees (path-dependent TreeSHAP, Lundberg et al., 2020).

The value of a set of columns is the expected output when the other columns are unknown, so that a
split on one of those sends the row to both children in proportion to their covers.

For a leaf with value v, let z_j be the product of the cover fractions of column j's splits on its
path, and let o_j be 1 if the row follows them all, or else 0. The leaf adds to column i

    v (o_i − z_i) ∫₀¹ Π_{j≠i} (z_j (1 − t) + o_j t) dt.

The integrand is a polynomial, so Gauss-Legendre quadrature is exact. With p_j = o_j / z_j, each
factor is z_j (1 + (p_j − 1) t), and one depth-first traversal computes the sum over all leaves.
"""

from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier

from algorithms.adaboost import BaseAdaBoost
from algorithms.base import BaseTreeEnsemble
from algorithms.engine.jit.compiler import (
    Bytes2D,
    Floats1D,
    Floats2D,
    Floats3D,
    Kernel,
    compiled,
    make_array_type,
)

_NODE_DTYPE = np.dtype(
    [
        ("left", np.int64),  # -1 for a leaf
        ("right", np.int64),
        ("column", np.int64),
        ("input_index", np.int64),
        ("threshold", np.float64),
        ("missing_goes_right", np.int64),
        ("category_set", np.int64),
        ("cover", np.float64),
        ("fraction", np.float64),  # of its parent's cover
    ]
)
_Nodes = Annotated[np.ndarray, make_array_type(_NODE_DTYPE, 1)]

_BLOCK_ROWS = 64
_MIN_FRACTION = 1e-9  # keeps p finite for a child without training rows


class Tree(NamedTuple):
    """One tree, as arrays by node. The root is node 0, and a child comes after its parent.

    Attributes:
        left: The left child; negative for a leaf.
        right: The right child.
        column: The column of the split.
        threshold: A row goes left if its value is at most this.
        missing_goes_right: Whether NaN goes right at a numeric split.
        cover: The node's training weight. Only the ratio between siblings is used.
        values: [node, k]: what a leaf adds to the output `first_output + k`.
        first_output: The first output that the tree adds to.
        category_set: The row of `right_categories` for a categorical split; otherwise negative.
        right_categories: [set, 1 + code]: whether that code goes right. Index 0 is for NaN and for
            codes outside the table.
        input_index: The column of the input that the split reads, if that is not `column`: several
            inputs may be derived from one column.
    """

    left: np.ndarray
    right: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    missing_goes_right: np.ndarray
    cover: np.ndarray
    values: np.ndarray
    first_output: int = 0
    category_set: np.ndarray | int = -1
    right_categories: np.ndarray | None = None
    input_index: np.ndarray | None = None


class TreeExplainer:
    """Computes the Shapley values of the sum of `trees` and `baseline`, which has one per output.

    Attributes:
        expected_value: Each output's value when no column is known.
    """

    def __init__(self, trees: Iterable[Tree], baseline: np.ndarray) -> None:
        self.expected_value = np.array(baseline, dtype=np.float64).ravel()
        self._trees = []
        for tree in trees:
            if tree.input_index is None:
                tree = tree._replace(input_index=tree.column)
            nodes = np.zeros(len(tree.left), _NODE_DTYPE)
            for name in _NODE_DTYPE.names[:-1]:  # type: ignore[index]
                nodes[name] = getattr(tree, name)
            values = np.array(tree.values, dtype=np.float64, order="C")
            outputs = slice(tree.first_output, tree.first_output + values.shape[1])
            depth = _compute_fractions(nodes, values, self.expected_value[outputs])
            categories = [[0]] if tree.right_categories is None else tree.right_categories
            self._trees.append((nodes, values, np.array(categories, np.uint8), depth, outputs))

    def explain(self, X: np.ndarray, column_count: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Explain the rows of the float matrix `X`, by `column_count` columns; by default its own.

        Returns:
            The Shapley values, of shape (rows, outputs, columns), and `expected_value` for each
            row. Together they add up to the sum of the trees and the baseline.
        """
        inputs, column_count = np.array(X.T, np.float64, order="C"), column_count or X.shape[1]
        result = np.zeros((len(self.expected_value), column_count, len(X)))
        for nodes, values, categories, depth, outputs in self._trees:
            if depth:
                rule = _get_quadrature_rule((min(depth, column_count) + 1) // 2)
                _add_contributions(nodes, values, categories, depth, rule, inputs, result[outputs])
        return result.transpose(2, 0, 1), np.tile(self.expected_value, (len(X), 1))


def create_explainer(estimator: BaseTreeEnsemble) -> TreeExplainer:
    """Create the explainer of a fitted `estimator` of this package, for float matrices.

    The explained score is a classifier's log-odds (with more than two classes, the inputs of its
    softmax), or a regressor's prediction (its logarithm under a log link). `AdaBoostRegressor`
    predicts a weighted median, which is no sum: the weighted mean of its trees is explained.
    """
    forest, scale = estimator._forest, estimator._log_odds_scale
    tree_weights = np.full(forest.tree_count, scale)
    if isinstance(estimator, BaseAdaBoost):
        total_alpha = estimator.estimator_weights_.sum() or 1.0
        if not is_classifier(estimator):
            tree_weights = estimator.estimator_weights_ / total_alpha
        elif estimator._averages_votes:
            tree_weights /= total_alpha
    trees = []
    for index, weight in enumerate(tree_weights):
        nodes, bitsets, values, *_ = forest.slice_trees(index, index + 1)
        left = nodes["left_child"].astype(np.int64)
        tree = Tree(
            left=np.where(left == np.arange(len(nodes)), -1, left),
            right=left + 1,
            column=nodes["column"],
            threshold=nodes["threshold"],
            missing_goes_right=nodes["missing_goes_right"],
            cover=nodes["cover"],
            values=weight * values,
            first_output=index * values.shape[1] % len(estimator._baseline),
            category_set=nodes["bitset_index"],
            right_categories=np.unpackbits(bitsets, axis=1, bitorder="little"),
        )
        trees.append(tree)
    return TreeExplainer(trees, scale * estimator._baseline)


@cache
def _get_quadrature_rule(point_count: int) -> np.ndarray:
    """Return the points and the weights on [0, 1] that are exact to degree 2·point_count − 1."""
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return np.array([(points + 1) / 2, weights / 2])


@Kernel
def _compute_fractions(nodes: _Nodes, values: Floats2D, expected_value: Floats1D) -> int:
    """Set each node's `fraction`, add the tree's mean to `expected_value`, and return its depth."""
    probabilities, depths, max_depth = np.ones(len(nodes)), np.zeros(len(nodes), np.int64), 0
    for i in range(len(nodes)):
        left, right = nodes[i]["left"], nodes[i]["right"]
        if left < 0:
            max_depth = max(max_depth, depths[i])
            for k in range(values.shape[1]):
                expected_value[k] += probabilities[i] * values[i, k]
            continue
        total = nodes[left]["cover"] + nodes[right]["cover"]
        fraction = nodes[left]["cover"] / total if total > 0 else 0.5
        fraction = min(max(fraction, _MIN_FRACTION), 1 - _MIN_FRACTION)
        nodes[left]["fraction"], nodes[right]["fraction"] = fraction, 1 - fraction
        for child in (left, right):
            probabilities[child] = probabilities[i] * nodes[child]["fraction"]
            depths[child] = depths[i] + 1
    return max_depth


@Kernel
def _add_contributions(
    nodes: _Nodes,
    values: Floats2D,
    categories: Bytes2D,
    max_depth: int,
    rule: Floats2D,
    inputs: Floats2D,
    result: Floats3D,
) -> None:
    """Add one tree's Shapley values for `inputs[index, row]` to `result[output, column, row]`."""
    size, point_count, output_count = max_depth + 1, rule.shape[1], values.shape[1]
    # These describe the current path, by depth. Depth d stands for the edge into its node.
    path, visits = np.zeros(size, np.int64), np.zeros(size, np.int64)
    previous = np.zeros(size, np.int64)  # the last earlier edge on the same column; 0 if none
    inverse_cover = np.ones(size)  # 1 / z of the edge's column
    follows = np.ones((size, _BLOCK_ROWS))  # o of the edge's column
    goes_right = np.zeros((size, _BLOCK_ROWS))
    products = np.ones((size, point_count, _BLOCK_ROWS))  # of the factors of all columns so far
    sums = np.zeros((size, output_count * point_count, _BLOCK_ROWS))  # of v·product over leaves
    last_edge = np.zeros(result.shape[1], np.int64)

    for start in range(0, inputs.shape[1], _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, inputs.shape[1])
        row_count, depth, visits[0] = stop - start, 0, 0
        while depth > 0 or visits[0] < 2:
            node = nodes[path[depth]]
            if node["left"] >= 0 and visits[depth] < 2:  # descend
                column, side = node["column"], visits[depth]
                if side == 0:
                    split_values = inputs[node["input_index"], start:stop]
                    _route_rows(node, categories, split_values, goes_right[depth])
                visits[depth] += 1
                depth += 1
                child = path[depth] = node["right"] if side else node["left"]
                earlier = previous[depth] = last_edge[column]
                visits[depth], last_edge[column] = 0, depth
                fraction, is_leaf = nodes[child]["fraction"], nodes[child]["left"] < 0
                inverse_cover[depth] = inverse_cover[earlier] / fraction
                for row in range(row_count):
                    is_taken = goes_right[depth - 1, row] == side
                    follows[depth, row] = follows[earlier, row] if is_taken else 0.0
                for q in range(point_count):
                    # Replace the column's earlier factor by its new one.
                    t = rule[0, q]
                    scale = fraction / (1 + (inverse_cover[earlier] - 1) * t)
                    if_followed = scale * (1 + (inverse_cover[depth] - 1) * t)
                    if_left_here = scale * (1 - t)
                    for row in range(row_count):
                        factor = if_left_here if follows[earlier, row] else fraction
                        factor = if_followed if follows[depth, row] else factor
                        products[depth, q, row] = products[depth - 1, q, row] * factor
                    for k in range(output_count):
                        value = values[child, k] if is_leaf else 0.0
                        for row in range(row_count):
                            sums[depth, k * point_count + q, row] = value * products[depth, q, row]
            else:  # ascend
                column, earlier = nodes[path[depth - 1]]["column"], previous[depth]
                p, earlier_p = inverse_cover[depth], inverse_cover[earlier]
                for q in range(point_count):
                    # The earlier edge will also count these leaves, so its term is subtracted.
                    t, weight = rule[0, q], rule[1, q]
                    earlier_term = (earlier_p - 1) / (1 + (earlier_p - 1) * t)
                    if_followed = weight * ((p - 1) / (1 + (p - 1) * t) - earlier_term)
                    if_left_here = weight * (-1 / (1 - t) - earlier_term)
                    for k in range(output_count):
                        index, out = k * point_count + q, result[k, column, start:stop]
                        for row in range(row_count):
                            term = if_left_here if follows[earlier, row] else 0.0
                            term = if_followed if follows[depth, row] else term
                            out[row] += term * sums[depth, index, row]
                        for row in range(row_count):
                            sums[depth - 1, index, row] += sums[depth, index, row]
                last_edge[column] = earlier
                depth -= 1


@compiled
def _route_rows(node: Any, categories: Bytes2D, values: Floats1D, goes_right: Floats1D) -> None:
    """Set `goes_right` to 1 for each of `values` that `node` sends right, and else to 0."""
    threshold, missing_goes_right = node["threshold"], node["missing_goes_right"] != 0
    if node["category_set"] < 0:
        for row in range(len(values)):
            value = values[row]
            goes_right[row] = (value > threshold) | (np.isnan(value) & missing_goes_right)
        return
    for row in range(len(values)):
        code = values[row]
        is_known = 0 <= code < categories.shape[1] - 1 and code == np.floor(code)
        goes_right[row] = categories[node["category_set"], int(code) + 1 if is_known else 0]
