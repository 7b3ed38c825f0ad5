"""AdaBoost (SAMME) in plain NumPy. Run it with `python -m examples.adaboost`.

Each round fits a stump to the weighted rows, gives it a vote that grows with its accuracy, and
increases the weights of the rows that it misclassified. It predicts as `AdaBoostClassifier` does,
unless a stump is perfect or no better than chance: here that is an error.
"""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_moons

from examples.tree import Node, TreeOptions, grow_tree


class WeightedStump(NamedTuple):
    """One round's stump, its weighted training error ε, and the weight α of its vote."""

    stump: Node
    error: float
    alpha: float


def fit_adaboost(
    X: np.ndarray, y: np.ndarray, n_estimators: int, learning_rate: float = 1.0
) -> list[WeightedStump]:
    """Fit `n_estimators` stumps to the rows `X` and the class indices `y`, and return them."""
    class_count = y.max() + 1
    one_hot = np.eye(class_count)[y]
    weight = np.full(len(y), 1 / len(y))
    model = []
    for _ in range(n_estimators):
        # 1. Fit the stump with the lowest weighted error.
        stump = grow_tree(X, one_hot * weight[:, None], TreeOptions("error", max_depth=1))
        is_wrong = stump.predict(X) != y
        error = weight[is_wrong].sum()
        if not 0 < error < 1 - 1 / class_count:
            raise ValueError(f"alpha is not positive and finite for a stump with error={error:g}.")

        # 2. The lower its error, the more its vote counts. At chance level, alpha is 0.
        alpha = learning_rate * 0.5 * (np.log((1 - error) / error) + np.log(class_count - 1))
        model.append(WeightedStump(stump, error, alpha))

        # 3. Shift weight to the misclassified rows, so that the next stump concentrates on them.
        weight = weight * np.exp(np.where(is_wrong, alpha, -alpha))
        weight /= weight.sum()
    return model


def predict_classes(model: list[WeightedStump], X: np.ndarray, class_count: int) -> np.ndarray:
    """Return, for each row of `X`, the class with the largest sum of alphas in `model`."""
    votes = np.zeros((len(X), class_count))
    for stump, _, alpha in model:
        votes[np.arange(len(X)), stump.predict(X)] += alpha
    return votes.argmax(axis=1)


def main() -> None:
    """Fit two interleaved half circles, and print each round."""
    X, y = make_moons(1200, noise=0.2, random_state=0)
    X_train, y_train, X_test, y_test = X[:200], y[:200], X[200:], y[200:]
    model = fit_adaboost(X_train, y_train, n_estimators=15)
    print("round  split         error  alpha  test accuracy")
    for count, (stump, error, alpha) in enumerate(model, 1):
        accuracy = np.mean(predict_classes(model[:count], X_test, 2) == y_test)
        split = f"x{stump.split.column} <= {stump.split.threshold:.3f}" if stump.split else "none"
        print(f"{count:5}  {split:12}  {error:.3f}  {alpha:.3f}  {accuracy:.3f}")


if __name__ == "__main__":
    main()
