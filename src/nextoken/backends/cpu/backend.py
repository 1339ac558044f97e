"""The `cpu` back end: packed weights, a cache, threads, and a program for each plan."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from nextoken import plan as p
from nextoken.arrays import Floats
from nextoken.backends.base import Backend, Output, Segment
from nextoken.backends.batch import Batch
from nextoken.backends.cache import Kind
from nextoken.backends.cpu.allocation import reserve
from nextoken.backends.cpu.batch import BatchTables
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.jobs import Fixed
from nextoken.backends.cpu.kernels import attention, experts
from nextoken.backends.cpu.kvcache import KvCache
from nextoken.backends.cpu.layouts import round_up
from nextoken.backends.cpu.lowering import Lowering
from nextoken.backends.cpu.program import Arena, Program
from nextoken.backends.cpu.store import Store
from nextoken.backends.cpu.threads import Crew

STEP_WEIGHTS = 25 * 10**10  # tokens × weights in one step: about a second at most, so that Ctrl-C is heard
PROGRAMS = 32


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, plan: p.Plan, precision: str, store: Store, cache: KvCache, crew: Crew, isa: Isa) -> None:
        self.precision, self.store, self.cache, self.crew, self.isa = precision, store, cache, crew, isa
        self.layout, self.weight_bytes = cache.layout, store.memory.nbytes
        self._experts = [(store.matrices[op.weights[0]], op) for op in plan.ops if isinstance(op, p.ExpertLinear)]
        self._products = [store.matrices[op.weight] for op in plan.ops if isinstance(op, p.Linear)]
        tokens = STEP_WEIGHTS // sum(matrix.rows * matrix.width for matrix in self._products)
        self.chunk = min(max(round_up(tokens, 96), 96), 512)
        self._vocabulary = plan.named[p.LOGITS].width

        attends = [
            (cache.head(op), op.attention.heads // op.attention.kv_heads) for op in plan.ops if isinstance(op, p.Attend)
        ]
        self._span = min((attention.span_tokens(group) for _, group in attends), default=self.chunk)
        workspaces = [attention.workspace_bytes(*shape) for shape in attends]
        workspaces += [experts.workspace_bytes(matrix.form, matrix.width) for matrix, _ in self._experts]
        self._workspace = reserve(crew.threads * max(workspaces, default=0))
        self._arena = Arena()
        self._programs: dict[p.Plan, Program] = {}

    def step(self, plan: p.Plan, segments: Sequence[Segment]) -> list[Output]:
        batch = Batch(segments, self._vocabulary, self.layout)
        self.cache.reach(batch)
        program = self._programs[plan] = self._programs.pop(plan) if plan in self._programs else self._compile(plan)
        return program.run(self, segments, BatchTables(batch, self._span))

    def _compile(self, plan: p.Plan) -> Program:
        if len(self._programs) >= PROGRAMS:
            del self._programs[next(iter(self._programs))]
        workspace = Fixed(self._workspace.ctypes.data, 1, 0, len(self._workspace) // self.crew.threads)
        return Program(Lowering(plan, self.store, self.cache, workspace), self.isa, self.crew, self._arena)

    def copy_block(self, kind: Kind, source: int, target: int) -> None:
        self.cache.memories[kind].copy(source, target)

    def recall(self, op: p.CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        return self.cache.recall(op, part, segment)

    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        return self.store.floats(name, start, stop)

    def describe(self) -> dict[str, Any]:
        formats = Counter(str(matrix.form) for matrix in self.store.matrices.values())
        return {
            **super().describe(),
            "kernels": self.isa.name,
            "threads": self.crew.threads,
            "weight_formats": ", ".join(f"{name} ({count})" for name, count in formats.most_common()),
            "cache_format": "int16" if self.cache.integers else "float32",
            "step_bytes": sum(matrix.panels.nbytes for matrix in self._products)
            + sum(matrix.panels.nbytes * op.shape[0] for matrix, op in self._experts),
        }
