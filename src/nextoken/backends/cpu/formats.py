"""Which format each weight gets at each precision."""

from nextoken import plan as p
from nextoken.backends.cpu.layouts import ROTATION, Dense, Format, Quantised
from nextoken.weights import Grid, Weights


def choose_formats(plan: p.Plan, weights: Weights, precision: str) -> dict[str, Format]:
    """A format for every matrix and table. A checkpoint that is already quantised is never rounded again."""
    products = {op.weight for op in plan.ops if isinstance(op, p.Linear)}
    products.update(name for op in plan.ops if isinstance(op, p.ExpertLinear) for name in op.weights)
    delicate = {op.weight for op in plan.ops if isinstance(op, p.Linear) and op.delicate}
    tables = {op.table: op.by for op in plan.ops if isinstance(op, p.Embed)}
    keep = precision == "exact" or is_quantised(weights)
    formats: dict[str, Format] = {}
    for name in (name for name in plan.weights if name in products or name in tables):
        stored = weights.tensors[name].stored
        if isinstance(stored, Grid):
            formats[name] = Dense("float32") if precision == "exact" else Quantised(stored)
        elif keep or name in delicate or tables.get(name) == "position":
            formats[name] = Dense(stored)
        else:
            bits = 8 if precision == "q8" else 5 if precision == "draft" else 6 if name in ("embed", "unembed") else 4
            formats[name] = Quantised(Grid(bits, ROTATION), rotated=True)
    return formats


def is_quantised(weights: Weights) -> bool:
    return any(isinstance(tensor.stored, Grid) for tensor in weights.tensors.values())
