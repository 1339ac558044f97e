"""Which format each weight gets at each precision."""

from collections.abc import Iterator
from math import prod

from nextoken.backends.cpu.layouts import ROTATION, Dense, Format, Quantised, weight_bytes
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Grid, Weights

BITS = {"q8": 8, "draft": 5, "q4": 4}
HEAD_BITS = 5  # at least


def matrices_of(op: ops.Op) -> tuple[str, ...]:
    return (op.weight,) if isinstance(op, ops.Linear) else op.weights if isinstance(op, ops.ExpertLinear) else ()


def is_quantised(weights: Weights) -> bool:
    return any(isinstance(tensor.stored, Grid) for tensor in weights.tensors.values())


def choose_formats(plan: Plan, weights: Weights, precision: str) -> dict[str, Format]:
    """A format for every matrix and table. A checkpoint that is already quantised is never rounded again."""
    products = {name for op in plan.ops for name in matrices_of(op)}
    keep_precision = {op.weight for op in plan.ops if isinstance(op, ops.Linear) and op.keep_precision}
    tables = {op.table: op.by for op in plan.ops if isinstance(op, ops.Embed)}
    keep = precision == "exact" or is_quantised(weights)
    formats: dict[str, Format] = {}
    for name in (name for name in plan.weights if name in products or name in tables):
        stored = weights.tensors[name].stored
        if isinstance(stored, Grid):
            formats[name] = Dense("float32") if precision == "exact" else Quantised(stored)
        elif keep or name in keep_precision or tables.get(name) == "position":
            formats[name] = Dense(stored)
        else:
            formats[name] = _rounded(max(BITS[precision], HEAD_BITS if name == _head(plan) else 0))
    if precision == "q4" and not keep:
        _spend_spare_bytes(plan, formats)
    return formats


def _rounded(bits: int) -> Quantised:
    return Quantised(Grid(bits, ROTATION), rotated=True)


def _head(plan: Plan) -> str:
    return "unembed" if "unembed" in plan.weights else "embed"


def _spend_spare_bytes(plan: Plan, formats: dict[str, Format]) -> None:
    """Give a fifth bit to the most sensitive matrices, while the whole stays within the size of a Q4_0 file."""

    def size(name: str, form: Format) -> int:
        return sum(weight_bytes(plan.weights[name], form))

    def allowance(name: str) -> float:
        shape = plan.weights[name]
        head_bits = 8.5 if shape[1] % 256 else 6.5625  # llama.cpp's Q8_0, or its Q6_K where that fits
        return prod(shape) * (head_bits if name == _head(plan) else 4.5) / 8

    spare = sum(allowance(name) - size(name, form) for name, form in formats.items() if isinstance(form, Quantised))
    for names in _most_sensitive(plan):
        cost = sum(size(name, _rounded(5)) - size(name, formats[name]) for name in names)
        if 0 < cost <= spare:
            formats.update(dict.fromkeys(names, _rounded(5)))
            spare -= cost


def _most_sensitive(plan: Plan) -> Iterator[tuple[str, ...]]:
    """Matrices in the order of what a bit gains for its bytes. The experts of one product go together."""
    shared_keys = any(isinstance(op, ops.Attend) and op.attention.kv_heads < op.attention.heads for op in plan.ops)
    products = [names for op in plan.ops if (names := matrices_of(op))]
    for kind in (".v", *([".k"] if shared_keys else []), ".down", ".up", ".gate"):
        found = [names for names in products if names[0].endswith(kind)]
        while found:  # the last and first layers matter most
            yield found.pop()
            found.reverse()
