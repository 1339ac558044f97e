"""GGUF's names for settings and tensors. The settings are respelt as config.json's, so the same families read them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nextoken import families
from nextoken.architecture import Architecture, Attention, Rotary
from nextoken.arrays import Floats
from nextoken.checkpoint.stored import Entry
from nextoken.families.config import Config
from nextoken.families.family import Stored, TensorTable
from nextoken.graph.rope import scaled

_TENSORS: TensorTable = {
    "embed": "token_embd",
    "blocks.*.ln1": "blk.*.attn_norm",
    "blocks.*.attn.q": "blk.*.attn_q",
    "blocks.*.attn.k": "blk.*.attn_k",
    "blocks.*.attn.v": "blk.*.attn_v",
    "blocks.*.attn.q_norm": "blk.*.attn_q_norm",
    "blocks.*.attn.k_norm": "blk.*.attn_k_norm",
    "blocks.*.attn.o": "blk.*.attn_output",
    "blocks.*.ln1_post": "blk.*.post_attention_norm",
    "blocks.*.ln2": "blk.*.ffn_norm",
    "blocks.*.mlp.gate": "blk.*.ffn_gate",
    "blocks.*.mlp.up": "blk.*.ffn_up",
    "blocks.*.mlp.down": "blk.*.ffn_down",
    "blocks.*.mlp.router": "blk.*.ffn_gate_inp",
    "blocks.*.mlp.experts.*.gate": "blk.*.ffn_gate_exps.*",
    "blocks.*.mlp.experts.*.up": "blk.*.ffn_up_exps.*",
    "blocks.*.mlp.experts.*.down": "blk.*.ffn_down_exps.*",
    "blocks.*.ln2_post": "blk.*.post_ffw_norm",
    "ln_final": "output_norm",
    "unembed": "output",
}
_PAIRED: TensorTable = {
    **_TENSORS,
    "blocks.*.attn.q": Stored("blk.*.attn_q", paired=True),
    "blocks.*.attn.k": Stored("blk.*.attn_k", paired=True),
}
_ARCHITECTURES = {  # general.architecture → model_type, and the tensors
    "gemma3": ("gemma3_text", _TENSORS),
    "granite": ("granite", _PAIRED),
    "llama": ("llama", _PAIRED),
    "qwen2": ("qwen2", _TENSORS),
    "qwen3": ("qwen3", _TENSORS),
    "qwen3moe": ("qwen3_moe", _TENSORS),
    "smollm3": ("smollm3", _PAIRED),
}

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_SETTINGS = {
    **_SIZES,
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "logit_scale": "logits_scaling",
}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
}
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_HEAD_WIDTHS = ("attention.value_length", "rope.dimension_count")
_GAIN, _FINETUNED = "rope.scaling.attn_factor", "rope.scaling.finetuned"
# The converter copies these from config.json, but llama.cpp reads them for none of these architectures.
_UNREAD = ("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor")
_KNOWN = {*_SETTINGS, *_MULTIPLIERS, *_SCALING, *_HEAD_WIDTHS, *_UNREAD, _GAIN, _FINETUNED}
_KNOWN |= {"vocab_size", "attention.causal"}
_GEMMA_27B_LAYERS = 62


def recognise(metadata: Config, entries: Mapping[str, Entry]) -> tuple[Architecture, TensorTable]:
    metadata.refuse("adapter.type", "prism.hadamard.version")
    model_type, table = metadata.choice("general.architecture", _ARCHITECTURES)
    prefix = f"{metadata.values['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    metadata.refuse(*(prefix + key for key in own if key not in _KNOWN))
    if not metadata.flag(f"{prefix}attention.causal", True):
        raise metadata.error(f"{prefix}attention.causal is false, so this model does not predict a next token")
    if model_type == "qwen3_moe":
        metadata.count(f"{prefix}expert_used_count")
    else:
        metadata.refuse(f"{prefix}expert_count")
    if model_type != "gemma3_text":
        metadata.refuse(f"{prefix}attention.sliding_window")
    metadata.choice(f"{prefix}rope.scaling.type", dict.fromkeys(("none", "linear", "yarn")), "none")
    for key in _SIZES:
        metadata.count(prefix + key)
    metadata.number(f"{prefix}attention.layer_norm_rms_epsilon")
    if "token_embd.weight" not in entries:
        raise metadata.error("the tensor token_embd.weight is missing")

    config = replace(metadata, values=_respelt(own, _SETTINGS)).changed(
        model_type=model_type,
        vocab_size=entries["token_embd.weight"].shape[0],
        tie_word_embeddings="output.weight" not in entries,
        attention_bias="blk.0.attn_output.bias" in entries,
        mlp_bias="blk.0.ffn_up.bias" in entries,
        rope_scaling=_scaling(own),
        norm_topk_prob=True,  # the file does not say; llama.cpp always rescales Qwen3's chosen experts
    )
    config = config.over({"num_key_value_heads": own["attention.head_count"], "rope_theta": 10_000})
    config = config.over({"head_dim": own["embedding_length"] // own["attention.head_count"]})
    for key in _HEAD_WIDTHS:
        if own.get(key, config.count("head_dim")) != config.count("head_dim"):
            raise metadata.error(f"{prefix}{key} differs from the width of a key, which nextoken does not implement")
    if model_type == "gemma3_text":
        model = _gemma3(config)
    elif model_type == "granite":
        metadata.number(f"{prefix}logit_scale")
        model = _granite(config, own, turns=metadata.flag(prefix + _FINETUNED, True))
    else:
        model = families.recognise(config)[1]
    gain = metadata.number(prefix + _GAIN, 1)
    return _with_rotaries(model, lambda rotary: replace(rotary, gain=rotary.gain * gain)), table


def with_rope_factors(model: Architecture, factors: Floats, metadata: Config) -> Architecture:
    """Llama 3's rotary scaling comes as a tensor, with a divisor for each frequency."""

    def slowed(rotary: Rotary) -> Rotary:
        if factors.shape != (len(rotary.frequencies),) or not np.all(np.isfinite(factors) & (factors > 0)):
            raise metadata.error(f"rope_freqs.weight must hold {len(rotary.frequencies)} numbers above 0")
        return scaled(rotary, factors, rotary.gain)

    return _with_rotaries(model, slowed)


