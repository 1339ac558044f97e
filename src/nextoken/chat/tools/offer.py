"""The tools that a request offers, its `tool_choice`, and the grammar that lets only well-formed calls through."""

import json
import re
from hashlib import blake2b
from typing import Any

from nextoken.chat.grammar.rules import MAX_SCHEMA_LENGTH, json_rule
from nextoken.chat.messages import check_tools
from nextoken.chat.tools.detection import detect_format
from nextoken.chat.tools.parser import CallParser
from nextoken.errors import OptionError
from nextoken.text import Tokenizer

MAX_TOOLS = 128

_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


class Tools:
    """The tools of one request, and which of them may or must be called."""

    def __init__(self, tokenizer: Tokenizer, tools: Any, choice: Any, parallel: bool) -> None:
        functions = [_function(tool) for tool in check_tools(tools) or ()]
        self._functions = {function["name"]: function for function in functions}
        if len(self._functions) < len(functions):
            raise OptionError("tools has two functions with one name. Rename one.", "tools")
        if len(functions) > MAX_TOOLS or len(json.dumps(functions)) > MAX_SCHEMA_LENGTH:
            raise OptionError(f"tools is past the limit of {MAX_TOOLS} or {MAX_SCHEMA_LENGTH:,} characters.", "tools")
        self.parameters = {name: _parameters(function) for name, function in self._functions.items()}
        self._mode, self._callable = self._chosen("auto" if choice is None else choice)
        self._parallel = parallel and self._mode != "named"
        self.format = detect_format(tokenizer).format

    @property
    def offered(self) -> bool:
        return self._mode != "none"

    def grammar(self, answer: str | None) -> str:
        """In Lark. `answer` is the rule for a reply that calls nothing; without one, that reply is free text."""
        opener, closer = json.dumps(self.format.opener), json.dumps(self.format.closer)
        functions = list(enumerate(self._callable))
        lines = [f"arguments_{i}: {json_rule(self.parameters[name], 'tools')}" for i, name in functions]
        calls = (
            f'{json.dumps(self.format.head(name), ensure_ascii=False)} arguments_{i} "}}"' for i, name in functions
        )
        lines += [f"call: {' | '.join(calls)}", r"GAP: /[ \n]/", "TEXT: /(?s:.*)/"]
        if self.format.tagged:
            lines += [f"body: GAP? call GAP? {closer}", f"calls: {opener} rest"]
            lines += [f"rest: body (GAP? {opener} body)*" if self._parallel else "rest: body"]
            lines += [f"lead[lazy]: TEXT {opener}", "free: TEXT | lead rest"]
        else:
            lines += [f"calls: {opener}? call", "free: PROSE | calls"]
            lines += [f'PROSE: TEXT & ~(("{{" | {opener}) TEXT)']
        if self._mode != "auto":
            return "\n".join([*lines, "start: calls"])
        return "\n".join([*lines, *([f"answer: {answer}", "start: answer | calls"] if answer else ["start: free"])])

    def parser(self, salt: object) -> CallParser:
        """Ids come from `salt`, so that the same request gives the same reply."""
        return CallParser(self.format, self._callable, blake2b(repr(salt).encode(), digest_size=8).hexdigest())

    def _chosen(self, choice: Any) -> tuple[str, list[str]]:
        match choice:
            case "auto" | "none" | "required":
                return choice, list(self._functions)
            case str(name) | {"type": "function", "function": {"name": str(name)}}:
                mode, names = "named", [name]
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]}}:
                names = [_function(tool)["name"] for tool in check_tools(some) or ()]
            case _:
                names = []
        if not names or set(names) - self._functions.keys():
            raise OptionError(
                f"tool_choice must be auto, none, required or one of the tools, not {choice!r:.120}.", "tool_choice"
            )
        return mode, names


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    function: dict[str, Any] = tool.get("function", tool)
    if tool.get("type", "function") != "function":
        raise OptionError(f"tools has one of type {tool['type']!r:.40}. Only functions are supported.", "tools")
    if not re.fullmatch(r"[\w.:/-]{1,128}", function["name"]):
        raise OptionError(f"tools has the name {function['name']!r:.80}. Use letters, digits, _ and -.", "tools")
    return function


def _parameters(function: dict[str, Any]) -> dict[str, Any]:
    """A function takes the parameters that it lists and no others, unless its schema says so."""
    schema, what = function.get("parameters") or {"properties": {}}, f"The parameters of {function['name']}"
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise OptionError(f"{what} must be a JSON schema of type object.", "tools")
    listed, required = schema.get("properties"), schema.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
    closed = {"additionalProperties": False} if complete and not schema.keys() & _OPEN_KEYWORDS else {}
    return {"type": "object"} | schema | closed
