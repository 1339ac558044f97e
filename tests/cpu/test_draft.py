"""When the draft model is prepared. That it changes no reply is in test_same_bits.py."""

import threading

import pytest
from support.synthetic import ids, load

from nextoken.engine.speculative import models
from nextoken.system import memory


def decode(model, tokens):
    """One step for each token, since a sampled reply this hot is never drafted for. Then let the background finish."""
    for turn in range(tokens // 10):
        model.generate(ids(5), max_tokens=12, ignore_end=True, temperature=50, top_k=0, seed=turn)
        for thread in threading.enumerate():
            if thread.name == "nextoken draft":
                thread.join()
    model.generate(ids(5), max_tokens=4, ignore_end=True)
    return model.info()["draft_bytes"]


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(models, "SMALLEST", 0)


def test_it_is_made_after_some_use_and_then_fetched_at_once(tmp_path):
    model = load(fingerprint=str(tmp_path))
    assert decode(model, 20) == 0
    assert 0 < decode(model, 150) < model.info()["weight_bytes"]
    assert decode(load(fingerprint=str(tmp_path)), 20) > 0


@pytest.mark.parametrize("options", [{"speculate": False}, {"precision": "q8"}], ids=str)
def test_it_is_not_made_where_it_would_not_be_used(options):
    assert decode(load(**options), 150) == 0


def test_it_is_not_made_without_memory_to_spare(monkeypatch):
    model = load()
    monkeypatch.setattr(memory, "available", lambda: 1000)
    model.warm()
    assert decode(model, 150) == 0
