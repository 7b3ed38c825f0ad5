import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from algorithms import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.predictor import Predictor
from tests.algorithms.engine.workspaces import make_mixed_table


def traverse_tree(tree, row):
    """Return the values of the leaf that `row` reaches, visiting one node at a time."""
    index = 0
    while (node := tree.nodes[index])["left_child"] != index:
        value = row[node["column"]]
        if node["bitset_index"] >= 0:
            bits = np.unpackbits(tree.bitsets[node["bitset_index"]], bitorder="little")
            is_right = bits[int(value) + 1 if value in np.arange(len(bits) - 1) else 0]
        else:
            is_right = node["missing_goes_right"] if np.isnan(value) else value > node["threshold"]
        index = node["left_child"] + is_right
    return tree.values[index]


@pytest.mark.parametrize(
    ("model", "output_count"),
    [
        (GradientBoostingRegressor(4, max_depth=1), 1),
        (GradientBoostingRegressor(3, max_depth=5, max_bins=None), 1),
        (GradientBoostingRegressor(2, max_depth=None, max_leaf_nodes=60), 1),
        (GradientBoostingRegressor(2, min_samples_leaf=999), 1),
        (GradientBoostingClassifier(2), 3),
        (AdaBoostClassifier(3, max_depth=4), 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("with_categories", [False, True])
def test_block_traversal_matches_row_by_row_traversal(model, output_count, with_categories):
    X, y, _ = make_mixed_table(540, 8, seed=1)
    categorical = np.flatnonzero(np.nanmin(X, axis=0) == 0)[:3] if with_categories else None
    target = np.exp(3 * y) if output_count == 1 else np.floor(y) % 3  # outliers unbalance the trees
    forest = model.set_params(categorical_features=categorical).fit(X, target)._forest
    special_values = np.random.default_rng(0).choice(
        [np.nan, np.inf, -np.inf, -0.0, -1, 0.5, 1e9], X.shape
    )
    X = np.where(np.random.default_rng(1).uniform(size=X.shape) < 0.1, special_values, X)

    trees = [forest.slice_trees(t, t + 1) for t in range(forest.tree_count)]
    expected = np.array([[traverse_tree(tree, row) for tree in trees] for row in X])
    expected = expected.reshape(len(X), -1, output_count).sum(axis=1).T
    for row_count, thread_count in [(1, 1), (17, 1), (540, 1), (540, 2)]:
        actual = np.zeros((output_count, row_count))
        with ThreadPool(thread_count) as pool:
            Predictor(forest, 8).add_predictions(actual, X[:row_count], pool)
        assert_allclose(actual, expected[:, :row_count], rtol=1e-12, atol=1e-12)


def test_pickle_excludes_the_compiled_layout(tmp_path):
    X, y, categorical = make_mixed_table(300, 8, seed=1)
    model = GradientBoostingRegressor(5, categorical_features=categorical).fit(X, y)
    expected = model.predict(X)
    assert b"numba" not in pickle.dumps(model)
    joblib.dump(model, tmp_path / "model")
    assert_array_equal(joblib.load(tmp_path / "model", mmap_mode="r").predict(X), expected)
