"""Draft models for speculative decoding: a 5-bit copy of the model that shares its cache, or a smaller model."""

from nextoken.backends.base import Backend, Progress, QuantizedCopy
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.backends.cpu.kv_cache import KvCache, cache_layout
from nextoken.backends.cpu.preparation import Preparation, prepared_bytes
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.system import memory


class CpuCopy(QuantizedCopy):
    def __init__(self, target: CpuBackend, plan: Plan, weights: Weights) -> None:
        self._target, self._plan, self._weights = target, plan, weights

    @property
    def size(self) -> int:
        return prepared_bytes(self._plan, self._weights, "draft")

    def open(
        self, threads: int | None = None, progress: Progress | None = None, cached_only: bool = False
    ) -> Backend | None:
        target = self._target
        if self.size >= memory.available() // 2:
            return None
        preparation = Preparation(self._plan, self._weights, "draft", target.isa)
        threads = threads or target.thread_pool.threads
        store = preparation.cached(threads) if cached_only else preparation.run(threads, progress)
        return CpuBackend(self._plan, "draft", store, target.cache, target.thread_pool, target.isa) if store else None


def open_draft_model(
    target: CpuBackend, plan: Plan, weights: Weights, context: int, progress: Progress | None
) -> Backend:
    """Another, smaller model at 5 bits, on the target's threads. Its own cache has room for two full contexts."""
    size = prepared_bytes(plan, weights, "draft")
    spare = memory.require("the draft model", {"the draft model": size})
    layout = cache_layout(plan, True, context, 0)
    cache = KvCache(plan, True, layout.with_budget(min(2 * layout.sequence_bytes(context), spare // 4)))
    store = Preparation(plan, weights, "draft", target.isa).run(target.thread_pool.threads, progress)
    return CpuBackend(plan, "draft", store, cache, target.thread_pool, target.isa)
