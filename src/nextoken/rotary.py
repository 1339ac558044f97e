"""Rotary positions: how far each pair of a head's dimensions turns at each position."""

from dataclasses import dataclass

import numpy as np

from nextoken.arrays import Floats, Ints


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
