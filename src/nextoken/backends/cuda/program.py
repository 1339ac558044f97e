"""One lowered plan with memory for steps up to some size, and a CUDA graph for each size of step that recurs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

from nextoken.arrays import Floats
from nextoken.backends.base import NO_OUTPUT, Backend, Output
from nextoken.backends.cuda.batch import BatchTables, Domain, table_starts
from nextoken.backends.cuda.device import Device
from nextoken.backends.cuda.kernels.arguments import Step
from nextoken.backends.cuda.launches import Buffer, HostWork, Launch
from nextoken.backends.cuda.lowering import Lowering
from nextoken.backends.host import Host, by_segment
from nextoken.graph import ops

MAX_GRAPHS = 64


class Program:
    def __init__(self, device: Device, lowering: Lowering, capacities: Sequence[int]) -> None:
        self._device, self._lowering = device, lowering
        starts = table_starts(capacities)
        self._words = device.empty((starts[-1],), torch.int32)
        step = Step(*(self._words[start:stop] for start, stop in pairwise(starts)))
        self._memory = self._allocate(capacities)
        self.size = sum(tensor.nbytes for tensor in {id(it): it for it in self._memory.values()}.values())

        stages = lowering.stages
        self._given = [it for it in stages if isinstance(it, HostWork) and isinstance(it.op, ops.Given)]
        self._rest = [
            it.bound(step, self._memory) if isinstance(it, Launch) else it for it in stages[len(self._given) :]
        ]
        self._launches = [it for it in self._rest if not isinstance(it, HostWork)]
        self._graphs: dict[tuple[int, ...], Callable[[], None] | None] = {}

    def run(self, backend: Backend, batch: BatchTables) -> list[Output]:
        self._device.send(batch.words, self._words[: len(batch.words)])
        host = Host(self._lowering.plan, backend, batch.segments)
        counts = batch.counts[: Domain.PAGES]  # no grid depends on the pages
        for work in self._given:
            self._on_host(work, batch, host)
        if len(self._launches) == len(self._rest):
            self._replay(counts)
        else:
            for stage in self._rest:
                if isinstance(stage, HostWork):
                    self._on_host(stage, batch, host)
                else:
                    stage(counts)
        taps = {name: self._read(name, where, batch, host) for name, where in self._lowering.taps.items()}
        each = ({name: values[index] for name, values in taps.items()} for index in range(len(batch.segments)))
        return list(map(Output, self._output(batch), each))

    def _output(self, batch: BatchTables) -> list[Floats]:
        """Each segment's rows of the plan's output."""
        plan, buffer = self._lowering.plan, self._lowering.output
        if not (plan.output and buffer):
            return [NO_OUTPUT] * len(batch.segments)
        rows = self._memory[buffer][: batch.counts[buffer.domain]]
        if len(rows) > len(batch.picked):  # decode, or a patch or tap at the very end, kept every row
            rows = rows[batch.picked]
        values = self._device.fetch(rows).reshape(len(rows), *plan.named[plan.output].shape)
        return by_segment(values, batch.segments, picked=True)

    def _replay(self, counts: tuple[int, ...]) -> None:
        """The first step of a size is launched kernel by kernel, which compiles what is new. The second is captured."""

        def launch() -> None:
            for kernel in self._launches:
                kernel(counts)

        if counts in self._graphs:
            graph = self._graphs[counts] = self._graphs.pop(counts) or self._device.capture(launch)
            graph()
            return
        launch()
        if len(self._graphs) >= MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[counts] = None

    def _allocate(self, capacities: Sequence[int]) -> dict[Buffer, torch.Tensor]:
        """A buffer's memory goes to another of its shape after the last stage that touches it."""
        stages = self._lowering.stages
        last = {buffer: index for index, stage in enumerate(stages) for buffer in stage.buffers()}
        for kept in (self._lowering.output, *self._lowering.taps.values()):
            if isinstance(kept, Buffer):
                last[kept] = len(stages)
        memory: dict[Buffer, torch.Tensor] = {}
        free: dict[tuple[object, ...], list[torch.Tensor]] = defaultdict(list)
        for index, stage in enumerate(stages):
            touched = {buffer: (buffer.domain, buffer.width, buffer.dtype) for buffer in stage.buffers()}
            for buffer, kind in touched.items():
                if buffer not in memory:
                    shape = capacities[buffer.domain], buffer.width
                    memory[buffer] = free[kind].pop() if free[kind] else self._device.empty(shape, buffer.dtype)
            for buffer, kind in touched.items():
                if last[buffer] == index:
                    free[kind].append(memory[buffer])
        return memory

    def _read(self, name: str, where: Buffer | HostWork | None, batch: BatchTables, host: Host) -> list[Floats]:
        """Each segment's rows of a value. What is in the cache has none."""
        if isinstance(where, HostWork):
            return [np.array(rows) if isinstance(where.op, ops.Given) else rows for rows in host.values[where.op.name]]
        if where is None:
            return [np.empty(0, np.float32)] * len(batch.segments)
        rows = self._memory[where][: batch.counts[where.domain]].to("cpu", copy=True).numpy()
        rows = rows.reshape(len(rows), *self._lowering.plan.named[name].shape)
        return by_segment(rows, batch.segments, where.domain == Domain.PICKED)

    def _on_host(self, work: HostWork, batch: BatchTables, host: Host) -> None:
        places = dict(zip(work.op.inputs, work.inputs, strict=True))
        results = host.run(work.op, lambda name: self._read(name, places[name], batch, host), keep=True)
        if work.out:
            rows = np.concatenate(results).reshape(-1, work.op.width)
            self._device.send(rows, self._memory[work.out][: len(rows)])
