"""GGUF's block formats, unpacked to `Codes`. Every weight keeps exactly its stored value."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from nextoken.arrays import Array
from nextoken.checkpoint.stored import FLOATS, Encoding
from nextoken.graph.weights import Codes, Grid

_EVERY_BYTE = 0x0101010101010101

Field = Callable[[str], Array]  # a field's name → its bytes in every block, uint8 [blocks, size]


def _q8(field: Field) -> Array:
    return field("codes") ^ np.uint8(0x80)


def _q4(field: Field) -> Array:
    return _unpack(field("low"), bits=4, run=16)


def _q5(field: Field) -> Array:
    return _join(_q4(field), np.unpackbits(field("high").reshape(-1), bitorder="little"))


def _q4_k(field: Field) -> Array:
    return _unpack(field("low"), bits=4, run=32)


def _q5_k(field: Field) -> Array:
    return _join(_q4_k(field), _unpack(field("high"), bits=1, run=32))


def _q6_k(field: Field) -> Array:
    return _join(_unpack(field("low"), bits=4, run=64), _unpack(field("high"), bits=2, run=32))


def _q2_k(field: Field) -> Array:
    return _unpack(field("low"), bits=2, run=32)


def _q3_k(field: Field) -> Array:
    """−4 to 3, in four bits: three have no place in groups of 16."""
    return np.asarray((_q2_k(field) | _unpack(field("high"), bits=1, run=32) << 2) + 4)


def _iq4(field: Field) -> Array:
    return np.asarray((np.array(gguf.quants.IQ4_NL.kvalues) + 128).astype(np.uint8).take(_q4(field)))


def _factors(field: Field) -> Array:
    return field("factors")


def _iq1_m_factors(field: Field) -> Array:
    """The float16 is spread over the top four bits of four words."""
    nibbles = field("steps").view(np.uint16) >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
    return np.asarray(nibbles.sum(1, dtype=np.uint16))


def _six_bit_steps(field: Field) -> Array:
    """Twelve bytes → [8, (scale, minimum)]. The last four groups' top bits ride on the first four's bytes."""
    scales, minimums, shared = field("steps").view(np.uint32).T  # four groups to a word
    six, four, top = (np.uint32(0x01010101 * mask) for mask in (0x3F, 0x0F, 0x30))
    steps = np.empty((len(shared), 8, 2), np.uint8)
    for term, (own, low) in enumerate([(scales, shared), (minimums, shared >> 4)]):
        steps[..., term] = np.stack([own & six, low & four | own >> 2 & top], axis=1).view(np.uint8)
    return steps


def _byte_steps(field: Field) -> Array:
    return field("steps")


def _nibble_steps(field: Field) -> Array:
    return _split(field("steps"), 4, 2)


def _q3_k_steps(field: Field) -> Array:
    low, high = (part.swapaxes(1, 2).reshape(-1, 16) for part in (_nibble_steps(field), _split(field("tops"), 2, 4)))
    return np.asarray((low | high << 4) - 32)


def _iq4_steps(field: Field) -> Array:
    low, high = _nibble_steps(field).reshape(-1, 8), _split(field("tops"), 2, 4).reshape(-1, 8)
    return np.asarray((low | high << 4) - 32)


def _odd_nibble_steps(field: Field) -> Array:
    return np.asarray(2 * _nibble_steps(field) + 1)


def _odd_top_steps(stride: int) -> Callable[[Field], Array]:
    """In the top four bits of every `stride` bytes."""
    return lambda field: 2 * (field("steps")[:, stride - 1 :: stride] >> 4) + 1


def _iq1_s_steps(field: Field) -> Array:
    return 2 * (field("steps").view(np.uint16) >> 12 & 7) + 1


def _iq1_m_steps(field: Field) -> Array:
    return np.asarray(2 * _split(field("steps").view(np.uint16), 3, 4) + 1)


def _ternary_steps(field: Field) -> Array:
    """Two bits hold −1 to 2 if the sign is turned."""
    return np.full((len(field("factors")), 4), -1)


class _Format(NamedTuple):
    grid: Grid
    sizes: dict[str, int]  # of a block's fields, in order and in bytes
    codes: Callable[[Field], Array] | None  # None where they come from a codebook, which the gguf package holds
    steps: Callable[[Field], Array] | None = None
    factors: Callable[[Field], Array] = _factors


def _spanned(bits: int, group: int, minimum: bool = False, unit: float = 1.0) -> Grid:
    return Grid(bits, group, minimum, 256, unit)


# The IQ types' weights are a scale times one of a few whole numbers. Each gets the fewest bits that hold its largest.
_FORMATS = {
    "Q8_0": _Format(Grid(8, 32), {"factors": 2, "codes": 32}, _q8),
    "Q4_0": _Format(Grid(4, 32), {"factors": 2, "low": 16}, _q4),
    "Q4_1": _Format(Grid(4, 32, minimum=True), {"factors": 4, "low": 16}, _q4),
    "Q5_0": _Format(Grid(5, 32), {"factors": 2, "high": 4, "low": 16}, _q5),
    "Q5_1": _Format(Grid(5, 32, minimum=True), {"factors": 4, "high": 4, "low": 16}, _q5),
    "Q2_K": _Format(_spanned(2, 16, True), {"steps": 16, "low": 64, "factors": 4}, _q2_k, _nibble_steps),
    "Q3_K": _Format(_spanned(4, 16), {"high": 32, "low": 64, "steps": 8, "tops": 4, "factors": 2}, _q3_k, _q3_k_steps),
    "Q4_K": _Format(_spanned(4, 32, True), {"factors": 4, "steps": 12, "low": 128}, _q4_k, _six_bit_steps),
    "Q5_K": _Format(_spanned(5, 32, True), {"factors": 4, "steps": 12, "high": 32, "low": 128}, _q5_k, _six_bit_steps),
    "Q6_K": _Format(_spanned(6, 16), {"low": 128, "high": 64, "steps": 16, "factors": 2}, _q6_k, _byte_steps),
    "IQ4_NL": _Format(Grid(8, 32), {"factors": 2, "low": 16}, _iq4),
    "IQ4_XS": _Format(_spanned(8, 32), {"factors": 2, "tops": 2, "steps": 4, "low": 128}, _iq4, _iq4_steps),
    "IQ3_S": _Format(_spanned(5, 32), {"factors": 2, "codes": 104, "steps": 4}, None, _odd_nibble_steps),
    "IQ3_XXS": _Format(_spanned(6, 32, unit=1 / 2), {"factors": 2, "codes": 64, "steps": 32}, None, _odd_top_steps(4)),
    "IQ2_S": _Format(_spanned(8, 16, unit=1 / 8), {"factors": 2, "codes": 72, "steps": 8}, None, _odd_nibble_steps),
    "IQ2_XS": _Format(_spanned(8, 16, unit=1 / 8), {"factors": 2, "codes": 64, "steps": 8}, None, _odd_nibble_steps),
    "IQ2_XXS": _Format(_spanned(8, 32, unit=1 / 8), {"factors": 2, "steps": 64}, None, _odd_top_steps(8)),
    "IQ1_S": _Format(_spanned(5, 32, unit=1 / 8), {"factors": 2, "codes": 32, "steps": 16}, None, _iq1_s_steps),
    "IQ1_M": _Format(_spanned(6, 16, unit=1 / 8), {"codes": 48, "steps": 8}, None, _iq1_m_steps, _iq1_m_factors),
    "TQ1_0": _Format(_spanned(2, 64), {"codes": 52, "factors": 2}, None, _ternary_steps),
    "TQ2_0": _Format(_spanned(2, 64), {"codes": 64, "factors": 2}, None, _ternary_steps),
}


@cache
def encoding(kind: GGMLQuantizationType) -> Encoding | str:
    """Types with no grid are widened to float32 if the gguf package can decode them. Others give only their name."""
    if kind.name in FLOATS:
        return FLOATS[kind.name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if kind.name in _FORMATS:
        return Encoding(kind.name, _FORMATS[kind.name].grid, weights, size, lambda raw: _decode(kind, raw))
    try:
        gguf.dequantize(np.zeros(size, np.uint8), kind)
    except NotImplementedError:
        return kind.name
    return Encoding(kind.name, "float32", weights, size, lambda raw: gguf.dequantize(raw, kind))


def _decode(kind: GGMLQuantizationType, raw: Array) -> Codes:
    form = _FORMATS[kind.name]
    blocks, grid = raw.view([(name, f"V{size}") for name, size in form.sizes.items()]), form.grid
    rows, width, terms = len(blocks), blocks.shape[1] * (grid.span or grid.group), 2 if grid.minimum else 1

    def field(name: str) -> Array:
        return np.ascontiguousarray(blocks[name]).view(np.uint8).reshape(-1, form.sizes[name])

    factors = form.factors(field).view(np.float16).reshape(*blocks.shape, terms)
    steps = form.steps(field).astype(np.int8).reshape(rows, width // grid.group, terms) if form.steps else None
    if grid.minimum and not grid.span:  # these types add their offset, and a grid subtracts it
        factors[..., 1] = -factors[..., 1]
    codes = form.codes(field).reshape(rows, width) if form.codes else np.empty((rows, width), np.uint8)
    decoded = Codes(grid, codes, factors, steps)
    if rows and not form.codes:
        with np.errstate(all="ignore"):  # a scale of 0 gives any code, and one that is not finite is reported later
            levels = gguf.dequantize(raw, kind).reshape(rows, -1, grid.group) / decoded.terms()
            codes[...] = np.nan_to_num(np.rint(levels, out=levels), copy=False).reshape(rows, width) + grid.zero
    return decoded


def _split(packed: Array, bits: int, count: int) -> Array:
    """A further axis, of the first `count` numbers that each item holds, lowest first."""
    return np.asarray(packed[..., None] >> np.arange(0, bits * count, bits, dtype=np.uint8) & (1 << bits) - 1)


def _unpack(packed: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds a run of values in its lowest `bits`, the next run in the bits above, and so on."""
    words, item = packed.reshape(-1).view(np.uint64), f"V{run}"
    mask = np.uint64(_EVERY_BYTE * ((1 << bits) - 1))
    values = np.empty((packed.size // run, 8 // bits), item)
    for part in range(8 // bits):
        values[:, part] = (words >> np.uint64(part * bits) & mask).view(item)
    return values.reshape(-1).view(np.uint8)


def _join(low: Array, high: Array) -> Array:
    """Four low bits and the bits above them."""
    return (low.view(np.uint64) | high.view(np.uint64) << np.uint64(4)).view(np.uint8)
