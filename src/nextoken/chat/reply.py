"""The output parser: a reply's pieces, as they arrive, to its text and its tool calls."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nextoken.chat.calls import CallPart, ToolCall

if TYPE_CHECKING:
    from nextoken.chat.tools.parser import CallParser


@dataclass(frozen=True)
class Thought:
    """More of the reasoning that comes before the answer."""

    text: str


Part = str | Thought | CallPart  # more of the text, the thought or a call


class ReplyReader:
    """Reads one reply. Without `calls`, all of it is text."""

    def __init__(self, calls: "CallParser | None" = None) -> None:
        self._calls = calls
        self._text: list[str] = []

    def push(self, text: str, reasoning: str = "") -> list[Part]:
        """What a piece adds. No part is empty."""
        parts = self._kept([*self._calls.push(text)] if self._calls else [text])
        return [Thought(reasoning), *parts] if reasoning else parts

    def finish(self) -> list[Part]:
        """What was still held back when the reply ended."""
        return self._kept([self._calls.finish()] if self._calls else [])

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that are complete."""
        return self._calls.calls if self._calls else []

    @property
    def called(self) -> bool:
        """There are calls, and none is cut short."""
        return self._calls is not None and len(self._calls.calls) == self._calls.begun > 0

    def _kept(self, parts: list[Part]) -> list[Part]:
        parts = [part for part in parts if part]
        self._text += (part for part in parts if isinstance(part, str))
        return parts
