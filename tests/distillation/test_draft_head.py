"""The learned draft head: its training, what it changes and what it must not."""

import tempfile

import numpy as np
import pytest
import torch
from support.rig import normal
from support.synthetic import ids, load

import nextoken
from nextoken import CapacityError, OptionError, distillation
from nextoken.backends import pack_linear
from nextoken.distillation import corpus, training
from nextoken.engine.speculative.head import DraftHead


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(distillation, "TOKENS", 1500)
    monkeypatch.setattr(corpus, "TOGETHER", 8)
    for name, value in {"WIDTH": 64, "HIDDEN": 96, "BATCH": 64, "EPOCHS": 8, "RATE": 0.01}.items():
        monkeypatch.setattr(training, name, value)


def labels_of(**options):
    labels = set()
    load(draft="head", progress=lambda label, *_: labels.add(label), **options)
    return labels


def test_gradients_are_autograd_s():
    shapes = {"project": (8, 5), "carry": (8, 8), "embed": (9, 8), "up": (12, 8), "down": (8, 12), "mix": (8, 8)}
    shapes |= {"unembed": (9, 8), "bias": (9,)}
    weights = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    random, states = np.random.default_rng(0), normal(20, 5)
    inputs, choices = random.integers(9, size=(3, 20)), random.integers(9, size=(3, 20, 4))
    probabilities = random.dirichlet(np.ones(4), (3, 20)).astype(np.float32)

    w = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    x, loss = torch.tensor(states) @ w["project"].T, 0
    for tokens, chosen, shares in zip(*map(torch.tensor, (inputs, choices, probabilities)), strict=True):
        x = x + w["embed"][tokens]
        state = torch.rms_norm(x + (torch.rms_norm(x, [8], eps=1e-6) @ w["up"].T).relu() @ w["down"].T, [8], eps=1e-6)
        logits = state @ w["mix"].T @ w["unembed"].T + w["bias"]
        loss, x = loss - (logits.log_softmax(1).gather(1, chosen) * shares).sum(), state @ w["carry"].T
    loss.backward()
    for name, found in training.gradients(weights, states, inputs, choices, probabilities).items():
        np.testing.assert_allclose(found, w[name].grad, atol=2e-4, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("shape", [(1, 1), (33, 100), (200, 384)], ids=str)
def test_a_packed_matrix_multiplies(shape):
    weights, linear = normal(*shape), pack_linear(normal(*shape))
    for seed in (1, 2):
        x = normal(shape[1], seed=seed)
        np.testing.assert_allclose(linear(x), weights @ x, atol=0.05 * shape[1] ** 0.5)


def test_it_learns_to_foresee_the_model(monkeypatch):
    """With its blocks silenced, the model's next token depends on its last alone."""

    def bigrams(arrays):
        for name, array in arrays.items():
            array *= name not in silenced

    silenced = [f"blocks.{layer}.{name}" for layer in range(8) for name in ("attn.o", "attn.o.bias", "mlp.down")]
    monkeypatch.setattr(distillation, "TOKENS", 6000)
    model = load(change=bigrams, draft="head")
    head, right = model.engine.drafters[0]._head, []
    for token in ids(50):
        _, grades = head.advance(normal(model.architecture.width), True, token, [])
        right.append(model.logits([token])[-1].argmax() in grades)
    assert np.mean(right) > 0.6


@pytest.mark.parametrize(("name", "precision"), [("rotary", "exact"), ("rotary", "q8"), ("hybrid", "q8")])
def test_it_changes_no_reply_and_reads_the_state_that_chose_the_token(monkeypatch, name, precision):
    model, plain = load(name, draft="head", precision=precision), load(name, speculate=False, precision=precision)
    roots, advance = [], DraftHead.advance

    def noting(head, state, root, token, asked):
        roots.extend([(state, token)] * root)
        return advance(head, state, root, token, asked)

    monkeypatch.setattr(DraftHead, "advance", noting)
    prompts = [ids(5, seed) for seed in range(3)]
    for options in ({"seed": 1}, {"temperature": 0}):
        roots.clear()
        expected = plain.generate_many(prompts, max_tokens=40, **options)
        assert [model.generate(prompt, max_tokens=40, **options) for prompt in prompts] == expected
        assert model.generate_many(prompts, max_tokens=40, **options) == expected
    unembedding = model.engine.backend.weight(model.checkpoint.plan.head.weight)
    assert roots
    for state, token in roots:
        assert (logits := unembedding @ state)[token] > logits.max() - 0.05 * logits.std()
    assert model.info()["draft_bytes"] > 0


def test_a_chat_model_s_reply_is_unchanged():
    model, plain = nextoken.load(precision="q8", draft="head"), nextoken.load(precision="q8", speculate=False)
    assert model.chat("How do I make tea?", max_tokens=40) == plain.chat("How do I make tea?", max_tokens=40)


def test_it_is_trained_once_for_every_precision_and_not_if_interrupted(tmp_path):
    def interrupt(label, done, total):
        if label == "Training the draft head":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(fingerprint=str(tmp_path), draft="head", progress=interrupt)
    assert "Training the draft head" in labels_of(fingerprint=str(tmp_path))
    assert not any("head" in label for label in labels_of(fingerprint=str(tmp_path), precision="q8"))


def test_refusals(monkeypatch, tmp_path):
    with pytest.raises(OptionError, match="reference back end takes no draft model"):
        load(draft="head", backend="reference")
    with pytest.raises(OptionError, match="precision must be"):
        load(fingerprint=str(tmp_path), draft="head", precision="q3", progress=pytest.fail)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(CapacityError, match="needs a temporary file"):
        load(fingerprint=str(tmp_path), draft="head")
