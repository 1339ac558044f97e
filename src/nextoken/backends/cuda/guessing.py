"""The card's guess at the token that the sampler will choose, so that it can start the next step without waiting.

It decides nothing. The sampler on the host still chooses from the logits, and a step that began from another token
is thrown away: a guess that is wrong costs time and cannot change a reply.
"""

from collections.abc import Sequence

import numpy as np
import torch

from nextoken.backends.base import Ahead
from nextoken.backends.cuda.card import Card


class Guesser:
    """For the same sequences, step after step. Each guess is taken to be right."""

    def __init__(self, card: Card, aheads: Sequence[Ahead], histories: Sequence[Sequence[int]]) -> None:
        self._card, self._size = card, aheads[0].size
        settings = np.array([(it.penalty, it.temperature, it.top_k, it.top_p, it.min_p) for it in aheads])
        columns = card.send(settings.T[:, :, None].clip(max=1e37).astype(np.float32, order="C"))
        self._penalty, self._temperature, top_k, self._top_p, self._min_p = columns.unbind()
        self._candidates = min(max(it.top_k for it in aheads), self._size)
        self._beyond = torch.arange(self._candidates, device=card.device) >= top_k
        self._present: torch.Tensor | None = None
        if any(it.penalty != 1 for it in aheads):
            present = np.zeros((len(aheads), self._size), bool)
            for row, tokens in zip(present, map(np.array, histories), strict=True):
                row[tokens[tokens < self._size]] = True
            self._present = card.send(present)

    def guess(self, logits: torch.Tensor, draws: Sequence[float]) -> torch.Tensor:
        """An id within the vocabulary for each row, whatever the logits hold."""
        scores = logits[:, : self._size]
        if self._present is not None:
            penalised = torch.where(scores > 0, scores / self._penalty, scores * self._penalty)
            scores = torch.where(self._present, penalised, scores)
        ids = scores.argmax(1, keepdim=True) if self._candidates == 1 else self._draw(scores, draws)
        if self._present is not None:
            self._present.scatter_(1, ids, True)
        return ids[:, 0]

    def _draw(self, scores: torch.Tensor, draws: Sequence[float]) -> torch.Tensor:
        best, ids = scores.topk(self._candidates)
        weights = ((best - best[:, :1]) / self._temperature).exp().masked_fill(self._beyond, 0)
        running = weights.cumsum(1)
        weights = weights.masked_fill((running - weights >= self._top_p * running[:, -1:]) | (weights < self._min_p), 0)
        ids, order = ids.sort(1)  # the sampler lays candidates out by id
        ends = weights.gather(1, order).cumsum(1)
        passed = ends <= self._card.send(np.array(draws, np.float32)[:, None]) * ends[:, -1:]
        return ids.gather(1, passed.sum(1, keepdim=True).clamp(max=self._candidates - 1))
