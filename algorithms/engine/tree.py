"""The representations of a tree: its hyperparameters, its state during growth, and a forest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from algorithms.engine.jit.compiler import (
    Bytes2D,
    Floats1D,
    Floats2D,
    Ints1D,
    Ints2D,
    Kernel,
    Struct,
    compiled,
    make_array_type,
)
from algorithms.engine.rows import TrainingRows

NEWTON, GINI, ERROR = range(3)  # the split criteria, which criteria.py defines
MAX_DEPTH = 2**16 - 1
NONE = -1  # an absent node, feature, histogram or bitset
VALUE, GRADIENT, HESSIAN = range(3)  # rows of `GrowingTree.outputs`

# A row goes to `left_child` if its value is at most `threshold`, and else to `left_child + 1`.
# A leaf is its own left child, with an infinite threshold. Indices are relative to the tree's root.
NODE_DTYPE = np.dtype(
    [
        ("threshold", np.float64),
        ("column", np.uint32),
        ("left_child", np.uint32),
        ("gain", np.float64),
        ("bitset_index", np.int32),  # of a categorical split; otherwise NONE
        ("cover", np.float32),  # its in-bag row count; in a classification tree, its scaled weight
        ("depth", np.uint16),
        ("missing_goes_right", np.uint8),
    ],
    align=True,
)
# The fields that a node needs only during growth, in fixed-point units.
NODE_STATE_DTYPE = np.dtype(
    [
        ("weight", np.float64),  # its sum of hessians, or of class weights
        ("value", np.float64),
        ("score", np.float64),
        ("lower_bound", np.float64),  # on its subtree's values, from monotonic constraints
        ("upper_bound", np.float64),
        ("path", np.uint64),  # its heap index: 1 for the root, 2·path + is_right for a child
        ("can_split", np.int64),
        ("histogram", np.int64),  # an offset, or NONE
        ("feature", np.int64),  # of its best split
        ("gain", np.float64),
    ]
)
Nodes = Annotated[np.ndarray, make_array_type(NODE_DTYPE, 1)]
NodeStates = Annotated[np.ndarray, make_array_type(NODE_STATE_DTYPE, 1)]

_NODE_BYTES = NODE_DTYPE.itemsize
# A hessian sum of fewer fixed-point units is dominated by rounding error.
_MIN_HESSIAN_UNITS = 256.0
_MIN_VALUE, _MAX_VALUE, _LOWER_BOUND, _UPPER_BOUND = range(4)


class TreeParams(NamedTuple):
    """The hyperparameters of a tree. Those after `max_depth` apply to NEWTON trees."""

    criterion: int
    max_depth: int = MAX_DEPTH
    max_leaf_nodes: int | None = None  # a limit makes growth best-first
    max_features: int | None = None  # the number of columns drawn for each node
    min_samples_leaf: int = 1
    min_hessian: float = 0.0  # the minimum sum of hessians in a leaf
    l2_regularization: float = 0.0
    monotonic_cst: np.ndarray | None = None  # for each column: 1 increasing, -1 decreasing, or 0
    has_random_thresholds: bool = False  # whether each feature offers one random threshold


@dataclass
class GrowingTree(Struct):
    """A tree during growth. Every thread keeps its own identical copy."""

    criterion: int
    max_depth: int
    max_leaf_nodes: int
    is_best_first: bool
    min_samples_leaf: int
    min_hessian: float
    l2_regularization: float

    nodes: Nodes
    bitsets: Bytes2D
    states: NodeStates
    layer_count: int
    totals: Ints2D  # [node * layer_count + layer]: the sum of the node's pairs
    outputs: Floats2D  # [VALUE, GRADIENT or HESSIAN; node], in floating-point units
    splittable_nodes: Ints1D  # a stack of the leaves that have a split with positive gain
    histograms: Ints1D  # the offsets of all histograms that nodes may own
    free_histograms: Ints1D  # a stack of those that no node owns
    min_histogram_rows: int  # smaller nodes are searched with compact histograms

    splittable_count: int = 0
    free_count: int = 0
    l2_units: float = 0.0  # `l2_regularization` in fixed point
    min_hessian_units: float = 0.0  # `min_hessian` in fixed point


@compiled
def add_leaf(
    tree: GrowingTree,
    rows: TrainingRows,
    index: int,
    depth: int,
    lower_bound: float,
    upper_bound: float,
) -> None:
    """Initialize node `index` as a leaf from `tree.totals`, with its value clipped to bounds."""
    node, state, totals, outputs = tree.nodes[index], tree.states[index], tree.totals, tree.outputs
    node["threshold"], node["column"], node["left_child"], node["depth"] = np.inf, 0, index, depth
    node["gain"], node["bitset_index"], node["missing_goes_right"] = 0.0, NONE, 0
    state["lower_bound"], state["upper_bound"], state["histogram"] = lower_bound, upper_bound, NONE
    if tree.criterion == NEWTON:
        tree.l2_units = min(tree.l2_regularization * rows.hessian_scale, 1e100)
        tree.min_hessian_units = max(tree.min_hessian * rows.hessian_scale, _MIN_HESSIAN_UNITS)
        G, row_count = float(totals[index, 0]), totals[index, 1] >> rows.count_shift
        H = float(totals[index, 1] - (row_count << rows.count_shift))
        # Only the root can have H below the minimum.
        value = -G / (H + tree.l2_units) if tree.min_hessian_units <= H else 0.0
        value = min(max(value, lower_bound), upper_bound)
        state["weight"], state["value"], state["score"] = H, value, -G * value
        node["cover"] = row_count
        can_split = row_count >= 2 * tree.min_samples_leaf and 2 * tree.min_hessian_units <= H
        outputs[VALUE, index] = value * rows.hessian_scale / rows.gradient_scale
        outputs[GRADIENT, index] = G / rows.gradient_scale
        outputs[HESSIAN, index] = H / rows.hessian_scale
    else:
        W = square_sum = max_weight = 0.0
        for k in range(2 * index * tree.layer_count, 2 * (index + 1) * tree.layer_count):
            weight = float(totals[k >> 1, k & 1])
            W += weight
            square_sum += weight * weight
            max_weight = max(max_weight, weight)
        node["cover"] = state["weight"] = W
        state["score"] = square_sum / W if tree.criterion == GINI else max_weight
        can_split = max_weight < W
    state["can_split"] = can_split and depth < tree.max_depth


@Kernel
def clip_to_monotonic(
    nodes: Nodes, monotonic_cst: Ints1D, values: Floats1D, bounds: Floats2D
) -> None:
    """Enforce monotonic constraints on leaf values that a loss has changed after growth.

    Where the values on the two sides of a constrained split overlap, both sides are clipped to the
    midpoint of the overlap.

    Args:
        nodes: The nodes of one tree.
        monotonic_cst: For each column, 1 for increasing, -1 for decreasing, or 0.
        values: The value of each node, which is updated in place.
        bounds: A buffer of shape (4, len(values)).
    """
    for i in range(len(values) - 1, -1, -1):  # children come after their parents
        left, sign = np.int64(nodes[i]["left_child"]), monotonic_cst[nodes[i]["column"]]
        bounds[_LOWER_BOUND, i], bounds[_UPPER_BOUND, i] = -np.inf, np.inf
        bounds[_MIN_VALUE, i] = bounds[_MAX_VALUE, i] = values[i]
        if left == i:
            continue
        low_child, high_child = left + (sign < 0), left + (sign >= 0)
        midpoint = (bounds[_MAX_VALUE, low_child] + bounds[_MIN_VALUE, high_child]) / 2
        if sign and bounds[_MAX_VALUE, low_child] > bounds[_MIN_VALUE, high_child]:
            bounds[_MAX_VALUE, low_child] = bounds[_UPPER_BOUND, low_child] = midpoint
            bounds[_MIN_VALUE, high_child] = bounds[_LOWER_BOUND, high_child] = midpoint
        bounds[_MIN_VALUE, i] = min(bounds[_MIN_VALUE, low_child], bounds[_MIN_VALUE, high_child])
        bounds[_MAX_VALUE, i] = max(bounds[_MAX_VALUE, low_child], bounds[_MAX_VALUE, high_child])

    for i in range(len(values)):
        left = np.int64(nodes[i]["left_child"])
        lower_bound, upper_bound = bounds[_LOWER_BOUND, i], bounds[_UPPER_BOUND, i]
        values[i] = min(max(values[i], lower_bound), upper_bound)
        if left == i:
            continue
        for child in range(left, left + 2):
            for bound in (_LOWER_BOUND, _UPPER_BOUND):
                bounds[bound, child] = min(max(bounds[bound, child], lower_bound), upper_bound)


class Forest(NamedTuple):
    """Concatenated trees. Tree t has the nodes from `node_offsets[t]` to `node_offsets[t + 1]`."""

    nodes: np.ndarray
    bitsets: np.ndarray  # bit b of a row: whether bin b, which is category b - 1, goes right
    values: np.ndarray  # [node, output]: what a leaf adds to the score
    node_offsets: np.ndarray
    bitset_offsets: np.ndarray

    @property
    def tree_count(self) -> int:
        return len(self.node_offsets) - 1

    def slice_trees(self, start: int, stop: int) -> Forest:
        """Return a copy of the trees from `start` to `stop`."""
        node_offsets = self.node_offsets[start : stop + 1]
        bitset_offsets = self.bitset_offsets[start : stop + 1]
        return Forest(
            self.nodes[node_offsets[0] : node_offsets[-1]].copy(),
            self.bitsets[bitset_offsets[0] : bitset_offsets[-1]].copy(),
            self.values[node_offsets[0] : node_offsets[-1]].copy(),
            node_offsets - node_offsets[0],
            bitset_offsets - bitset_offsets[0],
        )

    def get_tree_indices(self) -> np.ndarray:
        """Return the index of each node's tree."""
        return np.repeat(np.arange(self.tree_count), np.diff(self.node_offsets))


