"""Nearest neighbours by cosine similarity of embeddings. A word of several tokens takes the mean of theirs."""

from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Floats
from nextoken.probes.prediction import leaders
from nextoken.probes.weight_view import WeightView
from nextoken.probes.words import Word, word_of
from nextoken.text import Tokenizer

_ROWS = 8192  # of the embedding, unpacked at a time


@dataclass(frozen=True)
class Neighbour:
    id: int
    text: str
    similarity: float


@dataclass(frozen=True)
class Neighbours:
    word: Word
    nearest: list[Neighbour]  # best first, without the word's own tokens


@dataclass(frozen=True)
class Similarity:
    cosine: float
    first: Word
    second: Word

    def __float__(self) -> float:
        return self.cosine


def find_neighbours(weights: WeightView, tokenizer: Tokenizer, given: int | str, count: int) -> Neighbours:
    word = word_of(tokenizer, given)
    vector, size = _embedding(weights, word), tokenizer.size
    pieces = (weights.stored("embed", start, min(start + _ROWS, size)) for start in range(0, size, _ROWS))
    cosines = np.concatenate([_cosines(rows, vector) for rows in pieces])
    cosines[word.ids] = -np.inf
    nearest = [token for token in leaders(cosines, count).tolist() if token not in word.ids]
    return Neighbours(word, [Neighbour(token, tokenizer.token_text(token), cosines.item(token)) for token in nearest])


def measure_similarity(weights: WeightView, tokenizer: Tokenizer, first: int | str, second: int | str) -> Similarity:
    words = word_of(tokenizer, first), word_of(tokenizer, second)
    a, b = (_embedding(weights, word) for word in words)
    return Similarity(_cosines(a[None], b).item(), *words)


def _embedding(weights: WeightView, word: Word) -> Floats:
    mean: Floats = np.mean([weights.row("embed", token) for token in word.ids], axis=0)
    return mean


def _cosines(rows: Floats, vector: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)) * np.linalg.norm(vector)
    cosines: Floats = np.einsum("ij,j->i", rows, vector) / np.maximum(lengths, 1e-30)  # BLAS would start threads
    return cosines.clip(-1, 1)
