"""Random weights in published shapes, against transformers; and the benchmark. With no device, a tiny shape serves."""

import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.tiny import assert_close

from bench import gpu
from bench.shapes import write_checkpoint
from nextoken.engine.stream import Stream

ON_DEVICE = os.environ.get("NEXTOKEN_TEST_GPU") == "1"
DEVICE, LENGTH, DECODED = ("cuda", 2300, 70) if ON_DEVICE else ("cpu", 12, 3)
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 300, "head_dim": 16}
STAND_IN = {"tiny": gpu.MODELS["SmolLM2-135M"] | TINY | {"num_attention_heads": 2, "num_key_value_heads": 1}}
SHAPES = gpu.MODELS if ON_DEVICE else STAND_IN


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / request.param
    write_checkpoint(path, SHAPES[request.param])
    yield path
    shutil.rmtree(path)


def ours(model):
    """The logits at the end of a long prompt and then of each step, and all the ids that were read."""
    prompt = np.random.default_rng(0).integers(0, model.tokenizer.size, LENGTH).tolist()
    rows, request = [], model.request(prompt, max_tokens=DECODED, ignore_end=True, seed=0)
    request.on_choice = lambda sampler, logits, token: rows.append(logits.copy())
    ids = prompt + Stream(model.engine, request).reply.ids[:-1]
    return np.stack(rows), ids


@torch.no_grad()
def theirs(folder, ids, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    return model(torch.tensor([ids], device=DEVICE), logits_to_keep=DECODED).logits[0].double().cpu().numpy()


def test_exact_matches_transformers(folder, load):
    logits, ids = ours(load(folder, context=4096, cache_bytes=4 << 30))
    assert_close(logits, theirs(folder, ids, torch.float64))


def test_bf16_is_as_close_as_transformers_and_repeats_itself(folder, load):
    model = load(folder, precision="bf16", context=4096, cache_bytes=2 << 30)
    logits, ids = ours(model)
    np.testing.assert_array_equal(ours(model)[0], logits)
    expected = theirs(folder, ids, torch.float64)
    assert np.linalg.norm(logits - expected) <= np.linalg.norm(theirs(folder, ids, torch.bfloat16) - expected)


@pytest.mark.skipif(ON_DEVICE, reason="on a device the benchmark itself is run next")
def test_the_benchmark_runs(folder, load):
    peer = gpu.Transformers(folder, "cpu", lambda function: function)
    prompts = [[5, 6, 7], [8, 9, 10]]
    expected = peer.model.generate(torch.tensor(prompts), min_new_tokens=4, max_new_tokens=4, do_sample=False)[:, 3:]
    assert [peer.generate(prompts, 4) for _ in range(2)] == [expected.tolist()] * 2
    rows = gpu.compare(load(folder, precision="bf16"), peer, gpu.Sizes(batch=2, prompt=3, new=2, prefill=8, rounds=1))
    assert [row.task for row in rows] == ["decode", "decode, batch 2", "prefill 8"]
    assert all(row.ours > 0 and row.theirs > 0 for row in rows)
