"""The static n-gram table against a plain count of the same texts."""

import random
from collections import Counter

import pytest

from nextoken.engine.speculative import table
from nextoken.text import Tokenizer

WORDS = [*"abcdefghij", "<eos>"]


def probability(texts, context, token):
    """Witten–Bell interpolation, by its definition."""
    size = len(context)
    counts = Counter(text[at] for text in texts for at in range(size, len(text)) if text[at - size : at] == context)
    shorter = probability(texts, context[1:], token) if context else 0
    passed_on = table.BACKOFF * len(counts)
    return (counts[token] + passed_on * shorter) / (counts.total() + passed_on) if counts else shorter


@pytest.fixture
def counted(tmp_path, monkeypatch):
    draw = random.Random(0)
    texts = [draw.choices(range(4), [8, 4, 2, 1], k=draw.randrange(40)) for _ in range(12)]
    (path := tmp_path / "text").write_text("\n\f".join(["header", *(" ".join(WORDS[id] for id in t) for t in texts)]))
    monkeypatch.setattr(table, "TEXT", path)
    monkeypatch.setattr(table, "_SAMPLE", "a b")
    return texts


def test_followers_have_their_interpolated_probabilities(counted):
    for _ in range(2):  # counted, then read from the disk cache
        ngrams, draw = table.NgramTable(Tokenizer.from_words(WORDS, "<eos>")), random.Random(1)
        ngrams.load(wait=True)
        for _ in range(100):
            tail = draw.choices(range(5), k=draw.randrange(6))
            followers = ngrams.followers(tuple(tail))
            expected = [probability(counted, tail[-3:], token) for token, _ in followers]
            assert expected == sorted((probability(counted, tail[-3:], token) for token in range(4)), reverse=True)
            for (_, grade), share in zip(followers, expected, strict=True):
                assert 0.84 < 2 ** (-grade / 2) / share < 1.19 or grade == table.GRADES - 1


def test_a_vocabulary_that_cannot_spell_the_text_gets_no_table():
    ngrams = table.NgramTable(Tokenizer.from_words(WORDS, "<eos>"))
    ngrams.load(wait=True)
    assert ngrams.followers((1, 2)) == []


def test_the_text_says_that_a_model_wrote_it():
    assert table.TEXT.read_text(encoding="utf-8").startswith("Model-written")
