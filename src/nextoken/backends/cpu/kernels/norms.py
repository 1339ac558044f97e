"""RMSNorm and LayerNorm in three parts: norm scale, division, and gain. Each works on runs of `width` floats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nextoken.backends.cpu.kernels.arithmetic import floats, fma, load_lanes, pieces, sqrt, store_lanes, sum_lanes
from nextoken.backends.cpu.kernels.calling import Tile, kernel
from nextoken.backends.cpu.kernels.vector import F32, LANES, Operand, Value, Var, loop


@contextmanager
def runs(tile: Tile, width: int) -> Iterator[tuple[Value, Value]]:
    """Loop over (row, index of the run within the tile)."""
    with loop(0, tile.rows) as row, loop(0, tile.columns // width) as index:
        yield row, index


def along(width: int, body: Callable[[Operand, int, int], None]) -> None:
    """`body(byte offset, lanes, chain)` for each vector of a run. Four chains let a sum overlap its own latency."""
    whole = width // (4 * LANES) * 4 * LANES
    with loop(0, 4 * whole, 16 * LANES) as start:
        for chain in range(4):
            body(start + 4 * LANES * chain, LANES, chain)
    for chain, (offset, lanes) in enumerate(pieces(width - whole)):
        body(4 * whole + offset, lanes, chain)


def mean(width: int, term: Callable[[Operand, int, Value], Value]) -> Value:
    sums = [Var(floats(0)) for _ in range(4)]
    along(width, lambda at, lanes, chain: sums[chain].set(term(at, lanes, sums[chain].get())))
    return sum_lanes([sum.get() for sum in sums]) / float(width)


def centred(x: Value, width: int, centre: bool) -> Callable[[Operand, int], Value]:
    """Reads a vector of the run, less its mean if the norm centres. Lanes past the end are zero."""
    if not centre:
        return lambda at, lanes: load_lanes(x.at(at), lanes)
    average = mean(width, lambda at, lanes, sum: sum + load_lanes(x.at(at), lanes))
    return lambda at, lanes: (
        load_lanes(x.at(at), lanes) - average.shuffle([i if i < lanes else LANES for i in range(LANES)], floats(0))
    )


@kernel
def norm_scale(tile: Tile, width: int, centre: bool, epsilon_outside: bool) -> None:
    out, x, epsilon = tile.buffer(), tile.buffer(), tile.number()
    with runs(tile, width) as (row, index):
        read = centred(x[row].at(index * (4 * width)), width, centre)
        variance = mean(width, lambda at, lanes, sum: fma(value := read(at, lanes), value, sum))
        divisor = sqrt(variance) + epsilon if epsilon_outside else sqrt(variance + epsilon)
        out[row].at(index * 4).store(divisor.lane())


@kernel
def normalise(tile: Tile, width: int, centre: bool) -> None:
    out, x, divisors = tile.buffer(), tile.buffer(), tile.buffer()
    with runs(tile, width) as (row, index):
        read, target = centred(x[row].at(index * (4 * width)), width, centre), out[row].at(index * (4 * width))
        factor = (1.0 / divisors[row].at(index * 4).load(F32)).splat()
        along(width, lambda at, lanes, _: store_lanes(target.at(at), read(at, lanes) * factor, lanes))


@kernel
def affine(tile: Tile, width: int, offset: float, biased: bool) -> None:
    out, x, gains, biases = tile.buffer(), tile.buffer(), tile.pointer(), tile.pointer()
    with runs(tile, width) as (row, index):
        source, target = x[row].at(index * (4 * width)), out[row].at(index * (4 * width))

        def apply(at: Operand, lanes: int, _: int) -> None:
            value, gain = load_lanes(source.at(at), lanes), gains.at(at).load()
            gain = gain + offset if offset else gain
            store_lanes(target.at(at), fma(value, gain, biases.at(at).load()) if biased else value * gain, lanes)

        along(width, apply)
