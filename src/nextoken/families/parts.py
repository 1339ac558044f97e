"""Pieces of an `Architecture`, from the settings that most families spell alike. Keywords replace single fields."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from nextoken.architecture import Activation, Architecture, Attention, Block, FeedForward, Norm
from nextoken.families import rope
from nextoken.families.config import MOST_LAYERS, WIDEST_HEAD, Config

LONGEST_FILTER = 16  # positions that a convolution may see
MULTIMODAL_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.")
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def layers(config: Config) -> range:
    return range(config.count("num_hidden_layers", most=MOST_LAYERS))


def attention(config: Config, rotary_settings: Config | None = None, partial: bool = False, **fields: Any) -> Attention:
    """Grouped-query attention with rotary positions."""
    config.refuse("rope_interleaved")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    width = config.count("head_dim", config.count("hidden_size") // heads, most=WIDEST_HEAD)
    rotary = rope.read(rotary_settings or rope.settings(config), width, partial)
    bias = config.flag("attention_bias")
    return replace(Attention(heads, kv_heads, width, width**-0.5, rotary, qkv_bias=bias, out_bias=bias), **fields)


def window(config: Config) -> int | None:
    return config.count("sliding_window") if config.has("sliding_window") else None


def windows(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window: by `layer_types`, or by the family's rule for configs that do not list them."""
    if config.has("layer_types"):
        kinds = {"full_attention": False, "sliding_attention": True}
        sliding = config.choices("layer_types", kinds, len(layers(config)))
    else:
        sliding = [slides(layer) for layer in layers(config)]
    return [config.count("sliding_window") if slid else None for slid in sliding]


def feed_forward(config: Config, activation: str = "hidden_act", **fields: Any) -> FeedForward:
    """A gated feed-forward layer."""
    function = config.over({activation: "silu"}).choice(activation, ACTIVATIONS)
    return replace(FeedForward(config.count("intermediate_size"), function, True, config.flag("mlp_bias")), **fields)


def rms_norm(config: Config, **fields: Any) -> Norm:
    return Norm(centre=False, epsilon=config.number("rms_norm_eps", 1e-6), **fields)


def decoder(config: Config, blocks: Iterable[Block], **fields: Any) -> Architecture:
    """A pre-norm model with RMSNorm."""
    model = Architecture(
        family=config.values["model_type"],
        vocabulary=config.count("vocab_size"),
        width=config.count("hidden_size"),
        context=rope.context(rope.settings(config)),
        blocks=tuple(blocks),
        norm=rms_norm(config),
        tied=config.flag("tie_word_embeddings"),
    )
    return replace(model, **fields)
