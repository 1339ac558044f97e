"""What the engine asks of a back end: one step over a ragged batch, and a cache of pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.backends.cache import CHUNK, CacheLayout, Kind
from nextoken.graph.backward_ops import Metric
from nextoken.graph.ops import CacheOp, Op
from nextoken.graph.patches import PatchFunction
from nextoken.graph.plan import Plan

MAX_DRAFT_TOKENS = 16  # tokens that recurrent layers can roll back
NO_OUTPUT: Floats = np.empty((0, 0), np.float32)  # what a plan with only taps gives for `Output.logits`

Progress = Callable[[str, int, int], None]  # (what is being prepared, done, total)


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence."""

    ids: Sequence[int]
    start: int  # the position of the first
    # By kind. Page `i` holds positions from `i * PAGE`, and those before `start` are written already. Window pages
    # that no token here sees may be GONE. There is one state, whose contents do not matter at position 0.
    blocks: Sequence[Sequence[int]]
    outputs: int = 1  # the plan's output is wanted for this many tokens, at the end
    patches: Mapping[str, PatchFunction] = field(default_factory=dict)
    draft_tokens: int = 0  # the sequence's next segment may start up to this many positions before `stop`
    decode: bool = False  # the ids are a reply's latest token and any draft tokens; else it is a prefill
    # In a draft tree, each id after the first follows the id with this index. Id `i` is cached in slot `start + i`.
    parents: Sequence[int] = ()
    metric: Metric | None = None  # what a backward pass differentiates
    pair_start: int = 0  # the token type is 1 from this position on; with 0, it is 0 throughout
    leading: bool = False  # the `outputs` are at the start instead

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def positions(self) -> Ints:
        if self.parents:
            return np.array([self.start - 1 + ancestors.bit_count() for ancestors in self.ancestors])
        return np.arange(self.start, self.stop)

    @property
    def first_output(self) -> int:
        return 0 if self.leading else len(self.ids) - self.outputs

    @property
    def types(self) -> Ints:
        return (self.positions >= (self.pair_start or self.stop)).astype(int)

    @property
    def ancestors(self) -> list[int]:
        """For each id of a draft tree, a bit for itself and for each of its ancestors."""
        masks = [1]
        for index, parent in enumerate(self.parents, 1):
            masks.append(masks[parent] | 1 << index)
        return masks


@dataclass(slots=True)
class Output:
    """What a step computed for one segment."""

    logits: Floats  # the plan's output, whichever value that is: [outputs, *its shape]; the next step may overwrite it
    taps: dict[str, Floats]  # each of the plan's taps, for every token of the segment; the caller's to keep


class Backend(ABC):
    name: str
    precision: str
    layout: CacheLayout
    weight_bytes: int
    chunk = CHUNK  # the most prompt tokens in a step

    @abstractmethod
    def step(self, plan: Plan, segments: Sequence[Segment]) -> list[Output]:
        """Run `plan`, which `Editor.prepare` made. Not reentrant."""

    def compile(self, plan: Plan) -> object:
        """Do now what the first step of `plan` would wait for."""
        return None

    @abstractmethod
    def copy_block(self, kind: Kind, source: int, target: int) -> None: ...

    @abstractmethod
    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        """Rows of a weight as this back end applies it: at a lossy precision, after quantization."""

    @abstractmethod
    def kv_read(self, op: CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        """What a layer's cache holds for the segment's sequence: [positions so far, key/value heads, head width].

        Pages that are GONE read as zeros.
        """

    def tree_room(self, start: int) -> int:
        """The most ids in a draft tree whose root is at position `start`. With 0, drafts are chains."""
        return 0

    def move_kv(self, segment: Segment, source: int, target: int) -> None:
        """Copy every layer's keys and values from one slot of the segment's sequence to another."""
        raise NotImplementedError

    def host_kernel(self, op: Op, inputs: list[list[Floats]], segments: Sequence[Segment]) -> list[Floats] | None:
        """Each segment's result of an operation that the host runs, or None to leave it to the reference."""
        return None

    def describe(self) -> dict[str, Any]:
        """Facts for `nextoken info`."""
        return {"backend": self.name, "precision": self.precision}


class QuantizedCopy(ABC):
    """A low-bit copy of a back end's model that is yet to be made. It will share that back end's cache and threads."""

    @property
    @abstractmethod
    def size(self) -> int:
        """In bytes."""

    @abstractmethod
    def open(
        self, threads: int | None = None, progress: Progress | None = None, cached_only: bool = False
    ) -> Backend | None:
        """None if memory is short, or with `cached_only` if the disk cache lacks it. Steps may go on meanwhile."""
