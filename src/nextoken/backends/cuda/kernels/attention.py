"""Paged attention with an online softmax, as in FlashAttention: a block of positions at a time, and no score is stored.

In prefill, a program takes many tokens of one head. In decode it takes every head that shares one key/value head, and
one split of the blocks, so that one token can keep the device busy (Flash-Decoding); `merge` joins the splits.
Blocks align to absolute positions, and one that a token cannot see changes nothing, so chunking does not alter a sum.
"""

import triton
import triton.language as tl

from nextoken.backends.cuda.kernels.common import FIELDS, LEFT, PAGE, POSITION, TABLE, dot

EMPTY_MAX = tl.constexpr(-1e30)  # before any score; finite, so that differences of maxima are numbers
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["count"])
def attend(
    count, step, queries, keys, values, out, sums, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Grid: (spans, heads), or with `sums`, (tokens, key/value heads, splits)."""
    WIDTH: tl.constexpr = keys.head_width
    lanes = tl.arange(0, ROWS)
    if sums is None:
        token = tl.load(step.spans + count - 1 - tl.program_id(0))  # the longest first
        tokens = tl.minimum(tl.load(step.tokens + token * FIELDS + LEFT), ROWS)
        kv_head = tl.program_id(1) // GROUP
        later, live = lanes, lanes < tokens
        heads = (token + lanes).to(tl.int64) * HEADS + tl.program_id(1)
    else:
        token, tokens, kv_head = tl.program_id(0), 1, tl.program_id(1)
        later, live = lanes * 0, lanes < GROUP
        heads = token * HEADS + kv_head * GROUP + lanes
    start = tl.load(step.tokens + token * FIELDS + POSITION)
    table = step.pages + 2 * tl.load(step.tokens + token * FIELDS + TABLE) + keys.windowed
    positions, stop = start + later, start + tokens

    first = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0) // BLOCK
    last = tl.cdiv(stop, BLOCK)
    each = tl.cdiv(last - first, SPLITS)
    first += tl.program_id(2) * each
    last = tl.minimum(first + each, last)

    dims = tl.arange(0, PADDED)[None, :]
    mask = live[:, None] & (dims < WIDTH)
    q = tl.load(queries + heads[:, None] * WIDTH + dims, mask=mask, other=0).to(DTYPE)
    within = (kv_head * PAGE + tl.arange(0, BLOCK)[:, None]) * WIDTH + dims
    row_max = tl.full((ROWS,), EMPTY_MAX, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, PADDED), tl.float32)
    for index in range(first, last):
        origin = index * BLOCK
        block = tl.load(table + 2 * (origin // PAGE)).to(tl.int64) * keys.stride + origin % PAGE * WIDTH
        seen = origin + tl.arange(0, BLOCK)
        written = (seen < stop)[:, None] & (dims < WIDTH)  # the rest of a page may hold anything, NaN included
        k = tl.load(keys.memory + block + within, mask=written, other=0)
        scores = dot(q, tl.trans(k), tl.zeros((ROWS, BLOCK), tl.float32), DTYPE) * (scale * LOG2_E)
        visible = seen[None, :] <= positions[:, None]
        if WINDOW is not None:
            visible &= seen[None, :] > positions[:, None] - WINDOW
        v = tl.load(values.memory + block + within, mask=written, other=0)
        if WINDOW is not None or origin + BLOCK > start + 1:
            # A masked position's weight of 0 would pass a NaN on, so the NaN moves from its value to its score.
            nans = tl.sum(v.to(tl.float32) * 0, 1)
            scores += nans[None, :]
            v = tl.where(nans[:, None] == 0, v, tl.zeros_like(v))
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = dot(weights, v, acc * rescale[:, None], DTYPE)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max

    if sums is None:
        tl.store(out + heads[:, None] * WIDTH + dims, (acc / row_sum[:, None]).to(out.dtype.element_ty), mask=mask)
    else:
        splits = heads * SPLITS + tl.program_id(2)
        tl.store(out + splits[:, None] * WIDTH + dims, acc, mask=mask)
        tl.store(sums + 2 * splits, row_max, mask=live)
        tl.store(sums + 2 * splits + 1, row_sum, mask=live)


@triton.jit(do_not_specialize=["count"])
def merge(count, step, acc, sums, out, HEADS: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """Grid: (tokens, heads)."""
    head = tl.program_id(0) * HEADS + tl.program_id(1)
    splits, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, triton.next_power_of_2(WIDTH))
    maxima, row_sums = tl.load(sums + 2 * splits), tl.load(sums + 2 * splits + 1)
    parts = tl.load(acc + splits[:, None] * WIDTH + dims[None, :], mask=dims[None, :] < WIDTH, other=0)
    rescales = tl.exp2(maxima - tl.max(maxima, 0))
    z = tl.sum(parts * rescales[:, None], 0) / tl.sum(row_sums * rescales, 0)
    tl.store(out + head * WIDTH + dims, z.to(out.dtype.element_ty), mask=dims < WIDTH)
