"""Granite 3 is Llama with four constant multipliers. So is Granite 4, where it has no Mamba layers and no experts."""

from dataclasses import replace

from nextoken.architecture import Architecture, Block
from nextoken.families import llama, parts
from nextoken.families.config import Config
from nextoken.families.family import Family, TensorTable

TENSORS_4: TensorTable = {
    **llama.TENSORS,
    "blocks.*.mlp.gate": "layers.*.shared_mlp.input_linear",
    "blocks.*.mlp.up": "layers.*.shared_mlp.input_linear",
    "blocks.*.mlp.down": "layers.*.shared_mlp.output_linear",
}
DEFAULTS_4 = {**llama.LLAMA.defaults, "num_local_experts": 8, "shared_intermediate_size": 1024}


def granite3(config: Config) -> Architecture:
    return _decoder(config, turns=True)


def granite4(config: Config) -> Architecture:
    kinds = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}
    if not (config.has("layer_types") and all(config.choices("layer_types", kinds, len(parts.layers(config))))):
        raise config.error(
            "by layer_types this model has Mamba layers, which nextoken does not implement. Choose a Granite 4 "
            "with no -h- in its name, such as ibm-granite/granite-4.0-micro"
        )
    config.refuse("num_local_experts")
    dense = config.changed(intermediate_size=config.count("shared_intermediate_size"), mlp_bias=False)
    return _decoder(dense, turns=config.values.get("position_embedding_type") == "rope")


def _decoder(config: Config, turns: bool) -> Architecture:

    mixer = parts.attention(config, scale=config.number("attention_multiplier", 1))
    block = Block(mixer if turns else replace(mixer, rotary=None), parts.feed_forward(config))
    return parts.decoder(
        config,
        (block for _ in parts.layers(config)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


GRANITE = Family("granite", ("GraniteForCausalLM", "GraniteModel"), granite3, llama.TENSORS, llama.LLAMA.defaults)
GRANITE_4 = Family(
    "granitemoehybrid", ("GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"), granite4, TENSORS_4, DEFAULTS_4
)
