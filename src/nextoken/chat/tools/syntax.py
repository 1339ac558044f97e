"""The syntaxes of a call's arguments. Each can write them, make their grammar, and read them as JSON as they arrive."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from nextoken.chat.grammar.rules import json_rule
from nextoken.chat.tools.rules import Rules, Schema, branches, literal, markup_pattern, markup_rule, type_of

# Given the text not yet used: how much of it is now used, the JSON for that, and whether the arguments have ended.
Reader = Callable[[str], tuple[int, str, bool]]

_KEY = r"""[^\s"'<>{}\[\](),:=][^\n"'<>{}\[\](),:=]*"""  # what can be read back where a key has no quotes
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANT_RULES = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}


class Syntax(Protocol):
    def write(self, arguments: dict[str, Any]) -> str: ...

    def rule(self, rules: Rules) -> str:
        """The body of a Lark rule for the arguments that `rules.root` allows."""

    def reader(self, schema: Schema) -> Reader:
        """For one call, whose form the grammar has already made sure of."""


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _key(key: str | None) -> str:
    """The rule for a key without quotes. None is one that the schema does not list."""
    if key is not None and not re.fullmatch(_KEY, key):
        raise ValueError(f"this model's calls cannot hold the key {key!r:.80}")
    return r"/[A-Za-z0-9_.$-]+/" if key is None else literal(key)


@dataclass(frozen=True)
class Json:
    """{"city": "Paris", "days": 2}"""

    def write(self, arguments: dict[str, Any]) -> str:
        return _dumps(arguments)

    def rule(self, rules: Rules) -> str:
        return json_rule(rules.root, "tools")

    def reader(self, schema: Schema) -> Reader:
        depth, quoted, escaped = 0, False, False

        def read(text: str) -> tuple[int, str, bool]:
            """To where the outermost brace closes. Braces and tags inside strings are text."""
            nonlocal depth, quoted, escaped
            for match in re.finditer(r'[{}"\\]|[^{}"\\]+', text):
                if escaped:
                    escaped = False
                elif match[0] == '"':
                    quoted = not quoted
                elif quoted:
                    escaped = match[0] == "\\"
                elif match[0] in "{}":
                    depth += 1 if match[0] == "{" else -1
                    if not depth:
                        return match.end(), text[: match.end()], True
            return len(text), text, False

        return read


@dataclass(frozen=True)
class Tags:
    """<parameter=city>Paris</parameter>: text is bare and other values are JSON. The schema tells them apart."""

    opener: str  # with $key
    closer: str
    padded: bool = False  # a value stands on lines of its own

    @property
    def _pad(self) -> str:
        return "\n" * self.padded

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            f"{self.opener.replace('$key', key)}{self._pad}{self._bare(value)}{self._pad}{self.closer}"
            for key, value in arguments.items()
        )

    def rule(self, rules: Rules) -> str:
        before, after = self.opener.split("$key")
        pad, closer = literal("\n") * self.padded, (r"/\n/? " if self.padded else "") + literal(self.closer)

        def value(schema: Any) -> str:
            options = branches(schema, rules.root)
            if texts := [option for option in options if option.get("type") == "string"]:
                return rules.text(texts[0] if len(options) == 1 else {}, closer)
            return f"{rules.either(map(scalar, options))} {closer}"

        def scalar(option: Schema) -> str:
            if "const" in option:
                return literal(self._bare(option["const"]))
            return _CONSTANT_RULES.get(option["type"]) or rules.json(option)

        def pair(key: str | None, schema: Any) -> str:
            return f"{markup_rule(before)} {_key(key)} {markup_rule(after)} {pad} {value(schema)}"

        return rules.either(rules.members(each, pair, "") for each in branches(rules.root, rules.root))

    def reader(self, schema: Schema) -> Reader:
        before, after = self.opener.split("$key")
        opener = re.compile(f"{markup_pattern(before)}(.*?){markup_pattern(after)}{self._pad}", re.DOTALL)
        lead = "{"

        def read(text: str) -> tuple[int, str, bool]:
            nonlocal lead
            if not before.lstrip().startswith(text.lstrip()[: len(before.lstrip())]):
                return 0, "{}" if lead == "{" else "}", True
            if not (start := opener.match(text)) or (end := text.find(self.closer, start.end())) < 0:
                return 0, "", False
            value = self._value(text[start.end() : end].removesuffix(self._pad), start[1], schema)
            pair, lead = f"{lead}{_dumps(start[1])}: {_dumps(value)}", ", "
            return end + len(self.closer), pair, False

        return read

    @staticmethod
    def _bare(value: Any) -> str:
        return value if isinstance(value, str) else _dumps(value)

    @staticmethod
    def _value(text: str, key: str, root: Schema) -> Any:
        """What reads as JSON of a type that the parameter takes is that value. All else is text."""
        objects = branches(root, root)
        schemas = [each["properties"][key] for each in objects if key in each.get("properties", ())]
        schemas = schemas or [each.get("additionalProperties", True) for each in objects]
        types = {option.get("type") or type_of(option["const"]) for option in branches({"anyOf": schemas}, root)}
        with suppress(ValueError, RecursionError):
            value = json.loads(_CONSTANTS.get(text, text))
            json.dumps(value, allow_nan=False)
            if type_of(value) in (types | ({"number"} if "integer" in types else set())) - {"string"}:
                return value
        return text


