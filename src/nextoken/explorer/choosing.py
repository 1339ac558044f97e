"""One choice: its candidates, what each filter cut, where the draw fell, and why a rival lost."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise

import numpy as np

from nextoken.engine.checks import token_ids
from nextoken.errors import PromptError
from nextoken.explorer.inside import split
from nextoken.explorer.lab import Answer, Lab
from nextoken.explorer.questions import Step, Why
from nextoken.probes.prediction import Prediction, leaders, rank
from nextoken.probes.words import word_of
from nextoken.sampling import Choice, Cut, Sampling, softmax

LISTED = 10
PARTS = 7


def predict(lab: Lab, question: Step) -> Prediction:
    logits, sampling = lab.trace(question).logits[-1], question.sampling.resolve()
    return Prediction.of(question.ids, logits, sampling, lab.model.tokenizer, len(question.reply))


def step(lab: Lab, question: Step) -> Answer:
    prediction, size = predict(lab, question), lab.model.tokenizer.size
    choice = prediction.choice
    intact = softmax(lab.trace(question, intact=True).logits[-1]) if question.off else prediction.probs
    also = token_ids([] if question.also is None else [question.also], size)
    wanted = [prediction.token, *also, *leaders(intact[:size], 2).tolist(), *(one.id for one in prediction.top(LISTED))]
    listed = set(list(dict.fromkeys(wanted))[:LISTED])  # always as many, so that the page does not jump
    candidates = [candidate(prediction, token) | {"intact": intact.item(token)} for token in listed]

    others = np.ones(size, bool)
    others[list(listed)] = False
    columns = {"prob": prediction.probs, "tempered": choice.tempered, "final": choice.final}
    rest = {name: float(column[:size][others].sum(dtype=np.float64)) for name, column in columns.items()}
    return {
        "candidates": sorted(candidates, key=lambda one: one["rank"]),
        "chosen": prediction.token,
        "rest": rest | {"count": size - len(listed)},
        "cuts": [_cut(choice, cut) for cut in choice.cuts],
        "penalised": len(set(question.ids)),
        "draw": choice.draw,
        "segments": list(_segments(prediction, listed)),
        "reply": lab.model.decode(question.reply),
    }


def candidate(prediction: Prediction, token: int) -> Answer:
    choice, tokenizer = prediction.choice, prediction.tokenizer
    score = choice.scores.item(token)
    return asdict(prediction.candidate(token)) | {
        "score": score if math.isfinite(score) else None,
        "tempered": choice.tempered.item(token),
        "rank": rank(prediction.logits[: tokenizer.size], token),
        "cut": next((cut.name for cut in choice.cuts if token not in cut.kept), None),
        "decided": prediction.decision.by if token == prediction.token else "you",
        "end": token in tokenizer.end_ids,
    }


def _cut(choice: Choice, cut: Cut) -> Answer:
    """`share` is of what reached the filter, which is the total that top-p itself counts from."""
    kept = choice.tempered[cut.kept].sum(dtype=np.float64).item()
    return {"name": cut.name, "kept": len(cut.kept), "share": cut.mass / (cut.mass + kept)}


def _pushed_out(prediction: Prediction, token: int) -> bool:
    """Whether a token has no chance, and would have one without the penalties."""
    if prediction.final[token] or prediction.choice.scores[token] >= prediction.logits[token]:
        return False
    free = Sampling(**prediction.sampling.drawing)
    return bool(Prediction.of(prediction.ids, prediction.logits, free, prediction.tokenizer).final[token])


def _segments(prediction: Prediction, listed: set[int]) -> Iterator[Answer]:
    """The candidates as they lie on [0, 1). Neighbours that are not listed are merged."""
    order = prediction.choice.order
    edges = np.concatenate(([0], prediction.final[order].cumsum(dtype=np.float64)))
    own = np.flatnonzero(np.isin(order, list(listed)))
    breaks = sorted({0, *own.tolist(), *(own + 1).tolist(), len(order)})
    for first, stop in pairwise(breaks):
        token = int(order[first]) if first in own else None
        text = None if token is None else prediction.tokenizer.token_text(token)
        start = edges.item(first)
        yield {"id": token, "text": text, "start": start, "width": edges.item(stop) - start, "count": stop - first}


def why(lab: Lab, question: Why) -> Answer:
    """With no rival given, it is the best of the tokens that were not chosen."""
    prediction, given = predict(lab, question), question.rival
    if given is None:
        given = next(one.id for one in prediction.top(2) if one.id != prediction.token)
    elif isinstance(given, str) and prediction.text.startswith(" ") and given[:1].isalnum():
        given = f" {given}"  # a word in the same place as the chosen one would start with a space too
    try:
        word = word_of(lab.model.tokenizer, given)
    except PromptError:
        return {"unknown": True}
    rival = word.ids[0]
    answer = {
        "chosen": candidate(prediction, prediction.token),
        "rival": candidate(prediction, rival),
        "pieces": word.tokens,
        "pushed_out": _pushed_out(prediction, rival),
        "sampled": prediction.choice.draw is not None,
    }
    if rival == prediction.token:
        return answer
    parts = split(lab, question, prediction.token, rival).top(1 << 30)
    others = {"count": len(parts[PARTS:]), "value": math.fsum(part.value for part in parts[PARTS:])}
    return answer | {"parts": list(map(asdict, parts[:PARTS])), "others": others}
