"""The paged KV cache in main memory, and the RoPE tables. Memory is committed only as far as it is used."""

from itertools import groupby
from typing import Literal

import numpy as np

from nextoken.architecture import Rotary
from nextoken.arrays import Array, Floats, round_up
from nextoken.backends.base import Segment
from nextoken.backends.batch import Batch
from nextoken.backends.cache import GONE, PAGE, CacheLayout, Kind, kind_of, pages_for
from nextoken.backends.cpu.kernels.recurrent import state_bytes
from nextoken.backends.cpu.layouts import HeadCache
from nextoken.graph import ops, rope
from nextoken.graph.plan import Plan
from nextoken.system.allocation import Sparse


def cache_layout(plan: Plan, integers: bool, context: int, budget: int) -> CacheLayout:
    def size_of(op: ops.KvWrite | ops.Recurrence) -> int:
        if isinstance(op, ops.Recurrence):
            return state_bytes(op)
        return op.attention.kv_heads * HeadCache(op.attention.head_width, integers).block_bytes

    return CacheLayout.of(plan, context, size_of, budget)


class KvCache:
    """A page holds every layer's keys and values for `PAGE` positions: [layer][head][keys, values].

    Layers with a window have pages of their own, and recurrent layers share a state for each sequence.
    """

    def __init__(self, plan: Plan, integers: bool, layout: CacheLayout) -> None:
        self.integers, self.layout = integers, layout
        self.memories = [Sparse(*blocks) for blocks in layout.blocks]  # by kind
        rotaries = {op.rotary for op in plan.ops if isinstance(op, ops.Rotate)}
        self._angles = {rotary: Sparse(layout.context, 8 * len(rotary.frequencies)) for rotary in rotaries}
        self._angles_ready = 0
        self._heads: list[tuple[Kind, HeadCache, int, int]] = []  # runs of like heads in a page: offset and number
        writes = [op for op in plan.ops if isinstance(op, ops.KvWrite) and op.part == "keys"]
        for (kind, head), run in groupby(sorted(writes, key=kind_of), lambda op: (kind_of(op), self.head(op))):
            layers = list(run)
            self._heads.append((kind, head, self._offset(layers[0]), sum(op.attention.kv_heads for op in layers)))

    def head(self, op: ops.CacheOp) -> HeadCache:
        return HeadCache(op.attention.head_width, self.integers)

    def place(self, op: ops.CacheOp | ops.Recurrence) -> tuple[int, int]:
        """The address of an operation's part of the first block, and the bytes from one block to the next."""
        memory = self.memories[kind_of(op)]
        return memory.address + self._offset(op), memory.shape[1]

    def _offset(self, op: ops.CacheOp | ops.Recurrence) -> int:
        return self.layout.offsets[op.state if isinstance(op, ops.Recurrence) else (op.layer, "keys")]

    def angles(self, rotary: Rotary) -> int:
        return self._angles[rotary].address

    def commit(self, batch: Batch) -> None:
        """Commit memory for the batch's blocks, and compute the angles for its positions."""
        for memory, blocks in zip(self.memories, batch.blocks, strict=True):
            if blocks:
                memory.reach(max(blocks) + 1)
        if (positions := batch.max_length) > self._angles_ready:
            start, stop = self._angles_ready, min(round_up(positions, 4 * PAGE), self.layout.context)
            for rotary, memory in self._angles.items():
                memory.reach(stop)
                table = memory.rows.view(np.float32).reshape(stop, 2, -1)
                table[start:stop, 0], table[start:stop, 1] = rope.angles(rotary, np.arange(start, stop))
            self._angles_ready = stop

    def move(self, segment: Segment, source: int, target: int) -> None:
        for kind, head, offset, count in self._heads:
            memory, pages = (
                self.memories[kind].rows[:, offset : offset + 2 * count * head.block_bytes],
                segment.blocks[kind],
            )
            views = (_slot(memory[pages[slot // PAGE]], head, slot % PAGE) for slot in (source, target))
            for stored, replaced in zip(*views, strict=True):
                replaced[...] = stored

    def kv_read(self, op: ops.CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        head, heads, start = self.head(op), op.attention.kv_heads, self._offset(op)
        memory = self.memories[kind_of(op)].rows
        pages = np.array(segment.blocks[kind_of(op)][: pages_for(segment.stop)])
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


def _slot(heads: Array, head: HeadCache, slot: int) -> tuple[Array, Array, Array]:
    """Views of one position in some heads of a page: the keys with their scales, the values' scales, and the values."""
    blocks = heads.view(np.uint32).reshape(-1, 2, head.block_bytes // 4)
    scales, (unit, half) = head.scale_bytes // 4, divmod(slot, head.per_unit)
    values = blocks[:, 1, scales + unit * head.padded :][:, : head.padded]
    return (
        blocks[:, 0, slot::PAGE],
        blocks[:, 1, slot:scales:PAGE],
        values.view(np.uint16)[:, half::2] if scales else values,
    )
