"""What is particular to each of GGUF's architectures: its further keys, and what llama.cpp assumes or infers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nextoken import families
from nextoken.architecture import Architecture, Attention, GatedDelta, Rotary
from nextoken.checkpoint.binding import floats
from nextoken.checkpoint.gguf import tensors
from nextoken.checkpoint.stored import Entry
from nextoken.families import parts
from nextoken.families.config import Config
from nextoken.families.family import TensorTable
from nextoken.graph.rope import scaled

Entries = dict[str, Entry]  # a reader takes out the tensors that are not the plan's weights
_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def _plain(config: Config, entries: Entries) -> Architecture:
    """Llama 3's rotary scaling comes as a tensor, with a divisor for each frequency."""
    return _slowed(_family(config), entries, config)


@dataclass(frozen=True)
class Form:
    model_type: str
    tensors: TensorTable = field(default_factory=lambda: tensors.TENSORS)
    keys: Mapping[str, str | None] = field(default_factory=dict)  # → config.json's name; None if it does nothing
    read: Callable[[Config, Entries], Architecture] = _plain


def with_rotaries(model: Architecture, change: Callable[[Rotary], Rotary | None], sliding: bool = True) -> Architecture:
    def changed(mixer: Attention) -> Attention:
        return replace(mixer, rotary=change(mixer.rotary)) if mixer.rotary and (sliding or not mixer.window) else mixer

    blocks = (replace(it, mixer=changed(it.mixer)) if isinstance(it.mixer, Attention) else it for it in model.blocks)
    return replace(model, blocks=tuple(blocks))


def _family(config: Config) -> Architecture:
    """Gains are stored with any offset added."""
    _, model = families.recognise(config)
    return replace(model, norm=replace(model.norm, gain_offset=0.0))


def _slowed(model: Architecture, entries: Entries, config: Config, sliding: bool = True) -> Architecture:
    if "rope_freqs.weight" not in entries:
        return model
    factors = floats(entries.pop("rope_freqs.weight"))

    def slowed(rotary: Rotary) -> Rotary:
        if factors.shape != (len(rotary.frequencies),) or not np.all(np.isfinite(factors) & (factors > 0)):
            raise config.error(f"rope_freqs.weight must hold {len(rotary.frequencies)} numbers above 0")
        return replace(rotary, frequencies=scaled(rotary, factors).frequencies)

    return with_rotaries(model, slowed, sliding)


def _by_layer(config: Config, key: str) -> list[Any]:
    """A setting that is given once, or for each layer."""
    value, layers = config.values.get(key), len(parts.layers(config))
    if isinstance(value, list) and len(value) != layers:
        raise config.error(f"{key} must have a value for each of the {layers} layers")
    return value if isinstance(value, list) else [value] * layers


def _windowed(config: Config, period: int) -> Config:
    """`sliding_window_pattern` lists the layers that slide, or says that every so many does not."""
    layers = parts.layers(config)
    if not config.values.get("sliding_window"):
        slides = [False for _ in layers]
    elif isinstance(config.values.get("sliding_window_pattern"), list):
        slides = config.choices("sliding_window_pattern", {False: False, True: True}, len(layers))
    else:
        slides = [(layer + 1) % config.count("sliding_window_pattern", period) != 0 for layer in layers]
    return config.changed(layer_types=["sliding_attention" if slid else "full_attention" for slid in slides])


def _with_local_base(config: Config, fallback: float) -> Config:
    base = config.number("rope_local_base_freq", fallback)
    return config.changed(rope_parameters={"sliding_attention": {"rope_theta": base}})


