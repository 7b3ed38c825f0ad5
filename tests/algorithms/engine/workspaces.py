"""Tables and workspaces for the tests of the engine's parts."""

import numpy as np

from algorithms.engine.binning import bin_matrix
from algorithms.engine.grower import allocate_workspaces
from algorithms.engine.growth import grow_trees
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.rows import IN_BAG_COUNT
from algorithms.engine.sampling import draw_rows


def make_mixed_table(row_count, column_count, seed):
    """Return X with dense, sparse and wide columns, a target, and a categorical mask."""
    rng = np.random.default_rng(seed)
    generators = [
        lambda: rng.normal(size=row_count),
        lambda: rng.integers(0, 5, row_count),
        lambda: rng.integers(0, 600, row_count),
        lambda: rng.integers(1, 9, row_count) * (rng.uniform(size=row_count) < 0.1),
    ]
    selected = rng.choice(4, column_count, p=[0.2, 0.15, 0.15, 0.5])
    X = np.column_stack([generators[kind]() for kind in selected]).astype(float)
    y = np.sin(X[:, :8]).sum(axis=1) + rng.normal(size=row_count)
    X[:, ::2][rng.uniform(size=X[:, ::2].shape) < 0.05] = np.nan
    return X, y, (selected > 0) & (rng.uniform(size=column_count) < 0.3)


def grow_with_workspace(
    X, pairs, categorical, params, max_bins=255, labels=None, in_bag_count=None
):
    """Grow one tree. Return the workspace as the kernel left it, and the tree's nodes."""
    data = bin_matrix(X, categorical, max_bins, None, ThreadPool())
    (workspace,) = allocate_workspaces(data, params, ThreadPool(), None, labels)
    workspace.rows.float_pairs[: len(X)] = pairs
    if in_bag_count:
        workspace.rows.sampling[IN_BAG_COUNT] = in_bag_count
        draw_rows(workspace.rows.bag, in_bag_count, 0)
    node_count, _ = grow_trees(workspace.pack(), False)
    return workspace, workspace.tree.nodes[:node_count]
