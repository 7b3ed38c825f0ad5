"""Branch-free prediction: traverse the trees of a forest, and sum their leaf values.

The forest is first converted to a layout in which each step takes one comparison. Values become
*keys*: unsigned integers in the same order, with 0 for NaN. A row goes right if
`key - missing_goes_right > threshold`. Subtracting 1 from the key 0 wraps to the maximum, so the
same comparison routes missing values. The key of a category is its bin.

A block of rows takes each step together, so that the processor can overlap their loads. A row that
has reached a leaf stays there, because a leaf is its own left child.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from algorithms.engine.jit.compiler import (
    Bytes1D,
    FeatureMatrix,
    Floats2D,
    Indices1D,
    Ints1D,
    Ints2D,
    Kernel,
    PackedStruct,
    Struct,
    Words1D,
    compiled,
    inlined,
)
from algorithms.engine.jit.intrinsics import prefetch, to_bits
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.tree import Forest, Nodes

_CATEGORICAL = 2  # in `_ForestLayout.kinds`
# Rows of `_ForestLayout.columns`. A *slot* is the index of a column among those that have splits.
# The first two rows are indexed by slot, and the third by column.
_COLUMN, _CATEGORY_COUNT, _SLOT = range(3)
# Rows of `_ForestLayout.trees`. From _FILTER_DEPTH on, rows that have reached a leaf are skipped.
# Bit d of _CATEGORICAL_DEPTHS is set if depth d has a categorical split.
_ROOT, _DEPTH, _FILTER_DEPTH, _CATEGORICAL_DEPTHS = range(4)

_MAX_BLOCK_KEYS = 2**15  # to stay in the cache
_MAX_BLOCK_ROWS = 512
_TILE_ROWS = 16  # rows of X that are converted to keys while the next ones are prefetched
_SIGN_BIT = -(2**63)
_CHILD_SHIFT = np.uint64(32)


@dataclass
class _ForestLayout(Struct):
    """A forest in the form that the traversal reads. Node indices are relative to the forest."""

    thresholds: Words1D  # [node]: a key, or a categorical split's bit offset into `bitsets`
    links: Words1D  # [node]: the left child in the upper half, the key offset in the lower half
    kinds: Bytes1D  # [node]: `missing_goes_right`, or _CATEGORICAL
    bitsets: Bytes1D
    values: Floats2D
    trees: Ints2D
    columns: Ints2D
    slot_count: int
    block_rows: int


class _Node(NamedTuple):
    """One node of a `_ForestLayout`."""

    node_index: np.uint64
    left_child: np.uint64
    key_offset: np.uint32
    kind: np.uint64
    threshold: np.uint64


class Predictor:
    """Evaluates `forest` on matrices of `column_count` columns, reusing its layout."""

    def __init__(self, forest: Forest, column_count: int) -> None:
        self.forest, self._column_count = forest, column_count
        self._layout: tuple[PackedStruct, int, int] | None = None

    def __reduce__(self) -> tuple:
        return Predictor, (self.forest, self._column_count)  # the layout cannot be pickled

    def add_predictions(self, scores: np.ndarray, X: np.ndarray, pool: ThreadPool) -> None:
        """Add the leaf values for the rows of `X` to `scores[output, row]`, using `pool`.

        If a leaf has fewer values than there are outputs, the trees cycle through the outputs.
        """
        self._layout = self._layout or _create_layout(self.forest, self._column_count)
        layout, slot_count, block_rows = self._layout

        def predict_range(start: int, stop: int) -> None:
            keys = np.empty(slot_count * block_rows, np.uint64)
            _predict_rows(layout, X, scores, keys, np.empty(2 * block_rows, np.uint32), start, stop)

        pool.run_on_ranges(predict_range, len(X))


def _create_layout(forest: Forest, column_count: int) -> tuple[PackedStruct, int, int]:
    """Return the layout, its slot count, and its block size in rows."""
    # Arrays that joblib has memory-mapped are read-only, which is a different Numba type.
    nodes, bitsets, values, node_offsets, bitset_offsets = (
        array if array.flags.writeable else array.copy() for array in forest
    )
    columns, bitset_bits = np.zeros((3, column_count), np.int64), 8 * bitsets.shape[1]
    slot_count = _assign_slots(nodes, bitset_bits - 1, columns)
    # An odd number of cache lines per column maps the columns' keys to different cache sets.
    block_rows = min(max(_MAX_BLOCK_KEYS // slot_count, 32), _MAX_BLOCK_ROWS) // 16 * 16 + 8
    layout = _ForestLayout(
        thresholds=np.empty(len(nodes), np.uint64),
        links=np.empty(len(nodes), np.uint64),
        kinds=np.empty(len(nodes), np.uint8),
        bitsets=bitsets.ravel() if bitsets.size else np.zeros(1, np.uint8),
        values=values,
        trees=np.zeros((4, forest.tree_count), np.int64),
        columns=columns,
        slot_count=slot_count,
        block_rows=block_rows,
    ).pack()
    _fill_layout(nodes, node_offsets, bitset_offsets, bitset_bits, layout)
    return layout, slot_count, block_rows


@Kernel
def _assign_slots(nodes: Nodes, category_count: int, columns: Ints2D) -> int:
    """Fill `columns`, and return the slot count. It is at least 1, because leaves read slot 0."""
    root = 0
    for i in range(len(nodes)):
        root = root if nodes[i]["depth"] else i
        if root + nodes[i]["left_child"] != i:  # mark the column with 1 + its category count
            is_categorical = nodes[i]["bitset_index"] >= 0
            columns[_SLOT, nodes[i]["column"]] = 1 + category_count * is_categorical
    slot = 0
    for column in range(columns.shape[1]):
        mark = columns[_SLOT, column]
        if mark:
            columns[_COLUMN, slot], columns[_CATEGORY_COUNT, slot] = column, mark - 1
            columns[_SLOT, column] = slot
            slot += 1
    return max(slot, 1)


@Kernel
def _fill_layout(
    nodes: Nodes,
    node_offsets: Ints1D,
    bitset_offsets: Ints1D,
    bitset_bits: int,
    layout: _ForestLayout,
) -> None:
    thresholds, links, kinds, trees = layout.thresholds, layout.links, layout.kinds, layout.trees
    columns, block_rows = layout.columns, layout.block_rows
    for tree in range(len(node_offsets) - 1):
        root, stop, depth = node_offsets[tree], node_offsets[tree + 1], 0
        for i in range(root, stop):
            node = nodes[i]
            key_offset = columns[_SLOT, node["column"]] * block_rows
            links[i] = (root + node["left_child"]) << 32 | key_offset
            kinds[i] = node["missing_goes_right"]
            thresholds[i] = _encode_number(node["threshold"]) - kinds[i]
            if node["bitset_index"] >= 0:
                kinds[i] = _CATEGORICAL
                trees[_CATEGORICAL_DEPTHS, tree] |= 1 << min(node["depth"], 62)
                thresholds[i] = (bitset_offsets[tree] + node["bitset_index"]) * bitset_bits
            depth = max(depth, node["depth"])
        # Few rows go much deeper than a balanced tree of the same size.
        balanced_depth = int(np.log2(stop - root))
        trees[_ROOT, tree], trees[_DEPTH, tree] = root, depth
        trees[_FILTER_DEPTH, tree] = depth if depth <= balanced_depth + 4 else balanced_depth + 1


@inlined
def _encode_number(value: float) -> np.uint64:
    bits = to_bits(value + 0.0)  # −0 becomes 0
    return np.uint64((bits ^ ((bits >> 63) | _SIGN_BIT)) * (value == value))


@inlined
def _encode_category(code: float, category_count: int) -> np.uint64:
    is_known = (code >= 0) & (code < category_count) & (code == np.floor(code))
    return np.uint64(int(code + 1 if is_known else 0.0))


@Kernel
def _predict_rows(
    layout: _ForestLayout,
    X: FeatureMatrix,
    scores: Floats2D,
    keys: Words1D,
    buffer: Indices1D,
    start: int,
    stop: int,
) -> None:
    columns, block_rows = layout.columns, layout.block_rows
    for first_row in range(start, stop, block_rows):
        row_count = min(block_rows, stop - first_row)
        for tile_start in range(0, row_count, _TILE_ROWS):
            for slot in range(layout.slot_count):
                column = np.uint64(columns[_COLUMN, slot])
                category_count = columns[_CATEGORY_COUNT, slot]
                prefetch_row = first_row + tile_start + _TILE_ROWS + (2 * slot & _TILE_ROWS - 1)
                for row in (prefetch_row, prefetch_row + 1):
                    prefetch(X, row * X.strides[0] + np.int64(column) * X.strides[1])
                for row in range(tile_start, min(tile_start + _TILE_ROWS, row_count)):
                    value = np.float64(X[np.uint64(first_row + row), column])
                    if category_count:
                        key = _encode_category(value, category_count)
                    else:
                        key = _encode_number(value)
                    keys[np.uint64(slot * block_rows + row)] = key
        _predict_block(layout, keys, buffer[:row_count], buffer[row_count:], scores, first_row)


@compiled
def _predict_block(
    layout: _ForestLayout,
    keys: Words1D,
    row_nodes: Indices1D,
    active_rows: Indices1D,
    scores: Floats2D,
    first_row: int,
) -> None:
    """Traverse all trees. `active_rows` is a buffer for the rows that may not be at a leaf yet."""
    arrays, bitsets = (layout.thresholds, layout.links, layout.kinds, keys), layout.bitsets
    trees, values, output, row_count = layout.trees, layout.values, 0, len(row_nodes)
    for tree in range(trees.shape[1]):
        root, categorical_depths = np.uint32(trees[_ROOT, tree]), trees[_CATEGORICAL_DEPTHS, tree]
        for row in range(row_count):
            row_nodes[row] = root
            active_rows[row] = row
        active_count, first_depth = row_count, 0
        if categorical_depths & 0b111 == 0 and row_count >= _TILE_ROWS:
            _traverse_three_levels(arrays, root, row_nodes)
            first_depth = 3

        for depth in range(first_depth, trees[_DEPTH, tree]):
            if depth >= trees[_FILTER_DEPTH, tree]:
                previous_count, active_count = active_count, 0
                for i in range(previous_count):
                    active_row = active_rows[np.uint64(active_count)] = active_rows[i]
                    node = row_nodes[active_row]
                    child = _find_any_child(arrays, bitsets, node, np.int64(active_row))
                    row_nodes[active_row] = child
                    active_count += child != node
            elif categorical_depths >> min(depth, 62) & 1:
                for row in range(row_count):
                    row_nodes[row] = _find_any_child(arrays, bitsets, row_nodes[row], row)
            else:
                for row in range(row_count):
                    row_nodes[row] = _find_child(keys, row, _read_node(arrays, row_nodes[row]))

        for k in range(values.shape[1]):
            for row in range(row_count):
                scores[np.uint64(output), np.uint64(first_row + row)] += values[row_nodes[row], k]
            output = output + 1 if output + 1 < len(scores) else 0


@inlined
def _traverse_three_levels(arrays: tuple, root: np.uint32, row_nodes: Indices1D) -> None:
    """Evaluate all seven top nodes for every row. That reads keys in order, so it vectorizes."""
    keys, top = arrays[3], _read_node(arrays, root)
    a, b = _read_children(arrays, top)
    aa, ab = _read_children(arrays, a)
    ba, bb = _read_children(arrays, b)
    for row in range(len(row_nodes)):
        via_a = _select_side(keys, row, a, _find_child(keys, row, aa), _find_child(keys, row, ab))
        via_b = _select_side(keys, row, b, _find_child(keys, row, ba), _find_child(keys, row, bb))
        row_nodes[row] = _select_side(keys, row, top, via_a, via_b)


@inlined
def _read_node(arrays: tuple, index: np.uint32 | np.uint64) -> _Node:
    thresholds, links, kinds, _ = arrays
    link, kind = links[index], np.uint64(kinds[index])
    return _Node(np.uint64(index), link >> _CHILD_SHIFT, np.uint32(link), kind, thresholds[index])


@inlined
def _read_children(arrays: tuple, parent: _Node) -> tuple[_Node, _Node]:
    """Return both children of `parent`. For a leaf, return the leaf twice."""
    right_child = parent.left_child + np.uint64(parent.left_child != parent.node_index)
    return _read_node(arrays, parent.left_child), _read_node(arrays, right_child)


@inlined
def _find_child(keys: Words1D, row: int, node: _Node) -> np.uint64:
    """Return the child that `row` goes to, for a numeric split or a leaf."""
    key = keys[node.key_offset + np.uint64(row)]
    return node.left_child + np.uint64(key - node.kind > node.threshold)


@inlined
def _select_side(
    keys: Words1D, row: int, node: _Node, if_left: np.uint64, if_right: np.uint64
) -> np.uint64:
    right_mask = node.left_child - _find_child(keys, row, node)  # all ones if `row` goes right
    return if_left ^ ((if_left ^ if_right) & right_mask)


@inlined
def _find_any_child(arrays: tuple, bitsets: Bytes1D, index: np.uint32, row: int) -> np.uint32:
    """Return the child that `row` goes to. Evaluates both split kinds, to avoid a branch."""
    node = _read_node(arrays, index)
    key, is_categorical = arrays[3][node.key_offset + np.uint64(row)], node.kind >> np.uint64(1)
    bit = (node.threshold + key) * is_categorical
    is_right = np.uint64(key - node.kind > node.threshold)
    is_right ^= (is_right ^ bitsets[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & is_categorical
    return np.uint32(node.left_child + is_right)
