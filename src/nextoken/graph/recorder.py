"""Records the forward function as a plan: each method notes a few operations, and the weights that they need."""

from dataclasses import replace
from math import prod
from typing import Literal

from nextoken.architecture import Activation, Attention, Experts, GatedDelta, Norm, Rotary
from nextoken.graph import ops
from nextoken.graph.ops import Role
from nextoken.graph.plan import LOGITS, Plan


class Recorder:
    """Stands in for a back end while the forward function runs once. Values are their names."""

    def __init__(self) -> None:
        self.block: int | None = None  # the one that is being recorded
        self._ops: dict[str, ops.Op] = {}
        self._weights: dict[str, tuple[int, ...]] = {}

    def plan(self, output: str = LOGITS) -> Plan:
        return Plan(tuple(self._ops.values()), self._weights, output=output)

    def embed(self, name: str, table: str, rows: int, width: int, by: ops.Lookup, role: Role | None = None) -> str:
        return self._record(ops.Embed(name, (), (width,), self._weight(table, rows, width), by, role=role))

    def norm(self, place: str, x: str, norm: Norm) -> str:
        """As in TransformerLens, `hook_normalized` is before the gain and the bias."""
        shape = self._shape(x)
        divisor = self._record(ops.NormScale(f"{place}.hook_scale", (x,), (*shape[:-1], 1), norm))
        x = self._record(ops.Normalise(f"{place}.hook_normalized", (x, divisor), shape, norm))
        if not norm.gain:
            return x
        gain = self._weight(f"{place}.gain", shape[-1])
        bias = self._weight(f"{place}.bias", shape[-1]) if norm.bias else None
        return self._record(ops.Affine(f"{place}.out", (x,), shape, gain, bias, norm.gain_offset))

    def linear(
        self,
        name: str,
        x: str,
        weight: str,
        shape: tuple[int, ...],
        bias: bool = False,
        keep_precision: bool = False,
        role: Role | None = None,
    ) -> str:
        self._weight(weight, prod(shape), prod(self._shape(x)))
        offsets = self._weight(f"{weight}.bias", prod(shape)) if bias else None
        return self._record(ops.Linear(name, (x,), shape, weight, offsets, keep_precision, role=role))

    def rotate(self, name: str, x: str, rotary: Rotary) -> str:
        return self._record(ops.Rotate(name, (x,), self._shape(x), rotary))

    def kv_write(self, name: str, x: str, layer: int, attention: Attention, part: Literal["keys", "values"]) -> str:
        return self._record(ops.KvWrite(name, (x,), (0,), layer, attention, part))

    def attend(self, name: str, q: str, keys: str, values: str, layer: int, attention: Attention) -> str:
        return self._record(ops.Attend(name, (q, keys, values), self._shape(q), layer, attention))

    def convolve(self, name: str, x: str, weight: str, length: int, bias: bool = False) -> str:
        shape = self._shape(x)
        self._weight(weight, prod(shape), length)
        offsets = self._weight(f"{weight}.bias", prod(shape)) if bias else None
        return self._record(ops.Convolve(name, (x,), shape, weight, (length - 1, prod(shape)), weight, offsets))

    def delta_rule(self, name: str, q: str, k: str, v: str, beta: str, decay: str, state: str, spec: GatedDelta) -> str:
        matrices = (spec.heads, spec.key_width, spec.value_width)
        inputs = q, k, v, beta, decay
        return self._record(ops.DeltaRule(name, inputs, self._shape(v), state, matrices, spec.interleaved))

    def decay(self, name: str, x: str, offset: str, log_rate: str) -> str:
        shape = self._shape(x)
        return self._record(ops.Decay(name, (x,), shape, self._weight(offset, *shape), self._weight(log_rate, *shape)))

    def route(self, name: str, scores: str, experts: Experts) -> str:
        return self._record(ops.Route(name, (scores,), self._shape(scores), experts))

    def top_k(self, name: str, x: str, count: int, part: Literal["places", "values"]) -> str:
        return self._record(ops.TopK(name, (x,), (count,), part))

    def expert_linear(
        self, name: str, x: str, chosen: str, weights: list[str], outputs: int, role: Role | None = None
    ) -> str:
        named = tuple(self._weight(weight, outputs, self._shape(x)[-1]) for weight in weights)
        return self._record(ops.ExpertLinear(name, (x, chosen), (*self._shape(chosen), outputs), named, role=role))

    def blend(self, name: str, rows: str, weights: str) -> str:
        return self._record(ops.Blend(name, (rows, weights), self._shape(rows)[-1:]))

    def activate(self, name: str, x: str, function: Activation) -> str:
        return self._record(ops.Activate(name, (x,), self._shape(x), function))

    def add(self, name: str, a: str, b: str) -> str:
        return self._record(ops.Add(name, (a, b), self._shape(a)))

    def multiply(self, name: str, a: str, b: str) -> str:
        return self._record(ops.Multiply(name, (a, b), self._shape(a)))

    def scale(self, name: str, x: str, factor: float, role: Role | None = None) -> str:
        """A factor of one is recorded as an alias."""
        if factor == 1:
            return self._record(ops.Alias(name, (x,), self._shape(x), role=role))
        return self._record(ops.Scale(name, (x,), self._shape(x), factor, role=role))

    def gain(self, place: str, x: str) -> str:
        shape = self._shape(x)
        return self._record(ops.Affine(f"{place}.out", (x,), shape, self._weight(f"{place}.gain", *shape), None, 0.0))

    def alias(self, name: str, x: str, shape: tuple[int, ...] | None = None) -> str:
        return self._record(ops.Alias(name, (x,), shape or self._shape(x)))

    def slice(self, name: str, x: str, index: int) -> str:
        return self._record(ops.Slice(name, (x,), self._shape(x)[1:], index))

    def _record(self, op: ops.Op) -> str:
        assert op.name not in self._ops, f"two values are named {op.name}"
        self._ops[op.name] = replace(op, block=self.block)
        return op.name

    def _shape(self, x: str) -> tuple[int, ...]:
        return self._ops[x].shape

    def _weight(self, name: str, *shape: int) -> str:
        self._weights[name] = shape
        return name
