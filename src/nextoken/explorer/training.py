"""The first lesson: a copy of the toy learns some sentences by gradient descent, one step at a time."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nextoken.arrays import Floats
from nextoken.checkpoint import Checkpoint
from nextoken.explorer.lab import Answer, Lab, problem
from nextoken.explorer.questions import SENTENCE_WORDS, SENTENCES, VOCABULARY, WORD_CHARACTERS, Training
from nextoken.families import toy
from nextoken.graph.weights import Tensor, Weights
from nextoken.model import Model, on_reference
from nextoken.probes import WeightGradients
from nextoken.sampling import softmax
from nextoken.text.tokenizer import Tokenizer
from nextoken.transformer import forward

EXAMPLES = {
    "en": Training(text="the cat eats fish\nthe dog eats meat\na cat wants meat\na dog wants fish"),
    "es": Training(text="el gato come pescado\nel perro come carne\nun gato quiere carne\nun perro quiere pescado"),
}
NEW_ROWS = 0.01  # the spread of a new word's first weights: small, so that what it learns soon outweighs them

Sentences = tuple[tuple[str, ...], ...]


def toy_with(words: Sequence[str], context: int) -> Model:
    """A copy of the toy, with a seeded row in the embedding and in the head for each word that the toy lacks."""
    vocabulary, arrays = list(dict.fromkeys([*toy.WORDS, *words])), toy.weights()
    shape = replace(toy.ARCHITECTURE, vocabulary=len(vocabulary), context=context)
    added = np.random.RandomState(0).randn(2, len(vocabulary) - len(toy.WORDS), shape.width) * NEW_ROWS
    for name, rows in zip(("embed", "unembed"), added, strict=True):
        arrays[name] = np.vstack([arrays[name], rows], dtype=np.float32)
    arrays["pos_embed"] = arrays["pos_embed"][:context]
    weights = Weights({name: Tensor.holding(array) for name, array in arrays.items()})
    tokenizer = Tokenizer.from_words(vocabulary, toy.END)
    return on_reference(Checkpoint("toy", shape, forward(shape), weights, tokenizer), tokenizer, context)


def descent(model: Model, texts: Sequence[str | list[int]], rate: float) -> Iterator[tuple[Model, WeightGradients]]:
    """The model after 0, 1, 2... steps, with the gradients that it takes its next step by."""
    while True:
        gradients = model.weight_gradients(texts)
        yield model, gradients
        model = model.descend(gradients, rate)


class _Step(NamedTuple):
    checkpoint: Checkpoint
    gradients: WeightGradients
    directions: Floats  # each word's embedding, at length 1
    plane: Floats  # [width, 2]: what the map projects them on


class _Course:
    """One training run. Its steps are kept, so going on costs one step and going back none."""

    def __init__(self, sentences: Sentences, rate: float) -> None:
        self.words = list(dict.fromkeys(word for sentence in sentences for word in sentence))
        model = toy_with(self.words, SENTENCE_WORDS + 1)
        ids = model.tokenizer.inner.get_vocab()
        self.rows = [ids[word] for word in self.words]
        self.texts = [[ids[word] for word in (*sentence, toy.END)] for sentence in sentences]
        self._descent, self._lock = descent(model, self.texts, rate), threading.Lock()
        self._steps: list[_Step] = []

    def until(self, count: int) -> list[_Step]:
        with self._lock:
            while len(self._steps) <= count:
                model, gradients = next(self._descent)
                rows = model.weights["W_E"][self.rows]
                directions = rows / np.linalg.norm(rows, axis=1, keepdims=True)
                plane = self._steps[-1].plane if self._steps else np.linalg.svd(directions)[2][:2].T
                self._steps.append(_Step(model.checkpoint, gradients, directions, _turned(plane, directions)))
            return self._steps[: count + 1]


_course = lru_cache(maxsize=8)(_Course)


def _turned(plane: Floats, directions: Floats) -> Floats:
    """One round of subspace iteration: the map follows the two principal axes, and never flips as PCA's would."""
    left, _, right = np.linalg.svd(plane + directions.T @ directions @ plane, full_matrices=False)
    return np.asarray(left @ right)


def train(_: Lab, question: Training) -> Answer:
    lines = (tuple(word for word in line.split() if word != toy.END) for line in question.text.splitlines())
    sentences = tuple(filter(None, lines))
    if refusal := _problem(sentences):
        return refusal
    course = _course(sentences, question.rate)
    steps = course.until(question.steps)
    first, (checkpoint, gradients, directions, plane) = steps[0], steps[-1]
    model = on_reference(checkpoint, checkpoint.tokenizer, checkpoint.architecture.context)

    return {
        "rate": question.rate,
        "losses": [step.gradients.loss for step in steps],
        "words": [model.tokenizer.inner.id_to_token(token) for token in range(model.tokenizer.size)],
        "sentences": [{"ids": ids, "probs": softmax(model.logits(ids[:-1])).tolist()} for ids in course.texts],
        "head": {"weights": model.weights["W_U"].T.tolist(), "gradients": gradients["W_U"].T.tolist()},
        "map": {
            "ids": course.rows,
            "points": (directions @ plane).tolist(),
            "cosines": (directions @ directions.T).tolist(),
            "first": (first.directions @ first.directions.T).tolist(),
        },
    }


def _problem(sentences: Sentences) -> Answer | None:
    words = {word for sentence in sentences for word in sentence}
    if not words:
        return problem("no-sentence")
    for code, count, limit in (
        ("sentences", len(sentences), SENTENCES),
        ("sentence-words", max(map(len, sentences)), SENTENCE_WORDS),
        ("word-characters", max(map(len, words)), WORD_CHARACTERS),
        ("vocabulary", len(words), VOCABULARY),
    ):
        if count > limit:
            return problem(code, count=count, limit=limit)
    return None
