"""The losses that gradient boosting minimizes, as functions of the raw scores [output, row]."""

import math
from typing import Any

import numpy as np
from scipy import optimize, special

from algorithms.engine import gradients
from algorithms.engine.jit.threads import ThreadPool
from algorithms.engine.quantiles import compute_group_quantiles, compute_quantile

# The minimum hessian sum of a leaf where hessians can vanish, since its value divides by that sum.
_MIN_HESSIAN = 1e-3


class Loss:
    """A loss on the training rows.

    Args:
        y: The targets, or the class indices.
        weight: The row weights.
        pool: The threads that compute derivatives.
    """

    has_unit_hessian = False  # whether every row's hessian is 1
    has_line_search = False  # whether `search_steps` replaces the Newton steps
    has_log_link = False  # whether predictions are exp(score)
    is_round_dependent = False  # whether `start_round` changes the result of `compute_row_losses`
    log_odds_scale = 1.0  # the log odds per unit of score
    _kernel: Any  # the kernel in `gradients` that `compute_derivatives` runs by default

    def __init__(self, y: np.ndarray, weight: np.ndarray, pool: ThreadPool) -> None:
        self.y, self.weight, self.pool = y, weight, pool

    def compute_baseline(self) -> np.ndarray:
        """Return the constant score of each output that minimizes the loss."""
        raise NotImplementedError

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Return the loss of each row, for any targets `y` and scores `raw[output, row]`."""
        raise NotImplementedError

    def start_round(self, raw: np.ndarray) -> None:
        """Precompute what the trees of a round share, from the scores `raw[output, row]`."""

    def compute_derivatives(self, raw: np.ndarray, output: int, pairs: np.ndarray) -> None:
        """Write each row's gradient and hessian to `pairs`, for the scores `raw` of `output`."""
        self.pool.run_on_rows(self._kernel, len(raw), self.y, raw, pairs.ravel())

    def search_steps(
        self, raw: np.ndarray, rows: np.ndarray, leaves: np.ndarray, node_count: int
    ) -> np.ndarray:
        """Run the line search in each leaf.

        Args:
            raw: The score of each training row.
            rows: The indices of the in-bag rows.
            leaves: The leaf of each training row.
            node_count: The number of nodes in the tree.

        Returns:
            For each node, the step that minimizes the loss of its in-bag rows.
        """
        raise NotImplementedError

    def limit_steps(self, steps: np.ndarray, sums: np.ndarray) -> None:
        """Shorten the `steps` that overshoot, in place, given each node's `sums` G and H."""

    def get_min_hessian(self) -> float:
        """Return the minimum hessian sum of a leaf, for weights of about 1."""
        return 0.0 if self.has_unit_hessian else _MIN_HESSIAN

    def _compute_mean_target(self) -> float:
        return float((self.y * self.weight).sum() / self.weight.sum())


class SquaredError(Loss):
    """Half the squared residual."""

    has_unit_hessian = True
    _kernel = gradients.compute_squared_error_derivatives

    def compute_baseline(self) -> np.ndarray:
        return np.array([self._compute_mean_target()])

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return 0.5 * (y - raw[0]) ** 2


class Quantile(Loss):
    """The pinball loss, which the `alpha` quantile minimizes."""

    has_unit_hessian = has_line_search = True

    def __init__(self, y: np.ndarray, weight: np.ndarray, pool: ThreadPool, alpha: float) -> None:
        super().__init__(y, weight, pool)
        self.alpha = alpha

    def compute_baseline(self) -> np.ndarray:
        return np.array([compute_quantile(self.y, self.weight, self.alpha)])

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return (y - raw[0]) * (self.alpha - (y < raw[0]))

    def compute_derivatives(self, raw: np.ndarray, output: int, pairs: np.ndarray) -> None:
        pairs[:, 0] = (1 - self.alpha) * (self.y < raw) - self.alpha * (self.y > raw)
        pairs[:, 1] = 1

    def search_steps(
        self, raw: np.ndarray, rows: np.ndarray, leaves: np.ndarray, node_count: int
    ) -> np.ndarray:
        residuals, weight = (self.y - raw).take(rows), self.weight.take(rows)
        return compute_group_quantiles(residuals, weight, leaves.take(rows), node_count, self.alpha)


