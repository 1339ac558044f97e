"""Running a model whose weights are still being prepared: to write sample text, and to read it a stage at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.backends.base import Output, Segment
from nextoken.backends.cache import pages_for
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kv_cache import KvCache, cache_layout
from nextoken.backends.cpu.runtime.thread_pool import ThreadPool
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph import ops
from nextoken.graph.patches import AffinePatch
from nextoken.graph.plan import LOGITS, Plan

_BIN = 256  # a draw picks among bins of so many tokens, then within one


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
        nodes = [op for op in self.ops if op.name in needed]
        if entry := self.entry:
            nodes.insert(0, ops.Given(entry.name, (), entry.shape, entry.name, "add"))
        nodes.append(ops.Pick(LOGITS, (nodes[-1].name,), nodes[-1].shape))  # every plan has logits; none are asked for
        return Plan(tuple(nodes), whole.weights, tuple(taps))


def stages(plan: Plan) -> Iterator[Stage]:
    """Cut the plan where the residual stream is all that is carried on: after each attention or feed-forward layer."""
    last_read = {name: index for index, op in enumerate(plan.ops) for name in op.inputs}
    start = reach = 0
    for index, op in enumerate(plan.ops):
        nodes = plan.ops[start : index + 1]
        summed = isinstance(op, ops.Add) and reach <= index and any(isinstance(each, ops.Linear) for each in nodes)
        if summed or op is plan.ops[-1]:
            yield Stage(plan.ops[start - 1] if start else None, nodes)
            start = index + 1
        reach = max(reach, last_read.get(op.name, 0))


@dataclass(frozen=True)
class _Rows(AffinePatch):
    rows: Floats

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        add[...] = self.rows


class Rehearsal:
    """A back end of its own, with room for a few `sequences` of `length` tokens."""

    def __init__(self, plan: Plan, store: Store, isa: Isa, threads: int, length: int, sequences: int) -> None:
        self._plan, self._length, self._pages = plan, length, pages_for(length)
        cache = KvCache(plan, True, cache_layout(plan, True, length, 0).for_sequences(sequences, length))
        self._backend = CpuBackend(plan, "q4", store, cache, ThreadPool(threads, isa), isa)

    def _segment(self, slot: int, ids: Ints, start: int, outputs: int) -> Segment:
        pages = range(slot * self._pages, (slot + 1) * self._pages)
        return Segment(ids.tolist(), start, (pages, pages, [slot]), outputs)

    def write(self, seeds: Ints, tick: Callable[[int], None]) -> Ints:
        """A text for each seed: a random first token, and the model's own unfiltered draws from there on."""
        chances = np.array([np.random.default_rng(seed).random(self._length) for seed in seeds])
        ids = (chances * self._plan.named[LOGITS].width).astype(np.int64)
        for at in range(self._length - 1):
            segments = [self._segment(slot, row[at : at + 1], at, 1) for slot, row in enumerate(ids)]
            for slot, output in enumerate(self._backend.step(self._plan, segments)):
                ids[slot, at + 1] = _draw(output.logits[0], chances[slot, at + 1])
            tick(at + 2)
        return ids

    def read(self, plan: Plan, texts: Ints, entry: ops.Op | None, given: Sequence[Floats]) -> list[Output]:
        """Run a stage's plan on some texts, each with its rows of the stage's entry."""
        segments = [self._segment(slot, ids, 0, 0) for slot, ids in enumerate(texts)]
        if entry:
            for segment, rows in zip(segments, given, strict=True):
                segment.patches = {entry.name: _Rows(rows)}
        return self._backend.step(plan, segments)


def sequence_bytes(plan: Plan, length: int) -> int:
    """Of cache."""
    return cache_layout(plan, True, length, 0).sequence_bytes(length)


def _draw(logits: Floats, chance: float) -> int:
    odds = np.exp(logits - logits.max())
    bins = np.add.reduceat(odds, np.arange(0, len(odds), _BIN)).cumsum(dtype=np.float64)
    point = chance * bins[-1]
    chosen = int((bins[:-1] <= point).sum())
    within = odds[chosen * _BIN : (chosen + 1) * _BIN].cumsum() + (bins[chosen - 1] if chosen else 0)
    return chosen * _BIN + int((within[:-1] <= point).sum())
