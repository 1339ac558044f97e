"""Every dense family against transformers, on small checkpoints in which every parameter is random."""

import functools
import shutil

import numpy as np
import pytest
from support.tiny import SIZES, assert_matches_transformers, edit_json, random_ids, write_tiny

import nextoken
from nextoken.checkpoint import open_checkpoint

TRAINED = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 64}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 64}
YARN_TUNED = YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.5], "long_factor": [1.2, 3.0, 9.0]}
SLIDING = {"use_sliding_window": True, "sliding_window": 23}
NO_GROUPS = {"num_key_value_heads": ...}
GEMMA = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "query_pre_attn_scalar": 40,
    "sliding_window": 23,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
GRANITE = {"embedding_multiplier": 9.0, "residual_multiplier": 0.2, "attention_multiplier": 0.1, "logits_scaling": 3.0}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 52,
    "mamba_n_heads": 2,
}
PHI4 = {"hidden_size": 48, "tie_word_embeddings": True, TRAINED: 128}


def rope(settings, theta=500.0):
    return {"rope_parameters": settings | {"rope_theta": theta}}


CASES = {
    "gpt2": ("gpt2", NO_GROUPS),
    "gpt2-options": (
        "gpt2",
        NO_GROUPS
        | {"n_inner": 50, "scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}
        | {"activation_function": "relu", "tie_word_embeddings": False},
    ),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 14, "rms_norm_eps": 1e-2}),
    "llama3": ("llama", {"head_dim": 32, "tie_word_embeddings": True, **rope(LLAMA3)}),
    "llama-dynamic": ("llama", rope({"rope_type": "dynamic", "factor": 2.0})),
    "mistral": ("mistral", {"sliding_window": 23, "num_key_value_heads": 3}),
    "mistral-unwindowed": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"hidden_size": 70, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, **rope(YARN)}),
    "qwen3-yarn-tuned": ("qwen3", {"head_dim": 32, **rope(YARN_TUNED)}),
    "smollm3": ("smollm3", SLIDING | {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granite4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite4-unturned": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    "phi3": ("phi3", {"sliding_window": 23, TRAINED: 256}),
    "phi4-mini": ("phi3", PHI4 | rope(LONGROPE | {"partial_rotary_factor": 0.75})),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-multimodal": ("gemma3", {"text_config": SIZES | GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4}),
    "pythia": ("gpt_neox", NO_GROUPS | {"hidden_size": 48, "num_attention_heads": 3}),
    "neox-serial": (
        "gpt_neox",
        NO_GROUPS | {"use_parallel_residual": False, "rotary_pct": 1.0, "attention_bias": False},
    ),
}
OPTIONS = {"phi4-mini": {"context": 256}}  # the prompt is longer than the trained context

# What older releases of transformers wrote in place of the keys that are removed here.
OLD_FORMS = {
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "qwen2-sliding": {"rope_theta": 10_000, "rope_scaling": None},
    "qwen3-yarn": {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4.0, TRAINED: 64}},
    "smollm3": {"no_rope_layers": ...},
    "phi4-mini": {"rope_theta": 500.0, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE},
    "gemma3": {"rope_theta": 5000, "rope_local_base_freq": 300, "rope_scaling": LINEAR, "sliding_window_pattern": 2},
    "neox-serial": {"rotary_emb_base": 10_000, "rotary_pct": 1.0},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda case: write_tiny(tmp_path_factory.mktemp(case), CASES[case][0], **CASES[case][1]))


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


def test_longrope_keeps_to_its_trained_context_unless_asked(written):
    folder = written("phi4-mini")
    assert open_checkpoint(folder).architecture.context == 128
    assert open_checkpoint(folder, context=129).architecture.context == 256
    assert_matches_transformers(folder, "reference", length=128)


def test_yarn_lengthens_the_context(tmp_path):
    folder = write_tiny(tmp_path, "qwen3", head_dim=8, max_position_embeddings=80, **rope(YARN))
    assert open_checkpoint(folder).architecture.context == 256
