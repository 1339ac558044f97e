"""The n-gram drafter: it proposes what followed the last few tokens in the sequence (prompt lookup) or in a table."""

from collections.abc import Hashable
from heapq import nlargest
from weakref import WeakKeyDictionary

from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.drafter import Drafter, Room
from nextoken.engine.speculative.estimates import Draft, DraftToken, Estimates
from nextoken.engine.speculative.table import GRADES, NgramTable

LENGTHS = (6, 4, 3, 2, 1)  # of the contexts that prompt lookup indexes, longest first
_PROBABILITIES = [0.9 * 2 ** (-grade / 2) for grade in range(GRADES)]

Tail = tuple[int, ...]


class NgramDrafter(Drafter):
    """Each sequence has its own index, so no request learns another's tokens."""

    def __init__(self, estimates: Estimates, table: NgramTable | None) -> None:
        self._estimates, self._table = estimates, table
        self._indices = WeakKeyDictionary[Sequence, _Index]()

    def warm(self) -> None:
        if self._table:
            self._table.load(wait=True)

    def propose(self, sequence: Sequence, room: Room, rival: float) -> Draft:
        if (index := self._indices.get(sequence)) is None:
            for finished in [other for other in self._indices if other.done]:  # an index is many times its reply's size
                del self._indices[finished]
            index = self._indices[sequence] = _Index()
        index.update(sequence.tokens)
        return self.continuing(sequence, [], room)

    def continuing(self, sequence: Sequence, assumed: list[int], room: Room) -> Draft:
        """After `propose`: a draft to follow the sequence and then the `assumed` tokens. It grows best first."""
        index, greedy = self._indices[sequence], sequence.request.sampling.greedy
        least = self._estimates.least_chance(room.batch_size)
        tails = {-1: (*sequence.tokens[-LENGTHS[0] :], *assumed)[-LENGTHS[0] :]}
        tokens: list[DraftToken] = []
        frontier: list[DraftToken] = []
        chance = 1.0
        while len(tokens) < room.tokens:
            parent = len(tokens) - 1
            if not room.branches:
                frontier.clear()
            for token, acceptance, evidence in self._children(index, tails[parent], greedy):
                frontier.append(DraftToken(chance * acceptance, token, parent, evidence))
            if not frontier or (best := max(frontier)).chance < least:
                break
            frontier.remove(best)
            tails[len(tokens)], chance = (*tails[best.parent][1 - LENGTHS[0] :], best.token), best.chance
            tokens.append(best)
        return Draft(tokens, passed_over=frontier)

    def _children(self, index: "_Index", tail: Tail, greedy: bool) -> list[tuple[int, float, Hashable]]:
        """(token, acceptance rate, evidence). Each source's evidence includes what the other says."""
        grades = dict(self._table.followers(tail)) if self._table else {}
        length, followers = index.followers(tail)
        acceptance, left = self._estimates.acceptance, 1.0
        children: list[tuple[int, float, Hashable]] = []
        evidence: Hashable
        for rank, token in enumerate(nlargest(2, reversed(followers), followers.__getitem__)):  # ties go to the latest
            count, only, grade = min(followers[token], 3), len(followers) == 1, grades.pop(token, GRADES - 1)
            prior = (0.75 if count > 1 else 0.2 + 0.08 * length) if only else (0.1 * count - 0.03) * (1 - 0.4 * rank)
            evidence = length, count, only, rank, grade // 4, greedy
            rate = acceptance(evidence, prior + (1 - prior) * _PROBABILITIES[grade])
            children.append((token, rate, evidence))
            left *= 1 - rate
        doubt = int(left * 3.99)
        for token, grade in grades.items():
            evidence = grade, doubt, greedy
            children.append((token, acceptance(evidence, _PROBABILITIES[grade] * (doubt + 1) / 4), evidence))
        return children


class _Index:
    def __init__(self) -> None:
        # A context's hash → token → count, latest last. Most contexts occur once, and hold just the token.
        self._followers: dict[int, int | dict[int, int]] = {}
        self._indexed = 1

    def update(self, tokens: list[int]) -> None:
        """Take in the tokens that are new since the last call."""
        for position in range(self._indexed, len(tokens)):
            token, tail = tokens[position], tuple(tokens[max(position - LENGTHS[0], 0) : position])
            for length in LENGTHS:
                if length > position:
                    continue
                if (followers := self._followers.get(context := hash(tail[-length:]))) is None:
                    self._followers[context] = token
                    continue
                if not isinstance(followers, dict):
                    followers = self._followers[context] = {followers: 1}
                followers[token] = followers.pop(token, 0) + 1
        self._indexed = len(tokens)

    def followers(self, tail: Tail) -> tuple[int, dict[int, int]]:
        """The longest end of `tail` that the sequence holds: its length, and how often each token followed it."""
        found: tuple[int, dict[int, int]] = 0, {}
        for length in reversed(LENGTHS):
            if (followers := self._followers.get(hash(tail[-length:]))) is None:
                break
            found = length, followers if isinstance(followers, dict) else {followers: 1}
        return found
