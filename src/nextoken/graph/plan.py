"""The plan: the flat list of operations that every back end replays."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import xxhash

from nextoken.graph.backward_ops import PickBackward
from nextoken.graph.ops import Alias, CacheOp, Embed, Linear, Op, Pick

LOGITS = "logits"


@dataclass(frozen=True, eq=False)
class Plan:
    """Operations in running order. Plans compare by identity, so a back end can cache its work on one cheaply."""

    ops: tuple[Op, ...]
    weights: Mapping[str, tuple[int, ...]]  # the shape of every weight that an operation names
    taps: tuple[str, ...] = ()  # values that a step returns for every token
    output: str | None = None  # the value that it returns for the tokens that ask for it; a decoder's is LOGITS

    @property
    def outputs(self) -> tuple[str, ...]:
        """Every value that a step returns."""
        return (*self.taps, self.output) if self.output else self.taps

    @cached_property
    def head(self) -> Linear | None:
        """The projection to the vocabulary, if the plan goes so far. With tied weights, it reads the embedding."""
        return next((op for op in self.ops if isinstance(op, Linear) and op.role == "head"), None)

    @cached_property
    def vocabulary(self) -> int:
        """How many token ids there are. Ask the model's own plan: one that starts at an activation reads no ids."""
        return next(self.weights[op.table][0] for op in self.ops if isinstance(op, Embed) and op.by == "id")

    @cached_property
    def bidirectional(self) -> bool:
        """Whether a token sees later ones, so that a text must run whole."""
        return any(isinstance(op, CacheOp) and not op.attention.causal for op in self.ops)

    @cached_property
    def named(self) -> Mapping[str, Op]:
        return {op.name: op for op in self.ops}

    @cached_property
    def digest(self) -> str:
        """Changes with any setting of any operation."""
        return xxhash.xxh3_128_hexdigest(repr(self).encode())

    @cached_property
    def picked(self) -> frozenset[str]:
        """The values that have rows only for the tokens whose output is wanted."""
        names: set[str] = set()
        for op in self.ops:
            if isinstance(op, Pick) or not (names.isdisjoint(op.inputs) or isinstance(op, PickBackward)):
                names.add(op.name)
        return frozenset(names)

    @cached_property
    def last_uses(self) -> Mapping[str, list[str]]:
        """For each operation, the values that are not needed after it. Outputs and aliased values are always kept."""
        kept = {*self.outputs, *(op.inputs[0] for op in self.ops if isinstance(op, Alias))}
        uses: dict[str, list[str]] = {}
        for name, reader in {name: op.name for op in self.ops for name in op.inputs if name not in kept}.items():
            uses.setdefault(reader, []).append(name)
        return uses