class AbsoluteError(Quantile):
    """The absolute residual, which is twice the pinball loss at the median."""

    def __init__(self, y: np.ndarray, weight: np.ndarray, pool: ThreadPool) -> None:
        super().__init__(y, weight, pool, 0.5)

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return np.abs(y - raw[0])

    def compute_derivatives(self, raw: np.ndarray, output: int, pairs: np.ndarray) -> None:
        pairs[:, 0], pairs[:, 1] = np.sign(raw - self.y), 1


class Huber(AbsoluteError):
    """Quadratic up to δ and linear beyond. δ is the `alpha` quantile of the round's |residuals|."""

    is_round_dependent = True

    def __init__(self, y: np.ndarray, weight: np.ndarray, pool: ThreadPool, alpha: float) -> None:
        super().__init__(y, weight, pool)
        self.delta_quantile = alpha

    def start_round(self, raw: np.ndarray) -> None:
        self.delta = compute_quantile(np.abs(self.y - raw[0]), self.weight, self.delta_quantile)

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return special.huber(self.delta, y - raw[0])

    def compute_derivatives(self, raw: np.ndarray, output: int, pairs: np.ndarray) -> None:
        pairs[:, 0], pairs[:, 1] = np.clip(raw - self.y, -self.delta, self.delta), 1

    def search_steps(
        self, raw: np.ndarray, rows: np.ndarray, leaves: np.ndarray, node_count: int
    ) -> np.ndarray:
        """Take one step from each leaf's median toward its minimum, as in Friedman (2001)."""
        medians = super().search_steps(raw, rows, leaves, node_count)
        row_leaves, weight = leaves.take(rows).astype(np.intp), self.weight.take(rows)
        deviations = (self.y - raw).take(rows) - medians.take(row_leaves)
        clipped = np.clip(deviations, -self.delta, self.delta)
        leaf_weights = np.maximum(np.bincount(row_leaves, weight, node_count), 1e-300)
        return medians + np.bincount(row_leaves, weight * clipped, node_count) / leaf_weights


class Poisson(Loss):
    """The Poisson negative log-likelihood. The score is the logarithm of the mean."""

    has_log_link = True
    _kernel = gradients.compute_poisson_derivatives

    def compute_baseline(self) -> np.ndarray:
        if self.y.min() < 0 or self.y.max() == 0:
            raise ValueError(
                "loss='poisson' needs targets of 0 or more, not all of them 0; y ranges from "
                f"{self.y.min():g} to {self.y.max():g}."
            )
        return np.log([self._compute_mean_target()])

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return np.exp(raw[0]) - y * raw[0]

    def limit_steps(self, steps: np.ndarray, sums: np.ndarray) -> None:
        """Replace each positive step that would increase its leaf's loss by the optimal step."""
        with np.errstate(all="ignore"):
            ratio = 1 - sums[0] / sums[1]  # Σ targets / Σ predictions
            overshoots = (steps > 0) & (np.expm1(steps) > ratio * steps)
        # The ratio of a positive step can be below 1 only under monotonic constraints.
        steps[overshoots] = np.log(np.maximum(ratio[overshoots], 1))

    def get_min_hessian(self) -> float:
        return _MIN_HESSIAN * min(1.0, self._compute_mean_target())


class BinomialLogLoss(Loss):
    """The log loss for two classes. The score is the log odds of the second class."""

    _kernel = gradients.compute_binomial_derivatives

    def compute_baseline(self) -> np.ndarray:
        # Very uneven weights can round the prior up to 1.
        prior = min(self._compute_mean_target(), math.nextafter(1, 0))
        return np.array([special.logit(prior) / self.log_odds_scale])

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return np.log1p(np.exp(-np.abs(raw[0]))) + (np.maximum(raw[0], 0) - y * raw[0])


class Exponential(BinomialLogLoss):
    """AdaBoost's loss, exp(∓score) for the two classes. The score is half the log odds."""

    log_odds_scale = 2.0
    _kernel = gradients.compute_exponential_derivatives

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return np.exp((1 - 2.0 * y) * raw[0])


