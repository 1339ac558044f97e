"""Match a plan's weights to a checkpoint's tensors by a family's table, checking every name, shape and type."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from nextoken.architecture import Architecture, Attention
from nextoken.arrays import Array, Floats
from nextoken.checkpoint import digests, fine_tunes, stored
from nextoken.checkpoint.stored import Encoding, Entry
from nextoken.errors import CheckpointError
from nextoken.families.family import Stored, TensorTable
from nextoken.graph.ops import Linear
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Tensor, Weights
from nextoken.transformer import forward

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_ADAPTER = re.compile(r"^base_model\.|\.(lora_|base_layer\.)")
# What older libraries saved beside the weights. The config determines each.
_BUFFER = re.compile(r"\.(rotary_emb\.\w+|(attn|attention)\.(masked_)?bias|_extra_state|(position|token_type)_ids)$")


def bind(
    model: Architecture, table: TensorTable, entries: Mapping[str, Entry], origin: str, spares: bool = True
) -> tuple[Architecture, Plan, Weights]:
    """`entries` are by their names without a prefix. The architecture comes back untied if the tensors say so.

    With `spares`, buffers and what lies outside the language model, such as a vision tower, are passed over.
    """
    layouts = _layouts(table)
    entries = dict(entries)
    embed, head = stored_name(table, "embed"), stored_name(table, "unembed")
    if model.tied and head in entries:
        if entries.setdefault(embed, entries[head]).equals(entries[head]):
            del entries[head]
        else:  # a head that was trained apart outranks the config, as in transformers
            model = replace(model, tied=False)

    for layer, block in enumerate(model.blocks):  # a layer that shares keys and values may be saved with unused ones
        if isinstance(block.mixer, Attention) and block.mixer.kv_layer is not None:
            for part in ("k", "v", "k_norm"):
                entries.pop(layouts[f"blocks.*.attn.{part}"].name.replace("*", str(layer)) + ".weight", None)

    plan = forward(model)
    heads = {name: op.shape[0] for op in plan.ops if isinstance(op, Linear) for name in (op.weight, op.bias) if name}
    needed = sources(plan, table)
    # A model that does not generate may have been saved with heads that it has no use for.
    used = layouts.values() if plan.head else [layout for layout, _ in needed.values()]
    _refuse_unused({name: entry for name, entry in entries.items() if name not in needed}, used, spares)
    tensors: dict[str, Tensor] = {}
    for name, (layout, members) in needed.items():
        if name not in entries:
            cause = fine_tunes.why_no_tensor(name, entries, name == head)
            raise CheckpointError(f"{origin} has no tensor {name}, which its config calls for. {cause}")
        shapes = [plan.weights[member] for member in members]
        parts = views(entries[name], layout, shapes, heads.get(members[0], 1))
        tensors.update(zip(members, parts, strict=True))
    digest = partial(digests.of_tensors, {name: entries[name] for name in needed})
    return model, plan, Weights({name: tensors[name] for name in plan.weights}, digest)


def floats(entry: Entry) -> Floats:
    """All of a tensor that is not one of the plan's weights."""
    return stored.rows(entry, _encoding(entry), range(entry.shape[0])).floats()


def sources(plan: Plan, table: TensorTable) -> dict[str, tuple[Stored, list[str]]]:
    """Each stored tensor's name → its layout, and the plan's weights that it holds, in the table's order."""
    layouts = _layouts(table)
    rank = {module: index for index, module in enumerate(layouts)}
    modules = {weight: _NUMBER.sub("*", weight).removesuffix(".gain").removesuffix(".bias") for weight in plan.weights}
    found: dict[str, tuple[Stored, list[str]]] = {}
    for weight in sorted(modules, key=lambda weight: rank[modules[weight]]):
        layout = layouts[modules[weight]]
        suffix = "" if layout.bare else ".bias" if weight.endswith(".bias") else ".weight"
        name = layout.name.replace("*", "{}").format(*_NUMBER.findall(weight)) + suffix
        found.setdefault(name, (layout, []))[1].append(weight)
    return found


def stored_name(table: TensorTable, module: str) -> str:
    """Of the weight of a module outside the blocks."""
    return f"{_layouts(table).get(module, Stored(module)).name}.weight"


def _layouts(table: TensorTable) -> dict[str, Stored]:
    return {module: Stored(place) if isinstance(place, str) else place for module, place in table.items()}


def views(entry: Entry, layout: Stored, shapes: list[tuple[int, ...]], heads: int) -> list[Tensor]:
    """One stored tensor as the one or more weights that are stacked in it."""
    if layout.single:
        entry = _shaped(entry, (1,))
        return [stored.rows(entry, _encoding(entry), np.zeros(shape, np.int64)) for shape in shapes]
    heights = [shape[0] for shape in shapes]
    whole = (sum(heights), *shapes[0][1:])
    transposed = layout.transposed and len(whole) == 2
    entry = _shaped(entry, whole[::-1] if transposed else whole)
    spans = [range(sum(heights[:index]), sum(heights[: index + 1])) for index in range(len(heights))]
    if transposed:
        return [stored.columns(entry, _encoding(entry), span) for span in spans]
    orders: list[range] | list[Array] = spans
    if layout.per_head:
        by_head = np.arange(whole[0]).reshape(heads, -1)
        orders = [by_head[:, span.start // heads : span.stop // heads].ravel() for span in spans]
    elif layout.paired:
        orders = [np.arange(span.start, span.stop).reshape(heads, -1, 2).swapaxes(1, 2).ravel() for span in spans]
    return [stored.rows(entry, _encoding(entry), order) for order in orders]


def _shaped(entry: Entry, shape: tuple[int, ...]) -> Entry:
    """Axes of length one do not change the bytes, so they may differ."""
    if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
        raise CheckpointError(
            f"{entry.file.path}: tensor {entry.name} has shape {list(entry.shape)}, but the config calls for "
            f"{list(shape)}. The config and the weights must come from the same model."
        )
    return replace(entry, shape=shape)


def _encoding(entry: Entry) -> Encoding:
    if isinstance(entry.encoding, str):
        raise CheckpointError(
            f"{entry.file.path}: tensor {entry.name} is of type {entry.encoding}, which nextoken does not read. "
            "Use the model's float32, float16 or bfloat16 weights, or a common GGUF type such as Q8_0."
        )
    if prod(entry.shape[1:]) % entry.encoding.weights:
        raise entry.file.damaged(f"tensor {entry.name} is of type {entry.encoding.name}, which is only for matrices")
    return entry.encoding


def _refuse_unused(unused: Mapping[str, Entry], layouts: Iterable[Stored], spares: bool) -> None:
    """A further layer, norm, scale or adapter would change the result if it were applied."""
    modules = {layout.name.partition(".")[0] for layout in layouts}
    for name, entry in unused.items():
        if _ADAPTER.search(name):
            raise CheckpointError(
                f"{entry.file.path} holds the tensor {entry.name!r:.120} of an adapter among the model's own. "
                "Save the peft model with its save_pretrained, or merge it with merge_and_unload and save that."
            )
        if not spares or (name.partition(".")[0] in modules and not _BUFFER.search(name)):
            raise CheckpointError(
                f"{entry.file.path} holds the tensor {entry.name!r:.120}, which the config has no place for. "
                "The config and the weights must come from the same model."
            )
