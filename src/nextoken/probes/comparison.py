"""Compare two runs: where their tokens first part, and how each scores one reply, token by token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.engine import Reply, Request
from nextoken.engine.builder import Prompt, RequestMaker
from nextoken.engine.checks import token_ids
from nextoken.engine.stream import replies
from nextoken.errors import OptionError, PromptError
from nextoken.probes.tracing import require_room
from nextoken.probes.words import word_of
from nextoken.sampling import Sampler, Sampling, log_softmax

MAX_TOKENS = 32


@dataclass(frozen=True)
class Step:
    """Both runs after the reply's tokens so far. The divergences are KL(first ‖ second), in nats."""

    token: int
    text: str
    other: int  # what the second run chooses here
    other_text: str
    kl: float  # between the models' own distributions
    kl_adjusted: float  # after each run's bias, penalties and temperature, before its filters
    first_logprob: float  # of `token`, in each model's own distribution
    second_logprob: float


@dataclass(frozen=True)
class Comparison:
    first: Reply
    second: Reply
    parted_at: int | None  # the first step at which they choose differently
    steps: list[Step]


def compare_runs(
    makers: tuple[RequestMaker, RequestMaker],
    prompts: tuple[Prompt, Prompt | None],
    own: tuple[Mapping[str, Any] | None, Mapping[str, Any] | None],
    shared: Mapping[str, Any],
    reply: Prompt | None,
) -> Comparison:
    """The steps follow `reply`, or without one the first run's own tokens."""
    engines = [maker.engine for maker in makers]
    tokenizer, ids = engines[0].tokenizer, makers[0].prompt(prompts[0])
    if engines[0] is not engines[1] and tokenizer.inner.get_vocab() != engines[1].tokenizer.inner.get_vocab():
        raise OptionError("The two models have different vocabularies, so their tokens cannot be compared.", "other")
    both = ids, ids if prompts[1] is None else makers[1].prompt(prompts[1])
    first, second = scored = _requests(makers, both, own, shared)
    path: list[int] = []
    first_logits: list[Floats] = []

    def keep(_: Sampler, logits: Floats, token: int) -> None:
        path.append(token)
        first_logits.append(logits[: tokenizer.size].copy())

    if reply is None:
        first.on_choice = keep
    else:
        path += word_of(tokenizer, reply).ids if isinstance(reply, str) else token_ids(reply, tokenizer.size)
        scored = _requests(makers, both, own, {**shared, "max_tokens": len(path)})
    size = 4 * tokenizer.size * (scored[0].reach(engines[0].context) - len(ids))
    require_room(size, "The first run's logits", "Lower max_tokens, or shorten the reply.")
    if reply is not None:
        _force(makers[0], scored[0], path, lambda logits: first_logits.append(logits.copy()))
    runs = [next(replies(engine, [request])) for engine, request in zip(engines, (first, second), strict=True)]

    # Once the runs part their contexts differ, so the second is measured along the same tokens as the first.
    samplers = [Sampler(request.sampling, request.prompt, tokenizer.size) for request in (first, second)]
    steps: list[Step] = []
    parted: list[int] = []

    def measure(second_logits: Floats) -> None:
        token, rows = path[len(steps)], (first_logits[len(steps)], second_logits)
        choice, other = map(Sampler.choose, samplers, rows)
        if choice != other:
            parted.append(len(steps))
        kl, adjusted = divergence(*rows), divergence(*map(_adjusted, samplers, rows))
        logprobs = (log_softmax(row).item(token) for row in rows)
        steps.append(
            Step(token, tokenizer.token_text(token), other, tokenizer.token_text(other), kl, adjusted, *logprobs)
        )
        for sampler in samplers:
            sampler.accept(token)

    _force(makers[1], scored[1], path, measure)
    return Comparison(runs[0], runs[1], min(parted, default=None), steps)


def _force(maker: RequestMaker, request: Request, path: list[int], read: Callable[[Floats], None]) -> None:
    """Teacher forcing: show `read` the logits from which each token of `path` would be chosen after the prompt."""
    engine, length = maker.engine, len(request.prompt)
    if length + len(path) - 1 > engine.context:
        raise PromptError(
            f"A prompt of {length} tokens and a reply of {len(path)} do not fit in the context of {engine.context}. "
            "Shorten one, or lower max_tokens."
        )

    def each(_: int, rows: Floats) -> None:
        for row in rows[:, : engine.tokenizer.size]:
            read(row)

    if path:
        ids = maker.prompt(request.prompt + path[:-1])
        next(replies(engine, [replace(request, prompt=ids, max_tokens=0, logits_from=length - 1, on_logits=each)]))


def divergence(first: Array, second: Array) -> float:
    """KL between the softmaxes of two rows of scores; infinite if the second rules out what the first allows."""
    log_p, log_q = (row - row.max() for row in (first.astype(np.float64), second.astype(np.float64)))
    log_p, log_q = (row - np.log(np.exp(row).sum()) for row in (log_p, log_q))
    allowed = log_p > -700
    return max(float((np.exp(log_p[allowed]) * (log_p[allowed] - log_q[allowed])).sum()), 0.0)


def _adjusted(sampler: Sampler, logits: Floats) -> Array:
    return sampler.adjust(logits).astype(np.float64) / (sampler.settings.temperature or 1)


def _requests(
    makers: tuple[RequestMaker, ...],
    prompts: tuple[list[int], ...],
    own: tuple[Mapping[str, Any] | None, ...],
    shared: Mapping[str, Any],
) -> list[Request]:
    """One seed for both, unless they were given their own."""
    seed, requests = Sampling.resolve(1.0, sample=True).seed, []
    for maker, ids, options in zip(makers, prompts, own, strict=True):
        if not isinstance(options, Mapping | None):
            raise OptionError("first and second are mappings of options. Give another model as other=.")
        if options and "max_tokens" in options:
            raise OptionError("max_tokens is for both runs; give it to compare itself.", "max_tokens")
        given = {"max_tokens": MAX_TOKENS, **shared, **(options or {})}
        request = maker(ids, **given)
        if request.constraint:
            raise OptionError("compare leads one run along the other's tokens, so it takes no schema or regex.")
        if not request.sampling.greedy and given.get("seed") is None:
            request.sampling = replace(request.sampling, seed=seed)
        requests.append(request)
    return requests
