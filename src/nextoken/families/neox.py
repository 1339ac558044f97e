"""GPT-NeoX and Pythia: LayerNorm, sublayers side by side, and rotary positions on part of each head."""

from nextoken.architecture import Architecture, Block, Norm
from nextoken.families import parts
from nextoken.families.config import Config
from nextoken.families.family import Family, Stored, TensorTable

_QKV = Stored("layers.*.attention.query_key_value", per_head=True)
TENSORS: TensorTable = {
    "embed": "embed_in",
    "blocks.*.ln1": "layers.*.input_layernorm",
    "blocks.*.attn.q": _QKV,
    "blocks.*.attn.k": _QKV,
    "blocks.*.attn.v": _QKV,
    "blocks.*.attn.o": "layers.*.attention.dense",
    "blocks.*.ln2": "layers.*.post_attention_layernorm",
    "blocks.*.mlp.up": "layers.*.mlp.dense_h_to_4h",
    "blocks.*.mlp.down": "layers.*.mlp.dense_4h_to_h",
    "ln_final": "final_layer_norm",
    "unembed": "embed_out",
}
DEFAULTS = {"attention_bias": True, "hidden_act": "gelu", "max_position_embeddings": 2048}


def architecture(config: Config) -> Architecture:
    config = config.changed(
        rope_theta=config.number("rotary_emb_base", 10_000),
        partial_rotary_factor=config.number("rotary_pct", 0.25),
        num_key_value_heads=None,  # always one for each query head
    )
    block = Block(parts.attention(config, partial=True), parts.feed_forward(config, gated=False, bias=True))
    return parts.decoder(
        config,
        (block for _ in parts.layers(config)),
        layout="parallel" if config.flag("use_parallel_residual", True) else "pre",
        norm=Norm(centre=True, epsilon=config.number("layer_norm_eps", 1e-5), bias=True),
    )


NEOX = Family("gpt_neox", ("GPTNeoXForCausalLM",), architecture, TENSORS, DEFAULTS, prefixes=("gpt_neox.",))
