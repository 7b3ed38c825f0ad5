"""The tree growers that the boosting loops call, and the memory that they allocate for a fit."""

import math
from dataclasses import replace

import numpy as np

from algorithms.engine.binning import BinnedData
from algorithms.engine.gradients import add_leaf_values
from algorithms.engine.growth import Workspace, grow_trees
from algorithms.engine.histogram import (
    CHUNK_WORDS,
    FEATURE_STRIDE,
    CompactHistogram,
    HistogramBuilder,
    list_sparse_cells,
)
from algorithms.engine.jit.threads import MIN_PARALLEL_ITERATIONS, ThreadPool, get_thread_range
from algorithms.engine.rows import CHUNK_ROWS, IN_BAG_COUNT, SEED, TrainingRows, compute_count_shift
from algorithms.engine.sampling import draw_rows
from algorithms.engine.splitting import Splitter
from algorithms.engine.tree import (
    GRADIENT,
    HESSIAN,
    NEWTON,
    NODE_DTYPE,
    NODE_STATE_DTYPE,
    VALUE,
    ForestBuilder,
    GrowingTree,
    TreeParams,
    clip_to_monotonic,
)
from algorithms.engine.weights import sum_class_weights, write_class_pairs

_CACHE_LINE_BYTES = 64
# Best-first growth keeps a histogram for each splittable node, up to this total size.
_MAX_HISTOGRAM_BYTES = 2**27
# Adding a row to a compact histogram takes as long as clearing and scanning this many bins.
_BINS_PER_COMPACT_ROW = 3
_COLLAPSED_HISTOGRAM_SIZE = 8  # three entries and their zero padding


class TreeGrower:
    """Grows any number of trees on one binned matrix.

    Attributes:
        trees: The structure of all trees grown so far.
        leaves: Each row's leaf in the last tree.
    """

    def __init__(
        self,
        data: BinnedData,
        params: TreeParams,
        pool: ThreadPool,
        weight: np.ndarray | None,
        labels: np.ndarray | None,
    ) -> None:
        workspaces = allocate_workspaces(data, params, pool, weight, labels)
        self._rows, self._tree, self._pool = workspaces[0].rows, workspaces[0].tree, pool
        self.trees = ForestBuilder(self._tree.nodes, self._tree.bitsets)
        self.leaves = self._rows.leaves
        self._pairs = self._rows.float_pairs[: len(self.leaves)]
        self._workspace = self._serial_workspace = workspaces[0].pack()
        if pool.thread_count > 1:
            self._serial_workspace = _to_serial_workspace(workspaces[0]).pack()
        # With few rows, the workers have no task between trees, so they wait inside the kernel.
        self._has_persistent_workers = len(self.leaves) < MIN_PARALLEL_ITERATIONS
        self._worker_arguments = [
            (workspace.pack(), self._has_persistent_workers) for workspace in workspaces[1:]
        ]
        if self._has_persistent_workers:
            pool.start_workers(grow_trees, self._worker_arguments)

    def _run_kernel(self) -> int:
        """Grow a tree and append it to `trees`; return its node count."""
        if self._pool.thread_count == 1 or self._pool.is_contended():
            node_count, bitset_count = grow_trees(self._serial_workspace, False)
        else:
            if not self._has_persistent_workers:
                self._pool.start_workers(grow_trees, self._worker_arguments)
            node_count, bitset_count = self._pool.run_monitored(grow_trees, self._workspace, False)
        self._rows.sampling[SEED] += 1
        self.trees.append_tree(node_count, bitset_count)
        return node_count


