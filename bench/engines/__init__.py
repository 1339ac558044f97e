"""One adapter for each engine. Each runs in a process of its own, and offers those of these calls that it can:

speed(prompt_tokens, new_tokens)               {"prefill": rate, "decode": rate}, on a prompt never seen before
reply(ids, new_tokens, penalty, may_stop)      {"rate": tokens a second after the first, "text": the reply}
batch(prompts, new_tokens)                     tokens a second of all sequences together; the last token of each
                                               prompt is the input of the first step, and the rest is not timed
"""

import random


def fresh_ids(count: int) -> list[int]:
    """A prompt that no prefix cache has seen, of ordinary tokens in any real vocabulary."""
    return random.choices(range(256, 30_000), k=count)


def warm_up_ids() -> list[int]:
    """A prompt that repeats itself, so that the reply warms up an engine's speculative decoding too.

    It is fixed: random ids can lead to half a character, which ik_llama.cpp's server answers with an error.
    """
    return [*range(1000, 1008)] * 5


def rate_after_first(tokens: int, seconds: float) -> float | None:
    """The first token comes from prefill, so `seconds` runs from it to the last. One token has no rate."""
    return (tokens - 1) / seconds if tokens > 1 and seconds > 0 else None
