"""The streaming tool-call parser. A grammar has already made sure of each call's form."""

import json
import re
from collections.abc import Callable, Iterator, Mapping

from nextoken.chat.calls import CallPart, ToolCall
from nextoken.chat.tools.formats import CallFormat
from nextoken.chat.tools.rules import Schema, markup_pattern
from nextoken.text.thought import safe_length


class CallParser:
    """Splits a reply into its text and its calls. `stem` starts the id of each call."""

    def __init__(self, format: CallFormat, parameters: Mapping[str, Schema], stem: str) -> None:
        self.calls: list[ToolCall] = []  # those that are complete
        self.begun = 0
        self._format, self._parameters, self._stem = format, parameters, stem
        self._read: Callable[[], Iterator[str | CallPart]] = self._opening if format.alone else self._text
        self._held = ""
        before, after = map(markup_pattern, format.head.split("$name"))
        first = f"(?:{re.escape(format.opener)})?{markup_pattern(format.before)}"
        name = f"({'|'.join(map(re.escape, parameters))})" + (after or r"(?=[^\w.:/-])")
        self._heads = [
            re.compile(lead + before + name) for lead in (first, markup_pattern(format.tail + format.between))
        ]

    def push(self, text: str) -> list[str | CallPart]:
        self._held += text
        parts: list[str | CallPart] = []
        while True:
            state = self._read
            parts += filter(None, state())
            if self._read == state:
                return parts

    def finish(self) -> str:
        """Text that was held back in case it began a call."""
        rest, self._held = self._held, ""
        return rest if self._read in (self._text, self._opening) else ""

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _text(self) -> Iterator[str]:
        """Up to the opener."""
        yield self._take(safe_length(self._held, self._format.opener))
        if self._format.opener in self._held:
            self._held, self._read = self._held.lstrip(), self._head

    def _opening(self) -> Iterator[str]:
        """Where a call stands alone, the first characters tell whether the reply is one."""
        heads = [self._format.head.replace("$name", name) for name in self._parameters]
        starts = [opener + head for head in heads for opener in ("", self._format.opener)]
        if self._held.startswith(tuple(starts)):
            self._read = self._head
        elif not any(start.startswith(self._held) for start in starts):
            self._read = self._only_text
        yield ""

    def _only_text(self) -> Iterator[str]:
        yield self._take(len(self._held))

    def _head(self) -> Iterator[CallPart]:
        """Past the markup and the name, to where the arguments start."""
        if head := self._heads[self.begun > 0].match(self._held):
            self._take(head.end())
            self._id, self._name, self._json = f"call_{self._stem}_{self.begun}", head[1], list[str]()
            self._reader, self._read = self._format.syntax.reader(self._parameters[head[1]]), self._arguments
            self.begun += 1
            yield CallPart(self.begun - 1, self._id, self._name, "")

    def _arguments(self) -> Iterator[CallPart]:
        known, used, ended = len(self._json), 1, False
        while used and not ended:
            used, text, ended = self._reader(self._held)
            self._take(used)
            self._json.append(text)
        if news := "".join(self._json[known:]):
            yield CallPart(self.begun - 1, self._id, None, news)
        if ended:
            self.calls.append(ToolCall(self._id, self._name, json.loads("".join(self._json))))
            self._read = self._head
