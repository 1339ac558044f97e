"""Gemma 2: norms on both sides of each sublayer, a window in every other layer, and soft-capped scores and logits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nextoken.architecture import Architecture, Block
from nextoken.families import parts, qwen
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS: TensorTable = {
    **qwen.TENSORS,
    "blocks.*.ln1_post": "layers.*.post_attention_layernorm",
    "blocks.*.ln2": "layers.*.pre_feedforward_layernorm",
    "blocks.*.ln2_post": "layers.*.post_feedforward_layernorm",
}
SIZES = {  # what later Gemmas assume too
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
DEFAULTS = {**SIZES, "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}


def architecture(config: Config) -> Architecture:
    config.refuse("use_bidirectional_attention")
    scale, cap = config.number("query_pre_attn_scalar") ** -0.5, config.optional_number("attn_logit_softcapping")
    mixer, mlp = parts.attention(config, scale=scale, score_cap=cap), parts.feed_forward(config, "hidden_activation")
    windows = parts.windows(config, lambda layer: layer % 2 == 0)
    return decoder(config, (Block(replace(mixer, window=window), mlp) for window in windows))


def decoder(config: Config, blocks: Iterable[Block], **fields: Any) -> Architecture:
    """What every Gemma has around its sublayers."""
    model = parts.decoder(
        config,
        blocks,
        layout="sandwich",
        norm=parts.rms_norm(config, gain_offset=1.0),
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
    return replace(model, **fields)


GEMMA2 = Family("gemma2", ("Gemma2ForCausalLM", "Gemma2Model"), architecture, TENSORS, DEFAULTS)
