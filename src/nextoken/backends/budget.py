"""Share the cache's bytes among pages, window pages and recurrent states."""

from typing import NamedTuple

UNLIMITED = 2**24  # pages that take no memory, in a model with no layer that keeps every position


class Room(NamedTuple):
    """`count` pieces of memory, of `size` bytes each."""

    count: int = 0
    size: int = 0


def divide(total: int, page_bytes: int, window_bytes: int, state_bytes: int, window_pages: int) -> list[int]:
    """How many of each fit. A size is 0 where the model has no such layer.

    One sequence is served first: a state, and pages of both kinds up to `window_pages`. The rest is shared evenly.
    """
    sizes = (page_bytes, window_bytes, state_bytes)
    if total < sum(sizes):
        return [0, 0, 0]
    pages = min(window_pages, (total - state_bytes) // (page_bytes + window_bytes or 1))
    least = (pages, pages, 1)
    share = (total - sum(count * size for count, size in zip(least, sizes, strict=True))) // sum(map(bool, sizes))
    counts = [count + share // size if size else 0 for count, size in zip(least, sizes, strict=True)]
    return [counts[0] or UNLIMITED, *counts[1:]]
