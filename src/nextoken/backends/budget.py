"""Share the cache's bytes among pages, window pages and recurrent states."""

from collections.abc import Sequence

from nextoken.backends.base import Backend, Room, pages_for
from nextoken.plan import Plan, Remember

UNLIMITED = 2**24  # pages that take no memory, in a model with no layer that keeps every position
_SHARES = (3, 1, 1)  # pages get most, since only they grow with the length of a text


def widest_window(plan: Plan) -> int:
    return max((op.attention.window or 0 for op in plan.ops if isinstance(op, Remember)), default=0)


def window_span(window: int) -> int:
    """The window pages that a step of the usual length can see."""
    return pages_for(window + Backend.chunk) + 1 if window else 1


def divide(total: int, sizes: Sequence[int], window: int) -> list[Room]:
    """`sizes` are the bytes of a page, a window page and a state: 0 where the model has no such layer.

    One sequence is served first: a state, and pages of both kinds to cover its window. The rest goes by `_SHARES`.
    """
    if total < sum(sizes):
        return [Room(0, size) for size in sizes]
    pages = min(window_span(window), (total - sizes[2]) // (sizes[0] + sizes[1] or 1))
    kinds = list(zip(sizes, (pages, pages, 1), _SHARES, strict=True))
    rest = total - sum(size * least for size, least, _ in kinds)
    shares = sum(share for size, _, share in kinds if size)
    rooms = [Room(least + rest * share // (shares * size), size) if size else Room() for size, least, share in kinds]
    return [rooms[0] if sizes[0] else Room(UNLIMITED), *rooms[1:]]
