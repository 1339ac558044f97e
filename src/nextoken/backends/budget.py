"""Share the cache's bytes among pages, window pages and recurrent states."""

from dataclasses import dataclass

UNLIMITED = 2**24  # pages that take no memory, in a model with no layer that keeps every position
_SHARES = (3, 1, 1)  # pages get most, since only they grow with the length of a text


@dataclass(frozen=True)
class Room:
    """`count` pieces of memory, of `size` bytes each."""

    count: int = 0
    size: int = 0


def divide(total: int, page_bytes: int, window_bytes: int, state_bytes: int, window_pages: int) -> list[int]:
    """How many of each fit. A size is 0 where the model has no such layer.

    One sequence is served first: a state, and pages of both kinds up to `window_pages`. The rest goes by `_SHARES`.
    """
    sizes = (page_bytes, window_bytes, state_bytes)
    if total < sum(sizes):
        return [0, 0, 0]
    pages = min(window_pages, (total - state_bytes) // (page_bytes + window_bytes or 1))
    least = (pages, pages, 1)
    rest = total - sum(count * size for count, size in zip(least, sizes, strict=True))
    shares = sum(share for share, size in zip(_SHARES, sizes, strict=True) if size)
    counts = [
        n + rest * share // (shares * size) if size else 0 for n, share, size in zip(least, _SHARES, sizes, strict=True)
    ]
    return [counts[0] or UNLIMITED, *counts[1:]]
