"""Rotary settings, in either of the forms that transformers writes, to a `Rotary`."""

import math
from collections.abc import Callable
from dataclasses import replace

from nextoken.architecture import Rotary
from nextoken.families.config import Config
from nextoken.graph.rope import geometric, llama3, longrope_gain, scaled, yarn, yarn_gain

_TRAINED = "original_max_position_embeddings"
_SHARED = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")


def settings(config: Config) -> Config:
    """Everything rotary in one place: `rope_parameters`, or the older `rope_scaling` with `rope_theta` beside it."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    beside = {key: config.values[key] for key in _SHARED if config.has(key)}
    implied = {"rope_type": rope.values.get("type", "default"), _TRAINED: beside.get("max_position_embeddings")}
    overriding = {_TRAINED: config.values[_TRAINED]} if config.has(_TRAINED) else {}
    return replace(rope, values={**implied, **beside, **rope.values, **overriding})


def by_layer_type(config: Config, local_base: float) -> tuple[Config, Config]:
    """Full layers' settings, then sliding layers'. `rope_parameters` has a section for each; `rope_scaling` is only
    for the full ones."""
    full, sliding = (config.section("rope_parameters").section(f"{kind}_attention") for kind in ("full", "sliding"))
    far = config.changed(rope_parameters={**full.values, **config.section("rope_scaling").values}, rope_scaling=None)
    near = config.changed(rope_parameters=sliding.values, rope_scaling=None, rope_theta=local_base)
    return settings(far), settings(near)


def read(rope: Config, head_width: int, partial: bool = False) -> Rotary:
    """With `partial`, the family lets `partial_rotary_factor` leave part of each head unturned."""
    rope.refuse("full_attention", "sliding_attention")  # sections by layer type, in a family that has none
    kind = rope.choice("rope_type", _KINDS)
    share = 1.0 if kind is _proportional else rope.number("partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and not partial):
        rope.refuse("partial_rotary_factor")
    width = int(head_width * share)
    if width < 2 or width % 2:
        raise rope.error(f"rotary positions turn pairs of dimensions, but each head has {width} to turn")
    return kind(rope, rope.number("rope_theta", 10_000.0, above=1), width)


def context(rope: Config) -> int:
    """The positions that the model can use."""
    stated = rope.count("max_position_embeddings")
    kind = rope.choice("rope_type", _KINDS)
    if kind is _yarn:  # YaRN is switched on by adding a factor, usually without raising the stated limit
        return max(stated, min(int(_stretch(rope) * rope.count(_TRAINED)), 2**31 - 1))
    if kind is _longrope and not _wants_long(rope):
        return min(stated, rope.count(_TRAINED))
    return stated


def _default(rope: Config, base: float, width: int) -> Rotary:
    return geometric(base, width)


def _linear(rope: Config, base: float, width: int) -> Rotary:
    return scaled(geometric(base, width), rope.number("factor"))


def _proportional(rope: Config, base: float, width: int) -> Rotary:
    """Frequencies are as for the whole head, but only a share of the pairs turn."""
    turning = int(rope.number("partial_rotary_factor", 1.0) * width // 2)
    if turning > width // 2:
        rope.refuse("partial_rotary_factor")
    factor = rope.number("factor", 1.0)
    return scaled(geometric(base, width), [factor if pair < turning else math.inf for pair in range(width // 2)])


def _llama3(rope: Config, base: float, width: int) -> Rotary:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor", above=low)
    return llama3(geometric(base, width), rope.number("factor"), rope.count(_TRAINED), low, high)


def _yarn(rope: Config, base: float, width: int) -> Rotary:
    factor = _stretch(rope)
    gain = yarn_gain(factor)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        gain = yarn_gain(factor, rope.number("mscale")) / yarn_gain(factor, rope.number("mscale_all_dim"))
    low, high, whole = rope.number("beta_slow", 1), rope.number("beta_fast", 32), rope.flag("truncate", True)
    gain = rope.number("attention_factor", gain)
    return yarn(base, width, factor, rope.count(_TRAINED), low, high, whole, gain)


def _longrope(rope: Config, base: float, width: int) -> Rotary:
    rope.refuse("short_mscale", "long_mscale")
    factors = rope.numbers("long_factor" if _wants_long(rope) else "short_factor", width // 2)
    gain = rope.number("attention_factor", longrope_gain(_stretch(rope), rope.count(_TRAINED, least=2)))
    return scaled(geometric(base, width), factors, gain)


def _wants_long(rope: Config) -> bool:
    """Cached keys cannot change factors in mid-text, so the long ones wait until a long context is asked for."""
    return rope.context is not None and rope.context > rope.count(_TRAINED)


def _stretch(rope: Config) -> float:
    return rope.number("factor", rope.count("max_position_embeddings") / rope.count(_TRAINED))


_KINDS: dict[str, Callable[[Config, float, int], Rotary]] = {
    "default": _default,
    "dynamic": _default,  # it differs only past max_position_embeddings, where the context ends
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
