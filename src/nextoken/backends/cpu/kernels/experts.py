"""Mixture-of-experts kernels: top-k routing, grouping tokens by expert, the grouped matmul, and the weighted sum.

A pair is one of a token's choices, numbered token × chosen + rank. An expert that no pair names is never read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import add

from nextoken.arrays import ceil_div, round_up
from nextoken.backends.cpu.kernels.arithmetic import (
    LOG2_E, exp2, floats, fma, lane_numbers, lanes_below, load_lanes, maximum, minimum, pieces, reduce_lanes,
    store_lanes,
)  # fmt: skip
from nextoken.backends.cpu.kernels.calling import Rows, Tile, inline, kernel
from nextoken.backends.cpu.kernels.matmul import input_stride, matmul, quantize
from nextoken.backends.cpu.kernels.vector import (
    F32, I32, I64, LANES, VI, Operand, Value, Var, const, integer, loop, repeat, scratch, select, when,
)  # fmt: skip
from nextoken.backends.cpu.layouts import PANEL, Activations, Layout, input_bytes
from nextoken.quant.hadamard import ROTATION

OUTPUTS = 8 * PANEL  # of one expert, in one tile
GATHERED = 48  # pairs that go through those outputs together
NONE = -1


def _inside(at: Value, count: int) -> Value:
    """Which lanes of the vector at byte `at` lie within `count` numbers."""
    return lanes_below(count - at // 4)


@contextmanager
def _top_k(x: Value, count: int, k: int) -> Iterator[tuple[Value, Value]]:
    """Loop over (rank, index) of the `k` greatest magnitudes. They compare as integers, so even NaNs have ranks."""
    keys = scratch(4 * round_up(count, LANES))
    with loop(0, 4 * count, 4 * LANES) as at:
        keys.at(at).store(select(_inside(at, count), x.at(at).load(VI) & 0x7FFFFFFF, NONE))
    with loop(0, k) as rank:
        best, indices = Var(const(VI, NONE)), Var(const(VI, 0))
        with loop(0, 4 * count, 4 * LANES) as at:
            key = keys.at(at).load(VI)
            here = lane_numbers() + (at // 4).to("trunc", I32).splat()
            indices.set(select(key > best.get(), here, indices.get()))
            best.set(maximum(best.get(), key))
        leading = select(best.get().equals(reduce_lanes(best.get(), maximum)), indices.get(), count)
        index = reduce_lanes(leading, minimum).lane().to("zext", I64)
        keys.at(index * 4).store(const(I32, NONE))
        yield rank, index


@kernel
def route(tile: Tile, count: int, chosen: int, rescaled: bool) -> None:
    out, x, weights = tile.buffer(), tile.buffer(), scratch(4 * round_up(count, LANES))
    with loop(0, tile.rows) as row:

        def scores(at: Value) -> Value:
            return select(_inside(at, count), x[row].at(at).load(), float("-inf"))

        top, row_sum, kept = Var(floats(float("-inf"))), Var(floats(0)), Var(const(F32, 0.0))
        with loop(0, 4 * count, 4 * LANES) as at:
            top.set(maximum(top.get(), scores(at)))
        row_max = reduce_lanes(top.get(), maximum)
        with loop(0, 4 * count, 4 * LANES) as at:
            weights.at(at).store(weight := exp2((scores(at) - row_max) * LOG2_E))
            row_sum.set(row_sum.get() + weight)
            out[row].at(at).store(floats(0))
        with _top_k(weights, count, chosen) as (_, index):
            out[row].at(index * 4).store(weight := weights.at(index * 4).load(F32))
            kept.set(kept.get() + weight)
        divisor = kept.get().splat() if rescaled else reduce_lanes(row_sum.get(), add)
        with loop(0, 4 * count, 4 * LANES) as at:
            out[row].at(at).store(out[row].at(at).load() / divisor)


@kernel
def top_k(tile: Tile, count: int, k: int, part: str) -> None:
    out, x = tile.buffer(), tile.buffer()
    with loop(0, tile.rows) as row, _top_k(x[row], count, k) as (rank, index):
        out[row].at(rank * 4).store(index.to("sitofp", F32) if part == "places" else x[row].at(index * 4).load(F32))


class ExpertLists:
    """Which pairs chose each expert, in 64-bit words: how many are in use, which, and a linked list for each."""

    def __init__(self, start: Value, experts: int) -> None:
        self.used, self._experts = start, experts

    def expert(self, index: Operand) -> Value:
        return self.used.at((integer(index) + 1) * 8)

    def first(self, expert: Value) -> Value:
        return self.expert(expert + self._experts)

    def after(self, pair: Value) -> Value:
        return self.expert(pair + 2 * self._experts)

    @staticmethod
    def token_bytes(experts: int, chosen: int) -> int:
        """Enough for any number of tokens, one included."""
        return 8 * (1 + 2 * experts + chosen)


@kernel
def group_by_expert(tile: Tile, experts: int, chosen: int) -> None:
    """One tile covers every token."""
    lists, choices, used = ExpertLists(tile.pointer(), experts), tile.buffer(), Var(0)
    with loop(0, experts) as expert:
        lists.first(expert).store(const(I64, NONE))
    with loop(0, tile.rows * chosen) as pair:
        expert = choices[pair // chosen].at(pair % chosen * 4).load(F32).to("fptosi", I64)
        lists.after(pair).store(earlier := lists.first(expert).load(I64))
        lists.first(expert).store(pair)
        with when(earlier < 0):
            lists.expert(used.get()).store(expert)
            used.set(used.get() + 1)
    lists.used.store(used.get())


def workspace_bytes(form: Layout, width: int) -> int:
    return GATHERED * (4 * OUTPUTS + input_stride(form, width))


def tiles(outputs: int, chosen: int) -> int:
    """With one token, each tile has one expert. With more, it takes every `chosen`-th of those in use."""
    return chosen * ceil_div(outputs, OUTPUTS)


@kernel
def quantize_inputs(tile: Tile, form: Activations, width: int, runs: int) -> None:
    """A row holds `runs` inputs, and each is quantized alone."""
    out, x, channel_scales = tile.buffer(), tile.buffer(), tile.buffer()
    with loop(0, runs) as run:
        parts = out.across(run * form.row_bytes(width)), x.across(run * (4 * width)), channel_scales
        inline(quantize(form, width % ROTATION != 0), parts, tile.rows, width)


@kernel
def expert_matmul(tile: Tile, form: Layout, width: int, outputs: int, experts: int, chosen: int, shared: bool) -> None:
    """Gather an expert's inputs, multiply them, and scatter the results. If `shared`, a token has only one input."""
    out, x, workspace, lists = tile.buffer(), tile.buffer(), tile.buffer().start, ExpertLists(tile.pointer(), experts)
    matrices, matrix_bytes = tile.pointer(), tile.integer()
    results = Rows(workspace, integer(4 * OUTPUTS))
    inputs = Rows(results[GATHERED], integer(input_stride(form, width)))
    blocks, size, pairs = tiles(outputs, 1), input_bytes(form, width), scratch(8 * GATHERED)
    first = tile.column % blocks * OUTPUTS
    columns = minimum(outputs - first, OUTPUTS)

    with loop(tile.column // blocks, lists.used.load(I64), chosen) as index:
        expert = lists.expert(index).load(I64)
        panels = Rows(matrices.at(expert * matrix_bytes + first // PANEL * form.panel_bytes(width)), integer(0))
        pair = Var(lists.first(expert).load(I64))
        with repeat(lambda: pair.get() >= 0):
            count = Var(0)
            with repeat(lambda: (pair.get() >= 0) & (count.get() < GATHERED)):
                source = x[pair.get() // chosen].at(0 if shared else pair.get() % chosen * size)
                _copy(source, inputs[count.get()], integer(size // 4))
                pairs.at(count.get() * 8).store(pair.get())
                pair.set(lists.after(pair.get()).load(I64))
                count.set(count.get() + 1)
            inline(matmul(form, width), (results, inputs, panels), count.get(), columns)
            with loop(0, count.get()) as row:
                done = pairs.at(row * 8).load(I64)
                _copy(results[row], out[done // chosen].at((done % chosen * outputs + first) * 4), columns)


def _copy(source: Value, target: Value, words: Value) -> None:
    whole = words // LANES * (4 * LANES)
    for start, stop, step, kind in ((integer(0), whole, 4 * LANES, VI), (whole, words * 4, 4, I32)):
        with loop(start, stop, step) as at:
            target.at(at).store(source.at(at).load(kind))


@kernel
def blend(tile: Tile, width: int, count: int) -> None:
    out, x, weights = tile.buffer(), tile.buffer(), tile.buffer()

    def weigh(row: Value, at: Operand, lanes: int) -> None:
        sum = Var(floats(0))
        with loop(0, count) as index:
            value = load_lanes(x[row].at(index * (4 * width) + at), lanes)
            sum.set(fma(value, weights[row].at(index * 4).load(F32).splat(), sum.get()))
        store_lanes(out[row].at(at), sum.get(), lanes)

    whole = width // LANES * (4 * LANES)
    with loop(0, tile.rows) as row:
        with loop(0, whole, 4 * LANES) as at:
            weigh(row, at, LANES)
        for _, lanes in pieces(width % LANES):
            weigh(row, whole, lanes)
