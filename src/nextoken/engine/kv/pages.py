"""Who holds which page of the cache, and which pages can be reused because they hold the same prefix. No tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from nextoken.backends.base import Backend, Segment
from nextoken.backends.cache import PAGE, UNLIMITED, Kind, pages_for
from nextoken.engine.kv.allocator import BlockAllocator, PageAllocator
from nextoken.engine.kv.prefixes import Match, Prefix
from nextoken.engine.kv.privacy import Guard
from nextoken.graph.patches import PatchFunction

_LEAST_KEPT_STATES = 8


@dataclass
class PageTable:
    """A sequence's pages, in order. The first `len(shared)` are finished and read-only; the rest are its own."""

    public: bool = False  # other sequences may reuse what it computes
    whole: bool = False  # it takes all the memory that it may need at the start, and lets none go before the end
    salt: str | None = None  # it shares only with tables that have the same
    guard: Guard | None = None
    ends: Sequence[int] = ()  # where its prompt and its reply end, as far as is known
    pages: list[int] = field(default_factory=list)
    shared: list[Prefix] = field(default_factory=list)
    # For models with sliding windows or recurrent layers: see `states.py`.
    window_pages: list[int] = field(default_factory=list)
    state: int | None = None
    checkpoints: Sequence[int] = ()

    def segment(
        self, ids: Sequence[int], start: int, outputs: int, patches: Mapping[str, PatchFunction], draft_tokens: int = 0
    ) -> Segment:
        blocks = self.pages, self.window_pages, () if self.state is None else (self.state,)
        return Segment(ids, start, blocks, outputs, patches, draft_tokens)


class PagePool:
    def __init__(self, backend: Backend, idle_bytes: int) -> None:
        """Once prefixes that nobody is using take more than `idle_bytes`, their blocks are reused before new ones."""
        pools = backend.layout.blocks
        share = idle_bytes // sum(bool(pool.size) for pool in pools)
        first = next(pool.size for pool in pools if pool.size)  # stands in where pages only mark prefixes
        keep = [share // (pool.size or first) for pool in pools]
        keep[Kind.STATES] = max(keep[Kind.STATES], _LEAST_KEPT_STATES)
        pages, *others = ((pools[kind].number, keep[kind], partial(backend.copy_block, kind)) for kind in Kind)
        # A table holds the whole path to its last page and drops it from the end, so children fall idle first.
        self.pages = PageAllocator(*pages)
        self.pages.others = self.windows, self.states = tuple(BlockAllocator(*other) for other in others)
        self.allocators: list[BlockAllocator] = [self.pages, *self.pages.others]  # by kind
        self._roots = WeakValueDictionary[str | None, Prefix]()  # a tree for each salt, for as long as it has pages

    @property
    def size(self) -> int:
        return sum(allocator.size for allocator in self.allocators if allocator.size != UNLIMITED)

    @property
    def held(self) -> int:
        """Blocks that running sequences hold. A shared one counts for each, so sharing does not show."""
        return sum(allocator.holds for allocator in self.allocators if allocator.size != UNLIMITED)

    def capacity(self, whole: bool) -> int:
        """The positions that one sequence can reach, alone."""
        return self.pages.size * PAGE

    def open(self, table: PageTable, reusable: Sequence[int], positions: int, spare: int = 0) -> int | None:
        """Start an empty table, bound for `positions`, on the longest cached prefix of `reusable`: returns its length.

        If that would not leave `spare` pages, it changes nothing and returns None.
        """
        match = self.longest(reusable, table.salt)
        if not self._fits(match, positions, spare):
            return None
        self._resume(table, match, positions)
        return match.length

    def stride(self, table: PageTable, computed: int, count: int) -> int:
        """How many of `count` tokens the next step should run."""
        return count

    def grow(self, table: PageTable, positions: int) -> bool:
        """Make room for `positions`, or change nothing."""
        needed = pages_for(positions) - len(table.pages)
        if needed > 0:
            if needed > self.pages.available:
                return False
            table.pages.extend([self.pages.take() for _ in range(needed)])
        return True

    def advance(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        """After a step: offer the pages that it filled to other sequences."""
        while table.public and len(table.shared) < computed // PAGE:
            self._publish(table, tokens, computed)
            self._note_ends(table, tokens, computed)

    def close(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        """Empty the table. What it holds of the first `computed` tokens stays to be reused."""
        while table.public and len(table.shared) < pages_for(computed):
            self._publish(table, tokens, computed)
        self._note_ends(table, tokens, computed)
        self._release(table, computed)

    def longest(self, tokens: Sequence[int], salt: str | None) -> Match:
        path, node, length = [], self._root(salt), 0
        while length % PAGE == 0:
            node, count = node.closest(tuple(tokens[length : length + PAGE]))
            if not count:
                break
            path.append(node)
            length += count
        return Match(path, length)

    def _root(self, salt: str | None) -> Prefix:
        return self._roots.setdefault(salt, Prefix((), None))

    def _fits(self, match: Match, positions: int, spare: int) -> bool:
        in_use = sum(node not in self.pages.idle for node in match.path[: match.length // PAGE])
        return pages_for(positions) - in_use + spare <= self.pages.available

    def _resume(self, table: PageTable, match: Match, positions: int) -> None:
        table.shared = match.path[: match.length // PAGE]
        table.pages = [self.pages.hold(node) for node in table.shared]
        if match.length % PAGE:  # at the end of the last turn, carry on in its page
            table.pages.append(self.pages.own(match.path[-1], move=match.ends_page))
        PagePool.grow(self, table, positions)

    def _publish(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        index = len(table.shared)
        parent = table.shared[-1] if table.shared else self._root(table.salt)
        content = tuple(tokens[index * PAGE : min((index + 1) * PAGE, computed)])
        table.shared.append(parent.find(content) or parent.add(content))
        table.pages[index] = self.pages.cache(table.shared[-1], table.pages[index])

    def _note_ends(self, table: PageTable, tokens: Sequence[int], computed: int) -> None:
        for end in table.ends:
            page, last = divmod(min(end, computed) - 1, PAGE)
            if end <= computed + 1 and 0 <= page < len(table.shared):
                table.shared[page].ends.add((last + 1, tuple(tokens[page * PAGE : end])))

    def _release(self, table: PageTable, computed: int) -> None:
        self.pages.free.extend(reversed(table.pages[len(table.shared) :]))
        for node in reversed(table.shared):
            self.pages.drop(node)
        table.pages, table.shared = [], []
