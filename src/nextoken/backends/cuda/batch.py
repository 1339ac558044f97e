"""A step's segments as the tables of `kernels.arguments.Step`. Kernels check no bounds, so all is checked here."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from nextoken.arrays import Array
from nextoken.backends.base import Segment, pages_for
from nextoken.backends.cuda.cache import Cache
from nextoken.errors import PromptError


class Domain(IntEnum):
    """What there is one row for. In the order of the tables."""

    TOKENS = 0
    PICKED = 1
    SPANS = 2
    PAGES = 3


WORDS = (4, 1, 1, 2)  # in a row of each table
_LEAST = (16, 16, 16, 4096)


class Batch:
    def __init__(self, segments: Sequence[Segment], span: int, vocabulary: int, cache: Cache) -> None:
        """`span` tokens attend together."""
        self.segments = segments
        tokens: list[int] = []
        picked: list[int] = []
        spans: list[int] = []
        pages: list[int] = []
        window_pages: list[int] = []
        first = 0
        for segment in segments:
            ids, count, needed = segment.ids, len(segment.ids), pages_for(segment.stop)
            if not (count and min(ids) >= 0 and max(ids) < vocabulary and 0 <= segment.outputs <= count):
                raise PromptError(f"A segment needs ids in 0..{vocabulary - 1}, and no more outputs than ids.")
            held = segment.pages[:needed]
            sliding = [max(page, 0) for page in segment.window_pages[:needed]] if cache.window else [0] * needed
            if not (
                0 <= segment.start < segment.stop <= cache.context
                and len(held) == len(sliding) == needed
                and 0 <= min(held) <= max(held) < cache.rooms[0].count
                and max(sliding) < max(cache.rooms[1].count, 1)
            ):
                raise PromptError(f"Positions up to {segment.stop - 1} are outside the context or have no pages.")
            for index, token in enumerate(ids):
                tokens += token, segment.start + index, len(pages), count - index
            picked += range(first + count - segment.outputs, first + count)
            spans += range(first, first + count, span)
            pages += held
            window_pages += sliding
            first += count

        self.picked = picked
        self.counts = first, len(picked), len(spans), len(pages)
        self.capacities = tuple(max(1 << (n - 1).bit_length(), m) for n, m in zip(self.counts, _LEAST, strict=True))
        starts = table_starts(self.capacities)
        self.words: Array = np.zeros(starts[Domain.PAGES] + 2 * len(pages), np.int32)
        for start, table in zip(starts, (tokens, picked, spans), strict=False):
            self.words[start : start + len(table)] = table
        self.words[starts[Domain.PAGES] :].reshape(-1, 2).T[:] = pages, window_pages


def table_starts(capacities: Sequence[int]) -> list[int]:
    """The tables lie end to end, so that one copy sends them. The last entry is where they end."""
    return [
        sum(rows * words for rows, words in zip(capacities[:i], WORDS, strict=False)) for i in range(len(WORDS) + 1)
    ]
