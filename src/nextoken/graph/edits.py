"""Taps and patches are edits of the plan, so they work on every back end and cost nothing when absent."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

from nextoken.errors import OptionError
from nextoken.graph import ops
from nextoken.graph.backward import differentiate
from nextoken.graph.backward_ops import GRADIENT
from nextoken.graph.head_inputs import with_head_inputs
from nextoken.graph.patches import AffinePatch, PatchFunction, Site
from nextoken.graph.plan import Plan

RAW = "@raw"  # after a patched value's name: what it was before the patch
PICKED = "@picked"  # after a value's name: its rows for the tokens whose output is wanted
OUTPUT = "@output"  # a second name for the output, where it needs rows of its own
TAIL = "@tail"  # after a tap's name: its rows from `Edits.taps_from` on


@dataclass(frozen=True)
class Edits:
    """What a sequence wants of the plan. Sequences with equal edits can share a step."""

    taps: tuple[str, ...] = ()  # one that ends in GRADIENT adds a backward pass
    called: frozenset[str] = frozenset()  # values that a Python function replaces; it sees a prompt whole
    unfused: frozenset[str] = frozenset()  # values that fused attention never forms, and a built-in patch replaces
    start_at: str | None = None  # a value given whole by an `AffinePatch`'s `add`; nothing before it runs
    stop_at: str | None = None  # a value, not a grid, that is the output in place of the model's own
    taps_from: int = 0  # the taps' earlier rows are not kept, nor formed if avoidable
    bidirectional: bool = False

    @cached_property
    def gradients(self) -> tuple[str, ...]:
        """The values whose gradients are tapped."""
        return tuple(name.removesuffix(GRADIENT) for name in self.taps if name.endswith(GRADIENT))

    @property
    def whole(self) -> bool:
        """The prompt must run in one step, since a Python patch, a gradient or attention looks at later tokens."""
        return bool(self.called or self.gradients or self.bidirectional)


class Editor:
    """Knows the hooks in one model's plan, and makes the plans that back ends run."""

    def __init__(self, plan: Plan, identity: str | None = None) -> None:
        self._plan, self._identity = plan, identity
        self._prepared: dict[tuple[Edits, frozenset[str]], Plan] = {}
        self.hooks: Mapping[str, ops.Op] = {
            op.name: op for op in _unfused(plan.ops, ()) if op.name.rpartition(".")[2].startswith("hook_")
        }

    def match(self, patterns: Iterable[str], option: str = "taps") -> tuple[str, ...]:
        """The hooks that the names or globs stand for, in running order."""
        return matching(self.hooks, patterns, option)

    def op(self, name: str) -> ops.Op:
        """The operation that makes a value, hook or not."""
        return self.hooks.get(name) or self._plan.named[name.removesuffix(RAW)]

    def row_shape(self, name: str, positions: int) -> tuple[int, ...]:
        """One token's share of a value, in a sequence of so many positions."""
        op = self.op(name)
        op = self.op(op.inputs[0]) if isinstance(op, ops.Softmax) else op
        return (op.attention.heads, positions) if isinstance(op, ops.Scores) else op.shape

    def site(self, name: str, prompt_tokens: int, reach: int) -> Site:
        return Site(name, self.row_shape(name, reach), self.op(name).is_grid, prompt_tokens, reach, self._identity)

    def edits(
        self,
        taps: tuple[str, ...],
        patches: Mapping[str, PatchFunction],
        start_at: str | None = None,
        stop_at: str | None = None,
    ) -> Edits:
        called = frozenset(name for name, patch in patches.items() if not isinstance(patch, AffinePatch))
        # Feeding such a value back changes the arithmetic for a whole step.
        unfused = frozenset(name for name in patches if name not in self._plan.named)
        return Edits(taps, called, unfused - called, start_at, stop_at, bidirectional=self._plan.bidirectional)

    def prepare(self, edits: Edits, patched: frozenset[str] = frozenset()) -> Plan:
        """The plan for a step whose sequences have `edits`, and between them patch the values in `patched`."""
        key = (edits, patched)
        if key not in self._prepared:
            if len(self._prepared) >= 64:
                self._prepared.clear()
            plan = _edited(self._plan, edits, patched)
            self._prepared[key] = differentiate(plan, edits.gradients) if edits.gradients else plan
        return self._prepared[key]


def matching(known: Collection[str], patterns: Iterable[str], option: str = "taps") -> tuple[str, ...]:
    """The known names that the names or globs stand for, in their own order. Each must match something."""
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise OptionError(f"{option} are named by strings, not by {pattern!r}.", option)
        names = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
        if not names:
            near = get_close_matches(pattern.replace("*", "0"), known, n=3, cutoff=0.3) or [*known][:3]
            raise OptionError(f"No value is named {pattern!r}. Near names: {', '.join(near)}.", option)
        found.update(names)
    return tuple(name for name in known if name in found)


