"""The operations that the forward function records, and the flat plan that they form.

Every operation makes one named value, with one row for each token; `shape` is the shape of a row.
`backends/reference.py` says what each one computes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import ClassVar, Literal

from nextoken.architecture import Activation, Attention, Norm
from nextoken.rotary import Rotary

LOGITS = "logits"


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]

    skips_rows: ClassVar[bool] = True  # it can run on any subset of a step's tokens, knowing nothing of where they are

    @property
    def width(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Embed(Op):
    """One row of a table for each token, chosen by its id or by its position."""

    table: str
    by: Literal["id", "position"]

    skips_rows = False


@dataclass(frozen=True)
class Spread(Op):
    """A norm's divisor, over the last axis."""

    norm: Norm


@dataclass(frozen=True)
class Normalise(Op):
    """(x, divisor): x, centred if the norm says so, over the divisor."""

    norm: Norm


@dataclass(frozen=True)
class Affine(Op):
    """x · (offset + gain) + bias, over the last axis."""

    gain: str
    bias: str | None
    offset: float


@dataclass(frozen=True)
class Linear(Op):
    """x · weightᵀ + bias. The weight is [outputs, inputs]."""

    weight: str
    bias: str | None


@dataclass(frozen=True)
class Rotate(Op):
    rotary: Rotary

    skips_rows = False


@dataclass(frozen=True)
class Activate(Op):
    function: Activation


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True)
class Multiply(Op):
    pass


@dataclass(frozen=True)
class Scale(Op):
    factor: float


@dataclass(frozen=True)
class Alias(Op):
    """A second name for a value."""


@dataclass(frozen=True)
class CacheOp(Op):
    """An operation that touches a layer's cache, and so sees other positions than its own."""

    layer: int
    attention: Attention

    skips_rows = False


@dataclass(frozen=True)
class Remember(CacheOp):
    """Write keys or values into the cache. The result has no width; readers take it as an input to come after it."""

    part: Literal["keys", "values"]


@dataclass(frozen=True)
class Attend(CacheOp):
    """(queries, remembered keys, remembered values): each head's weighted values."""


# The operations below appear only in edited plans (see `edits.py`).


@dataclass(frozen=True)
class Scores(CacheOp):
    """(queries, remembered keys): [heads, tokens, positions so far], −inf where masked. Its `shape` is empty."""


@dataclass(frozen=True)
class Softmax(Op):
    """Scores to an attention pattern, of the same form."""

    skips_rows = False


@dataclass(frozen=True)
class Mix(CacheOp):
    """(pattern, remembered values): the second half of `Attend`."""


@dataclass(frozen=True)
class HeadResults(Op):
    """Each head's share of the output projection, [heads, width], without the bias."""

    weight: str


@dataclass(frozen=True)
class SumHeads(Op):
    bias: str | None


@dataclass(frozen=True)
class Patch(Op):
    """The value as each sequence's own function for `target` returns it."""

    target: str

    skips_rows = False


@dataclass(frozen=True)
class Given(Op):
    """Rows that come with the step: a term of each sequence's `AffinePatch` for `target`."""

    target: str
    term: Literal["keep", "add"]

    skips_rows = False


@dataclass(frozen=True)
class Pick(Op):
    """Only the rows of tokens whose logits are wanted. Whatever reads it has those rows too."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Operations in running order. Plans compare by identity, so a back end can cache its work on one cheaply."""

    ops: tuple[Op, ...]
    weights: Mapping[str, tuple[int, ...]]  # the shape of every weight that an operation names
    taps: tuple[str, ...] = field(default=())  # values to return beside the logits

    @cached_property
    def named(self) -> Mapping[str, Op]:
        return {op.name: op for op in self.ops}


class Recorder:
    """Stands in for a back end while the forward function runs once. Values are their names."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}
        self._weights: dict[str, tuple[int, ...]] = {}

    def plan(self) -> Plan:
        return Plan(tuple(self._ops.values()), self._weights)

    def embed(self, name: str, table: str, rows: int, width: int, by: Literal["id", "position"]) -> str:
        return self._record(Embed(name, (), (width,), self._weight(table, rows, width), by))

    def norm(self, place: str, x: str, norm: Norm) -> str:
        """As in TransformerLens, `hook_normalized` is before the gain and the bias."""
        shape = self._shape(x)
        divisor = self._record(Spread(f"{place}.hook_scale", (x,), (*shape[:-1], 1), norm))
        x = self._record(Normalise(f"{place}.hook_normalized", (x, divisor), shape, norm))
        if not norm.gain:
            return x
        gain = self._weight(f"{place}.gain", shape[-1])
        bias = self._weight(f"{place}.bias", shape[-1]) if norm.bias else None
        return self._record(Affine(f"{place}.out", (x,), shape, gain, bias, norm.gain_offset))

    def linear(self, name: str, x: str, weight: str, shape: tuple[int, ...], bias: bool = False) -> str:
        self._weight(weight, prod(shape), prod(self._shape(x)))
        offsets = self._weight(f"{weight}.bias", prod(shape)) if bias else None
        return self._record(Linear(name, (x,), shape, weight, offsets))

    def rotate(self, name: str, x: str, rotary: Rotary) -> str:
        return self._record(Rotate(name, (x,), self._shape(x), rotary))

    def remember(self, name: str, x: str, layer: int, attention: Attention, part: Literal["keys", "values"]) -> str:
        return self._record(Remember(name, (x,), (0,), layer, attention, part))

    def attend(self, name: str, q: str, keys: str, values: str, layer: int, attention: Attention) -> str:
        return self._record(Attend(name, (q, keys, values), self._shape(q), layer, attention))

    def activate(self, name: str, x: str, function: Activation) -> str:
        return self._record(Activate(name, (x,), self._shape(x), function))

    def add(self, name: str, a: str, b: str) -> str:
        return self._record(Add(name, (a, b), self._shape(a)))

    def multiply(self, name: str, a: str, b: str) -> str:
        return self._record(Multiply(name, (a, b), self._shape(a)))

    def scale(self, name: str, x: str, factor: float) -> str:
        """Multiplying by one is only a naming."""
        return self.alias(name, x) if factor == 1 else self._record(Scale(name, (x,), self._shape(x), factor))

    def alias(self, name: str, x: str) -> str:
        return self._record(Alias(name, (x,), self._shape(x)))

    def _record(self, op: Op) -> str:
        assert op.name not in self._ops, f"two values are named {op.name}"
        self._ops[op.name] = op
        return op.name

    def _shape(self, x: str) -> tuple[int, ...]:
        return self._ops[x].shape

    def _weight(self, name: str, *shape: int) -> str:
        self._weights[name] = shape
        return name
