"""Rounding weights to integers.

Each run of 64 inputs is first mixed by a Hadamard transform, in the weights and in the activations alike, which leaves
their product as it was. An outlier is then spread over its group and no longer sets a coarse scale for the rest, so
one scale can serve 64 values. A `balance` multiplies the activations before the transform, and divides the weights.

Below 8 bits, several scales are tried for each group. Given `Feedback`, each weight also makes up for the errors of
those rounded before it, as far as their inputs move together (see `moments.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.cpu.compiler.table import run_once
from nextoken.backends.cpu.kernels.gptq import SIDE, round_strip
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kernels.matmul import quantise
from nextoken.backends.cpu.layouts import ROTATION, Bytes, round_up
from nextoken.graph.weights import Codes, Grid

TRIALS = 8  # scales tried for each group
REACH = (-0.3, 1.7)  # how many steps beyond the grid's end they put the group's largest weight
_BYTES = Bytes(ROTATION, 0, rotated=True)


@dataclass(frozen=True)
class Feedback:
    """How errors are passed on within a run of groups."""

    groups: slice
    shares: Floats | None  # as `round_strip` reads them; None passes nothing on


def _signs(bits: Array) -> Floats:
    return np.where(np.bitwise_count(bits) & 1, -1, 1).astype(np.float32)


HADAMARD = _signs(np.arange(ROTATION)[:, None] & np.arange(ROTATION))


def plain_balance(width: int) -> Floats:
    """Fixed, scrambled signs, so that inputs with a common offset do not pile up in one of the transform's outputs."""
    index = np.arange(round_up(width, ROTATION), dtype=np.uint64)
    return _signs((index * index * 40503 + index * 2654435761) >> 13) / np.float32(ROTATION)


def padded(rows: Floats, row_unit: int) -> Floats:
    """With zeros up to whole groups of inputs, and to a multiple of `row_unit` rows."""
    spare = (0, -len(rows) % row_unit), (0, -rows.shape[1] % ROTATION)
    return np.pad(rows, spare) if spare != ((0, 0), (0, 0)) else np.ascontiguousarray(rows)


def round_weights(rows: Floats, grid: Grid, balance: Floats, isa: Isa, feedback: Sequence[Feedback] = ()) -> Codes:
    inverse = np.reciprocal(balance * np.float32(ROTATION))
    if grid.bits == 8:
        codes, scales = _nearest_bytes(padded(rows, 1), inverse, isa)
    else:
        codes, scales = _searched(padded(rows, SIDE), grid, inverse, isa, feedback or [Feedback(slice(None), None)])
    with np.errstate(over="ignore"):
        return Codes(grid, codes[: len(rows)], scales[: len(rows)].astype(np.float16))


def _nearest_bytes(rows: Floats, inverse: Floats, isa: Isa) -> tuple[Array, Floats]:
    """By the kernel that rounds activations."""
    out = np.empty((len(rows), len(inverse) // ROTATION, _BYTES.group_bytes), np.uint8)
    run_once(quantise(_BYTES, False), isa, *rows.shape, out, rows, inverse)
    return (out[..., :ROTATION] ^ 128).reshape(rows.shape), out[..., ROTATION : ROTATION + 4].view(np.float32)


def _searched(rows: Floats, grid: Grid, inverse: Floats, isa: Isa, runs: Sequence[Feedback]) -> tuple[Array, Floats]:
    strips, groups = len(rows) // SIDE, len(inverse) // SIDE
    blocks = rows.reshape(strips, SIDE, groups, SIDE).transpose(0, 2, 3, 1).copy()  # [strip, group, input, row]
    blocks *= inverse.reshape(groups, SIDE, 1)
    codes, scales = np.empty(blocks.shape, np.uint8), np.empty((strips, groups, SIDE), np.float32)
    spare = np.empty((2, SIDE, SIDE), np.float32)
    trials = -1 / (grid.zero + np.linspace(*REACH, TRIALS, dtype=np.float32))
    for run in runs:
        kernel, shares = round_strip(grid.zero, run.shares is not None), spare if run.shares is None else run.shares
        for strip in range(strips):
            mine = [array[strip, run.groups] for array in (codes, scales, blocks)]
            run_once(kernel, isa, len(mine[0]), len(trials), *mine, shares, HADAMARD, spare, trials)
    return codes.transpose(0, 3, 1, 2).reshape(rows.shape), scales.transpose(0, 2, 1).reshape(len(rows), groups, 1)
