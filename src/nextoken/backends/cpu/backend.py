"""The `cpu` back end: packed weights, a KV cache, a thread pool, and a compiled program for each plan."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from nextoken.arrays import Floats, round_up
from nextoken.backends.base import MAX_DRAFT_TOKENS, Backend, Output, Segment
from nextoken.backends.batch import Batch
from nextoken.backends.cache import PAGE, Kind
from nextoken.backends.cpu.compiler.jobs import Fixed
from nextoken.backends.cpu.compiler.lowering import Lowering
from nextoken.backends.cpu.head_kernels import HeadKernels
from nextoken.backends.cpu.kernels import attention, attention_backward, backward, experts
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kv_cache import KvCache
from nextoken.backends.cpu.layouts import PARTITION
from nextoken.backends.cpu.runtime.batch import BatchTables
from nextoken.backends.cpu.runtime.program import Arena, Program
from nextoken.backends.cpu.runtime.thread_pool import ThreadPool
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.system.allocation import reserve

STEP_WEIGHTS = 25 * 10**10  # tokens × weights in one step: about a second at most, so that Ctrl-C is heard
MAX_PROGRAMS = 32
PREFAULT_POSITIONS = 512  # of KV cache memory that is made ready for the next prompt, while no step runs


class CpuBackend(Backend):
    name = "cpu"

    def __init__(
        self, plan: Plan, precision: str, store: Store, cache: KvCache, thread_pool: ThreadPool, isa: Isa
    ) -> None:
        self.precision, self.store, self.cache, self.thread_pool, self.isa = precision, store, cache, thread_pool, isa
        self.layout, self.weight_bytes = cache.layout, store.size
        self._experts = [(store.matrices[op.weights[0]], op) for op in plan.ops if isinstance(op, ops.ExpertLinear)]
        self._matmuls = [store.matrices[op.weight] for op in plan.ops if isinstance(op, ops.Linear)]
        self._matmuls += [store.matrices[name] for name in {n for x in store.loras.values() for n in (x.down, x.up)}]
        tokens = STEP_WEIGHTS // sum(matrix.rows * matrix.width for matrix in self._matmuls)
        self.chunk = min(max(round_up(tokens, 96), 96), 512)
        self._vocabulary = plan.vocabulary

        attends = [
            (cache.head(op), op.attention.heads // op.attention.kv_heads)
            for op in plan.ops
            if isinstance(op, ops.Attend)
        ]
        self._span = min((attention.span_tokens(group) for _, group in attends), default=self.chunk)
        workspaces = [attention.workspace_bytes(*shape) for shape in attends]
        workspaces += [backward.MATMUL_WORKSPACE, *(attention_backward.workspace_bytes(head) for head, _ in attends)]
        workspaces += [experts.workspace_bytes(matrix.form, matrix.width) for matrix, _ in self._experts]
        self._workspace = reserve(thread_pool.threads * max(workspaces))
        self._arena = Arena()
        self._programs: dict[Plan, Program] = {}

    def step(self, plan: Plan, segments: Sequence[Segment]) -> list[Output]:
        batch = Batch(segments, self._vocabulary, self.layout, self.tree_room)
        pages = self.cache.memories[Kind.PAGES]
        used = len(pages.rows)
        self.cache.commit(batch)
        outputs = self.compile(plan).run(self, segments, BatchTables(batch, self._span))
        if len(pages.rows) > used and (size := pages.shape[1]):
            ahead = min(PREFAULT_POSITIONS // PAGE, self.weight_bytes // 7 // size)  # within the memory budget
            most = self.layout.blocks[Kind.PAGES].number
            self.thread_pool.when_idle(pages.prefaults(min(len(pages.rows) + ahead, most)))
        return outputs

    def compile(self, plan: Plan) -> Program:
        if (program := self._programs.pop(plan, None)) is None:
            if len(self._programs) >= MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            workspace = Fixed(self._workspace.ctypes.data, 1, 0, len(self._workspace) // self.thread_pool.threads)
            lowering = Lowering(plan, self.store, self.cache, workspace)
            program = Program(lowering, self.isa, self.thread_pool, self._arena)
        self._programs[plan] = program  # the latest is last
        return program

    def copy_block(self, kind: Kind, source: int, target: int) -> None:
        self.cache.memories[kind].copy(source, target)

    def tree_room(self, start: int) -> int:
        """A tree stays in one partition of attention. A recurrent state cannot branch."""
        return 0 if self.layout.blocks[Kind.STATES].size else min(PARTITION - start % PARTITION, MAX_DRAFT_TOKENS)

    def move_kv(self, segment: Segment, source: int, target: int) -> None:
        self.cache.move(segment, source, target)

    def kv_read(self, op: ops.CacheOp, part: Literal["keys", "values"], segment: Segment) -> Floats:
        return self.cache.kv_read(op, part, segment)

    def weight(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        return self.store.floats(name, start, stop)

    def host_kernel(self, op: ops.Op, inputs: list[list[Floats]], segments: Sequence[Segment]) -> list[Floats] | None:
        return HeadKernels(self.store, self.cache, self.thread_pool, self.isa).run(op, inputs, segments)

    def describe(self) -> dict[str, Any]:
        formats = Counter(str(matrix.form) for matrix in self.store.matrices.values())
        return {
            **super().describe(),
            "kernels": self.isa.name,
            "threads": self.thread_pool.threads,
            "weight_formats": ", ".join(f"{name} ({count})" for name, count in formats.most_common()),
            "cache_format": "int16" if self.cache.integers else "float32",
            "step_bytes": sum(matrix.panels.nbytes for matrix in self._matmuls)
            + sum(matrix.panels.nbytes * op.shape[0] for matrix, op in self._experts),
        }
