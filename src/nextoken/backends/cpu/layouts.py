"""Memory layouts of weights, activations and the KV cache. Packing code and kernels take their offsets from here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from math import gcd, prod
from operator import xor
from typing import Any

from nextoken.arrays import ceil_div, round_up
from nextoken.backends.cache import PAGE
from nextoken.graph.weights import Grid
from nextoken.quant.formats import Format
from nextoken.quant.hadamard import ROTATION

PANEL = 32  # weight rows that are interleaved, so that each lane of two vectors is one output's own running sum
LINE = 4 * PANEL  # bytes that hold 32 bits of each of a panel's rows
PARTITION = 4 * PAGE  # positions whose softmax is taken together. Partitions are merged in order, on any thread.


def row_stride(size: int) -> int:
    """Bytes from one row of a buffer to the next: whole vectors, and never so round that rows share cache sets."""
    size = round_up(size, 256)
    return size + 64 if size % 1024 == 0 else size


@dataclass(frozen=True)
class Dense:
    """Floating-point weights, as stored. A panel is [inputs][32 rows].

    bfloat16 rows `r` and `16 + r` share a 32-bit lane, so that a shift or a mask widens them.
    """

    dtype: str
    activations = None  # it reads float32

    @property
    def item(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def panel_bytes(self, width: int) -> int:
        return width * PANEL * self.item

    def __str__(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class Bf16Activations:
    """Activations rounded to bfloat16, then zeros."""

    def row_bytes(self, width: int) -> int:
        return 2 * round_up(width, ROTATION)


@dataclass(frozen=True)
class Paired:
    """bfloat16 weights for 16-bit dot products. A panel is [inputs / 2][32 rows][2 inputs]."""

    dtype, activations = "bfloat16", Bf16Activations()

    def panel_bytes(self, width: int) -> int:
        return ceil_div(width, 2) * LINE

    def __str__(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class Int8Activations:
    """Activations in 8 bits. Each group is its codes, a float32 scale, and a word that undoes the weights' zero."""

    group: int
    zero: int  # the word is int32 −zero · Σ codes; or, for weights with a minimum, float32 −scale · Σ codes
    rotated: bool  # first multiplied by the channel scales, then Hadamard-transformed

    @property
    def group_bytes(self) -> int:
        return self.group + 8

    def row_bytes(self, width: int) -> int:
        return round_up(width, ROTATION) // self.group * self.group_bytes


@dataclass(frozen=True)
class Quantized:
    """Integer weights. A panel is a run of blocks: float16 factors, int8 steps if any, then the codes.

    Codes go in quads, four inputs of one row to a lane. Each byte holds as many whole codes as fit. The other codes
    are cut into pieces, which fill the bits left over. Shifting a piece into place brings bits of whole codes with it,
    so pieces are stored XORed with those: then all cancel, and one mask serves every code.
    """

    grid: Grid
    rotated: bool = False  # see `quant/hadamard.py`

    @property
    def run(self) -> int:
        """Quads in the shortest stretch that fills whole lines."""
        return 8 // gcd(self.grid.bits, 8)

    def places(self, quad: int) -> list[tuple[int, int, int]]:
        """(line, shift, bits) for each piece of a quad's codes, lowest first, counting from the start of a run."""
        bits, (runs, quad) = self.grid.bits, divmod(quad, self.run)
        lines, (whole, spare) = self.run * bits // 8, divmod(8, bits)
        if quad < lines * whole:
            return [(runs * lines + quad // whole, quad % whole * bits, bits)]
        start = (quad - lines * whole) * bits
        cuts = [start, *range(round_up(start + 1, spare), start + bits, spare), start + bits]
        return [(runs * lines + at // spare, 8 - spare + at % spare, stop - at) for at, stop in pairwise(cuts)]

    def unpack(self, quad: int, line: Callable[[int], Any]) -> Any:
        """A quad's codes, one to a byte. `line` gives a line's 32-bit lanes, in NumPy or in a kernel."""
        places = self.places(quad)
        lows = accumulate((bits for *_, bits in places), initial=0)
        codes = reduce(xor, (line(at) >> shift - low for (at, shift, _), low in zip(places, lows, strict=False)))
        return codes if self.grid.bits == 8 else codes & ((1 << self.grid.bits) - 1) * 0x01010101

    @property
    def terms(self) -> int:
        return 2 if self.grid.minimum else 1

    @property
    def block(self) -> int:
        return self.grid.span or self.grid.group

    @property
    def header_bytes(self) -> int:
        steps = self.block // self.grid.group if self.grid.span else 0
        return self.terms * PANEL * (2 + steps)

    @property
    def group_bytes(self) -> int:
        return self.grid.group * self.grid.bits // 8 * PANEL

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block // self.grid.group * self.group_bytes

    def panel_bytes(self, width: int) -> int:
        return round_up(width, self.block) // self.block * self.block_bytes

    @property
    def activations(self) -> Int8Activations:
        return Int8Activations(self.grid.group, self.grid.zero, self.rotated)

    def __str__(self) -> str:
        return f"{self.grid.bits} bits in groups of {self.grid.group}"


Layout = Dense | Paired | Quantized
Activations = Bf16Activations | Int8Activations


def layout_of(form: Format, bfloat_dots: bool) -> Layout:
    """Without an instruction for `bfloat_dots`, rounding activations would cost both time and precision."""
    if isinstance(form.stored, Grid):
        return Quantized(form.stored, form.rotated)
    return Paired() if form.rounds_inputs and bfloat_dots else Dense(form.stored)


def input_bytes(form: Layout, width: int) -> int:
    """One token's activations, as a matmul with these weights reads them."""
    return form.activations.row_bytes(width) if form.activations else 4 * width


def weight_bytes(shape: tuple[int, ...], form: Layout | None) -> tuple[int, int]:
    """Bytes for a weight's numbers, and for its channel scales. Without a layout it is flat float32."""
    if form is None:
        return 4 * round_up(prod(shape), ROTATION), 0
    channel_scales = 4 * round_up(shape[1], ROTATION) if isinstance(form, Quantized) and form.rotated else 0
    return round_up(shape[0], PANEL) // PANEL * form.panel_bytes(shape[1]), channel_scales


@dataclass(frozen=True)
class HeadCache:
    """One key/value head's share of a page: a block of keys, then a block of values.

    A block is a matrix of 32-bit units, each one float32 or two int16 that are neighbours along the summed axis:
    keys are [head width][PAGE] and values are [PAGE][head width]. int16 blocks start with a scale for each position.
    """

    width: int
    integers: bool

    @property
    def per_unit(self) -> int:
        return 2 if self.integers else 1

    @property
    def padded(self) -> int:
        return round_up(self.width, 16)

    @property
    def scale_bytes(self) -> int:
        return 4 * PAGE if self.integers else 0

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes + 4 * PAGE * self.padded // self.per_unit

    @property
    def partial_bytes(self) -> int:
        """One head's softmax so far: its peak and its total in one vector's room, then its weighted values."""
        return 64 + 4 * self.padded


# Each step describes its tokens and its attention work in tables of 64-bit words.
# In a draft tree, bit i of `ancestors` is set if the token in slot `root` + i is one, or is the token itself.
TOKEN_FIELDS = ("id", "position", "slot", "root", "ancestors", "pages", "first_partial", "partials", "type")
SPAN_FIELDS = ("token", "tokens", "first_partition", "stop_partition", "partial", "length")  # of the sequence
SEQUENCE_FIELDS = ("token", "start", "stop", "certain", "state")  # draft tokens start at position `certain`
