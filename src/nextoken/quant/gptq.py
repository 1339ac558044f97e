"""What a matrix's inputs are like, and what follows from that for rounding it.

An error e in a row of weights costs eᵀMe, where M is the mean of x·xᵀ over its inputs x. With M = RᵀR and R upper
triangular, that is a sum of squares in which term k holds only the errors from k on. So weights are rounded from the
last to the first, each aimed at cancelling its own term. This is the method of GPTQ (Frantar et al., 2022), in the
form that QuIP (Chee et al., 2023) gives it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.cpu.compiler.table import run_once
from nextoken.backends.cpu.kernels.gptq import SIDE, add_products, factorise
from nextoken.backends.cpu.kernels.isa import Isa
from nextoken.quant.round_to_nearest import HADAMARD, Feedback, padded, plain_balance
from nextoken.system.allocation import reserve

RUN = 32  # groups whose inputs are compared with one another; time and memory grow with it
LOUDNESS = 0.2  # the power of an input's size in its balance; the size of its weights has the rest
DOUBT = 1.2  # times inputs over tokens: the fewer the tokens, the more of the inputs' seeming agreement is chance
FLOOR = 0.01  # added to each mean square, as a share of the typical one: a silent input may yet speak


class Moments:
    """Sums of products of pairs of inputs. Each sum is taken in one order, whichever thread takes it."""

    def __init__(self, width: int, isa: Isa) -> None:
        self._width, self._isa, self._tokens = width, isa, 0
        groups = -(-width // SIDE)
        runs = -(-groups // RUN)
        self._runs = [slice(*ends) for ends in pairwise(groups * index // runs for index in range(runs + 1))]
        counts = [run.stop - run.start for run in self._runs]
        self._sums = [reserve(4 * (n * SIDE) ** 2).view(np.float32).reshape(n, n, SIDE, SIDE) for n in counts]

    def add(self, rows: Floats) -> Iterator[Callable[[], None]]:
        """Tasks that count these inputs, a row for each token. Each token counts alike, for a few are vastly larger."""
        self._tokens += len(rows)
        rows = rows.reshape(len(rows), self._width)
        sizes = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
        rows = padded(rows / np.maximum(sizes, 1e-20), SIDE)
        blocks = rows.reshape(len(rows) // SIDE, SIDE, -1, SIDE).transpose(2, 0, 1, 3).copy()  # [group, …token, input]
        for run, sums in zip(self._runs, self._sums, strict=True):
            x = blocks[run]
            for column in reversed(range(len(x))):
                yield partial(run_once, add_products(), self._isa, column + 1, x.shape[1], sums[column], x, x[column])

    def _squares(self) -> Floats:
        return self._floored(np.concatenate([np.einsum("ggii->gi", sums).reshape(-1) for sums in self._sums]))

    def _floored(self, squares: Floats) -> Floats:
        """The median is typical, since a few are huge; unless most are zero."""
        real = squares[: self._width]
        return squares + np.float32(FLOOR * max(np.median(real), FLOOR * real.mean()))

    def balance(self, columns: Floats) -> Floats:
        """Evens out the weights, whose squares by input are `columns`; those of loud inputs are rounded more finely."""
        columns = self._floored(padded(columns[None], 1)[0])
        factors = np.sqrt(columns ** (1 - LOUDNESS) / self._squares() ** LOUDNESS)
        balance: Floats = plain_balance(self._width) * (factors / np.median(factors[: self._width]))
        return balance

    def feedback(self, balance: Floats) -> Iterator[Callable[[], Feedback]]:
        """A task for each run of groups. They use up the sums."""
        squares = self._squares()
        for run, sums in zip(self._runs, self._sums, strict=True):
            yield partial(self._factorised, run, sums, balance.reshape(-1, SIDE)[run], squares.reshape(-1, SIDE)[run])

    def _factorised(self, run: slice, sums: Floats, balance: Floats, squares: Floats) -> Feedback:
        np.einsum("ggii->gi", sums)[...] = squares * (1 + FLOOR + DOUBT * squares.size / self._tokens)
        sums *= balance[:, None, None, :]
        sums *= balance[None, :, :, None]
        run_once(factorise(), self._isa, len(sums), 0, sums, HADAMARD, np.empty_like(HADAMARD))
        pivots = np.einsum("ggii->gi", sums).copy()
        if not (pivots > 0).all():
            return Feedback(run, None)
        for group, pivot in enumerate(pivots):  # into the blocks below the diagonal, which were unused
            sums[group, group:] = sums[group:, group].transpose(0, 2, 1) / pivot
        np.einsum("ggii->gi", sums)[...] = np.square(pivots / pivots.mean())
        return Feedback(run, sums)
