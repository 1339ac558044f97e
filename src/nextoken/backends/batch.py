"""A step's ragged batch, laid end to end. Kernels check no bounds, so every id and block is validated here."""

from collections.abc import Callable, Sequence

from nextoken.backends.base import MAX_DRAFT_TOKENS, Segment
from nextoken.backends.cache import CacheLayout, pages_for
from nextoken.errors import PromptError


class Batch:
    def __init__(
        self, segments: Sequence[Segment], vocabulary: int, cache: CacheLayout, tree_room: Callable[[int], int]
    ) -> None:
        self.segments = segments
        self.picked: list[int] = []  # the rows whose logits are wanted
        self.starts: list[tuple[int, int]] = []  # each segment's first row, and its first entry in the lists of pages
        self.blocks = pages, window_pages, states = list[int](), list[int](), list[int]()  # by kind
        self.rows = 0
        self.max_length = 0  # of any sequence, after this step
        page_pool, window_pool, state_pool = cache.blocks
        for segment in segments:
            ids, stop, (own_pages, own_window_pages, own_states) = segment.ids, segment.stop, segment.blocks
            if not (ids and min(ids) >= 0 and max(ids) < vocabulary and 0 <= segment.outputs <= len(ids)):
                raise PromptError(f"A segment needs ids in 0..{vocabulary - 1}, and no more outputs than ids.")
            if segment.start < 0 or stop > cache.context:
                raise PromptError(f"Positions {segment.start}..{stop - 1} are outside the context.")
            if segment.parents and not _is_tree(segment, tree_room(segment.start)):
                raise PromptError("A draft tree needs each id's parent before it, and the back end's room for it.")
            self.starts.append((self.rows, len(pages)))
            count = pages_for(stop)
            pages += _checked(own_pages[:count], count, page_pool.number, "pages")
            if window_pool.size:  # no kernel looks at one that is gone
                held = [max(page, 0) for page in own_window_pages[:count]]
                window_pages += _checked(held, count, window_pool.number, "window pages")
            if state_pool.size:
                states += _checked(own_states, 1, state_pool.number, "states")
                if not 0 <= segment.draft_tokens <= MAX_DRAFT_TOKENS:
                    raise PromptError(f"Recurrent layers can take back at most {MAX_DRAFT_TOKENS} draft tokens.")
            self.rows += len(ids)
            first = self.rows - len(ids) + segment.first_output
            self.picked += range(first, first + segment.outputs)
            self.max_length = max(self.max_length, stop)


def _checked(blocks: Sequence[int], needed: int, number: int, what: str) -> Sequence[int]:
    if len(blocks) != needed or min(blocks) < 0 or max(blocks) >= number:
        raise PromptError(f"A segment needs {needed} {what} in 0..{number - 1}.")
    return blocks


def _is_tree(segment: Segment, room: int) -> bool:
    ordered = all(0 <= parent <= index for index, parent in enumerate(segment.parents))
    return ordered and len(segment.parents) + 1 == len(segment.ids) <= room