def _with_score_scale(config: Config) -> Config:
    """The file leaves out the scale of Gemma's scores, which differs for one size."""
    if config.count("num_hidden_layers") == _27B_LAYERS[config.values["model_type"]]:
        return config.changed(query_pre_attn_scalar=config.count("hidden_size") // config.count("num_attention_heads"))
    return config.changed(query_pre_attn_scalar=config.count("head_dim"))


def _gemma2(config: Config, entries: Entries) -> Architecture:
    if config.number("rope_local_base_freq", config.number("rope_theta")) != config.number("rope_theta"):
        raise config.error("rope.freq_base_swa differs from rope.freq_base, which no Gemma 2 has")
    return _plain(_with_score_scale(_windowed(config.over({"sliding_window": 4096}), 2)), entries)


def _gemma3(config: Config, entries: Entries) -> Architecture:
    return _plain(_with_score_scale(_windowed(config, 6)), entries)


def _gemma4(config: Config, entries: Entries) -> Architecture:
    """Pairs that do not turn have a huge divisor. A full layer with no projection for values uses its keys."""
    config = _with_local_base(_windowed(config, 6), 10_000).over({"hidden_size_per_layer_input": 0})
    full = [kind == "full_attention" for kind in config.values["layer_types"]]
    heads = zip(full, _by_layer(config, "num_key_value_heads"), strict=True)
    widths = _by_layer(config, "intermediate_size")
    config = config.changed(
        per_layer_config={
            str(layer): {"head_dim": config.count("head_dim" if wide else "head_dim_swa"), "num_key_value_heads": count}
            for layer, (wide, count) in enumerate(heads)
        },
        attention_k_eq_v=any(full) and f"blk.{full.index(True)}.attn_v.weight" not in entries,
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        vocab_size_per_layer_input=config.count("vocab_size"),
    )
    return _slowed(_family(config), entries, config, sliding=False)


def _granite(config: Config, entries: Entries) -> Architecture:
    """With no multiplier for the scores, they are scaled as in Llama."""
    model = _plain(config.over({"attention_multiplier": config.count("head_dim") ** -0.5}), entries)
    return model if config.flag("rope_finetuned", True) else with_rotaries(model, lambda _: None)


def _lfm2(config: Config, entries: Entries) -> Architecture:
    """A layer with no key/value heads is a convolution."""
    heads = _by_layer(config, "num_key_value_heads")
    config = config.changed(
        layer_types=["full_attention" if count else "conv" for count in heads],
        num_key_value_heads=next(filter(None, heads), None),
        norm_eps=config.number("rms_norm_eps"),
        block_auto_adjust_ff_dim=False,
    )
    return _family(config)


def _mistral3(config: Config, entries: Entries) -> Architecture:
    own = {key: config.values[key] for key in ("mscale_all_dim", "llama_4_scaling_beta") if config.has(key)}
    return _plain(config.changed(rope_scaling={**config.section("rope_scaling").values, "mscale": 1, **own}), entries)


def _olmo(config: Config, entries: Entries) -> Architecture:
    if config.values.get("sliding_window"):
        config = _with_local_base(_windowed(config, 4), config.number("rope_theta")).changed(model_type="olmo3")
    return _family(config)


def _phi3(config: Config, entries: Entries) -> Architecture:
    """LongRoPE's factors come as tensors, and its gain as `rope.scaling.attn_factor`."""
    names = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
    factors = {key: floats(entries.pop(name)).tolist() for key, name in names.items() if name in entries}
    trained = config.section("rope_scaling").count(_TRAINED, config.count("max_position_embeddings"))
    if factors:
        config = config.changed(rope_scaling={"rope_type": "longrope", "attention_factor": 1, **factors})
    return _family(config.changed(**{_TRAINED: trained}))


def _qwen3_5(config: Config, entries: Entries) -> Architecture:
    """Further layers that predict later tokens are left out. Value heads take the key heads in rotation."""
    every = parts.layers(config)
    layers = len(every) - config.count("nextn_predict_layers", 0, least=0, most=len(every) - 1)
    spare = tuple(f"blk.{layer}." for layer in every[layers:])
    for name in [name for name in entries if name.startswith(spare)]:
        del entries[name]
    if config.has("recurrent_layers"):
        kinds = {False: "full_attention", True: "linear_attention"}
        listed = config.changed(recurrent_layers=_by_layer(config, "recurrent_layers"))
        config = config.changed(layer_types=listed.choices("recurrent_layers", kinds, len(every))[:layers])
    width = config.count("ssm_inner_size") // config.count("linear_num_value_heads")
    model = _family(config.changed(num_hidden_layers=layers, linear_value_head_dim=width))
    blocks = (
        replace(it, mixer=replace(it.mixer, interleaved=True)) if isinstance(it.mixer, GatedDelta) else it
        for it in model.blocks
    )
    return replace(model, blocks=tuple(blocks))


_TRAINED = "original_max_position_embeddings"
_WINDOW = {"attention.sliding_window": "sliding_window"}
_PARTIAL = {"rope.dimension_count": "rotary_width"}
_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_EXPERTS = {"expert_count": "num_experts"}
_GEMMA4 = {
    "attention.key_length_swa": "head_dim_swa",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "ssm_inner_size",
}
_SHARED_EXPERT = "expert_shared_feed_forward_length"
_GRANITE = {
    "logit_scale": "logits_scaling",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "rope.scaling.finetuned": "rope_finetuned",
    **dict.fromkeys([*_DELTA, _SHARED_EXPERT]),  # written for Granite 4, even with no such layers
}
_MISTRAL3 = {
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_QWEN3_5 = {
    **_PARTIAL,
    **_DELTA,
    "rope.dimension_sections": None,  # on text, M-RoPE's axes agree
    "attention.recurrent_layers": "recurrent_layers",
    "full_attention_interval": "full_attention_interval",
    "nextn_predict_layers": "nextn_predict_layers",
}
_QWEN3_5_MOE = {**_QWEN3_5, **_EXPERTS, _SHARED_EXPERT: "shared_expert_intermediate_size"}

FORMS = {  # by general.architecture
    "gemma2": Form(
        "gemma2", keys={**_WINDOW, **_CAP, "attn_logit_softcapping": "attn_logit_softcapping"}, read=_gemma2
    ),
    "gemma3": Form("gemma3_text", keys=_WINDOW, read=_gemma3),
    "gemma4": Form("gemma4_text", keys={**_WINDOW, **_CAP, **_GEMMA4}, read=_gemma4),
    "granite": Form("granite", tensors.PAIRED, _GRANITE, _granite),
    "lfm2": Form("lfm2", tensors.LFM2, {"shortconv.l_cache": "conv_L_cache"}, _lfm2),
    "llama": Form("llama", tensors.PAIRED),
    "mistral3": Form("ministral3", tensors.PAIRED, _MISTRAL3, _mistral3),
    "olmo2": Form("olmo2", keys=_WINDOW, read=_olmo),
    "phi3": Form("phi3", tensors.PHI3, {**_WINDOW, **_PARTIAL}, _phi3),
    "qwen2": Form("qwen2"),
    "qwen3": Form("qwen3"),
    "qwen3moe": Form("qwen3_moe", keys=_EXPERTS),
    "qwen35": Form("qwen3_5_text", tensors.QWEN3_5, _QWEN3_5, _qwen3_5),
    "qwen35moe": Form("qwen3_5_moe_text", tensors.QWEN3_5, _QWEN3_5_MOE, _qwen3_5),
    "smollm3": Form("smollm3", tensors.PAIRED, {"attention.rope_pattern": "no_rope_layers"}),
}
