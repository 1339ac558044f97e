"""The cpu's side of calibration: it runs a store whose matrices are still being replaced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nextoken.arrays import Floats, Ints
from nextoken.backends.base import Segment
from nextoken.backends.cache import pages_for
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.backends.cpu.kv_cache import KvCache, cache_layout
from nextoken.backends.cpu.runtime.thread_pool import ThreadPool
from nextoken.backends.cpu.weights.store import Store
from nextoken.graph.patches import AffinePatch
from nextoken.graph.plan import Plan
from nextoken.quant.calibration import QuantizedModel, Runner
from nextoken.quant.formats import QuantizedMatrix


class CpuModel(QuantizedModel):
    def __init__(self, plan: Plan, store: Store, isa: Isa, threads: int) -> None:
        self._plan, self._store, self._isa, self._threads = plan, store, isa, threads
        self.weight_bytes = store.memory.nbytes

    def cache_bytes(self, length: int) -> int:
        return cache_layout(self._plan, True, length, 0).sequence_bytes(length)

    def runner(self, texts: int, length: int) -> Runner:
        plan, isa = self._plan, self._isa
        cache = KvCache(plan, True, cache_layout(plan, True, length, 0).for_sequences(texts, length))
        backend = CpuBackend(plan, "q4", self._store, cache, ThreadPool(self._threads, isa), isa)
        return _Runner(plan, backend, pages_for(length))

    def replace(self, name: str, matrix: QuantizedMatrix) -> list[Callable[[], None]]:
        return self._store.matrices[name].packing(matrix.read, matrix.channel_scales)


@dataclass(frozen=True)
class _Runner(Runner):
    plan: Plan
    backend: CpuBackend
    pages: int  # for each text

    def decode(self, ids: Ints, position: int) -> list[Floats]:
        segments = [self._segment(slot, token, position, 1) for slot, token in enumerate(ids[:, None])]
        return [output.logits[0] for output in self.backend.step(self.plan, segments)]

    def taps(self, plan: Plan, texts: Ints, given: Mapping[str, Sequence[Floats]]) -> list[dict[str, Floats]]:
        segments = [self._segment(slot, ids, 0, 0) for slot, ids in enumerate(texts)]
        for slot, segment in enumerate(segments):
            segment.patches = {name: _Rows(rows[slot]) for name, rows in given.items()}
        return [output.taps for output in self.backend.step(plan, segments)]

    def _segment(self, slot: int, ids: Ints, start: int, outputs: int) -> Segment:
        pages = range(slot * self.pages, (slot + 1) * self.pages)
        return Segment(ids.tolist(), start, (pages, pages, [slot]), outputs)


@dataclass(frozen=True)
class _Rows(AffinePatch):
    rows: Floats

    def fill(self, keep: Floats, add: Floats, positions: Ints) -> None:
        add[...] = self.rows
