"""The model's own log-probabilities, taken before any bias, penalty or grammar."""

import struct
from typing import NamedTuple

from nextoken.arrays import Floats
from nextoken.sampling import log_softmax
from nextoken.sampling.stages import top_k

IMPOSSIBLE = -9999.0  # JSON has no infinity
_PAIR = struct.Struct("if")


class Score(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    packed: bytes = b""

    @property
    def top(self) -> list[tuple[int, float]]:
        """The likeliest tokens there, best first."""
        return list(_PAIR.iter_unpack(self.packed))


def score(logits: Floats, token: int, count: int, size: int) -> Score:
    logprobs = log_softmax(logits)
    leaders = top_k(logprobs[:size], min(count, size)).tolist() if count else []
    top = sorted(((id, logprobs.item(id)) for id in leaders), key=lambda pair: -pair[1])
    logprob = logprobs.item(token)
    return Score(token, logprob if logprob > IMPOSSIBLE else IMPOSSIBLE, b"".join(_PAIR.pack(*pair) for pair in top))
