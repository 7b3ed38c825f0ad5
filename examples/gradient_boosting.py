"""Gradient boosting in plain NumPy. Run it with `python -m examples.gradient_boosting`.

The model is a score: a constant plus a sum of trees. Each tree is fitted to the derivatives of the
loss at the current scores. It predicts as `GradientBoostingRegressor` and, for two classes,
`GradientBoostingClassifier` do with `max_bins=None` and `max_step=None`.
"""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_friedman1

from examples.tree import Node, TreeOptions, grow_tree


class Model(NamedTuple):
    """A fitted model. Its score is `baseline` plus `learning_rate` times the sum of the `trees`."""

    baseline: float
    learning_rate: float
    trees: list[Node]


def compute_derivatives(y: np.ndarray, scores: np.ndarray, loss: str) -> np.ndarray:
    """Return each row's gradient and hessian of `loss` with respect to its score."""
    if loss == "squared_error":  # ½ (y − score)²: the gradient is the negative residual
        return np.column_stack([scores - y, np.ones(len(y))])
    probabilities = 1 / (1 + np.exp(-scores))  # "log_loss": the score is the log odds of y = 1
    return np.column_stack([probabilities - y, probabilities * (1 - probabilities)])


def fit_gradient_boosting(
    X: np.ndarray,
    y: np.ndarray,
    n_estimators: int,
    learning_rate: float = 0.1,
    max_depth: int = 3,
    loss: str = "squared_error",
) -> Model:
    """Fit `n_estimators` trees to `X` and `y`. `loss` is "squared_error" or "log_loss"."""
    # 1. Start from the constant with the lowest loss: the mean, or its log odds.
    baseline = y.mean() if loss == "squared_error" else np.log(y.mean() / (1 - y.mean()))
    scores = np.full(len(y), baseline)
    trees = []
    for _ in range(n_estimators):
        # 2. Differentiate each row's loss at its current score.
        derivatives = compute_derivatives(y, scores, loss)

        # 3. Grow a tree whose leaves hold the Newton step −Σ gradient / Σ hessian of their rows.
        #    For squared error, that is the mean residual.
        tree = grow_tree(X, derivatives, TreeOptions("newton", max_depth))
        trees.append(tree)

        # 4. Take a fraction of that step.
        scores += learning_rate * tree.predict(X)
    return Model(baseline, learning_rate, trees)


def predict_scores(model: Model, X: np.ndarray) -> np.ndarray:
    """Return the score that `model` gives each row of `X`: its prediction, or its log odds."""
    scores = np.full(len(X), model.baseline)
    for tree in model.trees:
        scores += model.learning_rate * tree.predict(X)
    return scores


def main() -> None:
    """Fit Friedman's first regression problem, and print the learning curves."""
    X, y = make_friedman1(1120, n_features=5, noise=1.0, random_state=0)
    X_train, y_train, X_test, y_test = X[:120], y[:120], X[120:], y[120:]
    model = fit_gradient_boosting(X_train, y_train, n_estimators=30, learning_rate=0.3, max_depth=2)
    print("trees  train MSE  test MSE")
    for count in (0, 1, 2, 5, 10, 20, 30):
        first_trees = model._replace(trees=model.trees[:count])
        train_error = np.mean((predict_scores(first_trees, X_train) - y_train) ** 2)
        test_error = np.mean((predict_scores(first_trees, X_test) - y_test) ** 2)
        print(f"{count:5}  {train_error:9.2f}  {test_error:8.2f}")


if __name__ == "__main__":
    main()
