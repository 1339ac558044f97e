"""A tool call in a reply: whole, or in parts as it streams."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    """A call that the model proposes. Nothing runs it."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_message_part(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class CallPart(NamedTuple):
    """More of a call's arguments. The first part of each call has its name."""

    number: int
    id: str
    name: str | None
    arguments: str
