"""Round-to-nearest quantization of rotated weights, with GPTQ's error feedback where it is given.

Below 8 bits, several scales are tried for each group, and the one with the least error is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.graph.weights import Codes, Grid, Tensor
from nextoken.quant.formats import QuantizedMatrix
from nextoken.quant.hadamard import ROTATION, default_channel_scales, padded
from nextoken.quant.kernels import BLOCK, Kernels

TRIALS = 8  # scales tried for each group
CLIPPING = (-0.3, 1.7)  # how many steps beyond the grid's end they put the group's largest weight


@dataclass(frozen=True)
class ErrorFeedback:
    """How quantization errors are compensated within a span of groups.

    coefficients[g, h][j][k] is how much of the error of group h's input j is made up by group g's input k, and the
    diagonal holds what an error costs. None compensates nothing.
    """

    groups: slice
    coefficients: Floats | None


def quantize(
    tensor: Tensor,
    grid: Grid,
    kernels: Kernels,
    channel_scales: Floats | None = None,
    feedback: Sequence[ErrorFeedback] = (ErrorFeedback(slice(None), None),),
) -> QuantizedMatrix:
    """Lazy: rows are quantized as they are read."""
    if channel_scales is None:
        channel_scales = default_channel_scales(tensor.shape[1])
    inverse = np.reciprocal(channel_scales * np.float32(ROTATION))

    def read(start: int, stop: int) -> Codes:
        rows = tensor.floats(start, stop)
        if grid.bits == 8:
            codes, scales = kernels.quantize_int8(padded(rows, 1), inverse)
        else:
            codes, scales = _search_scales(padded(rows, BLOCK), grid, inverse, kernels, feedback)
        with np.errstate(over="ignore"):
            return Codes(grid, codes[: len(rows)], scales[: len(rows)].astype(np.float16))

    return QuantizedMatrix(tensor.shape, grid, read, channel_scales)


def _search_scales(
    rows: Floats, grid: Grid, inverse: Floats, kernels: Kernels, feedback: Sequence[ErrorFeedback]
) -> tuple[Array, Floats]:
    strips, groups = len(rows) // BLOCK, len(inverse) // BLOCK
    blocks = rows.reshape(strips, BLOCK, groups, BLOCK).transpose(0, 2, 3, 1).copy()  # [strip, group, input, row]
    blocks *= inverse.reshape(groups, BLOCK, 1)
    codes, scales = np.empty(blocks.shape, np.uint8), np.empty((strips, groups, BLOCK), np.float32)
    trials = (-1 / (grid.zero + np.linspace(*CLIPPING, TRIALS, dtype=np.float32))).astype(np.float32)
    for span in feedback:
        for strip in range(strips):
            at = strip, span.groups
            kernels.quantize_strip(codes[at], scales[at], blocks[at], grid.zero, trials, span.coefficients)
    return codes.transpose(0, 3, 1, 2).reshape(rows.shape), scales.transpose(0, 2, 1).reshape(len(rows), groups, 1)
