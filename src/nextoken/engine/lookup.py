"""Guess the next tokens from what followed the same few tokens earlier in the sequence."""

from collections.abc import Iterator, Sequence

LENGTHS = (6, 4, 3, 2, 1)  # of the contexts that are remembered, longest first

Evidence = tuple[int, int, bool]  # (context length, times the guess followed it, whether nothing else ever did)


class Lookup:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], dict[int, int]] = {}  # context → token → count, latest last
        self._indexed = 1

    def index(self, tokens: list[int]) -> None:
        """Take in the tokens that are new since the last call."""
        for position in range(self._indexed, len(tokens)):
            token, tail = tokens[position], tuple(tokens[max(position - LENGTHS[0], 0) : position])
            for length in LENGTHS:
                if length <= position:
                    followers = self._followers.setdefault(tail[-length:], {})
                    followers[token] = followers.pop(token, 0) + 1
        self._indexed = len(tokens)

    def guesses(self, before: Sequence[int]) -> Iterator[tuple[int, Evidence]]:
        """A chain of guesses, each assuming those before it, for as long as there is any evidence."""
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
