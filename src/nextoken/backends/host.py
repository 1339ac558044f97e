"""The host fallback: operations that have no kernel are computed by the reference, between native calls."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.base import Backend, Segment
from nextoken.backends.reference import evaluate
from nextoken.graph import ops
from nextoken.graph.backward_ops import UnfusedBackwardOp
from nextoken.graph.plan import Plan

ON_HOST = (
    ops.Scores, ops.Softmax, ops.Mix, ops.HeadResults, ops.SumHeads, ops.Repeat, ops.HeadLinear,
    ops.Patch, ops.Given, ops.Tail, UnfusedBackwardOp,
)  # fmt: skip


class Host:
    """For one step. A value is a list, with each segment's rows."""

    def __init__(self, plan: Plan, backend: Backend, segments: Sequence[Segment]) -> None:
        self._plan, self._backend, self._segments = plan, backend, segments
        self.values: dict[str, list[Floats]] = {}  # those that no kernel reads, until their last use

    def run(self, op: ops.Op, read: Callable[[str], list[Floats]], keep: bool) -> list[Floats]:
        """`read` fetches an input that is not among `values`. With `keep`, the result joins them."""
        inputs = [self.values.get(name) or read(name) for name in op.inputs]
        if (results := self._backend.host_kernel(op, inputs, self._segments)) is None:
            with np.errstate(all="ignore"):
                each = zip(self._segments, *inputs, strict=True)
                results = [evaluate(op, rows, segment, self._backend) for segment, *rows in each]
        if keep:
            self.values[op.name] = results
        for name in self._plan.last_uses.get(op.name, ()):
            self.values.pop(name, None)
        return results


def by_segment(rows: Array, segments: Sequence[Segment], picked: bool) -> list[Floats]:
    """Views of a value that has a row for each token or, if `picked`, for each whose logits are wanted."""
    counts = (segment.outputs if picked else len(segment.ids) for segment in segments)
    return [rows[start:stop] for start, stop in pairwise([0, *accumulate(counts)])]
