import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from algorithms import losses
from algorithms.engine import gradients
from algorithms.engine.jit.threads import ThreadPool

ROW_COUNT = 101
rng = np.random.default_rng(0)
WEIGHT = rng.uniform(0.5, 2, ROW_COUNT)
REGRESSION_ARGS = (rng.normal(size=ROW_COUNT), WEIGHT, ThreadPool())
LOSSES = [
    losses.SquaredError(*REGRESSION_ARGS),
    losses.AbsoluteError(*REGRESSION_ARGS),
    losses.Quantile(*REGRESSION_ARGS, 0.2),
    losses.Huber(*REGRESSION_ARGS, 0.7),
    losses.Poisson(rng.poisson(2, ROW_COUNT) * 1.0, WEIGHT, ThreadPool()),
    losses.BinomialLogLoss(rng.integers(0, 2, ROW_COUNT, np.uint32), WEIGHT, ThreadPool()),
    losses.Exponential(rng.integers(0, 2, ROW_COUNT, np.uint32), WEIGHT, ThreadPool()),
    losses.MultinomialLogLoss(rng.integers(0, 4, ROW_COUNT, np.uint32), WEIGHT, ThreadPool()),
]


def get_loss_name(loss):
    return type(loss).__name__


@pytest.mark.parametrize("loss", LOSSES, ids=get_loss_name)
def test_derivatives_match_finite_differences(loss):
    raw = np.random.default_rng(1).normal(size=(len(loss.compute_baseline()), ROW_COUNT))
    loss.start_round(raw)
    pairs, step = np.empty((ROW_COUNT, 2)), 1e-4
    for output, delta in enumerate(step * np.eye(len(raw))[:, :, None]):
        loss.compute_derivatives(raw[output], output, pairs)
        below, center, above = (
            loss.compute_row_losses(loss.y, raw + side * delta) for side in (-1, 0, 1)
        )
        assert_allclose(pairs[:, 0], (above - below) / (2 * step), atol=1e-4)
        if not loss.has_line_search:
            assert_allclose(pairs[:, 1], (above - 2 * center + below) / step**2, atol=1e-5)


@pytest.mark.parametrize(
    "loss", [each for each in LOSSES if get_loss_name(each) != "Huber"], ids=get_loss_name
)
def test_baseline_is_the_best_constant(loss):
    def compute_total_loss(constants):
        return (
            loss.compute_row_losses(loss.y, np.repeat(constants[:, None], ROW_COUNT, axis=1))
            @ WEIGHT
        )

    best = loss.compute_baseline()
    for delta in 1e-3 * np.eye(len(best)):
        assert compute_total_loss(best) <= min(
            compute_total_loss(best + delta), compute_total_loss(best - delta)
        )


def test_softmax_matches_scipy_at_any_scale():
    raw = np.random.default_rng(0).normal(size=(5, 2000)) * np.logspace(-9, 4, 2000)
    assert_allclose(
        gradients.compute_softmax(raw.copy()), softmax(raw, axis=0), rtol=1e-14, atol=1e-300
    )
