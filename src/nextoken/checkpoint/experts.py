"""Some checkpoints stack a layer's experts in two tensors. They are read as if each matrix were stored alone."""

import re
from collections.abc import Iterator
from dataclasses import replace

from nextoken.checkpoint.stored import Entry
from nextoken.families.qwen_moe import MOST_EXPERTS

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def unstacked(entry: Entry) -> Iterator[Entry]:
    """`gate_up_proj` is [experts, 2 × outputs, inputs], gates first. `down_proj` is [experts, outputs, inputs]."""
    found = _STACKED.fullmatch(entry.name)
    if not found or len(entry.shape) != 3 or not entry.size or entry.shape[0] > MOST_EXPERTS:
        yield entry
        return
    parts = found[2].split("_")
    experts, outputs, inputs = entry.shape
    size, shape = entry.size // (experts * len(parts)), (outputs // len(parts), inputs)
    if outputs % len(parts):
        raise entry.file.damaged(f"tensor {entry.name} has an odd number of rows for its gates and their partners")
    for index in range(experts * len(parts)):
        expert, part = divmod(index, len(parts))
        name = f"{found[1]}.{expert}.{parts[part]}_proj.weight"
        yield replace(entry, name=name, offset=entry.offset + index * size, size=size, shape=shape)
