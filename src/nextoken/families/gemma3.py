"""Gemma 3's text model: Gemma 2 with normed queries and keys, and a rotary base of their own for sliding layers."""

from dataclasses import replace

from nextoken.architecture import Architecture, Block
from nextoken.families import gemma2, parts, rope
from nextoken.families.config import Config
from nextoken.families.family import Family

# Multimodal checkpoints leave out whatever equals these.
DEFAULTS = {**gemma2.SIZES, "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}


def architecture(config: Config) -> Architecture:
    config.refuse("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    scale = config.number("query_pre_attn_scalar") ** -0.5
    full, sliding = rope.by_layer_type(config, config.number("rope_local_base_freq", 10_000))
    far, near = (parts.attention(config, rotary, scale=scale, qk_norm=True) for rotary in (full, sliding))
    mlp = parts.feed_forward(config, "hidden_activation")
    windows = parts.windows(config, lambda layer: (layer + 1) % config.count("sliding_window_pattern", 6) != 0)
    blocks = (Block(replace(near, window=window) if window else far, mlp) for window in windows)
    return gemma2.decoder(config, blocks, family="gemma3", context=rope.context(full))


GEMMA3_TEXT = Family("gemma3_text", ("Gemma3ForCausalLM", "Gemma3TextModel"), architecture, gemma2.TENSORS, DEFAULTS)
GEMMA3 = replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    classes=("Gemma3ForConditionalGeneration", "Gemma3Model"),
    prefixes=parts.MULTIMODAL_PREFIXES,
    section="text_config",
)
