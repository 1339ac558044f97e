"""`load`: from a source and options to a `Model`, with its back end and whatever drafts for it."""

import os
from typing import Never

from nextoken.backends import open_backend, open_draft, quantized_copy
from nextoken.backends.base import Backend, Progress
from nextoken.backends.cache import PAGE, Kind
from nextoken.checkpoint import Checkpoint, open_checkpoint
from nextoken.engine import Engine
from nextoken.engine.builder import RequestMaker
from nextoken.engine.checks import switch, whole_number
from nextoken.engine.speculative import DraftHead, DraftModel
from nextoken.errors import CapacityError, OptionError
from nextoken.model import DEFAULT_MODEL, IDLE_BYTES, Model, require_task
from nextoken.quant.formats import CALIBRATED
from nextoken.system import memory
from nextoken.text.tokenizer import Tokenizer

HEAD = "head"  # as `draft`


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
    *,
    adapter: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] | None = None,
    **unknown: Never,
) -> Model:
    """Load a hub id, a folder, a .gguf file, or "toy".

    `precision` is "exact", "bf16", or quantization to "q8", "q6" or "q4". `context` lowers the model's own.
    `speculate` is speculative decoding, which changes no reply. `chat_template` is a template's text. `cache_bytes`
    caps the KV and prefix cache, as in 10**9 or "1GB". `progress(label, done, total)` is called while weights are
    prepared. `adapter` is a LoRA adapter's folder or hub id; given as `source`, an adapter brings its own base model.
    `draft` names a smaller model with the same vocabulary, to draft for this one; or is "head", for a small network
    that is trained to do so at the first load, in some minutes.
    """
    # Whatever can be refused without the model is refused before it is downloaded.
    for name in unknown:
        raise OptionError(f"load has no option {name!r}. Sampling options belong to generate, chat and predict.", name)
    threads = None if threads is None else whole_number("threads", threads, 1)
    context = None if context is None else whole_number("context", context, 1)
    cache_bytes = None if cache_bytes is None else memory.byte_count("cache_bytes", cache_bytes)
    speculate = switch("speculate", speculate, True)
    if draft is not None and not speculate:
        raise OptionError("draft is for speculative decoding, which speculate turns off. Leave one out.", "draft")
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function of (label, done, total), not {progress!r:.60}.", "progress")
    if chat_template is not None:
        from nextoken.chat.template import check_template  # only chat pays for importing Jinja

        check_template(chat_template)

    checkpoint = open_checkpoint(source, context, adapter)
    context = context or (checkpoint.pooling.length if checkpoint.pooling else checkpoint.architecture.context)
    if draft is not None:
        require_task(checkpoint, "generate", "take a draft model")
        if str(backend) in ("cuda", "reference"):
            raise OptionError(f"The {backend} back end takes no draft model; use backend='cpu'.", "draft")
    if checkpoint.pooling and str(precision) in CALIBRATED:
        cause = f"precision {precision} is calibrated on text that a model writes, and {checkpoint.name} writes none"
        raise OptionError(f"{cause}. Use q8.", "precision")
    speculate = speculate and not checkpoint.pooling
    tokenizer = checkpoint.tokenizer if chat_template is None else checkpoint.tokenizer.with_template(chat_template)
    head = (
        _draft_head(checkpoint, tokenizer, backend, precision, threads, cache_bytes, progress)
        if isinstance(draft, str) and draft == HEAD
        else None
    )
    smaller = None if draft is None or head else _draft_checkpoint(draft, checkpoint)
    runner = open_backend(
        checkpoint.plan,
        checkpoint.weights,
        context,
        backend=backend,
        precision=precision,
        threads=threads,
        cache_bytes=cache_bytes,
        progress=progress,
    )
    _require_one_page(runner)
    identity = checkpoint.network_identity  # now, since the files may be overwritten while the model is in use
    drafting, idle_bytes = _draft_model(runner, checkpoint, smaller, context, progress), cache_bytes or IDLE_BYTES
    engine = Engine(runner, checkpoint.plan, tokenizer, context, speculate, idle_bytes, identity, drafting, head)
    return Model(checkpoint, engine)


def _draft_checkpoint(source: str | os.PathLike[str], target: Checkpoint) -> Checkpoint:
    draft = open_checkpoint(source)
    require_task(draft, "generate", "draft")
    ours, theirs = (checkpoint.tokenizer.inner.get_vocab() for checkpoint in (target, draft))
    if differing := ours.items() ^ theirs.items():
        raise OptionError(
            f"draft needs the vocabulary of {target.name}, with its {len(ours):,} tokens. {draft.name} has "
            f"{len(theirs):,}, and they first differ at id {min(id for _, id in differing):,}. "
            "Choose a smaller model of the same series.",
            "draft",
        )
    return draft


def _draft_head(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    backend: str,
    precision: str | None,
    threads: int | None,
    cache_bytes: int | None,
    progress: Progress | None,
) -> DraftHead:
    """One head serves every precision. The model that writes its corpus is gone before the real one is loaded."""
    from nextoken.distillation import corpus, draft_head

    plan, context = checkpoint.plan, min(checkpoint.architecture.context, corpus.CONTEXT)

    def writer() -> RequestMaker:
        runner = open_backend(
            plan,
            checkpoint.weights,
            context,
            backend=backend,
            precision="q8" if precision is None or str(precision) in ("exact", "bf16") else precision,
            threads=threads,
            cache_bytes=cache_bytes,
            progress=progress,
        )
        _require_one_page(runner)
        engine = Engine(runner, plan, tokenizer, context, speculate=False, idle_bytes=0)
        engine.limit_cache(corpus.CACHE_BYTES)
        return Model(checkpoint, engine).request

    return draft_head(plan, checkpoint.network_identity, writer, progress)


def _draft_model(
    runner: Backend, checkpoint: Checkpoint, smaller: Checkpoint | None, context: int, progress: Progress | None
) -> DraftModel | None:
    if smaller:
        context = min(context, smaller.architecture.context)
        return DraftModel(smaller.plan, open_draft(runner, smaller.plan, smaller.weights, context, progress))
    copy = quantized_copy(runner, checkpoint.plan, checkpoint.weights)
    return DraftModel(checkpoint.plan, copy) if copy else None


def _require_one_page(backend: Backend) -> None:
    if not backend.layout.blocks[Kind.PAGES].number:
        least = backend.layout.least_bytes
        raise CapacityError(
            f"The cache needs at least {least:,} bytes ({memory.show(least)}) for one page of "
            f"{PAGE} positions. Raise cache_bytes or free some memory."
        )
