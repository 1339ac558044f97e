"""Rounding weights to integers.

Each run of 64 inputs is first mixed by a Hadamard transform, in the weights and in the activations alike, which leaves
their product as it was. An outlier is then spread over its group and no longer sets a coarse scale for the rest, so
one scale can serve 64 values. A `balance` multiplies the activations before the transform, and divides the weights.
"""

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.kernels.matmul import quantise
from nextoken.backends.cpu.layouts import ROTATION, Bytes, round_up
from nextoken.backends.cpu.table import run_once
from nextoken.weights import Codes, Grid

EIGHT_BITS = Grid(8, ROTATION)
_BYTES = Bytes(ROTATION, 0, rotated=True)


def plain_balance(width: int) -> Floats:
    """Fixed, scrambled signs, so that inputs with a common offset do not pile up in one of the transform's outputs."""
    index = np.arange(round_up(width, ROTATION), dtype=np.uint64)
    scrambled = (index * index * 40503 + index * 2654435761) >> 13
    return np.where(np.bitwise_count(scrambled) & 1, -1, 1).astype(np.float32) / ROTATION


def _rotated_bytes(rows: Floats, balance: Floats, isa: Isa) -> tuple[np.ndarray, Floats]:
    """int8 [rows, groups, 64] and their scales [rows, groups, 1], by the kernel that rounds activations."""
    count, width = rows.shape
    rows = np.pad(rows, ((0, 0), (0, len(balance) - width))) if width < len(balance) else np.ascontiguousarray(rows)
    out = np.empty((count, len(balance) // ROTATION, _BYTES.group_bytes), np.int8)
    run_once(quantise(_BYTES, False), isa, count, len(balance), out, rows, 1 / (ROTATION * balance))
    return out[..., :ROTATION], out[..., ROTATION : ROTATION + 4].view(np.float32)


def round_weights(rows: Floats, grid: Grid, balance: Floats, isa: Isa) -> Codes:
    codes, scales = _rotated_bytes(rows, balance, isa)
    if grid.bits < 8:
        peak = np.take_along_axis(codes, np.abs(codes).argmax(-1)[..., None], -1).astype(np.float32)
        step = np.where(peak == 0, 1, peak) / -grid.zero * (0.92 if grid.bits == 4 else 1)
        codes, scales = np.rint(codes / step).clip(-grid.zero, grid.zero - 1).astype(np.int8), scales * step
    with np.errstate(over="ignore"):
        return Codes(
            grid, (codes.view(np.uint8) + np.uint8(grid.zero)).reshape(len(rows), -1), scales.astype(np.float16)
        )
