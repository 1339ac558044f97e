"""Row-wise kernels, for what could not be fused into a matmul: embedding, Hadamard, elementwise, RoPE and norms.

Grid: (tiles of ROWS tokens, tiles of COLUMNS columns).
"""

import triton
import triton.language as tl

from nextoken.backends.cuda.kernels.common import activate, dot, read_angles, read_weights, token_field, write


@triton.jit
def _tile(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return rows, rows < count, columns, columns < WIDTH


@triton.jit
def _read(x, rows, live, columns, inside, WIDTH: tl.constexpr):
    at = x + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(at, mask=live[:, None] & inside[None, :], other=0).to(tl.float32)


@triton.jit
def _hadamard(x):
    """Entry (i, j) of the matrix is −1 where i and j share an odd number of bits."""
    tl.static_assert(x.shape[1] <= 256)
    bits = tl.arange(0, x.shape[1])[:, None] & tl.arange(0, x.shape[1])[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    signs = (1 - 2 * (bits & 1)).to(tl.float32)
    # Two bfloat16 halves keep 16 bits of each input, and let the tensor cores do the work.
    high = x.to(tl.bfloat16).to(tl.float32)
    return dot(high, signs, dot(x - high, signs, tl.zeros(x.shape, tl.float32), tl.bfloat16), tl.bfloat16)


@triton.jit(do_not_specialize=["count"])
def embed(
    count, step, table, channel_scales, out,
    BY: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `channel_scales`, the table's rows were rotated before they were quantized, and that is undone."""
    rows, live, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    y = read_weights(table, token_field(step, rows, live, BY), tl.program_id(1), COLUMNS).to(tl.float32)
    if channel_scales is not None:
        y = _hadamard(y) * tl.load(channel_scales + columns)[None, :]
    write(out, None, step, rows, live, columns, inside, y, WIDTH)


@triton.jit(do_not_specialize=["count"])
def hadamard(count, step, x, channel_scales, out, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Inputs as rotated weights expect them (see `quant/hadamard.py`), in whole tiles."""
    rows, live, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    y = _hadamard(_read(x, rows, live, columns, inside, WIDTH) * tl.load(channel_scales + columns)[None, :])
    write(out, None, step, rows, live, columns, columns >= 0, y, triton.cdiv(WIDTH, COLUMNS) * COLUMNS)


@triton.jit(do_not_specialize=["count"])
def pointwise(
    count, step, x, other, out, KIND: tl.constexpr, DETAIL: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, live, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    sources = tl.load(step.picked + rows, mask=live, other=0) if KIND == "Pick" else rows
    y = _read(x, sources, live, columns, inside, WIDTH)
    if KIND == "Add":
        y += _read(other, rows, live, columns, inside, WIDTH)
    elif KIND == "Multiply":
        y *= _read(other, rows, live, columns, inside, WIDTH)
    elif KIND == "Mask":
        y = tl.where(_read(other, rows, live, columns, inside, WIDTH) == 0, 0.0, y)
    elif KIND == "Scale":
        y *= DETAIL
    elif KIND == "Activate":
        y = activate(y, DETAIL)
    write(out, None, step, rows, live, columns, inside, y, WIDTH)


@triton.jit(do_not_specialize=["count"])
def rope_and_write(
    count, step, x, angles, out, cache, PAIRS: tl.constexpr, HEAD: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rotate each head, if there are `angles`, and write it to `out` or to the cache."""
    rows, live, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    y = _read(x, rows, live, columns, inside, WIDTH)
    if angles is not None:
        dims = columns % HEAD
        rotated, low = dims < 2 * PAIRS, dims < PAIRS
        partner = _read(x, rows, live, tl.where(low, columns + PAIRS, columns - PAIRS), inside & rotated, WIDTH)
        cos, sin = read_angles(angles, step, rows, live, dims % PAIRS, PAIRS)
        y = tl.where(rotated[None, :], y * cos + tl.where(low[None, :], -partner, partner) * sin, y)
    write(out, cache, step, rows, live, columns, inside, y, WIDTH)


@triton.jit(do_not_specialize=["count"])
def norm(
    count, step, x, divisors, gain, bias, out, FIRST: tl.constexpr, LAST: tl.constexpr,
    CENTRE: tl.constexpr, EPSILON: tl.constexpr, OUTSIDE: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The stages from FIRST to LAST of NormScale, Normalise and Affine. Grid: (tokens, RUNS of WIDTH in each)."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.program_id(1)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    y = tl.load(x + run * WIDTH + columns, mask=inside, other=0)
    if CENTRE:
        y = tl.where(inside, y - tl.sum(y, 0) / WIDTH, 0.0)
    if FIRST == "NormScale":
        variance = tl.sum(y * y, 0) / WIDTH
        divisor = tl.sqrt_rn(variance) + EPSILON if OUTSIDE else tl.sqrt_rn(variance + EPSILON)
    elif FIRST == "Normalise":
        divisor = tl.load(divisors + run)
    else:
        divisor = 1.0
    if LAST == "NormScale":
        tl.store(out + run, divisor)
    else:
        y /= divisor
        if gain is not None:
            y *= tl.load(gain + columns, mask=inside)
        if bias is not None:
            y += tl.load(bias + columns, mask=inside)
        tl.store(out + run * WIDTH + columns, y.to(out.dtype.element_ty), mask=inside)
