"""What the kernels compute, against transformers, the reference back end and the CPU's quantized weights."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from support.gguf_files import write_gguf
from support.tiny import assert_close, assert_same_model, in_float64, logits_of, random_ids

import nextoken
from nextoken.backends.reference import ReferenceBackend
from nextoken.engine import Engine
from nextoken.engine.stream import Stream
from nextoken.graph.weights import Tensor, Weights
from nextoken.model import Model
from nextoken.probes import steer, zero_head


def error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def decoded_logits(model, prompt, count):
    """The logits of a few steps from the cache, and the tokens that they follow."""
    rows, request = [], model.request(prompt, max_tokens=count, ignore_end=True)
    request.on_choice = lambda sampler, logits, token: rows.append(logits.copy())
    ids = prompt + Stream(model.engine, request).reply.ids[:-1]
    return np.stack(rows), ids


def reference_with_weights_of(model):
    plan, backend = model.checkpoint.plan, model.engine.backend
    weights = Weights({name: Tensor.holding(backend.weight(name)) for name in plan.weights})
    engine = Engine(
        ReferenceBackend(plan, weights, model.context, 1 << 24), plan, model.tokenizer, model.context, False, 0
    )
    return Model(model.checkpoint, engine)


@pytest.mark.parametrize("name", ["llama", "gpt2", "pythia", "granite", "gemma3"])
def test_exact_matches_transformers(tiny, load, name):
    assert_same_model(load(tiny(name)), in_float64(tiny(name)), random_ids(64), decoded=2)


def test_the_toy_matches_the_reference(load):
    ids = list(range(6))
    assert_close(load("toy").logits(ids), nextoken.load("toy", backend="reference").logits(ids))


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_bf16_is_as_close_as_transformers_in_bfloat16(tiny, load, name):
    model, original = load(tiny(name), precision="bf16"), in_float64(tiny(name))
    steps, ids = decoded_logits(model, random_ids(70), 3)
    expected = logits_of(original, ids)
    with torch.no_grad():
        peer = transformers.AutoModelForCausalLM.from_pretrained(tiny(name), dtype=torch.bfloat16)
        theirs = error(peer(torch.tensor([ids])).logits[0].float().numpy(), expected)
    assert 1e-4 < error(model.logits(ids), expected) <= theirs
    assert error(steps, expected[-3:]) <= 1.5 * theirs  # three rows say less than seventy


@pytest.mark.parametrize("source", ["q8", "q4", "Q4_1", "Q4_K", "Q5_K", "Q6_K"])
def test_quantized_weights_are_the_cpus_and_are_applied(tiny, load, tmp_path, source):
    path, precision = tiny("granite"), source
    if source.startswith("Q"):
        path, precision = write_gguf(tmp_path / "m.gguf", tiny("wide"), kind=gguf.GGMLQuantizationType[source]), None
    model, cpu = load(path, precision=precision), nextoken.load(path, backend="cpu", precision=precision)
    for name in model.checkpoint.plan.weights:
        np.testing.assert_allclose(model.engine.backend.weight(name), cpu.engine.backend.weight(name), atol=1e-6)
    steps, ids = decoded_logits(model, random_ids(9), 2)
    assert error(steps, reference_with_weights_of(model).logits(ids)[-2:]) < 0.03  # activations are bfloat16


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_every_tap_matches_the_reference(tiny, load, name):
    model, reference = load(tiny(name)), nextoken.load(tiny(name), backend="reference")
    got, expected = (it.trace(random_ids(12), taps="*", max_tokens=2, ignore_end=True) for it in (model, reference))
    for hook in model.hooks:
        np.testing.assert_allclose(got[hook], expected[hook], atol=2e-4, rtol=1e-4, err_msg=hook)


@pytest.mark.parametrize("kind", ["python", "affine"])
def test_every_patch_matches_the_reference(tiny, load, kind):
    model, reference = load(tiny("small")), nextoken.load(tiny("small"), backend="reference")
    patches = {"*": lambda value, positions: value * 1.05}
    if kind == "affine":
        shapes = {
            hook: op.shape for hook, op in model.engine.editor.hooks.items() if hook in model.checkpoint.plan.named
        }
        patches = {hook: steer(np.linspace(0.1, 0.2, shape[-1])) for hook, shape in shapes.items()}
        patches["blocks.0.attn.hook_z"] = zero_head(1)
    got, expected = (
        it.trace(random_ids(9), "*resid*", patches, max_tokens=4, ignore_end=True) for it in (model, reference)
    )
    assert_close(got.logits, expected.logits)
    assert error(got.logits[:9], reference.logits(random_ids(9))) > 0.02
    np.testing.assert_allclose(got["blocks.0.hook_resid_mid"], expected["blocks.0.hook_resid_mid"], atol=2e-4)


def test_the_lens_and_a_sweep_match_the_reference(tiny, load):
    pair = load(tiny("small")), nextoken.load(tiny("small"), backend="reference")
    assert_close(*(model.lens([1, 2, 3]).logits for model in pair))
    got, expected = (model.sweep([1, 2, 3], [1, 9, 3], 5, 6).scores for model in pair)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_window_slides_over_pages_that_are_given_back(tiny, load):
    model, reference = load(tiny("mistral")), nextoken.load(tiny("mistral"), backend="reference")
    model.engine.scheduler.chunk = 90
    steps, ids = decoded_logits(model, random_ids(145), 5)
    assert_close(steps, reference.logits(ids)[-5:])


def test_chunks_batch_mates_and_a_reused_prefix_change_no_bit(tiny, load):
    prompt, alone, crowded = random_ids(70), *(load(tiny("small"), precision="bf16") for _ in range(2))
    expected, _ = decoded_logits(alone, prompt, 3)
    np.testing.assert_array_equal(decoded_logits(alone, prompt, 3)[0], expected)
    assert alone.generate(prompt, max_tokens=1).cached_tokens == 69
    crowded.engine.scheduler.chunk = 29
    crowded.engine.submit(crowded.request(random_ids(5, seed=1), max_tokens=9, ignore_end=True))
    np.testing.assert_array_equal(decoded_logits(crowded, prompt, 3)[0], expected)


@pytest.mark.parametrize("name", ["small", "mistral"])
def test_a_nan_reaches_no_earlier_position(tiny, load, name):
    def spoil(value, positions):
        value[positions == 5] = np.nan
        return value

    model, ids = load(tiny(name)), random_ids(9)
    logits = model.trace(ids, [], {"hook_embed": spoil}).logits
    assert_close(logits[:5], model.logits(ids)[:5])
    assert np.isnan(logits[5:]).all()
