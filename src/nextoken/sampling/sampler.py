"""The sampler: it turns one sequence's logits into tokens, and keeps what its penalties and draws need."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from nextoken.arrays import Floats, Ints
from nextoken.errors import NextokenError, OptionError
from nextoken.sampling import stages
from nextoken.sampling.settings import Sampling


class Constraint(Protocol):
    """A rule on which tokens may come next, such as a grammar."""

    @property
    def finished(self) -> bool:
        """Whether the text is complete, so that nothing more may follow."""

    @property
    def resting(self) -> bool:
        """Whether its sequence should sit out a step that others are waiting on, having been slow."""

    def mask(self, logits: Floats) -> None:
        """Set the logits of the tokens that may not come next to −inf, in place."""

    def accept(self, token: int) -> None:
        """Move past the token that was chosen."""


@dataclass(frozen=True)
class Cut:
    """What one filter did."""

    name: str  # "top_k", "top_p" or "min_p"
    value: float  # its setting
    kept: Ints  # the ids that it let through, rising
    mass: float  # how much of `Choice.tempered` it removed, beyond what earlier filters had


@dataclass(frozen=True)
class Choice:
    """One step laid open. `scores`, `tempered` and `final` are as long as the logits."""

    scores: Floats  # the logits after bias, penalties and constraint; −inf for spare ids
    tempered: Floats  # softmax(scores / temperature); all on one token for an argmax
    cuts: tuple[Cut, ...]  # the filters that are switched on, in the order in which they ran
    final: Floats  # what is drawn from
    order: Ints  # the candidates as they lie on [0, 1), each as wide as its `final`
    draw: float | None  # the uniform number; None for an argmax
    token: int


class Sampler:
    """Chooses each next token of one sequence. Ids from `size` up are spare rows of the head, and never chosen."""

    def __init__(
        self,
        settings: Sampling,
        prompt_ids: Iterable[int],
        size: int,
        choice: int = 0,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings, self.size, self.choice, self.constraint = settings, size, choice, constraint
        prompt = list(prompt_ids)
        self.position = len(prompt)  # of the token that is chosen next

        if (highest := max(settings.logit_bias, default=0)) >= size:
            raise OptionError(f"logit_bias names token {highest}, but the vocabulary has {size} tokens.", "logit_bias")
        self._biased = np.array(list(settings.logit_bias), np.int64)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)

        self._counting = bool(settings.presence_penalty or settings.frequency_penalty)
        self._penalising = self._counting or settings.repetition_penalty != 1
        present = [token for token in set(prompt) if token < size] if self._penalising else []
        self._slots = {token: slot for slot, token in enumerate(present)}
        self._present = np.array(present, np.int64)  # each distinct token so far
        self._charges = np.zeros(len(present), np.float32)  # and its presence and frequency penalties
        self._generated: set[int] = set()

    def choose(self, logits: Floats) -> int:
        """The next token. It changes neither the sampler nor the logits: call `accept` to move on."""
        return self._step(logits, [])[1]

    def accept(self, token: int) -> None:
        """Append a token to the sequence."""
        self.position += 1
        if self.constraint is not None:
            self.constraint.accept(token)
        if self._penalising and token not in self._slots:
            self._slots[token] = len(self._slots)
            self._present = np.concatenate((self._present, (token,)))
            self._charges = np.concatenate((self._charges, np.zeros(1, np.float32)))
        if self._counting:
            presence = 0 if token in self._generated else self.settings.presence_penalty
            self._charges[self._slots[token]] += presence + self.settings.frequency_penalty
            self._generated.add(token)

    def fork(self) -> Self:
        """An independent copy that makes the same draws, without the constraint."""
        twin = copy.copy(self)
        twin.constraint = None
        twin._slots, twin._charges, twin._generated = self._slots.copy(), self._charges.copy(), self._generated.copy()
        return twin

    def explain(self, logits: Floats) -> Choice:
        """What `choose` does with these logits, stage by stage."""
        filters: list[tuple[str, Ints]] = []
        adjusted, token, draw = self._step(logits, filters)
        scores = np.full(len(logits), -np.inf, np.float32)
        scores[: len(adjusted)] = adjusted
        weights = np.zeros(len(logits))
        if draw is None:
            weights[token] = 1
        else:
            with np.errstate(over="ignore"):
                weights[:] = stages.weigh(scores, scores.max(), self.settings.temperature)
        tempered = weights / weights.sum()

        cuts, left = [], tempered
        for name, kept in filters:
            before, left = left, np.zeros_like(left)
            left[kept] = before[kept]
            cuts.append(Cut(name, getattr(self.settings, name), kept, float((before - left).sum())))
        final = (left / left.sum()).astype(np.float32)
        return Choice(scores, tempered.astype(np.float32), tuple(cuts), final, final.nonzero()[0], draw, token)

    @np.errstate(over="ignore", under="ignore")
    def _step(self, logits: Floats, filters: list[tuple[str, Ints]]) -> tuple[Floats, int, float | None]:
        """The adjusted scores, the token and the draw. Each filter notes in `filters` the ids that it keeps."""
        settings = self.settings
        scores = self.adjust(logits[: self.size])
        token = int(scores.argmax())  # the first NaN, if there is one
        best = scores.item(token)
        if math.isnan(best):
            raise NextokenError("The logits hold NaN, so no token can be chosen. Check the weights and any patches.")
        if best == -math.inf:
            raise NextokenError("Every token is ruled out. Loosen logit_bias, the patches or the constraint.")
        if settings.greedy or best == math.inf:
            return scores, token, None

        ids = None  # stands for all of them
        if settings.top_k:
            ids = stages.top_k(scores, min(settings.top_k, len(scores)))
            filters.append(("top_k", ids))
        weights = stages.weigh(scores if ids is None else scores[ids], best, settings.temperature)
        for name, keep, p, off in (
            ("top_p", stages.top_p, settings.top_p, 1),
            ("min_p", stages.min_p, settings.min_p, 0),
        ):
            if p != off:
                kept = keep(weights, p)
                ids, weights = kept if ids is None else ids[kept], weights[kept]
                filters.append((name, ids))

        draw = stages.uniform(settings.seed or 0, self.choice, self.position)
        index = stages.pick(weights, draw)
        return scores, index if ids is None else int(ids[index]), draw

    def adjust(self, logits: Floats) -> Floats:
        """Bias, then the penalties, then the constraint."""
        if not (self._penalising or len(self._biased) or self.constraint is not None):
            return logits
        scores = logits.copy()
        if len(self._biased):
            scores[self._biased] += self._biases
        if self._penalising:
            present = stages.penalise(scores[self._present], self.settings.repetition_penalty)
            scores[self._present] = present - self._charges if self._counting else present
        if self.constraint is not None:
            self.constraint.mask(scores)
        return scores
