"""Gemma 3's text model: norms on both sides of each sublayer, and sliding layers with their own rotary base."""

from dataclasses import replace

from nextoken.architecture import Architecture, Block
from nextoken.families import parts, qwen, rope
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS: TensorTable = {
    **qwen.TENSORS,
    "blocks.*.ln1_post": "layers.*.post_attention_layernorm",
    "blocks.*.ln2": "layers.*.pre_feedforward_layernorm",
    "blocks.*.ln2_post": "layers.*.post_feedforward_layernorm",
}
DEFAULTS = {  # multimodal checkpoints leave out whatever equals these
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def architecture(config: Config) -> Architecture:
    config.refuse("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    scale = config.number("query_pre_attn_scalar") ** -0.5
    far = parts.attention(config, _rope(config, "full_attention"), scale=scale, qk_norm=True)
    local = config.changed(rope_theta=config.number("rope_local_base_freq", 10_000), rope_scaling=None)
    near = parts.attention(config, _rope(local, "sliding_attention"), scale=scale, qk_norm=True)
    mlp = parts.feed_forward(config, "hidden_activation")
    windows = parts.windows(config, lambda layer: (layer + 1) % config.count("sliding_window_pattern", 6) != 0)
    return parts.decoder(
        config,
        (Block(replace(near, window=window) if window else far, mlp) for window in windows),
        family="gemma3",
        context=rope.context(_rope(config, "full_attention")),
        layout="sandwich",
        norm=parts.rms_norm(config, gain_offset=1.0),
        embedding_scale=config.count("hidden_size") ** 0.5,
    )


def _rope(config: Config, layer_type: str) -> Config:
    """`rope_parameters` has a section for each layer type."""
    own = config.section("rope_parameters").section(layer_type)
    return rope.settings(
        config.changed(rope_parameters={**own.values, **config.section("rope_scaling").values}, rope_scaling=None)
    )


GEMMA3_TEXT = Family("gemma3_text", ("Gemma3ForCausalLM", "Gemma3TextModel"), architecture, TENSORS, DEFAULTS)
GEMMA3 = replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    classes=("Gemma3ForConditionalGeneration", "Gemma3Model"),
    prefixes=("language_model.model.", "model.language_model.", "language_model."),
    section="text_config",
)
