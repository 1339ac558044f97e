"""SmolLM3: Llama, but every few layers have no rotary positions."""

from dataclasses import replace

from nextoken.architecture import Architecture, Block
from nextoken.families import llama, parts
from nextoken.families.config import Config
from nextoken.families.family import Family

DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6, "tie_word_embeddings": True}


def architecture(config: Config) -> Architecture:
    layers = parts.layers(config)
    if config.has("no_rope_layers"):  # despite the name, 1 marks a layer that turns
        turning = config.choices("no_rope_layers", {0: False, 1: True}, len(layers))
    else:
        turning = [(layer + 1) % config.count("no_rope_layer_interval", 4) != 0 for layer in layers]
    sliding = config.flag("use_sliding_window") and config.has("sliding_window")
    windows = parts.windows(config, lambda layer: sliding and not turning[layer])
    mixer, mlp = parts.attention(config), parts.feed_forward(config)
    mixers = (replace(mixer, window=windows[n], rotary=mixer.rotary if turning[n] else None) for n in layers)
    return parts.decoder(config, (Block(mixer, mlp) for mixer in mixers))


SMOLLM3 = Family("smollm3", ("SmolLM3ForCausalLM", "SmolLM3Model"), architecture, llama.TENSORS, DEFAULTS)
