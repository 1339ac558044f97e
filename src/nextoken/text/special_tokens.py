"""Keeps a special token's text literal when a message holds it, so that a message cannot end a turn or forge a role.

Before the template runs, the first character of each such text is swapped for a mark that occurs nowhere else. So the
special tokens in the output are the template's own. Those become secret stand-ins, the marks are swapped back, and the
whole goes through a twin of the tokenizer that knows the stand-ins and reads special tokens as ordinary text.

A template that deletes from a message could also join a special token out of its pieces. So where a message has a
character that could open one, the template runs again with all of those marked, to show which tokens are its own.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from nextoken.errors import PromptError

_PRIVATE_USE = range(0xE000, 0xF900)


class LiteralText:
    def __init__(self, inner: tokenizers.Tokenizer, special: Mapping[int, tokenizers.AddedToken]) -> None:
        self._inner = inner
        self._special = special
        self._ids = {token.content: id for id, token in special.items()}
        self._lengths = sorted({len(text) for text in self._ids}, reverse=True)
        self._secret = os.urandom(16).hex()

    def render(self, values: Any, template: str, render: Callable[[Any], str]) -> tuple[str, dict[str, str]]:
        """What `render` makes of a template's inputs, and the marks that are in it."""
        marked, marks = self._mark(values, template, self._suspects)
        text = render(marked)
        # Only a fallback, since it also hides the tags that templates look for, such as </think>.
        all_marked, all_marks = self._mark(values, template, self._possible_openings)
        if all_marked != marked:
            own = render(all_marked)
            if self._count(text) - self._count(own):
                return own, all_marks
        return text, marks

    def encode(self, text: str, marks: Mapping[str, str]) -> list[int]:
        """The ids of what a template made of marked inputs."""
        pieces, done = [], 0
        for start in self._openings(text):
            if start >= done and (token := self._token_at(text, start)):
                pieces += [text[done:start], self._stand_in(self._ids[token])]
                done = start + len(token)
        text = "".join(pieces) + text[done:]
        for character, mark in marks.items():
            text = text.replace(f"\\u{ord(mark):04x}", mark).replace(mark, character)  # printing a dict escapes it
        twin, real_ids = self._twin
        return [real_ids.get(id, id) for id in twin.encode_batch_fast([text], add_special_tokens=False)[0].ids]

    def _mark(self, values: Any, template: str, find: Callable[[str], list[int]]) -> tuple[Any, dict[str, str]]:
        """A marked copy of a template's inputs, and the mark for each character that needed one."""
        marks: dict[str, str] = {}
        unused = _unused_characters(template, values)

        def swap(text: str) -> str:
            pieces, done = [], 0
            for start in find(text):
                if text[start] not in marks:
                    marks[text[start]] = next(unused)
                pieces += [text[done:start], marks[text[start]]]
                done = start + 1
            return "".join(pieces) + text[done:]

        return _map_text(values, swap), marks

    def _suspects(self, text: str) -> list[int]:
        """Where a special token starts, or would start if the next text that the template writes finished it."""
        end = len(text.rstrip())
        return [
            start
            for start in self._openings(text)
            if self._token_at(text, start)
            or (0 < end - start < self._lengths[0] and any(token.startswith(text[start:end]) for token in self._ids))
        ]

    def _possible_openings(self, text: str) -> list[int]:
        """Those that names are made of are passed over: marking them would spoil roles and keys."""
        signs = (start for start in self._openings(text) if not text[start].isidentifier())
        return sorted({*self._suspects(text), *signs})

    def _count(self, text: str) -> Counter[str]:
        return Counter(filter(None, (self._token_at(text, start) for start in self._openings(text))))

    def _openings(self, text: str) -> list[int]:
        return [match.start() for match in self._first_characters.finditer(text)] if self._ids else []

    def _token_at(self, text: str, start: int) -> str | None:
        return next((token for n in self._lengths if (token := text[start : start + n]) in self._ids), None)

    def _stand_in(self, id: int) -> str:
        return f"<{self._secret} {id}>"

    @cached_property
    def _first_characters(self) -> re.Pattern[str]:
        return re.compile("|".join({re.escape(token[0]) for token in self._ids}))

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        twin = tokenizers.Tokenizer.from_str(self._inner.to_str())
        twin.encode_special_tokens = True
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    self._stand_in(id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for id, token in self._special.items()
            ]
        )
        return twin, {twin.token_to_id(self._stand_in(id)): id for id in self._special}


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        # A key that is a plain name stays, since templates and repairs look values up by it.
        return {key if key.isidentifier() else change(key): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _unused_characters(template: str, values: Any) -> Iterator[str]:
    text = template + json.dumps(values, ensure_ascii=False)
    used = set(map(ord, set(text))) | {int(code, 16) for code in re.findall(r"\\u([ef][0-9a-f]{3})", text)}
    yield from (chr(code) for code in _PRIVATE_USE if code not in used)
    raise PromptError("The messages hold a special token's text and every private-use character. Remove one of them.")
