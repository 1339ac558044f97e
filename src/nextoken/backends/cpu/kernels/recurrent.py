"""Recurrent layers: a short convolution and the gated delta rule. A tile's row is a segment, taken token by token.

A segment may end in draft tokens, which the next one rolls back. So recent inputs are kept in ring buffers, indexed by
position, and nothing that cannot be undone is done for a draft token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from nextoken.arrays import round_up
from nextoken.backends.base import MAX_DRAFT_TOKENS
from nextoken.backends.cpu.kernels.arithmetic import LOG2_E, exp2, floats, fma, load_lanes, maximum, pieces, store_lanes
from nextoken.backends.cpu.kernels.calling import Record, Rows, Tile, kernel
from nextoken.backends.cpu.kernels.vector import F32, I64, LANES, Value, Var, isa, loop, scratch, select, vector, when
from nextoken.backends.cpu.layouts import SEQUENCE_FIELDS
from nextoken.graph import ops

CHANNELS = 512  # in one tile of a convolution


@dataclass(frozen=True)
class Ring:
    """A convolution's state: its inputs at the last `rows` positions."""

    length: int
    channels: int

    @property
    def rows(self) -> int:
        return MAX_DRAFT_TOKENS + self.length

    @property
    def row_bytes(self) -> int:
        return 4 * round_up(self.channels, LANES)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class DeltaHead:
    """One head's state: the position that its matrix has reached, the matrix, and a ring of later draft tokens."""

    key_width: int
    value_width: int

    @property
    def matrix_bytes(self) -> int:
        return 4 * self.key_width * round_up(self.value_width, LANES)

    @property
    def entry_widths(self) -> tuple[int, ...]:
        """Floats in a draft token's k, v, beta and decay."""
        return self.key_width, self.value_width, 1, 1

    @property
    def entry_bytes(self) -> int:
        return 4 * round_up(sum(self.entry_widths), LANES)

    @property
    def size(self) -> int:
        return 64 + self.matrix_bytes + MAX_DRAFT_TOKENS * self.entry_bytes


def ring_of(op: ops.Convolve) -> Ring:
    return Ring(op.state_shape[0] + 1, op.width)


def head_of(op: ops.Recurrence) -> DeltaHead:
    return DeltaHead(*op.state_shape[1:])


def state_bytes(op: ops.Recurrence) -> int:
    return ring_of(op).size if isinstance(op, ops.Convolve) else op.state_shape[0] * head_of(op).size


def _sequence(tile: Tile) -> tuple[Record, Value]:
    """The tile's segment, and this operation's part of its state. Takes three of the call's arguments."""
    table, states, state_bytes = tile.pointer(), tile.pointer(), tile.integer()
    segment = Record(table.at(tile.row * (8 * len(SEQUENCE_FIELDS))), SEQUENCE_FIELDS)
    return segment, states.at(segment["state"] * state_bytes)


@kernel
def convolve(tile: Tile, ring: Ring, biased: bool) -> None:
    out, x, stored, biases = tile.buffer(), tile.buffer(), tile.pointer(), tile.pointer()
    (segment, state), length, left = _sequence(tile), ring.length, tile.column * 4
    start, stop, first_row = segment["start"], segment["stop"], segment["token"]

    def given(position: Value) -> Value:
        return x[first_row + position - start].at(left)

    def kept(position: Value) -> Value:
        return state.at(position % ring.rows * ring.row_bytes + left)

    zeros, weights = scratch(4 * CHANNELS), [scratch(4 * CHANNELS) for _ in range(length)]
    with loop(0, tile.columns * 4, 4 * LANES) as at:
        zeros.at(at).store(floats(0))
        by_channel = stored.at((left + at) * length).load(vector(F32, LANES * length))
        for tap, row in enumerate(weights):
            row.at(at).store(by_channel.shuffle(range(tap, LANES * length, length)))

    with loop(start, stop) as position:
        seen = (position - back for back in reversed(range(length)))
        sources = [select(at >= start, given(at), select(at >= 0, kept(at), zeros)) for at in seen]
        target = out[first_row + position - start].at(left)
        with loop(0, tile.columns * 4, 4 * LANES) as at:
            sum = biases.at(left + at).load() if biased else floats(0)
            for source, weight in zip(sources, weights, strict=True):
                sum = fma(source.at(at).load(), weight.at(at).load(), sum)
            target.at(at).store(sum)

    with loop(maximum(segment["certain"] - (length - 1), start), stop) as position:
        source, target = given(position), kept(position)
        with loop(0, tile.columns * 4, 4 * LANES) as at:
            target.at(at).store(source.at(at).load())


