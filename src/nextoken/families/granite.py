"""Granite: Llama with four constant multipliers."""

from nextoken.architecture import Architecture, Block
from nextoken.families import llama, parts
from nextoken.families.config import Config
from nextoken.families.family import Family


def architecture(config: Config) -> Architecture:
    block = Block(parts.attention(config, scale=config.number("attention_multiplier", 1)), parts.feed_forward(config))
    return parts.decoder(
        config,
        (block for _ in parts.layers(config)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


GRANITE = Family("granite", ("GraniteForCausalLM", "GraniteModel"), architecture, llama.TENSORS, llama.LLAMA.defaults)
