"""Rotary position embeddings (RoPE): how far each pair of a head's dimensions turns at each position."""

import math
from collections.abc import Sequence

import numpy as np

from nextoken.architecture import Rotary
from nextoken.arrays import Array, Floats, Ints


def angles(rotary: Rotary, positions: Ints) -> tuple[Floats, Floats]:
    """Cosines and sines, each [positions, pairs]."""
    # Models are trained on angles rounded to float32, so the product is rounded the same way here.
    turns = (positions.astype(np.float32)[:, None] * np.array(rotary.frequencies, np.float32)).astype(np.float64)
    rate, period = rotary.growth or (0, 1)
    gain = rotary.gain * (1 + rate * np.log1p(positions[:, None] // period))
    return (np.cos(turns) * gain).astype(np.float32), (np.sin(turns) * gain).astype(np.float32)


def geometric(base: float, width: int) -> Rotary:
    """The usual schedule over `width` dimensions: from one radian a position down to nearly 1 / base."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)
    return Rotary(tuple((1 / periods).tolist()))


def scaled(rotary: Rotary, factors: float | Sequence[float] | Array, gain: float = 1.0) -> Rotary:
    """Every way to lengthen a context divides each frequency by some factor."""
    return Rotary(tuple((np.array(rotary.frequencies) / factors).astype(np.float32).tolist()), gain)


def llama3(plain: Rotary, factor: float, trained_context: int, low: float, high: float) -> Rotary:
    """Slow the pairs that made under `low` turns in training, keep those over `high`, and blend between by turns."""
    turns = np.array(plain.frequencies) * trained_context / math.tau
    return scaled(plain, _blend(factor, kept=(turns - low) / (high - low)))


def yarn(
    base: float, width: int, factor: float, trained_context: int, low: float, high: float, whole: bool, gain: float
) -> Rotary:
    """As `llama3`, but the blend is by pair index, with its ends rounded outwards if `whole`."""
    first, last = (width / 2 * math.log(trained_context / (turns * math.tau), base) for turns in (high, low))
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    kept = 1 - (np.arange(width // 2) - first) / (last - first or 1e-3)
    return scaled(geometric(base, width), _blend(factor, kept), gain)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def longrope_gain(factor: float, trained_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), trained_context))


def _blend(factor: float, kept: Array) -> Array:
    """The divisors that leave a share `kept` of each frequency alone and slow the rest by `factor`."""
    kept = np.clip(kept, 0, 1)
    divisors: Array = 1 / (kept + (1 - kept) / factor)
    return divisors
