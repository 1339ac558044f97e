"""The specification: what each operation computes, in plain NumPy, one sequence at a time."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from nextoken.architecture import Activation, Attention, Norm
from nextoken.arrays import Array, Floats
from nextoken.backends import recurrent
from nextoken.backends.base import MAX_DRAFT_TOKENS, NO_OUTPUT, Backend, Output, Segment
from nextoken.backends.cache import GONE, PAGE, CacheLayout, Kind, kind_of, pages_for
from nextoken.backends.reference_backward import evaluate_backward
from nextoken.errors import CapacityError
from nextoken.graph import ops, rope
from nextoken.graph.backward_ops import BackwardOp
from nextoken.graph.patches import AffinePatch, apply_patch
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.system import memory


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
}


def centred(x: Array, norm: Norm) -> Array:
    return x - x.mean(-1, keepdims=True) if norm.centre else x


def visible(attention: Attention, segment: Segment) -> Array:
    """The attention mask: [tokens, slots so far]. In a draft tree, a token sees only its own branch."""
    positions = segment.positions
    distance = positions[:, None] - np.concatenate([np.arange(segment.start), positions])
    mask: Array = ((distance >= 0) | (not attention.causal)) & (distance < (attention.window or segment.stop))
    if segment.parents:
        mask[:, segment.start :] &= np.array(segment.ancestors)[:, None] >> np.arange(len(positions)) & 1 == 1
    return mask


def require_room_for_scores(spec: Attention, tokens: int, positions: int) -> None:
    size = 4 * 4 * spec.heads * tokens * positions  # with the softmax and a patch, four such arrays live at once
    if size > 1 << 28 and size > (free := memory.available()):
        raise CapacityError(
            f"Attention scores for {tokens:,} tokens at once need {memory.show(size)} and {memory.show(free)} is "
            "available. Shorten the prompt, or use only built-in patches: a function must see the prompt whole."
        )


def scores(op: ops.CacheOp, q: Array, segment: Segment, backend: Backend) -> Array:
    """[heads, tokens, positions so far]. Neighbouring query heads share a key head."""
    spec = op.attention
    require_room_for_scores(spec, len(q), segment.stop)
    keys = backend.kv_read(op, "keys", segment).repeat(spec.heads // spec.kv_heads, axis=1)
    products = q.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * spec.scale
    if spec.score_cap:
        products = spec.score_cap * np.tanh(products / spec.score_cap)
    return np.where(visible(spec, segment), products, -np.inf)


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def mix(op: ops.CacheOp, pattern: Array, segment: Segment, backend: Backend) -> Array:
    values = backend.kv_read(op, "values", segment).repeat(op.attention.heads // op.attention.kv_heads, axis=1)
    values = values.transpose(1, 0, 2)
    finite = np.isfinite(values)
    if finite.all():
        return np.asarray(pattern @ values).transpose(1, 0, 2)
    # A masked position's weight of 0 would still pass a NaN on.
    spoilt = visible(op.attention, segment).astype(np.float32) @ ~finite > 0
    return np.where(spoilt, np.nan, pattern @ np.where(finite, values, 0)).transpose(1, 0, 2)


def patched(op: ops.Patch, x: Floats, segment: Segment) -> Array:
    patch = segment.patches[op.target]
    if not (op.is_grid and isinstance(patch, AffinePatch)):
        return apply_patch(op.target, patch, x, segment.positions)
    y = patch(x.swapaxes(0, 1), segment.positions).swapaxes(0, 1)  # a built-in patch wants the tokens first
    return np.where(visible(op.mask, segment), y, -np.inf) if op.mask else y


def top_k(x: Array, count: int) -> Array:
    return np.argsort(-np.abs(x), axis=-1, kind="stable")[:, :count]


def route(op: ops.Route, x: Array) -> Array:
    probabilities, weights = softmax(x), np.zeros_like(x)
    places = top_k(probabilities, op.experts.chosen)
    np.put_along_axis(weights, places, np.take_along_axis(probabilities, places, -1), -1)
    return weights / weights.sum(-1, keepdims=True) if op.experts.rescaled else weights


def expert_linear(op: ops.ExpertLinear, x: Array, chosen: Array, backend: Backend) -> Array:
    y = np.empty((len(x), *op.shape), np.float32)
    x = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*chosen.shape, x.shape[-1]))
    for expert in np.unique(chosen):
        y[chosen == expert] = x[chosen == expert] @ backend.weight(op.weights[int(expert)]).T
    return y


def evaluate(op: ops.Op, inputs: Sequence[Floats], segment: Segment, backend: Backend) -> Floats:
    """One operation on one segment's rows. Other back ends call this for what they have no kernel for."""
    x = inputs[0] if inputs else np.empty(0, np.float32)
    y: Array

    def bias(name: str | None) -> Array | float:
        return backend.weight(name) if name else 0.0

    match op:
        case ops.Embed():
            rows = {"id": np.asarray(segment.ids), "position": segment.positions, "type": segment.types}
            y = backend.weight(op.table)[rows[op.by]]
        case ops.NormScale(norm=norm):
            variance = np.square(centred(x, norm)).mean(-1, keepdims=True)
            y = np.sqrt(variance) + norm.epsilon if norm.epsilon_outside else np.sqrt(variance + norm.epsilon)
        case ops.Normalise():
            y = centred(x, op.norm) / inputs[1]
        case ops.Affine():
            y = x * (op.offset + backend.weight(op.gain)) + bias(op.bias)
        case ops.Linear():
            weight = backend.weight(op.weight)
            y = (x.reshape(len(x), weight.shape[1]) @ weight.T + bias(op.bias)).reshape(len(x), *op.shape)
        case ops.Rotate():
            cos, sin = (table[:, None] for table in rope.angles(op.rotary, segment.positions))
            a, b, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
            y = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
        case ops.Activate():
            y = ACTIVATIONS[op.function](x)
        case ops.Add():
            y = x + inputs[1]
        case ops.Multiply():
            y = x * inputs[1]
        case ops.Mask():
            y = np.where(inputs[1], x, 0)
        case ops.Scale():
            y = x * op.factor
        case ops.Alias():
            y = x.reshape(len(x), *op.shape)
        case ops.Slice():
            y = x[:, op.index]
        case ops.Attend():
            y = mix(op, softmax(scores(op, x, segment, backend)), segment, backend)
        case ops.Decay():
            y = np.exp(-np.exp(backend.weight(op.log_rate)) * np.logaddexp(0, x + backend.weight(op.offset)))
        case ops.Route():
            y = route(op, x)
        case ops.TopK():
            places = top_k(x, op.width)
            y = places if op.part == "places" else np.take_along_axis(x, places, -1)
        case ops.ExpertLinear():
            y = expert_linear(op, x, inputs[1], backend)
        case ops.Blend():
            y = (x.reshape(*inputs[1].shape, op.width) * inputs[1][..., None]).sum(1)
        case ops.Scores():
            skipped = len(segment.ids) - len(x)  # by a `Tail`
            y = scores(op, x, replace(segment, ids=segment.ids[skipped:], start=segment.start + skipped), backend)
        case ops.Softmax():
            y = softmax(x)
        case ops.Mix():
            y = mix(op, x, segment, backend)
        case ops.HeadResults():
            weight = backend.weight(op.weight).reshape(op.shape[1], op.shape[0], -1)  # [width, heads, head width]
            y = (x.transpose(1, 0, 2) @ weight.transpose(1, 2, 0)).transpose(1, 0, 2)
        case ops.Repeat():
            y = np.broadcast_to((x[:, None] if x.ndim == 2 else x[:, : op.shape[0]]).copy(), (len(x), *op.shape))
        case ops.HeadLinear():
            weight = backend.weight(op.weight).reshape(*op.shape, -1)  # [heads, head width, width]
            y = (x.transpose(1, 0, 2) @ weight.transpose(0, 2, 1)).transpose(1, 0, 2)
            y = (y.reshape(len(x), op.width) + bias(op.bias)).reshape(y.shape)
        case ops.SumHeads():
            y = x.sum(1) + bias(op.bias)
        case ops.Patch():
            y = patched(op, x, segment)
        case ops.Given():
            patch, shape = segment.patches.get(op.target), (len(segment.ids), *op.shape)
            terms = patch.terms(shape, segment.positions) if isinstance(patch, AffinePatch) else (1.0, 0.0)
            y = np.broadcast_to(terms[op.term == "add"], shape)
        case ops.Tail():
            skipped = max(op.start - segment.start, 0)
            y = (x[skipped:] if op.shape else x[:, skipped:]).copy()
        case ops.Pick():
            y = x[segment.first_output :][: segment.outputs]
        case BackwardOp():
            y = evaluate_backward(op, inputs, segment, backend, evaluate)
        case _:
            raise NotImplementedError(type(op).__name__)
    return y.astype(np.float32, copy=False)


