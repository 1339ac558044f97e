"""The quantiser's parts, against NumPy in float64."""

import numpy as np
import pytest

from nextoken.backends.cpu.kernels.isa import choose, runnable
from nextoken.graph.weights import Grid
from nextoken.quant import gptq
from nextoken.quant.gptq import Moments
from nextoken.quant.round_to_nearest import HADAMARD, padded, plain_balance, round_weights


def restored(codes, balance, width):
    rows = codes.values().reshape(len(codes.codes), -1, 64) @ HADAMARD
    return (rows.reshape(len(rows), -1) * balance)[:, :width]


def related_inputs(tokens, width, seed):
    """A few directions carry most of the variance, and a few channels are loud."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    mixed = rng.normal(size=(tokens, 12)) @ fixed.normal(size=(12, width)) + rng.normal(size=(tokens, width))
    return (mixed * np.exp(fixed.normal(size=width))).astype(np.float32)


def observed(x, weights, isa):
    sums = Moments(x.shape[1], isa)
    for part in np.array_split(x, 3):
        for task in sums.add(part):
            task()
    balance = sums.balance(np.square(weights).sum(0))
    return balance, [task() for task in sums.feedback(balance)]


def random_weights(rows, width):
    return np.random.default_rng(5).normal(size=(rows, width)).astype(np.float32)


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize(("rows", "width"), [(300, 8), (70, 200)])
def test_searched_scales_beat_the_plain_one(bits, rows, width):
    weights, balance, zero = random_weights(rows, width), plain_balance(width), 2 ** (bits - 1)
    turned = (padded(weights, 1) / (64 * balance)).reshape(rows, -1, 64) @ HADAMARD
    step = np.take_along_axis(turned, np.abs(turned).argmax(-1)[..., None], -1) / -zero
    plain = np.square(np.rint(turned / step).clip(-zero, zero - 1) * step - turned).sum()
    codes = round_weights(weights, Grid(bits, 64), balance, choose())
    assert codes.codes.max() < 2**bits
    assert np.square(codes.values().reshape(turned.shape) - turned).sum() < 0.95 * plain


def test_shares_are_the_cholesky_factor():
    x = related_inputs(500, 192, 1)
    balance, (feedback,) = observed(x, random_weights(64, 192), choose())
    unit = x.astype(float) / np.linalg.norm(x, axis=1, keepdims=True)
    sums = unit.T @ unit
    squares = sums.diagonal() + gptq.FLOOR * np.median(sums.diagonal())
    np.fill_diagonal(sums, squares * (1 + gptq.FLOOR + gptq.DOUBT * 192 / 500))
    turn = balance[:, None] * np.kron(np.eye(3), HADAMARD)
    lower = np.linalg.cholesky(turn.T @ sums @ turn)
    shares = feedback.shares.transpose(1, 2, 0, 3).reshape(192, 192)
    np.testing.assert_allclose(np.tril(shares, -1), np.tril(lower / lower.diagonal(), -1), atol=1e-4)


@pytest.mark.parametrize("isa", runnable(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("run", [2, 32])
def test_feedback_cuts_the_error_on_unseen_inputs(isa, run, monkeypatch):
    monkeypatch.setattr(gptq, "RUN", run)
    weights, unseen = random_weights(70, 200), related_inputs(500, 200, 2)
    balance, feedback = observed(related_inputs(2000, 200, 1), weights, isa)

    def error(feedback):
        rounded = restored(round_weights(weights, Grid(4, 64), balance, isa, feedback), balance, 200)
        return np.square(unseen @ (rounded - weights).T).mean()

    assert error(feedback) < 0.4 * error(())


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zero_and_a_nan_is_not_hidden(bits):
    weights, balance = random_weights(3, 64), plain_balance(64)
    weights[0], weights[1, 7] = 0, np.nan
    rounded = restored(round_weights(weights, Grid(bits, 64), balance, choose()), balance, 64)
    assert not rounded[0].any()
    assert np.isnan(rounded[1]).all()
    np.testing.assert_allclose(rounded[2], weights[2], atol=0.4)
