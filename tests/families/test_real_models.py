"""Published weights against transformers in float64, and the toy against its worked example."""

import numpy as np
import pytest
from support.bfloat import multiply_in_bfloat16
from support.tiny import assert_same_model, in_float64

import nextoken

PROMPT = "When Mary and John went to the store, John gave a drink to"
MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    return nextoken.load(request.param), in_float64(request.param)


def test_every_position_of_a_long_text(pair):
    model, original = pair
    ids = model.encode(np.__doc__ + np.linalg.__doc__)[:1020]
    assert len(ids) == 1020
    assert_same_model(model, original, ids, decoded=4)


def test_granite_4():
    model = nextoken.load(GRANITE, speculate=False)
    assert_same_model(model, in_float64(GRANITE), model.encode(PROMPT), decoded=2)


@pytest.mark.parametrize("penalty", [1.0, 1.1])
def test_greedy_ids(pair, penalty):
    import torch

    model, original = pair
    ids = model.encode(PROMPT)
    expected = original.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False, repetition_penalty=penalty)
    expected = [id for id in expected[0, len(ids) :].tolist() if id != original.config.eos_token_id]
    assert model.generate(ids, max_tokens=16, repetition_penalty=penalty).ids == expected


def test_bf16_is_nearer_to_exact_than_transformers_in_bfloat16_is(monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM

    multiply_in_bfloat16(monkeypatch)  # the less exact way
    exact, narrow = (nextoken.load(MODELS[2], precision=name, speculate=False) for name in ("exact", "bf16"))
    ids = exact.encode(np.__doc__)[:24]
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(MODELS[2], dtype=torch.bfloat16)(torch.tensor([ids])).logits[0]
    truth, ours, theirs = (
        torch.as_tensor(logits).double().log_softmax(-1) for logits in (exact.logits(ids), narrow.logits(ids), theirs)
    )
    our_kl, their_kl = ((truth.exp() * (truth - other)).sum(-1).mean().item() for other in (ours, theirs))
    assert 0 < our_kl < their_kl
