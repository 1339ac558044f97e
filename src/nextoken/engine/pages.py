"""Who holds which page of the cache, and which pages can be reused because they hold the same prefix. No tensors."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nextoken.backends.base import PAGE


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


@dataclass(eq=False)
class Prefix:
    """A finished page. The path from the root spells the tokens that it was computed after."""

    page: int
    tokens: tuple[int, ...]
    parent: "Prefix | None"
    children: list["Prefix"] = field(default_factory=list)  # sorted by tokens
    holders: int = 0

    def place(self, tokens: tuple[int, ...]) -> int:
        return bisect_left(self.children, tokens, key=lambda child: child.tokens)

    def closest(self, tokens: tuple[int, ...]) -> tuple["Prefix", int]:
        """The child that starts most like `tokens`, and how many they share. In sorted order it is a neighbour."""
        at = self.place(tokens)
        neighbours = ((child, _shared(child.tokens, tokens)) for child in self.children[max(at - 1, 0) : at + 1])
        return max(neighbours, key=lambda pair: pair[1], default=(self, 0))


@dataclass
class PageTable:
    """A sequence's pages, in order. The first `len(shared)` are finished and read-only; the rest are its own."""

    pages: list[int] = field(default_factory=list)
    shared: list[Prefix] = field(default_factory=list)


class PagePool:
    def __init__(self, size: int, keep: int, copy_page: Callable[[int, int], None]) -> None:
        """Once more than `keep` pages hold prefixes that nobody is using, they are reused before new memory is."""
        self.size, self._keep, self._copy_page = size, keep, copy_page
        self.touched = 0  # pages that have ever been used, and so take memory
        self._free: list[int] = []
        self._root = Prefix(-1, (), None)
        self._idle: OrderedDict[Prefix, None] = OrderedDict()  # oldest first, children before their parents

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        """Pages that running sequences hold."""
        return self.size - self.available

    def reuse(self, table: PageTable, tokens: Sequence[int]) -> int:
        """Start an empty table on the longest cached prefix of `tokens`; returns its length."""
        node, found = self._root, 0
        while True:
            child, count = node.closest(tuple(tokens[found : found + PAGE]))
            if count < PAGE:
                break
            self._hold(child)
            table.shared.append(child)
            table.pages.append(child.page)
            node, found = child, found + PAGE
        if count and count == len(child.tokens) and not child.holders:  # the end of the last turn: carry on in it
            table.pages.append(self._forget(child))
            return found + count
        if count:
            self._hold(child)
            if self.grow(table, found + count):
                self._copy_page(child.page, table.pages[-1])
                found += count
            self._drop(child)
        return found

    def grow(self, table: PageTable, positions: int) -> bool:
        """Make room for `positions`, or change nothing."""
        needed = pages_for(positions) - len(table.pages)
        if needed > 0:
            if needed > self.available:
                return False
            table.pages.extend([self._take() for _ in range(needed)])
        return True

    def publish(self, table: PageTable, tokens: Sequence[int], computed: int, partial: bool = False) -> None:
        """Offer the table's full pages to other sequences; with `partial`, also the last one, which ends its use."""
        for index in range(len(table.shared), pages_for(computed) if partial else computed // PAGE):
            parent = table.shared[-1] if table.shared else self._root
            content = tuple(tokens[index * PAGE : min((index + 1) * PAGE, computed)])
            node, count = parent.closest(content)
            if count == len(content):  # the same tokens give the same bits, so one copy serves
                self._free.append(table.pages[index])
                table.pages[index] = node.page
            else:
                node = Prefix(table.pages[index], content, parent)
                parent.children.insert(parent.place(content), node)
            self._hold(node)
            table.shared.append(node)

    def release(self, table: PageTable) -> None:
        self._free.extend(reversed(table.pages[len(table.shared) :]))
        for node in reversed(table.shared):
            self._drop(node)
        table.pages.clear()
        table.shared.clear()

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self.touched < self.size and len(self._idle) <= self._keep:
            self.touched += 1
            return self.touched - 1
        return self._forget(next(iter(self._idle)))

    def _hold(self, node: Prefix) -> None:
        node.holders += 1
        self._idle.pop(node, None)

    def _drop(self, node: Prefix) -> None:
        node.holders -= 1
        if not node.holders:
            self._idle[node] = None

    def _forget(self, node: Prefix) -> int:
        assert node.parent
        assert not node.children
        del self._idle[node]
        del node.parent.children[node.parent.place(node.tokens)]
        return node.page


def _shared(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
