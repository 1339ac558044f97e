"""Drafters that run a model: a low-bit copy of the target (self-speculation), or a smaller model."""

import threading
from abc import abstractmethod
from contextlib import suppress
from time import perf_counter

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import MAX_DRAFT_TOKENS, Backend, QuantizedCopy
from nextoken.engine.kv.pages import PageTable
from nextoken.engine.kv.states import open_pool
from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.drafter import Drafter, Room
from nextoken.engine.speculative.estimates import Draft, DraftToken, Estimates
from nextoken.engine.speculative.ngram import NgramDrafter
from nextoken.errors import NextokenError
from nextoken.graph.edits import Editor, Edits
from nextoken.graph.plan import Plan
from nextoken.sampling import Sampler

FETCH_AFTER, MAKE_AFTER = 4, 100  # steps
SMALLEST = 16 << 20  # bytes; a smaller model runs from the processor's cache, where drafts save little
SPEEDUP = 1.6  # that a draft model is taken to give, until it is measured
HINTS = 3  # n-gram draft tokens that each of the draft model's own steps may check


class ModelDrafter(Drafter):
    """A chain of the draft model's choices, with its second choice as a leaf at each depth."""

    def __init__(self, plan: Plan, ngrams: NgramDrafter, estimates: Estimates, cost: float) -> None:
        self._plan, self._ngrams, self._estimates = Editor(plan).prepare(Edits()), ngrams, estimates
        self._backend: Backend | None = None
        self._cost = cost  # of one of its steps, in one-token steps
        self._acceptance = 0.85  # of its next token, before that is seen
        self._speedup = SPEEDUP  # when it is used

    @abstractmethod
    def _cached(self, sequence: Sequence, room: Room) -> tuple[PageTable, int] | None:
        """Its pages for the sequence and a draft, and how many of the sequence's tokens they hold."""

    def _use(self, backend: Backend | None) -> None:
        if backend:
            backend.compile(self._plan)
            self._backend, self.weight_bytes = backend, backend.weight_bytes

    def propose(self, sequence: Sequence, room: Room, rival: float) -> Draft | None:
        if room.batch_size > 1 or self._backend is None:  # in company, it would keep the others waiting
            return None
        if rival >= self._speedup:
            self._speedup += 0.0005 * (self._speedup < SPEEDUP)  # so that after doing badly it is tried again
            return None
        try:
            draft = (cached := self._cached(sequence, room)) and self._run(self._backend, sequence, room, *cached)
        except NextokenError:  # the real step reports what is really wrong, if anything
            draft = None
        self._speedup += ((self._estimates.best_length(draft, 1)[1] if draft else 1.0) - self._speedup) / 16
        return draft

    def _run(self, backend: Backend, sequence: Sequence, room: Room, table: PageTable, start: int) -> Draft:
        sampler, pending, length = sequence.sampler.fork(), sequence.tokens[start:], len(sequence.tokens)
        chain: list[DraftToken] = []
        leaves: list[DraftToken] = []
        chance, cost = 1.0, 0.0
        while len(chain) < room.tokens:
            began, hints = perf_counter(), self._hints(sequence, chain, room)
            segment = table.segment(pending + hints, start, 1 + len(hints), {}, len(chain) + 1 + len(hints))
            for logits, hint in zip(backend.step(self._plan, [segment])[0].logits, [*hints, None], strict=True):
                first, second = self._choose(sampler, logits, chance, len(chain) - 1)
                self._acceptance += (first.chance / chance - self._acceptance) / 64
                chain.append(first)
                leaves.append(second)
                chance = first.chance
                if first.token != hint:
                    break
            pending, start = [chain[-1].token], length + len(chain) - 1
            if step_seconds := self._estimates.costs.step_seconds:
                self._cost += (min((perf_counter() - began) / step_seconds, 1.5 * self._cost) - self._cost) / 8
            cost += self._cost
            if chance * self._acceptance < self._speedup * self._cost + self._estimates.least_chance(1):
                break
        self._wrote(sequence, [each.token for each in chain[:-1]])
        return _best_first(chain, leaves if room.branches else [], room.tokens, cost)

    def _wrote(self, sequence: Sequence, tokens: list[int]) -> None:
        """Its pages now hold the sequence, and these draft tokens after it."""

    def _hints(self, sequence: Sequence, chain: list[DraftToken], room: Room) -> list[int]:
        most = Room(min(room.tokens - len(chain) - 1, HINTS), branches=False, batch_size=1)
        hints = self._ngrams.continuing(sequence, [each.token for each in chain], most)
        return [hint.token for hint in hints.tokens[: self._estimates.best_length(hints, 3)[0]]]

    def _choose(self, sampler: Sampler, logits: Floats, chance: float, parent: int) -> tuple[DraftToken, DraftToken]:
        """Its first and second choices. The further the first is ahead, the likelier it is to stand."""
        scores, greedy = sampler.adjust(logits[: sampler.size]), sampler.settings.greedy
        token = int(scores.argmax()) if greedy else sampler.choose(logits)
        chosen, scores[token] = scores.item(token), -np.inf
        gap = chosen - scores.item(other := int(scores.argmax()))
        lead = int(min(2 * gap + 1, 8)) if gap > -0.5 else 0
        sampler.accept(token)
        prior, acceptance = min(0.45 + 0.12 * lead, 0.98), self._estimates.acceptance
        first, second = (("draft", rank, lead, greedy) for rank in range(2))
        return (
            DraftToken(chance * acceptance(first, prior), token, parent, first),
            DraftToken(chance * acceptance(second, (1 - prior) / 2), other, parent, second),
        )