class GradientTreeGrower(TreeGrower):
    """Grows trees under the NEWTON criterion. Fill `derivatives`, then call `grow_tree`.

    Args:
        data: The binned matrix.
        params: The trees' hyperparameters.
        pool: The threads to use.
        weight: The row weights, which multiply `derivatives`; None for equal weights.
        subsample: The fraction of the rows that `resample_rows` draws.
        seed: The seed of the first tree's draws. It is incremented for each tree.

    Attributes:
        derivatives: Each row's gradient and hessian, of shape (rows, 2).
        params: The `params` argument.
    """

    def __init__(
        self,
        data: BinnedData,
        params: TreeParams,
        pool: ThreadPool,
        weight: np.ndarray | None = None,
        subsample: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.params = params
        if weight is not None:  # scale the weights to about 1, so that their squares are finite
            scale = 2.0 ** (math.frexp(weight.max())[1] - 1)  # a power of two divides exactly
            params = params._replace(
                min_hessian=params.min_hessian / scale,
                l2_regularization=params.l2_regularization / scale,
            )
            weight = weight if scale == 1 else weight / scale
        super().__init__(data, params, pool, weight, None)
        self.derivatives, self._sampling = self._pairs, self._rows.sampling
        self._sampling[SEED] = seed
        self._sampling[IN_BAG_COUNT] = max(1, int(subsample * len(self.leaves)))

    @property
    def in_bag_rows(self) -> np.ndarray:
        """The indices of the rows that trees are currently fitted to."""
        count = self._sampling[IN_BAG_COUNT]
        return np.arange(count) if count == len(self.leaves) else self._rows.bag[:count]

    @property
    def node_sums(self) -> np.ndarray:
        """G and H of each node of the last tree, up to a common factor, of shape (2, nodes)."""
        return self._tree.outputs[GRADIENT : HESSIAN + 1, : self._node_count]

    def resample_rows(self) -> None:
        """Draw a new `subsample` of the rows for the next trees."""
        if self._sampling[IN_BAG_COUNT] < len(self.leaves):
            draw_rows(self._rows.bag, self._sampling[IN_BAG_COUNT], self._sampling[SEED])

    def grow_tree(self) -> np.ndarray:
        """Grow a tree, overwriting `derivatives`. Return each node's Newton step, −G/(H + λ)."""
        self._node_count = self._run_kernel()
        return self._tree.outputs[VALUE, : self._node_count].copy()

    def grow_regression_tree(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Grow a least-squares tree on `counts` copies of each row. Return each node's mean `y`."""
        in_bag, bag = np.flatnonzero(counts > 0), self._rows.bag
        self._sampling[IN_BAG_COUNT] = len(in_bag)
        bag[: len(in_bag)], bag[len(in_bag) :] = in_bag, np.flatnonzero(counts == 0)
        self.derivatives[:, 0], self.derivatives[:, 1] = -counts * y, counts
        return self.grow_tree()

    def update_scores(self, scores: np.ndarray, steps: np.ndarray) -> None:
        """Clip the nodes' `steps` in place to the monotonic constraints; add them to `scores`."""
        if self.params.monotonic_cst is not None:
            buffer = np.empty((4, len(steps)))
            clip_to_monotonic(self._tree.nodes, self.params.monotonic_cst, steps, buffer)
        self._pool.run_on_rows(add_leaf_values, len(scores), steps, self.leaves, scores)


class ClassificationTreeGrower(TreeGrower):
    """Grows trees under the GINI or the ERROR criterion.

    Args:
        data: The binned matrix.
        params: The trees' hyperparameters.
        pool: The threads to use.
        labels: Each row's class index. It must be ascending if there are more than two classes.
    """

    def __init__(
        self, data: BinnedData, params: TreeParams, pool: ThreadPool, labels: np.ndarray
    ) -> None:
        if labels.max() > 1 and (labels[1:] < labels[:-1]).any():
            raise ValueError("labels must be sorted if there are more than two classes.")
        super().__init__(data, params, pool, None, labels)
        self._labels, self._class_count = labels, int(labels.max()) + 1

    def grow_tree(self, weight: np.ndarray) -> np.ndarray:
        """Grow a tree on the row weights `weight`. Return the class weights [leaf, class]."""
        write_class_pairs(weight, self._labels, self._pairs)
        partial_sums = np.zeros((4, self._run_kernel(), self._class_count))
        # Sum in floating point: logarithms need the small weights, which fixed point rounds away.
        sum_class_weights(weight, self.leaves, self._labels, partial_sums)
        return partial_sums.sum(axis=0)


def allocate_workspaces(
    data: BinnedData,
    params: TreeParams,
    pool: ThreadPool,
    weight: np.ndarray | None,
    labels: np.ndarray | None,
) -> list[Workspace]:
    """Return a workspace for each thread of `pool`. `labels` is None for gradient trees."""
    thread_count = pool.thread_count
    layer_count = 1 if labels is None else int(labels.max()) // 2 + 1
    narrow_count, bin_counts = len(data.narrow_bins), data.features["bin_count"]
    mean_bins = int(bin_counts[:narrow_count].mean()) if narrow_count else 2**50
    trees = [_allocate_tree(data, params, layer_count, mean_bins) for _ in range(thread_count)]
    rows = _allocate_rows(data, len(trees[0].nodes), layer_count, pool, weight, labels)

    # A layer of `sums` holds the nodes' histograms, then each thread's partial histogram, then each
    # thread's scratch space: a compact, a sorted and a collapsed histogram of one feature.
    histogram_size = narrow_count * FEATURE_STRIDE
    feature_size = int(bin_counts.max()) // 4 * 4 + 8
    scratch_size = 2 * feature_size + _COLLAPSED_HISTOGRAM_SIZE
    partial_histograms = histogram_size * (len(trees[0].histograms) + np.arange(thread_count))
    first_scratch = int(partial_histograms[-1]) + histogram_size
    layer_stride = first_scratch + scratch_size * thread_count
    sums = _allocate_aligned_pairs(layer_count * layer_stride)
    cell_offsets, cells = list_sparse_cells(data)
    gains = np.zeros((2, len(bin_counts)))

    workspaces = []
    for thread, tree in enumerate(trees):
        narrow_features = _get_narrow_feature_range(data, thread, thread_count)
        wide_features = range(narrow_count + thread, len(bin_counts), thread_count)
        builder = HistogramBuilder(
            sums,
            layer_count,
            layer_stride,
            first_feature=narrow_features.start,
            stop_feature=narrow_features.stop,
            partial_histograms=partial_histograms,
            min_row_parallel_rows=min(32, narrow_count // 4) * mean_bins,
            cell_offsets=cell_offsets,
            cells=cells,
            chunk_pairs=_allocate_aligned_pairs(CHUNK_ROWS),
            chunk_words=np.empty((CHUNK_WORDS, CHUNK_ROWS + 8), np.uint64),
        )
        features = np.array([*narrow_features, *wide_features], np.int64)
        scratch = first_scratch + scratch_size * thread
        splitter = _allocate_splitter(data, params, builder, scratch, feature_size, features, gains)
        workspaces.append(Workspace(data, replace(rows, thread=thread), builder, splitter, tree))
    return workspaces


def _to_serial_workspace(workspace: Workspace) -> Workspace:
    """Return a view of the first thread's `workspace` that grows the same trees by itself."""
    data, rows, layer_count = workspace.data, workspace.rows, workspace.tree.layer_count
    return replace(
        workspace,
        rows=replace(
            rows, thread_count=1, spans=rows.spans[:2], root_sums=rows.root_sums[:layer_count]
        ),
        builder=replace(workspace.builder, stop_feature=len(data.narrow_bins)),
        splitter=replace(workspace.splitter, thread_features=np.arange(len(data.features))),
    )


def _get_narrow_feature_range(data: BinnedData, thread: int, thread_count: int) -> range:
    """Return the range of `thread`. The last thread gets all sparse features, which share cells."""
    start, stop = get_thread_range(len(data.narrow_bins), thread, thread_count)
    is_last = thread + 1 == thread_count
    return range(min(start, data.dense_count), stop if is_last else min(stop, data.dense_count))


def _allocate_tree(
    data: BinnedData, params: TreeParams, layer_count: int, mean_bins: int
) -> GrowingTree:
    row_count, histogram_size = data.narrow_bins.shape[1], len(data.narrow_bins) * FEATURE_STRIDE
    possible_leaves = min(
        2 ** min(params.max_depth, 32), max(1, row_count // params.min_samples_leaf)
    )
    leaf_count = min(possible_leaves, params.max_leaf_nodes or possible_leaves)
    node_count, is_best_first = 2 * leaf_count - 1, leaf_count < possible_leaves
    if is_best_first:
        max_histograms = _MAX_HISTOGRAM_BYTES // (16 * histogram_size or 1) + 1
        histogram_count = min(leaf_count, max_histograms) + 2
    else:
        histogram_count = min(params.max_depth, row_count.bit_length()) + 3
    bitset_bits = int((data.features["bin_count"] * data.features["is_categorical"]).max())
    return GrowingTree(
        params.criterion,
        params.max_depth,
        max_leaf_nodes=leaf_count,
        is_best_first=is_best_first,
        min_samples_leaf=min(params.min_samples_leaf, row_count),
        min_hessian=float(params.min_hessian),
        l2_regularization=float(params.l2_regularization),
        nodes=np.zeros(node_count, NODE_DTYPE),
        bitsets=np.zeros((leaf_count, math.ceil(bitset_bits / 8)), np.uint8),
        states=np.zeros(node_count, NODE_STATE_DTYPE),
        layer_count=layer_count,
        totals=np.zeros((node_count * layer_count, 2), np.int64),
        outputs=np.zeros((3, node_count)),
        splittable_nodes=np.zeros(leaf_count, np.int64),
        histograms=histogram_size * np.arange(histogram_count),
        free_histograms=np.zeros(histogram_count, np.int64),
        min_histogram_rows=mean_bins // _BINS_PER_COMPACT_ROW,
    )


def _allocate_rows(
    data: BinnedData,
    node_count: int,
    layer_count: int,
    pool: ThreadPool,
    weight: np.ndarray | None,
    labels: np.ndarray | None,
) -> TrainingRows:
    row_count = data.narrow_bins.shape[1]
    pairs = _allocate_aligned_pairs(row_count + row_count % 2)
    return TrainingRows(
        thread=0,
        thread_count=pool.thread_count,
        barrier=pool.barrier,
        float_pairs=pairs.view(np.float64),
        pairs=pairs,
        weight=np.empty(0) if weight is None else weight,
        row_layers=np.empty(0, np.uint32) if labels is None or layer_count == 1 else labels // 2,
        sampling=np.array([0, row_count], np.int64),
        bag=np.zeros(row_count, np.uint32),
        order=np.zeros(2 * row_count, np.uint32),
        spans=np.zeros((2 * pool.thread_count, node_count, 2), np.int64),
        leaves=np.zeros(row_count, np.uint32),
        chunk_sums=np.zeros((math.ceil(row_count / CHUNK_ROWS), 3)),
        root_sums=np.zeros((pool.thread_count * layer_count, 2), np.int64),
        count_shift=compute_count_shift(row_count),
    )


def _allocate_splitter(
    data: BinnedData,
    params: TreeParams,
    builder: HistogramBuilder,
    scratch_offset: int,
    feature_size: int,
    thread_features: np.ndarray,
    gains: np.ndarray,
) -> Splitter:
    row_count, column_count = data.narrow_bins.shape[1], len(data.features)
    max_bins = int(data.features["bin_count"].max())
    signs = np.zeros(column_count) if params.monotonic_cst is None else params.monotonic_cst
    compact = CompactHistogram(
        builder.sums,
        builder.layer_count,
        builder.layer_stride,
        offset=scratch_offset,
        row_indices=np.empty(row_count, np.uint32),
        row_pairs=np.empty((row_count, 2), np.int64),
        row_layer_offsets=np.zeros(row_count, np.int64),
        row_entries=np.empty(row_count, np.uint32),
        bitmap=np.zeros((max_bins // 64 + 1, 2), np.int64),
        entry_bins=np.zeros(max_bins, np.uint32),
    )
    return Splitter(
        builder.sums,
        builder.layer_count,
        builder.layer_stride,
        monotonic_cst=signs[data.features["column"]].astype(np.int64),
        max_features=min(params.max_features or column_count, column_count),
        has_random_thresholds=params.has_random_thresholds,
        thread_features=thread_features,
        gains=gains,
        is_column_drawn=np.ones(column_count, np.uint8),
        left_sums=np.zeros((builder.layer_count, 2), np.int64),
        goes_right=np.zeros(max_bins, np.uint8),
        compact=compact,
        collapsed_offset=scratch_offset + 2 * feature_size,
        sorted_offset=scratch_offset + feature_size,
        hessian_mask=2 ** compute_count_shift(row_count) - 1 if params.criterion == NEWTON else 0,
        sort_keys=np.zeros(max_bins),
        ranked_entries=np.zeros(max_bins, np.uint32),
    )


def _allocate_aligned_pairs(count: int) -> np.ndarray:
    """Return zeros of shape (`count`, 2) that start on a cache line."""
    memory = np.zeros(2 * count + _CACHE_LINE_BYTES // 8, np.int64)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES // 8
    return memory[start : start + 2 * count].reshape(count, 2)
