"""Gemma 4's text model: Gemma 3 with wider heads in its full layers, an embedding for each block, and last layers
that read earlier layers' keys and values."""

from collections.abc import Iterator
from dataclasses import replace

from nextoken.architecture import Architecture, Attention, Block, LayerEmbeddings
from nextoken.families import gemma2, parts, rope
from nextoken.families.config import Config
from nextoken.families.family import Family, Stored, TensorTable

TENSORS: TensorTable = {
    **gemma2.TENSORS,
    "layer_embed.table": "embed_tokens_per_layer",
    "layer_embed.projection": "per_layer_model_projection",
    "layer_embed.norm": "per_layer_projection_norm",
    "blocks.*.embed.gate": "layers.*.per_layer_input_gate",
    "blocks.*.embed.down": "layers.*.per_layer_projection",
    "blocks.*.ln3_post": "layers.*.post_per_layer_input_norm",
    "blocks.*.scale": Stored("layers.*.layer_scalar", bare=True, single=True),
}
DEFAULTS = {
    **gemma2.SIZES,
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def architecture(config: Config) -> Architecture:
    config.refuse("enable_moe_block")
    config.choice("use_bidirectional_attention", {"vision": None}, "vision")  # among an image's tokens, never in text
    mlp = parts.feed_forward(config, "hidden_activation")
    wide = replace(mlp, width=2 * mlp.width) if config.flag("use_double_wide_mlp") else mlp
    embeddings = None
    if width := config.count("hidden_size_per_layer_input", 0, least=0):
        embeddings = LayerEmbeddings(width, mlp.activation)
        if config.count("vocab_size_per_layer_input") != config.count("vocab_size"):
            raise config.error("vocab_size_per_layer_input differs from vocab_size, which nextoken does not implement")
    blocks = (Block(mixer, mlp if mixer.kv_layer is None else wide, scaled=True) for mixer in _mixers(config))
    return gemma2.decoder(config, blocks, family="gemma4", norm=parts.rms_norm(config), layer_embeddings=embeddings)


def _mixers(config: Config) -> Iterator[Attention]:
    windows = [*parts.windows(config, lambda layer: (layer + 1) % 6 != 0)[:-1], None]  # the last layer is always full
    full, sliding = rope.by_layer_type(config, 10_000)
    first_sharing = len(windows) - config.count("num_kv_shared_layers", 0, least=0)
    latest: dict[int | None, Attention] = {}  # by window: how to share the last such layer's keys and values
    for layer, (window, own) in enumerate(zip(windows, _layer_settings(config, windows), strict=True)):
        mixer = parts.attention(own, sliding if window else full, scale=1.0, window=window, qk_norm=True)
        mixer = replace(mixer, value_norm=True, values_from_keys=config.flag("attention_k_eq_v") and not window)
        if layer < first_sharing:
            latest[window] = replace(mixer, kv_layer=layer)
            yield mixer
        elif window in latest and replace(latest[window], kv_layer=None) == mixer:
            yield latest[window]
        else:
            raise config.error(f"num_kv_shared_layers leaves layer {layer} no layer like it to share keys with")


def _layer_settings(config: Config, windows: list[int | None]) -> list[Config]:
    """Layers differ in their heads. Newer configs list them, and older ones have `global` settings for full layers."""
    if "per_layer_config" not in config.values:
        full = config.changed(head_dim=config.count("global_head_dim"))
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            full = full.changed(num_key_value_heads=config.count("num_global_key_value_heads"))
        return [config if window else full for window in windows]
    listed = config.section("per_layer_config")
    changes = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    if other := {key for own in changes.values() for key in own} - {"head_dim", "num_key_value_heads"}:
        raise config.error(f"per_layer_config sets {min(other)!r:.80}, which nextoken does not implement")
    return [config.changed(**changes.get(str(layer), {})) for layer in range(len(windows))]


GEMMA4_TEXT = Family(
    "gemma4_text", ("Gemma4ForCausalLM", "Gemma4TextModel"), architecture, TENSORS, DEFAULTS, per_layer=True
)
GEMMA4 = replace(
    GEMMA4_TEXT,
    model_type="gemma4",
    classes=("Gemma4ForConditionalGeneration", "Gemma4Model"),
    prefixes=parts.MULTIMODAL_PREFIXES,
    section="text_config",
)
