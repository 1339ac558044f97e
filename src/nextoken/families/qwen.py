"""Qwen2 and Qwen2.5 add biases to Llama's queries, keys and values. Qwen3 norms its queries and keys instead."""

from dataclasses import replace

from nextoken.architecture import Architecture, Attention, Block
from nextoken.families import llama, parts
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS: TensorTable = {
    **llama.TENSORS,
    "blocks.*.attn.q_norm": "layers.*.self_attn.q_norm",
    "blocks.*.attn.k_norm": "layers.*.self_attn.k_norm",
}
DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}


def qwen2(config: Config) -> Architecture:
    return _decoder(config, parts.attention(config, qkv_bias=True, out_bias=False))


def qwen3(config: Config) -> Architecture:
    return _decoder(config, parts.attention(config, qk_norm=True))


def _decoder(config: Config, mixer: Attention) -> Architecture:
    config.refuse("dual_chunk_attention_config")
    sliding = config.flag("use_sliding_window") and config.has("sliding_window")
    windows = parts.windows(config, lambda layer: sliding and layer >= config.count("max_window_layers", least=0))
    mlp = parts.feed_forward(config)
    return parts.decoder(config, (Block(replace(mixer, window=window), mlp) for window in windows))


QWEN2 = Family("qwen2", ("Qwen2ForCausalLM", "Qwen2Model"), qwen2, TENSORS, DEFAULTS)
QWEN3 = Family("qwen3", ("Qwen3ForCausalLM", "Qwen3Model"), qwen3, TENSORS, {**DEFAULTS, "head_dim": 128})
