"""Tokens a second with speculative decoding off: prefill, decode, long contexts, batches, AVX2, a busy neighbour."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from bench.engines.process import Worker
from bench.field import LLAMA, Contender, Field
from bench.samples import OURS
from nextoken.backends.cpu.roofline import RooflineBenchmark

BATCH_CONTEXT = 128
CACHE_BYTES = 4 << 30  # by default an idle prefix as long as these would be dropped, and read again each round
IDLE_SECONDS = 1.0


def speed(field: Field) -> None:
    """Prefill and decode. The machine's roofline is measured just before each of nextoken's turns."""
    options = field.options
    contenders = _warmed(field, field.ours(speculate=False) + field.peers("speed"))
    for contender in field.turns(contenders, options.rounds):
        with field.attempt(contender):
            if contender.engine == OURS:
                field.record(contender, _beside_roofline(field, contender))
            else:
                field.record(contender, contender.adapter.speed(options.prompt_tokens, options.new_tokens))


def _warmed(field: Field, contenders: list[Contender]) -> list[Contender]:
    """The Python engines' first prefill of a new size is slow, and is not counted. llama-bench warms itself up."""
    for contender in field.ready(contenders):
        if isinstance(contender.adapter, Worker):
            with field.attempt(contender):
                contender.adapter.speed(field.options.prompt_tokens, 2)
    return contenders


_roofline_benchmark = cache(RooflineBenchmark)


def _beside_roofline(field: Field, ours: Contender) -> dict[str, float]:
    precision = "exact" if ours.precision == "BF16" else ours.precision  # a file of that type runs as stored
    roofline = _roofline_benchmark(field.options.threads).measure(precision)
    rates = ours.adapter.speed(field.options.prompt_tokens, field.options.new_tokens)
    info = ours.adapter.info()
    return rates | {
        "bandwidth, GB/s": roofline.bandwidth / 1e9,
        "decode, % of bandwidth": 100 * rates["decode"] * info["step_bytes"] / roofline.bandwidth,
        "arithmetic, Gop/s": roofline.arithmetic / 1e9,
        "prefill, % of arithmetic": 100 * rates["prefill"] * info["token_operations"] / roofline.arithmetic,
    }


def avx2(field: Field) -> None:
    """Prefill and decode with AVX-512 switched off on both sides."""
    options = field.options
    peers = field.peers("speed", {LLAMA: options.llama_avx2} if options.llama_avx2 else {})
    contenders = _warmed(field, field.ours(speculate=False, environment={"NEXTOKEN_ISA": "avx2"}) + peers)
    for contender in field.turns(contenders, options.rounds):
        with field.attempt(contender):
            field.record(contender, contender.adapter.speed(options.prompt_tokens, options.new_tokens))


def depth(field: Field) -> None:
    """Decode after a long prompt. Each engine reads the text once and keeps it in its cache for every round."""
    options = field.options
    depths = sorted(options.depths)
    ids = field.prose(depths[-1])
    context = depths[-1] + options.new_tokens + 8
    contenders = field.ours(speculate=False, cache_bytes=CACHE_BYTES) + field.peers("depth", context=context)
    contenders = field.ready(contenders)
    for tokens in depths:
        for contender in field.turns(contenders, options.rounds):
            with field.attempt(contender):
                reply = contender.adapter.reply(ids[:tokens], options.new_tokens, 1.0, may_stop=False)
                field.record(contender, {f"decode after {tokens:,} tokens": reply["rate"]})


def batch(field: Field) -> None:
    """Decode of many sequences at once, each after a prompt of its own."""
    options = field.options
    length = BATCH_CONTEXT + 1
    ids = field.prose(options.sequences * length)
    prompts = [ids[start : start + length] for start in range(0, len(ids), length)]
    contenders = field.ready(field.ours(speculate=False, cache_bytes=CACHE_BYTES) + field.peers("batch"))
    for contender in field.turns(contenders, options.rounds):
        with field.attempt(contender):
            rate = contender.adapter.batch(prompts, options.new_tokens)
            field.record(contender, {f"decode of {options.sequences} sequences": rate})


def neighbour(field: Field) -> None:
    """What nextoken keeps of its speed beside one busy process, and what it takes from others while idle."""
    sizes = field.options.prompt_tokens, field.options.new_tokens
    for ours in field.turns(_warmed(field, field.ours(speculate=False)), field.options.rounds):
        with field.attempt(ours):
            alone = ours.adapter.speed(*sizes)
            with _busy_process():
                crowded = ours.adapter.speed(*sizes)
            kept = {f"{work} kept, %": 100 * crowded[work] / alone[work] for work in alone}
            field.record(ours, kept | {"idle, % of a core": 100 * ours.adapter.idle(IDLE_SECONDS)})


@contextmanager
def _busy_process() -> Iterator[None]:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()