@dataclass(frozen=True)
class Literals:
    """(city="Paris", days=2), as in Python. With a `quote` of its own, text has no escapes and no key has quotes."""

    brackets: str
    assign: str
    comma: str
    quote: str = ""

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = (key + self.assign + self._literal(value) for key, value in arguments.items())
        return self.comma.join(pairs).join(self.brackets)

    def _literal(self, value: Any) -> str:
        if isinstance(value, list):
            return self.comma.join(map(self._literal, value)).join("[]")
        if self.quote:
            if isinstance(value, str | dict):
                return self.write(value) if isinstance(value, dict) else self.quote + value + self.quote
            return _dumps(value)
        if isinstance(value, dict):
            return self.comma.join(f"{_dumps(key)}: {self._literal(item)}" for key, item in value.items()).join("{}")
        return _dumps(value) if isinstance(value, str) else repr(value)

    def rule(self, rules: Rules) -> str:
        comma = "/, ?/"

        def value(schema: Any) -> str:
            return rules.named(schema, lambda: rules.either(map(branch, branches(schema, rules.root))))

        def branch(schema: Schema) -> str:
            match schema.get("type"):
                case None:
                    return " | ".join(map(literal, self._spellings(schema["const"])))
                case "string" if self.quote:
                    return f"{literal(self.quote)} {rules.text(schema, literal(self.quote))}"
                case "string" if len(schema) == 1:
                    return rules.json(schema) + r" | /'([^'\\]|\\[\\'nrt])*'/"
                case "array":
                    return f'"[" {items(schema)} "]"'
                case "object":
                    return f'"{{" {rules.members(schema, bare if self.quote else quoted, comma)} "}}"'
                case kind:
                    return _CONSTANT_RULES.get(kind) or rules.json(schema)

        def items(schema: Schema) -> str:
            each = schema.get("items", True)
            if fixed := schema.get("prefixItems", each if isinstance(each, list) else None):
                return f" {comma} ".join(map(value, fixed))
            least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
            if most == 0:
                return ""
            more = f"({comma} {value(each)}){{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
            return f"({value(each)} {'' if most == 1 else more}){'' if least else '?'}"

        def bare(key: str | None, schema: Any) -> str:
            return f"{_key(key)} {literal(self.assign)} {value(schema)}"

        def quoted(key: str | None, schema: Any) -> str:
            return f"{value({'type': 'string'} if key is None else {'const': key})} /: ?/ {value(schema)}"

        pairs = rules.either(rules.members(each, bare, comma) for each in branches(rules.root, rules.root))
        return f"{literal(self.brackets[0])} {pairs} {literal(self.brackets[1])}"

    def _spellings(self, value: Any) -> list[str]:
        own = self._literal(value)
        other = _dumps(value) if not isinstance(value, str) else own if "\\" in own or "'" in own else f"'{value}'"
        return [own] if self.quote or other == own else [own, other]

    def reader(self, schema: Schema) -> Reader:
        quote = re.escape(self.quote)
        string = rf"{quote}(?s:.*?){quote}" if quote else r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+\'"""
        pattern = re.compile(
            rf"\s*(?:(?P<string>{string})|(?P<sign>[{{}}\[\](),:])"
            rf"|(?P<key>{_KEY}){self.assign}|(?P<word>{_KEY})(?=[,)\]}}]))"
        )
        depth = 0

        def read(text: str) -> tuple[int, str, bool]:
            nonlocal depth
            if not (token := pattern.match(text)):
                return 0, "", False
            if sign := token["sign"]:
                depth += (sign in "([{") - (sign in ")]}")
                return token.end(), {"(": "{", ")": "}", ",": ", ", ":": ": "}.get(sign, sign), not depth
            if token["string"]:
                return token.end(), _dumps(self._unquoted(token["string"])), False
            written = f"{_dumps(token['key'])}: " if token["key"] else _CONSTANTS.get(token["word"], token["word"])
            return token.end(), written, False

        return read

    def _unquoted(self, string: str) -> Any:
        if self.quote:
            return string[len(self.quote) : -len(self.quote)]
        if string[0] == '"':
            return json.loads(string)
        return re.sub(
            r"\\(.)", lambda escape: {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1]), string[1:-1]
        )
