"""A compiled plan, ready to run: its table of jobs, its buffers, and the host work around the native calls."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import NO_OUTPUT, Backend, Output, Segment
from nextoken.backends.cpu.compiler.jobs import Buffer, Domain, HostWork, Job
from nextoken.backends.cpu.compiler.lowering import Lowering
from nextoken.backends.cpu.compiler.placement import place
from nextoken.backends.cpu.compiler.table import Table
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.runtime.batch import BatchTables
from nextoken.backends.cpu.runtime.thread_pool import ThreadPool
from nextoken.backends.host import Host, by_segment
from nextoken.graph import ops
from nextoken.system.allocation import reserve

KEEP_BYTES = 96 << 20  # an arena that one large step needed is given back once steps are small again


class Arena:
    """The memory for a step's buffers. Programs take turns in it."""

    owner: Table | None = None  # whose layout the views below follow
    logits: Floats
    words: memoryview

    def __init__(self) -> None:
        self.memory = reserve(0)

    def fit(self, size: int) -> None:
        if size > len(self.memory) or len(self.memory) > max(KEEP_BYTES, 8 * size):
            self.memory = reserve(size)


class Program:
    def __init__(self, lowering: Lowering, isa: Isa, thread_pool: ThreadPool, arena: Arena) -> None:
        self._plan, self._buffers = lowering.plan, lowering.buffers
        self._thread_pool, self._arena = thread_pool, arena
        stages, tables = lowering.schedule.stages, lowering.tables
        self._tables = tables.tokens, tables.picked, tables.spans, tables.pages, tables.window_pages, tables.sequences
        self._given = [op for op in self._plan.ops if isinstance(op, ops.Given)]
        sizes = place(stages, [*self._tables, *(self._buffers[op.name] for op in self._given)])
        self._row_bytes, self._scratch = sizes.rows, reserve(sizes.scratch * thread_pool.threads)
        jobs = [stage for stage in stages if isinstance(stage, Job)]
        self._table = Table(jobs, isa, self._scratch.ctypes.data, sizes.scratch)

        self._native_runs: list[tuple[int, HostWork | None]] = []  # run jobs up to this one, then do that
        count = 0
        for stage in stages:
            if isinstance(stage, HostWork):
                self._native_runs.append((count, stage))
            else:
                count += 1
        self._native_runs.append((count, None))
        counts = np.zeros(len(Domain), np.int64)
        self._counts, self._counts_address = counts.data.cast("B").cast("q"), counts.ctypes.data
        self._capacities: list[int] = []
        self._bound: tuple[int, list[int]] | None = None  # the arena's address and the capacities that the table has

    def run(self, backend: Backend, segments: Sequence[Segment], batch: BatchTables) -> list[Output]:
        # Each step's weights push Python itself out of the processor's cache, so every line here is costly.
        arena = self._arena
        capacities = [1 << (count - 1 | 15).bit_length() if count else 16 for count in batch.counts]
        if arena.owner is not self._table or capacities != self._capacities:
            self._bind(capacities)
        for start, words in zip(self._table_starts, batch.tables, strict=True):
            if words:
                arena.words[start : start + len(words)] = array("q", words)
        self._counts[:] = array("q", batch.counts)
        host = Host(self._plan, backend, segments)
        for op in self._given:
            self._on_host(op, host, segments)
        done = 0
        for stop, work in self._native_runs:
            if stop > done:
                self._thread_pool.run(self._table.address, done, stop, self._counts_address)
                done = stop
            if work:
                self._on_host(work.op, host, segments)

        outputs, first = [], 0
        for segment in segments:
            outputs.append(Output(arena.logits[first : first + segment.outputs], {}))
            first += segment.outputs
        for name in self._plan.taps:
            values = host.values.get(name) or [rows.copy() for rows in self._rows(name, segments)]
            for output, value in zip(outputs, values, strict=True):
                output.taps[name] = value
        return outputs

    def _bind(self, capacities: list[int]) -> None:
        """Lay the buffers out in the arena, with room for so many rows of each domain."""
        arena, bound = self._arena, self._bound
        arena.owner = self._bound = None  # until all is done, in case of an interrupt
        self._capacities = capacities
        self._starts = [0, *accumulate(rows * size for rows, size in zip(capacities, self._row_bytes, strict=True))]
        arena.fit(self._starts[-1])
        address = arena.memory.ctypes.data
        if bound != (address, capacities):
            self._table.bind([address + start for start in self._starts], capacities)
        self._table_starts = [self._start(buffer) // 8 for buffer in self._tables]
        arena.logits = self._view(self._plan.output) if self._plan.output else NO_OUTPUT
        arena.words = arena.memory.data.cast("q")
        arena.owner, self._bound = self._table, (address, capacities)

    def _start(self, buffer: Buffer) -> int:
        return self._starts[buffer.domain] + buffer.offset * self._capacities[buffer.domain]

    def _view(self, name: str) -> Floats:
        buffer = self._buffers[name]
        rows = self._capacities[buffer.domain]
        size, strides = (rows, buffer.row_bytes // 4), (buffer.stride, 4)
        whole: Floats = np.ndarray(size, np.float32, self._arena.memory, self._start(buffer), strides)
        return whole.reshape(rows, *self._plan.named[name].shape)

    def _rows(self, name: str, segments: Sequence[Segment]) -> list[Floats]:
        """Each segment's rows of a value, as views."""
        return by_segment(self._view(name), segments, name in self._plan.picked)

    def _on_host(self, op: ops.Op, host: Host, segments: Sequence[Segment]) -> None:
        results = host.run(op, lambda name: self._rows(name, segments), keep=op.name not in self._buffers)
        if op.name in self._buffers:
            for rows, result in zip(self._rows(op.name, segments), results, strict=True):
                rows[...] = result
