"""The paged cache on the card, and the tables of rotary angles."""

from typing import Literal

import numpy as np
import torch

from nextoken import plan as p
from nextoken.arrays import Floats
from nextoken.backends.base import GONE, PAGE, Segment, pages_for
from nextoken.backends.budget import divide, widest_window
from nextoken.backends.cuda.card import Card
from nextoken.backends.cuda.kernels.arguments import Pages, fixed

Part = Literal["keys", "values"]
CONTEXTS = 64  # card memory is taken at once, so unless asked the cache holds no more than so many full contexts


class Cache:
    """A page is [layer][keys, values][head][position][head width]. Layers with a window have pages of their own."""

    def __init__(self, card: Card, plan: p.Plan, dtype: torch.dtype, context: int, size: int | None) -> None:
        self.context, self.window = context, widest_window(plan)
        rotaries = {op.rotary for op in plan.ops if isinstance(op, p.Rotate)}
        self.angles = {rotary: card.send(np.stack(rotary.angles(np.arange(context)), 1)) for rotary in rotaries}

        self._starts: dict[tuple[int, Part], int] = {}
        lengths = [0, 0]  # of a page and of a window page
        for op in plan.ops:
            if isinstance(op, p.Remember):
                self._starts[op.layer, op.part] = lengths[_kind(op)]
                lengths[_kind(op)] += PAGE * op.attention.kv_heads * op.attention.head_width
        sizes, free = [length * dtype.itemsize for length in lengths], card.free_bytes()
        size = min(size, free * 9 // 10) if size else min(free // 2, CONTEXTS * pages_for(context) * sum(sizes))
        self.rooms = divide(size, [*sizes, 0], self.window)[:2]
        self.memories = [card.empty((room.count, room.size // dtype.itemsize), dtype) for room in self.rooms]

    def pages(self, op: p.CacheOp, part: Part) -> Pages:
        layer = self._layer(op, part)
        return Pages(layer, **fixed(stride=layer.stride(0), windowed=_kind(op), head_width=op.attention.head_width))

    def recall(self, op: p.CacheOp, part: Part, segment: Segment) -> Floats:
        pages = np.array(segment.pages_of(op)[: pages_for(segment.stop)])
        blocks = self._layer(op, part)[pages.clip(0).tolist()].float().cpu().numpy()
        blocks[pages == GONE] = 0
        rows: Floats = np.concatenate(blocks.swapaxes(1, 2))[: segment.stop]
        return rows

    def _layer(self, op: p.CacheOp, part: Part) -> torch.Tensor:
        heads, width, start = op.attention.kv_heads, op.attention.head_width, self._starts[op.layer, part]
        memory = self.memories[_kind(op)]
        return memory.as_strided((len(memory), heads, PAGE, width), (memory.shape[1], PAGE * width, width, 1), start)


def _kind(op: p.CacheOp) -> int:
    return int(bool(op.attention.window))
