"""The explorer's answers about a forward pass: embeddings, attention, the logit lens, logit attribution, the head."""

from collections.abc import Iterator

import numpy as np

from nextoken.arrays import Floats
from nextoken.errors import OptionError
from nextoken.explorer import toy_steps
from nextoken.explorer.lab import Answer, Lab, packed, switched_off
from nextoken.explorer.questions import ALL_HEADS_TOKENS, Maps, Pass, Token
from nextoken.probes import Attribution, Trace
from nextoken.probes.lens import TAPS as STREAM
from nextoken.probes.prediction import leaders
from nextoken.probes.tracing import position_in
from nextoken.sampling import softmax

NEIGHBOURS = 8
HEAD_ROWS = 7  # all of the toy's
ATTENTION_ROWS = 256  # traced at a time, since a trace holds every head of the layer


def token(lab: Lab, question: Token) -> Answer:
    model, shape = lab.model, lab.model.architecture
    nearest = model.neighbours(question.id, NEIGHBOURS).nearest
    embedding = model.weights.row("embed", question.id) * np.float32(shape.embedding_scale)
    answer = question.model_dump() | {
        "text": lab.text(question.id),
        "embedding": packed(embedding),
        "neighbours": list(map(vars, nearest)),
    }
    if shape.positions:
        place = model.weights.row("pos_embed", position_in("position", question.position, model.context))
        answer |= {"place": packed(place), "sum": packed(embedding + place)}
    return answer


def attention(lab: Lab, question: Maps) -> Answer:
    ids, name = question.ids, f"blocks.{question.layer}.attn.hook_pattern"
    if len(question.heads) > 1 and len(ids) > ALL_HEADS_TOKENS:
        raise OptionError(f"Past {ALL_HEADS_TOKENS} tokens, ask for one head at a time.")
    first = position_in("start", question.start, len(ids))
    pieces: list[list[Floats]] = [[] for _ in question.heads]
    for start in range(first, len(ids), ATTENTION_ROWS):
        with lab.alone:
            patches = switched_off(question.off)
            pattern = lab.model.trace(ids[: start + ATTENTION_ROWS], name, patches, start=start, logits="last")[name]
        for head, kept in zip(question.heads, pieces, strict=True):
            kept.append(unmasked(pattern[position_in("head", head, len(pattern))]))
    return {"start": first, "maps": [packed_weights(np.concatenate(kept)) for kept in pieces]}


def unmasked(rows: Floats) -> Floats:
    """The last rows of one head's pattern, end to end, each up to its own position."""
    count, positions = rows.shape
    kept: Floats = rows[np.tri(count, positions, positions - count, dtype=bool)]
    return kept


def packed_weights(weights: Floats) -> str:
    return packed(np.rint(weights * 65535), "<u2")


def inside(lab: Lab, question: Pass) -> Answer:
    model, trace = lab.model, lab.trace(question)
    size, logits = model.tokenizer.size, trace.logits[-1]
    best = leaders(logits[:size], HEAD_ROWS).tolist()

    def top_token(probs: Floats) -> Answer:
        leader = int(probs[:size].argmax())
        return {"id": leader, "text": lab.text(leader), "prob": probs.item(leader)}

    def row(one: int) -> Answer:
        weights = packed(model.weights.head_row(one))
        return {"id": one, "text": lab.text(one), "logit": logits.item(one), "weights": weights}

    pushes: list[list[float]] = [[] for _ in model.architecture.blocks]
    for part in split(lab, question, *best[:2]).parts:
        if part.kind == "head" and part.layer is not None:
            pushes[part.layer].append(round(part.value, 4))
    with lab.alone:
        lens = model.lens(trace)
    read = zip(_journeys(lab, trace), softmax(trace.logits), strict=True)
    return {
        "lens": [top_token(probs) | {"winner": probs.item(best[0])} for probs in lens.probs[1:]],
        "guesses": [top_token(probs) | journey for journey, probs in read],
        "pushes": pushes,
        "hidden": packed(_hidden(lab, trace)),
        "rows": list(map(row, best)),
        "blocks": toy_steps.blocks(lab, question) if lab.is_toy else None,
    }


def split(lab: Lab, question: Pass, token: int, other: int) -> Attribution:
    """The difference of two logits, in parts."""
    return lab.model.why(lab.trace(question), token, other)


def _journeys(lab: Lab, trace: Trace) -> Iterator[Answer]:
    """For each traced position: its token, its embedding, and how far each block moves its vector.

    A move is measured against the two vectors' lengths together, so it lies between 0 and 1.
    """
    stream = np.stack([trace[name] for name in lab.model.engine.editor.match(STREAM)], axis=1)
    lengths, moves = np.linalg.norm(stream, axis=-1), np.linalg.norm(np.diff(stream, axis=1), axis=-1)
    changes = (moves / np.maximum(lengths[:, 1:] + lengths[:, :-1], 1e-30)).astype(float).round(3)
    for text, embedding, row in zip(trace.tokens[trace.start :], trace["hook_embed"], changes, strict=True):
        yield {"after": text, "embedding": packed(embedding), "changes": row.tolist()}


def _hidden(lab: Lab, trace: Trace) -> Floats:
    """What the head multiplies: the last position, after the final norm if there is one."""
    weights, blocks = lab.model.weights, len(lab.model.architecture.blocks)
    last = "ln_final.hook_normalized" if "ln_final.hook_normalized" in trace else f"blocks.{blocks - 1}.hook_resid_post"
    hidden: Floats = trace[last][-1]
    for name, apply in (("ln_final.w", np.multiply), ("ln_final.b", np.add)):
        if name in weights:
            hidden = apply(hidden, weights[name])
    return hidden
