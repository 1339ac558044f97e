"""The n-gram drafter: it proposes what followed the last few tokens in the sequence (prompt lookup) or in a table.

A draft head, if there is one, takes the table's place after the tokens that are likely enough to repay its time.
"""

from collections.abc import Hashable
from heapq import nlargest
from weakref import WeakKeyDictionary

from nextoken.arrays import Floats
from nextoken.engine.sequence import Sequence
from nextoken.engine.speculative.drafter import Drafter, Room
from nextoken.engine.speculative.estimates import Draft, DraftToken, Estimates
from nextoken.engine.speculative.head import DraftHead
from nextoken.engine.speculative.table import GRADES, NgramTable

LENGTHS = (6, 4, 3, 2, 1)  # of the contexts that prompt lookup indexes, longest first
HEAD_GAIN = 0.04  # of a step: what a pass of the head gains over the table, after a token that stands
_PROBABILITIES = [0.9 * 2 ** (-grade / 2) for grade in range(GRADES)]

Tail = tuple[int, ...]
Match = tuple[int, int, bool, int]  # (tokens of context, times seen up to 3, whether nothing else followed, rank)


class NgramDrafter(Drafter):
    """Each sequence has its own index, so no request learns another's tokens."""

    def __init__(self, estimates: Estimates, table: NgramTable | None, head: DraftHead | None = None) -> None:
        self._estimates, self._table, self._head = estimates, table, head
        self.weight_bytes = head.weight_bytes if head else 0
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
        return self.continuing(sequence, [], room, sequence.state)

    def continuing(self, sequence: Sequence, assumed: list[int], room: Room, state: Floats | None = None) -> Draft:
        """After `propose`: a draft to follow the sequence and then the `assumed` tokens. It grows best first."""
        index, greedy, head = self._indices[sequence], sequence.request.sampling.greedy, self._head
        least, step_seconds = self._estimates.least_chance(room.batch_size), self._estimates.costs.step_seconds
        tails = {-1: (*sequence.tokens[-LENGTHS[0] :], *assumed)[-LENGTHS[0] :]}
        states: dict[int, Floats] = {}  # the head's, after each token that it has read
        tokens: list[DraftToken] = []
        frontier: list[DraftToken] = []
        chance = 1.0
        while len(tokens) < room.tokens:
            tail = tails[parent := len(tokens) - 1]
            if not room.branches:
                frontier.clear()
            looked_up = index.followers(tail)
            learned = False
            if (
                head
                and state is not None
                and (parent < 0 or chance * HEAD_GAIN * step_seconds > head.seconds * room.batch_size)
            ):
                (states[parent], grades), learned = head.advance(state, parent < 0, tail[-1], looked_up), True
            else:
                grades = dict(self._table.followers(tail)) if self._table else {}
            for token, acceptance, evidence in self._children(looked_up, grades, learned, greedy):
                frontier.append(DraftToken(chance * acceptance, token, parent, evidence))
            if not frontier or (best := max(frontier)).chance < least:
                break
            frontier.remove(best)
            tails[len(tokens)], chance = (*tails[best.parent][1 - LENGTHS[0] :], best.token), best.chance
            state = states.get(best.parent)
            tokens.append(best)
        return Draft(tokens, passed_over=frontier)

    def _children(
        self, looked_up: dict[int, Match], grades: dict[int, int], learned: bool, greedy: bool
    ) -> list[tuple[int, float, Hashable]]:
        """(token, acceptance rate, evidence). Each source's evidence includes what the other says."""
        acceptance, left = self._estimates.acceptance, 1.0
        children: list[tuple[int, float, Hashable]] = []
        evidence: Hashable
        for token, match in looked_up.items():
            (length, count, only, rank), grade = match, grades.pop(token, GRADES - 1)
            prior = (0.75 if count > 1 else 0.2 + 0.08 * length) if only else (0.1 * count - 0.03) * (1 - 0.4 * rank)
            evidence = match, grade // 4, learned, greedy
            rate = acceptance(evidence, prior + (1 - prior) * _PROBABILITIES[grade])
            children.append((token, rate, evidence))
            left *= 1 - rate
        doubt = int(left * 3.99)
        for token, grade in grades.items():
            evidence = grade, doubt, learned, greedy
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

    def followers(self, tail: Tail) -> dict[int, Match]:
        """The two commonest tokens after the longest end of `tail` that the sequence holds. Ties go to the latest."""
        longest, found = 0, None
        for length in reversed(LENGTHS):
            if (followers := self._followers.get(hash(tail[-length:]))) is None:
                break
            longest, found = length, followers
        if not isinstance(found, dict):
            return {} if found is None else {found: (longest, 1, True, 0)}
        ranked = enumerate(nlargest(2, reversed(found), found.__getitem__))
        return {token: (longest, min(found[token], 3), len(found) == 1, rank) for rank, token in ranked}