def _kept_bytes(op: ops.KvWrite | ops.Recurrence) -> int:
    if isinstance(op, ops.Recurrence):
        return 4 * max(math.prod(op.state_shape), 1)
    return 4 * PAGE * op.attention.kv_heads * op.attention.head_width


class ReferenceBackend(Backend):
    name = "reference"
    precision = "exact"

    def __init__(self, plan: Plan, weights: Weights, context: int, cache_bytes: int) -> None:
        self._weights = {name: tensor.floats() for name, tensor in weights.tensors.items()}
        self.weight_bytes = sum(array.nbytes for array in self._weights.values())
        self.layout = CacheLayout.of(plan, context, _kept_bytes, cache_bytes)
        # A page: (layer, part) → [PAGE, heads, head width]. A state: name → position → the state before it.
        self._blocks: dict[tuple[Kind, int], dict[Any, Any]] = {}

    def step(self, plan: Plan, segments: Sequence[Segment]) -> list[Output]:
        with np.errstate(all="ignore"):  # a NaN is reported where the token is chosen
            return [self._run(plan, segment) for segment in segments]

    def _run(self, plan: Plan, segment: Segment) -> Output:
        values: dict[str, Floats] = {}
        for op in plan.ops:
            inputs = [values[name] for name in op.inputs]
            if isinstance(op, ops.KvWrite):
                values[op.name] = self._kv_write(op, inputs[0], segment)
            elif isinstance(op, ops.Recurrence):
                values[op.name] = self._recur(op, inputs, segment)
            else:
                values[op.name] = evaluate(op, inputs, segment, self)
            for name in plan.last_uses.get(op.name, ()):
                del values[name]
        output = values[plan.output] if plan.output else NO_OUTPUT
        return Output(output, {name: values[name].copy() for name in plan.taps})

    def _kv_write(self, op: ops.KvWrite, rows: Floats, segment: Segment) -> Floats:
        for position, row in enumerate(rows, segment.start):
            page = self._block(op, segment, position // PAGE)
            if (op.layer, op.part) not in page:
                page[op.layer, op.part] = np.zeros((PAGE, *row.shape), np.float32)
            page[op.layer, op.part][position % PAGE] = row
        return rows[:, :0]

    def _recur(self, op: ops.Recurrence, inputs: list[Floats], segment: Segment) -> Floats:
        """The states that the next segment may start from are kept."""
        slot = self._block(op, segment, 0)
        history = slot[op.state] if segment.start else {0: recurrent.blank(op)}
        state, earliest = history[segment.start], segment.stop - segment.draft_tokens
        slot[op.state] = {position: kept for position, kept in history.items() if earliest <= position <= segment.start}
        y = np.empty((len(segment.ids), *op.shape), np.float32)
        for row, position in enumerate(range(segment.start + 1, segment.stop + 1)):
            state, y[row] = recurrent.advance(op, state, [x[row] for x in inputs], self)
            if position >= earliest:
                slot[op.state][position] = state
        return y

    def _block(self, op: ops.CacheOp | ops.Recurrence, segment: Segment, index: int) -> dict[Any, Any]:
        return self._blocks.setdefault((kind_of(op), segment.blocks[kind_of(op)][index]), {})

    def kv_read(self, op: ops.CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        blank = np.zeros((PAGE, op.attention.kv_heads, op.attention.head_width), np.float32)
        pages = segment.blocks[kind_of(op)][: pages_for(segment.stop)]
        rows = [blank if page == GONE else self._blocks[kind_of(op), page][op.layer, part] for page in pages]
        return np.concatenate(rows)[: segment.stop]

    def tree_room(self, start: int) -> int:
        return 0 if self.layout.blocks[Kind.STATES].size else MAX_DRAFT_TOKENS

    def move_kv(self, segment: Segment, source: int, target: int) -> None:
        for kind in (kind for kind in (Kind.PAGES, Kind.WINDOW_PAGES) if self.layout.blocks[kind].size):
            stored, replaced = (self._blocks[kind, segment.blocks[kind][slot // PAGE]] for slot in (source, target))
            for part, rows in stored.items():
                replaced[part][target % PAGE] = rows[source % PAGE]

    def copy_block(self, kind: Kind, source: int, target: int) -> None:
        self._blocks[kind, target] = deepcopy(self._blocks.get((kind, source), {}))

    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        return self._weights[name][start:stop]
