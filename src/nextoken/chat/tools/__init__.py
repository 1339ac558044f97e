"""Tool calling (function calling): what a request offers, the formats of calls, and their parser."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "Tools":
        from nextoken.chat.tools.offer import Tools

        return Tools
    raise AttributeError(name)
