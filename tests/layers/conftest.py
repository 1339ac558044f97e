"""A tiny random checkpoint of each kind of layer that the dense families lack."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.families import CASES
from support.tiny import SIZES, write_tiny

EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
WIDE = {  # more than one tile or vector of everything
    "linear_value_head_dim": 88,
    "num_experts": 19,
    "moe_intermediate_size": 270,
    "shared_expert_intermediate_size": 36,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 60}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 12}
WINDOWS = {"sliding_window": 70, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "experts": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "some experts": (
        "qwen3_moe",
        {**EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "convolutions": ("lfm2", LFM2),
    "biased convolutions": ("lfm2", {**LFM2, "conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    "delta": ("qwen3_5_text", DELTA),
    "delta that sees": ("qwen3_5", {"text_config": SIZES | DELTA, "vision_config": VISION}),
    "delta and experts": ("qwen3_5_moe_text", {**DELTA, **EXPERTS, **WIDE}),
    "some windows": ("gemma3_text", WINDOWS),
    "all windows": ("mistral", {"sliding_window": 20}),
    "capped scores": CASES["gemma2"],
    "shared keys": CASES["gemma4"],
    "stretched queries": CASES["ministral3"],
    "whole norms": CASES["olmo2"],
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def write(kind):
        model_type, settings = KINDS[kind]
        if "text_config" not in settings:
            settings = {"max_position_embeddings": 1024, **settings}
        folder = write_tiny(tmp_path_factory.mktemp(model_type), model_type, **settings)
        tensors = load_file(folder / "model.safetensors")
        for name in tensors:
            if name.endswith("A_log"):  # from heads whose state lasts hundreds of tokens to those where it lasts one
                tensors[name] = np.linspace(-6, 1, len(tensors[name]), dtype=np.float32)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return write
