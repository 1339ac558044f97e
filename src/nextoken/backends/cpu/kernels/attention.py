"""Paged attention with an online softmax, and the KV write.

Positions are taken a `PARTITION` at a time, aligned to the start of the sequence. Each partition has its own softmax,
and the results are merged in order. So it makes no difference whether one thread takes all of a token's partitions,
as in prefill, or each thread takes some, as in decode.

A token's result depends only on the positions that it sees, even if others hold NaN, which a weight of 0 would pass on.

In a draft tree, a token's slot in the cache can be later than its position. Its ancestors' scores are swapped to their
positions for the softmax, and their weights back again, so every sum has the terms and the order of plain decoding.

An int16 cache cannot overflow its 32-bit sums: queries and keys are scaled by their L2 norm, and weights by their sum.
"""

from collections.abc import Callable, Sequence
from functools import cache

from nextoken.arrays import ceil_div
from nextoken.backends.cache import PAGE
from nextoken.backends.cpu.kernels.arithmetic import (
    LOG2_E, abs_max, dot_words, exp2, floats, fma, lanes_below, load_lanes, maximum, minimum, pieces, prefetch,
    reduce_lanes, round_scaled, sqrt, store_lanes, sum_lanes, tanh,
)  # fmt: skip
from nextoken.backends.cpu.kernels.calling import Record, Tile, kernel, span, token
from nextoken.backends.cpu.kernels.norms import runs
from nextoken.backends.cpu.kernels.vector import (
    F32, I16, I32, I64, LANES, PTR, VF, VI, Operand, Value, Var, const, function, integer, intrinsic, isa, loop,
    scratch, select, when,
)  # fmt: skip
from nextoken.backends.cpu.layouts import PARTITION, HeadCache

EMPTY_MAX = -1e30  # the maximum of a softmax that has seen no position
MASKED = float("-inf")
NO_WINDOW = 1 << 40
INT16_RANGE = 32000.0  # less room for rounding
SPAN_ROWS = 48  # query rows that one task takes through each partition while it is in the processor's cache


