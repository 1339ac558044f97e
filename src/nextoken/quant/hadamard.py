"""The Hadamard rotation that comes before quantization, and its default channel scales.

Each group of 64 inputs is rotated in the weights and in the activations alike, which leaves their matmul as it was. An
outlier is then spread over its group and no longer sets a coarse scale for the rest, so one scale can serve 64 values.
Before the rotation, channel scales multiply the activations and divide the weights.
"""

import numpy as np

from nextoken.arrays import Array, Floats, round_up

ROTATION = 64  # inputs that one Hadamard transform mixes


def _signs(bits: Array) -> Floats:
    return np.where(np.bitwise_count(bits) & 1, -1, 1).astype(np.float32)


HADAMARD = _signs(np.arange(ROTATION)[:, None] & np.arange(ROTATION))


def default_channel_scales(width: int) -> Floats:
    """Fixed pseudo-random signs, so that inputs with a common offset do not pile up in one output of the rotation."""
    index = np.arange(round_up(width, ROTATION), dtype=np.uint64)
    return _signs((index * index * 40503 + index * 2654435761) >> 13) / np.float32(ROTATION)


def padded(rows: Floats, row_unit: int) -> Floats:
    """With zeros up to whole groups of inputs, and to a multiple of `row_unit` rows."""
    spare = (0, -len(rows) % row_unit), (0, -rows.shape[1] % ROTATION)
    return np.pad(rows, spare) if spare != ((0, 0), (0, 0)) else np.ascontiguousarray(rows)
