"""The backward pass, derived from a plan by reverse-mode differentiation: one rule for each operation.

The result is another plan: the forward operations, and then those that take the metric's gradient back to the values
that were asked for. A step must hold each sequence up to its last token. It need not hold the start: a gradient
depends on earlier positions only through the cache.
"""

from collections.abc import Sequence
from dataclasses import replace

from nextoken.errors import OptionError
from nextoken.graph import backward_ops as back
from nextoken.graph import ops
from nextoken.graph.backward_ops import GRADIENT
from nextoken.graph.plan import Plan


def differentiate(plan: Plan, wanted: Sequence[str]) -> Plan:
    """The plan with a tap `name + GRADIENT` for each wanted value."""
    assert plan.output, "a metric needs an output"
    needed = set(wanted)  # the gradient goes back no further than these
    for op in plan.ops:
        if not needed.isdisjoint(op.inputs):
            needed.add(op.name)

    tape = _Tape(plan)
    gradients = {plan.output: tape.record(back.Seed("", (plan.output,), plan.named[plan.output].shape))}
    for op in reversed(plan.ops):
        for index, name in enumerate(op.inputs):
            if name in needed and op.name in gradients:
                term = tape.rule(op, index, gradients[op.name])
                gradients[name] = tape.add(gradients[name], term) if name in gradients else term
    for name in wanted:
        unread = ops.Scale("", (name,), plan.named[name].shape, 0.0)  # as a norm is, when a patch replaces its readers
        tape.tap(name, gradients.get(name) or tape.record(unread))
    taps = *plan.taps, *(name + GRADIENT for name in wanted)
    return replace(plan, ops=(*plan.ops, *tape.named.values()), taps=taps)


class _Tape:
    """The backward operations so far. They are given with no name, and one that is given twice is recorded once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._names: dict[ops.Op, str] = {}
        self.named: dict[str, ops.Op] = {}

    def record(self, op: ops.Op, name: str = "") -> str:
        name = name or self._names.setdefault(op, f"{GRADIENT}.{len(self.named)}")
        self.named[name] = replace(op, name=name)
        return name

    def add(self, first: str, second: str) -> str:
        return self.record(ops.Add("", (first, second), self.named[first].shape))

    def tap(self, name: str, gradient: str) -> None:
        """Name a value's gradient, with a row for every token."""
        value = self._plan.named[name]
        term: ops.Op = ops.Alias("", (gradient,), value.shape)
        if value.is_grid:  # it has no buffer for an alias to share
            term = ops.Tail("", (gradient,), (), start=0)
        elif name in self._plan.picked:
            term = back.PickBackward("", (gradient,), value.shape)
        self.record(term, name + GRADIENT)

    def rule(self, op: ops.Op, index: int, dy: str) -> str:
        """What `op` adds to the gradient of its input `index`, given that of its result."""
        x, inputs = op.inputs[0], op.inputs
        source = self._plan.named[inputs[index]]
        shape = self._plan.named[source.inputs[0]].shape if isinstance(source, ops.KvWrite) else source.shape
        term: ops.Op
        match op:
            case ops.Alias() if op.shape != shape:
                term = ops.Alias("", (dy,), shape)
            case ops.Alias() | ops.Add() | ops.KvWrite():
                return dy
            case ops.Slice():
                term = back.SliceBackward("", (dy,), shape, op.index)
            case ops.Scale():
                term = ops.Scale("", (dy,), shape, op.factor)
            case ops.Multiply():
                term = ops.Multiply("", (dy, inputs[1 - index]), shape)
            case ops.Mask():
                term = ops.Mask("", (dy, inputs[1]), shape)
            case ops.Affine():
                term = ops.Affine("", (dy,), shape, op.gain, None, op.offset)
            case ops.Normalise() if index == 0:  # centring and dividing are their own transposes
                term = ops.Normalise("", (dy, inputs[1]), shape, op.norm)
            case ops.Normalise():
                term = back.DivisorBackward("", (dy, op.name, inputs[1]), shape)
            case ops.NormScale():
                term = back.NormScaleBackward("", (dy, x, op.name), shape, op.norm)
            case ops.Linear():
                term = back.LinearBackward("", (dy,), shape, op.weight)
            case ops.Activate():
                term = back.ActivateBackward("", (dy, x), shape, op.function)
            case ops.Rotate():
                term = back.RotateBackward("", (dy,), shape, op.rotary)
            case ops.Attend(attention=spec):
                firsts = 0, spec.heads, spec.heads + spec.kv_heads
                whole = spec.heads + 2 * spec.kv_heads, spec.head_width
                heads = self.record(back.AttendBackward("", (dy, *inputs), whole, op.layer, spec))
                term = back.SomeHeads("", (heads,), shape, firsts[index])
            case ops.Pick():
                term = back.PickBackward("", (dy,), shape)
            case ops.Patch():
                term = back.PatchBackward("", (dy,), shape, op.target)
            case ops.Scores():
                reads = dy, op.name, *inputs
                term = back.ScoresBackward("", reads, shape, op.layer, op.attention, "keys" if index else "queries")
            case ops.Softmax():
                term = back.SoftmaxBackward("", (dy, op.name), shape)
            case ops.Mix():
                reads = dy, *inputs
                term = back.MixBackward("", reads, shape, op.layer, op.attention, "values" if index else "pattern")
            case ops.HeadResults():
                term = back.HeadResultsBackward("", (dy,), shape, op.weight)
            case ops.SumHeads():
                term = back.SumHeadsBackward("", (dy,), shape)
            case ops.HeadLinear():
                term = back.HeadLinearBackward("", (dy,), shape, op.weight)
            case ops.Repeat():
                term = back.RepeatBackward("", (dy,), shape)
            case _:
                raise OptionError(f"Gradients cannot pass through {op.name}: {type(op).__name__} has no backward rule.")
        return self.record(term)
