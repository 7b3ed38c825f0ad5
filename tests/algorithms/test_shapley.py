"""TreeSHAP against the definition of Shapley values, and against LightGBM's."""

from itertools import combinations
from math import comb

import lightgbm
import numpy as np
import pytest
from scipy.special import expit, softmax

from algorithms import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)
from algorithms.shapley import Tree, TreeExplainer, create_explainer

COLUMN_COUNT = 5


def make_data(class_count=0, row_count=300):
    """Column 0 is a category, column 1 has missing values, and column 4 is constant."""
    random = np.random.default_rng(0)
    X = random.normal(size=(row_count, COLUMN_COUNT))
    X[:, 0], X[:, 4] = random.integers(0, 12, row_count), 1
    y = X[:, 0] % 3 * X[:, 1] + np.sin(3 * X[:, 2]) * X[:, 3] + random.normal(0, 0.3, row_count)
    X[::6, 1] = X[::17, 0] = np.nan
    if class_count:
        y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
    return X, y


def compute_expected_leaf(tree, row, known, index=0):
    """Follow `row` at splits on the `known` columns, and average over both children at others."""
    node = tree.nodes[index]
    left = int(node["left_child"])
    if left == index:
        return tree.values[index]
    if node["column"] not in known:
        covers = tree.nodes["cover"][left : left + 2].astype(float)
        children = [compute_expected_leaf(tree, row, known, left + side) for side in (0, 1)]
        return np.average(children, axis=0, weights=covers)
    value = row[node["column"]]
    if node["bitset_index"] >= 0:
        bit = 0 if np.isnan(value) else int(value) + 1
        goes_right = tree.bitsets[node["bitset_index"], bit // 8] >> bit % 8 & 1
    else:
        goes_right = node["missing_goes_right"] if np.isnan(value) else value > node["threshold"]
    return compute_expected_leaf(tree, row, known, left + int(goes_right))


def compute_brute_force(estimator, row):
    """Return the Shapley values [output, column] of the estimator's summed leaves."""
    forest, output_count = estimator._forest, len(estimator._baseline)
    trees = [forest.slice_trees(index, index + 1) for index in range(forest.tree_count)]
    subset_values = {}
    for size in range(COLUMN_COUNT + 1):
        for known in combinations(range(COLUMN_COUNT), size):
            leaves = np.concatenate([compute_expected_leaf(tree, row, known) for tree in trees])
            subset_values[frozenset(known)] = leaves.reshape(-1, output_count).sum(axis=0)
    result = np.zeros((output_count, COLUMN_COUNT))
    for known, value in subset_values.items():
        for column in set(range(COLUMN_COUNT)) - known:
            weight = 1 / (COLUMN_COUNT * comb(COLUMN_COUNT - 1, len(known)))
            result[:, column] += weight * (subset_values[known | {column}] - value)
    return result


@pytest.mark.parametrize(
    ("class_count", "params"),
    [
        (0, {"max_depth": 1}),
        (0, {"max_depth": 8}),  # paths repeat columns
        (0, {"max_depth": None, "max_leaf_nodes": 20, "subsample": 0.7, "splitter": "random"}),
        (2, {"max_depth": 4}),
        (3, {"max_depth": 3}),
        (3, {"max_depth": 4, "multi_strategy": "multi_output_tree"}),
    ],
)
def test_contributions_equal_brute_force_shapley_values(class_count, params):
    X, y = make_data(class_count)
    estimator_class = GradientBoostingClassifier if class_count else GradientBoostingRegressor
    estimator = estimator_class(3, categorical_features=[0], random_state=0, **params).fit(X, y)
    contributions, _ = create_explainer(estimator).explain(X)
    for index in (0, 1, 6, 17, 299):
        expected = compute_brute_force(estimator, X[index])
        np.testing.assert_allclose(contributions[index], expected, atol=1e-10)
    assert not contributions[:, :, 4].any()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        GradientBoostingClassifier(10),
        AdaBoostClassifier(10, max_depth=2),
        AdaBoostClassifier(10, max_depth=2, algorithm="SAMME.R"),
    ],
)
def test_a_classifiers_contributions_add_up_to_its_log_odds(estimator, class_count):
    X, y = make_data(class_count)
    estimator.set_params(categorical_features=[0]).fit(X, y)
    X[:3, 0] = [99, -1, 0.5]  # unknown codes
    contributions, base = create_explainer(estimator).explain(X)
    scores = base + contributions.sum(axis=2)
    actual = expit(scores) if class_count == 2 else softmax(scores, axis=1)
    np.testing.assert_allclose(actual, estimator.predict_proba(X)[:, -scores.shape[1] :], atol=1e-9)


def test_poisson_contributions_add_up_to_the_log_of_the_prediction():
    X, y = make_data()
    estimator = GradientBoostingRegressor(10, loss="poisson").fit(X, np.exp(y / 2))
    contributions, base = create_explainer(estimator).explain(X)
    np.testing.assert_allclose(np.exp(base + contributions.sum(axis=2))[:, 0], estimator.predict(X))


def test_adaboost_r2_is_explained_by_a_mean_that_is_near_its_median():
    X, y = make_data()
    estimator = AdaBoostRegressor(30, max_depth=5, random_state=0).fit(X, y + 100)
    contributions, base = create_explainer(estimator).explain(X)
    errors = (base + contributions.sum(axis=2))[:, 0] - estimator.predict(X)
    assert np.abs(errors).mean() < 0.2 * y.std()


def test_a_deep_tree_equals_lightgbms_contributions():
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 30))
    y = np.exp(X[:, :20].sum(axis=1) / 2)
    params = {"num_leaves": 300, "min_data_in_leaf": 1, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(params, lightgbm.Dataset(X, y), 1)
    nodes = booster.trees_to_dataframe()
    assert nodes["node_depth"].max() > 20
    indexes = {name: index for index, name in enumerate(nodes["node_index"])}
    tree = Tree(
        left=nodes["left_child"].map(indexes).fillna(-1).to_numpy(),
        right=nodes["right_child"].map(indexes).fillna(-1).to_numpy(),
        column=nodes["split_feature"].str.removeprefix("Column_").fillna("0").to_numpy(int),
        threshold=nodes["threshold"].to_numpy(float),
        missing_goes_right=np.zeros(len(nodes)),
        cover=nodes["count"].to_numpy(),
        values=nodes[["value"]].to_numpy(),
    )
    contributions, base = TreeExplainer([tree], np.zeros(1)).explain(X[:200])
    expected = booster.predict(X[:200], pred_contrib=True, num_threads=1)
    np.testing.assert_allclose(np.hstack([contributions[:, 0], base]), expected, atol=1e-8)
