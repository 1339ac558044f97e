"""A small model of each dense family, with whatever is particular to it switched on: (model_type, settings)."""

from support.tiny import SIZES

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


CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
BY_TYPE = {"sliding_window": 23, "num_hidden_layers": 4}
GEMMA_4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
    "sliding_window": 23,
    "head_dim": 12,
    "global_head_dim": 24,
    "vocab_size_per_layer_input": 258,
    "hidden_size_per_layer_input": 20,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GROWTH = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 500.0}
MINISTRAL = {"head_dim": 16, "rope_parameters": GROWTH}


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
    "gemma2": ("gemma2", CAPS | {"head_dim": 16, "query_pre_attn_scalar": 10, "sliding_window": 23}),
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma4-keys-as-values": ("gemma4_text", GEMMA_4 | KEYS_AS_VALUES),
    "gemma4-multimodal": ("gemma4", {"text_config": SIZES | GEMMA_4 | {"pad_token_id": 0}}),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", BY_TYPE | {"hidden_size": 96, "rope_scaling": YARN | {"attention_factor": 1.2}}),
    "ministral3": ("ministral3", MINISTRAL),
    "ministral3-multimodal": (
        "mistral3",
        {"text_config": SIZES | MINISTRAL | {"model_type": "ministral3"}, "vision_config": VISION | {"head_dim": 4}},
    ),
    "pythia": ("gpt_neox", NO_GROUPS | {"hidden_size": 48, "num_attention_heads": 3}),
    "neox-serial": (
        "gpt_neox",
        NO_GROUPS | {"use_parallel_residual": False, "rotary_pct": 1.0, "attention_bias": False},
    ),
}
