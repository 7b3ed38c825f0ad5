import tracemalloc

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from algorithms import GradientBoostingClassifier
from algorithms.engine.sampling import draw_rows
from examples.tree import TreeOptions, grow_tree
from tests.algorithms.tables import make_table


def create_model(n_estimators, **params):
    return GradientBoostingClassifier(
        n_estimators, multi_strategy="multi_output_tree", random_state=0, **params
    )


def find_leaf_paths(node, X):
    if node.split is None:
        return np.full(len(X), node.path)
    left, right = (find_leaf_paths(child, X) for child in node.children)
    return np.where(node.split.is_left(X), left, right)


@pytest.mark.parametrize("class_count", [3, 7])
@pytest.mark.parametrize(("subsample", "max_step"), [(1.0, 4.0), (0.7, 0.3)])
def test_rounds_match_the_formulas_with_the_numpy_grower(class_count, subsample, max_step):
    X, y = make_table(150, class_count, column_count=4, distinct=16)
    weight = np.random.default_rng(0).lognormal(size=len(y))
    params = {"max_depth": 2, "min_samples_leaf": 10, "l2_regularization": 0.5}
    model = create_model(
        6, learning_rate=0.4, max_bins=None, subsample=subsample, max_step=max_step, **params
    ).fit(X, y, weight)

    seed = np.random.RandomState(0).randint(2**62, dtype=np.int64)
    rng, order = np.random.default_rng(seed), np.empty(len(y), np.uint32)
    raw = np.tile(np.log(np.bincount(y, weight)), (len(y), 1))
    for round_index, actual in enumerate(model.staged_predict_proba(X)):
        draw_rows(order, int(subsample * len(y)), seed + round_index)
        bag = order[: int(subsample * len(y))]
        p = softmax(raw, axis=1)
        g, h = (p - np.eye(class_count)[y]) * weight[:, None], p * (1 - p) * weight[:, None]
        sketch = np.column_stack([g @ rng.standard_normal(class_count), h.sum(axis=1)])
        leaves = find_leaf_paths(grow_tree(X[bag], sketch[bag], TreeOptions(**params)), X)
        for leaf in np.unique(leaves):
            rows = bag[leaves[bag] == leaf]
            step = -0.4 * g[rows].sum(axis=0) / (h[rows].sum(axis=0) + 0.5)
            raw[leaves == leaf] += np.clip(step, -max_step, max_step)
        assert_allclose(actual, softmax(raw, axis=1), atol=1e-10)


def test_log_loss_on_digits_is_below_that_of_one_tree_per_class():
    X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    shared = {"learning_rate": 0.2, "max_depth": 5}
    models = [
        create_model(300, l2_regularization=1, **shared),
        GradientBoostingClassifier(100, l2_regularization=1, **shared),
        LGBMClassifier(n_estimators=100, reg_lambda=1, n_jobs=1, verbose=-1, **shared),
    ]
    losses = [log_loss(y_test, model.fit(X, y).predict_proba(X_test)) for model in models]
    assert losses[0] < min(losses[1:])


def test_two_classes_give_the_default_model():
    X, y = make_table(200, 2)
    expected = GradientBoostingClassifier(5).fit(X, y).predict_proba(X)
    assert_array_equal(create_model(5).fit(X, y).predict_proba(X), expected)


@pytest.mark.parametrize("row_count", [20_000, 110_000])
def test_predictions_do_not_depend_on_the_thread_count(row_count):
    X, y = make_table(row_count, 4, missing=0.05)
    params = {"max_depth": 5, "subsample": 0.8, "splitter": "random"}
    one, two = (create_model(3, n_jobs=n_jobs, **params).fit(X, y) for n_jobs in (1, 2))
    assert_array_equal(one.predict_proba(X), two.predict_proba(X))


def test_histogram_memory_does_not_grow_with_the_class_count():
    def measure_peak_bytes(class_count):
        X, y = make_table(1000, class_count, column_count=100)
        model = create_model(1, max_depth=None, max_leaf_nodes=31).fit(X, y)  # loads the kernels
        tracemalloc.start()
        try:
            model.fit(X, y)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(100) < 1.2 * measure_peak_bytes(3)
