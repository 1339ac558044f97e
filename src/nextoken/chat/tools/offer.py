"""The tools that a request offers, its `tool_choice`, and the grammar that lets only well-formed calls through."""

import json
import re
from hashlib import blake2b
from typing import Any

from nextoken.chat.grammar.rules import MAX_SCHEMA_LENGTH
from nextoken.chat.messages import check_tools
from nextoken.chat.tools.formats import FORMATS, CallFormat
from nextoken.chat.tools.parser import CallParser
from nextoken.chat.tools.rules import Rules, Schema, literal, markup_rule
from nextoken.errors import OptionError, PromptError

MAX_TOOLS = 128

_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


class Tools:
    """The tools of one request, and which of them may or must be called."""

    def __init__(self, format: CallFormat | None, tools: Any, choice: Any, parallel: bool) -> None:
        functions = [_function(tool) for tool in check_tools(tools) or ()]
        self.parameters = {function["name"]: _parameters(function) for function in functions}
        if len(self.parameters) < len(functions):
            raise OptionError("tools has two functions with one name. Rename one.", "tools")
        if len(functions) > MAX_TOOLS or len(json.dumps(functions)) > MAX_SCHEMA_LENGTH:
            raise OptionError(f"tools is past the limit of {MAX_TOOLS} or {MAX_SCHEMA_LENGTH:,} characters.", "tools")
        self._mode, self._callable = self._chosen("auto" if choice is None else choice)
        self._parallel = parallel and self._mode != "named"
        if format is None:
            raise PromptError(
                "This chat template has its tool calls in a format that nextoken cannot read. It reads those of "
                f"{', '.join(each.name for each in FORMATS)}. Leave tools out, or use another model or chat_template."
            )
        self.format = format

    def grammar(self, answer: str | None) -> str:
        """Lark rules for `reply`. `answer` is the rule for one that calls nothing; without it, that is free text."""
        format, lines, calls = self.format, list[str](), list[str]()
        for number, name in enumerate(self._callable):
            lines += self._arguments(f"arguments_{number}", name)
            calls.append(f"{markup_rule(format.head.replace('$name', name))} arguments_{number}")
        more = f"({markup_rule(format.between)} call)*" if self._parallel and not format.alone else ""
        # A line feed that could lead to another call must not oblige the model to make one.
        after = format.after or "\n" * bool(more and format.between.startswith("\n"))
        opener = literal(format.opener)
        lines += [
            f"call: ({' | '.join(calls)}) {markup_rule(format.tail)}",
            f"rest: {markup_rule(format.before)} call {more} {markup_rule(after)}",
            "TEXT: /(?s:.*)/",
        ]
        if format.alone:
            lines += [f"calls: {opener}? rest", "free: PROSE | calls", f'PROSE: TEXT & ~(("{{" | {opener}) TEXT)']
        else:
            lines += [f"calls: {opener} rest", "free: TEXT | lead rest", f"lead[lazy]: TEXT {opener}"]
        if self._mode != "auto":
            return "\n".join([*lines, "reply: calls"])
        return "\n".join([*lines, *([f"answer: {answer}", "reply: answer | calls"] if answer else ["reply: free"])])

    def parser(self, salt: object) -> CallParser:
        """Ids come from `salt`, so that the same request gives the same reply."""
        callable = {name: self.parameters[name] for name in self._callable}
        return CallParser(self.format, callable, blake2b(repr(salt).encode(), digest_size=8).hexdigest())

    def _arguments(self, rule: str, name: str) -> list[str]:
        rules = Rules(rule, self.parameters[name])
        try:
            return [f"{rule}: {self.format.syntax.rule(rules)}", *rules.lines]
        except OptionError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"The parameters of {name} are not a usable JSON schema: {error}.", "tools") from None

    def _chosen(self, choice: Any) -> tuple[str, list[str]]:
        match choice:
            case "auto" | "required":
                return choice, list(self.parameters)
            case str(name) | {"type": "function", "function": {"name": str(name)}}:
                mode, names = "named", [name]
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]}}:
                names = [_function(tool)["name"] for tool in check_tools(some) or ()]
            case _:
                names = []
        if not names or set(names) - self.parameters.keys():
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


def _parameters(function: dict[str, Any]) -> Schema:
    """A function takes the parameters that it lists and no others, unless its schema says so."""
    schema, what = function.get("parameters") or {"properties": {}}, f"The parameters of {function['name']}"
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise OptionError(f"{what} must be a JSON schema of type object.", "tools")
    listed, required = schema.get("properties"), schema.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
    closed = {"additionalProperties": False} if complete and not schema.keys() & _OPEN_KEYWORDS else {}
    return {"type": "object"} | schema | closed
