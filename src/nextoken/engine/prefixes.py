"""The tree of token sequences that the cache has seen, and the shelves of memory that hold them. No tensors."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nextoken.backends.cache import PAGE

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Prefix:
    """The tokens of one page. The path from the root spells those before them. Only a full page has children."""

    tokens: Tokens
    parent: "Prefix | None"
    children: list["Prefix"] = field(default_factory=list)  # sorted by tokens
    # Prompts and replies that ended here: how many of their tokens the page holds, and all of them from its start on.
    ends: set[tuple[int, Tokens]] = field(default_factory=set)

    def closest(self, tokens: Tokens) -> tuple["Prefix", int]:
        """The child that starts most like `tokens`, and how many they share. In sorted order it is a neighbour."""
        at = self._place(tokens)
        neighbours = ((child, _shared(child.tokens, tokens)) for child in self.children[max(at - 1, 0) : at + 1])
        return max(neighbours, key=lambda pair: pair[1], default=(self, 0))

    def alike(self, count: int) -> Iterator["Prefix"]:
        """It and its siblings that start with the same `count` tokens. One that holds no more comes first."""
        assert self.parent
        start, siblings = self.tokens[:count], self.parent.children
        for at in range(self.parent._place(start), len(siblings)):
            if siblings[at].tokens[:count] != start:
                return
            yield siblings[at]

    def saw_end(self, count: int, tokens: Tokens) -> bool:
        return any((count, tokens) in sibling.ends for sibling in self.alike(count))

    def find(self, tokens: Tokens) -> "Prefix | None":
        at = self._place(tokens)
        return next((child for child in self.children[at : at + 1] if child.tokens == tokens), None)

    def add(self, tokens: Tokens) -> "Prefix":
        child = Prefix(tokens, self)
        self.children.insert(self._place(tokens), child)
        return child

    def remove(self) -> None:
        assert self.parent
        assert not self.children
        del self.parent.children[self.parent._place(self.tokens)]

    def _place(self, tokens: Tokens) -> int:
        return bisect_left(self.children, tokens, key=lambda child: child.tokens)


class Match(NamedTuple):
    """The first `length` tokens are in the pages of `path`. The last of them may hold more."""

    path: list[Prefix]
    length: int

    @property
    def ends_page(self) -> bool:
        return self.length == (len(self.path) - 1) * PAGE + len(self.path[-1].tokens)


class Shelf:
    """Numbered pieces of memory of one size. A piece is free, one sequence's own, or filed under a prefix.

    A filed piece is read-only. When nobody holds it, it is idle: still there to be reused, but first to be taken back.
    """

    def __init__(self, size: int, keep: int, copy: Callable[[int, int], None]) -> None:
        """Once more than `keep` pieces are idle, they are taken before new memory is."""
        self.size, self._keep, self.copy = size, keep, copy
        self.touched = 0  # pieces that have ever been used, and so take memory
        self.free: list[int] = []
        self.filed: dict[Prefix, int] = {}
        self.idle: OrderedDict[Prefix, None] = OrderedDict()  # oldest first
        self.sequels: dict[Prefix, set[int]] = {}  # of the guarded texts that filed a piece: see `Guard.sequel`
        self._holders: Counter[Prefix] = Counter()

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self.free) + len(self.idle)

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def holds(self) -> int:
        """The held pieces, each counted once for every sequence that holds it."""
        return self.held + sum(count - 1 for count in list(self._holders.values()))

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        if self.touched < self.size and len(self.idle) <= self._keep:
            self.touched += 1
            return self.touched - 1
        return self.withdraw(next(iter(self.idle)))

    def file(self, node: Prefix, piece: int) -> int:
        """Swap an own piece for a hold on the filed one. The same tokens give the same bits, so one copy serves."""
        if self.filed.setdefault(node, piece) != piece:
            self.free.append(piece)
        return self.hold(node)

    def hold(self, node: Prefix) -> int:
        self._holders[node] += 1
        self.idle.pop(node, None)
        return self.filed[node]

    def drop(self, node: Prefix) -> None:
        self._holders[node] -= 1
        if not self._holders[node]:
            del self._holders[node]
            self.idle[node] = None

    def own(self, node: Prefix, move: bool) -> int:
        """A piece to write in that starts as the filed one: a copy, or an idle original if `move` or room says so."""
        if node in self.idle and (move or self.available == 1):
            return self.withdraw(node)
        source, target = self.hold(node), self.take()
        self.copy(source, target)
        self.drop(node)
        return target

    def withdraw(self, node: Prefix) -> int:
        del self.idle[node]
        self.sequels.pop(node, None)
        return self.filed.pop(node)


class PageShelf(Shelf):
    """A prefix lasts as long as its page. With it goes what the `others` have filed under it."""

    others: tuple[Shelf, ...] = ()

    def withdraw(self, node: Prefix) -> int:
        node.remove()
        for shelf in self.others:
            if node in shelf.filed:
                shelf.free.append(shelf.withdraw(node))
        return super().withdraw(node)


def _shared(a: Tokens, b: Tokens) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
