"""`Model.gradients`, and what every use of the backward pass shares: refusals, the memory check, and running it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nextoken.architecture import Attention, Experts
from nextoken.arrays import Floats
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.stream import replies
from nextoken.errors import CapacityError, OptionError
from nextoken.graph.backward_ops import GRADIENT, Metric
from nextoken.graph.ops import CacheOp
from nextoken.graph.plan import Plan
from nextoken.probes.words import token_of
from nextoken.sampling import log_softmax
from nextoken.system import memory

SMALL = 1 << 28  # bytes that are taken without asking the system what it has


@dataclass
class Backward:
    """What one forward and backward pass gave."""

    request: Request
    scores: Floats = field(init=False)  # the metric's term at each of its positions
    taps: dict[str, Floats] = field(init=False)

    def gradient(self, name: str) -> Floats:
        return self.taps[name + GRADIENT]


def take_gradients(
    checkpoint: Checkpoint,
    engine: Engine,
    request: Request,
    token: int | str,
    other: int | str | None,
    taps: str | Iterable[str] | None,
    memory_limit: int | str | None,
) -> dict[str, Floats]:
    require_backward(checkpoint, engine)
    patterns = taps if isinstance(taps, Iterable) and not isinstance(taps, str) else ["*" if taps is None else taps]
    if not (names := engine.editor.match(patterns)):
        raise OptionError("taps is empty. Name a value to take the gradient at, such as 'hook_embed'.", "taps")
    # The values that fused attention never forms get a pass of their own, so that asking for them changes no other.
    groups = [[name for name in names if (name in checkpoint.plan.named) == fused] for fused in (True, False)]
    metric = metric_of(engine, token, other)
    requests = [backward_request(checkpoint, request, metric, group) for group in groups if group]
    held = 0
    for each in requests:
        held += require_memory(engine, each, "Tap fewer values, or shorten the prompt.", memory_limit, besides=held)
    found = {name: value for result in run_backward(engine, requests) for name, value in result.taps.items()}
    return {name: found[name + GRADIENT] for name in names}


def require_backward(checkpoint: Checkpoint, engine: Engine) -> None:
    model, backend = checkpoint.architecture, engine.backend
    unfit = {
        "is a mixture of experts": any(isinstance(block.mlp, Experts) for block in model.blocks),
        "has recurrent layers": any(not isinstance(block.mixer, Attention) for block in model.blocks),
        "predicts no next token": checkpoint.plan.head is None,
    }
    if reasons := [reason for reason, holds in unfit.items() if holds]:
        what = f"{checkpoint.name} ({model.family}) {' and '.join(reasons)}"
        raise OptionError(f"Gradients need a dense transformer, and {what}. Choose a model such as GPT-2 or SmolLM2.")
    if backend.name == "cuda":
        raise OptionError("backend cuda has no backward pass. For gradients, load the model on cpu.", "backend")
    if backend.precision != "exact":
        message = f"precision {backend.precision} has no gradients. Load the model with precision exact."
        raise OptionError(message, "precision")


def metric_of(engine: Engine, token: int | str, other: int | str | None) -> Metric:
    return Metric((token_of(engine.tokenizer, token),), None if other is None else token_of(engine.tokenizer, other))


def scores_of(metric: Metric, logits: Floats) -> Floats:
    """The metric's term for each row of logits."""
    rows = log_softmax(logits) if metric.other is None else logits - logits[:, metric.other, None]
    return np.asarray(rows[np.arange(len(rows)), metric.tokens])


def backward_request(
    checkpoint: Checkpoint, request: Request, metric: Metric, gradients: Sequence[str], values: Sequence[str] = ()
) -> Request:
    """The request, made to tap some gradients and some values."""
    return replace(
        request,
        taps=(*values, *(name + GRADIENT for name in gradients)),
        metric=metric,
        logits_from=len(request.prompt) - len(metric.tokens),
        # Taking fused attention apart changes its rounding, so other runs must not get these keys and values.
        cache=all(name in checkpoint.plan.named for name in gradients),
    )


def run_backward(engine: Engine, requests: Iterable[Request]) -> Iterator[Backward]:
    """In order, and computed in shared steps."""
    results = deque[Backward]()

    def observed(request: Request) -> Request:
        def on_logits(_: int, logits: Floats) -> None:
            assert request.metric
            result.scores = scores_of(request.metric, logits)

        def on_taps(_: int, taps: dict[str, Floats]) -> None:
            result.taps = taps

        results.append(result := Backward(request))
        return replace(request, on_logits=on_logits, on_taps=on_taps)

    for _ in replies(engine, map(observed, requests)):
        yield results.popleft()


def require_memory(
    engine: Engine, request: Request, cure: str, limit: int | str | None = None, copies: int = 1, besides: int = 0
) -> int:
    """Refuse a step that would not fit, and return the bytes of the request's taps.

    Up to `copies` such requests may share the step, while `besides` bytes are held.
    """
    editor, positions = engine.editor, len(request.prompt)
    plan = editor.prepare(editor.edits(request.taps, request.patches), frozenset(request.patches))
    tokens = positions - request.taps_from
    copies = min(copies, engine.backend.chunk // tokens + 1)
    peak, tapped = _bytes(plan, tokens, positions, positions - request.logits_from)
    needed = besides + copies * (peak + tapped)
    if limit is not None and needed > (allowed := memory.byte_count("memory_limit", limit)):
        bound = f"memory_limit is {memory.show(allowed)}"
    elif needed > SMALL and needed > (free := memory.available()):
        bound = f"{memory.show(free)} is available"
    else:
        return tapped
    raise CapacityError(f"The gradients of {tokens:,} tokens need {memory.show(needed)}, and {bound}. {cure}")


def _bytes(plan: Plan, tokens: int, positions: int, picked: int) -> tuple[int, int]:
    """The most that one sequence's values take at once in a step, and the copies of its taps."""
    sizes: dict[str, int] = {}
    live = peak = 0
    for op in plan.ops:
        if not op.is_grid:
            sizes[op.name] = 4 * op.width * (picked if op.name in plan.picked else tokens)
        elif isinstance(op, CacheOp):
            sizes[op.name] = 4 * op.attention.heads * tokens * positions
        else:
            sizes[op.name] = sizes[op.inputs[0]]
        live += sizes[op.name]
        peak = max(peak, live)
        live -= sum(sizes[name] for name in plan.last_uses.get(op.name, ()))
    return peak, sum(sizes[name] for name in plan.taps)
