"""The plan: the flat list of operations that every back end replays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import xxhash

from nextoken.graph.ops import Alias, Op, Pick

LOGITS = "logits"


@dataclass(frozen=True, eq=False)
class Plan:
    """Operations in running order. Plans compare by identity, so a back end can cache its work on one cheaply."""

    ops: tuple[Op, ...]
    weights: Mapping[str, tuple[int, ...]]  # the shape of every weight that an operation names
    taps: tuple[str, ...] = field(default=())  # values to return beside the logits

    @cached_property
    def named(self) -> Mapping[str, Op]:
        return {op.name: op for op in self.ops}

    @cached_property
    def digest(self) -> str:
        """Changes with any setting of any operation."""
        return xxhash.xxh3_128_hexdigest(repr(self).encode())

    @cached_property
    def picked(self) -> frozenset[str]:
        """The values that have rows only for the tokens whose logits are wanted."""
        names: set[str] = set()
        for op in self.ops:
            if isinstance(op, Pick) or not names.isdisjoint(op.inputs):
                names.add(op.name)
        return frozenset(names)

    @cached_property
    def last_uses(self) -> Mapping[str, list[str]]:
        """For each operation, the values that are not needed after it. A tap is, and so is one with a second name."""
        kept = {*self.taps, *(op.inputs[0] for op in self.ops if isinstance(op, Alias))}
        uses: dict[str, list[str]] = {}
        for name, reader in {name: op.name for op in self.ops for name in op.inputs if name not in kept}.items():
            uses.setdefault(reader, []).append(name)
        return uses
