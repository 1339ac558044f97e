"""GPTQ: the Hessian of a matrix's inputs, and the channel scales and error feedback that follow from it.

An error e in a row of weights costs eᵀHe, where H is the mean of x·xᵀ over its inputs x. With H = RᵀR and R upper
triangular, that is a sum of squares in which term k holds only the errors from k on. So weights are quantized from the
last to the first, each aimed at cancelling its own term. This is the method of GPTQ (Frantar et al., 2022), in the
form that QuIP (Chee et al., 2023) gives it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from nextoken.arrays import Floats, ceil_div
from nextoken.quant.hadamard import default_channel_scales, padded
from nextoken.quant.kernels import BLOCK, Kernels
from nextoken.quant.round_to_nearest import ErrorFeedback
from nextoken.system.allocation import reserve

SPAN = 32  # the most groups in one diagonal block of the Hessian; time and memory grow with it
ACTIVATION_POWER = 0.2  # the exponent of a channel's activations in its scale; its weights have the rest
DAMPING = 1.2  # times inputs over tokens: the fewer the tokens, the more of the inputs' correlation is chance
FLOOR = 0.01  # added to each mean square, as a share of the typical one: a channel unused here may be used later


class Hessian:
    """Σ x·xᵀ over a matrix's inputs, block-diagonal by spans of groups. Each sum has one order, on any thread."""

    def __init__(self, width: int, kernels: Kernels) -> None:
        self._width, self._kernels, self._tokens = width, kernels, 0
        groups = ceil_div(width, BLOCK)
        spans = ceil_div(groups, SPAN)
        self._spans = [slice(*ends) for ends in pairwise(groups * index // spans for index in range(spans + 1))]
        counts = [span.stop - span.start for span in self._spans]
        self._sums = [reserve(4 * (n * BLOCK) ** 2).view(np.float32).reshape(n, n, BLOCK, BLOCK) for n in counts]

    def add(self, rows: Floats) -> Iterator[Callable[[], None]]:
        """Tasks that add these inputs, a row for each token. Rows are normalized, since a few are vastly larger."""
        self._tokens += len(rows)
        rows = rows.reshape(len(rows), self._width)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
        rows = padded(rows / np.maximum(norms, 1e-20), BLOCK)
        blocks = rows.reshape(len(rows) // BLOCK, BLOCK, -1, BLOCK).transpose(2, 0, 1, 3).copy()  # [group, …, input]
        for span, sums in zip(self._spans, self._sums, strict=True):
            x = blocks[span]
            for column in reversed(range(len(x))):
                yield partial(self._kernels.add_matmuls, sums[column], x[: column + 1], x[column])

    def _diagonal(self) -> Floats:
        return self._floored(np.concatenate([np.einsum("ggii->gi", sums).reshape(-1) for sums in self._sums]))

    def _floored(self, squares: Floats) -> Floats:
        """The median is typical, since a few are huge; unless most are zero."""
        real = squares[: self._width]
        return squares + np.float32(FLOOR * max(np.median(real), FLOOR * real.mean()))

    def channel_scales(self, columns: Floats) -> Floats:
        """They even out the weights, whose squares by channel are `columns`, and favour large activations' channels."""
        columns = self._floored(padded(columns[None], 1)[0])
        factors = np.sqrt(columns ** (1 - ACTIVATION_POWER) / self._diagonal() ** ACTIVATION_POWER)
        scales: Floats = default_channel_scales(self._width) * (factors / np.median(factors[: self._width]))
        return scales

    def feedback(self, channel_scales: Floats) -> Iterator[Callable[[], ErrorFeedback]]:
        """A task for each span. They use up the sums."""
        scales, diagonal = channel_scales.reshape(-1, BLOCK), self._diagonal().reshape(-1, BLOCK)
        for span, sums in zip(self._spans, self._sums, strict=True):
            yield partial(self._factorize, span, sums, scales[span], diagonal[span])

    def _factorize(self, span: slice, sums: Floats, scales: Floats, diagonal: Floats) -> ErrorFeedback:
        np.einsum("ggii->gi", sums)[...] = diagonal * (1 + FLOOR + DAMPING * diagonal.size / self._tokens)
        sums *= scales[:, None, None, :]
        sums *= scales[None, :, :, None]
        self._kernels.rotated_cholesky(sums)
        pivots = np.einsum("ggii->gi", sums).copy()
        if not (pivots > 0).all():
            return ErrorFeedback(span, None)
        for group, pivot in enumerate(pivots):  # into the blocks below the diagonal, which were unused
            sums[group, group:] = sums[group:, group].transpose(0, 2, 1) / pivot
        np.einsum("ggii->gi", sums)[...] = np.square(pivots / pivots.mean())
        return ErrorFeedback(span, sums)
