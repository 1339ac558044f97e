"""The HTTP APIs that the server speaks. Each only translates: a body to a `Conversation`, and events to its JSON."""

from nextoken.server.dialects.base import Dialect
from nextoken.server.dialects.openai_chat import ChatCompletions
from nextoken.server.dialects.openai_text import TextCompletions

DIALECTS: tuple[type[Dialect], ...] = (ChatCompletions, TextCompletions)
