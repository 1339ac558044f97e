"""The memory of the paged cache, and the tables of rotary angles. Both are backed only as far as they are used."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from nextoken import plan as p
from nextoken.arrays import Floats
from nextoken.backends.base import GONE, PAGE, Segment, pages_for
from nextoken.backends.budget import divide, widest_window
from nextoken.backends.cpu.allocation import Sparse
from nextoken.backends.cpu.kernels.recurrent import state_bytes
from nextoken.backends.cpu.layouts import HeadCache, round_up
from nextoken.rotary import Rotary


class KvCache:
    """A page holds every layer's keys and values for `PAGE` positions: [layer][head][keys, values].

    Layers with a window have pages of their own, and recurrent layers share a state for each sequence.
    """

    def __init__(self, plan: p.Plan, integers: bool, context: int, size: int) -> None:
        self.integers, self.context = integers, context
        self._layers: dict[int, int] = {}
        self._recurrences: dict[str, int] = {}
        sizes = [0, 0, 0]  # of a page, a window page and a state
        for op in plan.ops:
            if isinstance(op, p.Attend):
                kind = int(bool(op.attention.window))
                self._layers[op.layer] = sizes[kind]
                sizes[kind] += 2 * op.attention.kv_heads * self.head(op).block_bytes
            elif isinstance(op, p.Recurrence):
                self._recurrences[op.state] = sizes[2]
                sizes[2] += state_bytes(op)
        self.window = widest_window(plan)
        pages, self.windows, self.states = rooms = divide(size, sizes, self.window)
        self.pages, self.page_bytes = pages.count, pages.size
        self.page_memory, self.window_memory, self.state_memory = (Sparse(room.count, room.size) for room in rooms)

        rotaries = {op.rotary for op in plan.ops if isinstance(op, p.Rotate)}
        self._angles = {rotary: Sparse(context, 8 * len(rotary.frequencies)) for rotary in rotaries}
        self._turned = 0

    def head(self, op: p.CacheOp) -> HeadCache:
        return HeadCache(op.attention.head_width, self.integers)

    def memory_of(self, op: p.CacheOp) -> Sparse:
        return self.window_memory if op.attention.window else self.page_memory

    def layer_address(self, op: p.CacheOp) -> int:
        return self.memory_of(op).address + self._layers[op.layer]

    def state_address(self, op: p.Recurrence) -> int:
        return self.state_memory.address + self._recurrences[op.state]

    def angles(self, rotary: Rotary) -> int:
        return self._angles[rotary].address

    def reach(self, positions: int, pages: Sequence[int], window_pages: Sequence[int], states: Sequence[int]) -> None:
        """Have the angles ready for so many positions, and memory behind these pages and states."""
        self.page_memory.reach(max(pages) + 1 if pages else 0)
        self.window_memory.reach(max(window_pages) + 1 if window_pages else 0)
        self.state_memory.reach(max(states) + 1 if states else 0)
        if positions > self._turned:
            start, stop = self._turned, min(round_up(positions, 4 * PAGE), self.context)
            for rotary, memory in self._angles.items():
                memory.reach(stop)
                table = memory.rows.view(np.float32).reshape(stop, 2, -1)
                table[start:stop, 0], table[start:stop, 1] = rotary.angles(np.arange(start, stop))
            self._turned = stop

    def recall(self, op: p.CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        head, heads, start = self.head(op), op.attention.kv_heads, self._layers[op.layer]
        memory, pages = self.memory_of(op).rows, np.array(segment.pages_of(op)[: pages_for(segment.stop)])
        layer = memory[:, start : start + 2 * heads * head.block_bytes].reshape(len(memory), heads, 2, -1)
        blocks = layer[pages, :, int(part == "values")]
        blocks[pages == GONE] = 0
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
