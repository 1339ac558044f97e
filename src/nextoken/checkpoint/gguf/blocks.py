"""GGUF's block formats, unpacked to `Codes`. Only bits move, so every weight keeps exactly its stored value."""

from collections.abc import Callable
from functools import cache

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


# Each type's grid, the byte sizes of a block's fields in order, and its codes.
_FORMATS: dict[str, tuple[Grid, dict[str, int], Callable[[Field], Array]]] = {
    "Q8_0": (Grid(8, 32), {"factors": 2, "codes": 32}, _q8),
    "Q4_0": (Grid(4, 32), {"factors": 2, "low": 16}, _q4),
    "Q4_1": (Grid(4, 32, minimum=True), {"factors": 4, "low": 16}, _q4),
    "Q5_0": (Grid(5, 32), {"factors": 2, "high": 4, "low": 16}, _q5),
    "Q5_1": (Grid(5, 32, minimum=True), {"factors": 4, "high": 4, "low": 16}, _q5),
    "Q4_K": (Grid(4, 32, minimum=True, span=256), {"factors": 4, "steps": 12, "low": 128}, _q4_k),
    "Q5_K": (Grid(5, 32, minimum=True, span=256), {"factors": 4, "steps": 12, "high": 32, "low": 128}, _q5_k),
    "Q6_K": (Grid(6, 16, span=256), {"low": 128, "high": 64, "steps": 16, "factors": 2}, _q6_k),
}


@cache
def encoding(kind: GGMLQuantizationType) -> Encoding | str:
    """Types with no grid are widened to float32 if the gguf package can decode them. Others give only their name."""
    if kind.name in FLOATS:
        return FLOATS[kind.name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if kind.name in _FORMATS:
        return Encoding(kind.name, _FORMATS[kind.name][0], weights, size, lambda raw: _decode(kind.name, raw, weights))
    try:
        gguf.dequantize(np.zeros(size, np.uint8), kind)
    except NotImplementedError:
        return kind.name
    return Encoding(kind.name, "float32", weights, size, lambda raw: gguf.dequantize(raw, kind))


def _decode(kind: str, raw: Array, weights: int) -> Codes:
    grid, sizes, unpack = _FORMATS[kind]
    blocks = raw.view([(name, f"V{size}") for name, size in sizes.items()])
    rows, width, terms = len(blocks), blocks.shape[1] * weights, 2 if grid.minimum else 1

    def field(name: str) -> Array:
        return np.ascontiguousarray(blocks[name]).view(np.uint8).reshape(-1, sizes[name])

    codes = unpack(field).reshape(rows, width)
    factors = field("factors").view(np.float16).reshape(*blocks.shape, terms)
    if grid.span is None:
        if grid.minimum:  # these types add their offset, and a grid subtracts it
            factors[..., 1] = -factors[..., 1]
        return Codes(grid, codes, factors)
    steps = _six_bit_steps(field("steps")) if grid.minimum else field("steps")
    return Codes(grid, codes, factors, steps.view(np.int8).reshape(rows, width // grid.group, terms))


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


def _six_bit_steps(packed: Array) -> Array:
    """Twelve bytes → [8, (scale, minimum)]. The last four groups' top bits ride on the first four's bytes."""
    scales, minimums, shared = packed.view(np.uint32).T  # four groups to a word
    six, four, top = (np.uint32(0x01010101 * mask) for mask in (0x3F, 0x0F, 0x30))
    steps = np.empty((len(packed), 8, 2), np.uint8)
    for term, (own, low) in enumerate([(scales, shared), (minimums, shared >> 4)]):
        steps[..., term] = np.stack([own & six, low & four | own >> 2 & top], axis=1).view(np.uint8)
    return steps
