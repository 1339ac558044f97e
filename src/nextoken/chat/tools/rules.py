"""Builds the Lark rules of tool calls, and reads a function's schema for the syntaxes that are not JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nextoken.chat.grammar.rules import json_rule

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_TRACKED = 64  # a parametric rule has this many bits, so only so many keys can be held to once each
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions"}
# What may vary in a format's markup, as regular expressions.
_LOOSE = {"\n": r"[ \n]{0,2}", "$id": "[A-Za-z0-9]{1,9}", "$labelled": '(?:, "id": "[A-Za-z0-9]{1,9}")?'}
_PARTS = re.compile(f"({'|'.join(map(re.escape, _LOOSE))})")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def markup_rule(text: str) -> str:
    """A format's markup in Lark."""
    return " ".join(f"/{_LOOSE[part]}/" if part in _LOOSE else literal(part) for part in _PARTS.split(text) if part)


def markup_pattern(text: str) -> str:
    """The same as a regular expression, to read what that rule has let through."""
    return "".join(_LOOSE.get(part) or re.escape(part) for part in _PARTS.split(text))


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` or a `const`. Validation catches what this misses."""
    seen = set()

    def split(schema: Any) -> Iterator[Schema]:
        if schema is False:
            return
        own = {} if schema is True else {key: value for key, value in schema.items() if key not in _NOTES}
        if reference := own.pop("$ref", None):
            if reference not in seen:
                seen.add(reference)
                yield from split(_joined([_target(reference, root), own]))
        elif parts := own.pop("allOf", None):
            yield from split(_joined([*parts, own]))
        elif options := own.pop("anyOf", None) or own.pop("oneOf", None):
            for option in options:
                yield from split(_joined([option, own]))
        elif "const" in own or "enum" in own:
            yield from ({"const": value} for value in ([own["const"]] if "const" in own else own["enum"]))
        else:
            types = own.get("type", "object" if "properties" in own else TYPES)
            yield from (own | {"type": kind} for kind in ([types] if isinstance(types, str) else types))

    return list(split(schema))


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    return root


def _joined(schemas: list[Any]) -> Any:
    if False in schemas:
        return False
    whole: Schema = {}
    for schema in (schema for schema in schemas if schema is not True):
        properties = whole.get("properties", {}) | schema.get("properties", {})
        required = [*whole.get("required", ()), *schema.get("required", ())]
        whole |= (
            schema | ({"properties": properties} if properties else {}) | ({"required": required} if required else {})
        )
    return whole


class Rules:
    """The rules for one function's arguments, whose schema is `root`. Their names start with `stem`."""

    def __init__(self, stem: str, root: Schema) -> None:
        self.root, self.lines = root, list[str]()
        self._stem, self._names = stem, dict[str, str]()

    def named(self, key: Any, body: Callable[[], str], options: str = "") -> str:
        """A rule's name. It is made once for each key, so a schema may refer to itself."""
        key = json.dumps([key, options])
        if key not in self._names:
            name = self._names[key] = f"{self._stem}_{len(self._names)}"
            self.lines.append(f"{name}{options}: {body()}")
        return self._names[key]

    def either(self, options: Iterable[str]) -> str:
        if not (rule := " | ".join(options)):
            raise ValueError("a part of it allows no value")
        return f"({rule})"

    def json(self, schema: Schema) -> str:
        """A part of the arguments, in JSON."""
        refers = '"$ref"' in json.dumps(schema)
        alone = _rerooted(schema) | {"$defs": {"root": _rerooted(self.root)}} if refers else schema
        return self.named(["json", schema], lambda: json_rule(alone, "tools"))

    def text(self, schema: Schema, closer: str) -> str:
        """Text with nothing escaped, up to and with the first match of the terminal `closer`."""
        span = f"{{{int(schema.get('minLength', 0))},{int(schema['maxLength']) if 'maxLength' in schema else ''}}}"
        return self.named([span, closer], lambda: f"/(?s:.{span})/ {closer}", "[lazy]")

    def members(self, schema: Schema, pair: Callable[[str | None, Any], str], comma: str) -> str:
        """An object's pairs in any order: each key once, and all that are required. `pair(None, ...)` has any key."""
        required = dict.fromkeys(schema.get("required", ()), True)
        listed = required | schema.get("properties", {})
        pairs = [pair(key, value) for key, value in listed.items() if value is not False]
        others = schema.get("additionalProperties", not listed)
        unlisted = [] if others is False else [pair(None, others)]
        if not pairs and not unlisted:
            return '""'
        name = f"{self._stem}_members_{len(self.lines)}"
        complete = f" %if is_ones([0:{min(len(required), _TRACKED)}])" if required else ""
        for rule, lead in ((name, ""), (f"{name}_more", comma)):
            options = [f'""{complete}']
            options += [
                f"{lead} {one} {name}_more::set_bit({bit}) %if bit_clear({bit})"
                for bit, one in enumerate(pairs[:_TRACKED])
            ]
            options += [f"{lead} {one} {name}_more::_" for one in pairs[_TRACKED:] + unlisted]
            self.lines.append(f"{rule}::_ : " + "\n  | ".join(options))
        return f"{name}::0x0"


def _rerooted(value: Any) -> Any:
    """With its references pointing into `$defs/root`."""
    if isinstance(value, list):
        return list(map(_rerooted, value))
    if not isinstance(value, dict):
        return value
    return {
        key: "#/$defs/root" + item[1:] if key == "$ref" and isinstance(item, str) else _rerooted(item)
        for key, item in value.items()
    }
