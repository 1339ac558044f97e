"""The fused matmul. Its epilogue can do a norm, a bias, a gate, RoPE, the residual add and the KV write.

An RMS norm is split between two matmuls. The one that writes the residual stream also writes it times the norm's
gain, with sums of its squares. The next multiplies that as it is, and divides its result by the root mean square.
"""

import triton
import triton.language as tl

from nextoken.backends.cuda.kernels.common import activate, dot, read_angles, read_weights, write


@triton.jit(do_not_specialize=["count"])
def matmul(count, step, source, projections, ROWS: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """Grid: (tiles of tokens, tiles of columns of one projection after another)."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = tl.program_id(1)
    for index in tl.static_range(len(projections)):
        if (tile >= projections[index].first) & (tile < projections[index].stop):
            _project(step, source, projections[index], rows, rows < count, tile, DEPTH, DTYPE)


@triton.jit
def _project(step, source, it, rows, live, tile, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """Two results, `a` and `b`, are summed side by side where they meet afterwards: in a gate or in a rotation."""
    tile -= it.first
    lanes = tile * it.columns + tl.arange(0, it.columns)
    if it.angles is not None:
        inside = lanes < it.width // 2
        pairs = lanes % it.pairs
        columns = lanes // it.pairs * (2 * it.pairs) + pairs
    else:
        inside = lanes < it.width
        columns = lanes
    known = tl.where(inside, columns, 0)

    divisor = _divisor(source, rows, live)
    a = tl.zeros((rows.shape[0], it.columns), tl.float32)
    b = tl.zeros((rows.shape[0], it.columns), tl.float32)
    for block in range(triton.cdiv(source.width, DEPTH)):
        inputs = block * DEPTH + tl.arange(0, DEPTH)[None, :]
        at = source.rows + rows.to(tl.int64)[:, None] * source.width + inputs
        x = tl.load(at, mask=live[:, None] & (inputs < source.width), other=0)
        a = dot(x, tl.trans(read_weights(it.matrix, known, block, DEPTH)), a, DTYPE)
        if it.up is not None:
            b = dot(x, tl.trans(read_weights(it.up, known, block, DEPTH)), b, DTYPE)
        elif it.angles is not None:
            b = dot(x, tl.trans(read_weights(it.matrix, known + it.pairs, block, DEPTH)), b, DTYPE)

    a = activate(_biased(a / divisor, it.bias, known), it.activation)
    if it.up is not None:
        a *= _biased(b / divisor, it.up_bias, known)
    elif it.angles is not None:
        b = _biased(b / divisor, it.bias, known + it.pairs)
        cos, sin = read_angles(it.angles, step, rows, live, pairs, it.pairs)
        write(it.out, it.cache, step, rows, live, columns + it.pairs, inside, b * cos + a * sin, it.width)
        a = a * cos - b * sin
    a *= it.factor
    if it.residual is not None:
        stream = it.residual + rows.to(tl.int64)[:, None] * it.width + columns[None, :]
        a += tl.load(stream, mask=live[:, None] & inside[None, :], other=0)
    write(it.out, it.cache, step, rows, live, columns, inside, a, it.width)
    if it.gain is not None:
        gain = tl.load(it.gain + columns, mask=inside, other=0)
        write(it.gained, None, step, rows, live, columns, inside, a * gain[None, :], it.width)
        squares = tl.sum(tl.where(inside[None, :], a * a, 0.0), 1)
        tl.store(it.squares + rows * (it.stop - it.first) + tile, squares, mask=live)


@triton.jit
def _divisor(source, rows, live):
    if source.squares is None:
        divisor = 1.0
    else:
        pieces = tl.arange(0, triton.next_power_of_2(source.pieces))[None, :]
        at = source.squares + rows[:, None] * source.pieces + pieces
        squares = tl.load(at, mask=live[:, None] & (pieces < source.pieces), other=0)
        divisor = tl.sqrt_rn(tl.sum(squares, 1) / source.terms + source.epsilon)[:, None]
    return divisor


@triton.jit
def _biased(y, bias, columns):
    if bias is not None:
        y += tl.load(bias + columns)[None, :]
    return y
