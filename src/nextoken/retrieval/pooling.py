"""A text's outputs, one row for each token, reduced to its vector or its score."""

from collections.abc import Callable

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends.reference import sigmoid
from nextoken.checkpoint.pooling import Pooling
from nextoken.errors import NextokenError


def _weighted_mean(rows: Floats, first: int) -> Array:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)[:, None]
    return np.asarray((rows * weights).sum(0) / weights.sum())


# Each takes the rows, and the position of the first. None uses BLAS, whose sums may change with its threads.
_MODES: dict[str, Callable[[Floats, int], Array]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


class Pooler:
    """A request's `on_logits`. It pools positions `first` to `stop` all at once, so their chunking changes no bit."""

    def __init__(self, pooling: Pooling, first: int, stop: int, result: Floats) -> None:
        self._pooling, self._first, self._stop, self._result = pooling, first, stop, result
        self._chunks: list[Floats] = []

    def __call__(self, start: int, rows: Floats) -> None:
        if start + len(rows) < self._stop:
            self._chunks.append(rows.copy())
            return
        pooling, chunks, self._chunks = self._pooling, self._chunks, []
        rows = np.concatenate([*chunks, rows]) if chunks else rows
        vector = np.concatenate([_MODES[mode](rows, self._first) for mode in pooling.modes])
        if not np.isfinite(vector).all():
            raise NextokenError("The model's output is not finite. Check any patches, and that its weights are sound.")
        if pooling.normalize:
            vector /= max(np.sqrt(np.square(vector).sum()), 1e-12)
        self._result[:] = (sigmoid(vector) if pooling.sigmoid else vector)[: pooling.dimensions]
