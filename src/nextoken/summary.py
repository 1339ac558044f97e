"""The facts behind `model.info()`."""

from math import prod
from typing import Any

from nextoken.backends.base import PAGE
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine
from nextoken.plan import CacheOp, Linear


def summarise(checkpoint: Checkpoint, engine: Engine) -> dict[str, Any]:
    model, plan, backend = checkpoint.architecture, checkpoint.plan, engine.backend
    sizes = {name: prod(shape) for name, shape in plan.weights.items()}
    fixed = sizes["pos_embed"] if model.positions == "sinusoidal" else 0
    products = [sizes[op.weight] for op in plan.ops if isinstance(op, Linear)]
    attention = next(op.attention for op in plan.ops if isinstance(op, CacheOp))
    return {
        "model": checkpoint.name,
        "family": model.family,
        "vocabulary": model.vocabulary,
        "width": model.width,
        "layers": len(model.blocks),
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_width": attention.head_width,
        "mlp_width": model.blocks[-1].mlp.width,
        "context": engine.context,
        "chat_template": engine.tokenizer.chat_template is not None,
        "parameters": sum(sizes.values()) - fixed,
        "tied": model.tied,
        "parameters_saved": sizes["embed"] if model.tied else 0,
        "token_operations": 2 * sum(products[:-1]),  # the last product is the head
        "weight_bytes": backend.weight_bytes,
        "cache_bytes_per_token": backend.page_bytes // PAGE,
        "cache_bytes_in_use": engine.scheduler.pool.touched * backend.page_bytes,
        "cache_bytes": backend.pages * backend.page_bytes,
        **backend.describe(),
    }
