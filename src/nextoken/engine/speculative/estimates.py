"""What speculative decoding learns as it runs: acceptance rates and step costs, and so which drafts pay."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from nextoken.engine.speculative.costs import MAX_TOKENS, StepCosts

PRIOR_WEIGHT, MEMORY = 16, 64  # verdicts that a prior is worth, and that an acceptance rate remembers
OVERHEAD = 0.04  # of a step: what draft tokens cost outside the back end, where it is not measured
REST = 16  # steps without drafts after a search that does not pay
DEAR = 0.5  # where a draft token needs this chance, too few have it to repay the search


class DraftToken(NamedTuple):
    chance: float  # that it stands, with all its ancestors
    token: int
    parent: int  # its index in the draft; −1 for a token that follows the sequence itself
    evidence: Hashable  # draft tokens with equal evidence share an acceptance rate


class Draft(NamedTuple):
    """A tree of tokens. The likeliest come first, so a parent is before its children and any first few are a tree."""

    tokens: list[DraftToken]
    cost: float = 0.0  # of making it, in one-token steps
    passed_over: Sequence[DraftToken] = ()  # unlikely children of its tokens, which are only there to learn from


class Estimates:
    """Moving averages, which start from cautious priors."""

    def __init__(self) -> None:
        self.costs = StepCosts()
        self._acceptance: dict[Hashable, float] = {}
        self._verdicts: dict[Hashable, int] = {}
        self._payoffs: dict[int, float] = {}  # by batch size: the promised speed-up, less the time to search
        self._resting = 0

    def acceptance(self, evidence: Hashable, prior: float) -> float:
        """The chance that a token stands, if its ancestors do."""
        return self._acceptance.setdefault(evidence, prior)

    def least_chance(self, batch_size: int) -> float:
        """Below this, no draft token is worth what it adds to a step."""
        costs = self.costs.relative
        one, two = (costs[min(size * batch_size, MAX_TOKENS)] / costs[batch_size] - 1 for size in (2, 3))
        return max(min(one + OVERHEAD, two / 2) if 3 * batch_size <= MAX_TOKENS else one + OVERHEAD, 0.03)

    def worth_drafting(self, batch_size: int) -> bool:
        return not self.costs.needs_plain_step and self.least_chance(batch_size) < DEAR

    def rests(self, batch_size: int) -> bool:
        """Ask once a step. The search takes longer with each sequence, and a step of a small model hardly does."""
        self._resting = max(self._resting - 1, 0) if batch_size > 1 else 0
        return self._resting > 0

    def record_search(self, speedups: list[float], seconds: float) -> None:
        """What each sequence's draft promises, as from `best_length`, and the time to find them all."""
        if len(speedups) > 1 and self.costs.step_seconds:
            size, cost = len(speedups), self.costs.relative[len(speedups)]
            share = min(2 * seconds / (cost * self.costs.step_seconds), 0.3)  # judging takes about as long again
            payoff = self._payoffs.get(size, 1.05)
            self._payoffs[size] = payoff = payoff + (sum(speedups) / size * cost / (1 + share) - payoff) / 8
            self._resting = REST + 1 if payoff < 1 else 0

    def best_length(self, draft: Draft, batch_size: int) -> tuple[int, float]:
        """How many of the draft's tokens promise the most tokens for the time, and that speed-up."""
        costs = self.costs.relative
        best = 0, 1 / (draft.cost + costs[batch_size])
        expected = 1.0 - OVERHEAD
        for count, token in enumerate(draft.tokens, 1):
            expected += token.chance
            if (speedup := expected / (draft.cost + costs[batch_size * (count + 1)])) > best[1]:
                best = count, speedup
        return best

    def record_verdicts(self, draft: Draft, actual: list[int]) -> None:
        """`actual` are the tokens that followed. They judge every draft token whose ancestors they match."""
        depths, rates = {-1: 0}, self._acceptance
        for index, (_, token, parent, evidence) in enumerate((*draft.tokens, *draft.passed_over)):
            if (depth := depths.get(parent, len(actual))) < len(actual):
                if accepted := token == actual[depth]:
                    depths[index] = depth + 1
                seen = self._verdicts[evidence] = self._verdicts.get(evidence, 0) + 1
                rates[evidence] += (accepted - rates[evidence]) / min(PRIOR_WEIGHT + seen, MEMORY)
