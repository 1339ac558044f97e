"""Tile sizes for the Triton kernels. They follow from the model's shapes, never from the batch or from timing.

So a token passes through the same machine code whatever shares its step. There are two sets: prefill's, sized to keep
the tensor cores busy, and decode's, sized to keep many reads of weights in flight. They are reasoned, not tuned.
"""

from typing import NamedTuple

from nextoken.backends.cache import PAGE

SPLITS = 16  # programs among which a decode token's attention is split
PROGRAMS = 256  # a decode matmul is cut into about so many at least: two for each multiprocessor of a large device


class MatmulTile(NamedTuple):
    rows: int
    columns: int  # of weights, in all: a paired projection takes half from each of its two places
    depth: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    rows: int
    padded: int  # the head's width, as the tensor cores need it
    block: int  # positions that are scored at a time: a page, or a part of one
    warps: int
    stages: int


def matmul_tile(outputs: int, decode: bool, exact: bool, quantized: bool) -> MatmulTile:
    if exact:  # float32 has no tensor cores, and its operands pass through registers
        return MatmulTile(16, 32, 32, 4, 3) if decode else MatmulTile(64, 64, 16, 4, 3)
    if decode:
        columns = 64 if outputs >= 64 * PROGRAMS else 32 if outputs >= 32 * PROGRAMS else 16
        return MatmulTile(16, columns, 128 if columns == 64 else 256, 4, 4)
    return MatmulTile(128, 128, 64, 8, 3) if outputs >= 1024 and not quantized else MatmulTile(128, 64, 64, 8, 3)


def span(exact: bool) -> int:
    """Prefill tokens that attend together."""
    return 16 if exact else 64


def attention_tile(group: int, head_width: int, decode: bool, exact: bool) -> AttentionTile:
    padded = _padded(head_width)
    rows = _padded(group) if decode else span(exact)
    if exact:
        return AttentionTile(rows, padded, 32 if padded <= 64 else 16, 8, 1)
    return AttentionTile(rows, padded, PAGE, 4, 2) if padded <= 128 else AttentionTile(rows, padded, PAGE, 8, 1)


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)
