"""`nextoken.load`: put a checkpoint, a back end and an engine together."""

import os

from nextoken.backends import memory, open_backend, quantized_copy
from nextoken.backends.base import Progress
from nextoken.backends.cache import PAGE, Kind
from nextoken.checkpoint import open_checkpoint
from nextoken.engine import Engine
from nextoken.errors import CapacityError, OptionError
from nextoken.model import Model
from nextoken.request import switch, whole_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDLE_BYTES = 512 << 20  # what unused prefixes may take, unless the user has sized the cache


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    precision: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    speculate: bool = True,
    chat_template: str | None = None,
    cache_bytes: int | str | None = None,
    progress: Progress | None = None,
    **unknown: object,
) -> Model:
    """Load a hub id, a folder, a .gguf file, or "toy".

    `context` lowers the model's own. `chat_template` is a template's text. `cache_bytes` caps the KV and prefix
    cache, as in 10**9 or "1GB". `progress(label, done, total)` is called while weights are prepared.
    """
    for name in unknown:
        raise OptionError(f"load has no option {name!r}. Sampling options belong to generate, chat and predict.", name)
    threads, context = (
        None if value is None else whole_number(name, value, 1)
        for name, value in (("threads", threads), ("context", context))
    )
    cache_bytes = None if cache_bytes is None else memory.byte_count("cache_bytes", cache_bytes)
    speculate = switch("speculate", speculate, True)
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function of (label, done, total), not {progress!r:.60}.", "progress")
    checkpoint = open_checkpoint(source, context)
    own = checkpoint.architecture.context
    if context and context > own:
        raise OptionError(f"context is {context}, but this model's own is {own}; it can only be lowered.", "context")
    tokenizer = checkpoint.tokenizer if chat_template is None else checkpoint.tokenizer.with_template(chat_template)
    runner = open_backend(
        checkpoint.plan,
        checkpoint.weights,
        context or own,
        backend=backend,
        precision=precision,
        threads=threads,
        cache_bytes=cache_bytes,
        progress=progress,
    )
    if not runner.layout.blocks[Kind.PAGES].number:
        least = runner.layout.least_bytes
        raise CapacityError(
            f"The cache needs at least {least:,} bytes ({memory.show(least)}) for one page of "
            f"{PAGE} positions. Raise cache_bytes or free some memory."
        )
    identity = checkpoint.network_identity  # now, since the files may be overwritten while the model is in use
    copy, idle_bytes = quantized_copy(runner, checkpoint.plan, checkpoint.weights), cache_bytes or IDLE_BYTES
    engine = Engine(runner, checkpoint.plan, tokenizer, context or own, speculate, idle_bytes, identity, copy)
    return Model(checkpoint, engine)
