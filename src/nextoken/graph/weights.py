"""Weights as a checkpoint hands them to a back end: named, lazy, and read a few rows at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from nextoken.arrays import Array, Floats
from nextoken.graph.plan import Plan


@dataclass(frozen=True)
class Grid:
    """How integer codes stand for weights. Along a row, each `group` of codes shares a scale:

        weight = scale · (code − 2^(bits − 1))        or, with `minimum`,        scale · code − minimum

    A scale or minimum is a float16. With `span`, it is an int8 times a float16 that `span` weights share,
    times `unit`.
    """

    bits: int  # 2, or 4 to 8
    group: int  # 16, 32 or 64
    minimum: bool = False
    span: int | None = None
    unit: float = 1.0  # a power of two, which the float16 could not always take in without rounding

    @property
    def zero(self) -> int:
        return 0 if self.minimum else 1 << (self.bits - 1)


@dataclass(frozen=True)
class Codes:
    """Rows of quantized weights. The last axis of `factors` and `steps` is (scale,) or (scale, minimum)."""

    grid: Grid
    codes: Array  # uint8 [rows, width]
    factors: Array  # float16 [rows, width / (span or group), 1 or 2]
    steps: Array | None = None  # int8 [rows, width / group, 1 or 2], with a span

    def terms(self) -> Floats:
        """Each group's scale, and any minimum: [rows, width / group, 1 or 2]."""
        terms = self.factors.astype(np.float32)
        if self.steps is not None:
            terms = np.repeat(terms, self.steps.shape[1] // terms.shape[1], axis=1) * self.steps * self.grid.unit
        return terms

    def values(self) -> Floats:
        """Dequantized."""
        rows, grid, terms = len(self.codes), self.grid, self.terms()
        groups = (self.codes.reshape(rows, -1, grid.group).astype(np.float32) - grid.zero) * terms[..., :1]
        values: Floats = (groups - terms[..., 1:] if grid.minimum else groups).reshape(rows, -1)
        return values


@dataclass(frozen=True)
class Tensor:
    """One weight. A matrix is [outputs, inputs], or [rows, width] for a table.

    `read(start, stop)` gives those rows of the first axis: `Codes` if `stored` is a `Grid`, else an array of
    that dtype. It is safe to call from several threads, and leaves nothing resident beyond what it returns.
    """

    shape: tuple[int, ...]
    stored: str | Grid  # "float32", "float16" or "bfloat16"
    read: Callable[[int, int], Array | Codes]

    def floats(self, start: int = 0, stop: int | None = None) -> Floats:
        rows = self.read(start, self.shape[0] if stop is None else stop)
        return rows.values() if isinstance(rows, Codes) else rows.astype(np.float32, copy=False)

    @staticmethod
    def holding(array: Array) -> "Tensor":
        return Tensor(array.shape, array.dtype.name, lambda start, stop: array[start:stop])


@dataclass(frozen=True)
class LowRank:
    """A LoRA update of a matrix: scale · up · down."""

    down: Tensor  # A, [rank, inputs]. The parts of a fused projection share one.
    up: Tensor  # B, [outputs, rank]
    scale: float

    def added_to(self, base: Tensor) -> Tensor:
        def read(start: int, stop: int) -> Array:
            return base.floats(start, stop) + self.scale * self.up.floats(start, stop) @ self.down.floats()

        return Tensor(base.shape, "float32", read)


@dataclass(frozen=True)
class Adapter:
    """How adapted weights come from a base model's, for a back end that keeps the two apart."""

    name: str
    base_plan: Plan
    base: "Weights"
    tensors: Mapping[str, Tensor]  # before the updates: the base's own objects, but for those that the adapter replaces
    updates: Mapping[str, LowRank]  # by the name of a `Linear`'s weight


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor]  # by the names in `Plan.weights`
    stored_digest: Callable[[], str] | None = None  # None for weights made in memory, which are never cached on disk
    adapter: Adapter | None = None  # `tensors` and the digest already include it

    @cached_property
    def digest(self) -> str:
        """Changes whenever a weight does."""
        if self.stored_digest:
            return self.stored_digest()
        hasher = xxhash.xxh3_128()
        for _, tensor in sorted(self.tensors.items()):
            hasher.update(tensor.floats().tobytes())
        return hasher.hexdigest()
