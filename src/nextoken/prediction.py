"""One step, laid open."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nextoken.arrays import Floats
from nextoken.request import whole_number
from nextoken.sampling import Choice, Sampling, softmax
from nextoken.text import Tokenizer


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    logit: float
    prob: float  # the model's own
    final: float  # after the penalty and the filters


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    ids: list[int]  # the prompt
    logits: Floats  # the model's own scores for the next token
    choice: Choice  # each stage between them and the chosen token
    sampling: Sampling
    tokenizer: Tokenizer = field(repr=False)

    @cached_property
    def probs(self) -> Floats:
        return softmax(self.logits)

    @property
    def final(self) -> Floats:
        """What the token is drawn from. For an argmax it is all on one token."""
        return self.choice.final

    @property
    def token(self) -> int:
        return self.choice.token

    @property
    def text(self) -> str:
        return self.tokenizer.token_text(self.token)

    @property
    def seed(self) -> int | None:
        return self.sampling.seed

    def candidate(self, token: int) -> Candidate:
        numbers = (array.item(token) for array in (self.logits, self.probs, self.final))
        return Candidate(token, self.tokenizer.token_text(token), *numbers)

    def top(self, count: int = 10) -> list[Candidate]:
        """The tokens that the model rates highest, best first."""
        order = np.argsort(-self.logits[: self.tokenizer.size], kind="stable")
        return [self.candidate(token) for token in order[: whole_number("count", count, 0)].tolist()]

    def __repr__(self) -> str:
        leaders = ", ".join(f"{candidate.text!r} {candidate.prob:.3f}" for candidate in self.top(5))
        return f"<Prediction {self.text!r} (id {self.token}) from {leaders}, …>"
