"""The HTTP APIs that the server speaks. Each only translates: a body to a `Conversation`, and events to its JSON."""

from nextoken.server.dialects.anthropic import Messages
from nextoken.server.dialects.base import Dialect
from nextoken.server.dialects.openai_chat import ChatCompletions
from nextoken.server.dialects.openai_text import TextCompletions
from nextoken.server.dialects.responses import Responses

DIALECTS: tuple[type[Dialect], ...] = (ChatCompletions, TextCompletions, Responses, Messages)
