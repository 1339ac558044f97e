"""What speculation learns as it runs: how often guesses are right, and what checking them costs."""

from collections.abc import Hashable

MAX_TOKENS = 12  # in a speculative step, over all its sequences


class Odds:
    """How often guesses with each kind of evidence have been right lately."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, float] = {}

    def of(self, evidence: Hashable, prior: float) -> float:
        return self._rates.setdefault(evidence, prior)

    def learn(self, evidence: Hashable, right: bool) -> None:
        self._rates[evidence] += (right - self._rates[evidence]) / 24


class Costs:
    """The time of a step of each size, in one-token steps. It starts from a cautious guess."""

    def __init__(self) -> None:
        self.single = 0.0  # seconds
        self.ratios = [1 + 0.06 * (count - 1) for count in range(MAX_TOKENS + 1)]

    def learn(self, count: int, seconds: float) -> None:
        ratios = self.ratios
        self.single = self.single or seconds / ratios[count]
        ratio = min(seconds / self.single, 1.5 * ratios[count])  # one stall is no evidence
        self.single *= 1 + (ratio / ratios[count] - 1) / 4
        if count > 1:
            ratios[count] += (max(ratio, 1.0) - ratios[count]) / 8
            # Sizes that once looked dear are never tried, so their estimates drift to what this one suggests.
            slope = (ratios[count] - 1) / (count - 1)
            for other in range(2, MAX_TOKENS + 1):
                ratios[other] += (1 + slope * (other - 1) - ratios[other]) / 128
