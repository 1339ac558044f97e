"""Mistral: Llama, with one sliding window for every layer or none. Ministral 3 also stretches its late queries."""

from dataclasses import replace

from nextoken.architecture import Architecture, Attention, Block
from nextoken.families import llama, parts, rope
from nextoken.families.config import Config
from nextoken.families.family import Family

DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}
DEFAULTS_3 = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "attention_factor": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def mistral(config: Config) -> Architecture:
    return _decoder(config, parts.attention(config))


def ministral3(config: Config) -> Architecture:
    mixer, rotary = parts.attention(config), rope.settings(config)
    if mixer.rotary and rotary.values.get("llama_4_scaling_beta"):
        growth = rotary.number("llama_4_scaling_beta"), rotary.count("original_max_position_embeddings")
        mixer = replace(mixer, rotary=replace(mixer.rotary, growth=growth))
    return _decoder(config, mixer)


def multimodal(config: Config) -> Architecture:
    """The text model of one that also sees. Its settings name their own family."""
    text = config.choice("model_type", {"mistral": MISTRAL, "mistral3": MISTRAL, "ministral3": MINISTRAL3})
    return text.architecture(config.over(text.defaults))


def _decoder(config: Config, mixer: Attention) -> Architecture:
    mlp = parts.feed_forward(config)
    windows = parts.windows(config, lambda _: config.has("sliding_window"))
    return parts.decoder(config, (Block(replace(mixer, window=window), mlp) for window in windows))


MISTRAL = Family("mistral", ("MistralForCausalLM", "MistralModel"), mistral, llama.TENSORS, DEFAULTS)
MINISTRAL3 = Family("ministral3", ("Ministral3ForCausalLM", "Ministral3Model"), ministral3, llama.TENSORS, DEFAULTS_3)
MISTRAL3 = Family(
    "mistral3",
    ("Mistral3ForConditionalGeneration", "Mistral3Model"),
    multimodal,
    llama.TENSORS,
    {"tie_word_embeddings": True},
    prefixes=parts.MULTIMODAL_PREFIXES,
    section="text_config",
)
