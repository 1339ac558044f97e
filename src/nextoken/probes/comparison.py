"""Compare two runs of one prompt: where their tokens first part, and the KL divergence between them at each step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.engine import Reply, Request
from nextoken.engine.builder import Prompt, RequestMaker
from nextoken.engine.stream import replies
from nextoken.errors import CapacityError, OptionError
from nextoken.probes.tracing import SMALL
from nextoken.sampling import Sampler, Sampling
from nextoken.system import memory

MAX_TOKENS = 32


@dataclass(frozen=True)
class Step:
    """Both runs after the first run's tokens so far. The divergences are KL(first ‖ second), in nats."""

    token: int
    text: str
    other: int  # what the second run chooses here
    other_text: str
    kl: float  # between the models' own distributions
    kl_adjusted: float  # after each run's bias, penalties and temperature, before its filters


@dataclass(frozen=True)
class Comparison:
    first: Reply
    second: Reply
    parted_at: int | None  # the first step at which they choose differently
    steps: list[Step]


def compare_runs(
    makers: tuple[RequestMaker, RequestMaker],
    prompt: Prompt,
    own: tuple[Mapping[str, Any] | None, Mapping[str, Any] | None],
    shared: Mapping[str, Any],
) -> Comparison:
    engines = [maker.engine for maker in makers]
    tokenizer, ids = engines[0].tokenizer, makers[0].prompt(prompt)
    if engines[0] is not engines[1] and tokenizer.inner.get_vocab() != engines[1].tokenizer.inner.get_vocab():
        raise OptionError("The two models have different vocabularies, so their tokens cannot be compared.", "other")
    first, second = _requests(makers, ids, own, shared)

    size = 4 * tokenizer.size * (first.reach(engines[0].context) - len(ids))
    if size > SMALL and size > (free := memory.available()):
        raise CapacityError(
            f"The first run's logits may need {memory.show(size)} and {memory.show(free)} is available. "
            "Lower max_tokens."
        )
    chosen: list[tuple[int, Floats]] = []
    first.on_choice = lambda _, logits, token: chosen.append((token, logits[: tokenizer.size].copy()))
    runs = [next(replies(engine, [request])) for engine, request in zip(engines, (first, second), strict=True)]

    # Once the runs part their contexts differ, so the second is measured along the first's tokens.
    samplers = [Sampler(request.sampling, ids, tokenizer.size) for request in (first, second)]
    steps: list[Step] = []

    def measure(_: int, rows: Floats) -> None:
        for row in rows[:, : tokenizer.size]:
            token, logits = chosen[len(steps)]
            other = samplers[1].choose(row)
            adjusted = divergence(_adjusted(samplers[0], logits), _adjusted(samplers[1], row))
            texts = tokenizer.token_text(token), tokenizer.token_text(other)
            steps.append(Step(token, texts[0], other, texts[1], divergence(logits, row), adjusted))
            for sampler in samplers:
                sampler.accept(token)

    if chosen:
        path = makers[1].prompt(ids + [token for token, _ in chosen[:-1]])
        forced = replace(second, prompt=path, max_tokens=0, logits_from=len(ids) - 1, on_logits=measure)
        next(replies(engines[1], [forced]))
    parted_at = next((index for index, step in enumerate(steps) if step.token != step.other), None)
    return Comparison(runs[0], runs[1], parted_at, steps)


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
    ids: list[int],
    own: tuple[Mapping[str, Any] | None, ...],
    shared: Mapping[str, Any],
) -> list[Request]:
    """One seed for both, unless they were given their own."""
    seed, requests = Sampling.resolve(1.0, sample=True).seed, []
    for maker, options in zip(makers, own, strict=True):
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
