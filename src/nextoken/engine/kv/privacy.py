"""How much of a cached prefix a guarded request may reuse. No tensors.

Reuse shows in counts and in time. If it could stop at any token, a client could extend a guess at another's text token
by token. Whole pages are not enough, since padding before a secret moves the end of a page through it. So reuse stops
only where the text itself has a boundary, and a guess has to be right all the way to the next one.

The boundary must be in both texts. Otherwise a client could cache its guesses first, and watch which one is reused.
"""

from bisect import bisect_left
from itertools import pairwise

from nextoken.backends.cache import PAGE
from nextoken.engine.kv.prefixes import Match
from nextoken.text import Tokenizer

HEADER = 8  # tokens, at most, that a chat template puts between one message's end and the next one's text


class Guard:
    """The boundaries in one sequence's tokens. It is given the list itself, which grows."""

    def __init__(self, tokens: list[int], tokenizer: Tokenizer, turn_end: tuple[int, ...]) -> None:
        self._tokens, self._tokenizer, self._turn_end = tokens, tokenizer, list(turn_end)
        self._read = 0

    def reusable(self, match: Match) -> int:
        """How many of the tokens may be reused, given all that the cache has of them."""
        self._catch_up()
        lengths = [end for end in self._messages if end <= match.length]
        lengths += [end // PAGE * PAGE for end in self._all if end <= match.length]  # sentences give whole pages only
        best = max(lengths, default=0)
        # An earlier prompt or reply, held whole. The token that makes the boundary may be its last, or come just after.
        for end in {self._read, *(end - back for end in self._all if end > best for back in (0, 1))}:
            for length in (end, end - 1):  # the last token of a reply is often not computed
                page, start = (length - 1) // PAGE, (length - 1) // PAGE * PAGE
                if best < length <= match.length:
                    whole = match.path[page].saw_end(length - start, tuple(self._tokens[start:end]))
                    best = length if whole else best
        return best

    def sequel(self, length: int, stop: int | None = None) -> int:
        """A hash of the tokens from `length` to the next boundary, in a text that goes no further than `stop`.

        Two texts can have a page in common and no boundary after it. A state or a window page that one has left there
        would show this, so it serves only a text with the same sequel.
        """
        self._catch_up()
        at = bisect_left(self._all, length)
        ends = [stop or self._read, *(end - 1 for end in self._all[at : at + 1])]
        return hash(tuple(self._tokens[length : min(ends)]))

    def _catch_up(self) -> None:
        if self._read != len(self._tokens):
            self._messages, sentences = _boundaries(self._tokens, self._tokenizer, self._turn_end)
            self._all, self._read = sorted({*self._messages, *sentences}), len(self._tokens)


def _boundaries(tokens: list[int], tokenizer: Tokenizer, turn_end: list[int]) -> tuple[list[int], list[int]]:
    """The lengths that end a message or the next one's header, and those that end a line or a sentence."""
    spelled = [(token, tokenizer.token_bytes(token)) for token in set(tokens)]
    lines = {token for token, text in spelled if b"\n" in text or "。".encode() in text}
    stops = {token for token, text in spelled if text.endswith((b".", b"?", b"!"))}
    spaced = {token for token, text in spelled if text.startswith(b" ")}
    pairs = enumerate(pairwise(tokens), 2)
    sentences = [end for end, (before, last) in pairs if last in lines or (before in stops and last in spaced)]
    end_ids = tokenizer.end_ids
    closed = [end for end, last in enumerate(tokens, 1) if last in end_ids]
    if turn_end:
        starts = (at for at, token in enumerate(tokens) if token == turn_end[0])
        closed += [at + 1 for at in starts if tokens[at : at + len(turn_end)] == turn_end]
    headers = [at for end in closed for at, last in enumerate(tokens[end : end + HEADER], end + 1) if last in lines]
    return closed + headers, sentences
