"""Matmul, and the quantization of its activations.

Each output is one lane's running sum over the inputs in order, whatever the tile around it.
"""

from collections.abc import Callable, Sequence

from nextoken.arrays import ceil_div, round_up
from nextoken.backends.cpu.kernels.arithmetic import (
    QuadSums, abs_max, dot_bfloats, floats, fma, hadamard, lanes_below, maximum, narrow_bfloat, prefetch,
    quads_together, round_scaled, sum_lanes,
)  # fmt: skip
from nextoken.backends.cpu.kernels.calling import Tile, kernel
from nextoken.backends.cpu.kernels.panels import codes, dense_weights, terms
from nextoken.backends.cpu.kernels.vector import (
    F32, I8, I32, I64, LANES, PTR, VI, Value, Var, const, function, isa, loop, select, when,
)  # fmt: skip
from nextoken.backends.cpu.layouts import (
    LINE, PANEL, Activations, Dense, Int8Activations, Layout, Paired, Quantized, input_bytes, row_stride,
)  # fmt: skip
from nextoken.quant.hadamard import ROTATION

# Bytes by which prefetches lead when each weight is used once. On Zen 5, 8 KB ahead into L1 saves 4% to 9% of a step
# of 1 to 6 tokens over 4 KB into L2. Prefetching at barriers or past the caches gains nothing.
AHEAD = 8192

Sums = list[list[Var]]  # [token][half of the panel]


class Prefetcher:
    """Asks for weights before they are needed. It moves `pace` bytes for each cache line that the tile reads."""

    def __init__(self, start: Value, pace: Value) -> None:
        self._start, self._pace, self._offset = start, pace, Var(0)

    def lines(self, count: int) -> None:
        for _ in range(count):
            prefetch(self._start.at(self._offset.get()))
            self._offset.set(self._offset.get() + self._pace)


def input_stride(form: Layout, width: int) -> int:
    return row_stride(input_bytes(form, width))


