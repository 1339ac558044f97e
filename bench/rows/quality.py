"""Mean KL to float32 and top-token agreement, for nextoken and llama.cpp on the same tokens. Nothing is timed."""

import hashlib
from pathlib import Path

import numpy as np

from bench.divergence import Divergence, divergence, float32_logits, llama_divergence, write_baseline
from bench.field import LLAMA, Contender, Field
from bench.samples import OURS

CHUNK_TOKENS = 512


def quality(field: Field) -> None:
    import nextoken

    baseline = _baseline(field)
    for ours in field.wanted([Contender(OURS, "", precision) for precision in field.precisions]):
        with field.attempt(ours):
            model = nextoken.load(**field.load_options(ours.precision), speculate=False)
            _record(field, ours, divergence(baseline, model.logits), model.info()["weight_bytes"])
    for peer in field.wanted([Contender(LLAMA, "", field.kind)] if LLAMA in field.options.peers else []):
        with field.attempt(peer):
            gguf, program = field.subject.gguf(field.kind), field.options.peers[LLAMA] / "llama-perplexity"
            _record(field, peer, llama_divergence(baseline, program, gguf, field.options.threads), gguf.stat().st_size)


def _baseline(field: Field) -> Path:
    """The float32 log-probabilities, computed once for each model and text."""
    options = field.options
    ids = np.array(field.prose(options.chunks * CHUNK_TOKENS), "<i4").reshape(options.chunks, CHUNK_TOKENS)
    path = options.baselines / f"{field.subject.name}-{hashlib.sha256(ids.tobytes()).hexdigest()[:8]}.kld"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_baseline(path, ids, float32_logits(field.subject.source, options.threads))
    return path


def _record(field: Field, contender: Contender, result: Divergence, size: int) -> None:
    values = {"mean KL, nats": result.kl, "same top token, %": 100 * result.agreement, "weights, MB": size / 1e6}
    field.record(contender, values)
