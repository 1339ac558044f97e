"""A step's segments as the tables that kernels read. Native code checks no bounds, so everything is checked here."""

from collections.abc import Sequence

from nextoken.backends.base import MOST_GUESSES, PAGE, Segment, pages_for
from nextoken.backends.cpu.kvcache import KvCache
from nextoken.backends.cpu.layouts import SEGMENT, SEQUENCE_FIELDS, SPAN_FIELDS, TOKEN_FIELDS
from nextoken.errors import PromptError

FEW = 16  # a segment of at most so many tokens shares each token's attention among threads


class Batch:
    def __init__(self, segments: Sequence[Segment], span: int, vocabulary: int, cache: KvCache) -> None:
        """`span` tokens go into one attention task."""
        self.tokens: list[int] = []  # TOKEN_FIELDS for each
        self.picked: list[int] = []
        self.spans: list[int] = []  # SPAN_FIELDS for each
        self.pages: list[int] = []
        self.window_pages: list[int] = []
        self.sequences: list[int] = []  # SEQUENCE_FIELDS for each
        self.tables = self.tokens, self.picked, self.spans, self.pages, self.window_pages, self.sequences
        context, pages = cache.context, cache.pages
        self.reach = first = partial = 0
        for segment in segments:
            ids, start = segment.ids, segment.start
            count, stop, table = len(ids), segment.stop, len(self.pages)
            held = segment.pages[: pages_for(stop)]
            if not (count and min(ids) >= 0 and max(ids) < vocabulary and 0 <= segment.outputs <= count):
                raise PromptError(f"A segment needs ids in 0..{vocabulary - 1}, and no more outputs than ids.")
            if not (start >= 0 and stop <= min(context, len(held) * PAGE) and min(held) >= 0 and max(held) < pages):
                raise PromptError(f"Positions {start}..{stop - 1} are outside the context or have no pages.")
            self.pages += held
            if cache.window:
                self._add_window(segment, len(held), cache.windows.count)
            if cache.states.size:
                self._add_state(segment, first, cache.states.count)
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
        spans, sequences = len(self.spans) // len(SPAN_FIELDS), len(self.sequences) // len(SEQUENCE_FIELDS)
        self.counts = first, len(self.picked), spans, partial, len(self.pages), sequences
        assert len(self.tokens) == first * len(TOKEN_FIELDS)

    def _add_window(self, segment: Segment, count: int, pages: int) -> None:
        held = [max(page, 0) for page in segment.window_pages[:count]]  # no kernel looks at one that is gone
        if len(held) < count or max(held) >= pages:
            raise PromptError(f"Positions {segment.start}..{segment.stop - 1} have no window pages.")
        self.window_pages += held

    def _add_state(self, segment: Segment, first: int, states: int) -> None:
        if segment.state is None or not (0 <= segment.state < states and 0 <= segment.guesses <= MOST_GUESSES):
            raise PromptError(f"A segment needs a state in 0..{states - 1}, and at most {MOST_GUESSES} guesses.")
        self.sequences += first, segment.start, segment.stop, segment.stop - segment.guesses, segment.state
