"""Attention scores and patterns, which fused attention never forms. They are written into arrays with no padding."""

from nextoken.arrays import ceil_div
from nextoken.backends.cache import PAGE
from nextoken.backends.cpu.kernels.arithmetic import (
    LOG2_E, exp2, floats, fma, maximum, minimum, reduce_lanes, sum_lanes, tanh,
)  # fmt: skip
from nextoken.backends.cpu.kernels.calling import Tile, kernel
from nextoken.backends.cpu.kernels.vector import (
    F32, I8, I64, LANES, VI, Value, Var, isa, loop, scratch, select, vector, when,
)  # fmt: skip
from nextoken.backends.cpu.layouts import HeadCache

MASKED = float("-inf")


def _copy(source: Value, target: Value, count: Value) -> None:
    with loop(0, count) as lane:
        target.at(lane * 4).store(source.at(lane * 4).load(F32))


def _store(row: Value, at: Value, length: Value, x: Value) -> None:
    """The lanes of `x` that fall within a row of `length` floats."""
    with when(at + LANES <= length):
        row.at(at * 4).store(x)
    with when(at + LANES > length):
        spare = scratch(4 * LANES)
        spare.store(x)
        _copy(spare, row.at(at * 4), length - at)


@kernel
def scores(tile: Tile, head: HeadCache, group: int, cap: float | None) -> None:
    """The tile's rows are tokens, and its column is a query head. `visible` has a byte for each token and position."""
    out, q, visible = tile.buffer(), tile.buffer(), tile.buffer()
    pages, layer, page_bytes = tile.pointer(), tile.pointer(), tile.integer()
    length, scale, height = tile.integer(), tile.number(), isa().attention_tile[0]
    with loop(0, length, LANES) as at, loop(0, tile.rows, height) as top:
        rows = [minimum(top + r, tile.rows - 1) for r in range(height)]  # past the end, the last is made again
        masks = [visible[row].at(at).load(vector(I8)) for row in rows]
        seen = sum(masks[1:], masks[0]).bits(vector(I64, 2))
        sums = [Var(floats(0)) for _ in rows]
        with when((seen.lane(0) | seen.lane(1)) > 0):
            page = pages.at(at // PAGE * 8).load(I64)
            keys = layer.at(page * page_bytes + tile.column // group * (2 * head.block_bytes) + at % PAGE * 4)

            def multiply(step: Value, parts: int) -> None:
                unit = keys.at(step * (4 * PAGE) + head.scale_bytes)
                for part in range(parts):
                    key = unit.load()
                    if head.integers:
                        key = (unit.load(VI) << 16 - 16 * part).shift_signed(16).to("sitofp", F32)
                    for row, total in zip(rows, sums, strict=True):
                        query = q[row].at((step * head.per_unit + part) * 4).load(F32).splat()
                        total.set(fma(key, query, total.get()))

            whole = head.width // head.per_unit
            with loop(0, whole) as step:
                multiply(step, head.per_unit)
            with loop(whole, ceil_div(head.width, head.per_unit)) as step:
                multiply(step, 1)
            for total in sums:
                score = total.get() * (keys.load() * scale if head.integers else scale)
                total.set(tanh(score * (1 / cap)) * float(cap) if cap else score)
        for row, mask, total in zip(rows, masks, sums, strict=True):
            _store(out[row], at, length, select(mask > 0, total.get(), MASKED))


@kernel
def softmax(tile: Tile) -> None:
    """Over each row. Masked positions add exactly 0, so a row has the same bits however many follow it."""
    out, x, length = tile.buffer(), tile.buffer(), tile.integer()
    whole, last = length & -LANES, scratch(4 * LANES)  # what is left of a row after its whole vectors
    with loop(0, tile.rows) as row:
        last.store(floats(MASKED))
        _copy(x[row].at(whole * 4), last, length - whole)
        top, total = Var(last.load()), Var(floats(0))
        with loop(0, whole, LANES) as at:
            top.set(maximum(top.get(), x[row].at(at * 4).load()))
        peak = reduce_lanes(top.get(), maximum)

        def weigh(source: Value, target: Value) -> None:
            weight = exp2((source.load() - peak) * LOG2_E, negative=True)
            total.set(total.get() + weight)
            target.store(weight)

        with loop(0, whole, LANES) as at:
            weigh(x[row].at(at * 4), out[row].at(at * 4))
        weigh(last, last)
        divisor = sum_lanes([total.get()])
        with loop(0, whole, LANES) as at:
            out[row].at(at * 4).store(out[row].at(at * 4).load() / divisor)
        _store(out[row], whole, length, last.load() / divisor)