def _dense(form: Dense, width: int, w: Value, xs: Sequence[Value], halves: Sequence[int], ahead: Prefetcher) -> Sums:
    sums = [[Var(floats(0)) for _ in halves] for _ in xs]
    with loop(0, width) as k:
        ahead.lines(form.item // 2)
        weights = [dense_weights(form, w.at(k * (PANEL * form.item)), half) for half in halves]
        for x, row in zip(xs, sums, strict=True):
            value = x.at(k * 4).load(F32).splat()
            for weight, sum in zip(weights, row, strict=True):
                sum.set(fma(weight, value, sum.get()))
    return sums


def _paired(width: int, w: Value, xs: Sequence[Value], halves: Sequence[int], ahead: Prefetcher) -> Sums:
    sums = [[Var(floats(0)) for _ in halves] for _ in xs]
    with loop(0, ceil_div(width, 2)) as k:
        ahead.lines(2)
        weights = [w.at(k * LINE + 64 * half).load(VI) for half in halves]
        for x, row in zip(xs, sums, strict=True):
            value = x.at(k * 4).load(I32).splat()
            for weight, sum in zip(weights, row, strict=True):
                sum.set(dot_bfloats(sum.get(), weight, value))
    return sums


def _quantized(
    form: Quantized, width: int, w: Value, xs: Sequence[Value], halves: Sequence[int], ahead: Prefetcher
) -> Sums:
    grid, groups = form.grid, form.block // form.grid.group
    signed = grid.bits == 8 and isa().signed_bytes
    together = min(quads_together(grid.bits), grid.group // 4)
    run = max(form.run, together, 4 if len(xs) <= isa().integer_tile[0] else 1)  # unrolling takes time to compile
    sums = [[Var(floats(0)) for _ in halves] for _ in xs]
    with loop(0, round_up(width, form.block) // form.block) as index:
        block = w.at(index * form.block_bytes)
        ahead.lines(form.header_bytes // 64)
        with loop(0, groups) as group:
            inputs = [x.at((index * groups + group) * form.activations.group_bytes) for x in xs]
            starts = [
                x.at(grid.group + 4).load(I32).splat() if grid.zero and not signed else const(VI, 0) for x in inputs
            ]
            dots = [[QuadSums(start, together, signed) for _ in halves] for start in starts]
            with loop(0, grid.group // 4, run) as first:
                lines = block.at(group * form.group_bytes + first * (LINE * grid.bits // 8) + form.header_bytes)
                for quad in range(run):
                    ahead.lines((quad + 1) * grid.bits // 4 - quad * grid.bits // 4)
                    weights = [codes(form, lines, quad, half) for half in halves]
                    weights = [weight ^ -0x7F7F7F80 for weight in weights] if signed else weights
                    for x, row in zip(inputs, dots, strict=True):
                        value = x.at(first * 4 + 4 * quad).load(I32)
                        for weight, dot in zip(weights, row, strict=True):
                            dot.add(weight, value)
            for h, half in enumerate(halves):
                scale, *minimum = terms(form, block, group, half)
                minimum = [term - scale * 128.0 for term in minimum] if signed else minimum
                for x, row, totals in zip(inputs, dots, sums, strict=True):
                    both = scale * x.at(grid.group).load(F32).splat()
                    totals[h].set(fma(row[h].total.get().to("sitofp", F32), both, totals[h].get()))
                    if minimum:
                        totals[h].set(fma(minimum[0], x.at(grid.group + 4).load(F32).splat(), totals[h].get()))
    return sums


def _register_tile(form: Layout, width: int, tokens: int, whole: bool) -> Callable[..., None]:
    """A function that multiplies one panel by `tokens` rows: `whole`, or else half by half."""

    @function(PTR, PTR, PTR, I64, PTR, I64)
    def tile(w: Value, x: Value, out: Value, out_stride: Value, next_weights: Value, pace: Value) -> None:
        xs = [x.at(t * input_stride(form, width)) for t in range(tokens)]
        passes = [(0, 1)] if whole else [(0,), (1,)]
        ahead = Prefetcher(next_weights, pace // len(passes))
        for halves in passes:
            if isinstance(form, Dense):
                sums = _dense(form, width, w, xs, halves, ahead)
            elif isinstance(form, Paired):
                sums = _paired(width, w, xs, halves, ahead)
            else:
                sums = _quantized(form, width, w, xs, halves, ahead)
            for t, row in enumerate(sums):
                for half, sum in zip(halves, row, strict=True):
                    out.at(out_stride * t + 4 * LANES * half).store(sum.get())

    return tile


@kernel
def matmul(tile: Tile, form: Layout, width: int) -> None:
    out, x, weights = tile.buffer(), tile.buffer(), tile.buffer().start
    tile_rows, vectors = isa().integer_tile if isinstance(form, Quantized) else isa().float_tile
    tallest = max(tile_rows, isa().streaming_rows)
    whole = tallest if vectors == 2 else min(tile_rows // 2, 2)  # tokens for which a whole panel fits in registers
    variants = {tokens: _register_tile(form, width, tokens, tokens <= whole) for tokens in range(1, tallest + 1)}
    size, tiles = form.panel_bytes(width), select(tile.rows > tallest, ceil_div(tile.rows, tile_rows), 1)
    # One pass streams its weights. Several reuse them from the cache, and share the fetching of the next panel.
    lead, pace = select(tile.rows > whole, const(I64, size), AHEAD), ceil_div(const(I64, 64), tiles)
    small, larger = tile.rows // tiles, tile.rows % tiles
    with loop(0, ceil_div(tile.columns, PANEL)) as panel:
        w, done = weights.at(panel * size), Var(0)
        with loop(0, tiles) as index:
            count = select(index < larger, small + 1, small)
            upcoming = w.at(lead + index * pace * (size // 64))
            for tokens, variant in variants.items():
                with when(count.equals(tokens)):
                    variant(w, x[done.get()], out[done.get()].at(panel * (4 * PANEL)), out.stride, upcoming, pace)
            done.set(done.get() + count)


@kernel
def quantize(tile: Tile, form: Activations, ragged: bool) -> None:
    """Round activations to 8 or 16 bits, 64 at a time. A `ragged` row ends within those."""
    out, x, channel_scales = tile.buffer(), tile.buffer(), tile.buffer().start
    with loop(0, tile.rows) as row, loop(0, tile.columns, ROTATION) as start:
        places = [start + LANES * i for i in range(4)]
        values = [x[row].at(at * 4).load() for at in places]
        if ragged:
            inside = (lanes_below(tile.columns - at) for at in places)
            values = [select(mask, value, 0.0) for mask, value in zip(inside, values, strict=True)]
        if not isinstance(form, Int8Activations):
            for at, value in zip(places, values, strict=True):
                out[row].at(at * 2).store(narrow_bfloat(value))
            return
        if form.rotated:
            values = hadamard(
                [value * channel_scales.at(at * 4).load() for at, value in zip(places, values, strict=True)]
            )
        per_group = form.group // LANES
        for first in range(0, 4, per_group):
            target = out[row].at((start + first * LANES) // form.group * form.group_bytes)
            _store_group(form, target, values[first : first + per_group])


def _store_group(form: Int8Activations, target: Value, group: Sequence[Value]) -> None:
    """Each scale covers one group of one token."""
    scale = maximum(abs_max(group) * (1 / 127), 1e-30)
    quantized = [round_scaled(value, 1.0 / scale) for value in group]
    for i, integers in enumerate(quantized):
        target.at(LANES * i).store(integers.to("trunc", I8))
    sum = (sum_lanes(quantized).lane() << 16).shift_signed(16)
    target.at(form.group).store(scale.lane())
    target.at(form.group + 4).store(sum * -form.zero if form.zero else (0 - sum).to("sitofp", F32) * scale.lane())
