"""Llama 1 to 3, and the models that borrow its form, such as SmolLM2 and TinyLlama."""

from nextoken.architecture import Architecture, Block
from nextoken.families import parts
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS: TensorTable = {
    "embed": "embed_tokens",
    "blocks.*.ln1": "layers.*.input_layernorm",
    "blocks.*.attn.q": "layers.*.self_attn.q_proj",
    "blocks.*.attn.k": "layers.*.self_attn.k_proj",
    "blocks.*.attn.v": "layers.*.self_attn.v_proj",
    "blocks.*.attn.o": "layers.*.self_attn.o_proj",
    "blocks.*.ln2": "layers.*.post_attention_layernorm",
    "blocks.*.mlp.gate": "layers.*.mlp.gate_proj",
    "blocks.*.mlp.up": "layers.*.mlp.up_proj",
    "blocks.*.mlp.down": "layers.*.mlp.down_proj",
    "ln_final": "norm",
    "unembed": "lm_head",
}


def architecture(config: Config) -> Architecture:
    block = Block(parts.attention(config), parts.feed_forward(config))
    return parts.decoder(config, (block for _ in parts.layers(config)))


LLAMA = Family("llama", ("LlamaForCausalLM", "LlamaModel"), architecture, TENSORS, {"max_position_embeddings": 2048})
