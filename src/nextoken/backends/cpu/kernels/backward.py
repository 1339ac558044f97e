"""The backward pass's kernels for matmuls, norms and activations."""

import math
from collections.abc import Callable, Sequence

from nextoken.architecture import Activation
from nextoken.backends.cpu.kernels.arithmetic import LOG2_E, exp2, floats, fma, load_lanes, minimum, store_lanes
from nextoken.backends.cpu.kernels.attention import block_matmul
from nextoken.backends.cpu.kernels.calling import Rows, Tile, kernel
from nextoken.backends.cpu.kernels.norms import along, centred, mean, runs
from nextoken.backends.cpu.kernels.panels import dense_weights
from nextoken.backends.cpu.kernels.pointwise import ACTIVATIONS, normal_cdf
from nextoken.backends.cpu.kernels.vector import F32, LANES, Operand, Value, integer, isa, loop, scratch, select
from nextoken.backends.cpu.layouts import PANEL, Dense, HeadCache, row_stride

BLOCK = 4 * PANEL  # a matmul takes its weight a square of this side at a time
SQUARE = 8  # the side of a square that is transposed in registers
MATMUL_WORKSPACE = 4 * BLOCK * PANEL  # bytes for each thread


def store_transposed(rows: Sequence[Value], target: Rows) -> None:
    """Transpose 8 vectors of 8 floats. The shuffles are those that AVX has single instructions for."""
    rounds = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    )
    rows = list(rows)
    for distance, low, shift in rounds:
        for i in (i for i in range(SQUARE) if not i & distance):
            a, b = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = a.shuffle(low, b), a.shuffle([lane + shift for lane in low], b)
    for column, row in zip((0, 2, 1, 3, 4, 6, 5, 7), rows, strict=True):
        target[column].store(row)


@kernel
def linear_backward(tile: Tile, form: Dense, outputs: int, inputs: int) -> None:
    """dy · weight, from the forward pass's panels. Each block is transposed when it is needed, so no copy is kept."""
    out, dy, panels, block = tile.buffer(), tile.buffer(), tile.pointer(), tile.buffer().start
    matmul = block_matmul(HeadCache(PANEL, False), row_stride(4 * outputs), PANEL, 4 * PANEL, False)
    tile_rows = isa().attention_tile[0]
    sums = scratch(4 * PANEL * tile_rows)

    def weights(output: Value, input: Value) -> Value:
        """One input's weights in the panel that starts at `output`."""
        return panels.at(output // PANEL * form.panel_bytes(inputs) + minimum(input, inputs - 1) * (PANEL * form.item))

    with loop(0, tile.rows) as row, loop(0, tile.columns, PANEL) as column:
        for half in range(2):
            out[row].at(column * 4 + 4 * LANES * half).store(floats(0))
    with loop(0, outputs, BLOCK) as first, loop(0, tile.columns, PANEL) as column:
        steps = minimum(outputs - first, BLOCK)
        with loop(0, steps, PANEL) as output, loop(0, PANEL, SQUARE) as input:
            sources = [weights(first + output, tile.column + column + input + i) for i in range(SQUARE)]
            for start in range(0, PANEL, SQUARE):
                half, lane = divmod(start, LANES)
                square = [dense_weights(form, source, half).shuffle(range(lane, lane + SQUARE)) for source in sources]
                store_transposed(square, Rows(block.at(((output + start) * PANEL + input) * 4), integer(4 * PANEL)))
        upcoming = weights(first + BLOCK + column, tile.column)
        with loop(0, tile.rows, tile_rows) as row:
            count, ahead = minimum(tile.rows - row, tile_rows), select(row + tile_rows < tile.rows, block, upcoming)
            matmul(count, dy[row].at(first * 4), block, steps, sums, ahead)
            # Each block is summed apart: over a whole vocabulary, one running sum would drop the unlikely tokens.
            with loop(0, count) as r:
                for at in (0, 4 * LANES):
                    target = out[row + r].at(column * 4 + at)
                    target.store(target.load() + sums.at(r * (4 * PANEL) + at).load())


def _gated_slope(x: Value, u: Value, u_slope: Operand) -> Value:
    """The slope of x · sigmoid(u)."""
    gate = ACTIVATIONS["sigmoid"](u)
    return fma(gate * (1.0 - gate), x * u_slope, gate)


_TANH = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is the sigmoid of 2u

SLOPES: dict[Activation, Callable[[Value], Value]] = {
    "relu": lambda x: select(x > 0.0, floats(1), 0.0),
    "sigmoid": lambda x: (gate := ACTIVATIONS["sigmoid"](x)) * (1.0 - gate),
    "tanh": lambda x: 1.0 - (y := ACTIVATIONS["tanh"](x)) * y,
    "silu": lambda x: _gated_slope(x, x, 1.0),
    "gelu": lambda x: fma(exp2(x * x * (-LOG2_E / 2)), x * (1 / math.sqrt(math.tau)), normal_cdf(x)),
    "gelu_tanh": lambda x: _gated_slope(
        x, x * fma(x * x, _TANH * 0.044715, _TANH), fma(x * x, 3 * _TANH * 0.044715, _TANH)
    ),
}


@kernel
def activate_backward(tile: Tile, function: Activation) -> None:
    out, dy, x = tile.buffer(), tile.buffer(), tile.buffer()
    with tile.vectors() as (row, at):
        out[row].at(at).store(dy[row].at(at).load() * SLOPES[function](x[row].at(at).load()))


@kernel
def divisor_backward(tile: Tile, width: int) -> None:
    out, dy, y, divisors = tile.buffer(), tile.buffer(), tile.buffer(), tile.buffer()
    with runs(tile, width) as (row, index):
        a, b = (rows[row].at(index * (4 * width)) for rows in (dy, y))
        dot = mean(width, lambda at, lanes, sum: fma(load_lanes(a.at(at), lanes), load_lanes(b.at(at), lanes), sum))
        out[row].at(index * 4).store(dot.lane() * float(-width) / divisors[row].at(index * 4).load(F32))


@kernel
def norm_scale_backward(tile: Tile, width: int, centre: bool) -> None:
    """The divisor less `outside` is the deviation."""
    out, dy, x, divisors, outside = tile.buffer(), tile.buffer(), tile.buffer(), tile.buffer(), tile.number()
    with runs(tile, width) as (row, index):
        read, target = centred(x[row].at(index * (4 * width)), width, centre), out[row].at(index * (4 * width))
        gradient, divisor = (rows[row].at(index * 4).load(F32).splat() for rows in (dy, divisors))
        factor = gradient / ((divisor - outside) * float(width))
        along(width, lambda at, lanes, _: store_lanes(target.at(at), read(at, lanes) * factor, lanes))
