"""The learned draft head: a small recurrent network that guesses later tokens from the model's final hidden state.

It is EAGLE's idea without the attention. `distillation/` trains one.
"""

from collections.abc import Callable, Iterable, Mapping
from math import log2
from time import perf_counter
from typing import NamedTuple

import numpy as np

from nextoken.arrays import Array, Floats
from nextoken.backends import pack_linear
from nextoken.engine.speculative.table import GRADES

MATRICES = ("project", "carry", "up", "down", "unembed")
FOLLOWERS = 5  # that it names after each token
OTHER = 0  # the row that stands for every token outside its vocabulary

# Besides the matrices: "tokens", the id of each later row; their "embed" and "bias"; and the "centre" and "gain" that
# standardize the model's state.
HeadWeights = Mapping[str, Array]


class Pass(NamedTuple):
    """The values of one pass, which training needs too."""

    normed: Floats
    divisor: Floats
    hidden: Floats
    state: Floats
    state_divisor: Floats


def forward(x: Floats, up: Callable[[Floats], Floats], down: Callable[[Floats], Floats]) -> Pass:
    """One residual MLP block. `x` is the projected state before a token, plus that token's embedding."""
    normed, divisor = _rms_norm(x)
    hidden = np.maximum(up(normed), 0)
    return Pass(normed, divisor, hidden, *_rms_norm(x + down(hidden)))


def _rms_norm(x: Floats) -> tuple[Floats, Floats]:
    divisor = np.sqrt(np.vecdot(x, x) / x.shape[-1] + 1e-6)[..., None]
    return x / divisor, divisor


class DraftHead:
    def __init__(self, weights: HeadWeights, tap: str) -> None:
        """`tap` names the model's final hidden state."""
        self.tap, self.seconds = tap, 0.0  # that a pass takes
        linears = [pack_linear(weights[name]) for name in MATRICES]
        self._project, self._carry, self._up, self._down, self._unembed = linears
        self._centre, self._gain, self._bias = (weights[name] for name in ("centre", "gain", "bias"))
        self._embed, self._tokens = weights["embed"].astype(np.float16), [-1, *weights["tokens"].tolist()]
        self._rows = {token: row for row, token in enumerate(self._tokens)}
        self.weight_bytes = sum(linear.nbytes for linear in linears) + self._embed.nbytes

    @np.errstate(all="ignore")
    def advance(self, state: Floats, root: bool, token: int, asked: Iterable[int]) -> tuple[Floats, dict[int, int]]:
        """Its state after `token`, and the grades of the likeliest followers and of the `asked` ones.

        At the `root` of a draft, `state` is the model's own, from which it chose the token.
        """
        began = perf_counter()
        x = self._project((state - self._centre) * self._gain) if root else self._carry(state)
        state = forward(x + self._embed[self._rows.get(token, OTHER)], self._up, self._down).state
        weights = np.exp(self._unembed(state) + self._bias)
        if not 0 < (total := float(weights.sum())) < np.inf:
            return state, {}

        def grade(row: int) -> int:
            return min(round(-2 * log2(weights.item(row) / total + 1e-9)), GRADES - 1)

        grades = {token: grade(self._rows.get(token, OTHER)) for token in asked}
        for _ in range(FOLLOWERS):
            row = int(weights[1:].argmax()) + 1
            grades.setdefault(self._tokens[row], grade(row))
            weights[row] = 0
        elapsed = perf_counter() - began
        self.seconds += (min(elapsed, 2 * self.seconds or elapsed) - self.seconds) / 8  # one stall is no evidence
        return state, grades
