"""The draft model of speculative decoding: a 5-bit copy of an `exact` model, which shares its KV cache."""

from nextoken.backends.base import Backend, Progress, QuantizedCopy
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.backends.cpu.preparation import Preparation
from nextoken.backends.cpu.weights.store import packed_bytes
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.quant.formats import choose_formats
from nextoken.system import memory


class CpuCopy(QuantizedCopy):
    def __init__(self, target: CpuBackend, plan: Plan, weights: Weights) -> None:
        self._target, self._plan, self._weights = target, plan, weights

    @property
    def size(self) -> int:
        return packed_bytes(self._plan, choose_formats(self._plan, self._weights, "draft"))

    def open(
        self, threads: int | None = None, progress: Progress | None = None, cached_only: bool = False
    ) -> Backend | None:
        target = self._target
        if self.size >= memory.available() // 2:
            return None
        preparation = Preparation(self._plan, self._weights, "draft", target.isa)
        threads = threads or target.thread_pool.threads
        store = preparation.cached() if cached_only else preparation.run(threads, progress)
        return CpuBackend(self._plan, "draft", store, target.cache, target.thread_pool, target.isa) if store else None
