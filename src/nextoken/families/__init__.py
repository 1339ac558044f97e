"""One short file for each kind of model: its settings as an `Architecture`, and the names of its tensors."""

from nextoken.architecture import Architecture
from nextoken.families import (
    bert,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    granite,
    lfm2,
    llama,
    mistral,
    neox,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
)
from nextoken.families.config import Config
from nextoken.families.family import Family

FAMILIES = {
    family.model_type: family
    for family in (
        bert.BERT,
        gemma2.GEMMA2,
        gemma3.GEMMA3,
        gemma3.GEMMA3_TEXT,
        gemma4.GEMMA4,
        gemma4.GEMMA4_TEXT,
        gpt2.GPT2,
        granite.GRANITE,
        granite.GRANITE_4,
        lfm2.LFM2,
        llama.LLAMA,
        mistral.MINISTRAL3,
        mistral.MISTRAL,
        mistral.MISTRAL3,
        neox.NEOX,
        olmo.OLMO2,
        olmo.OLMO3,
        phi3.PHI3,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen_moe.QWEN3_MOE,
        *qwen3_5.FAMILIES,
        smollm3.SMOLLM3,
    )
}


def recognise(config: Config) -> tuple[Family, Architecture]:
    """What a config.json describes, or a refusal that names the setting in the way."""
    _refuse_code(config)
    family = config.choice("model_type", FAMILIES)
    classes = config.values.get("architectures") or []
    for name in classes if isinstance(classes, list) else [classes]:
        if str(name).lower() not in map(str.lower, family.classes):
            raise config.error(f"architectures has {name!r:.80}; of that family nextoken runs {family.classes[0]}")
    if quantized := config.section("quantization_config").values or config.section("quantization").values:
        raise config.error(
            f"the weights are quantized ({quantized.get('quant_method', quantized)!r:.80}) in a form that nextoken "
            "does not read. Load the original model with precision q8 or q4, or a GGUF file"
        )
    config.refuse("configuration_files")
    text = text_settings(family, config)
    if not family.per_layer:
        text.refuse("per_layer_config")
    if not (config.flag("is_causal", True) and text.flag("is_causal", True)):
        raise config.error("is_causal is false, so this model does not predict a next token")
    return family, family.architecture(text.over(family.defaults))


def text_settings(family: Family, config: Config) -> Config:
    """The language model's own settings. Of a multimodal model's outer ones, only the tying bears on it."""
    if not (family.section and config.has(family.section)):
        return config
    outer = {key: config.values[key] for key in ("model_type", "tie_word_embeddings") if config.has(key)}
    text = config.section(family.section).over(outer)
    return text.changed(tie_word_embeddings=True) if config.flag("tie_word_embeddings") else text


def _refuse_code(config: Config) -> None:
    family = FAMILIES.get(str(config.values.get("model_type")))
    if config.values.get("auto_map") and not (family and family.ships_code):
        raise config.error(
            f"this {config.values.get('model_type')!r:.80} model is defined by code in its repository (auto_map), and "
            "nextoken never runs a checkpoint's code. Choose a model of a built-in family"
        )
