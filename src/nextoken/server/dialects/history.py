"""Builds chat messages and tools from the APIs that give a turn as several blocks or items."""

from collections.abc import Iterable
from typing import Any

from nextoken.server.endpoint import Json


class History:
    """What the assistant does between two other messages is one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, texts: Iterable[str], joins: bool = False) -> None:
        """With `joins`, any role's texts are added to its last message, if nobody has spoken since."""
        self._turn(role, joins or role == "assistant")["content"] += _parts(texts)

    def think(self, texts: Iterable[str]) -> None:
        turn = self._turn("assistant")
        turn.setdefault("reasoning_content", []).extend(filter(None, texts))

    def call(self, id: str, name: str, arguments: Any) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id: str | None, texts: Iterable[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": id, "content": _parts(texts)})

    def finish(self) -> list[Json]:
        for message in self.messages:
            if thoughts := message.pop("reasoning_content", None):
                message["reasoning_content"] = "\n".join(thoughts)
        return self.messages

    def _turn(self, role: str, joins: bool = True) -> Json:
        if not (joins and self.messages and self.messages[-1]["role"] == role):
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def function(name: str, description: str | None = None, parameters: Json | None = None) -> Json:
    """A tool, or with a name alone the choice of one."""
    given = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def _parts(texts: Iterable[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]
