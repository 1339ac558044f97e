"""Text that a model writes by itself, with its hidden state and its likeliest choices at every token."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import IO

import numpy as np

from nextoken.arrays import Array, Floats, Ints
from nextoken.engine import Request
from nextoken.engine.builder import RequestMaker
from nextoken.engine.stream import replies
from nextoken.sampling import Sampler, softmax, stages

QUESTION_TOKENS, REPLY_TOKENS = 40, 128
CONTEXT = 1024  # holds both, with a template's own words
CACHE_BYTES = 1 << 30
CHOICES = 8  # kept of each distribution
TEMPERATURE = 0.6  # of replies and of those distributions
TOGETHER = 256  # questions written before they are answered
_FREELY = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def open_user_turn(maker: RequestMaker) -> list[int]:
    """The chat template up to a user's first word."""
    tokenizer = maker.engine.tokenizer
    return tokenizer.encode(tokenizer.decode(maker.conversation("\0").ids).partition("\0")[0])


def own_prompts(maker: RequestMaker) -> Iterator[list[int]]:
    """Without end. A chat model asks itself questions, from an open user turn; any other model begins texts."""
    tokenizer, seeds = maker.engine.tokenizer, count()
    if chats := tokenizer.chat_template is not None:
        opening = open_user_turn(maker)
    else:
        opening = (tokenizer.encode("\n") or [0]) if tokenizer.start_id is None else [tokenizer.start_id]
    most = min(QUESTION_TOKENS, maker.engine.context // 4)
    while True:
        requests = [maker(opening, seed=seed, max_tokens=most, **_FREELY) for seed in islice(seeds, TOGETHER)]
        for reply in list(replies(maker.engine, requests)):
            yield maker.conversation(reply.text.strip() or "Hello").ids if chats else [*opening, *reply.ids]


class Corpus:
    """A row for each token of each reply, in order. The states are many times the rest, and are kept in a file."""

    def __init__(self, file: IO[bytes], rows: int, width: int) -> None:
        self._file, self.width, self.filled = file, width, 0
        self.tokens = np.zeros(rows, np.int64)
        self.remaining = np.zeros(rows, np.int32)  # later tokens in the same reply
        self.choices = np.zeros((rows, CHOICES), np.int32)
        self.probabilities = np.zeros((rows, CHOICES), np.float32)

    def write(self, maker: RequestMaker, tap: str, progress: Callable[[int, int], None]) -> None:
        """Fill every row. `tap` names the model's final hidden state."""
        prompts, seeds, rows = own_prompts(maker), count(), len(self.tokens)
        while self.filled < rows:
            wanted = min((rows - self.filled) // REPLY_TOKENS + 1, TOGETHER)
            requests = [
                maker(prompt, seed=next(seeds), max_tokens=REPLY_TOKENS, temperature=TEMPERATURE, top_k=CHOICES)
                for prompt in islice(prompts, wanted)
            ]
            records, before = [_Record(tap) for _ in requests], self.filled
            for _ in replies(maker.engine, list(map(_Record.observing, records, requests))):
                self._add(records.pop(0))
                progress(self.filled, rows)
            if self.filled == before:  # the context has no room for a reply
                return

    def states(self, rows: Ints) -> Floats:
        states = np.empty((len(rows), self.width), np.float16)
        for state, row in zip(states, rows.tolist(), strict=True):
            self._file.seek(row * state.nbytes)
            state[:] = np.frombuffer(self._file.read(state.nbytes), np.float16)
        return states.astype(np.float32)

    def _add(self, record: "_Record") -> None:
        rows = record.rows[: len(self.tokens) - self.filled]
        for at, (state, token, choices, probabilities) in enumerate(rows, self.filled):
            self._file.write(state.tobytes())
            self.tokens[at], self.remaining[at] = token, self.filled + len(rows) - 1 - at
            self.choices[at, : len(choices)], self.probabilities[at, : len(choices)] = choices, probabilities
        self.filled += len(rows)


class _Record:
    """What one reply's request observes."""

    def __init__(self, tap: str) -> None:
        self._tap = tap
        self.rows: list[tuple[Array, int, Ints, Floats]] = []

    def observing(self, request: Request) -> Request:
        last = len(request.prompt) - 1
        return replace(request, taps=(self._tap,), taps_from=last, on_taps=self._on_taps, on_choice=self._on_choice)

    def _on_taps(self, _: int, values: dict[str, Floats]) -> None:
        self._state = values[self._tap][-1].clip(-6e4, 6e4).astype(np.float16)

    def _on_choice(self, sampler: Sampler, logits: Floats, token: int) -> None:
        scores = sampler.adjust(logits[: sampler.size])
        choices = stages.top_k(scores, min(CHOICES, len(scores)))
        self.rows.append((self._state, token, choices, softmax(scores[choices] / TEMPERATURE)))
