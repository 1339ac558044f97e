"""A GGUF file's header: its metadata, and where each tensor lies.

The gguf package's reader makes arrays for every string, which takes seconds on a large vocabulary, and it trusts
the file's lengths. This one reads the same layout with every length checked.
"""

import struct
from math import prod
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from nextoken.checkpoint.files import File
from nextoken.checkpoint.gguf.blocks import encoding
from nextoken.checkpoint.stored import Entry
from nextoken.errors import CheckpointError

LARGEST_HEADER = 256 << 20
MOST_ITEMS = 1 << 22  # in all of a header's arrays together
MOST_ENTRIES = 1 << 16
LONGEST_NAME = 256  # llama.cpp allows 64

_NUMBERS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


def read_header(file: File) -> tuple[dict[str, Any], list[Entry]]:
    if file.head(4) != b"GGUF":
        raise CheckpointError(
            f"{file.path} is not a GGUF file: it does not start with GGUF. For a safetensors model, give its folder."
        )
    cursor = _Cursor(file, at=4)
    if (version := cursor.number("<I")) not in (2, 3):
        kind = "big-endian" if version and version & 0xFFFF == 0 else f"version {version}"
        raise CheckpointError(f"{file.path} is {kind} GGUF; nextoken reads little-endian versions 2 and 3.")
    tensors, keys = cursor.count("tensors", MOST_ENTRIES), cursor.count("metadata keys", MOST_ENTRIES)
    metadata = {cursor.string(): cursor.value(cursor.number("<I")) for _ in range(keys)}
    if len(metadata) < keys:
        raise file.damaged("a metadata key appears twice")
    listed = [cursor.tensor() for _ in range(tensors)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise file.damaged(f"general.alignment is {alignment!r:.40}, not a power of two")
    start = cursor.at + -cursor.at % alignment
    entries = [_entry(file, name, shape, kind, start + offset) for name, shape, kind, offset in listed]
    _check_places(file, entries, start, alignment)
    return metadata, entries


def _entry(file: File, name: str, shape: tuple[int, ...], number: int, offset: int) -> Entry:
    if number not in GGML_QUANT_SIZES:
        raise CheckpointError(
            f"{file.path}: tensor {name!r:.80} has the unknown type {number}. The file is damaged, or newer than the "
            "gguf package: try `pip install -U gguf`, or a common type such as Q8_0."
        )
    kind = GGMLQuantizationType(number)
    weights, size = GGML_QUANT_SIZES[kind]
    if 0 in shape:
        raise file.damaged(f"tensor {name!r:.80} has an axis of length 0")
    if shape[-1] % weights:
        raise file.damaged(f"tensor {name!r:.80} has rows of {shape[-1]}, but {kind.name} has blocks of {weights}")
    return Entry(file, name, offset, prod(shape) // weights * size, shape, encoding(kind))


def _check_places(file: File, entries: list[Entry], start: int, alignment: int) -> None:
    """Tensors follow one another with only padding between, so a wrong type, shape or offset shows as a gap."""
    end = start
    for entry in entries:
        if entry.offset != end + -end % alignment:
            raise file.damaged(f"tensor {entry.name!r:.80} does not start where the one before it ends")
        end = entry.offset + entry.size
    if entries and end > file.size:
        raise file.cut_off(end)


class _Cursor:
    """Reads values in order, taking in more of the file as it goes."""

    def __init__(self, file: File, at: int) -> None:
        self.at = at
        self._file = file
        self._data = b""
        self._items = 0

    def number(self, form: str) -> Any:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def count(self, what: str, most: int, form: str = "<Q") -> int:
        return self._limited(self.number(form), what, most)

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.number(self._form(kind))
        kind, count = self.number("<I"), self.number("<Q")
        self._items = self._limited(self._items + count, "items in its arrays", MOST_ITEMS)
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        dtype = np.dtype(self._form(kind))
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Name, shape, type and offset. The file lists the axes innermost first."""
        name = self.string()
        self._limited(len(name), "characters in a tensor's name", LONGEST_NAME)
        axes = [self.number("<Q") for _ in range(self.count("axes in a tensor", 4, "<I"))]
        return name, tuple(reversed(axes)) or (1,), self.number("<I"), self.number("<Q")

    def _strings(self, count: int) -> list[str]:
        """A vocabulary is hundreds of thousands of these, so the loop makes no calls that it can avoid."""
        strings, data, at = [], self._data, self.at
        length, held = struct.Struct("<Q").unpack_from, len(data)
        try:
            for _ in range(count):
                start = at + 8
                if start > held:
                    held = len(data := self._reach(start))
                at = start + length(data, at)[0]
                if at > held:
                    held = len(data := self._reach(at))
                strings.append(data[start:at].decode())
        except UnicodeDecodeError:
            raise self._file.damaged(f"the text before byte {at:,} of its header is not UTF-8") from None
        self.at = at
        return strings

    def _limited(self, count: int, what: str, most: int) -> int:
        if count > most:
            raise self._file.damaged(f"its header claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _form(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._file.damaged(f"the value before byte {self.at:,} of its header has the unknown type {kind}")
        return _NUMBERS[kind]

    def _take(self, size: int) -> bytes:
        self.at += size
        return self._reach(self.at)[self.at - size : self.at]

    def _reach(self, end: int) -> bytes:
        if end > LARGEST_HEADER:
            raise self._file.damaged(f"a length in its header reaches byte {end:,}; the limit is {LARGEST_HEADER:,}")
        if end > self._file.size:
            raise self._file.cut_off(end)
        if end > len(self._data):
            self._data = self._file.head(min(max(2 * end, 2 << 20), LARGEST_HEADER))
        return self._data
