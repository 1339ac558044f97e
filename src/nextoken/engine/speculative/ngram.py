"""The n-gram drafter (prompt lookup): it proposes what followed the same few tokens earlier in the sequence."""

from collections.abc import Iterator
from itertools import islice
from weakref import WeakKeyDictionary

from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.drafter import Drafter
from nextoken.engine.speculative.estimates import Draft, Estimates

LENGTHS = (6, 4, 3, 2, 1)  # of the contexts that are indexed, longest first

Evidence = tuple[int, int, bool]  # (context length, times the token followed it, whether nothing else ever did)


class NgramDrafter(Drafter):
    """Each sequence has its own index, so no request learns another's tokens."""

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self._indices = WeakKeyDictionary[Sequence, _Index]()

    def propose(self, sequence: Sequence, limit: int, batch_size: int, rival: float) -> Draft:
        if (index := self._indices.get(sequence)) is None:
            for finished in [other for other in self._indices if other.done]:  # an index is many times its reply's size
                del self._indices[finished]
            index = self._indices[sequence] = _Index()
        index.update(sequence.tokens)
        return self.continuing(sequence, [], limit)

    def continuing(self, sequence: Sequence, assumed: list[int], limit: int) -> Draft:
        """After `propose`: a draft to follow the sequence and then the `assumed` tokens."""
        tokens, chance, greedy = [], 1.0, sequence.request.sampling.greedy
        chain = self._indices[sequence].chain(sequence.tokens[-LENGTHS[0] :] + assumed)
        for token, (length, count, only) in islice(chain, limit):
            prior = (0.75 if count > 1 else 0.27 + 0.07 * length) if only else 0.1 * count - 0.03
            tokens.append(self._estimates.rated(token, (length, count, only, greedy), prior))
            chance *= tokens[-1].acceptance
            if chance < 0.03:
                break
        return Draft(tokens)


class _Index:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], dict[int, int]] = {}  # context → token → count, latest last
        self._indexed = 1

    def update(self, tokens: list[int]) -> None:
        """Take in the tokens that are new since the last call."""
        for position in range(self._indexed, len(tokens)):
            token, tail = tokens[position], tuple(tokens[max(position - LENGTHS[0], 0) : position])
            for length in LENGTHS:
                if length <= position:
                    followers = self._followers.setdefault(tail[-length:], {})
                    followers[token] = followers.pop(token, 0) + 1
        self._indexed = len(tokens)

    def chain(self, before: list[int]) -> Iterator[tuple[int, Evidence]]:
        """Tokens that each assume those before it, for as long as there is any evidence."""
        tail = tuple(before[-LENGTHS[0] :])
        while True:
            for length in LENGTHS:
                if followers := self._followers.get(tail[-length:]):
                    break
            else:
                return
            token = max(reversed(followers), key=followers.__getitem__)
            yield token, (length, min(followers[token], 3), len(followers) == 1)
            tail = (*tail[1 - LENGTHS[0] :], token)
