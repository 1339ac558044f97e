"""Taps and patches are edits of the plan, so they work on every back end and cost nothing when absent."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from nextoken.errors import OptionError
from nextoken.graph import ops
from nextoken.graph.patches import AffinePatch, PatchFunction, Site, is_grid
from nextoken.graph.plan import LOGITS, Plan

RAW = "@raw"  # after a patched value's name: what it was before the patch
TAIL = "@tail"  # after a tap's name: its rows from `Edits.taps_from` on


@dataclass(frozen=True)
class Edits:
    """What a sequence wants of the plan. Sequences with equal edits can share a step."""

    taps: tuple[str, ...] = ()
    called: frozenset[str] = frozenset()  # values that a Python function replaces; it sees a prompt whole
    unfused: frozenset[str] = frozenset()  # values that fused attention never forms, and a built-in patch replaces
    entry: str | None = None  # a value given whole by an `AffinePatch`'s `add`; nothing before it runs
    taps_from: int = (
        0  # for a step that cannot start here: the taps' earlier rows are not kept, nor formed if avoidable
    )


class Editor:
    """Knows the names in one model's plan, and makes the plans that back ends run."""

    def __init__(self, plan: Plan, identity: str | None = None) -> None:
        self._plan, self._identity = plan, identity
        self._prepared: dict[tuple[Edits, frozenset[str]], Plan] = {}
        self.hooks: Mapping[str, ops.Op] = {
            op.name: op for op in _opened(plan.ops, ()) if op.name.rpartition(".")[2].startswith("hook_")
        }

    def match(self, patterns: Iterable[str], option: str = "taps") -> tuple[str, ...]:
        """The hooks that the names or globs stand for, in running order."""
        return matching(self.hooks, patterns, option)

    def row_shape(self, name: str, positions: int) -> tuple[int, ...]:
        """One token's share of a value, in a sequence of so many positions."""
        if is_grid(name):
            return self.hooks[f"{name.rpartition('.')[0]}.hook_result"].shape[0], positions
        return (self.hooks.get(name) or self._plan.named[name.removesuffix(RAW)]).shape

    def site(self, name: str, prompt_tokens: int, reach: int) -> Site:
        return Site(name, self.row_shape(name, reach), prompt_tokens, reach, self._identity)

    def edits(self, taps: tuple[str, ...], patches: Mapping[str, PatchFunction], entry: str | None = None) -> Edits:
        called = frozenset(name for name, patch in patches.items() if not isinstance(patch, AffinePatch))
        # Feeding such a value back changes the arithmetic for a whole step.
        unfused = frozenset(name for name in patches if name not in self._plan.named)
        return Edits(taps, called, unfused - called, entry)

    def prepare(self, edits: Edits, patched: frozenset[str] = frozenset()) -> Plan:
        """The plan for a step whose sequences have `edits`, and between them patch the values in `patched`."""
        key = (edits, patched)
        if key not in self._prepared:
            if len(self._prepared) >= 64:
                self._prepared.clear()
            nodes = list(_patched(_opened(self._plan.ops, patched), edits, patched))
            path = _ancestors(nodes, [LOGITS])
            wanted = _ancestors(nodes, [*edits.taps, *patched])
            nodes, taps = [op for op in nodes if op.name in path or op.name in wanted], edits.taps
            if edits.taps_from:
                nodes, taps = list(_tails(nodes, path, edits)), tuple(name + TAIL for name in taps)
            else:  # what is only looked at goes last, where it interrupts nothing
                nodes.sort(key=lambda op: op.name not in path)
            self._prepared[key] = Plan(tuple(_narrowed(nodes, taps)), self._plan.weights, taps, self._plan.output)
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


def _opened(nodes: Iterable[ops.Op], patched: Collection[str]) -> Iterator[ops.Op]:
    """Add the values that fused attention never forms. They are fed back only if they are patched."""
    attended: dict[str, ops.Attend] = {}
    for op in nodes:
        at = op.name.rpartition(".")[0]
        if isinstance(op, ops.Attend):
            attended[op.name] = op
            q, keys, values = op.inputs
            scores, pattern = f"{at}.hook_attn_scores", f"{at}.hook_pattern"
            yield ops.Scores(scores, (q, keys), (), op.layer, op.attention)
            yield ops.Softmax(pattern, (scores,), ())
            if scores in patched or pattern in patched:
                op = ops.Mix(op.name, (pattern, values), op.shape, op.layer, op.attention)
        elif isinstance(op, ops.Linear) and op.name == f"{at}.out" and (z := attended.get(f"{at}.hook_z")):
            result = f"{at}.hook_result"
            yield ops.HeadResults(result, op.inputs, (z.attention.heads, op.width), op.weight)
            if result in patched:
                op = ops.SumHeads(op.name, (result,), op.shape, op.bias)
        yield op


def _patched(nodes: Iterable[ops.Op], edits: Edits, patched: Collection[str]) -> Iterator[ops.Op]:
    """The patched value takes over the name, so that everything later reads it."""
    for op in nodes:
        name, shape = op.name, op.shape
        if name == edits.entry:
            yield ops.Given(name, (), shape, name, "add")
        elif name in edits.called or name in edits.unfused:
            yield replace(op, name=name + RAW)
            yield ops.Patch(name, (name + RAW,), shape, name)
        elif name in patched:
            yield replace(op, name=name + RAW)
            yield ops.Given(f"{name}@keep", (), shape, name, "keep")
            yield ops.Given(f"{name}@add", (), shape, name, "add")
            yield ops.Multiply(f"{name}@kept", (name + RAW, f"{name}@keep"), shape)
            yield ops.Add(name, (f"{name}@kept", f"{name}@add"), shape)
        else:
            yield op


def _tails(nodes: list[ops.Op], path: Collection[str], edits: Edits) -> Iterator[ops.Op]:
    """Cut each tap down as soon as it is made, and form attention's own values for the kept rows alone."""
    shortened = {
        op.name for op in nodes if isinstance(op, ops.Scores | ops.Softmax | ops.HeadResults) and op.name not in path
    }
    cut = {*edits.taps, *(op.inputs[0] for op in nodes if op.name in shortened)}
    for op in nodes:
        if op.name in shortened:
            yield replace(op, name=op.name + TAIL, inputs=(op.inputs[0] + TAIL, *op.inputs[1:]))
        else:
            yield op
            if op.name in cut:
                yield ops.Tail(op.name + TAIL, (op.name,), op.shape, edits.taps_from)


def _ancestors(nodes: list[ops.Op], names: Iterable[str]) -> set[str]:
    found = set(names)
    for op in reversed(nodes):
        if op.name in found:
            found.update(op.inputs)
    return found


def _narrowed(nodes: list[ops.Op], taps: Iterable[str]) -> Iterator[ops.Op]:
    """After the last attention no token affects another, so only those whose logits are wanted go on."""
    whole = _ancestors(nodes, [*taps, *(op.name for op in nodes if not op.skips_rows)])
    shapes = {op.name: op.shape for op in nodes}
    picked: set[str] = set()
    for op in nodes:
        if op.name not in whole:
            for name in op.inputs:
                if name in whole and name not in picked:
                    picked.add(name)
                    yield ops.Pick(f"{name}@picked", (name,), shapes[name])
            op = replace(op, inputs=tuple(f"{name}@picked" if name in whole else name for name in op.inputs))
        yield op
