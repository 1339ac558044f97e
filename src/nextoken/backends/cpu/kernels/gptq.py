"""GPTQ's kernels: Hessian sums, Cholesky and quantization with error feedback, on blocks of 64 × 64 floats.

BLAS would do, but its results change with its thread count, and its threads are not ours to limit.
"""

from collections.abc import Callable

from nextoken.backends.cpu.kernels.arithmetic import ROUNDER, floats, fma, maximum, minimum, sqrt
from nextoken.backends.cpu.kernels.calling import Rows, Tile, kernel
from nextoken.quant.kernels import BLOCK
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

_ROW_BYTES, _BLOCK_BYTES = 4 * BLOCK, 4 * BLOCK * BLOCK
_PARTS = range(BLOCK // LANES)  # the vectors of a row


def _part(block: Value, row: Operand, part: Operand) -> Value:
    return block.at(row * _ROW_BYTES + part * (4 * LANES))


def _entry(block: Value, row: Operand, column: Operand) -> Value:
    """One number, in every lane."""
    return block.at(row * _ROW_BYTES + column * 4).load(F32).splat()


def _block(blocks: Rows, row: Operand, column: Operand) -> Value:
    return blocks[row].at(column * _BLOCK_BYTES)


def _block_matmul(sign: int, fresh: bool = False) -> Callable[..., None]:
    """A function that adds sign · aᵀ · b to `out`, or with `fresh` to nothing."""
    rows, parts = 4, isa().attention_tile[1]

    @function(PTR, PTR, PTR)
    def matmul(out: Value, a: Value, b: Value) -> None:
        with loop(0, len(_PARTS), parts) as part, loop(0, BLOCK, rows) as row:
            sums = [[Var(floats(0)) for _ in range(parts)] for _ in range(rows)]
            with loop(0, BLOCK) as k:
                right = [_part(b, k, part + j).load() for j in range(parts)]
                for i, line in enumerate(sums):
                    left = _entry(a, k, row + i)
                    for value, sum in zip(right, line, strict=True):
                        sum.set(fma(left, value, sum.get()))
            for i, line in enumerate(sums):
                for j, sum in enumerate(line):
                    place = _part(out, row + i, part + j)
                    place.store(fma(sum.get(), float(sign), 0.0 if fresh else place.load()))

    return matmul


@kernel
def add_matmuls(tile: Tile) -> None:
    """sums[r] += Σ left[r, c]ᵀ · right[c], over the tile's columns."""
    sums, left, right = tile.buffer(), tile.buffer(), tile.buffer()
    add = _block_matmul(1)
    with loop(0, tile.rows) as row, loop(0, tile.columns) as column:
        add(sums[row], _block(left, row, column), right[column])


@kernel
def rotated_cholesky(tile: Tile) -> None:
    """Replace a symmetric H with the upper triangular R for which RᵀR = QᵀHQ. Q is block-diagonal, of `rotation`.

    The blocks are indexed [column, row], and only those on and above the diagonal are touched. Below the diagonal
    within a block, the result is rubbish.
    """
    matrix, rotation, scratch = tile.buffer(), tile.buffer().start, tile.buffer().start
    multiply, subtract = _block_matmul(1, fresh=True), _block_matmul(-1)
    with loop(0, tile.rows) as row, loop(row, tile.rows) as column:
        block, corner = _block(matrix, column, row), _block(matrix, row, row)
        multiply(scratch, block, rotation)
        multiply(block, scratch, rotation)
        with loop(0, row) as above:
            subtract(block, _block(matrix, row, above), _block(matrix, column, above))
        with loop(0, BLOCK) as k:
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
    with loop(0, BLOCK) as k:
        value = _part(block, k, part).load()
        peak.set(select((value.bits(VI) & 0x7FFFFFFF) > (peak.get().bits(VI) & 0x7FFFFFFF), value, peak.get()))
    return peak.get()


def _as_half(x: Value) -> Value:
    """Rounded to the precision of a float16."""
    return (x.bits(VI) + 0x1000 & -0x2000).bits(VF)


@kernel
def quantize_strip(tile: Tile, zero: int, feedback: bool) -> None:
    """Rotate and quantize 64 rows of weights, given as blocks of [input][row], from the last input to the first.

    Each lane is one row. A group is quantized once for each trial scale, and again with the one of least error.
    With `feedback`, `coefficients` are those of `ErrorFeedback`. The strip is left holding the errors.
    """
    codes, scales, strip, coefficients = (tile.buffer() for _ in range(4))
    rotation, scratch, trials = tile.buffer().start, tile.buffer(), tile.buffer().start
    multiply, add = _block_matmul(1, fresh=True), _block_matmul(1)
    weights, compensated = scratch[0], scratch[1]
    with loop(0, tile.rows) as done:
        group = tile.rows - 1 - done
        errors, own = strip[group], _block(coefficients, group, group)
        multiply(weights, rotation, errors)
        if feedback:
            with loop(0, _BLOCK_BYTES, 4 * LANES) as offset:
                compensated.at(offset).store(weights.at(offset).load())
            with loop(group + 1, tile.rows) as later:
                add(compensated, _block(coefficients, group, later), strip[later])

        peaks = [_peak(weights, part) for part in _PARTS]
        best, least = [Var(peak) for peak in peaks], [Var(floats(float("inf"))) for _ in _PARTS]
        with loop(0, tile.columns + 1) as trial:
            last = trial.equals(tile.columns)
            ratio = trials.at(select(last, trial * 0, trial) * 4).load(F32).splat()
            steps = [select(last, kept.get(), _as_half(peak * ratio)) for peak, kept in zip(peaks, best, strict=True)]
            inverses, losses = [1.0 / step for step in steps], [Var(floats(0)) for _ in _PARTS]
            with loop(0, BLOCK) as count:
                k = BLOCK - 1 - count
                targets = [Var(_part(compensated if feedback else weights, k, part).load()) for part in _PARTS]
                if feedback:
                    with loop(0, count) as back:
                        coefficient = _entry(own, BLOCK - 1 - back, k)
                        for part, target in enumerate(targets):
                            target.set(fma(coefficient, _part(errors, BLOCK - 1 - back, part).load(), target.get()))
                for part, target in enumerate(targets):
                    level = fma(target.get(), inverses[part], ROUNDER) - ROUNDER
                    level = minimum(maximum(level, float(-zero)), zero - 1.0)
                    dequantized = level * steps[part]
                    error = target.get() - dequantized
                    losses[part].set(fma(error * _entry(own, k, k) if feedback else error, error, losses[part].get()))
                    _part(errors, k, part).store(_part(weights, k, part).load() - dequantized)
                    code = (level + (ROUNDER + zero)).bits(VI).to("trunc", I8)
                    codes[group].at(k * BLOCK + part * LANES).store(code)
            for part in _PARTS:
                better = losses[part].get() < least[part].get()
                best[part].set(select(better, steps[part], best[part].get()))
                least[part].set(select(better, losses[part].get(), least[part].get()))
                _part(scales[group], 0, part).store(steps[part])
