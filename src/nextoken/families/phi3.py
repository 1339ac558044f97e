"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and rotary positions on all or part of each head."""

from nextoken.architecture import Architecture, Block
from nextoken.families import llama, parts, rope
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS: TensorTable = {
    **llama.TENSORS,
    "blocks.*.attn.q": "layers.*.self_attn.qkv_proj",
    "blocks.*.attn.k": "layers.*.self_attn.qkv_proj",
    "blocks.*.attn.v": "layers.*.self_attn.qkv_proj",
    "blocks.*.mlp.gate": "layers.*.mlp.gate_up_proj",
    "blocks.*.mlp.up": "layers.*.mlp.gate_up_proj",
}
DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def architecture(config: Config) -> Architecture:
    config.refuse("lm_head_bias")
    rotary = rope.settings(config)
    if rotary.values["rope_type"] == "yarn":  # an early name for LongRoPE in this family
        config = config.changed(rope_scaling=rotary.changed(rope_type="longrope").values)
    block = Block(parts.attention(config, partial=True, window=parts.window(config)), parts.feed_forward(config))
    return parts.decoder(config, (block for _ in parts.layers(config)))


PHI3 = Family("phi3", ("Phi3ForCausalLM", "Phi3Model"), architecture, TENSORS, DEFAULTS, ships_code=True)
