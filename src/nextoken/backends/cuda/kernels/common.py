"""Triton functions that several kernels call: dot, activations, dequantization, RoPE tables and the KV write."""

import triton
import triton.language as tl

from nextoken.backends import cache as kv

PAGE = tl.constexpr(kv.PAGE)
FIELDS = tl.constexpr(4)  # words for each token in `Step.tokens`
ID, POSITION, TABLE, LEFT = (tl.constexpr(field) for field in range(4))


@triton.jit
def dot(a, b, total, DTYPE: tl.constexpr):
    """total + a · b. Left to itself, Triton would round float32 operands to TF32."""
    return tl.dot(a.to(DTYPE), b.to(DTYPE), total, input_precision="ieee")


@triton.jit
def activate(x, FUNCTION: tl.constexpr):
    if FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)  # keeps a NaN
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _run(memory, rows, start, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    columns = start + tl.arange(0, COUNT)[None, :]
    return tl.load(memory + rows.to(tl.int64)[:, None] * WIDTH + columns, mask=columns < WIDTH, other=0)


@triton.jit
def read_weights(matrix, rows, block, DEPTH: tl.constexpr):
    """[rows, DEPTH]: that block of each row, with zeros past its end."""
    if matrix.scales is None:
        weights = _run(matrix.numbers, rows, block * DEPTH, matrix.width, DEPTH)
    else:
        if matrix.nibbles:
            packed = _run(matrix.numbers, rows, block * (DEPTH // 2), matrix.width // 2, DEPTH // 2)
            codes = tl.interleave(packed & 15, packed >> 4)
        else:
            codes = _run(matrix.numbers, rows, block * DEPTH, matrix.width, DEPTH)
        GROUPS: tl.constexpr = DEPTH // matrix.group
        # A code in the low bits of 2²³ is a float already, which spares a slow conversion.
        levels = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + matrix.zero)
        scales = _run(matrix.scales, rows, block * GROUPS, matrix.width // matrix.group, GROUPS)
        groups = tl.reshape(levels, (rows.shape[0], GROUPS, matrix.group)) * scales.to(tl.float32)[:, :, None]
        if matrix.minima is not None:
            minima = _run(matrix.minima, rows, block * GROUPS, matrix.width // matrix.group, GROUPS)
            groups -= minima.to(tl.float32)[:, :, None]
        weights = tl.reshape(groups, (rows.shape[0], DEPTH))
    return weights


@triton.jit
def token_field(step, rows, live, FIELD: tl.constexpr):
    return tl.load(step.tokens + rows * FIELDS + FIELD, mask=live, other=0)


@triton.jit
def read_angles(angles, step, rows, live, pairs, PAIRS: tl.constexpr):
    """Cosines and sines, each [rows, pairs]."""
    at = angles + token_field(step, rows, live, POSITION)[:, None] * (2 * PAIRS) + pairs[None, :]
    return tl.load(at), tl.load(at + PAIRS)


@triton.jit
def write(out, cache, step, rows, live, columns, mask, values, WIDTH: tl.constexpr):
    """Store [rows, columns] of a value: in `out`, or at the tokens' places in the cache."""
    if cache is None:
        at = out + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    else:
        position = token_field(step, rows, live, POSITION)
        entry = token_field(step, rows, live, TABLE) + position // PAGE
        page = tl.load(step.pages + 2 * entry + cache.windowed).to(tl.int64)
        within = columns // cache.head_width * (PAGE * cache.head_width) + columns % cache.head_width
        if cache.head_width % 16 == 0:  # even half a head comes in runs of 8; untold, the compiler stores one by one
            within = tl.max_contiguous(tl.multiple_of(within, 8), 8)
        at = cache.memory + (page * cache.stride + position % PAGE * cache.head_width)[:, None] + within[None, :]
    tl.store(at, values.to(at.dtype.element_ty), mask=live[:, None] & mask[None, :])
