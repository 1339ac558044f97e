"""The tokenizer: text to token ids and back."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers

from nextoken.errors import OptionError, PromptError
from nextoken.text.files import library_errors, read_tokenizer
from nextoken.text.special_tokens import LiteralText

MAX_CHARACTERS = 8_000_000  # several times the longest context; encoding takes over 100 bytes a character

_USUAL_END_TOKENS = ("<|end|>", "<eos>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


def check_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise PromptError(f"{what} must be text, not {type(text).__name__}.")
    try:
        return text.encode().decode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"{what} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}. Read or save the text as UTF-8."
        ) from None


class Tokenizer:
    """A model's vocabulary, its start and end tokens, and its chat template.

    `special_tokens` holds the names that templates use, such as `bos_token`. `tool_template` replaces
    `chat_template` when there are tools.
    """

    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        *,
        start_id: int | None = None,
        end_ids: Iterable[int] = (),
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
        tool_template: str | None = None,
    ) -> None:
        inner.no_truncation()
        inner.no_padding()
        self.inner = inner
        self.chat_template = chat_template or None
        self.tool_template = tool_template
        self.special_tokens = dict(special_tokens or {})
        self._added = inner.get_added_tokens_decoder()
        self.size: int = max(_model_size(inner), max(self._added, default=-1) + 1)

        special = {id: token for id, token in self._added.items() if token.special}
        usual_ends = [id for id, token in special.items() if token.content in _USUAL_END_TOKENS]
        self.start_id = start_id if start_id is not None and 0 <= start_id < self.size else None
        self.end_ids = frozenset(id for id in (*end_ids, *usual_ends) if 0 <= id < self.size)
        self._literal = LiteralText(inner, special)
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def from_folder(cls, folder: Path, *, start_id: int | None = None, end_ids: Iterable[int] = ()) -> Self:
        """Read a checkpoint's tokenizer files. `start_id` and `end_ids` are what the model's own configs say."""
        inner, named, templates = read_tokenizer(Path(folder))
        end_ids = list(end_ids)
        for name, ids in (("bos_token", [start_id]), ("eos_token", end_ids)):
            if name not in named and ids and ids[0] is not None and 0 <= ids[0] < 2**32:
                named[name] = inner.id_to_token(ids[0])
        special_tokens = {name: text for name, text in named.items() if text}
        own = {name: id for name, text in special_tokens.items() if (id := inner.token_to_id(text)) is not None}
        return cls(
            inner,
            start_id=own.get("bos_token", start_id),
            end_ids=[*end_ids, own.get("eos_token", -1)],
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use"),
            special_tokens=special_tokens,
        )

    @classmethod
    def from_words(cls, words: Sequence[str], end: str) -> Self:
        """A vocabulary of whole words, split on white space. `end` is the word that ends a reply."""
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        inner.add_special_tokens([end])
        return cls(inner, end_ids=[words.index(end)], special_tokens={"eos_token": end})

    def with_template(self, text: str) -> Self:
        """The same tokenizer with another chat template."""
        other = copy.copy(self)
        other.chat_template, other.tool_template = text, None
        return other

    def template(self, with_tools: bool) -> str | None:
        return (self.tool_template if with_tools else None) or self.chat_template

    def encode(self, text: str, prepend_bos: bool = False) -> list[int]:
        """The ids of a raw text, with any tokens that the tokenizer adds. A special token's text is that token."""
        ids = self._encode(check_text(text, "The prompt"), add_special_tokens=True)
        if not prepend_bos or ids[:1] == [self.start_id]:
            return ids
        if self.start_id is None:
            raise OptionError("This model has no start token. Leave prepend_bos out.", "prepend_bos")
        return [self.start_id, *ids]

    def encode_rendered(self, template: str, values: Any, render: Callable[[Any], str]) -> list[int]:
        """The ids of `render(values)`. The template's special tokens are tokens, and those in `values` stay text."""
        text, marks = self._literal.render(values, template, render)
        return self._encode(check_text(text, "The chat template's output"), add_special_tokens=False, marks=marks)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, special tokens included."""
        if not isinstance(ids, Iterable) or isinstance(ids, str):
            raise PromptError(f"decode takes a list of token ids, not {ids!r:.80}.")
        ids = list(ids)
        for id in ids:
            if not hasattr(id, "__index__") or not 0 <= id < self.size:
                raise PromptError(f"{id} is not a token id: the vocabulary has {self.size} tokens, numbered from 0.")
        with library_errors(lambda error: PromptError(f"The tokenizer cannot decode these ids: {error}")):
            text: str = self.inner.decode(ids, skip_special_tokens=False)
        return text

    def token_bytes(self, id: int, first: bool = False) -> bytes:
        """The bytes that a token adds to a text, or with `first`, starts one with. A spare id has none."""
        data = self._bytes.get(id)
        if data is None or first:
            data = self._spell(id, first)
            if not first:
                self._bytes[id] = data
        return data

    def token_text(self, id: int) -> str:
        """One token for display. A part of a character reads like \\xe4\\xbd."""
        return self.token_bytes(id).decode(errors="backslashreplace") or f"<unused {id}>"

    def _encode(self, text: str, add_special_tokens: bool, marks: Mapping[str, str] | None = None) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise PromptError(
                f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it up."
            )
        with library_errors(lambda error: self._unencodable(text, error)):
            if marks:
                return self._literal.encode(text, marks)
            # The batch call skips the offsets, and lets other threads run.
            return list(self.inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _unencodable(self, text: str, error: BaseException) -> PromptError:
        unknown = [word for word in text.split() if self.inner.token_to_id(word) is None]
        if unknown and isinstance(self.inner.model, tokenizers.models.WordLevel):
            words = " ".join(self.inner.id_to_token(id) or "" for id in range(min(self.size, 100)))
            return PromptError(f"{unknown[0]!r:.80} is not in the vocabulary. Use these words: {words}")
        return PromptError(f"The tokenizer cannot encode this text: {error}")

    @cached_property
    def _decoder(self) -> str:
        """The decoder's settings, as JSON."""
        return "" if self.inner.decoder is None else bytes(self.inner.decoder.__getstate__()).decode()

    def _spell(self, id: int, first: bool) -> bytes:
        name: str | None = self.inner.id_to_token(id) if 0 <= id < self.size else None
        if name is None:
            return b""
        if '"ByteLevel"' in self._decoder:
            try:
                return name.encode() if id in self._added else name.translate(_BYTE_OF_CHARACTER).encode("latin-1")
            except UnicodeEncodeError:
                return name.encode()
        if '"ByteFallback"' in self._decoder and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Other decoders treat a text's first token differently, so see what a second copy adds.
        alone = self.decode([id])
        return (alone if first else self.decode([id, id])[len(alone) :]).encode()


def _model_size(inner: tokenizers.Tokenizer) -> int:
    """One more than the highest id. The library gives a count, which is less where ids are skipped."""
    count: int = inner.get_vocab_size(with_added_tokens=False)
    if count and (inner.model.id_to_token(count - 1) is None or inner.model.id_to_token(count) is not None):
        count = max(inner.get_vocab(with_added_tokens=False).values()) + 1
    return count
