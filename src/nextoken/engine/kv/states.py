"""The page pool of a hybrid model: one with sliding windows, recurrent states, or both.

Windowed layers have pages of their own, which go back to the pool once the window has passed them. Recurrent layers
have one state for each sequence. So a sequence cannot resume from every prefix that has pages: the window before that
point and the state at it must have been kept too. They are kept where a sequence ends, and at a few state checkpoints.
"""

from collections.abc import Iterator, Sequence

from nextoken.backends.base import Backend
from nextoken.backends.cache import GONE, PAGE, pages_for, window_span
from nextoken.engine.kv.allocator import BlockAllocator
from nextoken.engine.kv.pages import PagePool, PageTable
from nextoken.engine.kv.prefixes import Match

# State checkpoints before a prompt's end, as (tokens back at least, multiple of). A chat template may write the
# reply's start differently in the next turn; a second question about a document parts from the first a little earlier.
_BEFORE_THE_END = ((16, PAGE), (128, 4 * PAGE))
_MOST_SEQUELS = 1024  # remembered for one block, which may stay in use for ever


class HybridPool(PagePool):
    def __init__(self, backend: Backend, idle_bytes: int) -> None:
        super().__init__(backend, idle_bytes)
        self._window = backend.layout.window
        self._span = min(window_span(self._window), self.windows.size)

    def capacity(self, whole: bool) -> int:
        if self._window and (whole or self.windows.size <= pages_for(self._window - 1)):
            return min(self.pages.size, self.windows.size) * PAGE
        return super().capacity(whole)

    def open(self, table: PageTable, reusable: Sequence[int], positions: int, spare: int = 0) -> int | None:
        if self.states.size and not self.states.available:
            return None
        seen = self.longest(reusable, table.salt)
        places = self._shorter(seen, guarded=table.guard is not None)
        match = next((place for place in places if self._resumable(table, place)), Match([], 0))
        if not self._fits(match, positions, spare):
            return None
        if self._window:
            wanted = pages_for(positions) if table.whole else min(pages_for(positions), self._span)
            if wanted + spare > self.windows.available:
                return None
            self._resume_window(table, match)
        if self.states.size:
            table.state = self.states.own(match.path[-1], match.length % PAGE > 0) if match.path else self.states.take()
        self._resume(table, match, positions)
        if table.whole:
            self.grow(table, positions)
        elif table.public:  # where this prompt parts from an earlier one, the next may part too
            marks = [seen.length // PAGE * PAGE, *((positions - back) // step * step for back, step in _BEFORE_THE_END)]
            table.checkpoints = [mark for mark in marks if mark > match.length]
        return match.length

    def stride(self, table: PageTable, computed: int, count: int) -> int:
        stops = [mark for mark in table.checkpoints if mark > computed] if self.states.size else []
        if self._window and not table.whole:
            stops.append(max((self._first_seen(computed) + self.windows.size) * PAGE, computed + 1))
        return min([count, *(stop - computed for stop in stops)])

    def grow(self, table: PageTable, positions: int) -> bool:
        needed = pages_for(positions) - len(table.window_pages) if self._window else 0
        if needed > self.windows.available or not super().grow(table, positions):
            return False
        table.window_pages.extend([self.windows.take() for _ in range(needed)])
        return True

    def advance(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        super().advance(table, tokens, computed)
        if table.state is not None and computed in table.checkpoints and self.states.available:
            snapshot = self.states.take()
            self.states.copy(table.state, snapshot)
            self._leave_state(table, snapshot)
        if self._window and not table.whole:
            if computed:
                self._let_go(table, self._first_seen(computed))
            else:  # with no cache, every step starts again
                self._let_go(table, len(table.window_pages))
                table.window_pages = []

    def _first_seen(self, position: int) -> int:
        """The index of the earliest page in the window of the token at `position`."""
        return max(position + 1 - self._window, 0) // PAGE

    def _shorter(self, seen: Match, guarded: bool) -> Iterator[Match]:
        """The match, and the places before its end where something may have been kept, longest first."""
        if not seen.path:
            return
        *before, last = seen.path
        assert last.parent
        matched = seen.length - len(before) * PAGE
        for node in last.alike(matched):  # any of them, so that what follows the match has no say
            yield Match([*before, node], seen.length)
        for count in () if guarded else reversed(range(1, matched)):  # such an end could be another client's guess
            if ending := last.parent.find(last.tokens[:count]):
                yield Match([*before, ending], len(before) * PAGE + count)
        for pages in reversed(range(1, len(before) + 1)):
            if before[pages - 1] in (self.states if self.states.size else self.windows).cached:
                yield Match(before[:pages], pages * PAGE)

    def _resumable(self, table: PageTable, match: Match) -> bool:
        def kept(allocator: BlockAllocator, index: int) -> bool:
            node, end = match.path[index], (index + 1) * PAGE
            if table.guard and end <= match.length:
                return node in allocator.sequels and table.guard.sequel(end) in allocator.sequels[node]
            return node in allocator.cached

        if self.states.size and not (match.ends_page and kept(self.states, len(match.path) - 1)):
            return False
        window = range(self._first_seen(match.length), len(match.path)) if self._window else ()
        return all(kept(self.windows, index) for index in window)

    def _resume_window(self, table: PageTable, match: Match) -> None:
        first, full = self._first_seen(match.length), match.length // PAGE
        table.window_pages = [GONE] * first + [self.windows.hold(node) for node in match.path[first:full]]
        if match.length % PAGE:
            table.window_pages.append(self.windows.own(match.path[-1], move=match.ends_page))

    def _publish(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        super()._publish(table, tokens, computed)
        index = len(table.shared) - 1
        if self._window and any(self._first_seen(mark) <= index < mark // PAGE for mark in table.checkpoints):
            self._cache_window_page(table, index)

    def _release(self, table: PageTable, computed: int) -> None:
        if self._window:
            for index in range(len(table.shared)):
                if table.window_pages[index] != GONE and not self._is_cached(table, index):
                    self._cache_window_page(table, index)
            self._let_go(table, len(table.window_pages))
        if table.state is not None and table.public and computed:
            self._leave_state(table, table.state)
        elif table.state is not None:
            self.states.free.append(table.state)
        table.window_pages, table.state, table.checkpoints = [], None, ()
        super()._release(table, computed)

    def _leave_state(self, table: PageTable, state: int) -> None:
        _cache(self.states, table, len(table.shared) - 1, state)
        self.states.drop(table.shared[-1])

    def _cache_window_page(self, table: PageTable, index: int) -> None:
        table.window_pages[index] = _cache(self.windows, table, index, table.window_pages[index])

    def _is_cached(self, table: PageTable, index: int) -> bool:
        return index < len(table.shared) and self.windows.cached.get(table.shared[index]) == table.window_pages[index]

    def _let_go(self, table: PageTable, stop: int) -> None:
        """Give back the window pages before index `stop`."""
        for index in reversed(range(stop)):
            if table.window_pages[index] == GONE:
                break
            if self._is_cached(table, index):
                self.windows.drop(table.shared[index])
            else:
                self.windows.free.append(table.window_pages[index])
            table.window_pages[index] = GONE


def _cache(allocator: BlockAllocator, table: PageTable, index: int, block: int) -> int:
    """Cache a block under one of the table's pages."""
    if table.guard:
        sequels = allocator.sequels.setdefault(table.shared[index], set())
        if len(sequels) >= _MOST_SEQUELS:
            sequels.clear()
        length = (index + 1) * PAGE
        sequels.update(table.guard.sequel(length, stop) for stop in (None, *table.ends) if not stop or stop >= length)
    return allocator.cache(table.shared[index], block)


def open_pool(backend: Backend, idle_bytes: int) -> PagePool:
    """An empty pool, of the kind that the back end's cache needs."""
    _, *others = backend.layout.blocks
    return (HybridPool if any(pool.size for pool in others) else PagePool)(backend, idle_bytes)
