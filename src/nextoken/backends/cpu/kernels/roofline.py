"""Microbenchmarks for the roofline: loops that only read memory, or only multiply."""

from functools import reduce
from operator import add

from nextoken.backends.cpu.kernels.arithmetic import dot_bfloats, dot_bytes, fma, prefetch
from nextoken.backends.cpu.kernels.calling import Tile, kernel
from nextoken.backends.cpu.kernels.matmul import AHEAD
from nextoken.backends.cpu.kernels.vector import I32, VF, VI, Var, const, isa, loop


def chains() -> int:
    """Independent 16-lane sums: enough to fill the pipelines, and few enough to stay in registers."""
    return 16 if isa().lanes == 16 else 6


@kernel
def read(tile: Tile) -> None:
    """Sum `columns` bytes."""
    out, source = tile.buffer().start, tile.buffer().start
    sum = Var(const(VI, 0))
    with loop(0, tile.columns, 256) as at:
        for line in range(0, 256, 64):
            prefetch(source.at(at + line + AHEAD))
            sum.set(sum.get() + source.at(at + line).load(VI))
    out.store(sum.get())


@kernel
def multiply(tile: Tile, operands: str) -> None:
    """`columns` multiply-adds of 32 bits of `operands`, in each of 16 lanes."""
    place, kind = tile.buffer().start, VI if operands == "int8" else VF
    sums = [Var(place.at(64 * i).load(kind)) for i in range(chains())]
    weights, x = place.load(VI), place.at(64).load(VI)
    with loop(0, tile.columns, chains()):
        for sum in sums:
            if operands == "float32":
                sum.set(fma(weights.bits(VF), x.bits(VF), sum.get()))
            elif operands == "bfloat16":
                sum.set(dot_bfloats(sum.get(), weights, x))
            elif isa().dot in ("vnni", "sdot"):
                sum.set(dot_bytes(sum.get(), weights, x.lane(), False))
            else:  # or the multiplication would be hoisted out of the loop
                sum.set(dot_bytes(before := sum.get(), before, place.load(I32), False))
    place.store(reduce(add, (sum.get() for sum in sums)))
