"""The screened head chooses what the whole head would."""

from dataclasses import replace

import numpy as np
import pytest
from support import synthetic
from support.synthetic import VOCABULARY, ids, segment

import nextoken
from nextoken.backends.base import Greedy
from nextoken.backends.cpu import screening
from nextoken.edits import Edits


@pytest.fixture
def load(monkeypatch):
    """A model small enough to be quick, screened in every step that allows it."""
    monkeypatch.setattr(screening, "SMALLEST", 0)
    monkeypatch.setattr(screening, "PAYS_BELOW", 99)
    plain = synthetic.ARCHITECTURES["learned"]
    wide = replace(plain, width=128, blocks=plain.blocks[:1], tied=False, logit_scale=0.5)
    monkeypatch.setitem(synthetic.ARCHITECTURES, "screened", wide)
    return lambda **options: synthetic.load("screened", precision="q8", **options)


def near_ties(arrays):
    """Rows in different panels that differ by far less than the copy's rounding, and some that are equal."""
    head = arrays["unembed"]
    head[100:200] = head[:100] + 0.002 * head[100:200]
    head[200:210] = head[:10]


@pytest.mark.parametrize("change", [lambda arrays: None, near_ties], ids=["random", "near ties"])
def test_only_logits_that_cannot_win_are_left_out(isa, load, change):
    engine = load(change=change).engine
    plan, skipped = engine.editor.prepare(Edits()), 0
    for seed in range(60):
        tokens, size = ids(1 + seed % 4, seed), VOCABULARY - seed % 40
        whole = engine.backend.step(plan, [segment(tokens, 0, [0], len(tokens))])[0].logits.copy()
        penalised = np.argsort(-whole[-1])[: seed % 7]  # the leaders, so that they cannot set the threshold
        asked = segment(tokens, 0, [0], len(tokens), greedy=Greedy(penalised, size))
        screened = engine.backend.step(plan, [asked])[0].logits
        left_out = screened == -np.inf
        np.testing.assert_array_equal(screened[~left_out], whole[~left_out])
        best = np.delete(whole[:, :size], [t for t in (*penalised, *tokens) if t < size], axis=1).max(1, keepdims=True)
        assert (whole < best)[left_out].all()
        skipped += left_out.sum()
    assert skipped > 1000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.5},
        {"frequency_penalty": 1.0},
        {"presence_penalty": -2.0},
        {"logit_bias": {7: 3.0}},
        {"seed": 1},
    ],
    ids=str,
)
def test_replies_are_the_same(load, options):
    model, plain = load(change=near_ties), load(change=near_ties, speculate=False)
    plain.engine.backend.screen = None
    prompts, options = [ids(9, seed) for seed in range(3)], options | {"max_tokens": 60, "ignore_end": True}
    expected = [plain.generate(prompt, **options) for prompt in prompts]
    assert [model.generate(prompt, **options) for prompt in prompts] == expected
    assert model.generate_many(prompts, **options) == expected


def test_whoever_looks_sees_every_logit(load):
    model = load()
    assert np.isfinite(model.predict(ids(3)).logits).all()
    assert np.isfinite(model.trace(ids(3), taps=[], max_tokens=3).logits).all()


def test_nan_is_still_an_error(load):
    model = load(change=lambda arrays: arrays["ln_final.gain"].fill(np.nan))
    with pytest.raises(nextoken.NextokenError, match="NaN"):
        model.generate(ids(3), max_tokens=2)


def test_a_real_head_is_mostly_spared():
    model = nextoken.load("HuggingFaceTB/SmolLM2-135M-Instruct", precision="q8")
    engine, prompt = model.engine, model.chat_prompt("Explain RAG")
    asked = segment(prompt, 0, [0], greedy=Greedy(np.array(prompt), model.tokenizer.size))
    with engine:
        assert np.isfinite(engine.backend.step(engine.editor.prepare(Edits()), [asked])[0].logits).mean() < 0.1
    screened = model.chat("Explain RAG", max_tokens=40)
    engine.backend.screen = None
    assert model.chat("Explain RAG", max_tokens=40) == screened
