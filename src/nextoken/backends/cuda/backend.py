"""The `cuda` back end's step: weights and a KV cache on the device, and a program for each plan and size of step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from nextoken.arrays import Floats
from nextoken.backends.base import Backend, Output, Segment
from nextoken.backends.batch import Batch
from nextoken.backends.cache import Kind
from nextoken.backends.cuda import tiles
from nextoken.backends.cuda.batch import BatchTables
from nextoken.backends.cuda.device import Device
from nextoken.backends.cuda.kv_cache import KvCache, Part
from nextoken.backends.cuda.lowering import Lowering
from nextoken.backends.cuda.program import Program
from nextoken.backends.cuda.store import Store
from nextoken.graph import ops
from nextoken.graph.plan import Plan

MAX_PROGRAMS = 32
PROGRAM_BYTES = 1 << 30  # what programs that are not running may keep


class CudaBackend(Backend):
    name = "cuda"
    chunk = 2048

    def __init__(self, device: Device, plan: Plan, store: Store, cache: KvCache) -> None:
        self.device, self.store, self.cache = device, store, cache
        self.precision, self.weight_bytes = store.precision, store.size
        self.layout = cache.layout
        self._vocabulary = plan.vocabulary
        self._step_bytes = sum(store.matrices[op.weight].size for op in plan.ops if isinstance(op, ops.Linear))
        self._programs: dict[tuple[Plan, bool, tuple[int, ...]], Program] = {}

    def step(self, plan: Plan, segments: Sequence[Segment]) -> list[Output]:
        with self._working("this step"):
            # Decode and prefill run apart, so that a token's arithmetic does not depend on its batch mates.
            phases = ([segment for segment in segments if segment.decode == decode] for decode in (True, False))
            outputs: dict[int, Output] = {}
            for group in filter(None, phases):
                outputs.update(zip(map(id, group), self._run(plan, group), strict=True))
            return [outputs[id(segment)] for segment in segments]

    def _run(self, plan: Plan, segments: Sequence[Segment]) -> list[Output]:
        tables = BatchTables(
            Batch(segments, self._vocabulary, self.layout, self.tree_room), tiles.span(self.precision == "exact")
        )
        return self._program(plan, segments[0].decode, tables.capacities).run(self, tables)

    def _program(self, plan: Plan, decode: bool, capacities: tuple[int, ...]) -> Program:
        programs, key = self._programs, (plan, decode, capacities)
        if not (program := programs.pop(key, None)):
            while len(programs) >= MAX_PROGRAMS or sum(it.size for it in programs.values()) > PROGRAM_BYTES:
                del programs[next(iter(programs))]
            lowering = Lowering(plan, self.store, self.cache, decode)
            try:
                program = Program(self.device, lowering, capacities)
            except torch.OutOfMemoryError:
                programs.clear()
            program = program or Program(self.device, lowering, capacities)
        programs[key] = program
        return program

    def copy_block(self, kind: Kind, source: int, target: int) -> None:
        with self._working("a page"):
            self.cache.memories[kind][target].copy_(self.cache.memories[kind][source])

    def kv_read(self, op: ops.CacheOp, part: Part, segment: Segment) -> Floats:
        with self._working("a copy of one layer's cache"):
            return self.cache.kv_read(op, part, segment)

    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        with self._working(f"a copy of {name}"):
            return self.store.floats(name, start, stop)

    def _working(self, what: str) -> AbstractContextManager[None]:
        return self.device.working(
            what, "Use a shorter prompt or fewer taps, or load the model with lower cache_bytes."
        )

    def describe(self) -> dict[str, Any]:
        return {
            **super().describe(),
            "gpu": f"{self.device.name} (this back end is untested on hardware)",
            "kernels": "triton",
            "cache_format": str(self.store.dtype).removeprefix("torch."),
            "step_bytes": self._step_bytes,
        }
