"""GGUF's settings, respelt as config.json's, so that the same families read them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nextoken.architecture import Architecture
from nextoken.checkpoint.gguf import tensors
from nextoken.checkpoint.gguf.architectures import FORMS, Entries, Form, with_rotaries
from nextoken.families.config import Config
from nextoken.families.family import TensorTable
from nextoken.sampling.settings import recommended

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_SETTINGS = {
    **_SIZES,
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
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
_HEAD_WIDTHS = {
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "attention.value_length_swa": "head_dim_swa",
    "rope.dimension_count_swa": "head_dim_swa",
}
_GAIN = "rope.scaling.attn_factor"
# Converters copy these from config.json, but llama.cpp reads them for none of these architectures, or only Granite.
_UNREAD = ("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor", "rope.scaling.finetuned", "vocab_size")
_UNREAD_SCALES = ("logit_scale", "attention.scale", "embedding_scale", "residual_scale")
_KNOWN = {*_SETTINGS, *_SCALING, *_HEAD_WIDTHS, *_UNREAD, *_UNREAD_SCALES, _GAIN, "attention.causal"}
_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_REQUIRED = {"granite": "logit_scale", "qwen3moe": "expert_used_count", "qwen35moe": "expert_used_count"}


def recognise(metadata: Config, entries: Entries) -> tuple[Architecture, TensorTable]:
    """Tensors that hold settings, or that only llama.cpp runs, are taken out of `entries`."""
    metadata.refuse("adapter.type", "prism.hadamard.version")
    form = metadata.choice("general.architecture", FORMS)
    name = metadata.values["general.architecture"]
    prefix = f"{name}."
    own = {key.removeprefix(prefix): _once(value) for key, value in metadata.values.items() if key.startswith(prefix)}
    metadata.refuse(*(prefix + key for key in own if key not in _KNOWN and key not in form.keys))
    if not metadata.flag(f"{prefix}attention.causal", True):
        raise metadata.error(f"{prefix}attention.causal is false, so this model does not predict a next token")
    metadata.choice(f"{prefix}rope.scaling.type", dict.fromkeys(("none", "linear", "yarn")), "none")
    for key in _SIZES:
        metadata.count(prefix + key)
    for key in filter(None, ("attention.layer_norm_rms_epsilon", _REQUIRED.get(name))):
        metadata.number(prefix + key)
    if "token_embd.weight" not in entries:
        raise metadata.error("the tensor token_embd.weight is missing")

    config = _config(replace(metadata, values=own), form, entries)
    for key, width in _HEAD_WIDTHS.items():
        if key in own and key not in form.keys and own[key] != config.values.get(width):
            raise metadata.error(f"{prefix}{key} differs from the width of a key, which nextoken does not implement")
    model, gain = form.read(config, entries), metadata.number(prefix + _GAIN, 1)
    model = with_rotaries(model, lambda rotary: replace(rotary, gain=rotary.gain * gain))
    return model, tensors.with_fused(form.tensors, entries)


def sampling(metadata: Config) -> dict[str, float]:
    """The settings that the model's makers recommend. Each float32 becomes the short decimal that it was made from."""
    stated = _respelt(metadata.values, _SAMPLING).items()
    return recommended({name: float(str(np.float32(it))) if type(it) is float else it for name, it in stated})


def _config(own: Config, form: Form, entries: Entries) -> Config:
    scaling = {"rope_type": "linear", "factor": 1, **_respelt(_set(own.values), _SCALING)}
    if scaling["rope_type"] == "none":
        scaling["rope_type"] = "default"
    config = replace(own, values=_respelt(own.values, _SETTINGS) | _respelt(_set(own.values), form.keys)).changed(
        model_type=form.model_type,
        vocab_size=entries["token_embd.weight"].shape[0],
        tie_word_embeddings="output.weight" not in entries,
        attention_bias="blk.0.attn_output.bias" in entries,
        mlp_bias="blk.0.ffn_up.bias" in entries,
        rope_scaling=scaling,
        norm_topk_prob=True,  # the file does not say; llama.cpp always rescales Qwen3's chosen experts
    )
    heads = own.count("attention.head_count")
    config = config.over({"num_key_value_heads": heads, "head_dim": own.count("embedding_length") // heads})
    width = config.count("head_dim")
    share = min((config.count("rotary_width", width) + 0.5) / width, 1)  # the half keeps rounding from losing a pair
    return config.over({"rope_theta": 10_000, "partial_rotary_factor": share})


def _once(value: Any) -> Any:
    """A number that is listed for each layer, if it is the same for all."""
    alike = isinstance(value, list) and value and type(value[0]) is int and value.count(value[0]) == len(value)
    return value[0] if alike else value


def _set(own: Mapping[str, Any]) -> dict[str, Any]:
    """Without the numbers that are 0, which is how llama.cpp says that a factor or a length is not set."""
    return {key: value for key, value in own.items() if value is False or value != 0}


def _respelt(own: Mapping[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    return {name: own[key] for key, name in names.items() if name and key in own}
