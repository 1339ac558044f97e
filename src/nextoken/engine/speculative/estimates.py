"""What speculative decoding learns as it runs: acceptance rates and step costs, and so which drafts pay."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

MAX_TOKENS = 16  # in a speculative step, over all its sequences
PROBES = (4, 128)  # steps between two plain ones, at first and at most
PRIOR_WEIGHT, MEMORY = 16, 64  # verdicts that a prior is worth, and that an acceptance rate remembers
OVERHEAD = 0.04  # of a step: what draft tokens cost outside the back end, where it is not measured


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
        self.step_seconds = 0.0  # of a one-token step; 0 until one is timed
        self._costs = [1 + 0.06 * (count - 1) for count in range(MAX_TOKENS + 1)]  # by tokens, in one-token steps
        self._times_timed = [0] * len(self._costs)
        self._acceptance: dict[Hashable, float] = {}
        self._verdicts: dict[Hashable, int] = {}
        self._drafted_steps, self._probe_after = 0, PROBES[0]

    @property
    def needs_plain_step(self) -> bool:
        """While every step holds drafts, nothing shows what one without them would cost."""
        return self._drafted_steps >= self._probe_after

    def acceptance(self, evidence: Hashable, prior: float) -> float:
        """The chance that a token stands, if its ancestors do."""
        return self._acceptance.setdefault(evidence, prior)

    def least_chance(self, batch_size: int) -> float:
        """Below this, no draft token is worth what it adds to a step."""
        one, two = (self._costs[min(size * batch_size, MAX_TOKENS)] / self._costs[batch_size] - 1 for size in (2, 3))
        return max(min(one + OVERHEAD, two / 2), 0.03)

    def best_length(self, draft: Draft, batch_size: int) -> tuple[int, float]:
        """How many of the draft's tokens promise the most tokens for the time, and that speed-up."""
        best = 0, 1 / (draft.cost + self._costs[batch_size])
        expected = 1.0 - OVERHEAD
        for count, token in enumerate(draft.tokens, 1):
            expected += token.chance
            if (speedup := expected / (draft.cost + self._costs[batch_size * (count + 1)])) > best[1]:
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

    def record_step(self, count: int, seconds: float, drafted: bool) -> None:
        costs = self._costs
        self.step_seconds = self.step_seconds or seconds / costs[count]
        cost = min(seconds / self.step_seconds, 1.5 * costs[count])  # one stall is no evidence
        if self.needs_plain_step:  # its surprise is in how sizes compare, so the time of the larger ones stays as it is
            factor = (cost / costs[count]) ** 0.5
            self.step_seconds *= factor
            costs[count + 1 :] = [max(larger / factor, costs[count]) for larger in costs[count + 1 :]]
            self._drafted_steps = 0
            self._probe_after = min(2 * self._probe_after, PROBES[1]) if factor > 0.85 else PROBES[0]
            return
        self._drafted_steps = self._drafted_steps + 1 if drafted else 0
        self.step_seconds *= 1 + (cost / costs[count] - 1) / (4 if count == 1 else 16)
        if count > 1:
            costs[count] += (max(cost, 1.0) - costs[count]) / min(2 + self._times_timed[count], 8)
            self._times_timed[count] += 1
            self._share_cost(count)

    def _share_cost(self, count: int) -> None:
        """Sizes that look dear are not tried, so they drift to the line through this one: quickly, if seldom timed.

        The true costs are flat while memory bounds a step, and rise once arithmetic does. So the line is a floor for
        larger sizes and a ceiling for smaller ones, and a cheap small step says little about a much larger one.
        """
        costs = self._costs
        slope = (costs[count] - 1) / (count - 1)
        for other in range(2, MAX_TOKENS + 1):
            gap, timed = 1 + slope * (other - 1) - costs[other], self._times_timed[other]
            if gap * (other - count) > 0:
                costs[other] += gap / min(2 + timed, 32)
            else:
                costs[other] += gap / (min(4 + 16 * timed, 256) if other <= 2 * count else 512)
