"""What a client asks for, in no API's words: the one request type behind every dialect."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Either `messages` to answer or `prompts` to continue. Values are as the Python API takes them."""

    messages: list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    template_arguments: dict[str, Any] | None = None
    thinking: bool | None = None
    continue_final_message: bool = False

    prompts: tuple[Any, ...] = ()  # each a text or a list of ids
    echo: bool = False  # a reply starts with its prompt

    options: dict[str, Any]  # sampling, stop strings, a schema and the like; it samples unless temperature is 0
    max_tokens: int | None = None  # None: as many as a response can hold
    n: int = 1  # replies to the messages, or to each prompt
    logprobs: int | None = None  # alternatives beside each log-probability; None asks for no log-probabilities
    stream: bool = False

    @property
    def prompt_keywords(self) -> dict[str, Any]:
        """What shapes the prompt, besides the messages."""
        names = "template_arguments", "tools", "tool_choice", "thinking", "continue_final_message"
        return {name: getattr(self, name) for name in names}

    @property
    def constrained(self) -> bool:
        """It may need a grammar compiled."""
        return bool(self.tools) or any(self.options.get(name) is not None for name in ("json_schema", "regex"))
