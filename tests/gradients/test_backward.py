"""The backward pass under patches, in shared steps and at awkward sizes; and what it refuses."""

import numpy as np
import pytest
from support import autograd
from support.families import CASES
from support.probing import assert_near
from support.tiny import random_ids, write_tiny

import nextoken
from nextoken.errors import CapacityError, OptionError
from nextoken.system import memory

IDS = random_ids(30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Grouped queries, a window, and a norm for each head."""
    return write_tiny(tmp_path_factory.mktemp("tiny"), CASES["gemma3"][0], **CASES["gemma3"][1])


@pytest.fixture(scope="module", params=["reference", "cpu"])
def model(request, folder):
    return nextoken.load(folder, backend=request.param, speculate=False)


def test_gradients_pass_through_built_in_patches(model):
    source = model.trace(random_ids(30, seed=1))
    patches = {
        "blocks.0.attn.hook_z": nextoken.zero_head(1),
        "blocks.0.attn.q_norm.hook_scale": nextoken.copy_from(source, positions=[3, 29]),
        "blocks.1.hook_resid_pre": nextoken.steer(np.ones(60, np.float32)),
        "blocks.1.attn.hook_pattern": nextoken.copy_from(source, heads=2),
        "blocks.1.attn.hook_result": nextoken.zero_head(4),
        "blocks.2.hook_attn_in": nextoken.copy_from(source, heads=0),  # after it, nothing reads that block's ln1
    }
    names = [name for name in model.hooks if name in model.checkpoint.plan.named]
    _, wanted = autograd.hook_gradients(model, IDS, 5, 6, names, patches)
    assert not wanted["blocks.2.ln1.hook_normalized"].any()
    error, name = autograd.worst_error(model.gradients(IDS, 5, 6, names, patches), wanted)
    assert error < 1e-3, name


def test_gradients_reach_a_function_patch_but_do_not_pass_it(model):
    name, patches = "blocks.1.hook_resid_pre", {"blocks.1.hook_resid_pre": lambda value, _: value + 1}
    wanted = model.gradients(IDS, 5, taps=name, patches={name: nextoken.steer(np.ones(60, np.float32))})
    assert_near(model.gradients(IDS, 5, taps=name, patches=patches)[name], wanted[name])
    with pytest.raises(OptionError, match="is a Python function"):
        model.gradients(IDS, 5, taps="hook_embed", patches=patches)


@pytest.mark.parametrize(
    ("hook", "over"), [("hook_resid_pre", "positions"), ("attn.hook_attn_scores", "heads"), ("hook_k_input", "heads")]
)
def test_attribution_patching_is_the_change_times_the_gradient(model, hook, over):
    """The pairs part at once, in the second page, and never."""
    prompts = [random_ids(80, seed) for seed in range(3)]
    sources = [prompt[:same] + random_ids(80 - same, 9) for prompt, same in zip(prompts, (0, 67, 80), strict=True)]
    sweep = model.sweep(prompts, sources, 5, 6, hook=hook, over=over, method="gradient")
    for prompt, source, got in zip(prompts, sources, sweep.each, strict=True):
        old, new = (model.trace(ids, f"*.{hook}") for ids in (prompt, source))
        with np.errstate(invalid="ignore"):
            terms = [(new[name] - old[name]) * each for name, each in model.gradients(prompt, 5, 6, old).items()]
        axes = {"hook_resid_pre": 1, "attn.hook_attn_scores": (1, 2), "hook_k_input": (0, 2)}[hook]
        assert_near(got, old.logits[-1, 5] - old.logits[-1, 6] + np.array([np.nansum(term, axes) for term in terms]))


def test_cpu_gradients_and_later_logits_keep_their_bits(folder):
    """Whatever the threads and the other taps."""
    one, three = (nextoken.load(folder, threads=threads, speculate=False) for threads in (1, 3))
    ids = random_ids(200)
    np.testing.assert_array_equal(
        one.gradients(ids, 5, taps="hook_embed")["hook_embed"], three.gradients(ids, 5)["hook_embed"]
    )
    np.testing.assert_array_equal(one.predict([*ids, 1]).logits, three.predict([*ids, 1]).logits)


def test_kernels_beyond_one_block_and_one_tile(tmp_path):
    write_tiny(tmp_path, "llama", "bfloat16", intermediate_size=300, num_hidden_layers=1, max_position_embeddings=600)
    got, wanted = (
        nextoken.load(tmp_path, backend=name).gradients(random_ids(600), 5, taps=["hook_embed", "*.hook_post"])
        for name in ("cpu", "reference")
    )
    assert autograd.worst_error(got, wanted)[0] < 1e-4


def test_memory_is_checked_first(model, monkeypatch):
    with pytest.raises(CapacityError, match=r"memory_limit is 1\.0 kB"):
        model.gradients(IDS, 5, memory_limit=1000)
    monkeypatch.setattr("nextoken.probes.gradients.SMALL", 0)
    monkeypatch.setattr(memory, "available", lambda: 1000)
    monkeypatch.setattr(model.engine.backend, "step", None)
    for run in (
        lambda: model.gradients(IDS, 5),
        lambda: model.saliency(IDS, 5),
        lambda: model.weight_gradients([IDS]),
        lambda: model.sweep(IDS, IDS[::-1], 5, method="gradient"),
    ):
        with pytest.raises(CapacityError, match=r"1\.0 kB is available"):
            run()


def test_other_models_and_precisions_are_refused_by_name(tmp_path, folder):
    with pytest.raises(OptionError, match="precision q8 has no gradients"):
        nextoken.load(folder, precision="q8").gradients(IDS, 5)
    for family, settings, reason in (
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, "has recurrent layers"),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, "is a mixture"),
    ):
        with pytest.raises(OptionError, match=rf"\({family}\) {reason}"):
            nextoken.load(write_tiny(tmp_path / family, family, **settings), backend="reference").saliency(IDS)
