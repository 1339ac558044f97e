"""What the engine asks of a back end: one step over a ragged batch, and a cache of pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.patches import PatchFunction
from nextoken.plan import CacheOp, Plan

PAGE = 64  # positions in one page of the cache

Progress = Callable[[str, int, int], None]  # (what is being prepared, done, total)


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence."""

    ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # page `i` holds positions from `i * PAGE`; earlier positions are already written
    outputs: int = 1  # logits are wanted for this many tokens, at the end
    patches: Mapping[str, PatchFunction] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.stop)


@dataclass(slots=True)
class Output:
    """What a step computed for one segment."""

    logits: Floats  # [outputs, vocabulary]; may be overwritten by the next step
    taps: dict[str, Floats]  # each of the plan's taps, for every token of the segment; the caller's to keep


class Backend(ABC):
    name: str
    precision: str
    pages: int  # how many the cache has
    page_bytes: int
    weight_bytes: int
    chunk = 256  # tokens in a step that is long enough to be efficient and short enough to interrupt

    @abstractmethod
    def step(self, plan: Plan, segments: Sequence[Segment]) -> list[Output]:
        """Run `plan`, which `edits.prepare` made. Not reentrant."""

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        """Rows of a weight as this back end applies it: at a lossy precision, after rounding."""

    @abstractmethod
    def recall(self, op: CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        """What a layer's cache holds for the segment's sequence: [positions so far, key/value heads, head width]."""

    def draft(self, wait: bool = False) -> "Backend | None":
        """A cheaper copy of the model that shares this cache, if one is ready. Asking starts its preparation."""
        return None

    def describe(self) -> dict[str, Any]:
        """Facts for `nextoken info`."""
        return {"backend": self.name, "precision": self.precision}
