"""Guess several tokens and check them in one step. Reading the weights dominates a step, so checking is cheap.

A guess is made only where its measured chance is worth its measured cost, so speculation backs off by itself.
"""

from collections.abc import Hashable
from itertools import islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from nextoken.arrays import Floats
from nextoken.backends.base import MOST_GUESSES, Backend, Segment
from nextoken.engine.estimates import MAX_TOKENS, Costs, Odds
from nextoken.engine.lookup import LENGTHS
from nextoken.engine.pages import PagePool
from nextoken.engine.sequence import Sequence
from nextoken.errors import NextokenError
from nextoken.plan import Plan
from nextoken.sampling import Sampler

HANDLING = 0.04  # of a step: what guesses cost outside the back end, where it is not measured


class Guess(NamedTuple):
    token: int
    evidence: Hashable
    odds: float  # that it is right, if those before it are


class Speculator:
    def __init__(self, backend: Backend, plan: Plan) -> None:
        self._backend, self._plan = backend, plan
        self._odds, self._costs = Odds(), Costs()
        self._open: list[tuple[Sequence, int, list[Guess]]] = []  # guesses that await their verdict
        self._draft_cost = 0.35  # a step of the draft model, in one-token steps
        self._draft_odds = 0.85  # of its next guess, before that is seen
        self._draft_rate = 1.6  # tokens for the time of a one-token step, when it is used

    def propose(self, batch: list[tuple[Sequence, int]], pool: PagePool) -> dict[Sequence, list[int]]:
        self._open = []
        room = min(MAX_TOKENS // len(batch) - 1, MOST_GUESSES)
        if room < 1 or any(count > 1 for _, count in batch):
            return {}
        drafts = {}
        for sequence, _ in batch:
            length = len(sequence.tokens)
            most = min(room, sequence.limit - length - 1)
            if sequence.decoding and most > 0 and not sequence.observed and pool.grow(sequence.table, length + most):
                drafts[sequence] = self._guess(sequence, most, len(batch))
        return drafts

    def learn(self, segments: list[Segment], seconds: float) -> None:
        if self._open:
            self._costs.learn(sum(len(segment.ids) for segment in segments), seconds)
        for sequence, length, guesses in self._open:
            for actual, guess in zip(sequence.tokens[length:], guesses, strict=False):
                self._odds.learn(guess.evidence, actual == guess.token)
                if actual != guess.token:
                    break
        self._open = []

    def _guess(self, sequence: Sequence, most: int, sequences: int) -> list[int]:
        sequence.lookup.index(sequence.tokens)
        guesses = self._look_up(sequence, [], most)
        count, rate = self._best(guesses, sequences)
        if sequences == 1 and (draft := self._backend.draft()):  # in company, it would keep the others waiting
            if rate < self._draft_rate:
                guesses, spent = self._run_draft(draft, sequence, most)
                count, rate = self._best(guesses, 1, spent)
                self._draft_rate += (rate - self._draft_rate) / 16
            elif self._draft_rate < 1.1:
                self._draft_rate += 0.002  # so that a draft model that did badly is tried again now and then
        self._open.append((sequence, len(sequence.tokens), guesses))
        return [guess.token for guess in guesses[:count]]

    def _best(self, guesses: list[Guess], sequences: int, spent: float = 0.0) -> tuple[int, float]:
        """How many of the guesses promise the most tokens for the time, and that rate."""
        costs = self._costs.ratios
        chance = expected = 1.0
        best = 0, 1 / (spent + costs[sequences])
        expected -= HANDLING
        for count, guess in enumerate(guesses, 1):
            chance *= guess.odds
            expected += chance
            if (rate := expected / (spent + costs[sequences * (count + 1)])) > best[1]:
                best = count, rate
        return best

    def _look_up(self, sequence: Sequence, assumed: list[int], most: int) -> list[Guess]:
        guesses, chance, greedy = [], 1.0, sequence.request.sampling.greedy
        chain = sequence.lookup.guesses(sequence.tokens[-LENGTHS[0] :] + assumed)
        for token, (length, count, only) in islice(chain, most):
            evidence = (length, count, only, greedy)
            prior = (0.75 if count > 1 else 0.27 + 0.07 * length) if only else 0.1 * count - 0.03
            guesses.append(Guess(token, evidence, self._odds.of(evidence, prior)))
            chance *= guesses[-1].odds
            if chance < 0.03:
                break
        return guesses

    def _run_draft(self, draft: Backend, sequence: Sequence, most: int) -> tuple[list[Guess], float]:
        """The draft model writes in the pages that the real step then overwrites. It checks lookups in its turn."""
        sampler, last = sequence.sampler.fork(), sequence.tokens[-1]
        guesses: list[Guess] = []
        chance, spent = 1.0, 0.0
        while len(guesses) < most:
            began = perf_counter()
            hints = self._look_up(sequence, [guess.token for guess in guesses], min(most - len(guesses) - 1, 3))
            ids = [last, *(hint.token for hint in hints[: self._best(hints, 3)[0]])]
            segment = sequence.table.segment(
                ids, sequence.computed + len(guesses), len(ids), {}, len(guesses) + len(ids)
            )
            for logits, hint in zip(draft.step(self._plan, [segment])[0].logits, [*ids[1:], None], strict=True):
                try:
                    guesses.append(self._read_draft(sampler, logits))
                except NextokenError:  # the real step reports what is really wrong, if anything
                    return guesses, spent
                last, chance = guesses[-1].token, chance * guesses[-1].odds
                self._draft_odds += (guesses[-1].odds - self._draft_odds) / 64
                if last != hint:
                    break
            if self._costs.single:
                self._draft_cost += (min((perf_counter() - began) / self._costs.single, 1.0) - self._draft_cost) / 16
            spent += self._draft_cost
            if chance * self._draft_odds < self._draft_rate * self._draft_cost:
                break
        return guesses, spent

    def _read_draft(self, sampler: Sampler, logits: Floats) -> Guess:
        """The draft's choice. The further it is ahead of the next best token, the likelier it is to stand."""
        scores = sampler.adjust(logits[: sampler.size])
        token = int(scores.argmax()) if sampler.settings.greedy else sampler.choose(logits)
        chosen, scores[token] = scores.item(token), -np.inf
        gap = chosen - scores.item(scores.argmax())
        lead = int(min(2 * gap + 1, 8)) if gap > -0.5 else 0
        evidence = ("draft", lead, sampler.settings.greedy)
        sampler.accept(token)
        return Guess(token, evidence, self._odds.of(evidence, min(0.45 + 0.12 * lead, 0.98)))
