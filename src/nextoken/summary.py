"""The facts behind `model.info()`."""

from collections import Counter
from math import prod
from typing import Any

from nextoken.architecture import Architecture, Attention, Block, Experts, GatedDelta
from nextoken.backends.base import PAGE, Room
from nextoken.backends.cuda import why_not_chosen
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine
from nextoken.plan import ExpertLinear, Linear


def summarise(checkpoint: Checkpoint, engine: Engine) -> dict[str, Any]:
    model, plan, backend = checkpoint.architecture, checkpoint.plan, engine.backend
    sizes = {name: prod(shape) for name, shape in plan.weights.items()}
    fixed = sizes["pos_embed"] if model.positions == "sinusoidal" else 0
    products = [sizes[op.weight] for op in plan.ops if isinstance(op, Linear)][:-1]  # the last product is the head
    products += [sizes[op.weights[0]] * op.shape[0] for op in plan.ops if isinstance(op, ExpertLinear)]
    attention = next((block.mixer for block in model.blocks if isinstance(block.mixer, Attention)), None)
    rooms = (Room(backend.pages, backend.page_bytes), backend.windows, backend.states)
    shelves = zip(engine.scheduler.pool.shelves, rooms, strict=False)
    return {
        "model": checkpoint.name,
        "family": model.family,
        "vocabulary": model.vocabulary,
        "width": model.width,
        "layers": len(model.blocks),
        "heads": attention.heads if attention else 0,
        "kv_heads": attention.kv_heads if attention else 0,
        "head_width": attention.head_width if attention else 0,
        "mlp_width": model.blocks[-1].mlp.width,
        **_unusual(model, engine),
        "context": engine.context,
        "chat_template": engine.tokenizer.chat_template is not None,
        "parameters": sum(sizes.values()) - fixed,
        "tied": model.tied,
        "parameters_saved": sizes["embed"] if model.tied else 0,
        "token_operations": 2 * sum(products),
        "weight_bytes": backend.weight_bytes,
        "cache_bytes_per_token": backend.page_bytes // PAGE,
        "cache_bytes_in_use": sum(shelf.touched * room.size for shelf, room in shelves),
        "cache_bytes": sum(room.count * room.size for room in rooms),
        **backend.describe(),
        "draft_bytes": sum(drafter.weight_bytes for drafter in engine.drafters),
        **({} if backend.name == "cuda" else {"gpu": why_not_chosen(plan)}),
    }


def _unusual(model: Architecture, engine: Engine) -> dict[str, Any]:
    """Facts that only some models have."""
    backend, kinds = engine.backend, Counter(map(_mixer_name, model.blocks))
    facts: dict[str, Any] = {}
    if kinds.keys() != {"attention"}:
        facts["mixers"] = [f"{count} {kind}" for kind, count in kinds.items()]
    if backend.window:
        facts |= {"window": backend.window, "window_bytes_per_token": backend.windows.size // PAGE}
    if backend.states.size:
        facts["state_bytes_per_sequence"] = backend.states.size
    if experts := next((block.mlp for block in model.blocks if isinstance(block.mlp, Experts)), None):
        facts |= {"experts": experts.count, "experts_per_token": experts.chosen}
    return facts


def _mixer_name(block: Block) -> str:
    if isinstance(block.mixer, Attention):
        return "sliding attention" if block.mixer.window else "attention"
    return "gated delta" if isinstance(block.mixer, GatedDelta) else "short convolution"
