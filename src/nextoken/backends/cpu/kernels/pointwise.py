"""Elementwise kernels: activation functions, add, multiply, mask and scale; and copies of some rows or columns."""

import math
from collections.abc import Callable
from functools import reduce

from nextoken.architecture import Activation
from nextoken.backends.cpu.kernels.arithmetic import (
    LOG2_E, exp2, floats, fma, load_lanes, maximum, pieces, store_lanes, tanh,
)  # fmt: skip
from nextoken.backends.cpu.kernels.calling import Tile, kernel
from nextoken.backends.cpu.kernels.vector import I64, VF, VI, Value, loop, select


def _gated(x: Value, exponent: Value) -> Value:
    return x / (exp2(exponent) + 1.0)


def normal_cdf(x: Value) -> Value:
    """Φ(x), with erfc from Abramowitz and Stegun, 7.1.26: good to 1.5e-7."""
    t = 1.0 / fma((x.bits(VI) & 0x7FFFFFFF).bits(VF), 0.3275911 / math.sqrt(2), 1.0)
    terms = (-1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
    tail = reduce(lambda sum, c: fma(sum, t, c), terms, floats(1.061405429)) * exp2(x * x * (-LOG2_E / 2)) * 0.5
    return select(x < 0.0, tail, 1.0 - tail)


_TANH = -2 * LOG2_E * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is the sigmoid of 2u

ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "relu": lambda x: maximum(x, 0.0),
    "sigmoid": lambda x: _gated(floats(1), x * -LOG2_E),
    "tanh": tanh,
    "silu": lambda x: _gated(x, x * -LOG2_E),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: _gated(x, x * fma(x * x, _TANH * 0.044715, _TANH)),
}


@kernel
def activate(tile: Tile, function: Activation) -> None:
    out, x = tile.buffer(), tile.buffer()
    with tile.vectors() as (row, at):
        out[row].at(at).store(ACTIVATIONS[function](x[row].at(at).load()))


@kernel
def add(tile: Tile) -> None:
    out, a, b = tile.buffer(), tile.buffer(), tile.buffer()
    with tile.vectors() as (row, at):
        out[row].at(at).store(a[row].at(at).load() + b[row].at(at).load())


@kernel
def multiply(tile: Tile) -> None:
    out, a, b = tile.buffer(), tile.buffer(), tile.buffer()
    with tile.vectors() as (row, at):
        out[row].at(at).store(a[row].at(at).load() * b[row].at(at).load())


@kernel
def mask(tile: Tile) -> None:
    out, x, keep = tile.buffer(), tile.buffer(), tile.buffer()
    with tile.vectors() as (row, at):
        out[row].at(at).store(select(keep[row].at(at).load().equals(0.0), floats(0), x[row].at(at).load()))


@kernel
def scale(tile: Tile) -> None:
    out, x, factor = tile.buffer(), tile.buffer(), tile.number()
    with tile.vectors() as (row, at):
        out[row].at(at).store(x[row].at(at).load() * factor)


@kernel
def columns(tile: Tile, width: int) -> None:
    """`width` columns of each row, from `first` on."""
    out, x, first = tile.buffer(), tile.buffer(), tile.integer()
    with loop(0, tile.rows) as row:
        for at, lanes in pieces(width):
            store_lanes(out[row].at(at), load_lanes(x[row].at(first * 4 + at), lanes), lanes)


@kernel
def pick(tile: Tile) -> None:
    """Row `r` is the source's row `chosen[r]`."""
    out, source, chosen = tile.buffer(), tile.buffer(), tile.pointer()
    with tile.vectors() as (row, at):
        wanted = chosen.at((tile.row + row) * 8).load(I64)
        out[row].at(at).store(source[wanted].at(at).load())
