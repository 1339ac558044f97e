"""Qwen3.5's text model, dense or with experts: gated delta layers, and every few layers a gated attention."""

from dataclasses import replace

from nextoken.architecture import Architecture, Block, Experts, FeedForward, GatedDelta
from nextoken.families import parts, qwen_moe
from nextoken.families.config import Config
from nextoken.families.family import Family, Stored, TensorTable

WIDEST_STATE = 512

TENSORS: TensorTable = {
    **qwen_moe.TENSORS,
    "blocks.*.attn.q": Stored("layers.*.self_attn.q_proj", per_head=True),
    "blocks.*.attn.gate": Stored("layers.*.self_attn.q_proj", per_head=True),
    **{f"blocks.*.delta.{part}": "layers.*.linear_attn.in_proj_qkv" for part in "qkv"},
    **{f"blocks.*.delta.{part}_filter": "layers.*.linear_attn.conv1d" for part in "qkv"},
    "blocks.*.delta.gate": "layers.*.linear_attn.in_proj_z",
    "blocks.*.delta.beta": "layers.*.linear_attn.in_proj_b",
    "blocks.*.delta.dt": "layers.*.linear_attn.in_proj_a",
    "blocks.*.delta.dt_offset": Stored("layers.*.linear_attn.dt_bias", bare=True),
    "blocks.*.delta.log_rate": Stored("layers.*.linear_attn.A_log", bare=True),
    "blocks.*.delta.z_norm": "layers.*.linear_attn.norm",
    "blocks.*.delta.o": "layers.*.linear_attn.out_proj",
    "blocks.*.mlp.shared_gate": "layers.*.mlp.shared_expert_gate",
    **{f"blocks.*.mlp.shared.{part}": f"layers.*.mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25}


def dense(config: Config) -> Architecture:
    return _decoder(config, parts.feed_forward(config))


def sparse(config: Config) -> Architecture:
    shared = parts.feed_forward(config.changed(intermediate_size=config.count("shared_expert_intermediate_size")))
    return _decoder(config, qwen_moe.experts(config, rescaled=True, shared=shared))


def _decoder(config: Config, mlp: FeedForward | Experts) -> Architecture:
    attention = parts.attention(config, partial=True, qk_norm=True, gated=True)  # on text, M-RoPE's three axes agree
    delta = GatedDelta(
        heads=config.count("linear_num_value_heads", 32),
        key_heads=config.count("linear_num_key_heads", 16),
        key_width=config.count("linear_key_head_dim", 128, most=WIDEST_STATE),
        value_width=config.count("linear_value_head_dim", 128, most=WIDEST_STATE),
        length=config.count("linear_conv_kernel_dim", 4, most=parts.LONGEST_FILTER),
        activation=config.choice("hidden_act", parts.ACTIVATIONS, "silu"),
    )
    if delta.heads % delta.key_heads:
        raise config.error("linear_num_value_heads must be a multiple of linear_num_key_heads")
    layers = parts.layers(config)
    if config.has("layer_types"):
        attends = config.choices("layer_types", {"full_attention": True, "linear_attention": False}, len(layers))
    else:
        attends = [(layer + 1) % config.count("full_attention_interval", 4) == 0 for layer in layers]
    blocks = (Block(attention if full else delta, mlp) for full in attends)
    family = "qwen3_5_moe" if isinstance(mlp, Experts) else "qwen3_5"
    return parts.decoder(config, blocks, family=family, norm=parts.rms_norm(config, gain_offset=1.0))


def _forms(model_type: str, stem: str, text: Family) -> tuple[Family, Family]:
    """The text model saved alone, and inside the model that also sees."""
    alone = replace(text, model_type=f"{model_type}_text", classes=(f"{stem}ForCausalLM", f"{stem}TextModel"))
    classes = (f"{stem}ForConditionalGeneration", f"{stem}ForCausalLM", f"{stem}Model")
    return alone, replace(text, model_type=model_type, classes=classes, section="text_config")


_TEXT = Family("", (), dense, TENSORS, DEFAULTS, prefixes=("model.language_model.", "language_model.", "model."))
FAMILIES = (
    *_forms("qwen3_5", "Qwen3_5", _TEXT),
    *_forms("qwen3_5_moe", "Qwen3_5Moe", replace(_TEXT, architecture=sparse)),
)
