"""Families whose GGUF files have keys or tensors of their own, against transformers on the original."""

import gguf
import numpy as np
import pytest
from support.families import CASES, LONGROPE, YARN
from support.gguf_files import write_gguf
from support.tiny import assert_close, in_float64, logits_of, random_ids, write_tiny

import nextoken
from nextoken.checkpoint import open_checkpoint

GEMMA_4 = {
    "feed_forward_length": [76, 76, 76, 152, 152],
    "attention.key_length": 24,
    "attention.key_length_swa": 12,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 20,
    "rope.dimension_count_swa": 12,
    "rope.freq_base_swa": 10_000.0,
}
UNTURNED = {"rope_freqs.weight": np.float32([1] * 3 + [1e30] * 9)}
DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
DELTA_KEYS = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 12,
    "ssm.group_count": 3,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 120,
    "rope.dimension_count": 6,
    "rope.dimension_sections": [1, 1, 1, 0],
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


def changed(case, **settings):
    return CASES[case][0], CASES[case][1] | settings


FILES = {  # general.architecture, the original, and what the converter adds: keys, then tensors
    "gemma2": ("gemma2", changed("gemma2", query_pre_attn_scalar=16), {}, {}),
    "gemma4": ("gemma4", CASES["gemma4"], GEMMA_4, UNTURNED),
    "gemma4-keys-as-values": (
        "gemma4",
        CASES["gemma4-keys-as-values"],
        GEMMA_4 | {"attention.head_count_kv": [2, 1, 2, 2, 1], "embedding_length_per_layer_input": 0},
        UNTURNED,
    ),
    "olmo2": ("olmo2", ("olmo2", {}), {}, {}),
    "olmo3": ("olmo2", changed("olmo3", rope_scaling=YARN), {}, {}),
    "ministral3": (
        "mistral3",
        CASES["ministral3"],
        {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.3},
        {},
    ),
    "granite4": (
        "granite",
        CASES["granite"],
        {"attention.head_count_kv": [2, 2], "ssm.conv_kernel": 4, "expert_count": 0, "rope.scaling.finetuned": True},
        {},
    ),
    "phi3": ("phi3", CASES["phi3"], {}, {}),
    "phi4-mini": (
        "phi3",
        CASES["phi4-mini"],
        {
            "attention.sliding_window": 0,
            "rope.dimension_count": 6,
            "rope.scaling.original_context_length": 128,
            "rope.scaling.attn_factor": (8 / 7) ** 0.5,
        },
        {f"rope_factors_{kind}.weight": np.float32(LONGROPE[f"{kind}_factor"]) for kind in ("short", "long")},
    ),
    "lfm2": (
        "lfm2",
        ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}),
        {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3},
        {},
    ),
    "qwen3.5": (
        "qwen35",
        ("qwen3_5_text", DELTA),
        DELTA_KEYS | {"block_count": 5, "nextn_predict_layers": 1},
        {"blk.4.nextn.enorm.weight": np.ones(60, np.float32)},
    ),
    "qwen3.5-moe": (
        "qwen35moe",
        ("qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 36}),
        DELTA_KEYS | {"attention.recurrent_layers": [True] * 3 + [False], "expert_shared_feed_forward_length": 36},
        {},
    ),
}


def converted(folder, case, changes=()):
    architecture, (model_type, settings), keys, tensors = FILES[case]
    metadata = {f"{architecture}.{key}": value for key, value in (keys | dict(changes)).items()}
    write_tiny(folder, model_type, **settings)
    return write_gguf(folder / "tiny.gguf", folder, architecture, metadata=metadata, tensors=tensors)


@pytest.mark.parametrize(("case", "backend"), [*((case, "reference") for case in FILES), ("qwen3.5", "cpu")])
def test_matches_transformers(tmp_path, case, backend):
    model, ids = nextoken.load(converted(tmp_path, case), backend=backend), random_ids(100)
    assert_close(model.logits(ids), logits_of(in_float64(tmp_path), ids))


def test_qwen3_5_with_its_projections_fused(tmp_path):
    apart = converted(tmp_path, "qwen3.5")
    stored, tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(apart).tensors}, {}
    for fused, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        for layer in range(3):
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            tensors |= dict.fromkeys(names, ...) | {f"blk.{layer}.{fused}.weight": np.vstack([*map(stored.get, names)])}
    metadata = {f"qwen35.{key}": value for key, value in DELTA_KEYS.items()}
    together = open_checkpoint(
        write_gguf(tmp_path / "fused.gguf", tmp_path, "qwen35", metadata=metadata, tensors=tensors)
    )
    for name, tensor in open_checkpoint(apart).weights.tensors.items():
        np.testing.assert_array_equal(together.weights.tensors[name].floats(), tensor.floats())


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("gemma4", {"expert_count": 8}, "gemma4.expert_count"),
        ("gemma4", {"rope.dimension_count_swa": 6}, "dimension_count_swa"),
        ("gemma4", {"attention.head_count_kv": [2, 1]}, "each of the 5 layers"),
        ("lfm2", {"attention.sliding_window": 8}, "lfm2.attention.sliding_window"),
        ("qwen3.5", {"nextn_predict_layers": 5}, "nextn_predict_layers"),
    ],
)
def test_what_is_wrong_or_unsupported_is_named(tmp_path, case, changes, cause):
    with pytest.raises(nextoken.CheckpointError, match=cause):
        open_checkpoint(converted(tmp_path, case, changes))
