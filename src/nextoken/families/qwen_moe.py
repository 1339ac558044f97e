"""Qwen3's mixture of experts: Qwen3, with many narrow feed-forward layers of which each token uses a few."""

from nextoken.architecture import Architecture, Block, Experts, FeedForward
from nextoken.families import parts, qwen
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

MOST_EXPERTS = 1024
MOST_EXPERTS_IN_ALL = 1 << 16

TENSORS: TensorTable = {
    **qwen.TENSORS,
    "blocks.*.mlp.router": "layers.*.mlp.gate",
    "blocks.*.mlp.experts.*.gate": "layers.*.mlp.experts.*.gate_proj",
    "blocks.*.mlp.experts.*.up": "layers.*.mlp.experts.*.up_proj",
    "blocks.*.mlp.experts.*.down": "layers.*.mlp.experts.*.down_proj",
}
DEFAULTS = {**qwen.DEFAULTS, "num_key_value_heads": 4}


def architecture(config: Config) -> Architecture:
    window = parts.window(config) if config.flag("use_sliding_window") else None
    mixer = parts.attention(config, qk_norm=True, window=window)
    sparse = experts(config, rescaled=config.flag("norm_topk_prob"))
    step, dense = config.count("decoder_sparse_step", 1), config.ids("mlp_only_layers")
    mlps = (parts.feed_forward(config) if n in dense or (n + 1) % step else sparse for n in parts.layers(config))
    return parts.decoder(config, (Block(mixer, mlp) for mlp in mlps))


def experts(config: Config, rescaled: bool, shared: FeedForward | None = None) -> Experts:
    count = config.count("num_local_experts" if config.has("num_local_experts") else "num_experts", most=MOST_EXPERTS)
    if count * len(parts.layers(config)) > MOST_EXPERTS_IN_ALL:
        raise config.error(f"its layers have more than {MOST_EXPERTS_IN_ALL:,} experts in all, which is the limit")
    chosen = config.count("num_experts_per_tok", 8, most=count)
    activation = config.choice("hidden_act", parts.ACTIVATIONS, "silu")
    return Experts(count, chosen, config.count("moe_intermediate_size"), activation, rescaled, shared)


QWEN3_MOE = Family("qwen3_moe", ("Qwen3MoeForCausalLM", "Qwen3MoeModel"), architecture, TENSORS, DEFAULTS)
