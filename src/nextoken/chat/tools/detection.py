"""Detects a chat template's tool-call format, by rendering a sample call."""

import re
from functools import lru_cache
from typing import NamedTuple

from nextoken.chat.template import render
from nextoken.chat.tools.formats import LLAMA, TAGGED, CallFormat
from nextoken.errors import PromptError
from nextoken.text import Tokenizer

_OTHER_FORMATS = {
    "[TOOL_CALLS]": "Mistral's [TOOL_CALLS]",
    "<function=": "<function=...> XML",
    "<arg_key>": "GLM's <arg_key> XML",
    "<|tool_call|>": "Granite 3's <|tool_call|>",
    "<|tool_call>": "Gemma's <|tool_call>",
    "<|tool_call_start|>": "LFM's Python-like",
    "<|tool|>": "Phi's <|tool|>",
    "tool▁call": "DeepSeek's",
    "<|channel|>": "Harmony",
    "<|tool_call_begin|>": "Kimi's",
}


class Detected(NamedTuple):
    format: CallFormat
    writes_calls: bool  # False: the template asks for calls, but drops those in a conversation


def detect_format(tokenizer: Tokenizer) -> Detected:
    """A format that nextoken cannot parse is an error."""
    return _detect(tokenizer.template(with_tools=True) or "", tuple(tokenizer.special_tokens.items()))


@lru_cache(maxsize=8)
def _detect(template: str, special_tokens: tuple[tuple[str, str], ...]) -> Detected:
    if not template:
        raise PromptError("This model has no chat template, so it cannot take tools. Give one with chat_template.")
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "sample", "description": "sample", "parameters": parameters}}
    call = {"id": "123456789", "type": "function", "function": {"name": "sample", "arguments": {"x": "sample value"}}}
    turns = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    given = dict(special_tokens) | {"tools": [tool], "documents": None}
    asked = render(template, given | {"messages": turns[:1], "add_generation_prompt": True})
    try:
        called = render(template, given | {"messages": turns, "add_generation_prompt": False})
    except PromptError:
        called = ""
    writes = "sample value" in called
    if re.search(
        r'<tool_call>\s*\{\s*"name":\s*"sample"' if writes else r"<tool_call>\s*\{", called if writes else asked
    ):
        return Detected(TAGGED, writes)
    if re.match(r'\s*(<\|python_tag\|>)?\{"name": "sample", "parameters"', called.removeprefix(asked)):
        return Detected(LLAMA, writes)
    name = next((name for mark, name in _OTHER_FORMATS.items() if mark in called + asked + template), "an unknown")
    raise PromptError(
        f"This chat template has tool calls in {name} format. Those that nextoken reads are <tool_call> JSON and "
        "Llama 3's JSON. Leave tools out, or use another model or chat_template."
    )
