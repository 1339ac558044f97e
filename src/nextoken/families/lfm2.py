"""LFM2: most layers mix positions with a short gated convolution, and a few with attention."""

from nextoken.architecture import Architecture, Block, FeedForward, Norm, ShortConvolution
from nextoken.arrays import round_up
from nextoken.families import llama, parts
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS: TensorTable = {
    **llama.TENSORS,
    "blocks.*.ln1": "layers.*.operator_norm",
    "blocks.*.attn.o": "layers.*.self_attn.out_proj",
    "blocks.*.attn.q_norm": "layers.*.self_attn.q_layernorm",
    "blocks.*.attn.k_norm": "layers.*.self_attn.k_layernorm",
    "blocks.*.conv.in_gate": "layers.*.conv.in_proj",
    "blocks.*.conv.out_gate": "layers.*.conv.in_proj",
    "blocks.*.conv.v": "layers.*.conv.in_proj",
    "blocks.*.conv.filter": "layers.*.conv.conv",
    "blocks.*.conv.o": "layers.*.conv.out_proj",
    "blocks.*.ln2": "layers.*.ffn_norm",
    "blocks.*.mlp.gate": "layers.*.feed_forward.w1",
    "blocks.*.mlp.up": "layers.*.feed_forward.w3",
    "blocks.*.mlp.down": "layers.*.feed_forward.w2",
    "ln_final": "embedding_norm",
}
DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "block_ffn_dim_multiplier": 1.0,
}


def architecture(config: Config) -> Architecture:
    attention = parts.attention(config, qk_norm=True)
    convolution = ShortConvolution(config.count("conv_L_cache", 3, most=parts.LONGEST_FILTER), config.flag("conv_bias"))
    layers = parts.layers(config)
    if config.has("layer_types"):
        attends = config.choices("layer_types", {"full_attention": True, "conv": False}, len(layers))
    else:
        attends = [not config.has("full_attn_idxs") or layer in config.ids("full_attn_idxs") for layer in layers]
    mlp = FeedForward(_mlp_width(config), "silu", gated=True)
    return parts.decoder(
        config,
        (Block(attention if full else convolution, mlp) for full in attends),
        norm=Norm(centre=False, epsilon=config.number("norm_eps", 1e-5)),
        tied=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )


def _mlp_width(config: Config) -> int:
    """The config may state the width of an ungated layer, to be cut to two thirds and rounded up."""
    width = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if not config.has("block_ffn_dim_multiplier"):
        return width
    multiple = config.count("block_multiple_of", 256)
    return round_up(int(config.number("block_ffn_dim_multiplier") * width), multiple)


LFM2 = Family("lfm2", ("Lfm2ForCausalLM", "Lfm2Model"), architecture, TENSORS, DEFAULTS)
