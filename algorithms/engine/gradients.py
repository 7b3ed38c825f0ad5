"""Gradient boosting's kernels over the rows: loss derivatives, the softmax and score updates.

A kernel with `start` and `stop` processes that range of rows. The `compute_*_derivatives` kernels
read the targets `y` and the scores `raw`, and write each row's gradient and hessian to `pairs`,
which is the flattened array of shape (rows, 2).
"""

import math

import numpy as np

from algorithms.engine.jit.compiler import (
    Floats1D,
    Floats2D,
    Floats3D,
    Indices1D,
    Kernel,
    ReadOnlyFloats1D,
    inlined,
)
from algorithms.engine.jit.intrinsics import (
    from_bits,
    load_pair,
    make_pair,
    multiply_add,
    store_pair,
    to_bits,
)

_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(14))
# Adding this to a float leaves the nearest integer, plus the exponent bias, in the low bits.
_ROUNDING_BIAS = 1.5 * 2.0**52 + 1023
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_CHUNK_ROWS = 512


@inlined
def _exp(x: float) -> float:
    """Compute eˣ = 2ᵏ·eʳ with |r| ≤ ½ ln 2. Unlike libm's `exp`, it lets the caller vectorize."""
    x = min(max(x, -700.0), 700.0)
    biased_k = multiply_add(x, 1 / math.log(2.0), _ROUNDING_BIAS)
    k = biased_k - _ROUNDING_BIAS
    r = multiply_add(k, -_LN2_LOW, multiply_add(k, -_LN2_HIGH, x))
    # Evaluate the even and the odd terms separately, to halve the dependency chain.
    square, even, odd = r * r, _TAYLOR_COEFFICIENTS[12], _TAYLOR_COEFFICIENTS[13]
    for power in range(10, -1, -2):
        even = multiply_add(even, square, _TAYLOR_COEFFICIENTS[power])
        odd = multiply_add(odd, square, _TAYLOR_COEFFICIENTS[power + 1])
    return multiply_add(odd, r, even) * from_bits(to_bits(biased_k) << 52)


@Kernel
def compute_squared_error_derivatives(
    y: ReadOnlyFloats1D, raw: Floats1D, pairs: Floats1D, start: int, stop: int
) -> None:
    """Write g = raw − y and h = 1."""
    y, raw, pairs = y[start:stop], raw[start:stop], pairs[2 * start :]
    for i in range(len(y)):
        pairs[2 * i], pairs[2 * i + 1] = raw[i] - y[i], 1.0


@Kernel
def compute_binomial_derivatives(
    y: Indices1D, raw: Floats1D, pairs: Floats1D, start: int, stop: int
) -> None:
    """Write g = p − y and h = p·(1 − p), where p is the sigmoid of `raw`."""
    y, raw, pairs = y[start:stop], raw[start:stop], pairs[2 * start :]
    for i in range(len(y)):
        odds = _exp(raw[i])
        q = 1 / (1 + odds)
        p = odds * q
        pairs[2 * i], pairs[2 * i + 1] = -q if y[i] else p, p * q


@Kernel
def compute_exponential_derivatives(
    y: Indices1D, raw: Floats1D, pairs: Floats1D, start: int, stop: int
) -> None:
    """Write g = s·h and h = exp(s·raw), where s = 1 − 2y."""
    y, raw, pairs = y[start:stop], raw[start:stop], pairs[2 * start :]
    for i in range(len(y)):
        sign = -1.0 if y[i] else 1.0
        loss = _exp(sign * raw[i])
        pairs[2 * i], pairs[2 * i + 1] = sign * loss, loss


@Kernel
def compute_poisson_derivatives(
    y: ReadOnlyFloats1D, raw: Floats1D, pairs: Floats1D, start: int, stop: int
) -> None:
    """Write g = exp(raw) − y and h = exp(raw)."""
    y, raw, pairs = y[start:stop], raw[start:stop], pairs[2 * start :]
    for i in range(len(y)):
        mean = _exp(raw[i])
        pairs[2 * i], pairs[2 * i + 1] = mean - y[i], mean


