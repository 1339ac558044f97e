"""Messages to token ids, through the chat template. Every way of chatting takes this one path."""

import json
from collections.abc import Mapping
from itertools import takewhile
from operator import eq
from typing import Any

from nextoken.chat.messages import check_messages, check_tools, plain
from nextoken.chat.template import render
from nextoken.chat.tools.detection import detect_format
from nextoken.chat.tools.formats import TAGGED
from nextoken.errors import NextokenError, OptionError, PromptError
from nextoken.text import Tokenizer


def encode_chat(
    tokenizer: Tokenizer,
    messages: Any,
    tools: Any = None,
    tool_choice: Any = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids of a conversation, up to where the assistant's reply starts."""
    arguments = template_arguments or {}
    if not isinstance(arguments, Mapping) or arguments.keys() & {"messages", "tools", "self"}:
        reason = "template_arguments must map names other than messages and tools to values."
        raise OptionError(reason, "template_arguments")
    definitions = [{"type": "function", "function": tool.get("function", tool)} for tool in check_tools(tools) or ()]
    shown = definitions if definitions and tool_choice != "none" else None
    template = tokenizer.template(with_tools=bool(shown))
    if template is None:
        raise PromptError(
            "This model has no chat template, so it cannot chat. Use generate to continue a text, "
            "or give a template with chat_template (--chat-template FILE)."
        )
    given = plain(arguments, "A template argument") | {"messages": check_messages(messages), "tools": shown}
    if definitions and _drops_calls(tokenizer):
        _write_calls_as_text(given["messages"])
    defaults = {"add_generation_prompt": True, "documents": None, **tokenizer.special_tokens}
    return tokenizer.encode_rendered(template, given, lambda values: render(template, defaults | values))


def turn_end(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The first tokens that the chat template writes after a reply. They need not include an end token."""
    question = {"role": "user", "content": "Why?"}
    chats = ([question, {"role": "assistant", "content": reply}, question] for reply in ("yes", "no"))
    try:
        first, second = (encode_chat(tokenizer, chat) for chat in chats)
    except NextokenError:  # the template takes no such conversation
        return ()
    alike = sum(1 for _ in takewhile(bool, map(eq, reversed(first), reversed(second))))
    return tuple(first[len(first) - alike :][:3])


def _drops_calls(tokenizer: Tokenizer) -> bool:
    try:
        return not detect_format(tokenizer).writes_calls
    except PromptError:  # its replies cannot be parsed, but it still makes a prompt
        return False


def _write_calls_as_text(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        for call in message.pop("tool_calls", ()):
            function = call.get("function", call)
            body = json.dumps({key: function[key] for key in ("name", "arguments")}, ensure_ascii=False)
            message["content"] = f"{message['content']}\n{TAGGED.opener}\n{body}\n{TAGGED.closer}".lstrip("\n")
