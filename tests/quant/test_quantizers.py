"""Round-to-nearest, GPTQ and the packing of their codes, against NumPy in float64."""

import numpy as np
import pytest
from support.rig import GRIDS, coded

from nextoken.backends.cpu.kernels.isa import choose, runnable
from nextoken.backends.cpu.layouts import Quantized
from nextoken.backends.cpu.weights.packing import pack_codes, unpack_codes
from nextoken.backends.cpu.weights.quant_kernels import CpuKernels
from nextoken.graph.weights import Grid, Tensor
from nextoken.quant import gptq
from nextoken.quant.hadamard import HADAMARD, default_channel_scales, padded
from nextoken.quant.round_to_nearest import quantize


def quantized(weights, bits, isa, *calibrated):
    return quantize(Tensor.holding(weights), Grid(bits, 64), CpuKernels(isa), *calibrated)


def dequantized(matrix):
    rows, width = matrix.shape
    unrotated = matrix.read(0, rows).values().reshape(rows, -1, 64) @ HADAMARD
    return (unrotated.reshape(rows, -1) * matrix.channel_scales)[:, :width]


def related_inputs(tokens, width, seed):
    """A few directions carry most of the variance, and a few channels are large."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    mixed = rng.normal(size=(tokens, 12)) @ fixed.normal(size=(12, width)) + rng.normal(size=(tokens, width))
    return (mixed * np.exp(fixed.normal(size=width))).astype(np.float32)


def observed(x, weights, isa):
    hessian = gptq.Hessian(x.shape[1], CpuKernels(isa))
    for part in np.array_split(x, 3):
        for task in hessian.add(part):
            task()
    scales = hessian.channel_scales(np.square(weights).sum(0))
    return scales, [task() for task in hessian.feedback(scales)]


def random_weights(rows, width):
    return np.random.default_rng(5).normal(size=(rows, width)).astype(np.float32)


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize(("rows", "width"), [(300, 8), (70, 200)])
def test_searched_scales_beat_the_plain_one(bits, rows, width):
    weights, scales, zero = random_weights(rows, width), default_channel_scales(width), 2 ** (bits - 1)
    rotated = (padded(weights, 1) / (64 * scales)).reshape(rows, -1, 64) @ HADAMARD
    step = np.take_along_axis(rotated, np.abs(rotated).argmax(-1)[..., None], -1) / -zero
    plain = np.square(np.rint(rotated / step).clip(-zero, zero - 1) * step - rotated).sum()
    codes = quantized(weights, bits, choose()).read(0, rows)
    assert codes.codes.max() < 2**bits
    assert np.square(codes.values().reshape(rotated.shape) - rotated).sum() < 0.95 * plain


def test_coefficients_are_the_cholesky_factor():
    x = related_inputs(500, 192, 1)
    scales, (feedback,) = observed(x, random_weights(64, 192), choose())
    unit = x.astype(float) / np.linalg.norm(x, axis=1, keepdims=True)
    sums = unit.T @ unit
    squares = sums.diagonal() + gptq.FLOOR * np.median(sums.diagonal())
    np.fill_diagonal(sums, squares * (1 + gptq.FLOOR + gptq.DAMPING * 192 / 500))
    rotation = scales[:, None] * np.kron(np.eye(3), HADAMARD)
    lower = np.linalg.cholesky(rotation.T @ sums @ rotation)
    coefficients = feedback.coefficients.transpose(1, 2, 0, 3).reshape(192, 192)
    np.testing.assert_allclose(np.tril(coefficients, -1), np.tril(lower / lower.diagonal(), -1), atol=1e-4)


@pytest.mark.parametrize("isa", runnable(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("span", [2, 32])
def test_feedback_cuts_the_error_on_unseen_inputs(isa, span, monkeypatch):
    monkeypatch.setattr(gptq, "SPAN", span)
    weights, unseen = random_weights(70, 200), related_inputs(500, 200, 2)
    scales, feedback = observed(related_inputs(2000, 200, 1), weights, isa)

    def error(*feedback):
        restored = dequantized(quantized(weights, 4, isa, scales, *feedback))
        return np.square(unseen @ (restored - weights).T).mean()

    assert error(feedback) < 0.4 * error()


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zero_and_a_nan_is_not_hidden(bits):
    weights = random_weights(3, 64)
    weights[0], weights[1, 7] = 0, np.nan
    restored = dequantized(quantized(weights, bits, choose()))
    assert not restored[0].any()
    assert np.isnan(restored[1]).all()
    np.testing.assert_allclose(restored[2], weights[2], atol=0.4)


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_any_rows_unpack_to_the_codes_that_were_packed(grid):
    tensor, form = coded(70, 512, grid), Quantized(grid)
    panels = np.zeros((3, form.panel_bytes(512)), np.uint8)
    pack_codes(form, tensor.read(0, 70), panels)
    for rows in ((0, 70), (31, 33), (40, 41)):
        np.testing.assert_equal(vars(unpack_codes(form, panels, *rows)), vars(tensor.read(*rows)))
