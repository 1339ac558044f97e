"""The block allocator: which blocks of one kind are free, owned, or cached under a prefix."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from nextoken.engine.kv.prefixes import Prefix


class BlockAllocator:
    """Numbered blocks of memory of one size. A block is free, one sequence's own, or cached under a prefix.

    A cached block is read-only. When nobody holds it, it is idle: still there to be reused, but first to be taken back.
    """

    def __init__(self, size: int, keep: int, copy: Callable[[int, int], None]) -> None:
        """Once more than `keep` blocks are idle, they are taken before new memory is."""
        self.size, self._keep, self.copy = size, keep, copy
        self.touched = 0  # blocks that have ever been used, and so take memory
        self.free: list[int] = []
        self.cached: dict[Prefix, int] = {}
        self.idle: OrderedDict[Prefix, None] = OrderedDict()  # oldest first
        self.sequels: dict[Prefix, set[int]] = {}  # of the guarded texts that cached a block: see `Guard.sequel`
        self._holders: Counter[Prefix] = Counter()

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self.free) + len(self.idle)

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def holds(self) -> int:
        """The held blocks, each counted once for every sequence that holds it."""
        return self.held + sum(count - 1 for count in list(self._holders.values()))

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        if self.touched < self.size and len(self.idle) <= self._keep:
            self.touched += 1
            return self.touched - 1
        return self.evict(next(iter(self.idle)))

    def cache(self, node: Prefix, block: int) -> int:
        """Swap an own block for a hold on the cached one. The same tokens give the same bits, so one copy serves."""
        if self.cached.setdefault(node, block) != block:
            self.free.append(block)
        return self.hold(node)

    def hold(self, node: Prefix) -> int:
        self._holders[node] += 1
        self.idle.pop(node, None)
        return self.cached[node]

    def drop(self, node: Prefix) -> None:
        self._holders[node] -= 1
        if not self._holders[node]:
            del self._holders[node]
            self.idle[node] = None

    def own(self, node: Prefix, move: bool) -> int:
        """A block to write in that starts as the cached one: a copy, or an idle original if `move` or room says so."""
        if node in self.idle and (move or self.available == 1):
            return self.evict(node)
        source, target = self.hold(node), self.take()
        self.copy(source, target)
        self.drop(node)
        return target

    def evict(self, node: Prefix) -> int:
        del self.idle[node]
        self.sequels.pop(node, None)
        return self.cached.pop(node)


class PageAllocator(BlockAllocator):
    """A prefix lasts as long as its page. With it goes what the `others` have cached under it."""

    others: tuple[BlockAllocator, ...] = ()

    def evict(self, node: Prefix) -> int:
        node.remove()
        for allocator in self.others:
            if node in allocator.cached:
                allocator.free.append(allocator.evict(node))
        return super().evict(node)
