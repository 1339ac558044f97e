"""A text, or a query and a document, as the ids that a model reads: with its special tokens, and within its length."""

from nextoken.errors import Code, PromptError
from nextoken.text import Tokenizer
from nextoken.text.files import MOST_TOKENS


class Framing:
    """The special tokens that a tokenizer puts around one text or a pair, as in [CLS] query [SEP] document [SEP]."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        blanks = [tokenizer.inner.encode("", add_special_tokens=False) for _ in range(texts)]
        for index, blank in enumerate(blanks):
            blank.pad(1, pad_id=MOST_TOKENS + index)  # an id that no token has stands for the text
        framed = tokenizer.inner.post_process(blanks[0], blanks[1] if texts == 2 else None)
        self._tokens: list[tuple[int, int]] = list(zip(framed.ids, framed.type_ids, strict=True))
        self.added = len(framed.ids) - texts
        self.leading: int = framed.ids.index(MOST_TOKENS)

    def around(self, *texts: list[int]) -> tuple[list[int], int]:
        """The ids, and the position from which their token type is 1, or 0 if it never is."""
        ids, pair_start = list[int](), 0
        for id, kind in self._tokens:
            pair_start = pair_start or (len(ids) if kind else 0)
            ids += [id] if id < MOST_TOKENS else texts[id - MOST_TOKENS]
        return ids, pair_start

    def within(self, ids: list[int]) -> list[int]:
        """One text's own tokens."""
        return ids[self.leading : len(ids) - self.added + self.leading]


def too_long(what: str, tokens: int, limit: int) -> PromptError:
    message = f"{what} {tokens:,} tokens, and this model reads at most {limit:,}. Split the text up, or set truncate."
    return PromptError(message, code=Code.CONTEXT_LENGTH_EXCEEDED)


def truncated(texts: list[list[int]], room: int, left: bool) -> list[list[int]]:
    """At most `room` tokens in all. Of a pair, the longer gives way first, and keeps the odd token if both do."""
    lengths = [room] * len(texts)
    if len(texts) == 2:
        shorter = int(len(texts[1]) < len(texts[0]))
        lengths[shorter] = min(len(texts[shorter]), room // 2)
        lengths[1 - shorter] = room - lengths[shorter]
    return [ids[max(len(ids) - kept, 0) :] if left else ids[:kept] for ids, kept in zip(texts, lengths, strict=True)]
