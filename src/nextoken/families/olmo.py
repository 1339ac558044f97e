"""OLMo 2 norms each sublayer's output and not its input, and its queries and keys whole. OLMo 3 adds windows."""

from collections.abc import Iterable
from dataclasses import replace

from nextoken.architecture import Architecture, Attention, Block
from nextoken.families import gemma2, parts, rope
from nextoken.families.config import Config
from nextoken.families.family import Family

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
DEFAULTS_3 = {**DEFAULTS, "rope_theta": 500_000, "sliding_window": 4096}


def olmo2(config: Config) -> Architecture:
    mixer = _attention(config, rope.settings(config))
    return _decoder(config, (mixer for _ in parts.layers(config)))


def olmo3(config: Config) -> Architecture:
    if (flat := config.section("rope_parameters")).has("rope_type"):  # early releases of transformers 5 wrote this
        config = config.changed(rope_scaling=flat.values, rope_theta=flat.values.get("rope_theta"))
    full, sliding = rope.by_layer_type(config, config.number("rope_theta"))
    far, near = _attention(config, full), _attention(config, sliding)
    windows = parts.windows(config, lambda layer: (layer + 1) % 4 != 0)
    model = _decoder(config, (replace(near, window=window) if window else far for window in windows))
    return replace(model, context=rope.context(full))


def _attention(config: Config, rotary: Config) -> Attention:
    return parts.attention(config, rotary, qk_norm=True, qk_norm_whole=True)


def _decoder(config: Config, mixers: Iterable[Attention]) -> Architecture:
    mlp = parts.feed_forward(config)
    return parts.decoder(config, (Block(mixer, mlp) for mixer in mixers), layout="reordered")


OLMO2 = Family("olmo2", ("Olmo2ForCausalLM", "Olmo2Model"), olmo2, gemma2.TENSORS, DEFAULTS)
OLMO3 = Family("olmo3", ("Olmo3ForCausalLM", "Olmo3Model"), olmo3, gemma2.TENSORS, DEFAULTS_3)