def _best_first(chain: list[DraftToken], leaves: list[DraftToken], most: int, cost: float) -> Draft:
    ranked = sorted((*chain, *leaves), key=lambda token: -token.chance)
    places = {-1: -1} | {depth: ranked.index(token) for depth, token in enumerate(chain)}
    tokens = [token._replace(parent=places[token.parent]) for token in ranked]
    return Draft(tokens[:most], cost, tokens[most:])


class QuantizedDrafter(ModelDrafter):
    """A copy of an `exact` model. It shares the KV cache, writing in slots that the real step then overwrites.

    Quantizing takes about as long as a hundred tokens, so it begins only once as many have been asked for, in the
    background. A copy that is in the disk cache is fetched at once. No step waits for either. Beside `q8` there is
    none: 4-bit weights would take 60% more memory and gain 10% at best.
    """

    def __init__(self, copy: QuantizedCopy, plan: Plan, ngrams: NgramDrafter, estimates: Estimates) -> None:
        super().__init__(plan, ngrams, estimates, cost=0.35)
        self._copy = copy
        self._loader: threading.Thread | None = None
        self._steps = 0  # that could have used it

    def propose(self, sequence: Sequence, room: Room, rival: float) -> Draft | None:
        if self._backend is None and room.batch_size == 1:
            self._load_when_due()
        return super().propose(sequence, room, rival)

    def warm(self) -> None:
        if self._loader:
            self._loader.join()
        if self._backend is None:
            self._use(self._copy.open())

    def _cached(self, sequence: Sequence, room: Room) -> tuple[PageTable, int]:
        return sequence.table, sequence.computed

    def _load_when_due(self) -> None:
        def load(cached_only: bool) -> None:
            with suppress(NextokenError, MemoryError, _ExitingError):  # without it, replies are the same but slower
                self._use(self._copy.open(threads=1, progress=_stop_at_exit, cached_only=cached_only))

        if not (self._loader and self._loader.is_alive()):
            self._steps += 1
            if self._steps in (FETCH_AFTER, MAKE_AFTER) and self._copy.size >= SMALLEST:
                self._loader = threading.Thread(target=load, args=(self._steps < MAKE_AFTER,), name="nextoken draft")
                self._loader.start()


class _ExitingError(Exception):
    pass


def _stop_at_exit(label: str, done: int, total: int) -> None:
    if not threading.main_thread().is_alive():
        raise _ExitingError


class SmallModelDrafter(ModelDrafter):
    """Another model with the same vocabulary. It has a cache of its own, and follows one sequence at a time."""

    def __init__(self, backend: Backend, plan: Plan, ngrams: NgramDrafter, estimates: Estimates) -> None:
        super().__init__(plan, ngrams, estimates, cost=0.15)
        self._use(backend)
        self._model, self._pool, self._table = backend, open_pool(backend, 0), PageTable()
        self._tokens: list[int] = []  # the list of the sequence that it follows
        self._certain = 0  # how many of them its pages hold for good
        self._after: list[int] = []  # what they hold after those, which it can take back
        self._consistent = True

    def _cached(self, sequence: Sequence, room: Room) -> tuple[PageTable, int] | None:
        tokens, reach = sequence.tokens, len(sequence.tokens) + room.tokens
        if reach > min(self._model.layout.context, self._pool.capacity(False)):
            return None
        if not self._consistent:  # a step of its own failed or was interrupted
            self._pool, self._table, self._tokens, self._certain = open_pool(self._model, 0), PageTable(), [], 0
        self._consistent = False
        start = self._certain if tokens is self._tokens else self._follow(sequence)
        for held, actual in zip(self._after, tokens[start:-1], strict=False):
            if held != actual:
                break
            start += 1
        while (unread := len(tokens) - start) > MAX_DRAFT_TOKENS:
            count = self._pool.stride(self._table, start, min(unread - 1, self._model.chunk))
            if not self._pool.grow(self._table, start + count):
                return None
            self._model.step(self._plan, [self._table.segment(tokens[start : start + count], start, 0, {})])
            self._pool.advance(self._table, tokens, start := start + count)
        self._pool.advance(self._table, tokens, start)
        return (self._table, start) if self._pool.grow(self._table, reach) else None

    def _follow(self, sequence: Sequence) -> int:
        """It reuses no more than the target did, so that its time shows nothing more of other requests."""
        self._pool.close(self._table, self._tokens, self._certain)
        self._table, self._tokens = PageTable(public=True, salt=sequence.request.cache_salt), sequence.tokens
        self._after = []
        return self._pool.open(self._table, sequence.tokens[: sequence.cached_tokens or 0], len(sequence.tokens)) or 0

    def _wrote(self, sequence: Sequence, tokens: list[int]) -> None:
        self._certain, self._after = len(sequence.tokens) - 1, [sequence.tokens[-1], *tokens]
        self._consistent = True
