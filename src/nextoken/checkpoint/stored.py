"""A tensor as it lies in a file, and the views that give a back end its rows in the plan's order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from nextoken.arrays import Array
from nextoken.checkpoint.files import File
from nextoken.graph.weights import Codes, Grid, Tensor

_EXPONENT = 0x7C00  # of a float16: all ones in infinities and NaNs
_BAND = 64  # stored rows that are transposed together, so that they stay in the processor's cache
_PIECE = 1 << 19  # bytes, few enough to stay there too


@dataclass(frozen=True)
class Encoding:
    """How bytes stand for weights: every `weights` of them take `size` bytes."""

    name: str
    stored: str | Grid
    weights: int
    size: int
    decode: Callable[[Array], Array | Codes]  # from uint8 [rows, bytes]


def _bfloat16(raw: Array) -> Array:
    import ml_dtypes

    rows: Array = raw.view(ml_dtypes.bfloat16)
    return rows


FLOATS = {
    "F64": Encoding("F64", "float32", 1, 8, lambda raw: raw.view(np.float64).astype(np.float32)),
    "F32": Encoding("F32", "float32", 1, 4, lambda raw: raw.view(np.float32)),
    "F16": Encoding("F16", "float16", 1, 2, lambda raw: raw.view(np.float16)),
    "BF16": Encoding("BF16", "bfloat16", 1, 2, _bfloat16),
}


@dataclass(frozen=True)
class Entry:
    file: File
    name: str
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...]
    encoding: Encoding | str  # only the name of a type that cannot be read

    def pieces(self) -> Iterator[Array]:
        """Its bytes, a little at a time."""
        for at in range(0, self.size, _PIECE):
            yield self.file.read(self.offset + at, min(_PIECE, self.size - at))

    def equals(self, other: "Entry") -> bool:
        alike = (self.shape, self.encoding) == (other.shape, other.encoding)
        return self is other or (alike and all(map(np.array_equal, self.pieces(), other.pieces())))


def rows(entry: Entry, encoding: Encoding, order: range | Array) -> Tensor:
    """The stored rows that `order` lists."""
    row_shape = entry.shape[1:]
    size = prod(row_shape) // encoding.weights * encoding.size

    def read(start: int, stop: int) -> Array | Codes:
        wanted = order[start:stop]
        if isinstance(wanted, range) or not len(wanted):
            first = wanted[0] if len(wanted) else 0
            raw = entry.file.read_runs(entry.offset + first * size, size, len(wanted), size)
        else:
            first, last = int(wanted.min()), int(wanted.max())
            raw = entry.file.read_runs(entry.offset + first * size, size, last + 1 - first, size)[wanted - first]
        decoded = encoding.decode(raw)
        if not isinstance(decoded, Codes):
            return decoded.reshape(len(wanted), *row_shape)
        if (decoded.factors.view(np.uint16) & _EXPONENT).max(initial=0) == _EXPONENT:
            raise entry.file.damaged(f"tensor {entry.name} has a scale that is not a finite number")
        return decoded

    return Tensor((len(order), *row_shape), encoding.stored, read)


def columns(entry: Entry, encoding: Encoding, order: range) -> Tensor:
    """The stored columns that `order` lists, as rows. Only their own bytes are read."""
    height, stride = entry.shape[0], entry.shape[1] * encoding.size

    def read(start: int, stop: int) -> Array:
        wanted = order[start:stop]
        offset = entry.offset + wanted.start * encoding.size
        stored = encoding.decode(entry.file.read_runs(offset, len(wanted) * encoding.size, height, stride))
        assert not isinstance(stored, Codes), "quantized matrices are never stored transposed"
        turned = np.empty(stored.shape[::-1], stored.dtype)
        for band in range(0, height, _BAND):
            turned[:, band : band + _BAND] = stored[band : band + _BAND].T
        return turned

    return Tensor((len(order), height), encoding.stored, read)