class ForestBuilder:
    """Accumulates copies of the trees that are grown in the buffers `nodes` and `bitsets`."""

    def __init__(self, nodes: np.ndarray, bitsets: np.ndarray) -> None:
        # Bytes are faster to slice and append than structured arrays.
        self._node_buffer = nodes.view(np.uint8).data
        self._bitset_buffer = bitsets.ravel().data
        self._bitset_bytes = bitsets.shape[1]
        self._nodes, self._bitsets = bytearray(), bytearray()
        self._node_offsets, self._bitset_offsets = [0], [0]

    def append_tree(self, node_count: int, bitset_count: int) -> None:
        """Copy the first `node_count` nodes and `bitset_count` bitsets from the buffers."""
        self._nodes += self._node_buffer[: node_count * _NODE_BYTES]
        self._bitsets += self._bitset_buffer[: bitset_count * self._bitset_bytes]
        self._node_offsets.append(self._node_offsets[-1] + node_count)
        self._bitset_offsets.append(self._bitset_offsets[-1] + bitset_count)

    def build_forest(self, values: Sequence[np.ndarray], first_tree: int = 0) -> Forest:
        """Return `len(values)` trees from `first_tree` on, with `values` as their node values."""
        trees, width = slice(first_tree, first_tree + len(values) + 1), self._bitset_bytes
        node_offsets = np.array(self._node_offsets[trees])
        bitset_offsets = np.array(self._bitset_offsets[trees])
        nodes = self._nodes[node_offsets[0] * _NODE_BYTES : node_offsets[-1] * _NODE_BYTES]
        bitsets = self._bitsets[bitset_offsets[0] * width : bitset_offsets[-1] * width]
        return Forest(
            np.frombuffer(nodes, NODE_DTYPE),
            np.frombuffer(bitsets, np.uint8).reshape(bitset_offsets[-1] - bitset_offsets[0], width),
            np.concatenate(values).reshape(node_offsets[-1] - node_offsets[0], -1),
            node_offsets - node_offsets[0],
            bitset_offsets - bitset_offsets[0],
        )
