"""Codes out of the CPU's panels: the reverse of `cpu/packing.py`."""

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.cpu.layouts import PANEL, Quantised


def unpack_codes(form: Quantised, panels: Array) -> tuple[Array, Floats]:
    """uint8 codes [rows, width], and each group's scale and any minimum, [1 or 2, rows, groups]."""
    blocks, rows = panels.reshape(len(panels), -1, form.block_bytes), len(panels) * PANEL

    def take(start: int, stop: int, dtype: type) -> Array:  # [panel, block, n, row] → [row, block, n]
        numbers: Array = blocks[..., start:stop].view(dtype).reshape(*blocks.shape[:2], -1, PANEL)
        return np.ascontiguousarray(numbers.transpose(0, 3, 1, 2)).reshape(rows, blocks.shape[1], -1)

    steps = 2 * PANEL * form.terms
    terms = take(0, steps, np.float16).astype(np.float32)[:, :, None]
    if form.grid.span:
        terms = terms * take(steps, form.header_bytes, np.int8).reshape(rows, blocks.shape[1], -1, form.terms)

    lines = take(form.header_bytes, form.block_bytes, np.uint32).reshape(-1, form.run * form.grid.bits // 8)
    quads = np.zeros((len(lines), form.run), np.uint32)
    for quad in range(form.run):
        low = 0
        for line, shift, bits in form.places(quad):
            quads[:, quad] |= (lines[:, line] >> shift & ((1 << bits) - 1) * 0x01010101) << low
            low += bits
    return quads.view(np.uint8).reshape(rows, -1), np.moveaxis(terms.reshape(rows, -1, form.terms), -1, 0)
