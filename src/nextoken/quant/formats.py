"""Weight formats, and which one each matrix gets at each precision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

from nextoken.arrays import Floats, round_up
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Codes, Grid, Weights
from nextoken.quant.hadamard import ROTATION

BITS = {"q8": 8, "q6": 7, "draft": 5, "q4": 4}  # of most matrices
CALIBRATED = ("q6", "q4")
SIX_BIT_ROLES = ("query", "output", "gate")  # at q6: a weight of these loses about half as much by it as others do
HEAD_BITS = 5  # at least
ROW_PADDING = 32  # the size budget allows for a back end that pads rows to a multiple of this


@dataclass(frozen=True)
class Format:
    stored: str | Grid  # as in `Tensor`: a floating-point dtype, or integer codes
    rotated: bool = False  # quantized here, after the rotation of `hadamard.py`; other codes are a checkpoint's own
    rounds_inputs: bool = False  # bfloat16 weights that may multiply activations in bfloat16 too


@dataclass(frozen=True)
class QuantizedMatrix:
    """What quantization hands to a back end. `read(start, stop)` gives those rows, and is safe on several threads."""

    shape: tuple[int, ...]
    grid: Grid
    read: Callable[[int, int], Codes]
    channel_scales: Floats | None  # of rotated weights. Matrices that read the same value have equal ones.


def matrices_of(op: ops.Op) -> tuple[str, ...]:
    return (op.weight,) if isinstance(op, ops.Linear) else op.weights if isinstance(op, ops.ExpertLinear) else ()


def is_quantized(weights: Weights) -> bool:
    base = weights.adapter.base if weights.adapter else weights
    return any(isinstance(tensor.stored, Grid) for tensor in base.tensors.values())


def choose_formats(plan: Plan, weights: Weights, precision: str) -> dict[str, Format]:
    """A format for every matrix and table. A checkpoint that is already quantized is never quantized again."""
    matrices = {name for op in plan.ops for name in matrices_of(op)}
    keep_precision = {op.weight for op in plan.ops if isinstance(op, ops.Linear) and op.keep_precision}
    tables = {op.table: op.by for op in plan.ops if isinstance(op, ops.Embed)}
    keep = precision == "exact" or (precision != "bf16" and is_quantized(weights))
    formats: dict[str, Format] = {}
    for name in (name for name in plan.weights if name in matrices or name in tables):
        stored = weights.tensors[name].stored
        if isinstance(stored, Grid) and precision == "exact":
            formats[name] = Format("float32")
        elif keep or name in keep_precision or tables.get(name) in ("position", "type"):
            formats[name] = Format(stored)
        elif precision == "bf16":
            formats[name] = Format("bfloat16", rounds_inputs=True)
        else:
            formats[name] = rotated_format(max(BITS[precision], HEAD_BITS if _is_head(plan, name) else 0))
    if precision == "q6" and not keep:
        robust = (name for op in _matmuls(plan) if op.role in SIX_BIT_ROLES for name in matrices_of(op))
        formats |= {name: rotated_format(6) for name in robust if formats[name].rotated}
    if precision == "q4" and not keep:
        _spend_spare_bytes(plan, formats)
    return formats


def rotated_grids(formats: dict[str, Format]) -> dict[str, Grid]:
    """The matrices that are quantized here, and the grid of each."""
    return {name: form.stored for name, form in formats.items() if form.rotated and isinstance(form.stored, Grid)}


def rotated_format(bits: int) -> Format:
    return Format(Grid(bits, ROTATION), rotated=True)


def _matmuls(plan: Plan) -> list[ops.Linear | ops.ExpertLinear]:
    return [op for op in plan.ops if isinstance(op, ops.Linear | ops.ExpertLinear)]


def _is_head(plan: Plan, name: str) -> bool:
    return plan.head is not None and name == plan.head.weight


def _spend_spare_bytes(plan: Plan, formats: dict[str, Format]) -> None:
    """Give a fifth bit to the most sensitive matrices, while the whole stays within the size of a Q4_0 file."""

    def size(name: str, bits: int) -> int:
        """Codes, a float16 scale for each group, and float32 channel scales."""
        rows, width = round_up(plan.weights[name][0], ROW_PADDING), round_up(plan.weights[name][1], ROTATION)
        return rows * (width * bits // 8 + 2 * width // ROTATION) + 4 * width

    def allowance(name: str) -> float:
        shape = plan.weights[name]
        head_bits = 8.5 if shape[1] % 256 else 6.5625  # llama.cpp's Q8_0, or its Q6_K where that fits
        return prod(shape) * (head_bits if _is_head(plan, name) else 4.5) / 8

    grids = rotated_grids(formats)
    spare = sum(allowance(name) - size(name, grid.bits) for name, grid in grids.items())
    for names in _most_sensitive(plan):
        cost = sum(size(name, 5) - size(name, grids[name].bits) for name in names if name in grids)
        if 0 < cost <= spare:
            formats.update(dict.fromkeys(names, rotated_format(5)))
            spare -= cost


def _most_sensitive(plan: Plan) -> Iterator[tuple[str, ...]]:
    """Matrices in the order of what a bit gains for its bytes. The experts of one matmul go together."""
    shared_keys = any(isinstance(op, ops.Attend) and op.attention.kv_heads < op.attention.heads for op in plan.ops)
    for role in ("value", *(["key"] if shared_keys else []), "down", "up", "gate"):
        found = [matrices_of(op) for op in _matmuls(plan) if op.role == role]
        while found:  # the last and first layers matter most
            yield found.pop()
            found.reverse()
