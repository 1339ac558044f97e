"""How fast a loaded model runs on this machine, beside the machine's roofline."""

import random
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from nextoken.backends.cpu.roofline import RooflineBenchmark
from nextoken.engine.checks import whole_number
from nextoken.errors import OptionError
from nextoken.model import Model


@dataclass(frozen=True)
class Rate:
    """Tokens a second: the median of the rounds, their extremes, and the most that the hardware allows."""

    median: float
    low: float
    high: float
    ceiling: float | None  # the roofline's bound on this rate; None off the cpu back end


@dataclass(frozen=True)
class Speed:
    prompt_tokens: int
    new_tokens: int
    prefill: Rate
    decode: Rate
    bandwidth: float | None  # bytes a second from memory
    arithmetic: float | None  # operations a second, of the kind that the model's matmuls use


def prefill_rate(model: Model, tokens: int) -> float:
    """Tokens a second up to the first new one. The prompt is random, so that no prefix is reused."""
    prompt = random.choices(range(model.tokenizer.size), k=tokens)
    start = perf_counter()
    model.generate(prompt, max_tokens=1)
    return tokens / (perf_counter() - start)


def decode_rate(model: Model, tokens: int) -> float:
    """Tokens a second after a prompt of one token, choosing and detokenising included."""
    prompt = [random.randrange(model.tokenizer.size)]
    start = perf_counter()
    reply = model.generate(prompt, max_tokens=tokens, ignore_end=True)
    return len(reply.ids) / (perf_counter() - start)


def measure_speed(model: Model, prompt_tokens: int = 512, new_tokens: int = 64, rounds: int = 3) -> Speed:
    """Time a model that was loaded with `speculate=False`. Both lengths are lowered to fit its context.

    Prefill can go no faster than the processor multiplies, and decode no faster than memory delivers the weights.
    Both limits are measured in every round, since they change with whatever else the machine is doing.
    """
    if model.engine.speculation:
        raise OptionError("Speculative decoding hides the speed of a plain step. Load the model with speculate=False.")
    room = max(model.context - 1, 1)
    prompt_tokens = min(whole_number("prompt_tokens", prompt_tokens, 1), room)
    new_tokens = min(whole_number("new_tokens", new_tokens, 1), room)
    rounds = whole_number("rounds", rounds, 1)
    prefill_rate(model, prompt_tokens)  # the first touch of weights and buffers is not counted
    info = model.info()
    benchmark = RooflineBenchmark(info["threads"]) if model.engine.backend.name == "cpu" else None
    prefills, decodes, limits = [], [], []
    for _ in range(rounds):
        if benchmark:
            roofline = benchmark.measure(model.precision)
            limits.append((roofline.bandwidth, roofline.arithmetic))
        prefills.append(prefill_rate(model, prompt_tokens))
        decodes.append(decode_rate(model, new_tokens))
    bandwidth, arithmetic = map(median, zip(*limits, strict=True)) if limits else (None, None)
    prefill = _rate(prefills, arithmetic and arithmetic / info["token_operations"])
    decode = _rate(decodes, bandwidth and bandwidth / info["step_bytes"])
    return Speed(prompt_tokens, new_tokens, prefill, decode, bandwidth, arithmetic)


def _rate(rates: list[float], ceiling: float | None) -> Rate:
    return Rate(median(rates), min(rates), max(rates), ceiling)
