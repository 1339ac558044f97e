"""What a step of each size costs on this machine: the roofline curve that best fits the steps timed lately.

A curve is nearly flat while memory bounds a step, and rises from the size at which arithmetic does. Only steps in a row
are compared, since they share a context and whatever else the machine is doing. So a busy spell spoils no estimate.
"""

from itertools import product
from math import log

import numpy as np

from nextoken.arrays import Array

MAX_TOKENS = 16  # in a speculative step, over all its sequences
PROBES = (4, 128)  # steps between two plain ones, at first and at most
FORGETTING = 0.995  # for each step. As timings fade the prior returns, so sizes that looked dear are tried again.
NOISE = 0.1  # of a comparison, in logarithms
REFIT = 32  # steps of one size between two fits


def _curve(slope: float, knee: int, later_slope: float) -> list[float]:
    sizes = range(MAX_TOKENS + 1)
    return [1 + slope * (min(size, knee) - 1) + later_slope * max(size - knee, 0) for size in sizes]


def _loss(errors: Array, scale: float) -> Array:
    """An error far beyond `scale`, as from a stall, counts little more."""
    losses: Array = scale * np.log1p(errors / scale)
    return losses


_LATER_SLOPES = (0.03, 0.06, 0.09, 0.13, 0.18, 0.24, 0.3, 0.37, 0.45, 0.6, 0.75, 1.0)
_CURVES = [_curve(*shape) for shape in product((0, 0.02, 0.05), (1, 2, 3, 4, 6, 8, 12), _LATER_SLOPES)]
_LOGS = np.log(_CURVES).T.copy()  # [size, curve]
_PRIOR = _loss(np.abs(_LOGS.T - np.log(_curve(0.02, 3, 0.04))).mean(axis=1), 0.25)  # it favours cheap drafts


class StepCosts:
    def __init__(self) -> None:
        self.relative: list[float] = _CURVES[_PRIOR.argmin()]  # by tokens, in one-token steps
        self.step_seconds = 0.0  # of a one-token step; 0 until a step is timed
        self._losses = np.zeros(len(_CURVES))
        self._last: tuple[int, float] | None = None
        self._unfitted_steps = 0
        self._drafted_steps, self._probe_after = 0, PROBES[0]

    @property
    def needs_plain_step(self) -> bool:
        """While every step holds drafts, nothing shows what one without them would cost."""
        return self._drafted_steps >= self._probe_after

    def record(self, count: int, seconds: float, drafted: bool) -> None:
        if self.needs_plain_step:
            self._probe_after = min(2 * self._probe_after, PROBES[1])
        self._drafted_steps = self._drafted_steps + 1 if drafted else 0
        seconds = max(seconds, 1e-9)  # a coarse clock may not have moved
        (before, its_seconds), self._last = self._last or (count, seconds), (count, seconds)
        self._unfitted_steps += 1
        if count != before or self._unfitted_steps >= REFIT:
            errors = np.abs(_LOGS[count] - _LOGS[before] - log(seconds / its_seconds))
            self._losses = self._losses * FORGETTING**self._unfitted_steps + _loss(errors, NOISE)
            self.relative, self._unfitted_steps = _CURVES[(self._losses + _PRIOR).argmin()], 0
        single = seconds / self.relative[count]
        usual = self.step_seconds or single
        self.step_seconds = usual + (min(single, 1.5 * usual) - usual) / 4  # one stall is no evidence
