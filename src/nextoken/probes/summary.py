"""`model.info()`: a model's shapes, parameter count, memory and kernels."""

from collections import Counter
from math import prod
from typing import Any

from nextoken.architecture import Architecture, Attention, Block, Experts, GatedDelta
from nextoken.backends.cache import PAGE, Kind
from nextoken.backends.cuda import why_not_chosen
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine
from nextoken.graph.ops import ExpertLinear, Linear


def summarise(checkpoint: Checkpoint, engine: Engine) -> dict[str, Any]:
    model, plan, backend = checkpoint.architecture, checkpoint.plan, engine.backend
    sizes = {name: prod(shape) for name, shape in plan.weights.items()}
    fixed = sizes["pos_embed"] if model.positions == "sinusoidal" else 0
    matmuls = [sizes[op.weight] for op in plan.ops if isinstance(op, Linear) and op is not plan.head]
    matmuls += [sizes[op.weights[0]] * op.shape[0] for op in plan.ops if isinstance(op, ExpertLinear)]
    attention = next((block.mixer for block in model.blocks if isinstance(block.mixer, Attention)), None)
    pools = backend.layout.blocks
    allocators = zip(engine.scheduler.pool.allocators, pools, strict=True)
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
        "token_operations": 2 * sum(matmuls),
        "weight_bytes": backend.weight_bytes,
        "cache_bytes_per_token": pools[Kind.PAGES].size // PAGE,
        "cache_bytes_in_use": sum(allocator.touched * pool.size for allocator, pool in allocators),
        "cache_bytes": sum(pool.number * pool.size for pool in pools),
        **backend.describe(),
        "draft_bytes": sum(drafter.weight_bytes for drafter in engine.drafters),
        **({} if backend.name == "cuda" else {"gpu": why_not_chosen(plan)}),
    }


def _unusual(model: Architecture, engine: Engine) -> dict[str, Any]:
    """Facts that only some models have."""
    layout, kinds = engine.backend.layout, Counter(map(_mixer_name, model.blocks))
    facts: dict[str, Any] = {}
    if kinds.keys() != {"attention"}:
        facts["mixers"] = [f"{count} {kind}" for kind, count in kinds.items()]
    if layout.window:
        facts |= {"window": layout.window, "window_bytes_per_token": layout.blocks[Kind.WINDOW_PAGES].size // PAGE}
    if layout.blocks[Kind.STATES].size:
        facts["state_bytes_per_sequence"] = layout.blocks[Kind.STATES].size
    if experts := next((block.mlp for block in model.blocks if isinstance(block.mlp, Experts)), None):
        facts |= {"experts": experts.count, "experts_per_token": experts.chosen}
    return facts


def _mixer_name(block: Block) -> str:
    if isinstance(block.mixer, Attention):
        return "sliding attention" if block.mixer.window else "attention"
    return "gated delta" if isinstance(block.mixer, GatedDelta) else "short convolution"
