"""The `cuda` back end: a plan as Triton kernels, replayed as CUDA graphs. Importing it loads neither torch nor Triton.

plan → `lowering` (fused by `fusion`, sized by `tiles`) → `launches` → `program` (memory, graphs) → `device`.
"""

from importlib.util import find_spec

from nextoken.backends.base import Backend, Progress
from nextoken.errors import OptionError
from nextoken.graph import ops
from nextoken.graph.plan import Plan
from nextoken.graph.weights import Weights

_INSTALL = "needs torch and triton; in the checkout, pip install '.[gpu]'"


def unsupported(plan: Plan) -> list[str]:
    return sorted({name for op in plan.ops if (name := _lacks_kernel(op))})


def _lacks_kernel(op: ops.Op) -> str | None:
    match op:
        case ops.Convolve():
            return "convolution layers"
        case ops.DeltaRule():
            return "gated delta layers"
        case ops.ExpertLinear():
            return "experts"
        case ops.Slice():
            return "per-layer embeddings"
        case ops.Activate(function="tanh"):
            return "tanh (as in soft-capped logits)"
        case ops.Attend() if not op.attention.causal:
            return "bidirectional attention"
        case ops.Attend() if op.attention.score_cap:
            return "soft-capped attention scores"
    return None


def why_not_chosen(plan: Plan) -> str:
    """Why `"auto"` runs this model on the CPU."""
    if kinds := unsupported(plan):
        return f"not used: the cuda back end does not run {' or '.join(kinds)}"
    how = "ask for it with backend cuda" if _installed() else f"it {_INSTALL}"
    return f"not used: the cuda back end is untested on hardware, so auto stays on the CPU; {how}"


def open_cuda(
    plan: Plan,
    weights: Weights,
    context: int,
    precision: str | None,
    threads: int | None,
    cache_bytes: int | None,
    progress: Progress | None,
) -> Backend:
    if kinds := unsupported(plan):
        raise OptionError(f"The cuda back end does not run {' or '.join(kinds)}; use backend='cpu'.", "backend")
    if weights.adapter:
        raise OptionError("The cuda back end does not run adapters; use backend='cpu', or merge it in.", "backend")
    if precision == "q6":
        raise OptionError("The cuda back end would keep q6 in whole bytes, and save nothing. Use q8.", "precision")
    if not _installed():
        raise OptionError(f"The cuda back end {_INSTALL}.", "backend")

    from nextoken.backends.cuda import device
    from nextoken.backends.cuda.backend import CudaBackend
    from nextoken.backends.cuda.kv_cache import KvCache
    from nextoken.backends.cuda.store import Store

    gpu = device.Device()
    with gpu.working("this model", "Choose precision q8 or q4, lower cache_bytes, or use backend='cpu'."):
        store = Store(gpu, plan, weights, precision, threads, progress)
        return CudaBackend(gpu, plan, store, KvCache(gpu, plan, store.dtype, context, cache_bytes))


def _installed() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))
