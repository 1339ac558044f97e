"""A step's segments as the tables that kernels read. Native code checks no bounds, so everything is checked here."""

from collections.abc import Sequence

from nextoken.backends.base import PAGE, Segment
from nextoken.backends.cpu.layouts import SEGMENT, SPAN_FIELDS, TOKEN_FIELDS
from nextoken.errors import PromptError

FEW = 16  # a segment of at most so many tokens shares each token's attention among threads


class Batch:
    def __init__(self, segments: Sequence[Segment], span: int, vocabulary: int, context: int, pages: int) -> None:
        """`span` tokens go into one attention task."""
        self.tokens: list[int] = []  # TOKEN_FIELDS for each
        self.picked: list[int] = []
        self.spans: list[int] = []  # SPAN_FIELDS for each
        self.pages: list[int] = []
        self.reach = first = partial = 0
        for segment in segments:
            ids, start = segment.ids, segment.start
            count, stop, table = len(ids), segment.stop, len(self.pages)
            held = segment.pages[: -(-stop // PAGE)]
            if not (count and 0 <= min(ids) and max(ids) < vocabulary and 0 <= segment.outputs <= count):
                raise PromptError(f"A segment needs ids in 0..{vocabulary - 1}, and no more outputs than ids.")
            if not (0 <= start and stop <= min(context, len(held) * PAGE) and 0 <= min(held) and max(held) < pages):
                raise PromptError(f"Positions {start}..{stop - 1} are outside the context or have no pages.")
            self.pages += held
            self.picked += range(first + count - segment.outputs, first + count)
            self.reach = max(self.reach, stop)

            parts = -(-stop // SEGMENT) if count <= FEW else 1
            for index, token in enumerate(ids):
                self.tokens += token, start + index, table, partial + index * parts, parts
            for index in range(0, count, span):
                size = min(span, count - index)
                if parts == 1:
                    self.spans += first + index, size, 0, -(-(start + index + size) // SEGMENT), partial + index
                else:
                    for part in range(parts):
                        self.spans += first + index, size, part, part + 1, partial + index * parts + part
            first += count
            partial += count * parts
        # In the order of `jobs.Domain`.
        self.counts = first, len(self.picked), len(self.spans) // len(SPAN_FIELDS), partial, len(self.pages)
        assert len(self.tokens) == first * len(TOKEN_FIELDS)
