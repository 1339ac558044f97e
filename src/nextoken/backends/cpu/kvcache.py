"""The memory of the paged cache, and the tables of rotary angles. Both are backed only as far as they are used."""

from typing import Literal

import numpy as np

from nextoken import plan as p
from nextoken.arrays import Array, Floats
from nextoken.backends.base import PAGE, Segment
from nextoken.backends.cpu.layouts import HeadCache, round_up
from nextoken.backends.cpu.allocation import reserve
from nextoken.rotary import Rotary


class KvCache:
    """A page holds every layer's keys and values for `PAGE` positions: [layer][head][keys, values]."""

    def __init__(self, plan: p.Plan, integers: bool, context: int, size: int) -> None:
        self.integers, self.context = integers, context
        self._layers: dict[int, int] = {}
        self.page_bytes = 0
        for op in plan.ops:
            if isinstance(op, p.Attend):
                self._layers[op.layer] = self.page_bytes
                self.page_bytes += 2 * op.attention.kv_heads * self.head(op).block_bytes
        self.pages = size // self.page_bytes
        self._memory = reserve(self.pages * self.page_bytes).reshape(self.pages, self.page_bytes)

        rotaries = {op.rotary for op in plan.ops if isinstance(op, p.Rotate)}
        self._angles: dict[Rotary, Array] = {
            rotary: reserve(context * 8 * len(rotary.frequencies)).view(np.float32).reshape(context, 2, -1)
            for rotary in rotaries
        }
        self._turned = 0

    def head(self, op: p.CacheOp) -> HeadCache:
        return HeadCache(op.attention.head_width, self.integers)

    def layer_address(self, op: p.CacheOp) -> int:
        return self._memory.ctypes.data + self._layers[op.layer]

    def angles(self, rotary: Rotary) -> int:
        return self._angles[rotary].ctypes.data

    def reach(self, positions: int) -> None:
        """Have the angles ready for so many positions."""
        if positions > self._turned:
            start, stop = self._turned, min(round_up(positions, 4 * PAGE), self.context)
            for rotary, table in self._angles.items():
                table[start:stop, 0], table[start:stop, 1] = rotary.angles(np.arange(start, stop))
            self._turned = stop

    def copy_page(self, source: int, target: int) -> None:
        self._memory[target] = self._memory[source]

    def recall(self, op: p.CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        head, heads, start = self.head(op), op.attention.kv_heads, self._layers[op.layer]
        layer = self._memory[:, start : start + 2 * heads * head.block_bytes].reshape(self.pages, heads, 2, -1)
        blocks = layer[list(segment.pages[: round_up(segment.stop, PAGE) // PAGE]), :, int(part == "values")]
        units = blocks[..., head.scale_bytes :].view(np.int16 if head.integers else np.float32)
        if part == "keys":  # to [page, position, head, …width]
            rows = units.reshape(len(blocks), heads, -1, PAGE, head.per_unit).transpose(0, 3, 1, 2, 4)
        else:
            rows = units.reshape(len(blocks), heads, -1, head.padded, head.per_unit).transpose(0, 2, 4, 1, 3)
        values: Floats = rows.reshape(-1, heads, head.padded)[: segment.stop, :, : head.width].astype(np.float32)
        if head.integers:
            scales = blocks[..., : head.scale_bytes].view(np.float32).transpose(0, 2, 1).reshape(-1, heads, 1)
            values *= scales[: segment.stop]
        return values
