"""The prefix tree: the token sequences that the cache holds, a page to a node."""

from bisect import bisect_left
from collections.abc import Iterator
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


def _shared(a: Tokens, b: Tokens) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
