"""The operations that only a backward pass needs. `backends/reference_backward.py` says what each one computes.

Each takes the gradient of a forward operation's result, written `dy`, as its first input.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nextoken.architecture import Activation, Norm, Rotary
from nextoken.graph.ops import CacheOp, Op

GRADIENT = "@grad"  # after a value's name: the derivative of the metric by that value


class Metric(NamedTuple):
    """The number that is differentiated: a sum over a sequence's last positions, one for each of `tokens`.

    Each adds the log-probability of its token or, with `other`, its token's logit less that of `other`.
    """

    tokens: tuple[int, ...]
    other: int | None = None


@dataclass(frozen=True)
class BackwardOp(Op):
    pass


@dataclass(frozen=True)
class LinearBackward(BackwardOp):
    """dy · weight."""

    weight: str


@dataclass(frozen=True)
class ActivateBackward(BackwardOp):
    """(dy, x): dy times the function's slope at x."""

    function: Activation


@dataclass(frozen=True)
class DivisorBackward(BackwardOp):
    """(dy, y, divisor) of `Normalise`: the gradient of its divisor."""


@dataclass(frozen=True)
class NormScaleBackward(BackwardOp):
    """(dy, x, divisor)."""

    norm: Norm


@dataclass(frozen=True)
class RotateBackward(BackwardOp):
    """The rotation by the opposite angles."""

    rotary: Rotary


@dataclass(frozen=True)
class AttendBackward(BackwardOp, CacheOp):
    """(dy, queries, cached keys, cached values): the gradients of the query, key and value heads, in that order."""


@dataclass(frozen=True)
class SomeHeads(BackwardOp):
    """Consecutive heads of each row, from `first` on."""

    first: int


@dataclass(frozen=True)
class UnfusedBackwardOp(BackwardOp):
    """One that is cheap, or appears only where fused attention is taken apart. No back end has a kernel for it."""


@dataclass(frozen=True)
class Seed(UnfusedBackwardOp):
    """(logits): their gradient, by each sequence's own `Metric`. The backward pass starts here."""


@dataclass(frozen=True)
class PickBackward(UnfusedBackwardOp):
    """A row for every token again: zeros for those that were not picked."""


@dataclass(frozen=True)
class SliceBackward(UnfusedBackwardOp):
    """dy at entry `index` of a row's first axis, and 0 elsewhere."""

    index: int


@dataclass(frozen=True)
class PatchBackward(UnfusedBackwardOp):
    """dy where the built-in patch for `target` keeps the value, and 0 elsewhere."""

    target: str


@dataclass(frozen=True)
class ScoresBackward(UnfusedBackwardOp, CacheOp):
    """(dy, scores, queries, cached keys)."""

    part: Literal["queries", "keys"]


@dataclass(frozen=True)
class SoftmaxBackward(UnfusedBackwardOp):
    """(dy, y)."""


@dataclass(frozen=True)
class MixBackward(UnfusedBackwardOp, CacheOp):
    """(dy, pattern, cached values)."""

    part: Literal["pattern", "values"]


@dataclass(frozen=True)
class HeadResultsBackward(UnfusedBackwardOp):
    """Each head's dy times its share of the weight."""

    weight: str


@dataclass(frozen=True)
class SumHeadsBackward(UnfusedBackwardOp):
    """A copy of dy for each head."""


@dataclass(frozen=True)
class HeadLinearBackward(UnfusedBackwardOp):
    """Each head's dy times its own rows of the weight."""

    weight: str


@dataclass(frozen=True)
class RepeatBackward(UnfusedBackwardOp):
    """The sum of dy over the heads. If x had heads: dy, and 0 for those that were left out."""
