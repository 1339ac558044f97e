"""Direct logit attribution (`why`): the difference of two logits, split over all that wrote to the residual stream.

Once each norm's divisor is held at its value in this run, the way from any such writer to the logits is linear. So the
difference is carried backwards through the plan as a direction, and each writer's part is its output along it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from html import escape
from statistics import fmean
from typing import Literal

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.checks import whole_number
from nextoken.errors import NextokenError, OptionError
from nextoken.graph import ops
from nextoken.graph.edits import RAW
from nextoken.graph.plan import Plan
from nextoken.probes import notebook
from nextoken.probes.prediction import leaders
from nextoken.probes.prompt_lists import Tokens, for_each
from nextoken.probes.provenance import require_same_weights
from nextoken.probes.recording import Recording, recorded
from nextoken.probes.trace import Trace
from nextoken.probes.tracing import SMALL
from nextoken.probes.weight_view import WeightView
from nextoken.probes.words import token_of
from nextoken.text import Tokenizer

Kind = Literal["embedding", "position", "head", "mixer", "mlp", "bias", "patch", "rounding"]

TAPS = ("*hook_*embed", "*.hook_scale", "*.hook_*z", "*.hook_attn_out", "*.hook_mlp_out")  # what a trace needs


@dataclass(frozen=True)
class Part:
    label: str
    kind: Kind
    layer: int | None
    head: int | None
    value: float  # positive for the token, negative for the other


class _Parts:
    difference: float
    parts: list[Part]

    def top(self, count: int = 10) -> list[Part]:
        """The largest parts, for or against."""
        return sorted(self.parts, key=lambda part: -abs(part.value))[: whole_number("count", count, 0)]

    def _summary(self) -> str:
        largest = ", ".join(f"{part.label} {part.value:+.3f}" for part in self.top(4))
        return f"by {self.difference:.3f}: {largest}, …"

    def _table(self, caption: str) -> str:
        parts = self.top(15)
        largest, rest = abs(parts[0].value) or 1, self.difference - sum(part.value for part in parts)
        rows = [[escape(part.label), f"{part.value:+.3f}", notebook.bar(part.value / largest)] for part in parts]
        rows += [["the rest", f"{rest:+.3f}", notebook.bar(rest / largest)]] * (len(self.parts) > len(parts))
        return notebook.table(f"{caption} by {self.difference:.3f}", ["part", "logits", ""], rows)


@dataclass(frozen=True, repr=False)
class Attribution(_Parts):
    token: int
    text: str
    other: int
    other_text: str
    difference: float  # the token's logit less the other's
    parts: list[Part]  # in running order; the last is what rounding in the forward pass leaves over

    def __repr__(self) -> str:
        return f"<Attribution {self.text!r} over {self.other_text!r} {self._summary()}>"

    def _repr_html_(self) -> str:
        return self._table(f"{notebook.token(self.text)} over {notebook.token(self.other_text)}")


@dataclass(frozen=True, repr=False)
class MeanAttribution(_Parts):
    """The mean over several prompts."""

    difference: float
    parts: list[Part]
    each: list[Attribution]

    def __repr__(self) -> str:
        return f"<MeanAttribution of {len(self.each)} prompts, {self._summary()}>"

    def _repr_html_(self) -> str:
        return self._table(f"The mean of {len(self.each)} prompts: token over other")


def attribute(
    checkpoint: Checkpoint,
    engine: Engine,
    weights: WeightView,
    run: Request | Trace | list[Request],
    token: Tokens | None,
    other: Tokens | None,
) -> Attribution | MeanAttribution:
    """At the last position of a trace, a prompt, or each of several prompts with the same patches."""
    runs, tokenizer = run if isinstance(run, list) else [run], engine.tokenizer
    tokens = for_each("token", token, len(runs)), for_each("other", other, len(runs))
    asked = [_asked(tokenizer, pair) for pair in zip(*tokens, strict=True)]
    results: Iterable[tuple[Mapping[str, Floats], Floats]]
    if isinstance(run, Trace):
        last = run.logits_at(-1)
        require_same_weights(run, checkpoint, engine)
        stream = _Stream(checkpoint.plan, weights, run.patched)
        if hidden := [name for name in stream.taps() if name not in engine.editor.hooks]:
            raise OptionError(f"No trace holds {hidden[0]}, which why needs here. Give it the prompt and any patches.")
        results = [({name: run[name] for name in stream.taps()}, last)]
    else:
        requests = run if isinstance(run, list) else [run]
        stream = _Stream(checkpoint.plan, weights, requests[0].patches)
        ends = ((request, len(request.prompt) - 1) for request in requests)
        recordings = (Recording(engine, request, stream.taps(), end, end) for request, end in ends)
        results = ((taps, logits[0]) for _, (taps, logits) in recorded(engine, recordings, SMALL))

    def split(taps: Mapping[str, Floats], logits: Floats, asked: list[int | None]) -> Attribution:
        if not np.isfinite(logits).all():
            raise NextokenError(
                "The logits are not finite, so they cannot be split. Check the weights and any patches."
            )
        favourites = (best for best in leaders(logits[: tokenizer.size], 2).tolist() if best not in asked)
        first, second = (next(favourites) if given is None else given for given in asked)
        rows = weights.head_row(first).astype(np.float64) - weights.head_row(second)
        values = {name: value[-1].astype(np.float64) for name, value in taps.items()}
        slope = _slope(checkpoint.architecture.logit_cap, logits.item(first), logits.item(second))
        parts = stream.split(rows * checkpoint.architecture.logit_scale * slope, values)
        difference = logits.item(first) - logits.item(second)
        parts.append(Part("rounding", "rounding", None, None, difference - math.fsum(part.value for part in parts)))
        return Attribution(first, tokenizer.token_text(first), second, tokenizer.token_text(second), difference, parts)

    each = [split(*result, pair) for result, pair in zip(results, asked, strict=True)]
    return _mean(each) if isinstance(run, list) else each[0]


def _asked(tokenizer: Tokenizer, pair: Iterable[int | str | None]) -> list[int | None]:
    asked = [None if given is None else token_of(tokenizer, given) for given in pair]
    if asked[0] == asked[1] is not None:
        raise OptionError("token and other are the same token; give two different ones.", "other")
    return asked


def _mean(each: list[Attribution]) -> MeanAttribution:
    alike = zip(*(one.parts for one in each), strict=True)
    parts = [replace(same[0], value=fmean(part.value for part in same)) for same in alike]
    return MeanAttribution(fmean(one.difference for one in each), parts, each)


def _slope(cap: float | None, first: float, second: float) -> float:
    """The factor by which a soft cap shrank the difference of two logits. Like a divisor, it is held at that value."""
    if cap is None:
        return 1.0
    a, b = first / cap, second / cap
    if max(abs(a), abs(b)) > 0.9999:
        raise NextokenError(f"A logit is at this model's soft cap, {cap:g}, which hides what it was made of.")
    return 1 - a * a if a == b else (a - b) / (math.atanh(a) - math.atanh(b))


class _Stream:
    """The operations on the linear way to the head, and the writers at which that way ends."""

    def __init__(self, plan: Plan, weights: WeightView, patched: Collection[str]) -> None:
        self._weights, self._patched = weights, patched
        (self._hidden,) = weights.head.inputs
        self._headed = {  # each mixer's output projection that reads several heads → their number
            op: plan.named[op.inputs[0]].shape[0]
            for op in plan.ops
            if op.role == "output" and len(plan.named[op.inputs[0]].shape) == 2
        }
        self._ops: list[ops.Op] = []  # last first
        reached = {self._hidden}
        for op in reversed(plan.ops):
            if op.name in reached:
                self._ops.append(op)
                reached.update(() if self._writes(op) else _terms(op))

    def taps(self) -> tuple[str, ...]:
        names: list[str] = []
        for op in self._ops:
            if self._writes(op):
                names.append(self._by_head(op) or op.name)
            elif op.name in self._patched:
                names += op.name, op.name + RAW
            if isinstance(op, ops.Normalise):
                names.append(op.inputs[1])
        return tuple(dict.fromkeys(reversed(names)))

    def split(self, direction: Array, values: Mapping[str, Array]) -> list[Part]:
        directions = {self._hidden: direction}
        found: list[list[Part]] = []
        for op in self._ops:
            along = directions.pop(op.name)
            if self._writes(op):
                found.append(list(self._written(op, along, values)))
                continue
            if op.name in self._patched:
                change = values[op.name] - values[op.name + RAW]
                found.append([_part(f"patch of {op.name}", "patch", op, along @ change)])
            match op:
                case ops.Scale():
                    along = along * op.factor
                case ops.Normalise():
                    along = (along - along.mean() * op.norm.centre) / values[op.inputs[1]]
                case ops.Affine():
                    if op.bias:
                        label = f"{_place(op.bias)} bias"
                        found.append([_part(label, "bias", op, along @ self._weights.stored(op.bias))])
                    along = along * (op.offset + self._weights.stored(op.gain))
            for name in _terms(op):
                directions[name] = directions.get(name, 0) + along
        return [part for parts in reversed(found) for part in parts]

    def _writes(self, op: ops.Op) -> bool:
        """A mixer with heads is followed further back than other sublayers are, to them."""
        if op.role == "mixer_update":
            return not any(projection.block == op.block for projection in self._headed)
        passes = isinstance(op, ops.Alias | ops.Scale | ops.Add | ops.Normalise | ops.Affine)
        return not passes or op.role in ("embedding", "position", "mlp_update", "layer_embedding")

    def _by_head(self, op: ops.Op) -> str | None:
        """If `op` projects the output of heads: the value from which each one's share can be had."""
        if op not in self._headed:
            return None
        result = op.sibling("hook_result")
        return result if result in self._patched else op.inputs[0]

    def _written(self, op: ops.Op, along: Array, values: Mapping[str, Array]) -> Iterator[Part]:
        block = f"block {op.block}"
        if op.role == "embedding" or op.role == "position":
            yield _part(op.role, op.role, op, along @ values[op.name])
        elif isinstance(op, ops.Linear) and (source := self._by_head(op)):
            back = np.einsum("o,oi->i", along, self._weights.stored(op.weight)) if source in op.inputs else along
            value = values[source].reshape(self._headed[op], -1)
            shares = (value * back.reshape(-1, value.shape[1])).sum(1)
            for head, share in enumerate(shares):
                yield _part(f"{block} head {head}", "head", op, share, head)
            if op.bias:
                yield _part(f"{block} attention bias", "bias", op, along @ self._weights.stored(op.bias))
        elif op.role == "layer_embedding":
            yield _part(f"{block} embedding", "embedding", op, along @ values[op.name])
        elif op.role == "mlp_update":
            yield _part(f"{block} feed-forward", "mlp", op, along @ values[op.name])
        else:
            yield _part(f"{block} mixer", "mixer", op, along @ values[op.name])


def _terms(op: ops.Op) -> tuple[str, ...]:
    """The inputs that an operation is linear in."""
    return op.inputs if isinstance(op, ops.Add) else op.inputs[:1]


def _place(weight: str) -> str:
    """blocks.3.ln1.bias → block 3 ln1"""
    return weight.rpartition(".")[0].replace("blocks", "block").replace(".", " ")


def _part(label: str, kind: Kind, op: ops.Op, value: Array, head: int | None = None) -> Part:
    return Part(label, kind, op.block, head, float(value))
