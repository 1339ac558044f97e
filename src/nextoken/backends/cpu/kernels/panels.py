"""Unpacking and dequantizing panels of weights in registers, for the matmul and for the embedding lookup."""

from nextoken.backends.cpu.kernels.arithmetic import fma, hadamard, widen_bfloat, widen_half
from nextoken.backends.cpu.kernels.calling import Tile, kernel, token
from nextoken.backends.cpu.kernels.vector import F32, I8, I16, LANES, VI, Operand, Value, loop, vector
from nextoken.backends.cpu.layouts import LINE, PANEL, Dense, Layout, Paired, Quantized
from nextoken.quant.hadamard import ROTATION


def dense_weights(form: Dense, column: Value, half: Operand) -> Value:
    """One input's weights for 16 rows: the panel's first or second half."""
    if form.dtype == "float32":
        return column.at(half * 64).load()
    if form.dtype == "float16":
        return widen_half(column.at(half * 32).load(vector(I16)))
    return widen_bfloat(column.load(VI), half)


def codes(form: Quantized, run: Value, quad: int, half: Operand) -> Value:
    """A quad's codes for 16 rows, one to a byte."""
    unpacked: Value = form.unpack(quad, lambda line: run.at(half * 64 + line * LINE).load(VI))
    return unpacked


def terms(form: Quantized, block: Value, group: Operand, half: Operand) -> list[Value]:
    """A group's scale for 16 rows, and its minimum if it has one."""
    found = []
    for term in range(form.terms):
        factor = widen_half(block.at(half * 32 + term * 2 * PANEL).load(vector(I16)))
        if form.grid.unit != 1:
            factor = factor * form.grid.unit
        if form.grid.span:
            steps = block.at((group * form.terms + 2 * form.terms + term) * PANEL + half * LANES)
            factor = factor * steps.load(vector(I8)).to("sitofp", F32)
        found.append(factor)
    return found


@kernel
def embed(tile: Tile, form: Layout, by: str) -> None:
    """Unpack one row of a table for each token."""
    out, tokens = tile.buffer(), tile.pointer()
    table, panel_bytes, channel_scales = tile.pointer(), tile.integer(), tile.pointer()
    with loop(0, tile.rows) as row:
        index = token(tokens, tile.row + row)[by]
        panel, half, lane = table.at(index // PANEL * panel_bytes), index // LANES % 2, index % LANES
        if isinstance(form, Dense):
            with loop(0, tile.columns) as k:
                out[row].at(k * 4).store(dense_weights(form, panel.at(k * (PANEL * form.item)), half).lane(lane))
        elif isinstance(form, Paired):
            with loop(0, tile.columns) as k:
                out[row].at(k * 4).store(widen_bfloat(panel.at(k // 2 * LINE + half * 64).load(VI), k % 2).lane(lane))
        else:
            _unpack_row(form, panel, half, lane, out[row], tile.columns)
        if isinstance(form, Quantized) and form.rotated:
            with loop(0, tile.columns * 4, 4 * ROTATION) as start:
                places = [start + 4 * LANES * i for i in range(4)]
                for at, x in zip(places, hadamard([out[row].at(at).load() for at in places]), strict=True):
                    out[row].at(at).store(x * channel_scales.at(at).load())


def _unpack_row(form: Quantized, panel: Value, half: Value, lane: Value, out: Value, width: Value) -> None:
    size = form.grid.group
    with loop(0, width, size) as start:
        block, group = panel.at(start // form.block * form.block_bytes), start % form.block // size
        scale, *minimum = (term.lane(lane).splat() for term in terms(form, block, group, half))
        first = block.at(group * form.group_bytes + form.header_bytes)
        for quad in range(size // 4):
            out.at(start * 4 + 4 * quad).store(codes(form, first, quad, half).lane(lane))
        row = [out.at(start * 4 + at).load(vector(I8)).to("uitofp", F32) for at in range(0, size, LANES)]
        for i, x in enumerate(row):
            weights = fma(x, scale, 0.0 - minimum[0]) if minimum else (x - float(form.grid.zero)) * scale
            out.at(start * 4 + 4 * LANES * i).store(weights)
