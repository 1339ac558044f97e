"""Between rows of weights and the panels that `layouts.py` describes."""

import numpy as np

from nextoken.arrays import Array
from nextoken.backends.cpu.layouts import PANEL, Dense, Quantised, round_up
from nextoken.graph.weights import Codes


def _panels(rows: Array) -> Array:
    """[rows, …] → [panels, PANEL, …], with zeros after the last row."""
    if spare := round_up(len(rows), PANEL) - len(rows):
        rows = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, PANEL, *rows.shape[1:])


def pack_dense(form: Dense, rows: Array, out: Array) -> None:
    """`out` is [panels, panel bytes]."""
    unit = np.dtype(f"u{form.item}")
    panels, target = _panels(rows.view(unit)), out.view(unit).reshape(len(out), -1, PANEL)
    if form.dtype == "bfloat16":
        pairs = panels[:, PANEL // 2 :].astype(np.uint32)
        pairs <<= 16
        pairs |= panels[:, : PANEL // 2]
        panels, target = pairs, target.view(np.uint32)
    target[...] = panels.transpose(0, 2, 1)


def pack_codes(form: Quantised, rows: Codes, out: Array) -> None:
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
            low = 0
            for line, shift, bits in form.places(quad):
                lines[:, line] |= (quads[:, quad] >> low & ((1 << bits) - 1) * 0x01010101) << shift
                low += bits
        quads = lines
    put(blocks[..., form.header_bytes :], quads)
