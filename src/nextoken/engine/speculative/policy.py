"""Which draft tokens go into a step: those whose measured acceptance rate is worth their measured cost.

That may be none, so speculative decoding backs off by itself.
"""

from nextoken.backends.base import MAX_DRAFT_TOKENS, QuantizedCopy
from nextoken.engine.kv.pages import PagePool
from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.drafter import Drafter
from nextoken.engine.speculative.estimates import MAX_TOKENS, Draft, Estimates
from nextoken.engine.speculative.ngram import NgramDrafter
from nextoken.engine.speculative.quantized import QuantizedDrafter
from nextoken.graph.plan import Plan


class Speculation:
    def __init__(self, plan: Plan, copy: QuantizedCopy | None) -> None:
        self.estimates = Estimates()
        ngrams = NgramDrafter(self.estimates)
        self.drafters: list[Drafter] = [ngrams]  # cheapest first
        if copy:
            self.drafters.append(QuantizedDrafter(copy, plan, ngrams, self.estimates))
        self._pending: list[tuple[Sequence, int, Draft]] = []  # each with its sequence's length before the step

    def propose(self, batch: list[tuple[Sequence, int]], pool: PagePool) -> dict[Sequence, list[int]]:
        """Draft tokens for the sequences of a step, whose pages it grows to hold them."""
        self._pending = []
        room = min(MAX_TOKENS // len(batch) - 1, MAX_DRAFT_TOKENS)
        if room < 1 or any(count > 1 for _, count in batch):
            return {}
        drafts = {}
        for sequence, _ in batch:
            length = len(sequence.tokens)
            limit = min(room, sequence.limit - length - 1)
            if sequence.decoding and limit > 0 and not sequence.observed and pool.grow(sequence.table, length + limit):
                drafts[sequence] = self._draft(sequence, limit, len(batch))
        return drafts

    def learn(self, batch_size: int, tokens: int, seconds: float) -> None:
        """After a step of so many tokens. Draft tokens that were left out of it get their verdict too."""
        if self._pending:
            self.estimates.record_step(tokens, seconds, drafted=tokens > batch_size)
        for sequence, length, draft in self._pending:
            for actual, proposed in zip(sequence.tokens[length:], draft.tokens, strict=False):
                self.estimates.record_verdict(proposed, actual == proposed.token)
                if actual != proposed.token:
                    break
        self._pending = []

    def _draft(self, sequence: Sequence, limit: int, batch_size: int) -> list[int]:
        best, count, speedup = Draft([]), 0, 0.0
        for drafter in () if self.estimates.needs_plain_step else self.drafters:
            if (draft := drafter.propose(sequence, limit, batch_size, speedup)) is not None:
                best, (count, speedup) = draft, self.estimates.best_length(draft, batch_size)
        self._pending.append((sequence, len(sequence.tokens), best))
        return [proposed.token for proposed in best.tokens[:count]]