def _with_rotaries(model: Architecture, change: Callable[[Rotary], Rotary | None]) -> Architecture:
    blocks = []
    for block in model.blocks:
        mixer = block.mixer
        if isinstance(mixer, Attention) and mixer.rotary:
            mixer = replace(mixer, rotary=change(mixer.rotary))
        blocks.append(replace(block, mixer=mixer))
    return replace(model, blocks=tuple(blocks))


def _granite(config: Config, own: Mapping[str, Any], turns: bool) -> Architecture:
    """A multiplier that is absent or 0 leaves things as in Llama. `rope.scaling.finetuned` is the rotary switch."""
    multipliers = {"attention_multiplier": config.count("head_dim") ** -0.5, **_respelt(_set(own), _MULTIPLIERS)}
    _, model = families.recognise(config.changed(**multipliers))
    return model if turns else _with_rotaries(model, lambda _: None)


def _gemma3(config: Config) -> Architecture:
    """The file leaves out the scale of the scores, which differs for one size, and stores gains with their 1 added."""
    if config.count("num_hidden_layers") == _GEMMA_27B_LAYERS:
        scalar = config.count("hidden_size") // config.count("num_attention_heads")
    else:
        scalar = config.count("head_dim")
    if not config.values.get("sliding_window"):
        config = config.changed(sliding_window_pattern=1)
    elif isinstance(config.values.get("sliding_window_pattern"), list):
        kinds = {False: "full_attention", True: "sliding_attention"}
        layer_types = config.choices("sliding_window_pattern", kinds, config.count("num_hidden_layers"))
        config = config.changed(layer_types=layer_types)
    _, model = families.recognise(config.changed(query_pre_attn_scalar=scalar))
    return replace(model, norm=replace(model.norm, gain_offset=0.0))


def _scaling(own: Mapping[str, Any]) -> dict[str, Any] | None:
    scaling = {"rope_type": "linear", "factor": 1, **_respelt(_set(own), _SCALING)}
    return None if scaling["rope_type"] == "none" else scaling


def _set(own: Mapping[str, Any]) -> dict[str, Any]:
    """Without the numbers that are 0, which is how llama.cpp says that a factor or a length is not set."""
    return {key: value for key, value in own.items() if value is False or value != 0}


def _respelt(own: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: own[key] for key, name in names.items() if key in own}
