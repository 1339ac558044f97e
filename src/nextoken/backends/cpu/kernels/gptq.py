"""The linear algebra of rounding with error feedback, on contiguous blocks of 64 × 64 floats.

BLAS would do, but its results change with its thread count, and its threads are not ours to limit.
"""

from collections.abc import Callable

from nextoken.backends.cpu.kernels.arithmetic import ROUNDER, floats, fma, maximum, minimum, sqrt
from nextoken.backends.cpu.kernels.calling import Rows, Tile, kernel
from nextoken.backends.cpu.layouts import ROTATION
from nextoken.backends.cpu.kernels.vector import (
    F32,
    I8,
    LANES,
    PTR,
    VF,
    VI,
    Operand,
    Value,
    Var,
    function,
    isa,
    loop,
    select,
)

SIDE = ROTATION
_ROW, _BLOCK = 4 * SIDE, 4 * SIDE * SIDE  # bytes
_PARTS = range(SIDE // LANES)  # the vectors of a row


def _part(block: Value, row: Operand, part: Operand) -> Value:
    return block.at(row * _ROW + part * (4 * LANES))


def _entry(block: Value, row: Operand, column: Operand) -> Value:
    """One number, in every lane."""
    return block.at(row * _ROW + column * 4).load(F32).splat()


def _block(blocks: Rows, row: Operand, column: Operand) -> Value:
    return blocks[row].at(column * _BLOCK)


def _block_product(sign: int, fresh: bool = False) -> Callable[..., None]:
    """A function that adds sign · aᵀ · b to `out`, or with `fresh` to nothing."""
    rows, parts = 4, isa().attention_tile[1]

    @function(PTR, PTR, PTR)
    def product(out: Value, a: Value, b: Value) -> None:
        with loop(0, len(_PARTS), parts) as part, loop(0, SIDE, rows) as row:
            sums = [[Var(floats(0)) for _ in range(parts)] for _ in range(rows)]
            with loop(0, SIDE) as k:
                right = [_part(b, k, part + j).load() for j in range(parts)]
                for i, line in enumerate(sums):
                    left = _entry(a, k, row + i)
                    for value, sum in zip(right, line, strict=True):
                        sum.set(fma(left, value, sum.get()))
            for i, line in enumerate(sums):
                for j, sum in enumerate(line):
                    place = _part(out, row + i, part + j)
                    place.store(fma(sum.get(), float(sign), 0.0 if fresh else place.load()))

    return product


@kernel
def add_products(tile: Tile) -> None:
    """sums[r] += Σ left[r, c]ᵀ · right[c], over the tile's columns."""
    sums, left, right = tile.buffer(), tile.buffer(), tile.buffer()
    add = _block_product(1)
    with loop(0, tile.rows) as row, loop(0, tile.columns) as column:
        add(sums[row], _block(left, row, column), right[column])


@kernel
def factorise(tile: Tile) -> None:
    """Replace a symmetric M with the upper triangular R for which RᵀR = QᵀMQ. Q repeats `turn` down its diagonal.

    The blocks are indexed [column, row], and only those on and above the diagonal are touched. Below the diagonal
    within a block, the result is rubbish.
    """
    matrix, turn, spare = tile.buffer(), tile.buffer().start, tile.buffer().start
    multiply, subtract = _block_product(1, fresh=True), _block_product(-1)
    with loop(0, tile.rows) as row, loop(row, tile.rows) as column:
        block, corner = _block(matrix, column, row), _block(matrix, row, row)
        multiply(spare, block, turn)
        multiply(block, spare, turn)
        with loop(0, row) as above:
            subtract(block, _block(matrix, row, above), _block(matrix, column, above))
        with loop(0, SIDE) as k:
            rest = [Var(_part(block, k, part).load()) for part in _PARTS]
            with loop(0, k) as j:
                factor = 0.0 - _entry(corner, j, k)
                for part, value in enumerate(rest):
                    value.set(fma(factor, _part(block, j, part).load(), value.get()))
            for part, value in enumerate(rest):
                _part(block, k, part).store(value.get())
            pivot = _entry(corner, k, k)
            pivot = select(column.equals(row), sqrt(pivot), pivot)
            for part, value in enumerate(rest):
                _part(block, k, part).store(value.get() / pivot)


def _peak(block: Value, part: int) -> Value:
    """Each lane's entry of largest magnitude, with its sign. Compared as integers, so that a NaN wins."""
    peak = Var(floats(1e-30))
    with loop(0, SIDE) as k:
        value = _part(block, k, part).load()
        peak.set(select((value.bits(VI) & 0x7FFFFFFF) > (peak.get().bits(VI) & 0x7FFFFFFF), value, peak.get()))
    return peak.get()


def _as_half(x: Value) -> Value:
    """Rounded to the precision of a float16."""
    return (x.bits(VI) + 0x1000 & -0x2000).bits(VF)


@kernel
def round_strip(tile: Tile, zero: int, feedback: bool) -> None:
    """Rotate and round 64 rows of weights, given as blocks of [input][row], from the last input to the first.

    Each lane is one row. A group is rounded once for each trial scale, and then again with the one that lost least.
    With `feedback`, shares[g, h][j][k] is how much of the error of group h's input j is made up by group g's input k,
    and the diagonal holds what an error costs. The strip is left holding the errors.
    """
    codes, scales, strip, shares = (tile.buffer() for _ in range(4))
    turn, spare, trials = tile.buffer().start, tile.buffer(), tile.buffer().start
    multiply, add = _block_product(1, fresh=True), _block_product(1)
    weights, owed = spare[0], spare[1]
    with loop(0, tile.rows) as done:
        group = tile.rows - 1 - done
        errors, own = strip[group], _block(shares, group, group)
        multiply(weights, turn, errors)
        if feedback:
            with loop(0, _BLOCK, 4 * LANES) as offset:
                owed.at(offset).store(weights.at(offset).load())
            with loop(group + 1, tile.rows) as later:
                add(owed, _block(shares, group, later), strip[later])

        peaks = [_peak(weights, part) for part in _PARTS]
        best, least = [Var(peak) for peak in peaks], [Var(floats(float("inf"))) for _ in _PARTS]
        with loop(0, tile.columns + 1) as trial:
            last = trial.equals(tile.columns)
            ratio = trials.at(select(last, trial * 0, trial) * 4).load(F32).splat()
            steps = [select(last, kept.get(), _as_half(peak * ratio)) for peak, kept in zip(peaks, best, strict=True)]
            inverses, losses = [1.0 / step for step in steps], [Var(floats(0)) for _ in _PARTS]
            with loop(0, SIDE) as count:
                k = SIDE - 1 - count
                targets = [Var(_part(owed if feedback else weights, k, part).load()) for part in _PARTS]
                if feedback:
                    with loop(0, count) as back:
                        share = _entry(own, SIDE - 1 - back, k)
                        for part, target in enumerate(targets):
                            target.set(fma(share, _part(errors, SIDE - 1 - back, part).load(), target.get()))
                for part, target in enumerate(targets):
                    level = fma(target.get(), inverses[part], ROUNDER) - ROUNDER
                    level = minimum(maximum(level, float(-zero)), zero - 1.0)
                    rounded = level * steps[part]
                    miss = target.get() - rounded
                    losses[part].set(fma(miss * _entry(own, k, k) if feedback else miss, miss, losses[part].get()))
                    _part(errors, k, part).store(_part(weights, k, part).load() - rounded)
                    code = (level + (ROUNDER + zero)).bits(VI).to("trunc", I8)
                    codes[group].at(k * SIDE + part * LANES).store(code)
            for part in _PARTS:
                better = losses[part].get() < least[part].get()
                best[part].set(select(better, steps[part], best[part].get()))
                least[part].set(select(better, losses[part].get(), least[part].get()))
                _part(scales[group], 0, part).store(steps[part])
