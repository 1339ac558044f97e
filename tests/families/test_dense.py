"""Every dense family against transformers, on small checkpoints in which every parameter is random."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.families import CASES, LINEAR, LLAMA3, LONGROPE, TRAINED, YARN, rope
from support.tiny import assert_matches_transformers, edit_json, random_ids, write_tiny

import nextoken
from nextoken.checkpoint import open_checkpoint

OPTIONS = {"phi4-mini": {"context": 256}}  # the prompt is longer than the trained context

# What older releases of transformers wrote in place of the keys that are removed here.
OLD_FORMS = {
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "qwen2-sliding": {"rope_theta": 10_000, "rope_scaling": None},
    "qwen3-yarn": {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4.0, TRAINED: 64}},
    "smollm3": {"no_rope_layers": ...},
    "phi4-mini": {"rope_theta": 500.0, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE},
    "gemma3": {"rope_theta": 5000, "rope_local_base_freq": 300, "rope_scaling": LINEAR, "sliding_window_pattern": 2},
    "gemma2": {"rope_theta": 10_000},
    "olmo3": {"rope_theta": 500_000, "rope_scaling": YARN | {"attention_factor": 1.2}},
    "neox-serial": {"rotary_emb_base": 10_000, "rotary_pct": 1.0},
}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(written, case, backend):
    assert_matches_transformers(written(case), backend, **OPTIONS.get(case, {}))


@pytest.mark.parametrize("case", OLD_FORMS)
def test_older_configs_give_the_same_model(tmp_path, case):
    folder = write_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    ids = random_ids(40)
    architecture, logits = open_checkpoint(folder).architecture, nextoken.load(folder, backend="reference").logits(ids)
    edit_json(folder / "config.json", rope_parameters=..., layer_types=..., **OLD_FORMS[case])
    assert open_checkpoint(folder).architecture == architecture
    np.testing.assert_array_equal(nextoken.load(folder, backend="reference").logits(ids), logits)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gpt2", {"num_attention_heads": 3}),
        ("phi4-mini", rope(LONGROPE | {"rope_type": "yarn", "partial_rotary_factor": 0.75, "factor": 2.0})),
        ("gemma3-multimodal", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_unusual_spellings_are_read_as_transformers_reads_them(written, tmp_path, case, changes):
    folder = shutil.copytree(written(case), tmp_path / case)
    edit_json(folder / "config.json", **changes)
    assert_matches_transformers(folder, "reference", length=60, decoded=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
        {"configuration_files": ["config.5.0.0.json"]},
        {"rope_parameters": {"full_attention": LINEAR}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_settings_that_every_family_could_have_are_refused(written, tmp_path, changes):
    folder = shutil.copytree(written("qwen3"), tmp_path / "qwen3")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(nextoken.CheckpointError, match=f"{next(iter(changes))}|full_attention"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("granite4", {"layer_types": ["attention", "mamba"]}, "Mamba layers"),
        ("granite4", {"layer_types": ...}, "Mamba layers"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window"),
    ],
)
def test_what_a_family_has_and_nextoken_lacks_is_named(written, tmp_path, case, changes, cause):
    folder = shutil.copytree(written(case), tmp_path / case)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(nextoken.CheckpointError, match=cause):
        open_checkpoint(folder)


def test_gemma4_as_first_published(written, tmp_path):
    """Its config has `global` settings, and layers that share keys and values still have weights for them."""
    original = open_checkpoint(written("gemma4-keys-as-values"))
    folder = shutil.copytree(written("gemma4-keys-as-values"), tmp_path / "first")
    edit_json(folder / "config.json", per_layer_config=..., global_head_dim=24, num_global_key_value_heads=1)
    tensors = load_file(folder / "model.safetensors")
    for part in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{part}.weight"] = tensors[f"model.layers.0.self_attn.{part}.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert open_checkpoint(folder).identity == original.identity


def test_olmo3_with_one_set_of_rotary_settings_scales_only_its_full_layers(written, tmp_path):
    folder = shutil.copytree(written("olmo3"), tmp_path / "flat")
    edit_json(folder / "config.json", **rope(YARN | {"attention_factor": 1.2}, theta=500_000))
    assert open_checkpoint(folder).architecture == open_checkpoint(written("olmo3")).architecture


def test_longrope_keeps_to_its_trained_context_unless_asked(written):
    folder = written("phi4-mini")
    assert open_checkpoint(folder).architecture.context == 128
    assert open_checkpoint(folder, context=129).architecture.context == 256
    assert_matches_transformers(folder, "reference", length=128)


def test_yarn_lengthens_the_context(tmp_path):
    folder = write_tiny(tmp_path, "qwen3", head_dim=8, max_position_embeddings=80, **rope(YARN))
    assert open_checkpoint(folder).architecture.context == 256
