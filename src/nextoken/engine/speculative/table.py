"""The static n-gram table: what tends to follow the last few tokens, counted from a model-written text.

It is the same for every request, so nothing that one user sends reaches another through it.
"""

import threading
from bisect import bisect_left
from contextlib import suppress
from pathlib import Path

import numpy as np

from nextoken.arrays import Array, Ints
from nextoken.errors import NextokenError
from nextoken.system import disk_cache
from nextoken.text import Tokenizer

TEXT = Path(__file__).with_name("ngram_text.txt")  # a header, then replies, with a form feed before each
ORDER = 3  # tokens of context
WIDTH = 4  # followers kept for each context
BITS = 21  # for each token of a context's key
GRADES = 16  # a follower of grade g has a probability of about 2^(−g/2)
BACKOFF = 1.5  # the counts that each distinct follower of a context passes on to the shorter context (Witten–Bell)
_SAMPLE = "Tokenizers that split this alike, 1234 «größer» 你好\n\t    don't differ enough to matter."


class NgramTable:
    """Empty until it has been read from the disk cache, or counted in the background."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._loader: threading.Thread | None = None
        self._view: tuple[memoryview, memoryview] | None = None  # sorted keys, and WIDTH followers for each

    def followers(self, tail: tuple[int, ...]) -> list[tuple[int, int]]:
        """(token, grade), likeliest first, by the longest end of `tail` that the text holds."""
        if self._view is None:
            self.load()
            return []
        (keys, rows), key = self._view, 0
        for token in tail[-ORDER:]:
            key = key << BITS | token + 1
        for length in range(ORDER, -1, -1):
            key &= (1 << BITS * length) - 1
            if keys[at := bisect_left(keys, key, 0, len(keys) - 1)] == key:
                break
        return [divmod(entry, GRADES) for entry in rows[at * WIDTH : (at + 1) * WIDTH]]

    def load(self, wait: bool = False) -> None:
        if self._loader is None:
            self._loader = threading.Thread(target=self._load, name="nextoken n-grams")
            self._loader.start()
        if wait:
            self._loader.join()

    def _load(self) -> None:
        tokenizer = self._tokenizer
        if tokenizer.size >= 1 << BITS:
            return
        with suppress(NextokenError):  # a vocabulary that cannot spell the text gets no table
            text, recipe = TEXT.read_text(encoding="utf-8"), Path(__file__).read_bytes()
            file = disk_cache.path("weights", "ngrams", tokenizer.size, tokenizer.encode(_SAMPLE), recipe, text)
            if (data := disk_cache.read(file)) is None:
                replies = [tokenizer.encode(reply) for reply in text.split("\n\f")[1:]]
                disk_cache.write(file, [data := b"".join(part.tobytes() for part in count_ngrams(replies))])
            split = len(data) // (8 + 4 * WIDTH) * 8
            self._view = memoryview(data)[:split].cast("q"), memoryview(data)[split:].cast("i")


def count_ngrams(texts: list[list[int]]) -> tuple[Ints, Array]:
    """Every context's key, sorted, and its likeliest followers as token · GRADES + grade."""
    padded = np.array([token for text in texts for token in (*[-1] * ORDER, *text)], np.int64)
    at = np.flatnonzero(padded >= 0)
    keys, levels = np.zeros(len(at), np.int64), list[tuple[Ints, Ints, Array]]()
    for length in range(ORDER + 1):
        if length:
            inside = padded[at - length] >= 0
            at, keys = at[inside], keys[inside]
            keys |= padded[at - length] + 1 << BITS * (length - 1)
        contexts, owners = np.unique(keys, return_inverse=True)
        pairs, counts = np.unique(owners << BITS | padded[at], return_counts=True)
        passed_on = BACKOFF * np.bincount(pairs >> BITS)
        totals = np.bincount(owners) + passed_on
        shares = counts / totals[pairs >> BITS]
        if levels:
            shorter, tokens, probabilities = levels[-1]
            parents = np.searchsorted(shorter, contexts & (1 << BITS * (length - 1)) - 1)
            inherited = np.arange(len(contexts))[:, None] << BITS | tokens[parents]
            pairs, merged = np.unique(np.concatenate([pairs, inherited.ravel()]), return_inverse=True)
            backed_off = probabilities[parents] * (passed_on / totals)[:, None]
            shares = np.bincount(merged, np.concatenate([shares, backed_off.ravel()]))
        order = np.lexsort((-shares, pairs >> BITS))
        best = order[np.searchsorted(pairs >> BITS, np.arange(len(contexts)))[:, None] + np.arange(WIDTH)]
        levels.append((contexts, pairs[best] & (1 << BITS) - 1, shares[best]))
    contexts, tokens, probabilities = (np.concatenate(parts) for parts in zip(*levels, strict=True))
    grades = np.minimum(np.rint(-2 * np.log2(probabilities)), GRADES - 1)
    return contexts, (tokens * GRADES + grades).astype(np.int32)