@kernel
def delta_rule(tile: Tile, head: DeltaHead, group: int, key_heads: int) -> None:
    """The tile's column is a head; each `group` in turn takes a query and a key. Accepted drafts are replayed first."""
    out, q, *inputs = (tile.buffer() for _ in range(6))
    segment, state = _sequence(tile)
    state, start, stop = state.at(tile.column * head.size), segment["start"], segment["stop"]
    matrix, widths = state.at(64), head.entry_widths

    def given(rows: Rows, position: Value, width: int, shared: bool = False) -> Value:
        index = tile.column // group % key_heads if shared else tile.column
        return rows[segment["token"] + position - start].at(index * (4 * width))

    def entries(position: Value) -> list[tuple[Value, Value]]:
        """Where the step gives each of k, v, beta and decay, and where the ring keeps it."""
        entry = matrix.at(position % MAX_DRAFT_TOKENS * head.entry_bytes + head.matrix_bytes)
        return [
            (given(rows, position, widths[part], shared=part == 0), entry.at(4 * sum(widths[:part])))
            for part, rows in enumerate(inputs)
        ]

    with when(start.equals(0)):
        state.store(start)
        with loop(0, head.matrix_bytes, 4 * LANES) as offset:
            matrix.at(offset).store(floats(0))
    reached = state.load(I64)
    certain = maximum(segment["certain"], reached)

    # The matrix's columns do not affect each other, so it is stored, and run, in strips that fit the nearest cache.
    vectors, across = list(pieces(head.value_width)), isa().attention_tile[1]
    spare, discarded = scratch(4 * LANES * across * head.key_width), scratch(4 * head.value_width)
    for first in range(0, len(vectors), across):
        strip = vectors[first : first + across]
        stored = matrix.at(strip[0][0] * head.key_width)
        source = Var(stored)
        with loop(reached, stop) as position:
            fresh, target = position >= start, select(position < certain, stored, spare)
            k, v, beta, decay = (select(fresh, *places) for places in entries(position))
            query = select(fresh, given(q, position, head.key_width, shared=True), k)
            result = select(fresh, given(out, position, head.value_width), discarded)
            values = [load_lanes(v.at(at), lanes) for at, lanes in strip]
            outputs = _update(head, source.get(), target, query, k, values, _number(beta), _number(decay))
            for (at, lanes), output in zip(strip, outputs, strict=True):
                store_lanes(result.at(at), output, lanes)
            source.set(target)

    with loop(maximum(certain, start), stop) as position:
        for (from_step, in_ring), width in zip(entries(position), widths, strict=True):
            for at, lanes in pieces(width):
                store_lanes(in_ring.at(at), load_lanes(from_step.at(at), lanes), lanes)
    state.store(certain)


def _number(pointer: Value) -> Value:
    return pointer.load(F32).splat()


def _update(
    head: DeltaHead, source: Value, target: Value, q: Value, k: Value, v: list[Value], beta: Value, decay: Value
) -> list[Value]:
    """One token's change to a strip of the matrix, from `source` to `target`. Returns that strip of q · S."""

    def weighted_rows(weights: Value, row: Callable[[Value, Value, int], Value]) -> list[Value]:
        sums = [Var(floats(0)) for _ in v]
        with loop(0, head.key_width) as index:
            weight, key = _number(weights.at(index * 4)), _number(k.at(index * 4))
            for column, sum in enumerate(sums):
                sum.set(fma(row((index * len(v) + column) * (4 * LANES), key, column), weight, sum.get()))
        return [sum.get() for sum in sums]

    predicted = weighted_rows(k, lambda at, key, column: source.at(at).load())
    corrections = [(value - old * decay) * beta for value, old in zip(v, predicted, strict=True)]

    def corrected(at: Value, key: Value, column: int) -> Value:
        target.at(at).store(row := fma(key, corrections[column], source.at(at).load() * decay))
        return row

    return weighted_rows(q, corrected)


def _softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + t), with t = exp(−|x|). The logarithm is 2 artanh(t / (2 + t)), by its series."""
    t = exp2(select(x < 0.0, x, 0.0 - x) * LOG2_E)
    s = t / (t + 2.0)
    series = reduce(lambda sum, odd: fma(sum, s * s, 2 / odd), range(13, 0, -2), floats(2 / 15))
    return fma(series, s, maximum(x, 0.0))


@kernel
def decay(tile: Tile) -> None:
    out, x, offsets, log_rates = tile.buffer(), tile.buffer(), tile.buffer().start, tile.buffer().start
    with tile.vectors() as (row, at):
        rate = exp2(log_rates.at(at).load() * LOG2_E)
        out[row].at(at).store(exp2(rate * _softplus(x[row].at(at).load() + offsets.at(at).load()) * -LOG2_E))
