"""TransformerLens's per-head inputs of attention: for each head, its own copy of the residual stream.

Nothing reads a copy unless it is patched. Then the way from the stream to that projection is run once for each head.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from nextoken.graph import ops

_PROJECTIONS = {"hook_q": "q", "hook_gate": "q", "hook_k": "k", "hook_v": "v"}  # and the input that each reads


def with_head_inputs(graph: Iterable[ops.Op], patched: Collection[str]) -> Iterator[ops.Op]:
    """Add `hook_attn_in`, and then `hook_q_input`, `hook_k_input` and `hook_v_input`, to each block that attends."""
    for _, group in groupby(graph, lambda op: op.block):
        block = {op.name: op for op in group}
        attend = next((op for op in block.values() if isinstance(op, ops.Attend)), None)
        yield from _forked(block, attend, patched) if attend else block.values()


def _forked(block: dict[str, ops.Op], attend: ops.Attend, patched: Collection[str]) -> Iterator[ops.Op]:
    at, spec = f"blocks.{attend.block}", attend.attention
    stream = block[f"{at}.hook_resid_pre"]
    shared = ops.Repeat(f"{at}.hook_attn_in", (stream.name,), (spec.heads, stream.width), block=attend.block)
    source = shared.name if shared.name in patched else stream.name
    copies = {
        letter: ops.Repeat(f"{at}.hook_{letter}_input", (source,), (heads, stream.width), block=attend.block)
        for letter, heads in (("q", spec.heads), ("k", spec.kv_heads), ("v", spec.kv_heads))
        if attend.sibling(f"hook_{letter}") in block  # a layer may read an earlier one's keys and values
    }
    fed = {letter for letter, copy in copies.items() if source == shared.name or copy.name in patched}
    fed |= {"v"} if "k" in fed and spec.values_from_keys else set()  # the values keep their own input
    ends = {attend.sibling(name): letter for name, letter in _PROJECTIONS.items() if letter in fed}
    renamed = {letter: {stream.name: copies[letter].name} for letter in fed}

    def per_head(op: ops.Op, name: str, letter: str) -> Iterator[ops.Op]:
        """`op` under a new name, after whichever of its ancestors have not yet been made for each head."""
        names = renamed[letter]
        for earlier in op.inputs:
            if earlier not in names:
                names[earlier] = f"{earlier}@{letter}"
                yield from per_head(block[earlier], names[earlier], letter)
        inputs, shape = tuple(names[each] for each in op.inputs), (copies[letter].shape[0], op.shape[-1])
        if isinstance(op, ops.Linear):
            yield ops.HeadLinear(name, inputs, shape, op.weight, op.bias, role=op.role, block=op.block)
        else:
            yield replace(op, name=name, inputs=inputs, shape=shape)

    for op in block.values():
        yield from per_head(op, op.name, ends[op.name]) if op.name in ends else [op]
        if op is stream:
            yield from (shared, *copies.values())
