"""Packing rows of weights into the panels that `layouts.py` describes, and unpacking them."""

import numpy as np

from nextoken.arrays import Array, ceil_div, round_up
from nextoken.backends.cpu.layouts import PANEL, Dense, Quantized
from nextoken.graph.weights import Codes


def _panels(rows: Array) -> Array:
    """[rows, …] → [panels, PANEL, …], with zeros after the last row."""
    if spare := round_up(len(rows), PANEL) - len(rows):
        rows = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, PANEL, *rows.shape[1:])


def pack_dense(form: Dense, rows: Array, out: Array) -> None:
    """`out` is [panels, panel bytes]. Rows are in its type, or else are rounded to bfloat16."""
    if rows.itemsize > form.item:
        rows = _bfloats(rows, rows.shape[1])
    unit = np.dtype(f"u{form.item}")
    panels, target = _panels(rows.view(unit)), out.view(unit).reshape(len(out), -1, PANEL)
    if form.dtype == "bfloat16":
        pairs = panels[:, PANEL // 2 :].astype(np.uint32)
        pairs <<= 16
        pairs |= panels[:, : PANEL // 2]
        panels, target = pairs, target.view(np.uint32)
    target[...] = panels.transpose(0, 2, 1)


def pack_pairs(rows: Array, out: Array) -> None:
    """Round floating-point rows to bfloat16, in the `Paired` layout."""
    pack_dense(Dense("float32"), _bfloats(rows, round_up(rows.shape[1], 2)).view(np.float32), out)


def _bfloats(rows: Array, width: int) -> Array:
    from ml_dtypes import bfloat16  # a slow import, which other precisions may not need

    narrow = np.zeros((len(rows), width), bfloat16)
    narrow[:, : rows.shape[1]] = rows
    return narrow


def pack_codes(form: Quantized, rows: Codes, out: Array) -> None:
    blocks = out.reshape(len(out), -1, form.block_bytes)
    shape = (len(out), PANEL, blocks.shape[1])

    def put(target: Array, source: Array) -> None:  # [panel, row, block, n] → [panel, block, n, row]
        target.view(source.dtype).reshape(*blocks.shape[:2], -1, PANEL)[...] = source.reshape(*shape, -1).transpose(
            0, 2, 3, 1
        )

    put(blocks[..., : 2 * PANEL * form.terms], _panels(rows.factors))
    if rows.steps is not None:
        put(blocks[..., 2 * PANEL * form.terms : form.header_bytes], _panels(rows.steps))
    quads = _panels(np.ascontiguousarray(rows.codes)).view(np.uint32)
    if form.grid.bits < 8:
        quads = quads.reshape(-1, form.run)
        lines = np.zeros((len(quads), form.run * form.grid.bits // 8), np.uint32)
        for quad in range(form.run):
            rest = quads[:, quad] ^ form.unpack(quad, lines.T.__getitem__)
            for line, shift, bits in form.places(quad):
                lines[:, line] |= (rest & ((1 << bits) - 1) * 0x01010101) << shift
                rest >>= bits
        quads = lines
    put(blocks[..., form.header_bytes :], quads)


def unpack_codes(form: Quantized, panels: Array, start: int, stop: int) -> Codes:
    """Rows `start` to `stop` of a matrix: the reverse of `pack_codes`."""
    panels = panels[start // PANEL : ceil_div(stop, PANEL)]
    blocks, rows = panels.reshape(len(panels), -1, form.block_bytes), stop - start

    def take(low: int, high: int, dtype: type) -> Array:  # [panel, block, n, row] → [row, block · n]
        numbers: Array = blocks[..., low:high].view(dtype).reshape(len(panels), blocks.shape[1], -1, PANEL)
        return numbers.transpose(0, 3, 1, 2).reshape(len(panels) * PANEL, -1)[start % PANEL :][:rows]

    factor_bytes = 2 * PANEL * form.terms
    factors = take(0, factor_bytes, np.float16).reshape(rows, -1, form.terms)
    steps = take(factor_bytes, form.header_bytes, np.int8).reshape(rows, -1, form.terms) if form.grid.span else None
    lines = take(form.header_bytes, form.block_bytes, np.uint32).reshape(-1, form.run * form.grid.bits // 8)
    quads = np.stack([form.unpack(quad, lines.T.__getitem__) for quad in range(form.run)], axis=1)
    return Codes(form.grid, quads.view(np.uint8).reshape(rows, -1), factors, steps)
