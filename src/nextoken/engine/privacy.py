"""How much of a cached prefix a guarded request may reuse. No tensors.

Reuse shows in counts and in time. If it could stop at any token, a client could extend a guess at another's text token
by token. Whole pages are not enough, since padding before a secret moves the end of a page through it. So reuse stops
only where the text itself has a boundary, and a guess has to be right all the way to the next one.

The boundary must be in both texts. Otherwise a client could cache its guesses first, and watch which one is reused.
"""

from itertools import pairwise

from nextoken.backends.base import PAGE
from nextoken.engine.pages import Match
from nextoken.text import Tokenizer

HEADER = 8  # tokens, at most, that a chat template puts between one message's end and the next one's text


def guarded_length(tokens: list[int], match: Match, tokenizer: Tokenizer) -> int:
    """How many of the tokens may be reused, given all that the cache has of them."""
    messages, sentences = _boundaries(tokens, tokenizer)
    lengths = [end for end in messages if end <= match.length]
    lengths += [end // PAGE * PAGE for end in sentences if end <= match.length]  # they can be short: whole pages only
    best = max(lengths, default=0)
    # An earlier prompt or reply, held whole. The token that makes the boundary may be its last, or come just after.
    ends = {len(tokens), *(end - back for end in (*messages, *sentences) if end > best for back in (0, 1))}
    for end in ends:
        for length in (end, end - 1):  # the last token of a reply is often not computed
            page, start = (length - 1) // PAGE, (length - 1) // PAGE * PAGE
            if best < length <= match.length and match.path[page].saw_end(length - start, tuple(tokens[start:end])):
                best = length
    return best


def _boundaries(tokens: list[int], tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The lengths that end a message or the next one's header, and those that end a line or a sentence."""
    spelled = [(token, tokenizer.token_bytes(token)) for token in set(tokens)]
    lines = {token for token, text in spelled if b"\n" in text or "。".encode() in text}
    stops = {token for token, text in spelled if text.endswith((b".", b"?", b"!"))}
    spaced = {token for token, text in spelled if text.startswith(b" ")}
    pairs = enumerate(pairwise(tokens), 2)
    sentences = [end for end, (before, last) in pairs if last in lines or (before in stops and last in spaced)]
    end_ids = tokenizer.end_ids
    closed = [end for end, last in enumerate(tokens, 1) if last in end_ids]
    headers = [at for end in closed for at, last in enumerate(tokens[end : end + HEADER], end + 1) if last in lines]
    return closed + headers, sentences
