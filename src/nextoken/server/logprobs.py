"""The model's own log-probabilities, taken before any bias, penalty or grammar, and OpenAI's two ways to show them."""

import codecs
import json
import struct
from collections.abc import Iterable
from functools import partial
from operator import call
from typing import Any, NamedTuple

from nextoken.arrays import Floats
from nextoken.sampling import log_softmax
from nextoken.sampling.stages import top_k
from nextoken.text import Tokenizer

IMPOSSIBLE = -9999.0  # JSON has no infinity
_PAIR = struct.Struct("if")

# A token's alternatives take a hundred times more memory as dictionaries than packed. So the forms below hold a
# function in place of each token's, and the encoder calls them one at a time.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=call).encode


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


def chat_form(scores: Iterable[Score], tokenizer: Tokenizer) -> dict[str, Any]:
    return {"content": [partial(_chat_entry, scored, tokenizer) for scored in scores], "refusal": None}


def _chat_entry(scored: Score, tokenizer: Tokenizer) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    return entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*pair) for pair in scored.top]}


class TextForm:
    """Four lists side by side. It remembers how far into the text it is."""

    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, scores: list[Score]) -> dict[str, Any]:
        text = self._tokenizer.token_text
        return {
            "tokens": [text(token) for token, _, _ in scores],
            "token_logprobs": [logprob for _, logprob, _ in scores],
            "top_logprobs": [None if scored.logprob is None else partial(self._top, scored) for scored in scores],
            "text_offset": [self._pass(token) for token, _, _ in scores],
        }

    def _top(self, scored: Score) -> dict[str, float | None]:
        return {self._tokenizer.token_text(id): value for id, value in (*scored.top, (scored.token, scored.logprob))}

    def _pass(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._utf8.decode(self._tokenizer.token_bytes(token)))
        return max(start, 0)
