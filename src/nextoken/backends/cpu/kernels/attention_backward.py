"""The backward pass of paged attention. As in FlashAttention, the pattern is formed again a block at a time.

With P the pattern and dZ the gradient of the result Z:

    dP = dZ · Vᵀ      dS = P ∘ (dP − rowsum(P ∘ dP))      dQ = dS · K      dK = dSᵀ · Q      dV = Pᵀ · dZ
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nextoken.backends.cache import PAGE
from nextoken.backends.cpu.kernels.arithmetic import (
    LOG2_E, exp2, floats, fma, lanes_below, load_lanes, maximum, minimum, pieces, reduce_lanes, store_lanes, sum_lanes,
    tanh,
)  # fmt: skip
from nextoken.backends.cpu.kernels.attention import EMPTY_MAX, MASKED, Pages, block_matmul
from nextoken.backends.cpu.kernels.backward import SQUARE, store_transposed
from nextoken.backends.cpu.kernels.calling import Record, Rows, Tile, kernel, token
from nextoken.backends.cpu.kernels.vector import (
    F32, LANES, Operand, Value, integer, isa, loop, select, vector,
)  # fmt: skip
from nextoken.backends.cpu.layouts import SEQUENCE_FIELDS, HeadCache

VECTOR = 4 * LANES  # bytes


def _blocks(head: HeadCache) -> list[tuple[int, int]]:
    """The (rows, floats in each) of the blocks in a thread's workspace."""
    return [(PAGE, head.padded)] * 4 + [(head.padded, PAGE)] + [(PAGE, PAGE)] * 3 + [(PAGE, 3 * LANES)]


def workspace_bytes(head: HeadCache) -> int:
    return sum(4 * rows * width for rows, width in _blocks(head))


def _transpose(source: Rows, rows: Operand, columns: Operand, target: Rows) -> None:
    """Whole squares, so a little more than was asked for."""
    with loop(0, rows, SQUARE) as row, loop(0, columns, SQUARE) as column:
        square = [source[row + i].at(column * 4).load(vector(F32, SQUARE)) for i in range(SQUARE)]
        store_transposed(square, Rows(target[column].at(row * 4), target.stride))


def _matmul(head: HeadCache, left_width: int, width: int) -> Callable[[Rows, Rows, Rows, Value, Operand], None]:
    """out[rows][width] = left[rows][steps] · right[steps][width], on blocks."""
    tile, tile_rows = block_matmul(head, 4 * left_width, width, 4 * width, False), isa().attention_tile[0]

    def matmul(out: Rows, left: Rows, right: Rows, rows: Value, steps: Operand) -> None:
        with loop(0, rows, tile_rows) as row:
            tile(minimum(rows - row, tile_rows), left[row], right.start, steps, out[row], right.start)

    return matmul


