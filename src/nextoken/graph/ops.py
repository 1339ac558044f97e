"""The operations that the forward function records.

Every operation makes one named value, with one row for each token; `shape` is the shape of a row.
`backends/reference.py` says what each one computes.
"""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import ClassVar, Literal

from nextoken.architecture import Activation, Attention, Experts, Norm, Rotary

# What an operation is for, where its type does not say. Code asks for this, and never parses a name.
Role = Literal[
    "query", "key", "value", "output",  # a mixer's projections
    "gate", "up", "down",  # an MLP's projections; a mixer's output gate is a "gate" too
    "head",  # the projection to the vocabulary
    "embedding", "position", "mixer_update", "mlp_update", "layer_embedding",  # what is added to the residual stream
]  # fmt: skip
Lookup = Literal["id", "position", "type"]


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    _: KW_ONLY
    role: Role | None = None
    block: int | None = None  # None before the first block and after the last

    skips_rows: ClassVar[bool] = True  # it can run on any subset of a step's tokens, knowing nothing of where they are

    @property
    def width(self) -> int:
        return prod(self.shape)

    @property
    def is_grid(self) -> bool:
        """Whether the value is [heads, tokens, positions so far], as attention scores are. Its `shape` is empty."""
        return not self.shape

    def sibling(self, name: str) -> str:
        """The full name for another value of the same module, such as blocks.3.attn."""
        return f"{self.name.rpartition('.')[0]}.{name}"


@dataclass(frozen=True)
class Embed(Op):
    """One row of a table for each token, chosen by its id, its position or its token type."""

    table: str
    by: Lookup

    skips_rows = False


@dataclass(frozen=True)
class NormScale(Op):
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
    keep_precision: bool = False  # the weight is small and sensitive, so it is never quantized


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
    """A second name for a value, whose rows it may give another shape."""


@dataclass(frozen=True)
class Slice(Op):
    """One entry of a row's first axis."""

    index: int


@dataclass(frozen=True)
class CacheOp(Op):
    """An operation that touches a layer's cache, and so sees other positions than its own."""

    layer: int
    attention: Attention

    skips_rows = False


@dataclass(frozen=True)
class KvWrite(CacheOp):
    """Write keys or values into the cache. The result has no width; readers take it as an input to come after it."""

    part: Literal["keys", "values"]


@dataclass(frozen=True)
class Attend(CacheOp):
    """(queries, cached keys, cached values): each head's weighted values."""


@dataclass(frozen=True)
class Recurrence(Op):
    """An operation that carries something of a fixed size from each token to the next."""

    state: str  # names what it carries
    state_shape: tuple[int, ...]

    skips_rows = False


@dataclass(frozen=True)
class Convolve(Recurrence):
    """Each channel's weighted sum over the last few positions. The weight is [channels, positions], oldest first."""

    weight: str
    bias: str | None


@dataclass(frozen=True)
class DeltaRule(Recurrence):
    """(q, k, v, beta, decay): S ← decay · S, then S ← S + beta · k ⊗ (v − k · S); the result is q · S."""

    interleaved: bool = False  # as in `GatedDelta`


@dataclass(frozen=True)
class Decay(Op):
    """exp(−exp(log_rate) · softplus(x + offset)): between 0 and 1."""

    offset: str
    log_rate: str


@dataclass(frozen=True)
class Route(Op):
    """A router's scores to a weight for each expert: their softmax, with all but the largest few set to 0."""

    experts: Experts


@dataclass(frozen=True)
class TopK(Op):
    """The places, or the values, of the entries of largest magnitude, largest first. A tie goes to the earlier."""

    part: Literal["places", "values"]


@dataclass(frozen=True)
class ExpertLinear(Op):
    """(x, chosen experts): x · weightᵀ for each, [chosen, outputs]. They share x, or it has a row for each."""

    weights: tuple[str, ...]  # one for each expert


@dataclass(frozen=True)
class Blend(Op):
    """(rows, a weight for each): their weighted sum."""


# The operations below appear only in edited plans (see `edits.py`).


@dataclass(frozen=True)
class Scores(CacheOp):
    """(queries, cached keys): a grid of scaled dot products, −inf where masked."""


@dataclass(frozen=True)
class Softmax(Op):
    """Scores to an attention pattern, of the same form."""

    skips_rows = False


@dataclass(frozen=True)
class Mix(CacheOp):
    """(pattern, cached values): the second half of `Attend`."""


@dataclass(frozen=True)
class HeadResults(Op):
    """Each head's share of the output projection, [heads, width], without the bias."""

    weight: str


@dataclass(frozen=True)
class Repeat(Op):
    """A copy of x for each head, [heads, width]. If x has heads already, the first so many of them."""


@dataclass(frozen=True)
class HeadLinear(Op):
    """A `Linear` in which each head has its own input."""

    weight: str
    bias: str | None


@dataclass(frozen=True)
class SumHeads(Op):
    bias: str | None


@dataclass(frozen=True)
class Patch(Op):
    """The value as each sequence's own function for `target` returns it."""

    target: str
    mask: Attention | None = None  # for attention scores: a built-in patch leaves this causal mask in place

    skips_rows = False


@dataclass(frozen=True)
class Given(Op):
    """Rows that come with the step: a term of each sequence's `AffinePatch` for `target`."""

    target: str
    term: Literal["keep", "add"]

    skips_rows = False


@dataclass(frozen=True)
class Mask(Op):
    """(x, keep): x where keep is not 0, and 0 elsewhere, even if x is NaN or infinite there."""


@dataclass(frozen=True)
class Tail(Op):
    """A copy of only the rows from position `start` on. `Scores`, `Softmax` and `HeadResults` can read one."""

    start: int

    skips_rows = False


@dataclass(frozen=True)
class Pick(Op):
    """Only the rows of tokens whose output is wanted. Whatever reads it has those rows too."""
