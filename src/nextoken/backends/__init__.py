"""Back ends replay a plan: `reference` in plain NumPy, `cpu` in threaded vector kernels, `cuda` in Triton's."""

from math import prod
from typing import TYPE_CHECKING

from nextoken.arrays import Floats
from nextoken.backends.base import Backend, Progress, QuantizedCopy
from nextoken.backends.cache import cache_budget
from nextoken.errors import OptionError
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights
from nextoken.system import memory

if TYPE_CHECKING:
    from nextoken.backends.cpu.linear import PackedLinear

BACKENDS = ("auto", "cpu", "cuda", "reference")
PRECISIONS = ("exact", "bf16", "q8", "q6", "q4")


def open_backend(
    plan: Plan,
    weights: Weights,
    context: int,
    *,
    backend: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
    cache_bytes: int | None = None,
    progress: Progress | None = None,
) -> Backend:
    if str(backend) not in BACKENDS:
        raise OptionError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.", "backend")
    if precision is not None and str(precision) not in PRECISIONS:
        raise OptionError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.", "precision")
    if backend == "cuda":  # "auto" never is: `cuda.why_not_chosen` says why
        from nextoken.backends.cuda import open_cuda

        return open_cuda(plan, weights, context, precision, threads, cache_bytes, progress)

    if backend == "reference":
        from nextoken.backends.reference import ReferenceBackend

        if precision not in (None, "exact", "bf16"):  # it runs the last as exact
            raise OptionError(f"The reference back end has no {precision}; use backend='cpu' for it.", "precision")
        needed = 4 * sum(prod(shape) for shape in plan.weights.values())
        spare = memory.require("the reference back end", {"the reference back end": needed})
        return ReferenceBackend(plan, weights, context, cache_budget(cache_bytes, spare))

    from nextoken.backends.cpu import open_cpu

    return open_cpu(plan, weights, context, precision, threads, cache_bytes, progress)


def quantized_copy(backend: Backend, plan: Plan, weights: Weights) -> QuantizedCopy | None:
    """Where a low-bit copy of the model pays as a drafter. Beside 8 bits, it costs what it saves."""
    if backend.name != "cpu" or backend.precision not in ("exact", "bf16"):
        return None
    from nextoken.backends.cpu.backend import CpuBackend
    from nextoken.backends.cpu.draft import CpuCopy
    from nextoken.quant.formats import is_quantized

    assert isinstance(backend, CpuBackend)
    return None if is_quantized(weights) else CpuCopy(backend, plan, weights)


def open_draft(target: Backend, plan: Plan, weights: Weights, context: int, progress: Progress | None) -> Backend:
    """A smaller model that will draft for `target`."""
    from nextoken.backends.cpu.backend import CpuBackend
    from nextoken.backends.cpu.draft import open_draft_model

    assert isinstance(target, CpuBackend)
    return open_draft_model(target, plan, weights, context, progress)


def pack_linear(weights: Floats) -> "PackedLinear":
    from nextoken.backends.cpu.linear import PackedLinear

    return PackedLinear(weights)
