"""The toy: seven words and three blocks of width 8, small enough to follow by hand. Its weights are seeded draws."""

import numpy as np

from nextoken.architecture import Architecture, Attention, Block, FeedForward, Norm
from nextoken.arrays import Array

WORDS = ("Explain", "RAG", "is", "a", "retrieval", "method", "<eos>")
END = "<eos>"
_WIDTH, _WIDE = 8, 16

ARCHITECTURE = Architecture(
    family="toy",
    vocabulary=len(WORDS),
    width=_WIDTH,
    context=2048,
    blocks=(Block(Attention(1, 1, _WIDTH, scale=_WIDTH**-0.5), FeedForward(_WIDE, "relu")),) * 3,
    norm=Norm(centre=True, epsilon=1e-8, gain=False, epsilon_outside=True),
    layout="post",
    positions="sinusoidal",
)


def weights() -> dict[str, Array]:
    draw = np.random.RandomState(14).randn
    arrays = {name: (draw(len(WORDS), _WIDTH) * 0.4).round(places) for name, places in (("embed", 3), ("unembed", 2))}
    arrays["pos_embed"] = _sinusoids(ARCHITECTURE.context)
    shapes = {f"attn.{letter}": (_WIDTH, _WIDTH) for letter in "qkvo"}
    shapes |= {"mlp.up": (_WIDTH, _WIDE), "mlp.down": (_WIDE, _WIDTH)}
    for layer in range(len(ARCHITECTURE.blocks)):
        draw = np.random.RandomState(layer).randn
        arrays |= {f"blocks.{layer}.{name}": draw(*shape).T * 0.3 for name, shape in shapes.items()}
    return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}


def _sinusoids(positions: int) -> Array:
    """Sines on the even dimensions and cosines on the odd ones."""
    angles = np.arange(positions)[:, None] / 10_000 ** (np.arange(0, _WIDTH, 2) / _WIDTH)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(positions, _WIDTH)
