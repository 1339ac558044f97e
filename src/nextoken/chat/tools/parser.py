"""The streaming tool-call parser. A grammar has already made sure of each call's form."""

import json
import re
from collections.abc import Callable, Iterator

from nextoken.chat.calls import CallPart, ToolCall
from nextoken.chat.tools.formats import CallFormat


class CallParser:
    """Splits a reply into its text and its calls. `stem` starts the id of each call."""

    def __init__(self, format: CallFormat, names: list[str], stem: str) -> None:
        self.calls: list[ToolCall] = []  # those that are complete
        self.begun = 0
        self._format, self._stem = format, stem
        self._heads = {format.head(name): name for name in names}
        self._read: Callable[[], Iterator[str | CallPart]] = self._text if format.tagged else self._opening
        self._held = ""
        self._name, self._arguments = "", list[str]()
        self._depth, self._quoted, self._escaped = 0, False, False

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

    @property
    def _id(self) -> str:
        return f"call_{self._stem}_{self.begun - 1}"

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _text(self) -> Iterator[str]:
        """Up to the first tag. White space before a tag is not part of the text."""
        before, found, _ = self._held.partition(self._format.opener)
        if found:
            self._read = self._head
        elif (start := before.rfind("<")) >= 0 and self._format.opener.startswith(before[start:]):
            before = before[:start]
        yield self._take(len(before.rstrip()))

    def _opening(self) -> Iterator[str]:
        """Untagged, the first characters tell whether the reply is a call."""
        starts = [opener + head for head in self._heads for opener in ("", self._format.opener)]
        if self._held.startswith(tuple(starts)):
            self._read = self._head
        elif not any(start.startswith(self._held) for start in starts):
            self._read = self._only_text
        yield ""

    def _only_text(self) -> Iterator[str]:
        yield self._take(len(self._held))

    def _head(self) -> Iterator[CallPart]:
        """Past any tags, to where the arguments start."""
        if (start := self._held.find("{")) < 0:
            return
        for head, name in self._heads.items():
            if self._held.startswith(head, start):
                self._take(start + len(head))
                self._name, self._arguments, self._read = name, [], self._object
                self.begun += 1
                yield CallPart(self.begun - 1, self._id, name, "")
                return

    def _object(self) -> Iterator[CallPart]:
        end = self._end_of_object()
        if text := self._take(end or len(self._held)):
            self._arguments.append(text)
            yield CallPart(self.begun - 1, self._id, None, text)
        if end:
            self.calls.append(ToolCall(self._id, self._name, json.loads("".join(self._arguments))))
            self._read = self._head

    def _end_of_object(self) -> int:
        """Where the outermost brace closes in the held text, or 0. Braces and tags inside strings are text."""
        for match in re.finditer(r'[{}"\\]|[^{}"\\]+', self._held):
            if self._escaped:
                self._escaped = False
            elif match[0] == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = match[0] == "\\"
            elif match[0] in "{}":
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    return match.end()
        return 0
