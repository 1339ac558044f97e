"""The layout of the paged KV cache and of recurrent states: the kinds of block, and how memory is divided."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from nextoken.arrays import ceil_div
from nextoken.graph import ops
from nextoken.graph.plan import Plan

PAGE = 64  # positions in one page of the KV cache
GONE = -1  # stands for a page that a sliding window has left behind
UNLIMITED = 2**24  # pages that take no memory, in a model with no layer that keeps every position
CHUNK = 256  # tokens in a step that is long enough to be efficient and short enough to interrupt


class Kind(IntEnum):
    """Each kind is a pool of equal blocks. Lists of anything by kind are in this order."""

    PAGES = 0  # keys and values, of the layers that keep every position
    WINDOW_PAGES = 1  # those of the layers with a sliding window
    STATES = 2  # every recurrent layer's state, for one sequence


_SHARES = (3, 1, 1)  # pages get most, since only they grow with the length of a text


class Blocks(NamedTuple):
    number: int
    size: int  # bytes in each; 0 if the model has no such layer


def kind_of(op: ops.CacheOp | ops.Recurrence) -> Kind:
    if isinstance(op, ops.Recurrence):
        return Kind.STATES
    return Kind.WINDOW_PAGES if op.attention.window else Kind.PAGES


def pages_for(positions: int) -> int:
    return ceil_div(positions, PAGE)


def window_span(window: int) -> int:
    """The window pages that a step of the usual length can see."""
    return pages_for(window + CHUNK) + 1 if window else 1


def cache_budget(asked: int | None, free: int) -> int:
    return min(asked, free) if asked else free // 2


class CacheLayout(NamedTuple):
    context: int
    window: int  # the widest of the layers that have one
    blocks: tuple[Blocks, ...]  # by kind
    offsets: dict[object, int]  # bytes into its block, by (layer, part) or by the name of a state

    @classmethod
    def of(
        cls, plan: Plan, context: int, size_of: Callable[[ops.KvWrite | ops.Recurrence], int], budget: int
    ) -> "CacheLayout":
        """`size_of` gives the bytes that an operation keeps in one block."""
        sizes, offsets, window = [0] * len(Kind), dict[object, int](), 0
        for op in plan.ops:
            if isinstance(op, ops.KvWrite | ops.Recurrence):
                offsets[(op.layer, op.part) if isinstance(op, ops.KvWrite) else op.state] = sizes[kind_of(op)]
                sizes[kind_of(op)] += size_of(op)
            if isinstance(op, ops.KvWrite):
                window = max(window, op.attention.window or 0)
        return cls(context, window, divide(budget, sizes, window), offsets)

    @property
    def least_bytes(self) -> int:
        """For one block of each kind."""
        return sum(blocks.size for blocks in self.blocks)

    def sequence_bytes(self, positions: int) -> int:
        """For one sequence that lets no window page go."""
        pages, window_pages, states = self.blocks
        return pages_for(positions) * (pages.size + window_pages.size) + states.size

    def with_budget(self, budget: int) -> "CacheLayout":
        return self._replace(blocks=divide(budget, [blocks.size for blocks in self.blocks], self.window))

    def for_sequences(self, count: int, positions: int) -> "CacheLayout":
        """With just the room for so many sequences that let no window page go."""
        numbers = (*[count * pages_for(positions)] * 2, count)
        return self._replace(blocks=tuple(map(Blocks, numbers, (blocks.size for blocks in self.blocks))))


def divide(total: int, sizes: Sequence[int], window: int) -> tuple[Blocks, ...]:
    """One sequence is served first: a state, and pages of both kinds to cover its window. The rest goes by shares."""
    if total < sum(sizes):
        return tuple(Blocks(0, size) for size in sizes)
    page, window_page, state = sizes
    pages = min(window_span(window), (total - state) // (page + window_page or 1))
    kinds = list(zip(sizes, (pages, pages, 1), _SHARES, strict=True))
    rest = total - sum(size * least for size, least, _ in kinds)
    shares = sum(share for size, _, share in kinds if size)
    blocks = [Blocks(least + rest * share // (shares * size) if size else 0, size) for size, least, share in kinds]
    return (blocks[0] if page else Blocks(UNLIMITED, 0), *blocks[1:])
