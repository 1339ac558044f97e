"""Several models in one server: one set of worker threads, and one budget of memory."""

from collections.abc import Callable, Sequence

from nextoken.backends.cache import cache_budget
from nextoken.backends.cpu.backend import CpuBackend
from nextoken.errors import CapacityError
from nextoken.model import Model
from nextoken.system import memory


def load_together(
    load: Callable[[str, int | None], Model], sources: Sequence[str], cache_bytes: int | None
) -> list[Model]:
    """`load` takes a source and the size of its cache. Each model gets an equal part of what one alone could have."""
    if len(sources) == 1:
        return [load(sources[0], cache_bytes)]
    free = memory.available()  # first, since weights that are mapped from a file go on counting as free
    models = [load(source, cache_bytes and max(cache_bytes // len(sources), 1)) for source in sources]
    engines = [model.engine for model in models if model.engine.backend.name != "cuda"]  # a device counts for itself
    if (weights := sum(engine.backend.weight_bytes for engine in engines)) > free:
        raise CapacityError(
            f"Together the models' weights need {memory.show(weights)} of memory, and {memory.show(free)} is "
            "available. Serve fewer, or choose precision q8 or q4."
        )
    for engine in engines:
        engine.limit_cache(cache_budget(cache_bytes, free - weights) // len(engines))
    return models


def share_threads(models: Sequence[Model]) -> None:
    """Workers spin between steps, so each model's own would take the cores from the next one's step.

    From now on, only one thread at a time may run any of the models.
    """
    pools = [model.engine.backend.thread_pool for model in models if isinstance(model.engine.backend, CpuBackend)]
    for pool in pools:
        pool.borrow(next(other for other in pools if other.threads == pool.threads))
