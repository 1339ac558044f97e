"""The 5-bit copy of an `exact` model that drafts for it."""

from nextoken.backends.base import Backend, Progress, QuantizedCopy
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.backends.cpu.weights.preparation import prepare_store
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
        arguments = self._plan, self._weights, "draft", target.isa, threads or target.thread_pool.threads, progress
        store = prepare_store(*arguments, cached_only=True) if cached_only else prepare_store(*arguments)
        return CpuBackend(self._plan, "draft", store, target.cache, target.thread_pool, target.isa) if store else None
