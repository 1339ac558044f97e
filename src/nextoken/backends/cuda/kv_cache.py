"""The paged KV cache on the device, and the RoPE tables."""

from typing import Literal

import numpy as np
import torch

from nextoken.arrays import Floats
from nextoken.backends.base import Segment
from nextoken.backends.cache import GONE, PAGE, CacheLayout, cache_budget, kind_of, pages_for
from nextoken.backends.cuda.device import Device
from nextoken.backends.cuda.kernels.arguments import Pages, fixed
from nextoken.graph import ops, rope
from nextoken.graph.plan import Plan

Part = Literal["keys", "values"]
CONTEXTS = 64  # device memory is taken at once, so unless asked the cache holds no more than so many full contexts


class KvCache:
    """A page is [layer][keys, values][head][position][head width]. Layers with a window have pages of their own."""

    def __init__(self, device: Device, plan: Plan, dtype: torch.dtype, context: int, size: int | None) -> None:
        rotaries = {op.rotary for op in plan.ops if isinstance(op, ops.Rotate)}
        self.angles = {rotary: device.send(np.stack(rope.angles(rotary, np.arange(context)), 1)) for rotary in rotaries}

        def size_of(op: ops.KvWrite | ops.Recurrence) -> int:
            assert isinstance(op, ops.KvWrite)
            return PAGE * op.attention.kv_heads * op.attention.head_width * dtype.itemsize

        layout, budget = CacheLayout.of(plan, context, size_of, 0), cache_budget(size, device.free_bytes() * 9 // 10)
        self.layout = layout.with_budget(min(budget, size or CONTEXTS * layout.sequence_bytes(context)))
        self.memories = [device.empty((number, each // dtype.itemsize), dtype) for number, each in self.layout.blocks]

    def pages(self, op: ops.CacheOp, part: Part) -> Pages:
        layer = self._layer(op, part)
        return Pages(
            layer, **fixed(stride=layer.stride(0), windowed=int(kind_of(op)), head_width=op.attention.head_width)
        )

    def kv_read(self, op: ops.CacheOp, part: Part, segment: Segment) -> Floats:
        pages = np.array(segment.blocks[kind_of(op)][: pages_for(segment.stop)])
        blocks = self._layer(op, part)[pages.clip(0).tolist()].float().cpu().numpy()
        blocks[pages == GONE] = 0
        rows: Floats = np.concatenate(blocks.swapaxes(1, 2))[: segment.stop]
        return rows

    def _layer(self, op: ops.CacheOp, part: Part) -> torch.Tensor:
        heads, width, memory = op.attention.kv_heads, op.attention.head_width, self.memories[kind_of(op)]
        start = self.layout.offsets[op.layer, part] // memory.itemsize
        return memory.as_strided((len(memory), heads, PAGE, width), (memory.shape[1], PAGE * width, width, 1), start)
