"""Mistral: Llama, with one sliding window for every layer or none."""

from dataclasses import replace

from nextoken.architecture import Architecture, Block
from nextoken.families import llama, parts
from nextoken.families.config import Config
from nextoken.families.family import Family

DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}


def architecture(config: Config) -> Architecture:
    mixer, mlp = parts.attention(config), parts.feed_forward(config)
    windows = parts.windows(config, lambda _: config.has("sliding_window"))
    return parts.decoder(config, (Block(replace(mixer, window=window), mlp) for window in windows))


MISTRAL = Family("mistral", ("MistralForCausalLM", "MistralModel"), architecture, llama.TENSORS, DEFAULTS)
