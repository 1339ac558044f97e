"""A plan cut into stages that calibration runs one at a time: each attention or MLP layer, and the head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nextoken.graph import ops
from nextoken.graph.plan import Plan


@dataclass(frozen=True)
class Stage:
    """Operations that need only `entries` from those before them. Those after need only what is `carried`."""

    entries: tuple[ops.Op, ...]
    ops: tuple[ops.Op, ...]
    carried: tuple[str, ...]  # the residual stream, and any values that several blocks read

    def plan(self, whole: Plan, taps: Sequence[str]) -> Plan:
        """What it takes to compute the taps."""
        needed = set(taps)
        for op in reversed(self.ops):
            if op.name in needed:
                needed.update(op.inputs)
        given = [ops.Given(entry.name, (), entry.shape, entry.name, "add") for entry in self.entries]
        return Plan(tuple(op for op in (*given, *self.ops) if op.name in needed), whole.weights, tuple(taps))


def stages(plan: Plan) -> Iterator[Stage]:
    cuts = list(_cuts(plan))
    members = [_with_cache_writes(plan, plan.ops[start:stop]) for start, stop in pairwise([0, *cuts])]
    needs = [{name for op in each for name in op.inputs} - {op.name for op in each} for each in members]
    for index, (stop, each) in enumerate(zip(cuts, members, strict=True)):
        later = set[str]().union(*needs[index + 1 :])
        entries = tuple(plan.named[name] for name in sorted(needs[index]))
        yield Stage(entries, each, tuple(op.name for op in plan.ops[:stop] if op.name in later))


def _cuts(plan: Plan) -> Iterator[int]:
    """Where a block carries on nothing but the residual stream: after each attention or MLP layer."""
    last_read = {(name, op.block): index for index, op in enumerate(plan.ops) for name in op.inputs}
    start = reach = 0
    for index, op in enumerate(plan.ops):
        members = plan.ops[start : index + 1]
        summed = isinstance(op, ops.Add) and reach <= index and any(isinstance(each, ops.Linear) for each in members)
        if summed or op is plan.ops[-1]:
            yield (start := index + 1)
        reach = max(reach, last_read.get((op.name, op.block), 0))


def _with_cache_writes(plan: Plan, members: tuple[ops.Op, ...]) -> tuple[ops.Op, ...]:
    """Texts take turns in one cache, so a stage that reads an earlier layer's keys and values writes them again."""
    read = (plan.named[name] for op in members for name in op.inputs)
    return (*(op for op in read if isinstance(op, ops.KvWrite) and op not in members), *members)
