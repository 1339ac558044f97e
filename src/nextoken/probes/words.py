"""From a word that a user names, by text or by id, to its tokens."""

from dataclasses import dataclass

from nextoken.engine.checks import token_ids
from nextoken.errors import PromptError
from nextoken.text import Tokenizer


@dataclass(frozen=True)
class Word:
    text: str
    ids: list[int]
    tokens: list[str]

    @property
    def note(self) -> str | None:
        """That it is several tokens, if it is."""
        if len(self.ids) == 1:
            return None
        return f"{self.text!r:.80} is {len(self.ids)} tokens: {', '.join(map(repr, self.tokens[:12]))}"


def word_of(tokenizer: Tokenizer, given: int | str) -> Word:
    if not isinstance(given, str):
        ids = token_ids([given], tokenizer.size)
        return Word(tokenizer.token_text(ids[0]), ids, [tokenizer.token_text(ids[0])])
    ids = _bare(tokenizer, given)
    if len(ids) > 1 and given.startswith(" "):  # some tokenizers put a space of their own before a text
        unspaced = _bare(tokenizer, given[1:])
        if "".join(map(tokenizer.token_text, unspaced)) == given:
            ids = unspaced
    if not ids:
        raise PromptError(f"{given!r} has no tokens; give a word.")
    return Word(given, ids, list(map(tokenizer.token_text, ids)))


def token_of(tokenizer: Tokenizer, given: int | str) -> int:
    word = word_of(tokenizer, given)
    if word.note:
        raise PromptError(f"{word.note}. Give one token; in mid-sentence most start with a space.")
    return word.ids[0]


def _bare(tokenizer: Tokenizer, text: str) -> list[int]:
    """Without the tokens that the tokenizer adds to every text."""
    ids = tokenizer.encode(text)
    for added in tokenizer.encode(""):
        ids.remove(added)
    return ids
