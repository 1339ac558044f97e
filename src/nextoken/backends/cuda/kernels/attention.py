"""Attention over the paged cache, a block of positions at a time, with a running softmax: no score is ever stored.

For a prompt, a program takes many tokens of one head. For a reply's token it takes every head that shares one
key/value head, and only a share of the blocks, so that one token can keep the device busy; `merge` joins the shares.
Blocks align to absolute positions, and one that a token cannot see changes nothing, so chunking does not alter a sum.
"""

import triton
import triton.language as tl

from nextoken.backends.cuda.kernels.shared import FIELDS, LEFT, PAGE, POSITION, TABLE, dot

LOWEST = tl.constexpr(-1e30)  # the peak before any score; finite, so that differences of peaks are numbers
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["count"])
def attend(
    count, step, queries, keys, values, out, sums, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, SHARES: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Grid: (spans, heads), or with `sums`, (tokens, key/value heads, shares)."""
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
    last = (stop + BLOCK - 1) // BLOCK
    each = (last - first + SHARES - 1) // SHARES
    first += tl.program_id(2) * each
    last = tl.minimum(first + each, last)

    dims = tl.arange(0, PADDED)[None, :]
    mask = live[:, None] & (dims < WIDTH)
    q = tl.load(queries + heads[:, None] * WIDTH + dims, mask=mask, other=0).to(DTYPE)
    within = (kv_head * PAGE + tl.arange(0, BLOCK)[:, None]) * WIDTH + dims
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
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
            spoilt = tl.sum(v.to(tl.float32) * 0, 1)
            scores += spoilt[None, :]
            v = tl.where(spoilt[:, None] == 0, v, tl.zeros_like(v))
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = dot(weights, v, mixed * fade[:, None], DTYPE)
        total = total * fade + tl.sum(weights, 1)
        peak = higher

    if sums is None:
        tl.store(out + heads[:, None] * WIDTH + dims, (mixed / total[:, None]).to(out.dtype.element_ty), mask=mask)
    else:
        shares = heads * SHARES + tl.program_id(2)
        tl.store(out + shares[:, None] * WIDTH + dims, mixed, mask=mask)
        tl.store(sums + 2 * shares, peak, mask=live)
        tl.store(sums + 2 * shares + 1, total, mask=live)


@triton.jit(do_not_specialize=["count"])
def merge(count, step, mixed, sums, out, HEADS: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr):
    """Grid: (tokens, heads)."""
    head = tl.program_id(0) * HEADS + tl.program_id(1)
    shares, dims = head * SHARES + tl.arange(0, SHARES), tl.arange(0, triton.next_power_of_2(WIDTH))
    peaks, totals = tl.load(sums + 2 * shares), tl.load(sums + 2 * shares + 1)
    parts = tl.load(mixed + shares[:, None] * WIDTH + dims[None, :], mask=dims[None, :] < WIDTH, other=0)
    fades = tl.exp2(peaks - tl.max(peaks, 0))
    z = tl.sum(parts * fades[:, None], 0) / tl.sum(totals * fades, 0)
    tl.store(out + head * WIDTH + dims, z.to(out.dtype.element_ty), mask=dims < WIDTH)
