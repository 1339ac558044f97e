"""Attribution patching: a patch's effect, estimated as the change in a value times the metric's gradient there.

Two prompts' values agree up to their first differing token. So the backward pass goes back no further than that
position, and the source's run starts there, on the prompt's cache.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from nextoken.arrays import Floats
from nextoken.checkpoint import Checkpoint
from nextoken.engine import Engine, Request
from nextoken.engine.scheduler import MAX_OBSERVED
from nextoken.engine.stream import replies
from nextoken.graph.backward_ops import GRADIENT, Metric
from nextoken.probes.gradients import (
    Backward,
    backward_request,
    require_backward,
    require_memory,
    run_backward,
    scores_of,
)  # fmt: skip
from nextoken.probes.trace_names import by_token

Pair = tuple[Request, Request]  # a prompt's backward pass, and the source


@dataclass
class Estimate:
    baseline: float  # the prompt's score
    target: float  # the source's
    effects: Floats  # [layers, positions, heads]; a value that has no heads counts as one


def estimate_patching(
    checkpoint: Checkpoint,
    engine: Engine,
    runs: Iterable[tuple[Request, Request, int, int | None]],
    names: Sequence[str],
    memory_limit: int | str | None = None,
) -> Iterator[Estimate]:
    """Each run is (prompt, source of the same length, token, other). `names` has one value for each layer."""
    require_backward(checkpoint, engine)
    heads = max(prod(engine.editor.row_shape(name, 1)[:-1]) for name in names)
    for batch in _batches(engine, (_pair(checkpoint, names, *run) for run in runs)):
        longest = max((request for request, _ in batch), key=_tokens)
        require_memory(engine, longest, "Shorten the prompts.", memory_limit, len(batch))
        estimates, sources = [], []
        for base, (_, source) in zip(run_backward(engine, (request for request, _ in batch)), batch, strict=True):
            effects = np.zeros((len(names), len(source.prompt), heads), np.float32)
            estimates.append(estimate := Estimate(base.scores.item(), np.nan, effects))
            on_taps, on_logits = partial(_weigh, estimate, base), partial(_score, estimate, base)
            sources.append(replace(source, on_taps=on_taps, on_logits=on_logits))
        deque(replies(engine, sources), maxlen=0)
        yield from estimates


def _pair(
    checkpoint: Checkpoint, names: Sequence[str], prompt: Request, source: Request, token: int, other: int | None
) -> Pair:
    last = len(prompt.prompt) - 1
    first = next((at for at in range(last) if prompt.prompt[at] != source.prompt[at]), last)
    return (
        backward_request(checkpoint, replace(prompt, taps_from=first), Metric((token,), other), names, names),
        replace(source, taps=tuple(names), taps_from=first, logits_from=last),
    )


def _batches(engine: Engine, pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """As many pairs as fill one step."""
    batch, tokens = list[Pair](), 0
    for pair in pairs:
        count = _tokens(pair[0])
        if batch and (len(batch) == MAX_OBSERVED or tokens + count > engine.backend.chunk):
            yield batch
            batch, tokens = [], 0
        batch.append(pair)
        tokens += count
    if batch:
        yield batch


def _tokens(request: Request) -> int:
    return len(request.prompt) - request.taps_from


def _weigh(estimate: Estimate, base: Backward, start: int, taps: dict[str, Floats]) -> None:
    """Take in some consecutive positions of the source's values."""
    for layer, (name, value) in enumerate(taps.items()):
        new = by_token(name, value)
        part = slice(start - base.request.taps_from, start - base.request.taps_from + len(new))
        old, gradient = (by_token(name, base.taps[tap])[part, ..., : new.shape[-1]] for tap in (name, name + GRADIENT))
        change = np.subtract(new, old, out=np.zeros_like(new), where=new != old)  # masked scores are −inf in both
        effect = np.vecdot(change, gradient).reshape(len(new), -1)
        estimate.effects[layer, start : start + len(new), : effect.shape[1]] = effect


def _score(estimate: Estimate, base: Backward, _: int, logits: Floats) -> None:
    assert base.request.metric
    estimate.target = scores_of(base.request.metric, logits).item()