@Kernel
def compute_multinomial_derivatives(
    y: Indices1D,
    label: int,
    raw: Floats1D,
    maxima: Floats1D,
    scales: Floats1D,
    pairs: Floats1D,
    start: int,
    stop: int,
) -> None:
    """Write g = p − [y = `label`] and h = p·(1 − p), given the terms of `compute_softmax_terms`."""
    y, raw, pairs = y[start:stop], raw[start:stop], pairs[2 * start :]
    maxima, scales = maxima[start:stop], scales[start:stop]
    for i in range(len(y)):
        p = _exp(raw[i] - maxima[i]) * scales[i]
        pairs[2 * i], pairs[2 * i + 1] = p - (y[i] == label), p * (1 - p)


@Kernel
def compute_softmax_terms(
    raw: Floats2D, maxima: Floats1D, scales: Floats1D, out: Floats2D, start: int, stop: int
) -> None:
    """Compute the softmax of `raw[class, row]` over the classes.

    Args:
        raw: The scores.
        maxima: Receives each row's maximum score.
        scales: Receives each row's 1 / Σₖ exp(scoreₖ − maximum).
        out: Receives the probabilities [class, row], unless it is empty. Must not overlap `raw`.
        start: The first row.
        stop: The end of the rows.
    """
    for chunk_start in range(start, stop, _CHUNK_ROWS):
        chunk = slice(chunk_start, min(chunk_start + _CHUNK_ROWS, stop))
        row_maxima, sums = maxima[chunk], scales[chunk]
        for i in range(len(sums)):
            row_maxima[i], sums[i] = -math.inf, 0.0
        for k in range(len(raw)):
            scores = raw[k][chunk]
            for i in range(len(sums)):
                row_maxima[i] = max(row_maxima[i], scores[i])
        for k in range(len(raw)):
            scores = raw[k][chunk]
            if len(out):
                terms = out[k][chunk]
                for i in range(len(sums)):
                    terms[i] = _exp(scores[i] - row_maxima[i])
                    sums[i] += terms[i]
            else:
                for i in range(len(sums)):
                    sums[i] += _exp(scores[i] - row_maxima[i])
        for i in range(len(sums)):
            sums[i] = 1 / sums[i]
        for k in range(len(out)):
            terms = out[k][chunk]
            for i in range(len(sums)):
                terms[i] *= sums[i]


def compute_softmax(raw: np.ndarray) -> np.ndarray:
    """Return the probabilities [class, row] for the scores `raw[class, row]`."""
    maxima, scales = np.empty((2, raw.shape[1]))
    probabilities = np.empty_like(raw)
    compute_softmax_terms(raw, maxima, scales, probabilities, 0, raw.shape[1])
    return probabilities


@Kernel
def sum_multinomial_derivatives(
    y: Indices1D, probabilities: Floats2D, weight: Floats1D, leaves: Indices1D, sums: Floats3D
) -> None:
    """Add each row's weighted gradient and hessian of each class to `sums[class, leaf]`."""
    for k in range(len(probabilities)):
        p, class_sums = probabilities[k], sums[k]
        for i in range(len(y)):
            pair = make_pair(p[i], p[i] * (1 - p[i])) * weight[i]
            store_pair(class_sums, leaves[i], load_pair(class_sums, leaves[i]) + pair)
    for i in range(len(y)):
        sums[y[i], leaves[i], 0] -= weight[i]


@Kernel
def add_leaf_values(
    values: Floats1D, leaves: Indices1D, raw: Floats1D, start: int, stop: int
) -> None:
    """Add `values[leaves]` to `raw`."""
    leaves, raw = leaves[start:stop], raw[start:stop]
    for i in range(len(raw)):
        raw[i] += values[leaves[i]]
