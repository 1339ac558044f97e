"""Rotary positions: how far each pair of a head's dimensions turns at each position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Array, Floats, Ints


@dataclass(frozen=True)
class Rotary:
    """Dimension `i` of a head pairs with `i + len(frequencies)`; dimensions past the pairs do not turn."""

    frequencies: tuple[float, ...]  # radians per position, one for each pair
    gain: float = 1.0  # some long-context scalings also stretch the turned vector

    def angles(self, positions: Ints) -> tuple[Floats, Floats]:
        """Cosines and sines, each [positions, pairs]."""
        # Models are trained on angles rounded to float32, so the product is rounded the same way here.
        turns = (positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)).astype(np.float64)
        return (np.cos(turns) * self.gain).astype(np.float32), (np.sin(turns) * self.gain).astype(np.float32)

    @staticmethod
    def geometric(base: float, width: int) -> "Rotary":
        """The usual schedule over `width` dimensions: from one radian a position down to nearly 1 / base."""
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        periods = (base ** exponents.astype(np.float64)).astype(np.float32)
        return Rotary(tuple((1 / periods).tolist()))

    def slowed(self, factors: float | Sequence[float] | Array, gain: float = 1.0) -> "Rotary":
        """Every way to lengthen a context divides each frequency by some factor."""
        return Rotary(tuple((np.array(self.frequencies) / factors).astype(np.float32).tolist()), gain)


def llama3(plain: Rotary, factor: float, trained_context: int, low: float, high: float) -> Rotary:
    """Slow the pairs that made under `low` turns in training, keep those over `high`, and blend between by turns."""
    turns = np.array(plain.frequencies) * trained_context / math.tau
    return plain.slowed(_blend(factor, kept=(turns - low) / (high - low)))


def yarn(
    base: float, width: int, factor: float, trained_context: int, low: float, high: float, whole: bool, gain: float
) -> Rotary:
    """As `llama3`, but the blend is by pair index, with its ends rounded outwards if `whole`."""
    first, last = (width / 2 * math.log(trained_context / (turns * math.tau), base) for turns in (high, low))
    if whole:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    kept = 1 - (np.arange(width // 2) - first) / (last - first or 1e-3)
    return Rotary.geometric(base, width).slowed(_blend(factor, kept), gain)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def longrope_gain(factor: float, trained_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), trained_context))


def _blend(factor: float, kept: Array) -> Array:
    """The divisors that leave a share `kept` of each frequency alone and slow the rest by `factor`."""
    kept = np.clip(kept, 0, 1)
    divisors: Array = 1 / (kept + (1 - kept) / factor)
    return divisors
