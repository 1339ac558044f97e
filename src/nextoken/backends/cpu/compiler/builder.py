"""What lowering builds: a buffer for each value, the step's input tables, and the schedule of kernel calls."""

from dataclasses import dataclass

from nextoken.backends.cpu.compiler.jobs import Argument, Buffer, Call, Domain, Fixed, Schedule, Use
from nextoken.backends.cpu.kernels.jit import Kernel
from nextoken.backends.cpu.kv_cache import KvCache
from nextoken.backends.cpu.layouts import SEQUENCE_FIELDS, SPAN_FIELDS, TOKEN_FIELDS
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph import ops
from nextoken.graph.plan import Plan


@dataclass(frozen=True)
class Tables:
    """What Python writes before each step. Rows are packed, whatever a buffer's stride."""

    tokens: Buffer
    picked: Buffer
    spans: Buffer
    pages: Buffer
    window_pages: Buffer  # entry for entry beside `pages`
    sequences: Buffer


class Builder:
    def __init__(self, plan: Plan, store: Store, cache: KvCache, workspace: Fixed) -> None:
        self.plan, self.store, self.cache, self.workspace = plan, store, cache, workspace
        self.schedule = Schedule()
        self.buffers: dict[str, Buffer] = {}  # a value that only NumPy touches has none
        self.tables = Tables(
            Buffer(Domain.TOKENS, 8 * len(TOKEN_FIELDS), kept=True),
            Buffer(Domain.PICKED, 8, kept=True),
            Buffer(Domain.SPANS, 8 * len(SPAN_FIELDS), kept=True),
            Buffer(Domain.PAGES, 8, kept=True),
            Buffer(Domain.PAGES, 8, kept=True),
            Buffer(Domain.SEQUENCES, 8 * len(SEQUENCE_FIELDS), kept=True),
        )
        self.tokens = Use(self.tables.tokens, "pointer")

    def result(self, op: ops.Op) -> Buffer:
        self.buffers[op.name] = Buffer(Domain.PICKED if op.name in self.plan.picked else Domain.TOKENS, 4 * op.width)
        return self.buffers[op.name]

    def inputs(self, op: ops.Op) -> list[Use]:
        return [Use(self.buffers[name]) for name in op.inputs]

    def pages(self, op: ops.CacheOp) -> tuple[Argument, ...]:
        table = self.tables.window_pages if op.attention.window else self.tables.pages
        return Use(table, "pointer"), *self.cache.place(op)

    def fusable(self, op: ops.Op, kernel: Kernel, *arguments: Argument, granule: int = 1) -> None:
        """A kernel of (result, inputs, arguments) that looks no further than `granule` columns of its own row."""
        inputs, out = self.inputs(op), self.result(op)
        self.schedule.call(Call(kernel, op.width, (Use(out), *inputs, *arguments), out, granule, True), out.domain)
