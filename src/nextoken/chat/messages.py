"""Validates messages and tool definitions, so that a chat template sees plain JSON values and nothing else."""

import json
from collections.abc import Mapping
from typing import Any

from nextoken.chat.thinking import FIELDS
from nextoken.errors import PromptError
from nextoken.text.tokenizer import check_text

ROLES = ("system", "user", "assistant", "tool")
MAX_DEPTH = 64


def plain(value: Any, what: str, depth: int = 0) -> Any:
    """A copy made of JSON's types. A template could call the methods of any other object."""
    if depth > MAX_DEPTH:
        raise PromptError(f"{what} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, str):
        return check_text(value, what)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {check_text(key, f"{what}'s key"): plain(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, what, depth + 1) for item in value]
    raise PromptError(f"{what} holds a {type(value).__name__}. Use only text, numbers, lists and dicts.")


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """A conversation in the form that templates expect. Text alone is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError('messages must be text, or a list of one or more {"role": ..., "content": ...}.')
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def check_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Tool definitions, each a function's JSON schema, bare or in OpenAI's wrapper. An empty list is none."""
    if not isinstance(tools, list | tuple | None):
        raise PromptError(f"tools must be a list of function definitions, not {type(tools).__name__}.")
    checked = [plain(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    for index, tool in enumerate(checked):
        _function(tool, f"tools[{index}]")
    return checked or None


def _message(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise PromptError(f'{what} must be {{"role": ..., "content": ...}}, not {type(given).__name__}.')
    message = {key: value for key, value in plain(given, what).items() if value is not None}
    if message.get("role") == "developer":  # OpenAI's newer name
        message["role"] = "system"
    if message.get("role") not in ROLES:
        raise PromptError(f"{what} has the role {message.get('role')!r:.80}. Use one of: {', '.join(ROLES)}.")
    if "function_call" in message:
        raise PromptError(f"{what} has function_call, which OpenAI has replaced. Use tool_calls.")
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list):
            raise PromptError(f"{what}.tool_calls must be a list, in a message with the role assistant.")
        message["tool_calls"] = [_call(call, f"{what}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if message["role"] == "assistant":
        thoughts = [_text(message.pop(key), f"{what}.{key}") for key in FIELDS if key in message]
        if thought := next(filter(None, thoughts), None):
            message["reasoning_content"] = thought
        said = (_text(message.pop(key, ""), what) for key in ("content", "refusal"))
        return message | {"content": "\n".join(filter(None, said))}
    return message | {"content": _text(message.get("content"), what)}


def _text(content: Any, what: str) -> str:
    """Parts are joined by line feeds, so that "12" and "34" do not read as one number."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise PromptError(f"{what} needs content: text, or a list of text parts. It has {content!r:.80}.")
    return "\n".join(filter(None, (_part(part, what) for part in content)))


def _part(part: Any, what: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise PromptError(f'{what} has the part {part!r:.60}. Only {{"type": "text", "text": ...}} is supported.')


def _call(call: Any, what: str) -> dict[str, Any]:
    """OpenAI's API holds a call's arguments as JSON text; templates expect the object, and no other keys."""
    function = _function(call, what)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _arguments(arguments, what)
    if not isinstance(arguments, dict):
        raise PromptError(f"The arguments of {what} must be a JSON object, not {type(arguments).__name__}.")
    id = {"id": call["id"]} if "id" in call else {}
    return id | {"type": "function", "function": {"name": function["name"], "arguments": plain(arguments, what)}}


def _arguments(text: str, what: str) -> Any:
    """Those of a call that was cut short are read as far as they go."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        from pydantic_core import from_json

        try:
            from_json(text)
        except ValueError as fault:
            if str(fault).startswith("EOF while parsing") and text.lstrip().startswith("{"):
                return from_json(text, allow_partial="trailing-strings")
        raise PromptError(f"The arguments of {what} are not JSON: {error}.") from None


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise PromptError(f'{what} must be {{"type": "function", "function": {{"name": ..., ...}}}}.')
    return function
