"""The cpu back end: a plan compiled to a table of vector kernels, which a dispatch loop runs on a thread pool.

plan → `compiler/` (lowering, jobs, placement, table) → `runtime/` (program, thread pool) → `kernels/`.
"""

from nextoken.backends.base import Backend, Progress
from nextoken.backends.cache import cache_budget
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.backends.cpu.kernels import isa as isas
from nextoken.backends.cpu.kv_cache import KvCache, cache_layout
from nextoken.backends.cpu.preparation import Preparation, prepared_bytes
from nextoken.backends.cpu.runtime.thread_pool import ThreadPool, default_threads
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.quant.formats import is_quantized
from nextoken.system import memory


def open_cpu(
    plan: Plan,
    weights: Weights,
    context: int,
    precision: str | None,
    threads: int | None,
    cache_bytes: int | None,
    progress: Progress | None,
) -> Backend:
    precision = precision or ("q8" if is_quantized(weights) else "exact")
    size = prepared_bytes(plan, weights, precision)
    if size > (free := memory.available()):
        sizes = {name: prepared_bytes(plan, weights, name) for name in ("exact", "q8", "q6", "q4")}
        memory.require(f"precision {precision}", {f"precision {name}": size for name, size in sizes.items()})
    isa = isas.choose()
    thread_pool = ThreadPool(threads or default_threads(), isa)
    integers, budget = precision != "exact", cache_budget(cache_bytes, max(free - size, 0))
    cache = KvCache(plan, integers, cache_layout(plan, integers, context, budget))
    store = Preparation(plan, weights, precision, isa).run(thread_pool.threads, progress)
    return CpuBackend(plan, precision, store, cache, thread_pool, isa)
