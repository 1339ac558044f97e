"""Taps and patches against hooks in transformers and against TransformerLens; and the examples."""

import functools
import runpy
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.probing import assert_near

import nextoken
from nextoken.sampling import log_softmax

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "When Mary and John went to the store, John gave a drink to"

# A value in a block → the module of transformers' block, and whether the value is its input or its output.
PLACES = {
    GPT2: {
        "hook_resid_pre": ("ln_1", "in"),
        "attn.hook_z": ("attn.c_proj", "in"),
        "hook_attn_out": ("attn.c_proj", "out"),
        "hook_resid_mid": ("ln_2", "in"),
        "mlp.hook_pre": ("mlp.c_fc", "out"),
        "mlp.hook_post": ("mlp.c_proj", "in"),
        "hook_mlp_out": ("mlp", "out"),
        "hook_resid_post": ("", "out"),
    },
    SMOL: {
        "hook_resid_pre": ("input_layernorm", "in"),
        "attn.hook_q": ("self_attn.q_proj", "out"),
        "attn.hook_k": ("self_attn.k_proj", "out"),
        "attn.hook_v": ("self_attn.v_proj", "out"),
        "attn.hook_z": ("self_attn.o_proj", "in"),
        "hook_attn_out": ("self_attn.o_proj", "out"),
        "hook_resid_mid": ("post_attention_layernorm", "in"),
        "mlp.hook_pre": ("mlp.gate_proj", "out"),
        "mlp.hook_pre_linear": ("mlp.up_proj", "out"),
        "mlp.hook_post": ("mlp.down_proj", "in"),
        "hook_mlp_out": ("mlp", "out"),
        "hook_resid_post": ("", "out"),
    },
}


class Hooked:
    """transformers' model, with a function of [tokens, width] applied at each named value."""

    def __init__(self, source):
        self.source = source
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, **options).requires_grad_(False)

    def hooks(self, functions):
        stack = ExitStack()
        for name, function in functions.items():
            _, layer, kind = name.split(".", 2)
            path, side = PLACES[self.source][kind]
            blocks = self.model.transformer.h if self.source == GPT2 else self.model.model.layers
            module = blocks[int(layer)].get_submodule(path)
            if side == "in":
                stack.enter_context(module.register_forward_pre_hook(lambda _, xs, f=function: f(xs[0][0])[None]))
            else:
                stack.enter_context(module.register_forward_hook(lambda _, xs, y, f=function: f(y[0])[None]))
        return stack


@pytest.fixture(scope="module")
def published():
    return functools.cache(nextoken.load)


@pytest.fixture(scope="module", params=[GPT2, SMOL])
def pair(request, published):
    return published(request.param), Hooked(request.param)


def test_taps_match_hooks_in_transformers(pair):
    model, hooked = pair
    trace, seen = model.trace(PROMPT, max_tokens=3), {}
    names = [name for name in trace if name.split(".", 2)[-1] in PLACES[hooked.source]]
    with hooked.hooks({name: functools.partial(seen.setdefault, name) for name in names}):
        output = hooked.model(torch.tensor([trace.ids]), output_attentions=True)
    assert len(seen) == len(PLACES[hooked.source]) * len(model.architecture.blocks)
    for name, value in seen.items():
        for ours, theirs in zip(trace[name], value.numpy(), strict=True):  # the first position dwarfs the others
            assert_near(ours.ravel(), theirs, 5e-4, name)
    for layer, pattern in enumerate(output.attentions):
        assert_near(trace[f"blocks.{layer}.attn.hook_pattern"], pattern[0].numpy())


def test_patches_match_hooks_in_transformers(pair):
    model, hooked = pair
    ids, source = model.encode(PROMPT), model.trace(PROMPT.replace("Mary", "Anna"), "blocks.2.hook_resid_post")
    vector = np.random.default_rng(0).normal(size=model.architecture.width).astype(np.float32)
    kept = torch.arange(model.architecture.width) // 64 != 6

    def copied(x):
        if len(x) > 1:
            x[1] = torch.from_numpy(source["blocks.2.hook_resid_post"][1])
        return x

    both = {
        "blocks.2.hook_resid_post": (nextoken.copy_from(source, 1), copied),
        "blocks.4.mlp.hook_post": (lambda value, _: value * 0.5, lambda x: x * 0.5),
        "blocks.6.hook_mlp_out": (nextoken.steer(vector), lambda x: x + torch.from_numpy(vector)),
        "blocks.9.attn.hook_z": (nextoken.zero_head(6), lambda x: x * kept),
    }
    ours, theirs = ({name: patches[side] for name, patches in both.items()} for side in (0, 1))
    with hooked.hooks(theirs):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = hooked.model.generate(torch.tensor([ids]), max_new_tokens=5, **options)
    wanted = log_softmax(torch.cat(output.logits).numpy())
    reply = model.generate(ids, max_tokens=5, patches=ours, repetition_penalty=1)
    assert reply.ids == output.sequences[0, len(ids) :].tolist()
    trace = model.trace(ids, [], ours, max_tokens=4, logits="last", repetition_penalty=1)
    np.testing.assert_allclose(log_softmax(trace.logits), wanted, atol=2e-3)
    np.testing.assert_allclose(log_softmax(model.predict(ids, patches=ours).logits), wanted[0], atol=2e-3)
    assert np.abs(log_softmax(model.predict(ids).logits) - wanted[0]).max() > 0.5