def span_tokens(group: int) -> int:
    return max(SPAN_ROWS // group, 1)


def workspace_bytes(head: HeadCache, group: int) -> int:
    """What `attend` needs for each thread: its queries, then a register tile's scores, weights and sums."""
    return span_tokens(group) * group * (4 * head.padded + 64) + 8 * (8 * PARTITION + 4 * head.padded)


class Pages:
    """Finds a sequence's blocks in one layer of the cache. Takes three of the call's arguments."""

    def __init__(self, tile: Tile, head: HeadCache) -> None:
        self._tables, self._layer, self._page_bytes = tile.pointer(), tile.pointer(), tile.integer()
        self._head = head

    def block(self, owner: Record, index: Value, head: Value, part: Operand) -> Value:
        """`part` is 0 for keys and 1 for values."""
        page = self._tables.at((owner["pages"] + index) * 8).load(I64)
        return self._layer.at(page * self._page_bytes + (head * 2 + part) * self._head.block_bytes)


def _encode(source: Value, target: Value, head: HeadCache, size: Callable[[Sequence[Value]], Value]) -> Value:
    """Copy one head's vector in the cache's number format, padded with zeros. Returns its scale."""
    values = [load_lanes(source.at(at), lanes) for at, lanes in pieces(head.width)]
    scale = maximum(size(values) * (1 / INT16_RANGE), 1e-30) if head.integers else floats(1)
    for i, value in enumerate(values):
        encoded = round_scaled(value, 1.0 / scale).to("trunc", I16) if head.integers else value
        target.at(4 * LANES * i // head.per_unit).store(encoded)
    return scale


def _l2_norm(values: Sequence[Value]) -> Value:
    return sqrt(sum_lanes([value * value for value in values]))


@kernel
def kv_write(tile: Tile, head: HeadCache, part: str) -> None:
    x, tokens, pages = tile.buffer(), tile.pointer(), Pages(tile, head)
    keys, encoded, item = part == "keys", scratch(4 * head.padded), 4 // head.per_unit
    with runs(tile, head.width) as (row, index):
        owner = token(tokens, tile.row + row)
        block = pages.block(owner, owner["slot"] // PAGE, tile.column // head.width + index, 0 if keys else 1)
        slot = owner["slot"] % PAGE
        scale = _encode(x[row].at(index * (4 * head.width)), encoded, head, _l2_norm if keys else abs_max)
        if head.integers:
            block.at(slot * 4).store(scale.lane())
        if keys:
            target, count, size, step = slot * 4, head.padded // head.per_unit, 4, 4 * PAGE
        else:  # two positions share each unit, and another thread may be writing the other
            target = slot // head.per_unit * (4 * head.padded) + slot % head.per_unit * item
            count, size, step = head.padded, item, 4
        with loop(0, count, 8) as first:
            for i in range(8):
                unit = encoded.at((first + i) * size).load(I32 if size == 4 else I16)
                block.at(target + head.scale_bytes + (first + i) * step).store(unit)


def block_matmul(
    head: HeadCache, left_stride: int, width: int, out_stride: int, accumulate: bool
) -> Callable[..., None]:
    """out[rows][width] (+)= left[rows][steps] · block[steps][width], on 32-bit units."""
    tile_rows, vectors = isa().attention_tile
    kind = VI if head.integers else VF

    @cache
    def variant(rows: int, count: int) -> Callable[..., None]:
        @function(PTR, PTR, I64, PTR, PTR)
        def tile(left: Value, right: Value, steps: Value, out: Value, upcoming: Value) -> None:
            places = [[out.at(r * out_stride + 64 * j) for j in range(count)] for r in range(rows)]
            sums = [[Var(place.load(kind) if accumulate else const(kind, 0)) for place in row] for row in places]
            with loop(0, steps) as step:
                columns = [right.at(step * (4 * width) + 64 * j).load(kind) for j in range(count)]
                for j in range(count):
                    prefetch(upcoming.at(step * (4 * width) + 64 * j))
                for r, row in enumerate(sums):
                    unit = left.at(step * 4 + r * left_stride).load(kind.element)
                    for column, sum in zip(columns, row, strict=True):
                        before = sum.get()
                        sum.set(dot_words(before, column, unit) if head.integers else fma(column, unit.splat(), before))
            for row_places, row in zip(places, sums, strict=True):
                for place, sum in zip(row_places, row, strict=True):
                    place.store(sum.get())

        return tile

    def matmul(rows: Value, left: Value, block: Value, steps: Operand, out: Value, upcoming: Value) -> None:
        for at in range(0, head.scale_bytes, 64):
            prefetch(upcoming.at(at))
        for count in range(1, tile_rows + 1):
            with when(rows.equals(count)):
                for at in range(0, 4 * width, 64 * vectors):
                    tile, start = variant(count, min(vectors, (4 * width - at) // 64)), head.scale_bytes + at
                    tile(left, block.at(start), steps, out.at(at), upcoming.at(start))

    return matmul


def _merge(partial: Value, head: HeadCache, row_max: Value, row_sum: Value, values: Callable[[int], Value]) -> None:
    """Merge one more partition into a running softmax. Into or from an empty one, it changes no bit."""
    before = partial.load(F32).splat()
    top = maximum(before, row_max)
    old, new = (exp2(side - top, negative=True) for side in (before, row_max))
    partial.store(top.lane())
    partial.at(4).store(fma(row_sum, new, partial.at(4).load(F32).splat() * old).lane())
    for at in range(0, 4 * head.padded, 64):
        partial.at(64 + at).store(fma(values(at), new, partial.at(64 + at).load() * old))


def _clear(target: Value, size: int) -> None:
    for at in range(0, size, 64):
        target.at(at).store(floats(0))


def _holds_nan(source: Value, size: int) -> Value:
    sum = sum_lanes([source.at(at).load() for at in range(0, size, 64)]).lane()
    return sum.equals(sum) ^ True


def _empty(partial: Value, head: HeadCache) -> None:
    _clear(partial, head.partial_bytes)
    partial.store(const(F32, EMPTY_MAX))


def _softmax(
    head: HeadCache,
    scores: Value,
    weights: Value,
    scales: Value,
    bounds: Sequence[Value],
    factor: Value,
    cap: float | None,
) -> tuple[Value, Value, Value]:
    """One row's weights over one partition. Returns its maximum, its sum, and what one unit of weight stands for.

    The row sees [`low`, `high`); its tile covers [`start`, `stop`). `scales` holds the keys', then the values'.
    """
    start, stop, low, high = bounds
    top = Var(floats(EMPTY_MAX))

    def scan(begin: Value, end: Value, masked: bool) -> None:
        with loop(begin, end, LANES) as at:
            score = scores.at(at * 4).load(VI if head.integers else VF)
            score = (score.to("sitofp", F32) * scales.at(at * 4).load() if head.integers else score) * factor
            if cap:  # scores are in base 2 here
                score = tanh(score * (1 / (cap * LOG2_E))) * (cap * LOG2_E)
            if masked:
                score = select(lanes_below(high - at) & (lanes_below(low - at) ^ True), score, MASKED)
            scores.at(at * 4).store(score)
            top.set(maximum(top.get(), score))

    inner = minimum(ceil_div(low, LANES) * LANES, stop)
    outer = maximum(high & -LANES, inner)
    scan(start, inner, masked=True)
    scan(inner, outer, masked=False)
    scan(outer, stop, masked=True)
    row_max, row_sum, scaled_sum = reduce_lanes(top.get(), maximum), Var(floats(0)), Var(floats(0))
    with loop(start, stop, LANES) as at:
        score = scores.at(at * 4).load()
        weight = exp2(score - row_max, 4 if head.integers else 6, negative=True)
        row_sum.set(row_sum.get() + weight)
        if head.integers:
            weight = select(score.equals(MASKED), floats(0), weight * scales.at((at + PARTITION) * 4).load())
            scaled_sum.set(scaled_sum.get() + weight)
        (scores if head.integers else weights).at(at * 4).store(weight)
    if not head.integers:
        return row_max, sum_lanes([row_sum.get()]), floats(1)
    unit = maximum(sum_lanes([scaled_sum.get()]) * (1 / INT16_RANGE), 1e-36)
    inverse = 1.0 / unit
    with loop(start, stop, LANES) as at:
        weights.at(at * 2).store(round_scaled(scores.at(at * 4).load(), inverse).to("trunc", I16))
    return row_max, sum_lanes([row_sum.get()]), unit


def _swap_ancestors(node: Record, base: Value, arrays: Sequence[tuple[Value, int]], back: bool) -> None:
    """In each (array, item size) over the partition at `base`, swap every ancestor's slot with its position."""
    root, last = node["root"] - base, node["slot"] - node["root"]
    with when((node["slot"] > node["position"]) & (root < PARTITION)):
        position = Var(node["position"] - base if back else root)
        with loop(0, last + 1) as count:
            index = last - count if back else count
            with when((node["ancestors"] >> index & 1) > 0):
                for array, item in arrays:
                    here, there = array.at((root + index) * item), array.at(position.get() * item)
                    kept = here.load(I32 if item == 4 else I16)
                    here.store(there.load(kept.type))
                    there.store(kept)
                position.set(position.get() + (-1 if back else 1))


def _sees(node: Record, slot: Value, window: Value) -> Value:
    """Whether a token attends to a slot that is not after its own."""
    index = maximum(slot - node["root"], 0)
    depth = intrinsic("llvm.ctpop.i64", I64, node["ancestors"] & (integer(1) << index) - 1)
    position = minimum(slot, node["root"]) + depth
    return ((node["ancestors"] >> index & 1) > 0) & (position + window > node["position"])


@kernel
def attend(tile: Tile, head: HeadCache, group: int, causal: bool = True, cap: float | None = None) -> None:
    """The tile's row is a span of tokens and partitions; its column is a key/value head, shared by `group` queries."""
    partials, q, workspace = tile.buffer(), tile.buffer(), tile.buffer().start
    tokens, work, pages = tile.pointer(), span(tile.pointer(), tile.row), Pages(tile, head)
    kv_heads, window, scale = tile.integer(), tile.integer(), tile.number()

    tile_rows, query_bytes, item = isa().attention_tile[0], 4 * head.padded + 64, 4 // head.per_unit
    queries, scores = workspace, workspace.at(span_tokens(group) * group * query_bytes)
    weights, sums = scores.at(8 * 4 * PARTITION), scores.at(8 * 8 * PARTITION)
    scales, results = scratch(8 * PARTITION), scratch(16 * tile_rows)
    matmul_keys = block_matmul(head, query_bytes, PAGE, 4 * PARTITION, accumulate=False)
    matmul_values = block_matmul(head, 4 * PARTITION, head.padded, 4 * head.padded, accumulate=True)

    owner, kv_head, rows = token(tokens, work["token"]), tile.column, work["tokens"] * group
    origin, first_partial, per_token = owner["slot"], work["partial"], owner["partials"]

    def partial(row: Value) -> Value:
        return partials[first_partial + row // group * per_token].at(
            (kv_head * group + row % group) * head.partial_bytes
        )

    with loop(0, rows) as row:
        source = q[work["token"] + row // group].at((kv_head * group + row % group) * (4 * head.width))
        query = queries.at(row * query_bytes)
        query.at(4 * head.padded).store((_encode(source, query, head, _l2_norm) * scale * LOG2_E).lane())
        _empty(partial(row), head)

    with (
        loop(work["first_partition"] * PARTITION, work["stop_partition"] * PARTITION, PARTITION) as base,
        loop(0, rows, tile_rows) as top,
    ):
        count = minimum(rows - top, tile_rows)

        def node(row: Value) -> Record:
            return token(tokens, work["token"] + row // group)

        def visible(row: Value, field: str = "position") -> tuple[Value, Value]:
            """The positions that a row sees, counted from the start of the partition."""
            after = (node(row)[field] + 1 if causal else work["length"]) - base
            return maximum(after - window, 0), minimum(after, PARTITION)

        def block(at: Operand, part: int, which: Value = kv_head) -> Value:
            return pages.block(owner, (base + at) // PAGE, which, part)

        start, stop = visible(top, "root")[0] // PAGE * PAGE, visible(top + count - 1, "slot")[1]
        with when(start < stop):
            with loop(start, stop, PAGE) as at:
                keys, more = block(at, 0), at + PAGE < stop
                upcoming = select(more, block(select(more, at + PAGE, at), 0), block(start, 1))
                for offset in range(0, head.scale_bytes, 64):
                    prefetch(keys.at(head.block_bytes + offset))
                matmul_keys(
                    count,
                    queries.at(top * query_bytes),
                    keys,
                    head.padded // head.per_unit,
                    scores.at(at * 4),
                    upcoming,
                )
            if head.integers:
                with loop(start, stop, LANES) as at:
                    stored = block(at, 0).at(at % PAGE * 4)
                    scales.at(at * 4).store(stored.load())
                    scales.at((at + PARTITION) * 4).store(stored.at(head.block_bytes).load())

            with loop(0, count) as r:
                factor = queries.at((top + r) * query_bytes + 4 * head.padded).load(F32).splat()
                line = r * (4 * PARTITION)
                shared = [(scales, 4), (scales.at(4 * PARTITION), 4)] if head.integers else []
                _swap_ancestors(node(top + r), base, [(scores.at(line), 4), *shared], back=False)
                bounds = start, stop, *visible(top + r)
                found = _softmax(head, scores.at(line), weights.at(line), scales, bounds, factor, cap)
                _swap_ancestors(node(top + r), base, [(weights.at(line), item), *shared], back=True)
                for i, number in enumerate(found):
                    results.at(r * 16 + 4 * i).store(number.lane())
                _clear(sums.at(r * (4 * head.padded)), 4 * head.padded)

            # After the last head, the next task is the first head of the next partition.
            wraps = (kv_head + 1 >= kv_heads) & (base + PARTITION <= origin)
            next_task = block(select(wraps, integer(PARTITION), start), 0, (kv_head + 1) % kv_heads)
            with loop(start, stop, PAGE) as at:
                more = at + PAGE < stop
                upcoming = select(more, block(select(more, at + PAGE, at), 1), next_task)
                steps = ceil_div(minimum(stop - at, PAGE), head.per_unit)
                matmul_values(count, weights.at(at * item), block(at, 1), steps, sums, upcoming)

            with loop(0, count) as r:
                row_max, row_sum, unit = (results.at(r * 16 + 4 * i).load(F32).splat() for i in range(3))
                own = sums.at(r * (4 * head.padded))
                if causal and not head.integers:
                    with when(_holds_nan(own, 4 * head.padded)):  # sum again, over just the positions that it sees
                        _clear(own, 4 * head.padded)
                        with (
                            loop(start, visible(top + r, "slot")[1]) as at,
                            when(_sees(node(top + r), base + at, window)),
                        ):
                            value = block(at, 1).at(at % PAGE * (4 * head.padded))
                            matmul_values(integer(1), weights.at((r * PARTITION + at) * 4), value, 1, own, value)

                def weighted(offset: int) -> Value:
                    place = own.at(offset)
                    return place.load(VI).to("sitofp", F32) * unit if head.integers else place.load()

                _merge(partial(top + r), head, row_max, row_sum, weighted)


@kernel
def merge_partitions(tile: Tile, head: HeadCache) -> None:
    """Merge each head's partial results in order, and divide by the total weight."""
    out, partials, tokens = tile.buffer(), tile.buffer(), tile.pointer()
    with runs(tile, head.width) as (row, index):
        owner = token(tokens, tile.row + row)
        first = partials[owner["first_partial"]].at(index * head.partial_bytes)
        with loop(1, owner["partials"]) as later:
            other = first.at(later * partials.stride)
            _merge(
                first, head, other.load(F32).splat(), other.at(4).load(F32).splat(), lambda at: other.at(64 + at).load()
            )
        factor = (1.0 / first.at(4).load(F32)).splat()
        for at, lanes in pieces(head.width):
            store_lanes(out[row].at(index * (4 * head.width) + at), first.at(64 + at).load() * factor, lanes)