@kernel
def attend_backward(tile: Tile, head: HeadCache, group: int, cap: float | None) -> None:
    """The tile's row is a sequence; its column is a key/value head, shared by `group` queries."""
    out, all_dz, all_q, workspace = (tile.buffer() for _ in range(4))
    sequence = Record(tile.pointer().at(tile.row * (8 * len(SEQUENCE_FIELDS))), SEQUENCE_FIELDS)
    owner, pages = token(tile.pointer(), sequence["token"]), Pages(tile, head)
    kv_heads, window, scale = tile.integer(), tile.integer(), tile.number()
    start, stop, kv_head, parts = sequence["start"], sequence["stop"], tile.column, list(pieces(head.width))

    blocks, used = [], 0
    for rows, width in _blocks(head):
        blocks.append(Rows(workspace.start.at(used), integer(4 * width)))
        used += 4 * rows * width
    q, dz, product, keys, values_turned, pattern, d_scores, turned, notes = blocks
    over_width, over_page = _matmul(head, head.padded, PAGE), _matmul(head, PAGE, head.padded)
    key_head = kv_heads * group + kv_head  # in `out`, where the value heads follow

    def place(rows: Rows, position: Value, which: Value) -> Value:
        return rows[sequence["token"] + position - start].at(which * (4 * head.width))

    def add_product(first: Value, count: Value, which: Value) -> None:
        """To one head of `out`, from position `first` on. Positions before the segment's have no row."""
        with loop(maximum(start - first, 0), count) as row:
            for at, lanes in parts:
                target = place(out, first + row, which).at(at)
                store_lanes(target, load_lanes(target, lanes) + product[row].at(at).load(), lanes)

    def clear(position: Value, which: Value) -> None:
        for at, lanes in parts:
            store_lanes(place(out, position, which).at(at), floats(0), lanes)

    with loop(start, stop) as position:
        clear(position, key_head)
        clear(position, key_head + kv_heads)

    with loop(kv_head * group, (kv_head + 1) * group) as query_head, loop(start, stop, PAGE) as first:
        count = minimum(stop - first, PAGE)
        peak, total, weighted = (notes.across(i * VECTOR) for i in range(3))  # each row's, in every lane
        with loop(0, count) as row:
            clear(first + row, query_head)
            for at, lanes in parts:
                for block, whole in ((q, all_q), (dz, all_dz)):
                    block[row].at(at).store(load_lanes(place(whole, first + row, query_head).at(at), lanes))
            peak[row].store(floats(EMPTY_MAX))
            total[row].store(floats(0))
            weighted[row].store(floats(0))

        @contextmanager
        def each_page() -> Iterator[tuple[Value, Value, Rows]]:
            """Loop over (first position, positions, keys), with Q · Kᵀ in `pattern` and dP in `d_scores`."""
            with loop(maximum(first + 1 - window, 0) // PAGE * PAGE, first + count, PAGE) as base:
                keys_turned = Rows(pages.block(owner, base // PAGE, kv_head, 0), integer(4 * PAGE))
                over_width(pattern, q, keys_turned, count, head.width)
                filled = minimum(first + count - base, PAGE)
                values = Rows(pages.block(owner, base // PAGE, kv_head, 1), integer(4 * head.padded))
                _transpose(values, filled, head.padded, values_turned)
                over_width(d_scores, dz, values_turned, count, head.width)
                yield base, filled, keys_turned

        def scores(row: Value, base: Value) -> list[Value]:
            """One row's, for exp2."""
            after, found = first + row + 1 - base, []
            for at in range(0, PAGE, LANES):
                seen = lanes_below(after - at) & (lanes_below(maximum(after - window - at, 0)) ^ True)
                score = pattern[row].at(4 * at).load() * scale
                found.append(select(seen, (tanh(score * (1 / cap)) * cap if cap else score) * LOG2_E, MASKED))
            return found

        with each_page() as (base, _, _), loop(0, count) as row:
            own, top = scores(row, base), peak[row].load()
            for score in own:
                top = maximum(top, score)
            top = reduce_lanes(top, maximum)
            weights, old = [exp2(score - top, negative=True) for score in own], exp2(peak[row].load() - top)
            terms = [
                select(score.equals(MASKED), floats(0), weight * d_scores[row].at(i * VECTOR).load())
                for i, (score, weight) in enumerate(zip(own, weights, strict=True))
            ]
            for running, added in ((total, weights), (weighted, terms)):
                running[row].store(fma(running[row].load(), old, sum_lanes(added)))
            peak[row].store(top)

        with each_page() as (base, filled, keys_turned):
            _transpose(keys_turned, head.padded, filled, keys)
            with loop(0, count) as row:
                share, row_sum = 1.0 / total[row].load(), weighted[row].load() / total[row].load()
                for at, score in zip(range(0, 4 * PAGE, VECTOR), scores(row, base), strict=True):
                    weight = exp2(score - peak[row].load(), negative=True) * share
                    gradient = weight * (d_scores[row].at(at).load() - row_sum) * scale
                    if cap:
                        gradient = gradient * (1.0 - score * score * (cap * LOG2_E) ** -2)
                    pattern[row].at(at).store(weight)
                    d_scores[row].at(at).store(select(score.equals(MASKED), floats(0), gradient))
            over_page(product, d_scores, keys, count, filled)
            add_product(first, count, query_head)
            for grid, right, which in ((d_scores, q, key_head), (pattern, dz, key_head + kv_heads)):
                _transpose(grid, count, filled, turned)
                over_page(product, turned, right, filled, count)
                add_product(base, filled, which)
