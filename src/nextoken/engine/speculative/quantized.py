"""The quantized drafter (self-speculation): a low-bit copy of the model, which shares its KV cache.

Quantizing takes about as long as a hundred tokens, so it begins only once as many have been asked for, in the
background. A copy that is in the disk cache is fetched at once. No step waits for either.

Only `exact` models have a copy. Beside `q8`, 4-bit weights take 60% more memory and gain 10% at best.
"""

import threading
from contextlib import suppress
from time import perf_counter

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import Backend, QuantizedCopy
from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.drafter import Drafter
from nextoken.engine.speculative.estimates import Draft, DraftToken, Estimates
from nextoken.engine.speculative.ngram import NgramDrafter
from nextoken.errors import NextokenError
from nextoken.graph.plan import Plan
from nextoken.sampling import Sampler

FETCH_AFTER, MAKE_AFTER = 4, 100  # steps
SMALLEST = 16 << 20  # bytes; a smaller copy saves nothing, as its model runs from the processor's cache


class QuantizedDrafter(Drafter):
    def __init__(self, copy: QuantizedCopy, plan: Plan, ngrams: NgramDrafter, estimates: Estimates) -> None:
        self._copy, self._plan, self._ngrams, self._estimates = copy, plan, ngrams, estimates
        self._backend: Backend | None = None
        self._loader: threading.Thread | None = None
        self._steps = 0  # that could have used it
        self._cost = 0.35  # of one of its steps, in one-token steps
        self._acceptance = 0.85  # of its next token, before that is seen
        self._speedup = 1.6  # when it is used

    def propose(self, sequence: Sequence, limit: int, batch_size: int, rival: float) -> Draft | None:
        if batch_size > 1:  # it would keep the others waiting
            return None
        if self._backend is None:
            self._load_when_due()
        elif rival < self._speedup:
            draft = self._run(self._backend, sequence, limit)
            self._speedup += (self._estimates.best_length(draft, 1)[1] - self._speedup) / 16
            return draft
        elif self._speedup < 1.1:
            self._speedup += 0.002  # so that after doing badly it is tried again now and then
        return None

    def warm(self) -> None:
        if self._loader:
            self._loader.join()
        if self._backend is None:
            self._use(self._copy.open())

    def _use(self, backend: Backend | None) -> None:
        self._backend, self.weight_bytes = backend, backend.weight_bytes if backend else 0

    def _load_when_due(self) -> None:
        def load(cached_only: bool) -> None:
            with suppress(NextokenError, MemoryError, _ExitingError):  # without it, replies are the same but slower
                self._use(self._copy.open(threads=1, progress=_stop_at_exit, cached_only=cached_only))

        if not (self._loader and self._loader.is_alive()):
            self._steps += 1
            if self._steps in (FETCH_AFTER, MAKE_AFTER) and self._copy.size >= SMALLEST:
                self._loader = threading.Thread(target=load, args=(self._steps < MAKE_AFTER,), name="nextoken draft")
                self._loader.start()

    def _run(self, backend: Backend, sequence: Sequence, limit: int) -> Draft:
        """It writes in the pages that the real step then overwrites. Its own steps check n-gram drafts."""
        sampler, last = sequence.sampler.fork(), sequence.tokens[-1]
        tokens: list[DraftToken] = []
        chance, cost = 1.0, 0.0
        while len(tokens) < limit:
            began = perf_counter()
            hints = self._ngrams.continuing(sequence, [each.token for each in tokens], min(limit - len(tokens) - 1, 3))
            ids = [last, *(hint.token for hint in hints.tokens[: self._estimates.best_length(hints, 3)[0]])]
            segment = sequence.table.segment(ids, sequence.computed + len(tokens), len(ids), {}, len(tokens) + len(ids))
            for logits, hint in zip(backend.step(self._plan, [segment])[0].logits, [*ids[1:], None], strict=True):
                try:
                    tokens.append(self._choose(sampler, logits))
                except NextokenError:  # the real step reports what is really wrong, if anything
                    return Draft(tokens, cost)
                last, chance = tokens[-1].token, chance * tokens[-1].acceptance
                self._acceptance += (tokens[-1].acceptance - self._acceptance) / 64
                if last != hint:
                    break
            if step_seconds := self._estimates.step_seconds:
                self._cost += (min((perf_counter() - began) / step_seconds, 1.0) - self._cost) / 16
            cost += self._cost
            if chance * self._acceptance < self._speedup * self._cost:
                break
        return Draft(tokens, cost)

    def _choose(self, sampler: Sampler, logits: Floats) -> DraftToken:
        """The further its choice is ahead of the next best token, the likelier that is to stand."""
        scores = sampler.adjust(logits[: sampler.size])
        token = int(scores.argmax()) if sampler.settings.greedy else sampler.choose(logits)
        chosen, scores[token] = scores.item(token), -np.inf
        gap = chosen - scores.item(scores.argmax())
        lead = int(min(2 * gap + 1, 8)) if gap > -0.5 else 0
        sampler.accept(token)
        return self._estimates.rated(token, ("draft", lead, sampler.settings.greedy), min(0.45 + 0.12 * lead, 0.98))


class _ExitingError(Exception):
    pass


def _stop_at_exit(label: str, done: int, total: int) -> None:
    if not threading.main_thread().is_alive():
        raise _ExitingError