@pytest.fixture(scope="module")
def bridge():
    bridge = pytest.importorskip("transformer_lens.model_bridge").TransformerBridge.boot_transformers(
        GPT2, device="cpu"
    )
    bridge.enable_compatibility_mode(no_processing=True)
    return bridge


def use_head_inputs(bridge, split, shared):
    """It has one kind at a time."""
    bridge.set_use_attn_in(False)
    bridge.set_use_split_qkv_input(split)
    if shared:
        bridge.set_use_attn_in(True)


def test_every_tap_and_weight_matches_transformer_lens(published, bridge):
    bridge.set_use_attn_result(True)
    model = published(GPT2)
    trace = model.trace(PROMPT)
    bridge.set_use_hook_mlp_in(True)
    cache = {}
    for split, shared in ((True, False), (False, True), (False, False)):
        use_head_inputs(bridge, split, shared)
        with torch.no_grad():
            cache |= bridge.run_with_cache(torch.tensor([trace.ids]))[1]
    assert tuple(trace) == model.hooks
    for name, value in trace.items():
        assert_near(value, cache[name][0].numpy(), 2e-5, name)
    for name, weight in model.weights.items():
        theirs = functools.reduce(
            lambda at, key: at[int(key)] if key.isdigit() else getattr(at, key), name.split("."), bridge
        )
        assert np.array_equal(weight, theirs.detach().numpy()), name


def test_patched_head_inputs_match_transformer_lens(published, bridge):
    model, vector = published(GPT2), np.random.default_rng(0).normal(size=(12, 768)).astype(np.float32)
    ids, plain = model.encode(PROMPT), model.logits(PROMPT)
    bridge.set_use_hook_mlp_in(True)
    for kind in ("attn_in", "q_input", "k_input", "v_input", "mlp_in"):
        use_head_inputs(bridge, kind.endswith("input"), kind == "attn_in")
        name, added = f"blocks.5.hook_{kind}", vector[0] if kind == "mlp_in" else vector
        hooks = [(name, lambda value, hook, added=added: value + torch.from_numpy(added))]
        with torch.no_grad():
            theirs = bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0].numpy()
        assert_near(model.logits(ids, {name: nextoken.steer(added)}), theirs, 2e-5, name)
        assert np.abs(theirs - plain).max() > 0.1


def test_the_ioi_example_finds_the_circuit(published, monkeypatch, capsys):
    monkeypatch.setattr(nextoken, "load", published, raising=False)
    runpy.run_path(Path(__file__).parents[2] / "examples" / "ioi_circuit.py")["main"](6)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert all(f" {head} " in lines["Name"] for head in ("9.9", "9.6"))
    assert all(f" {head} " in lines["S-inhibition"] for head in ("7.3", "7.9", "8.6", "8.10"))


def test_gpt2_tells_the_known_story(published):
    model = published(GPT2)
    why = model.why(model.encode(PROMPT, prepend_bos=True), " Mary", " John")
    assert abs(why.parts[-1].value) < 1e-3
    assert {(part.layer, part.head) for part in why.top(5)} >= {(9, 9), (9, 6), (10, 7)}  # the name movers
    assert model.predict(PROMPT, repetition_penalty=1.1).decision.by == "penalty"
    assert model.similarity(" cat", " dog").cosine > model.similarity(" cat", " bureaucracy").cosine + 0.2
    assert "tokens: 'b', " in model.similarity("cat", "bureaucracy").second.note
    assert " cats" in [near.text for near in model.neighbours(" cat", 3).nearest]


@pytest.mark.parametrize(
    ("name", "shown"),
    [("induction_heads", ["5.5 ", "6.9 "]), ("locate_a_fact", ["' Paris'"]), ("steer_a_reply", ["+"])],
)
def test_examples_run(published, monkeypatch, capsys, name, shown):
    monkeypatch.setattr(nextoken, "load", published, raising=False)
    runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py")
    out = capsys.readouterr().out
    assert all(text in out for text in shown)