def _edited(plan: Plan, edits: Edits, patched: Collection[str]) -> Plan:
    graph = list(_patched(_unfused(plan.ops, {*patched, *edits.gradients}), edits, patched))
    taps, output = tuple(name for name in edits.taps if not name.endswith(GRADIENT)), edits.stop_at or plan.output
    path = _ancestors(graph, [output] if output else taps)
    wanted = _ancestors(graph, [*taps, *patched, *edits.gradients])
    graph = [op for op in graph if op.name in path or op.name in wanted]
    if edits.taps_from:
        graph, taps = list(_tails(graph, path, edits)), tuple(name + TAIL for name in taps)
    else:  # what is only tapped goes last, where it interrupts nothing
        graph.sort(key=lambda op: op.name not in path)
    whole = _ancestors(graph, [*taps, *(op.name for op in graph if not op.skips_rows)])
    if output in whole:  # it is formed for every token, and returned only for some
        graph.append(ops.Alias(OUTPUT, (output,), next(op.shape for op in graph if op.name == output)))
        output = OUTPUT
    return Plan(tuple(_narrowed(graph, whole)), plan.weights, taps, output)


def _unfused(graph: Iterable[ops.Op], patched: Collection[str]) -> Iterator[ops.Op]:
    """Add the values that fused attention never forms. They are fed back only if they are patched."""
    heads: dict[int | None, int] = {}  # of each block that attends
    for op in with_head_inputs(graph, patched):
        if isinstance(op, ops.Attend):
            heads[op.block] = op.attention.heads
            q, keys, values = op.inputs
            scores, pattern = op.sibling("hook_attn_scores"), op.sibling("hook_pattern")
            yield ops.Scores(scores, (q, keys), (), op.layer, op.attention, block=op.block)
            yield ops.Softmax(pattern, (scores,), (), block=op.block)
            if scores in patched or pattern in patched:
                op = ops.Mix(op.name, (pattern, values), op.shape, op.layer, op.attention, block=op.block)
        elif isinstance(op, ops.Linear) and op.role == "output" and op.block in heads:
            result = op.sibling("hook_result")
            yield ops.HeadResults(result, op.inputs, (heads[op.block], op.width), op.weight, block=op.block)
            if result in patched:
                op = ops.SumHeads(op.name, (result,), op.shape, op.bias, block=op.block)
        yield op


def _patched(graph: Iterable[ops.Op], edits: Edits, patched: Collection[str]) -> Iterator[ops.Op]:
    """The patched value takes over the name, so that everything later reads it."""
    for op in graph:
        name, shape = op.name, op.shape
        if name == edits.start_at:
            yield ops.Given(name, (), shape, name, "add")
        elif name in edits.called or name in edits.unfused:
            yield replace(op, name=name + RAW)
            yield ops.Patch(name, (name + RAW,), shape, name, op.attention if isinstance(op, ops.Scores) else None)
        elif name in patched:
            yield replace(op, name=name + RAW)
            yield ops.Given(f"{name}@keep", (), shape, name, "keep")
            yield ops.Given(f"{name}@add", (), shape, name, "add")
            yield ops.Mask(f"{name}@kept", (name + RAW, f"{name}@keep"), shape)
            yield ops.Add(name, (f"{name}@kept", f"{name}@add"), shape)
        else:
            yield op


def _tails(graph: list[ops.Op], path: Collection[str], edits: Edits) -> Iterator[ops.Op]:
    """Cut each tap down as soon as it is made, and form attention's own values for the kept rows alone."""
    shortened = {
        op.name for op in graph if isinstance(op, ops.Scores | ops.Softmax | ops.HeadResults) and op.name not in path
    }
    cut = {*edits.taps, *(op.inputs[0] for op in graph if op.name in shortened)}
    for op in graph:
        if op.name in shortened:
            yield replace(op, name=op.name + TAIL, inputs=(op.inputs[0] + TAIL, *op.inputs[1:]))
        else:
            yield op
            if op.name in cut:
                yield ops.Tail(op.name + TAIL, (op.name,), op.shape, edits.taps_from)


def _ancestors(graph: list[ops.Op], names: Iterable[str]) -> set[str]:
    found = set(names)
    for op in reversed(graph):
        if op.name in found:
            found.update(op.inputs)
    return found


def _narrowed(graph: list[ops.Op], whole: Collection[str]) -> Iterator[ops.Op]:
    """Only the values in `whole` need every token. For the rest, only tokens whose output is wanted go on."""
    shapes = {op.name: op.shape for op in graph}
    picked: set[str] = set()
    for op in graph:
        if op.name not in whole:
            for name in op.inputs:
                if name in whole and name not in picked:
                    picked.add(name)
                    yield ops.Pick(name + PICKED, (name,), shapes[name])
            op = replace(op, inputs=tuple(name + PICKED if name in whole else name for name in op.inputs))
        yield op
