"""Which draft tokens go into a step: those whose measured acceptance rate is worth their measured cost.

That may be none, so speculative decoding backs off by itself.
"""

from time import perf_counter
from typing import NamedTuple

from nextoken.backends.base import MAX_DRAFT_TOKENS, Backend, QuantizedCopy
from nextoken.engine.kv.pages import PagePool
from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.costs import MAX_TOKENS
from nextoken.engine.speculative.drafter import Drafter, Room
from nextoken.engine.speculative.estimates import Draft, DraftToken, Estimates
from nextoken.engine.speculative.head import DraftHead
from nextoken.engine.speculative.models import SMALLEST, QuantizedDrafter, SmallModelDrafter
from nextoken.engine.speculative.ngram import NgramDrafter
from nextoken.engine.speculative.table import NgramTable
from nextoken.graph.plan import Plan
from nextoken.text import Tokenizer

LEAST_TREE = 4  # tokens; where the back end has room for fewer, a longer chain does better


class DraftModel(NamedTuple):
    plan: Plan
    weights: Backend | QuantizedCopy  # a smaller model, or a copy of the target that is yet to be made


class Speculation:
    def __init__(self, target: Backend, tokenizer: Tokenizer, model: DraftModel | None, head: DraftHead | None) -> None:
        self._target, self.estimates = target, Estimates()
        self._table = NgramTable(tokenizer) if target.weight_bytes >= SMALLEST else None
        ngrams = NgramDrafter(self.estimates, self._table, head)
        self.drafters: list[Drafter] = [ngrams]  # cheapest first
        if model and isinstance(model.weights, Backend):
            self.drafters.append(SmallModelDrafter(model.weights, model.plan, ngrams, self.estimates))
        elif model and isinstance(model.weights, QuantizedCopy):
            self.drafters.append(QuantizedDrafter(model.weights, model.plan, ngrams, self.estimates))
        self._pending: list[tuple[Sequence, int, Draft]] = []  # each with its sequence's length before the step

    def propose(self, batch: list[tuple[Sequence, int]], pool: PagePool) -> dict[Sequence, list[DraftToken]]:
        """Draft tokens for the sequences of a step, whose pages it grows to hold them."""
        self._pending = []
        share = min(MAX_TOKENS // len(batch) - 1, MAX_DRAFT_TOKENS)
        if share < 1 or any(count > 1 for _, count in batch):
            if self._table and any(sequence.request.max_tokens > 1 for sequence, _ in batch):
                self._table.load()  # a first prefill waits for the compiler, which leaves the other cores free
            return {}
        drafts, speedups, began = {}, [], perf_counter()
        searching = not self.estimates.rests(len(batch)) and self.estimates.worth_drafting(len(batch))
        for sequence, _ in batch:
            length = len(sequence.tokens)
            limit, tree = min(share, sequence.limit - length - 1), self._target.tree_room(length - 1) - 1
            if sequence.decoding and limit > 0 and not sequence.observed and pool.grow(sequence.table, length + limit):
                branches = tree >= min(limit, LEAST_TREE)
                room = Room(min(limit, tree) if branches else limit, branches, len(batch))
                drafts[sequence], speedup = self._draft(sequence, room, self.drafters if searching else [])
                speedups.append(speedup)
        if searching and len(speedups) == len(batch):
            self.estimates.record_search(speedups, perf_counter() - began)
        return drafts

    def learn(self, batch_size: int, tokens: int, seconds: float) -> None:
        """After a step of so many tokens. Draft tokens that were left out of it get their verdict too."""
        if self._pending:
            self.estimates.costs.record(tokens, seconds, drafted=tokens > batch_size)
        for sequence, length, draft in self._pending:
            self.estimates.record_verdicts(draft, sequence.tokens[length:])
        self._pending = []

    def _draft(self, sequence: Sequence, room: Room, drafters: list[Drafter]) -> tuple[list[DraftToken], float]:
        best, count, speedup = Draft([]), 0, 0.0
        for drafter in drafters:
            if (draft := drafter.propose(sequence, room, speedup)) is not None:
                best, (count, speedup) = draft, self.estimates.best_length(draft, room.batch_size)
        self._pending.append((sequence, len(sequence.tokens), best))
        return best.tokens[:count], speedup
