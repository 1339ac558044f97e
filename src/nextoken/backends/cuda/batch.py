"""A step's batch as the tables of `kernels.arguments.Step`."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from nextoken.arrays import Array
from nextoken.backends.batch import Batch


class Domain(IntEnum):
    """What there is one row for. In the order of the tables."""

    TOKENS = 0
    PICKED = 1
    SPANS = 2
    PAGES = 3


WORDS = (4, 1, 1, 2)  # in a row of each table
_LEAST = (16, 16, 16, 4096)


class BatchTables:
    def __init__(self, batch: Batch, span: int) -> None:
        """`span` tokens attend together."""
        self.segments, self.picked, (pages, window_pages, _) = batch.segments, batch.picked, batch.blocks
        tokens: list[int] = []
        spans: list[int] = []
        for segment, (first, entry) in zip(batch.segments, batch.starts, strict=True):
            count = len(segment.ids)
            for index, token in enumerate(segment.ids):
                tokens += token, segment.start + index, entry, count - index
            spans += range(first, first + count, span)

        self.counts = batch.rows, len(self.picked), len(spans), len(pages)
        self.capacities = tuple(max(1 << (n - 1).bit_length(), m) for n, m in zip(self.counts, _LEAST, strict=True))
        starts = table_starts(self.capacities)
        self.words: Array = np.zeros(starts[Domain.PAGES] + 2 * len(pages), np.int32)
        for start, table in zip(starts, (tokens, self.picked, spans), strict=False):
            self.words[start : start + len(table)] = table
        self.words[starts[Domain.PAGES] :].reshape(-1, 2).T[:] = pages, window_pages or pages


def table_starts(capacities: Sequence[int]) -> list[int]:
    """The tables lie end to end, so that one copy sends them. The last entry is where they end."""
    return [
        sum(rows * words for rows, words in zip(capacities[:i], WORDS, strict=False)) for i in range(len(WORDS) + 1)
    ]
