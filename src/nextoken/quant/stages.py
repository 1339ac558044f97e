"""A plan cut into stages that calibration runs one at a time: each attention or MLP layer, and the head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nextoken.graph import ops
from nextoken.graph.plan import Plan


@dataclass(frozen=True)
class Stage:
    """Operations that need only `entry` from those before them, and give only `exit` to those after."""

    entry: ops.Op | None
    ops: tuple[ops.Op, ...]

    @property
    def exit(self) -> str:
        return self.ops[-1].name

    def plan(self, whole: Plan, taps: Sequence[str]) -> Plan:
        """What it takes to compute the taps."""
        needed = set(taps)
        for op in reversed(self.ops):
            if op.name in needed:
                needed.update(op.inputs)
        members = [op for op in self.ops if op.name in needed]
        if entry := self.entry:
            members.insert(0, ops.Given(entry.name, (), entry.shape, entry.name, "add"))
        return Plan(tuple(members), whole.weights, tuple(taps))


def stages(plan: Plan) -> Iterator[Stage]:
    """Cut the plan where the residual stream is all that is carried on: after each attention or MLP layer."""
    last_read = {name: index for index, op in enumerate(plan.ops) for name in op.inputs}
    start = reach = 0
    for index, op in enumerate(plan.ops):
        members = plan.ops[start : index + 1]
        summed = isinstance(op, ops.Add) and reach <= index and any(isinstance(each, ops.Linear) for each in members)
        if summed or op is plan.ops[-1]:
            yield Stage(plan.ops[start - 1] if start else None, members)
            start = index + 1
        reach = max(reach, last_read.get(op.name, 0))
