"""Greedy decoding needs only the best logit, so a 5-bit copy of a `q8` head rules most tokens out first.

A copy's logit is off by at most Σ ‖row − copy's row‖ · ‖hidden state‖ over groups of 64 (Cauchy–Schwarz). A panel is
scored in full unless all its tokens, at their most, fall short of the real logit of the most promising token.
So the choice never changes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import sqrt
from typing import Self

import numpy as np

from nextoken import diskcache
from nextoken import plan as p
from nextoken.arrays import Floats
from nextoken.backends.base import Segment
from nextoken.backends.cpu.isa import Isa
from nextoken.backends.cpu.jobs import Buffer, Call, Domain, Fixed, Schedule, Use
from nextoken.backends.cpu.kernels import matmul, norms, screening
from nextoken.backends.cpu.layouts import PANEL, ROTATION, Quantised, round_up
from nextoken.backends.cpu.preparation import cache_file
from nextoken.backends.cpu.store import Matrix, Store
from nextoken.backends.cpu.tasks import run_tasks
from nextoken.weights import Grid, Tensor, Weights

HEAD, COPY = (Quantised(Grid(bits, ROTATION), rotated=True) for bits in (8, 5))
SMALLEST = 8 << 20  # weights in a head that is worth the extra passes
MOST_ROWS = 4  # with more, the product is no longer bound by memory
PAYS_BELOW, REST = 0.25, 64  # if a larger share of panels has been surviving, so many steps go unscreened
# Rounding to 8 bits lengthens a group of 64 activations by at most 8 · ½ / 127. The second term covers float32's sums.
STRETCH, SLACK = 1.04, 1e-4
SMALLEST_HALF = 2.0**-24


class Screen:
    def __init__(self, head: p.Linear, store: Store, isa: Isa) -> None:
        self.head, self._real = head, store.matrices[head.weight]
        rows, width = self._real.rows, self._real.width
        self.store = Store(p.Plan((), {"copy": (rows, width)}), {"copy": COPY}, isa)
        # For each group of a row, the most that it can be off when its inputs have a root mean square of 1.
        self.errors = np.zeros((len(self._real.panels), width // ROTATION, PANEL), np.float16)
        self.bytes = self.store.memory.nbytes + self.errors.nbytes
        self._discounted = np.zeros(round_up(rows, PANEL), np.uint8)
        self._survivors = np.zeros(1, np.int64)
        self._share, self._resting = 0.0, 0

    @classmethod
    def open(cls, plan: p.Plan, weights: Weights, store: Store, isa: Isa, threads: int) -> Self | None:
        logits = plan.named[p.LOGITS]
        head = plan.named[logits.inputs[0]]
        if not isinstance(head, p.Linear) or head.bias or (isinstance(logits, p.Scale) and logits.factor <= 0):
            return None
        matrix = store.matrices[head.weight]
        if matrix.form != HEAD or matrix.width % ROTATION or matrix.rows * matrix.width < SMALLEST:
            return None
        screen = cls(head, store, isa)
        parts = screen.store.memory.data, screen.errors.view(np.uint8).data
        file = cache_file(plan, weights, "screen")
        if not (file and diskcache.read_into(file, parts)):
            screen._make(store, threads)
            if file:
                diskcache.write(file, parts)
        return screen if np.isfinite(screen.errors).all() else None

    def _make(self, store: Store, threads: int) -> None:
        real, copy = partial(store.floats, self.head.weight), self.store.matrices["copy"]
        self.store.fill(Weights({"copy": Tensor((copy.rows, copy.width), "float32", real)}), threads)

        def measure(start: int, stop: int) -> None:
            rows, panels = real(start, stop), self.errors[start // PANEL : round_up(stop, PANEL) // PANEL]
            errors = np.zeros((len(panels) * PANEL, panels.shape[1]), np.float32)
            with np.errstate(all="ignore"):
                gap, length = (_group_norms(x) for x in (rows - self.store.floats("copy", start, stop), rows))
                errors[: len(rows)] = (STRETCH * gap + SLACK * length) * sqrt(ROTATION) + SMALLEST_HALF
                panels[...] = errors.reshape(len(panels), PANEL, -1).transpose(0, 2, 1)

        run_tasks([partial(measure, *chunk) for chunk in copy.chunks()], threads, lambda _: None)

    def admits(self, segments: Sequence[Segment], rows: int) -> bool:
        """Whether to screen this step. If so, it notes which tokens' logits are not what the sampler will compare."""
        if not 0 < rows <= MOST_ROWS or any(segment.greedy is None for segment in segments):
            return False
        if self._resting:
            self._resting -= 1
            return False
        self._share += (self._survivors.item() / len(self.errors) - self._share) / 8
        self._survivors.fill(0)
        if self._share > PAYS_BELOW:
            self._resting, self._share = REST, PAYS_BELOW * 0.9
        self._discounted.fill(0)
        for segment in segments:
            assert segment.greedy
            self._discounted[segment.greedy.penalised] = 1
            self._discounted[min(segment.greedy.size, self._real.rows) :] = 1
            for token in segment.ids:  # a guess is penalised in the rows after it
                self._discounted[token] = 1
        return True

    def lower(self, schedule: Schedule, hidden: Buffer, rounded: Callable[[Matrix], Buffer], out: Buffer) -> None:
        real, copy, domain = self._real, self.store.matrices["copy"], Domain.PICKED
        width, (panels, groups, _) = real.width, self.errors.shape
        x, copy_x = (Use(rounded(matrix), "rows") for matrix in (real, copy))
        size, sure = Buffer(domain, 4 * groups, ROTATION), Buffer(domain, 4)
        estimates, bounds = Buffer(domain, 4 * real.rows), Buffer(domain, 8 * panels, PANEL, 8)
        schedule.call(
            Call(norms.spread(ROTATION, False, False), width, (Use(size), Use(hidden), 0.0), size, width), domain
        )

        arguments = Use(estimates), copy_x, Fixed(copy.address, PANEL, COPY.panel_bytes(width))
        schedule.call(
            Call(matmul.matmul(COPY, width), real.rows, arguments, estimates, 4 * PANEL), domain, product=True
        )
        tables = (
            Fixed(self.errors.ctypes.data, PANEL, self.errors.strides[0]),
            Fixed(self._discounted.ctypes.data, 1, 1),
        )
        call = Call(
            screening.bound(groups), real.rows, (Use(bounds), Use(estimates), Use(size, "rows"), *tables), bounds
        )
        schedule.call(call, domain)

        counted = (
            Use(sure, "rows"),
            Use(bounds, "rows"),
            x,
            real.address,
            self._discounted.ctypes.data,
            self._survivors.ctypes.data,
        )
        schedule.alone(Call(screening.threshold(HEAD, width), panels, counted, sure, panels), domain)
        rescored = Use(out), x, Fixed(real.address, PANEL, HEAD.panel_bytes(width)), Use(bounds), Use(sure, "rows")
        schedule.alone(Call(screening.rescore(HEAD, width), real.rows, rescored, out, 16 * PANEL), domain, MOST_ROWS)


def _group_norms(rows: Floats) -> Floats:
    groups = rows.reshape(len(rows), -1, ROTATION)
    norms: Floats = np.sqrt(np.einsum("rgi,rgi->rg", groups, groups))
    return norms
