"""`Prediction`: the next token's logits and probabilities, and each stage of sampling between them and the choice."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.engine.checks import whole_number
from nextoken.sampling import Choice, Sampler, Sampling, softmax
from nextoken.text import Tokenizer


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    logit: float
    prob: float  # the model's own
    final: float  # after the penalty and the filters


@dataclass(frozen=True)
class Decision:
    """Who chose a token: the draw if it was not the leader, else whatever made it the leader."""

    position: int
    token: int
    text: str
    by: Literal["model", "penalty", "constraint", "draw"]  # a logit bias counts as a penalty
    rank: int  # by the model's own logits; its favourite is 1
    prob: float  # the model's own
    final: float  # its chance in the draw
    entropy: float  # of the model's own distribution, in nats
    cut: float  # the probability that the filters removed
    favourite: int
    favourite_text: str


def leaders(scores: Floats, count: int) -> Ints:
    """The ids of the highest scores, best first; ties go to the lower id."""
    count = min(whole_number("count", count, 0), len(scores))
    floor = np.partition(scores, -count)[-count] if count else np.inf
    ids = np.flatnonzero(scores >= floor)
    return ids[np.argsort(-scores[ids], kind="stable")][:count]


def rank(scores: Floats, token: int) -> int:
    """A token's place among the `leaders`, from 1."""
    return 1 + int(np.count_nonzero(scores > scores[token]) + np.count_nonzero(scores[:token] == scores[token]))


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    ids: list[int]  # the prompt
    logits: Floats  # the model's own scores for the next token
    choice: Choice  # each stage between them and the chosen token
    sampling: Sampling
    tokenizer: Tokenizer = field(repr=False)

    @classmethod
    def of(cls, ids: list[int], logits: Floats, sampling: Sampling, tokenizer: Tokenizer, generated: int = 0) -> Self:
        """Choose from logits that are already known. The last `generated` ids are reply, not prompt."""
        prompt_tokens = len(ids) - generated
        sampler = Sampler(sampling, ids[:prompt_tokens], tokenizer.size)
        for token in ids[prompt_tokens:]:
            sampler.accept(token)
        return cls(ids, logits, sampler.explain(logits), sampling, tokenizer)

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

    @cached_property
    def decision(self) -> Decision:
        logits, token = self.logits[: self.tokenizer.size], self.token
        favourite, leader = int(logits.argmax()), int(self.choice.scores.argmax())
        barred = self.choice.scores[favourite] == -np.inf and favourite not in self.sampling.logit_bias
        possible = self.probs[self.probs > 0]
        return Decision(
            position=len(self.ids),
            token=token,
            text=self.text,
            by="draw" if token != leader else "model" if token == favourite else "constraint" if barred else "penalty",
            rank=rank(logits, token),
            prob=self.probs.item(token),
            final=self.final.item(token),
            entropy=abs(float((possible * np.log(possible)).sum(dtype=np.float64))),
            cut=float(sum(cut.mass for cut in self.choice.cuts)),
            favourite=favourite,
            favourite_text=self.tokenizer.token_text(favourite),
        )

    def candidate(self, token: int) -> Candidate:
        numbers = (array.item(token) for array in (self.logits, self.probs, self.final))
        return Candidate(token, self.tokenizer.token_text(token), *numbers)

    def top(self, count: int = 10) -> list[Candidate]:
        """The tokens that the model rates highest, best first."""
        return [self.candidate(token) for token in leaders(self.logits[: self.tokenizer.size], count).tolist()]

    def shortlist(self, count: int = 10) -> list[Candidate]:
        """The `top` tokens, and then the chosen one if it is not among them."""
        best = self.top(count)
        return best if any(one.id == self.token for one in best) else [*best, self.candidate(self.token)]

    def __repr__(self) -> str:
        best = ", ".join(f"{candidate.text!r} {candidate.prob:.3f}" for candidate in self.top(5))
        return f"<Prediction {self.text!r} (id {self.token}) from {best}, …>"

    def _repr_html_(self) -> str:
        from nextoken.probes import notebook  # not at start-up

        rows = (
            [
                "▶" * (c.id == self.token),
                notebook.token(c.text),
                c.id,
                f"{c.logit:.3f}",
                f"{c.prob:.4f}",
                notebook.bar(c.prob),
                f"{c.final:.4f}",
            ]
            for c in self.shortlist()
        )
        caption = f"Next token: {notebook.token(self.text)}, decided by the {self.decision.by}"
        return notebook.table(caption, ["", "token", "id", "logit", "probability", "", "final"], rows)