class MultinomialLogLoss(Loss):
    """The log loss for more than two classes. Their probabilities are the softmax of the scores."""

    def __init__(self, y: np.ndarray, weight: np.ndarray, pool: ThreadPool) -> None:
        super().__init__(y, weight, pool)
        self._maxima, self._scales = np.empty((2, len(y)))
        self._probabilities = np.empty((0, len(y)))  # [class, row]; only sketching allocates it

    def compute_baseline(self) -> np.ndarray:
        log_weights = np.log(np.bincount(self.y.astype(np.intp), self.weight))
        return log_weights - log_weights.mean()

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        maxima, scales = np.empty((2, len(y)))
        gradients.compute_softmax_terms(raw, maxima, scales, np.empty((0, 0)), 0, len(y))
        return (maxima - raw[y.astype(np.intp), np.arange(len(y))]) - np.log(scales)

    def start_round(self, raw: np.ndarray) -> None:
        outputs = (self._maxima, self._scales, self._probabilities)
        self.pool.run_on_rows(gradients.compute_softmax_terms, len(self.y), raw, *outputs)

    def compute_derivatives(self, raw: np.ndarray, output: int, pairs: np.ndarray) -> None:
        args = (self.y, output, raw, self._maxima, self._scales, pairs.ravel())
        self.pool.run_on_rows(gradients.compute_multinomial_derivatives, len(raw), *args)

    def sketch_derivatives(self, raw: np.ndarray, direction: np.ndarray, pairs: np.ndarray) -> None:
        """Start a round, and reduce each row's derivatives over all classes to one pair.

        Args:
            raw: The scores [class, row].
            direction: A standard normal value for each class.
            pairs: Receives the gradient's projection on `direction`, and the trace of the hessian,
                which is the expected second derivative along such a direction.
        """
        if not self._probabilities.size:
            self._probabilities = np.empty_like(raw)
        self.start_round(raw)
        p = self._probabilities
        # `einsum` does not call BLAS, whose rounding can depend on its thread count.
        pairs[:, 0] = np.einsum("k,ki->i", direction, p) - direction[self.y]
        pairs[:, 1] = np.maximum(1 - np.einsum("ki,ki->i", p, p), 0)

    def sum_leaf_derivatives(
        self, rows: np.ndarray, leaves: np.ndarray, node_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return G and H [class, node] of the in-bag `rows`, after `sketch_derivatives`.

        `leaves` holds the leaf of each training row, in a tree of `node_count` nodes.
        """
        weight, sums = np.zeros(len(self.y)), np.zeros((len(self._probabilities), node_count, 2))
        weight[rows] = self.weight[rows]
        gradients.sum_multinomial_derivatives(self.y, self._probabilities, weight, leaves, sums)
        return sums[:, :, 0], sums[:, :, 1]


class CustomLoss(Loss):
    """Adapts `custom`, which has `loss(y, raw)`, `gradient(y, raw)` and optionally `hessian`."""

    def __init__(self, y: np.ndarray, weight: np.ndarray, pool: ThreadPool, custom: Any) -> None:
        super().__init__(y.astype(np.float64), weight, pool)
        self.custom = custom
        self.has_unit_hessian = not hasattr(custom, "hessian")

    def compute_baseline(self) -> np.ndarray:
        def compute_total_loss(constant: float) -> float:
            losses = self.custom.loss(self.y, np.full(len(self.y), constant))
            return float(np.nan_to_num((losses * self.weight).sum(), nan=np.inf, posinf=np.inf))

        # The scores may be on the scale of the targets, or of a link such as the logarithm.
        candidates = [(self._compute_mean_target(), self.y.std() or 1.0), (0.0, 1.0)]
        with np.errstate(all="ignore"):
            start, scale = min(candidates, key=lambda candidate: compute_total_loss(candidate[0]))
            result = optimize.minimize_scalar(
                lambda offset: compute_total_loss(start + scale * offset), bracket=(0, 0.1)
            )
        return np.array([start + scale * result.x if result.success else start])

    def compute_row_losses(self, y: np.ndarray, raw: np.ndarray) -> np.ndarray:
        return self.custom.loss(np.asarray(y, np.float64), raw[0])

    def compute_derivatives(self, raw: np.ndarray, output: int, pairs: np.ndarray) -> None:
        pairs[:, 0] = self.custom.gradient(self.y, raw)
        pairs[:, 1] = 1 if self.has_unit_hessian else self.custom.hessian(self.y, raw)
        if not np.isfinite(pairs).all() or (pairs[:, 1] < 0).any():
            raise ValueError(
                f"loss={self.custom!r} must return finite gradients, and finite, non-negative "
                "hessians."
            )
